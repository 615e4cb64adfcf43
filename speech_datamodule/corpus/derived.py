"""Works out some numbers for each row once, in pieces, and caches them as a memory-mapped array."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.plan.orders import Lazy
from speech_datamodule.util.cache import Cache, despite_deletion, digest
from speech_datamodule.util.job import Job, Receipts
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import progress

Rows = range | np.ndarray
# Takes some pieces, and yields an array of (rows, width) for each in turn. It may work ahead, on threads or processes.
Compute = Callable[[Sequence[Any]], Iterator[np.ndarray]]

# Reading a header mostly waits for storage, so it pays to have more threads than cores.
READING_THREADS = 16
ROWS_PER_TASK = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class DerivedColumn:
    """`width` numbers for each of `rows`. A pass that is killed goes on from its last finished piece.

    `key` must stand for the rows and for all that `compute` depends on. With None, nothing is cached. `beside` has
    the entry's further files by suffix, each of which is made from the finished column.
    """

    cache: Cache
    kind: str
    key: Any
    rows: Rows
    dtype: str
    width: int
    piece_size: int
    compute: Compute
    beside: Mapping[str, Callable[[np.ndarray], bytes]] = dataclasses.field(default_factory=dict)

    def load(self) -> np.ndarray:
        if self.key is None:
            return np.frombuffer(b"".join(self._pieces(range(self._piece_count))), self.dtype).reshape(-1, self.width)
        return despite_deletion(lambda: np.asarray(np.load(self.files()[0], mmap_mode="r")))

    def files(self) -> list[Path]:
        """Returns the column's .npy file and those `beside` it. If they are not cached, this process makes them."""

        def write(stem: Path) -> None:
            path = stem.with_suffix(".npy")
            layout = {"descr": self.dtype, "fortran_order": False, "shape": (len(self.rows), self.width)}
            with path.open("wb") as file:
                np.lib.format.write_array_header_1_0(file, layout)
                file.writelines(Job().spread(self._piece_count, self._pieces, self._receipts))
            for suffix, make in self.beside.items():
                stem.with_suffix(suffix).write_bytes(make(np.load(path, mmap_mode="r")))
            self._receipts.remove()

        return self.cache.files(self.kind, self._whole_key, [".npy", *self.beside], write)

    def fill_together(self, job: Job) -> None:
        """Fills each rank's cache. The ranks complete the receipts first, so none waits for another under a lock."""
        cached = self.cache.find(self.kind, self._whole_key, ".npy", *self.beside)
        are_warm = job.gather(cached is not None)
        if all(are_warm):
            return
        keeps = job.rank in job.firsts_in(self.cache.folder) and cached is None
        receipts = self._receipts if keeps else None
        with job.together():
            if any(are_warm):
                self._copy(cached, are_warm.index(True), receipts, job)
            else:
                deque(job.spread(self._piece_count, self._pieces, receipts), maxlen=0)
            if keeps:
                self.files()

    @property
    def _whole_key(self) -> list[Any]:
        return [self.key, self.dtype, self.width]

    @property
    def _receipts(self) -> Receipts:
        return Receipts(self.cache.folder / f"{self.kind}-{digest([self._whole_key, self.piece_size])}.receipts")

    @property
    def _piece_count(self) -> int:
        return len(range(0, len(self.rows), self.piece_size))

    def _places(self, piece: int) -> slice:
        return slice(piece * self.piece_size, (piece + 1) * self.piece_size)

    def _pieces(self, numbers: range) -> Generator[bytes, None, None]:
        for values in self.compute(Lazy(numbers, lambda number: self.rows[self._places(number)])):
            yield values.astype(self.dtype, copy=False).tobytes()

    def _copy(self, cached: Path | None, source: int, receipts: Receipts | None, job: Job) -> None:
        values = np.load(cached, mmap_mode="r") if cached and job.rank == source else np.zeros(0)
        if receipts:
            receipts.remove()
        for number in range(self._piece_count):
            result = job.broadcast(values[self._places(number)].tobytes(), source)
            if receipts:
                receipts.add(number, result)


def on_threads(read: Callable[[int], Sequence[float]], description: str) -> Compute:
    """For a function of one row that mostly waits for storage."""

    def tasks_of(piece: Rows) -> list[Rows]:
        return [piece[first : first + ROWS_PER_TASK] for first in range(0, len(piece), ROWS_PER_TASK)]

    def read_some(rows: Rows) -> np.ndarray:
        return np.array(list(map(read, np.asarray(rows).tolist())))

    def compute(pieces: Sequence[Rows]) -> Iterator[np.ndarray]:
        parts = map_in_order(read_some, itertools.chain.from_iterable(map(tasks_of, pieces)), READING_THREADS)
        for piece in progress(pieces, description):
            yield np.concatenate([next(parts) for _ in tasks_of(piece)])

    return compute
