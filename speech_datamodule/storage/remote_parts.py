"""Blobs of remote files: one that is fetched as it is read, and one that is read from the node's copy."""

import contextlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from speech_datamodule.storage.blob import Blob, FileBlob, MemoryBlob

# A request takes as long as transferring many kilobytes, so the first one fetches more than was asked for.
FIRST_BYTES = 1 << 12

Retried = Callable[[Callable[[], bytes]], bytes]


class RangedBlob(Blob):
    """`fetch` takes an offset and a size. Each request has its own retries, since a row may take many."""

    def __init__(
        self, head: bytes, size: int, fetch: Callable[[int, int], bytes], retried: Retried, place: list[Any]
    ) -> None:
        self.head = head
        self.size = size
        self._fetch = fetch
        self._retried = retried
        self.version = [*place, size, zlib.crc32(self.head)]

    def read_into(self, offset: int, values: np.ndarray) -> None:
        content = self.head[offset : offset + values.nbytes]
        if len(content) < values.nbytes:
            content = self._retried(lambda: self._fetch(offset, values.nbytes))
        MemoryBlob(content).read_into(0, values)


class KeptBlob(FileBlob):
    """A copy may be deleted and fetched again, so it is known by `place`, and not by its own name and times."""

    def __init__(self, copy: Path, offset: int, size: int | None, place: list[Any]) -> None:
        super().__init__(str(copy), offset, size)
        self.file_size_and_time = self.file_size_and_time[0], 0
        self.version = [*place, self.size]

    def discard_copy(self) -> None:
        """For a copy that is unlike its index. It may be the copy that is damaged, and not the file that changed."""
        with contextlib.suppress(OSError):
            os.unlink(self.path)

    def for_decoder(self) -> bytes | BinaryIO:
        return self.as_file()
