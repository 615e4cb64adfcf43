"""Prints a digest of the batches, plans and states of many set-ups. A change of structure must not change a line.

    PYTHONPATH=<an earlier checkout> python scripts/record_batches.py > before.txt
    python scripts/record_batches.py | diff before.txt -

It uses only public names, and compares bytes, so run both on one machine.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
import os
import runpy
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

import speech_datamodule
from speech_datamodule import Task, pad
from speech_datamodule.state.sealed import unsealed

release = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/release.py"))
SPEECH, CHARACTERS, FEW_BINS = release["SPEECH"], release["CHARACTERS"], release["FEW_BINS"]
RECOGNITION = SPEECH | {"tokenizer": CHARACTERS, "features": FEW_BINS}
KALDI = {"train": "kaldi", "val": "kaldi", "on_leak": "keep"}


@dataclasses.dataclass(frozen=True)
class Topics(Task):
    seconds: float = 0.3

    def make_assets(self, split):
        return {"topics": sorted(set(split.column("topic")))}

    def lengths(self, split):
        return np.minimum(split.seconds, self.seconds)

    def load(self, row, draw):
        crop = row.audio(start=draw.generator("crop").uniform(0, 0.1), seconds=self.seconds)
        return row.features(draw, crop), row.assets["topics"].index(row["topic"]), torch.rand(2)

    def collate(self, items):
        features, topics, noise = zip(*items, strict=True)
        return {"features": pad(features), "topics": topics, "noise": pad(noise)}


SETUPS = release["SETUPS"] | {
    "on the device": ("SpeechToTextDataModule", RECOGNITION | {"features_on_device": True, "transforms": ["deltas"]}),
    "by speaker": ("SpeechToTextDataModule", RECOGNITION | {"normalize": "speaker", "n_frames_per_step": 2}),
    "limits on tokens": (
        "SpeechToTextDataModule",
        RECOGNITION
        | {"targets": "ctc", "filter": {"max_tokens": 20, "ctc_subsampling": 2}}
        | {"batching": {"max_joint_size": 3000, "pad_to_multiple": 8, "row_multiple": 2}},
    ),
    "sampled subwords": (
        "SpeechToTextDataModule",
        RECOGNITION | {"tokenizer": {"vocab_size": 28, "sampling": 0.2}, "batching": {"max_tokens": 80}},
    ),
    "whisper": (
        "SpeechToTextDataModule",
        RECOGNITION | {"features": "whisper", "batching": {"max_rows": 3, "pad_to_seconds": 1}},
    ),
    "a schedule": (
        "SpeechToTextDataModule",
        RECOGNITION | {"mixing": {"alpha": 1, "schedule": [{"epoch": 1, "alpha": 0}]}},
    ),
    "predicted windows": ("SpeechToTextDataModule", RECOGNITION | {"predict": "dev", "windows": {"seconds": 0.2}}),
    "stored features": (
        "SpeechToTextDataModule",
        KALDI | {"tokenizer": CHARACTERS, "augment": {"_target_": "speech_datamodule.SpecAugment", "time_warp": 0}},
    ),
    "chunks of audio": (
        "KaldiChunkDataModule",
        {"train": "en", "val": "dev", "features": FEW_BINS, "augment": "speed", "batching": {"max_rows": 4}}
        | {"chunks": {"min_frames": 10, "max_frames": 15, "new_speaker_per_speed": True, "channels_first": True}},
    ),
    "crops in windows": (
        "AudioDataModule",
        SPEECH | {"crop": {"seconds": 0.25, "short": "repeat", "evaluation": "windows", "overlap": 0.5}},
    ),
    "crops to the shortest": ("AudioDataModule", SPEECH | {"crop": {"to_shortest": True}, "features": "fbank"}),
    "synthesis by tokens": (
        "TextToSpeechDataModule",
        SPEECH | {"sample_rate": 16000, "blank": "phone", "batching": {"max_tokens": 150}, "predict": "say.txt"},
    ),
    "a language model": ("TextDataModule", {"train": "text.en", "val": "text.fr", "tokenizer": CHARACTERS}),
    "own task": ("TaskDataModule", SPEECH | {"task": Topics(), "augment": ["gain", "specaugment"]}),
}


def plain(value):
    if torch.is_tensor(value) or isinstance(value, np.ndarray):
        return [str(value.dtype), list(value.shape), hashlib.sha256(np.asarray(value).tobytes()).hexdigest()]
    if dataclasses.is_dataclass(value):
        return {name: item for name, item in vars(value.to("cpu")).items() if name[0] != "_"}
    return list(value)


def digest(value):
    return hashlib.sha256(json.dumps(value, default=plain, sort_keys=True).encode()).hexdigest()[:16]


def record(kind, options):
    """Yields the name and the value of each thing that a user can see."""

    def make(**changes):
        return getattr(speech_datamodule, kind)(**{"loader": {"num_workers": 0}} | options | changes)

    data = make()
    yield "summary", data.summary().rpartition("Cache: ")[0]
    yield "hparams", data.hparams
    yield "two epochs", [list(data.train_dataloader()) for _ in range(2)]
    yield "plan on three ranks", data.plan(5, world_size=3)
    yield "validation", list(data.val_dataloader())
    if "predict" in options:
        yield "prediction", list(data.predict_dataloader())
    data = make()
    list(itertools.islice(data.train_dataloader(), 1))
    state = unsealed(data.state_dict())
    for name, value in state.items():
        yield f"state {name}", value
    resumed = make(loader={"num_workers": 1})
    resumed.load_state_dict(state)
    yield "resumed with a worker", list(resumed.train_dataloader())
    if "chunks" not in options:
        changed = make(seed=11, on_change="continue")
        changed.load_state_dict(state)
        yield "continued", list(changed.train_dataloader())
        yield "continued state", unsealed(changed.state_dict())


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        release["write_corpus"]()
        Path("say.txt").write_text("one red river\ntall\n")
        keys = [line.split()[0] for line in Path("kaldi/utt2spk").read_text().splitlines()]
        Path("kaldi/text").write_text(
            "".join(f"{key} {release['sentence'](len(key) + int(key[-1]))}\n" for key in keys)
        )
        for setup, (kind, options) in SETUPS.items():
            for name, value in record(kind, options):
                print(f"{setup}: {name}: {digest(value)}")


if __name__ == "__main__":
    main()
