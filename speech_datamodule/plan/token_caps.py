"""Caps that count target tokens. Rows are batched in classes of similar target length, each with its own caps.

Partners that are padded apart from their rows have classes in the same way.
"""

import bisect
import itertools
import math
from typing import NamedTuple

import numpy as np

from speech_datamodule.plan.batching import Caps
from speech_datamodule.plan.slots import Slots, longest_first

# The largest ratio of a class's longest target to its shortest. A class's batches are sized for its longest.
_WIDEST_RATIO = 1.15
# The lengths of rows and of partners get about equally many classes, and each pair of those needs a few batches.
_BATCHES_FOR_A_CLASS = 4
_MOST_PARTNER_CLASSES = 24


class Run(NamedTuple):
    """Slots that are cut into batches together: their bounds on length, longest first, and their caps."""

    bounds: np.ndarray
    caps: Caps


def token_classes(lengths: np.ndarray, tokens: np.ndarray, rows: np.ndarray, caps: Caps) -> np.ndarray:
    """Returns, for each of the `rows`, the longest target in its class. Other rows get 0."""
    rows = rows[longest_first(tokens[rows])]
    negated, classes, start, shortest = -tokens[rows], np.zeros(len(tokens), np.int64), 0, int(lengths[rows].min())
    while start < len(rows):
        own = caps.for_targets(longest := -int(negated[start]))
        stop = int(np.searchsorted(negated, -longest / _WIDEST_RATIO, "right"))
        # A class of less than a batch would only add a small one.
        stop = max(stop, start + own.rows_within(int(lengths[rows[start:stop]].max())))
        if own.rows_within(shortest) == caps.rows_within(shortest) and own.cost == caps.cost:
            stop = len(rows)
        classes[rows[start:stop]], start = longest, min(stop, len(rows))
    return classes


def by_class_then_length(lengths: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns keys to sort the rows by, so that a slot takes rows of similar class and length."""
    distinct, ranks = np.unique(lengths, return_inverse=True)
    return classes * len(distinct) + ranks


def partner_classes(lengths: np.ndarray, partners: np.ndarray, rows: np.ndarray, cap: float) -> np.ndarray:
    """Returns, for each of the `rows`, the longest partner in its class. More batches allow more classes."""
    batches = (lengths[rows].sum(dtype=float) + partners[rows].sum(dtype=float)) / cap
    count = min(max(math.isqrt(int(batches / _BATCHES_FOR_A_CLASS)), 1), _MOST_PARTNER_CLASSES)
    in_order = np.sort(partners[rows])
    longest = np.unique(in_order[np.arange(1, count + 1) * len(rows) // count - 1])
    return longest[np.searchsorted(longest, partners).clip(max=len(longest) - 1)]


def runs_by_class(
    slots: Slots, lengths: np.ndarray, classes: np.ndarray | None, partners: np.ndarray | None, caps: Caps
) -> tuple[list[Run], np.ndarray]:
    """Returns a run for each class, and the order of the slots in those runs."""
    bounds = slots.highest(lengths)
    nothing = np.broadcast_to(0, len(bounds))
    targets = nothing if classes is None else slots.highest(classes)
    beside = nothing if partners is None else slots.highest(partners)
    order = np.lexsort((-bounds, -targets) if partners is None else (-bounds, -targets, -beside))
    bounds = bounds[order] + beside[order]
    targets = targets[order]
    edges = [0, *(np.flatnonzero(np.diff(targets) | np.diff(beside[order])) + 1).tolist(), len(order)]
    runs = [Run(bounds[a:b], caps.for_targets(int(targets[a]))) for a, b in itertools.pairwise(edges)]
    return runs, order


def sizes_in_order(lengths: np.ndarray, tokens: np.ndarray, caps: Caps) -> np.ndarray:
    """Returns the sizes of the fewest batches that take the rows in order. The rows must be longest first."""

    def size_from(start: int) -> int:
        longest = int(lengths[start])
        most = caps.for_targets(int(tokens[start])).rows_within(longest)
        targets = np.maximum.accumulate(tokens[start : start + most])

        def is_over(last: int) -> bool:
            return last >= caps.for_targets(int(targets[last])).rows_within(longest)

        return bisect.bisect_left(range(len(targets)), True, key=is_over)

    edges = [0]
    while edges[-1] < len(lengths):
        edges.append(edges[-1] + size_from(edges[-1]))
    return np.diff(edges)
