"""How far training has come. Batches are counted as they are used, never as workers prefetch them."""

import dataclasses
from collections.abc import Callable, Sequence

from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.schedule import Position, Schedule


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


class Cursor:
    """The position of a loop with no Trainer. Each pass is the next epoch, or the rest of a restored one."""

    def __init__(self, start: Position | None = None) -> None:
        self.origin = self._start = start or Position()
        self._served, self._world_size = 0, 1

    def position(self) -> Position:
        return self._start.after(self._served, self._world_size)

    def begin(self, schedule: Schedule, world_size: int) -> Pass:
        if self._served or (self._start.has_begun and not schedule.rest(self._start, world_size).orders):
            self._start, self._served = schedule.next_epoch(self.position(), world_size), 0
        self._world_size = world_size
        return Pass(schedule.rest(self._start, world_size).orders, self._start.epoch, reached=self._reached)

    def _reached(self, batch_number: int) -> None:
        self._served = max(self._served, batch_number)
