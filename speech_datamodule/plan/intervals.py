"""Works on many intervals of time at once. Each lies on a numbered line, such as a recording."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from speech_datamodule.plan.windows import places_in

STEPS_PER_SECOND = 10_000
# A line is 119 hours long, with its 0 in the middle.
_LINE_BITS = 32
_FARTHEST = 1 << _LINE_BITS - 1
_PAIRS_AT_ONCE = 1 << 20


class Intervals(NamedTuple):
    """The lines are laid end to end, so that one sort or search serves them all."""

    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, lines: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> "Intervals":
        """Takes seconds. An instant is given one step, so that it can overlap something."""
        first = _steps(starts)
        last = _steps(ends)
        np.maximum(last, first + 1, out=last)
        zeros = (lines.astype(np.int64) << _LINE_BITS) + _FARTHEST
        first += zeros
        last += zeros
        return cls(first, last)

    def take(self, places: np.ndarray) -> "Intervals":
        return Intervals(self.starts[places], self.ends[places])

    def order(self) -> np.ndarray:
        """Sorts by line and start. Of two that start together, the longer comes first."""
        return np.lexsort((-self.ends, self.starts))

    def are_on_line_of_previous(self) -> np.ndarray:
        return np.diff(self.starts >> _LINE_BITS, prepend=-1) == 0

    def count_overlapping(self, asked: "Intervals") -> np.ndarray:
        """Returns how many of these overlap each of the `asked` ones."""
        begun = np.searchsorted(np.sort(self.starts), asked.ends)
        return begun - np.searchsorted(np.sort(self.ends), asked.starts, side="right")

    def overlapping(self, asked: "Intervals") -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the pairs that overlap, some at a time and in order, as places in `asked` and in these."""
        order = self.order()
        first = np.searchsorted(np.maximum.accumulate(self.ends[order]), asked.starts, side="right")
        counts = np.maximum(np.searchsorted(self.starts[order], asked.ends) - first, 0)
        edges = np.flatnonzero(np.diff(np.cumsum(counts) // _PAIRS_AT_ONCE)) + 1
        for some in np.split(np.arange(len(counts)), edges):
            askers = some.repeat(counts[some])
            places = order[first[askers] + places_in(counts[some])]
            meets = self.ends[places] > asked.starts[askers]
            yield askers[meets], places[meets]


def _steps(seconds: np.ndarray) -> np.ndarray:
    return np.rint(seconds * STEPS_PER_SECOND).clip(1 - _FARTHEST, _FARTHEST - 2).astype(np.int64)
