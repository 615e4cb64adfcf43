"""Reads lists such as LJSpeech's and VITS's, and any table whose columns the user names by position."""

import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.delimited import DelimitedFile, Header, find_header, header_names
from speech_datamodule.formats.parsers.headless import FILE_NAMES, FirstRow, first_row, unnamed_cells
from speech_datamodule.formats.places import Place
from speech_datamodule.formats.readers.columns import USUAL_NAMES, from_cells, with_users
from speech_datamodule.storage.locations import SOUND_NAME, is_named_as_sound
from speech_datamodule.table.blocks import Column, converted
from speech_datamodule.table.facts import Reading, plain_name
from speech_datamodule.table.strings import joined
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import first_lines

_NAMES = {**USUAL_NAMES, "text": ["text", "normalized_text", "normalized_transcription", *USUAL_NAMES["text"]]}
# Anything else is a bare name, to which .wav is added.
_LOCATION = SOUND_NAME + r"|\.npy$|:\d+(\[.*\])?$|\|$|://|^$"
# Such as 1.5, p220 or speaker_a.
_NUMBER_OR_CODE = r"^[\w.-]*[\d_][\w.-]*$"
_SPELT_DIGIT = r"^(0zero|1one|2two|3three|4four|5five|6six|7seven|8eight|9nine)\W*$"
_LETTERS = re.compile(r"[^\W\d_]+")
# What normalising may rewrite: a word with a digit, or an abbreviation.
_REWRITTEN = re.compile(r"(?<!\S)(\S*\d\S*|\S{1,4}\.\S*)")


def ljspeech_files(path: Path) -> list[Path]:
    return [path / "metadata.csv" if path.is_dir() else path]


def wav_folder(path: Path) -> str:
    """Returns the prefix that comes before a row's name in its audio path."""
    folder = ljspeech_files(path)[0].parent
    return next((name for name in ("wavs/", "wav/") if (folder / name).is_dir()), "")


def is_ljspeech(path: Path, options: Manifest) -> bool:
    """Other tables have no bars, or have the header of another format."""
    (file,) = ljspeech_files(path)
    is_usual = file.name == "metadata.csv" and wav_folder(file) == "wavs/"
    if not file.is_file() or (path.is_dir() and not is_usual):
        return False
    first = first_row(file, "|")
    if len(first.cells) < 2 or re.search("[\t,;]", first.cells[0]):
        # A folder can mean nothing else, and the reader's error says what to do.
        return path.is_dir() and not header_names(file, ["file_name"]) and not header_names(file, ["audio"])
    header = set(map(plain_name, first.cells)) if first.is_header else set()
    names = [line.partition("|")[0].strip('" ') for line in first_lines(file) if "|" in line.strip("|")]
    has_paths = any(map(is_named_as_sound, names))
    is_coqui = has_paths and header & {"audio_file", "wav_filename"}
    if is_coqui or {"id", "wav"} <= header or plain_name(options.mapping.get("audio", "audio")) in header:
        return False
    if has_paths:
        return is_named_as_sound(first.cells[0]) or is_usual
    return is_usual or any(os.path.isfile(file.parent / f"{wav_folder(file)}{name}.wav") for name in names)


def metadata_in(folder: Place, options: Manifest) -> list[str]:
    """By URL, it is found as any other table inside a folder is."""
    return ["metadata.csv"] if folder.path and is_ljspeech(folder.path, options) else []


def has_positions(path: Path, options: Manifest) -> bool:
    """Whether the user's names are for this file. One with another number of columns keeps its own header."""
    if not options.positions:
        return False
    first = first_row(path)
    if first.is_header and len(first.cells) != len(options.positions):
        return False
    if first.is_header and list(map(plain_name, first.cells)) != list(map(plain_name, options.positions)):
        raise ManifestError(
            f"{path} has the header {first.line[:200]}, but data.manifest.columns names its columns otherwise. "
            "Remove that line, or obey it with data.manifest.columns=null, or with manifest={} in this source."
        )
    return True


def read_ljspeech(path: Path, options: Manifest) -> Reading:
    (path,) = ljspeech_files(path)
    is_named = has_positions(path, options)
    first = first_row(path)
    if not is_named and "|" in first.line:
        first = first_row(path, "|")
    file = DelimitedFile(path, _header(path, first, options.positions if is_named else ()), options.quoting)
    file.columns = {name: pc.utf8_trim(cells, " \t") for name, cells in file.columns.items()}
    implied = []
    if not (is_named or first.is_header):
        file.columns = _as_published(file, first)
        implied = list(file.columns)
        if len(implied) == 2:
            file.columns["raw_text"] = file.columns["text"]

    folder = wav_folder(path)
    given = file.columns[next(name for name in FILE_NAMES if name in file.columns)]
    if not first.is_header:
        _refuse_title(file, given)
    # Spans of one file cannot all have its name.
    if implied or not {"id", "start"} & set(file.columns):
        file.columns["id"] = converted(given, lambda some: pc.replace_substring_regex(some, rf"^{folder}|\.wav$", ""))
    file.columns["audio"] = converted(given, lambda some: _audio(some, folder))
    columns, facts = from_cells(file, with_users(_NAMES, options))
    facts.audio_folders = ["", folder] if folder else [""]
    facts.implied_header = implied
    return columns, facts


def _header(path: Path, first: FirstRow, positions: tuple[str, ...]) -> Header:
    if first.is_header:
        return find_header(path, [plain_name(cell) for cell in first.cells if cell])
    if not first.line:
        raise ManifestError(f"{path} is empty. Write id|text on each line.")
    if not positions and first.separator != "|":
        raise unnamed_cells(path, first)
    names = [plain_name(name) for name in positions or ["_"] * max(len(first.cells), 2)]
    names = [f"cell_{place}" if name == "_" else name for place, name in enumerate(names, start=1)]
    # A spreadsheet may end each row with empty cells.
    if not any(first.cells[len(names) :]):
        names += [""] * (len(first.cells) - len(names))
    whole = "data.manifest.columns" if positions else "the first row"
    return Header(0, first.separator, names, first.line.startswith('"'), implied_by=whole)


def _refuse_title(file: DelimitedFile, names: Column) -> None:
    """A first row that names no file as the next one does, or that has no other cell, may be a heading."""
    if len(names) < 2:
        return
    first, second = names[:2].to_pylist()
    others = [cells[:2].to_pylist() for cells in file.columns.values() if cells is not names]
    is_alone = not any(pair[0] for pair in others) and any(pair[1] for pair in others)
    if not is_named_as_sound(first) and (is_named_as_sound(second) or is_alone):
        raise file.error(
            0, f"{first[:60]!r} looks like a title or a header. Remove the line, or give its audio's path."
        )


def _audio(names: pa.Array, folder: str) -> pa.Array:
    is_bare = pc.invert(pc.match_substring_regex(names, _LOCATION, ignore_case=True))
    paths = pc.if_else(is_bare, pc.replace_substring_regex(names, "^.+", r"\0.wav"), names)
    is_inside = pc.and_not(is_bare, pc.match_substring_regex(names, f"^({folder}|/)"))
    return pc.if_else(is_inside, pc.replace_substring_regex(paths, "^.+", folder + r"\0"), paths)


def _as_published(file: DelimitedFile, first: FirstRow) -> dict[str, Column]:
    """Names the cells of a list whose every row fits one published layout, and refuses any other."""
    names, *cells = file.columns.values()
    while len(cells) > 1 and _all(cells[-1], "^$"):
        cells.pop()
    if len(cells) == 1 and not _all(cells[0], _NUMBER_OR_CODE + "|" + SOUND_NAME):
        return {"id": names, "text": cells[0]}
    if len(cells) != 2:
        raise unnamed_cells(file.path, first)
    second, third = cells
    # In `a.wav|7|seven`, the number may be the text before it was normalised.
    is_numbered = _all(second, r"^\d+$") and not _all(joined(second, third), _SPELT_DIGIT)
    if _all(names, SOUND_NAME) and is_numbered and not _all(third, r"^[\d. ]*$"):
        return {"id": names, "speaker": second, "text": third}
    if doubt := _doubt_of_normalising(second, third):
        remedy = "If it is, add 'data.manifest.columns=[audio,raw_text,text]'. "
        raise unnamed_cells(file.path, first, f"The third cell may not be LJSpeech's normalised text{doubt}. {remedy}")
    return {"id": names, "raw_text": second, "normalized_text": pc.if_else(pc.equal(third, ""), second, third)}


def _all(cells: Column, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern, ignore_case=True)).as_py()


def _doubt_of_normalising(raw: Column, other: Column) -> str:
    """Returns nothing if some row has the same words twice, and no row has two texts without a word in common."""
    is_shown = pc.any(pc.and_(pc.equal(raw, other), pc.match_substring_regex(raw, r"\pL"))).as_py()
    differs = pc.and_(pc.not_equal(raw, other), pc.not_equal(other, ""))
    for before, after in zip(raw.filter(differs).to_pylist(), other.filter(differs).to_pylist(), strict=True):
        words = _LETTERS.findall(after.casefold())
        kept = set(_LETTERS.findall(_REWRITTEN.sub("", before).casefold()))
        if words and "".join(words) == "".join(_LETTERS.findall(before.casefold())):
            is_shown = True
        elif kept and kept.isdisjoint(words):
            return f": {before[:60]!r} has no word of {after[:60]!r}"
        elif kept and kept.issubset(words) and _REWRITTEN.search(before):
            is_shown = True
    return "" if is_shown else ": no row has the same words twice"
