"""Rebuilds a DataModule as it was in an earlier part of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from speech_datamodule.lightning.datamodules.settings import ConfiguredDataModule, engine_of, is_defined_in_package
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.plan.schedule import Position
from speech_datamodule.state import checkpoint
from speech_datamodule.state.history import period_of
from speech_datamodule.state.served import unpack_counts
from speech_datamodule.util.errors import CheckpointError, DataError
from speech_datamodule.util.reporting import name_some

# These say where the data is and how to reach it. They may differ today, and change no batch.
_PLACES = ("root", "audio_root", "cache_dir", "remote", "allow_commands")


def places_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in _PLACES if name in settings}


def past_engine(
    cls: type, period: Mapping[str, Any], state: Mapping[str, Any], choices: Sequence[Mapping[str, Any]]
) -> tuple[Engine, str]:
    """Returns the engine of an earlier period, and a description of how its data differs from that period's.

    It takes the first of the `choices` of overrides that gives the same data, and the description is then empty. If
    none does, it takes the first that works at all.
    """
    ours = next(parent for parent in cls.__mro__ if is_defined_in_package(parent))
    found, errors = list[tuple[Engine, str]](), list[DataError]()
    for overrides in choices:
        try:
            found.append(_rebuilt(ours, period, state, overrides))
        except DataError as error:
            errors.append(error)
            continue
        if not found[-1][1]:
            return found[-1]
    if not found:
        raise errors[0]
    return found[0]


def _rebuilt(
    cls: type[ConfiguredDataModule], period: Mapping[str, Any], state: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[Engine, str]:
    header = {name: state[name] for name in (checkpoint.FORMAT_KEY, "kind")}
    unused = dict.fromkeys(("val", "test", "predict"))
    module = cls._from_settings(header | {"settings": period["settings"]}, {**overrides, **unused})
    engine = module._engine
    # This silences it, since its messages were logged when that period ran.
    engine.store.rank = lambda: -1
    engine.store.restore(state)
    if period["excluded"]:
        corpus, size = engine.reader.training_corpus(), sum(one["rows"] for one in period["fingerprint"]["data"])
        is_excluded = np.zeros(len(corpus), dtype=bool)
        is_excluded[:size] = unpack_counts(period["excluded"], size)[: len(corpus)]
        engine.speech.left_out.fix(corpus, is_excluded)
    return engine, module._record.changes_since(period["fingerprint"])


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
