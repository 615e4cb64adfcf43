"""NeMo's JSON lines. With an `offset`, a row is a span of its file; with a `shard_id`, the file is in a tar."""

import functools
import os
import re
from pathlib import Path
from typing import Any

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.columns import with_users
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.manifests.json_records import json_records
from speech_datamodule.manifests.records import from_records, renamed
from speech_datamodule.manifests.tar_shards import Opener, each_shard, members, open_locally
from speech_datamodule.source import Manifest

_NAMES = {
    "audio": ["audio_filepath", "audio_file", "audio_filename"],
    "start": ["offset"],
    "duration": ["duration"],
    "text": ["text", "normalized_text"],
    "speaker": ["speaker", "speaker_id"],
    "source_language": ["source_lang", "lang"],
    "target_language": ["target_lang", "lang"],
}


def nemo_files(path: Path) -> list[Path]:
    return [path, *sorted(path.parent.glob("audio_*.tar"))]


def nemo_shards(path: Path) -> list[str]:
    return sorted({_shard_of(record) for _, record in json_records(path) if "shard_id" in record})


def _shard_of(record: dict[str, Any]) -> str:
    return f"audio_{record['shard_id']}.tar"


def read_nemo(path: Path, options: Manifest, folder: str | None = None, opener: Opener = open_locally) -> Reading:
    names = with_users(_NAMES, options)

    def index(shard: str) -> dict[str, str]:
        found = members(os.path.join(folder or path.parent, shard), opener)
        return {member.name: f"{shard}:{member.offset_data}:{member.size}" for member, _ in found}

    @functools.cache
    def indices() -> dict[str, dict[str, str]]:
        return dict(each_shard(index, nemo_shards(path)))

    def row(place: str, record: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        ours = renamed(record, names)
        if "shard_id" in record and isinstance(name := ours["audio"], str):
            shard = _shard_of(record)
            # Further spans of one member are named after it, with -sub1, -sub2 and so on.
            location = indices()[shard].get(name) or indices()[shard].get(re.sub(r"-sub\d+(?=\.|$)", "", name))
            if location is None:
                raise ManifestError(
                    f"{path}, {place}: {shard} has no {name!r}. Use the manifest that was made with it."
                )
            ours |= {"id": ours.get("id") or os.path.splitext(name)[0], "audio": location}
        return place, ours

    return from_records(path, (row(*placed) for placed in json_records(path)))
