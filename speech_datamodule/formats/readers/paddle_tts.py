"""PaddleSpeech's text-to-speech metadata, raw or normalised."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.json_records import json_records
from speech_datamodule.formats.parsers.records import from_records
from speech_datamodule.table.facts import Reading
from speech_datamodule.util.errors import ManifestError

# What PaddleSpeech, and `normalize`, call the files that they leave beside normalised metadata.
FILES_BESIDE = {"stats": "feats_stats.npy", "phones": "phone_id_map.txt", "speakers": "speaker_id_map.txt"}
ARRAY_FIELDS = ("feats", "wave", "pitch", "energy", "spk_emb")
# FastSpeech 2's recipes call the features `speech`.
_ALIASES = {"speech": "feats", "speech_lengths": "feats_lengths"}


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def paddle_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for place, written in json_records(path):
        record = {_ALIASES.get(name, name): value for name, value in written.items() if value is not None}
        rules = {
            "utt_id must be text": isinstance(record.get("utt_id"), str) and record["utt_id"],
            "feats must be a path": isinstance(record.get("feats"), str),
            "feats_lengths must be a whole number": type(record.get("feats_lengths")) is int,
            "it needs a list of phones, or of ids as text": _is_list_of(record.get("phones"), str)
            or _is_list_of(record.get("text"), int),
            "durations must be whole numbers": _is_list_of(record.get("durations", []), int),
            "spk_id must be a whole number": type(record.get("spk_id", 0)) is int,
            "wave must be a path": isinstance(record.get("wave", ""), str),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ManifestError(f"{path}, {place}: {broken[0]}. Fix that record.")
        yield place, record


def read_paddle_tts(path: Path, options: Manifest) -> Reading:
    """Each record is kept whole, for the worker to parse."""
    kinds, largest = set(), 0

    def rows() -> Iterator[tuple[str, dict[str, Any]]]:
        nonlocal largest
        for place, record in paddle_records(path):
            kinds.add(is_raw := "phones" in record)
            largest = max([largest, *([] if is_raw else record["text"])])
            ours = {"id": record["utt_id"], "audio": record["feats"], "n_frames": record["feats_lengths"]}
            ours |= {"text": " ".join(map(str, record["phones" if is_raw else "text"]))}
            ours |= {"speaker": record.get("speaker", record.get("spk_id")), "target_language": record.get("language")}
            yield place, record | ours | {"record": json.dumps(record), "phones": None, "durations": None}

    columns, facts = from_records(path, rows())
    if len(kinds) > 1:
        raise ManifestError(f"{path} mixes raw records with normalised ones. Keep them in separate files.")
    facts.synthesis_stage, facts.largest_token = "raw" if kinds.pop() else "normalised", largest
    return columns, facts
