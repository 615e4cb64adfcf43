"""Rebuilds a pipeline as it was in an earlier part of a run, and continues an epoch under new settings."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from speech_datamodule.config.settings import Config, Mark
from speech_datamodule.loader.record import Record
from speech_datamodule.pipeline.pipeline import Pipeline, PipelineConfig
from speech_datamodule.plan.schedule import Position
from speech_datamodule.state import checkpoint
from speech_datamodule.state.history import period_of
from speech_datamodule.state.served import unpack_counts
from speech_datamodule.util.errors import CheckpointError, DataError
from speech_datamodule.util.reporting import name_some


def saved_arguments(cls: type[Config], state: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that a checkpoint's DataModule was made with, apart from those that are replaced."""
    checkpoint.require_kind(state, cls.kind)
    saved = {name: value for name, value in state["settings"].items() if name not in overrides}
    arguments = {name: checkpoint.rebuild(value, name) for name, value in saved.items()}
    if state["has_default_cap"] and "batching" in arguments:
        # As in a config, where a cap that is spelled out at its default does not count as the user's choice.
        arguments["batching"] = dataclasses.asdict(arguments["batching"])
    return arguments | dict(overrides)


def places_of(cls: type[Config], settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in cls.names(Mark.PLACE) if name in settings}


def past_pipeline(
    cls: type[PipelineConfig], period: Mapping[str, Any], state: Mapping[str, Any], choices: Sequence[Mapping[str, Any]]
) -> tuple[Pipeline, str]:
    """Returns the pipeline of an earlier period, and a description of how its data differs from that period's.

    It takes the first of the `choices` of overrides that gives the same data, and the description is then empty. If
    none does, it takes the first that works at all.
    """
    found, errors = list[tuple[Pipeline, str]](), list[DataError]()
    # Evaluation's spans can end the windows of data.long_form. Otherwise those sets need not be there.
    without_evaluation = [{**overrides, "val": None, "test": None} for overrides in choices]
    has_windows = "joined" in period["fingerprint"]["plan"]
    for overrides in [*without_evaluation, *(choices if has_windows else ())]:
        try:
            found.append(_rebuilt(cls, period, state, overrides))
        except DataError as error:
            errors.append(error)
            continue
        if not found[-1][1]:
            return found[-1]
    if not found:
        raise errors[0]
    return found[0]


def _rebuilt(
    cls: type[PipelineConfig], period: Mapping[str, Any], state: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[Pipeline, str]:
    pipeline = cls(**saved_arguments(cls, {**state, **period}, {**overrides, "predict": None})).make_pipeline()
    record = Record(pipeline)
    # Its messages were logged when that period ran.
    pipeline.notices.silence()
    pipeline.assets.restore(state)
    if period["excluded"]:
        corpus = pipeline.reader.training_corpus().uncut
        size = sum(one["rows"] for one in period["fingerprint"]["data"])
        is_excluded = np.zeros(len(corpus), dtype=bool)
        is_excluded[:size] = unpack_counts(period["excluded"], size)[: len(corpus)]
        pipeline.speech.left_out.fix(corpus, is_excluded)
    return pipeline, record.changes_since(period["fingerprint"])


def position_to_continue_from(pipeline: Pipeline, state: dict[str, Any], changes: str) -> Position:
    served = state["served"] or _counted_again(pipeline, state, changes)
    if not served["entries"]:
        pipeline.notices.tell(f"Epoch {served['epoch']} starts under the new settings: {changes}.")
        return Position(served["epoch"])
    pipeline.served_rows().require_same_manifests(served)
    left = pipeline.schedule().remainder(position := Position(served["epoch"], earlier=served))
    done = int(pipeline.served_rows().counts_of(served).clip(0).sum())
    draws, batches = (left.draw_count, left.batch_count) if left else (0, 0)
    pipeline.notices.tell(
        f"Epoch {position.epoch} goes on under the new settings: {changes}. It has served {done:,} draws of these "
        f"sources, and {draws:,} are left, in {batches:,} batches."
    )
    new = pipeline.served_rows().replacements(served)
    if new:
        pipeline.notices.tell(
            f"{name_some(new)} did not match any source that was removed, so the rest of the epoch serves all of it. "
            "If it has rows of a removed source, those that were served come again."
        )
    return position


def _counted_again(pipeline: Pipeline, state: dict[str, Any], changes: str) -> dict[str, Any]:
    """An earlier release did not save which rows were served, so its plan is made again from its settings."""
    try:
        past, differences = past_pipeline(
            type(pipeline.config), period_of(state), state, [pipeline.config.values(only=Mark.PLACE)]
        )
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
