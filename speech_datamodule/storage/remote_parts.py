"""The parts of remote files that have been fetched: in memory while a file is open, and on the local disk."""

import contextlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from speech_datamodule.storage.blob import Blob, MemoryBlob
from speech_datamodule.util.cache import atomic

# A request takes as long as transferring many kilobytes, so the first one fetches more than was asked for.
_HEAD_BYTES = 1 << 12

Retried = Callable[[Callable[[], bytes]], bytes]

# The cache is kept in folders of about this size, so that making room never lists much of it.
_FOLDER_BYTES = 1 << 26


class RangedBlob(Blob):
    """`fetch` takes an offset and a size. Each request has its own retries, since a row may take many."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, retried: Retried, place: list[Any]) -> None:
        self._fetch, self.size, self._retried = fetch, size, retried
        self.head = fetch(0, min(_HEAD_BYTES, size)) if size else b""
        self.version = [*place, size, zlib.crc32(self.head)]

    def read_into(self, offset: int, values: np.ndarray) -> None:
        content = self.head[offset : offset + values.nbytes]
        if len(content) < values.nbytes:
            content = self._retried(lambda: self._fetch(offset, values.nbytes))
        MemoryBlob(content).read_into(0, values)


def cached_bytes(cache_folder: Path, budget: int, name: str, fetch: Callable[[], bytes]) -> bytes:
    """Returns the entry whose name is this hexadecimal digest. A missing or damaged one is fetched again."""
    folders = max(1, budget // _FOLDER_BYTES)
    path = cache_folder / str(folders) / str(int(name, 16) % folders) / name
    with contextlib.suppress(OSError):
        kept = path.read_bytes()
        if kept[:4] == zlib.crc32(kept[4:]).to_bytes(4, "big") and len(kept) > 4:
            os.utime(path)
            return kept[4:]
    content = fetch()
    # A full disk costs only speed.
    with contextlib.suppress(OSError):
        _keep(path, zlib.crc32(content).to_bytes(4, "big") + content, budget // folders)
    return content


def _keep(path: Path, content: bytes, budget: int) -> None:
    """Writes a cache entry, after making room by removing the least recently used ones."""
    if len(content) > budget:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path.parent}.lock"):
        entries = sorted((entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(path.parent))
        excess = sum(size for _, size, _ in entries) + len(content) - budget
        for _, size, oldest in entries:
            if excess > 0:
                os.unlink(oldest)
                excess -= size
        with atomic(path) as partial:
            partial.write_bytes(content)
