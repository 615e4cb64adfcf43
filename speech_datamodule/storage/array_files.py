"""Reads a whole array from a .npy file or a Kaldi archive, in the type and the shape that it was stored with."""

import math
import re

import numpy as np

from speech_datamodule.storage.arrays import LilcomMatrix, NpyArray, SomeRows, is_lilcom, is_npy, parse_range
from speech_datamodule.storage.blob import Blob, require_array_size
from speech_datamodule.storage.kaldi import KaldiMatrix, is_kaldi
from speech_datamodule.storage.kaldi_files import whole_matrix
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.sources import Matrix
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.limits import MAX_LINE_BYTES

# Kaldi writes its size in bytes before each whole number. A vector of them is its count, and then the numbers.
_KALDI_INTEGER = np.dtype([("size", "u1"), ("value", "<i4")])
_REMEDY = "Check the offset in the scp, or copy the archive again"


def read_array(locator: Locator, location: str) -> np.ndarray:
    def read(blob: Blob, ranges: str | None) -> np.ndarray:
        return locator.checked(location, blob, lambda _: _array_in(blob, ranges), None)

    return locator.read_blob(location, read)


def _array_in(blob: Blob, ranges: str | None) -> np.ndarray:
    if is_npy(blob):
        return _some_rows(_npy(blob), ranges)
    if blob.head.startswith(b"\0B\4"):
        return _some_rows(_binary_integers(blob), ranges)
    if is_kaldi(blob):
        return whole_matrix(KaldiMatrix(blob, ranges), exact=blob.head.startswith(b"\0BD"))
    if is_lilcom(blob):
        rows, sizes = parse_range(ranges)
        matrix: Matrix = LilcomMatrix(blob, sizes)
        if rows is not None:
            matrix = SomeRows(matrix, rows)
        return matrix.read(0, matrix.row_count)
    if not blob.has_own_end:
        return _some_rows(_text_integers(blob), ranges)
    raise RowError("it is not a .npy file or a Kaldi matrix. Save the array with numpy.save")


def _npy(blob: Blob) -> np.ndarray:
    stored = NpyArray(blob, kinds="biufc")
    require_array_size(math.prod(stored.shape) * stored.dtype.itemsize)
    values = np.empty(stored.shape, stored.dtype.newbyteorder("="))
    stored.read_into(0, values)
    return values


def _binary_integers(blob: Blob) -> np.ndarray:
    count = int(blob.array(2, 1, _KALDI_INTEGER)["value"][0])
    if count >= 0:
        start = 2 + _KALDI_INTEGER.itemsize
        numbers = blob.array(start, count, _KALDI_INTEGER)
        # Lists of lists and of pairs start in the same way, and have more numbers where the next key would be.
        if (numbers["size"] == 4).all() and blob.up_to(start + numbers.nbytes, 1) != b"\4":
            return numbers["value"].astype(np.int32)
    raise RowError(f"it is not a Kaldi vector of whole numbers. {_REMEDY}")


def _text_integers(blob: Blob) -> np.ndarray:
    line, end, _ = blob.head.partition(b"\n")
    if not end:
        line, end, _ = blob.up_to(0, MAX_LINE_BYTES).partition(b"\n")
    words = line.split()
    if not end or not all(re.fullmatch(rb"-?\d{1,9}", word) for word in words):
        raise RowError(f"no Kaldi matrix or vector starts there. {_REMEDY}")
    return np.array(list(map(int, words)), np.int32)


def _some_rows(values: np.ndarray, ranges: str | None) -> np.ndarray:
    rows, _ = parse_range(ranges)
    if rows is None:
        return values
    if rows.stop > len(values):
        raise RowError(f"[{ranges}] does not fit its {len(values)} rows. Fix the range")
    return values[rows.start : rows.stop].copy()
