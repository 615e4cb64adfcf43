"""What a table knows of the shards that its audio is in: each clip's length, and a check of its bytes.

A response does not say which version of a file it is from. So a remote clip is fetched together with the bytes just
before it, which in a tar are its header, and is compared with what the shard held when it was indexed.
"""

import bisect
import functools
import json
import os
import tarfile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from speech_datamodule.storage.blob import Blob, KeptFile
from speech_datamodule.storage.sources import Header
from speech_datamodule.util.errors import ChangedError, RowError
from speech_datamodule.util.urls import is_url

# For a clip that is read in part, a check covers this much before it and of its start. One request brings both.
BYTES_BEFORE = tarfile.BLOCKSIZE
BYTES_CHECKED = 3584
# A clip's place is its shard's number, and then this many bits of its offset.
OFFSET_BITS = 43
SIZE_BYTES = 8
_START_BITS = (1 << 32) - 1


class Shard(NamedTuple):
    """A file that holds many rows' audio."""

    # Its absolute path or its URL.
    where: str
    size: int
    # It changes whenever the file does, but may also change when the file is copied.
    version: str
    # "samples" is a tar that is known only by its maker's index, and "copy" is audio that was unpacked into the cache.
    # A "manifest" holds no audio, but the rest of the rows of some tars.
    kind: Literal["tar", "table", "samples", "copy", "manifest"] = "tar"
    # A hash that stays the same when the file is copied. It is empty if the file has not been read.
    digest: str = ""
    # What the table's cells call it, if that is not `where`.
    name: str = ""


class KnownClip(NamedTuple):
    """The lengths are 0 where they are not known."""

    offset: int
    check: int
    length: int = 0
    width: int = 0
    sample_rate: int = 0
    # `length` is what a header states, and this is what decoding gives.
    samples: int = 0

    @property
    def header(self) -> Header:
        return Header(self.length, self.width, self.sample_rate)


def check_of(before: bytes, start: bytes, size: int, whole: int) -> int:
    """Joins a hash of the clip's start and `whole`, the XXH3 of all of it. Published indexes hold the result."""
    return (whole >> 33 << 32) | (xxhash.xxh3_64_intdigest(before + start[:BYTES_CHECKED], size) & _START_BITS)


class ShardMap:
    """A cached file of `KnownClip`s: a row of int64 for each field, sorted by place, and then the shards as JSON."""

    def __init__(self, path: Path, may_lack_copies: bool = False) -> None:
        """A table from another machine may name a copy that is not here."""
        self._file = KeptFile(path)
        content = self._file.content
        self.shards: list[Shard] = []
        end = 0
        if content.size:
            size = int.from_bytes(content[-SIZE_BYTES:].to_pybytes(), "little")
            end = content.size - SIZE_BYTES - size
            self.shards = [Shard(*fields) for fields in json.loads(content.slice(end, size).to_pybytes())]
        self._clips = np.frombuffer(content[:end], "<i8").reshape(len(KnownClip._fields), -1)
        # Each shard's number, by every path that a cell may have for it.
        self.numbers = {path: n for n, shard in enumerate(self.shards) for path in (shard.name, shard.where) if path}
        self._of_samples = {path for path, n in self.numbers.items() if self.shards[n].kind == "samples"}
        # A local file's size and time are compared instead, whenever it is opened.
        self.checked = {path for path, n in self.numbers.items() if is_url(self.shards[n].where)} - self._of_samples
        copies = [Path(shard.where) for shard in self.shards if shard.kind == "copy"]
        self.copies = {str(copy): KeptFile(copy) for copy in copies if not may_lack_copies or copy.exists()}

    def __reduce__(self) -> tuple[Any, ...]:
        self.put_back()
        return ShardMap, (self._file.path, True)

    def put_back(self) -> None:
        for file in (self._file, *self.copies.values()):
            file.put_back()

    @property
    def has_lengths(self) -> bool:
        return bool(self._clips[2].any())

    def clip(self, path: str, offset: int) -> KnownClip | None:
        if path not in self.numbers:
            return None
        place = (self.numbers[path] << OFFSET_BITS) + offset
        index = bisect.bisect_left(self._places, place)
        if index == len(self._places) or self._places[index] != place:
            return None
        return KnownClip(offset, *self._clips[1:, index].tolist())

    def headers(self, numbers: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Returns the fields of each clip's `Header`, or zeros. A shard that is not known has the number -1."""
        places = (numbers.astype(np.int64) << OFFSET_BITS) + offsets
        indices = np.searchsorted(self._clips[0], places).clip(max=self._clips.shape[1] - 1)
        is_found = (self._clips[0, indices] == places) & (numbers >= 0)
        return self._clips[2:5, indices].T * is_found[:, None]

    def sample(self, path: str, offset: int) -> KnownClip | None:
        """Returns the clip if its location covers a whole sample of a tar, as its maker's index gave it."""
        return self.clip(path, offset) if path in self._of_samples else None

    @functools.cached_property
    def _places(self) -> memoryview:
        """Every row is looked up, and NumPy's own search for one value is slow."""
        return self._clips[0].data


def require_unchanged(with_before: Blob, before: int, clip: KnownClip | None, *, partly: bool) -> None:
    if clip is None:
        return
    content = with_before.up_to(0, before + BYTES_CHECKED if partly else with_before.size)
    whole = xxhash.xxh3_64_intdigest(memoryview(content)[before:])
    found = check_of(content[:before], content[before : before + BYTES_CHECKED], with_before.size - before, whole)
    if (found ^ clip.check) & (_START_BITS if partly else -1):
        raise ChangedError(
            "the file has changed since it was indexed, so its rows may have moved. Start again, and it will be read "
            "as it now is. If the split is a saved table of read_manifest, first save that again from the shards"
        )


def is_sample(blob: Blob) -> bool:
    """Whether the bytes are some members of a tar, with their headers."""
    return blob.head[257:262] == b"ustar"


def first_member(sample: Blob, clip: KnownClip | None) -> tuple[int, int]:
    """Returns the member's offset and size. The check of such a clip is of its name, which its manifest gave."""
    member = None
    try:
        with tarfile.open(fileobj=sample.as_file(), mode="r:") as archive:
            member = archive.next()
    except tarfile.TarError as error:
        if clip is None:
            raise RowError(f"its tar header is damaged ({error}). Copy the tar again") from error
    if sample.failure:
        raise sample.failure
    if member is None or (clip and clip.check != name_check(os.path.splitext(member.name)[0])):
        raise ChangedError(
            "the tar does not have this row where its .idx file says. Remove the .idx or make it anew, and start again"
        )
    sample.require(member.offset_data + member.size)
    return member.offset_data, member.size


def name_check(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="backslashreplace")) >> 24
