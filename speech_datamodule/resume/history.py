"""Which batches each optimizer step took, and under which settings. It is what `replay` reads."""

import array
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.resume.counts import pack_counts, unpack_counts
from speech_datamodule.sampling.schedule import Position

# What was served before a change in the past is kept up to this size. Beyond it, `replay` counts it again.
_MOST_KEPT_CHARACTERS = 1 << 16


@dataclasses.dataclass
class Stretch:
    """Batches in a row of one epoch and one launch. `advances` has how far each moved the Trainer's `global_step`."""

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


class Taken(NamedTuple):
    """Of the stretch with this number, the batch with this number on every rank."""

    stretch: int
    batch: int


class History:
    """A period is a part of the run with one set of settings. The last one's are the checkpoint's own."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        saved = state or {"past_periods": [], "stretches": [], "next_step": 0}
        self.past_periods: list[dict[str, Any]] = list(saved["past_periods"])
        self.next_step: int = saved["next_step"]
        self._closed: list[dict[str, Any]] = list(saved["stretches"])
        self._open: Stretch | None = None

    def add(self, before: Position, after: Position, world_size: int, first_step: int, next_step: int) -> None:
        """A step of the Trainer went from one position to the other, and from one `global_step` to the other."""
        if before.epoch != after.epoch:
            before = dataclasses.replace(after, segments=())
        if first_step < self.next_step:
            # Another Trainer, whose steps are not ours.
            self.past_periods, self._closed, self._open = [], [], None
        stretch = self._open
        if not (stretch and first_step == self.next_step and _is_same_place(stretch.end, before)):
            self._closed += [stretch.to_state()] if stretch else []
            stretch = self._open = Stretch(len(self.past_periods), before, world_size, first_step, array.array("i"))
        if batches := after.steps - before.steps:
            stretch.advances.extend([0] * (batches - 1) + [next_step - first_step])
            self.next_step = next_step

    def to_state(self) -> dict[str, Any]:
        stretches = [*self._closed, *([self._open.to_state()] if self._open else [])]
        stretches = [stretch | {"start": _lightened(stretch["start"])} for stretch in stretches]
        return {"past_periods": list(self.past_periods), "stretches": stretches, "next_step": self.next_step}

    def stretches(self) -> list[Stretch]:
        return list(map(Stretch.from_state, self._closed))


def period_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """All of a DataModule's state that its batches can be made again from, given the assets."""
    return {name: state.get(name) for name in ("settings", "fingerprint", "excluded")}


def taken_at(stretches: list[Stretch], step: int) -> list[Taken]:
    """Empty if the step is not recorded. With several optimizers, one batch belongs to several steps."""
    for stretch, befores in zip(stretches, _steps_before(stretches), strict=True):
        for first in befores[(befores <= step) & (step < befores + stretch.advances)].tolist():
            found = (np.flatnonzero(befores == first).tolist() for befores in _steps_before(stretches))
            return [Taken(number, index) for number, indices in enumerate(found) for index in indices]
    return []


def _steps_before(stretches: list[Stretch]) -> Iterator[np.ndarray]:
    return (one.first_step + np.cumsum(one.advances, dtype=np.int64) - one.advances for one in stretches)


def _is_same_place(one: Position, other: Position) -> bool:
    return (one.epoch, one.segments) == (other.epoch, other.segments)


def _lightened(start: dict[str, Any]) -> dict[str, Any]:
    entries = (earlier := start.get("earlier", {})).get("entries")
    if not entries or sum(len(plane) for entry in entries for plane in entry["counts"]) <= _MOST_KEPT_CHARACTERS:
        return start
    return start | {"earlier": earlier | {"entries": None}}
