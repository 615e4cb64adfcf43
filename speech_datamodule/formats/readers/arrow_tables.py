"""Reads an Arrow table that a user gives as a source."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.guessing import unknown_manifest
from speech_datamodule.formats.parsers.cells import Cells
from speech_datamodule.formats.parsers.parts import from_parts, quoted
from speech_datamodule.formats.parsers.records import is_entered
from speech_datamodule.formats.readers.arrow_files import (
    BATCH_ROWS,
    JSON_MARK,
    of_table,
    require_distinct_columns,
    with_plain_times,
)
from speech_datamodule.formats.readers.arrow_rows import METADATA_KEY, is_further
from speech_datamodule.formats.readers.columns import USUAL_NAMES, from_cells, with_users
from speech_datamodule.formats.readers.embedded_audio import holds_audio
from speech_datamodule.formats.shards.published import with_present_shards
from speech_datamodule.formats.shards.store import ShardStore
from speech_datamodule.formats.shards.tables import in_memory
from speech_datamodule.table.array_cells import encoded, is_array_type, is_list
from speech_datamodule.table.blocks import Part, blocks, converted, gathered
from speech_datamodule.table.caching import cached_table, table_hash
from speech_datamodule.table.columns import STANDARD, Kind, extra_column, is_extra, type_of
from speech_datamodule.table.facts import (
    INTERNAL,
    PROBLEM,
    SHARDS,
    TEXT_PROBLEM,
    Facts,
    Reading,
    plain_name,
)
from speech_datamodule.table.strings import joined
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import ManifestError

_NAMES = {**USUAL_NAMES, **{name: [name] for name in (*STANDARD, "cmvn") if name not in USUAL_NAMES}}


def read_arrow(cache: Cache, store: ShardStore, name: str, given: pa.Table, options: Manifest) -> Table:
    origin = Path(f"the Arrow table {name!r}")
    if given.num_rows == 0:
        raise ManifestError(f"{origin} has no rows. Add rows, or leave it out.")
    require_distinct_columns(origin, given.column_names)
    version = table_hash(given)
    key = ["arrow", name, version, options.mapping, options.ignore, options.audio_is_optional]
    if any(map(holds_audio, given.schema.types)):
        rows = in_memory(store, of_table(name, given), version, options)
        return cached_table(
            cache, name, origin, lambda: from_shard_parts(origin, rows.parts(), options), [key, rows.key], []
        )
    table = cached_table(cache, name, origin, lambda: read_cells(origin, given, options), key, [])
    return with_present_shards(cache, store, table, None)


def from_shard_parts(origin: Path | str, parts: Iterable[Part], options: Manifest) -> Reading:
    # In FLEURS, `id` is the sentence, which several people read.
    columns, facts = from_parts(origin, parts, ids_may_repeat=True, audio_is_optional=options.audio_is_optional)
    if "file_name" in facts.headers and SHARDS not in columns:
        facts.audio_folders = [""]
    return columns, facts


def read_cells(origin: Path | str, given: pa.Table, options: Manifest) -> Reading:
    given = with_plain_times(given)
    names = with_users(_NAMES, options)
    while any(pa.types.is_struct(field.type) and is_entered(field.name, names) for field in given.schema):
        given = given.flatten()
    arrays = {plain_name(name): column for name, column in zip(given.column_names, given.columns, strict=True)}
    internal = {name: arrays.pop(name) for name in INTERNAL if name in arrays}
    texts_of_json = _take_marked(origin, arrays)
    audio = next((name for name in names["audio"] if name in arrays), None)
    if not (audio or options.audio_is_optional):
        raise unknown_manifest(origin, given.slice(0, 1).to_pylist()[0])

    def place(row: int) -> str:
        return f"row {row + 1}"

    blank = pa.chunked_array([pa.repeat(pa.scalar("", pa.large_string()), len(given))])
    cells = {}
    for name, column in arrays.items():
        is_nested = pa.types.is_nested(column.type) or is_array_type(column.type)
        # Such a column is filled in below.
        cells[name] = blank if is_nested and is_further(name, names) else _as_text(column)
    if "label" in arrays and (cells["label"] is blank or "label" in texts_of_json):
        names = {**names, "label": [field for field in names["label"] if field != "label"]}
    listed = None
    if audio and (audio in texts_of_json or is_list(arrays[audio].type)):
        listed = texts_of_json[audio] if audio in texts_of_json else _as_json(arrays[audio])
        cells[audio] = gathered(map(_single_paths, blocks(listed)))
    columns, facts = from_cells(Cells(Path(origin), cells, place), names, audio_is_optional=True)
    for header, column in list(facts.headers.items()):
        if is_extra(column) and (header in texts_of_json or not _is_text(arrays[header].type)):
            del columns[column]
            kind = Kind.JSON
            if header in texts_of_json:
                stored = texts_of_json[header]
            elif is_array_type(arrays[header].type):
                kind = Kind.ARRAY
                stored = _as_arrays(arrays[header])
            else:
                stored = _as_json(arrays[header])
            facts.headers[header] = extra_column(header, kind)
            columns[facts.headers[header]] = stored
    if listed is not None:
        facts.headers |= dict.fromkeys((audio or "", "audio"), extra_column("audio", Kind.JSON))
        columns[facts.headers["audio"]] = listed
    columns |= {name: _filled(name, column) for name, column in internal.items()}
    is_bad = pc.equal(columns["audio"], "")
    if not options.audio_is_optional and pc.any(is_bad).as_py():
        problems = _problems(is_bad, "it names no audio")
        earlier_problems = columns.get(PROBLEM, problems)
        columns[PROBLEM] = pc.if_else(pc.equal(earlier_problems, ""), problems, earlier_problems)
    text = next((arrays[name] for name in names["text"] if name in arrays), None)
    if text is not None and text.null_count:
        columns[TEXT_PROBLEM] = _problems(text.is_null(), "it has no text, though other rows do")
    if saved := (given.schema.metadata or {}).get(METADATA_KEY):
        earlier = Facts.of_saved(json.loads(saved))
        headers = {header: column for header, column in earlier.headers.items() if column in columns} | facts.headers
        ids = earlier.ids if facts.ids == "given" else facts.ids
        facts = dataclasses.replace(earlier, headers=headers, repeated_ids=facts.repeated_ids, ids=ids, notes=[])
        if facts.conventions.channel is not None and "channel" in columns:
            _settle_channel(columns, facts)
    facts.has_earlier_index = SHARDS in columns
    return columns, facts


def _filled(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = type_of(name).kind
    return converted(column, lambda some: some.cast(kind.arrow_type).fill_null(kind.blank))


def _take_marked(origin: Path | str, arrays: dict[str, pa.ChunkedArray]) -> dict[str, pa.ChunkedArray]:
    """Removes the marks of `read_manifest`, and returns the cells of the columns that they mark."""
    found = {}
    for mark in [name for name in arrays if name.startswith(JSON_MARK)]:
        is_json = arrays.pop(mark).fill_null(False)
        name = mark.removeprefix(JSON_MARK)
        if name not in arrays or not _is_text(arrays[name].type):
            continue
        texts = arrays[name].cast(pa.large_string()).combine_chunks()
        if is_json.combine_chunks().false_count:
            texts = pc.if_else(is_json.combine_chunks(), texts, quoted(texts))
        found[name] = pa.chunked_array([texts.fill_null("null")])
        for row, cell in enumerate(found[name], start=1):
            try:
                json.loads(cell.as_py())
            except ValueError:
                raise ManifestError(
                    f"{origin}, row {row}: its {name} is not JSON. Write it as JSON, or remove the column {mark}."
                ) from None
    return found


def _single_paths(cells: pa.Array) -> pa.Array:
    values = map(json.loads, cells.to_pylist())
    return pa.array((value if isinstance(value, str) else "" for value in values), pa.large_string())


def _as_arrays(column: pa.ChunkedArray) -> pa.ChunkedArray:
    pieces = (
        chunk[start : start + BATCH_ROWS] for chunk in column.chunks for start in range(0, len(chunk), BATCH_ROWS)
    )
    return gathered(pa.array(encoded(piece), pa.large_binary()) for piece in pieces)


def _settle_channel(columns: dict[str, Any], facts: Facts) -> None:
    """`read_manifest` gives the format's channel to each of its rows, so any other row is from another table."""
    if (np.asarray(columns["channel"]) == facts.conventions.channel).all():
        del columns["channel"]
        facts.headers = {header: column for header, column in facts.headers.items() if column != "channel"}
    else:
        facts.conventions.channel = None


def _problems(is_bad: pa.ChunkedArray, problem: str) -> pa.ChunkedArray:
    return pc.if_else(is_bad, joined("row ", pa.array(range(1, len(is_bad) + 1)), f": {problem}. Fill it in"), "")


def _is_text(kind: pa.DataType) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in (pa.string(), pa.large_string())


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_nested(column.type) or is_array_type(column.type):
        return _as_json(column)
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    return column.cast(pa.large_string()).fill_null("")


def _as_json(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.large_string()).fill_null("null")
    parts = (column[start : start + 10_000].to_pylist() for start in range(0, len(column), 10_000))
    return pa.chunked_array(([json.dumps(cell, default=str) for cell in part] for part in parts), pa.large_string())
