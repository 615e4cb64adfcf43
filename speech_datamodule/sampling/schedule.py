"""A position in training, and the batches that follow from it on any number of ranks."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.sampling.dealing import deal_epoch, split_to, steps_per_epoch
from speech_datamodule.sampling.orders import Plan, WorkOrder, joined


class EpochSegment(NamedTuple):
    """A stretch of one epoch that ran on one number of ranks."""

    world_size: int
    steps: int


@dataclasses.dataclass(frozen=True)
class Position:
    """`segments` is what the epoch has served. `carried` is what an earlier epoch could not share among the ranks."""

    epoch: int = 0
    segments: tuple[EpochSegment, ...] = ()
    carried: tuple[WorkOrder, ...] = ()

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
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Position":
        carried = tuple(WorkOrder(np.array(rows, dtype=np.int64), *rest) for rows, *rest in state["carried"])
        return cls(state["epoch"], tuple(EpochSegment(*segment) for segment in state["legs"]), carried)


class Rest(NamedTuple):
    """What is left of an epoch: batches for equal steps on all ranks, and the few that must wait for the next."""

    orders: Sequence[WorkOrder]
    overflow: Sequence[WorkOrder]


class Schedule:
    def __init__(self, plan: Plan, row_multiple: int = 1) -> None:
        self.plan, self._row_multiple = plan, row_multiple

    def steps(self, world_size: int) -> int:
        """The length of every whole epoch."""
        return steps_per_epoch(self.plan, world_size)

    def rest(self, position: Position, world_size: int) -> Rest:
        first_world_size = position.segments[0].world_size if position.segments else world_size
        if position.carried and self.steps(first_world_size) * first_world_size >= self.plan.batch_count:
            orders = self.plan.epoch(position.epoch)
        else:
            orders = deal_epoch(self.plan, position.epoch, first_world_size, self._row_multiple)
        rest = Rest(joined(position.carried, orders), ())
        for segment in position.segments:
            dealt = self._deal(rest, segment.world_size)
            rest = Rest(dealt.orders[segment.steps * segment.world_size :], dealt.overflow)
        return self._deal(rest, world_size)

    def next_epoch(self, position: Position, world_size: int) -> Position:
        changed_ranks = any(segment.world_size != world_size for segment in position.segments)
        overflow = self.rest(position, world_size).overflow if position.carried or changed_ranks else ()
        return Position(position.epoch + 1, carried=tuple(overflow))

    def _deal(self, rest: Rest, world_size: int) -> Rest:
        count = min(len(rest.orders) + -len(rest.orders) % world_size, self.steps(world_size) * world_size)
        orders = split_to(rest.orders, count, self._row_multiple)
        if len(orders) < count:
            # Too few draws for one more step. Those past the last whole step wait for the next epoch.
            count -= world_size
        return Rest(orders[:count], [*orders[count:], *rest.overflow])
