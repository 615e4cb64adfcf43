"""Finds the rows of one manifest that have all the audio of a row of another, be that one file or several clips."""

import functools
from typing import NamedTuple

import numpy as np

from speech_datamodule.corpus.same_audio import Side, matches, rows_also_in
from speech_datamodule.table.facts import MANIFEST_ROW


class _Alone(NamedTuple):
    """For each row of a side: the manifest's row that it belongs to, and whether it is all of that row's audio."""

    side: Side
    owners: np.ndarray
    is_alone: np.ndarray


class Sides:
    """A manifest's `audio` column, and its `clip_table` if it has one. A row with clips is known by those alone."""

    def __init__(self, main: Side, clips: Side | None) -> None:
        self.main = main
        self.clips = clips
        self.owners = clips.table.columns[MANIFEST_ROW].to_numpy() if clips else np.zeros(0, dtype=np.int64)

    @property
    def has_audio(self) -> bool:
        return self.main.table.has_audio or self.clips is not None

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Each row's number of clips."""
        return np.bincount(self.owners, minlength=len(self.main.table))

    def alone(self) -> list[_Alone]:
        found = []
        if self.main.table.has_audio:
            found.append(_Alone(self.main, np.arange(len(self.counts)), self.counts == 0))
        if self.clips:
            found.append(_Alone(self.clips, self.owners, self.counts[self.owners] == 1))
        return found


def rows_with_same_audio(sides: Sides, others: Sides, other_rows: np.ndarray) -> np.ndarray:
    """Returns the rows of `sides` whose clips are those of one of `other_rows`, in any order."""
    if not (sides.clips or others.clips):
        return rows_also_in(sides.main, others.main, other_rows)
    is_wanted = np.zeros(len(others.counts), dtype=bool)
    is_wanted[other_rows] = True
    found = [_rows_of_several(sides, others, is_wanted)]
    for other in others.alone():
        wanted = np.flatnonzero(other.is_alone & is_wanted[other.owners])
        for own in sides.alone():
            rows = rows_also_in(own.side, other.side, wanted)
            found.append(own.owners[rows[own.is_alone[rows]]])
    return np.unique(np.concatenate(found))


def _rows_of_several(sides: Sides, others: Sides, is_wanted: np.ndarray) -> np.ndarray:
    """Clips that are the same get one label. Rows are compared by their sets of labels, and never in pairs."""
    none = np.zeros(0, dtype=np.int64)
    wanted = np.flatnonzero((is_wanted & (others.counts > 1))[others.owners])
    if not (sides.clips and others.clips and len(wanted)):
        return none
    clips, twins = matches(sides.clips, others.clips, wanted)
    owners = sides.owners[clips]
    is_possible = (np.bincount(owners, minlength=len(sides.counts)) == sides.counts) & (sides.counts > 1)
    if not is_possible.any():
        return none

    labels = _labels(others.clips, wanted)
    some = is_possible[owners]
    rows, keys = _keys_of_sets(owners[some], labels[twins[some]])
    _, other_keys = _keys_of_sets(others.owners[wanted], labels[wanted])
    return rows[np.isin(keys, other_keys)]


def _labels(side: Side, wanted: np.ndarray) -> np.ndarray:
    """Returns the first of the wanted clips that is the same as each clip, directly or through others."""
    labels = np.arange(len(side.table))
    clips, twins = matches(side, side, wanted)
    labels[clips] = twins
    while (labels != labels[labels]).any():
        labels = labels[labels]
    return labels


def _keys_of_sets(owners: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct owners, and for each the sum of a random number for each of its distinct labels."""
    owners, labels = np.unique([owners, labels], axis=1)
    numbers = np.random.default_rng(0).bit_generator.random_raw(labels.max() + 1)
    rows, firsts = np.unique(owners, return_index=True)
    return rows, np.add.reduceat(numbers[labels], firsts)
