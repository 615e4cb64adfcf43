"""Joins the parts in which a manifest was read, and settles what depends on all its rows: ids, gaps and column types.

A part has our columns under their own names, with nulls where a row lacks one. Each further field is under
`TEXT + name` if all of that part's values are text, under `ARRAY + name` if any is an array, and otherwise under
`JSON + name`. A key from `origin_key` says that one of our columns was filled from a field.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.parsers.cells import repeated_ids
from speech_datamodule.formats.parsers.delimited import require_few_columns
from speech_datamodule.table.blocks import BLOCK_ROWS, Part, blocks, first_where, gathered, release, spilled
from speech_datamodule.table.columns import STANDARD, Kind, extra_column, type_of
from speech_datamodule.table.facts import INTERNAL, PROBLEM, TEXT_PROBLEM, Facts, Reading, plain_name
from speech_datamodule.table.strings import earlier_uses, joined, unsigned
from speech_datamodule.util.errors import ManifestError

# Every part also has each row's place, such as "line 3", and whether its id was made up.
PLACE, IS_MADE = "place", "is made"
TEXT, JSON, ARRAY = "text of ", "json of ", "array of "
_ORIGIN = "origin of "
# A list in the place of the audio is kept as a further field, and its row has no audio of its own.
LISTED_AUDIO = extra_column("audio")
NO_AUDIO = "it names no audio. Fix that row, or set data.manifest.columns"
_NOT_ONE_AUDIO = "its audio is a list, which only a task of your own or data=chat can read. Give each item a row"


def origin_key(name: str, field: str) -> str:
    return f"{_ORIGIN}{name} {field}"


def from_parts(
    path: Path | str, read: Iterable[Part], *, ids_may_repeat: bool = False, audio_is_optional: bool = False
) -> Reading:
    """Ids that were made up or may repeat are numbered: a, a#2, a#3."""
    fields: set[str] = set()

    def checked(part: Part) -> Part:
        fields.update(_further_names(part))
        require_few_columns(path, len(fields))
        if not audio_is_optional:
            part = _with_audio_required(part)
        return part | {"id": unsigned(part["id"])}

    parts = spilled(checked(part) for part in read if len(part[PLACE]))
    if not parts:
        raise ManifestError(f"{path} has no rows. Add rows, or leave this manifest out.")
    places = pa.chunked_array([part[PLACE] for part in parts])

    def error_at(row: int, problem: str) -> ManifestError:
        return ManifestError(f"{path}, {places[row].as_py()}: {problem}")

    has_made_ids = any(pc.and_(part[IS_MADE], _cells(part, PROBLEM).is_null()).true_count for part in _each(parts))
    are_distinct = _number_ids(parts, ids_may_repeat)
    for name, problem in (("text", TEXT_PROBLEM), ("n_frames", PROBLEM)):
        if any(name in part for part in parts) and _has_gaps(parts, name):
            _set_column(parts, problem, (_with_gaps_named(part, name, problem) for part in _each(parts)))
    if not _has_gaps(parts, PROBLEM):
        raise ManifestError(f"{path}, {parts[0][PROBLEM][0].as_py()}.")
    columns, headers = _columns(parts)
    if audio_is_optional:
        _settle_optional_audio(path, parts, columns, headers)
    facts = Facts(headers=headers, repeated_ids=None if are_distinct else repeated_ids(columns["id"], error_at))
    origins = {key for part in parts for key in part if key.startswith(_ORIGIN)}
    for name, _, field in sorted(key.removeprefix(_ORIGIN).partition(" ") for key in origins):
        facts.origins.setdefault(field, name)
    facts.ids = "made" if has_made_ids else "numbered" if ids_may_repeat else "given"
    return columns, facts


def counted_ids(path: Path | str, count: int) -> pa.ChunkedArray:
    """Names the rows of train.tsv train-1, train-2 and so on."""
    counted = (pa.array(np.arange(start, min(start + BLOCK_ROWS, count)) + 1) for start in range(0, count, BLOCK_ROWS))
    stem = Path(Path(path).name.removesuffix(".gz")).stem
    return gathered(joined(f"{stem}-", some) for some in counted)


def _is_empty(cells: pa.Array) -> pa.Array:
    return pc.equal(cells, "")


def _with_audio_required(part: Part) -> Part:
    is_empty = _is_empty(part["audio"])
    if not is_empty.true_count:
        return part
    is_list = pc.starts_with(_cells(part, JSON + LISTED_AUDIO), "[").fill_null(False)
    said = joined(part[PLACE], pc.if_else(is_list, _NOT_ONE_AUDIO, NO_AUDIO), separator=": ")
    return part | {PROBLEM: pc.coalesce(_cells(part, PROBLEM), pc.if_else(is_empty, said, None))}


def _settle_optional_audio(
    path: Path | str, parts: list[Part], columns: dict[str, pa.ChunkedArray], headers: dict[str, str]
) -> None:
    audio = columns["audio"]
    if first_where(audio, lambda some: pc.not_equal(some, "")) is None:
        if not any(part[IS_MADE].false_count for part in parts):
            columns["id"] = counted_ids(path, len(audio))
    elif headers["audio"] == extra_column("audio", Kind.JSON) and first_where(audio, _is_empty) is not None:
        # Some rows have a list and others one path, and the field must give either.
        pairs = zip(blocks(columns[headers["audio"]]), blocks(audio), strict=True)
        columns[headers["audio"]] = gathered(
            pc.if_else(pc.and_(pc.equal(listed, "null"), pc.not_equal(one, "")), quoted(one), listed)
            for listed, one in pairs
        )


def _further_names(keys: Iterable[str]) -> set[str]:
    return {key.removeprefix(mark) for key in keys for mark in (TEXT, JSON, ARRAY) if key.startswith(mark)}


def _each(parts: list[Part]) -> Iterator[Part]:
    for part in parts:
        yield part
        for array in part.values():
            release(array)


def _cells(part: Part, name: str) -> pa.Array:
    return part[name] if name in part else pa.nulls(len(part[PLACE]), type_of(name).kind.arrow_type)


def _has_gaps(parts: list[Part], name: str) -> bool:
    return any(name not in part or part[name].null_count for part in parts)


def _set_column(parts: list[Part], name: str, arrays: Iterable[pa.Array]) -> None:
    for part, made in zip(parts, spilled({name: array} for array in arrays), strict=True):
        part |= made


def _with_gaps_named(part: Part, name: str, problem: str) -> pa.Array:
    if name in part and not part[name].null_count:
        return _cells(part, problem)
    said = joined(part[PLACE], f": it has no {name}, though other rows do. Fill it in")
    return pc.coalesce(_cells(part, problem), pc.if_else(_cells(part, name).is_null(), said, None))


def _number_ids(parts: list[Part], may_repeat: bool) -> bool:
    """Numbers repeated ids in place. Returns whether all ids are now sure to be distinct."""
    is_all = may_repeat or not any(part[IS_MADE].false_count for part in _each(parts))
    if is_all:
        names = pa.chunked_array([part["id"] for part in parts])
    else:
        names = gathered(part["id"].filter(part[IS_MADE]) for part in _each(parts))
    if (uses := earlier_uses(names)) is None:
        return is_all

    def numbered() -> Iterator[pa.Array]:
        start = 0
        for part in _each(parts):
            own = np.zeros(len(ids := part["id"]), np.uint32)
            rows = np.arange(len(ids)) if is_all else np.flatnonzero(part[IS_MADE].to_numpy(False))
            own[rows] = uses[start : (start := start + len(rows))]
            yield pc.if_else(own > 0, joined(ids, "#", pa.array(own + 1)), ids) if own.any() else ids

    _set_column(parts, "id", numbered())
    return is_all and first_where(names, lambda some: pc.match_substring(some, "#")) is None


def _columns(parts: list[Part]) -> tuple[dict[str, pa.ChunkedArray], dict[str, str]]:
    """Returns the columns, and which one holds each field. A field that filled one of ours is that column."""
    keys = set[str]().union(*parts)

    def whole(key: str, fill_gaps: Callable[[Part], pa.Array]) -> pa.ChunkedArray:
        if _has_gaps(parts, key):
            return gathered(map(fill_gaps, _each(parts)))
        return pa.chunked_array([part[key] for part in parts])

    def ours(name: str) -> pa.ChunkedArray:
        return whole(name, lambda part: _cells(part, name).fill_null(type_of(name).kind.blank))

    def is_same(key: str, other: str) -> bool:
        return all(p.get(key) is p.get(other) or _cells(p, key).equals(_cells(p, other)) for p in _each(parts))

    def further(name: str, field: str) -> str:
        text = TEXT + name
        key = JSON + name
        array = ARRAY + name

        def as_json(part: Part) -> pa.Array:
            return part[key] if key in part else quoted(_cells(part, text))

        if array in keys:
            column = extra_column(field, Kind.ARRAY)
            columns[column] = whole(
                array, lambda part: part[array] if array in part else as_json(part).cast("large_binary")
            )
            return column
        if key not in keys:
            for one in STANDARD:
                if origin_key(one, plain_name(field)) in keys and is_same(text, one):
                    return one
            if not _has_gaps(parts, text):
                columns[extra_column(field)] = pa.chunked_array([part[text] for part in parts])
                return extra_column(field)
        column = extra_column(field, Kind.JSON)
        columns[column] = whole(key, as_json)
        return column

    columns = {name: ours(name) for name in sorted(keys & STANDARD.keys())}
    headers = {name: name for name in columns}
    columns |= {name: ours(name) for name in INTERNAL if name in keys}
    for name in sorted(_further_names(keys)):
        field = name.removeprefix(extra_column("")).lower()
        headers[field] = further(name, field)
    return columns, headers


def quoted(texts: pa.Array) -> pa.Array:
    encoded = pc.dictionary_encode(texts)
    distinct = pa.array(map(json.dumps, encoded.dictionary.to_pylist()), pa.large_string())
    return distinct.take(encoded.indices).fill_null("null")
