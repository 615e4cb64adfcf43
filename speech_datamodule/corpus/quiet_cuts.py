"""Moves the end of each window back to a pause, so that no word is cut."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from speech_datamodule.corpus.derived import READING_THREADS
from speech_datamodule.corpus.from_files import Derived, cached_from_files
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.plan.windows import WindowLayout
from speech_datamodule.storage.clips import Clip
from speech_datamodule.storage.known_files import Sighting, recording
from speech_datamodule.storage.sources import as_float
from speech_datamodule.util.cache import Cache, checksum
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import log, progress

# Raise it if `quietest` changes, so that cached cuts are found again.
_VERSION = 2
_HOP_SECONDS = 0.01
# Below the first are an offset, hum and rumble. Each band has its own noise floor, so that an s shows above a drone,
# and a vowel above a hiss.
_BAND_EDGES_HZ = (120, 500, 1500, 3500, 8000)
_FLOOR_QUANTILE = 0.03
# Anything this far below the loudest frame is silent. A room is louder, so a splice beats a pause in a sentence.
_RANGE_DB = 90
# A point is as loud as what lies this far around it. The wide reach prefers a long pause, and the others find a short
# one's middle.
_REACHES_SECONDS = (0.05, 0.15, 0.4)
# Of points that are about as quiet, the latest makes the fullest window.
_TOLERANCE_DB = 0.25


@dataclasses.dataclass(frozen=True)
class QuietLayout:
    """A layout of the very rows that `quiet_layout` was given. `ends` has all their windows', one row after another."""

    window_counts: np.ndarray
    ends: np.ndarray
    overlap: int

    def counts(self, lengths: np.ndarray) -> np.ndarray:
        return self.window_counts

    def spans(self, lengths: Any, places: Any) -> tuple[Any, Any]:
        starts = np.where(places == 0, 0, np.roll(self.ends, 1) - self.overlap)
        return starts, self.ends - starts


def quiet_layout(
    rows: SpeechRows, long: np.ndarray, lengths: np.ndarray, fixed: WindowLayout, search: int, grid: int, cache: Cache
) -> QuietLayout:
    """Each of `fixed`'s cuts may move back by `search`. That and the `long` rows' lengths count `grid` samples."""
    rate = rows.extractor.sample_rate
    margin = round(max(_REACHES_SECONDS) * rate)

    def ends_of(row: int) -> tuple[list[int], bool, list[Sighting]]:
        length = int(lengths[np.searchsorted(long, row)])
        ends: list[int] = []

        def listen(clip: Clip) -> bool:
            def choose(first: int, last: int) -> int:
                start = max(first * grid - margin, 0)
                samples = clip.part(start, min(last * grid + margin, clip.length) - start)
                found = start + quietest(samples, rate, first * grid - start, last * grid - start)
                return round(found / grid)

            _add_ends(ends, length, fixed, search, choose)
            return True

        is_read = False
        with recording(of_content=True) as sightings, contextlib.suppress(RowError):
            is_read = rows.use(row, listen)
        # The rest of a bad row is cut at fixed times. Its windows fail when they are read.
        _add_ends(ends, length, fixed, search, lambda first, last: last)
        return [*ends, length], is_read, sightings

    def find(some: np.ndarray) -> Derived:
        derived = Derived([], [], [])
        results = progress(map_in_order(ends_of, some.tolist(), READING_THREADS), "Finding pauses", total=len(some))
        for row, (ends, is_read, sightings) in zip(some.tolist(), results, strict=True):
            derived.value.append(ends)
            derived.sightings += sightings
            if not is_read:
                derived.failed.append(row)
        if derived.failed:
            log.warning(
                "%d row(s), such as %s, could not be searched for pauses to their end, and are cut at fixed times.",
                len(derived.failed),
                rows.location(derived.failed[0]),
            )
        return derived

    key = [_VERSION, rate, grid, search, dataclasses.astuple(fixed), checksum(lengths)]
    found = cached_from_files(cache, "pauses", key, rows.corpus, rows.locators, long, find, of_content=True)
    return QuietLayout(np.array(list(map(len, found))), np.concatenate(found), fixed.size - fixed.hop)


def _add_ends(
    ends: list[int], length: int, fixed: WindowLayout, search: int, choose: Callable[[int, int], int]
) -> None:
    """Goes on from the ends that are there, until the rest fits one window. Each cut depends on the one before."""
    overlap = fixed.size - fixed.hop
    while True:
        start = ends[-1] - overlap if ends else 0
        if length - start <= fixed.size:
            return
        last = min(start + fixed.size, length - (fixed.shortest_last or 0) + overlap)
        first = start + fixed.size - search
        ends.append(choose(first, last) if first < last else last)


def quietest(samples: np.ndarray, rate: int, first: int, last: int) -> int:
    """Returns the best place for a cut, from sample `first` to `last`. The samples around those are heard too."""
    hop = max(round(_HOP_SECONDS * rate), 1)
    if len(samples) < 2 * hop:
        return last
    levels = _levels(samples, rate, hop)
    loudness = np.zeros(len(levels))
    for reach in _REACHES_SECONDS:
        size = round(reach / _HOP_SECONDS)
        weights = size + 1 - abs(np.arange(-size, size + 1))
        loudness += np.convolve(np.pad(levels, size, mode="edge"), weights, "valid") / weights.sum()
    # Frame n is centred on the end of hop n.
    places = np.append(np.arange(last, first, -hop)[::-1], last)
    loudness = loudness[np.clip(places // hop - 1, 0, len(levels) - 1)] / len(_REACHES_SECONDS)
    return int(places[np.flatnonzero(loudness <= loudness.min() + _TOLERANCE_DB)[-1]])


def _levels(samples: np.ndarray, rate: int, hop: int) -> np.ndarray:
    """Returns each frame's decibels above the noise, as whole numbers, so that a CPU's rounding moves no cut."""
    frames = np.lib.stride_tricks.sliding_window_view(as_float(samples).astype(np.float64), 2 * hop)[::hop]
    frames = (frames - frames.mean(axis=1, keepdims=True)) * np.hanning(2 * hop)
    spectrum = np.fft.rfft(frames)
    power = spectrum.real**2 + spectrum.imag**2
    edges = np.searchsorted(np.fft.rfftfreq(2 * hop, 1 / rate), _BAND_EDGES_HZ)
    bands = np.stack([band.sum(axis=1) for band in np.split(power, edges, axis=1)[1:-1]], axis=1)
    silence = max(bands.max() * 10 ** (-_RANGE_DB / 10), 1e-12)
    floors = np.maximum(np.quantile(bands, _FLOOR_QUANTILE, axis=0), silence)
    return np.rint(10 * np.log10(np.maximum(bands / floors, 1).mean(axis=1))).astype(np.int64)
