"""Refuses a manifest whose relative path leads to different files from two folders that are equally likely."""

import collections
import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.from_files import further_files
from speech_datamodule.storage.commands import is_command
from speech_datamodule.storage.locations import Locator, parse_location
from speech_datamodule.table.blocks import blocks
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import DeniedError, ManifestError, RowError
from speech_datamodule.util.urls import is_url

# If this many files, evenly spread, are the same in both places, one folder is a copy of the other.
_MOST_COMPARED = 1000
_BYTES_COMPARED = 1 << 12


def require_one_place(table: Table, locator: Locator, likely: Sequence[str], cache: Cache) -> None:
    """`likely` are the last of the locator's folders. Any before them were named by the user or by the format."""
    if len(likely) < 2 or table.facts.is_text_only:
        return
    if not any(map(is_url, likely)):
        for row, path in further_files(table):
            with contextlib.suppress(RowError):
                _compare(table, row, locator, likely, path)
    if not table.has_audio:
        return

    def compare_ends() -> None:
        for row in sorted({0, len(table) - 1}):
            _compare(table, row, locator, likely)

    # A file that cannot be read is reported by the row that needs it. It is looked at again at the next start.
    if any(map(is_url, likely)):
        with contextlib.suppress(RowError):
            # Each look is a request, so two rows stand for all.
            cache.value("places", [table.cached.name, locator.folders], compare_ends)
        return
    rows = _rows_in_two(table, list(dict.fromkeys(map(os.path.realpath, likely))))
    for row in rows[:: len(rows) // _MOST_COMPARED + 1].tolist():
        with contextlib.suppress(RowError):
            _compare(table, row, locator, likely)


def _shared_names(folders: Sequence[str]) -> list[str]:
    counts: collections.Counter[str] = collections.Counter()
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            counts.update(os.listdir(folder))
    return [name for name, count in counts.items() if count > 1 and name.encode(errors="replace").decode() == name]


def _rows_in_two(table: Table, folders: list[str]) -> np.ndarray:
    """Goes by the folders' listings, so it looks up no file. Usually the folders have no name in common."""
    if len(folders) < 2:
        return np.zeros(0, int)
    tops = _shared_names(folders)
    if not tops and not any(table.value("audio", row).startswith("..") for row in (0, len(table) - 1)):
        return np.zeros(0, int)
    starts = pa.array([*tops, ".", ".."], pa.large_string())
    listed: dict[str, list[str]] = {}

    def in_two(parents: list[str]) -> Iterator[str]:
        for parent in parents:
            if parent not in listed:
                places = dict.fromkeys(os.path.realpath(os.path.join(folder, parent)) for folder in folders)
                present = list(filter(os.path.isdir, places))
                listed[parent] = _shared_names(present) if len(present) > 1 else []
            yield from (parent + name for name in listed[parent])

    masks = []
    for paths in blocks(table.columns["audio"]):
        if pc.match_substring(paths, ":").true_count:
            paths = pc.replace_substring_regex(paths, r"(:\d+){0,2}(\[[^/]*\])?$", "")
        firsts = pc.list_element(pc.split_pattern(paths, "/", max_splits=1), 0)
        some = paths.filter(pc.and_not(pc.is_in(firsts, starts), pc.match_substring(paths, "\0")))
        parents = pc.unique(pc.replace_substring_regex(some, "[^/]*$", "")).to_pylist()
        masks.append(pc.is_in(paths, pa.array(in_two(parents), pa.large_string())).to_numpy(False))
    return np.flatnonzero(np.concatenate(masks))


def _compare(table: Table, row: int, locator: Locator, likely: Sequence[str], location: str = "") -> None:
    location = location or table.value("audio", row)
    path = parse_location(location)[0]
    if not path or "\0" in path or os.path.isabs(path) or is_url(path) or is_command(location):
        return
    if any(_sample(locator, folder, path) for folder in locator.folders if folder not in likely):
        return
    found: dict[tuple[int, bytes], str] = {}
    for folder in likely:
        if sample := _sample(locator, folder, path):
            found.setdefault(sample, folder)
    if len(found) < 2:
        return
    first, second, *_ = found.values()
    remedy = ""
    if table.root is None:
        overrides = " or with ".join(shlex.quote(f"data.audio_root={folder}") for folder in (first, second))
        remedy = f"Name the right folder with {overrides}. "
    raise ManifestError(
        f"{table.describe(row)}: {path} is one file under {first}, and another under {second}. {remedy}To read this "
        f"manifest's paths from its own folder, give it as Source({os.path.basename(table.manifest)!r}, "
        f"root={os.path.dirname(table.manifest)!r}). Or make its paths absolute."
    )


def _sample(locator: Locator, folder: str, path: str) -> tuple[int, bytes] | None:
    """Returns the file's size and some bytes from its middle, or None if the folder has no such file."""

    def attempt() -> tuple[int, bytes] | None:
        # A store may deny what it lacks. A row that needs the file reports the denial.
        absent = FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError, DeniedError
        with contextlib.suppress(*absent), locator.blob(locator.join(folder, path), partly=True) as blob:
            count = min(blob.size, _BYTES_COMPARED)
            return blob.size, bytes(blob.bytes_at((blob.size - count) // 2, count))
        return None

    return locator.retrying(path, attempt)
