"""What a task's `tokens` gives for the rows of one split."""

import contextlib
import dataclasses
import inspect
import numbers
from typing import Any

import numpy as np

from speech_datamodule.pipeline.counting import as_columns, counted
from speech_datamodule.pipeline.row import Row, RowSource
from speech_datamodule.pipeline.split import EarlierStages, Split
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.state.own_settings import own_settings
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import checksum, digest
from speech_datamodule.util.errors import RowError, SettingsError

_ROWS_IN_SAMPLE = 100
_BAD_ROW = -1


class TaskTokens:
    def __init__(self, task: Any, split: Split, stages: EarlierStages) -> None:
        tokenizers = stages.tokenizers
        source = RowSource(
            corpus=split.corpus,
            assets=split.assets,
            tokenizer=tokenizers.for_rows() if tokenizers else None,
            extras=split.config.extras,
            rows=split.audio,
        )
        excluded = split.excluded
        is_excluded = np.zeros(len(split), dtype=bool) if excluded is None else excluded
        identity = tokenizers.identity() if tokenizers else []
        self._samples: list[tuple[_Counter, range]] = []
        parts = []
        for table, start in zip(split.corpus.tables, split.corpus.starts, strict=False):
            counter = _Counter(task, source, start, is_excluded[start : start + len(table)])
            sample = range(0, len(table), -(-len(table) // _ROWS_IN_SAMPLE))
            self._samples.append((counter, sample))
            key = None if identity is None else [table.version, identity, counter.key(sample)]
            parts.append(counted(table, counter, split.config.loader, split.config.cache, key))
        self._counts = as_columns(parts)[0]

    def counts(self) -> np.ndarray:
        """A bad row has none. It is found bad again when it is loaded."""
        return np.maximum(self._counts, 0)

    def bad_rows(self) -> frozenset[int]:
        return frozenset(np.flatnonzero(self._counts == _BAD_ROW).tolist())

    def require_same_from(self, other: Any) -> None:
        """`for_split` comes after the plan, so the task that it returns must count as the planned one did."""
        for counter, sample in self._samples:
            of_other = dataclasses.replace(counter, task=other)
            for index in sample:
                row = counter.start + index
                if 0 <= self._counts[row] < of_other.count(index):
                    raise SettingsError(
                        f"The task that {type(counter.task).__name__}.for_split returned has more tokens for "
                        f"{counter.source.corpus.describe(row)} than were planned. Batches are planned before "
                        "for_split, so make `tokens` depend only on the row, the assets and the task's first fields."
                    )


@dataclasses.dataclass(frozen=True)
class _Counter:
    """Calls a task's `tokens` on the table whose first row has the number `start`."""

    task: Any
    source: RowSource
    start: int
    is_excluded: np.ndarray

    def __call__(self, table: Table, rows: range) -> np.ndarray:
        return np.array(list(map(self.count, rows)))

    def key(self, sample: range) -> list[Any]:
        """Stands for the task's settings and code, and the files that it reads. The sample stands for other code."""
        code = ""
        with contextlib.suppress(OSError, TypeError):
            code = inspect.getsource(inspect.getmodule(self.task) or type(self.task))
        settings = [describe(self.task), own_settings(self.task, "task"), digest(code), repr(self.source.assets)]
        rows = [Row(self.source, self.start + index) for index in sample]
        counts = list(map(self._count, rows))
        return [settings, checksum(np.flatnonzero(self.is_excluded)), counts, *self.source.files_key(rows)]

    def count(self, index: int) -> int:
        return self._count(Row(self.source, self.start + index))

    def _count(self, row: Row) -> int:
        number = row.number
        index = number - self.start
        if self.is_excluded[index] or self.source.corpus.problem(number, needs_text=self.task.needs_text):
            return 0
        try:
            count = self.task.tokens(row)
        except RowError:
            return _BAD_ROW
        if not isinstance(count, numbers.Integral) or not 0 <= int(count) < 2**31:
            raise SettingsError(
                f"{type(self.task).__name__}.tokens returned {str(count)[:40]} for "
                f"{self.source.corpus.describe(number)}. Return the number of tokens, as a whole number."
            )
        return int(count)
