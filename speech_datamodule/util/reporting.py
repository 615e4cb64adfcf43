"""The package's logger, progress bars and tables, and what it says when a read stalls."""

import functools
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from speech_datamodule.util.urls import safe_to_show

Result = TypeVar("Result")
Subject = TypeVar("Subject")

_STALLED_SECONDS = 30.0
_LOOKS_PER_STALL = 6

# The waits in progress, each with a function that describes it. A forked process has none of its parent's.
_waits: dict[object, tuple[float, Callable[..., str], object]] = {}


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg = safe_to_show(record.getMessage())
    record.args = ()
    return True


log = logging.getLogger("speech_datamodule")
log.addFilter(_hide_secrets)
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)

# Messages must appear even if a script never configures logging, and must not appear twice if it does.
_fallback = logging.StreamHandler()
_fallback.addFilter(lambda _: not logging.getLogger().handlers)
log.addHandler(_fallback)
_bar_options: dict[str, Any] = {"delay": 1.0, "leave": False}


def keep_quiet() -> None:
    """Hides everything but errors, on a rank whose messages would repeat those of rank 0."""
    log.setLevel(logging.ERROR)
    hide_progress_bars()


def hide_progress_bars() -> None:
    _bar_options["disable"] = True


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> "tqdm[Any]":
    """A progress bar that appears only once the work has taken a second."""
    return tqdm(items, desc=description, **_bar_options, **options)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns: names on the left, figures on the right."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in cells)


def name_some(names: Iterable[object], total: int | None = None, most: int = 5) -> str:
    """Lists the first few names for a message, as in `'a', 'b' and 7 more`."""
    listed = list(names)
    hidden = (len(listed) if total is None else total) - len(listed[:most])
    return ", ".join(map(repr, listed[:most])) + (f" and {hidden} more" if hidden > 0 else "")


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
