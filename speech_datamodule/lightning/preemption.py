"""Stops training on a signal, at a step boundary and on all ranks together.

Lightning itself acts inside the signal handler, wherever the step happens to be, and on each rank separately.
"""

import os
import signal
import threading
from types import FrameType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from speech_datamodule.lightning import internals
from speech_datamodule.reporting import log


class Preemption(Callback):
    def __init__(self) -> None:
        self._requeue_signal: int | None = None
        self._received: set[int] = set()

    @classmethod
    def attach_to(cls, trainer: Trainer) -> None:
        if not any(isinstance(callback, cls) for callback in internals.callbacks_of(trainer)):
            # First, so that the other callbacks never see the start of a step that is not taken.
            internals.put_first(trainer, cls())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._received, self._requeue_signal = set(), internals.requeue_signal(trainer)
        if threading.current_thread() is threading.main_thread():
            # Lightning puts the program's own handlers back when fit ends.
            for number in filter(None, (signal.SIGTERM, self._requeue_signal)):
                signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received.add(number)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Here the previous step is wholly done, with its validation, and no gradients are half accumulated.
        # `batch_idx` is the previous step's when `training_step` takes the iterator.
        is_accumulating = internals.FitLoop(trainer).steps_in_epoch % trainer.accumulate_grad_batches
        if is_accumulating or not self._on_any_rank(trainer, bool(self._received)):
            return
        must_stop = self._on_any_rank(trainer, signal.SIGTERM in self._received)
        must_requeue = self._on_any_rank(trainer, self._requeue_signal in self._received)
        self._received.discard(self._requeue_signal or 0)
        self._save(trainer)
        if must_requeue:
            internals.requeue(trainer)
        if must_stop:
            internals.call_original_sigterm_handler(trainer)
            raise SIGTERMException

    @staticmethod
    def _on_any_rank(trainer: Trainer, holds: bool) -> bool:
        return trainer.strategy.reduce_boolean_decision(holds, all=False)

    @staticmethod
    def _save(trainer: Trainer) -> None:
        saver = next(iter(internals.model_checkpoints(trainer)), None)
        if saver and saver.dirpath:
            path = os.path.join(saver.dirpath, saver.CHECKPOINT_NAME_LAST + saver.FILE_EXTENSION)
            trainer.save_checkpoint(path)
            if trainer.is_global_zero:
                log.info("Pre-empted after step %d. Saved %s.", trainer.global_step, path)


def shield_worker() -> None:
    """Makes a worker ignore a scheduler's signals. If it died, the run would end before a checkpoint was saved."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_sigterm_from, args=(os.getppid(),), daemon=True).start()


def _exit_on_sigterm_from(parent: int) -> None:
    """Exits on SIGTERM from the parent only, since that is how the trainer shuts its workers down."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
