"""Maps files into memory, and releases the pages that a scan has touched."""

import ctypes
import dataclasses
import mmap
import weakref
from pathlib import Path

import pyarrow as pa

LARGE_BYTES = 1 << 22
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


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
        before = buffer.address % mmap.PAGESIZE
        _madvise(buffer.address - before, buffer.size + before, mmap.MADV_DONTNEED)
