"""Says where a window is in the row that it was cut from. In training, that depends on the epoch."""

import functools
from typing import NamedTuple

from speech_datamodule.plan.windows import MovingLayout
from speech_datamodule.table.facts import PARENT, PARENT_SECONDS, WINDOW_PLACE, WINDOW_START
from speech_datamodule.table.table import Table
from speech_datamodule.util.rng import Draw, keyed_integer


class WindowPlace(NamedTuple):
    """A row that is not a window is all of itself."""

    # The index of its row in `table.uncut`, and where the window starts in that.
    parent: int
    start: float
    # As users are told it. That row may itself be a region of the manifest's row.
    start_seconds: float


def window_place(table: Table, index: int, draw: Draw | None) -> WindowPlace:
    stated = table.value(WINDOW_START, index) or 0.0
    if table.cut_from is None:
        return WindowPlace(index, 0.0, stated)
    parent = table.value(PARENT, index)
    start_seconds = round(stated + shift_of(table, index, draw), 9)
    return WindowPlace(parent, start_seconds - (table.uncut.value(WINDOW_START, parent) or 0.0), start_seconds)


def shift_of(table: Table, index: int, draw: Draw | None) -> float:
    """Returns how many seconds later than its table says a window starts in this draw's epoch."""
    if draw is None or not draw.is_training or not table.has(WINDOW_PLACE):
        return 0.0
    return _shift(table, index, draw.seed, draw.epoch)


# One draw asks several times: for its audio, its start and its segments.
@functools.lru_cache(maxsize=1)
def _shift(table: Table, index: int, seed: int, epoch: int) -> float:
    place = table.value(WINDOW_PLACE, index)
    step = table.facts.window_step
    if place < 0 or not step:
        return 0.0
    layout = MovingLayout(size=round(table.value("duration", index) / step))
    length = max(int(table.value(PARENT_SECONDS, index) / step + 1e-6), 1)
    # Keyed by the row's id, so that the rest of an epoch has the same windows after a change of settings.
    phase = keyed_integer(seed, epoch, "windows", table.value("id", index)) / 2**64
    return layout.shift(length, place, phase) * step
