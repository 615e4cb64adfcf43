"""NeMo's JSON lines. With an `offset`, a row is a span of its file; with a `shard_id`, the file is in a tar."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.columns import with_users
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.manifests.json_records import json_records
from speech_datamodule.manifests.records import from_records, renamed
from speech_datamodule.manifests.splits import shard_files
from speech_datamodule.manifests.tar_shards import Opener, each_shard, members, open_locally
from speech_datamodule.source import Manifest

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
# It holds a manifest for each tar, and lies in the folder of the tars.
SHARDED = "sharded_manifests"


def nemo_manifests(path: Path) -> list[Path]:
    """The file, the matches of a pattern, or a folder's manifest_0.json and its fellows."""
    if not path.is_dir():
        return shard_files(path, ".json")
    numbered = [file for file in path.glob("manifest_*.json") if _number_of(file) and path.name == SHARDED]
    return sorted(numbered, key=lambda file: int(_number_of(file)))


def nemo_files(path: Path) -> list[Path]:
    manifests = nemo_manifests(path)
    return manifests and [*manifests, *sorted(Path(tar_folder(str(manifests[0].parent))).glob("audio_*.tar"))]


def tar_folder(folder: str) -> str:
    return os.path.dirname(folder) if os.path.basename(folder) == SHARDED else folder


def nemo_shards(path: Path) -> list[str]:
    return sorted({_shard_of(record) for _, record in _records(path) if "shard_id" in record})


def _number_of(manifest: Path) -> str:
    return found[1] if (found := re.fullmatch(r"manifest_(\d+)\.json", manifest.name)) else ""


def _shard_of(record: dict[str, Any]) -> str:
    return f"audio_{record['shard_id']}.tar"


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for file in nemo_manifests(path):
        implied = {"shard_id": int(_number_of(file))} if file.parent.name == SHARDED and _number_of(file) else {}
        for place, record in json_records(file):
            yield (place if file == path else f"{file.name}, {place}"), (implied | record if implied else record)


def read_nemo(path: Path, options: Manifest, folder: str | None = None, opener: Opener = open_locally) -> Reading:
    names, folder = with_users(_NAMES, options), folder or str(path if path.is_dir() else path.parent)
    left_out = 0

    def index(shard: str) -> dict[str, str]:
        """By the name without its suffix too, which differs from the row's if the audio was encoded again."""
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

    def rows() -> Iterator[tuple[str, dict[str, Any]]]:
        nonlocal left_out
        for place, record in _records(path):
            if record.get("_skipme"):
                left_out += 1
                continue
            # The field stays too, so that data.extras gives a label that is a number as a number.
            row = renamed(record, names) | {"extra:label": record.get("label")}
            if "shard_id" in record and isinstance(name := row["audio"], str):
                row |= {
                    "id": row.get("id") or os.path.splitext(name)[0],
                    "audio": in_tar(place, _shard_of(record), name),
                }
            yield place, row

    # The count of -sub names starts again in each shard.
    columns, facts = from_records(path, rows(), ids_may_repeat="id" not in options.columns)
    if indices.cache_info().currsize:
        facts.audio_folders = ["" if tar_folder(folder) == folder else ".."]
    if left_out:
        facts.notes.append(f"marks {left_out} row(s) with _skipme, and they are left out.")
    if ":" in facts.headers.get("answer", "") and "text" not in options.columns:
        facts.notes.append("has both text and answer, and text is used. Or add +data.manifest.columns.text=answer.")
    return columns, facts
