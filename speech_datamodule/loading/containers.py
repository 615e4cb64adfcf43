"""Finds the tensors in a batch of any shape."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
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
