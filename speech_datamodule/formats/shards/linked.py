"""Indexes Parquet files as their rows with a link in the place of each array.

The arrays of `PredictionWriter`'s local pieces stay where they are. Any others are unpacked into the cache, once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from speech_datamodule.formats import pieces
from speech_datamodule.formats.places import Place
from speech_datamodule.formats.readers.arrow_files import (
    ArrowFile,
    of_table,
    open_parquet,
    require_distinct_columns,
    with_plain_times,
)
from speech_datamodule.formats.shards.store import INDEX_VERSION, Entry, ShardStore
from speech_datamodule.storage.shards import Shard
from speech_datamodule.table.array_cells import arrays_of, is_array_type, json_cell
from speech_datamodule.table.array_links import UNPACKED, LinkedFiles, hashes_of, links
from speech_datamodule.table.blocks import BLOCK_ROWS, spilled, spilling_in
from speech_datamodule.table.caching import table_hash
from speech_datamodule.table.columns import Kind, extra_column
from speech_datamodule.table.facts import plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import progress
from speech_datamodule.util.textfile import reading
from speech_datamodule.util.urls import is_url

# How much of a file's arrays is decoded at a time, before any decompression.
_BYTES_AT_ONCE = 1 << 22

# Yields a table's parts, given the file for the numbers that must be unpacked.
_Parts = Callable[[BinaryIO], Iterator[pa.Table]]


class LinkedTable:
    """Its columns have their plain names, and those of arrays are named as in a `Table`."""

    def __init__(self, store: ShardStore, origin: object, key: Any, parts: _Parts, paths: Sequence[str] = ()) -> None:
        self._store = store
        self._origin = origin
        self._parts = parts
        self.key = key
        self._entry = Entry("linked", [INDEX_VERSION, key], (".index", ".numbers"), self._write)
        if not store.cache.has(*self._entry[:3]):
            store.files(self._entry)
        self._index, numbers = store.cache.paths(*self._entry[:3])
        self.files = LinkedFiles(paths, numbers)

    def rows(self) -> pa.Table:
        return pa.ipc.open_stream(pa.memory_map(str(self._index))).read_all()

    def _write(self, stem: Path) -> None:
        with stem.with_suffix(".numbers").open("wb") as numbers, spilling_in(stem.parent):
            batches = (batch for table in self._parts(numbers) for batch in table.to_batches())
            parts = spilled(dict(zip(batch.schema.names, batch.columns, strict=True)) for batch in batches)
        if not parts:
            raise ManifestError(f"{self._origin} has no rows. Add rows, or leave it out.")
        try:
            table = pa.concat_tables(map(pa.table, parts), promote_options="permissive")
        except pa.ArrowException as error:
            raise ManifestError(
                f"The files of {self._origin} do not fit together ({error}). Save them alike."
            ) from error
        with pa.OSFile(str(stem.with_suffix(".index")), "wb") as sink, pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)


def holds_pieces(folder: Place) -> bool:
    return folder.has_file(pieces.LIST) or folder.has_file(pieces.UNFINISHED)


def of_pieces(store: ShardStore, folder: Place) -> LinkedTable:
    """Only the listed pieces count, since a rank that outlived its run may have left another."""
    if folder.has_file(pieces.UNFINISHED):
        raise pieces.unfinished(folder.where)
    where = folder.below(pieces.LIST)
    with store.streamed(store.require(where)) as file:
        listed = [pieces.Piece(*piece) for piece in pieces.parsed(file.read(), where)["pieces"]]
    shards = []
    for piece in listed:
        place = folder.below(piece.name)
        shard = store.find(place, by_content=False) if pieces.is_piece(piece.name) else None
        if shard is None or shard.size not in (piece.size, 0):
            raise ManifestError(
                f"{place} is missing, or is not as PredictionWriter wrote it. Restore it, or write the folder again."
            )
        shards.append(shard)
    return of_parquet(store, folder.where, shards, are_pieces=True)


def of_parquet(
    store: ShardStore, origin: object, shards: Sequence[Shard], wanted: Sequence[str] = (), *, are_pieces: bool = False
) -> LinkedTable:
    """`wanted` are the plain names of the columns to keep, if not all."""

    def parts(numbers: BinaryIO) -> Iterator[pa.Table]:
        for number, shard in enumerate(progress(shards, f"Indexing {origin}")):
            with contextlib.ExitStack() as stack:
                path = Path(shard.where)
                if is_url(shard.where) or not are_pieces:
                    path = stack.enter_context(store.whole(shard))
                file = open_parquet(path, shard.where)
                places = {}
                with reading(shard.where):
                    if are_pieces and not is_url(shard.where):
                        places = pieces.notes_in(pyarrow.parquet.read_metadata(path)).get("arrays", {})
                    size = path.stat().st_size
                in_place = {name: pieces.links_into(place, number) for name, place in places.items() if place}
                yield _linked(file, size, wanted, in_place, numbers)

    key = [[shard.where, shard.version] for shard in shards], wanted, are_pieces
    return LinkedTable(store, origin, key, parts, [shard.where for shard in shards])


def in_memory(store: ShardStore, origin: str, table: pa.Table, wanted: Sequence[str]) -> LinkedTable:
    def parts(numbers: BinaryIO) -> Iterator[pa.Table]:
        yield _linked(of_table(origin, table), table.nbytes, wanted, {}, numbers)

    return LinkedTable(store, origin, [table_hash(table), wanted], parts)


def _linked(
    file: ArrowFile, size: int, wanted: Sequence[str], in_place: Mapping[str, pa.Array], numbers: BinaryIO
) -> pa.Table:
    require_distinct_columns(file.where, file.schema.names)
    fields = [field for field in file.schema if not wanted or plain_name(field.name) in wanted]
    for field in fields:
        if "binary" in str(getattr(field.type, "storage_type", field.type)):
            raise ManifestError(
                f"{file.where} has bytes in its column {field.name!r}, which cannot be joined. Save them as files or "
                "as lists of numbers, or name the other columns, as in join={'path': ..., 'columns': ['score']}."
            )
    plain = pa.schema(field for field in fields if not is_array_type(field.type))
    batches = list(file.batches(plain.names, BLOCK_ROWS))
    if not batches or not plain.names:
        return plain.empty_table()
    table = with_plain_times(pa.Table.from_batches(batches))
    columns = {plain_name(name): _undictionaried(table[name]) for name in table.column_names}
    rows_at_once = max(1, min(_BYTES_AT_ONCE * len(table) // max(size, 1), BLOCK_ROWS))
    unpack = functools.partial(_unpacked, numbers)
    for name in (field.name for field in fields if is_array_type(field.type)):
        cells = in_place.get(name)
        if cells is None:
            cells = pa.chunked_array(unpack(batch.column(0)) for batch in file.batches([name], rows_at_once))
        columns[extra_column(plain_name(name), Kind.ARRAY)] = cells
    return pa.table(columns)


def _undictionaried(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _unpacked(file: BinaryIO, column: pa.Array) -> pa.Array:
    arrays = arrays_of(column)
    kind = arrays.numbers.dtype
    offsets = file.tell() + arrays.edges[:-1] * kind.itemsize
    file.write(arrays.numbers.view(np.uint8).data)
    hashes = hashes_of(arrays)
    cells = links(kind, arrays.shapes, hashes, stored_as=kind, file=UNPACKED, offsets=offsets, is_flat=arrays.is_flat)
    others = [json_cell(column, row) for row in np.flatnonzero(~arrays.has_shape).tolist()]
    if not others:
        return cells
    return pc.replace_with_mask(cells, pa.array(~arrays.has_shape), pa.array(others, pa.large_binary()))
