"""The DataModule's part of a checkpoint: plain values only, so that it loads with `weights_only=True`."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.config.options import Options, is_built_in
from speech_datamodule.state.secrets import HIDDEN, hiding_secrets, is_secret_field
from speech_datamodule.util.errors import CheckpointError, SettingsError
from speech_datamodule.util.urls import is_url, without_secrets, without_signature

FORMAT_KEY = "speech_datamodule_format"
# A state is marked with the earliest format that can hold it.
# 2: a position in an epoch whose settings have changed, which a reader of format 1 would misread.
# 3: a state of either of those, as one text. See sealed.py.
SEALED_FORMAT = 3
FORMAT_VERSION = 3


# For a task's field: the function that restores its type from the saved plain value.
_FIELD_TYPES: dict[str, Any] = {"plain": lambda value: value, "tuple": tuple, "path": Path}
_CHOOSING_CODE = ("_target_", "_instantiator", "allow_commands")


class SavedByFields:
    """A user's subclass is saved as its name and its dataclass fields. `Task` is such a class."""


def is_built_in_option_group(cls: type) -> bool:
    """Whether the class is one of this package's option groups or components, and not a user's subclass."""
    return issubclass(cls, Options) and is_built_in(cls)


def describe(value: Any, *, with_files: bool = True) -> Any:
    """Converts a setting to plain values. For a user's own object, only its name is kept."""
    if is_built_in_option_group(type(value)):
        names = [field.name for field in dataclasses.fields(value) if with_files or field.name not in value.files]
        fields = {name: describe(getattr(value, name), with_files=with_files) for name in names}
        for name in value.files:
            # Under a root that is a URL, a relative path may be signed too.
            if isinstance(fields.get(name), str):
                fields[name] = without_signature(fields[name])
        return {"_group": type(value).__name__, **fields}
    if isinstance(value, SavedByFields):
        return _describe_task(value, is_for_rebuilding=with_files)
    if isinstance(value, Mapping):
        return {str(name): describe(item, with_files=with_files) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item, with_files=with_files) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return describe(value.item())
    if is_url(value):
        return without_secrets(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    return {"_object": getattr(value, "__qualname__", type(value).__qualname__)}


def _describe_task(task: Any, *, is_for_rebuilding: bool) -> dict[str, Any]:
    fields = dataclasses.fields(task) if dataclasses.is_dataclass(task) else ()
    values = {field.name: getattr(task, field.name) for field in fields if field.init}
    described: dict[str, Any] = {"_task": type(task).__qualname__}
    for name, value in values.items():
        described[name] = HIDDEN if is_secret_field(task, name, value) else hiding_secrets(describe(value))
    if is_for_rebuilding:
        # The fields are enough to rebuild a task only if they are its constructor's arguments.
        is_whole = set(inspect.signature(type(task)).parameters) == set(values)
        types = {name: _field_type(value, described[name]) for name, value in values.items()}
        described["_rebuild"] = {"module": type(task).__module__, "types": types if is_whole else None}
    return described


def _field_type(value: Any, described: Any) -> str | None:
    """Returns the key of `_FIELD_TYPES` that restores this value from a checkpoint, or None if none does."""
    for name, convert in _FIELD_TYPES.items():
        # Comparing an unknown object can fail in any way.
        with contextlib.suppress(Exception):
            if convert(rebuild(described, "")) == value:
                return name
    return None


def _rebuild_task(described: dict[str, Any], argument: str) -> Any:
    """Rebuilds a task whose class is already defined. Importing it would run code that a checkpoint names."""
    name, module, types = described["_task"], described["_rebuild"]["module"], described["_rebuild"]["types"]
    named = [cls for cls in descendants(SavedByFields) if cls.__qualname__ == name]
    classes = [cls for cls in named if cls.__module__ == module] or named
    remedy = f"pass the task again: from_checkpoint(..., {argument}={name.rpartition('.')[2]}(...))."
    if types is None or None in types.values():
        lost = "settings" if types is None else ", ".join(field for field, kind in types.items() if kind is None)
        raise CheckpointError(f"This checkpoint cannot hold the {lost} of its task, {name}, so {remedy}")
    if len({cls.__module__ for cls in classes}) != 1:
        problem = "is defined in several modules" if classes else f"has not been imported from {module}"
        raise CheckpointError(
            f"This checkpoint's task is {name}, which {problem}. Import it from {module} first, or {remedy} "
            f"In a command, add data=task data.task._target_={module}.{name}, with its fields."
        )
    try:
        return classes[-1](
            **{field: _FIELD_TYPES[kind](rebuild(described[field], "")) for field, kind in types.items()}
        )
    except TypeError as error:
        raise CheckpointError(
            f"The fields of {name} have changed since this checkpoint: {error}. Undo that, or {remedy}"
        ) from error


def as_config(described: Any, argument: str) -> Any:
    """Converts a described setting to the form that it has in a Hydra config."""
    if isinstance(described, list):
        return [as_config(item, argument) for item in described]
    if not isinstance(described, dict):
        return described
    if "_object" in described:
        return described["_object"]
    fields = {name: as_config(item, argument) for name, item in described.items() if name not in ("_group", "_rebuild")}
    is_component = "_group" in described and argument in ("features", "transforms", "split_transforms", "augment")
    return ({"_target_": f"speech_datamodule.{described['_group']}"} if is_component else {}) | fields


def rebuild(described: Any, argument: str) -> Any:
    """The reverse of `describe`. It makes our own option groups and tasks, and imports nothing."""
    if isinstance(described, list):
        return [rebuild(item, argument) for item in described]
    if not isinstance(described, dict):
        return described
    if "_rebuild" in described:
        return _rebuild_task(described, argument)
    if "_object" in described or "_target_" in described:
        raise CheckpointError(
            f"This checkpoint was made with your own {described.get('_object', 'object')} in `{argument}`, and a "
            f"checkpoint cannot hold such an object. Pass it again: from_checkpoint(..., {argument}=...)."
        )
    fields = {name: rebuild(item, argument) for name, item in described.items() if name != "_group"}
    if "_group" not in described:
        return fields
    return our_groups()[described["_group"]].of(fields)


def require_harmless(saved: Any, argument: str, name: object = None) -> None:
    """A subclass may pass its saved hyperparameters on to us, so they must name no code to run, and lack no secret."""
    name = argument if name is None else name
    remedy = f"Pass it again: load_from_checkpoint(..., {argument}=...)."
    if isinstance(saved, Mapping | list | tuple) and name not in _CHOOSING_CODE:
        for inner_name, inner in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            require_harmless(inner, argument, inner_name)
    elif isinstance(saved, str) and saved == HIDDEN:
        raise CheckpointError(f"`{argument}` held a secret, which a checkpoint does not keep. {remedy}")
    elif name in _CHOOSING_CODE and saved and saved not in _harmless_targets():
        raise CheckpointError(f"`{argument}` would run code that this checkpoint chose ({name}: {saved}). {remedy}")


def _harmless_targets() -> list[str]:
    groups = [
        f"{module}.{name}" for name, cls in our_groups().items() for module in ("speech_datamodule", cls.__module__)
    ]
    return [*groups, "lightning.pytorch.cli.instantiate_module"]


def our_groups() -> dict[str, Any]:
    return {cls.__name__: cls for cls in descendants(Options) if is_built_in_option_group(cls)}


def plain_assets(assets: Any, maker: str) -> dict[str, Any]:
    """Converts a task's assets to the plain values that a checkpoint can hold."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {plain(name): plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return (tuple if isinstance(value, tuple) else list)(map(plain, value))
        if isinstance(value, np.generic):
            return plain(value.item())
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise SettingsError(
            f"{maker} returned a {type(value).__name__}, which a checkpoint cannot hold. Use dicts, lists, numbers and "
            "text: sorted() for a set, and .tolist() for an array or a tensor."
        )

    if not isinstance(assets, Mapping):
        raise SettingsError(f"{maker} returned a {type(assets).__name__}. Return a dict, with a name for each asset.")
    return plain(assets)


def descendants(cls: type) -> list[Any]:
    """The subclasses that have been defined so far, at any depth."""
    children: list[type] = cls.__subclasses__()
    return [found for child in children for found in (child, *descendants(child))]


def require_format(state: Mapping[str, Any]) -> None:
    if FORMAT_KEY not in state:
        raise CheckpointError("This state was not made by speech_datamodule. Give what state_dict() returned.")
    if state[FORMAT_KEY] > FORMAT_VERSION:
        raise CheckpointError(
            f"This checkpoint's data state has format {state[FORMAT_KEY]}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade speech_datamodule."
        )


def require_kind(state: Mapping[str, Any], kind: str) -> None:
    if state["kind"] != kind:
        raise CheckpointError(f"This checkpoint was made with {state['kind']}, not {kind}. Load it with that class.")
