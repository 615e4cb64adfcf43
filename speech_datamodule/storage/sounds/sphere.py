"""NIST SPHERE, as the LDC publishes it."""

import re

from speech_datamodule.errors import RowError
from speech_datamodule.storage.blob import Blob, PartBlob
from speech_datamodule.storage.sounds.decoded import DecodedSound
from speech_datamodule.storage.sounds.pcm import is_metadata
from speech_datamodule.storage.sounds.seek_index import SeekIndexes
from speech_datamodule.storage.sounds.shorten import SPH2PIPE, ShortenSound
from speech_datamodule.storage.sources import Sound

_USUAL_HEADER_BYTES, _MOST_HEADER_BYTES = 1024, 1 << 16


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
