"""Convolution of a long signal with a short one."""

import numpy as np
import torch

from speech_datamodule.memory import recycled

_SMALLEST_BLOCK, _BLOCKS_AT_ONCE = 1 << 12, 4


def convolved(samples: np.ndarray, response: np.ndarray, delay: int) -> np.ndarray:
    """As many samples as were given, from `delay` on. It is overlap-save, in blocks that fit the CPU's cache."""
    count, overlap = len(samples), len(response) - 1
    size = max(_SMALLEST_BLOCK, 1 << min(2 * overlap, count + overlap).bit_length())
    step = size - overlap
    blocks = -(-count // step)
    padded = recycled([blocks * step + overlap + delay], np.float32)
    padded[:overlap], padded[overlap : overlap + count], padded[overlap + count :] = 0, samples, 0
    spectrum, out = torch.fft.rfft(torch.from_numpy(response), size), recycled((blocks, step), np.float32)
    for start in range(0, blocks, _BLOCKS_AT_ONCE):
        some = torch.from_numpy(padded[delay:]).unfold(0, size, step)[start : start + _BLOCKS_AT_ONCE]
        out[start : start + len(some)] = torch.fft.irfft(torch.fft.rfft(some).mul_(spectrum), size).numpy()[:, overlap:]
    return out.reshape(-1)[:count]


def band_pass(low: float, high: float, rate: int) -> np.ndarray:
    """A windowed sinc of 40 ms, whose edges are about 140 Hz wide. Its delay is half of its length."""
    times = np.arange(-(rate // 50), rate // 50 + 1)
    upper, lower = (2 * edge * np.sinc(2 * edge * times) for edge in (min(high / rate, 0.5), min(low / rate, 0.5)))
    return ((upper - lower) * np.blackman(len(times))).astype(np.float32)
