"""Large arrays that all ranks and workers of a node map from one file, instead of each holding a copy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from speech_datamodule.util.cache import Cache, put_back
from speech_datamodule.util.errors import CacheError
from speech_datamodule.util.memory import LARGE_BYTES, mapped, mapping_at

# A function that returns an array with the same values, which may be read-only.
ShareArray = Callable[[np.ndarray], np.ndarray]


def shared(cache: Cache, array: np.ndarray) -> np.ndarray:
    """Returns the array, mapped from a cache file if it is large.

    The file is named by its content, so ranks that computed the same array use the same file.
    """
    if array.nbytes < LARGE_BYTES or mapping_at(array.ctypes.data):
        return array
    content = np.ascontiguousarray(array).data
    try:
        path = cache.file("array", xxhash.xxh3_128_hexdigest(content), ".bytes", lambda new: new.write_bytes(content))
        return _view(path, array.dtype.str, len(array), 0)
    except (CacheError, FileNotFoundError):
        return array


def narrowed(rows: np.ndarray) -> np.ndarray:
    """Returns row numbers as 32-bit integers if they fit, which halves their memory."""
    return rows.astype(np.int32, copy=False) if rows.max(initial=0) < 2**31 else rows


def by_reference(array: np.ndarray | None) -> Any:
    """Returns what to pickle in place of an array. An array in a mapped file is then mapped again, not copied."""
    if array is None or not array.flags.c_contiguous or not (found := mapping_at(array.ctypes.data)):
        return array
    put_back(found.path, found.content)
    return _Reference(found.path, array.dtype.str, len(array), array.ctypes.data - found.content.address)


class _Reference:
    def __init__(self, *place: Any) -> None:
        self._place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _view, self._place


def _view(path: Path, dtype: str, count: int, offset: int) -> np.ndarray:
    array = np.frombuffer(mapped(path), dtype, count, offset)
    array.flags.writeable = False
    return array
