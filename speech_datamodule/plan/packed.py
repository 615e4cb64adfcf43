"""The plan of packed epochs, where a batch costs the sum of its rows."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from speech_datamodule.plan.batching import Caps
from speech_datamodule.plan.orders import WorkOrder, cut
from speech_datamodule.plan.packing import SLOTS_FOR_VARIETY, Packs, packs_of
from speech_datamodule.plan.slots import Slots, longest_first
from speech_datamodule.plan.training import LengthPlan, in_random_order
from speech_datamodule.util.shared_arrays import ShareArray, narrowed

_GOLDEN_SHARE = (5**0.5 - 1) / 2


class PackedPlan(LengthPlan):
    """The slots are packed once. An epoch shuffles the rows within each class of slots, and so among the packs."""

    _places: np.ndarray

    def share(self, share: ShareArray) -> None:
        self._places = share(self._places)

    def _fill(self, slots: Slots, *, in_fewest_batches: bool = False) -> None:
        packs = packs_of(slots.bounds, self._caps, self._seed, 1 if in_fewest_batches else SLOTS_FOR_VARIETY)
        self._slots = slots
        self._bucket_starts = packs.class_starts
        self._places = _places_of(packs)
        self._sizes = packs.sizes
        self.batch_count = len(packs.sizes)
        self.draw_count = len(packs.classes)

    def _rows(self, epoch: int) -> tuple[np.ndarray, Callable[[int], None]]:
        """Every pack has rows of many classes, so no shuffling is left for later."""
        in_slots = self._slots.rows(epoch)
        rows = np.empty_like(in_slots)
        for start, stop in itertools.pairwise(self._bucket_starts):
            shuffled = in_random_order(in_slots[start:stop], len(self._lengths), self._seed, epoch)
            rows[self._places[start:stop]] = shuffled
        return rows, lambda _: None

    def _costs(self, rows: np.ndarray, shuffle: Callable[[int], None]) -> dict[str, np.ndarray]:
        def sums(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(values, self._batch_starts(), dtype=np.float64)

        lengths = self._lengths[rows]
        costs = {"length": sums(lengths), "rows": self._sizes, "attention": sums(lengths**2.0)}
        if self._tokens is not None:
            costs["tokens"] = sums(self._tokens[rows])
            costs["joint"] = costs["tokens"] * costs["length"]
        return costs


def _places_of(packs: Packs) -> np.ndarray:
    """Returns where each slot is among the packs. Neighbours are far apart, since a row's copies are neighbours."""
    places = narrowed(np.argsort(packs.classes, kind="stable"))
    for start, stop in itertools.pairwise(packs.class_starts):
        count = stop - start
        stride = next(step for step in itertools.count(int(count * _GOLDEN_SHARE)) if math.gcd(step, count) == 1)
        places[start:stop] = places[start + np.arange(count) * stride % count]
    return places


def evaluation_packs(lengths: np.ndarray, rows: np.ndarray, caps: Caps) -> Sequence[WorkOrder]:
    """Returns packs that hold every row once. Those with the longest rows come first."""
    in_slots = rows[longest_first(lengths[rows])]
    packs = packs_of(lengths[in_slots], caps, seed=0)
    in_packs = np.empty_like(in_slots)
    in_packs[np.argsort(packs.classes, kind="stable")] = in_slots
    return cut(in_packs, packs.sizes, epoch=0)
