"""Opus, Vorbis and FLAC in Ogg. Every page is checked once, since decoders skip a damaged one and stop at a join."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from speech_datamodule.storage.blob import Blob, MemoryBlob, PartBlob
from speech_datamodule.storage.sounds import ogg_flac, opus, vorbis
from speech_datamodule.storage.sounds.decoded import DecodedSound
from speech_datamodule.storage.sounds.ogg_pages import Page, links, stream_size
from speech_datamodule.storage.sounds.seek_index import SeekIndex, SeekIndexes
from speech_datamodule.storage.sources import Sound
from speech_datamodule.util.errors import RowError

_MOST_LINKS = 1000
_OPUS_MARK = b"OpusHead"


def open_ogg(blob: Blob, indexes: SeekIndexes) -> Sound:
    if not blob.has_own_end:
        blob = PartBlob(blob, 0, stream_size(blob))
    if index := indexes.find(blob):
        return _open(blob, index, {})
    content = blob.bytes_at(0, blob.size)
    index, at_hand = _make_index(links(content))
    sound = _open(MemoryBlob(content), index, at_hand)
    indexes.keep(blob, index, sound.sample_count / sound.sample_rate)
    return sound


def _make_index(found: list[list[Page]]) -> tuple[SeekIndex, dict[int, opus.Packets]]:
    """Also returns the packets of each link that is Opus, by its offset, to save a second pass."""
    if len(found) > _MOST_LINKS:
        raise RowError(f"it is over {_MOST_LINKS:,} Ogg files joined together. Convert it to WAV or FLAC")
    facts, rows = [], list[list[int]]()
    at_hand = {}
    for pages in found:
        link: dict[str, Any] = {"start": pages[0].start, "stop": pages[-1].stop}
        stream = _audio_stream(pages)
        # libsndfile's seeks into the last page miss by its padding.
        granules = [0, 0, 0, *(page.granule for page in stream if page.granule > 0)]
        link["unsought"] = granules[-1] - granules[-3]
        entries: list[Any] = []
        if stream[0].body.startswith(_OPUS_MARK):
            link["opus"], entries, at_hand[link["start"]] = opus.describe(stream)
        elif stream[0].body.startswith(ogg_flac.MARK):
            link["flac"], entries = ogg_flac.describe(stream)
        elif len(stream) < len(pages) or vorbis.shared_page(stream):
            link["rewritten"] = stream[0].serial
        link["rows"] = [len(rows), len(rows) + len(entries)]
        rows += entries
        facts.append(link)
    return SeekIndex({"links": facts}, np.array(rows, np.int64).reshape(-1, 2)), at_hand


def _audio_stream(pages: list[Page]) -> list[Page]:
    """Returns the pages of the audio, without those of a video or an index."""
    firsts = itertools.takewhile(lambda page: page.starts_stream, pages)
    serials = [page.serial for page in firsts if page.body.startswith((_OPUS_MARK, vorbis.MARK, ogg_flac.MARK))]
    if len(serials) != 1:
        raise RowError(
            f"it is Ogg with {len(serials)} audio tracks of Opus, Vorbis or FLAC. Make a file with one, as in "
            "ffmpeg -i IN -map 0:a:0 OUT.flac"
        )
    return [page for page in pages if page.serial == serials[0]]


def _open(blob: Blob, index: SeekIndex, at_hand: dict[int, opus.Packets]) -> Sound:
    def open_link(link: dict[str, Any]) -> Sound:
        rows = index.rows[slice(*link["rows"])]
        if "opus" in link and opus.library():
            return opus.OpusSound(blob, link["opus"], rows, at_hand.get(link["start"]))
        if "flac" in link:
            return ogg_flac.open_flac(blob, link["flac"], rows)
        size = link["stop"] - link["start"]
        part = blob if size == blob.size else PartBlob(blob, link["start"], size)
        if "rewritten" in link:
            return vorbis.open_rewritten(part, link["rewritten"], link["unsought"])
        return DecodedSound(part.for_decoder(), opus.LEAD_IN_SECONDS * ("opus" in link), link["unsought"])

    sounds = list(map(open_link, index.facts["links"]))
    return sounds[0] if len(sounds) == 1 else _JoinedSound(sounds)


class _JoinedSound(Sound):
    def __init__(self, sounds: Sequence[Sound]) -> None:
        self._sounds, self.sample_rate, self.channel_count = sounds, sounds[0].sample_rate, sounds[0].channel_count
        self._starts = [0, *itertools.accumulate(sound.sample_count for sound in sounds)]
        self.sample_count = self._starts[-1]
        if len({(sound.sample_rate, sound.channel_count) for sound in sounds}) > 1:
            self.close()
            raise RowError("it is Ogg files with different rates or channels, joined. Convert it to WAV or FLAC")

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        for sound, first in zip(self._sounds, self._starts, strict=False):
            low, high = max(start - first, 0), min(stop - first, sound.sample_count)
            if low < high:
                sound.channels = self.channels
                parts.append(sound.read(low, high))
        return np.concatenate(parts)

    def close(self) -> None:
        for sound in self._sounds:
            sound.close()
