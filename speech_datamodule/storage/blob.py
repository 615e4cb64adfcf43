"""One interface for reading bytes from a file, a part of an archive, or memory."""

import io
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from speech_datamodule.util.cache import put_back
from speech_datamodule.util.errors import DataError, RowError
from speech_datamodule.util.limits import MAX_ARRAY_BYTES
from speech_datamodule.util.memory import mapped, recycled

HEAD_BYTES = 512
# A decoder asks for a few bytes at a time, and is given this many.
_DECODER_BLOCK_BYTES = 1 << 17


class Blob(ABC):
    """A sequence of bytes, which is open only inside a `with` block. `head` holds its first bytes."""

    size: int
    head: bytes
    # Plain values that change whenever the bytes do. None if the bytes exist only in memory.
    version: list[Any] | None = None
    # False for `archive:offset`, where other entries follow the one that is wanted.
    has_own_end = True
    # A read that failed inside a decoder.
    failure: Exception | None = None

    @abstractmethod
    def read_into(self, offset: int, values: np.ndarray) -> None: ...

    def __enter__(self) -> "Blob":
        return self

    def __exit__(self, *_: object) -> None:
        # The decoder mistook the failed read for the end of the file, so its result must not be used.
        if self.failure:
            raise self.failure

    def fail(self, error: Exception) -> None:
        self.failure = error

    def require(self, end: int) -> None:
        """Raises if a header claims more bytes than there are."""
        if end > self.size:
            raise RowError(f"its header needs {end:,} bytes but there are {self.size:,}. It is cut short or damaged")

    def bytes_at(self, offset: int, count: int) -> bytes:
        if offset + count <= len(self.head):
            return self.head[offset : offset + count]
        return self.array(offset, count, np.dtype(np.uint8)).tobytes()

    def up_to(self, offset: int, most: int) -> bytes:
        """Returns `most` bytes, or fewer if the blob ends first."""
        return self.bytes_at(offset, min(most, self.size - offset)) if offset < self.size else b""

    def array(self, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
        self.require(offset + count * dtype.itemsize)
        require_array_size(count * dtype.itemsize)
        values = recycled([count], dtype)
        self.read_into(offset, values)
        return values

    def for_decoder(self) -> bytes | BinaryIO:
        """Returns a path or a file object for libsndfile."""
        return self.as_file()

    def as_file(self) -> BinaryIO:
        return io.BufferedReader(_File(self), _DECODER_BLOCK_BYTES)


class _File(io.RawIOBase):
    """An exception cannot pass through a C decoder, so the blob records a failed read and raises it later."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._blob.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._blob.failure or self._position >= self._blob.size:
            return 0
        end = len(self._blob.head) if self._position < len(self._blob.head) else self._blob.size
        wanted = np.frombuffer(buffer, np.uint8)[: end - self._position]
        try:
            self._blob.read_into(self._position, wanted)
        except (DataError, OSError) as error:
            self._blob.fail(error)
            return 0
        self._position += len(wanted)
        return len(wanted)


class PartBlob(Blob):
    """A slice of another blob. If `head` is given, it replaces the slice's first bytes."""

    def __init__(self, whole: Blob, offset: int, size: int, head: bytes | None = None) -> None:
        self._whole, self._offset, self.size = whole, offset, size
        self.head = whole.bytes_at(offset, min(size, HEAD_BYTES)) if head is None else head
        self.version = whole.version and [*whole.version, offset, size]

    def read_into(self, offset: int, values: np.ndarray) -> None:
        content = values.reshape(-1).view(np.uint8)
        known = np.frombuffer(self.head, np.uint8)[offset : offset + len(content)]
        content[: len(known)] = known
        if len(known) < len(content):
            self._whole.read_into(self._offset + offset + len(known), content[len(known) :])

    def fail(self, error: Exception) -> None:
        self.failure = error
        self._whole.fail(error)


class MemoryBlob(Blob):
    def __init__(self, content: bytes) -> None:
        self.size, self.head = len(content), content

    def read_into(self, offset: int, values: np.ndarray) -> None:
        values.reshape(-1).view(np.uint8)[:] = np.frombuffer(self.head, np.uint8, values.nbytes, offset)

    def as_file(self) -> BinaryIO:
        return io.BytesIO(self.head)


class FileBlob(Blob):
    """A whole file or a slice of one.

    No descriptor outlives its batch and every read names its offset, so there is no limit on the number of
    archives, and nothing that a fork could share.
    """

    def __init__(self, path: str, offset: int = 0, size: int | None = None) -> None:
        self.path, self._offset, self._is_whole_file = path, offset, offset == 0 and size is None
        # Without O_NONBLOCK, a named pipe in a manifest would wait for a writer for ever.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(self.descriptor)
            self.size = slice_size(status.st_size, offset, size)
            self.file_size_and_time = status.st_size, status.st_mtime_ns
            self.version = [path, status.st_mtime_ns, status.st_ctime_ns, offset, self.size]
            self.head = os.pread(self.descriptor, min(HEAD_BYTES, self.size), offset)
        except BaseException:
            os.close(self.descriptor)
            raise

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)
        super().__exit__()

    def read_into(self, offset: int, values: np.ndarray) -> None:
        left = values.reshape(-1).view(np.uint8).data
        while left:
            count = os.preadv(self.descriptor, [left], self._offset + offset)
            if count == 0:
                raise RowError("the file ended while it was being read. Check that nothing else is writing it")
            left, offset = left[count:], offset + count

    def for_decoder(self) -> bytes | BinaryIO:
        return os.fsencode(self.path) if self._is_whole_file else super().for_decoder()


def slice_size(file_size: int, offset: int, size: int | None) -> int:
    if offset + (size or 0) > file_size:
        raise RowError(
            f"byte {offset + (size or 0):,} is past the end of the file, which has {file_size:,}. "
            "The archive is cut short, or is not the one that the manifest was made for"
        )
    return file_size - offset if size is None else size


def require_array_size(size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise RowError(f"it needs {size:,} bytes, over the limit of {MAX_ARRAY_BYTES:,}. Cut it into shorter rows")


class KeptFile:
    """A file of the cache. It is read through the file, which keeps no pages here, or else from a mapping of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.content = mapped(path)

    def put_back(self) -> None:
        put_back(self.path, self.content)

    def blob(self, offset: int, size: int | None) -> Blob:
        try:
            return FileBlob(str(self.path), offset, size)
        except FileNotFoundError:
            return MemoryBlob(self.content.slice(offset, size).to_pybytes())


def narrowed(whole: Blob, offset: int, size: int) -> Blob:
    """Returns a slice that takes the blob's place, and closes it."""
    if isinstance(whole, MemoryBlob):
        return MemoryBlob(whole.head[offset : offset + size])
    return _ClosingPart(whole, offset, size)


class _ClosingPart(PartBlob):
    def __exit__(self, *_: object) -> None:
        self._whole.__exit__()
