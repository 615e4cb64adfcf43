"""Saves the results of a long job's finished pieces in one file, so that a killed run need not repeat them."""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from speech_datamodule.errors import CacheError

# Each result is preceded by the piece's number, the result's size and its checksum.
_HEAD = struct.Struct("<QQI")


class Receipts:
    """A receipt is one piece's saved result. The file's name must identify everything that the results depend on.

    A kill can cut the last receipt short, and two runs can write to one file. Either way, reading stops at the first
    receipt that is incomplete or out of order, so work may be repeated but no result is wrong.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def recover(self) -> int:
        """Drops the receipts that cannot be used, and returns the number of finished pieces."""
        count = size = 0
        for result in self.results():
            count, size = count + 1, size + _HEAD.size + len(result)
        with self._explained(), contextlib.suppress(FileNotFoundError):
            os.truncate(self.path, size)
        return count

    def results(self) -> Iterator[bytes]:
        with self._explained(), contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            yield from _whole_results(file)

    def add(self, number: int, result: bytes) -> None:
        with self._explained():
            # The folder may have been deleted since the last piece.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write(_HEAD.pack(number, len(result), zlib.crc32(result)) + result)

    def remove(self) -> None:
        with self._explained():
            self.path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CacheError(f"Cannot write {self.path}: {error}. Check the folder and its free space.") from error


def _whole_results(file: BinaryIO) -> Iterator[bytes]:
    expected, file_size = 0, os.fstat(file.fileno()).st_size
    while len(head := file.read(_HEAD.size)) == _HEAD.size:
        number, size, crc = _HEAD.unpack(head)
        # Zeros, which a crashed machine can leave, would look like an empty result.
        if number != expected or not 0 < size <= file_size or zlib.crc32(result := file.read(size)) != crc:
            return
        yield result
        expected += 1
