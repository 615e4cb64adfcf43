"""M4A, MP4, WebM, WMA, AAC and AMR, through FFmpeg. A short file is decoded whole, and a long one is indexed."""

import functools
from typing import Any

import numpy as np

from speech_datamodule.storage.blob import Blob
from speech_datamodule.storage.sounds.ffmpeg_decoding import audio_stream, decode_stream, explaining, require_stated_end
from speech_datamodule.storage.sounds.ffmpeg_packets import IndexedSound, make_index
from speech_datamodule.storage.sounds.seek_index import LONG_SECONDS, SeekIndexes
from speech_datamodule.storage.sources import Sound, select_channels
from speech_datamodule.util.errors import RowError

_MATROSKA, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF, _ASF_FILE_PROPERTIES = bytes.fromhex("3026b2758e66cf11"), bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MOST_BOXES = 1_000_000


def open_with_ffmpeg(blob: Blob, demuxer: str, indexes: SeekIndexes) -> Sound:
    if index := indexes.find(blob):
        return IndexedSound(blob, index)
    return _UnindexedSound(blob, demuxer, indexes, is_finished=require_whole(blob, demuxer))


class _UnindexedSound(Sound):
    """The exact number of samples is known only after decoding, which is put off until that number is needed."""

    def __init__(self, blob: Blob, demuxer: str, indexes: SeekIndexes, *, is_finished: bool) -> None:
        self._blob, self._demuxer, self._indexes, self._is_finished = blob, demuxer, indexes, is_finished
        self._stream = audio_stream(blob, demuxer)
        self.sample_rate, self.channel_count = self._stream.rate, self._stream.layout.nb_channels

    @property
    def sample_count(self) -> int:  # type: ignore[override]
        return len(self._audio) if isinstance(self._audio, np.ndarray) else self._audio.sample_count

    def known_count(self) -> int:
        return 0

    def stated_count(self) -> int:
        """An M4A's table of frames gives the length, so the corpus need not be decoded before training starts."""
        stream, size = self._stream, self._stream.codec_context.frame_size
        if self._demuxer == "mp4" and stream.codec_context.name == "aac" and stream.frames and stream.duration:
            with explaining():
                skipped = -(next(stream.container.demux(stream)).pts or 0) * stream.time_base * self.sample_rate
            count = stream.frames * size - max(round(skipped), 0)
            if abs(count - stream.duration * stream.time_base * self.sample_rate) <= size:
                return count
            self._reopen()
        return self.sample_count

    def read(self, start: int, stop: int) -> np.ndarray:
        if isinstance(self._audio, np.ndarray):
            return select_channels(self._audio[start:stop], self.channels)
        self._audio.channels = self.channels
        return self._audio.read(start, stop)

    def close(self) -> None:
        self._stream.container.close()

    @functools.cached_property
    def _audio(self) -> np.ndarray | IndexedSound:
        found = decode_stream(self._stream, most_kept_seconds=LONG_SECONDS)
        if self._is_finished and self._demuxer != "mp4":
            require_stated_end(self._stream, found)
        if found.samples is None:
            if index := make_index(self._blob, self._stream, found):
                return IndexedSound(self._blob, self._indexes.keep(self._blob, index, found.size / self.sample_rate))
            found = decode_stream(self._reopen())
        assert found.samples is not None
        return found.samples

    def _reopen(self) -> Any:
        self.close()
        self._stream = audio_stream(self._blob, self._demuxer)
        return self._stream


def demuxer_for(head: bytes) -> str | None:
    """FFmpeg is always told the format. If it could guess, a playlist could make it open other files and URLs."""
    if head[4:8] in (b"ftyp", b"styp", b"moov", b"mdat", b"wide"):
        return "mp4"
    if head[:1] == b"\xff" and head[1:2] in (b"\xf0", b"\xf1", b"\xf8", b"\xf9"):
        return "aac"
    marks = {_MATROSKA: "matroska", _ASF: "asf", b"#!AMR": "amr"}
    return next((name for mark, name in marks.items() if head.startswith(mark)), None)


def require_whole(blob: Blob, demuxer: str) -> bool:
    """Raises if the file is cut short or has a second one appended. FFmpeg would silently stop there.

    Returns whether the file states its size. One that does was finished, so its stated duration is right too.
    """
    find_end = {"mp4": _mp4_end, "matroska": _matroska_end, "asf": _asf_end}.get(demuxer)
    blob.require(end := find_end(blob) if find_end else 0)
    if end and blob.up_to(end, 8) == blob.head[:8]:
        raise RowError("it is several files joined end to end. Join them with ffmpeg's concat instead")
    return end > 0


def _mp4_end(blob: Blob) -> int:
    at = 0
    for _ in range(_MOST_BOXES):
        box = blob.up_to(at, 16)
        size = int.from_bytes(box[8:16] if box[:4] == b"\0\0\0\1" else box[:4], "big")
        # A size of 0 means all the rest.
        if size < 8 or not box[4:8].isalnum() or box.startswith(b"TAG") or (at and box[4:8] == b"ftyp"):
            break
        at += size
    return at


def _matroska_end(blob: Blob) -> int:
    """Returns the size that the file states, or 0 if it states none."""
    field = blob.head.partition(_MATROSKA_SEGMENT)[2][:8]
    if len(field) < 8 or field[0] == 0:
        return 0
    width = 9 - field[0].bit_length()
    size, unknown = int.from_bytes(field[:width], "big") % 2 ** (7 * width), 2 ** (7 * width) - 1
    return 0 if size in (0, unknown) else blob.head.index(_MATROSKA_SEGMENT) + 4 + width + size


def _asf_end(blob: Blob) -> int:
    """Returns the size that the file states, or 0 if it states none."""
    fields = blob.up_to(0, min(int.from_bytes(blob.head[16:24], "little"), 1 << 22)).partition(_ASF_FILE_PROPERTIES)[2]
    is_broadcast = len(fields) < 76 or fields[72] & 1
    return 0 if is_broadcast else int.from_bytes(fields[24:32], "little")
