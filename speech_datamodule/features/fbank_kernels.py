"""The filterbank's arithmetic: through native/fbank.c, or in torch, arranged to stay in the CPU's cache."""

import ctypes
import functools
import threading

import numpy as np
import torch

from speech_datamodule.features.mel import INT16_SCALE, FbankSpec, touched_span
from speech_datamodule.util.memory import recycled

# Each block pays for planning an FFT, and a larger one falls out of the second-level cache.
_BLOCK_VALUES = 512 * 512
# A filter touches few FFT bins, so bands of filters skip most of the product.
_FILTERS_PER_BAND = 16


class _Filterbank(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("window_size", "shift", "fft_size", "filter_count", "removes_mean")),
        *((name, ctypes.c_double) for name in ("kept", "offset", "floor")),
        *((name, ctypes.c_void_p) for name in ("window", "twiddles", "places", "spans", "weights")),
    )


def is_supported(spec: FbankSpec) -> bool:
    is_usual = spec.use_power and spec.use_log and not spec.dither and spec.energy_floor is None
    # The kernel's FFT takes sizes whose only prime factors are 2 and 5, which are those that divide a power of ten.
    return is_usual and spec.fft_size % 8 == 0 and 10**30 % spec.fft_size == 0


class NativeFbank:
    def __init__(self, spec: FbankSpec, library: ctypes.CDLL) -> None:
        size, filters = spec.fft_size, spec.filters.T
        spans = [touched_span(weights) for weights in filters]
        # The C structure holds only pointers, so this list keeps the arrays alive.
        self._tables = [
            spec.window * np.float32(spec.scale / INT16_SCALE / 2),
            np.exp(-2j * np.pi * np.arange(size) / size).astype(np.complex64),
            _places(size // 2).astype(np.int32),
            np.array([(span.start, span.stop - span.start) for span in spans], dtype=np.int32),
            np.concatenate([weights[span] for weights, span in zip(filters, spans, strict=True)]),
        ]
        sizes = (len(spec.window), spec.shift, size, len(filters), spec.removes_mean)
        pointers = (table.ctypes.data for table in self._tables)
        self._bank = _Filterbank(*sizes, 1 - spec.preemphasis, spec.offset, spec.floor, *pointers)
        self._run = library.fbank

    def fill(self, features: np.ndarray, samples: np.ndarray, dither: np.random.Generator | None) -> None:
        is_int16 = samples.dtype == np.int16
        samples = np.ascontiguousarray(samples, dtype=np.int16 if is_int16 else np.float32)
        if not self._run(ctypes.byref(self._bank), samples.ctypes.data, is_int16, len(features), features.ctypes.data):
            raise MemoryError


def _places(size: int) -> np.ndarray:
    """Returns each frequency's index in the output of the kernel's FFT, which splits by five first and then by two."""
    if size == 1:
        return np.zeros(1, np.int64)
    parts = 5 if size % 5 == 0 else 2
    within, part = np.divmod(np.arange(size), parts)
    return part * (size // parts) + _places(size // parts)[within]


class TorchFbank:
    def __init__(self, spec: FbankSpec) -> None:
        self._spec, self._size, self._shift = spec, len(spec.window), spec.shift
        self._window = torch.from_numpy(spec.window)
        self._block_rows = max(1, _BLOCK_VALUES // spec.fft_size)
        self._scratch = threading.local()
        # With each weight twice, the product itself adds the squares of the real and imaginary parts.
        weights = spec.filters.repeat(2 if spec.use_power else 1, axis=0)
        self._bands = []
        for first in range(0, weights.shape[1], _FILTERS_PER_BAND):
            band = weights[:, first : first + _FILTERS_PER_BAND]
            self._bands.append((touched_span(band), torch.from_numpy(band[touched_span(band)].copy())))

    def fill(self, features: np.ndarray, samples: np.ndarray, dither: np.random.Generator | None) -> None:
        spec, size, shift, frame_count = self._spec, self._size, self._shift, len(features)
        scaled = recycled(samples.shape, np.float32)
        np.multiply(samples, np.float32(spec.scale_of(samples.dtype == np.int16)), out=scaled)
        signal = torch.from_numpy(scaled)
        if dither is not None:
            # Kaldi adds new noise to each frame, so the overlapping frames are copied end to end.
            noise = torch.from_numpy(dither.standard_normal((frame_count, size), dtype=np.float32))
            signal, shift = signal.unfold(0, size, shift).add(noise, alpha=spec.dither).reshape(-1), size

        raw = signal.unfold(0, size, shift)
        means = raw.mean(dim=1, keepdim=True) if spec.removes_mean else raw.new_zeros(frame_count, 1)
        if spec.energy_floor is not None:
            energy = (raw - means).square_().sum(dim=1)
            features[:, 0] = energy.clamp_min_(spec.energy_floor).log_().numpy()
            features = features[:, 1:]

        # Pre-emphasis is linear, so it is done once for all frames and each frame's mean is taken off after.
        # Written as a difference plus a remainder, it leaves exactly zero of a constant signal.
        kept = 1 - spec.preemphasis
        emphasised = torch.from_numpy(recycled(signal.shape, np.float32))
        emphasised[0] = 0
        torch.sub(signal[1:], signal[:-1], out=emphasised[1:]).add_(signal[:-1], alpha=kept)
        parts = (emphasised.unfold(0, size, shift), means * kept, raw[:, :1] - means, torch.from_numpy(features))
        for frames, offsets, firsts, block in zip(*(part.split(self._block_rows) for part in parts), strict=True):
            padded, windowed, spectrum, products, energies = self._views(len(frames))
            torch.sub(frames, offsets, out=windowed)
            if spec.window[0]:
                torch.mul(firsts, kept, out=windowed[:, :1])
            windowed.mul_(self._window)
            if spec.use_power:
                pairs = torch.view_as_real(torch.fft.rfft(padded))
                torch.mul(pairs, pairs, out=spectrum)
            else:
                torch.abs(torch.fft.rfft(padded), out=spectrum)
            for bins, weights, out in products:
                torch.mm(bins, weights, out=out)
            block.copy_(energies)
        if spec.use_log:
            # NumPy's logarithm is up to three times as fast as torch's.
            np.log(torch.from_numpy(features).add_(spec.offset).clamp_min_(spec.floor).numpy(), out=features)

    def _views(self, rows: int) -> tuple:
        """Slicing a tensor costs as much as a small product, so the views of this thread's buffers are kept."""
        if not hasattr(self._scratch, "views"):
            spec = self._spec
            padded = np.zeros((self._block_rows, spec.fft_size), np.float32)
            spectrum = np.zeros((self._block_rows, spec.fft_size // 2 + 1, *[2] * spec.use_power), np.float32)
            energies = np.zeros((self._block_rows, spec.filters.shape[1]), np.float32)
            self._scratch.views = functools.cache(functools.partial(self._slice, padded, spectrum, energies))
        return self._scratch.views(rows)

    @torch.inference_mode(False)
    def _slice(self, padded: np.ndarray, spectrum: np.ndarray, energies: np.ndarray, rows: int) -> tuple:
        frames, bins, sums = map(torch.from_numpy, (padded[:rows], spectrum[:rows], energies[:rows]))
        outputs = sums.split(_FILTERS_PER_BAND, dim=1)
        products = [(bins.flatten(1)[:, span], w, out) for (span, w), out in zip(self._bands, outputs, strict=True)]
        return frames, frames[:, : self._size], bins, products, sums
