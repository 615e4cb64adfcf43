"""Reads LJSpeech's `id|text|normalised text`, with no header or quoting, and Coqui's and Piper's variants."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.columns import with_users
from speech_datamodule.manifests.delimited import header_names, plain_name
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.manifests.records import from_records, renamed
from speech_datamodule.source import Manifest
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.textfile import filled_lines, first_lines

_NAMES = {"text": ["text", "normalized_text", "raw_text"], "speaker": ["speaker"]}
_FIRST_CELLS_OF_HEADERS = ("id", "file", "file_name", "filename", "audio", "audio_file", "wav")
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


def ljspeech_files(path: Path) -> list[Path]:
    return [path / "metadata.csv" if path.is_dir() else path]


def wav_folder(path: Path) -> str:
    """Returns the prefix that comes before a row's name in its audio path."""
    folder = ljspeech_files(path)[0].parent
    return next((name for name in ("wavs/", "wav/") if (folder / name).is_dir()), "")


def is_ljspeech(path: Path, options: Manifest) -> bool:
    """Other tables have no bars, or have a header that names the audio."""
    (file,) = ljspeech_files(path)
    is_usual = file.name == "metadata.csv" and wav_folder(file) == "wavs/"
    if not file.is_file() or (path.is_dir() and not is_usual):
        return False
    first = [line for line in first_lines(file) if line.strip("| \t")]
    rows = [line.split("|") for line in first if "|" in line]
    if not rows:
        # A folder can mean nothing else, and the reader's error names the line.
        return path.is_dir() and not header_names(file, ["file_name"]) and not header_names(file, ["audio"])
    names = set(map(plain_name, rows[0]))
    is_coqui = names & {"audio_file", "wav_filename"} and is_named_as_sound(rows[-1][0].strip('" '))
    if is_coqui or plain_name(options.columns.get("audio", "audio")) in names:
        return False
    if is_usual:
        return True
    name = rows[-1][0].strip('" ')
    files = (file.parent / _audio(row[0].strip('" '), wav_folder(file)) for row in rows)
    has_audio = is_named_as_sound(name) or any(map(os.path.isfile, files))
    # Most are enough, so that a faulty row is named by its line.
    are_rows = 2 * len(rows) > len(first) and not any(re.search("[\t,;]", row[0]) for row in rows)
    # Under another header, the cells may be in any order.
    has_header = is_named_as_sound(name) and not is_named_as_sound(rows[0][0].strip('" '))
    return has_audio and are_rows and not has_header


def _audio(name: str, folder: str) -> str:
    name = name if is_named_as_sound(name) else f"{name}.wav"
    return name if name.startswith((folder, "/")) else folder + name


def read_ljspeech(path: Path, options: Manifest) -> Reading:
    (file,) = ljspeech_files(path)
    lines = dict(_cells(file))
    if options.quoting == "spreadsheet" or (options.quoting == "auto" and _is_quoted(lines)):
        lines = {number: list(map(_unquoted, cells)) for number, cells in lines.items()}
    lines = dict(itertools.dropwhile(lambda line: _is_heading(line[1]), lines.items()))
    full = {number: cells for number, cells in lines.items() if len(cells) == 3 and cells[2]}
    ends_with_numbers = bool(full) and all(re.fullmatch(r"\d+( \d+)+", cells[2]) for cells in full.values())
    if _has_speakers_second(list(full.values())):
        second, third = "speaker", "text"
    elif ends_with_numbers:
        second, third = "text", "phoneme_ids"
    else:
        _refuse_speakers_as_text(file, full)
        second, third = "raw_text", "normalized_text"
    names, folder = with_users(_NAMES, options), wav_folder(file)

    def row(name: str, cell: str, last: str = "") -> dict[str, Any]:
        fields = {second: cell, third: last or (cell if second == "raw_text" else None)}
        stem = name.removeprefix(folder).removesuffix(".wav")
        return renamed(fields, names) | {"id": stem, "audio": _audio(name, folder)}

    columns, facts = from_records(file, ((f"line {number}", row(*cells)) for number, cells in lines.items()))
    facts.audio_folders = [""]
    if ends_with_numbers and second == "speaker":
        facts.notes.append(
            "is read as id|speaker|text, but each text is a list of numbers. If it is id|text|phoneme_ids, start the "
            "file with the header audio|text|phoneme_ids, and give each audio as a path."
        )
    return columns, facts


def _has_speakers_second(rows: list[list[str]]) -> bool:
    """Detects Piper's `id|speaker|text`. LJSpeech has the same text twice, and the first may be a number."""
    seconds, thirds = {cells[1] for cells in rows}, {cells[2] for cells in rows}
    if not rows or any(cells[1].casefold() == cells[2].casefold() for cells in rows):
        return False
    are_names = not any(" " in cell or not re.search(r"[^\W\d]", cell) for cell in seconds)
    are_sentences = 2 * sum(" " in cell for cell in thirds) > len(thirds)
    return 2 * len(seconds) <= len(thirds) or (are_names and are_sentences)


def _cells(file: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in filled_lines(file):
        if not line.strip("| \t"):
            continue
        cells = [cell.strip(" \t") for cell in line.split("|")]
        if len(cells) < 2 or any(cells[3:]) or not cells[0]:
            raise ManifestError(f"{file}, line {number}: it is not id|text or id|text|normalised text. Fix that line.")
        yield number, cells[:3]


def _is_heading(cells: list[str]) -> bool:
    """Whether the line is a header, or a title with no text beside it."""
    return not any(cells[1:]) or plain_name(cells[0]) in _FIRST_CELLS_OF_HEADERS


def _is_quoted(lines: dict[int, list[str]]) -> bool:
    """Whether a CSV writer placed every quote. LJSpeech's own quotes are text, and many are left open."""
    if not all(_QUOTED_CELL.fullmatch(cell) for cells in lines.values() for cell in cells if '"' in cell):
        return False
    return any(cells[0].startswith('"') or '""' in "|".join(cells) for cells in lines.values())


def _unquoted(cell: str) -> str:
    quoted = _QUOTED_CELL.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _refuse_speakers_as_text(file: Path, full: dict[int, list[str]]) -> None:
    """`id|text|speaker` has the same shape. Normalised texts vary as much as the raw ones, and are not numbers."""
    raw = {cells[1] for cells in full.values()}
    third = {cells[2] for cells in full.values()}
    if full and (2 * len(third) <= len(raw) or all(map(str.isdecimal, third))):
        number = min(full)
        raise ManifestError(
            f"{file}, line {number}: the third cell, {full[number][2][:40]!r}, looks like a speaker and not like "
            "normalised text. Start the file with the header audio|text|speaker, and give each audio as a path."
        )
