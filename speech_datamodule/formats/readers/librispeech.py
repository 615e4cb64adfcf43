"""A LibriSpeech folder: `speaker/chapter/`, with FLAC files and one `.trans.txt` in each."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.records import from_records
from speech_datamodule.formats.places import Place
from speech_datamodule.formats.splits import mixed_splits
from speech_datamodule.table.facts import Reading
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.textfile import filled_lines


def librispeech_files(folder: Path) -> list[Path]:
    # Unlike Path.glob, this follows links to folders and skips hidden files.
    files = sorted(map(Path, glob.glob("**/*.trans.txt", root_dir=folder, recursive=True)))
    if splits := mixed_splits(file.parents[2].as_posix() for file in files if len(file.parts) > 3):
        raise ManifestError(
            f"{folder} holds several splits: {name_some(splits)}. Name one, as in {folder.name}/{splits[0]}."
        )
    return [folder / file for file in files]


def transcripts_in(folder: Place, options: Manifest) -> list[str]:
    if folder.path:
        return [str(file.relative_to(folder.path)) for file in librispeech_files(folder.path)]
    # A remote tree is listed only if it would otherwise be read as plain audio, which needs that listing too.
    files = folder.tree.files if options.format == "auto" else []
    return [file for file in files if file.endswith(".trans.txt")]


def read_librispeech(folder: Path, options: Manifest) -> Reading:
    def rows() -> Iterator[tuple[str, dict[str, Any]]]:
        for file in librispeech_files(folder):
            chapter = file.parent.relative_to(folder)
            for number, line in filled_lines(file):
                # A line of other white space, such as a no-break space, is blank too.
                if not line.strip():
                    continue
                name, *text = line.split(maxsplit=1)
                audio = (chapter / f"{name}.flac").as_posix()
                row = {"id": name, "audio": audio, "text": "".join(text), "speaker": name.split("-")[0]}
                yield f"{file.name}, line {number}", row

    columns, facts = from_records(folder, rows())
    facts.audio_folders = [""]
    return columns, facts
