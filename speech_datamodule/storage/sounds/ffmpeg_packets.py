"""Spans of a long file, from an index of its packets. Opening its container would cost more than decoding them."""

import itertools
from typing import Any

import numpy as np

from speech_datamodule.storage.blob import Blob, require_array_size
from speech_datamodule.storage.sounds.ffmpeg_decoding import Decoded, dequeued, enqueue, explaining, pyav
from speech_datamodule.storage.sounds.seek_index import SeekIndex
from speech_datamodule.storage.sources import Sound, select_channels
from speech_datamodule.util.errors import RowError

# After this long, each of these decoders gives the same samples wherever it started.
_SETTLING_SECONDS = {"opus": 2.0, "mp3float": 2.0, "vorbis": 0.0, "flac": 0.0, "alac": 0.0}
# Others, such as AAC and WMA, never do: they fill some bands from a random generator that runs on through the file.
# So they are decoded in pieces, each with a new decoder, and a span starts where its piece does.
_PIECE_SECONDS, _PIECE_LEAD_IN_SECONDS = 3, 1.0
_LEAST_LEAD_IN_PACKETS = 2
# A demuxer reports the offset of a packet's block, which starts a little before the packet.
_MOST_BYTES_INTO_BLOCK = 1 << 16
_MOST_BYTES_READ_BETWEEN = 1 << 16


def make_index(blob: Blob, stream: Any, found: Decoded) -> SeekIndex | None:
    """Indexes each packet's offset, size and last sample. Returns None if a packet's bytes are not contiguous."""
    rows, window, window_start, last = [], b"", 0, found.ends.index(found.size)
    for packet, end in zip(found.packets[: last + 1], found.ends, strict=False):
        if packet.is_discard and end:
            return None
        content = bytes(packet) if packet.size else b""
        start, reach = packet.pos or 0, _MOST_BYTES_INTO_BLOCK + len(content)
        if content and not window_start <= start <= window_start + len(window) - min(reach, blob.size - start):
            window, window_start = blob.up_to(start, 16 * reach), start
        at = window.find(content, start - window_start, start - window_start + reach) if content else 0
        if at < 0:
            return None
        rows.append((window_start + at, len(content), end))
    context = stream.codec_context
    facts = {
        "codec": context.name,
        "extradata": (context.extradata or b"").hex(),
        "rate": stream.rate,
        "layout": stream.layout.name,
        "channels": stream.layout.nb_channels,
        "options": {"b": str(context.bit_rate or 0), "block_align": str(rows[0][1])},
        "is_plain_aac": (context.name, context.profile) == ("aac", "LC"),
    }
    return SeekIndex(facts, np.array(rows).T)


class IndexedSound(Sound):
    def __init__(self, blob: Blob, index: SeekIndex) -> None:
        self._blob, self._facts, (self._places, self._sizes, self._ends) = blob, index.facts, index.rows
        self.sample_rate, self.channel_count = index.facts["rate"], index.facts["channels"]
        self.sample_count = int(self._ends[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        stop, lead_in = min(stop, self.sample_count), _SETTLING_SECONDS.get(self._facts["codec"])
        require_array_size(4 * (stop - start) * self.channel_count)
        edges = [self._packet_with(start), self._packet_with(stop - 1) + 1]
        if lead_in is None:
            size, lead_in = (
                _PIECE_SECONDS * self.sample_rate,
                0 if self._facts["is_plain_aac"] else _PIECE_LEAD_IN_SECONDS,
            )
            pieces = range(max(start // size - 1, 0) * size, stop + 2 * size, size)
            firsts = {self._packet_with(sample) for sample in pieces if sample < self.sample_count}
            inner = sorted(first for first in firsts if edges[0] < first < edges[1])
            edges = [max(first for first in firsts if first <= edges[0]), *inner, edges[1]]
        begins = [self._lead_in_start(first, lead_in) for first in edges[:-1]]
        contents = self._contents(begins[0], edges[-1])
        parts = [
            self._decode(contents[begin - begins[0] : last - begins[0]], first, last)
            for begin, (first, last) in zip(begins, itertools.pairwise(edges), strict=True)
        ]
        offset = self._start_of(edges[0])
        return select_channels(np.concatenate(parts)[start - offset : stop - offset], self.channels)

    def _packet_with(self, sample: int) -> int:
        return int(np.searchsorted(self._ends, sample, "right"))

    def _start_of(self, packet: int) -> int:
        return int(self._ends[packet - 1]) if packet else 0

    def _lead_in_start(self, packet: int, seconds: float) -> int:
        sample = self._start_of(packet) - round(seconds * self.sample_rate)
        return max(self._packet_with(sample) - _LEAST_LEAD_IN_PACKETS, 0) if sample > 0 else 0

    def _decode(self, contents: list[bytes], first: int, stop: int) -> np.ndarray:
        """Decodes packets `first` to `stop` with a new decoder. `contents` holds the lead-in and those packets."""
        av, start = pyav(), self._start_of(first)
        queue, decoder, surplus = av.AudioFifo(), self._new_decoder(), 0
        with explaining():
            for place, content in enumerate(contents, stop - len(contents)):
                try:
                    frames = decoder.decode(av.Packet(content) if content else None)
                except av.InvalidDataError:
                    # A lead-in packet may depend on earlier ones, which this decoder has not seen.
                    if place >= first:
                        raise
                    continue
                for frame in frames if place >= first else ():
                    enqueue(queue, frame, self.sample_rate)
                # The container's delay ends inside the first packet that has any samples.
                if place == first and start == 0:
                    surplus = max(queue.samples - int(self._ends[first]), 0)
        samples, count = dequeued(queue, self.channel_count)[surplus:], int(self._ends[stop - 1]) - start
        if len(samples) < count or (len(samples) > count and stop < len(self._ends)):
            raise RowError("a span of it decodes to a different length than in the whole file. Convert it to FLAC")
        return samples[:count]

    def _new_decoder(self) -> Any:
        facts, decoder = self._facts, pyav().CodecContext.create(self._facts["codec"], "r")
        decoder.extradata, decoder.options = bytes.fromhex(facts["extradata"]) or None, dict(facts["options"])
        decoder.sample_rate, decoder.layout, decoder.thread_count = facts["rate"], facts["layout"], 1
        return decoder

    def _contents(self, first: int, stop: int) -> list[bytes]:
        """Returns the packets' bytes. It takes one read, unless much other data, such as video, is between them."""
        places, sizes, contents = self._places[first:stop], self._sizes[first:stop], []
        gaps = abs(places[1:] - places[:-1] - sizes[:-1]) > _MOST_BYTES_READ_BETWEEN
        for low, high in itertools.pairwise([0, *(np.flatnonzero(gaps) + 1).tolist(), len(places)]):
            starts, stops = places[low:high].tolist(), (places[low:high] + sizes[low:high]).tolist()
            run = self._blob.bytes_at(offset := min(starts), max(stops) - offset)
            contents += [run[start - offset : stop - offset] for start, stop in zip(starts, stops, strict=True)]
        return contents
