"""Kaldi's matrices and vectors: plain, compressed and text."""

import re
import struct

import numpy as np

from speech_datamodule.storage.blob import Blob, require_array_size
from speech_datamodule.storage.sources import Matrix
from speech_datamodule.util.errors import RowError

_PLAIN = {b"FM": "<f4", b"DM": "<f8", b"FV": "<f4", b"DV": "<f8"}
_SCALED = {b"CM2": "<u2", b"CM3": "u1"}
_RANGE = re.compile(r"(?::|(\d{1,10}):(\d{1,10}))(?:,(?::|(\d{1,10}):(\d{1,10})))?")
# Kaldi lets a range end a little past the last row, since segment times are rounded.
_TOLERATED_EXTRA_ROWS = 3
# Columns closer than a page are read in one go: the storage would fetch the bytes between them anyway.
PAGE_BYTES = 4096
_TEXT_BLOCK_BYTES = 1 << 16
_NOT_IN_TEXT = re.compile(rb"[^\w\s.+-]")
_REMEDY = "Check the offset in the scp, or copy the archive again"


def is_kaldi(blob: Blob) -> bool:
    return blob.head[:2] == b"\0B" or blob.head[:16].lstrip().startswith(b"[")


class KaldiMatrix(Matrix):
    """A vector is a matrix of one column. `ranges` is the text between the brackets of an scp entry."""

    def __init__(self, blob: Blob, ranges: str | None = None) -> None:
        self._blob, self.is_vector = blob, False
        self._parsed: np.ndarray | None = None
        if blob.head[:2] == b"\0B":
            self._read_header()
        else:
            self._parsed = self._read_text()
            self._rows, self._columns = self._parsed.shape
        self._first_row, self._first_column, self.row_count, self.width = 0, 0, self._rows, self._columns
        if ranges is not None:
            self._narrow(ranges)

    def read_into(self, start: int, out: np.ndarray) -> None:
        first, columns = self._first_row + start, slice(self._first_column, self._first_column + self.width)
        # Damaged numbers may overflow. Whoever needs finite values checks for them.
        with np.errstate(all="ignore"):
            if self._parsed is not None:
                out[:] = self._parsed[first : first + len(out), columns]
            elif self._token == b"CM":
                self._read_by_percentiles(first, columns, out)
            else:
                self._read_row_by_row(first, columns, out)

    def _read_header(self) -> None:
        self._token = self._blob.head[2:6].partition(b" ")[0]
        self._data = len(self._token) + 3
        if self._token in _PLAIN:
            self._dtype, self.is_vector = np.dtype(_PLAIN[self._token]), self._token.endswith(b"V")
            self._rows, self._columns = self._read_size(), 1 if self.is_vector else self._read_size()
        elif self._token in (b"CM", *_SCALED):
            self._dtype = np.dtype(_SCALED.get(self._token, "u1"))
            least, spread, self._rows, self._columns = struct.unpack("<ffii", self._blob.bytes_at(self._data, 16))
            self._least, self._spread, self._data = np.float32(least), np.float32(spread), self._data + 16
        else:
            raise RowError(f"it is not a Kaldi matrix or vector of floats: its type is {self._token!r}. {_REMEDY}")
        if min(self._rows, self._columns) < 0 or (self._rows and not self._columns):
            raise RowError(f"its header claims {self._rows} rows of {self._columns} columns. {_REMEDY}")
        column_headers = 8 * self._columns * (self._token == b"CM")
        self._blob.require(self._data + column_headers + self._rows * self._columns * self._dtype.itemsize)

    def _read_size(self) -> int:
        marker, size = struct.unpack("<bi", self._blob.bytes_at(self._data, 5))
        if marker != 4:
            raise RowError(f"its header is damaged. {_REMEDY}")
        self._data += 5
        return size

    def _read_text(self) -> np.ndarray:
        position, blocks, end = self._blob.head.index(b"[") + 1, [], None
        while end is None and position < self._blob.size:
            block = self._blob.bytes_at(position, min(_TEXT_BLOCK_BYTES, self._blob.size - position))
            end = _NOT_IN_TEXT.search(block)
            blocks.append(block[: end.start()] if end else block)
            position += len(block)
            require_array_size(position)
        if end is None or end[0] != b"]":
            raise RowError(f"its text has no closing bracket. {_REMEDY}")
        text = b"".join(blocks)
        rows = [cells for line in text.splitlines() if (cells := line.split())]
        self.is_vector = bool(rows) and b"\n" not in text
        try:
            values = np.array([list(map(float, cells)) for cells in rows], ndmin=2)
        except ValueError as error:
            raise RowError(f"its text is not a matrix of numbers with rows of equal length. {_REMEDY}") from error
        return values.T if self.is_vector else values[: len(rows)]

    def _narrow(self, ranges: str) -> None:
        bounds = _RANGE.fullmatch(ranges.replace(" ", ""))
        if not bounds:
            raise RowError(f"[{ranges}] is not a range. Write [first:last] or [first:last,first:last]")
        top, bottom, left, right = (None if bound is None else int(bound) for bound in bounds.groups())
        fits = True
        if top is not None and bottom is not None:
            fits = top <= bottom < self._rows + _TOLERATED_EXTRA_ROWS and top < self._rows
            self._first_row, self.row_count = top, min(bottom + 1, self._rows) - top
        if left is not None and right is not None:
            fits &= left <= right < self._columns
            self._first_column, self.width = left, right + 1 - left
        if not fits:
            raise RowError(f"[{ranges}] does not fit its {self._rows} rows of {self._columns} columns. Fix the range")

    def _read_row_by_row(self, first: int, columns: slice, out: np.ndarray) -> None:
        offset = self._data + first * self._columns * self._dtype.itemsize
        if self._dtype == out.dtype and self.width == self._columns:
            self._blob.read_into(offset, out)
            return
        stored = self._blob.array(offset, len(out) * self._columns, self._dtype)
        out[:] = stored.reshape(len(out), self._columns)[:, columns]
        if self._token in _SCALED:
            out *= self._spread / np.float32(np.iinfo(self._dtype).max)
            out += self._least

    def _read_by_percentiles(self, first: int, columns: slice, out: np.ndarray) -> None:
        """Bytes 0, 64, 192 and 255 stand for each column's percentiles 0, 25, 75 and 100."""
        if out.size == 0:
            return
        coded = self._blob.array(self._data + 8 * columns.start, 4 * self.width, np.dtype("<u2")).reshape(-1, 4)
        percentiles = coded * (self._spread / np.float32(65535)) + self._least
        slopes = np.diff(percentiles) / np.array([64, 128, 63], np.float32)
        pieces = np.repeat([0, 1, 2], [65, 128, 63])
        steps = (np.arange(256) - np.array([0, 64, 192])[pieces]).astype(np.float32)
        tables = np.ascontiguousarray(percentiles[:, pieces] + slopes[:, pieces] * steps)

        offset, count = self._data + 8 * self._columns + columns.start * self._rows + first, len(out)
        if self._rows - count < PAGE_BYTES:
            span = self._blob.array(offset, (self.width - 1) * self._rows + count, self._dtype)
            stored = np.lib.stride_tricks.as_strided(span, (self.width, count), (self._rows, 1))
        else:
            stored = np.stack(
                [self._blob.array(offset + n * self._rows, count, self._dtype) for n in range(self.width)]
            )
        out[:] = tables.take(stored + 256 * np.arange(self.width)[:, None]).T
