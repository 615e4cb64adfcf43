"""The callback that keeps our DataModules in step with the Trainer that uses their loaders."""

import math
from collections.abc import Sized
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer

from speech_datamodule.datamodules import lightning_internals
from speech_datamodule.datamodules.checkpoint_files import STATES_KEY, read_plain, states_in
from speech_datamodule.datamodules.lightning_internals import FitLoop, Next, Restart
from speech_datamodule.datamodules.workers import explain_torchs_error
from speech_datamodule.errors import CheckpointError, DataError
from speech_datamodule.reporting import log

if TYPE_CHECKING:
    from speech_datamodule.datamodules.tracker import Tracker


class Follower(Callback):
    """There is one for each Trainer, however its loaders were given. It runs before the user's callbacks."""

    def __init__(self) -> None:
        # Those whose training loaders the latest fit asked for, in that order.
        self._training: list[Tracker] = []
        self._of_datamodule: Tracker | None = None
        self._resumed: list[Tracker] = []
        self._restart: Restart | None = None
        self._are_ranks_compared: dict[tuple[Tracker, str], bool] = {}

    @classmethod
    def of(cls, trainer: Trainer) -> "Follower":
        for callback in lightning_internals.callbacks_of(trainer):
            if isinstance(callback, cls):
                return callback
        lightning_internals.require_internals(trainer)
        lightning_internals.put_first(trainer, follower := cls())
        return follower

    def follow_datamodule(self, tracker: "Tracker") -> None:
        self._of_datamodule = tracker

    def follow_evaluation(self, tracker: "Tracker", role: str) -> None:
        self._are_ranks_compared.setdefault((tracker, role), False)

    def follow_training(self, tracker: "Tracker", loop: FitLoop, *, is_setting_up: bool) -> None:
        if tracker in self._training:
            return
        self._training.append(tracker)
        self._are_ranks_compared[tracker, "train"] = False
        if tracker in self._resumed or not (loop.checkpoint_in_memory or loop.has_restored_checkpoint):
            return
        if not is_setting_up:
            raise CheckpointError(
                "Training cannot resume, because the training loader is wrapped in something that has no length and "
                "hides it until the first step. Give the wrapper a __len__, or pass datamodule= to fit."
            )
        # Lightning lets go of the checkpoint before it first touches a loader, so our part is read again.
        self._resume_from(loop.checkpoint_in_memory or read_plain(str(loop.trainer.ckpt_path)), tracker)

    def resuming(self, tracker: "Tracker", loop: FitLoop) -> Restart | None:
        """To be called by each tracker that takes its place from the checkpoint."""
        if tracker in self._resumed or not self._resumed:
            self._resumed, self._restart = [], loop.settle_counters()
        self._resumed.append(tracker)
        return self._restart

    # Lightning's hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._resumed, self._restart, self._are_ranks_compared = [], None, {}
        if stage == "fit":
            self._training = []
            # Early, since a model that was sized from other data fails in DDP's set-up with a puzzling message.
            if self._of_datamodule and self._of_datamodule.module is getattr(trainer, "datamodule", None):
                self._of_datamodule.compare_ranks(trainer, "train", is_early=True)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._training and lightning_internals.running_stage(trainer) == "fit":
            FitLoop(trainer).forget_loaders()
            for tracker in self._training:
                if tracker not in self._resumed:
                    self._resume_from(checkpoint, tracker)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Lightning itself saves only the DataModule that was passed to fit.
        if any(tracker.module is not getattr(trainer, "datamodule", None) for tracker in self._training):
            checkpoint[STATES_KEY] = [tracker.module.state_dict() for tracker in self._training]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lightning_internals.require_internals(trainer)
        self._compare_ranks(trainer)
        if self._restart and self._training:
            self._go_on(FitLoop(trainer), self._restart)
        self._restart = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for tracker in self._training:
            tracker.trainer_cursor.start_epoch()
        self._seed_model(trainer, "epoch")

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._seed_model(trainer, "step")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        for tracker in self._training:
            tracker.trainer_cursor.step_finished()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training and (loop := FitLoop(trainer)).ended_early:
            raise DataError(
                f"Epoch {trainer.current_epoch} ended after {loop.batches_taken} of its {loop.length} batches, though "
                "nothing asked the Trainer to stop. Either a loader or its wrapper gave fewer batches than its len(), "
                "or a step or hook raised StopIteration. To end an epoch early, return -1 from on_train_batch_start."
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compare_ranks(trainer)
        if lightning_internals.running_stage(trainer) == "fit":
            self._seed_model(trainer, "validation")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compare_ranks(trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compare_ranks(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # When a worker dies during a step, torch raises there and then, out of our reach.
        if cause := explain_torchs_error(exception):
            log.error("%s", cause)

    # Internals

    def _compare_ranks(self, trainer: Trainer) -> None:
        for (tracker, role), is_done in self._are_ranks_compared.items():
            if not is_done:
                tracker.compare_ranks(trainer, role)
        self._are_ranks_compared = dict.fromkeys(self._are_ranks_compared, True)

    def _seed_model(self, trainer: Trainer, purpose: str) -> None:
        for tracker in self._training:
            tracker.seed_model(purpose)

    def _resume_from(self, checkpoint: dict[str, Any], tracker: "Tracker") -> None:
        states, number = states_in(checkpoint), self._training.index(tracker)
        if number < len(states):
            tracker.module.load_state_dict(states[number])
        else:
            tracker.resume_without_state()

    def _go_on(self, loop: FitLoop, restart: Restart) -> None:
        """Moves Lightning's place in the resumed epoch, so that the epoch ends when our batches do.

        The epoch keeps its whole length. Lightning reads that length once, and a shorter one would cut
        every later epoch short or skip its validation.
        """
        loop.forbid_saving_the_restored_step()
        if restart.next == Next.EPOCH_START:
            return
        cursors = [tracker.trainer_cursor for tracker in self._training]
        if restart.next == Next.EPOCH_END:
            loop.move_to_epoch_end(restart.steps if loop.length == math.inf else int(loop.length))
        elif reason := self._reason_to_start_again(loop):
            self._training[0].allow_new_epoch(reason)
            for cursor in cursors:
                cursor.start_epoch()
            loop.move_to(steps=0, batches=0)
            return
        elif self._sets_the_length(loop) and not cursors[0].steps_left:
            # The draws that are left are too few for these ranks, and open the next epoch.
            loop.move_to_epoch_end(int(loop.length))
            loop.step_epoch_schedulers()
            loop.validate_first_if_due()
        else:
            batches = cursors[0].offset
            if self._sets_the_length(loop):
                batches = self._training[0].steps() - cursors[0].steps_left
            batches = int(min(batches, loop.length - 1))
            keeps_its_steps = loop.step_takes_iterator and batches == cursors[0].offset
            loop.move_to(steps=restart.steps if keeps_its_steps else batches, batches=batches)
            for cursor in cursors:
                cursor.offset = batches
        if restart.was_validating:
            loop.validate_first_if_due()

    def _sets_the_length(self, loop: FitLoop) -> bool:
        """Whether Lightning's epoch is one pass over one loader of ours."""
        return len(self._training) == 1 and loop.length == loop.limited(self._training[0].steps())

    def _reason_to_start_again(self, loop: FitLoop) -> str | None:
        """Why the rest of the saved epoch cannot be served."""
        for tracker in self._training:
            cursor = tracker.trainer_cursor
            if tracker.changes:
                return tracker.changes
            before = cursor.saved.get("world_size", cursor.world_size)
            if (
                before != cursor.world_size
                and cursor.offset
                and loop.length < math.inf
                and not self._sets_the_length(loop)
            ):
                return (
                    f"the number of ranks was {before} and is {cursor.world_size}, in the middle of an epoch whose "
                    "length depends on several combined loaders"
                )
            lengths = [len(loader) if isinstance(loader, Sized) else None for loader in loop.loaders]
            if (ahead := cursor.saved.get("fetched_ahead", 0)) > 1 + (
                None in lengths
            ) and tracker.steps() not in lengths:
                if None not in lengths:
                    return "the training loader is wrapped in something that takes more than one batch for a step"
                log.warning(
                    "The training loader's wrapper had taken %d batches more than there were steps. They are served "
                    "again, which is right if it only prefetches.",
                    ahead,
                )
        return None
