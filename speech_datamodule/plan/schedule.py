"""A position in training, and the batches that follow from it on any number of ranks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.plan.dealing import accumulation_for, deal_epoch, split_to, steps_per_epoch
from speech_datamodule.plan.orders import Batches, Plan, WorkOrder, joined
from speech_datamodule.util.errors import CheckpointError, SettingsError


class EpochSegment(NamedTuple):
    """A part of one epoch that ran on one number of ranks."""

    world_size: int
    steps: int


@dataclasses.dataclass(frozen=True)
class Position:
    """How far training has come. `segments` says what this epoch has served.

    `carried` holds the batches that an earlier epoch could not share among the ranks. If the settings changed within
    the epoch, `earlier` says what it had served by then, in the form that state/served.py writes, and `segments`
    counts from that change.
    """

    epoch: int = 0
    segments: tuple[EpochSegment, ...] = ()
    carried: tuple[WorkOrder, ...] = ()
    earlier: dict[str, Any] | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self.segments or (self.earlier and self.earlier["has_begun"]))

    @property
    def next_whole_epoch(self) -> int:
        return self.epoch + self.has_begun

    @property
    def steps(self) -> int:
        return sum(segment.steps for segment in self.segments)

    @property
    def batches(self) -> int:
        """The number of batches in those steps, over all ranks."""
        return sum(segment.steps * segment.world_size for segment in self.segments)

    def is_at_same_step(self, other: "Position") -> bool:
        """Compares the epoch and the steps taken in it, but not `carried` or `earlier`."""
        return (self.epoch, self.segments) == (other.epoch, other.segments)

    def after(self, steps: int, world_size: int) -> "Position":
        if steps == 0:
            return self
        if self.segments and self.segments[-1].world_size == world_size:
            return dataclasses.replace(
                self, segments=(*self.segments[:-1], EpochSegment(world_size, self.segments[-1].steps + steps))
            )
        return dataclasses.replace(self, segments=(*self.segments, EpochSegment(world_size, steps)))

    def to_state(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "legs": [list(segment) for segment in self.segments],
            "carried": [[order.rows.tolist(), order.epoch, order.first_draw] for order in self.carried],
        } | ({"earlier": self.earlier} if self.earlier else {})

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Position":
        carried = tuple(WorkOrder(np.array(rows, dtype=np.int64), *rest) for rows, *rest in state["carried"])
        segments = tuple(EpochSegment(*segment) for segment in state["legs"])
        return cls(state["epoch"], segments, carried, state.get("earlier"))


class Rest(NamedTuple):
    """What is left of an epoch: batches for equal steps on all ranks, and the few that must wait for the next."""

    orders: Sequence[WorkOrder]
    overflow: Sequence[WorkOrder]


class Schedule:
    """Finds the batches before and after a position.

    `counts_of` turns a position's `earlier` into the number of times that each row was served. With
    `batches_per_step`, an epoch is dealt as if for that many ranks, and the real ranks take its batches in turn.
    """

    def __init__(
        self,
        plan: Plan,
        row_multiple: int = 1,
        counts_of: Callable[[dict[str, Any]], np.ndarray] | None = None,
        batches_per_step: int | None = None,
    ) -> None:
        self.plan = plan
        self.batches_per_step = batches_per_step
        self._row_multiple = row_multiple
        self._counts_of = counts_of
        # These cache the latest results, since every checkpoint asks for them again.
        self._remainder: tuple[object, Batches | None] = (None, None)
        self._epoch: tuple[object, object, Sequence[WorkOrder]] = (None, None, ())

    def steps(self, world_size: int) -> int:
        """The number of batches that each rank takes in every whole epoch."""
        if self.batches_per_step is None:
            return steps_per_epoch(self.plan, world_size)
        if self.plan.draw_count < self.batches_per_step:
            raise SettingsError(
                f"data.train gives {self.plan.draw_count} row(s) an epoch, too few for one step of "
                f"{self.batches_per_step} batches. Add data, or lower data.batching.batches_per_step."
            )
        accumulation = accumulation_for(self.batches_per_step, world_size)
        return steps_per_epoch(self.plan, self.batches_per_step) * accumulation

    def rest(self, position: Position, world_size: int) -> Rest:
        rest = self._divide(position, world_size)[1]
        if self.batches_per_step is None:
            return self._deal(rest, world_size)
        accumulation_for(self.batches_per_step, world_size)
        left_in_step = len(rest.orders) % self.batches_per_step
        if left_in_step % world_size:
            raise CheckpointError(
                f"The checkpoint was saved inside an optimizer step, and {world_size} ranks cannot share the "
                f"{left_in_step} batch(es) that are left of it. Resume from a checkpoint that was saved at the end of "
                f"a step, or on {position.segments[-1].world_size} rank(s)."
            )
        return rest

    def served(self, position: Position) -> Sequence[WorkOrder]:
        """Returns the batches that the position's segments have served."""
        return self._divide(position, 1)[0] if position.segments else ()

    def next_epoch(self, position: Position, world_size: int) -> Position:
        if self.batches_per_step:
            # The epoch was dealt for the steps, so the ranks change nothing.
            world_size = 1
        is_uneven = position.carried or position.earlier or {one.world_size for one in position.segments} - {world_size}
        return Position(
            position.epoch + 1, carried=tuple(self.rest(position, world_size).overflow if is_uneven else ())
        )

    def remainder(self, position: Position) -> Batches | None:
        """What was left of the epoch when its settings last changed."""
        assert position.earlier and self._counts_of
        if self._remainder[0] is not position.earlier:
            served, change = self._counts_of(position.earlier), position.earlier["change"]
            self._remainder = position.earlier, self.plan.remainder(position.epoch, served, change)
        return self._remainder[1]

    def _divide(self, position: Position, world_size: int) -> tuple[Sequence[WorkOrder], Rest]:
        """Returns the batches that have been served, and the rest."""
        if self.batches_per_step:
            whole = Rest(joined(position.carried, self._orders(position, self.batches_per_step)), ())
            dealt = self._deal(whole, self.batches_per_step)
            return dealt.orders[: position.batches], Rest(dealt.orders[position.batches :], dealt.overflow)
        first_world_size = position.segments[0].world_size if position.segments else world_size
        served: Sequence[WorkOrder] = ()
        rest = Rest(joined(position.carried, self._orders(position, first_world_size)), ())
        for segment in position.segments:
            dealt, count = self._deal(rest, segment.world_size), segment.steps * segment.world_size
            served, rest = joined(served, dealt.orders[:count]), Rest(dealt.orders[count:], dealt.overflow)
        return served, rest

    def _orders(self, position: Position, world_size: int) -> Sequence[WorkOrder]:
        kept_key, kept_earlier, orders = self._epoch
        if (
            key := (position.epoch, world_size, bool(position.carried))
        ) == kept_key and kept_earlier is position.earlier:
            return orders
        if position.earlier:
            orders = batches.epoch(position.epoch, world_size) if (batches := self.remainder(position)) else ()
        elif position.carried and self.steps(world_size) * world_size >= self.plan.batch_count:
            orders = self.plan.epoch(position.epoch)
        else:
            orders = deal_epoch(self.plan, position.epoch, world_size, self._row_multiple)
        self._epoch = key, position.earlier, orders
        return orders

    def _deal(self, rest: Rest, world_size: int) -> Rest:
        count = min(len(rest.orders) + -len(rest.orders) % world_size, self.steps(world_size) * world_size)
        orders = split_to(rest.orders, count, self._row_multiple)
        if len(orders) < count:
            # Too few draws for one more step. Those past the last whole step wait for the next epoch.
            count -= world_size
        return Rest(orders[:count], [*orders[count:], *rest.overflow])
