"""The DataModule's part of a checkpoint: plain values only, so that it loads with `weights_only=True`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from speech_datamodule.errors import CheckpointError
from speech_datamodule.options import Options
from speech_datamodule.urls import is_url, without_secrets

FORMAT_KEY = "speech_datamodule_format"
FORMAT_VERSION = 1


def is_ours(cls: type) -> bool:
    return issubclass(cls, Options) and cls.__module__.startswith("speech_datamodule.")


def describe(value: Any, *, with_files: bool = True) -> Any:
    """A setting as plain values. Of a user's own object, only its name is kept."""
    if is_ours(type(value)):
        names = [field.name for field in dataclasses.fields(value) if with_files or field.name not in value.files]
        fields = {name: describe(getattr(value, name), with_files=with_files) for name in names}
        return {"_group": type(value).__name__, **fields}
    if isinstance(value, Mapping):
        return {str(name): describe(item, with_files=with_files) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item, with_files=with_files) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_url(value):
        return without_secrets(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    return {"_object": getattr(value, "__qualname__", type(value).__qualname__)}


def as_config(described: Any, argument: str) -> Any:
    """A described setting in the form that a Hydra config gives it."""
    if isinstance(described, list):
        return [as_config(item, argument) for item in described]
    if not isinstance(described, dict):
        return described
    if "_object" in described:
        return described["_object"]
    fields = {name: as_config(item, argument) for name, item in described.items() if name != "_group"}
    is_component = "_group" in described and argument in ("features", "transforms", "split_transforms", "augment")
    return ({"_target_": f"speech_datamodule.{described['_group']}"} if is_component else {}) | fields


def rebuild(described: Any, argument: str) -> Any:
    """The reverse of `describe`. It makes our own option groups and nothing else: a checkpoint names no code to run."""
    if isinstance(described, list):
        return [rebuild(item, argument) for item in described]
    if not isinstance(described, dict):
        return described
    if "_object" in described or "_target_" in described:
        raise CheckpointError(
            f"This checkpoint was made with your own {described.get('_object', 'object')} in `{argument}`, which it "
            f"cannot hold. Pass it again: from_checkpoint(..., {argument}=...)."
        )
    fields = {name: rebuild(item, argument) for name, item in described.items() if name != "_group"}
    if "_group" not in described:
        return fields
    return {cls.__name__: cls for cls in Options.__subclasses__() if is_ours(cls)}[described["_group"]].of(fields)


def require_format(state: Mapping[str, Any], kind: str) -> None:
    if FORMAT_KEY not in state:
        raise CheckpointError("This state was not made by speech_datamodule. Give what state_dict() returned.")
    if state[FORMAT_KEY] > FORMAT_VERSION:
        raise CheckpointError(
            f"This checkpoint's data state has format {state[FORMAT_KEY]}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade speech_datamodule."
        )
    if state["kind"] != kind:
        raise CheckpointError(
            f"This checkpoint was made with a {state['kind']}, not a {kind}. Load it with that class."
        )
