"""Finds the tensors in a batch of any shape, and copies them to a GPU while it is still computing."""

import contextlib
import copy
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch

from speech_datamodule.features.batched import DeviceWork


class LazyInput(ABC):
    """One row's input that is not computed yet. `pad` computes it, straight into the batch."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int:
        """Returns the number of frames or samples that it will have."""

    @abstractmethod
    def padded(self, items: Sequence[Any]) -> "torch.Tensor | DeviceFeatures":
        """Returns the batch of these inputs, which are all of this one's split."""

    @abstractmethod
    def concatenated(self, items: Sequence[Any]) -> torch.Tensor:
        """Returns these inputs end to end."""


@dataclasses.dataclass(eq=False)
class DeviceFeatures:
    """A batch's features that are computed when it is moved, for data.features_on_device."""

    # It has no frames. A training loop casts it, which tells us the precision that the model wants.
    placeholder: torch.Tensor
    work: DeviceWork

    @property
    def shape(self) -> torch.Size:
        """The shape that the features will have."""
        rows, _, width = self.placeholder.shape
        return torch.Size((rows, self.work.padded_steps, width))

    def with_tensors(self, change: Callable[[torch.Tensor], Any]) -> "DeviceFeatures":
        return DeviceFeatures(change(self.placeholder), self.work.with_tensors(change))

    def computed(self) -> torch.Tensor:
        return self.work.run().to(self.placeholder.dtype)

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> torch.Tensor:
        return on_device(self, device, non_blocking)


def on_device(
    batch: Any,
    device: torch.device | str | int,
    non_blocking: bool | None = None,
    move_other: Callable[[Any], Any] | None = None,
) -> Any:
    """Moves a batch of any shape, and computes the features that were left to the device."""
    device = torch.device(device)
    with copying_to(device, non_blocking) as copy:
        moved = map_tensors(batch, copy, move_other)
    return map_tensors(moved, DeviceFeatures.computed, kind=DeviceFeatures)


def map_tensors(
    value: Any,
    change: Callable[[Any], Any],
    other: Callable[[Any], Any] | None = None,
    kind: type | tuple[type, ...] = torch.Tensor,
) -> Any:
    """Returns a copy with `change` applied to each tensor in dicts, lists, tuples and dataclasses.

    `other` is applied to any object that is none of those, nor None, text or a number. `kind` looks for another class
    in place of tensors.
    """
    if isinstance(value, kind):
        return change(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, LazyInput):
        return other(value) if other else value
    if kind is torch.Tensor and hasattr(type(value), "with_tensors"):
        return value.with_tensors(change)
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change, other, kind) for item in value]
        # A named tuple is made from a list by its `_make`.
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for name, item in value.items():
            mapping[name] = map_tensors(item, change, other, kind)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Copied and not constructed again, since its __post_init__ has already run, and it may be frozen.
        copied = copy.copy(value)
        for name in {*getattr(value, "__dict__", ()), *(field.name for field in dataclasses.fields(value))}:
            if hasattr(value, name):
                object.__setattr__(copied, name, map_tensors(getattr(value, name), change, other, kind))
        return copied
    return other(value) if other else value


def pinned(batch: Any) -> Any:
    """Returns the batch in pinned memory. As in torch, an object may have its own `pin_memory` method."""

    def pin(value: Any) -> Any:
        return value.pin_memory() if hasattr(value, "pin_memory") else value

    return pin(batch) if hasattr(batch, "pin_memory") else map_tensors(batch, pin, pin)


def has_pinned_tensor(batch: Any) -> bool:
    found: list[bool] = []

    def look(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor.is_pinned())
        return tensor

    map_tensors(batch, look)
    return any(found)


@functools.cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


@contextlib.contextmanager
def copying_to(device: torch.device, non_blocking: bool | None) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Yields a function that moves a tensor. Only work that is queued after the block waits for the copies."""
    if non_blocking is None:
        # As in Lightning. A copy to one of these could be read before it has arrived.
        non_blocking = device.type not in ("cpu", "mps")
    copies: list[torch.Tensor] = []

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not (device.type == "cuda" and non_blocking and tensor.is_pinned()):
            return tensor.to(device, non_blocking=non_blocking)
        # On the model's own stream, a copy would queue behind the model's kernels.
        with torch.cuda.stream(_copy_stream(torch.cuda.current_stream(device).device_index)):
            copies.append(tensor.to(device, non_blocking=True))
        return copies[-1]

    yield copy
    if copies:
        model_stream = torch.cuda.current_stream(device)
        model_stream.wait_stream(_copy_stream(model_stream.device_index))
        for tensor in copies:
            # Otherwise the next copy could reuse this memory while the model is still reading it.
            tensor.record_stream(model_stream)
