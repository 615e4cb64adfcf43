"""WAV files. 16-bit PCM, the usual case, is read straight into an int16 array."""

import struct

import numpy as np

from speech_datamodule.storage.blob import Blob, PartBlob
from speech_datamodule.storage.sounds.decoded import DecodedSound
from speech_datamodule.storage.sounds.mp3 import Mp3Sound, find_frames
from speech_datamodule.storage.sounds.pcm import chunks, samples_size
from speech_datamodule.storage.sounds.seek_index import SeekIndexes
from speech_datamodule.storage.sources import Sound, select_channels
from speech_datamodule.util.errors import RowError

_PCM, _MP3, _EXTENSIBLE = 1, 0x55, 0xFFFE


def is_wav(blob: Blob) -> bool:
    return blob.head[:4] == b"RIFF" and blob.head[8:12] == b"WAVE"


class Pcm16Sound(Sound):
    def __init__(self, blob: Blob, offset: int, size: int, channels: int, sample_rate: int) -> None:
        self._blob, self._offset, self.channel_count = blob, offset, channels
        self.sample_rate, self.sample_count = sample_rate, size // (2 * channels)

    def read(self, start: int, stop: int) -> np.ndarray:
        offset = self._offset + 2 * self.channel_count * start
        samples = self._blob.array(offset, (stop - start) * self.channel_count, np.dtype("<i2"))
        return select_channels(samples.reshape(-1, self.channel_count), self.channels)


def open_wav(blob: Blob, indexes: SeekIndexes) -> Sound:
    description, offset, claimed = _find_chunks(blob)
    encoding, channels, sample_rate, _, _, bits = struct.unpack_from("<HHIIHH", description)
    if encoding == _EXTENSIBLE:
        encoding = int.from_bytes(description[24:26], "little")
    if channels == 0 or sample_rate == 0:
        raise RowError(f"its WAV header is damaged: {channels} channels at {sample_rate} Hz. Make the file again")

    size = samples_size(blob, offset, claimed)
    if (encoding, bits) == (_PCM, 16):
        return Pcm16Sound(blob, offset, size, channels, sample_rate)
    if encoding == _MP3 and (start := find_frames(blob.up_to(offset, min(size, 1 << 14)), 0)) is not None:
        return Mp3Sound(PartBlob(blob, offset + start, size - start), indexes)
    if claimed == 0:
        blob = PartBlob(blob, 0, blob.size, blob.bytes_at(0, offset - 4) + b"\xff\xff\xff\xff")
    return DecodedSound(blob.for_decoder())


def _find_chunks(blob: Blob) -> tuple[bytes, int, int]:
    """Returns the format chunk, the offset of the samples, and the size that is claimed for them."""
    description = b""
    for name, position, size in chunks(blob):
        if name == b"fmt ":
            description = blob.bytes_at(position, min(size, 40))
        elif name == b"data" and len(description) >= 16:
            return description, position, size
    raise RowError("its WAV header is damaged: it has no format and data chunks. Make the file again")
