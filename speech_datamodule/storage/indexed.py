"""fairseq's memory-mapped sequences: ids end to end in `.bin`, and their lengths and offsets in `.idx`."""

import contextlib
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.util.cache import atomic, put_back
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import reading

_HEADER = struct.Struct("<9sQBQ")
MAGIC = b"MMIDIDX\0\0"
TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 9: "uint32", 10: "uint64"}
_BLOCK = 1 << 18
_REMEDY = "Copy the .bin and .idx again, or binarize the text again."


class IndexedSequences:
    """Sequences of ids. The object is pickled as its paths, so every process maps the same pages."""

    def __init__(self, index: Path, data: Path, is_checked: bool = False, is_cached: bool = False) -> None:
        self.index, self.data, self._is_cached = index, data, is_cached
        with reading(index), index.open("rb") as file:
            header, size = file.read(_HEADER.size), index.stat().st_size
        magic, version, type_code, count = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if (magic, version) != (MAGIC, 1) or type_code not in TYPES:
            raise ManifestError(f"{index}, byte 0: this is not the header of a memory-mapped index of ids. {_REMEDY}")
        if size != (expected := _HEADER.size + 12 * count):
            raise ManifestError(
                f"{index} ends at byte {size:,}, but its {count:,} sequences need {expected:,}. {_REMEDY}"
            )
        self._dtype = np.dtype(TYPES[type_code])
        self._index_bytes = mapped = _mapped(index)
        self.lengths = mapped[_HEADER.size :][: 4 * count].view("<i4")
        self._offsets = mapped[_HEADER.size + 4 * count :].view("<i8")
        self._bytes = _mapped(data)
        if not is_checked:
            self._check()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_cached:
            put_back(self.index, self._index_bytes.data)
            put_back(self.data, self._bytes.data)
        return IndexedSequences, (self.index, self.data, True, self._is_cached)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype, int(self.lengths[index]), int(self._offsets[index]))

    def count_in_each(self, token: int) -> np.ndarray:
        """Returns how often each sequence has this id."""
        ids = self._bytes.view(self._dtype)
        counts = np.zeros(len(self), np.int32)
        for first in range(0, len(ids), _BLOCK):
            places = (first + np.flatnonzero(ids[first : first + _BLOCK] == token)) * self._dtype.itemsize
            np.add.at(counts, np.searchsorted(self._offsets, places, side="right") - 1, 1)
        return counts

    def content(self) -> memoryview:
        return self._bytes.data

    def _check(self) -> None:
        end = 0
        for first in range(0, len(self), _BLOCK):
            sizes = self.lengths[first : first + _BLOCK].astype(np.int64) * self._dtype.itemsize
            ends = end + np.cumsum(sizes)
            if (wrong := (ends - sizes != self._offsets[first : first + _BLOCK]) | (sizes < 0)).any():
                raise ManifestError(
                    f"{self.index}, sequence {first + wrong.argmax() + 1}: its offset or length is damaged. {_REMEDY}"
                )
            end = int(ends[-1])
        if end != len(self._bytes):
            raise ManifestError(
                f"{self.data} ends at byte {len(self._bytes):,}, but {self.index} expects {end:,}. {_REMEDY}"
            )


def _mapped(path: Path) -> np.ndarray:
    with reading(path):
        return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, np.uint8)


@contextlib.contextmanager
def writing_sequences(index: Path, data: Path, dtype: np.dtype) -> Iterator[Callable[[np.ndarray, np.ndarray], None]]:
    """Yields a function that appends ids and their lengths. The files appear only once everything is written."""
    with atomic(index) as partial_index, atomic(data) as partial_data:
        with partial_index.open("w+b") as index_file, partial_data.open("wb") as data_file:

            def append(ids: np.ndarray, lengths: np.ndarray) -> None:
                data_file.write(ids.astype(dtype, copy=False).data)
                index_file.write(lengths.astype("<i4").data)

            index_file.seek(_HEADER.size)
            yield append
            count, end = (index_file.tell() - _HEADER.size) // 4, 0
            for first in range(0, count, _BLOCK):
                index_file.seek(_HEADER.size + 4 * first)
                sizes = (
                    np.frombuffer(index_file.read(4 * min(_BLOCK, count - first)), "<i4").astype("<i8") * dtype.itemsize
                )
                index_file.seek(0, 2)
                index_file.write((end + np.cumsum(sizes) - sizes).data)
                end += int(sizes.sum())
            index_file.seek(0)
            index_file.write(_HEADER.pack(MAGIC, 1, {name: code for code, name in TYPES.items()}[dtype.name], count))
        # Two files cannot be replaced at once. An old index must never be seen beside the new data.
        index.unlink(missing_ok=True)
