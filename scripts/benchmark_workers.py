"""The worker path by the wall clock: one worker and two, features left to the device, slow storage, and memory.

python scripts/benchmark_workers.py
"""

from timing import REFERENCE_DATA, drain, race, report, use_one_thread

use_one_thread()

import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import torch
from long_clips import SAMPLE_RATE, make_long_clips, write_rows

sys.path.insert(0, str(Path(__file__).parents[1]))

from speech_datamodule import SpeechToTextDataModule

CLIPS, COPIES, ROUNDS, UNIT = 200, 5, 3, "s of audio a second"


def floor(folder, rows):
    """Decoding with libsndfile, and the FFTs with torch."""
    frames = torch.zeros(1700, 512)
    for row in rows:
        soundfile.read(folder / row[1], dtype="int16")
        drain(map(torch.fft.rfft, frames[: int(row[2])].split(512)))


def our_loader(folder, train, workers, **options):
    shared = {"augment": "specaugment", "tokenizer": {"vocab_size": 300}, "cache_dir": folder / "cache"}
    data = SpeechToTextDataModule(root=folder, train=train, loader={"num_workers": workers}, **shared, **options)
    return data.train_dataloader()


def compare_workers(folder, name, rows, seconds):
    def epoch(workers, **options):
        loader = our_loader(folder, [name] * COPIES, workers, **options)
        return lambda: drain(loader)

    contenders = {"two workers": epoch(2), "one worker": epoch(1), "no worker": epoch(0)}
    contenders["one, decoding only"] = epoch(1, features_on_device=True)
    contenders["decoding and FFTs"] = lambda: floor(folder, rows * COPIES)
    report(name, race(contenders, ROUNDS, time.perf_counter), seconds * COPIES, UNIT, ours="two workers")


def slow_storage(folder, rows):
    """With the default number of workers. They are forked, and so open files slowly too."""
    for place in ("near", "far"):
        (folder / place).mkdir()
        clips = [[f"{n}", f"{place}/{n}.flac", "598", row[3]] for n, row in enumerate(rows)]
        for clip, row in zip(clips, rows, strict=True):
            soundfile.write(folder / clip[1], soundfile.read(folder / row[1], 6 * SAMPLE_RATE)[0], SAMPLE_RATE)
        write_rows(folder / f"{place}.tsv", clips)

    def open_slowly(path, *others, open_now=os.open, **named):
        if "/far/" in str(path):
            time.sleep(0.005)
        return open_now(path, *others, **named)

    with mock.patch("os.open", open_slowly):
        far = our_loader(folder, "far", workers=None)
        near = our_loader(folder, "near", workers=None)
        times = race({"ours": lambda: drain(far), "local": lambda: drain(near)}, ROUNDS, time.perf_counter)
    report("6 s FLAC files with 5 ms added to each open", times, 6 * len(rows), UNIT)


def worker_memory(folder, epochs=30):
    loader = our_loader(folder, "flac", workers=1)
    sizes = []
    for _ in range(epochs):
        drain(loader)
        status = Path(f"/proc/{loader._iterator._workers[0].pid}/status").read_text()
        sizes.append(int(status.split("RssAnon:")[1].split()[0]) / 1024)
    thirds = ", ".join(f"{max(part):.0f}" for part in np.array_split(sizes, 3))
    print(f"\nworker memory, the most in each third of {epochs} epochs: {thirds} MiB")


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows, seconds = make_long_clips(REFERENCE_DATA / "prompts/train_en.tsv", folder, CLIPS)
        for name in ("flac", "wav"):
            compare_workers(folder, name, rows[name], seconds)
        slow_storage(folder, rows["wav"] * COPIES)
        worker_memory(folder)


if __name__ == "__main__":
    main()
