"""Convolution of a long signal with a short one."""

import numpy as np
import torch

from speech_datamodule.memory import recycled

_SMALLEST_BLOCK = 1 << 12
# torch plans its FFT again in each call, which takes as long as ten blocks do, so each call gets many blocks.
_SAMPLES_AT_ONCE = 1 << 20


def convolved(samples: np.ndarray, response: np.ndarray, delay: int) -> np.ndarray:
    """Returns `len(samples)` values of the convolution, from `delay` on. It uses overlap-save in cache-sized blocks."""
    count, overlap = len(samples), len(response) - 1
    size = max(_SMALLEST_BLOCK, 1 << min(2 * overlap, count + overlap).bit_length())
    step = size - overlap
    blocks = -(-count // step)
    padded = recycled([blocks * step + overlap + delay], np.float32)
    padded[:overlap], padded[overlap : overlap + count], padded[overlap + count :] = 0, samples, 0
    spectrum, out = torch.fft.rfft(torch.from_numpy(response), size), recycled((blocks, step), np.float32)
    windows, at_once = torch.from_numpy(padded[delay:]).unfold(0, size, step), max(_SAMPLES_AT_ONCE // size, 1)
    for start in range(0, blocks, at_once):
        spectra = torch.fft.rfft(windows[start : start + at_once]).mul_(spectrum)
        out[start : start + at_once] = torch.fft.irfft(spectra, size).numpy()[:, overlap:]
    return out.reshape(-1)[:count]


def band_pass(low: float, high: float, rate: int) -> np.ndarray:
    """Returns a windowed sinc of 40 ms, whose edges are about 140 Hz wide. Its delay is half of its length."""
    times = np.arange(-(rate // 50), rate // 50 + 1)
    upper, lower = (2 * edge * np.sinc(2 * edge * times) for edge in (min(high / rate, 0.5), min(low / rate, 0.5)))
    return ((upper - lower) * np.blackman(len(times))).astype(np.float32)
