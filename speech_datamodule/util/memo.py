"""Keeps the results of functions of large arrays in the cache, so that one rank computes them and the others map them.

A result is named by the function, by the content of all its arguments and by this package's source. No caller writes a
key, so none can leave an input out. An entry holds only arrays and JSON.
"""

import contextlib
import dataclasses
import functools
import json
import math
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash

from speech_datamodule.util.cache import Cache, despite_deletion
from speech_datamodule.util.errors import CacheError
from speech_datamodule.util.memory import mapped

Result = TypeVar("Result")

# A smaller corpus is planned in a fraction of a second.
LEAST_ROWS = 1 << 19
_MOST_PASSING_ENTRIES = 4
_PACKAGE = Path(__file__).parents[1]
_SUFFIX = ".arrays"
_ALIGNMENT = 64
_SIZE_BYTES = 8
_PIECE_ROWS = 1 << 18

# The names of the arrays that entries hold, by their `id`. They cannot change, so they need not be hashed again.
_stored_names: dict[int, str] = {}


class _UnknownTypeError(TypeError):
    """The value may depend on more than can be seen of it."""


@dataclasses.dataclass(frozen=True)
class Memo:
    """Calls functions that depend only on their arguments, and say nothing. With no cache, it only calls them.

    A result may hold numbers, text, arrays, lists, tuples and dicts, and its arrays may be read-only. An argument may
    also be an object of this package that holds those.
    """

    cache: Cache | None = None

    @classmethod
    def for_rows(cls, cache: Cache, rows: int) -> "Memo":
        return cls(cache if rows >= LEAST_ROWS else None)

    def lasting(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `function(*arguments)`. Its arrays are mapped, so a node holds them once."""
        return self._result("plan", _mapped_bytes, function, arguments)

    def passing(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Like `lasting`, for what each epoch makes anew. The cache keeps only the few that were used last.

        The arrays are copied, since deleting a file on a network would end a process elsewhere that has it mapped.
        """
        result = self._result("epoch", _copied_bytes, function, arguments)
        if self.cache:
            self.cache.keep_latest("epoch", _SUFFIX, _MOST_PASSING_ENTRIES)
        return result

    def _result(
        self, kind: str, read: Callable[[Path], np.ndarray], function: Callable[..., Result], arguments: tuple[Any, ...]
    ) -> Result:
        if "<" in function.__qualname__ or hasattr(function, "__self__"):
            raise TypeError(f"{function} has inputs besides its arguments.")
        cache = self.cache
        if cache is None:
            return function(*arguments)
        given: dict[str, np.ndarray] = {}
        try:
            key = [_source_digest(), function.__module__, function.__qualname__, _described(arguments, given)]
        except _UnknownTypeError:
            return function(*arguments)
        unwritten: list[Result] = []

        def write(path: Path) -> None:
            unwritten[:] = [function(*arguments)]
            _write(path, unwritten[0], given)

        def opened() -> Result:
            path = cache.file(kind, key, _SUFFIX, write)
            unwritten.clear()
            return _read(read(path), given)

        try:
            return despite_deletion(opened)
        except (CacheError, OSError):
            return unwritten.pop() if unwritten else function(*arguments)


NO_MEMO = Memo()


@functools.cache
def _source_digest() -> str:
    """Any change to the code may change a result, or the way in which it is stored."""
    content = xxhash.xxh3_128(np.__version__.encode())
    for path in sorted(_PACKAGE.rglob("*.py")):
        content.update(path.read_bytes())
    return content.hexdigest()


def _described(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Returns JSON that stands for the value. Its arrays are added to `arrays`, under names for their content."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return ["number", value.dtype.str, value.item()]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim:
        name = _stored_names.get(id(value)) or _name_of(value)
        arrays[name] = value
        return ["array", name]
    if kind in (list, tuple):
        return [kind.__name__, *(_described(item, arrays) for item in value)]
    if kind is dict:
        return ["dict", *(_described(pair, arrays) for pair in value.items())]
    if kind is Memo:
        return ["memo"]
    if not kind.__module__.startswith(f"{_PACKAGE.name}."):
        raise _UnknownTypeError(kind)
    fields = tuple(value) if isinstance(value, tuple) else vars(value)
    return [f"{kind.__module__}.{kind.__qualname__}", _described(fields, arrays)]


def _restored(described: Any, arrays: dict[str, np.ndarray]) -> Any:
    if not isinstance(described, list):
        return described
    kind, *parts = described
    if kind == "number":
        return np.dtype(parts[0]).type(parts[1])
    if kind == "array":
        return arrays[parts[0]]
    return {"list": list, "tuple": tuple, "dict": dict}[kind](_restored(part, arrays) for part in parts)


def _name_of(array: np.ndarray) -> str:
    content = xxhash.xxh3_128(f"{array.dtype.str} {array.shape}".encode())
    for start in range(0, len(array), _PIECE_ROWS):
        content.update(np.ascontiguousarray(array[start : start + _PIECE_ROWS]).data)
    return content.hexdigest()


def _write(path: Path, result: Any, given: dict[str, np.ndarray]) -> None:
    """Writes the arrays that are not among the arguments, then JSON that says where they are, and then its size."""
    arrays: dict[str, np.ndarray] = {}
    described = _described(result, arrays)
    places = {}
    with path.open("wb") as file:
        for name, array in arrays.items():
            if name not in given:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                places[name] = file.tell(), array.dtype.str, array.shape
                file.write(np.ascontiguousarray(array).data)
        contents = json.dumps([described, places]).encode()
        file.write(contents + len(contents).to_bytes(_SIZE_BYTES, "little"))


def _read(content: np.ndarray, given: dict[str, np.ndarray]) -> Any:
    content.flags.writeable = False
    size = int.from_bytes(content[-_SIZE_BYTES:].tobytes(), "little")
    described, places = json.loads(content[-_SIZE_BYTES - size : -_SIZE_BYTES].tobytes())
    arrays = dict(given)
    for name, (start, dtype, shape) in places.items():
        array = np.frombuffer(content.data, dtype, math.prod(shape), start).reshape(shape)
        arrays[name] = array
        _stored_names[id(array)] = name
        weakref.finalize(array, _stored_names.pop, id(array))
    return _restored(described, arrays)


def _mapped_bytes(path: Path) -> np.ndarray:
    return np.frombuffer(mapped(path), np.uint8)


def _copied_bytes(path: Path) -> np.ndarray:
    # Its time then says when it was last used.
    with contextlib.suppress(OSError):
        os.utime(path)
    return np.fromfile(path, np.uint8)
