"""Derives whole numbers for each row of a table on the loader's workers."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from speech_datamodule.config.loading import Loader
from speech_datamodule.corpus.derived import DerivedColumn
from speech_datamodule.plan.orders import Lazy, WorkOrder
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.builder import BatchBuilder, BatchResult, BuildContext
from speech_datamodule.workers.processes import each_order

# Returns an array of (rows, width), or of (rows,) for a width of 1. Spawned workers must be able to unpickle it.
Count = Callable[[Table, range], np.ndarray]

_ROWS_AT_ONCE = 1 << 13
# Counting fewer rows than this takes about as long as starting the workers.
_LEAST_ROWS_FOR_WORKERS = 50_000


class _Counter(BatchBuilder[np.ndarray]):
    def __init__(self, table: Table, count: Count, width: int, dtype: str) -> None:
        super().__init__(BuildContext(corpus=Corpus([table]), seed=0, skips_bad_rows=False))
        self._table = table
        self._count = count
        self._width = width
        self._dtype = dtype

    def load(self, row: int, draw: Draw) -> np.ndarray:
        return self._count(self._table, range(row, row + 1))

    def build(self, order: WorkOrder, result: BatchResult) -> None:
        rows = range(order.rows[0], order.rows[-1] + 1)
        given = np.asarray(self._count(self._table, rows))
        counts = given[:, None] if given.ndim == 1 else given
        result.batch = counts.astype(self._dtype)
        if counts.shape != (len(rows), self._width) or not np.array_equal(result.batch, counts):
            raise SettingsError(
                f"`count` returned an array of {given.dtype} and shape {given.shape} for {len(rows)} rows, starting "
                f"with {self._table.describe(rows[0])}. With width={self._width}, return the shape "
                f"{len(rows), self._width}, and whole numbers that fit {result.batch.dtype}."
            )


def counted(
    table: Table, count: Count, loader: Loader, cache: Cache, key: Any, *, width: int = 1, dtype: str = "<i4"
) -> np.ndarray:
    """Returns an array of (rows, width), which is memory-mapped from the cache unless `key` is None."""
    if len(table) < _LEAST_ROWS_FOR_WORKERS:
        loader = dataclasses.replace(loader, num_workers=0)

    def on_workers(pieces: Sequence[range]) -> Iterator[np.ndarray]:
        def order_at(place: int) -> WorkOrder:
            rows = pieces[place]
            return WorkOrder(np.arange(rows.start, rows.stop), epoch=0, first_draw=rows.start)

        orders = Lazy(range(len(pieces)), order_at)
        for built in each_order(_Counter(table, count, width, dtype), orders, loader, "Counting tokens"):
            yield built.batch

    return DerivedColumn(
        cache=cache,
        kind="tokens",
        key=key,
        rows=range(len(table)),
        dtype=dtype,
        width=width,
        piece_size=_ROWS_AT_ONCE,
        compute=on_workers,
    ).load()


def as_columns(counts: Sequence[np.ndarray]) -> np.ndarray:
    """Joins the counts of several tables into the shape (width, rows). A single table's are not copied."""
    return (counts[0] if len(counts) == 1 else np.concatenate(counts)).T
