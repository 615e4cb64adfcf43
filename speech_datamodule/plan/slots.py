"""Slots: a fixed number of draws, each with a bound on its length that holds in every epoch."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from speech_datamodule.util.memo import NO_MEMO, Memo
from speech_datamodule.util.rng import permutation
from speech_datamodule.util.shared_arrays import narrowed

# How far an epoch's total length may be from the requested one, and from another epoch's.
_MOST_ERROR, _MOST_SWING = 0.1, 0.02
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Weights are whole numbers, so that no CPU's rounding moves a row to another slot.
_HEAVIEST = 1 << 24
_SLOTS_AT_ONCE = 1 << 16


class Slots(Protocol):
    """`bounds` is in descending order. No row is drawn more than about `most_copies` times in an epoch."""

    most_copies: int

    @property
    def bounds(self) -> np.ndarray:
        """The longest length that each slot ever takes. It is not stored, since only planning needs it."""

    def rows(self, epoch: int) -> np.ndarray:
        """Returns a new array of the row in each slot, in the order of `bounds`."""

    def highest(self, values: np.ndarray) -> np.ndarray:
        """Returns, for each slot, the highest value among all the rows that it may ever take."""


def longest_first(lengths: np.ndarray) -> np.ndarray:
    """Returns the order that sorts the lengths from longest to shortest. The sort is stable."""
    steps = lengths.max(initial=0) - lengths
    del lengths
    steps //= max(int(np.gcd.reduce(steps)), 1)
    # NumPy sorts 16-bit keys by radix, many times faster than wider ones, so they are taken 16 bits at a time.
    digits = [steps.astype(np.uint16)]
    while steps.max(initial=0) >> 16:
        steps >>= 16
        digits.append(steps.astype(np.uint16))
    del steps
    order = narrowed(np.argsort(digits[0], kind="stable"))
    for digit in digits[1:]:
        order = order[np.argsort(digit[order], kind="stable")]
    return order


class StratumSlots:
    """Gives each stratum slots of its own.

    With n rows sorted by length and m slots, slot j takes row (j·n + (epoch·m mod n)) // m. That gives whole passes
    plus a remainder without replacement. A downsampled stratum goes through all its rows over several epochs, and a
    slot only ever takes a few neighbouring rows.
    """

    def __init__(self, lengths: np.ndarray, strata: Sequence[tuple[np.ndarray, int]], memo: Memo = NO_MEMO) -> None:
        in_order = memo.lasting(_each_longest_first, lengths, [rows for rows, _ in strata])
        self._strata = [(rows, count) for rows, (_, count) in zip(in_order, strata, strict=True)]
        self._lengths = lengths
        self._order: np.ndarray | None = None
        if len(strata) > 1:
            self._order = memo.lasting(StratumSlots._merged_order, self)
        self.most_copies = max(math.ceil(count / len(rows)) for rows, count in strata)

    @property
    def bounds(self) -> np.ndarray:
        # Epoch 0 has no offset, so it takes the longest row that each slot ever will.
        return self._lengths[self.rows(epoch=0)]

    def rows(self, epoch: int) -> np.ndarray:
        return self._merged(self._by_stratum(epoch))

    def highest(self, values: np.ndarray) -> np.ndarray:
        found = [_over_spans(np.maximum, values[rows], *_spans(len(rows), count)) for rows, count in self._strata]
        return self._merged(np.concatenate(found))

    def keeps_to(self, wanted: float, lengths: np.ndarray) -> bool:
        """Whether every epoch's total length is near `wanted`, and near that of the other epochs.

        Each stratum is rounded up to whole slots, and moves from its long rows to its short ones over the epochs. With
        many small strata, those errors add up.
        """
        least = most = longest = 0.0
        for rows, count in self._strata:
            own, spans = lengths[rows].astype(np.float64), _spans(len(rows), count)
            least += _over_spans(np.minimum, own, *spans).sum()
            most += _over_spans(np.maximum, own, *spans).sum()
            longest = max(longest, own.max())
        is_near = max(most - wanted, wanted - least) <= _MOST_ERROR * wanted
        return is_near and most - least <= max(_MOST_SWING * wanted, longest)

    def _merged_order(self) -> np.ndarray:
        bounds = self.bounds
        # The strata are each sorted already, and the stable sort merges such runs in one pass.
        return narrowed(np.argsort(np.negative(bounds, out=bounds), kind="stable"))

    def _merged(self, by_stratum: np.ndarray) -> np.ndarray:
        return by_stratum if self._order is None else by_stratum[self._order]

    def _by_stratum(self, epoch: int) -> np.ndarray:
        kind = np.result_type(*{rows.dtype for rows, _ in self._strata})
        taken = np.empty(sum(count for _, count in self._strata), kind)
        done = 0
        for rows, count in self._strata:
            for first in range(0, count, _SLOTS_AT_ONCE):
                places = np.arange(first, min(first + _SLOTS_AT_ONCE, count))
                places *= len(rows)
                places += epoch * count % len(rows)
                places //= count
                taken[done : done + len(places)] = rows[places]
                done += len(places)
        return taken


def _each_longest_first(lengths: np.ndarray, strata: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [rows[longest_first(lengths[rows])] for rows in strata]


class PooledSlots:
    """All strata share the slots, so that a stratum can have a fraction of one.

    The rows are laid out on a line, longest first, each as wide as its draws per epoch. An epoch takes the rows under
    evenly spaced points. Whatever their offset, the total length changes by less than the longest row. A sweep of
    epochs tries evenly spread offsets in a random order, and so goes through the most drawn rows once.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        costs: np.ndarray,
        strata: Sequence[tuple[np.ndarray, float]],
        seed: int,
        memo: Memo = NO_MEMO,
    ) -> None:
        highest = max(ratio for _, ratio in strata)
        weights = [max(1, round(ratio / highest * _HEAVIEST)) for _, ratio in strata]
        self._rows, self._ends = memo.lasting(_on_a_line, lengths, [rows for rows, _ in strata], weights)
        self._seed = seed
        self._count = max(1, round(math.fsum(len(rows) * ratio for rows, ratio in strata)))
        self._spacing = int(self._ends[-1]) / self._count
        self._sweep = math.ceil(self._spacing / _HEAVIEST)
        self._costs, self.most_copies = costs, math.ceil(highest)

    @property
    def bounds(self) -> np.ndarray:
        return self._costs[self._under_points(0)]

    def rows(self, epoch: int) -> np.ndarray:
        sweep, within = divmod(epoch, self._sweep)
        part = permutation(self._sweep, seed=self._seed, epoch=sweep, purpose="offsets")[within]
        # Each sweep is shifted. Otherwise a row that is seldom drawn could always fall between the points.
        return self._under_points((part + (sweep + 1) * _GOLDEN_RATIO % 1) / self._sweep)

    def highest(self, values: np.ndarray) -> np.ndarray:
        return _over_spans(np.maximum, values[self._rows], self._places(0), self._places(1))

    def _under_points(self, offset: float) -> np.ndarray:
        return self._rows[self._places(offset)]

    def _places(self, offset: float) -> np.ndarray:
        points = np.minimum(((np.arange(self._count) + offset) * self._spacing).astype(np.int64), self._ends[-1] - 1)
        return np.searchsorted(self._ends, points, side="right")


def _on_a_line(lengths: np.ndarray, strata: Sequence[np.ndarray], weights: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns all the rows, longest first, and where each ends if it is as wide as its stratum's weight."""
    rows = np.concatenate(strata)
    order = longest_first(lengths[rows])
    widths = np.repeat(weights, [len(own) for own in strata])
    return rows[order], np.cumsum(widths[order], dtype=np.int64)


def _spans(rows: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each slot of a stratum, the first and the last row that it ever takes."""
    starts = np.arange(count) * rows
    return starts // count, (starts + rows - math.gcd(count, rows)) // count


def _over_spans(extreme: np.ufunc, values: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    # The odd results are for the gaps between the spans.
    return extreme.reduceat(np.append(values, 0), np.column_stack([firsts, lasts + 1]).ravel())[::2]
