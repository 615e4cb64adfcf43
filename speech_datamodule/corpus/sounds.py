"""Reads parts of a row's audio columns, so that they all line up with the main one."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from speech_datamodule.corpus.derived import READING_THREADS, ROWS_PER_TASK
from speech_datamodule.corpus.from_files import Derived, cached_from_files
from speech_datamodule.corpus.references import Reference, location_in, location_in_pack
from speech_datamodule.corpus.rows import SpeechRows, no_audio, sound_clip
from speech_datamodule.storage.clips import SoundClip
from speech_datamodule.storage.known_files import Sighting, recording
from speech_datamodule.storage.sources import Matrix, Sound
from speech_datamodule.util.cache import Cache, checksum
from speech_datamodule.util.errors import LengthError, RowError, SettingsError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import progress
from speech_datamodule.util.rng import Draw

Result = TypeVar("Result")
# None means the channel that the manifest names, or else the mean of all. A list or "all" keeps a channel axis.
ChannelChoice = int | list[int] | Literal["all"] | None

# Two codecs pad the same recording differently, by less than this.
_MOST_SECONDS_APART = 0.1


class Span(NamedTuple):
    """A start and a size, in samples at the requested rate."""

    start: int
    size: int


class Part(NamedTuple):
    """The chosen span of the main audio column, and the true length of the whole row."""

    span: Span
    seconds: float


class RowSounds:
    """One row's audio at one rate. Samples are int16 or float32, as (samples,) or (samples, channels)."""

    def __init__(self, rows: SpeechRows, row: int, sample_rate: int, draw: Draw | None = None) -> None:
        self._rows, self._row, self._rate = rows, row, sample_rate
        self._number, self._index = rows.corpus.locate(row)
        self._table = rows.corpus.tables[self._number]
        self._audio = rows.audio(self._number, self._index, draw)

    def main(self, choose: Callable[[int], Span | None], channels: ChannelChoice = None) -> tuple[np.ndarray, Part]:
        """`choose` is given the row's true number of samples. It returns the span to decode, or None for all."""

        def read(sound: Sound) -> tuple[np.ndarray, Part]:
            clip = sound_clip(sound, self._audio, self._rate)
            span = choose(clip.length)
            samples = clip.whole() if span is None else fitted(clip.part(*span), span.size)
            return samples, Part(span or Span(0, len(samples)), clip.seconds)

        return self._open("audio", channels, read)

    def locate(self, choose: Callable[[int], Span | None]) -> Part:
        """Returns the part that `main` would read, using only the header."""

        def find(sound: Sound) -> Part:
            clip = sound_clip(sound, self._audio, self._rate)
            clip.require_declared_length()
            return Part(choose(clip.length) or Span(0, clip.whole_length), clip.seconds)

        return self._open("audio", None, find)

    def aligned(self, column: str, main: Part, channels: ChannelChoice, *, allows_mono: bool = False) -> np.ndarray:
        """Reads the same part of another column, with the same number of samples."""

        def read(sound: Sound) -> np.ndarray:
            clip = sound_clip(sound, self._audio, self._rate)
            if abs(clip.seconds - main.seconds) > _MOST_SECONDS_APART + 1e-9:
                raise LengthError(
                    f"the column {column!r} lasts {clip.seconds:.2f} s, but the row's audio lasts {main.seconds:.2f} "
                    "s. Make them the same length. If they are not meant to line up, use row.audio(..., aligned=False)"
                )
            # The main column has been checked against the manifest, and this one against the main column.
            clip.accept_length()
            start, count = min(main.span.start, max(clip.length - 1, 0)), main.span.size
            is_whole = start == 0 and count >= clip.length
            samples = clip.whole() if is_whole else clip.part(start, min(count, clip.length - start))
            return fitted(samples[main.span.start - start :], count)

        return self._open(column, channels, read, allows_mono=allows_mono or channels is None)

    def separate(self, column: str, choose: Callable[[int], Span | None], channels: ChannelChoice) -> np.ndarray:
        """Reads a file that is independent of the row's span and length, such as an enrolment utterance."""

        def read(sound: Sound) -> np.ndarray:
            clip = SoundClip(sound, sound.sample_count / sound.sample_rate, None, self._rate)
            span = choose(clip.length)
            return clip.whole() if span is None else clip.part(*span)

        return self._open(column, channels, read, follows_row=False)

    def _open(
        self,
        column: str,
        channels: ChannelChoice,
        use: Callable[[Sound], Result],
        *,
        allows_mono: bool = False,
        follows_row: bool = True,
    ) -> Result:
        def with_channels(source: Sound | Matrix) -> Result:
            if not isinstance(source, Sound):
                raise RowError("it is stored features, but audio was asked for. Use a manifest of audio")
            if channels == "all" or (allows_mono and source.channel_count == 1):
                source.channels = list(range(source.channel_count)) if isinstance(channels, list | str) else None
            elif channels is not None:
                source.channels = channels
            elif follows_row:
                source.channels = self._audio.channel
            return use(source)

        partly = follows_row and self._rows.is_read_in_part(self._number, self._audio)
        location = self.location(column)
        if not follows_row:
            location = location_in_pack(Reference(location), self._table, self._index) or location
        return self._rows.locators[self._number].read(location, with_channels, partly=partly)

    def location(self, column: str) -> str:
        if column == "audio":
            if not self._audio.location:
                raise no_audio(self._table, self._index)
            return self._audio.location
        location = self._table.value(self._table.require_column(column), self._index)
        if not isinstance(location, str) or not location.strip():
            raise RowError(f"its column {column!r} holds {location!r}. Put the path of an audio file there.")
        return location_in(location)


def true_lengths(rows: SpeechRows, wanted: np.ndarray, cache: Cache) -> np.ndarray:
    """Returns the rows' lengths in samples at the extractor's rate, from their headers.

    A bad row gets its declared length, and stays bad for this run.
    """
    rate = rows.extractor.sample_rate

    def length(row: int) -> tuple[int | None, list[Sighting]]:
        with recording() as sightings, contextlib.suppress(RowError):
            return rows.use(row, lambda clip: clip.length if clip.sound else round(clip.seconds * rate)), sightings
        return None, sightings

    def measure(some: np.ndarray) -> Derived:
        derived = Derived([], [], [])
        results = map_in_order(length, some.tolist(), READING_THREADS, batch=ROWS_PER_TASK)
        for row, (found, sightings) in zip(
            some.tolist(), progress(results, "Reading exact lengths", total=len(some)), strict=True
        ):
            if found is None:
                number, index = rows.corpus.locate(row)
                found = round(rows.declared_seconds(number, index) * rate)
                sightings.append(rows.locators[number].known.unread(rows.corpus.value("audio", row)))
                derived.failed.append(row)
            derived.value.append(found)
            derived.sightings += sightings
        return derived

    # A span's length also depends on what is declared.
    key = [rate, checksum(rows.lengths()[wanted])]
    lengths = cached_from_files(cache, "lengths", key, rows.corpus, rows.locators, wanted, measure)
    return np.array(lengths, dtype=np.int64)


def fitted(samples: np.ndarray, count: int) -> np.ndarray:
    """Trims or zero-pads to `count` samples. A lossy file may end a little before its header says."""
    missing = count - len(samples)
    return samples[:count] if missing <= 0 else np.pad(samples, [(0, missing)] + [(0, 0)] * (samples.ndim - 1))


def checked_channels(given: Any) -> ChannelChoice:
    if given is None:
        return None
    if isinstance(given, str) and given == "all":
        return "all"
    try:
        numbers = list(map(operator.index, given if np.ndim(given) else [given]))
    except TypeError:
        numbers = []
    if not numbers or min(numbers) < 0:
        raise SettingsError(f'channels is {given!r}. Give a number from 0 up, a list of such numbers, or "all".')
    return numbers if np.ndim(given) else numbers[0]
