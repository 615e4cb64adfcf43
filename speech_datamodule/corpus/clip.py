"""One audio that a cell names, which is read apart from its row's main audio."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch

from speech_datamodule.corpus.references import Reference, as_stored, shown
from speech_datamodule.corpus.sounds import checked_channels, fitted
from speech_datamodule.storage.clips import SoundClip, are_as_declared, resampled_count
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.sources import Matrix, Sound, as_float
from speech_datamodule.table.table import Table
from speech_datamodule.util.errors import LengthError, RowError, SettingsError
from speech_datamodule.util.limits import MAX_CLIP_SECONDS
from speech_datamodule.util.urls import safe_to_show

Result = TypeVar("Result")


class _Size(NamedTuple):
    samples: int
    sample_rate: int


class Clip:
    """One audio of a row, which may be a span of a longer file. `Row.clips` returns these.

    Nothing is read until it is asked for. `samples` and `seconds` read only the file's header.

    Members: `seconds`, `samples`, `audio`.

    Example:
        def tokens(self, row):
            return sum(clip.samples(16000) // 320 for clip in row.clips(row["audios"]))
    """

    def __init__(self, named: Reference, reference: Reference, locator: Locator) -> None:
        # What the cell says, and what is read. They differ in a pack.
        self.named = named
        self.reference = reference
        # How long the result of `audio` was, or 0 if that has not been called.
        self.seconds_read = 0.0
        self._locator = locator
        self._size: _Size | None = None

    def __repr__(self) -> str:
        return f"Clip({safe_to_show(shown(self.named))})"

    @property
    def seconds(self) -> float:
        """The clip's true length in seconds."""
        size = self._measured()
        return size.samples / size.sample_rate

    def samples(self, sample_rate: int = 16000) -> int:
        """Returns exactly how many samples `audio` returns.

        Args:
            sample_rate: As for `audio`.

        Raises:
            RowError: The file cannot be opened, or the span does not fit it.
        """
        _require_rate(sample_rate)
        size = self._measured()
        return resampled_count(size.samples, size.sample_rate, sample_rate)

    def audio(
        self, sample_rate: int = 16000, channels: int | Sequence[int] | Literal["all"] | None = None
    ) -> torch.Tensor:
        """Returns the clip as float32 samples from -1 to 1. Only its span is decoded, and it is never augmented.

        Args:
            sample_rate: The result's sample rate. Audio at another rate is resampled.
            channels: None returns mono: the channel that the clip names, or else the mean of all. A number picks one
                channel, counting from 0. A list or `"all"` returns the shape (channels, samples).

        Raises:
            RowError: The file cannot be read, or the span does not fit it.
        """
        _require_rate(sample_rate)
        chosen = checked_channels(channels)

        def read(clip: SoundClip) -> np.ndarray:
            if chosen == "all":
                clip.sound.channels = list(range(clip.sound.channel_count))
            elif chosen is not None:
                clip.sound.channels = chosen
            return fitted(clip.whole(), clip.whole_length)

        samples = self.use(read, sample_rate)
        self.seconds_read = len(samples) / sample_rate
        return as_tensor(samples)

    def use(self, use: Callable[[SoundClip], Result], sample_rate: int | None = None, partly: bool = False) -> Result:
        """Calls `use` while the file is open. None keeps the file's own rate."""

        def with_span(sound: Sound | Matrix) -> Result:
            if not isinstance(sound, Sound):
                raise RowError("it is an array, but audio was asked for. Read it with row.array")
            clip = _span_of(sound, self.reference, sample_rate or sound.sample_rate)
            self._size = _Size(round(clip.seconds * sound.sample_rate), sound.sample_rate)
            return use(clip)

        source = self.reference.source
        if isinstance(source, bytes):
            return self._locator.read_bytes(source, with_span)
        return self._locator.read(source, with_span, partly=partly or self.reference.start is not None)

    def _measured(self) -> _Size:
        if self._size is None:
            self._size = self._from_index()
        if self._size is None:
            self.use(lambda _: None, partly=True)
        assert self._size
        return self._size

    def _from_index(self) -> _Size | None:
        """A shard's index has the length of a whole clip, which saves a request."""
        reference = self.reference
        if not isinstance(reference.source, str) or reference.start is not None or reference.seconds is not None:
            return None
        known = self._locator.known_clip(reference.source)
        if known is None or not 0 < known.samples <= MAX_CLIP_SECONDS * known.sample_rate:
            return None
        return _Size(known.samples, known.sample_rate)


def clip_of(named: Reference, table: Table, index: int, locator: Locator) -> Clip:
    """Takes what the table's row at `index` names."""
    return Clip(named, as_stored(named, table, index), locator)


def as_tensor(samples: np.ndarray) -> torch.Tensor:
    """Returns float32, with any channels first."""
    return torch.from_numpy(np.require(as_float(samples).T, requirements=["C", "W"]))


def _span_of(sound: Sound, reference: Reference, sample_rate: int) -> SoundClip:
    sound.channels = reference.channel
    stated = reference.seconds
    if stated is None:
        stated = sound.sample_count / sound.sample_rate - (reference.start or 0)
    clip = SoundClip(sound, stated, reference.start, sample_rate)
    if not are_as_declared(clip.seconds, stated):
        remedy = "Fix its span"
        if reference.start is None:
            remedy = "Fix its duration, or to take the file's first part give it a start of 0"
        raise LengthError(f"it is {clip.seconds:.2f} s long, but the manifest declares {stated:.2f} s. {remedy}")
    clip.accept_length()
    clip.require_declared_length()
    return clip


def _require_rate(sample_rate: int) -> None:
    if not (isinstance(sample_rate, int | float | np.integer) and 0 < sample_rate < math.inf):
        raise SettingsError(f"A clip was given sample_rate={sample_rate!r}. Give a positive number.")
