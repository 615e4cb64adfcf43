"""The options and random choices of augmentation that changes the samples, before features are made."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from speech_datamodule.config.options import Options, PathLike
from speech_datamodule.config.source import Source
from speech_datamodule.features import signals
from speech_datamodule.features.contracts import RandomTransform
from speech_datamodule.features.resampling import at_speed
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.global_random import seeded_globals

# Returns samples of a random noise or impulse response, given a generator and how many are wanted (None for all).
# They are int16, or floats from -1 to 1.
OtherSound = Callable[[np.random.Generator, int | None], np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Speed(Options):
    """Speeds each training row up or down by resampling it, which changes its pitch too.

    This is `data/augment=speed`. Batches are sized for the slowest factor, so with the default factors they are about
    a tenth less full. A chunk keeps its length.

    Args:
        factors: Each draw of a row takes one of these, with equal probability. A factor above 1 is faster. Each must be
            from 0.5 to 2.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", augment=[Speed(factors=(0.95, 1.0, 1.05))])
    """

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
        return samples if factor == 1 else at_speed(samples, factor, rate)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gain(Options):
    """Changes the volume of each training row by a gain that is drawn uniformly in decibels.

    This is `data/augment=gain`. The result is not clipped.

    Args:
        min_db: The lowest gain, in dB.
        max_db: The highest gain, in dB.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", augment=[Gain(min_db=-6, max_db=6)])
    """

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
    """Adds noise to training rows, at a signal-to-noise ratio (SNR) that is drawn uniformly in decibels.

    This is `data/augment=noise`. Each noise is a random span of a random row of `manifest`. A noise that is shorter
    than the speech is looped.

    Args:
        manifest: The noises. It may be any source, such as a folder of audio; see docs/sources.md. It is read in its
            own format, and with the options of `data.manifest` only if that fails. None adds white noise.
        min_snr: The lowest SNR, in dB.
        max_snr: The highest SNR, in dB.
        probability: The share of rows that get noise.
        min_count: The fewest noises that are added to one row. Each of them gets an SNR of its own.
        max_count: The most noises that are added to one row.

    Example:
        babble = Noise(manifest="train_de", min_snr=13, max_snr=20, min_count=3, max_count=7, probability=0.5)
        data = SpeechToTextDataModule(root="corpus", train="train_en", augment=[babble])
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
        noisy, energy = samples, signals.energy(samples)
        for _ in range(count + int(generator.integers(spread + 1)) if spread else count):
            snr = generator.uniform(self.min_snr, self.max_snr)
            noise = other(generator, len(samples)) if other else signals.white_noise(generator, len(samples))
            noisy = signals.with_noise(noisy, noise, energy * 10 ** (-snr / 10))
        return noisy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reverb(Options):
    """Adds reverberation to training rows, by convolving each with an impulse response.

    This is `data/augment=reverb`. A row keeps its length and its level.

    Args:
        manifest: The impulse responses. It may be any source, such as a folder of audio; see docs/sources.md. It is
            read in its own format, and with the options of `data.manifest` only if that fails. None makes each
            response from decaying noise.
        min_rt60: The shortest time that such noise takes to decay by 60 dB, in seconds. It is not used with a manifest.
        max_rt60: The longest such time, in seconds.
        probability: The share of rows that get reverberation.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", augment=[Reverb(max_rt60=0.5, probability=0.3)])
    """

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
            rt60 = generator.uniform(self.min_rt60, self.max_rt60)
            response = signals.decaying_response(generator, round(rt60 * rate))
        return signals.reverberated(samples, response)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BandLimit(Options):
    """Filters training rows to a band of frequencies. The default band is that of a telephone line.

    This is `data/augment=band_limit`.

    Args:
        low_hz: Frequencies below this are removed.
        high_hz: Frequencies above this are removed. For no upper limit, set it to half the sample rate.
        probability: The share of rows that are filtered.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", augment=[BandLimit(probability=0.2)])
    """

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
        response = signals.band_pass(self.low_hz, self.high_hz, rate)
        return signals.convolved(samples, response, len(response) // 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MuLaw(Options):
    """Quantises the samples of training rows on the mu-law scale, as a telephone line does.

    This is `data/augment=mu_law`. Samples are clipped at -1 and 1.

    Args:
        bits: The number of bits for each sample, from 2 to 16.
        probability: The share of rows that are quantised.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", augment=[BandLimit(), MuLaw()])
    """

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
        return signals.mu_law(samples, self.bits)


@dataclasses.dataclass(frozen=True)
class OnWaveform(Options):
    """Runs your own transform on the waveform of each training row, before features are computed.

    In a config, write `+data.augment.mine='{_target_: speech_datamodule.OnWaveform, transform: {_target_: my.Clip}}'`.
    See docs/features.md.

    Args:
        transform: A callable that takes one row's float32 samples as a tensor and returns the new samples. Python's,
            NumPy's and torch's generators are seeded for each call from the draw's key, so a resume is still exact. It
            may also be an object with `draw(generator, shape)` and `apply(values, parameters)`.
        stretch: The smallest and the largest factor by which the transform changes the number of samples, such as
            `(0.9, 1.1)`. Batches are planned for the largest, so that they keep to their cap. A result outside this
            range is an error.

    Example:
        clip = OnWaveform(lambda waveform: waveform.clamp(-0.1, 0.1))
        data = SpeechToTextDataModule(root="corpus", train="train_en", augment=[clip, "specaugment"])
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
        # The transform gets a copy, because it may work in place and the clean samples may be served too.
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
                f"{'None' if found is None else f'the shape {found.shape}'}. Return a 1-D tensor. If it "
                "changes the number of samples, give the range of factors as OnWaveform's stretch."
            )
        if not np.isfinite(found).all():
            raise SettingsError(f"{name} returned NaN or infinity. Return finite samples, for silence too.")
        return found


@dataclasses.dataclass(frozen=True)
class OneOf(Options):
    """Applies one of several waveform augmentations to each training row, chosen at random.

    The config `data/augment=musan` is a `OneOf` of three `Noise` steps, which read `musan/` under the root:
    `steps.noise` adds a noise at 0 to 15 dB, `steps.music` adds music at 5 to 15 dB, and `steps.speech` adds 3 to 7
    voices at 13 to 20 dB each. Its `weights` are in that order.

    Args:
        steps: The augmentations to choose from. Each must work on the waveform and keep its length. In a config, they
            may be a mapping by name.
        weights: How often each step is chosen, relative to the others. None gives them equal weights.
        probability: The share of rows that get any of the steps.

    Example:
        babble = Noise(manifest="train_de", min_snr=13, max_snr=20, min_count=3, max_count=7)
        either = OneOf([babble, Reverb()], weights=[2, 1], probability=0.6)
        data = SpeechToTextDataModule(root="corpus", train="train_en", augment=[either, "specaugment"])
    """

    key = "data.augment.one_of"

    steps: Sequence[Any] | Mapping[str, Any]
    _: dataclasses.KW_ONLY
    weights: Sequence[float] | None = None
    probability: float = 1.0

    def check(self) -> None:
        self.require("steps", bool(self.steps), "one step or more")
        weights = self.weights or [1] * len(self.steps)
        are_valid = len(weights) == len(self.steps) and min(weights) >= 0 and sum(weights) > 0
        self.require("weights", are_valid, f"{len(self.steps)} numbers, none negative and not all 0")
        self.require_share("probability")

    def choose(self, generator: np.random.Generator) -> int | None:
        if generator.random() >= self.probability:
            return None
        edges = np.cumsum(self.weights or [1] * len(self.steps))
        return int(np.searchsorted(edges, generator.random() * edges[-1], "right"))


WaveformStep = Speed | Gain | Noise | Reverb | BandLimit | MuLaw | OnWaveform
WaveformAugment = WaveformStep | OneOf
