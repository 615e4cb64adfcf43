"""The two kinds of thing that a row's audio opens as: a sound or a matrix. Opening reads only the header."""

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from speech_datamodule import native
from speech_datamodule.storage.blob import require_array_size
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.memory import recycled

Channels = int | list[int] | None

_CANCELLED_SHARE, _FAINT_POWER, _FEWEST_COMPARED = 0.05, 1e-7, 256
# Mixtures and float recorders go a little past 1. This is 24 dB past it, and well below any scale of whole numbers.
_MOST_AMPLITUDE = 16


class Opened:
    def close(self) -> None:
        """Releases the decoder, if there is one."""


class Sound(Opened, ABC):
    sample_rate: int
    sample_count: int
    channel_count: int
    # None is the mean of all channels. A list gives (samples, channels), and anything else gives (samples,).
    channels: Channels = None
    # The rates that its decoder can give directly, in less time than resampling takes.
    lower_rates: tuple[int, ...] = ()

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns int16, or float32 from -1 to 1. A lossy format may return a few samples fewer than were asked for."""

    def read_at(self, rate: int, start: int, stop: int) -> np.ndarray:
        """Returns exactly these samples, counted at one of `lower_rates`."""
        raise NotImplementedError

    def stated_count(self) -> int:
        """Returns the number of samples to plan with. It may come from the header, if counting would need decoding."""
        return self.sample_count

    def known_count(self) -> int:
        """Returns `sample_count`, or 0 if counting would need decoding."""
        return self.sample_count


class Matrix(Opened, ABC):
    row_count: int
    width: int

    @abstractmethod
    def read_into(self, start: int, out: np.ndarray) -> None:
        """Fills `out`, which is contiguous float32, with the rows from `start`."""

    def read(self, start: int, stop: int) -> np.ndarray:
        require_array_size(4 * (stop - start) * self.width)
        out = recycled((stop - start, self.width), np.float32)
        self.read_into(start, out)
        return out


class Header(NamedTuple):
    """Stored features have a width, and audio has a sample rate. The other field is 0."""

    length: int
    width: int
    sample_rate: int


def header_of(source: Sound | Matrix) -> Header:
    if isinstance(source, Matrix):
        return Header(source.row_count, source.width, 0)
    return Header(source.stated_count(), 0, source.sample_rate)


def as_float(samples: np.ndarray) -> np.ndarray:
    return samples * np.float32(1 / 32768) if samples.dtype == np.int16 else samples


def select_channels(samples: np.ndarray, channels: Channels) -> np.ndarray:
    """Returns the listed channels, one channel, or the mean, from an array of (samples, channels)."""
    count = samples.shape[1]
    if (last := max(channels) if isinstance(channels, list) else channels or 0) >= count:
        raise RowError(
            f"it has {count} channel(s), so there is no channel {last}, counting from 0. Ask for one that it has"
        )
    if isinstance(channels, list):
        return np.ascontiguousarray(samples[:, channels])
    if count == 1 or channels is not None:
        return np.ascontiguousarray(samples[:, channels or 0])
    samples = as_float(samples)
    mean = functools.reduce(np.add, samples.T) / np.float32(count)
    _require_not_cancelled(mean, samples)
    return mean


def _require_not_cancelled(mean: np.ndarray, samples: np.ndarray) -> None:
    each, mixed = (np.einsum("i,i", flat, flat) / max(flat.size, 1) for flat in (samples.reshape(-1), mean))
    # The mean of n unrelated channels has 1/n of their power.
    if len(mean) >= _FEWEST_COMPARED and each > _FAINT_POWER and mixed < _CANCELLED_SHARE * each / samples.shape[1]:
        raise RowError(
            "its channels are in opposite phase, so their mean would cancel the sound. Choose one with a channel "
            "column, or for every row with a source that has constants={channel: 0}"
        )


def require_finite(values: np.ndarray) -> np.ndarray:
    if not native.all_finite(values):
        raise RowError("it holds NaN or infinity. Make the file again")
    return values


def require_audible(samples: np.ndarray) -> np.ndarray:
    """Refuses float samples that are not finite, or that are on another scale than -1 to 1."""
    peak = max(samples.max(initial=0), -samples.min(initial=0))
    # NaN fails this comparison too.
    if not peak <= _MOST_AMPLITUDE:
        require_finite(samples)
        raise RowError(
            f"its samples reach {peak:,.0f}, where full scale is 1. If they are on the 16-bit scale, make it again "
            "with ffmpeg -i IN -af volume=1/32768 OUT.flac"
        )
    return samples
