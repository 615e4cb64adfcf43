"""A run of bytes, wherever it is kept."""

import io
import os
from abc import ABC, abstractmethod
from typing import BinaryIO

import numpy as np

from speech_datamodule.errors import RowError
from speech_datamodule.limits import MAX_ARRAY_BYTES
from speech_datamodule.memory import recycled

HEAD_BYTES = 512


class Blob(ABC):
    """Open only inside a `with` block. `head` is its first bytes."""

    size: int
    head: bytes

    @abstractmethod
    def read_into(self, offset: int, values: np.ndarray) -> None: ...

    def __enter__(self) -> "Blob":
        return self

    def __exit__(self, *_: object) -> None:  # noqa: B027 - only files hold anything
        pass

    def require(self, end: int) -> None:
        """Refuses a header's claim that the bytes cannot back."""
        if end > self.size:
            raise RowError(f"its header needs {end:,} bytes but there are {self.size:,}. It is cut short or damaged")

    def bytes_at(self, offset: int, count: int) -> bytes:
        if offset + count <= len(self.head):
            return self.head[offset : offset + count]
        return self.array(offset, count, np.dtype(np.uint8)).tobytes()

    def array(self, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
        self.require(offset + count * dtype.itemsize)
        require_array_size(count * dtype.itemsize)
        values = recycled([count], dtype)
        self.read_into(offset, values)
        return values

    def for_decoder(self) -> bytes | BinaryIO:
        """A path or a file for libsndfile."""
        return io.BytesIO(self.bytes_at(0, self.size))


class MemoryBlob(Blob):
    def __init__(self, content: bytes) -> None:
        self.size, self.head = len(content), content

    def read_into(self, offset: int, values: np.ndarray) -> None:
        values.reshape(-1).view(np.uint8)[:] = np.frombuffer(self.head, np.uint8, values.nbytes, offset)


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
            self.size = slice_size(os.fstat(self.descriptor).st_size, offset, size)
            self.head = os.pread(self.descriptor, min(HEAD_BYTES, self.size), offset)
        except BaseException:
            os.close(self.descriptor)
            raise

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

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
            f"byte {offset + (size or 0):,} lies past the end of the file, which has {file_size:,}. "
            "The archive is cut short, or is not the one that the manifest was made for"
        )
    return file_size - offset if size is None else size


def require_array_size(size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise RowError(f"it needs {size:,} bytes, over the limit of {MAX_ARRAY_BYTES:,}. Cut it into shorter rows")
