"""Chooses which frames of an utterance each draw takes."""

import dataclasses
from typing import NamedTuple, Protocol

import numpy as np

from speech_datamodule.corpus.lengths import frame_seconds
from speech_datamodule.features.contracts import Extractor, Waveform
from speech_datamodule.features.filterbank import Filterbank
from speech_datamodule.plan.chunks import Chunks
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.util.rng import below, uniform

# A length that asks for the whole utterance.
WHOLE = 2**40


class CropRequests(NamedTuple):
    """Each draw's length and start. The start is a fraction of the spare frames, or else a fixed frame."""

    lengths: np.ndarray
    fractions: np.ndarray
    frames: np.ndarray

    def within(self, available: np.ndarray | int, which: slice | int = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Returns the starts and lengths, in utterances that have `available` frames."""
        lengths = np.minimum(self.lengths[which], available)
        room = available - lengths
        return np.minimum((self.fractions[which] * (room + 1)).astype(np.int64) + self.frames[which], room), lengths


class Spans(Protocol):
    def requests(self, order: WorkOrder) -> CropRequests: ...


@dataclasses.dataclass(frozen=True)
class RandomSpans:
    options: Chunks
    stride: int
    seed: int

    def requests(self, order: WorkOrder) -> CropRequests:
        draws = order.first_draw + np.arange(len(order.rows))
        choices = self.options.max_frames - self.options.min_frames + 1
        keys = draws // self.stride if self.options.same_length else draws
        lengths = self.options.min_frames + below(choices, keys, seed=self.seed, epoch=order.epoch, purpose="length")
        return CropRequests(
            lengths, uniform(draws, seed=self.seed, epoch=order.epoch, purpose="start"), np.zeros_like(draws)
        )


class WindowSpans:
    """Whole utterances for evaluation, or windows that cover them. The last one is moved back to end with the row."""

    def __init__(self, options: Chunks, frames: np.ndarray, excluded: np.ndarray | None) -> None:
        self._size = options.window_frames or WHOLE
        self._shift = options.window_shift or self._size
        self.counts = 1 + -(-np.maximum(frames - self._size, 0) // self._shift)
        if excluded is not None:
            self.counts[excluded] = 0
        self._firsts = np.cumsum(self.counts) - self.counts

    def requests(self, order: WorkOrder) -> CropRequests:
        count = len(order.rows)
        # A window's draw number is its place among the windows of all rows, in the order of the rows.
        places = (
            order.first_draw + np.arange(count) - self._firsts[order.rows]
            if self._size < WHOLE
            else np.zeros(count, int)
        )
        return CropRequests(np.full(count, self._size), np.zeros(count), places * self._shift)


class Framing(NamedTuple):
    """n frames take `n * shift + overhang` samples."""

    shift: int
    overhang: int

    @classmethod
    def of(cls, extractor: Extractor | Waveform) -> "Framing":
        if isinstance(extractor, Filterbank):
            return cls(extractor.shift_samples, extractor.overhang)
        return cls(round(frame_seconds(extractor) * extractor.sample_rate), 0)
