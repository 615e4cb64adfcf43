"""Caches a value that is worked out from rows' files, so that it never outlives them.

The entry's key holds the sizes and times of the local files, so a start notices that one was replaced. Remote files,
and local ones beyond a sample, are compared with the entry when they are next opened.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from speech_datamodule.corpus.references import location_in
from speech_datamodule.storage.commands import is_command
from speech_datamodule.storage.known_files import Watch, packed
from speech_datamodule.storage.locations import Locator, is_named_as_sound, parse_location
from speech_datamodule.table.blocks import release
from speech_datamodule.table.columns import Kind, Owner
from speech_datamodule.table.facts import PACKED_FILES
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.cache import Cache, checksum, despite_deletion, discard
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.parallel import map_in_order

# Every rank looks their files up at every start, so their number has a bound.
_MOST_ROWS_LOOKED_UP = 20_000
_ROWS_SHOWING_ARCHIVES = 5_000
# Fewer, since their cells must be parsed, and each may name several files.
_MOST_ROWS_OF_CELLS = 5_000
_ROWS_SHOWING_FILES = 100
_ARCHIVES_AND_ARRAYS = (".npy", ".ark", ".zip", ".tar")
_PATH = re.compile(r".{1,1024}\.\w{1,5}(\?\S*)?")
# On a network file system, a look-up mostly waits.
_THREADS, _FILES_PER_TASK = 16, 256


@dataclasses.dataclass
class Derived:
    """A value that JSON can hold, the sightings of the files that it came from, and the rows that could not be read."""

    value: Any
    sightings: Any
    failed: list[int]


def files_key(table: Table, locator: Locator, indices: np.ndarray) -> list[Any]:
    """Returns a cache key for those rows' files. It stays the same for as long as the DataModule is used."""
    return _stamped(locator, (table.cached.name, checksum(indices)), lambda: _paths_of(table, indices))


def cell_files_key(table: Table, locator: Locator, columns: Sequence[str]) -> list[Any]:
    """Like `files_key`, for whatever is named like a file anywhere in those columns' cells."""

    def paths() -> list[str]:
        found = paths_in_cells(table, [*columns, PACKED_FILES], _MOST_ROWS_OF_CELLS)
        return list(dict.fromkeys(path for _, path in found))

    return _stamped(locator, (" ".join(table.version), repr(columns)), paths)


def paths_in_cells(table: Table, columns: Sequence[str], most_rows: int) -> Iterator[tuple[int, str]]:
    """Yields a row and a path for whatever is named like a file, at any depth, in some evenly spread rows."""
    for column in columns:
        if table.has(column) and table.kind(column) is not Kind.ARRAY:
            for row in range(0, len(table), -(-len(table) // most_rows)):
                for path in _paths_in(_parsed(table.value(column, row))):
                    yield row, path


def further_files(table: Table) -> list[tuple[int, str]]:
    """Returns a sample of the clips and arrays that a table names, if it has rows with no audio of their own."""
    if not table.facts.lacks_audio:
        return []
    found = paths_in_cells(table, table.columns_of(Owner.MANIFEST), _ROWS_SHOWING_FILES)
    return [(row, path) for row, path in found if is_named_as_sound(path) or path.endswith(_ARCHIVES_AND_ARRAYS)]


def _parsed(cell: Any) -> Any:
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif isinstance(value, str) and "." in value:
        path = parse_location(location_in(value))[0]
        if _PATH.fullmatch(path):
            yield path


def _stamped(locator: Locator, name: tuple[str, str], paths: Callable[[], list[str]]) -> list[Any]:
    if name not in locator.known.stamps:
        stamp = xxhash.xxh3_128()
        for status in _statuses(locator, paths()):
            stamp.update(repr(status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        locator.known.stamps[name] = stamp.hexdigest()
    return [*name, locator.folders, locator.known.stamps[name]]


def changed_since(table: Table, locator: Locator, indices: np.ndarray, time_ns: int) -> bool:
    """Whether one of those rows' local files has been written or replaced since that time."""
    return any(status and status.st_ctime_ns >= time_ns for status in _statuses(locator, _paths_of(table, indices)))


def cached_from_files(
    cache: Cache,
    subject: str,
    key: Any,
    corpus: Corpus,
    locators: Sequence[Locator],
    rows: np.ndarray,
    derive: Callable[[np.ndarray], Derived],
    *,
    of_content: bool = False,
) -> Any:
    """Returns `derive(rows).value`. `subject` names it in messages, and `of_content` is as for `recording`.

    Rows that failed are tried again at every start, and the value is made anew as soon as one can be read.
    """
    parts = sorted((number, indices) for number, _, indices in corpus.by_table(rows))
    files = [[number, files_key(corpus.tables[number], locators[number], indices)] for number, indices in parts]
    is_fresh = False

    def write(stem: Path) -> None:
        nonlocal is_fresh
        derived = derive(rows)
        stem.with_suffix(".json").write_text(json.dumps([derived.value, derived.failed]))
        stem.with_suffix(".seen").write_bytes(packed(derived.sightings))
        is_fresh = True

    def load() -> tuple[Any, list[int], Watch]:
        path, seen = cache.files(subject, [key, checksum(rows), files], (".json", ".seen"), write)
        value, failed = json.loads(path.read_text())
        return value, failed, Watch(seen, subject, of_content=of_content)

    value, failed, watch = despite_deletion(load)
    if failed and not is_fresh and _can_read_some(failed, derive):
        discard(watch.path)
        value, _, watch = despite_deletion(load)
    for locator in locators:
        locator.known.add(watch)
    return value


def note_archives(table: Table, locator: Locator, cache: Cache) -> None:
    """Notes the sizes and times of the tars, zips and arks that the rows are in, to check them at every read.

    An archive that a sample of the rows misses is noted when it is first opened.
    """

    def sampled() -> list[str]:
        locations = map(parse_location, _sampled_locations(table, range(len(table)), _ROWS_SHOWING_ARCHIVES))
        return sorted({path for path, offset, _, _ in locations if offset})

    if table.has("archive"):
        paths = table.categories("archive")[1][:_MOST_ROWS_LOOKED_UP]
    else:
        paths = cache.value("archives", table.cached.name, sampled)
    for path, status in zip(paths, _statuses(locator, paths), strict=True):
        if status:
            locator.known.note_archive(path, (status.st_size, status.st_mtime_ns))


def _sampled_locations(table: Table, indices: np.ndarray | range, most: int) -> Iterator[str]:
    if not table.has("audio"):
        return
    sample = np.asarray(indices[:: max(1, -(-len(indices) // most))])
    for first in range(0, len(sample), _FILES_PER_TASK):
        yield from table.texts("audio", sample[first : first + _FILES_PER_TASK])
        # The system maps the pages around each row too, which would add up to the whole column.
        release(table.columns["audio"])


def _paths_of(table: Table, indices: np.ndarray) -> list[str]:
    paths = []
    for location in _sampled_locations(table, indices, _MOST_ROWS_LOOKED_UP):
        if is_command(location):
            # Any of its words may be a file.
            paths += [word.strip("'\"|<") for word in location.split()]
        else:
            paths.append(parse_location(location)[0])
    return list(dict.fromkeys(filter(None, paths)))


def _statuses(locator: Locator, paths: Sequence[str]) -> Iterator[os.stat_result | None]:
    threads = min(_THREADS, 1 + len(paths) // _FILES_PER_TASK)
    return map_in_order(locator.status, paths, threads, batch=_FILES_PER_TASK)


def _can_read_some(rows: list[int], derive: Callable[[np.ndarray], Derived]) -> bool:
    with contextlib.suppress(RowError):
        return len(derive(np.array(rows)).failed) < len(rows)
    return False
