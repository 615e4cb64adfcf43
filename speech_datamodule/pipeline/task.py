"""The base class of all tasks, both users' and built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from speech_datamodule.pipeline.row import Row, RowSource
from speech_datamodule.pipeline.split import Split
from speech_datamodule.pipeline.tool_support import ToolSupport
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.state.checkpoint import SavedByFields
from speech_datamodule.table.table import Table
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.batch import Usage


class Task(ToolSupport, SavedByFields, ABC):
    """The base class of your own task, which says how rows become a batch.

    Write `load` and `collate`, and give an instance to `TaskDataModule`. Make the class a dataclass: its fields are
    then saved in checkpoints, and a resume names any that changed. docs/tasks.md teaches this step by step. Methods
    that are not listed here are for the built-in tasks, and may change between releases.

    Members: `load`, `collate`, `lengths`, `make_assets`.

    Example:
        class Unlabelled(Task):
            def load(self, row, draw):
                return row.audio()

            def collate(self, items):
                return pad(items)

        audio, lengths = TaskDataModule(Unlabelled(), root="corpus", train="train_de").batch_at(index=0)
    """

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

    def make_assets(self, split: Split) -> Mapping[str, Any]:
        """Returns a dict of values that a model depends on, such as a label map. By default it is empty.

        The values must be plain: dicts, lists, numbers and text. You read them back as `row.assets`, `split.assets` and
        `data.assets`. A checkpoint saves them, and its copy is used after a resume or `from_checkpoint`.

        Args:
            split: The training data.
        """
        return {}

    # The optional methods that the built-in tasks use. docs/architecture.md lists them.

    # True for this package's tasks, and false for users'. A built-in task fetches its own assets, and never draws from
    # the global generators, so it runs without the seeding and the other guards of `GuardedBuilder`.
    is_built_in: ClassVar[bool] = False

    # Whether a row with no text is a bad row, other than in prediction.
    needs_text: ClassVar[bool] = False

    def for_split(self, split: Split, source: RowSource) -> "Task":
        """Returns the task that workers get for this split. It may be a copy that holds more, such as a tokenizer."""
        return self

    def build_batch(self, order: WorkOrder, draws: Iterable[tuple[int, Draw]]) -> Any:
        """A faster way to make the batch that `load` and `collate` would. Returns None to use those instead."""
        return None

    def plan_training(self, split: Split) -> Training:
        return split.plan_training(split.measure(self.lengths(split)))

    def plan_evaluation(self, split: Split) -> Evaluation:
        return split.plan_evaluation(split.measure(self.lengths(split)))

    def columns_read(self, table: Table) -> list[str]:
        """The columns that must not change between a checkpoint and its resume, beyond the usual ones."""
        return table.movable_columns()

    def unsaved_settings(self, split: Split) -> dict[str, Any]:
        """Returns anything else that shapes the batches, by config key. A resume names any change in it."""
        return {}

    def measure_batch(self, batch: Any) -> Usage | None:
        """Measures a batch for `DataMonitor`. If it returns None, the audio that `load` read is measured."""
        return None
