"""Indexes a Parquet or Arrow file: its rows with a location in the place of each audio's bytes."""

import contextlib
import mmap
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.records import parts_of
from speech_datamodule.formats.readers.arrow_files import ArrowFile, open_arrow
from speech_datamodule.formats.readers.arrow_rows import is_exported, located, mixed_with_others, rows_of
from speech_datamodule.formats.shards.keeping import Keeper
from speech_datamodule.formats.shards.store import (
    COMPRESSED,
    INDEX_VERSION,
    Entry,
    Rows,
    ShardStore,
    size_and_digest,
)
from speech_datamodule.storage.shards import Shard
from speech_datamodule.table.blocks import Part
from speech_datamodule.util.textfile import reading
from speech_datamodule.util.urls import is_url

# Takes a local path, and the place that errors should name.
Open = Callable[[Path, str], ArrowFile]

# Each needs room for one remote shard while it is indexed.
_THREADS = 8
_DIGEST = b"speech_datamodule digest"


def indexed(store: ShardStore, shards: Sequence[Shard], open_file: Open, options: Manifest) -> list["TableShard"]:
    tables = [TableShard(store, shard._replace(kind="table"), open_file, options) for shard in shards]
    store.fill([table.entry for table in tables], threads=store.threads(_THREADS))
    store.out_of_use(table.shard for table in tables if table.is_copied())
    return tables


class TableShard:
    """The index of a local file with no audio inside is empty, and that of a remote one is the file itself."""

    def __init__(self, store: ShardStore, shard: Shard, open_file: Open, options: Manifest) -> None:
        self.shard = shard
        self._store = store
        self._open = open_file
        self._options = options
        key = [INDEX_VERSION, shard.where, shard.version, options.mapping.get("audio")]
        self.entry = Entry("table", key, (".index", ".audio"), self._write)
        self._index, self._copy = store.cache.paths(*self.entry[:3])

    def is_copied(self) -> bool:
        """Whether the cache has its audio, or the whole of a file that has none."""
        return self._copy.stat().st_size > 0 or self._index.stat().st_size == self.shard.size

    def rows(self) -> Rows:
        options = self._options
        key = [self.entry.key, _as_shards(self._copy), options.mapping, options.ignore, options.audio_is_optional]
        return Rows(key, self._parts)

    def schema(self) -> pa.Schema:
        with self.opened() as file:
            return file.schema

    @contextlib.contextmanager
    def opened(self) -> Iterator[ArrowFile]:
        """Yields the file, or its rows with locations in the place of its audio."""
        index, _ = self._store.files(self.entry)
        if not index.stat().st_size:
            with self._store.whole(self.shard) as path:
                yield self._open(path, self.shard.where)
            return
        with index.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        yield (self._open if is_parquet else open_arrow)(index, self.shard.where)

    def _parts(self) -> Iterator[Part]:
        with self.opened() as file:
            if is_exported(file.schema):
                raise mixed_with_others(file.where)
            digest = (file.schema.metadata or {}).get(_DIGEST, b"").decode()
            shards = [self.shard._replace(digest=digest), *_as_shards(self._copy)]
            yield from parts_of(file.where, rows_of(file, self._options, shards))

    def _write(self, stem: Path) -> None:
        index = stem.with_suffix(".index")
        with self._store.whole(self.shard) as path, stem.with_suffix(".audio").open("wb") as copy:
            file = self._open(path, self.shard.where)
            if not file.may_hold_audio:
                index.touch()
                if is_url(self.shard.where):
                    shutil.copyfile(path, index)
                return
            with reading(self.shard.where), path.open("rb") as source:
                _, digest = size_and_digest(source)
                content = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ)
            with content:
                is_searched = not file.is_compressed and self._store.can_read_in_place(self.shard)
                keeper = Keeper(copy, self.shard.where, content if is_searched else None)
                _write_located(index, located(file, self._options, keeper), digest)


def in_memory(store: ShardStore, file: ArrowFile, version: str, options: Manifest) -> Rows:
    """Copies the audio of a table that is in no file."""

    def write(stem: Path) -> None:
        with stem.with_suffix(".audio").open("wb") as copy:
            _write_located(stem.with_suffix(".index"), located(file, options, Keeper(copy)), "")

    def parts() -> Iterator[Part]:
        index, copy = store.files(entry)
        return parts_of(file.where, rows_of(open_arrow(index, file.where), options, _as_shards(copy)))

    entry = Entry("table", [INDEX_VERSION, version, options.mapping.get("audio")], (".index", ".audio"), write)
    store.fill([entry])
    return Rows(_as_shards(store.cache.paths(*entry[:3])[1]), parts)


def _as_shards(copy: Path) -> list[Shard]:
    size = copy.stat().st_size
    return [Shard(str(copy.absolute()), size, "", "copy")] if size else []


def _write_located(index: Path, rows: ArrowFile, digest: str) -> None:
    schema = rows.schema.with_metadata({**rows.schema.metadata, _DIGEST: digest})
    with pa.OSFile(str(index), "wb") as sink, pa.ipc.new_stream(sink, schema, options=COMPRESSED) as writer:
        for batch in rows.batches(schema.names):
            writer.write_batch(batch)
