"""Reads any CSV, TSV or JSON through a map from our column names to its own. Most formats add little to this."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.guessing import unknown_manifest
from speech_datamodule.formats.parsers.cells import (
    RULES,
    SECONDS,
    NamedCells,
    Text,
    repeated_ids,
    spans,
)
from speech_datamodule.formats.parsers.delimited import DelimitedFile, header_names
from speech_datamodule.formats.parsers.headless import first_row
from speech_datamodule.formats.parsers.json_columns import renamed_parts
from speech_datamodule.formats.parsers.json_records import is_json, json_records
from speech_datamodule.formats.parsers.parts import counted_ids, from_parts
from speech_datamodule.formats.parsers.records import leaves, renamed
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.blocks import converted, first_where
from speech_datamodule.table.columns import STANDARD, Kind, extra_column, is_extra
from speech_datamodule.table.facts import Facts, Reading, plain_name
from speech_datamodule.table.strings import unsigned

Names = Mapping[str, Sequence[str]]

USUAL_NAMES: Names = {
    **{name: [name] for name, kind in STANDARD.items() if kind is not Kind.WHOLE_NUMBER},
    "end": ["end"],
    "text": ["text", "tgt_text", "sentence", "transcription", "transcript", "normalized_text", "text_normalized"],
    "speaker": ["speaker", "speaker_id", "client_id"],
    "target_language": ["target_language", "language", "lang", "locale"],
}
# A column's name has a letter, and at most four words.
_NAME = r"(?=.*[^\W\d])[\w.:()-]+( [\w.:()-]+){0,3}"


class Lines(NamedTuple):
    """A file of text whose format is not yet known. `audio_header` is its header, if that has a column `audio`."""

    path: Path
    options: Manifest
    audio_header: list[str]

    def has_header(self, *names: str) -> bool:
        return bool(header_names(self.path, names))


def with_users(names: Names, options: Manifest) -> Names:
    """Puts the names from data.manifest.columns before the format's own, and leaves out those that are ignored."""
    ignored = set(map(plain_name, options.ignore))
    chosen = {}
    for name, fields in names.items():
        chosen[name] = [field for field in fields if field not in ignored or name == "audio"]
    for name, column in options.mapping.items():
        chosen[name] = [plain_name(column), *chosen.get(name, ())]
    # A span that has only an end starts at 0.
    if "end" in options.mapping:
        chosen.setdefault("start", [])
    return chosen


def from_cells(file: NamedCells, names: Names, *, audio_is_optional: bool = False) -> Reading:
    file.columns = without_spaces_after_separators(file)
    chosen = {name: next((field for field in fields if field in file.columns), None) for name, fields in names.items()}
    end = chosen.pop("end", None)
    headers = {header: extra_column(header) for header in file.columns}
    headers |= {header: name for name, header in chosen.items() if header}
    columns = {name: file.columns[header] for header, name in headers.items() if is_extra(name)}
    rules = RULES
    if audio_is_optional:
        rules = RULES | {"audio": Text()}
        if not chosen["audio"]:
            columns["audio"] = pa.repeat(pa.scalar("", pa.large_string()), len(next(iter(file.columns.values()))))
    for name, header in chosen.items():
        if header:
            columns[name] = rules.get(name, Text()).of_text(file, header)
    if end:
        columns |= spans(columns, SECONDS.of_text(file, end), end, file.error)
    if "id" in columns:
        columns["id"] = unsigned(columns["id"])
        return columns, Facts(headers=headers, repeated_ids=repeated_ids(columns["id"], file.error))
    return columns | {"id": counted_ids(file.path, len(columns["audio"]))}, Facts(headers=headers, ids="made")


def without_spaces_after_separators(file: NamedCells) -> dict[str, Any]:
    """Removes the spaces in a hand-typed file such as `a.wav, 1.5, hello`."""
    unspaced = (
        first_where(cells, lambda some: pc.invert(pc.starts_with(some, " "))) for cells in file.columns.values()
    )
    if file.separator == "\t" or None not in unspaced:
        return file.columns
    return _unspaced(file)


def _unspaced(file: NamedCells) -> dict[str, Any]:
    return {header: converted(cells, lambda some: pc.utf8_ltrim(some, " ")) for header, cells in file.columns.items()}


def read_columns(path: Path, options: Manifest) -> Reading:
    names = with_users(USUAL_NAMES, options)
    if is_json(path):
        return _read_json(path, names, options.audio_is_optional)
    required = [plain_name(column) for column in {"audio": "audio", **options.mapping}.values()]
    if header_names(path, required[:1]) or not (first := first_row(path)).line:
        file = DelimitedFile(path, required, options.quoting)
    elif options.audio_is_optional and _are_names(first.cells):
        file = DelimitedFile(path, list(map(plain_name, filter(None, first.cells))), options.quoting)
        # With no paths, every column may have quoted cells, so only the header shows how the file was typed.
        if file.separator != "\t" and f"{file.separator} " in first.line:
            file.columns = _unspaced(file)
    else:
        cells = dict.fromkeys(first.cells, "") | dict(zip(first.cells, first.next_cells, strict=False))
        raise unknown_manifest(path, cells)
    return from_cells(file, names, audio_is_optional=options.audio_is_optional)


def _are_names(cells: list[str]) -> bool:
    """Whether a line could be a header. If a row is taken for one, the task finds none of its columns."""
    return all(re.fullmatch(_NAME, cell) and not is_named_as_sound(cell) for cell in filter(None, cells))


def _read_json(path: Path, names: Names, audio_is_optional: bool) -> Reading:
    if not audio_is_optional:
        for _, first in itertools.islice(json_records(path), 1):
            if renamed(first, names)["audio"] is None and not set(map(plain_name, first)) & set(names["audio"]):
                raise unknown_manifest(path, leaves(first))
    return from_parts(path, renamed_parts(path, names), audio_is_optional=audio_is_optional)
