"""Reads one column of text from a CSV, a TSV or JSON, for training a tokenizer."""

from pathlib import Path

from speech_datamodule.formats.parsers.delimited import DelimitedFile
from speech_datamodule.formats.parsers.json_records import is_json, json_records
from speech_datamodule.formats.parsers.records import renamed
from speech_datamodule.table.facts import plain_name
from speech_datamodule.util.errors import ManifestError


def read_text_column(path: Path, column: str) -> list[str]:
    if not is_json(path):
        return DelimitedFile(path, [plain_name(column)]).columns[plain_name(column)].to_pylist()
    texts = []
    for place, record in json_records(path):
        text = renamed(record, {"text": [plain_name(column)]})["text"]
        if not isinstance(text, str):
            raise ManifestError(
                f"{path}, {place}: it has no text in {column!r}; its fields are {list(record)}. Name one of them."
            )
        texts.append(text)
    return texts
