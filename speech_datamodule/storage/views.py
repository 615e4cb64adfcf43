"""Sounds and clips as a manifest alters them: faster, louder, padded, or cut to a window."""

import numpy as np

from speech_datamodule.storage.clips import FrameClip, SoundClip
from speech_datamodule.storage.sources import Sound, as_float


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
