"""Computes two counts for each row of a table on the loader's workers, and caches them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.config.loading import Loader
from speech_datamodule.plan.orders import Lazy, WorkOrder
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.cache import Cache, despite_deletion
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.builder import BatchBuilder, BatchResult, BuildContext
from speech_datamodule.workers.processes import each_order

# Returns an array of shape (rows, 2). Spawned workers must be able to unpickle it.
Count = Callable[[Table, range], np.ndarray]

_ROWS_AT_ONCE = 1 << 13
# Counting fewer rows than this takes about as long as starting the workers.
_LEAST_ROWS_FOR_WORKERS = 50_000


class _Counter(BatchBuilder[np.ndarray]):
    def __init__(self, table: Table, count: Count) -> None:
        super().__init__(BuildContext(corpus=Corpus([table]), seed=0, skips_bad_rows=False))
        self._table, self._count = table, count

    def load(self, row: int, draw: Draw) -> np.ndarray:
        return self._count(self._table, range(row, row + 1))

    def build(self, order: WorkOrder, result: BatchResult) -> None:
        result.batch = self._count(self._table, range(order.rows[0], order.rows[-1] + 1)).astype("<i4")


def counted(table: Table, count: Count, loader: Loader, cache: Cache, key: Any) -> np.ndarray:
    """Returns the counts, memory-mapped from the cache. With no `key`, they may have any shape and are not cached."""
    if key is None:
        return np.concatenate(list(_parts(table, count, loader)))

    def write(path: Path) -> None:
        with path.open("wb") as file:
            header = {"descr": "<i4", "fortran_order": False, "shape": (len(table), 2)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(part.tobytes() for part in _parts(table, count, loader))

    return np.asarray(despite_deletion(lambda: np.load(cache.file("tokens", key, ".npy", write), mmap_mode="r")))


def as_columns(counts: Sequence[np.ndarray]) -> np.ndarray:
    """Joins the counts of several tables into the shape (2, rows). A single table's are not copied."""
    return (counts[0] if len(counts) == 1 else np.concatenate(counts)).T


def _parts(table: Table, count: Count, loader: Loader) -> Iterator[np.ndarray]:
    def order_at(start: int) -> WorkOrder:
        return WorkOrder(np.arange(start, min(start + _ROWS_AT_ONCE, len(table))), epoch=0, first_draw=start)

    if len(table) < _LEAST_ROWS_FOR_WORKERS:
        loader = dataclasses.replace(loader, num_workers=0)
    orders = Lazy(range(0, len(table), _ROWS_AT_ONCE), order_at)
    return (built.batch for built in each_order(_Counter(table, count), orders, loader, "Counting tokens"))
