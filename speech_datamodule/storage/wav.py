"""WAV files. 16-bit PCM, the usual case, is read straight into an int16 array."""

import io
import struct

import numpy as np

from speech_datamodule.errors import RowError
from speech_datamodule.storage.blob import Blob
from speech_datamodule.storage.decoded import DecodedSound
from speech_datamodule.storage.sources import Sound, select_channels

_PCM, _EXTENSIBLE = 1, 0xFFFE
_MOST_CHUNKS = 1000
# Some writers miscount by the size of a header or a last block.
_TOLERATED_MISSING_BYTES = 4096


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


def open_wav(blob: Blob) -> Sound:
    description, offset, claimed = _find_chunks(blob)
    encoding, channels, sample_rate, _, _, bits = struct.unpack_from("<HHIIHH", description)
    if encoding == _EXTENSIBLE:
        encoding = int.from_bytes(description[24:26], "little")
    if channels == 0 or sample_rate == 0:
        raise RowError(f"its WAV header is damaged: {channels} channels at {sample_rate} Hz. Make the file again")

    present = blob.size - offset
    # A program that writes to a pipe cannot go back to fill in the length, and leaves 0 or nearly 2 or 4 GiB.
    is_streamed = claimed == 0 or 0x7FFF0000 <= claimed <= 0x80000000 or claimed >= 0xFFFF0000
    if not is_streamed and claimed > present + _TOLERATED_MISSING_BYTES:
        blob.require(offset + claimed)
    if (encoding, bits) == (_PCM, 16):
        return Pcm16Sound(blob, offset, present if is_streamed else min(claimed, present), channels, sample_rate)
    if claimed == 0:
        fixed = blob.bytes_at(0, offset - 4) + b"\xff\xff\xff\xff" + blob.bytes_at(offset, present)
        return DecodedSound(io.BytesIO(fixed))
    return DecodedSound(blob.for_decoder())


def _find_chunks(blob: Blob) -> tuple[bytes, int, int]:
    """The format chunk, then where the samples start and the size claimed for them."""
    position, description = 12, b""
    for _ in range(_MOST_CHUNKS):
        name, size = struct.unpack("<4sI", blob.bytes_at(position, 8))
        position += 8
        if name == b"fmt ":
            description = blob.bytes_at(position, min(size, 40))
        elif name == b"data" and len(description) >= 16:
            return description, position, size
        position += size + size % 2
    raise RowError("its WAV header is damaged: it has no format and data chunks. Make the file again")
