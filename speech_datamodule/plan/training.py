"""The plan of training epochs over rows of known length."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from speech_datamodule.plan.batching import Batching, Caps
from speech_datamodule.plan.buckets import Bucket, cut_buckets, sorted_sizes
from speech_datamodule.plan.orders import DRAWS_PER_CHANGE, WorkOrder, cut
from speech_datamodule.plan.slots import Slots, StratumSlots
from speech_datamodule.plan.token_caps import Run, runs_by_class
from speech_datamodule.util.memo import NO_MEMO, Memo
from speech_datamodule.util.parallel import map_in_order, usable_cores
from speech_datamodule.util.rng import hashed, permutation
from speech_datamodule.util.shared_arrays import narrowed

# Raised when a correction changes what some settings plan. A resumed run keeps the version that it began with.
# 2: `PooledSlots`, where `StratumSlots` would miss data.mixing.epoch_hours.
# 3: languages with a hyphen in their names, and limits that count sampled subwords and a row's last, partial frame.
PLAN_VERSION = 3
# A run whose plan needs an earlier version goes on from a new epoch.
OLDEST_PLAN_VERSION = 2
# Each copy of a row should be in a different batch, but beyond this many batches that costs too much padding.
_MOST_BATCHES_FOR_COPIES = 8
_DRAWS_PER_THREAD = 1 << 20
_MOST_THREADS = 8


class LengthPlan:
    """Batch sizes are cut once, from the slots' bounds. An epoch only decides which row goes where.

    `tokens` are the targets' lengths, and `classes` comes from `token_classes` if the caps count tokens. `partners`
    comes from `partner_classes`, if those are padded apart from the rows.
    """

    batch_count: int
    draw_count: int
    _sizes: np.ndarray

    def __init__(
        self,
        lengths: np.ndarray,
        slots: Slots | Sequence[tuple[np.ndarray, int]],
        caps: Caps,
        options: Batching,
        seed: int,
        tokens: np.ndarray | None = None,
        classes: np.ndarray | None = None,
        memo: Memo = NO_MEMO,
        partners: np.ndarray | None = None,
    ) -> None:
        self._partners = partners
        self._lengths, self._tokens, self._classes, self._caps = lengths, tokens, classes, caps
        self._options, self._order, self._seed, self._first_draw = options, options.order, seed, 0
        self._memo = memo
        self._fill(StratumSlots(lengths, slots) if isinstance(slots, Sequence) else slots)

    def epoch(self, epoch: int, world_size: int = 1) -> Sequence[WorkOrder]:
        rows, leading_costs = self._memo.passing(LengthPlan._rows_and_leading_costs, self, epoch)
        if self._order == "sorted":
            order = np.argsort(-self._lengths[rows[self._batch_starts()]], kind="stable")
        else:
            order = self._shuffled_batches(epoch, world_size)
        for costs in reversed(leading_costs):
            order = self._led_by(costs, order, world_size)
        return cut(rows, self._sizes, epoch, order, self._first_draw)

    def costliest(self, epochs: int) -> Sequence[WorkOrder]:
        return [WorkOrder(*fields) for fields in self._memo.lasting(LengthPlan._costliest, self, epochs)]

    def remainder(self, epoch: int, served: np.ndarray, change: int) -> "LengthPlan | None":
        wanted = np.bincount(self._slots.rows(epoch), minlength=len(served))
        left = np.maximum(wanted - served, 0) * (wanted > 0)
        if not len(rows := np.arange(len(left)).repeat(left)):
            return None
        slots, plan = StratumSlots(self._lengths, [(rows, len(rows))]), copy.copy(self)
        slots.most_copies, plan._first_draw = int(left.max()), change * DRAWS_PER_CHANGE
        # Every change of settings has another remainder, so the cache would only grow.
        plan._memo = NO_MEMO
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
            sizes = self._sizes.copy()
            sizes[chosen] -= halves
            self._sizes = np.insert(sizes, chosen, halves)
            self.batch_count = len(self._sizes)

    def _fill(self, slots: Slots, *, in_fewest_batches: bool = False) -> None:
        self._slots = slots
        self._has_fixed_batches = in_fewest_batches
        least_batches = max(min(slots.most_copies, _MOST_BATCHES_FOR_COPIES), 2 * (self._options.token_groups or 0))
        measures = self._lengths, self._classes, self._partners
        self._slot_order, buckets, self._sizes = self._memo.lasting(
            _cut_slots, slots, *measures, self._caps, self._order, least_batches, in_fewest_batches
        )
        self._buckets = [Bucket(*fields) for fields in buckets.tolist()]
        self._bucket_starts = [0, *itertools.accumulate(bucket.slots for bucket in self._buckets)]
        self.batch_count = len(self._sizes)
        self.draw_count = self._bucket_starts[-1]

    def _rows_and_leading_costs(self, epoch: int) -> tuple[np.ndarray, list[np.ndarray]]:
        rows = self._rows(epoch)
        measures = self._leading_measures()
        costs = self._costs(rows) if measures else {}
        return rows, [costs[measure] for measure in measures]

    def _costliest(self, epochs: int) -> list[tuple[Any, ...]]:
        worst: dict[str, tuple[float, WorkOrder]] = {}
        for epoch in range(epochs):
            rows = self._rows(epoch)
            for measure, costs in self._costs(rows).items():
                if measure not in worst or costs.max() > worst[measure][0]:
                    worst[measure] = costs.max(), cut(rows, self._sizes, epoch)[int(costs.argmax())]
        return list({(order.epoch, order.first_draw): tuple(order) for _, order in worst.values()}.values())

    def _rows(self, epoch: int) -> np.ndarray:
        """Returns the rows of the epoch's batches, end to end."""
        rows = self._slots.rows(epoch)
        if self._slot_order is not None:
            rows = rows[self._slot_order]

        def arrange(number: int) -> None:
            own = rows[self._bucket_starts[number] : self._bucket_starts[number + 1]]
            own[:] = self._longest_first(own, epoch) if self._order == "sorted" else self._shuffled(own, epoch, number)

        self._for_each_bucket(arrange)
        return rows

    def _for_each_bucket(self, work: Callable[[int], None]) -> None:
        threads = min(self.draw_count // _DRAWS_PER_THREAD, _MOST_THREADS)
        threads = min(threads, usable_cores()) if threads else 1
        list(map_in_order(work, range(len(self._bucket_starts) - 1), threads))

    def _batch_starts(self) -> np.ndarray:
        return np.cumsum(self._sizes) - self._sizes

    def _costs(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each batch's cost, by each measure that a model's memory may grow with."""
        longest = np.maximum.reduceat(self._lengths[rows], self._batch_starts())
        if self._partners is not None:
            longest += np.maximum.reduceat(self._partners[rows], self._batch_starts())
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
        if self._has_fixed_batches:
            return in_random_order(rows.reshape(-1, bucket.batch_rows), len(self._lengths), self._seed, epoch).ravel()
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


def _cut_slots(
    slots: Slots,
    lengths: np.ndarray,
    classes: np.ndarray | None,
    partners: np.ndarray | None,
    caps: Caps,
    order: str,
    least_batches: int,
    in_fewest_batches: bool,
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """Returns the slots' order in the buckets if it is not their own, each bucket's fields, and each batch's size.

    With `in_fewest_batches`, a bucket is a run of batches of one size, which keep their slots.
    """
    slot_order = None
    if classes is None and partners is None:
        runs = [Run(slots.bounds, caps)]
    else:
        runs, slot_order = runs_by_class(slots, lengths, classes, partners, caps)
        slot_order = narrowed(slot_order)
    all_buckets: list[Bucket] = []
    sizes: list[int] = []
    for bounds, own_caps in runs:
        if in_fewest_batches and order != "sorted":
            alike = itertools.groupby(sorted_sizes(bounds, own_caps).tolist())
            buckets = [Bucket(sum(batches), size) for size, batches in alike]
        elif order == "bucketed":
            buckets = cut_buckets(bounds, own_caps, least_batches)
        else:
            buckets = [Bucket(len(bounds), min(len(bounds), own_caps.rows_within(int(bounds[0]))))]
        all_buckets += buckets
        if order == "sorted":
            sizes += sorted_sizes(bounds, own_caps).tolist()
        else:
            sizes += itertools.chain.from_iterable(bucket.batch_sizes() for bucket in buckets)
    return slot_order, np.array(all_buckets, dtype=np.int64), np.array(sizes, dtype=np.int64)


def in_random_order(rows: np.ndarray, row_count: int, seed: int, epoch: int) -> np.ndarray:
    """The order is keyed by row, so that copies of a row are adjacent, and can then be dealt to different batches."""
    row_mask = np.uint64((1 << row_count.bit_length()) - 1)
    keys = hashed(rows, seed=seed, epoch=epoch, purpose="rows")
    keys &= ~row_mask
    keys |= rows.astype(np.uint64)
    keys.sort()
    keys &= row_mask
    return keys.astype(rows.dtype)


def _deal_in_turn(rows: np.ndarray, batch_rows: int) -> np.ndarray:
    """Deals like cards, to whole batches and one smaller last one. Returns the batches end to end."""
    whole, rest = divmod(len(rows), batch_rows)
    with_last = rows[: rest * (whole + 1)].reshape(rest, whole + 1)
    rounds = np.concatenate([with_last[:, :whole], rows[with_last.size :].reshape(batch_rows - rest, whole)])
    return np.concatenate([rounds.T.ravel(), with_last[:, whole]])
