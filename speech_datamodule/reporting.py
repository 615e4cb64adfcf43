"""The package's logger, progress bars and tables."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

from speech_datamodule.urls import safe_to_show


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
