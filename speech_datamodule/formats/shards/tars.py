"""Indexes a tar in one pass: where each member is, the content of those that are text, and the length of each sound."""

import contextlib
import io
import os
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import xxhash

from speech_datamodule.formats.shards.store import COMPRESSED, INDEX_VERSION, Entry, ShardStore, known_clip
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.storage.shards import KnownClip, Shard, check_of
from speech_datamodule.table.clip_columns import clips_cell, shards_cell
from speech_datamodule.table.facts import CLIPS, SHARDS
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.limits import MAX_LINE_BYTES
from speech_datamodule.util.parallel import in_batches

JSON_KINDS = ("json", "jsn")
TEXT_KINDS = ("txt", "text", "transcript", "spk", "cls", "cls2", "index", "inx", "id", *JSON_KINDS)
# Indexing mostly waits for storage.
_THREADS = 16
_MOST_BYTES_HELD = 1 << 24
_BATCH_MEMBERS = 1024
_SCHEMA = pa.schema(
    {"name": pa.large_binary(), "size": pa.int64(), "content": pa.large_binary()}
    | dict.fromkeys(KnownClip._fields, pa.int64())
)


class Member(NamedTuple):
    name: str
    size: int
    # None unless it is named as text, and is within the limit of a line.
    content: bytes | None
    clip: KnownClip

    def text(self) -> str:
        if self.content is None:
            raise ValueError(f"it is longer than the limit of {MAX_LINE_BYTES:,} bytes")
        return self.content.decode("utf-8-sig")


class TarIndex:
    def __init__(self, store: ShardStore, shard: Shard, entry: Entry | None = None) -> None:
        with pa.OSFile(str(store.files(entry or tar_entry(store, shard))[0])) as file:
            reader = pa.ipc.open_stream(file)
            columns = reader.read_all().to_pydict().values()
        self.members = [
            Member(name.decode(errors="surrogateescape"), size, content, KnownClip(*clip))
            for name, size, content, *clip in zip(*columns, strict=True)
        ]
        self.shard = shard._replace(digest=_digest(self.members)) if shard.kind == "tar" else shard
        self._cells: dict[Shard | None, str] = {}

    def location(self, member: Member) -> str:
        return f"{self.shard.name or self.shard.where}:{member.clip.offset}:{member.size}"

    def cells(self, members: Iterable[Member], manifest: Shard | None = None) -> dict[str, str]:
        """Returns what describes a row that names those members."""
        if manifest not in self._cells:
            self._cells[manifest] = shards_cell([self.shard, manifest] if manifest else [self.shard])
        return {SHARDS: self._cells[manifest], CLIPS: clips_cell((0, member.clip) for member in members)}


def _digest(members: list[Member]) -> str:
    """Published indexes hold it, so it must never change. It leaves out the lengths, which decoders give."""
    value = xxhash.xxh3_64()
    for member in members:
        value.update(f"{member.clip.offset} {member.size} {member.clip.check} ".encode())
    return value.hexdigest()


def index_tars(store: ShardStore, entries: Sequence[Entry]) -> None:
    store.fill(entries, threads=store.threads(_THREADS))


def tar_entry(store: ShardStore, shard: Shard) -> Entry:
    def write(stem: Path) -> None:
        write_members(stem, members_of(store, shard, stem.parent))

    return Entry("tar", [INDEX_VERSION, shard.where, shard.version], (".index",), write)


def write_members(stem: Path, members: Iterable[Member]) -> None:
    with pa.ipc.new_stream(str(stem.with_suffix(".index")), _SCHEMA, options=COMPRESSED) as writer:
        for some in in_batches(members, _BATCH_MEMBERS):
            rows = [(one.name.encode(errors="surrogateescape"), one.size, one.content, *one.clip) for one in some]
            writer.write_batch(pa.record_batch(list(map(list, zip(*rows, strict=True))), schema=_SCHEMA))


def members_of(store: ShardStore, shard: Shard, scratch: Path) -> Iterator[Member]:
    """Yields each file in the shard. Nothing is extracted, but a large one passes through `scratch`."""
    with store.streamed(shard) as stream:
        file = _Forward(stream)
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:  # type: ignore[call-overload]
                while info := archive.next():
                    # tarfile would keep them all.
                    archive.members.clear()
                    if info.issparse():
                        raise tarfile.ReadError(f"{info.name} is stored as a sparse file")
                    if info.isfile():
                        yield _member(file, info, scratch)
            # tarfile does not notice a tar that is cut off between two members.
            if file.last != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
        except tarfile.TarError as error:
            raise ManifestError(
                f"{shard.where} is not a whole, uncompressed tar ({error}). Copy it again, or gunzip it."
            ) from error


def _member(file: "_Forward", info: tarfile.TarInfo, scratch: Path) -> Member:
    name, offset, size = info.name, info.offset_data, info.size
    header = file.last
    is_text = os.path.splitext(name)[1][1:].lower() in TEXT_KINDS and size <= MAX_LINE_BYTES
    is_measured = is_named_as_sound(name) or name.lower().endswith(".npy")
    content = file.read(min(size, _MOST_BYTES_HELD))
    whole = xxhash.xxh3_64(content)
    source: bytes | str = content
    with contextlib.ExitStack() as stack:
        if size > len(content):
            copy = stack.enter_context(
                tempfile.NamedTemporaryFile(
                    dir=scratch,
                )
            )
            source = copy.name
            copy.write(content)
            while block := file.read(min(size - copy.tell(), _MOST_BYTES_HELD)):
                whole.update(block)
                copy.write(block)
            copy.flush()
        check = check_of(header, content, size, whole.intdigest())
        return Member(
            name, size, content if is_text else None, known_clip(offset, check, source if is_measured else None)
        )


class _Forward:
    """Lets tarfile seek ahead in a stream. It reads each header on its own, so `last` is then that header."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = 0
        self.last = b""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        if offset < self._position:
            raise tarfile.ReadError("a member has a negative size")
        while self._position < offset and self.read(min(offset - self._position, _MOST_BYTES_HELD)):
            pass

    def read(self, size: int) -> bytes:
        self.last = self._file.read(size)
        self._position += len(self.last)
        return self.last
