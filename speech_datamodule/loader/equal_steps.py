"""Keeps a rank's number of evaluation steps when all the rows of a batch turn out to be bad.

A model that syncs at each step would otherwise hang. Repeating a row would change the metrics, so we split a batch.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.workers.builder import BatchBuilder, BatchResult

_MOST_BATCHES_HELD = 8


def with_equal_steps(
    results: Iterable[BatchResult],
    orders: Sequence[WorkOrder],
    builder: BatchBuilder,
    report_missing: Callable[[int], None],
) -> Iterator[BatchResult]:
    """Yields one result for each order. The last batches may be bad, so some good ones are held back to split."""
    held: deque[tuple[BatchResult, WorkOrder]] = deque()
    owed = 0
    for number, (built, order) in enumerate(zip(results, orders, strict=True), start=1):
        if built.batch is None:
            owed += 1
        else:
            held.append((built, order))
        to_come = len(orders) - number
        while held and (
            len(held) > _MOST_BATCHES_HELD or sum(_spare_rows(later) for later, _ in list(held)[1:]) >= to_come
        ):
            oldest, its_order = held.popleft()
            extra = min(owed, _spare_rows(oldest))
            owed -= extra
            yield from _split(oldest, its_order, extra + 1, builder) if extra else [oldest]
    if owed:
        report_missing(owed)


def _spare_rows(built: BatchResult) -> int:
    return built.drawn - len(built.problems) - 1


def _split(built: BatchResult, order: WorkOrder, parts: int, builder: BatchBuilder) -> Iterator[BatchResult]:
    """Splits a batch into parts that each have a good row. This is rare, so they are built here and not in a worker."""
    good = np.flatnonzero(~np.isin(order.rows, [row for row, _ in built.problems]))
    edges = [0, *(int(good[len(good) * part // parts]) for part in range(1, parts)), len(order.rows)]
    for start, stop in itertools.pairwise(edges):
        piece = builder[order.part(start, stop)]
        if piece.error:
            raise piece.error
        piece.order = order.part(start, stop)
        yield piece
