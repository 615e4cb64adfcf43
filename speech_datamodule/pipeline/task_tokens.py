"""What a task's `tokens` gives for the rows of one split."""

import contextlib
import dataclasses
import inspect
import numbers
from typing import Any

import numpy as np

from speech_datamodule.pipeline.row import Row
from speech_datamodule.pipeline.split import Split
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.state.own_settings import own_settings
from speech_datamodule.table.table import Corpus
from speech_datamodule.util.cache import digest
from speech_datamodule.util.errors import SettingsError


class TaskTokens:
    def __init__(self, task: Any, split: Split) -> None:
        self._tokens = _Tokens(task, split.corpus)
        code = ""
        with contextlib.suppress(OSError, TypeError):
            code = inspect.getsource(inspect.getmodule(task) or type(task))
        key = [describe(task), own_settings(task, "task"), digest(code), repr(split.assets)]
        self._counts = split._row_counts(self._tokens, key, width=1, stops=False, needs_text=task.needs_text)

    def counts(self) -> np.ndarray:
        """A bad row has none. It is found bad again when it is loaded."""
        return np.array(self._counts.values[0])

    def bad_rows(self) -> frozenset[int]:
        return frozenset(self._counts.bad_rows)

    def require_same_from(self, other: Any) -> None:
        """`for_split` comes after the plan, so the task that it returns must count as the planned one did."""
        row = self._counts.first_exceeded_by(dataclasses.replace(self._tokens, task=other))
        if row is not None:
            raise SettingsError(
                f"The task that {type(self._tokens.task).__name__}.for_split returned has more tokens for "
                f"{self._tokens.corpus.describe(row)} than were planned. Batches are planned before "
                "for_split, so make `tokens` depend only on the row, the assets and the task's first fields."
            )


@dataclasses.dataclass(frozen=True)
class _Tokens:
    """Calls a task's `tokens`, and checks the result."""

    task: Any
    corpus: Corpus

    def __call__(self, row: Row) -> list[int]:
        count = self.task.tokens(row)
        if not isinstance(count, numbers.Integral) or not 0 <= int(count) < 2**31:
            raise SettingsError(
                f"{type(self.task).__name__}.tokens returned {str(count)[:40]} for "
                f"{self.corpus.describe(row.number)}. Return the number of tokens, as a whole number."
            )
        return [int(count)]
