"""Runs waveform augmentation, and finds the noises and impulse responses that it needs."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.errors import DataError, RowError, SettingsError
from speech_datamodule.features.waveform_augment import WaveformAugment
from speech_datamodule.rng import Draw
from speech_datamodule.storage.sources import as_float
from speech_datamodule.storage.views import Clip


@dataclasses.dataclass(frozen=True)
class OtherSounds:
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
            # Not the fault of the row that is being augmented, so it must not be skipped for it.
            raise DataError(f"{self.rows.corpus.describe(row)}: {error}") from error


@dataclasses.dataclass(frozen=True)
class Augmenter:
    steps: Sequence[tuple[WaveformAugment, OtherSounds | None]]
    sample_rate: int

    def __call__(self, signal: np.ndarray, draw: Draw) -> np.ndarray:
        if signal.ndim != 1:
            raise SettingsError(f"{self.steps[0][0].key} changes audio, but the corpus is stored features. Remove it.")
        signal = as_float(signal)
        for place, (step, other) in enumerate(self.steps):
            signal = step.perturb(signal, self.sample_rate, draw.generator(f"waveform {place}"), other)
        return signal
