"""Slots: a fixed number of draws, each with a bound on its length that holds in every epoch."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from speech_datamodule.rng import permutation

# How far an epoch's total length may be from the one asked for, and from another epoch's.
_MOST_ERROR, _MOST_SWING = 0.1, 0.02
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Weights are whole numbers, so that no CPU's rounding moves a row to another slot.
_HEAVIEST = 1 << 24


class Slots(Protocol):
    """`bounds` is sorted downward. No row is drawn more than about `most_copies` times in an epoch."""

    bounds: np.ndarray
    most_copies: int

    def rows(self, epoch: int) -> np.ndarray:
        """The row in each slot, in the order of `bounds`."""

    def highest(self, values: np.ndarray) -> np.ndarray:
        """For each slot, the highest of the values of all the rows that it may ever take."""


def longest_first(lengths: np.ndarray) -> np.ndarray:
    """The order that sorts the lengths downward, with ties left in place."""
    steps = (lengths.max(initial=0) - lengths) // max(int(np.gcd.reduce(lengths)), 1)
    # NumPy sorts 16-bit keys by radix, many times faster than wider ones, so they are taken 16 bits at a time.
    order = np.argsort(steps.astype(np.uint16), kind="stable")
    for shift in range(16, int(steps.max(initial=0)).bit_length(), 16):
        order = order[np.argsort((steps[order] >> shift).astype(np.uint16), kind="stable")]
    return order


class StratumSlots:
    """Each stratum has slots of its own. With n rows sorted by length and m slots, slot j takes row
    (j·n + (epoch·m mod n)) // m.

    That is whole passes plus a remainder without replacement. A stratum that is drawn down is walked
    through across epochs, and a slot only ever takes a few neighbouring rows.
    """

    def __init__(self, lengths: np.ndarray, strata: Sequence[tuple[np.ndarray, int]]) -> None:
        self._strata = [(rows[longest_first(lengths[rows])], count) for rows, count in strata]
        # Epoch 0 has no offset, so it takes the longest row that each slot ever will.
        bounds = lengths[self._by_stratum(epoch=0)]
        # The strata are each sorted already, and the stable sort merges such runs in one pass.
        self._order = np.argsort(-bounds, kind="stable") if len(strata) > 1 else slice(None)
        self.bounds = bounds[self._order]
        self.most_copies = max(math.ceil(count / len(rows)) for rows, count in strata)

    def rows(self, epoch: int) -> np.ndarray:
        return self._by_stratum(epoch)[self._order]

    def highest(self, values: np.ndarray) -> np.ndarray:
        found = [_over_spans(np.maximum, values[rows], *_spans(len(rows), count)) for rows, count in self._strata]
        return np.concatenate(found)[self._order]

    def keeps_to(self, wanted: float, lengths: np.ndarray) -> bool:
        """Whether every epoch's total length is near `wanted`, and about the same.

        Each stratum is rounded up to whole slots and goes from its long rows to its short ones, which adds up over
        many small strata.
        """
        least = most = longest = 0.0
        for rows, count in self._strata:
            own, spans = lengths[rows].astype(np.float64), _spans(len(rows), count)
            least += _over_spans(np.minimum, own, *spans).sum()
            most += _over_spans(np.maximum, own, *spans).sum()
            longest = max(longest, own.max())
        is_near = max(most - wanted, wanted - least) <= _MOST_ERROR * wanted
        return is_near and most - least <= max(_MOST_SWING * wanted, longest)

    def _by_stratum(self, epoch: int) -> np.ndarray:
        return np.concatenate(
            [
                rows
                if count == len(rows)
                else rows[(np.arange(count) * len(rows) + epoch * count % len(rows)) // count]
                for rows, count in self._strata
            ]
        )


class PooledSlots:
    """All strata share the slots, so that a stratum can have a fraction of one.

    The rows lie on a line, longest first, each as wide as its draws per epoch. An epoch takes the rows under evenly
    spaced points. Whatever their offset, the total length changes by less than the longest row. A sweep of epochs
    tries evenly spread offsets in a random order, and so goes through the most drawn rows once.
    """

    def __init__(
        self, lengths: np.ndarray, costs: np.ndarray, strata: Sequence[tuple[np.ndarray, float]], seed: int
    ) -> None:
        rows, highest = np.concatenate([rows for rows, _ in strata]), max(ratio for _, ratio in strata)
        order, sizes = longest_first(lengths[rows]), [len(rows) for rows, _ in strata]
        weights = np.repeat([max(1, round(ratio / highest * _HEAVIEST)) for _, ratio in strata], sizes)
        self._rows, self._ends, self._seed = rows[order], np.cumsum(weights[order], dtype=np.int64), seed
        self._count = max(1, round(math.fsum(len(rows) * ratio for rows, ratio in strata)))
        self._spacing = int(self._ends[-1]) / self._count
        self._sweep = math.ceil(self._spacing / _HEAVIEST)
        self.bounds, self.most_copies = costs[self._under_points(0)], math.ceil(highest)

    def rows(self, epoch: int) -> np.ndarray:
        sweep, within = divmod(epoch, self._sweep)
        part = permutation(self._sweep, seed=self._seed, epoch=sweep, purpose="offsets")[within]
        # Each sweep is shifted, or rows that are seldom drawn could lie between the points for ever.
        return self._under_points((part + (sweep + 1) * _GOLDEN_RATIO % 1) / self._sweep)

    def highest(self, values: np.ndarray) -> np.ndarray:
        return _over_spans(np.maximum, values[self._rows], self._places(0), self._places(1))

    def _under_points(self, offset: float) -> np.ndarray:
        return self._rows[self._places(offset)]

    def _places(self, offset: float) -> np.ndarray:
        points = np.minimum(((np.arange(self._count) + offset) * self._spacing).astype(np.int64), self._ends[-1] - 1)
        return np.searchsorted(self._ends, points, side="right")


def _spans(rows: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last of a stratum's rows that each of its slots takes."""
    starts = np.arange(count) * rows
    return starts // count, (starts + rows - math.gcd(count, rows)) // count


def _over_spans(extreme: np.ufunc, values: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    # The odd results are for the gaps between the spans.
    return extreme.reduceat(np.append(values, 0), np.column_stack([firsts, lasts + 1]).ravel())[::2]
