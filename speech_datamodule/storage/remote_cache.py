"""Keeps fetched bytes on the local disk, within a budget."""

import contextlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from speech_datamodule.cache import atomic

# The cache is kept in folders of about this size, so that making room never lists much of it.
_FOLDER_BYTES = 1 << 26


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
