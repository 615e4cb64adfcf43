"""A corpus for the examples, made on the spot: tunes of eight notes, clean and with noise, and each frame's note."""

import json
from pathlib import Path

import numpy as np
import soundfile

RATE, FRAME, NOTES = 16000, 320, 8


def write_toy_corpus(folder: Path) -> Path:
    """Writes train.jsonl and dev.jsonl, whose rows have `audio` (noisy) and `clean`, and train.km and dev.km."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 64), ("dev", 8)):
        with (folder / f"{split}.jsonl").open("w") as manifest, (folder / f"{split}.km").open("w") as labels:
            for index in range(count):
                notes = generator.integers(NOTES, size=generator.integers(3, 7)).repeat(25)
                clean = 0.3 * np.sin(np.cumsum(2 * np.pi * (200 + 150 * notes.repeat(FRAME)) / RATE))
                row = {"audio": f"{split}{index}-noisy.flac", "clean": f"{split}{index}-clean.flac"}
                soundfile.write(folder / row["audio"], clean + generator.normal(0, 0.1, len(clean)), RATE)
                soundfile.write(folder / row["clean"], clean, RATE)
                print(json.dumps(row | {"duration": len(clean) / RATE}), file=manifest)
                print(*notes, file=labels)
    return folder
