"""FLAC, whole or in part. Mono 16-bit files go through native/flac.c, at over twice libsndfile's speed."""

import ctypes
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from speech_datamodule import native
from speech_datamodule.storage.blob import Blob
from speech_datamodule.storage.sounds.decoded import TRUSTED_VALUES, decoded
from speech_datamodule.storage.sources import Sound, select_channels
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.memory import recycled

_SYNC = re.compile(rb"\xff(?=[\xf8\xf9][\x10-\xff])")
_DEPTHS = {1: 8, 2: 12, 4: 16, 5: 20, 6: 24, 7: 32}
LONGEST_HEADER_BYTES = 16

_STREAM_INFO_END = 42
_MOST_METADATA_BLOCKS = 1000
_LOOK_AHEAD_BYTES = 8
# A search reads this much at a time for each channel, which is several frames of a usual file.
_PROBE_BYTES = 3 << 13
# The first probes assume an even bit rate. Long silences can mislead that, so later ones halve the range.
_ESTIMATED_PROBES, _MOST_PROBES = 5, 40
# Stored as they are, samples take their bits, and their frame's header and checksum a little more.
_MOST_BYTES_PER_BIT = 1.05 / 8
_DAMAGED = "it is cut short or damaged"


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


class FlacSound(Sound):
    """Whatever the kernel does not accept is left to libsndfile, to decode or to explain."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._info = blob, StreamInfo.of(blob.bytes_at(0, _STREAM_INFO_END))
        if blob.head[4:8] not in (b"\x00\x00\x00\x22", b"\x80\x00\x00\x22") or self._info.sample_rate == 0:
            raise RowError("its FLAC header is damaged. Copy it again")
        self.sample_rate, self.channel_count = self._info.sample_rate, self._info.channels
        self._first = self._first_frame()
        self.sample_count = self._info.sample_count or self._count_by_last_frame()

    def read(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, self.sample_count)
        if self.channels in (None, 0, [0]) and (samples := self.decode_in_kernel(start, stop)) is not None:
            return samples[:, None] if self.channels else samples
        frame = self._frame_with(start)
        content = self._checked_frames(frame, stop)
        # A stream of just these frames. It states its length, so that libsndfile does not look for more.
        head = bytearray(b"fLaC\x80" + self._blob.head[5:_STREAM_INFO_END])
        head[21:26] = (head[21] >> 4 << 36 | self.sample_count % 2**36).to_bytes(5, "big")
        # libFLAC 1.4.3 refuses a few valid streams unless it can read past their last frame.
        samples = decoded(io.BytesIO(bytes(head) + content + bytes(LONGEST_HEADER_BYTES)), stop - frame.sample)
        return select_channels(samples[start - frame.sample :], self.channels)

    def decode_in_kernel(self, start: int, stop: int) -> np.ndarray | None:
        # A damaged header must not make us allocate.
        if not ((library := self._kernels()) and 0 < stop - start <= TRUSTED_VALUES and stop <= self.sample_count):
            return None
        frame = self._frame_with(start)
        if (count := stop - frame.sample) > 2 * TRUSTED_VALUES:
            return None
        room = min(count + self._info.largest_block, self.sample_count - frame.sample)
        content, size = self._padded_bytes(frame.byte, self._most_bytes(frame, stop))
        samples, number = recycled([room], np.int16), frame.sample // (self._info.block or 1)
        used = library.decode_flac(content.ctypes.data, size, number, frame.sample, samples.ctypes.data, count, room)
        if used and used < size and stop == self.sample_count:
            self._require_no_frames(content[used:size].tobytes())
        return samples[start - frame.sample : count] if used else None

    def _kernels(self) -> ctypes.CDLL | None:
        return native.kernels() if (self.channel_count, self._info.bits) == (1, 16) else None

    def _checked_frames(self, first: Frame, stop: int) -> bytes:
        """Returns the bytes from that frame on, after checking that no frame up to `stop` is missing or repeated.

        libsndfile would fill a gap with silence.
        """
        for most in (self._most_bytes(first, stop), 4 * self._most_bytes(first, stop)):
            content, reached, last = self._blob.up_to(first.byte, most), first.sample, None
            for frame in self._info.frames(content):
                if last and frame[1:] == last[1:]:
                    raise RowError(f"it is damaged: it has the frame at sample {frame.sample:,} twice. Copy it again")
                is_short = frame.size < self._info.block and frame.sample + frame.size < self.sample_count
                if frame.sample == reached and not is_short:
                    reached, last = reached + frame.size, frame
                    if reached >= stop:
                        break
            if last and reached >= stop:
                if stop == self.sample_count:
                    self._require_no_frames(content[last.byte + 1 :], is_longer=reached > stop)
                return content
        raise RowError(f"{_DAMAGED}: it has no frame at sample {reached:,} of {self.sample_count:,}. Copy it again")

    def _require_no_frames(self, rest: bytes, *, is_longer: bool = False) -> None:
        # A frame that is neither a file's first nor near this end is just audio data that looks like a header.
        starts = (frame.sample for frame in self._info.frames(rest if self._blob.has_own_end else b""))
        if is_longer or any(
            not start or abs(start - self.sample_count) <= self._info.largest_block for start in starts
        ):
            raise RowError(
                f"it has more frames after the {self.sample_count:,} samples that it should end with. It is damaged, "
                "its header is wrong, or files were joined. Make it again"
            )

    def _most_bytes(self, first: Frame, stop: int) -> int:
        values = (stop - first.sample + self._info.largest_block) * self.channel_count
        most = int(values * self._info.bits * _MOST_BYTES_PER_BIT)
        # At the end, more are taken: an encoder may do worse than storing the samples, and more frames may follow.
        return max(most, 4 * TRUSTED_VALUES) if stop == self.sample_count and self._blob.has_own_end else most

    def _first_frame(self) -> Frame:
        position = 4
        for _ in range(_MOST_METADATA_BLOCKS):
            header = int.from_bytes(self._blob.bytes_at(position, 4), "big")
            position += 4 + header % 2**24
            if header >> 31:
                self._blob.require(position)
                return Frame(position, 0)
        raise RowError("its FLAC header is damaged. Copy it again")

    def _count_by_last_frame(self) -> int:
        """Counts the samples of a file that was written to a pipe, and so states no length."""
        blob, most = self._blob, _PROBE_BYTES
        while blob.has_own_end:
            offset = max(self._first.byte, blob.size - most)
            frames = list(self._info.frames(blob.up_to(offset, most)))
            ends = {0} | {frame.sample + frame.size for frame in frames}
            # A frame that starts where another ends is real, and not a chance match.
            if sure := [frame for frame in frames if frame.sample in ends]:
                return sure[-1].sample + sure[-1].size
            if offset == self._first.byte:
                return 0
            most *= 4
        raise RowError("it states no length, so its end in the archive is unknown. Give it as archive:offset:length")

    def _frame_with(self, sample: int) -> Frame:
        """Searches for the frame that holds the sample. Returns the file's first frame if the search fails."""
        low, high = self._first, Frame(self._blob.size, self.sample_count)
        size = _PROBE_BYTES * self.channel_count * self._info.bits // 16 * -(-self._info.largest_block // 4608)
        # In an archive, a probe could land in another file's frames.
        for probe in range(_MOST_PROBES if sample and self._blob.has_own_end else 0):
            share = (sample - low.sample) / (high.sample - low.sample) if probe < _ESTIMATED_PROBES else 0.5
            frame = self._probe(
                max(low.byte, low.byte + int(share * (high.byte - low.byte)) - size * 2 // 3), size, sample
            )
            if frame and frame.sample <= sample < frame.sample + frame.size:
                return frame
            if not (frame and low.sample < frame.sample <= high.sample and frame.sample < self.sample_count):
                break
            low, high = (frame, high) if frame.sample < sample else (low, frame)
            if high.sample <= sample:
                break
        return self._first

    def _probe(self, offset: int, most: int, sample: int) -> Frame | None:
        """Returns the frame in those bytes that holds the sample, or else the nearest."""
        found = None
        if library := self._kernels():
            (content, size), fields = self._padded_bytes(offset, most), (ctypes.c_int64 * 3)()
            if library.find_flac_frame(content.ctypes.data, size, self._info.block, sample, fields):
                found = Frame(*fields)
        else:
            for found in self._info.frames(self._blob.up_to(offset, most)):
                if found.sample + found.size > sample:
                    break
        return found and found._replace(byte=offset + found.byte)

    def _padded_bytes(self, offset: int, most: int) -> tuple[np.ndarray, int]:
        size = min(most, self._blob.size - offset)
        content = recycled([size + _LOOK_AHEAD_BYTES], np.uint8)
        self._blob.read_into(offset, content[:size])
        return content, size
