"""MP3, and the other layers of MPEG audio. We count and choose the frames, and libmpg123 or libsndfile decodes them.

Left to itself, libsndfile guesses the length from the first frame's bit rate, goes through the whole file to seek,
and starts a span without the bytes that a frame borrows from earlier ones.
"""

import contextlib
import functools
import re
from typing import NamedTuple

import numpy as np

from speech_datamodule.storage.blob import Blob
from speech_datamodule.storage.sounds import mpg123
from speech_datamodule.storage.sounds.decoded import DecodedSound, decoded, in_memory
from speech_datamodule.storage.sounds.seek_index import SeekIndex, SeekIndexes
from speech_datamodule.storage.sources import Sound, select_channels
from speech_datamodule.util.errors import RowError

_KILOBITS = {
    (1, 1): range(32, 449, 32),
    (1, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (1, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (2, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (2, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (2, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_SYNC = re.compile(rb"\xff(?=[\xe2-\xe7\xf2-\xf7\xfa-\xff][\x10-\xef])")
# Other bytes can look like one header, but hardly like this many that follow on from each other.
_FRAMES_IN_A_RUN = 4

# A layer III decoder's output is this many samples late.
_DECODER_DELAY = 529
# A frame's samples overlap with those of the frames before it.
_SETTLING_FRAMES = 2
# A frame may borrow 511 bytes, or 255 in MPEG 2, where the smallest frames lend only a byte or a few each.
_MOST_BORROWED_BYTES, _MOST_LENDING_FRAMES = 511, 256
_FRAMES_PER_ENTRY = 16


class Stream(NamedTuple):
    """What all frames of one file share. MPEG 2.5 counts as version 2."""

    version: int
    layer: int
    sample_rate: int
    channel_count: int

    @classmethod
    def of(cls, header: bytes) -> "Stream | None":
        version, layer, rate = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3), header[2] >> 2 & 3
        if header[0] != 0xFF or header[1] < 0xE0 or version == 1 or layer == 4 or rate == 3:
            return None
        sample_rate = (44100, 48000, 32000)[rate] // {3: 1, 2: 2, 0: 4}[version]
        return cls(1 if version == 3 else 2, layer, sample_rate, 1 if header[3] >> 6 == 3 else 2)

    @property
    def frame_samples(self) -> int:
        return 384 if self.layer == 1 else 576 if (self.version, self.layer) == (2, 3) else 1152

    @property
    def side_bytes(self) -> int:
        """The size of layer III's side information, which is between a frame's header and its data."""
        return ((17, 32), (9, 17))[self.version - 1][self.channel_count - 1]


@functools.cache
def _frame_sizes(stream: Stream) -> dict[bytes, int]:
    """Returns the frame size for every header that a frame of the stream can have."""
    sizes, slot = dict[bytes, int](), 4 if stream.layer == 1 else 1
    lasts = range(0xC0, 0x100) if stream.channel_count == 1 else range(0xC0)
    for second in range(0xE0, 0x100):
        for third in range(0x10, 0xF0):
            if Stream.of(start := bytes([0xFF, second, third, lasts[0]])) == stream:
                bits = 1000 * _KILOBITS[stream.version, stream.layer][(third >> 4) - 1] * stream.frame_samples
                size = (bits // (8 * slot * stream.sample_rate) + (third >> 1 & 1)) * slot
                sizes |= {start[:3] + bytes([last]): size for last in lasts}
    return sizes


def frame_size(stream: Stream, content: bytes, at: int) -> int:
    """Returns the size of the stream's frame that starts there, or 0 if none does."""
    return _frame_sizes(stream).get(content[at : at + 4], 0)


def find_frames(content: bytes, start: int, *, is_whole: bool = True) -> int | None:
    """Returns where the next run of frames starts. In a file that `is_whole`, a run may be cut short by its end."""
    for found in _SYNC.finditer(content, start, len(content) - 1):
        at, count = found.start(), 0
        if stream := Stream.of(content[at : at + 4]):
            while count < _FRAMES_IN_A_RUN and (size := frame_size(stream, content, at)):
                at, count = at + size, count + 1
        if count == _FRAMES_IN_A_RUN or (is_whole and at == len(content) and (count > 1 or found.start() == start)):
            return found.start()
    return None


def tag_size(content: bytes, at: int) -> int:
    """Returns the size of the ID3 or APE tag that starts there, or 0 if none does."""
    head = content[at : at + 24].ljust(24, b"\0")
    if head.startswith(b"ID3"):
        return (20 if head[5] & 0x10 else 10) + sum((byte & 0x7F) << 7 * (3 - n) for n, byte in enumerate(head[6:10]))
    if head.startswith(b"APETAGEX"):
        return 32 + (int.from_bytes(head[12:16], "little") if head[23] & 0x20 else 0)
    return 128 if head.startswith(b"TAG") else 0


class Frames(NamedTuple):
    """`starts` has the offset of each whole frame. `gaps` are the tags and stray bytes that come between frames."""

    content: bytes
    starts: list[int]
    gaps: list[range]
    first_stray: int | None

    def joined(self, start: int, stop: int) -> bytes:
        """Returns the frames from one offset to another, end to end."""
        parts = []
        for gap in self.gaps:
            if start <= gap.start < stop:
                parts.append(self.content[start : gap.start])
                start = gap.stop
        return b"".join([*parts, self.content[start:stop]])


def all_frames(stream: Stream, content: bytes) -> Frames:
    sizes = _frame_sizes(stream)
    starts = []
    gaps = list[range]()
    at = 0
    first_stray = None
    while True:
        while size := sizes.get(content[at : at + 4]):
            starts.append(at)
            at += size
        if at > len(content):
            return Frames(content, starts[:-1], gaps, first_stray)
        end = at
        while size := tag_size(content, at):
            at += size
        if content[at : at + 4] not in sizes:
            following = find_frames(content, at)
            if following is None:
                return Frames(content, starts, gaps, first_stray)
            if Stream.of(content[following : following + 4]) != stream:
                raise RowError(
                    f"its rate or its number of channels changes at byte {following:,}, as when files are joined. "
                    "Convert it to WAV or FLAC"
                )
            if first_stray is None:
                first_stray = at
            at = following
        gaps.append(range(end, at))


class Mp3Sound(Sound):
    """The blob starts at a frame. The index has the byte at which every 16th frame starts, and then the end.

    `file` is the blob with any tags that come before it.
    """

    def __init__(self, blob: Blob, indexes: SeekIndexes, file: Blob | None = None) -> None:
        stream = Stream.of(blob.head)
        assert stream
        self._blob, self._stream, self._file = blob, stream, file
        self.sample_rate, self.channel_count = stream.sample_rate, stream.channel_count
        # All of the file's frames, if they have just been read.
        self._at_hand: Frames | None = None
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
        frames, place = self._frames(first, -(-(self._delay + stop) // size))
        content, starts = frames.content, frames.starts
        silence = self._silent_frame(content[starts[place] : starts[place] + 4])
        lent = self._lent_bytes(content, starts[:place])[-(len(silence) - 4 - self._stream.side_bytes) :]
        wanted = frames.joined(starts[place], starts[-1] + frame_size(self._stream, content, starts[-1]))
        # libsndfile takes every frame to be as large as the first, and stops at the length that follows from that.
        filling = silence * (len(starts) - place - len(wanted) // len(silence) + 2)
        skipped = size + self._delay + start - first * size
        fed = b"".join([silence[: len(silence) - len(lent)], lent, wanted, filling])
        count = skipped + stop - start
        samples = mpg123.decoded(fed, count, self.sample_rate, self.channel_count)
        if samples is None:
            with in_memory(fed) as file:
                samples = decoded(file, count)
        return select_channels(samples[skipped:], self.channels)

    def _frames(self, first: int, stop: int) -> tuple[Frames, int]:
        """Returns frames up to `stop`, and the place in them of `first`, which may borrow from earlier ones."""
        high = min(-(-stop // _FRAMES_PER_ENTRY), len(self._entries) - 1)
        low, least = first // _FRAMES_PER_ENTRY, max(first - _MOST_LENDING_FRAMES, 0) // _FRAMES_PER_ENTRY
        end, overhead = self._entries[low], _FRAMES_PER_ENTRY * (6 + self._stream.side_bytes)
        while low > least and end - self._entries[low] < _MOST_BORROWED_BYTES:
            low, end = low - 1, end - overhead
        before = low * _FRAMES_PER_ENTRY
        if self._at_hand:
            frames = self._at_hand
            starts = frames.starts[before:stop]
        else:
            content = self._blob.bytes_at(int(self._entries[low]), int(self._entries[high] - self._entries[low]))
            frames = all_frames(self._stream, content)
            starts = frames.starts[: stop - before]
        if len(starts) < stop - before:
            raise RowError("it has changed while it was being read. Check that nothing else is writing it")
        return frames._replace(starts=starts), first - before

    def _silent_frame(self, header: bytes) -> bytes:
        """Makes a silent frame with no checksum, at the highest bit rate so that it can hold all the borrowed bytes."""
        header = bytes([0xFF, header[1] | 1, 0xE0 | header[2] & 0x0C, header[3]])
        return header.ljust(frame_size(self._stream, header, 0), b"\0")

    def _lent_bytes(self, content: bytes, starts: list[int]) -> bytes:
        if self._stream.layer != 3:
            return b""
        frames = (content[at : at + frame_size(self._stream, content, at)] for at in starts)
        data = b"".join(frame[(4 if frame[1] & 1 else 6) + self._stream.side_bytes :] for frame in frames)
        return data[-_MOST_BORROWED_BYTES:]

    def _make_index(self) -> SeekIndex:
        content, size = self._blob.bytes_at(0, self._blob.size), self._stream.frame_samples
        frames = all_frames(self._stream, content)
        starts, stray = frames.starts, frames.first_stray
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
        self._at_hand = frames._replace(starts=starts)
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
