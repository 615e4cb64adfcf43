"""Corpora for the examples, made on the spot."""

import itertools
import json
from pathlib import Path

import numpy as np
import soundfile

from speech_datamodule import compose_datamodule, read_manifest

RATE, FRAME, NOTES = 16000, 320, 8


def write_toy_corpus(folder: Path) -> Path:
    """Tunes. train.jsonl and dev.jsonl have `audio` (noisy) and `clean`; train.km and dev.km have each frame's note."""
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


def write_digit_translations(folder: Path) -> Path:
    """A manifest of the demo corpus's Spanish digits, with their English as the text."""
    spanish, english = (
        "cero uno dos tres cuatro cinco seis siete ocho nueve",
        "zero one two three four five six seven eight nine",
    )
    words = dict(zip(spanish.split(), english.split(), strict=True))
    with (folder / "es_en.jsonl").open("w") as manifest:
        for row in read_manifest("train_es", root=compose_datamodule("data=demo").root).to_pylist():
            text = " ".join(map(words.get, row["text"].split()))
            print(
                json.dumps({"audio": row["audio"], "text": text, "source_language": "es", "language": "en"}),
                file=manifest,
            )
    return folder / "es_en.jsonl"


def write_toy_speakers(folder: Path) -> Path:
    """dev/, test/, noise/ and trials.txt. A voice is a pitch and a resonance; each video has its own level and hum."""
    generator, times = np.random.default_rng(0), np.arange(int(1.5 * RATE)) / RATE

    def write(name: str, sound: np.ndarray) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name, sound / np.abs(sound).max() * 10 ** generator.uniform(-2, -0.2), RATE)

    def hum() -> np.ndarray:
        return np.sin(2 * np.pi * generator.uniform(100, 7000, (4, 1)) * times).sum(0) + generator.normal(
            size=len(times)
        )

    for speaker in range(60):
        pitch, resonance = generator.uniform(110, 300), generator.uniform(600, 4000)
        for video in range(5):
            partials = pitch * generator.uniform(0.98, 1.02) * np.arange(1, 26)[:, None]
            voice = (np.sin(2 * np.pi * partials * times) / (1 + ((partials - resonance) / 500) ** 2)).sum(0)
            write(f"{'dev' if speaker < 48 else 'test'}/id{speaker}/video{video}/1.wav", voice + 0.1 * hum())
    for number in range(20):
        write(f"noise/hum/{number}.wav", hum())
    clips = sorted(path.relative_to(folder / "test") for path in folder.glob("test/*/*/*.wav"))
    trials = (f"{one.parts[0] == other.parts[0]:d} {one} {other}\n" for one, other in itertools.combinations(clips, 2))
    (folder / "trials.txt").write_text("".join(trials))
    return folder


def write_toy_meetings(folder: Path) -> Path:
    """train/ and dev/ have a minute of two voices in each file, who often overlap. train.rttm and dev.rttm say when."""
    generator, times = np.random.default_rng(0), np.arange(60 * RATE) / RATE
    for split, count in (("train", 24), ("dev", 4)):
        (folder / split).mkdir()
        lines = []
        for number in range(count):
            sound = generator.normal(0, 0.003, len(times))
            pitches = generator.permutation(generator.uniform([90, 190], [150, 300]))
            for speaker, pitch in zip("AB", pitches, strict=True):
                voice = sum(np.sin(2 * np.pi * pitch * partial * times) / partial for partial in range(1, 9))
                edges = generator.uniform(0.5, 4, 60).cumsum().round(2)
                for start, end in edges.reshape(-1, 2)[edges[1::2] < 60]:
                    sound[int(start * RATE) : int(end * RATE)] += 0.1 * voice[int(start * RATE) : int(end * RATE)]
                    lines.append(f"SPEAKER m{number} 1 {start} {end - start:.2f} <NA> <NA> {speaker} <NA> <NA>\n")
            soundfile.write(folder / split / f"m{number}.wav", sound, RATE)
        (folder / f"{split}.rttm").write_text("".join(lines))
    return folder
