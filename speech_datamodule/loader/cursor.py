"""How far training has come. Batches are counted as they are used, never as workers prefetch them."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.schedule import Position, Schedule
from speech_datamodule.state.history import History


@dataclasses.dataclass(frozen=True)
class Pass:
    """One pass over a loader, for all ranks. After each step, `reached` is told how many batches have been served."""

    orders: Sequence[WorkOrder]
    epoch: int = 0
    first_batch: int = 0
    reached: Callable[[int], None] = lambda batch_number: None
    finished: Callable[[], None] = lambda: None
    # True when a callback iterates over the training loader. That does not move the position.
    is_peek: bool = False


class Accumulation(NamedTuple):
    """How many batches each rank takes for an optimizer step, and how many of the first were taken before the pass."""

    batches: int = 1
    taken: int = 0
    ends_with_epoch: bool = True


class Cursor:
    """A position in training: where this epoch's part of the run began, and how many batches were trained on since."""

    def __init__(self, schedule: Callable[[], Schedule], start: Position, world_size: int = 1) -> None:
        self._schedule = schedule
        self.start = start
        self.world_size = world_size
        self.trained = 0
        self.handed_over = 0
        self.fetched_in_next_pass = 0
        self._end_of_last_pass = 0

    @property
    def cycles(self) -> bool:
        """Whether the loop goes round the loader again, beside a longer one. Each further pass is then a new epoch."""
        return False

    @property
    def untrained_batches(self) -> range:
        """The batches that have been handed over to a step that has not finished."""
        return range(self.trained, self.handed_over)

    def maybe_fetched(self) -> list[tuple[int, int]]:
        """Returns the epoch and number of each batch that some rank may have taken beyond the position."""
        epoch = self.position().epoch
        # A loader that is cycled may have begun its next epoch.
        return list(itertools.product((epoch, epoch + 1), self.untrained_batches))

    @functools.cached_property
    def steps_left(self) -> int:
        """The number of steps from `start` to the end of its epoch of data."""
        if not (self.start.segments or self.start.earlier):
            return self._schedule().steps(self.world_size)
        return len(self._schedule().rest(self.start, self.world_size).orders) // self.world_size

    def position(self) -> Position:
        return self._position_at(self.trained)

    def at(self, trained: int) -> "Cursor":
        """Returns a copy that has trained on that many batches."""
        earlier = copy.copy(self)
        earlier.trained = trained
        return earlier

    def added_to(self, history: History) -> History:
        """Returns the history with this cursor's steps. A Trainer's are there already."""
        return history

    def start_epoch(self) -> None:
        position = self.position()
        if position.has_begun:
            self.start = self._schedule().next_epoch(position, self.world_size)
            vars(self).pop("steps_left", None)
        self.trained = 0
        self.handed_over = 0
        self._end_of_last_pass = 0

    def hand_over(self, batch_number: int) -> None:
        self.handed_over = batch_number

    def begin(self) -> Pass:
        """Starts a pass from the position. Nothing moves until the loop says that a step has finished."""
        batch_number = max(self.trained, self._end_of_last_pass)
        position = self._position_at(batch_number)
        orders = self._orders_from(position)
        if not orders and self.cycles:
            position = self._schedule().next_epoch(position, self.world_size)
            orders = self._orders_from(position)

        def finished() -> None:
            self._end_of_last_pass = batch_number + len(orders) // self.world_size

        return Pass(orders, position.epoch, batch_number, self.hand_over, finished)

    def peek(self, *, is_epoch_over: bool) -> Pass:
        """Returns the batches that come next, for a look that moves nothing."""
        position = self.position()
        if not self._orders_from(position) or (self.trained > 0 and is_epoch_over):
            position = self._schedule().next_epoch(position, self.world_size)
        return Pass(self._orders_from(position), position.epoch, is_peek=True)

    def _orders_from(self, position: Position) -> Sequence[WorkOrder]:
        return self._schedule().rest(position, self.world_size).orders

    def _position_at(self, batch_number: int) -> Position:
        if batch_number == 0:
            return self.start
        position = self.start
        room = self.steps_left
        while batch_number > room and self.cycles:
            position = self._schedule().next_epoch(position.after(room, self.world_size), self.world_size)
            batch_number -= room
            room = self._schedule().steps(self.world_size)
        return position.after(min(batch_number, room), self.world_size)


class PlainCursor(Cursor):
    """One pass of a plain loop. Nothing tells us of its optimizer steps, so they follow from the accumulation."""

    def __init__(
        self, schedule: Callable[[], Schedule], start: Position, world_size: int, accumulation: Accumulation
    ) -> None:
        super().__init__(schedule, start, world_size)
        self._accumulation = accumulation

    def maybe_fetched(self) -> list[tuple[int, int]]:
        # While one rank saves, the others go on until they need its gradients.
        lead = self._accumulation.batches
        batches = [(self.start.epoch, number) for number in range(self.trained, self.handed_over + lead)]
        if self.handed_over == self.steps_left:
            batches += [(self.start.epoch + 1, number) for number in range(self.fetched_in_next_pass + lead)]
        return batches

    def train(self, batch_number: int) -> None:
        self.handed_over = batch_number
        self.trained = batch_number

    def added_to(self, history: History) -> History:
        if not (self.trained and history.knows_step):
            return history
        batches, taken, ends_with_epoch = self._accumulation
        ends_a_step = (np.arange(1, self.trained + 1) + taken) % batches == 0
        if ends_with_epoch and self.trained == self.steps_left:
            ends_a_step[-1] = True
        return history.extended(self.start, self.world_size, ends_a_step.astype(np.int32))
