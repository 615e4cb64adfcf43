"""Changes a signal's speed, through native/resample.c or in torch.

A factor that is a small fraction takes one polyphase filter. Any other has no period to make use of, so that filter
doubles the rate, and a short one then interpolates between the doubled samples.
"""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch

from speech_datamodule import native
from speech_datamodule.features.signals import as_signal
from speech_datamodule.util.memory import recycled

# The low-pass filter is a sinc in a Kaiser window, shaped like the one that soxr changes rates with. Its length counts
# samples at the lower of the two rates, and its cutoff is a share of that rate's Nyquist frequency.
_TAPS = 184
_CUTOFF = 0.9568
_KAISER_BETA = 11.25
# The filter's cost grows with its period, and beyond this interpolating is as fast.
_LARGEST_DENOMINATOR = 25
# With fewer samples than this in a period, much of each block would be overlap.
_FEWEST_PHASES = 5
# These four are fixed in native/resample.c.
_PERIODS = 128
_GROUP = 5
_FRACTIONS = 256
_SHORT_TAPS = 16

_SHORT_KAISER_BETA = 12.0
_WINDOWS_AT_ONCE = 2048
_MATRIX_WIDTH = 64


class _Polyphase(NamedTuple):
    """A filter that repeats after a period of a few samples."""

    weights: np.ndarray  # (the periods that it reads, input phases, output phases)
    gains: np.ndarray  # their spectra, as the kernel takes them
    first: int  # the sample that the first weight is for, which is negative


def at_speed(samples: np.ndarray, factor: float, rate: int) -> np.ndarray:
    """Returns the signal at the times 0, factor, 2 factor and so on. It is taken to be silent beyond its ends."""
    samples = as_signal(samples)
    # The count is rounded as for a change of rate, where the last bit of this quotient decides a tie.
    count = int(len(samples) / (rate * factor / rate) + 0.5)
    if count == 0:
        return np.zeros(0, np.float32)
    fraction = _as_fraction(factor)
    if fraction is not None:
        return _filtered(samples, _low_pass(fraction, factor, 0), count)
    # The doubled signal starts early, so that the middle of the short filter falls on the first sample.
    doubling = _low_pass(Fraction(1, 2), factor, _SHORT_TAPS // 2 - 1)
    doubled = _filtered(samples, doubling, math.ceil(2 * factor * count) + _SHORT_TAPS)
    return _interpolated(doubled, 2 * factor, count)


@functools.cache
def _as_fraction(factor: float) -> Fraction | None:
    fraction = Fraction(float(factor)).limit_denominator(_LARGEST_DENOMINATOR)
    return fraction if math.isclose(fraction, factor, rel_tol=1e-15) else None


def _windowed_sinc(times: np.ndarray, cutoff: float, length: float, beta: float) -> np.ndarray:
    inside = np.maximum(1 - (2 * times / length) ** 2, 0)
    window = np.where(inside > 0, np.i0(beta * np.sqrt(inside)) / np.i0(beta), 0)
    return cutoff * np.sinc(cutoff * times) * window


@functools.cache
def _low_pass(step: Fraction, factor: float, early: int) -> _Polyphase:
    """Output n is at the time (n - early) step. The filter passes only what has no alias at the speed `factor`."""
    stretch = max(factor, 1)
    length = _TAPS * stretch
    repeats = math.ceil(_FEWEST_PHASES / min(step.numerator, step.denominator))
    in_phases = repeats * step.numerator
    out_phases = repeats * step.denominator
    times = (np.arange(out_phases) - early) * in_phases / out_phases
    first = math.floor(times[0] - length / 2) + 1
    reach = math.ceil((times[-1] + length / 2 - first) / in_phases)
    read = first + np.arange(reach * in_phases).reshape(reach, in_phases, 1)
    weights = _windowed_sinc(read - times, _CUTOFF / stretch, length, _KAISER_BETA)
    # The inverse transform gives both the kernel's scale and a correlation in place of a convolution.
    spectra = np.fft.ifft(np.pad(weights, [(0, 0), (0, 0), (0, -out_phases % _GROUP)]), _PERIODS, axis=0)
    gains = spectra.reshape(_PERIODS, in_phases, -1, _GROUP).swapaxes(1, 2)
    return _Polyphase(weights.astype(np.float32), np.ascontiguousarray(gains, np.complex64), first)


def _filtered(samples: np.ndarray, polyphase: _Polyphase, count: int) -> np.ndarray:
    weights, gains, first = polyphase
    library = native.kernels()
    if not library:
        return _filtered_in_torch(samples, weights, first, count)
    reach, in_phases, out_phases = weights.shape
    out = recycled([count], np.float32)
    arguments = (gains.ctypes.data, in_phases, out_phases, reach, first)
    if not library.polyphase(samples.ctypes.data, len(samples), *arguments, out.ctypes.data, count):
        raise MemoryError
    return out


def _filtered_in_torch(samples: np.ndarray, weights: np.ndarray, first: int, count: int) -> np.ndarray:
    """Multiplies windows of the signal by a matrix, which holds several periods because a narrow one is slow."""
    reach, in_phases, out_phases = weights.shape
    periods = -(-_MATRIX_WIDTH // out_phases)
    shifted = np.zeros((reach + periods - 1, in_phases, periods, out_phases), np.float32)
    for period in range(periods):
        shifted[period : period + reach, :, period] = weights
    # Both factors are copied into torch's aligned memory, since a product may round differently at another alignment.
    matrix = torch.tensor(shifted).reshape(-1, periods * out_phases)
    size, width = matrix.shape
    hop = periods * in_phases
    rows = -(-count // width)
    padded = recycled([max(len(samples) - first, rows * hop + size)], np.float32)
    padded[:] = 0
    padded[-first:][: len(samples)] = samples
    windows = torch.from_numpy(padded).unfold(0, size, hop)[:rows]
    out = recycled((rows, width), np.float32)
    for start in range(0, rows, _WINDOWS_AT_ONCE):
        some = slice(start, start + _WINDOWS_AT_ONCE)
        out[some] = torch.mm(windows[some].clone(memory_format=torch.contiguous_format), matrix).numpy()
    return out.reshape(-1)[:count]


@functools.cache
def _short_weights() -> np.ndarray:
    times = _SHORT_TAPS // 2 - 1 + np.arange(_FRACTIONS + 1) / _FRACTIONS
    weights = _windowed_sinc(np.arange(_SHORT_TAPS) - times[:, None], 1, _SHORT_TAPS, _SHORT_KAISER_BETA)
    return weights.astype(np.float32)


def _interpolated(doubled: np.ndarray, step: float, count: int) -> np.ndarray:
    weights = _short_weights()
    out = recycled([count], np.float32)
    library = native.kernels()
    if library:
        library.interpolate(doubled.ctypes.data, step, weights.ctypes.data, out.ctypes.data, count)
        return out
    windows = np.lib.stride_tricks.sliding_window_view(doubled, _SHORT_TAPS)
    slopes = np.diff(weights, axis=0)
    for first in range(0, count, _WINDOWS_AT_ONCE):
        places = np.arange(first, min(first + _WINDOWS_AT_ONCE, count)) * step * _FRACTIONS
        whole = places.astype(np.int64)
        starts, rows = np.divmod(whole, _FRACTIONS)
        shares = (places - whole).astype(np.float32)
        between = weights.take(rows, axis=0) + slopes.take(rows, axis=0) * shares[:, None]
        out[first : first + _WINDOWS_AT_ONCE] = np.einsum("nt,nt->n", between, windows[starts])
    return out
