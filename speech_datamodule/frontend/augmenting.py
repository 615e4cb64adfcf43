"""Runs waveform augmentation, and finds the noises and impulse responses that it needs."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.features.waveform_augment import Noise, OneOf, Reverb, Speed, WaveformAugment
from speech_datamodule.storage.clips import Clip
from speech_datamodule.storage.sources import as_float
from speech_datamodule.util.errors import DataError, RowError, SettingsError
from speech_datamodule.util.rng import Draw

# A step's index among the waveform steps and, if that is a OneOf, the index of the step inside it.
StepIndex = tuple[int, int | None]


@dataclasses.dataclass(frozen=True)
class OtherSounds:
    """Reads a random row, or a random span of one, from a manifest of noises or impulse responses."""

    rows: SpeechRows

    def __call__(self, generator: np.random.Generator, count: int | None) -> np.ndarray:
        row, place = int(generator.integers(len(self.rows.corpus))), generator.random()

        def read(clip: Clip) -> np.ndarray:
            return (
                clip.whole()
                if count is None or clip.length <= count
                else clip.part(int(place * (clip.length - count)), count)
            )

        try:
            return as_float(self.rows.use(row, read))
        except RowError as error:
            # The row that is being augmented is not at fault, so on_error=skip must not skip it.
            raise DataError(f"{self.rows.corpus.describe(row)}: {error}") from error


@dataclasses.dataclass(frozen=True)
class Augmenter:
    """Runs the waveform steps on a row. `sounds` has the noises or responses of each step that has a manifest."""

    steps: Sequence[WaveformAugment]
    sounds: Mapping[StepIndex, OtherSounds]
    sample_rate: int

    def __call__(self, signal: np.ndarray, draw: Draw) -> np.ndarray:
        if signal.ndim != 1:
            raise SettingsError(f"{self.steps[0].key} changes audio, but the corpus is stored features. Remove it.")
        signal = as_float(signal)
        step: Any
        for place, step in enumerate(self.steps):
            generator, choice = _generator(draw, place), None
            if isinstance(step, OneOf):
                if (choice := step.choose(generator)) is None:
                    continue
                step = step.steps[choice]  # type: ignore[index]
            signal = step.perturb(signal, self.sample_rate, generator, self.sounds.get((place, choice)))
        return signal

    def speed(self, draw: Draw) -> float:
        """Returns the factor that speed perturbation will give this draw."""
        steps = enumerate(self.steps)
        return math.prod(step.factor(_generator(draw, place)) for place, step in steps if isinstance(step, Speed))


def steps_with_sounds(augment: Sequence[Any]) -> Iterator[tuple[str, StepIndex, Noise | Reverb]]:
    """Yields the config key, the index and the step itself for each noise and reverb in data.augment."""
    on_waveform = ((number, step) for number, step in enumerate(augment) if isinstance(step, WaveformAugment))
    for place, (number, step) in enumerate(on_waveform):
        if isinstance(step, Noise | Reverb):
            yield f"data.augment[{number}]", (place, None), step
        for choice, inner in enumerate(step.steps if isinstance(step, OneOf) else ()):
            if isinstance(inner, Noise | Reverb):
                yield f"data.augment[{number}].steps[{choice}]", (place, choice), inner


def _generator(draw: Draw, place: int) -> np.random.Generator:
    return draw.generator(f"waveform {place}")
