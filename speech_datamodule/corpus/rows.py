"""Reads the rows of a speech corpus."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.lengths import Lengths, frame_seconds
from speech_datamodule.corpus.window_places import shift_of
from speech_datamodule.features.contracts import Extractor, Waveform
from speech_datamodule.formats.mapping import missing_audio
from speech_datamodule.formats.parsers.parts import NO_AUDIO
from speech_datamodule.plan.batching import TICKS_PER_SECOND
from speech_datamodule.storage.clips import (
    AlteredSound,
    Clip,
    FrameClip,
    ResampledSound,
    SoundClip,
    View,
    are_as_declared,
    require_length,
)
from speech_datamodule.storage.locations import Locator, is_named_as_sound, parse_location
from speech_datamodule.storage.sources import Matrix, Sound
from speech_datamodule.storage.stored_batch import NPY_HEADER_BYTES
from speech_datamodule.table.blocks import first_where
from speech_datamodule.table.facts import PROBLEM, VIEW_START
from speech_datamodule.table.row_audio import RowAudio
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import DataError, LengthError, RowError, SettingsError
from speech_datamodule.util.limits import MAX_CLIP_SECONDS
from speech_datamodule.util.memo import Memo
from speech_datamodule.util.rng import Draw
from speech_datamodule.util.shared_arrays import by_reference
from speech_datamodule.util.urls import without_secrets

Result = TypeVar("Result")
AnyClip = TypeVar("AnyClip", SoundClip, FrameClip)

# A row this long is usually read for one chunk. If it is read whole, a few more requests hardly matter.
_LONG_SECONDS = 60
# Lhotse's own tolerance.
_FILE_TOLERANCE_SECONDS = 0.5
_STARTS = ("start", "first_sample", VIEW_START)


class SpeechRows:
    def __init__(
        self,
        corpus: Corpus,
        locators: Sequence[Locator],
        measures: Sequence[Lengths | Callable[[], Lengths]],
        extractor: Extractor | Waveform,
        memo: Memo,
    ) -> None:
        """A function among the `measures` is called when a length is first needed."""
        self.corpus = corpus
        self.locators = locators
        self.extractor = extractor
        self._measures = measures
        self._memo = memo
        self._lengths: np.ndarray | None = None
        self._have_spans = [
            any(table.has(name) and first_where(table.columns[name], _is_positive) is not None for name in _STARTS)
            for table in corpus.tables
        ]

    def __getstate__(self) -> dict[str, Any]:
        measures = [one if callable(one) else Lengths(by_reference(one.counts), one.unit) for one in self._measures]
        state = {name: value for name, value in vars(self).items() if name not in ("declared", "_stored_frames")}
        return state | {"_measures": measures, "_lengths": None}

    @functools.cached_property
    def declared(self) -> list[Lengths]:
        declared = [one() if callable(one) else one for one in self._measures]
        self._measures = declared
        return declared

    @functools.cached_property
    def _stored_frames(self) -> list[np.ndarray | None]:
        return list(map(self._frames_if_stored, self.corpus.tables, self.declared))

    def lengths(self) -> np.ndarray:
        """Returns each row's declared length, in ticks. The array is read-only."""
        if self._lengths is None:
            self._lengths = self._memo.lasting(_in_ticks, self.declared)
            self._lengths.flags.writeable = False
        return self._lengths

    def unmeasured(self) -> np.ndarray:
        """Returns the rows that have no length, since their file or their line of the manifest cannot be read."""
        rows = []
        for number, table in enumerate(self.corpus.tables):
            indices = self.locators[number].known.unread_rows.get(table.cached.name, np.zeros(0, np.int64))
            if table.has(PROBLEM):
                empty = np.flatnonzero(self.declared[number].counts == 0)
                has_problem = pc.not_equal(table.columns[PROBLEM].take(empty), "").to_numpy(zero_copy_only=False)
                indices = np.union1d(indices, empty[has_problem])
            rows.append(self.corpus.starts[number] + indices)
        return np.concatenate(rows)

    def declared_seconds(self, number: int, index: int) -> float:
        """Returns the declared length of the row at `index` in table `number`."""
        counts, unit = self.declared[number]
        return float(counts[index]) * unit

    def seconds_of(self, rows: np.ndarray) -> np.ndarray:
        """Returns the declared lengths of a few rows, with no pass over the others."""
        seconds = np.empty(len(rows))
        for number, which, indices in self.corpus.by_table(rows):
            counts, unit = self.declared[number]
            seconds[which] = counts[indices] * unit
        return seconds

    def is_read_in_part(self, number: int, audio: RowAudio) -> bool:
        """Whether a remote file should be fetched piece by piece."""
        return self._have_spans[number] or audio.seconds > _LONG_SECONDS

    def audio(self, number: int, index: int, draw: Draw | None = None) -> RowAudio:
        """A training window is where `draw` puts it."""
        table = self.corpus.tables[number]
        audio = table.audio(index, self.declared_seconds(number, index))
        if audio.view_start is None:
            return audio
        return audio._replace(view_start=audio.view_start + shift_of(table, index, draw))

    def use(
        self, row: int, use: Callable[[Clip], Result], draw: Draw | None = None, span: tuple[float, float] | None = None
    ) -> Result:
        """Calls `use` while the row is open. `span` is a start in the row's file and a length, in place of its own."""
        number, index = self.corpus.locate(row)
        table = self.corpus.tables[number]
        audio = self.audio(number, index, draw)
        if span:
            audio = audio.with_span(*span)
        if not audio.location:
            raise no_audio(table, index)

        def clip(source: Sound | Matrix) -> Clip:
            if isinstance(source, Sound):
                source.channels = audio.channel
                return sound_clip(source, audio, self.extractor.sample_rate)
            if isinstance(self.extractor, Waveform):
                raise SettingsError(
                    f"{table.describe(index)} is stored features, but the input is set to the waveform. "
                    "Choose data/features=fbank, or a manifest of audio."
                )
            step = frame_seconds(self.extractor, table)
            return _viewed(FrameClip(source, audio.clip_seconds, step), audio, step)

        partly = self.is_read_in_part(number, audio)
        return self.locators[number].read(audio.location, lambda source: use(clip(source)), partly=partly)

    def read(self, row: int, draw: Draw | None = None, span: tuple[float, float] | None = None) -> np.ndarray:
        """Returns samples at the extractor's rate (1-D), or stored frames (2-D)."""
        return self.use(row, lambda clip: clip.whole(), draw, span)

    def stored_places(self, rows: np.ndarray, width: int) -> tuple[list[tuple[Locator, str]], np.ndarray] | None:
        """Returns the rows' files and each row's (file, offset, declared frames), or None if not stored features."""
        places = np.empty((len(rows), 3), dtype=np.int64)
        files: list[tuple[Locator, str]] = []
        for number, which, indices in self.corpus.by_table(rows):
            if (all_frames := self._stored_frames[number]) is None:
                return None
            table, frames, (counts, unit) = self.corpus.tables[number], all_frames[indices], self.declared[number]
            if (
                all_frames is not counts
                and not are_as_declared(frames * frame_seconds(self.extractor, table), counts[indices] * unit).all()
            ):
                return None
            if table.has("archive"):
                codes, names = table.coded("archive")
                paths, offsets = names[codes[indices]].tolist(), table.columns["offset"].to_numpy()[indices]
            else:
                paths, offsets, sizes, ranges = zip(*map(parse_location, table.texts("audio", indices)), strict=True)
                usual = (NPY_HEADER_BYTES + 4 * width * frames).tolist()
                if (
                    any(ranges)
                    or max(offsets) > 2**62
                    or any(size not in (None, n) for size, n in zip(sizes, usual, strict=True))
                ):
                    return None
            numbers = {path: len(files) + place for place, path in enumerate(dict.fromkeys(paths))}
            files += [(self.locators[number], path) for path in numbers]
            places[which] = np.array([[numbers[path] for path in paths], offsets, frames]).T
        return (files, places) if places[:, 2].min() > 0 else None

    def location(self, row: int) -> str:
        return without_secrets(self.corpus.value("audio", row))

    def _frames_if_stored(self, table: Table, declared: Lengths) -> np.ndarray | None:
        if is_named_as_sound(table.first_location) or table.has(VIEW_START) or table.has(PROBLEM):
            return None
        if declared.unit == frame_seconds(self.extractor, table):
            return declared.counts
        return table.columns["n_frames"].to_numpy() if table.has("n_frames") and table.has("duration") else None


def no_audio(table: Table, index: int) -> DataError:
    """Returns the error for reading the audio of a row that has none. A whole manifest of them is never skipped."""
    if isinstance(table.value(table.column_for("audio") or "", index), list):
        return SettingsError(f'{table.describe(index)}: its audio is a list. Read it with row.audios("audio").')
    if not table.has_audio:
        return missing_audio(table)
    return RowError(f"{NO_AUDIO}.")


def sound_clip(sound: Sound, audio: RowAudio, sample_rate: int) -> SoundClip | View:
    """Returns the row's span of an open file, with any speed, gain or padding that its manifest asks for."""
    _require_stated_length(sound, audio.file_seconds)
    seconds = audio.clip_seconds
    start = audio.start
    if audio.first_sample is not None:
        start = audio.first_sample / sound.sample_rate
    if audio.conventions.truncates_times and start is not None:
        start = int(start * sound.sample_rate) / sound.sample_rate
        seconds = int(seconds * sound.sample_rate) / sound.sample_rate
    if audio.speed:
        exact_rate = sound.sample_rate * audio.speed
        sound = AlteredSound(sound, audio.speed, audio.gain)
        start = (start or 0) * exact_rate / sound.sample_rate
        lowest = sample_rate if audio.lowest_rate is None else max(1, round(audio.lowest_rate))
        if lowest < min(sound.sample_rate, sample_rate):
            sound = ResampledSound(SoundClip(sound, seconds, start, lowest), lowest)
            start = None
    clip = SoundClip(sound, seconds, start, sample_rate)
    if start is not None and 0 < seconds - clip.seconds <= audio.conventions.overshoot_seconds + 1e-9:
        clip.accept_length()
    return _viewed(clip, audio, 1 / sample_rate)


def _viewed(clip: AnyClip, audio: RowAudio, step: float) -> AnyClip | View:
    if audio.view_start is None:
        return clip
    require_length(audio.seconds, audio.seconds)
    return View(clip, audio.view_start, audio.seconds, step, audio.fill)


def _require_stated_length(sound: Sound, stated: float | None) -> None:
    """A file of another length is not the one in which the row's times were measured."""
    actual = sound.sample_count / sound.sample_rate
    if stated is not None and abs(actual - stated) > _FILE_TOLERANCE_SECONDS and not are_as_declared(actual, stated):
        raise LengthError(
            f"the file is {actual:.2f} s long, but the manifest says that its recording is {stated:.2f} s. "
            "Make the manifest again from this file, or correct the recording's duration"
        )


def _in_ticks(declared: Sequence[Lengths]) -> np.ndarray:
    lengths = np.empty(sum(len(counts) for counts, _ in declared), dtype=np.int64)
    start = 0
    for counts, unit in declared:
        part = counts * (unit * TICKS_PER_SECOND)
        # Clipped only so that an absurd length cannot overflow. Such a row is refused when it is read.
        np.minimum(part, 1000 * MAX_CLIP_SECONDS * TICKS_PER_SECOND, out=part)
        lengths[start : start + len(part)] = np.rint(part, out=part)
        start += len(part)
    return lengths


def _is_positive(cells: pa.Array) -> pa.Array:
    return pc.greater(cells, 0)
