"""The worker path by the wall clock: one worker and two, and features left to the device.

python scripts/benchmark_workers.py
"""

from timing import REFERENCE_DATA, drain, race, report, use_one_thread

use_one_thread()

import sys
import tempfile
import time
from pathlib import Path

import soundfile
import torch
from long_clips import make_long_clips

sys.path.insert(0, str(Path(__file__).parents[1]))

from speech_datamodule import SpeechToTextDataModule

CLIPS, COPIES, ROUNDS, UNIT = 200, 5, 3, "s of audio a second"


def floor(folder, rows):
    """Decoding with libsndfile, and the FFTs with torch."""
    frames = torch.zeros(1700, 512)
    for row in rows:
        soundfile.read(folder / row[1], dtype="int16")
        drain(map(torch.fft.rfft, frames[: int(row[2])].split(512)))


def main():
    with tempfile.TemporaryDirectory() as temporary:
        rows, seconds = make_long_clips(REFERENCE_DATA / "prompts/train_en.tsv", folder := Path(temporary), CLIPS)

        def epoch(name, workers, **options):
            shared = {"augment": "specaugment", "tokenizer": {"vocab_size": 300}, "cache_dir": folder / "cache"}
            data = SpeechToTextDataModule(
                root=folder, train=[name] * COPIES, loader={"num_workers": workers}, **shared, **options
            )
            loader = data.train_dataloader()
            return lambda: drain(loader)

        for name in ("flac", "wav"):
            contenders = {"two workers": epoch(name, 2), "one worker": epoch(name, 1), "no worker": epoch(name, 0)}
            contenders["one, decoding only"] = epoch(name, 1, features_on_device=True)
            contenders["decoding and FFTs"] = lambda name=name: floor(folder, rows[name] * COPIES)
            report(name, race(contenders, ROUNDS, time.perf_counter), seconds * COPIES, UNIT, ours="two workers")


if __name__ == "__main__":
    main()
