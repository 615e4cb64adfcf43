"""Hugging Face Parquet: one file, or the shards of a split."""

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import soundfile
import xxhash

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.columns import USUAL_NAMES, with_users
from speech_datamodule.manifests.delimited import plain_name, require_few_columns
from speech_datamodule.manifests.facts import IDENTITY, Reading
from speech_datamodule.manifests.guessing import notes_on_unused, override, unknown_manifest
from speech_datamodule.manifests.records import ORIGINS, from_records, renamed
from speech_datamodule.manifests.splits import shard_files
from speech_datamodule.reporting import name_some, progress
from speech_datamodule.source import Manifest
from speech_datamodule.storage.locations import EMBEDDED
from speech_datamodule.urls import without_signature

# GigaSpeech's audio_id is the recording that a segment was cut from, and VoxPopuli's is the segment.
_NAMES = {**USUAL_NAMES, "id": ["id", "segment_id", "audio_id"]}


def parquet_files(path: Path) -> list[Path]:
    return shard_files(path, ".parquet")


def read_parquet(path: Path, options: Manifest, embedded: BinaryIO) -> Reading:
    return read_parquet_files(path, [(file, file) for file in parquet_files(path)], options, embedded)


def read_parquet_files(
    origin: Path, files: Sequence[tuple[Path, Path | pa.NativeFile]], options: Manifest, embedded: BinaryIO
) -> Reading:
    """One row cannot be read without its whole compressed page, so the audio is copied once to `embedded`."""

    def rows() -> Iterator[tuple[str, dict[str, Any]]]:
        for file, content in files:
            try:
                yield from _rows(file, pyarrow.parquet.ParquetFile(content), options, embedded)
            except pa.ArrowInvalid as error:
                raise ManifestError(f"{file} is not a whole Parquet file ({error}). Download it again.") from error

    # In FLEURS, `id` is the sentence, which several people read.
    columns, facts = from_records(origin, rows(), ids_may_repeat=True)
    if not pc.any(pc.starts_with(columns["audio"], EMBEDDED)).as_py():
        facts.notes += notes_on_unused((columns, facts))
        facts.audio_folders = [""] if "file_name" in facts.headers else []
    return columns, facts


def _rows(
    file: Path, parquet: pyarrow.parquet.ParquetFile, options: Manifest, embedded: BinaryIO
) -> Iterator[tuple[str, dict[str, Any]]]:
    schema = parquet.schema_arrow
    require_few_columns(file, len(schema))
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    classes = {name: dict(enumerate(features[name]["names"])) for name in _of_type(features, "ClassLabel")}
    audio = _audio_column(file, parquet, _of_type(features, "Audio"), options)
    names = with_users(_NAMES, options)
    # Such audio is already the clip, so a `start` only says where it was cut from.
    is_clip = pa.types.is_struct(schema.field(audio).type) or holds_bytes(schema.field(audio)) or audio == "file_name"
    if is_clip and "start" not in options.columns:
        names = {name: fields for name, fields in names.items() if name != "start"}
    further = [field.name for field in schema if field.name != audio and _is_sound(parquet, field, features)]
    columns = [field.name for field in schema if field.name in (audio, *further) or not holds_bytes(field)]
    records = (record for batch in parquet.iter_batches(batch_size=64, columns=columns) for record in batch.to_pylist())
    for number, record in enumerate(progress(records, f"Reading {file.name}"), start=1):
        location = _location(sound := record.pop(audio), embedded)
        record |= {name: _location(record[name], embedded) for name in further}
        # A row with no class has -1.
        record |= {name: class_names.get(record[name]) for name, class_names in classes.items() if name in record}
        row = renamed(record, names) | {"audio": location, "extra:id": record.get("id")}
        # So that a task can ask for this column by the file's own name for it.
        if further or audio == "file_name":
            row[f"extra:{audio.lower()}"] = location
            row[ORIGINS].append(("audio", plain_name(audio)))
        if row["id"] is None:
            row["id"], row[IDENTITY] = f"{file.stem}-{number}", _identity(sound, row.get("start"))
        yield f"row {number} of {file.name}", row


def _identity(audio: Any, start: Any) -> str:
    content = audio.get("bytes") or audio.get("path") or audio.get("array") if isinstance(audio, dict) else audio
    if isinstance(content, str):
        content = without_signature(content)
    return f"{xxhash.xxh3_64_hexdigest(content if isinstance(content, bytes) else repr(content).encode())} {start}"


def _of_type(features: dict[str, Any], kind: str) -> list[str]:
    return [name for name, feature in features.items() if isinstance(feature, dict) and feature.get("_type") == kind]


def holds_bytes(field: pa.Field) -> bool:
    kind = field.type
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return True
    return any(holds_bytes(kind.field(place)) for place in range(kind.num_fields))


def _is_sound(parquet: pyarrow.parquet.ParquetFile, field: pa.Field, features: dict[str, Any]) -> bool:
    """Goes by what the dataset declares, or else by the column's first file. Other bytes are not worth copying."""
    if field.name in _of_type(features, "Audio"):
        return True
    if not holds_bytes(field):
        return False
    cells = (cell for batch in parquet.iter_batches(64, columns=[field.name]) for cell in batch[0].to_pylist())
    first = next(filter(None, cells), None)
    content = first.get("bytes") if isinstance(first, dict) else first
    try:
        return isinstance(content, bytes) and bool(soundfile.info(io.BytesIO(content)))
    except soundfile.SoundFileError:
        return False


def _audio_column(file: Path, parquet: pyarrow.parquet.ParquetFile, sounds: list[str], options: Manifest) -> str:
    columns = parquet.schema_arrow.names
    by_name = {plain_name(column): column for column in columns}
    for name in (plain_name(options.columns.get("audio", "audio")), "audio"):
        if name in by_name:
            return by_name[name]
    if len(sounds) > 1:
        raise ManifestError(
            f"{file}: which of {name_some(sounds)} is the audio? Name it, as in {override({'audio': sounds[0]})}."
        )
    if not sounds and "file_name" not in columns:
        raise unknown_manifest(file, next((batch.to_pylist()[0] for batch in parquet.iter_batches(1)), {}))
    return sounds[0] if sounds else "file_name"


def _location(audio: Any, embedded: BinaryIO) -> Any:
    """Takes a path, a file's bytes, or a struct of `bytes` and `path` or of `array` and `sampling_rate`."""
    if isinstance(audio, dict):
        audio = audio.get("bytes") or _wav_of_samples(audio) or audio.get("path")
    if isinstance(audio, bytes):
        return f"{EMBEDDED}:{embedded.tell()}:{embedded.write(audio)}"
    return audio


def _wav_of_samples(audio: dict[str, Any]) -> bytes | None:
    """`Dataset.map` leaves decoded samples where the column is not cast back to Audio."""
    if not audio.get("array") or not audio.get("sampling_rate"):
        return None
    samples = np.array(audio["array"])
    if samples.dtype.kind != "f":
        return None
    wav = io.BytesIO()
    # Several channels are stored one after the other.
    soundfile.write(wav, samples.T, int(audio["sampling_rate"]), format="WAV", subtype="FLOAT")
    return wav.getvalue()
