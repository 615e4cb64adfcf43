"""The filterbank's arithmetic through native/fbank.c."""

import ctypes

import numpy as np

from speech_datamodule.features.fbank_spec import INT16_SCALE, FbankSpec
from speech_datamodule.features.mel import touched_span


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
