"""SPHERE that is compressed with shorten. It can only be decoded from its start, so a long one is cached as FLAC."""

import contextlib
import io

import numpy as np
import soundfile

from speech_datamodule.cache import write_whole
from speech_datamodule.errors import DataError, RowError
from speech_datamodule.storage.blob import Blob, FileBlob
from speech_datamodule.storage.sounds.ffmpeg_decoding import audio_stream, decode_stream
from speech_datamodule.storage.sounds.flac import FlacSound
from speech_datamodule.storage.sounds.seek_index import LONG_SECONDS, SeekIndexes
from speech_datamodule.storage.sources import Sound, select_channels

SPH2PIPE = "Convert it with sph2pipe -f wav, or name that command in place of the file and set data.allow_commands"
_MOST_FLAC_CHANNELS = 8


class ShortenSound(Sound):
    def __init__(self, blob: Blob, indexes: SeekIndexes, count: int, rate: int, channels: int) -> None:
        self.sample_count, self.sample_rate, self.channel_count = count, rate, channels
        is_copied = count > LONG_SECONDS * rate and channels <= _MOST_FLAC_CHANNELS
        self._blob, self._copy = blob, indexes.copy_path(blob) if is_copied else None

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._copy:
            # A missing or damaged copy is made again.
            with contextlib.suppress(OSError, RowError), FileBlob(str(self._copy)) as copy:
                sound = FlacSound(copy)
                sound.channels = self.channels
                return sound.read(start, stop)
        samples = self._decode()
        if self._copy and stop - start < self.sample_count:
            soundfile.write(file := io.BytesIO(), samples, self.sample_rate, "PCM_16", format="FLAC")
            with contextlib.suppress(DataError):
                write_whole(self._copy, file.getvalue())
        return select_channels(samples[start:stop], self.channels)

    def _decode(self) -> np.ndarray:
        try:
            stream = audio_stream(self._blob, "nistsphere")
            with stream.container:
                samples = decode_stream(stream).samples
        except RowError as error:
            raise RowError(f"{error}. If it is whole, FFmpeg lacks its kind of shorten. {SPH2PIPE}") from error
        assert samples is not None
        if len(samples) != self.sample_count:
            raise RowError(
                f"FFmpeg decodes {len(samples):,} of the {self.sample_count:,} samples that it states. It is cut "
                f"short or damaged, or is a kind of shorten that FFmpeg lacks. {SPH2PIPE}"
            )
        return samples
