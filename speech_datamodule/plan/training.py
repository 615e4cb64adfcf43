"""The plan of training epochs over rows of known length."""

import bisect
import copy
import itertools
import threading
from collections.abc import Callable, Sequence

import numpy as np

from speech_datamodule.plan.batching import Batching, Caps
from speech_datamodule.plan.buckets import Bucket, cut_buckets, sorted_sizes
from speech_datamodule.plan.orders import DRAWS_PER_CHANGE, Lazy, WorkOrder, cut
from speech_datamodule.plan.slots import Slots, StratumSlots
from speech_datamodule.plan.token_caps import Run, runs_by_class
from speech_datamodule.util.rng import hashed, permutation
from speech_datamodule.util.shared_arrays import ShareArray, narrowed

# Raised when a correction changes what some settings plan. A resumed run keeps the version that it began with.
# 2: `PooledSlots`, where `StratumSlots` would miss data.mixing.epoch_hours.
# 3: languages with a hyphen in their names, and limits that count sampled subwords and a row's last, partial frame.
PLAN_VERSION = 3
# A run whose plan needs an earlier version goes on from a new epoch.
OLDEST_PLAN_VERSION = 2
# Each copy of a row should be in a different batch, but beyond this many batches that costs too much padding.
_MOST_BATCHES_FOR_COPIES = 8


class LengthPlan:
    """Batch sizes are cut once, from the slots' bounds. An epoch only decides which row goes where.

    `tokens` are the targets' lengths, and `classes` comes from `token_classes` if the caps count tokens.
    """

    batch_count: int
    draw_count: int
    _sizes: np.ndarray
    _slot_order: np.ndarray | slice

    def __init__(
        self,
        lengths: np.ndarray,
        slots: Slots | Sequence[tuple[np.ndarray, int]],
        caps: Caps,
        options: Batching,
        seed: int,
        tokens: np.ndarray | None = None,
        classes: np.ndarray | None = None,
    ) -> None:
        self._lengths, self._tokens, self._classes, self._caps = lengths, tokens, classes, caps
        self._options, self._order, self._seed, self._first_draw = options, options.order, seed, 0
        self._fill(StratumSlots(lengths, slots) if isinstance(slots, Sequence) else slots)

    def share(self, share: ShareArray) -> None:
        if not isinstance(self._slot_order, slice):
            self._slot_order = share(narrowed(self._slot_order))

    def epoch(self, epoch: int, world_size: int = 1) -> Sequence[WorkOrder]:
        rows, shuffle = self._rows(epoch)
        if self._order == "sorted":
            order = np.argsort(-self._lengths[rows[self._batch_starts()]], kind="stable")
        else:
            order = self._shuffled_batches(epoch, world_size)
        if leading := self._leading_measures():
            costs = self._costs(rows, shuffle)
            for measure in reversed(leading):
                order = self._led_by(costs[measure], order, world_size)
        orders = cut(rows, self._sizes, epoch, order, self._first_draw)

        def batch_at(place: int) -> WorkOrder:
            shuffle(bisect.bisect_right(self._bucket_starts, orders[place].first_draw - self._first_draw) - 1)
            return orders[place]

        return Lazy(range(self.batch_count), batch_at)

    def costliest(self, epochs: int) -> Sequence[WorkOrder]:
        worst: dict[str, tuple[float, WorkOrder]] = {}
        for epoch in range(epochs):
            rows, shuffle = self._rows(epoch)
            for measure, costs in self._costs(rows, shuffle).items():
                if measure not in worst or costs.max() > worst[measure][0]:
                    worst[measure] = costs.max(), cut(rows, self._sizes, epoch)[int(costs.argmax())]
        return list({(order.epoch, order.first_draw): order for _, order in worst.values()}.values())

    def remainder(self, epoch: int, served: np.ndarray, change: int) -> "LengthPlan | None":
        wanted = np.bincount(self._slots.rows(epoch), minlength=len(served))
        left = np.maximum(wanted - served, 0) * (wanted > 0)
        if not len(rows := np.arange(len(left)).repeat(left)):
            return None
        slots, plan = StratumSlots(self._lengths, [(rows, len(rows))]), copy.copy(self)
        slots.most_copies, plan._first_draw = int(left.max()), change * DRAWS_PER_CHANGE
        plan._fill(slots)
        if plan.batch_count > self.batch_count:
            # Buckets may be cut less well for fewer rows, and Lightning's epoch cannot grow.
            plan._fill(slots, in_fewest_batches=True)
        return plan

    def split_into(self, count: int) -> None:
        """Halves evenly spread batches until there are `count`, or every batch has one row."""
        while (wanted := count - self.batch_count) > 0 and self._sizes.max() > 1:
            unit = self._caps.row_multiple if self._sizes.max() >= 2 * self._caps.row_multiple else 1
            large = np.flatnonzero(self._sizes >= 2 * unit)
            chosen = large[np.arange(wanted) * len(large) // wanted] if wanted < len(large) else large
            halves = self._sizes[chosen] // (2 * unit) * unit
            self._sizes[chosen] -= halves
            self._sizes = np.insert(self._sizes, chosen, halves)
            self.batch_count = len(self._sizes)

    def _fill(self, slots: Slots, *, in_fewest_batches: bool = False) -> None:
        self._slot_order = slice(None)
        if self._classes is None:
            runs = [Run(slots.bounds, self._caps)]
        else:
            runs, self._slot_order = runs_by_class(slots, self._lengths, self._classes, self._caps)
        least_batches = max(min(slots.most_copies, _MOST_BATCHES_FOR_COPIES), 2 * (self._options.token_groups or 0))
        self._slots, self._buckets, sizes = slots, list[Bucket](), list[int]()
        for bounds, caps in runs:
            if in_fewest_batches and self._order != "sorted":
                buckets = [Bucket(size, size) for size in sorted_sizes(bounds, caps).tolist()]
            elif self._order == "bucketed":
                buckets = cut_buckets(bounds, caps, least_batches)
            else:
                buckets = [Bucket(len(bounds), min(len(bounds), caps.rows_within(int(bounds[0]))))]
            self._buckets += buckets
            if self._order == "sorted":
                sizes += sorted_sizes(bounds, caps).tolist()
            else:
                sizes += itertools.chain.from_iterable(bucket.batch_sizes() for bucket in buckets)
        self._bucket_starts = [0, *itertools.accumulate(bucket.slots for bucket in self._buckets)]
        self._sizes = np.array(sizes, dtype=np.int64)
        self.batch_count, self.draw_count = len(sizes), self._bucket_starts[-1]

    def _rows(self, epoch: int) -> tuple[np.ndarray, Callable[[int], None]]:
        """Returns the row in each slot, and a function that shuffles or sorts one bucket of them in place.

        A bucket is not shuffled until its first batch is asked for, so that a large epoch starts at once.
        """
        rows, done, lock = self._slots.rows(epoch)[self._slot_order], set(), threading.Lock()

        def shuffle(number: int) -> None:
            with lock:
                if number not in done:
                    own = rows[self._bucket_starts[number] : self._bucket_starts[number + 1]]
                    is_sorted = self._order == "sorted"
                    own[:] = self._longest_first(own, epoch) if is_sorted else self._shuffled(own, epoch, number)
                    done.add(number)

        for number in range(len(self._buckets)) if self._order == "sorted" else ():
            shuffle(number)
        return rows, shuffle

    def _batch_starts(self) -> np.ndarray:
        return np.cumsum(self._sizes) - self._sizes

    def _costs(self, rows: np.ndarray, shuffle: Callable[[int], None]) -> dict[str, np.ndarray]:
        """Returns each batch's cost, by each measure that a model's memory may grow with."""
        for number in range(len(self._buckets)):
            shuffle(number)
        longest = np.maximum.reduceat(self._lengths[rows], self._batch_starts())
        costs = {"length": longest * self._sizes, "rows": self._sizes, "attention": longest**2.0 * self._sizes}
        if self._tokens is not None:
            costs["tokens"] = np.maximum.reduceat(self._tokens[rows], self._batch_starts()) * self._sizes
            costs["joint"] = costs["tokens"] * longest.astype(np.float64)
        return costs

    def _leading_measures(self) -> list[str]:
        if isinstance(chosen := self._options.costliest_first, str):
            return [chosen]
        return ["joint"] * bool(self._caps.joint) + ["tokens"] * bool(self._caps.tokens) + ["length"] if chosen else []

    def _led_by(self, costs: np.ndarray, order: np.ndarray, world_size: int) -> np.ndarray:
        if self._options.balance_ranks:
            step = int(costs[order].argmax()) // world_size * world_size
            first = np.arange(step, min(step + world_size, len(order)))
        else:
            first = np.argsort(-costs[order], kind="stable")[:world_size]
        return np.concatenate([order[first], np.delete(order, first)])

    def _shuffled_batches(self, epoch: int, world_size: int) -> np.ndarray:
        """Batches are stored longest first, so shuffling neighbours as one group balances the ranks."""
        together = world_size if self._options.balance_ranks else 1
        steps = permutation(self.batch_count // together, seed=self._seed, epoch=epoch, purpose="batches")
        return np.append(
            steps[:, None] * together + np.arange(together), np.arange(len(steps) * together, self.batch_count)
        )

    def single_draws(self, epoch: int, count: int) -> Sequence[WorkOrder]:
        # Different slots are left out in each epoch, so the next one serves what this one could not.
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

    def _shuffled(self, rows: np.ndarray, epoch: int, number: int) -> np.ndarray:
        bucket = self._buckets[number]
        shuffled = in_random_order(rows, len(self._lengths), self._seed, epoch)
        return np.concatenate([_deal_in_turn(part, bucket.batch_rows) for part in self._by_tokens(shuffled, bucket)])

    def _by_tokens(self, rows: np.ndarray, bucket: Bucket) -> list[np.ndarray]:
        """Splits a bucket into parts of similar token length. Each has at least two batches, and stays shuffled."""
        batches = bucket.slots // bucket.batch_rows
        parts = min(self._options.token_groups or 1, batches // 2)
        if self._tokens is None or parts < 2:
            return [rows]
        edges = np.arange(1, parts) * batches // parts * bucket.batch_rows
        return [rows[np.sort(places)] for places in np.split(np.argsort(self._tokens[rows], kind="stable"), edges)]


def in_random_order(rows: np.ndarray, row_count: int, seed: int, epoch: int) -> np.ndarray:
    """The order is keyed by row, so that copies of a row are adjacent, and can then be dealt to different batches."""
    row_mask = np.uint64((1 << row_count.bit_length()) - 1)
    keys = hashed(rows, seed=seed, epoch=epoch, purpose="rows") & ~row_mask | rows.astype(np.uint64)
    return (np.sort(keys) & row_mask).astype(np.int64)


def _deal_in_turn(rows: np.ndarray, batch_rows: int) -> np.ndarray:
    """Deals like cards, to whole batches and one smaller last one. Returns the batches end to end."""
    whole, rest = divmod(len(rows), batch_rows)
    with_last = rows[: rest * (whole + 1)].reshape(rest, whole + 1)
    rounds = np.concatenate([with_last[:, :whole], rows[with_last.size :].reshape(batch_rows - rest, whole)])
    return np.concatenate([rounds.T.ravel(), with_last[:, whole]])
