"""Shows that a remote tar still has a member where its index says, by the header that comes just before the member.

A response does not say which version of a file it is from, but the header can be fetched in the same request.
"""

import tarfile
from typing import BinaryIO

from speech_datamodule.storage.blob import Blob, MemoryBlob, PartBlob
from speech_datamodule.storage.known_files import Sighting, Sightings, rewritten, sighting

HEADER_BYTES = tarfile.BLOCKSIZE


class NotingHeaders:
    """A file for `tarfile`, which reads each header on its own. It adds a sighting of each to `seen`."""

    def __init__(self, file: BinaryIO, url: str, seen: list[Sighting]) -> None:
        self._file = file
        self._url = url
        self._seen = seen
        self.seek = file.seek
        self.tell = file.tell

    def read(self, size: int) -> bytes:
        content = self._file.read(size)
        if size == HEADER_BYTES:
            self._seen.append(sighting(f"{self._url}:{self.tell()}", content))
        return content


def checked_member(with_header: Blob, url: str, offset: int, headers: Sightings) -> Blob:
    """Returns the member at `offset`, without its header."""
    place, found = sighting(f"{url}:{offset}", with_header.head[:HEADER_BYTES])
    if headers.found_at(place) not in (None, found):
        raise rewritten()
    if isinstance(with_header, MemoryBlob):
        return MemoryBlob(with_header.head[HEADER_BYTES:])
    return PartBlob(with_header, HEADER_BYTES, with_header.size - HEADER_BYTES)
