"""Every other sound format, through libsndfile."""

import errno
from typing import BinaryIO

import numpy as np
import soundfile

from speech_datamodule.errors import RowError
from speech_datamodule.limits import MAX_CLIP_SECONDS
from speech_datamodule.memory import recycled
from speech_datamodule.storage.blob import require_array_size
from speech_datamodule.storage.sources import Sound, require_finite, select_channels

_SYSTEM_ERROR = 2
_UNKNOWN_LENGTH = 2**62
# A longer read first proves that its last sample exists, so a damaged header cannot make us allocate.
TRUSTED_VALUES = 1 << 24


class _Decoder(soundfile.SoundFile):
    def seekable(self) -> bool:
        # soundfile would seek after every read, which costs FLAC a search and fails where the length is unknown.
        return False


class DecodedSound(Sound):
    def __init__(self, file: bytes | BinaryIO) -> None:
        try:
            self._decoder = _Decoder(file)
        except (soundfile.SoundFileError, TypeError) as error:
            _raise_if_system_error(error)
            raise RowError(
                f"it is not a sound or a matrix that can be read ({_cause(error)}). Convert it to WAV or FLAC; "
                "inside a zip, members must be stored and not compressed (zip -0)"
            ) from error
        self.sample_rate, self.sample_count = self._decoder.samplerate, self._decoder.frames
        self.channel_count = self._decoder.channels
        self._position, self._dtype = 0, np.int16 if self._decoder.subtype == "PCM_16" else np.float32
        self._whole = self._read_to_end() if self.sample_count >= _UNKNOWN_LENGTH else None

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._whole is not None:
            return select_channels(self._whole[start:stop], self.channels)
        values = (stop - start) * self._decoder.channels
        require_array_size(4 * values)
        # An MP3's length is an estimate.
        is_length_exact = self._decoder.format != "MP3"
        if values > TRUSTED_VALUES:
            self._decode(stop - 1 if is_length_exact else (start + stop) // 2, 1)
        samples = select_channels(self._decode(start, stop - start), self.channels)
        if len(samples) < stop - start and is_length_exact:
            raise RowError(f"it ends after {start + len(samples):,} of {self.sample_count:,} samples. Copy it again")
        return require_finite(samples) if self._decoder.subtype in ("FLOAT", "DOUBLE") else samples

    def close(self) -> None:
        self._decoder.close()

    def _decode(self, start: int, count: int) -> np.ndarray:
        try:
            if start != self._position:
                self._decoder.seek(start)
            samples = self._decoder.read(out=recycled((count, self._decoder.channels), self._dtype))
        except soundfile.SoundFileError as error:
            _raise_if_system_error(error)
            raise RowError(f"it is cut short or damaged ({_cause(error)}). Copy it again") from error
        self._position = start + len(samples)
        return samples

    def _read_to_end(self) -> np.ndarray:
        blocks = [self._decode(0, 1 << 16)]
        while len(blocks[-1]):
            if self._position > MAX_CLIP_SECONDS * self.sample_rate:
                raise RowError(f"it is longer than the limit of {MAX_CLIP_SECONDS:,} s. Cut it into shorter rows")
            require_array_size(4 * self._position * self._decoder.channels)
            blocks.append(self._decode(self._position, 1 << 16))
        self.sample_count = self._position
        return np.concatenate(blocks)


def _cause(error: Exception) -> str:
    return str(getattr(error, "error_string", error)).rstrip(".")


def _raise_if_system_error(error: Exception) -> None:
    if getattr(error, "code", None) == _SYSTEM_ERROR:
        raise OSError(errno.EIO, "Input/output error") from error
