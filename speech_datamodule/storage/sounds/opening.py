"""Chooses a sound's reader by its first bytes."""

from speech_datamodule.storage.blob import Blob, MemoryBlob, PartBlob
from speech_datamodule.storage.sounds.decoded import DecodedSound
from speech_datamodule.storage.sounds.ffmpeg import demuxer_for, open_with_ffmpeg
from speech_datamodule.storage.sounds.flac import FlacSound
from speech_datamodule.storage.sounds.mp3 import Mp3Sound, find_frames, tag_size
from speech_datamodule.storage.sounds.ogg import open_ogg
from speech_datamodule.storage.sounds.pcm import is_pcm_container, open_pcm_container
from speech_datamodule.storage.sounds.seek_index import SeekIndexes
from speech_datamodule.storage.sounds.sphere import open_sphere
from speech_datamodule.storage.sounds.wav import is_wav, open_wav
from speech_datamodule.storage.sources import Sound
from speech_datamodule.util.errors import RowError

_MOST_TAGS = 100
_MOST_BYTES_BEFORE_MP3 = 1 << 16


def starts_as_sound(head: bytes) -> bool:
    """Whether a file of any name is audio. The marks of bare MP3 and AAC are too short to tell by."""
    blob = MemoryBlob(head)
    is_ours = is_wav(blob) or is_pcm_container(blob) or head.startswith((b"ID3", b"fLaC", b"OggS", b"NIST_1A"))
    is_picture = head[8:12] in (b"heic", b"heix", b"mif1", b"avif")
    is_text = b"\0" not in head and not head.startswith((b"NIST_1A", b"#!AMR"))
    return (is_ours or demuxer_for(head) not in (None, "aac")) and not is_picture and not is_text


def open_sound(file: Blob, indexes: SeekIndexes) -> Sound:
    blob = _after_tags(file) if file.head.startswith(b"ID3") else file
    if is_wav(blob):
        return open_wav(blob, indexes)
    if blob.head.startswith(b"fLaC"):
        return FlacSound(blob)
    if blob.head.startswith(b"OggS"):
        return open_ogg(blob, indexes)
    if blob.head.startswith(b"NIST_1A"):
        return open_sphere(blob, indexes)
    if is_pcm_container(blob):
        return open_pcm_container(blob)
    if demuxer := demuxer_for(blob.head):
        return open_with_ffmpeg(blob, demuxer, indexes)
    # A stream that was recorded from its middle starts with the rest of a frame.
    for most in (len(blob.head), _MOST_BYTES_BEFORE_MP3):
        if (start := find_frames(blob.up_to(0, most), 0, is_whole=most >= blob.size)) is not None:
            return Mp3Sound(
                PartBlob(blob, start, blob.size - start) if start else blob, indexes, None if start else file
            )
    return DecodedSound(blob.for_decoder())


def _after_tags(blob: Blob) -> Blob:
    start = 0
    for _ in range(_MOST_TAGS):
        if not (head := blob.up_to(start, 10)).startswith(b"ID3"):
            return PartBlob(blob, start, blob.size - start)
        blob.require(start := start + tag_size(head, 0))
    raise RowError(f"it starts with over {_MOST_TAGS} ID3 tags. Make the file again")
