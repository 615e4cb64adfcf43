"""What a node keeps of remote files, within one budget: whole shards where they fit, and rows in the space left.

A run claims its shards' space when it starts. A claim is a file that lists them, and it holds for as long as a process
has a lock on it. So two runs never evict each other's shards, and fetching a shard needs no accounting.
"""

import contextlib
import fcntl
import json
import os
import shutil
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock

from speech_datamodule.storage.scratch import is_held, scratch_folder
from speech_datamodule.util.cache import atomic, digest
from speech_datamodule.util.errors import CacheError
from speech_datamodule.util.reporting import log

# Rows are kept in folders of about this size, so that making room never lists many of them.
_FOLDER_BYTES = 1 << 26
# A process that has tried this often to keep a shard reads its rows one by one instead.
_MOST_FETCHES = 3
# While all shards are claimed, a full cache of rows looks this often whether a run has ended.
_SECONDS_BETWEEN_LOOKS = 60


class Shard(NamedTuple):
    url: str
    version: str
    size: int

    @property
    def file_name(self) -> str:
        return f"{digest(self.url)}-{digest([self.version, self.size])}"


class RemoteCache:
    """A full disk, or a cache that is deleted, costs only speed."""

    def __init__(self, cache_folder: Path, budget: int) -> None:
        self._cache_folder = cache_folder
        self._budget = budget
        self._rows = cache_folder / "remote"
        self._row_folders = max(1, budget // _FOLDER_BYTES)
        self._shards = cache_folder / "remote-shards"
        self._claims = self._shards / "claims"
        # The name and size of each shard that this run keeps, by its URL.
        self._kept: dict[str, tuple[str, int]] = {}
        self._claim: Path | None = None
        self._release: Callable[[], object] | None = None
        self._fetches: Counter[str] = Counter()
        self._next_look = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_release": None}

    def keep(self, shards: Sequence[Shard]) -> None:
        """Keeps all of these whole, if they fit beside the shards that are in use, or else none."""
        wanted = {shard.url: (shard.file_name, shard.size) for shard in shards if shard.size}
        if wanted.items() <= self._kept.items():
            return
        self._kept = {url: entry for url, entry in self._kept.items() if wanted.get(url, entry) == entry}
        if sum(size for _, size in wanted.values()) <= self._budget:
            with contextlib.suppress(OSError):
                self._claim_space(self._kept | wanted)

    def drop(self, urls: Sequence[str]) -> None:
        """Gives up those shards and their space."""
        names = [self._kept[url][0] for url in urls if url in self._kept]
        if not names:
            return
        dropped = set(urls)
        self._kept = {url: entry for url, entry in self._kept.items() if url not in dropped}
        with contextlib.suppress(OSError):
            for name in names:
                (self._shards / name).unlink(missing_ok=True)
            self._claim_space(self._kept)

    def keeps(self, url: str) -> bool:
        """Whether the shard's rows are to be read from a copy, which may still have to be fetched."""
        return url in self._kept and (self._fetches[url] < _MOST_FETCHES or self.has_shard(url))

    def has_shard(self, url: str) -> bool:
        if url not in self._kept:
            return False
        name, size = self._kept[url]
        return _has_size(self._shards / name, size)

    def shard(self, url: str, fetch: Callable[[Callable[[bytes], object]], None]) -> Path | None:
        """Returns the node's copy, or None if it has none. `fetch` passes the file's blocks to a function."""
        if not self.keeps(url):
            return None
        name, size = self._kept[url]
        path = self._shards / name
        if _has_size(path, size):
            return path
        try:
            with contextlib.ExitStack() as stack:
                with _local():
                    if self._claim and not self._claim.exists():
                        self._claim_space(self._kept)
                    stack.enter_context(FileLock(self._shards / "locks" / name))
                if not _has_size(path, size) and self._fetches[url] < _MOST_FETCHES:
                    stack.callback(self._fetches.update, [url])
                    self._download(path, size, fetch)
        except CacheError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                log.warning("Cannot keep %s in %s (%s), so its rows are fetched one by one.", url, self._shards, error)
                self._fetches[url] = _MOST_FETCHES
        return path if _has_size(path, size) else None

    def _download(self, path: Path, size: int, fetch: Callable[[Callable[[bytes], object]], None]) -> None:
        with contextlib.ExitStack() as stack:
            with _local():
                partial = stack.enter_context(scratch_folder(self._cache_folder)) / "shard"
                if shutil.disk_usage(partial.parent).free < size:
                    raise CacheError("the disk is full")
                file = stack.enter_context(partial.open("wb", buffering=0))
            fetch(lambda block: _write(file, block))
            with _local():
                # Only its size is checked from now on.
                os.fsync(file.fileno())
                partial.replace(path)

    def _claim_space(self, kept: dict[str, tuple[str, int]]) -> None:
        self._claims.mkdir(parents=True, exist_ok=True)
        (self._shards / "locks").mkdir(exist_ok=True)
        with FileLock(self._shards / "locks" / "space"):
            self._hold(self._kept)
            claimed = self._claimed() | dict(kept.values())
            if sum(claimed.values()) > self._budget:
                return
            self._hold(kept)
            self._kept = kept
            before = self._taken_by_shards()
            self._evict(claimed, self._budget)
            for name, _ in kept.values():
                with contextlib.suppress(FileNotFoundError):
                    os.utime(self._shards / name)
        # Not under that lock, which a writer of rows may be waiting for.
        if self._taken_by_shards() > before:
            self._trim_rows()

    def _hold(self, kept: Mapping[str, tuple[str, int]]) -> None:
        """Replaces this run's claim. Runs that keep the same shards share one."""
        sizes = dict(kept.values())
        claim = self._claims / digest(sizes)
        if claim == self._claim and claim.exists():
            return
        if not claim.exists():
            with atomic(claim) as partial:
                partial.write_text(json.dumps(sizes))
        descriptor = os.open(claim, os.O_RDONLY)
        if self._release:
            self._release()
        self._release = weakref.finalize(self, os.close, descriptor)
        self._claim = claim
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    def _claimed(self) -> dict[str, int]:
        """Returns the size of each shard that a living run has claimed."""
        claimed = {}
        for claim in self._claims.iterdir():
            if is_held(claim):
                with contextlib.suppress(ValueError):
                    claimed.update(json.loads(claim.read_text()))
            else:
                claim.unlink(missing_ok=True)
        return claimed

    def _evict(self, claimed: Mapping[str, int], most: int) -> bool:
        """Removes outdated shards, and then the least recently used until all take `most` bytes or are claimed.

        The rows are left the rest of the budget. Returns whether any shard is still unclaimed.
        """
        in_use = {name.partition("-")[0] for name in claimed}
        others = [entry for entry in os.scandir(self._shards) if "-" in entry.name and entry.name not in claimed]
        others.sort(key=lambda entry: (entry.name.partition("-")[0] not in in_use, entry.stat().st_mtime))
        taken = sum(claimed.values()) + sum(entry.stat().st_size for entry in others)
        is_any_left = False
        for entry in others:
            if taken > most or entry.name.partition("-")[0] in in_use:
                taken -= entry.stat().st_size
                os.unlink(entry)
                (self._shards / "locks" / entry.name).unlink(missing_ok=True)
            else:
                is_any_left = True
        with atomic(self._shards / "taken") as partial:
            partial.write_text(str(taken))
        return is_any_left

    def _taken_by_shards(self) -> int:
        try:
            return int((self._shards / "taken").read_text())
        except (OSError, ValueError):
            return 0

    def has_row(self, name: str) -> bool:
        return self._row_path(name).exists()

    def row(self, name: str) -> tuple[str, bytes] | None:
        """Returns the version and the bytes that were kept under this hexadecimal digest, unless they are damaged."""
        path = self._row_path(name)
        with contextlib.suppress(OSError):
            kept = path.read_bytes()
            if kept[:4] == zlib.crc32(kept[4:]).to_bytes(4, "big") and len(kept) > 4:
                os.utime(path)
                version, _, content = kept[4:].partition(b"\0")
                return version.decode(errors="replace"), content
        return None

    def keep_row(self, name: str, version: str, content: bytes) -> None:
        entry = version.encode(errors="replace") + b"\0" + content
        with contextlib.suppress(OSError):
            self._keep_row(self._row_path(name), zlib.crc32(entry).to_bytes(4, "big") + entry)

    def _row_path(self, name: str) -> Path:
        return self._rows / f"{self._row_folders}/{int(name, 16) % self._row_folders}/{name}"

    def _keep_row(self, path: Path, content: bytes) -> None:
        if len(content) > self._budget // self._row_folders:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path.parent}.lock"):
            path.unlink(missing_ok=True)
            entries = _entries(path.parent)
            self._free_shards(sum(size for _, size, _ in entries) + len(content))
            room = self._row_folder_bytes() - len(content)
            if room >= 0:
                _trim(entries, room)
                with atomic(path) as partial:
                    partial.write_bytes(content)

    def _free_shards(self, folder_bytes: int) -> None:
        """Shards that no run uses give way to rows."""
        if time.monotonic() < self._next_look or folder_bytes <= self._row_folder_bytes() or not self._claims.exists():
            return
        with FileLock(self._shards / "locks" / "space"):
            if not self._evict(self._claimed(), self._budget - folder_bytes * self._row_folders):
                self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def _row_folder_bytes(self) -> int:
        return (self._budget - self._taken_by_shards()) // self._row_folders

    def _trim_rows(self) -> None:
        room = self._row_folder_bytes()
        for folder in self._rows.glob("*/*"):
            if folder.is_dir():
                with FileLock(f"{folder}.lock"):
                    # Rows that were kept under another budget are never found again.
                    _trim(_entries(folder), room if folder.parent.name == str(self._row_folders) else 0)


def _entries(folder: Path) -> list[tuple[float, int, str]]:
    return sorted((entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(folder))


def _trim(entries: Sequence[tuple[float, int, str]], most: int) -> None:
    """Removes the least recently used rows."""
    excess = sum(size for _, size, _ in entries) - most
    for _, size, oldest in entries:
        if excess > 0:
            os.unlink(oldest)
            excess -= size


def _has_size(path: Path, size: int) -> bool:
    try:
        return os.stat(path).st_size == size
    except OSError:
        return False


@contextlib.contextmanager
def _local() -> Iterator[None]:
    """Tells a failure of our disk from one of the remote storage, which is an OSError too."""
    try:
        yield
    except OSError as error:
        raise CacheError(error.strerror or str(error)) from error


def _write(file: BinaryIO, block: bytes) -> None:
    left = memoryview(block)
    with _local():
        while left:
            left = left[file.write(left) :]
