"""Opens a batch's next files on threads when opening is slow, as it is on a network file system.

The threads only open and read. Rows are still decoded one after another, so a batch cannot depend on the threads.
"""

import contextlib
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar

from speech_datamodule.storage.blob import Blob
from speech_datamodule.util.errors import RowError

# A key that identifies a file or a slice of one, and a function that opens it.
Opening = tuple[Hashable, Callable[[], Blob]]

_SLOW_SECONDS, _SLOW_OPENS_IN_A_ROW = 0.001, 2
# After this many batches, opens are timed again.
_BATCHES_AHEAD = 32
_THREADS, _MOST_OPEN = 16, 32
_MOST_BYTES_READ_AHEAD = 1 << 21

_current: "ContextVar[_Batch | None]" = ContextVar("batch", default=None)


class OpeningAhead:
    """Remembers from one batch to the next whether the storage is slow."""

    def __init__(self) -> None:
        self.slow_opens, self.batches_left = 0, 0

    @contextlib.contextmanager
    def batch(self, openings: Iterator[Opening]) -> Iterator[None]:
        """`openings` are those that the block is expected to ask for, in order."""
        self.batches_left = max(self.batches_left - 1, 0)
        token = _current.set(batch := _Batch(self, openings))
        try:
            yield
        finally:
            _current.reset(token)
            batch.close()


def opened(opening: Opening) -> Blob:
    return batch.take(*opening) if (batch := _current.get()) else opening[1]()


class _Batch:
    def __init__(self, storage: OpeningAhead, openings: Iterator[Opening]) -> None:
        self._storage, self._openings, self._asked = storage, openings, set[Hashable]()
        self._pool: ThreadPoolExecutor | None = None
        self._waiting: dict[Hashable, deque[Future[Blob]]] = defaultdict(deque)

    def take(self, key: Hashable, open_now: Callable[[], Blob]) -> Blob:
        storage = self._storage
        if storage.batches_left and not self._pool:
            self._pool = ThreadPoolExecutor(_THREADS)
            self._start(_MOST_OPEN)
        if waiting := self._waiting.get(key):
            self._start(1)
            # Opening it again gives the same error in its usual place, with the usual retries.
            with contextlib.suppress(OSError, RowError):
                return waiting.popleft().result()
        start, blob = time.perf_counter(), open_now()
        storage.slow_opens = (storage.slow_opens + 1) * (time.perf_counter() - start > _SLOW_SECONDS)
        if not self._pool:
            self._asked.add(key)
            storage.batches_left = _BATCHES_AHEAD * (storage.slow_opens >= _SLOW_OPENS_IN_A_ROW)
        return blob

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        for future in itertools.chain(*self._waiting.values()):
            if not future.cancelled() and not future.exception():
                future.result().__exit__()

    def _start(self, count: int) -> None:
        assert self._pool
        for key, open_now in itertools.islice((one for one in self._openings if one[0] not in self._asked), count):
            self._waiting[key].append(self._pool.submit(_open_and_read, open_now))


def _open_and_read(open_now: Callable[[], Blob]) -> Blob:
    """Reading a small file brings it into the system's cache."""
    blob = open_now()
    if blob.size <= _MOST_BYTES_READ_AHEAD:
        with contextlib.suppress(OSError, RowError):
            blob.bytes_at(0, blob.size)
    return blob
