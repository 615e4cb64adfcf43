"""How a batch gets from a worker to the trainer: in shared memory that the worker lends and then uses again.

Fresh shared pages cost the worker as much as computing the features that go in them.
"""

import math
import os
import shutil
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

# Below this, copying through the pipe is quicker than the round trip that passes a descriptor.
_SMALLEST_SHARED_BYTES = 1 << 16
# The first byte is one of these states. The rest keeps the values aligned.
_HEADER_BYTES = 64
_FREE, _LENT, _RETIRED = range(3)
# Batches differ a little in size, and should fit one another's memory.
_SPARE_SHARE = 0.125
# A trainer may keep its batches for ever. Beyond this many buffers, the oldest are no longer reused.
_MOST_SEGMENTS = 32
# This much of /dev/shm is left free, for what other workers allocate at the same moment.
_SPARE_SHM_BYTES = 1 << 30


def _shared_storage(size: int) -> torch.UntypedStorage:
    """Allocates shared memory. torch uses /dev/shm, which has only 64 MB under Docker, so a memfd is the fallback."""
    if not hasattr(os, "memfd_create") or (
        os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > size + _SPARE_SHM_BYTES
    ):
        return torch.UntypedStorage._new_shared(size)
    with open(os.memfd_create("speech_datamodule"), "rb+") as file:
        file.truncate(size)
        return torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)  # type: ignore[attr-defined]


class _Segment:
    def __init__(self, size: int) -> None:
        self.size, self.storage = size, _shared_storage(_HEADER_BYTES + size)
        self.content = _bytes_of(self.storage)
        self._values: weakref.ref[np.ndarray] | None = None

    @property
    def is_being_filled(self) -> bool:
        return self._values is not None and self._values() is not None

    @property
    def is_free(self) -> bool:
        # The order of these tests matters: a batch is marked as lent before the worker lets go of it.
        return not self.is_being_filled and self.content[0] == _FREE

    def take(self, count: int, dtype: npt.DTypeLike) -> np.ndarray:
        values = _values_in(self.content, count, dtype)
        self._values = weakref.ref(values)
        return values


_segments: list[_Segment] = []
_forks = 0
# Remote rows are loaded on threads, and a task may pad there.
_ONE_AT_A_TIME = threading.Lock()


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def shared(shape: Sequence[int], dtype: npt.DTypeLike) -> np.ndarray:
    """Like `np.empty`, for a worker."""
    count = math.prod(shape)
    needed = count * np.dtype(dtype).itemsize
    if needed < _SMALLEST_SHARED_BYTES:
        return np.empty(shape, dtype)
    with _ONE_AT_A_TIME:
        return _free_segment(needed).take(count, dtype).reshape(shape)


def _free_segment(needed: int) -> _Segment:
    _segments[:] = [segment for segment in _segments if segment.content[0] != _RETIRED]
    free = sorted((segment for segment in _segments if segment.is_free), key=lambda segment: segment.size)
    chosen = next((segment for segment in free if segment.size >= needed), None)
    if chosen is None:
        lent = [segment for segment in _segments if not segment.is_being_filled]
        if free or (lent and len(_segments) >= _MOST_SEGMENTS):
            _segments.remove(free[-1] if free else lent[0])
        _segments.append(chosen := _Segment(int(needed * (1 + _SPARE_SHARE))))
    return chosen


def _segment_of(tensor: torch.Tensor) -> _Segment | None:
    # A copy of the list, since the queue pickles on a thread of its own.
    for segment in list(_segments) if tensor.nbytes >= _SMALLEST_SHARED_BYTES else ():
        if tensor.data_ptr() == segment.storage.data_ptr() + _HEADER_BYTES and tensor.is_contiguous():
            return segment
    return None


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary CPU tensor. Others, such as sparse ones, are left to torch's own pickling."""
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and not tensor.is_quantized and not tensor.is_conj()


def storage_type(dtype: torch.dtype) -> np.dtype:
    """A NumPy type of the same size. Tensors travel as these, since NumPy lacks some of torch's, such as bfloat16."""
    return np.dtype(np.complex128 if dtype.itemsize == 16 else f"i{dtype.itemsize}")


def in_shared_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a large tensor to shared memory, unless it is there already. That is much quicker than the pipe."""
    if not _is_plain(tensor) or tensor.nbytes < _SMALLEST_SHARED_BYTES or _segment_of(tensor):
        return tensor
    return torch.from_numpy(shared(tensor.shape, storage_type(tensor.dtype))).view(tensor.dtype).copy_(tensor.detach())


class _Parcel:
    """Unpickles as `unpack(*arguments)`."""

    def __init__(self, unpack: Any, *arguments: Any) -> None:
        self._reduced = unpack, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def sendable(tensor: torch.Tensor) -> Any:
    """Returns what to pickle in the tensor's place. A tensor that `shared` did not make goes through the pipe."""
    if not _is_plain(tensor):
        return tensor
    # A buffer is lent once, even if the batch holds two views of it, since it is given back only once.
    if (segment := _segment_of(tensor)) and segment.content[0] == _FREE:
        segment.content[0] = _LENT
        return _Parcel(_borrowed, segment.storage, tuple(tensor.shape), tensor.dtype)
    try:
        return _Parcel(tensor_over, tensor.detach().numpy())
    except TypeError:
        return _Parcel(
            tensor_over, tensor.detach().view(getattr(torch, storage_type(tensor.dtype).name)).numpy(), tensor.dtype
        )


def tensor_over(values: np.ndarray, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like `torch.from_numpy`, but the memory lasts as long as any view of the tensor.

    Sending a tensor to another process moves it to new memory and frees the old, which its `.numpy()` views still use.
    """
    tensor = torch.from_numpy(values)
    tensor.untyped_storage().first_memory = values  # type: ignore[attr-defined]
    return tensor if dtype is None else tensor.view(dtype)


def _borrowed(storage: torch.UntypedStorage, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    content = _bytes_of(storage)
    values = _values_in(content, math.prod(shape), storage_type(dtype))
    weakref.finalize(values, _give_back, content, _forks).atexit = False
    return tensor_over(values.reshape(shape), dtype)


def _give_back(content: np.ndarray, forks_before: int) -> None:
    # After a fork, the other process may still be looking at the batch.
    content[0] = _FREE if _forks == forks_before else _RETIRED


def _bytes_of(storage: torch.UntypedStorage) -> np.ndarray:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _values_in(content: np.ndarray, count: int, dtype: npt.DTypeLike) -> np.ndarray:
    """Returns the first array over a buffer. Every view or tensor of it keeps it alive."""
    return np.frombuffer(content.data, dtype, count, _HEADER_BYTES)
