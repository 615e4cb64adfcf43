"""Mean and variance normalisation."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from speech_datamodule import native
from speech_datamodule.config.options import Options, PathLike
from speech_datamodule.util.memory import recycled

FEATURE_VARIANCE_FLOOR = 1e-10
# What each library adds to the variance of a waveform. They differ by over a tenth for speech at -45 dB.
TRANSFORMERS_EPSILON = 1e-7
FAIRSEQ_EPSILON = 1e-5
_UNBIASED_OFFSET = 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Normalize(Options):
    """Sets how the mean and variance of the model's input are normalised.

    Each bin is normalised along time, right after the features are computed and before any transform. Computed
    statistics are cached, and are made again when the manifests, the options or the audio files change.

    Args:
        mode: Whose statistics are used. In a config, choose it as a group, as in `data/normalize=global`. `utterance`
            uses the row's own, or for a chunk the chunk's own. `global` uses one set for all rows; see `stats`.
            `speaker` uses those of the row's speaker, which come from `cmvn.scp`, or else are computed for each
            training or evaluation set. `none` turns normalisation off. `auto` is `none` for waveforms and Whisper's
            features, and `utterance` otherwise.
        means: Subtracts the mean.
        variances: Divides by the standard deviation.
        stats: The file of statistics for `global`: an `.npz` with `mean` and `std`, the matrix from Kaldi's
            `compute-cmvn-stats`, or WeNet's `global_cmvn`. With None they are computed once, from up to 100,000 evenly
            spread training rows.
        unbiased: For `utterance`, normalises as NeMo does: the variance is divided by one less than the number of
            frames, and 1e-5 is added to the standard deviation. `auto` turns it on for NeMo's features.
        epsilon: For `utterance` on waveforms, this is added to the variance. None is 1e-7, as in transformers'
            wav2vec 2.0, HuBERT and WavLM. fairseq's models use 1e-5, which `from_fairseq` sets.

    Example:
        normalize = Normalize(mode="speaker", variances=False)  # as Kaldi's apply-cmvn does by default
        data = SpeechToTextDataModule(root="corpus", train="train_en", normalize=normalize)
    """

    key = "data.normalize"
    files = ("stats",)

    mode: Literal["auto", "utterance", "global", "speaker", "none"] = "auto"
    means: bool = True
    variances: bool = True
    stats: PathLike | None = None
    unbiased: bool = False
    epsilon: float | None = None

    def check(self) -> None:
        self.require_positive("epsilon")
        self.require(
            "epsilon", self.epsilon is None or self.mode == "utterance", "null, or choose data/normalize=utterance"
        )
        self.require("stats", self.stats is None or self.mode == "global", "null, or choose data/normalize=global")
        self.require(
            "unbiased", not self.unbiased or self.mode == "utterance", "false, or choose data/normalize=utterance"
        )

    def scale(self, variance: torch.Tensor, count: Any) -> torch.Tensor:
        """Returns the factor that normalises the variance of an utterance of `count` frames."""
        if self.unbiased:
            return 1 / ((variance * count / (count - 1 + (count == 1))).sqrt() + _UNBIASED_OFFSET)
        return variance.clamp_min(FEATURE_VARIANCE_FLOOR).rsqrt()


def normalize_utterance(values: np.ndarray, out: np.ndarray, options: Normalize) -> None:
    """Normalises along time, into `out`, which may be `values` itself."""
    if values.ndim == 2 and options.means and options.variances and (library := native.kernels_for(values, out)):
        assert values.shape == out.shape and len(values)
        guards = (0, _UNBIASED_OFFSET) if options.unbiased else (FEATURE_VARIANCE_FLOOR, 0)
        library.normalize(values.ctypes.data, out.ctypes.data, *values.shape, *guards)
        return
    # Subtracting the first frame keeps the precision of a small spread around a large mean, and makes a constant 0.
    origin = torch.tensor(values[0])
    centred = torch.sub(torch.from_numpy(values), origin, out=torch.from_numpy(out))
    mean = centred.mean(dim=0)
    centred -= mean
    scale = torch.ones_like(mean)
    if options.variances:
        variance = torch.square(centred, out=torch.from_numpy(recycled(out.shape, np.float32))).mean(dim=0)
        if out.ndim == 1:
            variance += options.epsilon or TRANSFORMERS_EPSILON
        scale = options.scale(variance, len(out))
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
    """Running totals for statistics, in float64. `spread` is the sum of squared distances from the mean."""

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
        """Returns the means and the scales, as PaddleSpeech stores them. A constant bin has a scale of 1."""
        std = np.sqrt(self.spread / self.count)
        return np.array([self.mean, np.where(std > 0, std, 1)], dtype=np.float32).tolist()

    def statistics(self) -> Statistics:
        return Statistics.of(self.mean, np.sqrt(self.spread / self.count))
