"""Does to a block's whole columns what records.py does to each record. The two must produce the same part."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.parsers.cells import (
    RULES,
    SECONDS,
    Unusual,
    require,
    spans,
)
from speech_datamodule.formats.parsers.json_blocks import Block, json_parts
from speech_datamodule.formats.parsers.parts import IS_MADE, JSON, PLACE, TEXT, origin_key
from speech_datamodule.formats.parsers.records import Records, is_entered, renamed, spellings
from speech_datamodule.table.blocks import Part
from speech_datamodule.table.strings import joined, unsigned

# A field's cells, and its path in the record.
Field = tuple[pa.Array, tuple[str | int, ...]]


def renamed_parts(path: Path, names: Mapping[str, Sequence[str]]) -> Iterator[Part]:
    """Reads a format that only has other names for our columns."""

    def rows(records: Records) -> Records:
        return ((place, renamed(record, names)) for place, record in records)

    def from_block(block: Block) -> Part:
        return finished(block, renamed_columns(block, own_fields(block), names))

    return json_parts(path, from_block, rows)


def own_fields(block: Block) -> dict[str, Field]:
    return {name: (cells, (name,)) for name, cells in block.fields.items()}


def renamed_columns(block: Block, fields: Mapping[str, Field], names: Mapping[str, Sequence[str]]) -> Part:
    part, given, paths = Part(), dict[str, pa.Array](), {}
    entries = list(fields.items())
    for field, (cells, path) in entries:
        if cells.null_count == len(cells):
            continue
        if pa.types.is_nested(cells.type) and is_entered(field, names):
            require(pa.types.is_struct(cells.type))
            for key, inner in zip(cells.type, cells.flatten(), strict=True):
                entries.append((f"{field}.{key.name}", (inner, (*path, key.name))))
        plain, extra = spellings(field)
        require(plain not in given)
        given[plain], paths[plain] = cells.cast(pa.large_string()) if cells.type == pa.string() else cells, path
        if plain == "label" and cells.type not in (pa.string(), pa.int64()):
            require(cells.type != pa.float64())
            part |= further_column(block, extra, given.pop(plain), path)
        elif plain not in names.get(plain, ())[:1]:
            part |= further_column(block, extra, given[plain], path)
    for name, theirs in names.items():
        if found := [field for field in theirs if field in given]:
            rule = SECONDS if name == "end" else RULES[name]
            cells = [rule.of_parsed(given[field]) for field in (found if given[found[0]].null_count else found[:1])]
            part[name] = cells[0] if len(cells) == 1 else pc.coalesce(*cells)
            unfilled = len(block)
            for count, field in enumerate(found[: len(cells)], start=1):
                left = pc.coalesce(*cells[:count]).null_count
                if left < unfilled:
                    part[origin_key(name, field)] = pa.nulls(len(block))
                unfilled = left
            if name == "end":
                require(len(cells) == 1)
                part |= further_column(block, name, given[found[0]], paths[found[0]])
    if (ends := part.pop("end", None)) is not None and "start" in names:
        times: dict[str, Any] = {name: part[name].to_numpy(False) for name in ("start", "duration") if name in part}
        for name, seconds in spans(times, ends.to_numpy(False), "end", lambda *_: Unusual()).items():
            part[name] = pa.array(seconds, from_pandas=True)
    return part


def further_column(block: Block, name: str, cells: pa.Array, path: tuple[str | int, ...]) -> Part:
    if cells.null_count == len(cells):
        return {}
    if cells.type in (pa.string(), pa.large_string()):
        return {TEXT + name: cells if cells.type == pa.large_string() else cells.cast(pa.large_string())}
    return {JSON + name: block.as_json(cells, path)}


def finished(block: Block, part: Part) -> Part:
    """Adds each row's place and id to the part."""
    audio = part.get("audio", pa.nulls(len(block), pa.large_string()))
    if audio.null_count:
        audio = audio.fill_null("")
    ids = part.get("id")
    is_made = pa.repeat(True, len(block)) if ids is None else pc.equal(pc.binary_length(ids), 0).fill_null(True)
    if is_made.true_count:
        made = _made_ids(block, audio, part.get("start"))
        ids = made if ids is None else pc.if_else(is_made, made, ids)
    return part | {"audio": audio, "id": ids, PLACE: block.places, IS_MADE: is_made}


def _made_ids(block: Block, audio: pa.Array, starts: pa.Array | None) -> pa.Array:
    is_empty = pc.equal(audio, "")
    if not is_empty.true_count:
        return _names_of_spans(unsigned(audio), starts)
    # Any name keeps such a row on the fast path.
    return pc.if_else(is_empty, block.places, _names_of_spans(unsigned(pc.if_else(is_empty, "a", audio)), starts))


def _names_of_spans(audio: pa.Array, starts: pa.Array | None) -> pa.Array:
    folders_and_names = pc.split_pattern(audio, "/", max_splits=1, reverse=True)
    names = folders_and_names.values.take(folders_and_names.offsets.to_numpy()[1:] - 1)
    stems_and_suffixes = pc.split_pattern(names, ".", max_splits=1, reverse=True)
    stems = stems_and_suffixes.values.take(stems_and_suffixes.offsets[:-1])
    if pc.min(pc.binary_length(stems_and_suffixes.values)).as_py() == 0:
        stems = pa.array([Path(path).stem for path in audio.to_pylist()], pa.large_string())
    if starts is None:
        return stems
    texts, values = starts.cast(pa.large_string()), starts.to_numpy(False)
    # Up to six digits and a point, Arrow writes what Python's `g` does.
    is_long = pc.binary_length(texts).fill_null(0).to_numpy() > 7
    if (differs := is_long | (values >= 1e6) | ((values < 1e-4) & (values > 0))).any():
        shortened = pa.array([f"{start:g}" for start in values[differs].tolist()], pa.large_string())
        texts = pc.replace_with_mask(texts, pa.array(differs), shortened)
    return pc.coalesce(joined(stems, "@", texts), stems)
