"""The base class of the option groups: frozen dataclasses that check their values and name the config key."""

import dataclasses
import difflib
import functools
import itertools
import math
import numbers
import os
import types
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from speech_datamodule.util.errors import SettingsError, UnknownArgumentError
from speech_datamodule.util.limits import MAX_DRAWS, MAX_NUMBER, SETTING_RANGES
from speech_datamodule.util.urls import is_url, without_secrets

PathLike = str | os.PathLike
AnyGroup = TypeVar("AnyGroup", bound="Options")

# Other loaders' names for our options of batching.
OUR_NAMES = {"batch_size": "max_rows", "max_duration": "max_seconds", "batch_duration": "max_seconds"}
_MOST_LISTED = 100
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


def _plain(value: Any, hint: Any) -> Any:
    """Converts the value to a built-in type that a checkpoint can hold. Raises TypeError if it does not fit `hint`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        for choice in arguments:
            try:
                return _plain(value, choice)
            except TypeError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is Sequence:
        if isinstance(value, Sequence) and not isinstance(value, str):
            return tuple(_plain(item, arguments[0]) for item in value)
    elif origin is Mapping:
        if isinstance(value, Mapping):
            return {str(name): _plain(item, arguments[1]) for name, item in value.items()}
    elif hint in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        # A whole number may be too large for a float.
        is_number = is_number and (isinstance(value, int) or math.isfinite(value))
        if is_number and (hint is float or value == int(value)):
            return value if type(value) is hint else hint(value)
    elif hint is Any or isinstance(value, origin or hint):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    raise TypeError


def _in_words(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_in_words, arguments))
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin is Sequence:
        return f"a list, each item {_in_words(arguments[0])}"
    return _WORDS.get(hint, "a path" if hint is os.PathLike else f"a {(origin or hint).__name__.lower()}")


def checked(key: str, value: Any, hint: Any) -> Any:
    """Returns the value of a config key as a built-in type, or raises an error that says what is allowed."""
    try:
        plain = _plain(value, hint)
    except (TypeError, OverflowError):
        raise SettingsError(f"{key} is {value!r}. Set it to {_in_words(hint)}.") from None
    # Where text is allowed too, a number is a name.
    if not _accepts_text(hint):
        _require_in_range(key, plain)
    return plain


def _accepts_text(hint: Any) -> bool:
    if typing.get_origin(hint) is Mapping:
        return _accepts_text(typing.get_args(hint)[1])
    return hint in (str, Any) or any(map(_accepts_text, typing.get_args(hint)))


def _require_in_range(key: str, value: Any) -> None:
    least, most = SETTING_RANGES.get(key) or SETTING_RANGES.get(key.rpartition(".")[2], (0, MAX_NUMBER))
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
    for item in items:
        if type(item) in (int, float) and item and not least <= abs(item) <= most:
            limit = f"at most {most:,}" if abs(item) > most else f"at least {least:g}"
            raise SettingsError(f"{key} is {value!r}, which is past any real use. Set it to {limit} in size.")


def require_plannable(count: float, rows: int, most_per_row: int, subject: str, remedy: str) -> None:
    """Refuses a pass of absurdly many draws or windows, before anything is allocated for each of them."""
    most = max(MAX_DRAWS, most_per_row * rows)
    if not count <= most:
        raise SettingsError(
            f"{subject} would number {count:.3g}, from {rows:,} row(s). The limit is {most:,}. {remedy}"
        )


def is_built_in(cls: type) -> bool:
    """Whether the class is this package's own, and not a user's subclass."""
    return cls.__module__.startswith("speech_datamodule.")


_hints: Any = functools.cache(typing.get_type_hints)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. `key` is its place in the config, and `check` tests the rules that types cannot express."""

    key: ClassVar[str]
    # Options that name a file. Files may move between a checkpoint and its resume.
    files: ClassVar[tuple[str, ...]] = ()

    def __new__(cls: type[AnyGroup], *unnamed: Any, **given: Any) -> AnyGroup:
        # Python's own error for an unknown argument suggests nothing.
        if is_built_in(cls):
            fields = dataclasses.fields(cls)
            refuse_unknown(cls.key, given, [field.name for field in fields])
            if len(unnamed) > sum(not field.kw_only for field in fields):
                names = ", ".join(f"{field.name}=" for field in fields if field.kw_only)
                raise UnknownArgumentError(f"{cls.__name__} takes its options by name. They are: {names}.")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = checked(f"{self.key}.{field.name}", getattr(self, field.name), _hints(type(self))[field.name])
            object.__setattr__(self, field.name, value)
        self.check()

    def check(self) -> None:
        """Raises SettingsError if the values make no sense."""

    def require(self, name: str, holds: bool, allowed: str) -> None:
        if not holds:
            raise SettingsError(f"{self.key}.{name} is {getattr(self, name)!r}. Set it to {allowed}.")

    def require_positive(self, *names: str) -> None:
        for name in names:
            self.require(name, getattr(self, name) is None or getattr(self, name) > 0, "more than 0")

    def require_not_negative(self, *names: str) -> None:
        for name in names:
            self.require(name, getattr(self, name) is None or getattr(self, name) >= 0, "0 or more")

    def require_share(self, name: str) -> None:
        self.require(name, 0 <= getattr(self, name) <= 1, "a number from 0 to 1")

    def require_unset(self, reason: str, *names: str) -> None:
        for name in names:
            self.require(name, getattr(self, name) is None, f"null; {reason}")

    @classmethod
    def of(cls: type[AnyGroup], given: "AnyGroup | Mapping[str, Any] | None") -> AnyGroup:
        """Returns `given` if it is already a group. Otherwise makes one from a mapping, or from the defaults."""
        if isinstance(given, cls):
            return given
        if given is not None and not isinstance(given, Mapping):
            raise SettingsError(f"{cls.key} is {given!r}. Give a {cls.__name__}, or a mapping of its options.")
        refuse_unknown(cls.key, given or (), [field.name for field in dataclasses.fields(cls)])
        return cls(**(given or {}))


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptionsOfPath(Options):
    """A group with a `path`, which may be given alone."""

    @classmethod
    def of(cls: type[AnyGroup], given: Any) -> AnyGroup:
        if isinstance(given, cls):
            return given
        options = {"path": given}
        if isinstance(given, Mapping):
            options = {name: value for name, value in given.items() if name != "_target_" and value is not None}
        if "path" not in options:
            raise SettingsError(f"{cls.key} has the keys {list(options)}, but no path. Add that.")
        return cls(**options)


def refuse_unknown(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            listed = ", ".join(itertools.islice(known, _MOST_LISTED)) + " and more" * (len(known) > _MOST_LISTED)
            raise UnknownArgumentError(
                f"{owner} has no option {name!r}. {suggestion(name, known)}Its options are: {listed}."
            )


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or nothing if none is close."""
    closest = difflib.get_close_matches(OUR_NAMES.get(name, str(name)), list(known), n=1)
    return f"Did you mean {closest[0]!r}? " if closest else ""


def local_path(key: str, value: Any) -> Path:
    """Returns the value as a path. A URL is refused, since it would be mistaken for a folder named `s3:`."""
    if is_url(path := str(checked(key, value, PathLike | int))):
        raise SettingsError(
            f"{key} is the URL {without_secrets(path)}. Give a local path, and copy the files afterwards."
        )
    return Path(path)


def absolute(path: PathLike) -> Path:
    """Resolves a path against the folder where the job was launched, which Hydra may since have left."""
    from hydra.utils import to_absolute_path

    return Path(os.path.abspath(to_absolute_path(os.path.expanduser(path))))
