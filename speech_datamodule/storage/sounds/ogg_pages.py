"""Ogg's pages and packets (RFC 3533)."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from speech_datamodule.storage.blob import Blob
from speech_datamodule.util.errors import RowError

_HEADER = struct.Struct("<4sxBqIIIB")
CONTINUES, _STARTS_STREAM, _ENDS_STREAM = 1, 2, 4
# Ogg's checksum is zlib's with every byte mirrored.
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
# A recording of a live stream has the stream's headers, and then goes on from wherever it had got to.
_LEAST_PAGES_MISSED_LIVE = 8


class Page(NamedTuple):
    """`granule` counts the samples up to the last packet that ends on the page, or is -1 if none does."""

    start: int
    stop: int
    flags: int
    granule: int
    serial: int
    number: int
    lacing: bytes
    body: bytes

    @property
    def starts_stream(self) -> bool:
        return bool(self.flags & _STARTS_STREAM)

    @property
    def starts_packet(self) -> bool:
        return not self.flags & CONTINUES

    @property
    def packets_ended(self) -> int:
        return len(self.lacing) - self.lacing.count(255)


def pages(content: bytes) -> Iterator[Page]:
    at = 0
    while at < len(content):
        # The skipped bytes may be a tag. If they were a page, the gap in the page numbers shows it.
        if (at := content.find(b"OggS\0", at)) < 0:
            return
        _, flags, granule, serial, number, checksum, count = _HEADER.unpack(content[at : at + 27].ljust(27, b"\0"))
        body = at + _HEADER.size + count
        lacing = content[at + _HEADER.size : body]
        if (stop := body + sum(lacing)) > len(content):
            raise RowError("it is cut short, in the middle of an Ogg page. Copy it again")
        if _checksum(content[at : at + 22] + bytes(4) + content[at + 26 : stop]) != checksum:
            raise RowError(f"it is damaged: its Ogg page {number:,} has a wrong checksum. Copy it again")
        yield Page(at, stop, flags, granule, serial, number, lacing, content[body:stop])
        at = stop


def _checksum(page: bytes) -> int:
    found = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(found.to_bytes(4, "little").translate(_MIRRORED), "big")


def split(page: Page, segment: int) -> list[Page]:
    """Returns a page of headers, and a page that starts with the packet at that segment."""
    size = sum(page.lacing[:segment])
    rest = page.lacing[segment:]
    headers = page._replace(flags=page.flags & CONTINUES, granule=0, lacing=page.lacing[:segment])
    audio = page._replace(flags=page.flags & _ENDS_STREAM, granule=page.granule if min(rest) < 255 else -1, lacing=rest)
    return [headers._replace(body=page.body[:size]), audio._replace(body=page.body[size:])]


def written(stream: Iterable[Page]) -> bytes:
    """Returns the pages as a file, numbered anew."""
    content = bytearray()
    for number, page in enumerate(stream):
        header = _HEADER.pack(b"OggS", page.flags, page.granule, page.serial, number, 0, len(page.lacing))
        whole = header + page.lacing + page.body
        content += whole[:22] + _checksum(whole).to_bytes(4, "little") + whole[26:]
    return bytes(content)


def links(content: bytes) -> list[list[Page]]:
    """Returns the pages of each of the files that were joined to make this one. Usually there is just one."""
    found: list[list[Page]] = []
    latest: dict[int, Page] = {}
    for page in pages(content):
        if page.starts_stream and not (found and found[-1][-1].starts_stream):
            found.append([])
            latest = {}
        before = latest.get(page.serial)
        missed = page.number - before.number - 1 if before else int(not page.starts_stream)
        if missed and not (before and before.granule == 0 and missed >= _LEAST_PAGES_MISSED_LIVE):
            raise RowError(f"it is damaged: Ogg pages are missing or repeated at byte {page.start:,}. Copy it again")
        found[-1].append(page)
        latest[page.serial] = page
    if not found or not _may_be_last(found[-1][-1], len(content)):
        raise RowError("it is cut short or damaged: its last Ogg page is missing. Copy it again")
    return found


def _may_be_last(page: Page, file_size: int) -> bool:
    """Android's recorder and live streams never mark the end, so a missing mark alone shows nothing."""
    ends_inside_packet = page.lacing.endswith(b"\xff")
    return bool(page.flags & _ENDS_STREAM) or (page.stop == file_size and not ends_inside_packet)


def packets(of_stream: list[Page]) -> tuple[bytes, np.ndarray]:
    """Returns the packets end to end, and the offset of each whole one and of their end."""
    # The segment of no bytes at the front gives the first offset.
    lacing = np.frombuffer(b"".join([b"\0", *(page.lacing for page in of_stream)]), np.uint8)
    return b"".join(page.body for page in of_stream), lacing.cumsum(dtype=np.int64)[lacing < 255]


def stream_size(blob: Blob) -> int:
    """Returns the size of an Ogg file that is followed by other entries of an archive."""
    at = 0
    while (header := blob.up_to(at, _HEADER.size + 255)).startswith(b"OggS") and len(header) >= _HEADER.size:
        at += _HEADER.size + header[26] + sum(header[_HEADER.size :][: header[26]])
        if header[5] & _ENDS_STREAM:
            break
    blob.require(at)
    return at
