"""Chooses which frames of an utterance each draw takes."""

import dataclasses
from typing import NamedTuple

import numpy as np

from speech_datamodule.corpus.lengths import frame_seconds
from speech_datamodule.features.contracts import Extractor, Waveform
from speech_datamodule.features.filterbank import Filterbank
from speech_datamodule.plan.chunks import Chunks
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.windows import WindowLayout
from speech_datamodule.util.rng import below, uniform

# A length that asks for the whole utterance.
WHOLE = 2**40


@dataclasses.dataclass(frozen=True)
class RandomSpans:
    options: Chunks
    stride: int
    seed: int

    def wanted(self, order: WorkOrder) -> np.ndarray:
        """Returns each draw's number of frames, if its utterance has that many."""
        draws = _draws(order)
        choices = self.options.max_frames - self.options.min_frames + 1
        keys = draws // self.stride if self.options.same_length else draws
        return self.options.min_frames + below(choices, keys, seed=self.seed, epoch=order.epoch, purpose="length")

    def within(self, order: WorkOrder, wanted: np.ndarray, available: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the starts and lengths, in utterances that have `available` frames."""
        lengths = np.minimum(wanted, available)
        room = available - lengths
        fractions = uniform(_draws(order), seed=self.seed, epoch=order.epoch, purpose="start")
        return np.minimum((fractions * (room + 1)).astype(np.int64), room), lengths


class WindowSpans:
    """Whole utterances for evaluation, or windows that cover them. It has the methods of `RandomSpans`."""

    def __init__(self, options: Chunks, frames: np.ndarray, excluded: np.ndarray | None) -> None:
        size = options.window_frames or WHOLE
        self._layout = WindowLayout(size=size, hop=options.window_shift or size)
        self.counts = self._layout.counts(frames)
        if excluded is not None:
            self.counts[excluded] = 0
        self._firsts = np.cumsum(self.counts) - self.counts

    def wanted(self, order: WorkOrder) -> np.ndarray:
        return np.full(len(order.rows), self._layout.size)

    def within(self, order: WorkOrder, wanted: np.ndarray, available: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._layout.size == WHOLE:
            return np.zeros_like(available), available
        # A window's draw number is its place among the windows of all rows, in the order of the rows.
        return self._layout.spans(available, _draws(order) - self._firsts[order.rows])


def _draws(order: WorkOrder) -> np.ndarray:
    return order.first_draw + np.arange(len(order.rows))


class Framing(NamedTuple):
    """n frames take `n * shift + overhang` samples."""

    shift: int
    overhang: int

    @classmethod
    def of(cls, extractor: Extractor | Waveform) -> "Framing":
        if isinstance(extractor, Filterbank):
            return cls(extractor.shift_samples, extractor.overhang)
        return cls(round(frame_seconds(extractor) * extractor.sample_rate), 0)
