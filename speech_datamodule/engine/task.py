"""What a task is. Users' tasks and our own are written on this one contract."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from speech_datamodule.engine.row import Row, RowSource
from speech_datamodule.engine.split import Split
from speech_datamodule.engine.tool_support import ToolSupport
from speech_datamodule.loading.batch import Usage
from speech_datamodule.manifests.table import Table
from speech_datamodule.resume.checkpoint import SavedByFields
from speech_datamodule.rng import Draw
from speech_datamodule.sampling.orders import WorkOrder
from speech_datamodule.sampling.plans import Evaluation, Training


class Task(ToolSupport, SavedByFields, ABC):
    """Says how rows become a batch. Write `load` and `collate`, and give the task to `TaskDataModule`.

    Make it a dataclass. Its fields are then saved in checkpoints, and a changed one is named at a resume.

        @dataclass(frozen=True)
        class Unlabelled(Task):
            def load(self, row, draw):
                return row.audio()

            def collate(self, items):
                audio, lengths = pad(items)
                return {"audio": audio, "lengths": lengths}

    docs/tasks.md teaches these two methods, `lengths` and `make_assets`. The rest are for the built-in tasks.
    """

    @abstractmethod
    def load(self, row: Row, draw: Draw) -> Any:
        """Returns anything that `collate` needs of one row. It runs in a worker, and must keep no state.

        Take random numbers from `draw.generator`. Raise `RowError` for a row that `on_error=skip` may skip.
        """

    @abstractmethod
    def collate(self, items: list[Any]) -> Any:
        """Returns the batch. Tensors in dicts, lists, tuples and dataclasses are pinned and moved to the device."""

    def lengths(self, split: Split) -> np.ndarray:
        """The seconds that each row takes up in a batch, which batches are planned from. Override it if you crop."""
        return split.seconds

    def make_assets(self, split: Split) -> Mapping[str, Any]:
        """Plain values that a model depends on, such as a label map. They are read back as `row.assets`.

        It is given the training data. A checkpoint holds the result, which then replaces what the data would give.
        """
        return {}

    # The optional methods that the built-in tasks use. docs/architecture.md lists them.

    # Our own tasks never draw from the global generators, so they are spared the time that seeding those takes.
    is_built_in: ClassVar[bool] = False

    # Whether a row with no text is a bad row, other than in prediction.
    needs_text: ClassVar[bool] = False

    def for_split(self, split: Split, source: RowSource) -> "Task":
        """The task that workers get for this split. It may be a copy that holds more, such as a tokenizer."""
        return self

    def build_batch(self, order: WorkOrder, draws: Iterable[tuple[int, Draw]]) -> Any:
        """A faster way to the batch that `load` and `collate` would give. None means that they must be used."""
        return None

    def plan_training(self, split: Split) -> Training:
        return split.plan_training(split.measure(self.lengths(split)))

    def plan_evaluation(self, split: Split) -> Evaluation:
        return split.plan_evaluation(split.measure(self.lengths(split)))

    def columns_read(self, table: Table) -> list[str]:
        """The columns that must not change between a checkpoint and its resume, beyond the usual ones."""
        return table.movable_columns()

    def unsaved_settings(self, split: Split) -> dict[str, Any]:
        """What else shapes the batches, by config key. A change in it is named at a resume."""
        return {}

    def measure_batch(self, batch: Any) -> Usage | None:
        """For `DataMonitor`. With None, the audio that `load` read is measured."""
        return None
