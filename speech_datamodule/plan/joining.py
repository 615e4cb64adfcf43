"""Joins consecutive segments into as few windows as hold them, with cuts that change from epoch to epoch.

The number of windows is the same in every epoch, and each has one segment that it always holds. The plan draws that.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from speech_datamodule.plan.intervals import Intervals
from speech_datamodule.util.rng import below

# The epochs take this many sets of cuts in turn. A segment has a bit for each.
CUT_SETS = 16
EVERY_SET = (1 << CUT_SETS) - 1


class Limits(NamedTuple):
    """What a window may hold. Times are in the steps of `Intervals`."""

    length: int
    # Each segment's tokens, and the most that a window which starts with it may have.
    tokens: np.ndarray
    most_tokens: np.ndarray
    # Segments that overlap by no more than this can be cut apart cleanly.
    tolerance: int


def cuts_between(segments: Intervals, is_break: np.ndarray, limits: Limits, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Takes segments in order, each of which fits a window. No window runs on into one that `is_break`.

    Returns in which sets of cuts each segment starts a window, and whether it stands for its window.
    """
    latest = np.maximum.accumulate(segments.ends)
    totals = np.append(0, np.cumsum(limits.tokens))
    firsts = _unit_firsts(segments, latest, totals, is_break, limits)
    stops = np.append(firsts[1:], len(latest))
    run_firsts = np.flatnonzero(is_break[firsts])
    run_stops = np.append(run_firsts[1:], len(firsts))
    # The first unit that does not fit in a window which starts with each.
    reach = np.searchsorted(latest[stops - 1], segments.starts[firsts] + limits.length, side="right")
    by_tokens = np.searchsorted(totals[stops], totals[firsts] + limits.most_tokens[firsts], side="right")
    reach = np.minimum(np.minimum(reach, by_tokens), run_stops.repeat(run_stops - run_firsts))

    forwards = _Runs(reach, run_firsts, run_stops)
    backwards = forwards.mirrored()
    latest_cuts = forwards.fullest()
    mirrored_latest = backwards.fullest()
    cuts = np.zeros(len(latest), np.uint16)
    for number in range(CUT_SETS):
        # A walk uses up the spare room early. So every other one starts from the end, and most cuts move each epoch.
        if number % 2:
            chosen = forwards.drawn(backwards.unmirrored(mirrored_latest), seed, number)
        else:
            chosen = backwards.unmirrored(backwards.drawn(forwards.unmirrored(latest_cuts), seed, number))
        cuts[firsts[chosen]] |= 1 << number
    is_drawn = np.zeros(len(latest), bool)
    is_drawn[firsts[latest_cuts]] = True
    return cuts, is_drawn


def _unit_firsts(
    segments: Intervals, latest: np.ndarray, totals: np.ndarray, is_break: np.ndarray, limits: Limits
) -> np.ndarray:
    """Returns the segments that a window may start with. Overlapping ones stay together, if they fit in a window."""
    before = np.append(0, latest[:-1])
    may_start = is_break | (segments.starts >= before - limits.tolerance)
    # Next best is a cut that keeps each segment with those that lie inside it.
    for is_next_best in (segments.ends > before, np.True_):
        firsts = np.flatnonzero(may_start)
        stops = np.append(firsts[1:], len(latest))
        is_too_large = latest[stops - 1] - segments.starts[firsts] > limits.length
        is_too_large |= totals[stops] - totals[firsts] > limits.most_tokens[firsts]
        may_start |= is_too_large.repeat(stops - firsts) & is_next_best
    return np.flatnonzero(may_start)


class _Runs(NamedTuple):
    """Units in runs. A set of cuts is the first unit of each window, in order."""

    reach: np.ndarray
    firsts: np.ndarray
    stops: np.ndarray

    def mirrored(self) -> "_Runs":
        size = len(self.reach)
        earliest = np.searchsorted(self.reach, np.arange(size, 0, -1))
        return _Runs(size - earliest, size - self.stops[::-1], size - self.firsts[::-1])

    def unmirrored(self, cuts: np.ndarray) -> np.ndarray:
        """Returns the same windows as they are seen from the other end."""
        return np.append(0, len(self.reach) - cuts[:0:-1])

    def fullest(self) -> np.ndarray:
        """Fills each window in turn. That takes the fewest, and each starts as late as it can."""
        return np.sort(np.concatenate(list(self._walk())))

    def _walk(self) -> Iterator[np.ndarray]:
        cuts = self.firsts
        stops = self.stops
        while len(cuts):
            yield cuts
            cuts = self.reach[cuts]
            goes_on = cuts < stops
            cuts = cuts[goes_on]
            stops = stops[goes_on]

    def drawn(self, earliest: np.ndarray, seed: int, number: int) -> np.ndarray:
        """Takes the earliest start of each window that leaves room for the rest, and chooses one from there on."""
        cuts = earliest.copy()
        windows = np.searchsorted(earliest, self.firsts)
        stops = np.append(windows[1:], len(earliest))
        while True:
            goes_on = windows + 1 < stops
            windows = windows[goes_on] + 1
            stops = stops[goes_on]
            if not len(windows):
                return cuts
            choices = self.reach[cuts[windows - 1]] - earliest[windows] + 1
            cuts[windows] += below(choices, windows, seed=seed, epoch=number, purpose="cuts")
