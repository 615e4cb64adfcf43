"""Arrays whose memory is reused, and files that are mapped into memory.

The system provides fresh memory one page fault at a time, which costs several times more than reading a file into it.
Rows and batches come and go at the same few sizes, so their memory is kept and used again.
"""

import contextlib
import ctypes
import dataclasses
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_SMALLEST_BYTES = 1 << 16
_HUGE_PAGE_BYTES = 1 << 21
_MOST_IDLE_BYTES_PER_SIZE = 1 << 26

_idle: dict[int, list[mmap.mmap]] = defaultdict(list)

LARGE_BYTES = 1 << 22
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def recycled(shape: Sequence[int], dtype: npt.DTypeLike) -> np.ndarray:
    """Like `np.empty`. The memory is taken back once the array and every view or tensor of it are gone."""
    count = math.prod(shape)
    needed = count * np.dtype(dtype).itemsize
    if not _SMALLEST_BYTES <= needed <= _MOST_IDLE_BYTES_PER_SIZE:
        return np.empty(shape, dtype)
    size = 1 << (needed - 1).bit_length()
    try:
        pages = _idle[size].pop()
    except IndexError:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if size >= _HUGE_PAGE_BYTES:
            # Writing a batch through 4 KiB pages causes many TLB misses. Not every system has huge pages.
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
    # Every view of this array keeps it alive, since it is the first array over the pages.
    owner = np.frombuffer(pages, dtype, count)
    weakref.finalize(owner, _take_back, pages).atexit = False
    return owner.reshape(shape)


def _take_back(pages: mmap.mmap) -> None:
    idle = _idle[len(pages)]
    if len(idle) * len(pages) < _MOST_IDLE_BYTES_PER_SIZE:
        idle.append(pages)


@dataclasses.dataclass(eq=False)
class Mapping:
    """The memory map of a large file. It stays alive as long as any slice of it does."""

    path: Path
    content: pa.Buffer


_large = weakref.WeakValueDictionary[tuple[int, int], Mapping]()


def mapped(path: Path) -> pa.Buffer:
    """Maps the file's bytes. Unlike Python's `mmap`, this keeps no file descriptor open."""
    with pa.memory_map(str(path)) as file:
        content = file.read_buffer()
    if content.size < LARGE_BYTES:
        return content
    _large[content.address, content.address + content.size] = owner = Mapping(path, content)
    return pa.foreign_buffer(content.address, content.size, owner)


def mapping_at(address: int) -> Mapping | None:
    # The references are copied in one step, since another thread may be mapping a file.
    return next((found() for found in _large.valuerefs() if found.key[0] <= address < found.key[1] and found()), None)


def drop_pages(buffer: pa.Buffer) -> None:
    """Releases a buffer's pages if it is part of a large mapped file. They are read again when next used."""
    # Any other memory would lose its content.
    if mapping_at(buffer.address):
        advise(addresses_of(buffer), mmap.MADV_DONTNEED)


def addresses_of(buffer: pa.Buffer) -> range:
    return range(buffer.address, buffer.address + buffer.size)


def advise(span: range, advice: int) -> None:
    """Tells the system how this process will read these addresses. `advice` is one of `mmap.MADV_*`."""
    before = span.start % mmap.PAGESIZE
    _madvise(span.start - before, len(span) + before, advice)
