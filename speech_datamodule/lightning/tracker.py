"""A DataModule's state during a run: who uses its loaders, on which ranks, and how far training has come."""

import threading
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from speech_datamodule.lightning import internals
from speech_datamodule.lightning.follower import Follower
from speech_datamodule.lightning.internals import FitLoop, Next, current_request, ranks_of, running_stage
from speech_datamodule.lightning.past import position_to_continue_from
from speech_datamodule.lightning.preemption import Preemption
from speech_datamodule.lightning.trainer_cursor import TrainerCursor
from speech_datamodule.loader.cursors import Cursor, Pass
from speech_datamodule.loader.record import Record
from speech_datamodule.loader.skips import SkipLedger
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.plan.schedule import Position
from speech_datamodule.state import agreement
from speech_datamodule.state.fingerprint import differences, identity
from speech_datamodule.state.history import History, period_of
from speech_datamodule.util.errors import CheckpointError
from speech_datamodule.util.global_random import seed_model
from speech_datamodule.workers.ranks import Ranks, ranks_without_trainer

if TYPE_CHECKING:
    from speech_datamodule.lightning.datamodules.base import BaseDataModule


class Tracker:
    """A Trainer is known if it was given the DataModule, or once one of its loops has asked a loader for anything."""

    def __init__(self, module: "BaseDataModule", engine: Engine, record: Record) -> None:
        self.module, self.engine, self._record, self.ledger = module, engine, record, SkipLedger()
        # A state whose position was restored before the corpus was read, and has not yet been checked against the
        # corpus.
        self.unchecked_state: dict[str, Any] | None = None
        # The changes that the latest resume found, and whether it continued in the saved epoch despite them.
        self.changes, self.has_continued = "", False
        self._history = History()
        # For each role, the Trainer's call in which the ranks last compared it.
        self.compared_in: dict[str, str] = {}
        self._has_unused_position = False
        self._plain_cursor = Cursor()
        self._trainer_cursor: TrainerCursor | None = None
        self._asking_trainer: Trainer | None = None
        self._trainers_thread: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy is not being trained, and must not take the Trainer along.
        cursor = Cursor(self._trainer_cursor.position()) if self._trainer_cursor else self._plain_cursor
        return vars(self) | {"_plain_cursor": cursor, "_trainer_cursor": None, "_asking_trainer": None}

    # Who is running

    def running_trainer(self) -> Trainer | None:
        return next(filter(running_stage, (self.module.trainer, self._asking_trainer)), None)

    def ranks(self) -> Ranks:
        trainer = self.running_trainer()
        return ranks_of(trainer) if trainer else ranks_without_trainer()

    def rank(self) -> int:
        return self.ranks().rank

    def steps(self) -> int:
        return self.engine.schedule().steps(self.ranks().world_size)

    @property
    def is_fitting(self) -> bool:
        """Whether the position in training follows a Trainer just now."""
        followed = self._trainer_cursor.loop.trainer if self._trainer_cursor else None
        return "fit" in (running_stage(self.module.trainer), running_stage(followed))

    @property
    def handles_signals(self) -> bool:
        return self.engine.run.handle_signals and running_stage(self.running_trainer()) == "fit"

    def set_up_by(self, trainer: Trainer) -> None:
        """Called when a Trainer was given the DataModule itself."""
        self._follower(trainer, is_for_training=True).follow_datamodule(self)

    def notice_trainer(self, role: str) -> bool:
        """Called whenever the loader for `role` is used. Returns whether the caller is a Trainer's own loop."""
        request = current_request()
        if request is None or (role == "train" and not request.trainer.training):
            return False
        if internals.is_finding_learning_rate(trainer := request.trainer):
            return True
        follower = self._follower(trainer, is_for_training=role == "train")
        if role == "train":
            loop = self._cursor_for(trainer).loop
            follower.follow_training(self, loop, is_setting_up=request.is_setting_up)
        else:
            follower.follow_evaluation(self, role)
        return True

    def compare_ranks(self, trainer: Trainer, role: str, *, is_early: bool = False) -> None:
        """Every rank must call this. An early call comes before a checkpoint is loaded, so it compares less."""
        if trainer.world_size > 1 and self.engine.reader.splits[role]:
            summary = self._summary(role, is_early=is_early) | {"ledger": self.ledger.name}
            self.ledger.name = agreement.require_same_on_all_ranks(summary, trainer.strategy)["ledger"]

    # The position in training

    @property
    def trainer_cursor(self) -> TrainerCursor:
        trainer = self.module.trainer
        if trainer is not None and running_stage(trainer) == "fit":
            return self._cursor_for(trainer)
        assert self._trainer_cursor
        return self._trainer_cursor

    def position(self) -> Position:
        return (self.trainer_cursor if self.is_fitting else self._trainer_cursor or self._plain_cursor).position()

    def begin_training_pass(self) -> Pass:
        is_for_the_loop = self.notice_trainer("train") or self._is_on_prefetch_thread
        if self.unchecked_state and not self.is_fitting:
            self.module.load_state_dict(self.unchecked_state)
        # The builder checks the data against the assets, which may now be a checkpoint's.
        self.engine.training_builder()
        self.engine.require_sound_plan()
        if self.is_fitting:
            return self.trainer_cursor.begin(is_peek=not is_for_the_loop)
        self._has_unused_position = False
        return self._plain_cursor.begin(self.engine.schedule(), self.ranks().world_size)

    def compare_ranks_without_trainer(self) -> None:
        if not self.is_fitting and self.ranks().world_size > 1:
            agreement.require_same_as_first_rank_here(self._summary("train", is_early=False))

    def seed_model(self, *key: object) -> None:
        if self.engine.run.seed_model and not self._is_on_prefetch_thread:
            steps = self.trainer_cursor.loop.steps_ever if self.is_fitting else None
            seed_model(self.engine.run.seed, self.ranks().rank, steps, *key)

    def step_finished(self, first_step: int) -> None:
        cursor = self.trainer_cursor
        before, trainer = cursor.position(), cursor.loop.trainer
        cursor.step_finished()
        # When overfitting, the position does not say which batches were served.
        if not cursor.loop.overfits:
            self._history.add(before, cursor.position(), cursor.world_size, first_step, trainer.global_step)

    def to_state(self) -> dict[str, Any]:
        position, cursor = self.position(), self._trainer_cursor
        untrained = cursor.untrained_batches if cursor else range(0)
        state = {"place": position.to_state(), **self.ledger.to_state(position.epoch, untrained)}
        state["history"] = self._history.to_state()
        if self.engine.store.has_made("training"):
            state["served"] = self.engine.served_rows().to_state(self.engine.schedule(), position)
        return state | ({"trainer": cursor.to_state()} if cursor else {})

    def restore(self, state: dict[str, Any], changes: str) -> None:
        position = Position.from_state(state["place"])
        saved = state.get("trainer") or ({"world_size": position.segments[-1].world_size} if position.segments else {})
        self.ledger, self._history = SkipLedger(state, position.epoch), History(state.get("history"))
        self.changes, self.has_continued = changes, bool(changes) and self.engine.run.on_change == "continue"
        if self.has_continued:
            position = position_to_continue_from(self.module, state, changes)
        elif changes:
            self.allow_new_epoch(changes, can_continue=True)
            position = Position(position.next_whole_epoch)
        if changes:
            self._history.past_periods.append(period_of(state))
        self._has_unused_position = bool(position.epoch or position.has_begun)
        if self.is_fitting:
            self._resume(position, saved)
        else:
            self._plain_cursor, self._trainer_cursor = Cursor(position), None

    def identity(self) -> str:
        return identity(self._record.fingerprint("train"))

    def replaces(self, state: dict[str, Any]) -> bool:
        """Whether a Trainer that reloads its loaders has been given another DataModule than the one in the state."""
        if not state["fingerprint"] or identity(state["fingerprint"]) == self.identity():
            return False
        changes = "; ".join(differences(state["fingerprint"], self._record.fingerprint("train")))
        self.engine.make_assets()
        # Corpora that take turns may each have their own statistics, but the model's ids must keep their meaning.
        own = self.engine.store.assets
        others = [
            name for name, saved in state["assets"].items() if name != "statistics" and own.get(name, saved) != saved
        ]
        if others and self.engine.run.on_change == "raise":
            raise CheckpointError(
                f"The training loader is not the checkpoint's, since {changes or 'its settings differ'}, and the model "
                f"was not trained with its {' and '.join(others)}. To keep the checkpoint's, call use_checkpoint on "
                "this DataModule. If it is meant to have its own, set data.on_change=new_epoch."
            )
        self.engine.store.tell(
            f"The training loader is not the checkpoint's, since {changes or 'its settings differ'}. The Trainer "
            "reloads its loaders, so this is taken as intended, and nothing is restored from the checkpoint."
        )
        return True

    def skip_to(self, epoch: int) -> None:
        """Skips the epochs that the Trainer has already had, from an identical DataModule or before a resume."""
        cursor, position = self.trainer_cursor, self.position()
        if epoch > position.next_whole_epoch:
            self._trainer_cursor = TrainerCursor(cursor.loop, self.engine.schedule, cursor.world_size, Position(epoch))

    def resume_without_state(self) -> None:
        """Resumes from a checkpoint that was made with other loaders, so only Lightning's counters are known."""
        self.changes, self.has_continued = "", False
        if self._resume(None, {}):
            self.engine.store.tell(
                "The checkpoint holds no position in this data. Training goes on from the Trainer's own epoch and step."
            )

    def warn_of_unused_position(self) -> None:
        if self._has_unused_position:
            self._has_unused_position = False
            self.engine.store.tell(
                f"This fit starts at the beginning of epoch {self.position().epoch} of the data, and not at the "
                "position in the state that was loaded. To resume, give fit the ckpt_path."
            )

    def allow_new_epoch(self, reason: str, *, can_continue: bool = False) -> None:
        """Raises unless data.on_change allows a new epoch to start for this reason."""
        if self.engine.run.on_change != "new_epoch":
            offer = "data.on_change=continue to finish the saved epoch under the new settings, or set " * can_continue
            raise CheckpointError(
                f"Training cannot resume exactly, because {reason}. Undo that, or set {offer}"
                "data.on_change=new_epoch to skip the rest of the saved epoch and start the next."
            )
        self.engine.store.tell(f"Starting a new epoch, because {reason}.")

    # Internals

    def _follower(self, trainer: Trainer, *, is_for_training: bool) -> Follower:
        self._asking_trainer, self._trainers_thread, follower = trainer, threading.get_ident(), Follower.of(trainer)
        if is_for_training and self.handles_signals:
            Preemption.attach_to(trainer)
        return follower

    @property
    def _is_on_prefetch_thread(self) -> bool:
        """Whether a Trainer is fitting on another thread, so this one belongs to a wrapper that prefetches for it."""
        return self.is_fitting and threading.get_ident() != self._trainers_thread

    def _resume(self, position: Position | None, saved: dict[str, Any]) -> bool:
        """Returns whether any training had been done."""
        loop, world_size = self.trainer_cursor.loop, self.ranks().world_size
        is_restoring = loop.checkpoint_in_memory or loop.has_restored_checkpoint
        restart = Follower.of(loop.trainer).resuming(self, loop) if is_restoring else None
        epoch, steps = (restart.epoch, restart.steps) if restart else (0, 0)
        position = position or Position(epoch).after(min(steps, self.steps()), world_size)
        cursor = TrainerCursor(loop, self.engine.schedule, world_size, position, {"batches": steps} | saved)
        if restart and restart.next == Next.EPOCH_START:
            # Now, since Lightning may fetch before it announces the epoch.
            cursor.start_epoch()
        self._trainer_cursor, self._has_unused_position = cursor, self._has_unused_position and not restart
        return bool(epoch or steps)

    def _cursor_for(self, trainer: Trainer) -> TrainerCursor:
        earlier = self._trainer_cursor
        if earlier and earlier.loop.trainer is trainer:
            return earlier
        if trainer is self.module.trainer:
            start = Position(trainer.current_epoch)
        else:
            # A loader that is given to one Trainer after another goes on to further epochs, as in a plain loop.
            position = earlier.position() if earlier else self._plain_cursor.origin
            start = Position(position.next_whole_epoch)
        self.ledger.start_run()
        self._trainer_cursor = TrainerCursor(
            FitLoop(trainer), self.engine.schedule, ranks_of(trainer).world_size, start
        )
        return self._trainer_cursor

    def _summary(self, role: str, *, is_early: bool) -> dict[str, Any]:
        summary: dict[str, Any] = {"role": role, "fingerprint": self._record.fingerprint(role)}
        if not is_early:
            summary["assets"] = agreement.summarize_assets(self.engine.store.assets)
            summary["place"] = self.position().to_state() if role == "train" else None
        return summary
