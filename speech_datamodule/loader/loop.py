"""All that the loaders know about the training loop that uses them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from speech_datamodule.loader.cursor import Cursor, Pass
from speech_datamodule.plan.schedule import Position, Schedule
from speech_datamodule.util.global_random import seed_model
from speech_datamodule.workers.ranks import Ranks, ranks_without_trainer


class Loop:
    """A plain `for` loop, where each pass is the next epoch and a batch counts as trained on once it is handed over.

    An adapter for a framework is a subclass. It says who the ranks are and when a step has finished.
    """

    def __init__(self, schedule: Callable[[], Schedule]) -> None:
        self._schedule = schedule
        # The position that was restored, or else the very beginning.
        self._origin = Position()
        self._cursor = Cursor(schedule, self._origin)

    # Who is running

    def ranks(self) -> Ranks:
        return ranks_without_trainer()

    def notice(self, role: str) -> bool:
        """Called whenever the loader for `role` is used. Returns whether the caller is the framework's own loop."""
        return False

    @property
    def is_running(self) -> bool:
        """Whether a framework is in a call that may use the loaders."""
        return False

    @property
    def is_fitting(self) -> bool:
        """Whether that call trains. The framework then saves and restores the state, and compares the ranks."""
        return False

    @property
    def is_evaluating(self) -> bool:
        return self.is_running and not self.is_fitting

    @property
    def feeds_gpu(self) -> bool:
        return torch.cuda.is_available()

    @property
    def worker_start(self) -> Callable[[], None] | None:
        """A function that each worker must call first."""
        return None

    # The position in training

    @property
    def cursor(self) -> Cursor:
        return self._cursor

    def begin_training_pass(self, is_own: bool) -> Pass:
        """`is_own` is what `notice` returned."""
        schedule = self._schedule()
        world_size = self.ranks().world_size
        position = self._cursor.position()
        if self._cursor.trained or (position.has_begun and not schedule.rest(position, world_size).orders):
            position = schedule.next_epoch(position, world_size)
        cursor = self._cursor = Cursor(self._schedule, position, world_size)

        def reached(batch_number: int) -> None:
            cursor.trained = batch_number

        return dataclasses.replace(cursor.begin(), reached=reached)

    def restore(self, position: Position, state: dict[str, Any]) -> None:
        self._origin = position
        self._cursor = Cursor(self._schedule, position)

    def to_state(self) -> dict[str, Any]:
        """Returns what the framework needs in the state, besides the position."""
        return {}

    def seed_model(self, seed: int, *key: object) -> None:
        seed_model(seed, self.ranks().rank, None, *key)

    # What decides whether the ranks must take equally many steps in evaluation

    @property
    def shards_model(self) -> bool:
        return False

    def step_limit(self, role: str) -> int | None:
        return None

    def synced_at_each_step(self) -> str | None:
        """Returns the name of a value that the model has logged in that way."""
        return None

    def summed_over_ranks(self) -> str | None:
        """Returns the name of a value that the model has logged in that way."""
        return None

    def after_first_evaluation_step(self, check: Callable[[], None]) -> None:
        """Has every rank call `check` then."""
