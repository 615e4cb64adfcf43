"""Has a Trainer cast each batch to its precision on the device.

Under `bf16-true` and the like, Lightning casts on the CPU and then moves the result, which is not in pinned memory.
"""

import dataclasses
import sys
from typing import Any

import torch
from lightning.pytorch import Trainer

from speech_datamodule.lightning import internals
from speech_datamodule.workers.containers import DeviceFeatures, has_pinned_tensor, map_tensors, pinned

# The packages whose hooks only move a batch or only cast it, so that their order makes no difference.
_KNOWN_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning", "speech_datamodule")


class LateCast:
    """Takes the place of the precision plugin's `convert_input` and of the strategy's `batch_to_device`.

    A loop calls them in turn. The cast comes between `transfer_batch_to_device` and `on_after_batch_transfer`.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._convert_input = trainer.precision_plugin.convert_input
        self._batch_to_device = trainer.strategy.batch_to_device
        self._is_cast_owed = False

    @classmethod
    def attach_to(cls, trainer: Trainer) -> None:
        plugin = trainer.precision_plugin
        if not isinstance(getattr(plugin.convert_input, "__self__", None), cls):
            late = cls(trainer)
            vars(plugin)["convert_input"] = late.convert_input
            vars(trainer.strategy)["batch_to_device"] = late.batch_to_device

    def convert_input(self, data: Any) -> Any:
        # A model that fetches its own batches calls this too, and may move them in any way.
        if not internals.is_in_loop(sys._getframe(1)):
            return self._convert_input(data)
        self._is_cast_owed = self._may_cast_late()
        if self._is_cast_owed:
            return data
        cast = self._cast(data)
        if cast is not data and has_pinned_tensor(data):
            return pinned(cast)
        return cast

    def batch_to_device(self, batch: Any, *positional: Any, **named: Any) -> Any:
        if not self._is_cast_owed:
            return self._batch_to_device(batch, *positional, **named)
        self._is_cast_owed = False
        trainer = self._trainer
        index = named["dataloader_idx"]
        moved = internals.call_batch_hook(
            trainer, "transfer_batch_to_device", batch, trainer.strategy.root_device, index
        )
        return internals.call_batch_hook(trainer, "on_after_batch_transfer", self._cast(moved), index)

    def _may_cast_late(self) -> bool:
        """A user's own hook expects a batch that is cast already, and the tensors that it makes keep their types."""
        trainer = self._trainer
        # MPS cannot hold a float64 tensor, even until it is cast.
        if trainer.strategy.root_device.type == "mps":
            return False
        hooks: list[Any] = [self._convert_input, self._batch_to_device]
        for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None)):
            if owner is not None:
                hooks += [owner.on_before_batch_transfer, owner.transfer_batch_to_device]
        return all(str(getattr(hook, "__module__", "")).partition(".")[0] in _KNOWN_PACKAGES for hook in hooks)

    def _cast(self, batch: Any) -> Any:
        try:
            return self._convert_input(batch)
        except ValueError as error:
            if not isinstance(error.__cause__, dataclasses.FrozenInstanceError):
                raise
        # Lightning refuses frozen dataclasses. It gets DeviceFeatures whole, so that their samples stay as they are.
        return map_tensors(batch, self._convert_input, kind=(torch.Tensor, DeviceFeatures))
