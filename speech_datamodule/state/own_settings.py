"""The settings of a user's own extractor, transform or function, which are its fields and plain attributes."""

import dataclasses
import enum
import functools
import inspect
import itertools
import math
import numbers
import os
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from speech_datamodule.config.options import is_built_in
from speech_datamodule.state.checkpoint import is_built_in_option_group
from speech_datamodule.state.secrets import is_secret_field
from speech_datamodule.util.cache import digest
from speech_datamodule.util.urls import is_url, without_secrets

_MOST_LEVELS, _MOST_VALUES_READ = 5, 10_000
_MOST_ITEMS_KEPT, _LONGEST_TEXT_KEPT = 200, 24
_MOST_KEYS_OF_A_CONFIG = 1000
# A component may hold these to look at the run, but they are not its settings.
_PARTS_OF_A_RUN = ("Trainer", "LightningModule", "LightningDataModule")
# A mapping with such a key is a whole program's config, much of which differs at every resume.
_NAMES_A_CHECKPOINT = re.compile("ckpt|checkpoint|resume|restore", re.IGNORECASE)
_SECRET_NAME = re.compile("key|token|secret|pass|credential|auth", re.IGNORECASE)


def own_settings(setting: Any, key: str) -> dict[str, Any]:
    """Returns plain values, by config key, that change when the settings of a user's object in `setting` do."""
    if is_built_in_option_group(type(setting)):
        inner = {f"{key}.{field.name}": getattr(setting, field.name) for field in dataclasses.fields(setting)}
    elif isinstance(setting, Mapping):
        inner = {f"{key}.{name}": item for name, item in setting.items()}
    elif isinstance(setting, list | tuple):
        inner = {f"{key}[{place}]": item for place, item in enumerate(setting)}
    else:
        is_plain = setting is None or isinstance(setting, numbers.Number | str | os.PathLike)
        try:
            return {} if is_plain else _flattened(setting, key, _MOST_LEVELS)
        except Exception:  # Inspecting an unknown object can run any code. If that fails, only its name is compared.
            return {}
    return {name: value for inner_key, item in inner.items() for name, value in own_settings(item, inner_key).items()}


def _flattened(value: Any, key: str, levels: int) -> dict[str, Any]:
    """Flattens a value to plain values by key."""
    if isinstance(value, np.generic | enum.Enum):
        value = value.item() if isinstance(value, np.generic) else value.name
    if value is None or isinstance(value, bool | int):
        return {key: value}
    if isinstance(value, float):
        return {key: float(f"{value:.12g}") if math.isfinite(value) else str(value)}
    if isinstance(value, str | os.PathLike):
        return _of_text(value, key)
    if isinstance(value, np.ndarray | torch.Tensor):
        return {key: _of_array(value)}
    if levels == 0 or inspect.ismodule(value) or _is_whole_config(value, levels):
        return {}
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    if isinstance(value, Sequence | Set | Mapping):
        items = sorted(value, key=str) if isinstance(value, Set) else value
        named = itertools.islice(items.items() if isinstance(items, Mapping) else enumerate(items), _MOST_VALUES_READ)
        found = f"{len(value)} items"
        kept = {name: item for name, item in named if isinstance(name, str | int)}
        inner = {f"{key}[{without_secrets(str(name))}]": item for name, item in _public(value, kept).items()}
    else:
        # Objects from the standard library, such as a logger, a file or a lock, hold no settings.
        is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names and not callable(value)
        found = getattr(value, "__name__", type(value).__name__)
        attributes = {} if is_standard else _public(value, _attributes(value))
        inner = {f"{key}.{name}": item for name, item in attributes.items()}
    flat: dict[str, Any] = {}
    for inner_key, item in inner.items():
        flat |= _flattened(item, inner_key, levels - 1)
    return {key: f"{found} with the digest {digest(flat)[:8]}"} if len(flat) > _MOST_ITEMS_KEPT else {key: found} | flat


def _is_whole_config(value: Any, levels: int) -> bool:
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    # A longer mapping is data, such as a vocabulary with the word "resume".
    if levels == 0 or not isinstance(value, Mapping) or len(value) > _MOST_KEYS_OF_A_CONFIG:
        return False
    if any(_NAMES_A_CHECKPOINT.search(str(name)) for name in value):
        return True
    return any(_is_whole_config(item, levels - 1) for item in value.values())


def _public(owner: Any, named: Mapping[Any, Any]) -> dict[Any, Any]:
    """A secret may be renewed between a checkpoint and its resume."""
    return {name: item for name, item in named.items() if not is_secret_field(owner, name, item)}


def _of_text(value: str | os.PathLike, key: str) -> dict[str, Any]:
    # Files may move between a checkpoint and its resume.
    if not isinstance(value, str) or os.path.isabs(value) or is_url(value):
        return {key: "a path"}
    is_safe_to_store = len(value) <= _LONGEST_TEXT_KEPT and not _SECRET_NAME.search(key.removeprefix("data.tokens"))
    return {key: str(value) if is_safe_to_store else f"text with the digest {digest(value)[:8]}"}


def _of_array(value: np.ndarray | torch.Tensor) -> str:
    """Describes an array by a rounded checksum, since it may have been computed on another kind of CPU."""
    some: Any = value.reshape(-1)[:: max(1, math.prod(value.shape) // _MOST_VALUES_READ)]
    values = some.detach().cpu().to(torch.complex128).numpy() if isinstance(some, torch.Tensor) else some
    if values.dtype.kind not in "biufc":
        return f"an array of shape {tuple(value.shape)}"
    weighted = np.abs(values + 0.5) @ np.linspace(1, 2, values.size)
    return f"an array of shape {tuple(value.shape)} with the checksum {weighted:.4g}"


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if inspect.ismethod(value):
        return _attributes(value.__self__)
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return defaults | {name: cell.cell_contents for name, cell in cells if not repr(cell).endswith(": empty>")}
    if inspect.isclass(value) or inspect.isbuiltin(value):
        return {}
    if any(cls.__name__ in _PARTS_OF_A_RUN for cls in type(value).__mro__):
        return {}
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if hasattr(value, name)]
    # The constants of our classes and torch's are not the user's settings, and may change with an upgrade.
    classes = [cls for cls in type(value).__mro__ if not is_built_in(cls) and not cls.__module__.startswith("torch.")]
    constants = {
        name: item
        for cls in reversed(classes)
        for name, item in vars(cls).items()
        if isinstance(item, int | float | str | tuple)
    }
    stored = constants | {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})
    # A private attribute counts if it is named after an argument. Others are mostly caches.
    constructor = type(value).__init__
    arguments = inspect.signature(constructor).parameters if inspect.isfunction(constructor) else {}
    found = {name.lstrip("_"): item for name, item in stored.items() if name[0] != "_" or name[1:] in arguments}
    if isinstance(value, torch.nn.Module):
        found.pop("training", None)
        found |= dict(value.named_children())
    return found
