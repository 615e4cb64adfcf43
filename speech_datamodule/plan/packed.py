"""The plan of packed epochs, where a batch costs the sum of its rows."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from speech_datamodule.plan.batching import Caps
from speech_datamodule.plan.orders import WorkOrder, cut
from speech_datamodule.plan.packing import SLOTS_FOR_VARIETY, Packs, packs_of
from speech_datamodule.plan.slots import Slots, longest_first
from speech_datamodule.plan.training import LengthPlan, in_random_order
from speech_datamodule.util.shared_arrays import narrowed

_GOLDEN_SHARE = (5**0.5 - 1) / 2


class PackedPlan(LengthPlan):
    """The slots are packed once. An epoch shuffles the rows within each class of slots, and so among the packs."""

    def _fill(self, slots: Slots, *, in_fewest_batches: bool = False) -> None:
        self._slots = slots
        least_slots = 1 if in_fewest_batches else SLOTS_FOR_VARIETY
        packed = self._memo.lasting(_packed_slots, slots, self._caps, self._seed, least_slots)
        self._bucket_starts, self._places, self._sizes = packed
        self.batch_count = len(self._sizes)
        self.draw_count = len(self._places)

    def _rows(self, epoch: int) -> np.ndarray:
        in_slots = self._slots.rows(epoch)
        rows = np.empty_like(in_slots)

        def shuffle(number: int) -> None:
            own = slice(*self._bucket_starts[number : number + 2])
            rows[self._places[own]] = in_random_order(in_slots[own], len(self._lengths), self._seed, epoch)

        self._for_each_bucket(shuffle)
        return rows

    def _costs(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        def sums(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(values, self._batch_starts(), dtype=np.float64)

        lengths = self._lengths[rows]
        costs = {"length": sums(lengths), "rows": self._sizes, "attention": sums(lengths**2.0)}
        if self._tokens is not None:
            costs["tokens"] = sums(self._tokens[rows])
            costs["joint"] = costs["tokens"] * costs["length"]
        return costs


def _packed_slots(slots: Slots, caps: Caps, seed: int, least_slots: int) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Returns where each class of slots starts, where each slot is among the packs, and the packs' sizes."""
    packs = packs_of(slots.bounds, caps, seed, least_slots)
    return packs.class_starts, _places_of(packs), packs.sizes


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
