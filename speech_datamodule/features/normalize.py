"""Mean and variance normalisation."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from speech_datamodule import native
from speech_datamodule.memory import recycled
from speech_datamodule.options import Options, PathLike

FEATURE_VARIANCE_FLOOR = 1e-10
WAVEFORM_VARIANCE_OFFSET = 1e-5
_UNBIASED_OFFSET = 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Normalize(Options):
    """`auto` is `utterance`, but `none` for waveforms and Whisper's features.

    Absent `stats` are computed from training rows. `unbiased` divides an utterance as NeMo does: by the unbiased
    standard deviation, plus 1e-5.
    """

    key = "data.normalize"
    files = ("stats",)

    mode: Literal["auto", "utterance", "global", "speaker", "none"] = "auto"
    means: bool = True
    variances: bool = True
    stats: PathLike | None = None
    unbiased: bool = False

    def check(self) -> None:
        self.require("stats", self.stats is None or self.mode == "global", "null, or choose data/normalize=global")
        self.require(
            "unbiased", not self.unbiased or self.mode == "utterance", "false, or choose data/normalize=utterance"
        )

    def scale(self, variance: torch.Tensor, count: Any) -> torch.Tensor:
        """What an utterance of `count` frames is multiplied by."""
        if self.unbiased:
            return 1 / ((variance * count / (count - 1 + (count == 1))).sqrt() + _UNBIASED_OFFSET)
        return variance.clamp_min(FEATURE_VARIANCE_FLOOR).rsqrt()


def normalize_utterance(values: np.ndarray, out: np.ndarray, options: Normalize) -> None:
    """Along time. `out` may be `values`."""
    if values.ndim == 2 and options.means and options.variances and (library := native.kernels_for(values, out)):
        assert values.shape == out.shape and len(values)
        guards = (0, _UNBIASED_OFFSET) if options.unbiased else (FEATURE_VARIANCE_FLOOR, 0)
        library.normalize(values.ctypes.data, out.ctypes.data, *values.shape, *guards)
        return
    # Measured from the first frame, a small spread around a large mean keeps its digits and a constant is 0.
    origin = torch.tensor(values[0])
    centred = torch.sub(torch.from_numpy(values), origin, out=torch.from_numpy(out))
    mean = centred.mean(dim=0)
    centred -= mean
    scale = torch.ones_like(mean)
    if options.variances:
        variance = torch.square(centred, out=torch.from_numpy(recycled(out.shape, np.float32))).mean(dim=0)
        scale = options.scale(variance + WAVEFORM_VARIANCE_OFFSET * (out.ndim == 1), len(out))
        centred *= scale
    if not options.means:
        centred += (origin + mean) * scale


@dataclasses.dataclass(frozen=True)
class Statistics:
    """The mean and standard deviation of each bin."""

    mean: np.ndarray
    std: np.ndarray

    def normalize(self, values: np.ndarray, out: np.ndarray, options: Normalize) -> None:
        result = torch.sub(
            torch.from_numpy(values), torch.from_numpy(self.mean * options.means), out=torch.from_numpy(out)
        )
        if options.variances:
            result /= torch.from_numpy(self.std)

    def to_state(self) -> dict[str, list[float]]:
        return {"mean": self.mean.tolist(), "std": self.std.tolist()}

    @classmethod
    def of(cls, mean: Sequence[float] | np.ndarray, std: Sequence[float] | np.ndarray) -> "Statistics":
        floor = np.float32(FEATURE_VARIANCE_FLOOR**0.5)
        return cls(np.array(mean, dtype=np.float32), np.maximum(np.array(std, dtype=np.float32), floor))


@dataclasses.dataclass(frozen=True)
class Moments:
    """What statistics are added up from, in float64. `spread` is the sum of squared distances from the mean."""

    count: float = 0
    mean: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))
    spread: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        centred = values.reshape(len(values), -1).astype(np.float64)
        mean = centred.mean(axis=0)
        centred -= mean
        return cls(len(values), mean, np.einsum("ij,ij->j", centred, centred))

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / (count or 1)
        return Moments(count, self.mean + gap * share, self.spread + other.spread + gap**2 * self.count * share)

    def scaler(self) -> list[list[float]]:
        """PaddleSpeech's two rows. As there, a constant bin has a scale of 1."""
        std = np.sqrt(self.spread / self.count)
        return np.array([self.mean, np.where(std > 0, std, 1)], dtype=np.float32).tolist()

    def statistics(self) -> Statistics:
        return Statistics.of(self.mean, np.sqrt(self.spread / self.count))
