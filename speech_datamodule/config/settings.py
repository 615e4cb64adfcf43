"""Holds a DataModule's arguments while they are checked and converted."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from speech_datamodule.config.options import checked

Value = TypeVar("Value")
# An option group may also be given as a mapping of its options.
Group = Mapping[str, Any] | None


class Settings(dict[str, Any]):
    """All the arguments, by name. Each part of the engine checks its own, and stores the checked value here.

    A checkpoint is written from this one mapping, so no argument can be forgotten.
    """

    def check(self, name: str, hint: Any) -> Any:
        return self.convert(name, lambda given: checked(f"data.{name}", given, hint))

    def convert(self, name: str, convert: Callable[[Any], Value]) -> Value:
        self[name] = value = convert(self[name])
        return value
