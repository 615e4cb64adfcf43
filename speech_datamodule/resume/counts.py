"""Packs a small integer for each of very many rows into short text that a checkpoint can hold."""

import base64
import zlib

import numpy as np


def pack_counts(counts: np.ndarray) -> list[str]:
    """Compresses each bit plane separately: the signs, then the bits from the lowest up. Most planes are all 0."""
    sizes = np.abs(counts)
    planes = [counts < 0, *(sizes & (1 << bit) != 0 for bit in range(int(sizes.max(initial=0)).bit_length()))]
    return [base64.b64encode(zlib.compress(np.packbits(plane).data, 1)).decode() for plane in planes]


def unpack_counts(packed: list[str], length: int) -> np.ndarray:
    bits = (np.frombuffer(zlib.decompress(base64.b64decode(plane)), np.uint8) for plane in packed)
    signs, *planes = (np.unpackbits(plane, count=length) for plane in bits)
    counts = np.zeros(length, np.min_scalar_type(-(1 << len(planes))))
    for bit, plane in enumerate(planes):
        counts |= plane.astype(counts.dtype) << bit
    return np.negative(counts, out=counts, where=signs.view(bool))
