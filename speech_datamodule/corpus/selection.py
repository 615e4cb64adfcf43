"""Selects the rows of a table that a `Source` asks for, and adds its constant columns."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from speech_datamodule.config.source import Source
from speech_datamodule.corpus.joins import IS_UNJOINED, Gap, Joined
from speech_datamodule.corpus.where import Condition
from speech_datamodule.table.blocks import Column, blocks, gathered, taken
from speech_datamodule.table.caching import derived_table, some_rows
from speech_datamodule.table.columns import SETTABLE, Kind, Owner, extra_column, holds_json, is_extra
from speech_datamodule.table.facts import IDENTITY, MANIFEST_ROW, PROBLEM, TEXT_PROBLEM, Reading, plain_name
from speech_datamodule.table.strings import joined, unsigned
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, checksum
from speech_datamodule.util.errors import ManifestError, SettingsError
from speech_datamodule.util.reporting import name_some

# 1 for a row that no source selects. It stays in the whole table, since its audio is speech all the same.
IS_UNUSABLE = "_is_unusable"
_LANGUAGES = ("source_language", "target_language")


def needs_seconds(source: Source) -> bool:
    """Whether the source's condition uses `seconds`. Parsing it also raises any error in the condition."""
    return source.where is not None and "seconds" in Condition(source.where).names


def selected(
    cache: Cache, whole: Joined, source: Source, seconds: np.ndarray | None, *, keeps_seconds: bool, may_skip: bool
) -> Table:
    """With `keeps_seconds`, `seconds` become the rows' durations, so that no header is read a second time.

    With `may_skip`, a row that a join lacks is kept as a bad row, since it may yet be skipped or excluded.
    """
    table = whole.table
    chooses = source.where is not None or source.part is not None or whole.gaps or table.has(IS_UNUSABLE)
    if not chooses and not source.constants:
        return table

    def select() -> Reading:
        rows = _selected_rows(whole, source, seconds)
        columns, facts = some_rows(table, rows)
        columns.pop(IS_UNJOINED, None)
        columns.pop(IS_UNUSABLE, None)
        for gap in whole.gaps:
            if gap.rows[rows].any():
                columns[PROBLEM] = _with_gap_named(table, gap, rows, columns.get(PROBLEM), may_skip)
        columns[MANIFEST_ROW] = rows
        if seconds is not None and keeps_seconds:
            columns["duration"] = seconds[rows]
        return _with_constants(table, (columns, facts), source.constants, len(rows))

    lengths = None if seconds is None else [checksum(seconds, "<f8"), keeps_seconds]
    options: list[Any] = [MANIFEST_ROW, source.where, source.part, source.by, source.constants, lengths]
    options += [[gap.join.on_missing, may_skip] for gap in whole.gaps]
    chosen = derived_table(cache, table, options, select)
    chosen.selected_from = table
    return chosen


def _selected_rows(whole: Joined, source: Source, seconds: np.ndarray | None) -> np.ndarray:
    table = whole.table
    unknown = {column: gap.rows for gap in whole.gaps for column in gap.columns}
    kept = np.ones(len(table), dtype=bool)
    if source.where is not None:
        kept = Condition(source.where).rows(table, seconds, unknown)
    if table.has(IS_UNUSABLE):
        kept = kept & (table.columns[IS_UNUSABLE].to_numpy() == 0)
    asked = {name: value for name in ("where", "part", "by") if (value := getattr(source, name)) is not None}
    for gap in whole.gaps:
        if gap.join.on_missing == "drop":
            kept = kept & ~gap.rows
            asked["join"] = gap.origin
    rows = np.flatnonzero(kept)
    if source.part is not None:
        column = table.require_column(source.by or "id", is_own=True)
        # A join must not move a row to another part.
        places = _places(whole.unjoined if column == "id" else table, column, rows)
        is_inside = (places >= source.part[0]) & (places < source.part[1])
        if column in unknown:
            is_inside |= unknown[column][rows]
        rows = rows[is_inside]
    if len(rows) == 0:
        raise ManifestError(
            f"The source {table.name} keeps none of the {len(table)} rows of {table.manifest}, with "
            f"{', '.join(f'{name}={value!r}'[:200] for name, value in asked.items())}. Widen that selection."
        )
    return rows


def _with_gap_named(table: Table, gap: Gap, rows: np.ndarray, problems: Column | None, may_skip: bool) -> Column:
    is_missing = gap.rows[rows]
    remedy = "Add what it lacks, or leave such rows out with join={'path': ..., 'on_missing': 'drop'}"
    if not may_skip or is_missing.all():
        ids = [table.value("id", row) for row in rows[is_missing][:5].tolist()]
        raise ManifestError(
            f"{gap.origin} lacks {is_missing.sum():,} of the {len(rows):,} ids of the source {table.name}: "
            f"{name_some(ids, int(is_missing.sum()))}. {remedy}."
        )
    said = joined("id ", taken(table.columns["id"], rows), f": {gap.origin} lacks it. {remedy}")
    return pc.if_else(is_missing, said, "" if problems is None else problems)


def identities(table: Table) -> Column:
    """Returns a value that identifies each row whatever the order of the rows, which a made-up id may not do."""
    columns = table.columns
    if IDENTITY in columns:
        return columns[IDENTITY]
    if table.facts.ids == "numbered":
        return gathered(pc.replace_substring_regex(ids, r"#\d+$", "") for ids in blocks(columns["id"]))
    if table.facts.ids == "given":
        return columns["id"]
    parts = [blocks(unsigned(columns["audio"]))]
    parts += [blocks(columns[name]) for name in ("start", "first_sample") if name in columns]
    spans = gathered(joined(*some, separator=" ") for some in zip(*parts, strict=True))
    if not table.facts.lacks_audio:
        return spans
    return pc.if_else(table.without_audio(), _content_hashes(table), spans)


def _content_hashes(table: Table) -> Column:
    """A row with no audio is known by its other cells. It must never change."""
    names = sorted(name for name in (*table.columns_of(Owner.MANIFEST), "text", "source_text") if table.has(name))

    def hashes(cells: Sequence[pa.Array]) -> pa.Array:
        rows = zip(*(some.cast(pa.large_binary()).to_pylist() for some in cells), strict=True)
        # A column that other rows add does not count.
        filled = ([cell for cell in row if cell not in (b"", b"null")] for row in rows)
        return pa.array((xxhash.xxh3_64_hexdigest(b"\0".join(row)) for row in filled), pa.large_string())

    return gathered(map(hashes, zip(*(blocks(table.columns[name]) for name in names or ["id"]), strict=True)))


def _places(table: Table, column: str, rows: np.ndarray) -> np.ndarray:
    """Returns the XXH3 hash of each row's value, as a number from 0 up to 1. It must never change."""
    cells = identities(table) if column == "id" else table.cells(column)
    if isinstance(cells, pa.DictionaryArray):
        return _hashed(cells.dictionary)[cells.indices.to_numpy()[rows]]
    return np.concatenate([_places_of(some, is_json=holds_json(column)) for some in blocks(cells)])[rows]


def _places_of(cells: pa.Array, *, is_json: bool) -> np.ndarray:
    cells = cells.cast(pa.large_string())
    if is_json:
        # A value must fall in the same part whether its column is stored as JSON or as text.
        distinct = pc.dictionary_encode(cells)
        values = [json.loads(cell) if cell[0] in '"n' else cell for cell in distinct.dictionary.to_pylist()]
        return _hashed(pa.array(values, pa.large_string()).fill_null(""))[distinct.indices.to_numpy()]
    return _hashed(cells)


def _hashed(texts: pa.Array) -> np.ndarray:
    cells = (cell for some in blocks(texts.cast(pa.large_binary())) for cell in some.to_numpy(zero_copy_only=False))
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, cells), np.uint64, len(texts))
    # The top 53 bits, which a float holds exactly.
    return (hashes >> np.uint64(11)) / 2.0**53


def _with_constants(table: Table, read: Reading, constants: Mapping[str, Any], count: int) -> Reading:
    columns, facts = read
    # A row that is not a translation has one language, which `language` renames.
    if "language" in constants and all(name in columns for name in _LANGUAGES):
        source, target = (columns[name].cast(pa.large_string()) for name in _LANGUAGES)
        columns["source_language"] = pc.if_else(pc.equal(source, target), str(constants["language"]), source)
    for name, value in constants.items():
        header, found = plain_name(name), table.own_column(name)
        column = SETTABLE.get(header) or facts.origins.get(header) or found
        if header in ("start", "duration", "seconds") or (column and not is_extra(column) and column not in SETTABLE):
            raise SettingsError(f"Source.constants sets {name}, which must come from each row itself. Remove it.")
        if column == "channel":
            if type(value) is not int or value < 0:
                raise SettingsError(f"Source.constants.channel is {value!r}. Set it to a whole number from 0 up.")
            cell = pa.scalar(value, pa.int64())
        elif column in SETTABLE:
            if isinstance(value, bool):
                raise SettingsError(
                    f"Source.constants.{name} is {value}, which is how YAML reads no or yes. Put it in quotes."
                )
            cell = pa.scalar(str(value), pa.large_string())
        elif isinstance(value, str):
            column = extra_column(header)
            cell = pa.scalar(value, pa.large_string())
        else:
            column = extra_column(header, Kind.JSON)
            cell = pa.scalar(json.dumps(value), pa.large_string())
        if found and is_extra(found):
            columns.pop(found, None)
            facts.headers = {other: column if held == found else held for other, held in facts.headers.items()}
        columns[column], facts.headers[header] = pa.repeat(cell, count), column
        if column == "label":
            facts.has_numbered_labels, facts.label_file = False, None
        if column == "text":
            columns.pop(TEXT_PROBLEM, None)
    return columns, facts
