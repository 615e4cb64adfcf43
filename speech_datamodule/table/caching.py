"""Writes tables to the cache: those that are read from files, and those that are derived from another table."""

import copy
import io
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from speech_datamodule.table.blocks import Column, first_where, spilling_in, taken
from speech_datamodule.table.clip_columns import write_shard_map
from speech_datamodule.table.columns import Kind, is_extra, type_of
from speech_datamodule.table.facts import Facts, Reading
from speech_datamodule.table.table import CONTENT_COLUMNS, Table
from speech_datamodule.table.table_file import Coded, TableWriter, digest_of
from speech_datamodule.util.cache import Cache, despite_deletion, file_version
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import reading

# Part of every table's key. Raise it when a reader's result changes.
TABLE_VERSION = 18
_THREADS = 8


def cached_table(
    cache: Cache,
    name: str,
    manifest: Path | str,
    read: Callable[[], Reading],
    options: Any,
    files: Sequence[Path],
    *,
    is_derived: bool = False,
) -> Table:
    """Returns the table of `read`'s columns and facts. It is read again only when `files` or `options` change."""

    def current_versions() -> list[list[str]]:
        with reading(manifest):
            return [[file.name, file_version(file)] for file in files]

    def write(stem: Path) -> None:
        with spilling_in(stem.parent):
            columns, facts = read()
        for file, before, now in zip(files, versions, current_versions(), strict=True):
            if before != now:
                raise ManifestError(f"{file} changed while it was being read. Start again once it is complete.")
        _release_memory()
        write_shard_map(stem.with_suffix(".clips"), {} if is_derived else columns)
        _write(stem.with_suffix(".table"), columns, facts)

    def opened() -> Table:
        cached, _ = cache.files("table", [TABLE_VERSION, versions, options], (".table", ".clips"), write)
        _release_memory()
        return Table(name, manifest, cached)

    versions = current_versions()
    return despite_deletion(opened)


def derived_table(cache: Cache, parent: Table, options: Any, derive: Callable[[], Reading]) -> Table:
    """Returns a table that replaces `parent`. `options` must cover all that `derive` uses besides the parent."""
    table = cached_table(cache, parent.name, parent.manifest, derive, [parent.version, options], [], is_derived=True)
    table.take_place_of(parent)
    return table


def added_columns(cache: Cache, parent: Table, options: Any, make: Callable[[Facts], dict[str, Any]]) -> Table:
    """Returns a table for `parent.with_columns_of`. `make` returns the columns, and may change the facts to suit."""

    def read() -> Reading:
        facts = copy.deepcopy(parent.facts)
        columns = make(facts)
        # Whether speakers stand in for labels is settled from the columns that are written.
        kept = ["speaker"] if parent.facts.are_labels_speakers else ["label"]
        return {name: parent.columns[name] for name in kept if parent.has(name)} | columns, facts

    key = ["added", parent.version, options]
    return cached_table(cache, parent.name, parent.manifest, read, key, [], is_derived=True)


def some_rows(table: Table, rows: np.ndarray) -> Reading:
    """Returns the columns of those rows and a copy of the facts, as a starting point for `derive`."""
    names = [name for name in table.columns if name != "label" or not table.facts.are_labels_speakers]
    return {name: taken(table.columns[name], rows) for name in names}, copy.deepcopy(table.facts)


def repeated_rows(table: Table, rows: np.ndarray, without: Container[str | None]) -> Reading:
    """Like `some_rows`, where a row may come many times. The manifest's own cells may be large, and are stored once."""
    columns = {}
    for name, cells in table.columns.items():
        if name in without or (name == "label" and table.facts.are_labels_speakers):
            continue
        if is_extra(name) and not isinstance(cells, pa.DictionaryArray):
            columns[name] = pa.DictionaryArray.from_arrays(rows.astype(np.int32), cells)
        else:
            columns[name] = taken(cells, rows)
    return columns, copy.deepcopy(table.facts)


def table_hash(table: pa.Table) -> str:
    """Hashes the table's schema and content for a cache key, without copying the table."""
    with pa.ipc.new_stream(hasher := _Hasher(), table.schema) as writer:
        writer.write_table(table)
    return hasher.hash.hexdigest()


class _Hasher(io.RawIOBase):
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self.hash.update(content)
        return len(content)


def _write(path: Path, given: dict[str, Any], facts: Facts) -> None:
    """Writes the table, and fills in the facts that are found the same way for every format."""
    columns = {name: cells if isinstance(cells, Column) else pa.array(cells) for name, cells in given.items()}
    facts.are_labels_speakers = "speaker" in columns and "label" not in columns
    if "audio" in columns:
        facts.first_command = first_where(columns["audio"], lambda some: pc.ends_with(some, "|"))
        facts.first_audio = first_where(columns["audio"], lambda some: pc.not_equal(some, ""))
        facts.lacks_audio = first_where(columns["audio"], lambda some: pc.equal(some, "")) is not None
    # Hashing releases the GIL, so it runs while the file is written.
    with ThreadPoolExecutor(_THREADS) as pool, TableWriter(path) as writer:
        hashing = {name: pool.submit(digest_of, columns[name]) for name in CONTENT_COLUMNS if name in columns}
        entries = {name: writer.add(_stored(name, cells)) for name, cells in columns.items()}
        digests = {name: future.result() for name, future in hashing.items()}
        if facts.are_labels_speakers:
            entries["label"] = entries["speaker"]
            digests["label"] = digests["speaker"]
        writer.finish(entries, facts, digests)


def _release_memory() -> None:
    """Arrow keeps freed memory in its pool, where neither the next stage's threads nor NumPy can use it."""
    pa.default_memory_pool().release_unused()


def _stored(name: str, column: Column) -> Column | Coded:
    _release_memory()
    if type_of(name).kind is Kind.CATEGORY or pa.types.is_dictionary(column.type):
        return Coded.of(column)
    return column
