"""Augmentation of the samples, before features are made."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import soxr
import torch

from speech_datamodule.errors import SettingsError
from speech_datamodule.features.contracts import RandomTransform
from speech_datamodule.features.filters import band_pass, convolved
from speech_datamodule.features.seeded import seeded_globals
from speech_datamodule.memory import recycled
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

    def factor(self, generator: np.random.Generator) -> float:
        return self.factors[int(generator.integers(len(self.factors)))]

    def perturb(
        self, samples: np.ndarray, rate: int, generator: np.random.Generator, other: OtherSound | None
    ) -> np.ndarray:
        factor = self.factor(generator)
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
    """Adds a stretch of a row of `manifest`, or white noise if there is none.

    From `min_count` to `max_count` of them are added, each at an SNR of its own.
    """

    key = "data.augment.noise"
    files = ("manifest",)

    manifest: Source | Mapping[str, Any] | Sequence[PathLike] | PathLike | None = None
    min_snr: float = 5.0
    max_snr: float = 20.0
    probability: float = 1.0
    min_count: int = 1
    max_count: int = 1

    def check(self) -> None:
        self.require("max_snr", self.max_snr >= self.min_snr, "min_snr or more")
        self.require_positive("min_count")
        self.require("max_count", self.max_count >= self.min_count, "min_count or more")
        self.require_share("probability")

    def perturb(
        self, samples: np.ndarray, rate: int, generator: np.random.Generator, other: OtherSound | None
    ) -> np.ndarray:
        if generator.random() >= self.probability:
            return samples
        count, spread = self.min_count, self.max_count - self.min_count
        noisy, energy = samples, _energy(samples)
        for _ in range(count + int(generator.integers(spread + 1)) if spread else count):
            snr = generator.uniform(self.min_snr, self.max_snr)
            noise = other(generator, len(samples)) if other else generator.standard_normal(len(samples), np.float32)
            noise = noise if len(noise) == len(samples) else np.resize(noise, len(samples))
            scale = np.float32(_level_ratio(energy, noise) * 10 ** (-snr / 20))
            scaled = np.multiply(noise, scale, out=recycled(noise.shape, np.float32))
            noisy = np.add(noisy, scaled, out=scaled)
        return noisy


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
        wet = convolved(samples, response, int(np.abs(response).argmax()))
        return np.multiply(wet, np.float32(_level_ratio(_energy(samples), wet)), out=wet)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BandLimit(Options):
    """Removes what lies below `low_hz` and above `high_hz`. The defaults are a telephone line's."""

    key = "data.augment.band_limit"

    low_hz: float = 300.0
    high_hz: float = 3400.0
    probability: float = 1.0

    def check(self) -> None:
        self.require_not_negative("low_hz")
        self.require("high_hz", self.high_hz > self.low_hz, "more than low_hz")
        self.require_share("probability")

    def perturb(
        self, samples: np.ndarray, rate: int, generator: np.random.Generator, other: OtherSound | None
    ) -> np.ndarray:
        self.require("low_hz", self.low_hz < rate / 2, f"less than half of the sample rate, which is {rate}")
        if generator.random() >= self.probability:
            return samples
        response = band_pass(self.low_hz, self.high_hz, rate)
        return convolved(samples, response, len(response) // 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MuLaw(Options):
    """Rounds each sample to `bits` bits on the mu-law scale, as a telephone line does. It clips at -1 and 1."""

    key = "data.augment.mu_law"

    bits: int = 8
    probability: float = 1.0

    def check(self) -> None:
        self.require("bits", 2 <= self.bits <= 16, "a whole number from 2 to 16")
        self.require_share("probability")

    def perturb(
        self, samples: np.ndarray, rate: int, generator: np.random.Generator, other: OtherSound | None
    ) -> np.ndarray:
        if generator.random() >= self.probability:
            return samples
        # One bit is the sign, so silence stays silent.
        mu, step = np.float32(2**self.bits - 1), np.float32(self.bits * np.log(2) / (2 ** (self.bits - 1) - 1))
        levels = np.rint(np.log1p(mu * np.minimum(np.abs(samples), 1)) / step)
        return np.copysign(np.expm1(levels * step) / mu, samples)


@dataclasses.dataclass(frozen=True)
class OnWaveform(Options):
    """Runs your own transform on the waveform, before features are made.

        augment=[OnWaveform(lambda waveform: waveform.clamp(-0.1, 0.1)), "specaugment"]

    Args:
        transform: A callable from one float32 tensor of samples to another, or an object with `draw` and `apply`.
        stretch: The least and the most that it multiplies the length by. Batches are planned for the most.
    """

    key = "data.augment.on_waveform"

    transform: Any
    _: dataclasses.KW_ONLY
    stretch: Sequence[float] = (1.0, 1.0)

    def check(self) -> None:
        self.require("stretch", len(self.stretch) == 2 and 0 < self.stretch[0] <= self.stretch[1], "[least, most]")

    def perturb(
        self, samples: np.ndarray, rate: int, generator: np.random.Generator, other: OtherSound | None
    ) -> np.ndarray:
        # A copy, since it may work in place, and the samples may also be served clean.
        waveform, transform = torch.tensor(samples), self.transform
        if isinstance(transform, RandomTransform):
            result = transform.apply(waveform, transform.draw(generator, samples.shape))
        else:
            with seeded_globals(generator):
                result = transform(waveform)
        found = None if result is None else torch.as_tensor(result, dtype=torch.float32).detach().contiguous().numpy()
        least, most = (len(samples) * factor for factor in self.stretch)
        name = f"{getattr(transform, '__name__', type(transform).__name__)} in data.augment"
        if found is None or found.ndim != 1 or not least - 1 < len(found) < most + 1:
            raise SettingsError(
                f"{name} was given {len(samples)} samples, and returned "
                f"{'None' if found is None else f'the shape {found.shape}'}. Return one axis of samples. If it "
                "changes their number, state by how much in OnWaveform's stretch."
            )
        if not np.isfinite(found).all():
            raise SettingsError(f"{name} returned NaN or infinity. Return finite samples, for silence too.")
        return found


@dataclasses.dataclass(frozen=True)
class OneOf(Options):
    """Gives each row one of the steps, such as one of several kinds of noise.

        OneOf([Noise(manifest="musan/music"), Noise(manifest="musan/speech", min_count=3, max_count=7)])

    Args:
        steps: Augmentations of the waveform that keep its length. In a config, they may be a mapping by name.
        weights: How often each is chosen. By default all are alike.
        probability: The share of the rows that get any.
    """

    key = "data.augment.one_of"

    steps: Sequence[Any] | Mapping[str, Any]
    _: dataclasses.KW_ONLY
    weights: Sequence[float] | None = None
    probability: float = 1.0

    def check(self) -> None:
        self.require("steps", bool(self.steps), "one step or more")
        weights = self.weights or [1] * len(self.steps)
        is_sound = len(weights) == len(self.steps) and min(weights) >= 0 and sum(weights) > 0
        self.require("weights", is_sound, f"{len(self.steps)} numbers, none negative and not all 0")
        self.require_share("probability")

    def choose(self, generator: np.random.Generator) -> int | None:
        if generator.random() >= self.probability:
            return None
        edges = np.cumsum(self.weights or [1] * len(self.steps))
        return int(np.searchsorted(edges, generator.random() * edges[-1], "right"))


WaveformStep = Speed | Gain | Noise | Reverb | BandLimit | MuLaw | OnWaveform
WaveformAugment = WaveformStep | OneOf


def _energy(signal: np.ndarray) -> float:
    return float(np.square(signal, out=recycled(signal.shape, signal.dtype)).sum())


def _level_ratio(energy: float, signal: np.ndarray) -> float:
    """What the signal must be scaled by to have that energy. Silence stays silent."""
    return (energy / found) ** 0.5 if (found := _energy(signal)) else 0.0
