"""Gives a location to the audio in a Parquet or Arrow file: in that file if it lies there whole, or else in a copy."""

import mmap
from collections import deque
from typing import BinaryIO

import xxhash

from speech_datamodule.formats.shards.store import known_clip
from speech_datamodule.storage.shards import BYTES_BEFORE, KnownClip, check_of

# Stands for the path of the copy in the cache, so that an index can be sent to another cache.
COPY = "\0copy"
# A Parquet value follows its length, and an Arrow value its neighbour.
_GAPS = (4, 0)
# A page's header and levels are shorter than this.
_NEAR_BYTES = 1 << 16
_MOST_COLUMNS = 8


class Keeper:
    """`content` is that of the file at `where`, if it is to be searched. Rows with no bytes need no `copy`."""

    def __init__(self, copy: BinaryIO | None = None, where: str = "", content: mmap.mmap | None = None) -> None:
        self._copy = copy
        self._where = where
        self._content = content
        self._finder = _Finder(content) if content else None
        # The current row's clips, each with whether it is a copy, and the hashes of their bytes by location.
        self.clips: list[tuple[bool, KnownClip]] = []
        self.hashes: dict[str, str] = {}

    def place(self, value: bytes) -> str:
        offset = self._finder.find(value) if self._finder else None
        if offset is None:
            # Each further search would go through the whole file.
            self._finder = None
            return self.copy(value)
        assert self._content
        before = self._content[max(0, offset - BYTES_BEFORE) : offset]
        return self._noted(self._where, offset, before, value)

    def copy(self, value: bytes) -> str:
        assert self._copy
        offset = self._copy.tell()
        self._copy.write(value)
        return self._noted(COPY, offset, b"", value)

    def start_row(self) -> None:
        self.clips = []
        self.hashes = {}

    def release_pages(self) -> None:
        if self._content:
            self._content.madvise(mmap.MADV_DONTNEED)

    def _noted(self, path: str, offset: int, before: bytes, value: bytes) -> str:
        location = f"{path}:{offset}:{len(value)}"
        whole = xxhash.xxh3_64_intdigest(value)
        self.clips.append((path == COPY, known_clip(offset, check_of(before, value, len(value), whole), value)))
        self.hashes[location] = f"{whole:016x}"
        return location


class _Finder:
    """Finds values in their own file by their bytes, so it needs to know nothing of pages and encodings."""

    def __init__(self, content: mmap.mmap) -> None:
        self._content = content
        # Where the latest value of each column ended.
        self._ends: deque[int] = deque(maxlen=_MOST_COLUMNS)
        self._seen: dict[int, int] = {}

    def find(self, value: bytes) -> int | None:
        for end in self._ends:
            for gap in _GAPS:
                if self._content[end + gap : end + gap + len(value)] == value:
                    return self._found(value, end + gap, end)
        for end in self._ends:
            offset = self._content.find(value, end, end + _NEAR_BYTES + len(value))
            if offset >= 0:
                return self._found(value, offset, end)
        # A dictionary holds a repeated value once.
        offset = self._seen.get(xxhash.xxh3_128_intdigest(value), -1)
        if offset >= 0:
            return offset
        for start in (*list(self._ends)[:1], 0):
            offset = self._content.find(value, start)
            if offset >= 0:
                return self._found(value, offset, None)
        return None

    def _found(self, value: bytes, offset: int, end: int | None) -> int:
        if end is not None:
            self._ends.remove(end)
        self._ends.appendleft(offset + len(value))
        self._seen[xxhash.xxh3_128_intdigest(value)] = offset
        return offset
