"""Gets a batch's files before its rows ask for them: remote ones always, and local ones when opening is slow.

Only bytes are fetched ahead. Rows are still decoded one after another, so a batch cannot depend on the timing.
A task may read any of a row's files, or none. So files come in groups, such as a column, and a group is fetched ahead
only while the rows turn out to read it.
"""

import contextlib
import itertools
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

from speech_datamodule.storage.blob import Blob
from speech_datamodule.util.errors import RowError

# A key that identifies a file or a slice of one and starts with its path, and a function that opens it.
Opening = tuple[tuple[Any, ...], Callable[[], Blob]]

SLOW_SECONDS = 0.001
_SLOW_OPENS_IN_A_ROW = 2
# After this many batches, opens are timed again.
_BATCHES_AHEAD = 32
_THREADS, _MOST_OPEN = 16, 32
_MOST_BYTES_READ_AHEAD = 1 << 21
# After a row has had to wait for a request of its own, this many batches load their rows on threads.
_BATCHES_ON_THREADS = 3
_LEAST_SHARE_READ = 0.9
MAIN_AUDIO = "audio"

_current: "ContextVar[_Batch | None]" = ContextVar("batch", default=None)


class Expected(NamedTuple):
    """A file that a row may read. `open` opens a local one. `request` starts to fetch a remote one, if it can."""

    key: Hashable
    open: Callable[[], Blob] | None = None
    request: Callable[[], Future[Any] | None] | None = None
    # Which of a relative path's folders it is looked for in.
    folder: int = 0


class ExpectedFiles(NamedTuple):
    """`of` yields a batch's files in those groups, or in all, each with its group. `name` tells batches apart."""

    name: Hashable
    of: Callable[[Container[Hashable] | None], Iterable[tuple[Hashable, Expected]]]


class OpeningAhead:
    """What a worker has learned of the storage and of the task, from one batch to the next."""

    def __init__(self, concurrency: int = 1) -> None:
        """With a `concurrency` above 1, the rows are known to be remote."""
        # The groups that were read, each with a folder. None until a batch has been slow.
        self.groups: set[tuple[Hashable, int]] | None = None
        self.slow_opens: dict[Hashable, int] = {}
        self.batches_ahead = 0
        # This counts down as each batch starts.
        self.batches_on_threads = 2 if concurrency > 1 else 0
        self.concurrency = concurrency
        self.is_remote = False
        # The next batch's name, the groups that its files were chosen by, and those files.
        self.following: tuple[Hashable, object, list[tuple[Hashable, Expected]]] = None, None, []
        # Their requests, and the process that made them.
        self.requests: dict[Hashable, Future[Any]] = {}
        self.process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpeningAhead, (self.concurrency,)

    @property
    def threads(self) -> int:
        """How many rows should be loaded at once."""
        return self.concurrency if self.batches_on_threads else 1

    @contextlib.contextmanager
    def batch(self, files: ExpectedFiles, following: ExpectedFiles) -> Iterator[None]:
        """`files` are those of the rows that the block loads, and `following` those of this worker's next batch."""
        self.batches_ahead = max(self.batches_ahead - 1, 0)
        self.batches_on_threads = max(self.batches_on_threads - 1, 0)
        batch = _Batch(self, files)
        token = _current.set(batch)
        try:
            if self.is_remote:
                batch.request_all(following)
            yield
            batch.learn()
        finally:
            _current.reset(token)
            batch.close()


def opened(opening: Opening) -> Blob:
    batch = _current.get()
    return batch.take(*opening) if batch else opening[1]()


def are_opens_quick() -> bool:
    """Whether this batch's files may be opened one after another, without `opened`."""
    batch = _current.get()
    return batch is None or batch.is_unhurried


def fetched(key: Hashable, fetch: Callable[[Future[Any] | None], bytes]) -> bytes:
    """Returns the remote bytes that a row reads. `fetch` is given their request, if that was started ahead."""
    batch = _current.get()
    return batch.fetch(key, fetch) if batch else fetch(None)


def note_wait(concurrency: int) -> None:
    """Notes that a row waits for a request that was not started ahead."""
    batch = _current.get()
    if batch:
        batch.note_wait(concurrency)


def on_any_thread(work: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Returns `work` as a part of this thread's batch."""
    batch = _current.get()

    def in_batch(item: Any) -> Any:
        token = _current.set(batch)
        try:
            return work(item)
        finally:
            _current.reset(token)

    return in_batch


class _Batch:
    def __init__(self, worker: OpeningAhead, files: ExpectedFiles) -> None:
        self._worker = worker
        self._files = files
        self._asked: set[Hashable] = set()
        self._remote_reads = 0
        self._was_slow = False
        self._expected: list[tuple[Hashable, Expected]] = []
        # A forked process cannot wait for its parent's requests.
        self._requests = worker.requests if worker.process == os.getpid() else {}
        self._received: dict[Hashable, bytes] = {}
        worker.requests = {}
        worker.process = os.getpid()
        self._pool: ThreadPoolExecutor | None = None
        self._to_open: Iterator[Expected] = iter(())
        self._waiting: dict[Hashable, deque[Future[Blob]]] = defaultdict(deque)

    @property
    def is_unhurried(self) -> bool:
        return not (self._worker.batches_ahead or self._worker.is_remote or self._worker.threads > 1)

    def request_all(self, following: ExpectedFiles) -> None:
        worker = self._worker
        name, groups, self._expected = worker.following
        if name != self._files.name or groups != worker.groups:
            self._expected = self._chosen(self._files)
        _request(self._expected, self._requests)
        later = self._chosen(following)
        worker.following = following.name, worker.groups, later
        _request(later, worker.requests)

    def fetch(self, key: Hashable, fetch: Callable[[Future[Any] | None], bytes]) -> bytes:
        self._asked.add(key)
        self._remote_reads += 1
        if key in self._received:
            return self._received[key]
        request = self._requests.pop(key, None)
        content = fetch(request)
        if request:
            # Several rows may have drawn one noise.
            self._received[key] = content
        return content

    def note_wait(self, concurrency: int) -> None:
        self._remote_reads += 1
        self._was_slow = True
        self._worker.is_remote = True
        self._worker.concurrency = concurrency
        # If the next batch is the first to be fetched ahead, it may need no threads.
        self._worker.batches_on_threads = 1 if self._worker.groups is None else _BATCHES_ON_THREADS + 1

    def take(self, key: tuple[Any, ...], open_now: Callable[[], Blob]) -> Blob:
        worker = self._worker
        if worker.threads > 1:
            return open_now()
        if worker.batches_ahead and not self._pool:
            self._start_opening()
        self._asked.add(key)
        waiting = self._waiting.get(key)
        if waiting:
            self._open_more(1)
            # Opening it again gives the same error in its usual place, with the usual retries.
            with contextlib.suppress(OSError, RowError):
                return waiting.popleft().result()
        remote_reads = self._remote_reads
        start = time.perf_counter()
        blob = open_now()
        is_slow = time.perf_counter() - start > SLOW_SECONDS and remote_reads == self._remote_reads
        if is_slow or worker.slow_opens:
            self._note_speed(key, is_slow)
        return blob

    def learn(self) -> None:
        """Finds the groups that were read. Only a batch that was slow looks at those that were not expected."""
        expected = self._files.of(None) if self._was_slow else self._expected
        counts: Counter[tuple[Hashable, int]] = Counter()
        read: Counter[tuple[Hashable, int]] = Counter()
        for group, file in expected:
            counts[group, file.folder] += 1
            read[group, file.folder] += file.key in self._asked
        if counts or self._was_slow:
            unseen = (self._worker.groups or set()) - counts.keys()
            self._worker.groups = unseen | {one for one in counts if read[one] >= _LEAST_SHARE_READ * counts[one]}

    def close(self) -> None:
        for request in self._requests.values():
            request.cancel()
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        for future in itertools.chain(*self._waiting.values()):
            if not future.cancelled() and not future.exception():
                future.result().__exit__()

    def _chosen(self, files: ExpectedFiles) -> list[tuple[Hashable, Expected]]:
        groups = self._worker.groups
        if groups is None:
            return [(group, file) for group, file in files.of([MAIN_AUDIO]) if file.open]
        if not groups:
            return []
        return [
            (group, file) for group, file in files.of({name for name, _ in groups}) if (group, file.folder) in groups
        ]

    def _note_speed(self, key: tuple[Any, ...], is_slow: bool) -> None:
        """Each place is timed apart, since noises may be on a slow mount and speech on a quick one."""
        path, _, _, *folders = key
        place = (*path.split("/")[1:3], *folders) if path.startswith("/") else tuple(folders)
        slow_opens = self._worker.slow_opens
        count = slow_opens.pop(place, 0) + 1
        if not is_slow:
            return
        slow_opens[place] = count
        if count >= _SLOW_OPENS_IN_A_ROW:
            self._was_slow = True
            self._worker.batches_ahead = _BATCHES_AHEAD

    def _start_opening(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS)
        self._expected = self._expected or self._chosen(self._files)
        self._to_open = iter([file for _, file in self._expected if file.open and file.key not in self._asked])
        self._open_more(_MOST_OPEN)

    def _open_more(self, count: int) -> None:
        for file in itertools.islice(self._to_open, count):
            assert self._pool and file.open
            self._waiting[file.key].append(self._pool.submit(_open_and_read, file.open))


def _request(expected: Iterable[tuple[Hashable, Expected]], requests: dict[Hashable, Future[Any]]) -> None:
    for _, file in expected:
        if file.request and file.key not in requests:
            request = file.request()
            if request:
                requests[file.key] = request


def _open_and_read(open_now: Callable[[], Blob]) -> Blob:
    """Reading a small file brings it into the system's cache."""
    blob = open_now()
    if blob.size <= _MOST_BYTES_READ_AHEAD:
        with contextlib.suppress(OSError, RowError):
            blob.bytes_at(0, blob.size)
    return blob
