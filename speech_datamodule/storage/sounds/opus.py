"""Opus in Ogg (RFC 7845), through libopus itself. The copy inside soundfile's wheel is under half as fast."""

import contextlib
import ctypes
import functools
import itertools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule import native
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
_FRAME_TICKS = np.array((480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4)
_FIRST_WITHOUT_SILK = 16
_HEADER_PACKETS = 2
_POINTER, _INT = ctypes.c_void_p, ctypes.c_int


@functools.cache
def library() -> ctypes.CDLL | None:
    """Loads the libopus that comes with PyAV, which is newer than most systems', or else the system's."""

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


class Packets(NamedTuple):
    """Packets end to end. `bounds` and `ticks` have the byte and the time at which each starts, and then the end."""

    content: bytes
    bounds: np.ndarray
    ticks: np.ndarray
    has_silk: bool

    @classmethod
    def of(cls, of_stream: list[Page], first_tick: int = 0) -> "Packets":
        content, bounds = packets(of_stream)
        starts = bounds[:-1]
        sizes = bounds[1:] - starts
        padded = np.frombuffer(content + bytes(2), np.uint8)
        firsts = padded[starts]
        # The first byte's last two bits stand for 1, 2 or 2 frames, or for a count in the next byte.
        codes = firsts & 3
        frames = np.where(codes == 3, (padded[starts + 1] & 63) * (sizes > 1), 1 + (codes > 0)) * (sizes > 0)
        ticks = np.concatenate([[first_tick], _FRAME_TICKS[firsts >> 3] * frames]).cumsum()
        return cls(content, bounds, ticks, bool(firsts.min(initial=255) >> 3 < _FIRST_WITHOUT_SILK))


def describe(of_stream: list[Page]) -> tuple[dict[str, Any], list[list[int]], Packets]:
    """Returns facts for `OpusSound`, entries for its index, and the packets of audio.

    An entry is the offset and tick of a page where decoding can start, or of the end.
    """
    head = of_stream[0].body
    if len(head) < 19 or head[9] == 0 or (head[18] and len(head) < 21 + head[9]):
        raise RowError("its Opus header is damaged. Copy it again")
    before = itertools.accumulate((page.packets_ended for page in of_stream), initial=0)
    audio = [page for page, count in zip(of_stream, before, strict=False) if count >= _HEADER_PACKETS]
    found = Packets.of(audio)
    ends = found.ticks[list(itertools.accumulate(page.packets_ended for page in audio))].tolist()
    entries = []
    tick = granule = padding = 0
    for page, end in zip(audio, ends, strict=True):
        if page.starts_packet:
            entries.append([page.start, tick])
        if page.packets_ended:
            # Only the last page's padding matters. Its granule position ends the audio before its packets do.
            padding = min(max(end - tick - (page.granule - granule), 0), end - tick)
            granule = page.granule
        tick = end
    facts = {"head": head[:276].hex(), "serial": of_stream[0].serial, "end": tick - padding, "has_silk": found.has_silk}
    return facts, [*entries, [of_stream[-1].stop, tick]], found


class OpusSound(Sound):
    """As in libsndfile, its rate is the one that the audio had before it was encoded, or the next above that.

    `at_hand` is all of its packets, if they have just been read.
    """

    def __init__(self, blob: Blob, facts: dict[str, Any], entries: np.ndarray, at_hand: Packets | None) -> None:
        self._blob = blob
        self._entries = entries
        self._at_hand = at_hand
        self._serial = facts["serial"]
        head = bytes.fromhex(facts["head"])
        self.channel_count, delay, original_rate, gain, is_mapped = struct.unpack_from("<BHIhB", head, 9)
        self.sample_rate = next((rate for rate in _RATES if rate >= original_rate > 0), _TICKS_PER_SECOND)
        # To a higher rate, resampling is faster than decoding.
        self.lower_rates = _RATES[: _RATES.index(self.sample_rate)]
        step = _TICKS_PER_SECOND // self.sample_rate
        self.sample_count = max(facts["end"] - delay, 0) // step
        self._delay_ticks = delay - delay % step
        self._gain = np.float32(10 ** (gain / 5120))
        self._lead_in = _TICKS_PER_SECOND * (LEAD_IN_SECONDS if facts["has_silk"] else _LEAD_IN_SECONDS_WITHOUT_SILK)
        # The decoder for several streams can read one too, but in some builds it takes half as long again.
        self._decoder_name = "opus_multistream" if is_mapped else "opus"
        self._streams = [head[19], head[20], head[21:]] if is_mapped else []

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.read_at(self.sample_rate, start, min(stop, self.sample_count))

    def read_at(self, rate: int, start: int, stop: int) -> np.ndarray:
        step = _TICKS_PER_SECOND // rate
        low = step * (round(self._delay_ticks / step) + start)
        high = low + step * (stop - start)
        last_tick = int(self._entries[-1, 1])
        needed = min(high, last_tick)
        settled = max(low - self._lead_in, 0)
        if settled < self._entries[0, 1]:
            raise RowError("it starts in the middle of an Opus packet. Convert it with ffmpeg -i IN OUT.flac")
        found = self._at_hand or self._packets_around(settled, needed)
        if found.ticks[-1] < needed:
            raise RowError("it is damaged: its Ogg pages disagree on where its Opus packets start. Copy it again")
        first = int(found.ticks.searchsorted(settled, "right")) - 1
        last = int(found.ticks.searchsorted(needed))
        begin, end = found.ticks[[first, last]].tolist()
        samples = self._decode(rate, found.content, found.bounds[first : last + 1], (end - begin) // step)
        if high > last_tick:
            # Rounding to a lower rate may ask for a sample past the last packet.
            samples = np.pad(samples, [(0, (high - last_tick) // step), (0, 0)], "edge")
        samples = samples[(low - begin) // step : (high - begin) // step]
        return select_channels(samples if self._gain == 1 else samples * self._gain, self.channels)

    def _packets_around(self, low: int, high: int) -> Packets:
        ticks = self._entries[:, 1]
        first = int(ticks.searchsorted(low, "right")) - 1
        (offset, tick), (end, _) = self._entries[[first, int(ticks.searchsorted(high))]].tolist()
        found = pages(self._blob.bytes_at(offset, end - offset))
        return Packets.of([page for page in found if page.serial == self._serial], tick)

    def _decode(self, rate: int, content: bytes, bounds: np.ndarray, count: int) -> np.ndarray:
        opus = library()
        assert opus
        require_array_size(4 * count * self.channel_count)
        samples = recycled((count, self.channel_count), np.float32)
        create, decode, destroy = _functions(opus, self._decoder_name)
        decoder = create(rate, self.channel_count, *self._streams, None)
        if not decoder:
            raise RowError("its Opus header is damaged, or has a channel layout that libopus lacks. Convert it to FLAC")
        try:
            done = _decode_packets(decode, decoder, content, bounds, samples)
        finally:
            destroy(decoder)
        if done < count:
            raise RowError("it is damaged: one of its Opus packets cannot be decoded. Copy it again")
        return samples


def _decode_packets(decode: Any, decoder: int, content: bytes, bounds: np.ndarray, out: np.ndarray) -> int:
    """Returns the number of samples that were decoded, which stops at the first bad packet."""
    address = out.ctypes.data
    if kernels := native.kernels():
        packet_count = len(bounds) - 1
        return kernels.decode_opus(
            decode, decoder, content, len(content), bounds.ctypes.data, packet_count, address, *out.shape
        )
    done = 0
    width = 4 * out.shape[1]
    for start, stop in itertools.pairwise(bounds.tolist()):
        if start < stop:
            added = decode(decoder, content[start:stop], stop - start, address + done * width, len(out) - done, 0)
            if added < 0:
                break
            done += added
    return done
