"""Finds the rows of one table that are the same span of the same file as a row of another.

File names are compared first, as whole columns. Only the rows that are left have their paths resolved.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from speech_datamodule.corpus.arrow_export import absolute_locations
from speech_datamodule.corpus.lengths import Lengths
from speech_datamodule.storage.commands import is_command
from speech_datamodule.storage.locations import Locator, parse_location
from speech_datamodule.storage.shards import name_check
from speech_datamodule.table.blocks import BLOCK_ROWS, blocks, release
from speech_datamodule.table.facts import VIEW_START
from speech_datamodule.table.strings import joined, unsigned
from speech_datamodule.table.table import Table
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.urls import is_url, without_signature

# Looking at each file of a larger set would take too long on a network disk.
MOST_FILES_LOOKED_AT = 20_000
_MOST_PATH_PARTS = 3
# Times match if they round to the same or to neighbouring steps, so two decimals match the exact time.
_STEP_SECONDS = 0.005
# Audio that is inside a Parquet or Arrow file, or was copied from one into the cache.
_EMBEDDED = r"\.(parquet|arrow|audio):\d+:\d+$"
_THREADS = 16
# It comes after every row.
_NO_ROW = np.iinfo(np.int64).max


class Side:
    """A table to compare. With `follows_links`, a symbolic link also goes by the name of its target."""

    def __init__(
        self, table: Table, locator: Locator, lengths: Callable[[], Lengths], *, follows_links: bool = True
    ) -> None:
        self.table, self.locator, self.lengths = table, locator, lengths
        self.locations = table.columns["audio"]
        is_remote = any(map(is_url, [*locator.folders, table.first_location]))
        self._follows_links = follows_links and not is_remote and len(table) <= MOST_FILES_LOOKED_AT

    def by_ids(self) -> "Side":
        """Returns the side with each member of a tar placed by its row's id, and not by its offset and size."""

        def placed(locations: pa.Array, ids: pa.Array) -> pa.Array:
            tars = pc.replace_substring_regex(locations, r"\.tar:\d+:\d+$", ".tar")
            numbers = pa.array(map(name_check, ids.to_pylist()), pa.int64())
            return pc.if_else(pc.equal(tars, locations), locations, joined(tars, numbers, separator=":"))

        side = Side(self.table, self.locator, self.lengths, follows_links=self._follows_links)
        side.locations = pa.concat_arrays(list(map(placed, blocks(self.locations), blocks(self.table.columns["id"]))))
        return side

    @functools.cached_property
    def _spellings(self) -> list[pa.Array]:
        """Each row's location, in each way that it can be written."""
        columns = [self.locations]
        if self._follows_links:
            columns.append(self.resolved(np.arange(len(self.table)), reads_embedded=False))
        return columns

    def names(self, rows: np.ndarray) -> pa.Array:
        """Returns the distinct last parts of those rows' locations."""
        ids = self.table.columns["id"].take(rows)
        names = pc.unique(pa.chunked_array(self._names_in(column.take(rows), ids) for column in self._spellings))
        return names.filter(pc.not_equal(names, ""))

    def has_name(self, names: pa.Array) -> np.ndarray:
        """Returns a mask of the rows. The names of a large table are never all in memory."""
        mask = np.zeros(len(self.table), bool)
        # Arrow hashes `names` at every call.
        size = max(BLOCK_ROWS, len(names))
        ids = self.table.columns["id"]
        for column, start in itertools.product(self._spellings, range(0, len(mask), size)):
            rows = slice(start, start + size)
            mask[rows] |= pc.is_in(self._names_in(column[rows], ids[rows]), names).to_numpy(False)
            release(column)
            release(ids)
        return mask

    def resolved(self, rows: np.ndarray, *, reads_embedded: bool = True) -> pa.Array:
        """Returns text for each row that is equal only for the same file, or the same place in an archive."""
        real_folder = functools.cache(os.path.realpath)

        def resolve(written: str, location: str) -> str:
            if is_command(location):
                return f"{self.locator.folders[0]}/ {location}"
            location = location.removeprefix("file://")
            path = parse_location(location)[0]
            if re.search(_EMBEDDED, written):
                return hashes.get(written, written)
            if is_url(path) or "\0" in path:
                return without_signature(path) + location[len(path) :]
            folder, name = os.path.split(path)
            real = os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), name)
            return real + location[len(path) :]

        coded = pc.dictionary_encode(self.locations.take(rows))
        locations = absolute_locations(coded.dictionary, self.locator)
        hashes: dict[str, str] = {}
        if reads_embedded:
            inside = coded.dictionary.filter(pc.match_substring_regex(coded.dictionary, _EMBEDDED)).to_pylist()
            hashes = dict(zip(inside, map_in_order(self._content_hash, inside, _THREADS), strict=True))
        found = map(resolve, coded.dictionary.to_pylist(), locations.to_pylist())
        return pa.array(found, pa.large_string()).take(coded.indices)

    def _content_hash(self, location: str) -> str:
        return self.locator.read_blob(location, lambda blob, _: xxhash.xxh3_128_hexdigest(blob.bytes_at(0, blob.size)))

    @staticmethod
    def _names_in(locations: pa.Array, ids: pa.Array) -> pa.Array:
        names = _tails(locations, 1)
        if pc.match_substring(names, ":").true_count:
            is_embedded = pc.match_substring_regex(names, _EMBEDDED)
            if is_embedded.true_count:
                # Another file may hold the same audio, so it goes by its id and its size.
                names = pc.if_else(is_embedded, joined(ids, pc.replace_substring_regex(names, "^.*:", ":")), names)
        return names


def rows_also_in(side: Side, other: Side, other_rows: np.ndarray) -> np.ndarray:
    """Returns the rows of `side` that have the audio and the span of one of `other_rows`."""
    return matches(side, other, other_rows)[0]


def matches(side: Side, other: Side, other_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `rows_also_in`, but also returns the first such other row for each."""
    if not len(other_rows):
        return other_rows, other_rows
    if _are_indexed_differently(side.table, other.table):
        side = side.by_ids()
        other = other.by_ids()
    rows = np.flatnonzero(side.has_name(other.names(other_rows)))
    if not len(rows):
        return rows, rows
    other_rows = other_rows[other.has_name(side.names(rows))[other_rows]]
    rows = _in_same_folders(side.locations, rows, other.locations.take(other_rows))
    if not len(rows):
        return rows, rows

    files = pc.dictionary_encode(other.resolved(other_rows))
    codes = pc.index_in(side.resolved(rows), files.dictionary).fill_null(-1).to_numpy()
    rows, codes = rows[codes >= 0], codes[codes >= 0]
    if not len(rows):
        return rows, rows
    twins = _first_with_same_span(side, rows, codes, other, other_rows, files.indices.to_numpy())
    return rows[twins != _NO_ROW], twins[twins != _NO_ROW]


def _are_indexed_differently(first: Table, second: Table) -> bool:
    """Whether only one of them knows a tar by its maker's .idx, whose places cover the members' headers too."""
    kinds = {(os.path.basename(shard.where), shard.kind) for shard in first.shards.shards}
    other_kind = {"tar": "samples", "samples": "tar"}
    return any((os.path.basename(one.where), other_kind.get(one.kind)) in kinds for one in second.shards.shards)


def _tails(locations: pa.Array, parts: int) -> pa.Array:
    """Returns the last parts of each path, without a URL's signature."""
    pieces = pc.split_pattern(unsigned(locations), "/", max_splits=parts, reverse=True)
    ends = pieces.offsets.to_numpy()[1:]
    last = [pieces.values.take(ends - back) for back in range(parts, 0, -1)]
    return last[0] if parts == 1 else joined(*last, separator="/")


def _in_same_folders(locations: pa.Array, rows: np.ndarray, others: pa.Array) -> np.ndarray:
    """Corpora such as VoxCeleb use a few file names again and again. Their folders' names then narrow the rows."""
    for parts in range(2, _MOST_PATH_PARTS + 1):
        if len(rows) <= MOST_FILES_LOOKED_AT:
            break
        own = locations.take(rows)
        if any(pc.min(pc.count_substring(cells, "/")).as_py() < parts for cells in (own, others)):
            break
        rows = rows[pc.is_in(_tails(own, parts), _tails(others, parts)).to_numpy(False)]
    return rows


def _first_with_same_span(
    side: Side, rows: np.ndarray, files: np.ndarray, other: Side, other_rows: np.ndarray, other_files: np.ndarray
) -> np.ndarray:
    is_whole, other_is_whole = _is_whole(side.table, rows), _is_whole(other.table, other_rows)
    channels, other_channels = _channels(side.table, rows), _channels(other.table, other_rows)
    # Whole files need no lengths, so no header is read for them.
    has_spans = not (is_whole.all() and other_is_whole.all())
    if has_spans:
        keys = _keys(files, *_steps(side, rows))
        starts, lengths = _steps(other, other_rows)
    firsts = np.full(len(rows), _NO_ROW)
    for channel in np.unique(other_channels).tolist():
        some = other_channels == channel
        whole = some & other_is_whole
        found = np.where(is_whole, _first_with_key(files, other_files[whole], other_rows[whole]), _NO_ROW)
        if has_spans:
            near = [
                _keys(other_files[some], starts[some] + earlier, lengths[some] + longer)
                for earlier in (-1, 0, 1)
                for longer in (-1, 0, 1)
            ]
            of_spans = _first_with_key(keys, np.stack(near, axis=1).ravel(), other_rows[some].repeat(len(near)))
            found = np.minimum(found, of_spans)
        # A row that names no channel has the mean of all of them.
        is_heard = (channels == channel) | (channels < 0) | (channel < 0)
        firsts = np.where(is_heard, np.minimum(firsts, found), firsts)
    return firsts


def _first_with_key(keys: np.ndarray, other_keys: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    places = pc.index_in(keys, pa.array(other_keys)).fill_null(len(other_rows))
    return np.append(other_rows, _NO_ROW)[places.to_numpy()]


def _is_whole(table: Table, rows: np.ndarray) -> np.ndarray:
    has_start = [~np.isnan(table.numbers(name, rows)) for name in ("start", VIEW_START)]
    has_samples = [table.numbers(name, rows) > 0 for name in ("first_sample", "last_sample")]
    return ~np.any([*has_start, *has_samples], axis=0)


def _channels(table: Table, rows: np.ndarray) -> np.ndarray:
    usual = table.facts.conventions.channel
    named = table.numbers("channel", rows)
    return np.where(named < 0, -1 if usual is None else usual, named)


def _steps(side: Side, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's start and length, in steps."""
    table = side.table
    counts, unit = side.lengths()
    seconds = counts[rows] * float(unit)
    starts = sum(np.nan_to_num(table.numbers(name, rows)) for name in ("start", VIEW_START))
    first, last = (table.numbers(name, rows).clip(0) for name in ("first_sample", "last_sample"))
    # The span's samples and its seconds give the file's rate. One that runs to the file's end needs no start.
    starts = starts + np.where(last > first, first * seconds / np.maximum(last - first, 1), -np.sign(first))
    return np.rint(starts / _STEP_SECONDS).astype(np.int64), np.rint(seconds / _STEP_SECONDS).astype(np.int64)


def _keys(files: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Mixes three whole numbers into one. The products overflow on purpose."""
    return (files.astype(np.int64) * 0x2545F4914F6CDD1D + starts) * 0x5851F42D4C957F2D + lengths
