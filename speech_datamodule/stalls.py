"""Says what a process is waiting for, when a read takes so long that the run seems to hang."""

import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from speech_datamodule.reporting import log

Result = TypeVar("Result")
Subject = TypeVar("Subject")

_STALLED_SECONDS = 30.0
_LOOKS_PER_STALL = 6

# The waits in progress, each with a function that describes it. A forked process has none of its parent's.
_waits: dict[object, tuple[float, Callable[..., str], object]] = {}
os.register_at_fork(after_in_child=_waits.clear)


def watched(wait: Callable[[], Result], describe: Callable[[Subject], str], subject: Subject) -> Result:
    """Returns `wait()`. This runs for every row, so the subject is described only if it stalls."""
    _start_watching()
    _waits[wait] = time.monotonic(), describe, subject
    try:
        return wait()
    finally:
        _waits.pop(wait, None)


def each_watched(items: Iterator[Result], describe: Callable[[int], str]) -> Iterator[Result]:
    """`describe` is given the index of the item that is late."""
    for index in itertools.count():
        try:
            yield watched(functools.partial(next, items), describe, index)
        except StopIteration:
            return


@functools.cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="stalled reads", daemon=True).start()


os.register_at_fork(after_in_child=_start_watching.cache_clear)


def _watch() -> None:
    while True:
        time.sleep(_STALLED_SECONDS / _LOOKS_PER_STALL)
        for wait, (start, describe, subject) in _waits.copy().items():
            seconds = time.monotonic() - start
            if seconds > _STALLED_SECONDS:
                _waits.pop(wait, None)
                log.warning(
                    "Still waiting, after %d s, for %s. If this goes on, check the storage that holds the data.",
                    seconds,
                    describe(subject),
                )
