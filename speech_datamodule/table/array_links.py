"""Cells that point to an array in another file, so that joining or selecting rows copies no numbers.

A link starts as an array's cell does, with its type and shape. Then it has a hash of the numbers, and where they are.
"""

import itertools
import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from speech_datamodule.table.array_cells import LINK_MARK, Arrays, cell_of
from speech_datamodule.table.strings import edges_and_bytes
from speech_datamodule.util.cache import put_back
from speech_datamodule.util.errors import ChangedError
from speech_datamodule.util.memory import mapped
from speech_datamodule.util.textfile import reading

# The number of the cache's file, into which arrays are unpacked if they cannot be read where they are.
UNPACKED = -1

_HEADER = struct.Struct("<x?3sB")
# The type in which the file holds the numbers, the file's number, and the offset.
_PLACE = struct.Struct("<3siq")
_HASH_BYTES = 8


def hashes_of(arrays: Arrays) -> np.ndarray:
    content = arrays.numbers.view(np.uint8).data
    spans = itertools.pairwise((arrays.edges * arrays.numbers.itemsize).tolist())
    return np.fromiter((xxhash.xxh3_64_intdigest(content[a:b]) for a, b in spans), "<u8", len(arrays.shapes))


def links(
    kind: np.dtype,
    shapes: np.ndarray,
    hashes: np.ndarray,
    *,
    stored_as: np.dtype,
    file: int,
    offsets: np.ndarray,
    is_flat: bool = False,
) -> pa.Array:
    fields = {
        "mark": ("u1", LINK_MARK),
        "is flat": ("?", is_flat),
        "type": ("S3", kind.str),
        "axes": ("u1", shapes.shape[1]),
        "shape": (("<u4", shapes.shape[1:]), shapes),
        "hash": ("<u8", hashes),
        "stored as": ("S3", stored_as.str),
        "file": ("<i4", file),
        "offset": ("<i8", offsets),
    }
    cells = np.empty(len(shapes), [(name, layout) for name, (layout, _) in fields.items()])
    for name, (_, values) in fields.items():
        cells[name] = values
    edges = np.arange(len(cells) + 1) * cells.itemsize
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(cells.view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), len(cells), buffers)


def without_places(cells: pa.Array) -> pa.Array:
    """Blanks where each link's numbers are, so that what is left depends only on the arrays."""
    edges, content = edges_and_bytes(cells)
    content = content[edges[0] : edges[-1]].copy()
    edges = edges - edges[0]
    ends = edges[1:][content[edges[:-1]] == LINK_MARK]
    content[ends[:, None] - _PLACE.size + np.arange(_PLACE.size)] = 0
    return pa.Array.from_buffers(pa.large_binary(), len(cells), [None, pa.py_buffer(edges), pa.py_buffer(content)])


class LinkedFiles:
    """The files that a column's links point into."""

    def __init__(self, paths: Sequence[str], unpacked: Path) -> None:
        self._paths = paths
        self._unpacked = unpacked
        # It stays mapped, so that deleting the cache does not end a run.
        self._content = mapped(unpacked)

    def __reduce__(self) -> tuple[object, ...]:
        put_back(self._unpacked, self._content)
        return LinkedFiles, (self._paths, self._unpacked)

    def followed(self, cell: bytes) -> bytes:
        """Returns the cell with its numbers in it. One that is no link stays as it is."""
        if cell[0] != LINK_MARK:
            return cell
        is_flat, kind, axes = _HEADER.unpack_from(cell)
        shape = struct.unpack_from(f"<{axes}I", cell, _HEADER.size)
        code, file, offset = _PLACE.unpack(cell[-_PLACE.size :])
        stored_as = np.dtype(code.decode())
        size = math.prod(shape) * stored_as.itemsize
        content = self._read(file, offset, size)
        if len(content) == size:
            numbers = np.frombuffer(content, stored_as).astype(kind.decode(), copy=False)
            expected = int.from_bytes(cell[-_PLACE.size - _HASH_BYTES : -_PLACE.size], "little")
            if xxhash.xxh3_64_intdigest(numbers.view(np.uint8).data) == expected:
                return cell_of(numbers.reshape(shape), is_flat=is_flat)
        if file == UNPACKED:
            raise ChangedError(f"The cached file {self._unpacked} is damaged. Delete it, and start again.")
        raise ChangedError(f"{self._paths[file]} is damaged, or has changed. Restore it, or write its folder again.")

    def _read(self, file: int, offset: int, size: int) -> bytes | memoryview:
        if file == UNPACKED:
            return memoryview(self._content)[offset : offset + size]
        with reading(self._paths[file]), open(self._paths[file], "rb", buffering=0) as opened:
            return os.pread(opened.fileno(), size, offset)
