"""How far training has come. Batches are counted as they are used, never as workers prefetch them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from speech_datamodule.datamodules.lightning_internals import FitLoop
from speech_datamodule.sampling.orders import WorkOrder
from speech_datamodule.sampling.schedule import Place, Schedule


@dataclasses.dataclass(frozen=True)
class Pass:
    """The batches of one pass over a loader, for all ranks. `reached` is told the position after each step."""

    orders: Sequence[WorkOrder]
    epoch: int = 0
    first_position: int = 0
    reached: Callable[[int], None] = lambda position: None
    finished: Callable[[], None] = lambda: None
    # A callback's look at the training loader, which uses up nothing.
    is_peek: bool = False


class Cursor:
    """For a loop with no Trainer: each pass is the next epoch, or the rest of a restored one."""

    def __init__(self, start: Place | None = None) -> None:
        self.origin = self._start = start or Place()
        self._served, self._world_size = 0, 1

    def place(self) -> Place:
        return self._start.after(self._served, self._world_size)

    def begin(self, schedule: Schedule, world_size: int) -> Pass:
        if self._served or (self._start.legs and not schedule.rest(self._start, world_size).orders):
            self._start, self._served = schedule.next_epoch(self.place(), world_size), 0
        self._world_size = world_size
        return Pass(schedule.rest(self._start, world_size).orders, self._start.epoch, reached=self._reached)

    def _reached(self, position: int) -> None:
        self._served = max(self._served, position)


class TrainerCursor:
    """Moves when the Trainer finishes a step or starts an epoch. A position counts batches from `_start`.

    Each of Lightning's epochs starts a new epoch of data. Where it cycles our loader beside a longer one, every
    further pass does too.
    """

    def __init__(
        self,
        loop: FitLoop,
        schedule: Callable[[], Schedule],
        world_size: int,
        start: Place,
        saved: dict[str, Any] | None = None,
    ) -> None:
        self.loop, self._schedule, self.world_size, self._start = loop, schedule, world_size, start
        self.saved = saved or {}
        # The batches that Lightning's epoch had taken at `_start`.
        self.offset: int = self.saved.get("batches", 0)
        self._trained = self._handed_over = self._end_of_last_pass = 0

    @property
    def batches_taken(self) -> int:
        return self.offset + self._trained

    @property
    def untrained_positions(self) -> range:
        """Those that have been handed over, to a step that is not finished."""
        return range(self._trained, self._handed_over)

    @functools.cached_property
    def steps_left(self) -> int:
        """From `_start` to the end of its epoch of data."""
        if not self._start.legs:
            return self._schedule().steps(self.world_size)
        return len(self._schedule().rest(self._start, self.world_size).orders) // self.world_size

    def place(self) -> Place:
        return self._place_at(self._trained)

    def to_state(self) -> dict[str, Any]:
        """How the Trainer's own epoch stood, which the place alone does not say."""
        ahead = len(self.untrained_positions)
        return {"world_size": self.world_size, "batches": self.batches_taken, "fetched_ahead": ahead}

    def step_finished(self) -> None:
        self._trained = self.loop.batches_taken - self.offset

    def start_epoch(self) -> None:
        if (place := self.place()).legs:
            self._start = self._schedule().next_epoch(place, self.world_size)
            vars(self).pop("steps_left", None)
        self.offset = self._trained = self._handed_over = self._end_of_last_pass = 0

    def begin(self, *, is_peek: bool) -> Pass:
        schedule, position = self._schedule(), max(self._trained, 0 if is_peek else self._end_of_last_pass)
        place = self._place_at(position)
        orders = schedule.rest(place, self.world_size).orders
        is_used_up = not orders or (is_peek and position > 0 and self.loop.is_epoch_over)
        if is_used_up and (is_peek or self.loop.cycles_loaders):
            place = schedule.next_epoch(place, self.world_size)
            orders = schedule.rest(place, self.world_size).orders
        if is_peek:
            return Pass(orders, place.epoch, is_peek=True)

        def reached(position: int) -> None:
            self._handed_over = position

        def finished() -> None:
            self._end_of_last_pass = position + len(orders) // self.world_size

        return Pass(orders, place.epoch, position, reached, finished)

    def _place_at(self, position: int) -> Place:
        if position == 0:
            return self._start
        place, room = self._start, self.steps_left
        while position > room and self.loop.cycles_loaders:
            place = self._schedule().next_epoch(place.after(room, self.world_size), self.world_size)
            position, room = position - room, self._schedule().steps(self.world_size)
        return place.after(min(position, room), self.world_size)
