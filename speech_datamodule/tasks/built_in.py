"""What the built-in tasks have in common. It is written on the public members of `Task` and `Split`."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from speech_datamodule.pipeline.split import Split
from speech_datamodule.pipeline.task import Task
from speech_datamodule.table.facts import WINDOW_START
from speech_datamodule.table.table import Corpus
from speech_datamodule.workers.padding import long_tensor


class BatchFields:
    """Looks up the fields of a batch that come straight from the manifests."""

    def __init__(self, corpus: Corpus, extras: Sequence[str]) -> None:
        self.corpus, self._extras = corpus, extras
        self._has_windows = corpus.has(WINDOW_START)

    def common(self, rows: Sequence[int]) -> dict[str, Any]:
        extras: dict[str, list[Any]] = {name: [] for name in self._extras}
        for number, index in map(self.corpus.locate, rows if extras else ()):
            table = self.corpus.tables[number]
            for name, values in extras.items():
                values.append(table.value(table.column_for(name) or "", index))
        return {"ids": self.column("id", rows), "rows": long_tensor(rows), "extras": extras}

    def column(self, name: str, rows: Sequence[int]) -> Any:
        """Returns each row's cell as text, or None if no manifest has the column."""
        return self.corpus.texts(name, np.array(rows)) if self.corpus.has(name) else None

    def window_starts(self, rows: Sequence[int]) -> list[float]:
        if not self._has_windows:
            return [0.0] * len(rows)
        return [self.corpus.value(WINDOW_START, row) or 0.0 for row in rows]


class BuiltInTask(Task):
    """The DataModule's own instance holds only settings. Each split gets a copy, with what `prepare` adds to it."""

    is_guarded = False
    fields: BatchFields

    def for_split(self, split: Split) -> Task:
        task = copy.copy(self)
        task.fields = BatchFields(split.corpus, split.config.extras)
        task.prepare(split)
        return task

    def prepare(self, split: Split) -> None:
        """Stores what `load` and `collate` need for this split."""

    def columns_read(self, split: Split) -> list[str]:
        return []
