"""SpeechBrain's CSV and JSON. `start` and `stop` count samples."""

from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from speech_datamodule.manifests.columns import from_cells, with_users
from speech_datamodule.manifests.delimited import DelimitedFile
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.manifests.json_records import is_json, json_records
from speech_datamodule.manifests.records import from_records, renamed
from speech_datamodule.source import Manifest

_NAMES = {
    "id": ["id"],
    "audio": ["wav"],
    "duration": ["duration", "length"],
    "first_sample": ["start"],
    "last_sample": ["stop"],
    "text": ["wrd", "words", "transcript", "text"],
    "speaker": ["spk_id", "speaker"],
}


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    wav = record.get("wav")
    if isinstance(wav, dict) and "file" in wav:
        return record | wav | {"wav": wav["file"]}
    return record


def read_speechbrain(path: Path, options: Manifest) -> Reading:
    names = with_users(_NAMES, options)
    if is_json(path):
        rows = ((place, renamed(_flat(record), names)) for place, record in json_records(path))
        columns, facts = from_records(path, rows)
    else:
        columns, facts = from_cells(DelimitedFile(path, ["id", "wav"], options.quoting), names)
        # SpeechBrain skips spaces after a comma.
        if "text" in columns:
            columns["text"] = pc.utf8_ltrim(columns["text"], " ")
    # What is left is a relative path, which starts at data.root.
    columns["audio"] = pc.replace_substring_regex(columns["audio"], r"^(\$data_root|\$?\{data_root\})/*", "")
    return columns, facts
