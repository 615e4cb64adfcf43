"""Speed perturbation of chunks."""

import numpy as np
import pytest
import soundfile

from speech_datamodule import DataError, KaldiChunkDataModule, Speed
from tests.support.jobs import fit
from tests.support.kaldi_data import chunk_module, write_table
from tests.support.resuming import SaveAt

PITCHES = {"ann": 1000, "bo": 3000}
CHUNKS = {"min_frames": 50, "max_frames": 50, "repeat": 40}


@pytest.fixture
def root(tmp_path):
    """Each speaker is one tone. Ann's file is barely a chunk long."""
    (folder := tmp_path / "corpus/train").mkdir(parents=True)
    for (name, pitch), count in zip(PITCHES.items(), (8400, 30000), strict=True):
        soundfile.write(folder / f"{name}.wav", 0.5 * np.sin(2 * np.pi * pitch * np.arange(count) / 16000), 16000)
    write_table(folder / "wav.scp", {name: f"train/{name}.wav" for name in PITCHES})
    write_table(folder / "utt2spk", {name: name for name in PITCHES})
    return folder.parent


@pytest.mark.parametrize("are_new", [False, True])
def test_a_chunk_keeps_its_length_and_its_label_says_its_speed(root, are_new):
    chunks = CHUNKS | {"new_speaker_per_speed": are_new, "same_length": True}
    data = chunk_module(root, val="train", chunks=chunks, augment="speed", features="waveform")
    names, seen = ["ann", "bo", "sp0.9-ann", "sp0.9-bo", "sp1.1-ann", "sp1.1-bo"], set()
    assert data.labels == {name: n for n, name in enumerate(names[: 6 if are_new else 2])}
    assert data.num_classes == len(data.labels)
    for batch in data.train_dataloader():
        assert set(batch.input_lengths.tolist()) == {8000} and batch.inputs[:, -20:].abs().amax(1).min() > 0.2
        for samples, speaker, label in zip(batch.inputs, batch.speakers, batch.labels.tolist(), strict=True):
            seen.add(speed := round(np.abs(np.fft.rfft(samples[:4000])).argmax() * 4 / PITCHES[speaker], 2))
            assert names[label] == (f"sp{speed}-{speaker}" if are_new and speed != 1 else speaker)
    assert seen == {0.9, 1, 1.1}
    assert sorted(label for batch in data.val_dataloader() for label in batch.labels.tolist()) == [0, 1]


@pytest.mark.parametrize(("short", "lengths"), [("repeat", {50}), ("drop", {50}), ("whole", {46, 50})])
def test_an_utterance_that_speed_makes_too_short(root, short, lengths):
    batches = list(chunk_module(root, chunks=CHUNKS | {"short": short}, augment="speed").train_dataloader())
    assert {length for batch in batches for length in batch.input_lengths.tolist()} == lengths
    assert any("ann" in batch.speakers for batch in batches) == (short != "drop")


def test_the_classes_are_in_the_checkpoint_and_other_speeds_are_refused(root, tmp_path):
    saver, chunks = SaveAt(tmp_path), CHUNKS | {"new_speaker_per_speed": True}
    fit(chunk_module(root, chunks=chunks, augment="speed"), max_epochs=1, callbacks=[saver])
    (path,) = saver.saved
    assert KaldiChunkDataModule.from_checkpoint(path, augment=None).num_classes == 6
    with pytest.raises(DataError, match="no classes for these speeds"):
        fit(
            chunk_module(root, chunks=chunks, augment=Speed(factors=[0.8, 1]), on_change="new_epoch"),
            path,
            max_epochs=2,
        )
    with pytest.raises(DataError, match="Add data/augment=speed"):
        chunk_module(root, chunks=chunks).train_dataloader()
