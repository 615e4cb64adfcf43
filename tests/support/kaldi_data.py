"""Kaldi archives and folders, written on the spot."""

import struct

import numpy as np

from speech_datamodule import KaldiChunkDataModule

ENCODINGS = ("FM", "DM", "CM", "CM2", "CM3", "text")


def numbered(rows, width=3, base=0):
    """Every cell of frame t holds base + t."""
    return np.repeat(base + np.arange(rows, dtype=np.float32)[:, None], width, axis=1)


def encode(matrix, encoding="FM"):
    """The compressed encodings get random codes of the matrix's shape, which is all that their tests need."""
    rows, columns = matrix.shape
    if encoding == "text":
        return (" [\n" + "\n".join("  " + " ".join(map(str, row)) for row in matrix) + " ]\n").encode()
    if encoding in ("FM", "DM"):
        sizes = struct.pack("<bibi", 4, rows, 4, columns)
        return b"\0B" + encoding.encode() + b" " + sizes + matrix.astype("<f4" if encoding == "FM" else "<f8").tobytes()
    rng = np.random.default_rng(rows)
    percentiles = np.sort(rng.integers(65536, size=(columns, 4))).astype("<u2").tobytes() * (encoding == "CM")
    codes = rng.bytes(rows * columns * (2 if encoding == "CM2" else 1))
    return b"\0B" + encoding.encode() + b" " + struct.pack("<ffii", -7, 31, rows, columns) + percentiles + codes


def write_archive(path, matrices, encoding="FM"):
    """Returns each key's location, relative to the archive's folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    locations = {}
    with path.open("wb") as file:
        for key, matrix in matrices.items():
            file.write(f"{key} ".encode())
            locations[key] = f"{path.name}:{file.tell()}"
            file.write(encode(matrix, encoding))
    return locations


def write_table(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{key} {value}\n" for key, value in entries.items()), encoding="utf-8")


def write_folder(folder, matrices, encoding="FM"):
    """A key is its speaker, a dash, and anything."""
    write_table(folder / "feats.scp", write_archive(folder / "feats.ark", matrices, encoding))
    write_table(folder / "utt2spk", {key: key.split("-")[0] for key in matrices})


def chunk_module(root, **options):
    defaults = {"train": "train", "normalize": "none", "loader": {"num_workers": 0}}
    return KaldiChunkDataModule(root=root, **{**defaults, **options})
