"""Finds the position from which an epoch continues under new settings, for data.on_change=continue."""

from typing import Any

from speech_datamodule.errors import CheckpointError, DataError
from speech_datamodule.lightning.past import past_engine, places_of
from speech_datamodule.lightning.settings import ConfiguredDataModule, engine_of
from speech_datamodule.reporting import name_some
from speech_datamodule.resume.history import period_of
from speech_datamodule.sampling.schedule import Position


def position_to_continue_from(module: ConfiguredDataModule, state: dict[str, Any], changes: str) -> Position:
    engine, served = engine_of(module), state.get("served") or _counted_again(module, state, changes)
    if not served["entries"]:
        engine.store.tell(f"Epoch {served['epoch']} starts under the new settings: {changes}.")
        return Position(served["epoch"])
    engine.served_rows().require_same_manifests(served)
    left = engine.schedule().remainder(position := Position(served["epoch"], earlier=served))
    done = int(engine.served_rows().counts_of(served).clip(0).sum())
    draws, batches = (left.draw_count, left.batch_count) if left else (0, 0)
    engine.store.tell(
        f"Epoch {position.epoch} goes on under the new settings: {changes}. It has served {done:,} draws of these "
        f"sources, and {draws:,} are left, in {batches:,} batches."
    )
    new = engine.served_rows().replacements(served)
    if new:
        engine.store.tell(
            f"{name_some(new)} did not match any source that was removed, so the rest of the epoch serves all of it. "
            "If it has rows of a removed source, those that were served come again."
        )
    return position


def _counted_again(module: ConfiguredDataModule, state: dict[str, Any], changes: str) -> dict[str, Any]:
    """An earlier release did not save which rows were served, so its plan is made again from its settings."""
    try:
        past, differences = past_engine(type(module), period_of(state), state, [places_of(engine_of(module).settings)])
    except DataError as error:
        differences = str(error).rstrip(".")
    if differences:
        raise CheckpointError(
            f"Training cannot resume exactly, because {changes}. data.on_change=continue does not work here: this "
            "checkpoint is from an earlier release, so it needs the files that it was made with, and those cannot be "
            f"used ({differences}). Either resume once with the original files and settings and save a new checkpoint, "
            "or set data.on_change=new_epoch to start a new epoch."
        )
    return past.served_rows().to_state(past.schedule(), Position.from_state(state["place"]))
