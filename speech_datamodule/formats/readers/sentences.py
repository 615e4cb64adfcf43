"""Text with no audio, for a synthesis model to speak: lines of a file, or a table with a column of text or phones."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.delimited import DelimitedFile, header_names
from speech_datamodule.formats.parsers.json_records import json_records
from speech_datamodule.formats.parsers.records import Records, from_records, renamed
from speech_datamodule.formats.readers.columns import USUAL_NAMES, with_users, without_spaces_after_separators
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.caching import cached_table
from speech_datamodule.table.facts import Reading, plain_name
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, digest
from speech_datamodule.util.textfile import filled_lines, first_lines

_NAMES = ("id", "text", "speaker", "source_language", "target_language")
_AUDIO_FIELD = re.compile(r".*(audio|wav|path|file|feats|recording|supervisions).*|speech|tracks")


def read_sentences(cache: Cache, name: str, given: Path | pa.Table, options: Manifest, column: str) -> Table | None:
    """Returns None if `given` may name audio. `column` is where the tokens come from, if that is not the text."""
    if options.format not in ("auto", "columns") or "audio" in options.mapping:
        return None
    names = {name: fields for name, fields in with_users(USUAL_NAMES, options).items() if name in _NAMES}
    names["id"] = [*names["id"], "utt_id"]
    if (records := _records(given, [*names["text"], plain_name(column)], options)) is None:
        return None
    place = given if isinstance(given, Path) else Path(f"the table {name!r}")

    def rows() -> Iterator[tuple[str, dict[str, Any]]]:
        stem = Path(place.name.removesuffix(".gz")).stem if isinstance(given, Path) else name
        for number, (where, record) in enumerate(records, start=1):
            row = renamed(record, names)
            # Every table has this column. It is never opened.
            yield where, row | {"audio": "none", "id": f"{stem}-{number}" if row["id"] in (None, "") else row["id"]}

    def read() -> Reading:
        columns, facts = from_records(place, rows())
        facts.rows_are = "text"
        return columns, facts

    key = ["sentences", name, column, options.quoting, options.mapping, options.ignore]
    if isinstance(given, Path):
        return cached_table(cache, name, place, read, key, [given])
    return cached_table(cache, name, place, read, [key, digest(repr(given.to_pylist()))], [])


def _is_filelist(path: Path) -> bool:
    """Whether the file's lines have fields or audio paths. The first may be a header."""
    lines = first_lines(path)
    are_rows = (
        "|" in line or "\t" in line or any(map(is_named_as_sound, line.split(","))) for line in lines[1:] or lines
    )
    return all(are_rows)


def _records(given: Path | pa.Table, text_fields: list[str], options: Manifest) -> Records | None:
    def has_only_text(row: Mapping[str, Any]) -> bool:
        others = {field: value for field, value in row.items() if plain_name(field) not in text_fields}
        are_audio = (
            _AUDIO_FIELD.fullmatch(plain_name(field)) or is_named_as_sound(str(value))
            for field, value in others.items()
        )
        return len(others) < len(row) and not any(are_audio)

    def of_table(table: pa.Table) -> Records | None:
        if not any(map(has_only_text, table.slice(0, 1).to_pylist())):
            return None
        return ((f"row {number}", record) for number, record in enumerate(table.to_pylist(), start=1))

    if isinstance(given, pa.Table):
        return of_table(given)
    suffix = Path(given.name.lower().removesuffix(".gz")).suffix if given.is_file() else None
    if suffix == ".txt" and not _is_filelist(given):
        return ((f"line {number}", {"text": line}) for number, line in filled_lines(given))
    if suffix in (".json", ".jsonl"):
        first = next((record for _, record in json_records(given)), {})
        return json_records(given) if has_only_text(first) else None
    for field in text_fields if suffix in (".tsv", ".csv") else ():
        if (header := header_names(given, [field])) and has_only_text(dict.fromkeys(header)):
            return of_table(pa.table(without_spaces_after_separators(DelimitedFile(given, [field], options.quoting))))
    return None
