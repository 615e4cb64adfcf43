"""SpeechBrain's CSV and JSON. Its recipes name their columns freely, and count `start` in samples or in seconds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.guessing import ignoring, override
from speech_datamodule.formats.parsers.delimited import DelimitedFile
from speech_datamodule.formats.parsers.json_records import is_json, json_records
from speech_datamodule.formats.parsers.records import from_records, renamed
from speech_datamodule.formats.readers.columns import Names, from_cells, with_users
from speech_datamodule.table.blocks import converted, first_where
from speech_datamodule.table.facts import PROBLEM, Reading, plain_name
from speech_datamodule.util.errors import ManifestError

# `$data_root/` in a CSV, and `{data_root}/` in JSON. Recipes choose the name.
PATH_VARIABLE = r"^(\$data_root|\$?\{data_root\})/*|^(\$\w+|\$?\{\w+\})/+"
_TRANSCRIPTS = ["wrd", "words", "transcript", "text"]
_TRANSLATIONS = ["translation", "translation_0"]
_NAMES = {
    "id": ["id"],
    "audio": ["wav"],
    "duration": ["duration", "length"],
    "channel": ["channel"],
    "text": [*_TRANSCRIPTS, *_TRANSLATIONS, "transcription"],
    "speaker": ["spk_id", "speaker"],
}
# A start below this may be in seconds.
_FEW_SAMPLES = 8000
# The recipe for Speech Commands gives every row one second, however short its file is.
_OVERSHOOT_SECONDS = 1.0


def without_path_variable(paths: Any) -> Any:
    """Removes a leading `$variable`. What is left is a relative path, which starts at data.root."""
    if first_where(paths, lambda some: pc.or_(pc.starts_with(some, "$"), pc.starts_with(some, "{"))) is None:
        return paths
    return converted(paths, lambda some: pc.replace_substring_regex(some, PATH_VARIABLE, ""))


def has_mapped_audio(audio: str, names: set[str]) -> bool:
    """The recipes for separation and enhancement have mix_wav or noisy_wav, and no wav."""
    return audio.endswith("_wav") and "id" in names and not names & {"start", "end"}


def read_speechbrain(path: Path, options: Manifest) -> Reading:
    is_in_wav = False
    if is_json(path):
        written = list(json_records(path))
        # SpeechBrain itself reads a start inside `wav`, and counts it in samples.
        is_in_wav = any(isinstance(record.get("wav"), dict) for _, record in written)
        records = [(place, _flat(record)) for place, record in written]
        fields = {plain_name(field) for _, record in records for field in record}
        starts = [str(record["start"]) for _, record in records if record.get("start") is not None]
        names = _names(fields, starts, options)
        rows = ((place, renamed(record, names) | _problem(record)) for place, record in records)
        columns, facts = from_records(path, rows)
    else:
        file = DelimitedFile(path, ["id", plain_name(options.mapping.get("audio", "wav"))], options.quoting)
        starts = pc.unique(file.columns["start"]).to_pylist() if "start" in file.columns else []
        columns, facts = from_cells(file, names := _names(fields := set(file.columns), starts, options))
        # SpeechBrain skips spaces after a comma.
        columns |= {name: pc.utf8_ltrim(columns[name], " ") for name in ("text", "source_text") if name in columns}
    if "first_sample" in columns and "last_sample" not in columns and not is_in_wav:
        _require_clear_starts(path, columns, options)
    # The recipes for separation write 1.0 without measuring anything.
    if f"{names['audio'][0]}_format" in fields and pc.all(pc.equal(columns.get("duration", 0), 1)).as_py():
        del columns["duration"]
        facts.headers = {header: column for header, column in facts.headers.items() if column != "duration"}
    facts.conventions.overshoot_seconds = _OVERSHOOT_SECONDS if "last_sample" in columns else 0
    return columns, facts


def _require_clear_starts(path: Path, columns: dict[str, Any], options: Manifest) -> None:
    latest = pc.max(columns["first_sample"]).as_py()
    if 0 < latest < _FEW_SAMPLES:
        name = columns["id"][pc.index(columns["first_sample"], latest).as_py()].as_py()
        raise ManifestError(
            f"{path}, id {name!r}: its start is {latest} and it has no stop, so that may count seconds or samples. "
            f"For seconds, add {override({'start': 'start'})}. For samples, add a column named stop. "
            f"For whole files, add {ignoring(options, ['start'])}"
        )


def _names(fields: set[str], starts: Sequence[str], options: Manifest) -> Names:
    names = dict(_NAMES)
    if "start" in options.mapping or ("stop" not in fields and ("end" in fields or _are_seconds(starts))):
        names |= {"start": ["start"], "end": ["end"]}
        # Where a recipe has both, its duration may be the whole file's.
        if "end" in fields or "end" in options.mapping:
            del names["duration"]
    else:
        names |= {"first_sample": ["start"], "last_sample": ["stop"]}
    if fields & set(_TRANSLATIONS) and not fields & set(_TRANSCRIPTS):
        names["source_text"] = ["transcription"]
    # The recipes for synthesis call their text the label.
    if {"uttid", "label"} <= fields:
        names["text"] = [*names["text"], "label"]
    return with_users(names, options)


def _are_seconds(starts: Sequence[str]) -> bool:
    """Samples are whole numbers, though a spreadsheet may write them as 16000.0."""
    parts = [start.strip().replace(",", ".").partition(".") for start in starts]
    are_small = all(len(whole) < 9 and whole.isdecimal() and int(whole) < _FEW_SAMPLES for whole, _, _ in parts)
    return any((decimals.isdecimal() and int(decimals[:18])) or (point and are_small) for _, point, decimals in parts)


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    wav = record.get("wav")
    if isinstance(wav, dict) and "file" in wav:
        return record | wav | {"wav": wav["file"]}
    return record


def _problem(record: dict[str, Any]) -> dict[str, str]:
    if isinstance(record.get("wav"), dict) and "files" in record["wav"]:
        return {PROBLEM: "its wav has `files`, one for each channel. Give one `file`, which may have several channels"}
    return {}
