"""Work orders, and lazy sequences of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar, overload

import numpy as np

Item = TypeVar("Item")

# After each change of settings within an epoch, draws are numbered from this much further on, so that none repeats.
DRAWS_PER_CHANGE = 1 << 40


class WorkOrder(NamedTuple):
    """All that a worker needs to build one batch. The rows' draw numbers count on from `first_draw`."""

    rows: np.ndarray
    epoch: int
    first_draw: int

    def part(self, start: int, stop: int) -> "WorkOrder":
        return WorkOrder(self.rows[start:stop], self.epoch, self.first_draw + start)


class Lazy(Sequence[Item], Generic[Item]):
    """A sequence whose items are computed when asked for. Its slices are lazy too."""

    def __init__(self, indices: range, item_at: Callable[[int], Item]) -> None:
        self._indices, self._item_at = indices, item_at

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Item]:
        return map(self._item_at, self._indices)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> "Lazy[Item]": ...
    def __getitem__(self, index: int | slice) -> "Item | Lazy[Item]":
        if isinstance(index, slice):
            return Lazy(self._indices[index], self._item_at)
        return self._item_at(self._indices[index])


def joined(first: Sequence[Item], second: Sequence[Item]) -> Sequence[Item]:
    boundary = len(first)
    return Lazy(range(boundary + len(second)), lambda k: first[k] if k < boundary else second[k - boundary])


def cut(
    rows: np.ndarray, sizes: np.ndarray, epoch: int, order: np.ndarray | None = None, first_draw: int = 0
) -> Sequence[WorkOrder]:
    """Cuts `rows` into consecutive batches of these sizes, served in `order`.

    A draw's number is its place in `rows`.
    """
    edges = np.concatenate([[0], np.cumsum(sizes)])

    def batch_at(place: int) -> WorkOrder:
        index = place if order is None else order[place]
        start = int(edges[index])
        return WorkOrder(rows[start : edges[index + 1]].astype(np.int64, copy=False), epoch, first_draw + start)

    return Lazy(range(len(sizes if order is None else order)), batch_at)


def with_only(orders: Sequence[WorkOrder], is_wanted: np.ndarray) -> Sequence[WorkOrder]:
    """Cuts each order down to the part from its first wanted draw to its last, and leaves out those with none."""
    if is_wanted.all():
        return orders

    def spans() -> Iterator[tuple[int, int, int]]:
        for index, order in enumerate(orders):
            places = np.flatnonzero(is_wanted[order.first_draw : order.first_draw + len(order.rows)])
            if len(places):
                yield index, places[0], places[-1] + 1

    kept = np.fromiter(spans(), np.dtype((np.int64, 3)))

    def part_at(place: int) -> WorkOrder:
        index, start, stop = kept[place].tolist()
        return orders[index].part(start, stop)

    return Lazy(range(len(kept)), part_at)


class Batches(Protocol):
    """Training batches, before they are dealt to ranks."""

    batch_count: int
    draw_count: int

    def epoch(self, epoch: int, world_size: int = 1) -> Sequence[WorkOrder]:
        """The number of ranks may change the order of the batches, and never their number of steps."""


class Plan(Batches, Protocol):
    """The batches of every epoch. All epochs have `batch_count` batches, and at most `draw_count` draws."""

    def single_draws(self, epoch: int, count: int) -> Sequence[WorkOrder]:
        """Returns `count` of the epoch's draws, one in each batch, for when the ranks cannot share all evenly."""

    def remainder(self, epoch: int, served: np.ndarray, change: int) -> Batches | None:
        """Returns the rest of the epoch, given how often each row has been `served`, or None if nothing is left.

        `change` counts the changes of settings in this epoch, from 1. A row that was carried over from an earlier epoch
        has a count of -1.
        """

    def costliest(self, epochs: int) -> Sequence[WorkOrder]:
        """Returns the few batches, from that many epochs, that may need the most memory."""
