"""The filterbank's arithmetic through native/fbank.c."""

import ctypes

import numpy as np

from speech_datamodule.features.fbank_options import FbankOptions
from speech_datamodule.features.mel import touched_span


class _Filterbank(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("window_size", "shift", "fft_size", "filter_count", "removes_mean")),
        ("kept", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("window", "twiddles", "bit_reversed", "spans", "weights")),
    )


def is_supported(options: FbankOptions) -> bool:
    is_usual = options.use_power and options.use_log_fbank and not (options.dither or options.use_energy)
    return is_usual and options.fft_size >= 8 and options.fft_size.bit_count() == 1


class NativeFbank:
    def __init__(self, options: FbankOptions, library: ctypes.CDLL) -> None:
        size, filters = options.fft_size, options.filters().T
        spans = [touched_span(weights) for weights in filters]
        bits = size.bit_length() - 2
        # Held here for as long as the structure points at them.
        self._tables = [
            options.window() / 2,
            np.exp(-2j * np.pi * np.arange(size) / size).astype(np.complex64),
            np.array([int(f"{index:0{bits}b}"[::-1], 2) for index in range(size // 2)], dtype=np.int32),
            np.array([(span.start, span.stop - span.start) for span in spans], dtype=np.int32),
            np.concatenate([weights[span] for weights, span in zip(filters, spans, strict=True)]),
        ]
        sizes = (options.window_samples, options.shift_samples, size, options.num_mel_bins, options.remove_dc_offset)
        pointers = (table.ctypes.data for table in self._tables)
        self._bank, self._run = _Filterbank(*sizes, 1 - options.preemphasis_coefficient, *pointers), library.fbank

    def fill(self, features: np.ndarray, samples: np.ndarray, dither: np.random.Generator | None) -> None:
        is_int16 = samples.dtype == np.int16
        samples = np.ascontiguousarray(samples, dtype=np.int16 if is_int16 else np.float32)
        if not self._run(ctypes.byref(self._bank), samples.ctypes.data, is_int16, len(features), features.ctypes.data):
            raise MemoryError
