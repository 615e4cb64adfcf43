"""Augmentation of the samples, before features are made."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import soxr
import torch

from speech_datamodule.options import Options, PathLike
from speech_datamodule.source import Source

# From a generator, and the number of samples wanted or None for all, to samples of some other recording.
OtherSound = Callable[[np.random.Generator, int | None], np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Speed(Options):
    """Resamples by one of the factors, which changes pitch too."""

    key = "data.augment.speed"

    factors: Sequence[float] = (0.9, 1.0, 1.1)

    def check(self) -> None:
        self.require(
            "factors", bool(self.factors) and all(0.5 <= f <= 2 for f in self.factors), "numbers from 0.5 to 2"
        )

    def perturb(
        self, samples: np.ndarray, rate: int, generator: np.random.Generator, other: OtherSound | None
    ) -> np.ndarray:
        factor = self.factors[int(generator.integers(len(self.factors)))]
        return samples if factor == 1 else soxr.resample(samples, rate * factor, rate)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gain(Options):
    key = "data.augment.gain"

    min_db: float = -10.0
    max_db: float = 10.0

    def check(self) -> None:
        self.require("max_db", self.max_db >= self.min_db, "min_db or more")

    def perturb(
        self, samples: np.ndarray, rate: int, generator: np.random.Generator, other: OtherSound | None
    ) -> np.ndarray:
        return samples * np.float32(10 ** (generator.uniform(self.min_db, self.max_db) / 20))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Noise(Options):
    """Adds a stretch of a row of `manifest`, or white noise if there is none."""

    key = "data.augment.noise"
    files = ("manifest",)

    manifest: Source | Mapping[str, Any] | Sequence[PathLike] | PathLike | None = None
    min_snr: float = 5.0
    max_snr: float = 20.0
    probability: float = 1.0

    def check(self) -> None:
        self.require("max_snr", self.max_snr >= self.min_snr, "min_snr or more")
        self.require_share("probability")

    def perturb(
        self, samples: np.ndarray, rate: int, generator: np.random.Generator, other: OtherSound | None
    ) -> np.ndarray:
        if generator.random() >= self.probability:
            return samples
        snr = generator.uniform(self.min_snr, self.max_snr)
        noise = (
            np.resize(other(generator, len(samples)), len(samples))
            if other
            else generator.standard_normal(len(samples), np.float32)
        )
        return samples + noise * np.float32(_level_ratio(samples, noise) * 10 ** (-snr / 20))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reverb(Options):
    """Convolves with a row of `manifest`, or with decaying noise if there is none. Length and level are kept."""

    key = "data.augment.reverb"
    files = ("manifest",)

    manifest: Source | Mapping[str, Any] | Sequence[PathLike] | PathLike | None = None
    min_rt60: float = 0.2
    max_rt60: float = 0.8
    probability: float = 1.0

    def check(self) -> None:
        self.require("min_rt60", 0.01 <= self.min_rt60 <= self.max_rt60, "a time from 0.01 up to max_rt60")
        self.require_share("probability")

    def perturb(
        self, samples: np.ndarray, rate: int, generator: np.random.Generator, other: OtherSound | None
    ) -> np.ndarray:
        if generator.random() >= self.probability:
            return samples
        if other:
            response = other(generator, None)
        else:
            decay = 10 ** np.linspace(
                0, -3, round(generator.uniform(self.min_rt60, self.max_rt60) * rate), dtype=np.float32
            )
            response = generator.standard_normal(len(decay), np.float32) * decay
            response[0] = np.linalg.norm(response)
        size, direct = 1 << (len(samples) + len(response)).bit_length(), int(np.abs(response).argmax())
        first, second = (torch.fft.rfft(torch.from_numpy(signal), size) for signal in (samples, response))
        wet = torch.fft.irfft(first * second, size).numpy()[direct : direct + len(samples)]
        return wet * np.float32(_level_ratio(samples, wet))


def _level_ratio(wanted: np.ndarray, given: np.ndarray) -> float:
    """What `given` must be scaled by to have the energy of `wanted`. Silence stays silent."""
    energy, other = (np.square(signal).sum(dtype=np.float64) for signal in (wanted, given))
    return float(np.sqrt(energy / other)) if other else 0.0


WaveformAugment = Speed | Gain | Noise | Reverb
