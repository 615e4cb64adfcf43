"""Batches of WAV files that are read in C are those that Python reads row by row, whatever the files hold."""

import dataclasses
import os
import random
import struct

import numpy as np
import pytest
import soundfile
import torch

from speech_datamodule import Gain, Source, native
from speech_datamodule.corpus import wav_batch
from speech_datamodule.storage import opening_ahead
from speech_datamodule.storage.locations import Locator
from speech_datamodule.util.errors import ChangedError
from tests.support.corpora import module, noise
from tests.support.pairs import audio_module, write_jsonl

TRIALS = min(int(os.environ.get("SPEECH_MUTATION_TRIALS", "150")), 1000)
pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def read_in_python(monkeypatch):
    """The number of each file that Python opens. A busy machine must not pass for slow storage."""
    numbers, read = [], Locator.read

    def noted(self, location, *rest, **options):
        numbers.append(int(location.rpartition("é")[2].removesuffix(".wav")))
        return read(self, location, *rest, **options)

    monkeypatch.setattr(Locator, "read", noted)
    for timed in (wav_batch, opening_ahead):
        monkeypatch.setattr(timed, "SLOW_SECONDS", 60)
    return numbers


def write_rows(root, count=12, **cells):
    (root / "audio").mkdir(parents=True)
    rows = []
    for number in range(count):
        size = 1600 + 331 * (number % 9)
        soundfile.write(root / f"audio/é{number}.wav", noise(size, number), 16000)
        rows.append(
            {"audio": f"audio/é{number}.wav", "duration": round(size / 16000, 2), "text": "ab"[number % 2]} | cells
        )
    return write_jsonl(root / "train.jsonl", rows)


def assert_as_in_python(make, monkeypatch, read_in_python=None):
    with monkeypatch.context() as patch:
        patch.setattr(wav_batch.WavReader, "read", lambda *_: None)
        expected = list(make().train_dataloader())
    loader = make().train_dataloader()
    if read_in_python:
        read_in_python.clear()
    found = list(loader)
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        for field in dataclasses.fields(ours):
            first, second = getattr(ours, field.name), getattr(theirs, field.name)
            assert torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second, field.name
    return found


@pytest.mark.parametrize("make", [module, audio_module])
@pytest.mark.parametrize(
    "options",
    [
        {"features": "waveform"},
        {"features": "waveform", "batching": {"max_rows": 5, "pad_to_multiple": 1001}},
        {"features": "waveform", "normalize": "utterance", "augment": [Gain()]},
        {"features": "fbank", "augment": "specaugment"},
    ],
)
def test_plain_files_are_read_in_c_to_the_same_batches(tmp_path, monkeypatch, read_in_python, make, options):
    write_rows(root := tmp_path / "corpus")
    assert_as_in_python(lambda: make(root, **options), monkeypatch, read_in_python)
    assert read_in_python == []


@pytest.mark.parametrize("features", ["waveform", "fbank"])
@pytest.mark.parametrize(
    ("crop", "is_all_in_c"),
    [
        ({"samples": 1500, "grid": 7, "short": "repeat"}, True),
        ({"samples": 2500}, True),
        ({"samples": 2500, "short": "repeat"}, False),
        ({"samples": 401}, False),
    ],
)
def test_crops_are_the_same(tmp_path, monkeypatch, read_in_python, features, crop, is_all_in_c):
    write_rows(tmp_path)
    options = {"features": features, "crop": crop}
    batches = assert_as_in_python(lambda: audio_module(tmp_path, **options), monkeypatch, read_in_python)
    assert any(batch.starts.any() for batch in batches)
    assert (read_in_python == []) == is_all_in_c


def test_the_samples_are_the_files(tmp_path):
    rows = write_rows(tmp_path, start=0.05)
    write_jsonl(tmp_path / "train.jsonl", [row | {"duration": 0.05} for row in rows])
    for batch in audio_module(tmp_path).train_dataloader():
        for row, samples in zip(batch.rows.tolist(), batch.inputs, strict=True):
            expected, _ = soundfile.read(tmp_path / rows[row]["audio"], start=800, stop=1600, dtype="float32")
            assert samples.tolist() == expected.tolist()


def test_other_files_and_places_share_a_batch(tmp_path, monkeypatch, read_in_python):
    rows = write_rows(tmp_path / "beside", 8)
    for number, (channels, rate, kind) in enumerate(
        [(2, 16000, "PCM_16"), (1, 8000, "PCM_16"), (1, 16000, "FLOAT")], 1
    ):
        sound = np.repeat(noise(rate // 10)[:, None], channels, axis=1)
        soundfile.write(tmp_path / f"beside/audio/é{number}.wav", sound / 32768, rate, kind)
    rows[4]["audio"] = str(tmp_path / "beside" / rows[4]["audio"])
    write_jsonl(tmp_path / "beside/train.jsonl", [{"audio": row["audio"]} for row in rows])
    train = ["beside/train.jsonl", Source("beside/train.jsonl", name="again", constants={"channel": 0})]
    assert_as_in_python(
        lambda: audio_module(tmp_path, train=train, batching={"max_rows": 16}), monkeypatch, read_in_python
    )
    assert sorted(read_in_python) == [1, 1, 2, 2, 3, 3]


def test_a_file_that_changes_after_its_length_was_read_is_noticed(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"audio": row["audio"]} for row in write_rows(tmp_path)])
    loader = audio_module(tmp_path).train_dataloader()
    soundfile.write(tmp_path / "audio/é0.wav", noise(1601), 16000)
    with pytest.raises(ChangedError, match=r"é0\.wav"):
        list(loader)


def test_it_stops_at_a_slow_file_and_python_reads_the_rest(tmp_path, monkeypatch, read_in_python):
    write_rows(tmp_path)
    monkeypatch.setattr(wav_batch, "SLOW_SECONDS", -1)
    assert_as_in_python(lambda: audio_module(tmp_path), monkeypatch, read_in_python)
    assert len(read_in_python) == 8


@pytest.mark.parametrize("crop", [{}, {"samples": 1400, "short": "repeat"}])
def test_damaged_files_give_the_same_rows_and_the_same_skips(tmp_path, monkeypatch, crop):
    rng = random.Random(0)
    rows = write_rows(tmp_path, TRIALS)
    for row in rows:
        path = tmp_path / row["audio"]
        content = bytearray(path.read_bytes())
        kind = rng.randrange(7)
        if kind == 0:
            content[rng.randrange(44)] = rng.choice([0, 1, 2, 255, rng.randrange(256)])
        elif kind == 1:
            del content[rng.choice([rng.randrange(50), len(content) - rng.randrange(1, 300)]) :]
        elif kind == 2:
            content += rng.choice([bytes, rng.randbytes])(rng.randrange(300))
        elif kind == 3:
            size = rng.choice([0, 3, 26, 455, 470, 600])
            claimed = rng.choice([size, size, 2**32 - 1])
            content[rng.choice([12, 36]) : 0] = b"LIST" + struct.pack("<I", claimed) + bytes(size + size % 2)
        elif kind == 4:
            row |= {"duration": rng.choice([0.001, 0.05, 0.3, 0.5, 100])}
        elif kind == 5:
            row |= rng.choice([{"start": rng.choice([0, 0.01, 0.15, 9e8])}, {"channel": 1}, {"audio": "audio"}])
        path.write_bytes(content)
    write_jsonl(tmp_path / "train.jsonl", rows)
    options = {"on_error": "skip", "bad_rows": {"max_share": 1}, "batching": {"max_rows": 2}, "crop": crop}
    options["manifest"] = {"columns": {"channel": "channel"}}
    batches = assert_as_in_python(lambda: audio_module(tmp_path, **options), monkeypatch)
    assert 0.25 < sum(len(batch.skipped) for batch in batches) / TRIALS < 0.75


@pytest.mark.parametrize("offset", range(9))
def test_widening_fills_exactly_its_rows_at_any_alignment(offset):
    samples = noise(100)
    spans = np.array([[3, count] for count in range(1, 40)])
    memory = np.full(offset + 39 * 41 + 1, np.nan, np.float32)
    out = memory[offset:-1].reshape(39, 41)
    native.kernels().widen_rows(samples.ctypes.data, spans.ctypes.data, 39, 41, out.ctypes.data)
    assert out.tolist() == [np.pad(samples[3 : 3 + count] / 32768, (0, 41 - count)).tolist() for _, count in spans]
    assert np.isnan(memory).sum() == offset + 1
