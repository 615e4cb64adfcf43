"""Saves the checkpoint of a pre-empted run, over none but that run's own last one."""

import os
import shutil
import uuid
from typing import Any

from lightning.pytorch import Trainer

from speech_datamodule.lightning import internals
from speech_datamodule.reporting import log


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
