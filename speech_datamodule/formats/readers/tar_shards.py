"""WebDataset's and NeMo's tar shards, indexed once and read in place."""

import json
import os
import posixpath
import re
import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.records import ORIGINS, from_records, renamed
from speech_datamodule.formats.readers.columns import USUAL_NAMES, with_users
from speech_datamodule.formats.splits import shard_files
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.columns import extra_column
from speech_datamodule.table.facts import Reading, plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.limits import MAX_LINE_BYTES
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import name_some, progress
from speech_datamodule.util.textfile import reading

Opener = Callable[[str], Any]
Index = TypeVar("Index")

# Indexing mostly waits for storage.
_INDEX_THREADS = 16
_TEXT_KINDS = ("txt", "text", "transcript", "spk")
_NUMBER_KINDS = ("cls", "cls2", "index", "inx", "id")
_JSON_KINDS = ("json", "jsn")


def open_locally(path: str) -> BinaryIO:
    return open(path, "rb")


def tar_files(path: Path) -> list[Path]:
    return shard_files(path, ".tar")


def members(shard: str, opener: Opener) -> Iterator[tuple[tarfile.TarInfo, Callable[[], bytes]]]:
    """Yields each file in the shard, with a function that reads it. Nothing is extracted."""
    try:
        with reading(shard), opener(shard) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:

                def read(member: tarfile.TarInfo = member) -> bytes:
                    if member.size > MAX_LINE_BYTES:
                        raise ValueError(f"it is longer than the limit of {MAX_LINE_BYTES:,} bytes")
                    file.seek(member.offset_data)
                    return file.read(member.size)

                if member.isfile():
                    yield member, read
            # tarfile does not notice a tar that is cut off between two members.
            file.seek(archive.offset)
            if file.read(512) != bytes(512):
                raise tarfile.ReadError("it has no end mark")
    except tarfile.TarError as error:
        raise ManifestError(
            f"{shard} is not a whole, uncompressed tar ({error}). Copy it again, or gunzip it."
        ) from error


def each_shard(index: Callable[[str], Index], shards: Sequence[str]) -> Iterator[tuple[str, Index]]:
    indexed = map_in_order(index, shards, _INDEX_THREADS)
    return zip(shards, progress(indexed, "Indexing shards", total=len(shards)), strict=True)


class _Sample(NamedTuple):
    """The members that share a name up to its first dot, keyed by the rest of their name."""

    key: str
    locations: dict[str, str]
    values: dict[str, Any]


def read_tars(path: Path, options: Manifest) -> Reading:
    return read_webdataset(list(map(str, tar_files(path))), options)


def read_webdataset(
    shards: list[str], options: Manifest, opener: Opener = open_locally, *, are_beside: bool = True
) -> Reading:
    """Local shards that `are_beside` each other are named without their folder, so that it can be moved."""
    # A member is already the clip, so a `start` in its JSON only says where it was cut from.
    usual = {name: fields for name, fields in USUAL_NAMES.items() if name not in ("id", "audio", "start", "end")}
    names = with_users(
        usual | {"text": ["txt", *usual["text"]], "label": ["label", "cls"], "speaker": ["spk", *usual["speaker"]]},
        options,
    )
    wanted = options.mapping.get("audio", "").lower().lstrip(".")

    def samples_in(shard: str) -> list[_Sample]:
        found = list(_members(shard, os.path.basename(shard) if are_beside and "://" not in shard else shard, opener))
        usual = _samples(found, lambda name: name.partition("."))
        # WeNet's and WeSpeaker's keys may have dots, and end at the last one. Their shards are named by a list.
        is_in_doubt = not are_beside or any(
            len(_sounds(one)) > 1 or any(kind.endswith(".spk") for kind in one.values) for one in usual
        )
        by_last_dot = _samples(found, lambda name: name.rpartition(".")) if is_in_doubt and not wanted else []
        fits = by_last_dot and all(len(_sounds(one)) == 1 and one.values.keys() & {"txt", "spk"} for one in by_last_dot)
        return by_last_dot if fits else usual

    def rows() -> Iterator[tuple[str, dict[str, Any]]]:
        for shard, samples in each_shard(samples_in, shards):
            for sample in samples:
                row = renamed(_record(sample), names)
                sounds = _named_sounds(sample)
                row = {extra_column(name): place for name, place in sounds.items()} | row
                row["audio"] = _audio(shard, sample, wanted)
                row[ORIGINS] += [("audio", plain_name(name)) for name in sounds if sounds[name] == row["audio"]]
                if row.get("id") is None:
                    row["id"] = sample.key
                texts = [value for kind, value in sample.values.items() if kind.endswith(".txt")]
                if row["text"] is None and len(texts) == 1:
                    row["text"] = texts[0]
                yield f"{sample.key} in {os.path.basename(shard)}", row

    # Many writers number each shard's samples from 0.
    columns, facts = from_records(shards[0], rows(), ids_may_repeat=True)
    facts.audio_folders = [""]
    return columns, facts


def _members(shard: str, place: str, opener: Opener) -> Iterator[tuple[str, str, Any]]:
    """Yields each member's name, its location, and its value if it is text or JSON."""
    for member, read in members(shard, opener):
        path = member.name.removeprefix("./")
        stem, _, extension = posixpath.basename(path).lower().partition(".")
        # Hidden files, such as the ones that macOS adds, and WebDataset's own notes.
        if not stem or not extension or re.match(r"__[^/]*__(/|$)", path):
            continue
        kind, value = extension.rpartition(".")[2], None
        if kind in (*_TEXT_KINDS, *_NUMBER_KINDS, *_JSON_KINDS):
            try:
                text = read().decode("utf-8-sig")
                value = json.loads(text) if kind in _JSON_KINDS else text.rstrip("\r\n")
            except ValueError as error:
                raise ManifestError(f"{shard}, {member.name}: {error}. Make that member again, as UTF-8.") from error
        yield path, f"{place}:{member.offset_data}:{member.size}", value


def _samples(found: list[tuple[str, str, Any]], at_dot: Callable[[str], tuple[str, str, str]]) -> list[_Sample]:
    """`tar` stores a folder's files in any order, so a sample's members need not be neighbours."""
    samples: list[_Sample] = []
    latest: dict[str, _Sample] = {}
    for path, location, value in found:
        folder, name = posixpath.split(path)
        stem, _, extension = at_dot(name)
        key, extension = posixpath.join(folder, stem), extension.lower()
        if key not in latest or extension in latest[key].locations:
            latest[key] = _Sample(key, {}, {})
            samples.append(latest[key])
        latest[key].locations[extension] = location
        if value is not None:
            latest[key].values[extension] = value
    return samples


def _sounds(sample: _Sample) -> list[str]:
    return [extension for extension in sample.locations if is_named_as_sound(f".{extension}")]


def _record(sample: _Sample) -> dict[str, Any]:
    """Merges the fields of the sample's JSON objects (the plain `.json` last), then its other members by extension."""
    record: dict[str, Any] = {}
    for extension in sorted(sample.values, key=len, reverse=True):
        if isinstance(sample.values[extension], dict):
            record |= sample.values[extension]
    return record | {extension: value for extension, value in sample.values.items() if not isinstance(value, dict)}


def _named_sounds(sample: _Sample) -> dict[str, str]:
    """Where a sample has several sounds, each is a column: `a.clean.wav` is both `clean.wav` and `clean`."""
    sounds = {extension: sample.locations[extension] for extension in _sounds(sample)}
    if len(sounds) < 2:
        return {}
    stems = {extension.rpartition(".")[0]: place for extension, place in sounds.items() if "." in extension}
    return stems | sounds


def _audio(shard: str, sample: _Sample, wanted: str) -> str:
    if wanted in sample.locations:
        return sample.locations[wanted]
    found = _sounds(sample) or [extension for extension in sample.locations if f".{extension}".endswith(".npy")]
    if len(found) != 1:
        raise ManifestError(
            f"{shard}, {sample.key}: it needs one sound or .npy, and has {len(found)} among "
            f"{name_some(sample.locations, most=12)}. Name its extension in data.manifest.columns.audio; "
            "a sample's name ends at its first dot."
        )
    return sample.locations[found[0]]
