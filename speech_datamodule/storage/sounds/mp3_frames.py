"""Finds the frames of MPEG audio, layers I to III, by their headers."""

import functools
import re
from typing import NamedTuple

from speech_datamodule.errors import RowError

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


def all_frames(stream: Stream, content: bytes) -> tuple[list[int], int | None]:
    """Returns the offset of each whole frame, and that of the first stray bytes between frames, not counting tags."""
    sizes, starts, at, stray = _frame_sizes(stream), [], 0, None
    while True:
        while size := sizes.get(content[at : at + 4]):
            starts.append(at)
            at += size
        if at > len(content):
            return starts[:-1], stray
        while size := tag_size(content, at):
            at += size
        if content[at : at + 4] in sizes:
            continue
        if (following := find_frames(content, at)) is None:
            return starts, stray
        if Stream.of(content[following : following + 4]) != stream:
            raise RowError(
                f"its rate or its number of channels changes at byte {following:,}, as when files are joined. "
                "Convert it to WAV or FLAC"
            )
        at, stray = following, at if stray is None else stray
