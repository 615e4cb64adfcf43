"""Kaldi's log mel filterbank."""

import ctypes
import dataclasses
import functools

import numpy as np
import torch

from speech_datamodule import native
from speech_datamodule.errors import RowError
from speech_datamodule.features.fbank_native import NativeFbank, is_supported
from speech_datamodule.features.fbank_options import FbankOptions
from speech_datamodule.features.fbank_torch import TorchFbank
from speech_datamodule.features.mel import mirrored
from speech_datamodule.memory import recycled
from speech_datamodule.rng import Draw


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fbank(FbankOptions):
    """`compute-fbank-feats`, with fairseq's defaults: 80 bins and no dither."""

    def __call__(self, waveform: torch.Tensor) -> torch.Tensor:
        """(frames, feature_size) from mono samples on the CPU: floats from -1 to 1, or int16."""
        if waveform.ndim != 1:
            raise RowError(f"The waveform has the shape {tuple(waveform.shape)}. Give one channel, as (samples,).")
        features = recycled((self.frame_count(len(waveform)), self.feature_size), np.float32)
        self.fill(features, (waveform if waveform.dtype == torch.int16 else waveform.float()).numpy(), Draw(0, 0, 0))
        return torch.from_numpy(features)

    def covered(self, samples: np.ndarray) -> np.ndarray:
        """Exactly the samples that the frames cover, mirrored at the ends when edges are not snipped."""
        count = (self.frame_count(len(samples)) - 1) * self.shift_samples + self.window_samples
        first = self.shift_samples // 2 - self.window_samples // 2
        return samples[:count] if self.snip_edges else mirrored(samples, first, count)

    def fill(self, features: np.ndarray, samples: np.ndarray, draw: Draw) -> None:
        # The C kernel trusts its pointers.
        assert features.shape == (self.frame_count(len(samples)), self.feature_size)
        assert features.dtype == np.float32 and features.flags.c_contiguous
        if len(features) == 0:
            return
        samples = self.covered(samples)
        _arithmetic(self, native.kernels()).fill(features, samples, draw.generator("dither") if self.dither else None)


@functools.lru_cache(maxsize=16)
def _arithmetic(options: Fbank, library: ctypes.CDLL | None) -> NativeFbank | TorchFbank:
    return NativeFbank(options, library) if library and is_supported(options) else TorchFbank(options)
