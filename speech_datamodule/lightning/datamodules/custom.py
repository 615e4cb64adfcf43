"""The DataModule for a user's own task."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden

from speech_datamodule.lightning.datamodules.base import FrontEndDataModule
from speech_datamodule.lightning.datamodules.settings import takes
from speech_datamodule.tasks.custom import TaskConfig
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.workers.containers import on_device


class TaskDataModule(FrontEndDataModule):
    """Serves the batches of your own `Task`. See docs/tasks.md.

    `features`, `normalize`, `transforms` and `augment` apply where the task calls `row.features` or
    `row.inputs`.

    Members: `assets`, `tokenizer`, `vocab_size`, `feature_size`, `inputs_from`.

    Example:
        class Samples(Task):
            def load(self, row, draw):
                return row.audio()

            def collate(self, items):
                return pad(items)

        data = TaskDataModule(Samples(), root="corpus", train="train_en")
        samples, lengths = next(iter(data.train_dataloader()))
    """

    @takes(TaskConfig)
    def __init__(self, *positional: Any, **named: Any) -> None:
        # Passed by name, or Jedi would leave the first argument out of its list.
        first = TaskConfig.signature().bind_partial(*positional).arguments
        super().__init__(TaskConfig(**first, **named))

    @property
    def assets(self) -> Mapping[str, Any]:
        """What the task's `make_assets` returned, or a checkpoint's copy of that."""
        return self._pipeline.task_assets()

    @property
    def tokenizer(self) -> TokenizerLike:
        """What `row.tokenizer` gives. It is trained or loaded when it is first needed."""
        return self._pipeline.first_split().tokenizer

    @property
    def vocab_size(self) -> int:
        """The tokenizer's number of ids, with the special tokens and the CTC blank."""
        return self.tokenizer.vocab_size

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Unlike Lightning's own, this takes frozen dataclasses, and copies while the GPU is still computing."""
        model = self.trainer and self.trainer.lightning_module
        if model and is_overridden("transfer_batch_to_device", model):
            return model.transfer_batch_to_device(batch, device, dataloader_idx)
        move = functools.partial(move_data_to_device, device=device)
        if hasattr(batch, "to"):
            return move(batch)
        return on_device(batch, device, move_other=move)
