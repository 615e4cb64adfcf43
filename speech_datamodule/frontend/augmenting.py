"""Runs waveform augmentation, and finds the noises and impulse responses that it needs."""

import dataclasses
import math
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from speech_datamodule.corpus.expected_files import main_files
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.features.signals import as_signal
from speech_datamodule.features.waveform_augment import Noise, OneOf, Reverb, Speed, WaveformAugment
from speech_datamodule.storage.clips import Clip
from speech_datamodule.storage.opening_ahead import Expected
from speech_datamodule.util.errors import DataError, RowError, SettingsError
from speech_datamodule.util.rng import Draw

# A step's index among the waveform steps and, if that is a OneOf, the index of the step inside it.
StepIndex = tuple[int, int | None]


@dataclasses.dataclass(frozen=True)
class OtherSounds:
    """Reads a random row, or a random span of one, from a manifest of noises or impulse responses."""

    rows: SpeechRows

    def choose(self, generator: np.random.Generator) -> tuple[int, float]:
        """Returns a row, and where in it a span starts, from 0 to 1."""
        return int(generator.integers(len(self.rows.corpus))), generator.random()

    def __call__(self, generator: np.random.Generator, count: int | None) -> np.ndarray:
        row, place = self.choose(generator)

        def read(clip: Clip) -> np.ndarray:
            if count is not None and clip.length > count:
                return clip.part(int(place * (clip.length - count)), count)
            samples = clip.whole()
            # Only a response is asked for whole.
            if count is None and not samples.any():
                raise RowError("this impulse response is all zeros, so it would silence the speech. Remove it")
            return samples

        try:
            return self.rows.use(row, read)
        except RowError as error:
            # The row that is being augmented is not at fault, so on_error=skip must not skip it.
            raise DataError(f"{self.rows.corpus.describe(row)}: {error}") from error

    def rows_drawn(self, step: Noise | Reverb, generator: np.random.Generator) -> list[int]:
        """Runs the step on one sample, since what it draws does not depend on the audio."""
        rows = []
        sample = np.ones(1, np.float32)

        def note(generator: np.random.Generator, count: int | None) -> np.ndarray:
            rows.append(self.choose(generator)[0])
            return sample

        step.perturb(sample, 1, generator, note)
        return rows


@dataclasses.dataclass(frozen=True)
class Augmenter:
    """Runs the waveform steps on a row. `sounds` has the noises or responses of each step that has a manifest."""

    steps: Sequence[WaveformAugment]
    sounds: Mapping[StepIndex, OtherSounds]
    sample_rate: int

    def __call__(self, signal: np.ndarray, draw: Draw) -> np.ndarray:
        if signal.ndim != 1:
            raise SettingsError(f"{self.steps[0].key} changes audio, but the corpus is stored features. Remove it.")
        signal = as_signal(signal)
        for index, step, generator in self._chosen_steps(draw):
            signal = step.perturb(signal, self.sample_rate, generator, self.sounds.get(index))
        return signal

    def files(self, draw: Draw, groups: Container[Hashable] | None) -> Iterator[tuple[StepIndex, Expected]]:
        """Yields the noises and responses that this draw will read. A file's group is its step."""
        if not any(groups is None or index in groups for index in self.sounds):
            return
        for index, step, generator in self._chosen_steps(draw):
            if index in self.sounds and (groups is None or index in groups):
                for row in self.sounds[index].rows_drawn(step, generator):
                    for file in main_files(self.sounds[index].rows, row):
                        yield index, file

    def _chosen_steps(self, draw: Draw) -> Iterator[tuple[StepIndex, Any, np.random.Generator]]:
        for place, step in enumerate(self.steps):
            generator = _generator(draw, place)
            if not isinstance(step, OneOf):
                yield (place, None), step, generator
                continue
            choice = step.choose(generator)
            if choice is not None:
                yield (place, choice), step.steps[choice], generator  # type: ignore[index]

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
