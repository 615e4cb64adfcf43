"""The callback that keeps our DataModules in step with the Trainer that uses their loaders."""

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from speech_datamodule.lightning import internals
from speech_datamodule.lightning.internals import FitLoop, Next, Restart
from speech_datamodule.lightning.loop_state import LoopState
from speech_datamodule.lightning.resumed_epoch import align_resumed_epoch
from speech_datamodule.lightning.tracker import Tracker
from speech_datamodule.plan.schedule import Position
from speech_datamodule.state.checkpoint_files import STATES_KEY, read_plain, states_in
from speech_datamodule.state.fingerprint import identity
from speech_datamodule.util.errors import CheckpointError, DataError
from speech_datamodule.util.reporting import log
from speech_datamodule.workers.processes import explain_worker_death

_NEXT_EPOCHS_KEY = "speech_datamodule_next_epochs"


@dataclasses.dataclass
class _Resume:
    """What we know of a checkpoint until training starts. `states` is None if there is none, or it is not read yet."""

    states: list[dict[str, Any]] | None = None
    trackers: list[Tracker] = dataclasses.field(default_factory=list)
    restart: Restart | None = None
    # True if the user's hook chose the loaders while Lightning was at a different epoch from the one that it resumes
    # in.
    must_reload: bool = False


class Follower(Callback):
    """There is one for each Trainer, however its loaders were given. It runs before the user's callbacks."""

    def __init__(self) -> None:
        # The trackers of the current training loaders, in order, and the object in which Lightning holds those loaders.
        self._training: list[Tracker] = []
        self._loaders: object = None
        # For each DataModule that other loaders have replaced, its next epoch, keyed by `Tracker.identity`.
        self._next_epochs: dict[str, int] = {}
        self._of_datamodule: Tracker | None = None
        self._resume = _Resume()
        # The sets that the ranks have not compared yet, and an id for this call of fit, validate, test or predict.
        self._uncompared: list[tuple[Tracker, str]] = []
        self._call = uuid.uuid4().hex
        # The Trainer's `global_step` when the latest batch began.
        self._step = 0
        self._loop_state = LoopState()
        # Called once, when the next step of validation or testing ends.
        self.after_evaluation_step: Callable[[], None] | None = None

    @classmethod
    def of(cls, trainer: Trainer) -> "Follower":
        for callback in internals.callbacks_of(trainer):
            if isinstance(callback, cls):
                return callback
        internals.require_internals(trainer)
        internals.put_first(trainer, follower := cls())
        # Before the follower, so that a restored random state does not undo `seed_model`.
        internals.put_first(trainer, follower._loop_state)
        return follower

    def follow_datamodule(self, tracker: Tracker) -> None:
        self._of_datamodule = tracker

    def follow_evaluation(self, tracker: Tracker, role: str) -> None:
        self._compare_later(tracker, role)

    def follow_training(self, tracker: Tracker, loop: FitLoop, *, is_setting_up: bool) -> None:
        self._notice_reload(loop)
        if tracker in self._training:
            return
        self._training.append(tracker)
        self._loop_state.follow(loop)
        self._compare_later(tracker, "train")
        if tracker in self._resume.trackers:
            return
        if loop.checkpoint_in_memory or loop.has_restored_checkpoint:
            self._resume_late(tracker, loop, is_setting_up)
        if self._next_epochs and tracker not in self._resume.trackers and not self._resume.must_reload:
            tracker.skip_to(self._next_epochs.get(tracker.identity(), 0))

    def resuming(self, tracker: Tracker, loop: FitLoop) -> Restart | None:
        """To be called by each tracker that takes its position from the checkpoint."""
        if tracker in self._resume.trackers:
            self._resume = _Resume()
        self._resume.trackers.append(tracker)
        self._resume.restart = self._resume.restart or loop.settle_counters()
        return self._resume.restart

    # Lightning's hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._resume, self._uncompared, self._call = _Resume(), [], uuid.uuid4().hex
        if stage == "fit":
            self._training, self._loaders, self._next_epochs = [], None, {}
            # Early, since a model that was sized from other data fails in DDP's set-up with a puzzling message.
            if tracker := self._given_datamodule(trainer):
                tracker.compare_ranks(trainer, "train", is_early=True)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if internals.running_stage(trainer) == "fit":
            self._read(checkpoint)
            if self._resume.restart:
                self._loop_state.enter_stopped_loop(FitLoop(trainer))
            if self._training:
                FitLoop(trainer).forget_loaders()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Lightning itself saves only the DataModule that was passed to fit.
        given = getattr(trainer, "datamodule", None)
        if any(tracker.module is not given for tracker in self._training):
            checkpoint[STATES_KEY] = [tracker.module.state_dict() for tracker in self._training]
            # A DataModule that was only evaluated after fit would otherwise give a resume its position.
            trained = [tracker.module for tracker in self._training]
            if type(given) is type(trained[0]) and given not in trained:
                checkpoint[type(given).__qualname__] = checkpoint[STATES_KEY][0]
        if self._next_epochs:
            checkpoint[_NEXT_EPOCHS_KEY] = dict(self._next_epochs)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        internals.require_internals(trainer)
        loop = FitLoop(trainer)
        if self._resume.must_reload:
            loop.reload_loaders()
        self._follow_present_loaders(loop)
        if self._resume.restart and self._training:
            align_resumed_epoch(loop, self._resume.restart, self._training)
        if self._training:
            self._loop_state.start(loop, self._resume.restart)
        self._resume = _Resume(trackers=self._resume.trackers)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow_present_loaders(FitLoop(trainer))
        for tracker in self._training:
            tracker.trainer_cursor.start_epoch()
            tracker.warn_of_unused_position()
        self._seed_model(trainer, "epoch")

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step = trainer.global_step
        for tracker in self._training:
            tracker.step_starts()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        for tracker in self._training:
            tracker.step_finished(self._step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training and (loop := FitLoop(trainer)).ended_early:
            raise DataError(
                f"Epoch {trainer.current_epoch} ended after {loop.batches_taken} of its {loop.length} batches, though "
                "nothing asked the Trainer to stop. Either a loader or its wrapper gave fewer batches than its len(), "
                "or a step or hook raised StopIteration. To end an epoch early, return -1 from on_train_batch_start."
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compare_ranks(trainer)
        if internals.running_stage(trainer) == "fit":
            self._seed_model(trainer, "validation")

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        check = self.after_evaluation_step
        self.after_evaluation_step = None
        if check:
            check()

    on_test_batch_end = on_validation_batch_end

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compare_ranks(trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compare_ranks(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # When a worker dies during a step, torch raises from a signal handler, where our loader cannot catch it.
        if cause := explain_worker_death(exception):
            log.error("%s", cause)

    # Internals

    def _compare_later(self, tracker: Tracker, role: str) -> None:
        """Queues a comparison for the next hook, which every rank reaches."""
        if tracker.compared_in.get(role) != self._call:
            tracker.compared_in[role] = self._call
            self._uncompared.append((tracker, role))

    def _compare_ranks(self, trainer: Trainer) -> None:
        while self._uncompared:
            tracker, role = self._uncompared.pop(0)
            tracker.compare_ranks(trainer, role)

    def _seed_model(self, trainer: Trainer, purpose: str) -> None:
        for tracker in self._training:
            tracker.seed_model(purpose)

    def _given_datamodule(self, trainer: Trainer) -> Tracker | None:
        tracker = self._of_datamodule
        return tracker if tracker and tracker.module is getattr(trainer, "datamodule", None) else None

    def _notice_reload(self, loop: FitLoop) -> None:
        if loop.holder_of_loaders is not self._loaders:
            for tracker in self._training:
                if (position := tracker.run.position()).has_begun and tracker is not self._given_datamodule(
                    loop.trainer
                ):
                    self._next_epochs[tracker.identity()] = position.epoch + 1
            self._training, self._loaders = [], loop.holder_of_loaders

    def _follow_present_loaders(self, loop: FitLoop) -> None:
        self._notice_reload(loop)
        # Its loader may be wrapped in something that has not touched it yet.
        if not self._training and (tracker := self._given_datamodule(loop.trainer)):
            self.follow_training(tracker, loop, is_setting_up=True)
        self._compare_ranks(loop.trainer)

    def _read(self, checkpoint: dict[str, Any]) -> None:
        self._resume.states, self._next_epochs = states_in(checkpoint), dict(checkpoint.get(_NEXT_EPOCHS_KEY, {}))
        self._loop_state.read(checkpoint)

    def _resume_late(self, tracker: Tracker, loop: FitLoop, is_setting_up: bool) -> None:
        """Restores a DataModule that Lightning did not, when the Trainer first touches its training loader."""
        if not is_setting_up:
            raise CheckpointError(
                "Training cannot resume, because the training loader is wrapped in something that has no length, so "
                "its position cannot be restored before the first step. Give the wrapper a __len__ that calls len() on "
                "the loader, or pass datamodule= to fit."
            )
        resume, trainer = self._resume, loop.trainer
        if resume.states is None:
            # Lightning has usually released the checkpoint by now, so our part is read from the file again.
            self._read(loop.checkpoint_in_memory or read_plain(str(trainer.ckpt_path)))
        epoch_of_hook, resume.restart = trainer.current_epoch, resume.restart or loop.settle_counters()
        self._loop_state.enter_stopped_loop(loop)
        reloads = loop.reloads_loaders
        if resume.restart and len(self._training) == 1:
            # A run that has nothing left to do never reaches the reload, and must be restored now.
            is_finished = resume.restart.next == Next.EPOCH_START and loop.stops_before(resume.restart.epoch)
            resume.must_reload = reloads and epoch_of_hook != resume.restart.epoch and not is_finished
        if resume.must_reload:
            return
        state = next(iter((resume.states or [])[len(self._training) - 1 :]), None)
        if state is None:
            tracker.resume_without_state(self.resuming)
        elif reloads and resume.restart and resume.restart.next == Next.EPOCH_START and tracker.replaces(state):
            self._next_epochs[identity(state["fingerprint"])] = Position.from_state(state["place"]).next_whole_epoch
        else:
            tracker.module.load_state_dict(state)
