"""Records which batches each optimizer step took, and under which settings. `replay` reads this."""

import array
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.plan.schedule import Position
from speech_datamodule.state.served import pack_counts, unpack_counts

# The counts of rows served before a past change are kept up to this size. Beyond it, `replay` counts them again.
_MOST_KEPT_CHARACTERS = 1 << 16


@dataclasses.dataclass
class Stretch:
    """Consecutive batches of one epoch and one launch.

    `advances` says how far each moved the count of optimizer steps, which is a Trainer's `global_step`.
    """

    period: int
    start: Position
    world_size: int
    first_step: int
    advances: Any

    @property
    def end(self) -> Position:
        return self.start.after(len(self.advances), self.world_size)

    def to_state(self) -> dict[str, Any]:
        numbers = {"period": self.period, "world_size": self.world_size, "first_step": self.first_step}
        packed = {"batches": len(self.advances), "advances": pack_counts(np.array(self.advances))}
        return numbers | packed | {"start": self.start.to_state()}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Stretch":
        start, advances = Position.from_state(state["start"]), unpack_counts(state["advances"], state["batches"])
        return cls(state["period"], start, state["world_size"], state["first_step"], advances)


class BatchIndex(NamedTuple):
    """One batch on every rank, by the number of its stretch and its number within that stretch."""

    stretch: int
    batch: int


class History:
    """A period is a part of the run with one set of settings. The last period's settings are the checkpoint's own."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        saved = state or {"past_periods": [], "stretches": [], "next_step": 0}
        self.past_periods: list[dict[str, Any]] = list(saved["past_periods"])
        self.next_step: int = saved["next_step"]
        self._closed: list[dict[str, Any]] = list(saved["stretches"])
        self._open: Stretch | None = None
        # False after a state that has no count of a plain loop's steps, since replay would number later ones wrongly.
        self.knows_step = True

    def add(self, before: Position, after: Position, world_size: int, first_step: int, next_step: int) -> None:
        """Records a step that moved the position from `before` to `after`, and `global_step` on to `next_step`."""
        if before.epoch != after.epoch:
            before = dataclasses.replace(after, segments=())
        if first_step < self.next_step:
            # The step count went back, so this is another Trainer, and the old history no longer applies.
            self.past_periods, self._closed, self._open = [], [], None
        stretch = self._open
        if not (stretch and first_step == self.next_step and stretch.end.is_at_same_step(before)):
            self._closed += [stretch.to_state()] if stretch else []
            stretch = self._open = Stretch(len(self.past_periods), before, world_size, first_step, array.array("i"))
        if batches := after.steps - before.steps:
            stretch.advances.extend([0] * (batches - 1) + [next_step - first_step])
            self.next_step = next_step

    @property
    def is_empty(self) -> bool:
        return not (self._closed or self._open)

    def extended(self, start: Position, world_size: int, advances: np.ndarray) -> "History":
        """Returns a copy that has one more stretch."""
        longer = History(self.to_state())
        longer._closed.append(Stretch(len(self.past_periods), start, world_size, self.next_step, advances).to_state())
        longer.next_step += int(advances.sum())
        return longer

    def to_state(self) -> dict[str, Any]:
        stretches = [*self._closed, *([self._open.to_state()] if self._open else [])]
        stretches = [stretch | {"start": _without_large_counts(stretch["start"])} for stretch in stretches]
        return {"past_periods": list(self.past_periods), "stretches": stretches, "next_step": self.next_step}

    def stretches(self) -> list[Stretch]:
        return list(map(Stretch.from_state, self._closed))


def period_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the parts of a DataModule's state that, with the assets, are enough to make its batches again."""
    return {name: state[name] for name in ("settings", "fingerprint", "excluded")}


def taken_at(stretches: list[Stretch], step: int) -> list[BatchIndex]:
    """Returns a step's batches, or none if it is not recorded. With several optimizers, a batch has several steps."""
    for stretch, befores in zip(stretches, _steps_before(stretches), strict=True):
        for first in befores[(befores <= step) & (step < befores + stretch.advances)].tolist():
            found = (np.flatnonzero(befores == first).tolist() for befores in _steps_before(stretches))
            return [BatchIndex(number, index) for number, indices in enumerate(found) for index in indices]
    return []


def _steps_before(stretches: list[Stretch]) -> Iterator[np.ndarray]:
    return (one.first_step + np.cumsum(one.advances, dtype=np.int64) - one.advances for one in stretches)


def _without_large_counts(start: dict[str, Any]) -> dict[str, Any]:
    entries = (earlier := start.get("earlier", {})).get("entries")
    if not entries or sum(len(plane) for entry in entries for plane in entry["counts"]) <= _MOST_KEPT_CHARACTERS:
        return start
    return start | {"earlier": earlier | {"entries": None}}
