"""A plan whose mix changes from one stage of training to the next, while its number of batches stays."""

import bisect
import functools
from collections.abc import Callable, Sequence

import numpy as np

from speech_datamodule.plan.dealing import split_to
from speech_datamodule.plan.orders import WorkOrder, joined
from speech_datamodule.plan.training import LengthPlan

# A stage that is short of more batches than both of these limits draws more rows instead. Splitting would make too many
# small batches.
_MOST_SHARE_SPLIT, _MOST_SPLIT = 0.1, 8


class StagedPlan:
    """The stage with the most batches sets the number. `make` plans a stage, with its draws multiplied by a scale."""

    def __init__(
        self,
        first_epochs: Sequence[int],
        make: Callable[[int, float], LengthPlan],
        row_multiple: int,
        tell: Callable[[str], None],
    ) -> None:
        self._tell = tell
        self._first_epochs, self._make, self._row_multiple = first_epochs, make, row_multiple
        # A long schedule over a large corpus has too many plans to keep.
        self._stage = functools.lru_cache(maxsize=2)(self._split_stage)
        counts = [(plan.batch_count, plan.draw_count) for plan in (make(n, 1) for n in range(len(first_epochs)))]
        self.batch_count = max(batches for batches, _ in counts)
        self.scales, draws = zip(*(self._scale(number, *own) for number, own in enumerate(counts)), strict=True)
        self.draw_count: int = max(draws)
        # How many times its own mix each stage draws. One with fewer draws than batches is filled up by `_filled`.
        self.repeats = [scale * max(1, self.batch_count / own) for scale, own in zip(self.scales, draws, strict=True)]

    def note(self) -> str | None:
        """Says which stages serve rows more often than their mix asks for."""
        stages = zip(self._first_epochs, self.repeats, strict=True)
        parts = [f"{100 * (repeat - 1):.3g}% more from epoch {first}" for first, repeat in stages if repeat > 1]
        if not parts:
            return None
        return (
            f"Every epoch must have {self.batch_count} batches, so data.mixing.schedule draws more rows than its mix "
            f"asks for, and a row may come again within an epoch: {', '.join(parts)}."
        )

    def epoch(self, epoch: int, world_size: int = 1) -> Sequence[WorkOrder]:
        count = self.batch_count + -self.batch_count % world_size
        return self._filled(split_to(self._of(epoch).epoch(epoch, world_size), count, self._row_multiple), count)

    def single_draws(self, epoch: int, count: int) -> Sequence[WorkOrder]:
        plan = self._of(epoch)
        return self._filled(plan.single_draws(epoch, min(count, plan.draw_count)), count)

    def remainder(self, epoch: int, served: np.ndarray, change: int) -> LengthPlan | None:
        return self._of(epoch).remainder(epoch, served, change)

    def costliest(self, epochs: int) -> Sequence[WorkOrder]:
        return [order for first in self._first_epochs for order in self._of(first).costliest(epochs)]

    def _of(self, epoch: int) -> LengthPlan:
        return self._stage(bisect.bisect_right(self._first_epochs, epoch) - 1)

    def _split_stage(self, number: int) -> LengthPlan:
        plan = self._make(number, self.scales[number])
        plan.split_into(self.batch_count)
        return plan

    def _scale(self, number: int, batches: int, draws: int) -> tuple[float, int]:
        """Returns the stage's scale, and its number of draws at that scale."""
        if self.batch_count - batches > max(_MOST_SHARE_SPLIT * self.batch_count, _MOST_SPLIT):
            scale = self.batch_count / batches
            while scale > 1:
                if (plan := self._make(number, scale)).batch_count <= self.batch_count:
                    return scale, plan.draw_count
                scale *= 0.98 * self.batch_count / plan.batch_count
        return 1.0, draws

    def _filled(self, orders: Sequence[WorkOrder], count: int) -> Sequence[WorkOrder]:
        """Repeats the first batches until there are `count`. It is needed only when every batch has one row."""
        # `note` has told of all but those that give the ranks equal steps.
        more = count - max(len(orders), self.batch_count)
        if more > 0:
            self._tell(
                f"To give the ranks equal steps, a stage of data.mixing.schedule repeats {more} draw(s) an epoch."
            )
        again = (orders[draw % len(orders)]._replace(first_draw=draw) for draw in range(len(orders), count))
        return joined(orders, list(again))
