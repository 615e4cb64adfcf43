"""The base classes of the built-in tasks' batches."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from speech_datamodule.features.batched import DeviceWork
from speech_datamodule.workers.containers import DeviceFeatures, copying_to, map_tensors

AnyBatch = TypeVar("AnyBatch", bound="Batch")


class Usage(NamedTuple):
    """How much of a batch is data, for `DataMonitor`. Lengths count steps of `step_seconds`, or else tokens."""

    rows: list[int]
    lengths: list[float]
    padded_length: float
    step_seconds: float | None


# Not frozen, since Lightning sets fields when it casts a batch to another precision.
@dataclasses.dataclass(kw_only=True, eq=False)
class Batch:
    ids: list[str]
    rows: Tensor
    extras: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    skipped: list[str] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)

    def pin_memory(self: AnyBatch) -> AnyBatch:
        """Returns a copy of the batch whose tensors are in pinned memory."""
        return self.with_tensors(lambda tensor: tensor.pin_memory())

    def to(self: AnyBatch, device: torch.device | str | int, non_blocking: bool | None = None) -> AnyBatch:
        """Returns the batch on that device.

        Args:
            device: Where to move its tensors.
            non_blocking: As in torch. None is true except for the CPU and MPS, since Lightning does not pass it.
        """
        with copying_to(torch.device(device), non_blocking) as copy:
            moved = self.with_tensors(copy)
        moved.finish_on_device()
        return moved

    def with_tensors(self: AnyBatch, change: Callable[[Tensor], Any]) -> AnyBatch:
        # Our lists hold text, and searching them for tensors would only take time.
        changed = {
            name: map_tensors(value, change)
            for name, value in vars(self).items()
            if value is not None and not isinstance(value, list) and name != "extras"
        }
        return dataclasses.replace(self, **changed)

    def finish_on_device(self) -> None:
        """Does the work that the worker left to the device."""


@dataclasses.dataclass(kw_only=True, eq=False)
class SpeechBatch(Batch):
    inputs: Tensor
    input_lengths: Tensor
    # Where each input starts in its row. It is not a tensor, so that training in low precision cannot round it.
    start_seconds: list[float] = dataclasses.field(default_factory=list)
    # With data.features_on_device, `to` computes `inputs` from this.
    _pending: DeviceWork | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        given: Any = self.inputs
        if isinstance(given, DeviceFeatures):
            self.inputs = given.placeholder
            self._pending = given.work

    def finish_on_device(self) -> None:
        if self._pending:
            self.inputs, self._pending = self._pending.run().to(self.inputs.dtype), None

    def measure(self, step_seconds: float, time_axis: int = 1) -> Usage:
        steps = self._pending.padded_steps if self._pending else self.inputs.shape[time_axis]
        return Usage(self.rows.tolist(), self.input_lengths.tolist(), steps, step_seconds)
