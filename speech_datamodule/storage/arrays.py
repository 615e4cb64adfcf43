"""Stored features in NumPy's .npy files, read without pickle, and as Lhotse compresses and cuts them."""

import io
import itertools
import math
import re
import tokenize
from typing import Any

import numpy as np

from speech_datamodule.storage.blob import Blob, require_array_size
from speech_datamodule.storage.sources import Matrix
from speech_datamodule.util.errors import RowError, SettingsError

# The header that NumPy writes for a float32 matrix. Matching it is many times faster than NumPy's own parser.
_USUAL_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '<f4', 'fortran_order': False, 'shape': \((\d+), (\d+)\), \}",
    re.DOTALL,
)
_LONGEST_HEADER = 10_000

_RANGE = re.compile(r"(\d{1,10}):(\d{1,10})(?:;(\d{1,10}(?:,\d{1,10})*))?")
_REMEDY = "Check that the features are the ones that the manifest was made with"


def is_npy(blob: Blob) -> bool:
    return blob.head.startswith(b"\x93NUMPY")


class NpyArray:
    def __init__(self, blob: Blob, kinds: str = "fiu") -> None:
        """`kinds` are NumPy's letters for the types that are allowed."""
        self._blob = blob
        self._kinds = kinds
        self.shape: tuple[int, ...]
        if usual := _USUAL_HEADER.match(blob.head):
            self.shape, self._is_fortran = (int(usual[2]), int(usual[3])), False
            self.dtype: np.dtype = np.dtype("<f4")
            self._offset = 10 + int.from_bytes(usual[1], "little")
        else:
            self._parse_header()
        blob.require(self._offset + math.prod(self.shape) * self.dtype.itemsize)

    def read_into(self, start: int, out: np.ndarray) -> None:
        """Fills `out` from index `start` of the first axis."""
        offset = self._offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        if self._is_fortran:
            whole = self._blob.array(self._offset, math.prod(self.shape), self.dtype)
            out[:] = whole.reshape(self.shape, order="F")[start : start + len(out)]
        elif out.dtype == self.dtype:
            self._blob.read_into(offset, out)
        else:
            out[:] = self._blob.array(offset, out.size, self.dtype).reshape(out.shape)

    def _parse_header(self) -> None:
        header = io.BytesIO(self._blob.bytes_at(0, min(self._blob.size, _LONGEST_HEADER)))
        try:
            is_first_version = np.lib.format.read_magic(header) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            self.shape, self._is_fortran, self.dtype = read(header)
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            raise RowError(f"its .npy header is damaged ({error}). Make the file again") from error
        if self.dtype.kind not in self._kinds or not self.shape or min(self.shape) < 0:
            raise RowError(
                f"it holds {self.dtype} of shape {self.shape}, and pickled objects are never loaded. "
                "Save an array of numbers"
            )
        self._offset = header.tell()


class NpyMatrix(Matrix):
    def __init__(self, blob: Blob) -> None:
        self._array = NpyArray(blob)
        if len(self._array.shape) != 2 or self._array.shape[1] == 0:
            raise RowError(f"its shape is {self._array.shape}. Save features as (frames, bins), and sound as WAV")
        self.row_count, self.width = self._array.shape

    def read_into(self, start: int, out: np.ndarray) -> None:
        self._array.read_into(start, out)


def is_lilcom(blob: Blob) -> bool:
    return blob.head.startswith(b"L\0")


def parse_range(ranges: str | None) -> tuple[range | None, list[int]]:
    """Parses `first:last`, or `first:last;size,size` if the rows are stored in chunks of those sizes in bytes."""
    if ranges is None:
        return None, []
    if not (found := _RANGE.fullmatch(ranges)) or int(found[1]) > int(found[2]):
        raise RowError(f"[{ranges}] is not a range. Write [first:last]")
    return range(int(found[1]), int(found[2]) + 1), list(map(int, found[3].split(","))) if found[3] else []


class LilcomMatrix(Matrix):
    """One compressed array, or consecutive chunks of the given sizes. Only chunks that are read are decompressed."""

    def __init__(self, blob: Blob, sizes: list[int]) -> None:
        try:
            import lilcom
        except ImportError:
            raise SettingsError(
                "These features are compressed with lilcom. Install the extra: pip install 'speech-datamodule[lilcom]'."
            ) from None
        self._lilcom: Any = lilcom
        edges = [0, *itertools.accumulate(sizes or [blob.size])]
        content = blob.bytes_at(0, edges[-1])
        self._chunks = [content[start:stop] for start, stop in itertools.pairwise(edges)]
        shapes = [self._call(lilcom.get_shape, chunk) for chunk in self._chunks]
        if any(len(shape) != 2 or min(shape) < 1 or shape[1] != shapes[0][1] for shape in shapes):
            raise RowError(f"its lilcom data has the shapes {shapes[:3]}, and not (frames, bins). {_REMEDY}")
        self._starts = [0, *itertools.accumulate(shape[0] for shape in shapes)]
        self.row_count, self.width = self._starts[-1], shapes[0][1]
        require_array_size(4 * self.row_count * self.width)

    def read_into(self, start: int, out: np.ndarray) -> None:
        for chunk, (first, stop) in zip(self._chunks, itertools.pairwise(self._starts), strict=True):
            low, high = max(first, start), min(stop, start + len(out))
            if low < high:
                out[low - start : high - start] = self._call(self._lilcom.decompress, chunk)[low - first : high - first]

    @staticmethod
    def _call(function: Any, chunk: bytes) -> Any:
        try:
            return function(chunk)
        except (ValueError, RuntimeError, TypeError):
            raise RowError(f"its lilcom data is damaged. {_REMEDY}") from None


class SomeRows(Matrix):
    """A range of a matrix's rows. As in Lhotse, it may run one row past the end, which repeats the last row."""

    def __init__(self, matrix: Matrix, rows: range) -> None:
        if rows.start >= matrix.row_count or rows.stop > matrix.row_count + 1:
            raise RowError(
                f"rows {rows.start} to {rows.stop - 1} are wanted, but it has only {matrix.row_count}. {_REMEDY}"
            )
        self._matrix, self._first, self.row_count, self.width = matrix, rows.start, len(rows), matrix.width

    def read_into(self, start: int, out: np.ndarray) -> None:
        present = min(len(out), self._matrix.row_count - self._first - start)
        self._matrix.read_into(self._first + start, out[:present])
        if present < len(out):
            self._matrix.read_into(self._matrix.row_count - 1, out[present:])
