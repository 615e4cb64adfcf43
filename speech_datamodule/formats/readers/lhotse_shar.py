"""Lhotse's Shar folders: numbered files of cuts, each with a tar or JSON lines for every field that is kept apart."""

import functools
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.json_records import json_records
from speech_datamodule.formats.places import Place
from speech_datamodule.formats.readers.lhotse_cuts import Record, Refusal, field
from speech_datamodule.formats.shards.store import INDEX_VERSION, Entry, ShardStore
from speech_datamodule.formats.shards.tars import Member, TarIndex, index_tars, tar_entry, write_members
from speech_datamodule.storage.shards import KnownClip, Shard, name_check
from speech_datamodule.table.clip_columns import clips_cell, shards_cell
from speech_datamodule.table.facts import CLIPS, SHARDS
from speech_datamodule.util.cache import file_version
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import reading

_CUTS = re.compile(r"cuts((?:\.\d+)?)\.jsonl(?:\.gz)?")
_FIELD_FILE = re.compile(r"([^.]+)((?:\.\d+)?)\.(?:tar|jsonl|jsonl\.gz)")


class Tar(NamedTuple):
    """A field's tar, and the entry that has its members."""

    shard: Shard
    entry: Entry


def cuts_in(folder: Place, options: Manifest) -> list[str]:
    cuts = list(filter(_CUTS.fullmatch, folder.names))
    if not cuts:
        return []
    found = shar_files(folder.path, folder) if folder.path else _fields_by_cuts(folder.names)
    return cuts if any(found.values()) else []


def small_files(name: str, folder: Place) -> list[str]:
    """Returns what to copy with a remote file of cuts, or with all of a folder's if there is no name."""
    if name and not _CUTS.fullmatch(name):
        return []
    by_cuts = _fields_by_cuts(folder.names)
    files = [file for cuts, fields in by_cuts.items() if name in ("", cuts) for file in fields.values()]
    files = [f"{file}.idx" if file.endswith(".tar") else file for file in files]
    return sorted(set(files).intersection(folder.names))


def _fields_by_cuts(names: Iterable[str]) -> dict[str, dict[str, str]]:
    names = sorted(names)
    by_number: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if (parts := _FIELD_FILE.fullmatch(name)) and parts[1] != "cuts":
            by_number[parts[2]][parts[1]] = name
    # Any manifest may be called cuts.jsonl, and have other files beside it.
    if not any(name in ("recording.tar", "features.tar") for name in by_number[""].values()):
        by_number[""] = {}
    return {name: by_number[parts[1]] for name in names if (parts := _CUTS.fullmatch(name))}


def shar_files(path: Path, folder: Place) -> dict[Path, dict[str, Path]]:
    """Returns the file of cuts, or those in a folder, each with the files of its fields.

    If `path` is a copy, the tars are not beside it, but under the same names in `folder`.
    """
    if not (path.is_dir() or _CUTS.fullmatch(path.name)):
        return {path: {}}
    local = path if path.is_dir() else path.parent
    by_cuts = _fields_by_cuts({*os.listdir(local), *(name for name in folder.names if name.endswith(".tar"))})
    shards = {local / cuts: {name: local / file for name, file in fields.items()} for cuts, fields in by_cuts.items()}
    examples = {name: file for fields in shards.values() for name, file in fields.items()}
    examples = {name: file for name, file in examples.items() if file.suffix == ".tar" or _is_field(file)}
    if path.is_dir():
        _require_cuts(path, folder, examples, {file.name for fields in shards.values() for file in fields.values()})
    else:
        shards = {path: shards.get(path, {})}
    for cuts, fields in shards.items():
        if missing := sorted(examples.keys() - fields.keys()):
            raise ManifestError(
                f"{cuts} has no file of the Shar field {missing[0]!r}, though there is {examples[missing[0]].name}. "
                "Copy the one with its number there, or move that field's files away."
            )
    return {cuts: {name: fields[name] for name in examples} for cuts, fields in shards.items()}


def _require_cuts(path: Path, folder: Place, fields: Container[str], used: Container[str]) -> None:
    """An upload that stopped half way would otherwise lose a shard's rows."""
    for name in folder.names:
        parts = _FIELD_FILE.fullmatch(name)
        if parts and parts[1] in fields and parts[2] and name not in used:
            raise ManifestError(
                f"{path} has {name}, but no cuts{parts[2]}.jsonl.gz. Copy that file there, or move that number's "
                "other files away."
            )


def indexed_tars(store: ShardStore, files: Mapping[Path, Mapping[str, Path]], folder: Place) -> dict[Path, Tar]:
    """A tar is read only if it has no .idx that fits it and its cuts."""
    listed = [(cuts, name, file) for cuts in files for name, file in files[cuts].items() if file.suffix == ".tar"]
    shards = store.look_up(folder.below(file.name) for _, _, file in listed)
    tars = {}
    by_maker = {}
    for (cuts, name, file), shard in zip(listed, shards, strict=True):
        shard = shard._replace(name=file.name)
        tars[file] = Tar(shard, tar_entry(store, shard))
        index = file.with_name(f"{file.name}.idx")
        if index.is_file():
            with reading(index):
                key = [INDEX_VERSION, name, shard.size, file_version(index), file_version(cuts)]
            entry = Entry("samples", key, (".index",), functools.partial(_write_samples, index, shard, cuts, name))
            by_maker[file] = Tar(shard._replace(kind="samples"), entry)
    store.fill([tar.entry for tar in by_maker.values()])
    tars |= {file: tar for file, tar in by_maker.items() if store.cache.paths(*tar.entry[:3])[0].stat().st_size}
    index_tars(store, [tar.entry for tar in tars.values()])
    return tars


def _write_samples(index: Path, shard: Shard, cuts: Path, name: str, stem: Path) -> None:
    """Leaves the entry empty if the index cannot be used.

    It has the offset of each cut's members as uint64, and then the tar's size. What the tar's JSON would say must
    then be in the cut.
    """
    stem.with_suffix(".index").touch()
    with reading(index):
        content = index.read_bytes()
    ids = []
    for _, cut in json_records(cuts):
        holder = cut if name in ("recording", "features") else cut.get("custom")
        if not isinstance(holder, Mapping) or '"shar"' not in json.dumps(holder.get(name)):
            return
        ids.append(str(cut.get("id")))
    if not ids or len(content) != 8 * (len(ids) + 1):
        return
    offsets = np.frombuffer(content, "<i8")
    sizes = np.diff(offsets)
    if offsets[0] < 0 or offsets[-1] != shard.size or sizes.min() <= 0 or (offsets[:-1] % 512).any():
        return
    places = zip(ids, offsets.tolist(), sizes.tolist(), strict=False)
    write_members(stem, (Member(f"{id}.sample", size, None, KnownClip(at, name_check(id))) for id, at, size in places))


def _is_field(file: Path) -> bool:
    return all("cut_id" in record for _, record in itertools.islice(json_records(file), 1))


class SharFields:
    """The fields of one shard's cuts. As in Lhotse, they replace what the cut itself has."""

    def __init__(
        self, store: ShardStore, files: dict[str, Path], tars: Mapping[Path, Tar], manifests: list[Shard]
    ) -> None:
        self.files = files
        self._indexes = {name: TarIndex(store, *tars[file]) for name, file in files.items() if file in tars}
        self._cell = shards_cell([*(index.shard for index in self._indexes.values()), *manifests])
        self._values = {
            name: dict(_members(self._indexes[name]) if name in self._indexes else _values(name, file))
            for name, file in files.items()
        }

    def added_to(self, cut: Record) -> Record:
        for name, values in self._values.items():
            if str(cut.get("id")) not in values:
                raise Refusal(f"it is not in {self.files[name].name}. Write that Shar field again, for all the cuts")
            value = values[str(cut.get("id"))]
            if value is None:
                continue
            if name in self._indexes:
                member, described = value
                value = self._indexes[name].location(member)
                if name in ("recording", "features"):
                    cut[name] = _stored(name, cut, value, described)
                    continue
            cut["custom"] = field(cut, "custom", dict, {}) | {name: value}
        return cut

    def cells(self, cut: Mapping[str, Any]) -> dict[str, str]:
        """Returns what describes the cut's members."""
        found = (self._values[name][str(cut.get("id"))] for name in self._indexes)
        clips = [(slot, value[0].clip) for slot, value in enumerate(found) if value]
        return {SHARDS: self._cell, CLIPS: clips_cell(clips)} if clips else {}


def _values(name: str, file: Path) -> Iterator[tuple[str, Any]]:
    return ((str(record.get("cut_id")), record.get(name)) for _, record in json_records(file))


def _members(index: TarIndex) -> Iterator[tuple[str, tuple[Member, Any] | None]]:
    """Yields each cut's id with its member and the JSON that follows it, or with None."""
    latest = None
    for member in index.members:
        cut, suffix = os.path.splitext(member.name)
        if suffix in (".nodata", ".nometa"):
            yield cut, None
        elif suffix != ".json":
            latest = member
            yield cut, (member, None)
        elif latest:
            try:
                yield cut, (latest, json.loads(member.text()))
            except ValueError as error:
                raise ManifestError(f"{index.shard.where}, {member.name}: {error}. Copy the tar again.") from error


def _stored(name: str, cut: Record, location: str, described: Any) -> Record:
    """Returns the recording or the features as if they were in a file of their own."""
    signal = field({name: described or cut.get(name)}, name, dict)
    if name == "features":
        return signal | {"storage_type": "shar", "storage_path": location}
    channels = [channel for source in field(signal, "sources", list) for channel in field(source, "channels", list)]
    return signal | {"sources": [{"type": "file", "channels": channels, "source": location}]}
