"""The callback that saves and restores what a run depends on, and Lightning's checkpoint leaves out."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from speech_datamodule.lightning import logged
from speech_datamodule.lightning.gradients import restore_gradients, save_gradients
from speech_datamodule.lightning.internals import FitLoop, Next, Restart, may_be_alone, running_stage, shards_model
from speech_datamodule.util.errors import CheckpointError
from speech_datamodule.util.global_random import as_text, random_state, restore_random_state
from speech_datamodule.workers.ranks import is_distributed

_KEY = "speech_datamodule_loop"
_FORMAT = 1
# What Lightning still had to do when the checkpoint was saved. Each of the first two includes the next.
_VALIDATION, _STEP_END, _EPOCH_END = "validation", "step end", "epoch end"


class LoopState(Callback):
    """Keeps each rank's random state and logged values, and finishes the step or epoch that a checkpoint was saved in.

    Lightning saves inside its hooks, so a validation and a plateau scheduler's step may still be to come.
    """

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._has_started = False
        self._owed: str | None = None
        # The random state from before whatever a resume would now do again: an epoch's start, a step or a validation.
        self._random_before: dict[str, Any] | None = None
        # The ranks' states when the Trainer stopped, since a checkpoint may be saved long after that.
        self._ranks_at_stop: list[dict[str, Any]] = []
        # What was loaded, until the loop is where it was saved.
        self._saved: dict[str, Any] = {}
        self._is_resuming = False
        # What training had logged for the saved epoch: its sums so far, and its results if no step was left.
        self._sums: dict[str, Any] = {}
        self._epoch_values: dict[str, float] = {}
        self._real_max_steps: int | None = None

    def read(self, checkpoint: dict[str, Any]) -> None:
        # A learning rate finder loads a checkpoint of its own during training.
        if not self._has_started:
            self._saved = checkpoint.get(_KEY, {})
        if self._saved.get("format", _FORMAT) > _FORMAT:
            raise CheckpointError("This checkpoint was made by a later release. Upgrade speech_datamodule.")

    def follow(self, loop: FitLoop) -> None:
        loop.surround_steps(self._before_step, self._after_step)

    def enter_stopped_loop(self, loop: FitLoop) -> None:
        """A run that was killed in its very last validation would end at once, since `max_steps` is reached."""
        if self._saved.get("owed") == _VALIDATION and self._saved.get("step") == loop.trainer.max_steps:
            self._real_max_steps = loop.trainer.max_steps
            loop.set_max_steps(self._real_max_steps + 1)

    def start(self, loop: FitLoop, restart: Restart | None) -> None:
        """For `on_train_start`, once the counters are in place."""
        self._has_started = True
        if restart is None:
            return
        self._is_resuming = True
        # An older checkpoint has only Lightning's counters to go by.
        may_be_owed = restart.precedes_validation and not self._saved
        # The batches that were left can be too few for another number of ranks.
        is_cut_short = restart.next == Next.BATCH and loop.is_epoch_over
        if restart.next != Next.EPOCH_START and (may_be_owed or is_cut_short) and loop.is_validation_due:
            self._saved = self._saved | {"owed": _VALIDATION}

    # Lightning's hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._forget()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop = FitLoop(trainer)
        self._before_step(loop)
        self._sums = {}
        self._epoch_values = {}
        loop.allow_plateau_step()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._owed = _VALIDATION
        self._random_before = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._owed == _VALIDATION and running_stage(trainer) == "fit":
            self._owed = _STEP_END
            self._random_before = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop = FitLoop(trainer)
        logged.add_sums(trainer, self._sums)
        logged.restore_values(trainer, self._epoch_values)
        self._random_before = None
        self._owed = None
        if loop.is_epoch_over:
            self._owed = _EPOCH_END
        elif self._has_started:
            self._ranks_at_stop = self._states_of_ranks(loop)
        # An older checkpoint has no values, but the resumed run may have logged them since.
        if logged.has_monitored_values(trainer):
            loop.allow_plateau_step()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._owed = None
        if self._has_started and not self._ranks_at_stop:
            self._ranks_at_stop = self._states_of_ranks(FitLoop(trainer))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Lightning raises this once a step or an epoch is wholly done.
        if isinstance(exception, SIGTERMException):
            self._owed = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._saved:
            checkpoint[_KEY] = self._saved
        elif self._has_started:
            checkpoint[_KEY] = self._to_state(FitLoop(trainer), checkpoint)

    # Internals

    def _to_state(self, loop: FitLoop, checkpoint: dict[str, Any]) -> dict[str, Any]:
        trainer = loop.trainer
        ranks = self._ranks_at_stop or self._states_of_ranks(loop)
        if loop.holds_half_a_step and not may_be_alone(trainer) and not shards_model(trainer):
            save_gradients(trainer, checkpoint)
        owed = self._owed
        if owed == _VALIDATION and not loop.is_validation_due:
            owed = _STEP_END
        place = {"step": trainer.global_step, "owed": owed, "reloaded_in_epoch": loop.reloaded_in_epoch}
        return {"format": _FORMAT, **place, "ranks": ranks}

    def _states_of_ranks(self, loop: FitLoop) -> list[dict[str, Any]]:
        trainer = loop.trainer
        logged.add_sums(trainer, self._sums)
        state: dict[str, Any] = {"sums": self._sums | logged.sums(trainer)}
        is_within_hook = self._owed is not None and not may_be_alone(trainer)
        state["values"] = logged.latest_values(trainer, is_within_hook=is_within_hook)
        state["epoch_values"] = dict(self._epoch_values)
        if is_within_hook and loop.is_epoch_over:
            state["epoch_values"] |= logged.epoch_values(trainer)
        state["random"] = as_text(self._random_before or random_state(trainer.strategy.root_device))
        if may_be_alone(trainer) or trainer.world_size == 1 or not is_distributed():
            return [state]
        states = [state] * trainer.world_size
        torch.distributed.all_gather_object(states, state)
        return states

    def _before_step(self, loop: FitLoop) -> None:
        saved = self._saved
        self._saved = {}
        if self._is_resuming:
            self._is_resuming = False
            self._restore(loop, saved)
        self._owed = None
        self._ranks_at_stop = []
        self._random_before = random_state(loop.trainer.strategy.root_device)

    def _after_step(self, loop: FitLoop) -> None:
        if loop.is_validation_due:
            self._random_before = random_state(loop.trainer.strategy.root_device)

    def _restore(self, loop: FitLoop, saved: dict[str, Any]) -> None:
        trainer = loop.trainer
        if self._real_max_steps is not None:
            loop.set_max_steps(self._real_max_steps)
        restore_gradients(trainer)
        if "ranks" in saved:
            own = saved["ranks"][0]
            if len(saved["ranks"]) == trainer.world_size:
                own = saved["ranks"][trainer.global_rank]
                restore_random_state(own["random"], trainer.strategy.root_device)
                self._sums = dict(own["sums"])
            logged.restore_values(trainer, own["values"])
            self._epoch_values = own["epoch_values"]
            loop.allow_plateau_step()
            loop.count_reloads_from(saved["reloaded_in_epoch"])
        self._owed = saved.get("owed")
        if self._owed == _EPOCH_END:
            if logged.has_monitored_values(trainer):
                loop.finish_last_epoch()
        elif self._owed:
            self._random_before = random_state(trainer.strategy.root_device)
            loop.finish_step(validates=self._owed == _VALIDATION)
