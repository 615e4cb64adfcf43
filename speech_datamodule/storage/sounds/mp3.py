"""MP3, and the other layers of MPEG audio. We count and choose the frames, and libsndfile decodes them.

Left to itself, libsndfile guesses the length from the first frame's bit rate, goes through the whole file to seek,
and starts a span without the bytes that a frame borrows from earlier ones.
"""

import contextlib

import numpy as np

from speech_datamodule.errors import RowError
from speech_datamodule.storage.blob import Blob
from speech_datamodule.storage.sounds.decoded import DecodedSound, decoded
from speech_datamodule.storage.sounds.mp3_frames import Stream, all_frames, frame_size
from speech_datamodule.storage.sounds.seek_index import SeekIndex, SeekIndexes
from speech_datamodule.storage.sources import Sound, select_channels

# A layer III decoder's output is this many samples late.
_DECODER_DELAY = 529
# A frame's samples overlap with those of the frames before it.
_SETTLING_FRAMES = 2
# A frame may borrow 511 bytes, or 255 in MPEG 2, where the smallest frames lend only a byte or a few each.
_MOST_BORROWED_BYTES, _MOST_LENDING_FRAMES = 511, 256
_FRAMES_PER_ENTRY = 16


class Mp3Sound(Sound):
    """The blob starts at a frame. The index has the byte at which every 16th frame starts, and then the end.

    `file` is the blob with any tags that come before it.
    """

    def __init__(self, blob: Blob, indexes: SeekIndexes, file: Blob | None = None) -> None:
        stream = Stream.of(blob.head)
        assert stream
        self._blob, self._stream, self._file = blob, stream, file
        self.sample_rate, self.channel_count = stream.sample_rate, stream.channel_count
        # All of the file and its frames, if they have just been read.
        self._at_hand: tuple[bytes, list[int]] | None = None
        if (index := indexes.find(blob)) is None:
            index = self._make_index()
            indexes.keep(blob, index, index.facts["samples"] / self.sample_rate)
        self._entries, self._delay, self.sample_count = index.rows, index.facts["delay"], index.facts["samples"]

    def stated_count(self) -> int:
        """Checkpoints of format 1 planned with libsndfile's estimate, so it is kept where it is barely too long."""
        if self._file and self._delay == 0:
            with contextlib.suppress(RowError), contextlib.closing(DecodedSound(self._file.as_file())) as estimated:
                if (
                    0
                    <= estimated.sample_count - self.sample_count
                    <= max(self.sample_rate / 20, self.sample_count / 200)
                ):
                    return estimated.sample_count
        return self.sample_count

    def read(self, start: int, stop: int) -> np.ndarray:
        size, stop = self._stream.frame_samples, min(stop, self.sample_count)
        first = max((self._delay + start) // size - _SETTLING_FRAMES, 0)
        content, starts, place = self._frames(first, -(-(self._delay + stop) // size))
        frames = [content[at : at + frame_size(self._stream, content, at)] for at in starts]
        silence = self._silent_frame(frames[place][:4])
        lent = self._lent_bytes(frames[:place])[-(len(silence) - 4 - self._stream.side_bytes) :]
        wanted = b"".join(frames[place:])
        # libsndfile takes every frame to be as large as the first, and stops at the length that follows from that.
        filling = silence * (len(frames) - place - len(wanted) // len(silence) + 2)
        skipped = size + self._delay + start - first * size
        samples = decoded(silence[: len(silence) - len(lent)] + lent + wanted + filling, skipped + stop - start)
        return select_channels(samples[skipped:], self.channels)

    def _frames(self, first: int, stop: int) -> tuple[bytes, list[int], int]:
        """Returns bytes, the offsets of their frames, and the index of `first`, which may borrow from earlier ones."""
        high = min(-(-stop // _FRAMES_PER_ENTRY), len(self._entries) - 1)
        low, least = first // _FRAMES_PER_ENTRY, max(first - _MOST_LENDING_FRAMES, 0) // _FRAMES_PER_ENTRY
        end, overhead = self._entries[low], _FRAMES_PER_ENTRY * (6 + self._stream.side_bytes)
        while low > least and end - self._entries[low] < _MOST_BORROWED_BYTES:
            low, end = low - 1, end - overhead
        before = low * _FRAMES_PER_ENTRY
        if self._at_hand:
            content, starts = self._at_hand[0], self._at_hand[1][before:stop]
        else:
            content = self._blob.bytes_at(int(self._entries[low]), int(self._entries[high] - self._entries[low]))
            starts = all_frames(self._stream, content)[0][: stop - before]
        if len(starts) < stop - before:
            raise RowError("it has changed while it was being read. Check that nothing else is writing it")
        return content, starts, first - before

    def _silent_frame(self, header: bytes) -> bytes:
        """Makes a silent frame with no checksum, at the highest bit rate so that it can hold all the borrowed bytes."""
        header = bytes([0xFF, header[1] | 1, 0xE0 | header[2] & 0x0C, header[3]])
        return header.ljust(frame_size(self._stream, header, 0), b"\0")

    def _lent_bytes(self, frames: list[bytes]) -> bytes:
        if self._stream.layer != 3:
            return b""
        data = b"".join(frame[(4 if frame[1] & 1 else 6) + self._stream.side_bytes :] for frame in frames)
        return data[-_MOST_BORROWED_BYTES:]

    def _make_index(self) -> SeekIndex:
        content, size = self._blob.bytes_at(0, self._blob.size), self._stream.frame_samples
        starts, stray = all_frames(self._stream, content)
        stated, delay, padding = 0, 0, 0
        if (xing := _xing_fields(self._stream, content)) is not None:
            starts, (stated, delay, padding) = starts[1:], xing
        # Some encoders count the Xing frame too.
        if len(starts) < stated - 1:
            raise RowError(
                f"its header states {stated:,} frames but there are {len(starts):,}. It is cut short or damaged. "
                "Copy it again; if it was cut on purpose, rewrite its header with ffmpeg -i IN -c copy OUT"
            )
        if stray is not None and len(starts) != stated:
            raise RowError(f"it is damaged at byte {stray:,} of its audio, where frames may be lost. Copy it again")
        # With more frames than stated, others were appended, and the padding is not at the end.
        padding = max(padding - _DECODER_DELAY, 0) if len(starts) == stated else 0
        delay = delay + _DECODER_DELAY if stated else 0
        self._at_hand = content, starts
        end = starts[-1] + frame_size(self._stream, content, starts[-1]) if starts else 0
        facts = {"delay": delay, "samples": max(len(starts) * size - delay - padding, 0)}
        return SeekIndex(facts, np.array([*starts[::_FRAMES_PER_ENTRY], end]))


def _xing_fields(stream: Stream, content: bytes) -> tuple[int, int, int] | None:
    """Returns a Xing frame's count of frames (or 0), and the encoder's delay and padding. None if there is none."""
    tag = content[4 + stream.side_bytes : frame_size(stream, content, 0)]
    if stream.layer != 3 or tag[:4] not in (b"Xing", b"Info") or len(tag) < 12:
        return None
    frames = int.from_bytes(tag[8:12], "big") if tag[7] & 1 else 0
    encoder = tag[8 + sum(size for bit, size in enumerate((4, 4, 100, 4)) if tag[7] >> bit & 1) :]
    delays = int.from_bytes(encoder[21:24], "big") if len(encoder) >= 24 and encoder[0] else 0
    return frames, delays >> 12, delays & 0xFFF
