"""Finds the files that `Source.segments` names, and reads them as one table."""

import dataclasses
import glob
import os
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from speech_datamodule.config.segments import OWN_ROWS, Segments
from speech_datamodule.corpus.arrow_export import absolute_locations
from speech_datamodule.corpus.derived import READING_THREADS
from speech_datamodule.corpus.paths import Paths
from speech_datamodule.corpus.spans import codes_of, firsts_of
from speech_datamodule.formats.annotations.reading import REGIONS_SUFFIX, SUFFIXES, format_of, read_annotations
from speech_datamodule.storage.locations import Locator
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import file_version
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.textfile import reading
from speech_datamodule.util.urls import is_url, without_signature


class AnnotationFile(NamedTuple):
    # As the user knows it, and the file or its local copy.
    name: str
    path: Path
    # A row of the audio that it is beside, or -1.
    beside: int = -1
    # The folder that was named, if it was found in one.
    folder: str = ""

    @property
    def stem(self) -> str:
        return posixpath.basename(self.stem_in_folder)

    @property
    def stem_in_folder(self) -> str:
        name = os.path.relpath(self.name, self.folder) if self.folder else posixpath.basename(self.name)
        return name[: name.lower().rindex(format_of(name) or "")]

    def version(self) -> list[object]:
        with reading(self.path):
            return [self.stem_in_folder, format_of(self.name), self.beside, file_version(self.path)]


@dataclasses.dataclass(frozen=True)
class Annotations:
    """The lines of several files. `numbers` says which file each is from."""

    files: Sequence[AnnotationFile]
    lines: pa.Table
    numbers: np.ndarray

    @classmethod
    def read(cls, files: Sequence[AnnotationFile], tiers: Sequence[str]) -> "Annotations":
        tables = [read_annotations(file.path, tiers) for file in files]
        return cls(files, pa.concat_tables(tables), np.arange(len(files)).repeat(list(map(len, tables))))

    def error(self, place: int, problem: str) -> ManifestError:
        name = self.files[self.numbers[place]].name
        return ManifestError(f"{name}, line {self.lines['line'][place].as_py()}: {problem}")


def find_files(
    options: Segments, table: Table, locator: Locator, paths: Paths
) -> tuple[list[AnnotationFile], list[AnnotationFile]]:
    """Returns the files of segments, and those of regions."""
    found: dict[str, AnnotationFile] = {}
    for given in options.paths:
        if given.startswith(".") and "/" not in given and format_of(given):
            found |= {file.name: file for file in _beside_audio(given, table, locator, paths)}
        elif given != OWN_ROWS:
            found |= {file.name: file for file in _named(given, paths)}
    regions = [file for name, file in found.items() if format_of(name) == REGIONS_SUFFIX]
    return [file for name, file in found.items() if format_of(name) != REGIONS_SUFFIX], regions


def versions_of(files: Sequence[AnnotationFile]) -> list[object]:
    return list(map_in_order(AnnotationFile.version, files, READING_THREADS))


def _beside_audio(suffix: str, table: Table, locator: Locator, paths: Paths) -> list[AnnotationFile]:
    rows = firsts_of(codes_of(table.columns["audio"]))
    locations = absolute_locations(table.columns["audio"].take(rows), locator).to_pylist()
    names = [posixpath.splitext(without_signature(location))[0] + suffix for location in locations]
    copies = map_in_order(lambda name: paths.file_in("", name), names, READING_THREADS)
    found = [
        AnnotationFile(name, copy, row) for name, copy, row in zip(names, copies, rows.tolist(), strict=True) if copy
    ]
    if not found:
        raise ManifestError(
            f"Source.segments is {suffix!r}, but no audio of {table.name} has such a file beside it, like {names[0]}. "
            "Check the suffix and its case, or name the files' folder."
        )
    ((twice, count),) = Counter(file.name for file in found).most_common(1)
    if count > 1:
        raise ManifestError(f"{twice} is beside two audio files of {table.name}. Keep one of them in the source.")
    return found


def _named(given: str, paths: Paths) -> Iterator[AnnotationFile]:
    is_pattern = any(mark in without_signature(given) for mark in "*[")
    local = None if is_url(given) else paths.local(given)
    if format_of(without_signature(given)) and not (is_pattern and not (local and local.exists())):
        path = paths.file(given)
        if path.is_file():
            yield AnnotationFile(str(path) if path == local else without_signature(paths.url(given) or given), path)
            return
    names: list[str] = []
    if local and local.is_dir():
        names = [os.path.join(folder, name) for folder, _, files in os.walk(local) for name in files]
    elif local and is_pattern:
        starts = (glob.escape(str(folder)) for folder in (paths.root, paths.local(".")))
        names = next(filter(None, (glob.glob(os.path.join(start, given), recursive=True) for start in starts)), [])
    names = sorted(name for name in names if format_of(name) and not os.path.basename(name).startswith("."))
    if not names:
        raise ManifestError(
            f"Source.segments names {without_signature(given)!r}, which gives no file that ends in one of "
            f"{', '.join([*SUFFIXES, REGIONS_SUFFIX])}. Check the path. A folder or a pattern must be local."
        )
    kinds = sorted({format_of(name) or "" for name in names} - {REGIONS_SUFFIX})
    if len(kinds) > 1:
        pattern = os.path.join(given, f"**/*{kinds[0]}") if not is_pattern else f"*{kinds[0]}"
        raise ManifestError(f"{given} has {' and '.join(kinds)} files. Choose one kind, as in segments={pattern!r}.")
    yield from (AnnotationFile(name, Path(name), folder="" if is_pattern else str(local)) for name in names)
