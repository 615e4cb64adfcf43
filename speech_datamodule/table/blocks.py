"""Processes columns a block of rows at a time, so that memory does not grow with the manifest."""

import contextlib
import contextvars
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from speech_datamodule.util.memory import drop_pages, mapped

Column: TypeAlias = pa.Array | pa.ChunkedArray
# Some rows of a table, as an array for each column.
Part: TypeAlias = dict[str, pa.Array]

BLOCK_ROWS = 1 << 16
_MOST_BYTES_IN_MEMORY = 1 << 26
_spill_folder = contextvars.ContextVar[Path | None]("spill_folder", default=None)


def blocks(column: Column) -> Iterator[pa.Array]:
    """Yields slices of the column. Once a slice has been used, its mapped pages are released."""
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        for start in range(0, len(chunk), BLOCK_ROWS):
            yield (block := chunk[start : start + BLOCK_ROWS])
            release(block)


def release(array: pa.Array) -> None:
    """Releases the array's whole buffers, since the system also maps pages around the ones that were read."""
    for buffer in filter(None, array.buffers()):
        drop_pages(buffer)


def first_where(column: Column, test: Callable[[pa.Array], pa.Array]) -> int | None:
    start = 0
    for block in blocks(column):
        if (found := test(block)).true_count:
            return start + pc.index(found, True).as_py()
        start += len(block)
    return None


def are_equal(first: Column, second: Column) -> bool:
    start, other = 0, pa.chunked_array(second)
    for block in blocks(first):
        if not (some := other.slice(start, len(block))).equals(pa.chunked_array([block])):
            return False
        start += len(block)
        for chunk in some.chunks:
            release(chunk)
    return start == len(second)


def converted(column: Column, convert: Callable[[pa.Array], pa.Array]) -> Column:
    return (
        convert(column) if isinstance(column, pa.Array) or not len(column) else gathered(map(convert, blocks(column)))
    )


def taken(array: pa.Array, rows: np.ndarray) -> Column:
    def pieces() -> Iterator[pa.Array]:
        for start in range(0, len(rows), BLOCK_ROWS):
            yield array.take(rows[start : start + BLOCK_ROWS])
            release(array)

    # A dictionary would be written again with every piece.
    return array.take(rows) if pa.types.is_dictionary(array.type) or not len(rows) else gathered(pieces())


def gathered(arrays: Iterable[pa.Array]) -> pa.ChunkedArray:
    return pa.chunked_array([part[""] for part in spilled({"": array} for array in arrays)])


def text_columns(batches: Iterable[pa.RecordBatch], names: Sequence[str]) -> list[pa.ChunkedArray]:
    parts = spilled(dict(zip(names, batch.columns, strict=True)) for batch in batches)
    return [pa.chunked_array([part[name] for part in parts], pa.large_string()) for name in names]


@contextlib.contextmanager
def spilling_in(folder: Path) -> Iterator[None]:
    """Sets where `spilled` may write. The system's temporary folder is often small, or is itself in memory."""
    token = _spill_folder.set(folder)
    try:
        yield
    finally:
        _spill_folder.reset(token)


def spilled(parts: Iterable[Part]) -> list[Part]:
    """Collects the parts: in memory if they are small, and otherwise mapped from a temporary file."""
    remaining, kept, size = iter(parts), list[Part](), 0
    for part in remaining:
        kept.append(part)
        size += sum(array.nbytes for array in part.values())
        if size > _MOST_BYTES_IN_MEMORY and (folder := _spill_folder.get()):
            return _through_file(itertools.chain((kept.pop(0) for _ in range(len(kept))), remaining), folder)
    return kept


def _through_file(parts: Iterable[Part], folder: Path) -> list[Part]:
    written = []
    with tempfile.NamedTemporaryFile(dir=folder) as named, pa.OSFile(named.name, "wb") as file:
        for part in parts:
            # An array that has two names is written once.
            distinct = {str(id(array)): array for array in part.values()}
            batch, start = pa.record_batch(distinct), file.tell()
            with pa.ipc.new_stream(file, batch.schema) as writer:
                writer.write_batch(batch)
            written.append((start, {name: str(id(array)) for name, array in part.items()}))
        content = mapped(Path(named.name))
    found = []
    for start, keys in written:
        batch = pa.ipc.open_stream(content.slice(start)).read_next_batch()
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        found.append({name: arrays[key] for name, key in keys.items()})
        drop_pages(content)
    return found


def first_true(mask: pa.Array | pa.ChunkedArray) -> int | None:
    index = pc.index(mask, True).as_py()
    return None if index < 0 else index
