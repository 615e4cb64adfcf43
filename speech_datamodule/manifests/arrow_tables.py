"""Arrow tables in memory: those that users give as a source, and those that `read_manifest` gives them."""

import contextlib
import dataclasses
import io
import json
import os
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import xxhash

from speech_datamodule.cache import Cache
from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.caching import cached_table
from speech_datamodule.manifests.cells import Cells
from speech_datamodule.manifests.columns import USUAL_NAMES, from_cells, with_users
from speech_datamodule.manifests.delimited import plain_name
from speech_datamodule.manifests.facts import (
    ALTERATIONS,
    IDENTITY,
    INTERNAL,
    MANIFEST_ROW,
    PROBLEM,
    TEXT_PROBLEM,
    Facts,
    Reading,
)
from speech_datamodule.manifests.guessing import unknown_manifest
from speech_datamodule.manifests.parquet import holds_bytes, read_parquet_files
from speech_datamodule.manifests.parts import COUNTS
from speech_datamodule.manifests.selection import identities
from speech_datamodule.manifests.strings import joined
from speech_datamodule.manifests.table import Table
from speech_datamodule.source import Manifest
from speech_datamodule.storage.locations import EMBEDDED, Locator, parse_location
from speech_datamodule.urls import is_http, is_url

_METADATA = b"speech_datamodule"
_NAMES = {**USUAL_NAMES, **{name: [name] for name in (*COUNTS, "cmvn")}}
# These only repeat the audio column, to save time.
_NOT_SHOWN = ("archive", "offset", MANIFEST_ROW)
_NOT_RELATIVE = r"^$|^/|^[\w+.:-]+://|\|$"


class _Hasher(io.RawIOBase):
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self.hash.update(content)
        return len(content)


def read_arrow(cache: Cache, name: str, given: pa.Table, options: Manifest) -> Table:
    origin = Path(f"the Arrow table {name!r}")
    if given.num_rows == 0:
        raise ManifestError(f"{origin} has no rows. Add rows, or leave it out.")
    with pa.ipc.new_stream(hasher := _Hasher(), given.schema) as writer:
        writer.write_table(given)

    def read(embedded: BinaryIO) -> Reading:
        if not any(map(holds_bytes, given.schema)):
            return _read_cells(origin, given, options)
        pyarrow.parquet.write_table(given, file := pa.BufferOutputStream(), compression="none")
        return read_parquet_files(origin, [(Path(name), pa.BufferReader(file.getvalue()))], options, embedded)

    return cached_table(cache, name, origin, read, ["arrow", name, hasher.hash.hexdigest(), dict(options.columns)], [])


def _read_cells(origin: Path, given: pa.Table, options: Manifest) -> Reading:
    arrays = {plain_name(name): column for name, column in zip(given.column_names, given.columns, strict=True)}
    if len(arrays) < given.num_columns:
        raise ManifestError(f"{origin} has two columns of one name, among {given.column_names}. Rename one.")
    internal = {name: arrays.pop(name) for name in INTERNAL if name in arrays}
    names = with_users(_NAMES, options)
    if not arrays.keys() & names["audio"]:
        raise unknown_manifest(origin, given.slice(0, 1).to_pylist()[0])

    def place(row: int) -> str:
        return f"row {row + 1}"

    cells = {name: _as_text(column) for name, column in arrays.items()}
    is_bad = pc.equal(cells[audio := next(name for name in names["audio"] if name in cells)], "")
    cells[audio] = pc.if_else(is_bad, "(none)", cells[audio])
    columns, facts = from_cells(Cells(origin, cells, place), names)
    for header, column in list(facts.headers.items()):
        if ":" in column and not _is_text(arrays[header].type):
            del columns[column]
            facts.headers[header] = f"json:{header}"
            columns[facts.headers[header]] = _as_json(arrays[header])
    columns |= {
        name: column.fill_null(float("nan") if name in ALTERATIONS else "") for name, column in internal.items()
    }
    if pc.any(is_bad).as_py():
        columns["audio"] = pc.if_else(is_bad, "", columns["audio"])
        columns.setdefault(PROBLEM, _problems(is_bad, "it names no audio"))
    text = next((arrays[name] for name in names["text"] if name in arrays), None)
    if text is not None and text.null_count:
        columns[TEXT_PROBLEM] = _problems(text.is_null(), "it has no text, though other rows do")
    if saved := (given.schema.metadata or {}).get(_METADATA):
        earlier = Facts(**json.loads(saved))
        headers = {header: column for header, column in earlier.headers.items() if column in columns} | facts.headers
        ids = earlier.ids if facts.ids == "given" else facts.ids
        facts = dataclasses.replace(earlier, headers=headers, repeated_ids=facts.repeated_ids, ids=ids, notes=[])
    return columns, facts


def _problems(is_bad: pa.ChunkedArray, problem: str) -> pa.ChunkedArray:
    return pc.if_else(is_bad, joined("row ", pa.array(range(1, len(is_bad) + 1)), f": {problem}. Fill it in"), "")


def _is_text(kind: pa.DataType) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in (pa.string(), pa.large_string())


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_nested(column.type):
        return _as_json(column)
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    return column.cast(pa.large_string()).fill_null("")


def _as_json(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.large_string()).fill_null("null")
    parts = (column[start : start + 10_000].to_pylist() for start in range(0, len(column), 10_000))
    return pa.chunked_array(([json.dumps(cell, default=str) for cell in part] for part in parts), pa.large_string())


def as_arrow(table: Table, locator: Locator) -> pa.Table:
    """The table as a user sees it. Its audio has absolute paths, so that it can be mixed with others or saved."""
    shown: dict[str, Any] = {}
    for column, cells in table.columns.items():
        name = column.partition(":")[2] or column
        if column in _NOT_SHOWN or (column == "label" and table.facts.are_labels_speakers):
            continue
        if ":" in column and name in table.columns and name not in _NOT_SHOWN:
            name = f"original_{name}"
        cells = cells.dictionary_decode() if isinstance(cells, pa.DictionaryArray) else cells
        if table.is_text(column) and pc.any(pc.starts_with(cells, EMBEDDED)).as_py():
            cells = pc.replace_substring(cells, EMBEDDED, str(table.embedded.path), max_replacements=1)
        shown[name] = _absolute(cells, locator) if column in ("audio", "cmvn") else _typed(column, cells)
    if table.facts.ids == "made":
        shown[IDENTITY] = identities(table)
    if TEXT_PROBLEM in shown:
        shown["text"] = pc.if_else(pc.equal(shown.pop(TEXT_PROBLEM), ""), shown["text"], None)
    facts = dataclasses.replace(table.facts, audio_folders=list(locator.folders), digests={})
    order = sorted(shown, key=lambda name: (name != "id", name != "audio", name.startswith("_")))
    return pa.table({name: shown[name] for name in order}, metadata={_METADATA: json.dumps(dataclasses.asdict(facts))})


def _typed(column: str, cells: pa.Array) -> pa.Array:
    """Numbers as numbers, and null for what is missing."""
    if not pa.types.is_large_string(cells.type):
        return pc.if_else(pc.less(cells, 0) if pa.types.is_integer(cells.type) else pc.is_nan(cells), None, cells)
    if column.startswith("json:"):
        # A column of mixed types stays as JSON text.
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(map(json.loads, cells.to_pylist()))
    elif column.startswith("extra:") and pc.any(is_filled := pc.not_equal(cells, "")).as_py():
        # An id such as 007 must keep its zeros, and a long one its digits.
        for kind, decimals in ((pa.int64(), ""), (pa.float64(), r"(\.\d+([eE][-+]?\d+)?)?")):
            if pc.all(pc.match_substring_regex(cells, rf"^(-?(0|[1-9]\d{{0,14}}){decimals})?$")).as_py():
                return pc.if_else(is_filled, cells, None).cast(kind)
    return cells


def _absolute(locations: pa.Array, locator: Locator) -> pa.Array:
    """The first file in each folder shows where that folder is."""
    folders = locator.folders

    def url_of(start: str, location: str) -> str:
        path = parse_location(location)[0]
        return locator.retrying(location, lambda: locator.join(start, path)) + location[len(path) :]

    def start_of(location: str) -> str:
        path = parse_location(location)[0]
        found = (folder for folder in folders if is_url(folder) or os.path.exists(os.path.join(folder, path)))
        return next(found, folders[0]).rstrip("/") + "/"

    is_fixed = pc.match_substring_regex(locations, _NOT_RELATIVE)
    groups = pc.dictionary_encode(pc.if_else(is_fixed, "/", pc.replace_substring_regex(locations, "[^/]*$", "")))
    firsts = locations.take(pc.index_in(pa.array(range(len(groups.dictionary)), pa.int32()), groups.indices))
    starts = pa.array(map(start_of, firsts.to_pylist()), pa.large_string()).take(groups.indices)
    absolute = pc.if_else(is_fixed, locations, joined(starts, locations))
    if not any(map(is_http, folders)):
        return absolute
    is_special = pc.and_not(pc.match_substring_regex(locations, "[%#?]"), is_fixed)
    urls = map(url_of, starts.filter(is_special).to_pylist(), locations.filter(is_special).to_pylist())
    return pc.replace_with_mask(absolute, is_special, pa.array(urls, absolute.type))
