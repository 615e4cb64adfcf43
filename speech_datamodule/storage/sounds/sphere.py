"""NIST SPHERE, as the LDC publishes it. If it is compressed with shorten, it can only be decoded from its start."""

import contextlib
import io
import re

import numpy as np
import soundfile

from speech_datamodule.storage.blob import Blob, FileBlob, PartBlob
from speech_datamodule.storage.sounds.decoded import DecodedSound
from speech_datamodule.storage.sounds.ffmpeg_decoding import audio_stream, decode_stream
from speech_datamodule.storage.sounds.flac import FlacSound
from speech_datamodule.storage.sounds.pcm import is_metadata
from speech_datamodule.storage.sounds.seek_index import LONG_SECONDS, SeekIndexes
from speech_datamodule.storage.sources import Sound, select_channels
from speech_datamodule.util.cache import write_whole
from speech_datamodule.util.errors import DataError, RowError

_USUAL_HEADER_BYTES, _MOST_HEADER_BYTES = 1024, 1 << 16

SPH2PIPE = "Convert it with sph2pipe -f wav, or name that command in place of the file and set data.allow_commands"
_MOST_FLAC_CHANNELS = 8


def open_sphere(blob: Blob, indexes: SeekIndexes) -> Sound:
    offset = int(blob.head[8:16]) if blob.head[8:16].strip().isdigit() else _USUAL_HEADER_BYTES
    header = blob.bytes_at(0, min(offset, _MOST_HEADER_BYTES)).decode("latin-1")
    fields = dict(re.findall(r"^(\w+) -\w+ (\S+)", header.partition("end_head")[0], re.MULTILINE))
    count, rate, channels, width = (
        int(value) if re.fullmatch("[0-9]{1,18}", value := fields.get(name, "").partition(".")[0]) else default
        for name, default in (("sample_count", 0), ("sample_rate", 0), ("channel_count", 1), ("sample_n_bytes", 1))
    )
    coding = fields.get("sample_coding", "pcm")
    if coding.startswith("pcm,embedded-shorten") and count and rate and channels:
        return ShortenSound(blob, indexes, count, rate, channels)
    if "," in coding or "short" in coding + fields.get("sample_byte_format", ""):
        raise RowError(f"it is SPHERE coded as {coding!r}, which neither libsndfile nor FFmpeg decodes. {SPH2PIPE}")
    # libsndfile ignores the count, and reads to the end of the file. Some writers count all channels together.
    if count and count * width != blob.size - offset:
        blob.require(end := offset + count * channels * width)
        if blob.has_own_end and blob.up_to(end, 8) == blob.head[:8]:
            raise RowError("it is several files joined end to end. Split it, or make it again")
        if end < blob.size and (not blob.has_own_end or is_metadata(blob, end)):
            blob = PartBlob(blob, 0, end)
    return DecodedSound(blob.for_decoder())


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
