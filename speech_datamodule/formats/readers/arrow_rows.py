"""Reads Arrow's batches as Hugging Face's datasets does: audio inside the rows, and classes by their names."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.guessing import override, unknown_manifest
from speech_datamodule.formats.parsers.delimited import require_few_columns
from speech_datamodule.formats.parsers.records import ORIGINS, Records, from_records, is_entered, leaves, renamed
from speech_datamodule.formats.readers.columns import USUAL_NAMES, Names, with_users
from speech_datamodule.formats.readers.embedded_audio import (
    Embed,
    Embedder,
    files_in,
    holds_audio,
    is_one_audio,
    is_sound,
    location_of,
    with_locations,
)
from speech_datamodule.storage.locations import EMBEDDED
from speech_datamodule.table.array_cells import encoded, is_array_type
from speech_datamodule.table.columns import extra_column
from speech_datamodule.table.facts import IDENTITY, PROBLEM, Reading, plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some, progress
from speech_datamodule.util.urls import without_signature

BATCH_ROWS = 64
# `read_manifest` gives cells that Arrow would change as JSON text. A column of this name and theirs marks those rows.
JSON_MARK = "_json:"
# GigaSpeech's audio_id is the recording that a segment was cut from, and VoxPopuli's is the segment.
_NAMES = {**USUAL_NAMES, "id": ["id", "segment_id", "audio_id"]}
_UNITS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


@dataclasses.dataclass(frozen=True)
class Shard:
    """One file's rows. `batches` takes the names of the columns to read."""

    path: Path
    schema: pa.Schema
    batches: Callable[[list[str]], Iterable[pa.RecordBatch]]

    def records(self, columns: list[str], arrays: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
        """Those columns that are in `arrays` are given as `ArrayCell`."""
        marks = [name for name in columns if name.startswith(JSON_MARK)]
        others = [name for name in columns if name not in arrays]
        try:
            for batch in self.batches(columns):
                cells = {name: encoded(batch.column(name)) for name in arrays}
                records = with_plain_times(pa.Table.from_batches([batch]).select(others)).to_pylist()
                for row in range(len(batch)):
                    record = records[row] if others else {}
                    for name in arrays:
                        record[name] = cells[name][row]
                    for mark in marks:
                        name = mark.removeprefix(JSON_MARK)
                        if record.pop(mark) and isinstance(record.get(name), str):
                            record[name] = json.loads(record[name])
                    yield record
        except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
            raise unreadable(self.path, error) from error

    def declared(self) -> dict[str, Any]:
        """Returns what the dataset declares of each column."""
        try:
            declared = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        except ValueError as error:
            raise unreadable(self.path, error) from error
        return declared.get("info", {}).get("features") or {}

    def features(self, kind: str) -> dict[str, dict[str, Any]]:
        features = self.declared().items()
        return {name: one for name, one in features if isinstance(one, dict) and one.get("_type") == kind}


def unreadable(path: Path, cause: object, problem: str = "is damaged") -> ManifestError:
    cause = " ".join(str(cause).split())
    return ManifestError(f"{path} {problem} ({cause}). Download it again, or save it again.")


def read_shards(origin: Path, shards: Iterable[Shard], options: Manifest, embedded: BinaryIO) -> Reading:
    """One row cannot be read without its whole page or batch, so the audio is copied once to `embedded`."""
    embedder = Embedder(embedded)
    rows = (row for shard in shards for row in _rows(_with_nested_audio(shard, options), options, embedder))
    # In FLEURS, `id` is the sentence, which several people read.
    columns, facts = from_records(origin, rows, ids_may_repeat=True, audio_is_optional=options.audio_is_optional)
    embedder.finish(columns)
    if not pc.any(pc.starts_with(columns["audio"], EMBEDDED)).as_py():
        facts.audio_folders = [""] if "file_name" in facts.headers else []
    return columns, facts


def _with_nested_audio(shard: Shard, options: Manifest) -> Shard:
    """Gives audio that is mapped inside a struct, as in `source.path`, a column of its own."""
    name = options.mapping.get("audio", "")
    outer, *inner = name.split(".")
    if not inner or outer not in shard.schema.names:
        return shard

    def added(batch: pa.RecordBatch | pa.Table) -> pa.RecordBatch | pa.Table:
        cells = batch.column(outer)
        for step in inner:
            cells = pc.list_element(cells, int(step)) if step.isdecimal() else pc.struct_field(cells, step)
        return batch.append_column(name, cells)

    def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        for batch in shard.batches(list({outer, *columns} - {name})):
            yield added(batch).select(columns)

    with contextlib.suppress(pa.ArrowException):
        return Shard(shard.path, added(shard.schema.empty_table()).schema, batches)
    return shard


def _rows(shard: Shard, options: Manifest, embedder: Embedder) -> Records:
    file, schema = shard.path, shard.schema
    require_distinct_columns(file, schema.names)
    classes = {name: dict(enumerate(one["names"])) for name, one in shard.features("ClassLabel").items()}
    audio = _audio_column(shard, options)
    names = dict(with_users(_NAMES, options))
    # Such audio is already the clip, so a `start` only says where it was cut from.
    main = schema.field(audio) if audio else pa.field("", pa.null())
    is_clip = pa.types.is_struct(main.type) or holds_audio(main.type) or audio == "file_name"
    if is_clip and "start" not in options.mapping:
        del names["start"]
    further = [field.name for field in schema if field.name != audio and _is_sound(shard, field)]
    columns = [field.name for field in schema if field.name in (audio, *further) or not holds_audio(field.type)]
    has_single_files = any(is_one_audio(schema.field(name).type) for name in further)
    embeds = embedder.add, embedder.hold_back if has_single_files else embedder.add
    arrays = [field.name for field in schema if field.name != audio and is_further_array(field, names)]
    for number, record in enumerate(progress(shard.records(columns, arrays), f"Reading {file.name}"), start=1):
        sound = record.pop(audio, None)
        try:
            location = _placed(sound, main.type, *embeds, is_main=True)
            record |= {name: _placed(record[name], schema.field(name).type, *embeds) for name in further}
            problem = None
        except ValueError as error:
            record |= dict.fromkeys(further)
            location = None
            problem = f"its array is not usable: {error}. Store the audio as a file's bytes, or as floats from -1 to 1"
        # A row with no class has -1.
        record |= {name: class_names.get(record[name]) for name, class_names in classes.items() if name in record}
        row = renamed(record, names)
        row |= {"audio": location, extra_column("id"): record.get("id"), PROBLEM: problem}
        # So that a task can ask for this column by the file's own name for it.
        if audio and (further or audio == "file_name" or isinstance(location, list)):
            row[extra_column(audio.lower())] = "" if location is None else location
            row[ORIGINS].append(("audio", plain_name(audio)))
        if row["id"] is None:
            row["id"] = f"{file.stem}-{number}"
            if sound is None and options.audio_is_optional:
                sound = [record]
            row[IDENTITY] = _identity(sound, row.get("start"))
        yield f"row {number} of {file.name}", row


def _placed(cell: Any, kind: pa.DataType, embed: Embed, embed_nested: Embed, *, is_main: bool = False) -> Any:
    is_one = is_main or is_one_audio(kind) or not holds_audio(kind)
    if is_one and not isinstance(cell, list):
        return location_of(cell, kind, embed)
    return with_locations(cell, kind, embed_nested)


def is_further(name: str, names: Names) -> bool:
    """Whether no column of ours can be filled from this one. Lists that are called `label` are kept apart."""
    plain = plain_name(name)
    is_named = any(plain in fields for fields in names.values()) and plain != "label"
    return not is_named and not is_entered(name, names)


def is_further_array(field: pa.Field, names: Names) -> bool:
    return is_array_type(field.type) and is_further(field.name, names)


def require_distinct_columns(path: Path, columns: list[str]) -> None:
    require_few_columns(path, len(columns))
    if len(set(map(plain_name, columns))) < len(columns):
        raise ManifestError(f"{path} has two columns with the same name, among {columns}. Rename one.")


def with_plain_times(table: pa.Table) -> pa.Table:
    """Turns lengths of time into seconds, and drops nanoseconds, which Python's own types cannot hold."""
    for place, field in enumerate(table.schema):
        if pa.types.is_duration(field.type):
            counts = table.column(place).cast(pa.int64()).cast(pa.float64(), safe=False)
            table = table.set_column(place, field.name, pc.divide(counts, _UNITS_PER_SECOND[field.type.unit]))
        elif (kind := _in_microseconds(field.type)) != field.type:
            table = table.set_column(place, field.name, table.column(place).cast(kind, safe=False))
        if pa.types.is_timestamp(field.type):
            try:
                pc.min_max(table.column(place)).as_py()
            except (OverflowError, ValueError):
                # Python has no such year, or this machine has no such time zone.
                table = table.set_column(place, field.name, table.column(place).cast(pa.int64()))
    return table


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        return pa.timestamp("us", kind.tz)
    if "[ns" not in str(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_in_microseconds(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_in_microseconds(kind.key_type), _in_microseconds(kind.item_type))
    if pa.types.is_nested(kind):
        return pa.large_list(_in_microseconds(kind.field(0).type))
    return {pa.time64("ns"): pa.time64("us"), pa.duration("ns"): pa.duration("us")}.get(kind, kind)


def _identity(audio: Any, start: Any) -> str:
    content = audio.get("bytes") or audio.get("path") or audio.get("array") if isinstance(audio, dict) else audio
    if isinstance(content, str):
        content = without_signature(content)
    return f"{xxhash.xxh3_64_hexdigest(content if isinstance(content, bytes) else repr(content).encode())} {start}"


def _is_sound(shard: Shard, field: pa.Field) -> bool:
    """Goes by what the dataset declares, or else by the column's first files. Other bytes are not worth copying."""
    if field.name in shard.features("Audio"):
        return True
    if not holds_audio(field.type) or "map<" in str(field.type):
        return False
    cells = filter(None, (record[field.name] for record in shard.records([field.name])))
    if is_one_audio(field.type):
        first = next(cells, None)
        return (isinstance(first, dict) and "array" in first) or any(map(is_sound, files_in(first)))
    # A conversation may have pictures too, or only paths.
    some = list(itertools.islice(itertools.chain.from_iterable(map(files_in, cells)), BATCH_ROWS))
    return not some or any(map(is_sound, some)) or _may_have_sound(shard, field.name)


def _may_have_sound(shard: Shard, column: str) -> bool:
    """For a format that only FFmpeg reads."""
    return '"_type": "Audio"' in json.dumps(shard.declared().get(column))


def _audio_column(shard: Shard, options: Manifest) -> str:
    """Returns empty text if there is none, and none is needed."""
    columns, sounds = shard.schema.names, shard.features("Audio")
    if chosen := [name for name, feature in sounds.items() if feature.get("stream_index")]:
        raise ManifestError(f"{shard.path}: {chosen[0]!r} has a stream_index. Save that stream as audio of its own.")
    by_name = {plain_name(column): column for column in columns}
    for name in (plain_name(options.mapping.get("audio", "audio")), "audio"):
        if name in by_name:
            return by_name[name]
    first = next(iter(sounds), "file_name")
    if options.audio_is_optional and (len(sounds) > 1 or first not in columns):
        return ""
    if len(sounds) > 1:
        raise ManifestError(
            f"{shard.path}: which of {name_some(sounds)} is the audio? Name it, as in {override({'audio': first})}."
        )
    if first not in columns:
        raise unknown_manifest(shard.path, leaves(next(shard.records(columns), {})))
    return first
