"""Understands what a cell may hold for one audio: a location, or a mapping that also has its span."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from speech_datamodule.formats.guessing import SPAN_NAMES
from speech_datamodule.formats.parsers.cells import OTHER_DURATION, ROUNDING_SECONDS, RULES, SECONDS
from speech_datamodule.formats.readers.speechbrain import PATH_VARIABLE
from speech_datamodule.table.facts import PACKED_FILES
from speech_datamodule.table.table import Table
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.urls import without_signature

_SOURCES = ("bytes", "path", "audio")
_SPAN_KEYS = ("start", "offset", "duration", "end", "channel")
_LIKE_A_SPAN_KEY = re.compile("|".join(f"(?:{pattern.replace('?P<unit>', '')})" for pattern in SPAN_NAMES.values()))
_REMEDY = 'Give a path, or a mapping such as {"path": "a.wav", "start": 1.5, "end": 4}.'


class Reference(NamedTuple):
    """`source` is a location, or a file's bytes. With no start, `seconds` is the stated length of the whole file."""

    source: str | bytes
    start: float | None = None
    seconds: float | None = None
    channel: int | None = None


def reference_of(given: Any) -> Reference:
    if isinstance(given, Mapping):
        return _of_mapping(given)
    if isinstance(given, bytes) and given:
        return Reference(given)
    if isinstance(given, str) and given.strip():
        return Reference(location_in(given))
    raise RowError(f"{str(given)[:60]!r} names no audio. {_REMEDY}")


def location_in(text: str) -> str:
    return re.sub(PATH_VARIABLE, "", text.strip())


def _of_mapping(given: Mapping[str, Any]) -> Reference:
    # Parquet gives every key to every mapping, with None for those that it lacks.
    fields = {key: value for key, value in given.items() if value is not None and value != ""}
    sources = [key for key in _SOURCES if key in fields]
    if not sources:
        raise RowError(f"a clip has the keys {list(fields)}, and none of {', '.join(_SOURCES)}. {_REMEDY}")
    if sources == ["path", "audio"] and fields["path"] != fields["audio"]:
        raise RowError(f"a clip has both a path and an audio, and they differ. {_REMEDY}")
    whole = reference_of(fields[sources[0]])
    try:
        span = _span_in(fields)
    except ValueError as error:
        raise RowError(f"{shown(whole)}: {error}. {_REMEDY}") from error
    if not span:
        return whole
    if whole != Reference(whole.source):
        raise RowError(f"{shown(whole)}: it has a span both inside and outside its {sources[0]}. Remove one.")
    return Reference(whole.source, **span)


def _span_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    for key in fields:
        if key not in _SPAN_KEYS and _LIKE_A_SPAN_KEY.fullmatch(str(key).lower()):
            raise ValueError(f"its {key} may choose a part of it, but only {', '.join(_SPAN_KEYS)} are read")
    times = {key: SECONDS.of_value(key, fields[key]) for key in _SPAN_KEYS[:-1] if key in fields}
    span: dict[str, Any] = {}
    if "offset" in times:
        span["start"] = times["offset"]
    if "start" in times and span.setdefault("start", times["start"]) != times["start"]:
        raise ValueError("its start and its offset differ")
    if "duration" in times:
        span["seconds"] = times["duration"]
    if "end" in times:
        seconds = times["end"] - span.setdefault("start", 0.0)
        if seconds <= 0:
            raise ValueError("its end is not after its start")
        if abs(span.setdefault("seconds", seconds) - seconds) > ROUNDING_SECONDS:
            raise ValueError(OTHER_DURATION)
    if "channel" in fields:
        span["channel"] = RULES["channel"].of_value("channel", fields["channel"])
    return span


def references_in(cell: Any) -> list[Any]:
    """Returns a cell as a list: an empty cell has no audio, and one that is not a list has one."""
    cell = with_list_parsed(cell)
    if cell is None or cell == "":
        return []
    if isinstance(cell, list | tuple):
        return list(cell)
    return [cell]


def with_list_parsed(cell: Any) -> Any:
    """A CSV has only text, so a list is written there as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def key_in_pack(reference: Reference) -> str:
    """Stands for the file and the span. Packs hold it, so it must never change."""
    assert isinstance(reference.source, str)
    return xxhash.xxh3_64_hexdigest(
        json.dumps([without_signature(reference.source), reference.start, reference.seconds]).encode()
    )


def location_in_pack(reference: Reference, table: Table, index: int) -> str | None:
    """Returns where the row's pack has a copy of just that span, if the row is in one."""
    files = table.value(PACKED_FILES, index)
    if not files or not isinstance(reference.source, str):
        return None
    return json.loads(files).get(key_in_pack(reference))


def as_stored(named: Reference, table: Table, index: int) -> Reference:
    """Returns what is read for a row's clip, which in a pack is its copy."""
    copy = location_in_pack(named, table, index)
    return named if copy is None else Reference(copy, channel=named.channel)


def shown(reference: Reference) -> str:
    if isinstance(reference.source, bytes):
        return f"a clip of {len(reference.source):,} bytes"
    return reference.source
