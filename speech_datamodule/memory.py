"""Arrays whose memory is reused.

The system provides fresh memory one page fault at a time, which costs several times more than reading a file into it.
Rows and batches come and go at the same few sizes, so their memory is kept and used again.
"""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

_SMALLEST_BYTES = 1 << 16
_HUGE_PAGE_BYTES = 1 << 21
_MOST_IDLE_BYTES_PER_SIZE = 1 << 26

_idle: dict[int, list[mmap.mmap]] = defaultdict(list)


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
