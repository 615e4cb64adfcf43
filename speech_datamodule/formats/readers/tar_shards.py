"""WebDataset's tar shards, which are read in place."""

import functools
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.parts import from_parts
from speech_datamodule.formats.parsers.records import ORIGINS, Records, parts_of, renamed
from speech_datamodule.formats.readers.columns import USUAL_NAMES, with_users
from speech_datamodule.formats.shards.store import Rows, Sharded, ShardStore
from speech_datamodule.formats.shards.tars import JSON_KINDS, TEXT_KINDS, Member, TarIndex, index_tars, tar_entry
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.storage.shards import Shard
from speech_datamodule.table.blocks import Part
from speech_datamodule.table.columns import extra_column
from speech_datamodule.table.facts import Reading, plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.urls import is_url


class _Sample(NamedTuple):
    """The members that share a name up to its first dot, keyed by the rest of their name."""

    key: str
    members: dict[str, Member]
    values: dict[str, Any]


def webdataset(store: ShardStore, shards: Sequence[Shard], options: Manifest, *, are_beside: bool = True) -> Sharded:
    """Local shards that `are_beside` each other are named without their folder."""
    if are_beside:
        shards = [one if is_url(one.where) else one._replace(name=os.path.basename(one.where)) for one in shards]
    index_tars(store, [tar_entry(store, shard) for shard in shards])

    def parts(shard: Shard) -> Iterator[Part]:
        return parts_of(shard.where, _rows(TarIndex(store, shard), options, are_beside))

    def read() -> Reading:
        key = ["webdataset", options.mapping, options.ignore, are_beside]
        rows = [Rows([key, shard], functools.partial(parts, shard)) for shard in shards]
        # Many writers number each shard's samples from 0.
        columns, facts = from_parts(shards[0].where, store.parts(rows), ids_may_repeat=True)
        facts.audio_folders = [""]
        facts.format = "webdataset" if are_beside else "list"
        return columns, facts

    return Sharded(shards, read)


def _rows(index: TarIndex, options: Manifest, are_beside: bool) -> Records:
    # A member is already the clip, so a `start` in its JSON only says where it was cut from.
    usual = {name: fields for name, fields in USUAL_NAMES.items() if name not in ("id", "audio", "start", "end")}
    names = with_users(
        usual | {"text": ["txt", *usual["text"]], "label": ["label", "cls"], "speaker": ["spk", *usual["speaker"]]},
        options,
    )
    wanted = options.mapping.get("audio", "").lower().lstrip(".")
    where = index.shard.where
    for sample in _samples_in(index, are_beside, bool(wanted)):
        row = renamed(_record(sample), names)
        audio = _audio(where, sample, wanted)
        sounds = _named_sounds(sample)
        row = {extra_column(name): index.location(member) for name, member in sounds.items()} | row
        row["audio"] = index.location(audio)
        row |= index.cells(dict.fromkeys([audio, *sounds.values()]))
        row[ORIGINS] += [("audio", plain_name(name)) for name in sounds if sounds[name] is audio]
        if row.get("id") is None:
            row["id"] = sample.key
        texts = [value for kind, value in sample.values.items() if kind.endswith(".txt")]
        if row["text"] is None and len(texts) == 1:
            row["text"] = texts[0]
        yield f"{sample.key} in {os.path.basename(where)}", row


def _samples_in(index: TarIndex, are_beside: bool, is_audio_named: bool) -> list[_Sample]:
    found = list(_members(index))
    usual = _samples(found, lambda name: name.partition("."))
    # WeNet's and WeSpeaker's keys may have dots, and end at the last one. Their shards are named by a list.
    is_in_doubt = not are_beside or any(
        len(_sounds(one)) > 1 or any(kind.endswith(".spk") for kind in one.values) for one in usual
    )
    by_last_dot = _samples(found, lambda name: name.rpartition(".")) if is_in_doubt and not is_audio_named else []
    fits = by_last_dot and all(len(_sounds(one)) == 1 and one.values.keys() & {"txt", "spk"} for one in by_last_dot)
    return by_last_dot if fits else usual


def _members(index: TarIndex) -> Iterator[tuple[str, Member, Any]]:
    """Yields each member with its path, and its value if it is text or JSON."""
    for member in index.members:
        path = member.name.removeprefix("./")
        stem, _, extension = posixpath.basename(path).lower().partition(".")
        # Hidden files, such as the ones that macOS adds, and WebDataset's own notes.
        if not stem or not extension or re.match(r"__[^/]*__(/|$)", path):
            continue
        kind, value = extension.rpartition(".")[2], None
        if kind in TEXT_KINDS:
            try:
                value = json.loads(member.text()) if kind in JSON_KINDS else member.text().rstrip("\r\n")
            except ValueError as error:
                problem = f"{index.shard.where}, {member.name}: {error}"
                raise ManifestError(f"{problem}. Make that member again, as UTF-8.") from error
        yield path, member, value


def _samples(found: list[tuple[str, Member, Any]], at_dot: Callable[[str], tuple[str, str, str]]) -> list[_Sample]:
    """`tar` stores a folder's files in any order, so a sample's members need not be neighbours."""
    samples: list[_Sample] = []
    latest: dict[str, _Sample] = {}
    for path, member, value in found:
        folder, name = posixpath.split(path)
        stem, _, extension = at_dot(name)
        key, extension = posixpath.join(folder, stem), extension.lower()
        if key not in latest or extension in latest[key].members:
            latest[key] = _Sample(key, {}, {})
            samples.append(latest[key])
        latest[key].members[extension] = member
        if value is not None:
            latest[key].values[extension] = value
    return samples


def _sounds(sample: _Sample) -> list[str]:
    return [extension for extension in sample.members if is_named_as_sound(f".{extension}")]


def _record(sample: _Sample) -> dict[str, Any]:
    """Merges the fields of the sample's JSON objects (the plain `.json` last), then its other members by extension."""
    record: dict[str, Any] = {}
    for extension in sorted(sample.values, key=len, reverse=True):
        if isinstance(sample.values[extension], dict):
            record |= sample.values[extension]
    return record | {extension: value for extension, value in sample.values.items() if not isinstance(value, dict)}


def _named_sounds(sample: _Sample) -> dict[str, Member]:
    """Where a sample has several sounds, each is a column: `a.clean.wav` is both `clean.wav` and `clean`."""
    sounds = {extension: sample.members[extension] for extension in _sounds(sample)}
    if len(sounds) < 2:
        return {}
    stems = {extension.rpartition(".")[0]: member for extension, member in sounds.items() if "." in extension}
    return stems | sounds


def _audio(shard: str, sample: _Sample, wanted: str) -> Member:
    if wanted in sample.members:
        return sample.members[wanted]
    found = _sounds(sample) or [extension for extension in sample.members if f".{extension}".endswith(".npy")]
    if len(found) != 1:
        raise ManifestError(
            f"{shard}, {sample.key}: it needs one sound or .npy, and has {len(found)} among "
            f"{name_some(sample.members, most=12)}. Name its extension in data.manifest.columns.audio; "
            "a sample's name ends at its first dot."
        )
    return sample.members[found[0]]
