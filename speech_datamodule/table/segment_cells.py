"""A row's timed segments are a JSON list in its column `segments`. This turns such cells into columns, and back."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from speech_datamodule.table.blocks import BLOCK_ROWS, Column, Part, blocks, gathered, spilled
from speech_datamodule.table.columns import Kind, extra_column
from speech_datamodule.table.strings import edges_and_bytes, joined

FIELD = "segments"
COLUMN = extra_column(FIELD, Kind.JSON)
# Some segments, with times from the start of their row. Blank is "" or -1.
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "start": pa.float64(),
        "end": pa.float64(),
        "speaker": pa.large_string(),
        "text": pa.large_string(),
        "channel": pa.int64(),
    }
)
# Times that differ by less are the same.
TOLERANCE_SECONDS = 0.02

_ITEM = pa.struct(list(SCHEMA)[1:])
_NAMES = {
    "start": ("start", "start_time", "begin", "begin_time", "offset"),
    "end": ("end", "end_time", "stop"),
    "duration": ("duration",),
    "speaker": ("speaker", "speaker_id", "spk", "label"),
    "text": ("text", "transcript", "word"),
    "channel": ("channel",),
}
_BLANKS = {"speaker": "", "text": "", "channel": -1}
_BYTES_AT_ONCE = 1 << 22

# Makes the error for a row's number and its problem.
ErrorAt = Callable[[int, str], Exception]


def as_cells(segments: pa.Table, is_known: np.ndarray) -> Column:
    """Takes segments in the order of their rows. A row that is not known has null, and not an empty list."""
    edges = np.searchsorted(segments["row"].to_numpy(), np.arange(len(is_known) + 1))

    def some(first: int, stop: int) -> pa.Array:
        own = segments.slice(edges[first], edges[stop] - edges[first])
        lists = pa.LargeListArray.from_arrays(edges[first : stop + 1] - edges[first], _as_objects(own))
        cells = joined("[", pc.binary_join(lists, pa.scalar(", ", pa.large_string())), "]")
        return pc.if_else(is_known[first:stop], cells, "null")

    return gathered(some(first, stop) for first, stop in _ranges(edges, BLOCK_ROWS))


def of_cells(cells: Column, error_at: ErrorAt) -> pa.Table:
    """Returns the segments of all the cells, in the order in which they are written."""

    def parts() -> Iterator[Part]:
        done = 0
        for block in blocks(cells):
            block = block.cast(pa.large_string())
            for first, stop in _ranges(edges_and_bytes(block)[0], _BYTES_AT_ONCE):
                yield _parsed(block[first:stop], done + first, error_at)
            done += len(block)

    return pa.concat_tables(pa.table(part, SCHEMA) for part in spilled(parts()))


def _ranges(edges: np.ndarray, size: int) -> Iterator[tuple[int, int]]:
    """Yields ranges of rows that each hold about `size`. Row k holds what lies between edges k and k + 1."""
    cuts = np.unique([0, *np.searchsorted(edges, np.arange(edges[0], edges[-1], size)), len(edges) - 1]).tolist()
    return itertools.pairwise(cuts)


def _as_objects(segments: pa.Table) -> pa.Array:
    fields = {name: segments[name].combine_chunks() for name in SCHEMA.names[1:]}
    parts = ['{"start": ', fields["start"], ', "end": ', fields["end"]]
    for name, blank in _BLANKS.items():
        written = fields[name] if name == "channel" else _quoted(fields[name])
        parts.append(pc.if_else(pc.equal(fields[name], blank), "", joined(f', "{name}": ', written)))
    return joined(*parts, "}")


def _quoted(texts: pa.Array) -> pa.Array:
    needs_escapes = pc.match_substring_regex(texts, r'["\\\x00-\x1f]')
    escaped = [json.dumps(text, ensure_ascii=False) for text in texts.filter(needs_escapes).to_pylist()]
    return pc.replace_with_mask(joined('"', texts, '"'), needs_escapes, pa.array(escaped, pa.large_string()))


def _parsed(cells: pa.Array, first_row: int, error_at: ErrorAt) -> Part:
    lists = _parsed_by_arrow(cells)
    if lists is None:
        values = []
        for row, cell in enumerate(cells.to_pylist(), start=first_row):
            try:
                values.append(list(map(_with_our_names, _items(cell))))
            except ValueError as error:
                raise error_at(row, str(error)) from None
        lists = pa.array(values, pa.list_(_ITEM))
    fields = dict(zip(SCHEMA.names[1:], lists.flatten().flatten(), strict=True))
    fields |= {name: fields[name].fill_null(blank) for name, blank in _BLANKS.items()}
    return {"row": pc.add(pc.list_parent_indices(lists), first_row), **fields}


def _parsed_by_arrow(cells: pa.Array) -> pa.Array | None:
    """Returns None unless every segment has just our names and types."""
    edges, content = edges_and_bytes(joined('{"list": ', cells, "}\n"))
    options = pyarrow.json.ParseOptions(pa.schema({"list": pa.list_(_ITEM)}), unexpected_field_behavior="error")
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=int(edges[-1]) + 1)
    try:
        lists = pyarrow.json.read_json(pa.BufferReader(content[: edges[-1]]), whole, options)["list"].combine_chunks()
    except pa.ArrowInvalid:
        return None
    starts, ends, *_ = lists.flatten().flatten()
    return None if len(lists) != len(cells) or starts.null_count or ends.null_count else lists


def _items(cell: str) -> list[Any]:
    try:
        value = json.loads(cell or "null")
        # A TSV or a Parquet file may hold the list as text.
        value = json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = cell
    # Hugging Face's datasets store a list of mappings as a mapping of lists.
    is_by_field = isinstance(value, dict) and all(isinstance(column, list) for column in value.values())
    if is_by_field and len(set(map(len, value.values()))) == 1:
        return [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    if value is not None and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise ValueError(f'its segments are {cell[:60]}. Write them as in [{{"start": 0.5, "end": 2, "text": "a"}}].')
    return value or []


def _with_our_names(item: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for ours, names in _NAMES.items():
        fields[ours] = next((item[name] for name in names if item.get(name) is not None), None)
    duration = fields.pop("duration")
    if fields["end"] is None and _is_seconds(fields["start"]) and _is_seconds(duration):
        fields["end"] = fields["start"] + duration
    if type(fields["speaker"]) is int:
        fields["speaker"] = str(fields["speaker"])
    if not (_is_seconds(fields["start"]) and _is_seconds(fields["end"])):
        raise ValueError(
            f"its segment {str(item)[:80]} needs a start, and an end or a duration, as numbers of seconds."
        )
    channel = fields["channel"]
    is_channel = channel is None or (type(channel) is int and 0 <= channel < 2**16)
    if not (is_channel and isinstance(fields["speaker"], str | None) and isinstance(fields["text"], str | None)):
        raise ValueError(
            f"its segment {str(item)[:80]} is not as expected. Write the speaker and the text as text, and the "
            "channel as a number from 0."
        )
    return fields | {"start": float(fields["start"]), "end": float(fields["end"])}


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e12
