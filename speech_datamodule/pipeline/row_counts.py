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

Count = Callable[[Row], Sequence[int]]

_ROWS_IN_SAMPLE = 100
_BAD_ROW = -1


class RowCounts:
    """`values` is an array of (width, rows), with zeros for bad and excluded rows. A `key` of None caches nothing.

    `bad_rows` are those for which `count` raised `RowError`. With `stops`, the first of those errors is raised.
    """

    def __init__(
        self, reader: Reader, source: RowSource, count: Count, key: Any, *, width: int, stops: bool, needs_text: bool
    ) -> None:
        corpus = source.corpus
        excluded = reader.excluded(corpus)
        if excluded is None:
            excluded = np.zeros(len(corpus), dtype=bool)
        config = reader.config
        self.bad_rows: list[int] = []
        self._counters = []
        parts = []
        for table, start in zip(corpus.tables, corpus.starts, strict=False):
            own = excluded[start : start + len(table)]
            counter = _Counter(source, count, width, needs_text, start, own, reader.concurrent_reads(corpus))
            sample, files = counter.sample_key(table)
            if not files:
                # Threads only pay where rows wait for storage.
                counter = dataclasses.replace(counter, threads=1)
            whole_key = None
            if key is not None:
                whole_key = [table.version, key, checksum(np.flatnonzero(own)), sample, files]
            counts = counted(table, counter, config.loader, config.cache, whole_key, width=width)
            counts, bad_rows = counter.without_bad_rows(counts, stops=stops)
            self.bad_rows += bad_rows
            self._counters.append((counter, table))
            parts.append(counts)
        self.values = as_columns(parts)

    def first_exceeded_by(self, count: Count) -> int | None:
        """Returns the first good row of a sample for which another function gives a greater number."""
        for counter, table in self._counters:
            sample = _sample_of(table)
            rows = counter.start + np.array(sample)
            others = dataclasses.replace(counter, count=count)(table, sample)
            is_exceeded = (others > self.values[:, rows].T).any(axis=1) & ~np.isin(rows, self.bad_rows)
            if is_exceeded.any():
                return int(rows[is_exceeded.argmax()])
        return None


def _sample_of(table: Table) -> range:
    return range(0, len(table), -(-len(table) // _ROWS_IN_SAMPLE))


@dataclasses.dataclass(frozen=True)
class _Counter:
    """Counts in the table whose first row has the number `start`."""

    source: RowSource
    count: Count
    width: int
    needs_text: bool
    start: int
    is_excluded: np.ndarray
    threads: int

    def __call__(self, table: Table, rows: range) -> np.ndarray:
        return np.array(list(map_in_order(self._tried, rows, self.threads)))

    def sample_key(self, table: Table) -> tuple[list[Any], list[Any]]:
        """The sample's counts stand for code that the key does not cover, and show whether files are read."""
        rows: list[Row] = []

        def noted(row: Row) -> Sequence[int]:
            rows.append(row)
            return self.count(row)

        counts = dataclasses.replace(self, count=noted)(table, _sample_of(table))
        return counts.tolist(), self.source.files_key(rows)

    def without_bad_rows(self, counts: np.ndarray, *, stops: bool) -> tuple[np.ndarray, list[int]]:
        """Tries them again, since a file that was missing may be there now. Also returns those that are still bad."""
        indices = np.flatnonzero(counts[:, 0] == _BAD_ROW)
        if not len(indices):
            return counts, []
        counts = np.array(counts)
        again = self._required if stops else self._tried
        for index, found in zip(indices, map_in_order(again, map(int, indices), self.threads), strict=True):
            counts[index] = found
        indices = indices[counts[indices, 0] == _BAD_ROW]
        counts[indices] = 0
        return counts, (self.start + indices).tolist()

    def _counted(self, index: int) -> Sequence[int]:
        number = self.start + index
        if self.is_excluded[index] or self.source.corpus.problem(number, needs_text=self.needs_text):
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
