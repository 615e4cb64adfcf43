"""M4A, MP4, WebM, WMA, AAC and AMR, through FFmpeg. A short file is decoded whole, and a long one is indexed."""

import functools
from typing import Any

import numpy as np

from speech_datamodule.storage.blob import Blob
from speech_datamodule.storage.sounds.containers import require_whole
from speech_datamodule.storage.sounds.ffmpeg_decoding import audio_stream, decode_stream, explaining, require_stated_end
from speech_datamodule.storage.sounds.ffmpeg_packets import IndexedSound, make_index
from speech_datamodule.storage.sounds.seek_index import LONG_SECONDS, SeekIndexes
from speech_datamodule.storage.sources import Sound, select_channels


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
