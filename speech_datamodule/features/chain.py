"""Turns one row's samples or stored frames into the model's input."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from speech_datamodule.features.contracts import Extractor, RandomTransform, Waveform
from speech_datamodule.features.deltas import Deltas
from speech_datamodule.features.filterbank import Filterbank, is_built_in_filterbank
from speech_datamodule.features.normalize import Normalize, Statistics, normalize_utterance
from speech_datamodule.features.specaugment import SpecAugment
from speech_datamodule.features.whisper import WhisperLogMel
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.global_random import seeded_globals
from speech_datamodule.util.memory import recycled
from speech_datamodule.util.rng import Draw, uniform


@dataclasses.dataclass(frozen=True)
class FeatureChain:
    """Extracts features, runs `steps` and stacks frames. A signal is samples (1-D) or stored frames (2-D).

    `fixed_frames` is the length that data.batching.pad_to_seconds gives every row, or 0.
    """

    extractor: Extractor | Waveform
    steps: Sequence[Any] = ()
    stack: int = 1
    statistics: Statistics | None = None
    fixed_frames: int = 0

    @functools.cached_property
    def works_in_place(self) -> bool:
        """Whether a row's final shape is known beforehand, so that it can be computed inside the batch."""
        return (
            self.stack == 1
            and (is_built_in_filterbank(self.extractor) or type(self.extractor) is Waveform)
            and all(type(step) in (Normalize, SpecAugment) for step in self.steps)
        )

    @functools.cached_property
    def silent_frames(self) -> int:
        """The length that rows are padded to with silence, which Whisper expects, or 0 if they are padded with zeros.

        Zeros are also used if a step would give the row a different scale or shape from the silence.
        """
        is_unchanged = self.stack == 1 and not any(isinstance(step, Normalize | Deltas) for step in self.steps)
        return self.fixed_frames if type(self.extractor) is WhisperLogMel and is_unchanged else 0

    def extracted_shape(self, signal: np.ndarray) -> tuple[int, ...]:
        if signal.ndim == 1 and isinstance(self.extractor, Filterbank):
            return self.extractor.frame_count(len(signal)), self.extractor.feature_size
        return signal.shape

    def require_steps(self, count: int) -> None:
        if count < self.stack:
            raise RowError("it is too short to give one step of input. Remove the row, or set data.filter.min_seconds.")

    def fill(self, padded: np.ndarray, signal: np.ndarray, draw: Draw, speaker: Statistics | None) -> None:
        """Writes a row and its padding into the batch. It needs `works_in_place`."""
        out = padded[: self.extracted_shape(signal)[0]]
        if self.silent_frames:
            self._extract_with_silence(signal, padded, draw)
        else:
            padded[len(out) :] = 0
            if signal.ndim == 1:
                self._extract(signal, out, draw)
        result = self.transform(out if signal.ndim == 1 else signal, out, draw, speaker)
        if result is not out:
            out[:] = result

    def compute(self, signal: np.ndarray, draw: Draw, speaker: Statistics | None) -> np.ndarray:
        """Returns one row's input in an array of its own, including any silence that pads it."""
        return self.compute_with_length(signal, draw, speaker)[0]

    def compute_with_length(self, signal: np.ndarray, draw: Draw, speaker: Statistics | None) -> tuple[np.ndarray, int]:
        """Returns what `compute` does, and the row's length in steps without the silence."""
        values, silence = signal, None
        if self.silent_frames:
            count, width = self.extracted_shape(signal)
            self._extract_with_silence(
                signal, padded := recycled((max(count, self.silent_frames), width), np.float32), draw
            )
            values, silence = padded[:count], padded[count:]
        elif signal.ndim == 1 and (isinstance(self.extractor, Waveform) or is_built_in_filterbank(self.extractor)):
            values = recycled(self.extracted_shape(signal), np.float32)
            self._extract(signal, values, draw)
        elif signal.ndim == 1:
            values = _call_users(self.extractor, _as_float(signal, np.empty(len(signal), np.float32)), draw, "features")
        self.require_steps(len(values))
        values = self.transform(values, None, draw, speaker)
        self.require_steps(len(values))
        steps = len(values) // self.stack
        if silence is not None and len(silence) and silence.shape[1:] == values.shape[1:]:
            # A user's transform may have changed the length.
            return np.concatenate([values, silence.take(range(self.silent_frames - steps), axis=0, mode="clip")]), steps
        return values if self.stack == 1 else values[: steps * self.stack].reshape(steps, -1), steps

    def output_width(self, extracted_width: int) -> int:
        """Returns the width of the model's input, which is found by running the steps on noise."""
        trial = dataclasses.replace(self, steps=[step for step in self.steps if not isinstance(step, Normalize)])
        draw = Draw(0, 0, 0)
        noise = draw.generator("trial").standard_normal((1000 * self.stack, extracted_width), dtype=np.float32)
        return trial.compute(noise, draw, None).shape[1]

    def _extract(self, samples: np.ndarray, out: np.ndarray, draw: Draw) -> None:
        if isinstance(self.extractor, Filterbank):
            self.extractor.fill(out, samples, draw)
        else:
            _as_float(samples, out)

    def _extract_with_silence(self, signal: np.ndarray, padded: np.ndarray, draw: Draw) -> None:
        """Only the frames that can hold any sound are computed."""
        signal = WhisperLogMel.faded(signal, self.silent_frames) if signal.ndim == 1 else signal
        audible = padded[: self.extracted_shape(signal)[0]]
        if signal.ndim == 1:
            self._extract(signal, audible, draw)
        else:
            audible[:] = signal
        padded[len(audible) :] = WhisperLogMel.silence(audible)

    def transform(
        self, values: np.ndarray, out: np.ndarray | None, draw: Draw, speaker: Statistics | None, done: int = 0
    ) -> np.ndarray:
        """Runs the steps after the first `done`. Normalising writes to `out` if given, which saves a copy."""
        for place in range(done, len(self.steps)):
            step = self.steps[place]
            if isinstance(step, Normalize):
                values = self._normalize(values, values if out is None else out, step, speaker)
            elif type(step) is SpecAugment:
                before = self.steps[place - 1] if place else None
                is_centred = isinstance(before, Normalize) and before.mode == "utterance" and before.means
                masks = step.masks(self.numbers(place, [draw])[0], values.shape)
                step.mask(values, masks, 0.0 if is_centred else None)
            elif type(step) is Deltas:
                values = step(torch.from_numpy(values)).numpy()
            elif isinstance(step, RandomTransform):
                parameters = step.draw(draw.generator(_purpose(place)), values.shape)
                values = _as_array(step.apply(torch.from_numpy(values), parameters))
            else:
                values = _call_users(step, values, draw, _purpose(place))
        return values

    def numbers(self, place: int, draws: Sequence[Draw]) -> np.ndarray:
        """Returns the random numbers of the SpecAugment at this index in `steps`, as one row for each draw.

        The draws must be from one epoch. The worker, the C reader and the device all mask with these numbers.
        """
        count, seed, epoch = self.steps[place].numbers_needed, draws[0].seed, draws[0].epoch
        # Each view of a row has a seed of its own.
        if any(draw.seed != seed for draw in draws):
            return np.concatenate([self.numbers(place, [draw]) for draw in draws])
        counters = np.array([draw.number for draw in draws])[:, None] * count + np.arange(count)
        return uniform(counters, seed=seed, epoch=epoch, purpose=_purpose(place))

    def _normalize(
        self, values: np.ndarray, out: np.ndarray, options: Normalize, speaker: Statistics | None
    ) -> np.ndarray:
        if options.mode == "utterance":
            normalize_utterance(values, out, options)
        else:
            width = values.shape[1] if values.ndim == 2 else 1
            self.statistics_for(options, speaker, width).normalize(values, out, options)
        return out

    def statistics_for(self, options: Normalize, speaker: Statistics | None, width: int) -> Statistics:
        statistics = speaker if options.mode == "speaker" else self.statistics
        assert statistics is not None
        if len(statistics.mean) != width:
            raise SettingsError(
                f"The {options.mode} statistics have {len(statistics.mean)} bins, but the features have {width}. "
                "Give statistics that were made from these features, or none so that they are computed."
            )
        return statistics


def _purpose(place: int) -> str:
    return f"transform {place}"


def _as_float(samples: np.ndarray, out: np.ndarray) -> np.ndarray:
    return np.multiply(samples, np.float32(1 / 32768 if samples.dtype == np.int16 else 1), out=out)


def _as_array(result: Any) -> np.ndarray:
    return torch.as_tensor(result, dtype=torch.float32).detach().contiguous().numpy()


def _call_users(function: Any, values: np.ndarray, draw: Draw, purpose: str) -> np.ndarray:
    with seeded_globals(draw.generator(purpose)):
        return _as_array(function(torch.from_numpy(values)))
