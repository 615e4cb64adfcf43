"""Mono 16-bit FLAC, whole or in part, through native/flac.c at over twice libsndfile's speed."""

import contextlib
import ctypes
from typing import NamedTuple

import numpy as np

from speech_datamodule import native
from speech_datamodule.memory import recycled
from speech_datamodule.storage.blob import Blob
from speech_datamodule.storage.decoded import TRUSTED_VALUES, DecodedSound
from speech_datamodule.storage.sources import Sound

_MOST_METADATA_BLOCKS = 100
_LOOK_AHEAD_BYTES = 8
_LARGEST_BLOCK = 1 << 16
# A search reads this much at a time, which is several frames of a usual file.
_PROBE_BYTES = 3 << 13
# The first probes assume an even bit rate. Long silences can mislead that, so later ones halve the range.
_ESTIMATED_PROBES, _MOST_PROBES = 5, 40
# Stored as they are, samples take 2 bytes, and their frame's header and checksum a little more.
_MOST_BYTES_PER_SAMPLE = 2.1


def is_plain_flac(blob: Blob) -> bool:
    if blob.head[:4] != b"fLaC" or blob.head[4:8] not in (b"\x00\x00\x00\x22", b"\x80\x00\x00\x22") or blob.size < 42:
        return False
    sample_rate, channels, bits, count = _stream_info(blob)
    return (channels, bits) == (1, 16) and sample_rate > 0 and count > 0 and native.kernels() is not None


def _stream_info(blob: Blob) -> tuple[int, int, int, int]:
    fields = int.from_bytes(blob.head[18:26], "big")
    return fields >> 44, (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1, fields % 2**36


class _Frame(NamedTuple):
    byte: int
    sample: int


class FlacSound(Sound):
    """Whatever the kernel does not accept is left to libsndfile, to decode or to explain."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self.sample_rate, self.channel_count, _, self.sample_count = _stream_info(blob)
        smallest, largest = (int.from_bytes(blob.head[at : at + 2], "big") for at in (8, 10))
        self._block, self._largest_block = largest * (smallest == largest), largest or _LARGEST_BLOCK

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.channels in (None, 0, [0]) and (samples := self._decode(start, stop)) is not None:
            return samples[:, None] if self.channels else samples
        with contextlib.closing(DecodedSound(self._blob.for_decoder())) as sound:
            sound.channels = self.channels
            return sound.read(start, stop)

    def _decode(self, start: int, stop: int) -> np.ndarray | None:
        # A damaged header must not make us allocate.
        first = self._first_frame() if 0 < stop - start <= TRUSTED_VALUES and stop <= self.sample_count else None
        frame = first if first is None or start == 0 else self._frame_with(start, first)
        if frame is None:
            return None
        count = stop - frame.sample
        room = min(count + self._largest_block, self.sample_count - frame.sample)
        # Reading to the end takes all the bytes, since an encoder may do worse than storing the samples.
        most_bytes = 4 * TRUSTED_VALUES if stop == self.sample_count else int(room * _MOST_BYTES_PER_SAMPLE)
        content, size = self._bytes_from(frame.byte, most_bytes)
        samples, number = recycled([room], np.int16), frame.sample // (self._block or 1)
        if not _kernels().decode_flac(
            content.ctypes.data, size, number, frame.sample, samples.ctypes.data, count, room
        ):
            return None
        return samples[start - frame.sample : count]

    def _first_frame(self) -> _Frame | None:
        position = 4
        for _ in range(_MOST_METADATA_BLOCKS):
            header = int.from_bytes(self._blob.bytes_at(position, 4), "big")
            position += 4 + header % 2**24
            if position + 4 > self._blob.size:
                return None
            if header >> 31:
                return _Frame(position, 0)
        return None

    def _frame_with(self, sample: int, first: _Frame) -> _Frame | None:
        """Narrows down the bytes between a frame before the sample and one after it."""
        low, high, found = first, _Frame(self._blob.size, self.sample_count), (ctypes.c_int64 * 3)()
        for probe in range(_MOST_PROBES):
            share = (sample - low.sample) / (high.sample - low.sample) if probe < _ESTIMATED_PROBES else 0.5
            at = max(low.byte, low.byte + int(share * (high.byte - low.byte)) - _PROBE_BYTES * 2 // 3)
            content, size = self._bytes_from(at, _PROBE_BYTES)
            if not _kernels().find_flac_frame(content.ctypes.data, size, self._block, sample, found):
                return None
            frame = _Frame(at + found[0], found[1])
            if frame.sample <= sample < frame.sample + found[2]:
                return frame
            if not low.sample < frame.sample <= high.sample or frame.sample == self.sample_count:
                return None
            low, high = (frame, high) if frame.sample < sample else (low, frame)
        return None

    def _bytes_from(self, offset: int, most: int) -> tuple[np.ndarray, int]:
        size = min(most, self._blob.size - offset)
        content = recycled([size + _LOOK_AHEAD_BYTES], np.uint8)
        self._blob.read_into(offset, content[:size])
        return content, size


def _kernels() -> ctypes.CDLL:
    library = native.kernels()
    assert library is not None
    return library
