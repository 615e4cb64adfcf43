"""Writes tables to the cache: those that are read from files, and those that are derived from another table."""

import copy
import dataclasses
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.cache import Cache, file_version
from speech_datamodule.manifests.delimited import first_true
from speech_datamodule.manifests.facts import Facts, Reading
from speech_datamodule.manifests.table import CATEGORY_COLUMNS, CONTENT_COLUMNS, Table, digest_of
from speech_datamodule.parallel import map_in_order
from speech_datamodule.textfile import reading

# Part of every table's key. Raise it when a reader's result changes.
_TABLE_VERSION = 8
_THREADS = 8


def cached_table(
    cache: Cache,
    name: str,
    manifest: Path | str,
    read: Callable[[BinaryIO], Reading],
    options: Any,
    files: Iterable[Path],
) -> Table:
    """The table of `read`'s columns and facts. It is read again only when `files` or `options` change."""

    def write(stem: Path) -> None:
        with stem.with_suffix(".audio").open("wb") as embedded:
            columns, facts = read(embedded)
        _release_memory()
        _complete(columns, facts)
        # Arrow and hashlib let go of Python's lock.
        stored = dict(zip(columns, map_in_order(_stored, columns.items(), _THREADS), strict=True))
        del columns
        _release_memory()
        if facts.are_labels_speakers:
            stored["label"] = stored["speaker"]
        arrays = {key: array for key, (array, _) in stored.items()}
        facts.digests = {key: digest for key, (_, digest) in stored.items()}
        batch = pa.record_batch(arrays, metadata={"facts": json.dumps(dataclasses.asdict(facts))})
        with pa.ipc.new_file(f"{stem}.arrow", batch.schema) as writer:
            writer.write_batch(batch)

    with reading(manifest):
        versions = [[file.name, file_version(file)] for file in files]
    cached, _ = cache.files("table", [_TABLE_VERSION, versions, options], (".arrow", ".audio"), write)
    _release_memory()
    return Table(name, manifest, cached)


def derived_table(cache: Cache, parent: Table, options: Any, derive: Callable[[], Reading]) -> Table:
    """A table that stands in for `parent`. `options` are all that `derive` depends on, besides the parent."""
    table = cached_table(cache, parent.name, parent.manifest, lambda _: derive(), [parent.version, options], [])
    table.key, table.root, table.embedded = parent.key, parent.root, parent.embedded
    return table


def some_rows(table: Table, rows: np.ndarray) -> Reading:
    """The columns of those rows, and a copy of the facts. It is what `derive` starts from."""
    names = [name for name in table.columns if name != "label" or not table.facts.are_labels_speakers]
    taken = map_in_order(lambda name: table.columns[name].take(rows), names, _THREADS)
    return dict(zip(names, taken, strict=True)), copy.deepcopy(table.facts)


def _complete(columns: dict[str, Any], facts: Facts) -> None:
    """Finds what is found the same way for every format."""
    facts.are_labels_speakers = "speaker" in columns and "label" not in columns
    if "audio" in columns:
        facts.first_command = first_true(pc.ends_with(columns["audio"], "|"))


def _release_memory() -> None:
    """Arrow keeps what it has freed, where neither the next stage's threads nor NumPy can use it."""
    pa.default_memory_pool().release_unused()


def _stored(named: tuple[str, Any]) -> tuple[pa.Array, str | None]:
    """The column in one piece, and its digest."""
    name, column = named
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        column = pa.array(column)
    if pa.types.is_string(column.type):
        column = column.cast(pa.large_string())
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    digest = digest_of(array) if name in CONTENT_COLUMNS else None
    if isinstance(array, pa.DictionaryArray):
        # The speakers and labels of rows that were left out must not be counted.
        used = pc.dictionary_encode(array.indices)
        return pa.DictionaryArray.from_arrays(used.indices, array.dictionary.take(used.dictionary)), digest
    return pc.dictionary_encode(array) if name in CATEGORY_COLUMNS else array, digest
