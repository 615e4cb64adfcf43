"""Parses JSON lines with Arrow, a block at a time, on several threads.

A reader supplies two ways to turn a block into a part: from Arrow's columns, and from Python's records. The first is
many times faster, and gives up on a block with anything unusual. The second names the line of any fault.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from speech_datamodule.formats.parsers.cells import (
    Unusual,
    require,
)
from speech_datamodule.formats.parsers.json_records import is_one_record_a_line, json_records, records_in
from speech_datamodule.formats.parsers.records import Records, parts_of
from speech_datamodule.table.blocks import Part
from speech_datamodule.table.strings import joined
from speech_datamodule.util.limits import MAX_LINE_BYTES, MAX_TYPED_KEYS
from speech_datamodule.util.parallel import map_in_order, usable_cores
from speech_datamodule.util.textfile import open_bytes

_BLOCK_BYTES, _MOST_THREADS = 1 << 22, 8
# Arrow makes a column for every key that it meets, and has no limit on depth.
_PIECE_BYTES, _MOST_BRACKETS = 1 << 15, 900


class _Lines(NamedTuple):
    """Lines that all end in LF. Line k is `content[edges[k] : edges[k + 1]]`, and is line `first + k` of its file."""

    content: bytes
    edges: np.ndarray
    first: int


class Block:
    """Some lines of a file: their text, their places for errors, and a column for each field that any of them has."""

    def __init__(self, lines: _Lines, prefix: str) -> None:
        content, edges, first_line = lines
        codes, sizes = np.frombuffer(content, np.uint8), np.diff(edges)
        filled = np.flatnonzero(sizes > 1)
        require(len(filled) and sizes.max() < _PIECE_BYTES)
        require((codes[edges[filled]] == ord("{")).all())
        for line in np.flatnonzero(sizes > 2 * _MOST_BRACKETS).tolist():
            require(sum(content.count(mark, *edges[line : line + 2]) for mark in b"[{") < _MOST_BRACKETS)
        table = _parsed(content, edges[filled])
        require(len(table) == len(filled))
        self.fields: dict[str, pa.Array] = {name: table[name].chunk(0) for name in table.column_names}
        self.places = joined(f"{prefix}line ", pa.array(filled + first_line))
        starts = pa.py_buffer(np.append(edges[filled], len(content)))
        self.lines = pa.Array.from_buffers(pa.large_string(), len(filled), [None, starts, pa.py_buffer(content)])
        self.lines.validate(full=True)
        if b"\\" in content:
            # An escape may hold half a surrogate pair, which is not valid UTF-8.
            table.validate(full=True)

    def __len__(self) -> int:
        return len(self.lines)

    def keep(self, is_kept: pa.Array) -> None:
        self.fields = {name: cells.filter(is_kept) for name, cells in self.fields.items()}
        self.places, self.lines = self.places.filter(is_kept), self.lines.filter(is_kept)

    @functools.cached_property
    def _records(self) -> list[Any]:
        return list(map(json.loads, self.lines.to_pylist()))

    def as_json(self, cells: pa.Array, path: tuple[str | int, ...]) -> pa.Array:
        """Returns what `json.dumps` would for each value of the field at that path."""
        if cells.type in (pa.int64(), pa.bool_()):
            return cells.cast(pa.large_string()).fill_null("null")
        if cells.type != pa.float64():
            return pa.array([json.dumps(_at(record, path)) for record in self._records], pa.large_string())
        values, texts = cells.to_numpy(False), cells.cast(pa.large_string())
        is_whole = values == np.floor(values)
        # Beyond this range, Arrow and Python differ on when to write an exponent.
        is_sure = ((abs(values) >= 1e-4) & (abs(values) < 1e9)) | (values == 0) | cells.is_null().to_numpy(False)
        if is_whole.any():
            # Arrow does not tell 1 from 1.0 in a column that has both.
            key = rf"\Q{path[-1]}\E" if str(path[-1]).isascii() and str(path[-1]).isidentifier() else ""
            has_integer = pc.match_substring_regex(self.lines.filter(is_whole), rf'{key}"\s*:\s*-?\d+\s*[,}}]')
            is_sure[is_whole] &= ~has_integer.to_numpy(False)
            texts = pc.if_else(is_whole, joined(texts, ".0"), texts)
        if not is_sure.all():
            others = [json.dumps(_at(json.loads(line), path)) for line in self.lines.filter(~is_sure).to_pylist()]
            texts = pc.replace_with_mask(texts, pa.array(~is_sure), pa.array(others, pa.large_string()))
        return texts.fill_null("null")


def json_parts(
    path: Path, from_block: Callable[[Block], Part], rows_of: Callable[[Records], Records], prefix: str = ""
) -> Iterator[Part]:
    """`rows_of` puts records under our names. `from_block` runs on any thread. `prefix` starts each row's place."""

    def slowly(records: Records) -> Iterator[Part]:
        return parts_of(path, rows_of((prefix + place, record) for place, record in records))

    def attempt(lines: _Lines) -> Iterable[Part]:
        try:
            return [from_block(Block(lines, prefix))]
        except (Unusual, pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError):
            return slowly(records_in(path, lines.content, lines.first))

    if not is_one_record_a_line(path):
        yield from slowly(json_records(path))
        return
    for parts in map_in_order(attempt, _whole_lines(path), min(usable_cores(), _MOST_THREADS)):
        yield from parts


def _whole_lines(path: Path) -> Iterator[_Lines]:
    number = 1
    with open_bytes(path) as file:
        rest = file.read(3).removeprefix(b"\xef\xbb\xbf")
        while content := b"".join([rest, file.read(_BLOCK_BYTES), file.readline(MAX_LINE_BYTES + 2)]):
            rest = b""
            if not content.endswith(b"\n") and file.peek(1):
                # The lines end in CR alone, or the last is too long and will be refused.
                cut = content.rfind(b"\r", -MAX_LINE_BYTES - 2, -1) + 1 or len(content)
                content, rest = content[:cut], content[cut:]
            if b"\r" in content:
                content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            content += b"" if content.endswith(b"\n") else b"\n"
            edges = np.concatenate([[0], np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n")) + 1])
            yield _Lines(content, edges, number)
            number += len(edges) - 1


def _parsed(content: bytes, starts: np.ndarray) -> pa.Table:
    """Arrow's cost is rows times keys, so it may meet new keys only in a small piece, until all have been counted."""
    cuts = [*starts[np.unique(starts // _PIECE_BYTES, return_index=True)[1]].tolist(), len(content)]
    kinds = (pa.struct(_parse(content[start:stop]).schema) for start, stop in itertools.pairwise(cuts))
    first = next(kinds)
    paths = set(_paths(first))
    require(len(paths) <= MAX_TYPED_KEYS)
    with contextlib.suppress(pa.ArrowInvalid):
        return _parse(content, pa.schema(_without_times(first)), "error")
    for kind in kinds:
        paths.update(_paths(kind))
        require(len(paths) <= MAX_TYPED_KEYS)
    table = _parse(content)
    found = pa.struct(table.schema)
    return table if (wanted := _without_times(found)) == found else _parse(content, pa.schema(wanted))


def _parse(content: bytes, schema: pa.Schema | None = None, on_new_key: str = "infer") -> pa.Table:
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    parsing = pyarrow.json.ParseOptions(schema, unexpected_field_behavior=on_new_key)
    return pyarrow.json.read_json(pa.BufferReader(content), reading, parsing)


def _without_times(kind: pa.DataType) -> pa.DataType:
    """Replaces timestamps with strings, since Arrow parses any text that looks like a date."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _paths(kind: pa.DataType, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    require(len(above) < MAX_TYPED_KEYS)
    for index in range(kind.num_fields):
        path = (*above, kind.field(index).name)
        yield path
        yield from _paths(kind.field(index).type, path)


def _at(value: Any, path: tuple[str | int, ...]) -> Any:
    for step in path:
        if value is not None:
            value = value.get(step) if isinstance(step, str) else value[step]
    return value
