"""Stops training on a signal, on all ranks together: at a step boundary, or in a fetch that is stuck.

Lightning itself acts inside the signal handler, wherever the step happens to be, and on each rank separately.
"""

import math
import os
import shutil
import signal
import threading
import time
import uuid
from types import FrameType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from speech_datamodule.lightning import internals
from speech_datamodule.lightning.voting import Voting
from speech_datamodule.util.reporting import log

# After a signal, a fetch that lasts from one look to the next is given up. Schedulers usually kill after 30 s.
_SECONDS_BETWEEN_LOOKS = 3


class Preemption(Callback):
    def __init__(self) -> None:
        self._requeue_signal: int | None = None
        self._received: set[int] = set()
        # Only while training.
        self._trainer: Trainer | None = None
        self._voting: Voting | None = None
        self._next_look: threading.Timer | None = None
        self._time_of_next_look = 0.0
        # Whether the loop was fetching at the latest look, and has had no batch since.
        self._was_fetching = False

    @classmethod
    def attach_to(cls, trainer: Trainer) -> None:
        if not any(isinstance(callback, cls) for callback in internals.callbacks_of(trainer)):
            # First, so that the other callbacks never see the start of a step that is not taken.
            internals.put_first(trainer, cls())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._received, self._requeue_signal = set(), internals.requeue_signal(trainer)
        self._trainer = trainer
        if threading.current_thread() is threading.main_thread():
            # Lightning puts the program's own handlers back when fit ends.
            for number in filter(None, (signal.SIGTERM, self._requeue_signal)):
                signal.signal(number, self._note)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._was_fetching = False
        self._meet(trainer, is_stuck=False)
        # Lightning's handler is no longer called. Its first broadcast has dealt with any signal from before ours.
        if self._trainer:
            internals.set_sigterm_broadcast(trainer, is_on=False)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._was_fetching = False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._voting:
            self._voting.leave(exception)
        self._end(trainer)

    def _end(self, trainer: Trainer) -> None:
        self._stop_looking()
        self._voting = None
        internals.set_sigterm_broadcast(trainer, is_on=True)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received.add(number)
        trainer = self._trainer
        if trainer is None or time.monotonic() < self._time_of_next_look:
            return
        # Another signal may interrupt this handler.
        self._time_of_next_look = math.inf
        is_fetching = _can_save_in_fetch(trainer)
        if is_fetching and self._was_fetching:
            self._meet(trainer, is_stuck=True)
        self._was_fetching = is_fetching
        # Only a signal can interrupt a stuck read, so the next look comes as the same signal.
        self._time_of_next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self._next_look = threading.Timer(_SECONDS_BETWEEN_LOOKS, signal.pthread_kill, (threading.get_ident(), number))
        self._next_look.start()

    def _stop_looking(self) -> None:
        self._trainer = None
        if self._next_look:
            self._next_look.cancel()
            self._next_look.join()
        self._next_look = None
        self._time_of_next_look = 0.0

    def _meet(self, trainer: Trainer, *, is_stuck: bool) -> None:
        """All ranks come here before each training batch. One that is stuck comes without its batch."""
        # At a boundary the previous step is wholly done, with its validation, and no gradients are half accumulated.
        # `batch_idx` is the previous step's when `training_step` takes the iterator.
        is_boundary = internals.FitLoop(trainer).steps_in_epoch % trainer.accumulate_grad_batches == 0
        self._voting = self._voting or Voting(trainer)
        if not self._voting.on_any_rank(is_stuck or (is_boundary and bool(self._received))):
            return
        self._stop_looking()
        decide = trainer.strategy.reduce_boolean_decision
        must_stop = decide(is_stuck or signal.SIGTERM in self._received, all=False)
        must_requeue = decide(self._requeue_signal in self._received, all=False)
        self._received.discard(self._requeue_signal or 0)
        save_last(trainer)
        if must_requeue:
            internals.requeue(trainer)
        if must_stop:
            internals.call_original_sigterm_handler(trainer)
            raise SIGTERMException
        self._trainer = trainer


def _can_save_in_fetch(trainer: Trainer) -> bool:
    request = internals.current_request()
    if request is None or request.is_setting_up:
        return False
    if trainer.validating:
        # Other ranks would be waiting in the exchange of some metric, where they cannot join a save.
        return trainer.world_size == 1
    # A step that takes the iterator fetches in its own middle.
    return not internals.FitLoop(trainer).step_takes_iterator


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


def save_last(trainer: Trainer) -> None:
    savers = [saver for saver in internals.model_checkpoints(trainer) if saver.dirpath]
    if not savers:
        return
    # Of those that share the first one's folder, the one that keeps a last checkpoint itself.
    saver = max(savers, key=lambda one: one.dirpath == savers[0].dirpath and bool(one.save_last))
    # Set before saving, so that the resumed run knows the file as its own.
    saver.last_model_path = _own_or_free_path(trainer, saver)
    _save_over(trainer, saver.last_model_path)
    if trainer.is_global_zero:
        log.info("Pre-empted after step %d. Saved %s.", trainer.global_step, saver.last_model_path)


def _own_or_free_path(trainer: Trainer, saver: Any) -> str:
    """Numbers the name as Lightning does, where another run's file has it."""
    own = [saver.last_model_path]
    if trainer.ckpt_path:
        # The file may be a link to another checkpoint.
        folder, name = os.path.split(trainer.ckpt_path)
        own += [str(trainer.ckpt_path), os.path.join(os.path.realpath(folder), name)]
    stem = os.path.join(saver.dirpath, saver.CHECKPOINT_NAME_LAST)
    path = stem + saver.FILE_EXTENSION
    version = saver.STARTING_VERSION
    while saver.file_exists(path, trainer) and path not in own:
        path = f"{stem}-v{version}{saver.FILE_EXTENSION}"
        version += 1
    return path


def _save_over(trainer: Trainer, path: str) -> None:
    """Lightning may write in place: through a link to the best checkpoint, or over the only copy until it is killed."""
    folder, name = os.path.split(path)
    partial = None
    if os.path.lexists(path):
        partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.partial")
    partial = trainer.strategy.broadcast(partial)
    trainer.save_checkpoint(partial or path)
    # Waits for a plugin that writes in the background.
    trainer.strategy.checkpoint_io.teardown()
    if partial and trainer.is_global_zero:
        # A sharded checkpoint is a folder, and no rename replaces one.
        if os.path.isdir(partial) or os.path.isdir(path):
            os.rename(path, f"{partial}.old")
        os.replace(partial, path)
        _remove(f"{partial}.old")
    trainer.strategy.barrier()


def _remove(path: str) -> None:
    if os.path.islink(path) or os.path.isfile(path):
        os.unlink(path)
    elif os.path.isdir(path):
        shutil.rmtree(path)
