"""Lays a Vorbis stream out as libsndfile expects: alone in its file, with its audio starting on a new page."""

import io

from speech_datamodule.storage.blob import Blob
from speech_datamodule.storage.sounds.decoded import DecodedSound
from speech_datamodule.storage.sounds.ogg_pages import CONTINUES, Page, pages, split, written
from speech_datamodule.util.errors import RowError

MARK = b"\x01vorbis"
_HEADER_PACKETS = 3
_MOST_SEGMENTS = 255
_UNCLEAR_START = "it is early Ogg Vorbis, whose start cannot be found. Convert it with ffmpeg -i IN OUT.flac"


def shared_page(stream: list[Page]) -> tuple[int, int] | None:
    """If audio follows the headers on their last page, returns that page's place and its first segment of audio.

    Early encoders wrote such files, and libsndfile skips that audio.
    """
    ended = 0
    for place, page in enumerate(stream):
        for segment, size in enumerate(page.lacing):
            if ended == _HEADER_PACKETS:
                return (place, segment) if segment else None
            ended += size < 255
    return None


def open_rewritten(link: Blob, serial: int, unsought: int) -> DecodedSound:
    stream = [page for page in pages(link.bytes_at(0, link.size)) if page.serial == serial]
    shared = shared_page(stream)
    if shared:
        place, segment = shared
        headers, audio = split(stream[place], segment)
        # libsndfile needs a page's count of samples. This one may have none, and then belongs with the next.
        if audio.granule <= 0 and place + 1 < len(stream):
            following = stream.pop(place + 1)
            audio = following._replace(
                flags=following.flags & ~CONTINUES,
                lacing=audio.lacing + following.lacing,
                body=audio.body + following.body,
            )
        if len(audio.lacing) > _MOST_SEGMENTS:
            raise RowError(_UNCLEAR_START)
        stream[place : place + 1] = [headers, audio]
    sound = DecodedSound(io.BytesIO(written(stream)), unsought=unsought)
    if shared and sound.sample_count != stream[-1].granule:
        sound.close()
        raise RowError(_UNCLEAR_START)
    return sound
