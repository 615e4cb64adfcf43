"""Lhotse's Shar folders: numbered files of cuts, each with a tar or JSON lines for every field that is kept apart."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.json_records import json_records
from speech_datamodule.formats.places import Place
from speech_datamodule.formats.readers.lhotse_cuts import Record, Refusal, field
from speech_datamodule.formats.readers.tar_shards import members, open_locally
from speech_datamodule.util.errors import ManifestError

_CUTS = re.compile(r"cuts((?:\.\d+)?)\.jsonl(?:\.gz)?")
_FIELD_FILE = re.compile(r"([^.]+)((?:\.\d+)?)\.(?:tar|jsonl|jsonl\.gz)")


def cuts_in(folder: Place, options: Manifest) -> list[str]:
    cuts = list(filter(_CUTS.fullmatch, folder.names))
    if not cuts:
        return []
    if folder.path:
        has_fields = any(shar_files(folder.path).values())
    else:
        has_fields = any(name.endswith(".tar") for name in folder.names)
    return cuts if has_fields else []


def shar_files(path: Path) -> dict[Path, dict[str, Path]]:
    """Returns the file of cuts, or those in a folder, each with the files of its fields."""
    if not (path.is_dir() or _CUTS.fullmatch(path.name)):
        return {path: {}}
    files = sorted((path if path.is_dir() else path.parent).iterdir())
    by_number: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in files:
        if (name := _FIELD_FILE.fullmatch(file.name)) and name[1] != "cuts":
            by_number[name[2]][name[1]] = file
    # Any manifest may be called cuts.jsonl, and have other files beside it.
    if not any(file.name in ("recording.tar", "features.tar") for file in by_number[""].values()):
        by_number[""] = {}
    shards = {file: by_number[name[1]] for file in files if (name := _CUTS.fullmatch(file.name))}
    examples = {name: file for fields in shards.values() for name, file in fields.items()}
    examples = {name: file for name, file in examples.items() if file.suffix == ".tar" or _is_field(file)}
    if not path.is_dir():
        shards = {path: shards.get(path, {})}
    for cuts, fields in shards.items():
        if missing := sorted(examples.keys() - fields.keys()):
            raise ManifestError(
                f"{cuts} has no file of the Shar field {missing[0]!r}, though there is {examples[missing[0]].name}. "
                "Copy the one with its number there, or move that field's files away."
            )
    return {cuts: {name: fields[name] for name in examples} for cuts, fields in shards.items()}


def _is_field(file: Path) -> bool:
    return all("cut_id" in record for _, record in itertools.islice(json_records(file), 1))


class SharFields:
    """The fields of one shard's cuts. As in Lhotse, they replace what the cut itself has."""

    def __init__(self, files: dict[str, Path]) -> None:
        self.files = files
        self._values = {name: dict(_values(name, file)) for name, file in files.items()}

    def added_to(self, cut: Record) -> Record:
        for name, values in self._values.items():
            if str(cut.get("id")) not in values:
                raise Refusal(f"it is not in {self.files[name].name}. Write that Shar field again, for all the cuts")
            value = values[str(cut.get("id"))]
            if value is None:
                continue
            is_in_tar = isinstance(value, tuple)
            if is_in_tar and name in ("recording", "features"):
                cut[name] = _stored(name, cut, *value)
            else:
                cut["custom"] = field(cut, "custom", dict, {}) | {name: value[0] if is_in_tar else value}
        return cut


def _values(name: str, file: Path) -> Iterator[tuple[str, Any]]:
    """Yields each cut's id and value, which may be None. In a tar, that is a location and the JSON that follows it."""
    if file.suffix != ".tar":
        yield from ((str(record.get("cut_id")), record.get(name)) for _, record in json_records(file))
        return
    location = ""
    for member, read in members(str(file), open_locally):
        cut, suffix = os.path.splitext(member.name)
        if suffix in (".nodata", ".nometa"):
            yield cut, None
        elif suffix != ".json":
            location = f"{file.name}:{member.offset_data}:{member.size}"
            yield cut, (location, None)
        else:
            try:
                yield cut, (location, json.loads(read()))
            except ValueError as error:
                raise ManifestError(f"{file}, {member.name}: {error}. Copy the tar again.") from error


def _stored(name: str, cut: Record, location: str, described: Any) -> Record:
    """Returns the recording or the features as if they were in a file of their own."""
    signal = field({name: described or cut.get(name)}, name, dict)
    if name == "features":
        return signal | {"storage_type": "shar", "storage_path": location}
    channels = [channel for source in field(signal, "sources", list) for channel in field(source, "channels", list)]
    return signal | {"sources": [{"type": "file", "channels": channels, "source": location}]}
