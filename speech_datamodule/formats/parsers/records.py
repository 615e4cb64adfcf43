"""Turns one dict for each row, under our column names, into parts of the table."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from speech_datamodule.formats.parsers.cells import (
    OTHER_DURATION,
    ROUNDING_SECONDS,
    RULES,
    SECONDS,
)
from speech_datamodule.formats.parsers.delimited import require_few_columns
from speech_datamodule.formats.parsers.parts import (
    ARRAY,
    IS_MADE,
    JSON,
    LISTED_AUDIO,
    PLACE,
    TEXT,
    from_parts,
    origin_key,
)
from speech_datamodule.table.array_cells import ArrayCell
from speech_datamodule.table.blocks import Part
from speech_datamodule.table.columns import STANDARD, extra_column, type_of
from speech_datamodule.table.facts import INTERNAL, PROBLEM, Reading, plain_name
from speech_datamodule.util.urls import without_signature

# Each record comes with its place, such as "line 3".
Records = Iterable[tuple[str, Mapping[str, Any]]]

# Under this key, a row lists pairs of one of our columns and the field that filled it.
ORIGINS = "_origins"
_PART_ROWS = 1 << 14
# How far a mapping reaches into a list, and how long a list may be for an error to show its items.
_MOST_ITEMS, _MOST_ITEMS_SHOWN = 100, 4


@functools.lru_cache(maxsize=4096)
def spellings(field: str) -> tuple[str, str]:
    """Returns the name that is matched against a reader's names, and the name under which the field is kept."""
    return plain_name(field), extra_column(field.strip().lower())


def is_entered(field: str, names: Mapping[str, Sequence[str]]) -> bool:
    """Whether the user's mapping reaches into this field, as `source.path` does into `source`."""
    start = f"{spellings(field)[0]}."
    return any(fields[0].startswith(start) for fields in names.values() if fields)


def _entries(field: str, value: dict[str, Any] | list[Any]) -> list[tuple[str, Any]]:
    items = value.items() if isinstance(value, dict) else enumerate(value[:_MOST_ITEMS])
    return [(f"{field}.{key}", item) for key, item in items]


def leaves(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each value of a nested record, under the name by which a mapping reaches it."""
    found, entries = {}, list(record.items())
    for field, value in entries:
        if isinstance(value, dict) or (isinstance(value, list) and len(value) <= _MOST_ITEMS_SHOWN):
            entries += _entries(field, value)
        else:
            found[field] = value
    return found


def renamed(record: Mapping[str, Any], names: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Each of our names takes the first of its fields that the record has. Fields also stay, as `extra:<field>`."""
    row, given = {}, {}
    fields_and_values = list(record.items())
    for field, value in fields_and_values:
        if value is None:
            continue
        if type(value) in (dict, list) and is_entered(field, names):
            fields_and_values += _entries(field, value)
        plain, extra = spellings(field)
        # Scores and lists of tags are called `label` too, but they are not a class.
        if plain == "label" and type(value) not in (str, int):
            row[extra] = value
            continue
        given[plain] = value
        is_ours_already = plain in names.get(plain, ())[:1]
        if not is_ours_already:
            row[extra] = value
    row[ORIGINS] = origins = []
    for name, fields in names.items():
        row[name] = None
        for field in fields:
            if field in given:
                row[name] = given[field]
                origins.append((name, field))
                break
    return row


def from_records(
    path: Path | str, records: Records, *, ids_may_repeat: bool = False, audio_is_optional: bool = False
) -> Reading:
    """A row with no id is named after its file, and its start.

    A row that cannot be used is kept with its problem, since it may be left out or skipped later.
    """
    return from_parts(path, parts_of(path, records), ids_may_repeat=ids_may_repeat, audio_is_optional=audio_is_optional)


def parts_of(path: Path | str, records: Records) -> Iterator[Part]:
    checked = ((place, _checked_row(place, record)) for place, record in records)
    while some := list(itertools.islice(checked, _PART_ROWS)):
        places, rows = zip(*some, strict=True)
        part = {PLACE: pa.array(places, pa.large_string()), IS_MADE: pa.array([not row.get("id") for row in rows])}
        for place, row in some:
            row["id"] = row.get("id") or (_name_of_span(row) if row["audio"] else place)
        for origin in set[tuple[str, str]]().union(*(row.pop(ORIGINS, ()) for row in rows)):
            part[origin_key(*origin)] = pa.nulls(len(rows))
        names = set[str]().union(*rows)
        require_few_columns(path, len(names - STANDARD.keys()))
        for name in names:
            part |= _column(name, [row.get(name) for row in rows])
        yield part


def _column(name: str, values: list[Any]) -> Part:
    if name in STANDARD or name in INTERNAL:
        return {name: pa.array(values, type_of(name).kind.arrow_type)}
    if all(type(value) is str or value is None for value in values):
        # Half a surrogate pair can only be kept as JSON.
        with contextlib.suppress(UnicodeError):
            return {TEXT + name: pa.array(values, pa.large_string())}
    if any(type(value) is ArrayCell for value in values):
        cells = [value if type(value) is ArrayCell else json.dumps(value, default=str) for value in values]
        return {ARRAY + name: pa.array(cells, pa.large_binary())}
    texts = ["null" if value is None else json.dumps(value, default=str) for value in values]
    return {JSON + name: pa.array(texts, pa.large_string())}


def _checked_row(place: str, record: Mapping[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    problem = record.get(PROBLEM)
    for name, value in record.items():
        if value is None:
            continue
        if name == "audio" and isinstance(value, list):
            row.setdefault(LISTED_AUDIO, value)
            if any(record.get(key) is not None for key in ("start", "end", "channel")):
                problem = problem or "its audio is a list, so it cannot have one span. Give each item its own"
            continue
        rule = RULES.get(name)
        try:
            row[name] = value if rule is None else rule.of_value(name, value)
        except ValueError as error:
            problem = problem or f"{error}. Fix that row, or set data.manifest.columns"
    # A reader of whole clips names no start.
    if "end" in row and "start" in record:
        try:
            end = SECONDS.of_value("end", row["end"])
            span = SECONDS.of_value("the time from its start to its end", end - row.setdefault("start", 0))
            if abs(row.setdefault("duration", span) - span) > ROUNDING_SECONDS:
                problem = problem or OTHER_DURATION
        except ValueError as error:
            problem = problem or f"{error}. Write both as seconds from the start of the file"
    row.setdefault("audio", "")
    # The message may quote half a surrogate pair, which Arrow cannot hold.
    return row | {PROBLEM: f"{place}: {problem}".encode(errors="backslashreplace").decode()} if problem else row


def problem_of(record: Mapping[str, Any]) -> str | None:
    """Returns what is wrong with a record under our names, without a remedy."""
    problem = _checked_row("", record).get(PROBLEM)
    return problem and problem.removeprefix(": ").rpartition(". ")[0]


def _name_of_span(row: Mapping[str, Any]) -> str:
    stem = Path(without_signature(row["audio"])).stem
    return f"{stem}@{row['start']:g}" if "start" in row else stem
