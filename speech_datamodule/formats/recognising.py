"""Detects the format of a file or a folder, by what each entry of the catalogue says of itself."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.catalogue import (
    FIRST_FOR_FOLDERS,
    FIRST_FOR_LINES,
    FIRST_FOR_RECORDS,
    FIRST_FOR_RESEMBLANCE,
    FORMATS,
    Format,
)
from speech_datamodule.formats.parsers.delimited import header_names
from speech_datamodule.formats.parsers.headless import first_row
from speech_datamodule.formats.parsers.json_records import is_json, json_records
from speech_datamodule.formats.places import LocalPlace, Place
from speech_datamodule.formats.readers.columns import Lines
from speech_datamodule.formats.readers.ljspeech import has_positions
from speech_datamodule.formats.readers.path_list import is_path_list
from speech_datamodule.table.facts import plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import reading

# Files that are mistaken for a manifest, by their suffix, and what to name in their place.
_NOT_MANIFESTS = {
    ".ark": "Name the scp file that points into it",
    ".npy": "Name a manifest that has its path in an audio column",
    ".zip": "Unpack it, or name a manifest that points into it",
    ".xlsx": "Save it as CSV",
}


def _first(fits: Callable[[Format], object], first: Sequence[str] = ()) -> str | None:
    return next((name for name in dict.fromkeys([*first, *FORMATS]) if fits(FORMATS[name])), None)


def recognise_folder(folder: Place, options: Manifest) -> tuple[str, Sequence[str]]:
    """Returns the format of a local or remote folder and its files there. Plain audio has none."""
    # A table inside may be of any format.
    names = [*FIRST_FOR_FOLDERS, *FORMATS] if options.format == "auto" else [str(options.format), "columns"]
    for name in dict.fromkeys(names):
        if files := FORMATS[name].in_folder(folder, options):
            return name, files
    return "audio", ()


def recognise(path: Path, options: Manifest) -> str:
    if path.is_dir():
        return recognise_folder(LocalPlace(path), options)[0]
    if found := _first(lambda one: one.has_name(path.name)):
        return found
    if not path.exists():
        return _first(lambda one: path.suffix in one.pattern_suffixes) or "audio"
    if remedy := _NOT_MANIFESTS.get(path.suffix):
        raise ManifestError(f"{path} is not a manifest. {remedy}.")
    with reading(path), path.open("rb") as file:
        start = file.read(512)
    if found := _first(lambda one: one.has_start(start)):
        return found
    found = _recognise_json(path, options) if is_json(path) else _recognise_lines(path, options)
    return found or "columns"


def _recognise_json(path: Path, options: Manifest) -> str | None:
    fields = {plain_name(field) for _, record in itertools.islice(json_records(path), 1) for field in record}
    audio = plain_name(options.mapping.get("audio", ""))
    if audio in fields:
        return _first(lambda one: one.has_mapped_audio(audio, fields))
    return _first(lambda one: any(map(fields.issuperset, one.signatures)), FIRST_FOR_RECORDS)


def _recognise_lines(path: Path, options: Manifest) -> str | None:
    # That reader takes any table whose columns the user names by position.
    if has_positions(path, options) and not (len(first_row(path).cells) == 1 and is_path_list(path)):
        return "ljspeech"
    audio = plain_name(options.mapping.get("audio", ""))
    if audio and (names := set(header_names(path, [audio]))):
        return _first(lambda one: one.has_mapped_audio(audio, names))
    lines = Lines(path, options, header_names(path, ["audio"]))
    found = _first(lambda one: one.has_lines(lines), FIRST_FOR_LINES)
    return found or _first(lambda one: one.resembles(lines), FIRST_FOR_RESEMBLANCE)
