"""Packs slots end to end under a cap, so that each pack is nearly full and has both long and short rows."""

import bisect
import sys
from typing import NamedTuple

import numpy as np

from speech_datamodule.plan.batching import Caps
from speech_datamodule.util.rng import permutation

# Slots whose bounds are this near each other always count as equally long.
_FREE_WIDTH = 0.003
# A row can swap only with others of its class, so a class grows to this many slots if their bounds are near enough.
SLOTS_FOR_VARIETY = 12
_MOST_WIDTH = 0.25
# More slots than this are packed as several copies of the same packs, which Python can choose one at a time.
_MOST_CHOICES = 100_000


class Packs(NamedTuple):
    """The slots are cut into classes that start at `class_starts`. `classes` has each pack's, end to end."""

    class_starts: list[int]
    classes: np.ndarray
    sizes: np.ndarray


def packs_of(bounds: np.ndarray, caps: Caps, seed: int, least_slots: int = 1) -> Packs:
    """`bounds` is in descending order. A slot that is over the cap gets a pack of its own."""
    starts = _class_starts(bounds, least_slots)
    costs = np.maximum(bounds[starts[:-1]], 1).tolist()
    left = np.diff(starts)
    classes = []
    sizes = []
    while left.any():
        copies = -(-int(left.sum()) // _MOST_CHOICES)
        copies = min(copies, int(left.max()))
        some_classes, some_sizes = _Packer(costs, left // copies, caps, seed).packed()
        classes.append(np.tile(np.array(some_classes, np.min_scalar_type(len(costs))), copies))
        sizes.append(np.tile(np.array(some_sizes, np.int64), copies))
        left %= copies
    return Packs(starts, np.concatenate(classes), np.concatenate(sizes))


def _class_starts(bounds: np.ndarray, least_slots: int) -> list[int]:
    """The last number is the end of the last class."""

    def first_under(length: float, start: int) -> int:
        return bisect.bisect_left(range(len(bounds)), True, lo=start, key=lambda slot: bool(bounds[slot] < length))

    starts = [0]
    while starts[-1] < len(bounds):
        start = starts[-1]
        longest = int(bounds[start])
        end = first_under(longest * (1 - _FREE_WIDTH), start)
        if end < start + least_slots:
            end = min(start + least_slots, first_under(longest * (1 - _MOST_WIDTH), start))
        starts.append(end)
    return starts


class _Packer:
    """A pack starts with the longest slot that is left, goes on with random ones, and ends with the best fit.

    Best fit alone would put slots of one length together, and their rows would then meet again in every epoch.
    """

    def __init__(self, costs: list[int], counts: np.ndarray, caps: Caps, seed: int) -> None:
        self._costs = costs
        self._left = counts.tolist()
        self._cap = caps.cost or sys.maxsize
        self._most_rows = caps.rows or sys.maxsize
        in_order = np.arange(len(costs)).repeat(counts)
        self._shuffled = in_order[permutation(len(in_order), seed=seed, epoch=0, purpose="packs")].tolist()
        # For each class, how many slots were taken out of turn, and so must be passed over among the shuffled ones.
        self._taken_early = [0] * len(costs)
        # The classes that have slots left, from the shortest up.
        self._open = [number for number in reversed(range(len(costs))) if self._left[number]]

    def packed(self) -> tuple[list[int], list[int]]:
        classes: list[int] = []
        sizes = []
        while self._open:
            number: int | None = self._open[-1]
            room = self._cap
            size = 0
            while number is not None:
                self._take(number)
                classes.append(number)
                room -= self._costs[number]
                size += 1
                number = self._next_for(room) if self._open and size < self._most_rows else None
            sizes.append(size)
        return classes, sizes

    def _next_for(self, room: int) -> int | None:
        shortest = self._costs[self._open[0]]
        if room < shortest:
            return None
        while self._taken_early[self._shuffled[-1]]:
            self._taken_early[self._shuffled.pop()] -= 1
        number = self._shuffled[-1]
        if room - self._costs[number] >= shortest:
            return number
        # No single slot fills the room, so it is shared by two.
        if room > self._costs[self._open[-1]] and room >= 2 * shortest:
            room //= 2
        return self._open[bisect.bisect_right(self._open, room, key=self._costs.__getitem__) - 1]

    def _take(self, number: int) -> None:
        self._taken_early[number] += 1
        self._left[number] -= 1
        if not self._left[number]:
            self._open.remove(number)
