"""Reads the audio headers of a table's rows once, in one process or across a job, and caches them."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.storage.known_files import Watch, packed
from speech_datamodule.util.cache import Cache, despite_deletion, digest
from speech_datamodule.util.job import Job, Receipts, rows_per_piece
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import progress

# Reading a header mostly waits for storage, so it pays to have more threads than cores.
HEADER_THREADS, HEADERS_PER_TASK = 16, 64
_NUMBER = np.dtype("<i8")
_HEADER_FIELDS = 3
_FIELDS = _HEADER_FIELDS + 2
_SUFFIXES = (".npy", ".seen")


class Headers:
    """`read` returns the three numbers of the row at an index and its file's sighting, or zeros for a bad row."""

    def __init__(
        self, read: Callable[[int], tuple[int, ...]], indices: np.ndarray, cache: Cache, key: Any, description: str
    ) -> None:
        self._read, self._indices, self._cache, self._key, self._description = read, indices, cache, key, description
        self._piece_size = rows_per_piece(len(indices), HEADERS_PER_TASK)
        self._piece_count = -(-len(indices) // self._piece_size)
        self._receipts = Receipts(cache.folder / f"headers-{digest([key, self._piece_size])}.receipts")

    def load(self) -> tuple[np.ndarray, Watch]:
        """Returns three numbers for each index. An unreadable row is all zeros, and is tried again at every start."""

        def opened() -> tuple[np.ndarray, Watch]:
            path, seen = self._files()
            # Mapped, so that a node's ranks share it. Writes to it stay in this process.
            return np.asarray(np.load(path, mmap_mode="c")), Watch(seen, "lengths")

        headers, watch = despite_deletion(opened)
        if len(failed := np.flatnonzero(~headers.any(axis=1))):
            again = b"".join(self._pieces(self._indices[failed], range(-(-len(failed) // self._piece_size))))
            headers[failed] = np.frombuffer(again, _NUMBER).reshape(-1, _FIELDS)
        return headers[:, :_HEADER_FIELDS], watch

    def read_together(self, job: Job) -> None:
        """Fills each rank's cache.

        The ranks complete the receipts first, so that none waits for another under a lock.
        """
        cached = self._cache.find("headers", self._key, *_SUFFIXES)
        are_warm = job.gather(cached is not None)
        if all(are_warm):
            return
        keeps = job.rank in job.firsts_in(self._cache.folder) and cached is None
        receipts = self._receipts if keeps else None
        with job.together():
            if any(are_warm):
                self._copy(cached, are_warm.index(True), receipts, job)
            else:
                deque(job.spread(self._piece_count, functools.partial(self._pieces, self._indices), receipts), maxlen=0)
            if keeps:
                self._files()

    def _copy(self, cached: Path | None, source: int, receipts: Receipts | None, job: Job) -> None:
        headers = np.load(cached, mmap_mode="r") if cached and job.rank == source else np.zeros(0)
        if receipts:
            receipts.remove()
        for number in range(self._piece_count):
            piece = headers[number * self._piece_size : (number + 1) * self._piece_size]
            result = job.broadcast(piece.astype(_NUMBER).tobytes(), source)
            if receipts:
                receipts.add(number, result)

    def _files(self) -> list[Path]:
        def write(stem: Path) -> None:
            path, seen = map(stem.with_suffix, _SUFFIXES)
            work = functools.partial(self._pieces, self._indices)
            layout = {"descr": _NUMBER.str, "fortran_order": False, "shape": (len(self._indices), _FIELDS)}
            with path.open("wb") as file:
                np.lib.format.write_array_header_1_0(file, layout)
                file.writelines(Job().spread(self._piece_count, work, self._receipts))
            seen.write_bytes(packed(np.load(path, mmap_mode="r")[:, _HEADER_FIELDS:]))
            self._receipts.remove()

        return self._cache.files("headers", self._key, _SUFFIXES, write)

    def _pieces(self, indices: np.ndarray, numbers: range) -> Generator[bytes, None, None]:
        def tasks_of(number: int) -> list[np.ndarray]:
            piece = indices[number * self._piece_size : (number + 1) * self._piece_size]
            return [piece[first : first + HEADERS_PER_TASK] for first in range(0, len(piece), HEADERS_PER_TASK)]

        def read_some(some: np.ndarray) -> bytes:
            return np.array(list(map(self._read, some.tolist())), _NUMBER).tobytes()

        parts = map_in_order(read_some, itertools.chain.from_iterable(map(tasks_of, numbers)), HEADER_THREADS)
        for _ in progress(numbers, self._description):
            # Only the very last piece can be short.
            yield b"".join(itertools.islice(parts, self._piece_size // HEADERS_PER_TASK))
