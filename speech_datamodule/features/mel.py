"""Windows, mel filters and framing, stated once for the C kernel, for torch and for the device."""

import dataclasses
from typing import Literal

import numpy as np

EPSILON = float(np.finfo(np.float32).eps)
INT16_SCALE = 32768.0


def window_function(kind: str, size: int) -> np.ndarray:
    phase = 2 * np.pi * np.arange(size) / (size - 1)
    hann = 0.5 - 0.5 * np.cos(phase)
    return {
        "povey": hann**0.85,
        "hanning": hann,
        "hamming": 0.54 - 0.46 * np.cos(phase),
        "blackman": 0.42 - 0.5 * np.cos(phase) + 0.08 * np.cos(2 * phase),
        "sine": np.sin(phase / 2),
        "rectangular": np.ones(size),
    }[kind].astype(np.float32)


def mel_filters(count: int, low: float, high: float, fft_size: int, sample_rate: int) -> np.ndarray:
    """Returns Kaldi's filters as (FFT bins, filters): triangles that are straight on the mel scale."""

    def mel(hertz: np.ndarray | float) -> np.ndarray:
        return 1127 * np.log1p(np.divide(hertz, 700))

    corners, spacing = np.linspace(mel(low), mel(high), count + 2, retstep=True)
    bins = mel(np.arange(fft_size // 2 + 1) * sample_rate / fft_size)
    filters = np.maximum(0, 1 - np.abs(bins[:, None] - corners[1:-1]) / spacing)
    filters[-1] = 0
    return filters.astype(np.float32)


def slaney_filters(count: int, low: float, high: float, fft_size: int, sample_rate: int) -> np.ndarray:
    """Returns librosa's filters as (FFT bins, filters): triangles of equal area, on a scale linear below 1 kHz."""
    log_step = np.log(6.4) / 27

    def mel(hertz: float) -> float:
        return hertz * 0.015 if hertz < 1000 else 15 + np.log(hertz / 1000) / log_step

    mels = np.linspace(mel(low), mel(high), count + 2)
    corners = np.where(mels < 15, mels / 0.015, 1000 * np.exp((mels - 15) * log_step))
    bins = np.arange(fft_size // 2 + 1) * sample_rate / fft_size
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    filters = [np.interp(bins, points, [0, 2 / (points[2] - points[0]), 0]) for points in triangles]
    return np.stack(filters, axis=1).astype(np.float32)


def touched_span(weights: np.ndarray) -> slice:
    """Returns the slice from the first row that is not all zeros to the last such row."""
    rows = np.flatnonzero(weights.reshape(len(weights), -1).any(axis=1))
    return slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) else slice(0, 1)


def span_of(
    samples: np.ndarray, first: int, count: int, mode: Literal["symmetric", "reflect", "constant"]
) -> np.ndarray:
    """Returns `count` samples from index `first`. Past either end, they are padded by `np.pad` with `mode`."""
    before, after = max(0, -first), max(0, first + count - len(samples))
    padded = np.pad(samples, (before, after), mode=mode) if before or after else samples
    return padded[first + before :][:count]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FbankSpec:
    """`filters` is (FFT bins, filters). A filter's result is log(max(energy + `offset`, `floor`))."""

    window: np.ndarray
    shift: int
    fft_size: int
    filters: np.ndarray
    # The value of a full-scale sample.
    scale: float = 1.0
    removes_mean: bool = False
    preemphasis: float = 0.0
    dither: float = 0.0
    use_power: bool = True
    use_log: bool = True
    offset: float = 0.0
    floor: float = EPSILON
    # If this is set, each frame's log energy is an extra first column.
    energy_floor: float | None = None

    def scale_of(self, is_int16: bool) -> float:
        return self.scale / INT16_SCALE if is_int16 else self.scale
