"""Looks up shards, local or remote, and caches what is worked out from each one apart from the others.

A shard has two entries. Its index needs the whole file but no options, so a corrected mapping costs no download. Its
parts are its rows under the options, so a new shard costs the others no parsing.
"""

import contextlib
import dataclasses
import json
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import xxhash

from speech_datamodule.formats.places import Place
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.shards import KnownClip, Shard
from speech_datamodule.storage.sources import Matrix, Sound, header_of
from speech_datamodule.storage.versions import stated_size
from speech_datamodule.table.blocks import Part
from speech_datamodule.table.caching import TABLE_VERSION
from speech_datamodule.table.facts import Reading
from speech_datamodule.util.cache import Cache, file_version
from speech_datamodule.util.errors import DataError, ManifestError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import log, progress
from speech_datamodule.util.textfile import reading
from speech_datamodule.util.urls import is_url, name_in

COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
# Part of every index's key. Raise it when an index's content changes.
INDEX_VERSION = 1
_BLOCK_BYTES = 1 << 22

is_only_listing = ContextVar("is_only_listing", default=False)


class Entry(NamedTuple):
    """An entry of the cache, and how to make it."""

    kind: str
    key: Any
    suffixes: tuple[str, ...]
    write: Callable[[Path], object]


@dataclasses.dataclass(eq=False)
class Missing(Exception):
    """Raised in place of making these entries while `is_only_listing` is set, so that a job can share them out."""

    store: "ShardStore"
    entries: list[Entry]
    description: str
    threads: int


class Sharded(NamedTuple):
    """A source whose shards have been indexed. `key` changes whenever what `read` returns does."""

    key: Any
    read: Callable[[], Reading]


class Rows(NamedTuple):
    """One shard's rows. `summary` is asked once `parts` has ended, and returns a value that JSON can hold."""

    key: Any
    parts: Callable[[], Iterable[Part]]
    summary: Callable[[], Any] = dict


class ShardStore:
    """It remembers what the storage first answered, so make a new one for each look-up."""

    def __init__(self, cache: Cache, listings: Listings) -> None:
        self.cache = Cache(cache.folder / "shards")
        self._listings = listings

    def look_up(self, places: Iterable[str | Path]) -> list[Shard]:
        """Takes all the shards of a source."""
        return self.in_use(self._listings.each(self.require, map(str, places)))

    def require(self, place: str) -> Shard:
        shard = self.find(place)
        if shard is None:
            raise ManifestError(
                f"{place}: there is no such file. Check the path, and the numbers of the shards. "
                "For NeMo's tars in another folder, set data.audio_root."
            )
        return shard

    def find(self, place: str, *, by_content: bool = True) -> Shard | None:
        """A remote file may have no version yet. Without `by_content`, not even a small local one is read."""
        if is_url(place):
            if not self._listings.is_file(place):
                return None
            size = stated_size(self._listings.details(place) or {})
            return Shard(place, size, self._listings.version(place) or "")
        if not os.path.isfile(place):
            return None
        path = Path(os.path.abspath(place))
        with reading(path):
            status = path.stat()
            return Shard(str(path), status.st_size, file_version(path) if by_content else str(status.st_mtime_ns))

    def find_each(self, places: Iterable[str]) -> list[Shard | None]:
        return self._listings.each(self.find, places)

    def in_use(self, shards: Sequence[Shard], *, needs_versions: bool = True) -> list[Shard]:
        """Tells remote storage which version of each shard is wanted. If it gives none, the content stands in."""
        unknown = [shard for shard in shards if not shard.version] if needs_versions else []
        if unknown:
            log.warning(
                "The server gives no ETag or usable time for %s, so such shards are read at every start. "
                "To start quickly, have it send one.",
                unknown[0].where,
            )
            read = dict(zip(unknown, map_in_order(self.hashed, unknown, self.threads(16)), strict=True))
            shards = [read.get(shard, shard) for shard in shards]
            shards = [shard._replace(version=shard.version or shard.digest, digest="") for shard in shards]
        remote = [(one.where, one.version, one.size) for one in shards if is_url(one.where) and one.version]
        if remote:
            self._listings.files.note_shards(remote)
        return list(shards)

    def manifests(self, files: Sequence[Path], folder: Place) -> list[Shard]:
        """Describes manifests, or their copies, whose own folder that is."""
        found = self._listings.each(self.require, [folder.below(file.name) for file in files])
        return [shard._replace(kind="manifest") for shard in found]

    def out_of_use(self, shards: Iterable[Shard]) -> None:
        self._listings.files.forget_shards([shard.where for shard in shards])

    def hashed(self, shard: Shard) -> Shard:
        """Returns the shard with its true size, and a digest of all its bytes."""
        with self.streamed(shard) as file:
            size, digest = size_and_digest(file)
        return shard._replace(size=size, digest=digest)

    def can_read_in_place(self, shard: Shard) -> bool:
        return self._listings.honours_ranges(shard.where)

    def threads(self, most: int) -> int:
        return min(most, self._listings.files.options.concurrency)

    @contextlib.contextmanager
    def streamed(self, shard: Shard) -> Iterator[BinaryIO]:
        if is_url(shard.where):
            with self._listings.streamed(shard.where) as file:
                yield file
            return
        with self.whole(shard) as path, reading(path), path.open("rb") as file:
            yield file

    @contextlib.contextmanager
    def whole(self, shard: Shard) -> Iterator[Path]:
        if is_url(shard.where):
            with self._listings.whole(shard.where) as path:
                yield path
            return
        yield Path(shard.where)
        now = self.find(shard.where)
        if now is None or now.version != shard.version:
            raise ManifestError(f"{shard.where} changed while it was being read. Start again once it is complete.")

    @contextlib.contextmanager
    def named_copy(self, shard: Shard) -> Iterator[Path]:
        """Like `whole`, for a reader that goes by the file's name. An error then names the shard."""
        with self.whole(shard) as path, tempfile.TemporaryDirectory() as folder:
            if not is_url(shard.where):
                yield path
                return
            named = Path(folder, name_in(shard.where))
            named.symlink_to(path)
            try:
                yield named
            except ManifestError as error:
                raise ManifestError(str(error).replace(str(named), shard.where)) from error

    def fill(self, entries: Iterable[Entry], description: str = "Indexing shards", threads: int = 1) -> None:
        """Makes those that are missing. The others are not read, so that a warm start costs little for each shard."""
        missing = [entry for entry in entries if not self.cache.has(entry.kind, entry.key, entry.suffixes)]
        if missing and is_only_listing.get():
            raise Missing(self, missing, description, threads)
        deque(progress(map_in_order(self.files, missing, threads), description, total=len(missing)), maxlen=0)

    def files(self, entry: Entry) -> list[Path]:
        return self.cache.files(*entry)

    def parts(self, shards: Sequence[Rows], summaries: list[Any] | None = None) -> Iterator[Part]:
        """Yields the parts of all the shards, and adds each one's summary to the list."""
        summaries = [] if summaries is None else summaries
        if len(shards) == 1:
            # The table itself is the cache of these.
            yield from shards[0].parts()
            summaries.append(shards[0].summary())
            return
        entries = list(map(_entry_of, shards))
        self.fill(entries, "Reading shards")
        for entry in entries:
            with pa.OSFile(str(self.files(entry)[0])) as file:
                while file.read(1) == b"+":
                    (batch,) = pa.ipc.open_stream(file)
                    yield dict(zip(batch.schema.names, batch.columns, strict=True))
                summaries.append(json.loads(file.read()))


def _entry_of(rows: Rows) -> Entry:
    def write(stem: Path) -> None:
        # Parts differ in their columns, so each is a stream of its own.
        with stem.with_suffix(".parts").open("wb") as file:
            for part in rows.parts():
                batch = pa.record_batch(part)
                file.write(b"+")
                with pa.ipc.new_stream(file, batch.schema, options=COMPRESSED) as writer:
                    writer.write_batch(batch)
            file.write(b"." + json.dumps(rows.summary()).encode())

    return Entry("parts", [TABLE_VERSION, INDEX_VERSION, rows.key], (".parts",), write)


def with_digest(manifest: Shard, file: Path) -> Shard:
    with reading(file), file.open("rb") as content:
        return manifest._replace(digest=size_and_digest(content)[1])


def size_and_digest(file: BinaryIO) -> tuple[int, str]:
    value = xxhash.xxh3_64()
    size = 0
    while block := file.read(_BLOCK_BYTES):
        value.update(block)
        size += len(block)
    return size, value.hexdigest()


def known_clip(offset: int, check: int, source: bytes | str | None) -> KnownClip:
    """`source` is the clip's bytes or its local location, if it is to be measured."""

    def measure(opened: Sound | Matrix) -> tuple[int, ...]:
        return *header_of(opened), opened.known_count() if isinstance(opened, Sound) else 0

    lengths: tuple[int, ...] = ()
    # What is wrong with a clip is reported when its row is read.
    with contextlib.suppress(DataError):
        if isinstance(source, bytes):
            lengths = Locator([""]).read_bytes(source, measure)
        elif source:
            lengths = Locator([""]).read(source, measure)
    return KnownClip(offset, check, *lengths)
