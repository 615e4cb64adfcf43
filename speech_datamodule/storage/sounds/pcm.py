"""AIFF, AU, CAF, RF64, RIFX and W64. libsndfile reads them, but takes a file that is cut short for a shorter one."""

import re
from collections.abc import Iterator
from typing import Literal

from speech_datamodule.storage.blob import Blob, PartBlob
from speech_datamodule.storage.sounds.decoded import DecodedSound
from speech_datamodule.storage.sources import Sound
from speech_datamodule.util.errors import RowError

_MOST_CHUNKS = 1000
# Some writers take the size of their header off that of the samples.
_TOLERATED_BYTES = 128
_MOST_PADDING_READ = 1 << 20
# For each kind: the byte order, where its chunks start, the sizes of a chunk's name and length, and its samples' chunk.
_LAYOUTS: dict[bytes, tuple[Literal["big", "little"], int, int, int, bytes]] = {
    b"RIFF": ("little", 12, 4, 4, b"data"),
    b"RF64": ("little", 12, 4, 4, b"data"),
    b"RIFX": ("big", 12, 4, 4, b"data"),
    b"FORM": ("big", 12, 4, 4, b"SSND"),
    b"caff": ("big", 8, 4, 8, b"data"),
    b"riff": ("little", 40, 16, 8, b"data"),
}


def is_pcm_container(blob: Blob) -> bool:
    kind = blob.head[:4]
    return kind in (b".snd", b"RF64", b"RIFX", b"caff", b"riff") or (kind, blob.head[8:11]) == (b"FORM", b"AIF")


def open_pcm_container(blob: Blob) -> Sound:
    if (kind := blob.head[:4]) == b".snd":
        offset, claimed = (int.from_bytes(blob.bytes_at(at, 4), "big") for at in (4, 8))
    else:
        found = ((offset, size) for name, offset, size in chunks(blob) if name == _LAYOUTS[kind][4])
        if (samples := next(found, None)) is None:
            raise RowError("its header is damaged: it has no chunk of samples. Make the file again")
        offset, claimed = samples
    if kind == b"RF64":
        claimed = int.from_bytes(blob.bytes_at(28, 8), "little")
    size = samples_size(blob, offset, claimed, is_wide=kind in (b"RF64", b"caff", b"riff"))
    if size != claimed and kind == b"RF64":
        blob = PartBlob(blob, 0, blob.size, blob.head[:28] + size.to_bytes(8, "little") + blob.head[36:])
    if size != claimed and kind == b"caff":
        blob = PartBlob(blob, 0, blob.size, blob.bytes_at(0, offset - 8) + size.to_bytes(8, "big"))
    # In a W64 file, libsndfile would read everything after the samples as audio too.
    if kind == b"riff" and offset + size < blob.size:
        blob = PartBlob(blob, 0, offset + size)
    sound = DecodedSound(blob.for_decoder())
    if sound.sample_count == 0 and size > _TOLERATED_BYTES:
        sound.close()
        raise RowError("its header states no length, as when it is written to a pipe. Convert it to WAV or FLAC")
    return sound


def chunks(blob: Blob) -> Iterator[tuple[bytes, int, int]]:
    """Yields each chunk's name, the offset of its content, and the size that it claims."""
    order, position, name_bytes, size_bytes, _ = _LAYOUTS[kind := blob.head[:4]]
    for _ in range(_MOST_CHUNKS):
        header = blob.bytes_at(position, name_bytes + size_bytes)
        position += len(header)
        size = max(int.from_bytes(header[name_bytes:], order) - len(header) * (kind == b"riff"), 0)
        yield header[:4], position, size
        position += size + -size % {b"riff": 8, b"caff": 1}.get(kind, 2)


def is_placeholder(claimed: int, *, is_wide: bool = False) -> bool:
    """A program that writes to a pipe cannot go back to fill in the length, and leaves 0 or a very large number."""
    if is_wide:
        return claimed == 0 or claimed >= 2**62
    return claimed == 0 or 0x7F000000 <= claimed <= 0x80000000 or claimed >= 0xFFFF0000


def samples_size(blob: Blob, offset: int, claimed: int, *, is_wide: bool = False) -> int:
    """Returns the number of bytes of samples. It refuses a header that claims too many, or leaves some out."""
    present = blob.size - offset
    if is_placeholder(claimed, is_wide=is_wide) and not 0 < claimed <= present:
        return present
    if claimed > present and not _counts_its_header(blob, offset, claimed):
        blob.require(offset + claimed)
    if present - claimed > _TOLERATED_BYTES and blob.has_own_end and not is_metadata(blob, offset + claimed):
        raise RowError(
            f"its header states {claimed:,} bytes of samples, but {present - claimed:,} more follow them. Its "
            "recording may have been interrupted, or files joined. Make it again; for a WAV, try "
            "ffmpeg -ignore_length 1 -i IN OUT"
        )
    return min(claimed, present)


def _counts_its_header(blob: Blob, offset: int, claimed: int) -> bool:
    """Whether the writer gave the file's size for the samples', and the outer size shows that nothing is lost."""
    if blob.head[:4] not in (b"RIFF", b"RIFX", b"FORM") or claimed > blob.size:
        return False
    outer = int.from_bytes(blob.head[4:8], _LAYOUTS[blob.head[:4]][0])
    return outer in (blob.size - 8, blob.size) and outer + 8 < offset + claimed


def is_metadata(blob: Blob, offset: int) -> bool:
    """Whether a chunk, a tag or padding starts there. Up to 7 bytes may come first, to align it."""
    following = blob.up_to(offset, 40).lstrip(b"\0")
    if following.startswith((b"ID3", b"TAG", b"APETAGEX")):
        return True
    if re.match(rb"[\w ]{4}", following) and not following.startswith(blob.head[:4]) and blob.head[:4] in _LAYOUTS:
        order, _, name_bytes, size_bytes, _ = _LAYOUTS[blob.head[:4]]
        return int.from_bytes(following[name_bytes : name_bytes + size_bytes], order) <= blob.size - offset
    return blob.size - offset <= _MOST_PADDING_READ and not blob.up_to(offset, _MOST_PADDING_READ).strip(b"\0")
