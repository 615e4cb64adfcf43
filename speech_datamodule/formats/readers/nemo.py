"""NeMo's JSON lines. With an `offset`, a row is a span of its file; with a `shard_id`, the file is in a tar."""

import fnmatch
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.cells import (
    require,
)
from speech_datamodule.formats.parsers.json_blocks import Block, json_parts
from speech_datamodule.formats.parsers.json_columns import finished, further_column, own_fields, renamed_columns
from speech_datamodule.formats.parsers.json_records import is_one_record_a_line, json_records
from speech_datamodule.formats.parsers.parts import from_parts
from speech_datamodule.formats.parsers.records import Records, renamed
from speech_datamodule.formats.places import Place
from speech_datamodule.formats.readers.columns import with_users
from speech_datamodule.formats.readers.tar_shards import Opener, each_shard, members, open_locally
from speech_datamodule.formats.splits import shard_files
from speech_datamodule.table.blocks import Part
from speech_datamodule.table.columns import extra_column
from speech_datamodule.table.facts import Reading, plain_name
from speech_datamodule.util.errors import ManifestError

_NAMES = {
    "audio": ["audio_filepath", "audio_file", "audio_filename"],
    "start": ["offset"],
    "duration": ["duration"],
    "text": ["text", "normalized_text", "answer"],
    "speaker": ["speaker", "speaker_id"],
    "label": ["label"],
    "source_language": ["source_lang", "lang"],
    "target_language": ["target_lang", "lang"],
}
# This folder holds a manifest for each tar, and is inside the folder of the tars.
SHARDED = "sharded_manifests"


def nemo_manifests(path: Path) -> list[Path]:
    """Returns the file, the matches of a pattern, or a folder's manifest_0.json, manifest_1.json and so on."""
    if not path.is_dir():
        return shard_files(path, ".json")
    numbered = sorted(filter(_number_of, path.glob("manifest_*.json")), key=lambda file: int(_number_of(file)))
    return numbered if path.name == SHARDED or any(map(first_shard, numbered[:1])) else []


def manifests_in(folder: Place, options: Manifest) -> list[str]:
    if folder.path:
        return [file.name for file in nemo_manifests(folder.path)]
    return fnmatch.filter(folder.names, "manifest_*.json") if folder.name == SHARDED else []


def nemo_files(path: Path, folder: str | None = None) -> list[Path]:
    manifests = nemo_manifests(path)
    return manifests and [*manifests, *sorted(Path(tar_folder(folder or str(manifests[0].parent))).glob("audio_*.tar"))]


def first_shard(manifest: Path) -> str | None:
    """Returns the name of the first row's tar, or None if the file is not the manifest of a tarred set."""
    if not is_one_record_a_line(manifest):
        return None
    first = _implied(manifest) | next(json_records(manifest))[1]
    return _shard_of(first) if "shard_id" in first and first.keys() & _NAMES["audio"] else None


def tar_folder(folder: str) -> str:
    return os.path.dirname(folder) if os.path.basename(folder) == SHARDED else folder


def nemo_shards(path: Path) -> list[str]:
    records = (_implied(file) | record for file in nemo_manifests(path) for _, record in json_records(file))
    return sorted({_shard_of(record) for record in records if "shard_id" in record})


def _number_of(manifest: Path) -> str:
    return found[1] if (found := re.fullmatch(r"manifest_(\d+)\.json", manifest.name)) else ""


def _shard_of(record: dict[str, Any]) -> str:
    return f"audio_{record['shard_id']}.tar"


def _implied(file: Path) -> dict[str, int]:
    return {"shard_id": int(_number_of(file))} if file.parent.name == SHARDED and _number_of(file) else {}


def read_nemo(path: Path, options: Manifest, folder: str | None = None, opener: Opener = open_locally) -> Reading:
    """`folder` is where the tars are, if that is not the manifest's own."""
    names, folder = with_users(_NAMES, options), folder or str(path if path.is_dir() else path.parent)
    left_out: list[int] = []

    def index(shard: str) -> dict[str, str]:
        """Also keys each member without its suffix, which differs from the row's if the audio was re-encoded."""
        found = members(os.path.join(tar_folder(folder), shard), opener)
        places = {member.name: f"{shard}:{member.offset_data}:{member.size}" for member, _ in found}
        return {os.path.splitext(name)[0]: place for name, place in places.items()} | places

    @functools.cache
    def indices() -> dict[str, dict[str, str]]:
        return dict(each_shard(index, nemo_shards(path)))

    def in_tar(place: str, shard: str, name: str) -> str:
        # Further spans of one member are named after it, with -sub1, -sub2 and so on.
        for member in (name, re.sub(r"-sub\d+(?=\.|$)", "", name)):
            if location := indices()[shard].get(member) or indices()[shard].get(os.path.splitext(member)[0]):
                return location
        raise ManifestError(f"{path}, {place}: {shard} has no {name!r}. Use the manifest that was made with it.")

    def from_block(file: Path, block: Block) -> Part:
        require("shard_id" not in block.fields and not _implied(file))
        count = len(block)
        if (marks := block.fields.get("_skipme")) is not None:
            require(marks.type in (pa.string(), pa.bool_(), pa.int64()))
            block.keep(
                pc.equal(marks, "" if marks.type == pa.string() else pa.scalar(0).cast(marks.type)).fill_null(True)
            )
        part = renamed_columns(block, own_fields(block), names)
        require("duration" not in part or not pc.equal(part["duration"], 0).true_count)
        require(all(field == "label" for field in block.fields if plain_name(field) == "label"))
        if "label" in block.fields:
            part |= further_column(block, extra_column("label"), block.fields["label"], ("label",))
        part = finished(block, part)
        left_out.append(count - len(block))
        return part

    def rows(file: Path, records: Records) -> Records:
        implied = _implied(file)
        for place, written in records:
            if (record := implied | dict(written)).get("_skipme"):
                left_out.append(1)
                continue
            # The field stays too, so that data.extras gives a label that is a number as a number.
            row = renamed(record, names) | {extra_column("label"): record.get("label")}
            # NeMo reads to the end of the file then.
            if row["duration"] in (0, "0", "0.0") and row["duration"] is not False:
                row["duration"] = None
            if "shard_id" in record and isinstance(name := row["audio"], str):
                row |= {
                    "id": row.get("id") or os.path.splitext(name)[0],
                    "audio": in_tar(place, _shard_of(record), name),
                }
            yield place, row

    def parts() -> Iterator[Part]:
        for file in nemo_manifests(path):
            prefix = "" if file == path else f"{file.name}, "
            yield from json_parts(file, functools.partial(from_block, file), functools.partial(rows, file), prefix)

    # The count of -sub names starts again in each shard.
    columns, facts = from_parts(
        path, parts(), ids_may_repeat="id" not in options.mapping, audio_is_optional=options.audio_is_optional
    )
    if indices.cache_info().currsize:
        facts.audio_folders = ["" if tar_folder(folder) == folder else ".."]
    if sum(left_out):
        facts.notes.append(f"marks {sum(left_out)} row(s) with _skipme, and they are left out.")
    facts.format = "nemo"
    return columns, facts
