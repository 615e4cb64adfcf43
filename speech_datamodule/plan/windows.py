"""How many windows cover a length, and where each lies. The unit may be samples or frames."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowLayout:
    """Windows of `size` start every `hop`, until one reaches the end. A row of `size` or less is one window.

    The last window is moved back, to be as full as a start on the `grid` allows. With `shortest_last` it stays where
    it is instead. If it would be shorter than that, it takes the end of the one before it, so no more is repeated.
    """

    size: int
    hop: int
    grid: int = 1
    shortest_last: int | None = None

    def counts(self, lengths: np.ndarray) -> np.ndarray:
        return 1 + -(-np.maximum(lengths - self.size, 0) // self.hop)

    def spans(self, lengths: Any, places: Any) -> tuple[Any, Any]:
        """Returns the start and the size of window number `place` in a row of that length, for numbers or arrays."""
        starts = places * self.hop
        if self.shortest_last is None:
            spare = np.maximum(lengths - self.size, 0)
            starts = np.minimum(starts, spare + -spare % self.grid)
            return starts, np.minimum(self.size, lengths - starts)
        last = self.counts(lengths) - 1
        taken = np.maximum(self.shortest_last - (lengths - last * self.hop), 0) * (last > 0)
        ends = np.minimum(starts + self.size, lengths) - taken * (places == last - 1)
        starts = starts - taken * (places == last)
        return starts, ends - starts


@dataclasses.dataclass(frozen=True, kw_only=True)
class MovingLayout:
    """A row has the whole number of windows of `size` that is nearest to its length. All are full, and evenly spaced.

    A phase from 0 to 1 moves a row's windows together, so they cover nearly all of it wherever they are.
    """

    size: int

    def counts(self, lengths: Any) -> Any:
        return (2 * lengths + self.size) // (2 * self.size) + (2 * lengths < self.size)

    def spans(self, lengths: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the starts and the sizes at the middle phase."""
        sizes = np.minimum(lengths, self.size)
        return np.rint(self._start(lengths, places, 0.5)).clip(0, lengths - sizes).astype(np.int64), sizes

    def shift(self, length: int, place: int, phase: float) -> int:
        """Returns how much later one window starts at this phase than at the middle one."""
        latest = max(length - self.size, 0)
        moved, middle = (min(max(round(self._start(length, place, one)), 0), latest) for one in (phase, 0.5))
        return moved - middle

    def _start(self, lengths: Any, places: Any, phase: float) -> Any:
        return (places + phase) * lengths / self.counts(lengths) - self.size / 2


def places_in(counts: np.ndarray) -> np.ndarray:
    """Returns 0, 1, 2 and so on up to each count in turn."""
    return np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)
