"""The signal processing of waveform augmentation, through the C kernels or in NumPy and torch.

A signal is a 1-D array of float32. A noise or a response may also be int16. Nothing here changes its arguments.
"""

import functools

import numpy as np
import torch

from speech_datamodule import native
from speech_datamodule.util.memory import recycled

_SMALLEST_BLOCK = 1 << 12
# torch plans its FFT again in each call, which takes as long as ten blocks do, so each call gets many blocks.
_SAMPLES_AT_ONCE = 1 << 20


def as_signal(samples: np.ndarray) -> np.ndarray:
    """Takes int16, or floats from -1 to 1. Returns an array that the kernels can read, which may be the same one."""
    if not (samples.flags.c_contiguous and samples.flags.aligned):
        samples = samples.copy()
    if samples.dtype != np.int16:
        return samples.astype(np.float32, copy=False)
    out = recycled(samples.shape, np.float32)
    library = native.kernels()
    if library:
        library.from_int16(samples.ctypes.data, samples.size, out.ctypes.data)
        return out
    return np.multiply(samples, np.float32(1 / 32768), out=out)


def energy(signal: np.ndarray) -> float:
    signal = as_signal(signal)
    library = native.kernels()
    if library:
        return library.energy(signal.ctypes.data, signal.size)
    return float(np.square(signal, out=recycled(signal.shape, np.float32)).sum())


def level_ratio(wanted_energy: float, signal: np.ndarray) -> float:
    """Returns the factor that gives the signal that energy, or 0 if the signal is silent."""
    found = energy(signal)
    return (wanted_energy / found) ** 0.5 if found else 0.0


def with_noise(signal: np.ndarray, noise: np.ndarray, noise_energy: float) -> np.ndarray:
    """Adds the noise, looped or cut to the signal's length and scaled to that energy."""
    if len(noise) != len(signal):
        noise = np.resize(noise, len(signal))
    signal = as_signal(signal)
    floats = as_signal(noise)
    scale = level_ratio(noise_energy, floats)
    # A noise that was just converted is in the cache, and nobody else holds it.
    out = recycled(signal.shape, np.float32) if floats is noise else floats
    library = native.kernels()
    if library:
        library.add_scaled(signal.ctypes.data, floats.ctypes.data, scale, len(signal), out.ctypes.data)
        return out
    np.multiply(floats, np.float32(scale), out=out)
    return np.add(signal, out, out=out)


def white_noise(generator: np.random.Generator, count: int) -> np.ndarray:
    """Returns `generator.standard_normal(count, np.float32)`, and leaves the generator as that would."""
    out = recycled([count], np.float32)
    library = native.kernels()
    if not library or type(generator.bit_generator) is not np.random.PCG64:
        return generator.standard_normal(dtype=np.float32, out=out)
    state = generator.bit_generator.state
    wide = state["state"]
    halves = [half for name in ("state", "inc") for half in (wide[name] % 2**64, wide[name] >> 64)]
    words = np.array([*halves, state["has_uint32"], state["uinteger"]], np.uint64)
    library.normal_numbers(words.ctypes.data, count, out.ctypes.data)
    low, high, _, _, state["has_uint32"], state["uinteger"] = words.tolist()
    wide["state"] = high << 64 | low
    generator.bit_generator.state = state
    return out


def decaying_response(generator: np.random.Generator, count: int) -> np.ndarray:
    """Returns noise that decays by 60 dB, led by a direct sound with as much energy."""
    response = white_noise(generator, count)
    response *= np.exp(np.arange(count, dtype=np.float32) * np.float32(np.log(1e-3) / max(count - 1, 1)))
    response[0] = energy(response) ** 0.5
    return response


def reverberated(signal: np.ndarray, response: np.ndarray) -> np.ndarray:
    """The result has the signal's length and energy, and the response's peak adds no delay."""
    response = as_signal(response)
    wet = convolved(signal, response, int(np.abs(response).argmax()))
    return np.multiply(wet, np.float32(level_ratio(energy(signal), wet)), out=wet)


def convolved(signal: np.ndarray, response: np.ndarray, delay: int) -> np.ndarray:
    """Returns `len(signal)` values of the convolution, from `delay` on, which is an index of the response."""
    if not 0 <= delay < len(response):
        raise ValueError(f"A response of {len(response)} samples cannot have a delay of {delay}.")
    if len(signal) == 0:
        return np.zeros(0, np.float32)
    signal = as_signal(signal)
    response = as_signal(response)
    library = native.kernels()
    if not library:
        return _convolved_in_torch(signal, response, delay)
    out = recycled(signal.shape, np.float32)
    if not library.convolve(
        signal.ctypes.data, len(signal), response.ctypes.data, len(response), delay, out.ctypes.data
    ):
        raise MemoryError
    return out


def _convolved_in_torch(samples: np.ndarray, response: np.ndarray, delay: int) -> np.ndarray:
    """It uses overlap-save in cache-sized blocks."""
    count, overlap = len(samples), len(response) - 1
    size = max(_SMALLEST_BLOCK, 1 << min(2 * overlap, count + overlap).bit_length())
    step = size - overlap
    blocks = -(-count // step)
    padded = recycled([blocks * step + overlap + delay], np.float32)
    padded[:overlap], padded[overlap : overlap + count], padded[overlap + count :] = 0, samples, 0
    spectrum, out = torch.fft.rfft(torch.tensor(response), size), recycled((blocks, step), np.float32)
    windows, at_once = torch.from_numpy(padded[delay:]).unfold(0, size, step), max(_SAMPLES_AT_ONCE // size, 1)
    for start in range(0, blocks, at_once):
        spectra = torch.fft.rfft(windows[start : start + at_once]).mul_(spectrum)
        out[start : start + at_once] = torch.fft.irfft(spectra, size).numpy()[:, overlap:]
    return out.reshape(-1)[:count]


@functools.lru_cache(16)
def band_pass(low: float, high: float, rate: int) -> np.ndarray:
    """Returns a windowed sinc of 40 ms, whose edges are about 140 Hz wide. Its delay is half of its length."""
    times = np.arange(-(rate // 50), rate // 50 + 1)
    upper, lower = (2 * edge * np.sinc(2 * edge * times) for edge in (min(high / rate, 0.5), min(low / rate, 0.5)))
    return ((upper - lower) * np.blackman(len(times))).astype(np.float32)


def mu_law(signal: np.ndarray, bits: int) -> np.ndarray:
    # One bit is the sign, so silence stays silent.
    mu = np.float32(2**bits - 1)
    step = np.float32(bits * np.log(2) / (2 ** (bits - 1) - 1))
    levels = np.rint(np.log1p(mu * np.minimum(np.abs(signal), 1)) / step)
    return np.copysign(np.expm1(levels * step) / mu, signal)
