"""The plan of training epochs over rows of known length."""

import bisect
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from speech_datamodule.rng import hashed, permutation
from speech_datamodule.sampling.batching import Batching, Caps
from speech_datamodule.sampling.buckets import Bucket, cut_buckets, sorted_sizes
from speech_datamodule.sampling.orders import Lazy, WorkOrder, cut
from speech_datamodule.sampling.slots import Slots, StratumSlots

# Raised when a correction changes what some settings plan. A resumed run keeps the version that it began with.
# 2: `PooledSlots`, where `StratumSlots` would stray from data.mixing.epoch_hours.
PLAN_VERSION = 2
# Copies of a row need a batch each, but that is not worth any amount of padding.
_MOST_BATCHES_FOR_COPIES = 8


class LengthPlan:
    """Batch sizes are cut once, from the slots' bounds. An epoch only decides which row goes where."""

    def __init__(
        self,
        lengths: np.ndarray,
        slots: Slots | Sequence[tuple[np.ndarray, int]],
        caps: Caps,
        options: Batching,
        seed: int,
        tokens: np.ndarray | None = None,
    ) -> None:
        self._lengths, self._tokens = lengths, tokens
        self._options, self._order, self._seed = options, options.order, seed
        self._slots = StratumSlots(lengths, slots) if isinstance(slots, Sequence) else slots
        bounds = self._slots.bounds
        if self._order == "sorted":
            self._sizes = sorted_sizes(bounds, caps)
        else:
            everything = Bucket(len(bounds), min(len(bounds), caps.rows_within(int(bounds[0]))))
            least_batches = max(min(self._slots.most_copies, _MOST_BATCHES_FOR_COPIES), 2 * (options.token_groups or 0))
            self._buckets = [everything] if self._order == "random" else cut_buckets(bounds, caps, least_batches)
            self._sizes = np.concatenate([bucket.batch_sizes() for bucket in self._buckets])
            self._bucket_starts = [0, *itertools.accumulate(bucket.slots for bucket in self._buckets)]
        self.batch_count, self.draw_count = len(self._sizes), len(bounds)

    def epoch(self, epoch: int, world_size: int = 1) -> Sequence[WorkOrder]:
        rows = self._slots.rows(epoch)
        if self._order == "sorted":
            rows = self._longest_first(rows, epoch)
            return cut(rows, self._sizes, epoch, self._led_by_costliest(rows, np.arange(self.batch_count), world_size))
        # A bucket is shuffled when its first batch is asked for, so that a large epoch starts at once.
        shuffle = functools.cache(functools.partial(self._shuffle_bucket, rows, epoch))
        for number in range(len(self._buckets)) if self._options.costliest_first else ():
            shuffle(number)
        order = self._led_by_costliest(rows, self._shuffled_batches(epoch, world_size), world_size)
        orders = cut(rows, self._sizes, epoch, order)

        def batch_at(place: int) -> WorkOrder:
            shuffle(bisect.bisect_right(self._bucket_starts, orders[place].first_draw) - 1)
            return orders[place]

        return Lazy(range(self.batch_count), batch_at)

    def _led_by_costliest(self, rows: np.ndarray, order: np.ndarray, world_size: int) -> np.ndarray:
        if not self._options.costliest_first:
            return order
        longest = np.maximum.reduceat(self._lengths[rows], np.cumsum(self._sizes) - self._sizes)
        costs = (longest * self._sizes)[order]
        if self._options.balance_ranks:
            step = int(costs.argmax()) // world_size * world_size
            first = np.arange(step, min(step + world_size, len(order)))
        else:
            first = np.argsort(-costs, kind="stable")[:world_size]
        return np.concatenate([order[first], np.delete(order, first)])

    def _shuffled_batches(self, epoch: int, world_size: int) -> np.ndarray:
        """Batches lie longest first, so to balance the ranks, neighbours are shuffled as one."""
        together = world_size if self._options.balance_ranks else 1
        steps = permutation(self.batch_count // together, seed=self._seed, epoch=epoch, purpose="batches")
        return np.append(
            steps[:, None] * together + np.arange(together), np.arange(len(steps) * together, self.batch_count)
        )

    def single_draws(self, epoch: int, count: int) -> Sequence[WorkOrder]:
        # The slots left out move on each epoch, so the next one serves what this one could not.
        left_out = self.draw_count - count
        rows = np.delete(self._slots.rows(epoch), (epoch * left_out + np.arange(left_out)) % self.draw_count)
        if self._order == "sorted":
            rows = self._longest_first(rows, epoch)
        else:
            rows = rows[permutation(count, seed=self._seed, epoch=epoch, purpose="batches")]
        return cut(rows, np.ones(count, dtype=np.int64), epoch)

    def _longest_first(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        ties = hashed(np.arange(len(rows)), seed=self._seed, epoch=epoch, purpose="ties")
        return rows[np.lexsort((ties, -self._lengths[rows]))]

    def _shuffle_bucket(self, all_rows: np.ndarray, epoch: int, number: int) -> None:
        """In place."""
        bucket = self._buckets[number]
        rows = all_rows[self._bucket_starts[number] :][: bucket.slots]
        # Keyed by row, so that copies of a row lie together and are then dealt to different batches.
        row_mask = np.uint64((1 << len(self._lengths).bit_length()) - 1)
        keys = hashed(rows, seed=self._seed, epoch=epoch, purpose="rows") & ~row_mask | rows.astype(np.uint64)
        shuffled = (np.sort(keys) & row_mask).astype(np.int64)
        rows[:] = np.concatenate([_deal_in_turn(part, bucket.batch_rows) for part in self._by_tokens(shuffled, bucket)])

    def _by_tokens(self, rows: np.ndarray, bucket: Bucket) -> list[np.ndarray]:
        """Parts of like token length, each of two whole batches or more and still in its shuffled order."""
        batches = bucket.slots // bucket.batch_rows
        parts = min(self._options.token_groups or 1, batches // 2)
        if self._tokens is None or parts < 2:
            return [rows]
        edges = np.arange(1, parts) * batches // parts * bucket.batch_rows
        return [rows[np.sort(places)] for places in np.split(np.argsort(self._tokens[rows], kind="stable"), edges)]


def _deal_in_turn(rows: np.ndarray, batch_rows: int) -> np.ndarray:
    """Deals like cards, to whole batches and one smaller last one. Returns the batches end to end."""
    whole, rest = divmod(len(rows), batch_rows)
    with_last = rows[: rest * (whole + 1)].reshape(rest, whole + 1)
    rounds = np.concatenate([with_last[:, :whole], rows[with_last.size :].reshape(batch_rows - rest, whole)])
    return np.concatenate([rounds.T.ravel(), with_last[:, whole]])
