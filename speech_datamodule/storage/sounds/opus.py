"""Opus in Ogg (RFC 7845), through libopus itself. The copy inside soundfile's wheel is under half as fast."""

import bisect
import contextlib
import ctypes
import functools
import itertools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from speech_datamodule.storage.blob import Blob, require_array_size
from speech_datamodule.storage.sounds.ogg_pages import Page, packets, pages
from speech_datamodule.storage.sources import Sound, select_channels
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.memory import recycled

# The standard asks for 80 ms, after which a span only sounds right. Its samples take longer to be the same, above all
# with SILK, the mode for speech, where a difference in rounding lasts as long as the voice does.
LEAD_IN_SECONDS, _LEAD_IN_SECONDS_WITHOUT_SILK = 4, 1
# Positions are counted in ticks at this rate, whatever rate is decoded.
_TICKS_PER_SECOND = 48000
_RATES = (8000, 12000, 16000, 24000, 48000)
# By the top 5 bits of a packet: SILK, then hybrid, then CELT.
_FRAME_TICKS = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
# By its last 2 bits. With 0 here, the next byte has the count.
_FRAME_COUNTS = (1, 2, 2, 0)
_POINTER, _INT = ctypes.c_void_p, ctypes.c_int


@functools.cache
def library() -> ctypes.CDLL | None:
    """Loads the libopus that comes with PyAV, which is newer and faster than most systems', or else the system's."""

    def places() -> Iterator[str]:
        with contextlib.suppress(ImportError):
            import av.codec.codec

            # A library's symbols can be found through a module that links to it.
            yield av.codec.codec.__file__
        yield from ("libopus.so.0", "libopus.0.dylib")

    for place in places():
        with contextlib.suppress(OSError, AttributeError):
            found = ctypes.CDLL(place)
            for kind in ("opus", "opus_multistream"):
                create, decode, destroy = _functions(found, kind)
                create.restype, destroy.argtypes = _POINTER, [_POINTER]
                decode.argtypes = [_POINTER, ctypes.c_char_p, _INT, _POINTER, _INT, _INT]
            return found
    return None


def _functions(opus: ctypes.CDLL, kind: str) -> list[Any]:
    return [getattr(opus, f"{kind}_{name}") for name in ("decoder_create", "decode_float", "decoder_destroy")]


def _ticks(of_packets: list[bytes]) -> list[int]:
    """Returns the length of each packet, which its first bytes give."""
    return [
        _FRAME_TICKS[packet[0] >> 3] * (_FRAME_COUNTS[packet[0] & 3] or sum(packet[1:2]) & 63) if packet else 0
        for packet in of_packets
    ]


def describe(of_stream: list[Page]) -> tuple[dict[str, Any], list[list[int]]]:
    """Returns facts for `OpusSound`, and the offset and tick of each page where decoding can start, and of the end."""
    head = of_stream[0].body
    if len(head) < 19 or head[9] == 0 or (head[18] and len(head) < 21 + head[9]):
        raise RowError("its Opus header is damaged. Copy it again")
    entries, ticks, seen, granule, padding, has_silk = [], 0, 0, 0, 0, False
    for page, ended in zip(of_stream, packets(of_stream), strict=True):
        # The first two packets are headers.
        if seen >= 2 and page.starts_packet:
            entries.append([page.start, ticks])
        if seen >= 2 and ended:
            ticks += (added := sum(_ticks(ended)))
            has_silk = has_silk or min(ended)[:1] < b"\x80"
            # Only the last page's padding matters. Its granule position ends the audio before its packets do.
            padding, granule = min(max(added - (page.granule - granule), 0), added), page.granule
        seen += len(ended)
    facts = {"head": head[:276].hex(), "serial": of_stream[0].serial, "end": ticks - padding, "has_silk": has_silk}
    return facts, [*entries, [of_stream[-1].stop, ticks]]


class OpusSound(Sound):
    """As libsndfile does, it decodes at the rate that the audio had before it was encoded, or the next above that."""

    def __init__(self, blob: Blob, facts: dict[str, Any], entries: np.ndarray) -> None:
        self._blob, self._entries, self._serial, head = blob, entries, facts["serial"], bytes.fromhex(facts["head"])
        self.channel_count, delay, original_rate, gain, is_mapped = struct.unpack_from("<BHIhB", head, 9)
        self.sample_rate = next((rate for rate in _RATES if rate >= original_rate > 0), _TICKS_PER_SECOND)
        self._step, self._gain = _TICKS_PER_SECOND // self.sample_rate, np.float32(10 ** (gain / 5120))
        self._delay, self.sample_count = delay // self._step, max(facts["end"] - delay, 0) // self._step
        self._lead_in = _TICKS_PER_SECOND * (LEAD_IN_SECONDS if facts["has_silk"] else _LEAD_IN_SECONDS_WITHOUT_SILK)
        # The decoder for several streams can read one too, but in some builds it takes half as long again.
        self._decoder_name = "opus_multistream" if is_mapped else "opus"
        self._streams = [head[19], head[20], head[21:]] if is_mapped else []

    def read(self, start: int, stop: int) -> np.ndarray:
        low, high = (self._step * (self._delay + place) for place in (start, min(stop, self.sample_count)))
        settled = max(low - self._lead_in, 0)
        ticks = self._entries[:, 1]
        first = int(np.searchsorted(ticks, settled, "right")) - 1 if settled else 0
        (offset, tick), (end, _) = self._entries[[first, np.searchsorted(ticks, high)]].tolist()
        of_stream = (page for page in pages(self._blob.bytes_at(offset, end - offset)) if page.serial == self._serial)
        found = list(filter(None, itertools.chain.from_iterable(packets(of_stream))))
        starts = list(itertools.accumulate(_ticks(found), initial=tick))
        first, last = bisect.bisect_right(starts, settled) - 1, min(bisect.bisect_left(starts, high), len(found))
        begin = starts[first]
        samples = self._decode(found[first:last], (starts[last] - begin) // self._step)[
            (low - begin) // self._step : (high - begin) // self._step
        ]
        return select_channels(samples if self._gain == 1 else samples * self._gain, self.channels)

    def _decode(self, wanted: list[bytes], count: int) -> np.ndarray:
        opus, width = library(), 4 * self.channel_count
        assert opus
        require_array_size(count * width)
        samples = recycled((count, self.channel_count), np.float32)
        create, decode, destroy = _functions(opus, self._decoder_name)
        if not (decoder := create(self.sample_rate, self.channel_count, *self._streams, None)):
            raise RowError("its Opus header is damaged, or has a channel layout that libopus lacks. Convert it to FLAC")
        try:
            address, done = samples.ctypes.data, 0
            for packet in wanted:
                if (added := decode(decoder, packet, len(packet), address + done * width, count - done, 0)) < 0:
                    break
                done += added
        finally:
            destroy(decoder)
        if done < count:
            raise RowError("it is damaged: one of its Opus packets cannot be decoded. Copy it again")
        return samples
