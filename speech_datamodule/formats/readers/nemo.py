"""NeMo's JSON lines. With an `offset`, a row is a span of its file; with a `shard_id`, the file is in a tar."""

import fnmatch
import functools
import operator
import os
import re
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
from speech_datamodule.formats.readers.speechbrain import without_path_variable
from speech_datamodule.formats.shards.store import Rows, Sharded, ShardStore, with_digest
from speech_datamodule.formats.shards.tars import Member, TarIndex, index_tars, tar_entry
from speech_datamodule.formats.splits import shard_files
from speech_datamodule.storage.shards import Shard
from speech_datamodule.table.blocks import Part
from speech_datamodule.table.columns import extra_column
from speech_datamodule.table.facts import Reading, plain_name
from speech_datamodule.util.cache import file_version
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.parallel import in_batches
from speech_datamodule.util.textfile import reading
from speech_datamodule.util.urls import is_url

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
_MOST_INDEXES_OPEN = 32
_ROWS_AT_ONCE = 1 << 14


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


def first_shard(manifest: Path) -> str | None:
    """Returns the name of the first row's tar, or None if the file is not the manifest of a tarred set."""
    if not is_one_record_a_line(manifest):
        return None
    first = _implied(manifest) | next(json_records(manifest))[1]
    return _shard_of(first) if "shard_id" in first and first.keys() & _NAMES["audio"] else None


def tar_folder(folder: str) -> str:
    return os.path.dirname(folder) if os.path.basename(folder) == SHARDED else folder


def _shards_named(store: ShardStore, file: Path) -> list[str]:
    def read() -> list[str]:
        records = (_implied(file) | record for _, record in json_records(file))
        return sorted({_shard_of(record) for record in records if "shard_id" in record})

    # In sharded_manifests, a manifest's name says which tar it describes.
    return store.cache.value("names", [_implied(file), file_version(file)], read)


def _number_of(manifest: Path) -> str:
    return found[1] if (found := re.fullmatch(r"manifest_(\d+)\.json", manifest.name)) else ""


def _shard_of(record: dict[str, Any]) -> str:
    return f"audio_{record['shard_id']}.tar"


def _implied(file: Path) -> dict[str, int]:
    return {"shard_id": int(_number_of(file))} if file.parent.name == SHARDED and _number_of(file) else {}


def manifests(path: Path, store: ShardStore, folder: Place, tars: str | None, options: Manifest) -> Sharded:
    """`folder` is the manifests' own, also if `path` is a copy. `tars` is that of their tars, if it is another."""
    files = nemo_manifests(path)
    of_tars = tar_folder(tars or folder.where)
    # Finding the tars' names takes a pass over the rows.
    may_have_tars = is_url(of_tars) or any(Path(of_tars).glob("audio_*.tar")) or first_shard(files[0])
    named = [_shards_named(store, file) if may_have_tars else [] for file in files]
    names = sorted(set[str]().union(*named))
    found = store.look_up(os.path.join(of_tars, name) for name in names)
    shards = {name: shard._replace(name=name) for name, shard in zip(names, found, strict=True)}
    index_tars(store, [tar_entry(store, shard) for shard in found])
    members = _Members(path, store, shards)
    described = dict(zip(files, store.manifests(files, folder), strict=True)) if shards else {}

    def read() -> Reading:
        rows = []
        for file, own in zip(files, named, strict=True):
            manifest = with_digest(described[file], file) if own else None
            rows.append(_rows(file, file != path, manifest, members, own, options))
        left_out: list[int] = []
        # The count of -sub names starts again in each shard.
        columns, facts = from_parts(
            path,
            store.parts(rows, left_out),
            ids_may_repeat="id" not in options.mapping,
            audio_is_optional=options.audio_is_optional,
        )
        if shards:
            facts.audio_folders = ["" if of_tars == (tars or folder.where) else ".."]
        if sum(left_out):
            facts.notes.append(f"marks {sum(left_out)} row(s) with _skipme, and they are left out.")
        columns["audio"] = without_path_variable(columns["audio"])
        facts.format = "nemo"
        return columns, facts

    return Sharded([shards, list(described.values()), path.is_dir(), list(map(_implied, files))], read)


class _Members:
    """Finds rows in their tars, with only a few tars' indexes in memory."""

    def __init__(self, path: Path, store: ShardStore, shards: dict[str, Shard]) -> None:
        self.shards = shards
        self._path = path
        self._store = store
        self._opened = functools.lru_cache(_MOST_INDEXES_OPEN)(self._open)

    def cells(self, place: str, shard: str, name: str, manifest: Shard | None) -> dict[str, str]:
        if shard in self.shards:
            index, members = self._opened(shard)
            # Further spans of one member are named after it, with -sub1, -sub2 and so on.
            for key in (name, re.sub(r"-sub\d+(?=\.|$)", "", name)):
                if member := members.get(key) or members.get(os.path.splitext(key)[0]):
                    return {"audio": index.location(member), **index.cells([member], manifest)}
        raise ManifestError(f"{self._path}, {place}: {shard} has no {name!r}. Use the manifest that was made with it.")

    def _open(self, shard: str) -> tuple[TarIndex, dict[str, Member]]:
        """Also keys each member without its suffix, which differs from the row's if the audio was re-encoded."""
        index = TarIndex(self._store, self.shards[shard])
        by_name = {member.name: member for member in index.members}
        return index, {os.path.splitext(name)[0]: member for name, member in by_name.items()} | by_name


def _rows(
    file: Path, is_one_of_several: bool, manifest: Shard | None, members: _Members, shards: list[str], options: Manifest
) -> Rows:
    names = with_users(_NAMES, options)
    implied = _implied(file)
    left_out: list[int] = []

    def from_block(block: Block) -> Part:
        require("shard_id" not in block.fields and not implied)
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

    def row_of(record: dict[str, Any]) -> dict[str, Any]:
        # The field stays too, so that data.extras gives a label that is a number as a number.
        row = renamed(record, names) | {extra_column("label"): record.get("label")}
        # NeMo reads to the end of the file then.
        if row["duration"] in (0, "0", "0.0") and row["duration"] is not False:
            row["duration"] = None
        return row

    def rows(records: Records) -> Records:
        for some in in_batches(records, _ROWS_AT_ONCE):
            made = []
            in_tars = []
            for place, written in some:
                record = implied | dict(written)
                if record.get("_skipme"):
                    left_out.append(1)
                    continue
                row = row_of(record)
                made.append((place, row))
                if "shard_id" in record and isinstance(row["audio"], str):
                    in_tars.append((_shard_of(record), place, row))
            # A shuffled manifest would open another index for every row.
            for shard, place, row in sorted(in_tars, key=operator.itemgetter(0)):
                row["id"] = row.get("id") or os.path.splitext(row["audio"])[0]
                row |= members.cells(place, shard, row["audio"], manifest)
            yield from made

    prefix = f"{file.name}, " if is_one_of_several else ""
    with reading(file):
        key = ["nemo", prefix, implied, manifest, file_version(file), [members.shards[name] for name in shards]]
    parts = functools.partial(json_parts, file, from_block, rows, prefix)
    return Rows([key, options.mapping, options.ignore], parts, lambda: sum(left_out))
