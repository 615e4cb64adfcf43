"""From one dict for each row, under our names, to the table's columns."""

import functools
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.cells import CHANNEL_LETTERS, repeated_ids
from speech_datamodule.manifests.delimited import plain_name
from speech_datamodule.manifests.facts import ALTERATIONS, INTERNAL, PROBLEM, TEXT_PROBLEM, Facts, Reading

TEXTS = ("text", "source_text")
LABELS = ("id", "audio", "speaker", "label", "source_language", "target_language")
SECONDS = ("start", "duration")
COUNTS = ("n_frames", "channel", "first_sample", "last_sample")
# A duration and an end may differ by this much, since each was rounded.
ROUNDING_SECONDS = 0.1
_OURS = frozenset((*TEXTS, *LABELS, *SECONDS, *COUNTS))


@functools.lru_cache(maxsize=4096)
def _spellings(field: str) -> tuple[str, str]:
    """As it is matched against a reader's names, and as it is kept."""
    return plain_name(field), f"extra:{field.strip().lower()}"


def renamed(record: Mapping[str, Any], names: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Each of our names takes the first of its fields that the record has. Fields also stay, as `extra:<field>`."""
    row, given = {}, {}
    for field, value in record.items():
        if value is None:
            continue
        plain, extra = _spellings(field)
        # Scores and lists of tags are called `label` too, but they are no class.
        if plain == "label" and type(value) not in (str, int):
            row[extra] = value
            continue
        given[plain] = value
        is_ours_already = plain in names and names[plain][0] == plain
        if not is_ours_already:
            row[extra] = value
    for name, fields in names.items():
        row[name] = next((given[field] for field in fields if field in given), None)
    return row


def from_records(
    path: Path | str, records: Iterable[tuple[str, Mapping[str, Any]]], *, ids_may_repeat: bool = False
) -> Reading:
    """A row with no id is named after its file, and its start. Ids that may repeat are numbered: a, a#2, a#3.

    A row that cannot be used is kept with its problem, since it may be left out or skipped later.
    """
    cells: dict[str, list[Any]] = {}
    places: list[str] = []
    uses, has_made_ids = Counter[str](), False
    for place, record in records:
        row = _checked_row(place, record)
        if ids_may_repeat or not row.get("id"):
            has_made_ids |= not row.get("id") and PROBLEM not in row
            name = row.get("id") or (_name_of_span(row) if row["audio"] else place)
            uses[name] += 1
            row["id"] = name if uses[name] == 1 else f"{name}#{uses[name]}"
        for name in row.keys() - cells.keys():
            cells[name] = [None] * len(places)
        for name, column in cells.items():
            column.append(row.get(name))
        places.append(place)
    if not places:
        raise ManifestError(f"{path} has no rows. Add rows, or leave this manifest out.")
    for name, kind in (("text", TEXT_PROBLEM), ("n_frames", PROBLEM)):
        if None in cells.get(name, ()):
            problems = cells.setdefault(kind, [None] * len(places))
            for index in (index for index, cell in enumerate(cells[name]) if cell is None):
                problems[index] = (
                    problems[index] or f"{places[index]}: it has no {name}, though other rows do. Fill it in"
                )
    if all(cells.get(PROBLEM, [None])):
        raise ManifestError(f"{path}, {cells[PROBLEM][0]}.")

    def error_at(row: int, problem: str) -> ManifestError:
        return ManifestError(f"{path}, {places[row]}: {problem}")

    columns, headers = _columns(cells)
    facts = Facts(headers=headers, repeated_ids=repeated_ids(columns["id"], error_at))
    facts.ids = "made" if has_made_ids else "numbered" if ids_may_repeat else "given"
    return columns, facts


def _checked_row(place: str, record: Mapping[str, Any]) -> dict[str, Any]:
    row, problem = {}, record.get(PROBLEM)
    for name, value in record.items():
        try:
            if value is not None:
                row[name] = _checked(name, value)
        except ValueError as error:
            problem = problem or f"{error}. Fix that row, or set data.manifest.columns"
    # A reader of whole clips names no start.
    if "end" in row and "start" in record:
        try:
            span = _number(
                "the time from its start to its end", _number("end", row["end"]) - row.setdefault("start", 0)
            )
            if abs(row.setdefault("duration", span) - span) > ROUNDING_SECONDS:
                problem = problem or "its duration is not the time from its start to its end. Fix or remove one of them"
        except ValueError as error:
            problem = problem or f"{error}. Write both as seconds from the start of the file"
    if not row.setdefault("audio", ""):
        problem = problem or "it names no audio. Fix that row, or set data.manifest.columns"
    return row | {PROBLEM: f"{place}: {problem}"} if problem else row


def _name_of_span(row: Mapping[str, Any]) -> str:
    stem = Path(row["audio"]).stem
    return f"{stem}@{row['start']:g}" if "start" in row else stem


def _checked(name: str, value: Any) -> Any:
    if name not in _OURS:
        return value
    if name in TEXTS:
        return _text(name, value)
    if name in LABELS:
        return _text(name, value).strip()
    if name == "channel" and isinstance(value, str):
        value = CHANNEL_LETTERS.get(value, value)
    number = _number(name, value)
    if name in SECONDS:
        return number
    if not number.is_integer():
        raise ValueError(f"{name} is {number:g}, which is not a whole number")
    return int(number)


def _text(name: str, value: Any) -> str:
    text = str(value)
    has_lone_surrogate = not text.isprintable() and text != text.encode(errors="replace").decode()
    if type(value) not in (str, int) or has_lone_surrogate:
        raise ValueError(f"{name} is {text[:40]!r}, which is not text")
    return text


def _number(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not 0 <= number < 1e12:
        raise ValueError(f"{name} is {str(value)[:40]!r}, which is not a number from 0 up")
    return number


def _columns(cells: Mapping[str, list[Any]]) -> tuple[dict[str, pa.Array], dict[str, str]]:
    """The columns, and which one holds each field. A field that equals a column of ours is not stored again."""
    columns = {name: _our_column(name, cells[name]) for name in sorted(cells.keys() & _OURS)}
    headers = {name: name for name in columns}
    columns |= {name: _our_column(name, cells[name]) for name in INTERNAL if name in cells}
    for name in sorted(cells.keys() - _OURS - {*INTERNAL}):
        field = name.removeprefix("extra:").lower()
        values = cells[name]
        if same := next((ours for ours in (*TEXTS, *LABELS) if cells.get(ours) == values), None):
            headers[field] = same
            continue
        if all(type(value) is str for value in values):
            headers[field] = f"extra:{field}"
        else:
            headers[field] = f"json:{field}"
            values = [json.dumps(value, default=str) for value in values]
        columns[headers[field]] = pa.array(values, pa.large_string())
    return columns, headers


def _our_column(name: str, cells: list[Any]) -> pa.Array:
    if name in (*SECONDS, *ALTERATIONS):
        return pa.array(cells, pa.float64()).fill_null(math.nan)
    if name in COUNTS:
        return pa.array(cells, pa.int64()).fill_null(-1)
    return pa.array(cells, pa.large_string()).fill_null("")
