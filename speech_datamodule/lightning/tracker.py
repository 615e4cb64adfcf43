"""Where a Trainer is in one DataModule's data."""

import math
import threading
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer

from speech_datamodule.lightning import internals, logged
from speech_datamodule.lightning.internals import FitLoop, Next, Restart, ranks_of, running_stage
from speech_datamodule.lightning.preemption import shield_worker
from speech_datamodule.lightning.stopping import Stopping
from speech_datamodule.loader.cursor import Cursor, Pass
from speech_datamodule.loader.frameworks.base import require_accumulation
from speech_datamodule.loader.loop import Loop
from speech_datamodule.loader.run import Run
from speech_datamodule.plan.schedule import Position, Schedule
from speech_datamodule.state import agreement
from speech_datamodule.state.fingerprint import differences, identity
from speech_datamodule.util.errors import CheckpointError, SettingsError
from speech_datamodule.workers.ranks import Ranks

# Settles Lightning's counters for a tracker that takes its position from the checkpoint.
Resuming = Callable[["Tracker", FitLoop], Restart | None]


class TrainerCursor(Cursor):
    """Moves when the Trainer finishes a step or starts an epoch. `saved` is what `to_state` gave."""

    def __init__(
        self,
        loop: FitLoop,
        schedule: Callable[[], Schedule],
        world_size: int,
        start: Position,
        saved: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(schedule, start, world_size)
        self.loop = loop
        self.saved = saved or {}
        # The batches that Lightning's epoch had taken at `start`.
        self.offset: int = self.saved.get("batches", 0)

    @property
    def cycles(self) -> bool:
        return self.loop.cycles_loaders

    def to_state(self) -> dict[str, Any]:
        """Returns the progress of the Trainer's own epoch, which the position alone does not give."""
        ahead = len(self.untrained_batches)
        return {"world_size": self.world_size, "batches": self.offset + self.trained, "fetched_ahead": ahead}

    def step_finished(self) -> None:
        self.trained = self.loop.batches_taken - self.offset

    def start_epoch(self) -> None:
        super().start_epoch()
        self.offset = 0


class Tracker(Loop):
    """A Trainer is known if it was given the DataModule, or once one of its loops has asked a loader for anything.

    With none, this is a plain loop.
    """

    def __init__(self, module: LightningDataModule, run: Run) -> None:
        super().__init__(run.pipeline)
        self.module = module
        self.run = run
        # For each role, the Trainer's call in which the ranks last compared it.
        self.compared_in: dict[str, str] = {}
        self._has_unused_position = False
        self._trainer_cursor: TrainerCursor | None = None
        self._asking_trainer: Trainer | None = None
        self._trainers_thread: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy is not being trained, and must not take the Trainer along.
        state = super().__getstate__() | {"_trainer_cursor": None, "_asking_trainer": None}
        if self._trainer_cursor:
            position = self._trainer_cursor.position()
            state |= {"_origin": position, "_cursor": Cursor(self._schedule, position)}
        return state

    # Who is running

    def running_trainer(self) -> Trainer | None:
        return next(filter(running_stage, (self.module.trainer, self._asking_trainer)), None)

    def ranks(self) -> Ranks:
        trainer = self.running_trainer()
        return self.with_named_share(ranks_of(trainer)) if trainer else super().ranks()

    @property
    def is_running(self) -> bool:
        return self.running_trainer() is not None

    @property
    def is_fitting(self) -> bool:
        followed = self._trainer_cursor.loop.trainer if self._trainer_cursor else None
        return "fit" in (running_stage(self.module.trainer), running_stage(followed))

    @property
    def is_evaluating(self) -> bool:
        return running_stage(self.running_trainer()) not in (None, "fit")

    @property
    def feeds_gpu(self) -> bool:
        trainer = self.module.trainer or self.running_trainer()
        return trainer.strategy.root_device.type == "cuda" if trainer else super().feeds_gpu

    @property
    def handles_signals(self) -> bool:
        return self.pipeline.config.handle_signals and running_stage(self.running_trainer()) == "fit"

    @property
    def worker_start(self) -> Callable[[], None] | None:
        return shield_worker if self.handles_signals or Stopping.is_on() else None

    def compare_ranks(self, trainer: Trainer, role: str, *, is_early: bool = False) -> None:
        """Every rank must call this."""
        if trainer.world_size > 1 and self.pipeline.reader.splits[role]:
            self.run.require_share_of_its_own()
            ledger = self.run.ledger
            summary = self.run.summary_for_ranks(role, is_early=is_early) | {"ledger": ledger.name}
            ledger.name = agreement.require_same_on_all_ranks(summary, trainer.strategy)["ledger"]

    # Evaluation

    @property
    def shards_model(self) -> bool:
        trainer = self.running_trainer()
        return internals.shards_model(trainer) if trainer else super().shards_model

    def step_limit(self, role: str) -> int | None:
        limit = getattr(self.running_trainer(), f"limit_{role}_batches", None)
        return limit if isinstance(limit, int) else None

    def synced_at_each_step(self) -> str | None:
        trainer = self.running_trainer()
        return logged.synced_at_each_step(trainer) if trainer else None

    def summed_over_ranks(self) -> str | None:
        trainer = self.running_trainer()
        return logged.summed_over_ranks(trainer) if trainer else None

    # The position in training

    @property
    def trainer_cursor(self) -> TrainerCursor:
        trainer = self.module.trainer
        if trainer is not None and running_stage(trainer) == "fit":
            return self.cursor_for(trainer)
        assert self._trainer_cursor
        return self._trainer_cursor

    @property
    def cursor(self) -> Cursor:
        if self.is_fitting:
            return self.trainer_cursor
        return self._trainer_cursor or self._cursor

    def cursor_for(self, trainer: Trainer) -> TrainerCursor:
        earlier = self._trainer_cursor
        if earlier and earlier.loop.trainer is trainer:
            return earlier
        if trainer is self.module.trainer:
            start = Position(trainer.current_epoch)
        else:
            # A loader that is given to one Trainer after another goes on to further epochs, as in a plain loop.
            position = earlier.position() if earlier else self._origin
            start = Position(position.next_whole_epoch)
        self.run.ledger.start_run()
        world_size = self.with_named_share(ranks_of(trainer)).world_size
        self._trainer_cursor = TrainerCursor(FitLoop(trainer), self._schedule, world_size, start)
        return self._trainer_cursor

    def begin_training_pass(self, is_own: bool) -> Pass:
        if not self.is_fitting:
            self._has_unused_position = False
            return super().begin_training_pass(is_own)
        self.is_pass_pending = False
        cursor = self.trainer_cursor
        if is_own or self._is_on_prefetch_thread:
            return cursor.begin()
        return cursor.peek(is_epoch_over=cursor.trained > 0 and cursor.loop.is_epoch_over)

    def seed_model(self, *key: object) -> None:
        steps = self.trainer_cursor.loop.steps_ever if self.is_fitting else None
        self._seed(self.ranks().rank, steps, *key)

    def _seed(self, *key: object) -> None:
        if not self._is_on_prefetch_thread:
            super()._seed(*key)

    def step_starts(self) -> None:
        if self.pipeline.config.batching.batches_per_step:
            self._require_fitting_accumulation()
            self.seed_for_next_batch()
        else:
            self.seed_model("step")

    def _require_fitting_accumulation(self) -> None:
        cursor = self.trainer_cursor
        loop = cursor.loop
        needed = self.needed_accumulation(cursor.start)
        # A model that steps its own optimizer, or takes several batches at once, is checked after its step.
        if not needed or loop.step_takes_iterator or not loop.trainer.lightning_module.automatic_optimization:
            return
        found = loop.trainer.accumulate_grad_batches
        require_accumulation("accumulate_grad_batches", found, needed.batches, cursor.world_size)
        if loop.length < math.inf and loop.length % needed.batches and not getattr(loop.trainer, "fast_dev_run", 0):
            raise SettingsError(
                f"The Trainer's epoch has {loop.length} batches, so its last step would have fewer than "
                f"data.batching.batches_per_step. Set limit_train_batches to a multiple of {needed.batches}, such as "
                f"{max(loop.length - loop.length % needed.batches, needed.batches)}."
            )

    def step_finished(self, first_step: int) -> None:
        cursor = self.trainer_cursor
        before = cursor.position()
        cursor.step_finished()
        after = cursor.position()
        next_step = cursor.loop.trainer.global_step
        needed = self.needed_accumulation(after)
        if needed and needed.taken and next_step > first_step and not cursor.loop.is_epoch_over:
            raise SettingsError(
                f"The model took an optimizer step after {needed.taken} batch(es), but data.batching.batches_per_step "
                f"on {cursor.world_size} rank(s) needs one after every {needed.batches}. Accumulate that many."
            )
        # When overfitting, the position does not say which batches were served.
        if not cursor.loop.overfits:
            self.history.add(before, after, cursor.world_size, first_step, next_step)

    def to_state(self) -> dict[str, Any]:
        return {"trainer": self._trainer_cursor.to_state()} if self._trainer_cursor else {}

    def resume(self, position: Position | None, saved: dict[str, Any], resuming: Resuming) -> bool:
        """Goes on from the position, or else from Lightning's counters. Returns whether any training had been done."""
        loop = self.trainer_cursor.loop
        world_size = self.ranks().world_size
        is_restoring = loop.checkpoint_in_memory or loop.has_restored_checkpoint
        restart = resuming(self, loop) if is_restoring else None
        epoch = restart.epoch if restart else 0
        steps = restart.steps if restart else 0
        position = position or Position(epoch).after(min(steps, self.run.steps()), world_size)
        cursor = TrainerCursor(loop, self._schedule, world_size, position, {"batches": steps} | saved)
        if restart and restart.next == Next.EPOCH_START:
            # Now, since Lightning may fetch before it announces the epoch.
            cursor.start_epoch()
        self._trainer_cursor = cursor
        if restart:
            self._has_unused_position = False
        return bool(epoch or steps)

    def resume_without_state(self, resuming: Resuming) -> None:
        """Resumes from a checkpoint that was made with other loaders, so only Lightning's counters are known."""
        self.run.changes = ""
        self.run.has_continued = False
        if self.resume(None, {}, resuming):
            self.pipeline.notices.tell(
                "The checkpoint holds no position in this data. Training goes on from the Trainer's own epoch and step."
            )

    def identity(self) -> str:
        return identity(self.run.record.fingerprint("train"))

    def replaces(self, state: dict[str, Any]) -> bool:
        """Whether a Trainer that reloads its loaders has been given another DataModule than the one in the state."""
        if not state["fingerprint"] or identity(state["fingerprint"]) == self.identity():
            return False
        changes = "; ".join(differences(state["fingerprint"], self.run.record.fingerprint("train")))
        self.pipeline.make_assets()
        # Corpora that take turns may each have their own statistics, but the model's ids must keep their meaning.
        own = self.pipeline.assets.values
        others = [
            name for name, saved in state["assets"].items() if name != "statistics" and own.get(name, saved) != saved
        ]
        if others and self.pipeline.config.on_change == "raise":
            raise CheckpointError(
                f"The training loader is not the checkpoint's, since {changes or 'its settings differ'}, and the model "
                f"was not trained with its {' and '.join(others)}. To keep the checkpoint's, call use_checkpoint on "
                "this DataModule. If it is meant to have its own, set data.on_change=new_epoch."
            )
        self.pipeline.notices.tell(
            f"The training loader is not the checkpoint's, since {changes or 'its settings differ'}. The Trainer "
            "reloads its loaders, so this is taken as intended, and nothing is restored from the checkpoint."
        )
        return True

    def skip_to(self, epoch: int) -> None:
        """Skips the epochs that the Trainer has already had, from an identical DataModule or before a resume."""
        cursor, position = self.trainer_cursor, self.run.position()
        if epoch > position.next_whole_epoch:
            self._trainer_cursor = TrainerCursor(cursor.loop, self._schedule, cursor.world_size, Position(epoch))

    def warn_of_unused_position(self) -> None:
        if self._has_unused_position:
            self._has_unused_position = False
            self.pipeline.notices.tell(
                f"This fit starts at the beginning of epoch {self.run.position().epoch} of the data, and not at the "
                "position in the state that was loaded. To resume, give fit the ckpt_path."
            )

    @property
    def _is_on_prefetch_thread(self) -> bool:
        """Whether a Trainer is fitting on another thread, so this one belongs to a wrapper that prefetches for it."""
        return self.is_fitting and threading.get_ident() != self._trainers_thread
