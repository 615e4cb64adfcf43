"""Finds, from a checkpoint's history, the work orders that every rank took at an optimizer step."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from speech_datamodule.loader.past import past_pipeline, places_of
from speech_datamodule.loader.record import REMOVED_PLAN
from speech_datamodule.pipeline.pipeline import Pipeline, PipelineConfig
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.schedule import Position
from speech_datamodule.state.checkpoint import rebuild
from speech_datamodule.state.history import History, period_of, taken_at
from speech_datamodule.util.errors import CheckpointError, DataError


class Seen(NamedTuple):
    """A batch that one rank saw."""

    rank: int
    order: WorkOrder
    pipeline: Pipeline


class Replay:
    """`given` are the user's settings. A step's own saved settings are used wherever they still find its data."""

    def __init__(self, cls: type[PipelineConfig], state: dict[str, Any], given: Mapping[str, Any]) -> None:
        history = History(state["history"])
        self._cls, self._state, self._given, self._next_step = cls, state, given, history.next_step
        self._stretches, self._periods = history.stretches(), [*history.past_periods, period_of(state)]
        self._pipeline = functools.cache(self._make_pipeline)

    def recorded_steps(self) -> range:
        return range(self._stretches[0].first_step, self._next_step) if self._stretches else range(0)

    def seen_at(self, step: int) -> list[Seen]:
        """Returns the step's batches, in order and then by rank."""
        seen = []
        for number, batch in taken_at(self._stretches, step):
            stretch = self._stretches[number]
            try:
                pipeline, size = self._pipeline(stretch.period), stretch.world_size
                orders = pipeline.schedule().rest(self._start(number), size).orders
            except DataError as error:
                cause = str(error).replace("from_checkpoint(", "replay(")
                raise CheckpointError(f"Step {step} cannot be replayed. {cause}") from error
            seen += [Seen(rank, orders[batch * size + rank], pipeline) for rank in range(size)]
        return seen

    def _start(self, number: int) -> Position:
        """Returns where the stretch began.

        Counts from before a change are recomputed if they were too large to keep.
        """
        start, present = self._stretches[number].start, self._state["place"].get("earlier")
        if not start.earlier or start.earlier["entries"] is not None:
            return start
        if _change(present) != _change(start.earlier):
            before = number
            while before >= 0 and _change(self._stretches[before].start.earlier) == _change(start.earlier):
                before -= 1
            if before < 0 or self._stretches[before].start.epoch != start.epoch:
                raise CheckpointError("Its epoch began before steps were recorded. Use a checkpoint from that epoch.")
            stretch = self._stretches[before]
            pipeline, end = self._pipeline(stretch.period), dataclasses.replace(stretch, start=self._start(before)).end
            present = pipeline.served_rows().to_state(pipeline.schedule(), end)
        return dataclasses.replace(start, earlier=start.earlier | {"entries": present["entries"]})

    def _make_pipeline(self, number: int) -> Pipeline:
        period, given = self._periods[number], self._given
        own = {name: value for name, value in given.items() if _is_users_own(period["settings"].get(name))}
        # It is not saved, and it changes the rounding.
        if "features_on_device" in given:
            own["features_on_device"] = given["features_on_device"]
        places = [
            places_of(self._cls, given),
            places_of(self._cls, self._state["settings"]) | places_of(self._cls, given),
        ]
        choices = [*(own | one for one in places), given]
        distinct = [one for place, one in enumerate(choices) if one not in choices[:place]]
        pipeline, changes = past_pipeline(self._cls, period, self._state, distinct)
        if changes == REMOVED_PLAN:
            raise CheckpointError(f"Its batches cannot be made again, because {changes}. Use release 36481c7.")
        if changes:
            raise CheckpointError(
                f"The data of that step has since changed: {changes}. Put the earlier files back, or give a copy of "
                "them as data.root."
            )
        return pipeline


def _change(earlier: Mapping[str, Any] | None) -> tuple[int, int] | None:
    return (earlier["epoch"], earlier["change"]) if earlier else None


def _is_users_own(described: Any) -> bool:
    """Whether a checkpoint cannot hold the setting."""
    try:
        rebuild(described, "")
    except CheckpointError:
        return True
    return False
