"""The cells that name clips in shards, and the two columns that describe those clips and shards.

Each row carries its own description, so that it stays true when users filter, join or save the table. A cell of SHARDS
is JSON with a format number and a list of `Shard`. A cell of CLIPS has numbers with spaces between: for each clip, the
place of its shard in that list and then its `KnownClip`.
"""

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.storage.shards import OFFSET_BITS, SIZE_BYTES, KnownClip, Shard, ShardMap
from speech_datamodule.table.blocks import BLOCK_ROWS, Column, blocks, converted, first_where
from speech_datamodule.table.columns import Kind, is_extra, type_of
from speech_datamodule.table.facts import CLIPS, SHARDS
from speech_datamodule.table.strings import joined
from speech_datamodule.util.errors import ManifestError

_FORMAT = 1
_FIELDS = len(KnownClip._fields)
_LOCATION = r"(?s)^(?P<path>.*):(?P<offset>\d{1,12}):(?P<size>\d{1,18})$"
# The same, also as a string inside JSON. A time of day has no suffix before it.
_IN_CELL = r'[^"]*\.[A-Za-z]\w*:\d+:(\d+("|$))'


def shards_cell(shards: Sequence[Shard]) -> str:
    return json.dumps({"format": _FORMAT, "shards": shards})


def shards_in(cell: str) -> list[Shard]:
    if not cell:
        return []
    try:
        saved = json.loads(cell)
        if saved["format"] != _FORMAT:
            raise ManifestError(f"The column {SHARDS} was written by a later release. Upgrade speech_datamodule.")
        return [Shard(*fields) for fields in saved["shards"]]
    except (ValueError, TypeError, KeyError) as error:
        raise _damaged(SHARDS) from error


def clips_cell(clips: Iterable[tuple[int, KnownClip]]) -> str:
    return " ".join(" ".join(map(str, (slot, *clip))) for slot, clip in clips)


def _damaged(column: str) -> ManifestError:
    return ManifestError(
        f"The column {column} is not as read_manifest wrote it. Save the table again, or remove {SHARDS} and {CLIPS}."
    )


def write_shard_map(path: Path, columns: Mapping[str, Any]) -> None:
    """A table with no shards has an empty file."""
    path.touch()
    if SHARDS not in columns or CLIPS not in columns:
        return
    numbers: dict[Shard, int] = {}
    with tempfile.TemporaryFile(dir=path.parent) as unsorted, path.open("wb") as file:
        start = 0
        for shards in blocks(columns[SHARDS]):
            clips = pa.chunked_array(columns[CLIPS]).slice(start, len(shards)).combine_chunks()
            unsorted.write(_placed_clips(shards, clips, numbers).tobytes())
            start += len(shards)
        unsorted.flush()
        if unsorted.tell():
            records = np.memmap(unsorted, "<i8", "r").reshape(-1, _FIELDS)
            order = np.argsort(records[:, 0], kind="stable")
            for field, first in itertools.product(range(_FIELDS), range(0, len(order), BLOCK_ROWS)):
                file.write(records[order[first : first + BLOCK_ROWS], field].tobytes())
        listed = json.dumps(list(numbers)).encode()
        file.write(listed + len(listed).to_bytes(SIZE_BYTES, "little"))


def _placed_clips(shards: pa.Array, clips: pa.Array, numbers: dict[Shard, int]) -> np.ndarray:
    """Returns a `KnownClip` for each clip, with its place where its offset was. New shards are added to `numbers`."""
    coded = pc.dictionary_encode(shards.cast(pa.large_string()))
    lists = [shards_in(cell) for cell in coded.dictionary.to_pylist()]
    flat = np.array([numbers.setdefault(shard, len(numbers)) for some in lists for shard in some], np.int64)
    counts = np.array(list(map(len, lists)))
    has_clips = pc.not_equal(clips, "")
    words = pc.split_pattern(clips.filter(has_clips), " ")
    try:
        records = words.flatten().cast(pa.int64()).to_numpy().reshape(-1, 1 + _FIELDS)
        codes = coded.indices.filter(has_clips).to_numpy()[pc.list_parent_indices(words).to_numpy()[:: 1 + _FIELDS]]
    except ValueError as error:
        raise _damaged(CLIPS) from error
    slots = records[:, 0]
    if (records < 0).any() or (slots >= counts[codes]).any():
        raise _damaged(CLIPS)
    placed = records[:, 1:].astype("<i8")
    placed[:, 0] += flat[(np.cumsum(counts) - counts)[codes] + slots] << OFFSET_BITS
    return placed


def known_headers(shards: ShardMap, locations: pa.Array) -> np.ndarray:
    """Returns the fields of each location's `Header`, or zeros where its shard's index lacks them."""
    parts = pc.extract_regex(locations, _LOCATION)
    paths = pc.dictionary_encode(pc.struct_field(parts, "path").fill_null(""))
    numbers = np.array([shards.numbers.get(path, -1) for path in paths.dictionary.to_pylist()])
    offsets = pc.struct_field(parts, "offset").fill_null("0").cast(pa.int64())
    return shards.headers(numbers[paths.indices.to_numpy()], offsets.to_numpy())


def names_clips(column: str, cells: Column) -> bool:
    if column == "audio":
        return True
    if not is_extra(column) or type_of(column).kind is Kind.ARRAY:
        return False
    return first_where(cells, lambda some: pc.match_substring_regex(some, _IN_CELL)) is not None


def as_sizes(cells: Column) -> Column:
    """Leaves only the size of each clip, which stays the same wherever its shard is."""
    return converted(pa.chunked_array(cells), lambda some: pc.replace_substring_regex(some, _IN_CELL, r":\1"))


def paths_in(column: str, cells: Column) -> Iterator[str]:
    """Yields the files that the column's clips are in, though not only once each."""
    for block in blocks(cells):
        paths = pc.struct_field(pc.extract_regex(_pieces(column, block).flatten(), _LOCATION), "path")
        yield from (_unescaped(column, path) for path in pc.unique(paths.drop_null()).to_pylist())


def with_paths(column: str, cells: Column, new_paths: Mapping[str, str]) -> Column:
    """Returns the column with its clips in other files, at the same offsets."""

    def new_path(written: str) -> str:
        path = new_paths.get(_unescaped(column, written))
        if path is None:
            return written
        return json.dumps(path)[1:-1] if _is_json(column) else path

    def convert(block: pa.Array) -> pa.Array:
        pieces = _pieces(column, block)
        texts = pieces.flatten()
        paths, offsets, sizes = pc.extract_regex(texts, _LOCATION).flatten()
        coded = pc.dictionary_encode(paths)
        moved = pa.array(map(new_path, coded.dictionary.to_pylist()), pa.large_string()).take(coded.indices)
        texts = pc.coalesce(joined(moved, offsets, sizes, separator=":"), texts)
        quote = pa.scalar('"', pa.large_string())
        return pc.binary_join(pa.ListArray.from_arrays(pieces.offsets, texts), quote)

    return converted(cells, convert)


def _is_json(column: str) -> bool:
    return type_of(column).kind is Kind.JSON


def _pieces(column: str, cells: pa.Array) -> pa.ListArray:
    """Splits each cell so that any location is a piece of its own."""
    return pc.split_pattern(cells.cast(pa.large_string()), '"', max_splits=None if _is_json(column) else 0)


def _unescaped(column: str, piece: str) -> str:
    if _is_json(column) and "\\" in piece:
        return json.loads(f'"{piece}"')
    return piece
