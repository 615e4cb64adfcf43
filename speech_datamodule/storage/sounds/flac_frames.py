"""Finds FLAC's frames by their headers (RFC 9639), each of which says where in the audio it is."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_SYNC = re.compile(rb"\xff(?=[\xf8\xf9][\x10-\xff])")
_DEPTHS = {1: 8, 2: 12, 4: 16, 5: 20, 6: 24, 7: 32}
LONGEST_HEADER_BYTES = 16


def _crc_step(byte: int) -> int:
    for _ in range(8):
        byte = (byte << 1 ^ (byte >> 7) * 7) & 0xFF
    return byte


_CRC_TABLE = bytes(map(_crc_step, range(256)))


class Frame(NamedTuple):
    byte: int
    sample: int
    size: int = 0


class StreamInfo(NamedTuple):
    """`block` is the size of every frame but the last, or 0 if that varies. `sample_count` is 0 if it is unknown."""

    sample_rate: int
    channels: int
    bits: int
    sample_count: int
    block: int
    largest_block: int

    @classmethod
    def of(cls, head: bytes) -> "StreamInfo":
        fields = int.from_bytes(head[18:26], "big")
        smallest, largest = (int.from_bytes(head[at : at + 2], "big") for at in (8, 10))
        block = largest * (smallest == largest)
        return cls(
            fields >> 44, (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1, fields % 2**36, block, largest or 1 << 16
        )

    def frames(self, content: bytes) -> Iterator[Frame]:
        """Yields every frame header. Audio data may look like one by chance, about once in 400 MB."""
        for found in _SYNC.finditer(content):
            if frame := self._frame(content[found.start() : found.start() + LONGEST_HEADER_BYTES]):
                yield Frame(found.start(), *frame)

    def _frame(self, header: bytes) -> tuple[int, int] | None:
        header = header.ljust(LONGEST_HEADER_BYTES, b"\xff")
        size_code, rate_code, layout, depth_code = header[2] >> 4, header[2] & 15, header[3] >> 4, header[3] & 15
        if (layout + 1 if layout < 8 else 2 if layout < 11 else 0) != self.channels or (
            depth_code and (depth_code & 1 or _DEPTHS.get(depth_code >> 1) != self.bits)
        ):
            return None
        # The frame's position is coded like UTF-8.
        ones = 8 - (~header[4] & 0xFF).bit_length()
        place, at = header[4] & 0x7F >> ones, 4 + max(ones, 1)
        for byte in header[5:at]:
            place = place << 6 | byte & 0x3F
        size = 192 if size_code == 1 else 144 << size_code if size_code < 6 else 1 << size_code
        if size_code in (6, 7):
            size, at = int.from_bytes(header[at : at + size_code - 5], "big") + 1, at + size_code - 5
        crc = 0
        for byte in header[: at + {12: 1, 13: 2, 14: 2}.get(rate_code, 0) + 1]:
            crc = _CRC_TABLE[crc ^ byte]
        if crc or ones in (1, 8) or rate_code == 15 or size > self.largest_block:
            return None
        return place if header[1] & 1 else place * (self.block or self.largest_block), size
