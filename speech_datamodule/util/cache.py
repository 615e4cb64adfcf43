"""Cached files. Each is made once, under a lock, and is checked to be complete before it is read."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import platformdirs
import xxhash
from filelock import FileLock

from speech_datamodule.util.errors import CacheError, DataError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import log

Result = TypeVar("Result")

# Part of every name. Raise it when the checksums are made another way, or older entries would look damaged.
_LAYOUT_VERSION = 3
_HASH_WHOLE_BELOW_BYTES = 1 << 22
# For a larger entry, such as a corpus's embedded audio, only the size and this many leading bytes are checked.
_MOST_CHECKED_BYTES = 1 << 32
_BLOCK_BYTES, _PIECE_BYTES, _THREADS = 1 << 24, 1 << 18, 4
_MOST_DELETIONS = 3


def digest(value: Any) -> str:
    """Returns a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def checksum(numbers: np.ndarray, dtype: str = "<i8") -> str:
    value = 0
    for start in range(0, len(numbers), _PIECE_BYTES):
        value = zlib.crc32(np.ascontiguousarray(numbers[start : start + _PIECE_BYTES], dtype).data, value)
    return f"{value:08x}"


def file_version(path: Path) -> str:
    """Returns a value that changes whenever the file does.

    A small file can be rewritten within one tick of the file system's clock, so its content is hashed.
    """
    status = path.stat()
    if status.st_size < _HASH_WHOLE_BELOW_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return digest([str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}. Check the folder and its free space.") from error


def put_back(path: Path, content: Any) -> None:
    """Restores a deleted cache file from our memory map of it, so that a new process can open it."""
    if not path.exists():
        write_whole(path, content)


def despite_deletion(work: Callable[[], Result]) -> Result:
    """Repeats `work` if a cached file vanishes under it, since the cache may be deleted at any moment."""
    for _ in range(_MOST_DELETIONS):
        with contextlib.suppress(FileNotFoundError):
            return work()
    return work()


@contextlib.contextmanager
def needing(*paths: Path) -> Iterator[None]:
    """Raises FileNotFoundError if one of the paths is gone after the block, whatever the block made of that."""
    try:
        yield
    finally:
        for path in paths:
            path.stat()


def discard(entry: Path) -> None:
    """Has the next process that asks for an entry make it again. Those that have it open are not disturbed."""
    with contextlib.suppress(OSError):
        entry.with_suffix(".sum").unlink()


def _checksum(path: Path) -> bytes:
    """Returns the file's size and the XXH3 of each block. Blocks are read in parallel."""
    size = path.stat().st_size

    def of_block(start: int) -> str:
        value, piece = xxhash.xxh3_64(), memoryview(bytearray(min(_PIECE_BYTES, size)))
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while file.tell() < start + _BLOCK_BYTES and (count := file.readinto(piece)):
                value.update(piece[:count])
        return value.hexdigest()

    starts = range(0, min(size, _MOST_CHECKED_BYTES), _BLOCK_BYTES)
    return " ".join([str(size), *map_in_order(of_block, starts, _THREADS if len(starts) > 1 else 1)]).encode()


@contextlib.contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """Each writer has a folder of its own, since two can be at work once their lock has been deleted."""
    # Remove whatever a killed writer left.
    shutil.rmtree(folder, ignore_errors=True)
    scratch = folder / uuid.uuid4().hex
    scratch.mkdir(parents=True)
    try:
        with needing(scratch):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.rmdir()


class Cache:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder or platformdirs.user_cache_path("speech_datamodule")

    def file(self, kind: str, key: Any, suffix: str, write: Callable[[Path], object]) -> Path:
        return self.files(kind, key, [suffix], lambda stem: write(Path(f"{stem}{suffix}")))[0]

    def files(self, kind: str, key: Any, suffixes: Sequence[str], write: Callable[[Path], object]) -> list[Path]:
        """Returns the entry for `key`. The first process to find it absent or damaged calls `write`; others wait.

        `write` is given a stem, and makes one file for each suffix.
        """
        name, paths, sums = self._entry(kind, key, suffixes)

        def make() -> None:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / f"{name}.lock"):
                if self._are_whole(paths, sums):
                    return
                if paths[0].exists() and sums.exists():
                    log.warning("The cached file %s is damaged, and will be made again.", paths[0])
                with _scratch_in(self.folder / f".{name}.partial") as scratch:
                    write(scratch / "entry")
                    made = [scratch / f"entry{suffix}" for suffix in suffixes]
                    checksums = b" ".join(map(_checksum, made))
                    for partial, path in zip(made, paths, strict=True):
                        os.replace(partial, path)
                    sums.write_bytes(checksums)

        try:
            if not self._are_whole(paths, sums):
                despite_deletion(make)
        except OSError as error:
            raise CacheError(
                f"Cannot write {paths[0]}: {error}. Free some space, or set data.cache_dir to a writable folder."
            ) from error
        return paths

    def find(self, kind: str, key: Any, *suffixes: str) -> Path | None:
        """Returns the entry's first file, or None if it is absent or damaged. It neither writes nor waits."""
        _, paths, sums = self._entry(kind, key, suffixes)
        return paths[0] if self._are_whole(paths, sums) else None

    def paths(self, kind: str, key: Any, suffixes: Sequence[str]) -> list[Path]:
        return self._entry(kind, key, suffixes)[1]

    def has(self, kind: str, key: Any, suffixes: Sequence[str]) -> bool:
        """Whether the entry is whole. It is read only if it has been touched since it was last checked."""
        _, paths, sums = self._entry(kind, key, suffixes)
        try:
            sizes = sums.read_text().split()
            checked = sums.stat().st_mtime_ns
            statuses = [path.stat() for path in paths]
        except (OSError, ValueError):
            return False
        if all(str(status.st_size) in sizes and status.st_mtime_ns <= checked for status in statuses):
            return True
        if not self._are_whole(paths, sums):
            return False
        with contextlib.suppress(OSError):
            os.utime(sums)
        return True

    def value(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        """Like `file`, for a value that JSON can hold."""

        def write(path: Path) -> None:
            path.write_text(json.dumps(compute()))

        return despite_deletion(lambda: json.loads(self.file(kind, key, ".json", write).read_text()))

    def keep_latest(self, kind: str, suffix: str, count: int) -> None:
        """Deletes all but the `count` newest entries of a kind that has one file. Whoever needs one makes it again."""
        with contextlib.suppress(OSError):
            paths = sorted(self.folder.glob(f"{kind}-*{suffix}"), key=lambda path: path.stat().st_mtime_ns)
            for path in paths[:-count]:
                for ending in (".sum", ".lock", suffix):
                    path.with_suffix(ending).unlink(missing_ok=True)

    def _entry(self, kind: str, key: Any, suffixes: Sequence[str]) -> tuple[str, list[Path], Path]:
        """Returns the entry's name, its files, and the file that holds their checksums."""
        name = f"{kind}-{digest([_LAYOUT_VERSION, key])}"
        return name, [self.folder / f"{name}{suffix}" for suffix in suffixes], self.folder / f"{name}.sum"

    @staticmethod
    def _are_whole(paths: list[Path], sums: Path) -> bool:
        try:
            return sums.read_bytes() == b" ".join(map(_checksum, paths))
        except OSError:
            return False
