"""Finds the tensors in a batch of any shape, and copies them to a GPU while it is still computing."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any], other: Callable[[Any], Any] | None = None) -> Any:
    """Returns a copy with `change` applied to each tensor in dicts, lists, tuples and dataclasses.

    `other` is applied to any object that is none of those, nor None, text or a number.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(type(value), "with_tensors"):
        return value.with_tensors(change)
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change, other) for item in value]
        # A named tuple is made from a list by its `_make`.
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for name, item in value.items():
            mapping[name] = map_tensors(item, change, other)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Copied and not constructed again, since its __post_init__ has already run, and it may be frozen.
        copied = copy.copy(value)
        for name in {*getattr(value, "__dict__", ()), *(field.name for field in dataclasses.fields(value))}:
            if hasattr(value, name):
                object.__setattr__(copied, name, map_tensors(getattr(value, name), change, other))
        return copied
    return other(value) if other else value


def pinned(batch: Any) -> Any:
    """Returns the batch in pinned memory. As in torch, an object may have its own `pin_memory` method."""

    def pin(value: Any) -> Any:
        return value.pin_memory() if hasattr(value, "pin_memory") else value

    return pin(batch) if hasattr(batch, "pin_memory") else map_tensors(batch, pin, pin)


@functools.cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


@contextlib.contextmanager
def copying_to(device: torch.device, non_blocking: bool) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Yields a function that moves a tensor. Only work that is queued after the block waits for the copies."""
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
