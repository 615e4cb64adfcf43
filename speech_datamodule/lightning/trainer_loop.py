"""The adapter between the loaders and Lightning. It finds the Trainer that uses them, and has it followed."""

import threading
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from speech_datamodule.lightning import internals
from speech_datamodule.lightning.casting import LateCast
from speech_datamodule.lightning.follower import Follower
from speech_datamodule.lightning.internals import FitLoop, Restart
from speech_datamodule.lightning.preemption import Preemption
from speech_datamodule.lightning.tracker import Tracker
from speech_datamodule.plan.schedule import Position


class TrainerLoop(Tracker):
    def set_up_by(self, trainer: Trainer) -> None:
        """Called when a Trainer was given the DataModule itself."""
        self._follower(trainer, is_for_training=True).follow_datamodule(self)

    def notice(self, role: str) -> bool:
        request = internals.current_request()
        if request is None or (role == "train" and not request.trainer.training):
            return False
        trainer = request.trainer
        if internals.is_finding_learning_rate(trainer):
            return True
        follower = self._follower(trainer, is_for_training=role == "train")
        if role == "train":
            follower.follow_training(self, self.cursor_for(trainer).loop, is_setting_up=request.is_setting_up)
        else:
            follower.follow_evaluation(self, role)
        return True

    def restore(self, position: Position, state: dict[str, Any]) -> None:
        self._has_unused_position = bool(position.epoch or position.has_begun)
        if not self.is_fitting:
            self._trainer_cursor = None
            super().restore(position, state)
            return
        self.resume(position, state["trainer"], self._resuming)

    def after_first_evaluation_step(self, check: Callable[[], None]) -> None:
        if request := internals.current_request():
            Follower.of(request.trainer).after_evaluation_step = check

    def _resuming(self, tracker: Tracker, loop: FitLoop) -> Restart | None:
        return Follower.of(loop.trainer).resuming(tracker, loop)

    def _follower(self, trainer: Trainer, *, is_for_training: bool) -> Follower:
        self._asking_trainer = trainer
        self._trainers_thread = threading.get_ident()
        follower = Follower.of(trainer)
        LateCast.attach_to(trainer)
        if is_for_training and self.handles_signals:
            Preemption.attach_to(trainer)
        return follower
