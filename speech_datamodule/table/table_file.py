"""A table's file in the cache: each column's Arrow buffers in one piece, and then JSON that says where they are.

Arrow's own file holds a column in one piece only if it is first put together in memory.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.table.blocks import Column, blocks, release
from speech_datamodule.table.facts import Facts
from speech_datamodule.table.strings import edges_and_bytes

_ALIGNMENT, _SIZE_BYTES = 64, 8


@dataclasses.dataclass(frozen=True)
class Coded:
    """A column of few distinct values: each row's number among them, and the values."""

    codes: Column
    values: pa.Array

    @classmethod
    def of(cls, column: Column) -> "Coded":
        if not len(column):
            return cls(pa.array([], pa.int32()), pa.array([], pa.large_string()))
        if pa.types.is_dictionary(column.type):
            # The speakers and labels of rows that were left out must not be counted.
            whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
            used = pc.dictionary_encode(whole.indices)
            return cls(used.indices, whole.dictionary.take(used.dictionary))
        chunks = pc.dictionary_encode(pa.chunked_array(column)).chunks
        for block in blocks(column):
            release(block)
        return cls(pa.chunked_array([chunk.indices for chunk in chunks]), chunks[0].dictionary)


class TableWriter:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")

    def __enter__(self) -> "TableWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, column: Column | Coded) -> dict[str, Any]:
        """Returns what `finish` must be given for this column."""
        if isinstance(column, Coded):
            return {"codes": self.add(column.codes), "values": self.add(column.values)}
        assert not column.null_count
        if _is_text(column):
            return {
                "type": "large_binary" if column.type == pa.large_binary() else "large_string",
                "rows": len(column),
                "buffers": [self._put(_edges(column)), self._put(_text(column))],
            }
        return {"type": str(column.type), "rows": len(column), "buffers": [self._put(_numbers(column))]}

    def finish(self, columns: dict[str, Any], facts: Facts, digests: dict[str, str]) -> None:
        contents = json.dumps({"columns": columns, "facts": dataclasses.asdict(facts), "digests": digests}).encode()
        self._file.write(contents + len(contents).to_bytes(_SIZE_BYTES, "little"))

    def _put(self, pieces: Iterator[np.ndarray]) -> tuple[int, int]:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        return self._file.tell(), sum(self._file.write(piece.data) for piece in pieces)


def read_table(content: pa.Buffer) -> tuple[dict[str, pa.Array], Facts, dict[str, str]]:
    """Returns the columns, which are views of `content`, the facts and the digests."""

    def array(entry: dict[str, Any]) -> pa.Array:
        if "codes" in entry:
            return pa.DictionaryArray.from_arrays(array(entry["codes"]), array(entry["values"]), safe=False)
        buffers = [content.slice(start, size) for start, size in entry["buffers"]]
        return pa.Array.from_buffers(pa.type_for_alias(entry["type"]), entry["rows"], [None, *buffers], null_count=0)

    end = content.size - _SIZE_BYTES
    size = int.from_bytes(content.slice(end).to_pybytes(), "little")
    contents = json.loads(content.slice(end - size, size).to_pybytes())
    columns = {name: array(entry) for name, entry in contents["columns"].items()}
    return columns, Facts.of_saved(contents["facts"]), contents["digests"]


def digest_of(column: Column) -> str:
    """Hashes a column. Checkpoints hold the result, so it must never change."""
    content = hashlib.sha1(usedforsecurity=False)
    if _is_text(column):
        for block in blocks(column):
            content.update(np.diff(_as_text(block)[0]).astype(np.int32).data)
    for piece in _text(column) if _is_text(column) else _numbers(column):
        content.update(piece.data)
    return content.hexdigest()[:24]


def _is_text(column: Column) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.large_binary()) or pa.types.is_dictionary(column.type)


def _as_text(block: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    if block.type != pa.large_binary():
        block = block.cast(pa.large_string())
    return edges_and_bytes(block)


def _edges(column: Column) -> Iterator[np.ndarray]:
    yield (last := np.zeros(1, np.int64))
    for edges, _ in map(_as_text, blocks(column)):
        yield (last := edges[1:] + (last[-1] - edges[0]))


def _text(column: Column) -> Iterator[np.ndarray]:
    return (content[edges[0] : edges[-1]] for edges, content in map(_as_text, blocks(column)))


def _numbers(column: Column) -> Iterator[np.ndarray]:
    return (block.to_numpy() for block in blocks(column))
