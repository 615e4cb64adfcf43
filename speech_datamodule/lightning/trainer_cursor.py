"""How far a Trainer has come in the data."""

import functools
from collections.abc import Callable
from typing import Any

from speech_datamodule.lightning.internals import FitLoop
from speech_datamodule.loader.cursors import Pass
from speech_datamodule.plan.schedule import Position, Schedule


class TrainerCursor:
    """Moves when the Trainer finishes a step or starts an epoch. Batch numbers count from `_start`.

    Each of Lightning's epochs starts a new epoch of data. Where it cycles our loader beside a longer one, every
    further pass does too.
    """

    def __init__(
        self,
        loop: FitLoop,
        schedule: Callable[[], Schedule],
        world_size: int,
        start: Position,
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
    def untrained_batches(self) -> range:
        """The batches that have been handed over to a step that has not finished."""
        return range(self._trained, self._handed_over)

    @property
    def has_changed(self) -> bool:
        """Whether the settings have changed within the epoch."""
        return self._start.earlier is not None

    @functools.cached_property
    def steps_left(self) -> int:
        """The number of steps from `_start` to the end of its epoch of data."""
        if not (self._start.segments or self._start.earlier):
            return self._schedule().steps(self.world_size)
        return len(self._schedule().rest(self._start, self.world_size).orders) // self.world_size

    def position(self) -> Position:
        return self._position_at(self._trained)

    def to_state(self) -> dict[str, Any]:
        """Returns the progress of the Trainer's own epoch, which the position alone does not give."""
        ahead = len(self.untrained_batches)
        return {"world_size": self.world_size, "batches": self.batches_taken, "fetched_ahead": ahead}

    def step_finished(self) -> None:
        self._trained = self.loop.batches_taken - self.offset

    def start_epoch(self) -> None:
        if (position := self.position()).has_begun:
            self._start = self._schedule().next_epoch(position, self.world_size)
            vars(self).pop("steps_left", None)
        self.offset = self._trained = self._handed_over = self._end_of_last_pass = 0

    def begin(self, *, is_peek: bool) -> Pass:
        schedule, batch_number = self._schedule(), max(self._trained, 0 if is_peek else self._end_of_last_pass)
        position = self._position_at(batch_number)
        orders = schedule.rest(position, self.world_size).orders
        is_used_up = not orders or (is_peek and batch_number > 0 and self.loop.is_epoch_over)
        if is_used_up and (is_peek or self.loop.cycles_loaders):
            position = schedule.next_epoch(position, self.world_size)
            orders = schedule.rest(position, self.world_size).orders
        if is_peek:
            return Pass(orders, position.epoch, is_peek=True)

        def reached(batch_number: int) -> None:
            self._handed_over = batch_number

        def finished() -> None:
            self._end_of_last_pass = batch_number + len(orders) // self.world_size

        return Pass(orders, position.epoch, batch_number, reached, finished)

    def _position_at(self, batch_number: int) -> Position:
        if batch_number == 0:
            return self._start
        position, room = self._start, self.steps_left
        while batch_number > room and self.loop.cycles_loaders:
            position = self._schedule().next_epoch(position.after(room, self.world_size), self.world_size)
            batch_number, room = batch_number - room, self._schedule().steps(self.world_size)
        return position.after(min(batch_number, room), self.world_size)
