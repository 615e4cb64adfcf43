"""Random crops of 1 s from long FLAC files, against a bare soundfile seek and read.

python scripts/benchmark_crops.py
"""

from timing import REFERENCE_DATA, drain, race, report, use_one_thread

use_one_thread()

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from speech_datamodule import AudioDataModule, Task, TaskDataModule, pad

RATE, FILES, ROWS, BATCH, ROUNDS = 16000, 8, 1024, 32, 9
FILE_SECONDS = (30, 600, 3600)


@dataclasses.dataclass(frozen=True)
class OwnCrops(Task):
    def load(self, row, draw):
        return row.audio(start=draw.generator("crop").uniform(0, row.seconds - 1), seconds=1)

    def collate(self, items):
        return pad(items)

    def lengths(self, split):
        return np.ones(len(split))


def write_corpus(folder, seconds, speech):
    """Each file is real speech, from another starting point. Returns the path of each row."""
    folder.mkdir()
    for index in range(FILES):
        samples = np.resize(np.roll(speech, index * len(speech) // FILES), seconds * RATE)
        soundfile.write(folder / f"{index}.flac", samples, RATE)
    rows = [{"id": str(row), "audio": f"{row % FILES}.flac", "duration": seconds} for row in range(ROWS)]
    (folder / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return [str(folder / row["audio"]) for row in rows]


def bare(paths, seconds):
    """No batch is made, and nothing is checked."""
    starts = np.random.default_rng().integers((seconds - 1) * RATE, size=len(paths)).tolist()
    for path, start in zip(paths, starts, strict=True):
        with soundfile.SoundFile(path) as file:
            file.seek(start)
            file.read(RATE, dtype="float32")


def compare(folder, seconds, speech):
    paths = write_corpus(folder, seconds, speech)
    options = {"root": folder, "train": "train", "batching": {"max_rows": BATCH}, "loader": {"num_workers": 0}}
    audio = AudioDataModule(crop={"seconds": 1}, cache_dir=folder / "cache", **options).train_dataloader()
    own = TaskDataModule(OwnCrops(), cache_dir=folder / "cache", **options).train_dataloader()
    contenders = {
        "ours": lambda: drain(audio),
        "a user's own task": lambda: drain(own),
        "soundfile": lambda: bare(paths, seconds),
    }
    report(f"Files of {seconds} s", race(contenders, ROUNDS), ROWS, "crops per CPU second")


def main():
    files = sorted((REFERENCE_DATA / "prompts/audio").glob("*/*.flac"))
    speech = np.concatenate([soundfile.read(file, dtype="int16")[0] for file in files])
    with tempfile.TemporaryDirectory() as temporary:
        for seconds in FILE_SECONDS:
            compare(Path(temporary, str(seconds)), seconds, speech)


if __name__ == "__main__":
    main()
