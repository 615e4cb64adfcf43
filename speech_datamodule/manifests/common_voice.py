"""Common Voice's TSV, with its audio under clips/."""

from pathlib import Path

import pyarrow.compute as pc

from speech_datamodule.manifests.columns import from_cells, with_users
from speech_datamodule.manifests.delimited import DelimitedFile
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.source import Manifest

_NAMES = {
    "id": ["path"],
    "audio": ["path"],
    "text": ["sentence"],
    "speaker": ["client_id"],
    "source_language": ["locale"],
    "target_language": ["locale"],
}


def read_common_voice(path: Path, options: Manifest) -> Reading:
    columns, facts = from_cells(DelimitedFile(path, ["path", "sentence"], options.quoting), with_users(_NAMES, options))
    columns["id"] = pc.replace_substring_regex(columns["id"], r"\.mp3$", "")
    # The first releases left the suffix out.
    named = pc.replace_substring_regex(columns["audio"], r"^([^.]+)$", r"\1.mp3")
    columns["audio"] = pc.replace_substring_regex(named, r"^([^/]+)$", r"clips/\1")
    return columns, facts
