"""The first row of a file that may have no header, and the names to suggest for its cells."""

import csv
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from speech_datamodule.formats.parsers.delimited import require_few_columns
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.facts import plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import first_lines

# What a header calls the audio. A bare id names a file too.
FILE_NAMES = ("audio", "audio_file", "wav_filename", "wav", "file_name", "filename", "file", "path", "id")
_OTHER_NAMES = ("text", "sentence", "transcript", "transcription", "speaker", "duration", "n_frames")


class FirstRow(NamedTuple):
    line: str
    separator: str
    cells: list[str]
    next_cells: list[str]

    @property
    def is_header(self) -> bool:
        names = [plain_name(cell) for cell in self.cells]
        if any(map(is_named_as_sound, names)) or not set(names) & set(FILE_NAMES):
            return False
        return names[0] in FILE_NAMES or bool(set(names) & set(_OTHER_NAMES))


def first_row(path: Path, separators: str = "\t|;,") -> FirstRow:
    """Passes over a title. The separator is the one that most lines have, and a tie goes to the rarest in text."""
    lines = [line for line in first_lines(path) if line.strip(separators + " \t")]
    separator = max(separators, key=lambda mark: sum(mark in line for line in lines))
    rows = [line for line in lines if separator in line.rstrip(separator + " ")] or lines
    first, second = [*rows, "", ""][:2]
    require_few_columns(path, first.count(separator) + 1)
    return FirstRow(first, separator, _cells(first, separator), _cells(second, separator))


def _cells(line: str, separator: str) -> list[str]:
    cells = line.split(separator)
    if separator in ";," or line.startswith('"'):
        cells = next(csv.reader([line], delimiter=separator))
    return [cell.strip() for cell in cells]


def unnamed_cells(path: Path, first: FirstRow, doubt: str = "") -> ManifestError:
    names = _likely_names(first.cells)
    override = shlex.quote(f"data.manifest.columns=[{','.join(names)}]")
    return ManifestError(
        f"{path} has no header, so its cells could mean several things. {doubt}Its first row is:\n"
        f"    {first.line[:300]}\n"
        f"Name the cells in order, with _ for one that is not wanted. If this fits that row, add: {override}\n"
        f"In Python, that is manifest=Manifest(columns={names})."
    )


def _likely_names(cells: list[str]) -> list[str]:
    names = ["_"] * len(cells)
    audio = next((place for place, cell in enumerate(cells) if is_named_as_sound(cell)), 0)
    names[audio] = "audio"
    left = [place for place, cell in enumerate(cells) if cell and place != audio and not is_named_as_sound(cell)]
    worded = [place for place in left if re.search(r"[^\W\d]", cells[place])]
    phrases = [place for place in worded if not re.fullmatch(r"[\w-]+", cells[place], re.ASCII)]
    if worded:
        names[max(phrases[:1] or worded, key=lambda place: len(cells[place]))] = "text"
    if audio and re.fullmatch(r"[\w-]+", cells[0]) and names[0] == "_":
        names[0] = "id"
    # GPT-SoVITS's and MeloTTS's, which has three more cells once it is cleaned.
    if len(cells) in (4, 7) and re.fullmatch("[A-Za-z]{2}", cells[2]) and cells[3]:
        names = ["audio", "speaker", "language", "text", *["_"] * len(cells[4:])]
    for name, pattern in (("duration", r"\d+\.\d+"), ("speaker", r"[\w-]+")):
        fitting = [place for place in left if names[place] == "_" and re.fullmatch(pattern, cells[place])]
        if fitting and name not in names:
            names[fitting[0]] = name
    return names
