"""Decoding through libsndfile."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import soundfile

from speech_datamodule.storage.blob import require_array_size
from speech_datamodule.storage.sources import Sound, require_audible, select_channels
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.limits import MAX_CLIP_SECONDS
from speech_datamodule.util.memory import recycled

_SYSTEM_ERROR = 2
_UNKNOWN_LENGTH = 2**62
_FLOAT_KINDS = ("FLOAT", "DOUBLE", "VORBIS")
# A longer read first proves that its last sample exists, so a damaged header cannot make us allocate.
TRUSTED_VALUES = 1 << 24


class _Decoder(soundfile.SoundFile):
    def seekable(self) -> bool:
        # soundfile would seek after every read, which costs FLAC a search and fails where the length is unknown.
        return False


class DecodedSound(Sound):
    """Decoding starts `lead_in_seconds` before a span, and never within the file's last `unsought` samples."""

    def __init__(self, file: bytes | int | BinaryIO, lead_in_seconds: float = 0, unsought: int = 0) -> None:
        try:
            self._decoder = _Decoder(file, closefd=False)
        except (soundfile.SoundFileError, TypeError) as error:
            _raise_if_system_error(error)
            raise RowError(
                f"it is not a sound or a matrix that can be read ({_cause(error)}). Convert it to WAV or FLAC; "
                "inside a zip, members must be stored and not compressed (zip -0)"
            ) from error
        self.sample_rate, self.sample_count = self._decoder.samplerate, self._decoder.frames
        self.channel_count = self._decoder.channels
        self._position, self._dtype = 0, np.int16 if self._decoder.subtype == "PCM_16" else np.float32
        self._lead_in = round(lead_in_seconds * self.sample_rate)
        self._last_sought = self.sample_count - unsought
        needs_all = self.sample_count >= _UNKNOWN_LENGTH or not soundfile.SoundFile.seekable(self._decoder)
        self._whole = self._read_to_end() if needs_all else None

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._whole is not None:
            return self._checked(select_channels(self._whole[start:stop], self.channels))
        values = (stop - start) * self._decoder.channels
        require_array_size(4 * values)
        if values > TRUSTED_VALUES:
            self.decode(max(min(stop, self._last_sought) - 1, 0), 1)
        first = max(min(start - self._lead_in, self._last_sought), 0)
        samples = select_channels(self.decode(first, stop - first)[start - first :], self.channels)
        if len(samples) < stop - start:
            raise RowError(f"it ends after {start + len(samples):,} of {self.sample_count:,} samples. Copy it again")
        return self._checked(samples)

    def close(self) -> None:
        self._decoder.close()

    def decode(self, start: int, count: int) -> np.ndarray:
        """Returns `count` samples as (samples, channels), or fewer if the audio ends first."""
        try:
            if start != self._position:
                self._decoder.seek(start)
            samples = self._decoder.read(out=recycled((count, self._decoder.channels), self._dtype))
        except soundfile.SoundFileError as error:
            _raise_if_system_error(error)
            raise RowError(f"it is cut short or damaged ({_cause(error)}). Copy it again") from error
        self._position = start + len(samples)
        return samples

    def _checked(self, samples: np.ndarray) -> np.ndarray:
        return require_audible(samples) if self._decoder.subtype in _FLOAT_KINDS else samples

    def _read_to_end(self) -> np.ndarray:
        blocks = [self.decode(0, 1 << 16)]
        while len(blocks[-1]):
            if self._position > MAX_CLIP_SECONDS * self.sample_rate:
                raise RowError(f"it is longer than the limit of {MAX_CLIP_SECONDS:,} s. Cut it into shorter rows")
            require_array_size(4 * self._position * self._decoder.channels)
            blocks.append(self.decode(self._position, 1 << 16))
        self.sample_count = self._position
        return np.concatenate(blocks)


def decoded(file: int | BinaryIO, count: int) -> np.ndarray:
    """Returns the first `count` samples of a stream that was put together in memory, as (samples, channels)."""
    with contextlib.closing(DecodedSound(file)) as sound:
        require_array_size(4 * count * sound.channel_count)
        samples = sound.decode(0, count)
    if len(samples) < count:
        raise RowError("it is cut short or damaged: some of its frames cannot be decoded. Copy it again")
    return samples


@contextlib.contextmanager
def in_memory(content: bytes) -> Iterator[int | BinaryIO]:
    """Yields a descriptor if the system has files in memory. That spares many small reads a call into Python."""
    with contextlib.ExitStack() as stack:
        file: int | BinaryIO = io.BytesIO(content)
        if hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):
                descriptor = os.memfd_create("audio")
                stack.callback(os.close, descriptor)
                if os.pwrite(descriptor, content, 0) == len(content):
                    file = descriptor
        yield file


def _cause(error: Exception) -> str:
    return str(getattr(error, "error_string", error)).rstrip(".")


def _raise_if_system_error(error: Exception) -> None:
    if getattr(error, "code", None) == _SYSTEM_ERROR:
        raise OSError(errno.EIO, "Input/output error") from error
