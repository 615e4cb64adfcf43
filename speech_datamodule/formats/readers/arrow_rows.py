"""Reads Arrow's batches as Hugging Face's datasets does: audio inside the rows, and classes by their names.

`located` takes the audio out, which needs the whole file. `rows_of` then applies the user's options.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.guessing import override, unknown_manifest
from speech_datamodule.formats.parsers.records import ORIGINS, Records, is_entered, leaves, renamed
from speech_datamodule.formats.readers.arrow_files import BATCH_ROWS, JSON_MARK, ArrowFile, require_distinct_columns
from speech_datamodule.formats.readers.columns import USUAL_NAMES, Names, with_users
from speech_datamodule.formats.readers.embedded_audio import (
    files_in,
    holds_audio,
    is_one_audio,
    is_sound,
    location_of,
    with_locations,
)
from speech_datamodule.formats.shards.keeping import COPY, Keeper
from speech_datamodule.storage.shards import Shard
from speech_datamodule.table.array_cells import is_array_type
from speech_datamodule.table.clip_columns import clips_cell, shards_cell
from speech_datamodule.table.columns import extra_column
from speech_datamodule.table.facts import ALTERATIONS, CLIPS, IDENTITY, PACKED_FILES, PROBLEM, SHARDS, plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some, progress
from speech_datamodule.util.urls import without_signature

# `read_manifest` keeps the table's facts under this key of the schema's metadata.
METADATA_KEY = b"speech_datamodule"
# The metadata and the column in which `located` leaves its notes.
_NOTES = "speech_datamodule notes"
# GigaSpeech's audio_id is the recording that a segment was cut from, and VoxPopuli's is the segment.
_NAMES = {**USUAL_NAMES, "id": ["id", "segment_id", "audio_id"]}


def located(file: ArrowFile, options: Manifest, keeper: Keeper) -> ArrowFile:
    """Returns the rows with each column of audio as JSON of its locations. They can be read once, and only whole.

    Of the options, the result depends only on the column that is mapped as the audio.
    """
    file = _with_nested_audio(file, options)
    schema = file.schema
    require_distinct_columns(file.where, schema.names)
    audio = _audio_column(file, options)
    further = [field.name for field in schema if field.name != audio and _is_sound(file, field)]
    sounds = [name for name in schema.names if name == audio or name in further]
    marks = [JSON_MARK + name for name in sounds]
    others = [one.name for one in schema if one.name not in (*sounds, *marks) and not holds_audio(one.type)]
    read = [name for name in schema.names if name in (*sounds, *marks, *others)]
    kind = schema.field(audio).type if audio else pa.null()
    # Such audio is already the clip, so a `start` only says where it was cut from.
    notes = {"further": further, "is_clip": pa.types.is_struct(kind) or holds_audio(kind) or audio == "file_name"}
    fields = [pa.field(name, pa.large_string()) if name in sounds else schema.field(name) for name in read]
    fields = [field for field in fields if field.name not in marks]
    fields += [*(pa.field(mark, pa.bool_()) for mark in marks), pa.field(_NOTES, pa.large_string())]
    result = pa.schema(fields, {**(schema.metadata or {}), _NOTES: json.dumps(notes)})

    def batches(*_: object) -> Iterator[pa.RecordBatch]:
        for batch in file.batches(read):
            records = file.records_in(batch.select([name for name in read if name not in others]))
            rows = [_located_row(record, schema, audio, keeper) for record in records]
            cells = {name: [row[name] for row in rows] for name in (*sounds, _NOTES)}
            cells |= {mark: [True] * len(batch) for mark in marks}
            cells |= {name: batch.column(name) for name in others}
            keeper.release_pages()
            yield pa.record_batch([cells[name] for name in result.names], schema=result)

    return ArrowFile(file.where, result, batches)


def _located_row(record: dict[str, Any], schema: pa.Schema, audio: str, keeper: Keeper) -> dict[str, str]:
    keeper.start_row()
    problem = None
    try:
        cells = {name: _placed(cell, schema.field(name).type, keeper, name == audio) for name, cell in record.items()}
    except ValueError as error:
        cells = dict.fromkeys(record)
        problem = f"its array is not usable: {error}. Store the audio as a file's bytes, or as floats from -1 to 1"
    texts = {name: json.dumps(cell, default=str) for name, cell in cells.items()}
    # Where the clips are must not matter to a row's part.
    of_further = "".join(text for name, text in texts.items() if name != audio)
    for location, content_hash in keeper.hashes.items():
        of_further = of_further.replace(json.dumps(location), content_hash)
    of_audio = None if record.get(audio) is None else _hash_of(record[audio])
    return texts | {_NOTES: json.dumps([keeper.clips, problem, of_audio, _hash_of(of_further)])}


def is_located(schema: pa.Schema) -> bool:
    return _NOTES in schema.names


def is_exported(schema: pa.Schema) -> bool:
    """Whether it is a saved table of `read_manifest`, with columns that `rows_of` would not apply."""
    ours = {SHARDS, PACKED_FILES, *ALTERATIONS}
    if METADATA_KEY in (schema.metadata or {}):
        ours |= {PROBLEM, "first_sample", "last_sample", "channel"}
    return not ours.isdisjoint(schema.names) and not is_located(schema)


def mixed_with_others(where: str) -> ManifestError:
    return ManifestError(
        f"{where} is a saved table of read_manifest, but the split takes other files with it, so rows could be served "
        "twice. Name either that file or the others."
    )


def rows_of(file: ArrowFile, options: Manifest, shards: Sequence[Shard]) -> Records:
    """`shards` are the file, unless it is in memory, and then its copy in the cache if there is one."""
    if not is_located(file.schema):
        file = located(file, options, Keeper())
    notes = file.metadata(_NOTES.encode())
    further = notes["further"]
    classes = {name: dict(enumerate(one["names"])) for name, one in file.features("ClassLabel").items()}
    audio = _audio_column(file, options)
    names = dict(with_users(_NAMES, options))
    if notes["is_clip"] and "start" not in options.mapping:
        del names["start"]
    arrays = [field.name for field in file.schema if is_further_array(field, names)]
    cell = shards_cell(shards)
    records = progress(file.records(file.schema.names, arrays), f"Reading {file.name}")
    for number, record in enumerate(records, start=1):
        clips, problem, of_audio, of_further = json.loads(record.pop(_NOTES))
        if any(is_copy for is_copy, _ in clips):
            record |= {name: _in_copy(record[name], shards[-1].where) for name in filter(None, (audio, *further))}
        location = record.pop(audio, None)
        # A row with no class has -1.
        record |= {name: class_names.get(record[name]) for name, class_names in classes.items() if name in record}
        alterations = {name: record.pop(name) for name in ALTERATIONS if name in record}
        row = renamed(record, names) | alterations
        row |= {"audio": location, extra_column("id"): record.get("id"), PROBLEM: problem}
        if clips:
            row |= {SHARDS: cell, CLIPS: clips_cell((is_copy * (len(shards) - 1), clip) for is_copy, clip in clips)}
        # So that a task can ask for this column by the file's own name for it.
        if audio and (further or audio == "file_name" or isinstance(location, list)):
            row[extra_column(audio.lower())] = "" if location is None else location
            row[ORIGINS].append(("audio", plain_name(audio)))
        if row["id"] is None:
            row["id"] = f"{Path(file.name).stem}-{number}"
            if of_audio is None and options.audio_is_optional:
                of_audio = _hash_of([record | dict.fromkeys(further, of_further)])
            row[IDENTITY] = f"{of_audio or _hash_of(None)} {row.get('start')}"
        yield f"row {number} of {file.name}", row


def _in_copy(cell: Any, path: str) -> Any:
    if isinstance(cell, list):
        return [_in_copy(item, path) for item in cell]
    if isinstance(cell, dict):
        return {key: _in_copy(item, path) for key, item in cell.items()}
    if isinstance(cell, str) and cell.startswith(COPY):
        return path + cell.removeprefix(COPY)
    return cell


def _with_nested_audio(file: ArrowFile, options: Manifest) -> ArrowFile:
    """Gives audio that is mapped inside a struct, as in `source.path`, a column of its own."""
    name = options.mapping.get("audio", "")
    outer, *inner = name.split(".")
    if not inner or outer not in file.schema.names:
        return file

    def added(batch: pa.RecordBatch | pa.Table) -> pa.RecordBatch | pa.Table:
        cells = batch.column(outer)
        for step in inner:
            cells = pc.list_element(cells, int(step)) if step.isdecimal() else pc.struct_field(cells, step)
        return batch.append_column(name, cells)

    def read(columns: list[str], rows: int) -> Iterator[pa.RecordBatch]:
        for batch in file.batches(list({outer, *columns} - {name}), rows):
            yield added(batch).select(columns)

    with contextlib.suppress(pa.ArrowException):
        return ArrowFile(file.where, added(file.schema.empty_table()).schema, read)
    return file


def _placed(cell: Any, kind: pa.DataType, keeper: Keeper, is_main: bool) -> Any:
    is_one = is_main or is_one_audio(kind) or not holds_audio(kind)
    if is_one and not isinstance(cell, list):
        return location_of(cell, kind, keeper)
    return with_locations(cell, kind, keeper)


def is_further(name: str, names: Names) -> bool:
    """Whether no column of ours can be filled from this one. Lists that are called `label` are kept apart."""
    plain = plain_name(name)
    is_named = any(plain in fields for fields in names.values()) and plain != "label"
    return not is_named and not is_entered(name, names)


def is_further_array(field: pa.Field, names: Names) -> bool:
    return is_array_type(field.type) and is_further(field.name, names)


def _hash_of(audio: Any) -> str:
    """`Source.part` goes by it, so it must never change."""
    content = audio.get("bytes") or audio.get("path") or audio.get("array") if isinstance(audio, dict) else audio
    if isinstance(content, str):
        content = without_signature(content)
    return xxhash.xxh3_64_hexdigest(content if isinstance(content, bytes) else repr(content).encode())


def _is_sound(file: ArrowFile, field: pa.Field) -> bool:
    """Goes by what the dataset declares, or else by the column's first files. Other bytes are not worth copying."""
    if field.name in file.features("Audio"):
        return True
    if not holds_audio(field.type) or "map<" in str(field.type):
        return False
    cells = filter(None, (record[field.name] for record in file.records([field.name])))
    if is_one_audio(field.type):
        first = next(cells, None)
        return (isinstance(first, dict) and "array" in first) or any(map(is_sound, files_in(first)))
    # A conversation may have pictures too, or only paths.
    some = list(itertools.islice(itertools.chain.from_iterable(map(files_in, cells)), BATCH_ROWS))
    return not some or any(map(is_sound, some)) or _may_have_sound(file, field.name)


def _may_have_sound(file: ArrowFile, column: str) -> bool:
    """For a format that only FFmpeg reads."""
    return '"_type": "Audio"' in json.dumps(file.declared().get(column))


def _audio_column(file: ArrowFile, options: Manifest) -> str:
    """Returns empty text if there is none, and none is needed."""
    columns, sounds = file.schema.names, file.features("Audio")
    if chosen := [name for name, feature in sounds.items() if feature.get("stream_index")]:
        raise ManifestError(f"{file.where}: {chosen[0]!r} has a stream_index. Save that stream as audio of its own.")
    by_name = {plain_name(column): column for column in columns}
    for name in (plain_name(options.mapping.get("audio", "audio")), "audio"):
        if name in by_name:
            return by_name[name]
    first = next(iter(sounds), "file_name")
    if options.audio_is_optional and (len(sounds) > 1 or first not in columns):
        return ""
    if len(sounds) > 1:
        raise ManifestError(
            f"{file.where}: which of {name_some(sounds)} is the audio? Name it, as in {override({'audio': first})}."
        )
    if first not in columns:
        record = next(file.records(columns), {})
        record.pop(_NOTES, None)
        raise unknown_manifest(file.where, leaves(record))
    return first
