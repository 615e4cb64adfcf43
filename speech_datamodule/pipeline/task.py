"""The base class of all tasks, both users' and built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from speech_datamodule.pipeline.planner import Planner
from speech_datamodule.pipeline.report import Report
from speech_datamodule.pipeline.row import Row
from speech_datamodule.pipeline.split import Split
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.state.checkpoint import SavedByFields
from speech_datamodule.util.rng import Draw


class Task(SavedByFields, ABC):
    """The base class of your own task, which says how rows become a batch.

    Write `load` and `collate`, and give an instance to `TaskDataModule`. Make the class a dataclass: its fields are
    then saved in checkpoints, and a resume names any that changed. docs/tasks.md teaches this step by step. The
    built-in tasks are written with these same members.

    Members: `load`, `collate`, `lengths`, `tokens`, `make_assets`, `for_split`, `plan_batches`, `columns_read`,
    `build_batch`, `measure_batch`, `make_report`.

    Attributes:
        needs_text: Set it to true on your class to make a row that lacks the text field bad, except in prediction.
        is_guarded: While this is true, the global generators are seeded for each row, and what `load` returns is
            checked against the caps and the settings. Set it to false on a tested class to save that time. It must then
            take every random number from the draw.

    Example:
        class Unlabelled(Task):
            def load(self, row, draw):
                return row.audio()

            def collate(self, items):
                return pad(items)

        audio, lengths = TaskDataModule(Unlabelled(), root="corpus", train="train_de").batch_at(index=0)
    """

    needs_text: ClassVar[bool] = False
    is_guarded: ClassVar[bool] = True

    @abstractmethod
    def load(self, row: Row, draw: Draw) -> Any:
        """Returns whatever `collate` needs from one row. It runs in a worker, once for each row of a batch.

        The result must depend only on the row, the draw and the task's fields, so keep no counter or other state.

        Args:
            row: The row to read.
            draw: This use of the row. Take random numbers from `draw.generator`.

        Raises:
            RowError: Raise it to mark the row as bad, so that `on_error="skip"` can skip it. Any other exception always
                stops the run.
        """

    @abstractmethod
    def collate(self, items: list[Any]) -> Any:
        """Returns the batch. Tensors in dicts, lists, tuples and dataclasses are pinned and moved to the device.

        Args:
            items: What `load` returned for each row of the batch.
        """

    def lengths(self, split: Split) -> np.ndarray:
        """Returns an array of the seconds that each row takes up in a batch. Override it if your task crops.

        Batches are capped and bucketed by these lengths, which by default are the whole rows'. They must not be
        shorter than what `load` returns. If that would take a batch over its cap, the run stops.

        Args:
            split: The training data, or one evaluation set.
        """
        return split.seconds

    def tokens(self, row: Row) -> int:
        """Returns the row's number of tokens. Define it to use `batching.max_tokens`, `filter.max_tokens` and the like.

        It is called once for each row, on the workers, and the results are cached. If `load` chooses its tokens at
        random, return the most that it can give. This comes before `for_split`, and cannot use what that adds.

        Args:
            row: The row. It has its cells, its `seconds`, the `assets` and the `tokenizer`, but no features.
        """
        raise NotImplementedError

    def make_assets(self, split: Split) -> Mapping[str, Any]:
        """Returns a dict of values that a model depends on, such as a label map. By default it is empty.

        The values must be plain: dicts, lists, numbers and text. You read them back as `row.assets`, `split.assets` and
        `data.assets`. A checkpoint saves them, and its copy is used after a resume or `from_checkpoint`.

        Args:
            split: The training data.
        """
        return {}

    def for_split(self, split: Split) -> "Task":
        """Returns the task that loads this split's rows. By default that is this one.

        Override it to work something out once, and to hand it to the workers in a copy. Do not keep the split itself.

        Args:
            split: The training data, or one evaluation set.
        """
        return self

    def plan_batches(self, split: Split, planner: Planner) -> Training | Evaluation:
        """Returns the split's batches. By default they are planned from `lengths`, and from `tokens` if needed.

        Args:
            split: The training data, or one evaluation set.
            planner: Makes the plan.
        """
        return planner.by_length(self.lengths(split), rounds_up=True)

    def columns_read(self, split: Split) -> list[str]:
        """Returns the manifest's own columns that the task reads. A resume compares those, and `pack` keeps them.

        By default that is all of them, apart from absolute paths. The standard columns are always compared.

        Args:
            split: One manifest.
        """
        return split.corpus.tables[0].movable_columns()

    def build_batch(self, order: WorkOrder, draws: Iterable[tuple[int, Draw]]) -> Any:
        """Returns the batch that `load` and `collate` would, by some faster way for all its rows at once.

        If it returns None or raises `RowError`, those two are used instead. By default it returns None.

        Args:
            order: Has the `rows`' numbers as an array, the `epoch`, and the number of the `first_draw`.
            draws: Each row's number and its draw.
        """
        return None

    def measure_batch(self, batch: Any) -> tuple[list[int], list[float], float, float | None] | None:
        """Tells `DataMonitor` how much of a batch is padding. With None, the audio that `load` read is counted.

        Args:
            batch: What `collate` returned.

        Returns:
            A list of the rows' numbers, a list of their lengths, the padded length, and the seconds in one step, which
            is None for tokens.
        """
        return None

    def make_report(self, split: Split) -> Report:
        """Returns what the task has to tell `prepare`, `check` and `inspect`. By default that is nothing.

        Args:
            split: The rows to report on.
        """
        return Report(split)


def counts_tokens(task: Task) -> bool:
    """Whether the task has its own `tokens` method. It may have a field of that name instead."""
    return callable(task.tokens) and type(task).tokens is not Task.tokens
