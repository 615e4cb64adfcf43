"""A corpus for benchmarks: real speech joined into clips of 8 to 17 s, as FLAC, as WAV and as features in a zip."""

import csv
import io
import itertools
import zipfile

import numpy as np
import soundfile
import torch

from speech_datamodule import Fbank

SAMPLE_RATE = 16000
FORMATS = ("flac", "wav", "zip")


def make_long_clips(manifest, folder, count, shortest=8, longest=17):
    """Writes flac.tsv, wav.tsv and zip.tsv. Returns the rows of each, and the seconds of audio."""
    with manifest.open(encoding="utf-8") as file:
        prompts = itertools.cycle(list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)))
    rows, seconds = {name: [] for name in FORMATS}, 0.0
    lengths = np.random.default_rng(0).integers(shortest * SAMPLE_RATE, longest * SAMPLE_RATE, count, endpoint=True)
    with zipfile.ZipFile(folder / "features.zip", "w") as archive:
        for index, length in enumerate(lengths):
            parts, texts = [], []
            while sum(map(len, parts)) < length:
                prompt = next(prompts)
                parts.append(soundfile.read(manifest.parent / prompt["audio"], dtype="int16")[0])
                texts.append(prompt["tgt_text"])
            samples = np.concatenate(parts)[:length]
            seconds += length / SAMPLE_RATE
            features, stored = Fbank()(torch.from_numpy(samples)).numpy(), io.BytesIO()
            np.save(stored, features)
            archive.writestr(f"{index}.npy", stored.getvalue())
            places = {"zip": f"features.zip:{archive.fp.tell() - stored.tell()}:{stored.tell()}"}
            for suffix in ("flac", "wav"):
                places[suffix] = f"{index}.{suffix}"
                soundfile.write(folder / places[suffix], samples, SAMPLE_RATE)
            for name, place in places.items():
                rows[name].append([f"clip{index}", place, str(len(features)), " ".join(texts)])
    for name, listed in rows.items():
        write_rows(folder / f"{name}.tsv", listed)
    return rows, seconds


def write_rows(path, rows):
    lines = ["id\taudio\tn_frames\ttgt_text", *map("\t".join, rows)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def read_rows(path):
    return [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()[1:]]
