"""Small corpora, written on the spot."""

import dataclasses

import numpy as np
import soundfile
import torch

from speech_datamodule import SpeechToTextDataModule
from speech_datamodule.state.sealed import unsealed

WORDS = ["red", "green", "blue", "one", "two", "three", "north", "south", "little", "tall"]


def write_tsv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ["\t".join(rows[0]), *("\t".join(map(str, row.values())) for row in rows)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def noise(samples, seed=0):
    return np.random.default_rng(seed).integers(-8000, 8000, samples).astype(np.int16)


def write_split(root, name, seconds, *, language=None, same_audio=False, has_audio=True, texts=None):
    """One WAV row of each length. Returns the rows, for a test to change and write again."""
    root.mkdir(parents=True, exist_ok=True)
    choices, rows = np.random.default_rng(len(name)), []
    for index, length in enumerate(seconds):
        frames, audio = round(length * 100), f"{name}_{0 if same_audio else index}.wav"
        if has_audio and not (same_audio and index):
            soundfile.write(root / audio, noise(frames * 160 + 240, index), 16000)
        text = texts[index] if texts else " ".join(choices.choice(WORDS, 3))
        row = {"id": f"{name}{index}", "audio": audio, "n_frames": frames, "tgt_text": text, "speaker": f"s{index % 3}"}
        rows.append(row | ({"src_lang": language, "tgt_lang": language} if language else {}))
    write_tsv(root / f"{name}.tsv", rows)
    return rows


def varied(count):
    """Lengths from 0.2 to 0.6 s."""
    return [0.2 + index * 7 % 41 / 100 for index in range(count)]


def module(root, **options):
    """A DataModule that is quick to prepare."""
    defaults = {"train": "train", "tokenizer": {"model_type": "char"}, "loader": {"num_workers": 0}}
    return SpeechToTextDataModule(root=root, **{"cache_dir": root.parent / "cache", **defaults, **options})


def open_state(data):
    """The state as Lightning's checkpoints hold it, for a test that looks inside."""
    return unsealed(data.state_dict())


def only_batch(loader):
    (batch,) = loader
    return batch


def assert_same_batches(first, second):
    first, second = list(first), list(second)
    assert [batch.ids for batch in first] == [batch.ids for batch in second]
    for one, other in zip(first, second, strict=True):
        for field in dataclasses.fields(one):
            a, b = getattr(one, field.name), getattr(other, field.name)
            assert torch.equal(a, b) if torch.is_tensor(a) else a == b, f"{field.name} differs in {one.ids}"
