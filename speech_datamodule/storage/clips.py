"""One row's samples or frames, checked against the length that its manifest declares."""

import math
from typing import Any

import numpy as np
import soxr

from speech_datamodule.storage.sources import Matrix, Sound, as_float, require_finite
from speech_datamodule.util.errors import LengthError, RowError
from speech_datamodule.util.limits import MAX_CLIP_SECONDS

_TOLERANCE_SECONDS = 0.1
_TOLERANCE_SHARE = 0.02
# Read on both sides of a part that is resampled, so that the filter's edges fall outside it.
_RESAMPLING_MARGIN_SECONDS = 0.02


def are_as_declared(actual: Any, declared: Any) -> Any:
    """Whether lengths agree within the tolerance. Takes seconds, or arrays of them."""
    gap = abs(actual - declared) - 1e-9
    return (gap <= _TOLERANCE_SECONDS) | (gap <= _TOLERANCE_SHARE * declared)


def longest_as_declared(declared: Any) -> Any:
    """Returns the most seconds that a row of this declared length may turn out to have."""
    return declared + np.maximum(_TOLERANCE_SECONDS, _TOLERANCE_SHARE * declared)


def require_length(actual: float, declared: float) -> None:
    if actual > MAX_CLIP_SECONDS:
        raise RowError(
            f"it is {actual:,.0f} s long, over the limit of {MAX_CLIP_SECONDS:,} s. Cut it into shorter rows"
        )
    if not are_as_declared(actual, declared):
        raise LengthError(
            f"it is {actual:.2f} s long, but the manifest declares {declared:.2f} s. Fix the length in the manifest, "
            "or the unit that it is read in (data.n_frames_unit)"
        )


def resampled(samples: np.ndarray, source_rate: float, target_rate: float) -> np.ndarray:
    return samples if source_rate == target_rate else soxr.resample(as_float(samples), source_rate, target_rate)


def resampled_count(count: int, source_rate: float, target_rate: float) -> int:
    return int(count * target_rate / source_rate + 0.5)


class SoundClip:
    """A sound, or its span from `start` seconds, as samples at `sample_rate`: int16, or float32 from -1 to 1."""

    def __init__(self, sound: Sound, seconds: float, start: float | None, sample_rate: int) -> None:
        self.sound, self._seconds, self._rate = sound, seconds, sample_rate
        self._first, self._count = 0, sound.sample_count
        if start is not None:
            self._first = round(start * sound.sample_rate)
            if self._first >= sound.sample_count:
                raise RowError(
                    f"the span starts at {start:g} s, but the audio ends at "
                    f"{sound.sample_count / sound.sample_rate:g} s. Fix the start in the manifest"
                )
            self._count = min(round(seconds * sound.sample_rate), sound.sample_count - self._first)
        if self._count == 0:
            raise RowError("it has no samples. Remove the row, or make the file again")
        self.length = self._count * sample_rate // sound.sample_rate
        self.seconds = self._count / sound.sample_rate

    @property
    def whole_length(self) -> int:
        """The number of samples that `whole` returns. Resampling rounds it, so it may be one more than `length`."""
        return resampled_count(self._count, self.sound.sample_rate, self._rate)

    def accept_length(self) -> None:
        """Uses the actual length in place of the one that the manifest declares."""
        self._seconds = self.seconds

    def require_declared_length(self) -> None:
        require_length(self.seconds, self._seconds)

    def whole(self) -> np.ndarray:
        rate = self.sound.sample_rate
        if self._rate in self.sound.lower_rates:
            return self.part(0, self.whole_length)
        # The length is checked before decoding, so that a wrong header allocates nothing, and again afterwards,
        # because a header may be an estimate.
        if self._count / rate > min(2 * self._seconds + 1, MAX_CLIP_SECONDS):
            self.require_declared_length()
        samples = self.sound.read(self._first, self._first + self._count)
        require_length(len(samples) / rate, self._seconds)
        return resampled(samples, rate, self._rate)

    def part(self, start: int, count: int) -> np.ndarray:
        """Decodes only these samples, counted at the wanted rate."""
        rate = self.sound.sample_rate
        self.require_declared_length()
        if rate == self._rate:
            return self.sound.read(self._first + start, self._first + start + count)
        if self._rate in self.sound.lower_rates:
            # A span that starts between two samples at this rate starts at the nearer one.
            first = resampled_count(self._first, rate, self._rate)
            stop = min(start + count, self.whole_length)
            return self.sound.read_at(self._rate, first + min(start, stop), first + stop)
        # Start at an instant where both rates have a sample, so that the part equals that slice of the whole.
        margin, period = int(_RESAMPLING_MARGIN_SECONDS * self._rate), self._rate // math.gcd(rate, self._rate)
        before = max(0, start - margin) // period * period
        stop = min(self._count, math.ceil((start + count + margin) * rate / self._rate))
        samples = self.sound.read(self._first + before * rate // self._rate, self._first + stop)
        return resampled(samples, rate, self._rate)[start - before :][:count]


class FrameClip:
    """A row's stored features."""

    sound = None

    def __init__(self, matrix: Matrix, seconds: float, frame_seconds: float) -> None:
        if matrix.row_count == 0:
            raise RowError("it has no frames. Remove the row, or make the file again")
        require_length(matrix.row_count * frame_seconds, seconds)
        self._matrix, self.seconds = matrix, matrix.row_count * frame_seconds
        self.length = self.whole_length = matrix.row_count

    def whole(self) -> np.ndarray:
        return self.part(0, self.length)

    def part(self, start: int, count: int) -> np.ndarray:
        return require_finite(self._matrix.read(start, start + count))


class AlteredSound(Sound):
    """A sound is made faster by taking its samples to be at a higher rate."""

    def __init__(self, sound: Sound, speed: float, gain: float) -> None:
        self._sound, self._gain = sound, np.float32(gain)
        self.sample_rate, self.sample_count = max(1, round(sound.sample_rate * speed)), sound.sample_count

    def read(self, start: int, stop: int) -> np.ndarray:
        samples = self._sound.read(start, stop)
        return samples if self._gain == 1 else as_float(samples) * self._gain


class ResampledSound(Sound):
    """Presents a clip as a sound, for a row that is resampled to a lower rate before the one that is wanted."""

    def __init__(self, clip: SoundClip, sample_rate: int) -> None:
        clip.require_declared_length()
        self._clip, self.sample_rate, self.sample_count = clip, sample_rate, clip.whole_length

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._clip.part(start, stop - start)


class View:
    """Exactly `seconds` of a clip from `start`, which may be negative. Anything outside the clip is `fill`."""

    def __init__(self, clip: SoundClip | FrameClip, start: float, seconds: float, step: float, fill: float) -> None:
        self._clip, self._first, self._fill = clip, round(start / step), fill
        self.sound = clip.sound
        self.length = self.whole_length = max(1, round(seconds / step))
        self.seconds = self.length * step

    def accept_length(self) -> None:
        if isinstance(self._clip, SoundClip):
            self._clip.accept_length()

    def require_declared_length(self) -> None:
        if isinstance(self._clip, SoundClip):
            self._clip.require_declared_length()

    def whole(self) -> np.ndarray:
        return self.part(0, self.length)

    def part(self, start: int, count: int) -> np.ndarray:
        clip, first, count = self._clip, self._first + start, min(count, self.length - start)
        low, high = max(first, 0), min(first + count, clip.whole_length)
        if high <= low:
            values, low = clip.part(0, 1)[:0], first
        else:
            values = clip.whole()[:high] if high - low >= clip.length and low == 0 else clip.part(low, high - low)
        if len(values) == count:
            return values
        edges = [(low - first, first + count - low - len(values))] + [(0, 0)] * (values.ndim - 1)
        return np.pad(values, edges, constant_values=self._fill)


Clip = SoundClip | FrameClip | View
