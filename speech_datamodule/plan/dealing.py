"""Gives every rank the same number of batches. Batch k goes to rank k % world_size."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Sequence

import numpy as np

from speech_datamodule.plan.batching import Caps
from speech_datamodule.plan.buckets import sorted_sizes
from speech_datamodule.plan.orders import Plan, WorkOrder, cut, joined
from speech_datamodule.plan.slots import longest_first
from speech_datamodule.plan.token_caps import sizes_in_order
from speech_datamodule.util.errors import SettingsError


def split_to(orders: Sequence[WorkOrder], count: int, row_multiple: int = 1) -> Sequence[WorkOrder]:
    """Splits the last batches until there are `count`, or every batch has one row. Nothing is repeated."""
    wanted = count - len(orders)
    tail: list[WorkOrder] = []
    spare_rows = 0
    while len(tail) < len(orders) and (len(tail) < wanted or spare_rows < wanted):
        tail.append(orders[-1 - len(tail)])
        spare_rows += len(tail[-1].rows) - 1
    tail.reverse()

    parts = [1] * len(tail)
    largest = [(-float(len(order.rows)), index) for index, order in enumerate(tail)]
    heapq.heapify(largest)
    for _ in range(min(wanted, spare_rows)):
        index = largest[0][1]
        parts[index] += 1
        heapq.heapreplace(largest, (-len(tail[index].rows) / parts[index], index))
    pieces = [piece for order, n in zip(tail, parts, strict=True) for piece in _split(order, n, row_multiple)]
    return joined(orders[: len(orders) - len(tail)], pieces)


def _split(order: WorkOrder, parts: int, row_multiple: int) -> list[WorkOrder]:
    size = len(order.rows)
    unit = row_multiple if size // row_multiple >= parts else 1
    edges = [size // unit * part // parts * unit for part in range(parts)]
    return [order.part(start, stop) for start, stop in itertools.pairwise([*edges, size])]


def steps_per_epoch(plan: Plan, world_size: int) -> int:
    if plan.draw_count < world_size:
        raise SettingsError(
            f"data.train gives {plan.draw_count} row(s) an epoch, too few for {world_size} ranks to have a batch "
            "each. Add data, or use fewer devices."
        )
    return min(-(-plan.batch_count // world_size), plan.draw_count // world_size)


def accumulation_for(batches_per_step: int, world_size: int) -> int:
    """Returns how many of an optimizer step's batches each rank takes."""
    if batches_per_step % world_size:
        small = [count for count in range(1, math.isqrt(batches_per_step) + 1) if batches_per_step % count == 0]
        fitting = sorted({*small, *(batches_per_step // count for count in small)})
        raise SettingsError(
            f"{world_size} ranks cannot share the {batches_per_step} batches of data.batching.batches_per_step. Use "
            f"one of these numbers of ranks: {', '.join(map(str, fitting))}. For a new run, you can also set it to "
            f"{batches_per_step + -batches_per_step % world_size}."
        )
    return batches_per_step // world_size


def deal_epoch(plan: Plan, epoch: int, world_size: int, row_multiple: int) -> Sequence[WorkOrder]:
    count = steps_per_epoch(plan, world_size) * world_size
    if count < plan.batch_count:
        return plan.single_draws(epoch, count)
    return split_to(plan.epoch(epoch, world_size), count, row_multiple)


def evaluation_batches(
    lengths: np.ndarray, rows: np.ndarray, caps: Caps, tokens: np.ndarray | None = None
) -> Sequence[WorkOrder]:
    """Returns batches that hold every row once, longest first, and are as few as the caps allow."""
    rows, caps = rows[longest_first(lengths[rows])], dataclasses.replace(caps, row_multiple=1)
    sizes = sorted_sizes(lengths[rows], caps) if tokens is None else sizes_in_order(lengths[rows], tokens[rows], caps)
    return cut(rows, sizes, epoch=0)


def deal_evaluation(orders: Sequence[WorkOrder], world_size: int) -> Sequence[WorkOrder]:
    """Gives all ranks equal steps if there are enough rows. With fewer rows than ranks, each row is a batch."""
    dealt = split_to(orders, len(orders) + -len(orders) % world_size)
    return dealt if len(dealt) % world_size == 0 or len(dealt) < world_size else orders
