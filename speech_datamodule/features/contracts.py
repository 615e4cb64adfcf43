"""What a feature extractor and a random transform must have, and the choice of no features at all."""

import dataclasses
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from speech_datamodule.config.options import Options


@runtime_checkable
class Extractor(Protocol):
    """Turns mono float32 samples from -1 to 1 into (frames, feature_size)."""

    @property
    def sample_rate(self) -> int: ...
    @property
    def frame_shift_ms(self) -> float: ...
    @property
    def feature_size(self) -> int: ...

    def __call__(self, waveform: torch.Tensor) -> torch.Tensor: ...


@runtime_checkable
class RandomTransform(Protocol):
    """Draws its random parameters in one method and applies them in another. `apply` may work in place."""

    def draw(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Any: ...

    def apply(self, values: torch.Tensor, parameters: Any) -> torch.Tensor: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Waveform(Options):
    """Gives the model the audio samples themselves, as mono floats from -1 to 1.

    This is `data/features=waveform`. A batch's `inputs` then has the shape (rows, samples), and `data/normalize=auto`
    means `none`. Transforms of features, such as deltas and SpecAugment, are refused.

    Args:
        sample_rate: Audio is mixed to mono and resampled to this rate, in Hz.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", features=Waveform(sample_rate=8000))
    """

    key = "data.features"

    sample_rate: int = 16000

    def check(self) -> None:
        self.require_positive("sample_rate")
