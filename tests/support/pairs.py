"""Corpora of noisy and clean pairs, whose samples say where they came from, and tasks that read them."""

import json
from dataclasses import dataclass

import numpy as np
import soundfile

from speech_datamodule import AudioDataModule, Task, TaskDataModule, pad

RATE = 16000


def ramp(count, index=0):
    """Each sample is its own position, moved by the row's number."""
    return ((np.arange(count) + 7 * index) % 30_000).astype(np.int16)


def as_float(samples):
    return samples.astype(np.float32) / 32768


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def write_pairs(root, name, samples, suffix="flac"):
    """`clean` is the negative of `audio`. The frame label at 50 a second is the frame's number plus the row's."""
    root.mkdir(exist_ok=True)
    rows = []
    for index, count in enumerate(samples):
        row = {"id": f"{name}{index}", "audio": f"{name}{index}.{suffix}", "clean": f"{name}{index}-clean.{suffix}"}
        soundfile.write(root / row["audio"], ramp(count, index), RATE)
        soundfile.write(root / row["clean"], -ramp(count, index), RATE)
        units = list(range(index, index + count // 320))
        rows.append(row | {"duration": count / RATE, "topic": f"t{index % 3}", "snr": index, "units": units})
    (root / f"{name}.km").write_text("".join(" ".join(map(str, row["units"])) + "\n" for row in rows))
    return write_jsonl(root / f"{name}.jsonl", rows)


def varied_samples(count):
    return [3200 + index * 1237 % 9600 for index in range(count)]


@dataclass(frozen=True, kw_only=True)
class Enhance(Task):
    seconds: float = 0.25

    def load(self, row, draw):
        start = draw.generator("crop").uniform(0, max(0, row.seconds - self.seconds))
        return row.id, *(row.audio(column, start=start, seconds=self.seconds) for column in ("audio", "clean"))

    def collate(self, items):
        ids, noisy, clean = zip(*items, strict=True)
        (noisy, lengths), (clean, _) = pad(noisy), pad(clean)
        return {"ids": list(ids), "noisy": noisy, "clean": clean, "lengths": lengths}


class Calling(Task):
    """A task out of functions."""

    def __init__(self, load, collate=list):
        self._load, self._collate = load, collate

    def load(self, row, draw):
        return self._load(row, draw)

    def collate(self, items):
        return self._collate(items)


def task_module(root, task=None, **options):
    defaults = {"train": "train", "batching": {"max_rows": 3}, "loader": {"num_workers": 0}}
    return TaskDataModule(task or Enhance(), root=root, **defaults | options)


def audio_module(root, **options):
    defaults = {"train": "train", "batching": {"max_rows": 3}, "loader": {"num_workers": 0}}
    return AudioDataModule(root=root, **defaults | options)


def loaded(root, load, split="train", **options):
    """What `load(row, draw)` gives for each row in evaluation, by id."""
    data = task_module(root, Calling(lambda row, draw: (row.id, load(row, draw))), train=None, val=split, **options)
    return {name: value for batch in data.val_dataloader() for name, value in batch}
