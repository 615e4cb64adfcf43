"""Turns a cached table into the Arrow table that `read_manifest` returns."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.labels import column_of_label_lists
from speech_datamodule.corpus.selection import identities
from speech_datamodule.formats.parsers.parts import quoted
from speech_datamodule.formats.readers.arrow_files import JSON_MARK
from speech_datamodule.formats.readers.arrow_rows import METADATA_KEY
from speech_datamodule.storage.locations import Locator, parse_location
from speech_datamodule.table.array_cells import as_lists
from speech_datamodule.table.clip_columns import with_paths
from speech_datamodule.table.columns import Kind, holds_json, is_extra, type_of
from speech_datamodule.table.facts import IDENTITY, MANIFEST_ROW, PARENT, SHARDS, TEXT_PROBLEM, WINDOW_START
from speech_datamodule.table.strings import joined
from speech_datamodule.table.table import Table
from speech_datamodule.util.errors import DeniedError
from speech_datamodule.util.limits import MAX_TYPED_KEYS
from speech_datamodule.util.urls import is_http, is_url

# The first two only repeat the audio column, to save time. The others say which row a row came from.
_NOT_SHOWN = ("archive", "offset", MANIFEST_ROW, PARENT, WINDOW_START)
_NOT_RELATIVE = r"^$|^/|^[\w+.:-]+://|\|$"


def as_arrow(table: Table, locator: Locator) -> pa.Table:
    """Returns the table as a user sees it. Audio paths are absolute, so that it can be saved or joined to others."""
    shown: dict[str, Any] = {}
    left_out = _left_out(table)
    for column in table.columns:
        name = type_of(column).field
        if column in left_out:
            continue
        if is_extra(column) and name in table.columns and name not in left_out:
            name = f"original_{name}"
        if holds_json(column):
            shown |= _nested(table, column, name, locator)
            continue
        shown[name] = _flat(table, column, locator)
    # A column outlives the metadata, which is lost in pandas and when tables are joined.
    channel = table.facts.conventions.channel
    if channel is not None and not table.has("archive"):
        shown["channel"] = shown.get("channel", pa.nulls(len(table), pa.int64())).fill_null(channel)
    if table.facts.ids == "made":
        shown[IDENTITY] = identities(table)
    if TEXT_PROBLEM in shown:
        shown["text"] = pc.if_else(pc.equal(shown.pop(TEXT_PROBLEM), ""), shown["text"], None)
    facts = dataclasses.replace(table.facts, audio_folders=list(locator.folders))
    order = sorted(shown, key=lambda name: (name != "id", name != "audio", name.startswith("_")))
    return pa.table(
        {name: shown[name] for name in order}, metadata={METADATA_KEY: json.dumps(dataclasses.asdict(facts))}
    )


def _left_out(table: Table) -> set[str]:
    """Lists in the place of the audio or the label are a further column, which is shown under that name."""
    names = set(_NOT_SHOWN)
    if not table.has_audio or (table.facts.lacks_audio and holds_json(table.column_for("audio") or "")):
        names.add("audio")
    if table.facts.are_labels_speakers or column_of_label_lists(table):
        names.add("label")
    return names


def _flat(table: Table, column: str, locator: Locator) -> pa.Array:
    cells = with_whole_paths(table, column, table.columns[column])
    # Its few values are long.
    if column == SHARDS:
        return cells
    if isinstance(cells, pa.DictionaryArray):
        cells = cells.dictionary_decode()
    return absolute_locations(cells, locator) if column in ("audio", "cmvn") else _typed(column, cells)


def with_whole_paths(table: Table, column: str, cells: pa.Array) -> pa.Array:
    paths = {shard.name: shard.where for shard in table.shards.shards if shard.name}
    return with_paths(column, cells, paths) if paths and column in table.clip_columns else cells


def _nested(table: Table, column: str, name: str, locator: Locator) -> dict[str, Any]:
    """Returns the column with Arrow's types, or as JSON text and its mark if those would change a cell."""
    if table.kind(column) is Kind.ARRAY and (lists := as_lists(table.array_cells(column))) is not None:
        return {name: lists}
    cells = with_whole_paths(table, column, table.cells(column))
    has_single = {"audio": table.has_audio, "label": table.has("label") and not table.facts.are_labels_speakers}
    if has_single.get(name):
        single = _flat(table, name, locator)
        cells = pc.if_else(pc.equal(single, ""), cells, quoted(single))
    with contextlib.suppress(pa.ArrowException, OverflowError, RecursionError):
        values = list(map(json.loads, cells.to_pylist()))
        if not pc.match_substring(cells, "{").true_count:
            return {name: pa.array(values)}
        if len(set(_key_paths(values))) <= MAX_TYPED_KEYS:
            typed = pa.array(values)
            # Arrow gives every mapping every key, in one order and with one type.
            if json.dumps(typed.to_pylist()) == json.dumps(values):
                return {name: typed}
    return {name: cells, JSON_MARK + name: pa.repeat(True, len(table))}


def _typed(column: str, cells: pa.Array) -> pa.Array:
    """Converts numeric text to numbers, and missing values to null."""
    if not pa.types.is_large_string(cells.type):
        return pc.if_else(pc.less(cells, 0) if pa.types.is_integer(cells.type) else pc.is_nan(cells), None, cells)
    if is_extra(column) and pc.any(is_filled := pc.not_equal(cells, "")).as_py():
        # An id such as 007 must keep its zeros, and a long one its digits.
        for kind, decimals in ((pa.int64(), ""), (pa.float64(), r"(\.\d+([eE][-+]?\d+)?)?")):
            if pc.all(pc.match_substring_regex(cells, rf"^(-?(0|[1-9]\d{{0,14}}){decimals})?$")).as_py():
                return pc.if_else(is_filled, cells, None).cast(kind)
    return cells


def _key_paths(value: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(value, list):
        for item in value:
            yield from _key_paths(item, above)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (*above, key)
            yield from _key_paths(item, (*above, key))


def absolute_locations(locations: pa.Array, locator: Locator) -> pa.Array:
    """Makes relative paths absolute. Only the first file of each folder is looked for, and the rest follow it."""
    folders = locator.folders

    def url_of(start: str, location: str) -> str:
        path = parse_location(location)[0]
        return locator.retrying(location, lambda: locator.join(start, path)) + location[len(path) :]

    is_fixed = pc.match_substring_regex(locations, _NOT_RELATIVE)
    groups = pc.dictionary_encode(pc.if_else(is_fixed, "/", pc.replace_substring_regex(locations, "[^/]*$", "")))
    firsts = locations.take(pc.index_in(pa.array(range(len(groups.dictionary)), pa.int32()), groups.indices))
    found_under: dict[str, str] = {}
    found = (_start_folder(locator, found_under, location) for location in firsts.to_pylist())
    starts = pa.array((folder.rstrip("/") + "/" for folder in found), pa.large_string()).take(groups.indices)
    absolute = pc.if_else(is_fixed, locations, joined(starts, locations))
    if not any(map(is_http, folders)):
        return absolute
    is_special = pc.and_not(pc.match_substring_regex(locations, "[%#?]"), is_fixed)
    urls = map(url_of, starts.filter(is_special).to_pylist(), locations.filter(is_special).to_pylist())
    return pc.replace_with_mask(absolute, is_special, pa.array(urls, absolute.type))


def _start_folder(locator: Locator, found_under: dict[str, str], location: str) -> str:
    """Returns the first of the locator's folders that has the file, or the first of all if none does.

    Each remote look-up is a request. So `found_under` keeps the answer for each top-level folder of the paths.
    """
    folders, path = locator.folders, parse_location(location)[0]
    if len(folders) == 1 or re.search(_NOT_RELATIVE, location):
        return folders[0]
    top = path.partition("/")[0] if "/" in path else ""
    if top in found_under:
        return found_under[top]
    found = next((folder for folder in folders if _has_file(locator, folder, path)), None)
    if found and is_url(found):
        found_under[top] = found
    return found or folders[0]


def _has_file(locator: Locator, folder: str, path: str) -> bool:
    if not is_url(folder):
        return os.path.exists(os.path.join(folder, path))

    def attempt() -> bool:
        with contextlib.suppress(FileNotFoundError), locator.blob(locator.join(folder, path), partly=True):
            return True
        return False

    try:
        return locator.retrying(path, attempt)
    except DeniedError:
        # Training would look no further either. The denial is reported when the row is read.
        return True
