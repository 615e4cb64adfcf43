"""The interfaces of a feature extractor and of a random transform."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch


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
