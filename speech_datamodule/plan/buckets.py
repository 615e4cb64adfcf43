"""Cuts lengths, sorted longest first, into buckets and batch sizes."""

import bisect
from typing import NamedTuple

import numpy as np

from speech_datamodule.plan.batching import Caps

# The share of a batch's pairs of rows that may meet again in the next epoch, and the most padding to spend on that.
_REPEATED_PAIRS_GOAL = 0.085
_PADDING_BUDGET = 0.0195
# Padding this small is always accepted, for more randomness. It also limits the number of buckets in a huge corpus.
_FREE_PADDING = 0.005
# A bucket of one batch gives the same batch every epoch. To avoid that, a small corpus may exceed the padding budget.
_LEAST_BATCHES = 4
_WIDEST_RATIO = 3


class Bucket(NamedTuple):
    """Slots that are shuffled together and then cut into batches of `batch_rows`."""

    slots: int
    batch_rows: int

    def batch_sizes(self) -> list[int]:
        whole, rest = divmod(self.slots, self.batch_rows)
        return [self.batch_rows] * whole + [rest] * (rest > 0)


def sorted_sizes(lengths: np.ndarray, caps: Caps) -> np.ndarray:
    """Returns the sizes of the fewest batches that take the lengths in order."""
    sizes, start = [], 0
    while start < len(lengths):
        sizes.append(min(caps.rows_within(int(lengths[start])), len(lengths) - start))
        start += sizes[-1]
    return np.array(sizes, dtype=np.int64)


def cut_buckets(lengths: np.ndarray, caps: Caps, least_batches: int) -> list[Bucket]:
    """Buckets with as little padding as still lets batch-mates change between epochs.

    Whatever its size, a bucket with r rows to a batch brings about r²/2 pairs together again in the next
    epoch. So each such pair is given a price in padding, a bucket grows until its padding reaches the
    price of its pairs, and the lowest price that meets the goal is found by bisection.
    """
    cutter = _Cutter(lengths, caps, max(_LEAST_BATCHES, least_batches))
    best = cutter.cut(0.0)
    if cutter.repeated_pairs(best) <= _REPEATED_PAIRS_GOAL:
        return best
    low, high = -16.0, 8.0
    for _ in range(12):
        middle = (low + high) / 2
        buckets = cutter.cut(float(lengths[0]) * np.exp(middle))
        affordable = cutter.padding(buckets) <= _PADDING_BUDGET
        if affordable:
            best = buckets
        if affordable and cutter.repeated_pairs(buckets) > _REPEATED_PAIRS_GOAL:
            low = middle
        else:
            high = middle
    return best


class _Cutter:
    def __init__(self, lengths: np.ndarray, caps: Caps, least_batches: int) -> None:
        self.lengths, self.caps, self.least_batches = lengths, caps, least_batches
        self.totals = np.zeros(len(lengths) + 1)
        self.totals[1:] = lengths
        np.cumsum(self.totals, out=self.totals)

    def cut(self, pair_price: float) -> list[Bucket]:
        buckets, start = [], 0
        while start < len(self.lengths):
            buckets.append(self._bucket_from(start, pair_price))
            start += buckets[-1].slots
        return buckets

    def _bucket_from(self, start: int, pair_price: float) -> Bucket:
        longest, left = int(self.lengths[start]), len(self.lengths) - start
        rows = self.caps.rows_within(longest)
        if left <= rows:
            # Two batches of the last, shortest rows can differ from epoch to epoch, but a single batch cannot.
            halved = start > 0 and left >= 4 and rows != self.caps.rows and self.caps.row_multiple == 1
            return Bucket(left, -(-left // 2) if halved else left)

        def too_padded(batches: int) -> bool:
            area = float(longest) * batches * rows
            padding = area - (self.totals[start + batches * rows] - self.totals[start])
            return bool(padding > max(pair_price * rows * (rows - 1) / 2, _FREE_PADDING * area))

        def too_wide(batches: int) -> bool:
            return bool(self.lengths[start + (batches - 1) * rows] * _WIDEST_RATIO < longest)

        whole = range(1, left // rows + 1)
        least = bisect.bisect_left(whole[: self.least_batches], True, key=too_wide)
        slots = rows * max(least, bisect.bisect_left(whole, True, key=too_padded))
        if slots < left <= slots + 2 * rows and self.lengths[start + slots] * _WIDEST_RATIO >= longest:
            slots = left
        return Bucket(slots, rows)

    def padding(self, buckets: list[Bucket]) -> float:
        """Returns the expected share of padding. The longest of r rows is about 1/(r + 1) of the way into a bucket."""
        slots, rows = np.array(buckets).T
        longest = self.lengths[np.cumsum(slots) - slots + slots // (rows + 1)]
        return float(1 - self.totals[-1] / max(np.sum(longest.astype(np.float64) * slots), 1))

    @staticmethod
    def repeated_pairs(buckets: list[Bucket]) -> float:
        slots, rows = np.array(buckets, dtype=np.float64).T
        pairs = slots * (rows - 1)
        return float(np.sum(pairs * (rows - 1) / np.maximum(slots - 1, 1)) / max(pairs.sum(), 1))
