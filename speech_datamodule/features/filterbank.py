"""The base of our log mel extractors, which know their number of frames in advance and fill a given array."""

import ctypes
import dataclasses
import functools
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from speech_datamodule import native
from speech_datamodule.config.options import Options, is_built_in
from speech_datamodule.features.fbank_kernels import NativeFbank, TorchFbank, is_supported
from speech_datamodule.features.mel import FbankSpec
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.memory import recycled
from speech_datamodule.util.rng import Draw


@dataclasses.dataclass(frozen=True, kw_only=True)
class Filterbank(Options):
    """A subclass says which samples the frames cover, and what is computed from each frame."""

    key = "data.features"
    # What data/normalize=auto means.
    usual_normalize: ClassVar[Normalize] = Normalize(mode="utterance")

    if TYPE_CHECKING:

        @property
        def frame_shift_ms(self) -> float: ...
        @property
        def states_width(self) -> bool: ...

    sample_rate: int = 16000
    num_mel_bins: int = 80

    def __new__(cls, *unnamed: Any, **given: Any) -> Any:
        extractor = super().__new__(cls, *unnamed, **given)
        # Stored features of any width may stand in for the default, but not for a number that the user wrote.
        object.__setattr__(extractor, "states_width", "num_mel_bins" in given)
        return extractor

    def __call__(self, waveform: torch.Tensor) -> torch.Tensor:
        """Returns (frames, feature_size) for mono samples on the CPU, which are floats from -1 to 1, or int16."""
        if waveform.ndim != 1:
            raise RowError(f"The waveform has the shape {tuple(waveform.shape)}. Give one channel, as (samples,).")
        features = recycled((self.frame_count(len(waveform)), self.feature_size), np.float32)
        self.fill(features, (waveform if waveform.dtype == torch.int16 else waveform.float()).numpy(), Draw(0, 0, 0))
        return torch.from_numpy(features)

    def check(self) -> None:
        self.require_positive("sample_rate", "num_mel_bins")

    @property
    def feature_size(self) -> int:
        return self.num_mel_bins

    @functools.cached_property
    def shift_samples(self) -> int:
        return self.samples_in(self.frame_shift_ms)

    @property
    def overhang(self) -> int:
        """The number of samples that n frames need beyond n shifts."""
        return 0

    def samples_in(self, milliseconds: float) -> int:
        return int(self.sample_rate * milliseconds / 1000 + 1e-9)

    def frame_count(self, sample_count: int) -> int:
        return sample_count // self.shift_samples

    def spec(self) -> FbankSpec:
        raise NotImplementedError

    def covered(self, samples: np.ndarray) -> np.ndarray:
        """Returns exactly the samples that the frames cover, including any padding at the ends."""
        raise NotImplementedError

    def fill(self, features: np.ndarray, samples: np.ndarray, draw: Draw) -> None:
        # The C kernel trusts its pointers.
        assert features.shape == (self.frame_count(len(samples)), self.feature_size)
        assert features.dtype == np.float32 and features.flags.c_contiguous
        if len(features):
            spec, samples = spec_of(self), self.covered(samples)
            assert len(samples) == (len(features) - 1) * spec.shift + len(spec.window)
            dither = draw.generator("dither") if spec.dither else None
            _arithmetic(spec, native.kernels()).fill(features, samples, dither)


def is_built_in_filterbank(extractor: object) -> bool:
    """Whether the fast paths apply. A user's subclass may compute something else, so it is called as a function."""
    return isinstance(extractor, Filterbank) and is_built_in(type(extractor))


@functools.lru_cache(maxsize=16)
def spec_of(extractor: Filterbank) -> FbankSpec:
    return extractor.spec()


@functools.lru_cache(maxsize=16)
def _arithmetic(spec: FbankSpec, library: ctypes.CDLL | None) -> NativeFbank | TorchFbank:
    return NativeFbank(spec, library) if library and is_supported(spec) else TorchFbank(spec)
