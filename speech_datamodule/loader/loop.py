"""All that the loaders know about the training loop that uses them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from speech_datamodule.loader.cursor import Accumulation, Cursor, Pass, PlainCursor
from speech_datamodule.loader.frameworks.base import Framework
from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.plan.dealing import accumulation_for
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.schedule import Position
from speech_datamodule.state.history import History
from speech_datamodule.util.errors import CheckpointError, SettingsError
from speech_datamodule.util.global_random import seed_model
from speech_datamodule.workers.ranks import Ranks


class Loop:
    """A plain `for` loop, where each pass is the next epoch and a batch counts as trained on once it is handed over.

    A library that runs such a loop is its `framework`. Lightning's Trainer has a subclass instead, since it keeps
    counters of its own that must move with ours.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.framework = Framework()
        # It lacks the latest pass of a plain loop, which the cursor adds.
        self.history = History()
        # Whether a training pass was asked for and has served nothing yet.
        self.is_pass_pending = False
        self._schedule = pipeline.schedule
        # The position that was restored, or else the very beginning.
        self._origin = Position()
        self._cursor = Cursor(self._schedule, self._origin)
        self._is_epoch_chosen = False
        # The pass before the present one, and the history before that.
        self._last_pass = (self._cursor, self.history)

    def __getstate__(self) -> dict[str, Any]:
        # A copy must not take the framework's model along.
        return vars(self) | {"framework": Framework()}

    # Who is running

    def ranks(self) -> Ranks:
        return self.with_named_share(self.framework.ranks())

    def with_named_share(self, ranks: Ranks) -> Ranks:
        options = self.pipeline.config.loader
        if options.rank is None or options.world_size is None:
            return ranks
        return Ranks(options.rank, options.world_size, ranks.local_size)

    def notice(self, role: str) -> bool:
        """Called whenever the loader for `role` is used. Returns whether the caller is a Trainer's own loop."""
        return False

    @property
    def is_running(self) -> bool:
        """Whether a Trainer is in a call that may use the loaders."""
        return False

    @property
    def is_fitting(self) -> bool:
        """Whether that call trains. The Trainer then saves and restores the state, and compares the ranks."""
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

    def next_start(self) -> Position:
        """Returns where the next training pass begins."""
        position = self._cursor.position()
        if not self._is_epoch_chosen and (self._cursor.trained or self._is_at_end_of_epoch(position)):
            return self._schedule().next_epoch(position, self.ranks().world_size)
        return position

    def set_epoch(self, epoch: int) -> None:
        cursor = self._cursor
        position = cursor.position()
        is_over = self._is_at_end_of_epoch(position)
        if epoch == position.epoch and not (cursor.trained and is_over):
            # A pass that was broken off starts again, and its steps are forgotten.
            start = cursor.start
        elif epoch < position.epoch and cursor.start is self._origin and not (cursor.trained and is_over):
            raise CheckpointError(
                f"set_epoch({epoch}) would lose the position that was loaded, which is in epoch {position.epoch}. "
                "Start the loop there, as in `for epoch in range(data.epoch, epochs)`. To start elsewhere on purpose, "
                "call use_checkpoint on a new DataModule, which takes no position."
            )
        else:
            self._end_pass()
            start = Position(epoch)
            if epoch == position.epoch + 1:
                start = self._schedule().next_epoch(position, self.ranks().world_size)
        self._cursor = Cursor(self._schedule, start)
        self._is_epoch_chosen = True

    def begin_training_pass(self, is_own: bool) -> Pass:
        """`is_own` is what `notice` returned."""
        self.is_pass_pending = False
        if self.framework.is_training and not self._is_epoch_chosen:
            return self._cursor.peek(is_epoch_over=False)
        start = self.next_start()
        world_size = self.ranks().world_size
        accumulation = self.framework.accumulation(self.needed_accumulation(start))
        self._end_pass()
        self._is_epoch_chosen = False
        cursor = PlainCursor(self._schedule, start, world_size, accumulation)
        self._cursor = cursor
        if self.framework.is_training:
            return cursor.begin()
        return dataclasses.replace(cursor.begin(), reached=cursor.train)

    def after_batches(self, batches: int) -> tuple[Cursor, History]:
        """Returns the position after that many batches of a pass, for a loop that has fetched more."""
        cursor = self.cursor
        if batches == 0 and self.is_pass_pending:
            return cursor, self.history
        if 0 <= batches <= cursor.handed_over:
            return cursor.at(batches), self.history
        # The fetching may have run on into the next pass.
        last, history = self._last_pass
        if 0 <= batches <= last.handed_over:
            earlier = last.at(batches)
            earlier.fetched_in_next_pass = cursor.handed_over
            return earlier, history
        raise SettingsError(
            f"state_dict was given steps={batches}, but this pass over the loader has served {cursor.handed_over} "
            "batch(es). Count the batches that this rank has trained on since the pass began, and not since the epoch "
            "or the run did."
        )

    def needed_accumulation(self, position: Position) -> Accumulation | None:
        """Returns what data.batching.batches_per_step calls for on these ranks, if it is set."""
        batches_per_step = self.pipeline.config.batching.batches_per_step
        if batches_per_step is None:
            return None
        world_size = self.ranks().world_size
        taken = position.batches % batches_per_step // world_size
        return Accumulation(accumulation_for(batches_per_step, world_size), taken)

    def restore(self, position: Position, state: dict[str, Any]) -> None:
        self._origin = position
        self._cursor = Cursor(self._schedule, position)
        self._is_epoch_chosen = False
        self._last_pass = (self._cursor, self.history)
        self.history.knows_step = not self.history.is_empty or not (position.epoch or position.has_begun)

    def to_state(self) -> dict[str, Any]:
        """Returns what a Trainer needs in the state, besides the position."""
        return {}

    def _end_pass(self) -> None:
        if self._cursor.trained:
            self._last_pass = (self._cursor, self.history)
            self.history = self._cursor.added_to(self.history)

    def _is_at_end_of_epoch(self, position: Position) -> bool:
        return position.has_begun and not self._schedule().rest(position, self.ranks().world_size).orders

    # data.seed_model

    def seed_model(self, *key: object) -> None:
        self._seed(self.ranks().rank, None, *key)

    def seed_for_batch(self, order: WorkOrder) -> None:
        if self.pipeline.config.batching.batches_per_step:
            # With no rank in the key, dropout too is the same on any number of ranks.
            self._seed("batch", order.epoch, order.first_draw)
        else:
            self.seed_model("batch", order.epoch, order.first_draw)

    def seed_for_next_batch(self, untrained: int = 0) -> None:
        """For a loop that fetches ahead. The batch comes after `untrained` others of an unfinished step."""
        if self.pipeline.config.seed_model:
            ranks = self.ranks()
            orders = self.cursor.peek(is_epoch_over=False).orders
            self.seed_for_batch(orders[untrained * ranks.world_size + ranks.rank])

    def _seed(self, *key: object) -> None:
        if self.pipeline.config.seed_model:
            seed_model(self.pipeline.config.seed, *key)

    # What decides whether the ranks must take equally many steps in evaluation

    @property
    def shards_model(self) -> bool:
        return self.framework.shards_model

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
