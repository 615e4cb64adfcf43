"""Whole numbers that a task works out from each `Row`, which may depend on files that the row names."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from speech_datamodule.corpus.reader import Reader
from speech_datamodule.pipeline.counting import as_columns, counted
from speech_datamodule.pipeline.row import Row, RowSource
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import checksum
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.parallel import map_in_order

_ROWS_IN_SAMPLE = 100
_BAD_ROW = -1


def row_counts(
    reader: Reader, source: RowSource, count: Callable[[Row], Sequence[int]], key: Any, *, width: int, stops: bool
) -> np.ndarray:
    """Returns an array of (width, rows), with zeros for bad and excluded rows. A `key` of None caches nothing."""
    corpus = source.corpus
    excluded = reader.excluded(corpus)
    if excluded is None:
        excluded = np.zeros(len(corpus), dtype=bool)
    config = reader.config
    parts = []
    for table, start in zip(corpus.tables, corpus.starts, strict=False):
        own = excluded[start : start + len(table)]
        counter = _Counter(source, count, width, start, own, reader.concurrent_reads(corpus))
        whole_key = None
        if key is not None:
            whole_key = [table.version, key, checksum(np.flatnonzero(own)), counter.sample_key(table)]
        counts = counted(table, counter, config.loader, config.cache, whole_key, width=width)
        parts.append(counter.without_bad_rows(counts, stops=stops))
    return as_columns(parts)


@dataclasses.dataclass(frozen=True)
class _Counter:
    """Counts in the table whose first row has the number `start`."""

    source: RowSource
    count: Callable[[Row], Sequence[int]]
    width: int
    start: int
    is_excluded: np.ndarray
    threads: int

    def __call__(self, table: Table, rows: range) -> np.ndarray:
        return np.array(list(map_in_order(self._tried, rows, self.threads)))

    def sample_key(self, table: Table) -> list[Any]:
        """The sample's counts stand for code that the key does not cover, and show whether files are read."""
        rows: list[Row] = []

        def noted(row: Row) -> Sequence[int]:
            rows.append(row)
            return self.count(row)

        counts = dataclasses.replace(self, count=noted)(table, range(0, len(table), -(-len(table) // _ROWS_IN_SAMPLE)))
        return [counts.tolist(), *self.source.files_key(rows)]

    def without_bad_rows(self, counts: np.ndarray, *, stops: bool) -> np.ndarray:
        """Tries them again, since a file that was missing may be there now."""
        indices = np.flatnonzero(counts[:, 0] == _BAD_ROW)
        if not len(indices):
            return counts
        counts = np.array(counts)
        again = self._required if stops else self._tried
        for index, found in zip(indices, map_in_order(again, map(int, indices), self.threads), strict=True):
            counts[index] = np.maximum(found, 0)
        return counts

    def _counted(self, index: int) -> Sequence[int]:
        number = self.start + index
        if self.is_excluded[index] or self.source.corpus.problem(number, needs_text=False):
            return [0] * self.width
        return self.count(Row(self.source, number))

    def _tried(self, index: int) -> Sequence[int]:
        try:
            return self._counted(index)
        except RowError:
            return [_BAD_ROW] * self.width

    def _required(self, index: int) -> Sequence[int]:
        try:
            return self._counted(index)
        except RowError as error:
            row = self.source.corpus.describe(self.start + index)
            raise RowError(f"{row}: {error} To skip bad rows, set data.on_error=skip.") from error
