"""An LJSpeech folder: `wavs/`, and a `metadata.csv` of `id|text|normalised text` with no header and no quoting."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.columns import with_users
from speech_datamodule.manifests.delimited import plain_name
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.manifests.records import from_records, renamed
from speech_datamodule.source import Manifest
from speech_datamodule.textfile import filled_lines

_NAMES = {"text": ["normalized_text", "raw_text"]}
_LINES_LOOKED_AT = 20
_FIRST_CELLS_OF_HEADERS = ("id", "file", "file_name", "filename", "audio", "audio_file", "wav")
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


def ljspeech_files(path: Path) -> list[Path]:
    return [path / "metadata.csv" if path.is_dir() else path]


def is_ljspeech(path: Path, options: Manifest) -> bool:
    """Other tables are called metadata.csv too. They have no bars, or have a header that names the audio."""
    (file,) = ljspeech_files(path)
    if file.name != "metadata.csv" or not file.is_file() or not (file.parent / "wavs").is_dir():
        return False
    lines = [line for _, line in itertools.islice(filled_lines(file), _LINES_LOOKED_AT) if "|" in line]
    if not lines:
        # A folder can mean nothing else, and the reader's error names the line.
        return path.is_dir()
    audio = plain_name(options.columns.get("audio", "audio"))
    return audio not in map(plain_name, lines[0].split("|"))


def read_ljspeech(path: Path, options: Manifest) -> Reading:
    (file,) = ljspeech_files(path)
    lines = dict(_cells(file))
    if options.quoting == "spreadsheet" or (options.quoting == "auto" and _is_quoted(lines)):
        lines = {number: list(map(_unquoted, cells)) for number, cells in lines.items()}
    lines = dict(itertools.dropwhile(lambda line: _is_heading(line[1]), lines.items()))
    _refuse_speakers_as_text(file, lines)
    names = with_users(_NAMES, options)

    def row(name: str, raw: str, normalized: str = "") -> dict[str, Any]:
        stem = name.removeprefix("wavs/").removesuffix(".wav")
        texts = renamed({"raw_text": raw, "normalized_text": normalized or raw}, names)
        return texts | {"id": stem, "audio": f"wavs/{stem}.wav"}

    return from_records(file, ((f"line {number}", row(*cells)) for number, cells in lines.items()))


def _cells(file: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in filled_lines(file):
        if not line.strip("| \t"):
            continue
        cells = [cell.strip(" \t") for cell in line.split("|")]
        if len(cells) < 2 or any(cells[3:]) or not cells[0]:
            raise ManifestError(f"{file}, line {number}: it is not id|text or id|text|normalised text. Fix that line.")
        yield number, cells[:3]


def _is_heading(cells: list[str]) -> bool:
    """A title, which has no text beside it, or a header."""
    return not any(cells[1:]) or plain_name(cells[0]) in _FIRST_CELLS_OF_HEADERS


def _is_quoted(lines: dict[int, list[str]]) -> bool:
    """Whether a CSV writer placed every quote. LJSpeech's own quotes are text, and many are left open."""
    if not all(_QUOTED_CELL.fullmatch(cell) for cells in lines.values() for cell in cells if '"' in cell):
        return False
    return any(cells[0].startswith('"') or '""' in "|".join(cells) for cells in lines.values())


def _unquoted(cell: str) -> str:
    quoted = _QUOTED_CELL.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _refuse_speakers_as_text(file: Path, lines: dict[int, list[str]]) -> None:
    """`id|text|speaker` has the same shape. Normalised texts vary as much as the raw ones, and are not numbers."""
    full = {number: cells for number, cells in lines.items() if len(cells) == 3 and cells[2]}
    raw = {cells[1] for cells in full.values()}
    third = {cells[2] for cells in full.values()}
    if full and (2 * len(third) <= len(raw) or all(map(str.isdecimal, third))):
        number = min(full)
        raise ManifestError(
            f"{file}, line {number}: the third cell, {full[number][2][:40]!r}, looks like a speaker and not like "
            "normalised text. Start the file with the header audio|text|speaker, and give each audio as a path."
        )
