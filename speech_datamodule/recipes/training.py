"""Fits the reference model that suits a DataModule."""

import contextlib
import functools
import itertools
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from speech_datamodule.config.options import PathLike, absolute, local_path
from speech_datamodule.frontend.config import FrontEndConfig
from speech_datamodule.lightning.datamodules.base import BaseDataModule
from speech_datamodule.lightning.datamodules.settings import pipeline_of
from speech_datamodule.lightning.internals import checkpoint_to_resume
from speech_datamodule.lightning.monitor import DataMonitor
from speech_datamodule.recipes.ctc import CtcModel
from speech_datamodule.recipes.synthesis import SynthesisModel
from speech_datamodule.recipes.transformer import TextModel
from speech_datamodule.recipes.xvector import XVectorModel
from speech_datamodule.state.checkpoint_files import read_plain, state_in
from speech_datamodule.storage.outputs import explained
from speech_datamodule.util.errors import CheckpointError, SettingsError
from speech_datamodule.util.reporting import log
from speech_datamodule.util.urls import is_http, without_secrets

_DEFAULT_EPOCHS = 15

CHECKPOINTS = "checkpoints"
# The workers of a run that was just killed hold its lock for a few seconds more.
_SECONDS_TO_WAIT = 10


class _EpochReport(Callback):
    """Prints one line for each epoch, on rank 0."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning does not call on_train_epoch_start for an epoch that is resumed in its middle.
        self._start_epoch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._was_validated = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning keeps the scores of an earlier validation. Every rank must read them, since that syncs the loss.
        shown = ("train_", "val_") if self._was_validated else "train_"
        scores = sorted(trainer.callback_metrics.items())
        parts = [f"epoch {trainer.current_epoch}", f"step {trainer.global_step}"]
        parts += [f"{name} {float(value):.4f}" for name, value in scores if name.startswith(shown)]
        pl_module.print(*parts, f"time {time.monotonic() - self._start:.1f}s", sep="  ")
        sys.stdout.flush()
        self._start_epoch()

    def _start_epoch(self) -> None:
        self._start, self._was_validated = time.monotonic(), False


def _speech_sizes(module: Any) -> dict[str, Any]:
    config = pipeline_of(module).config
    assert isinstance(config, FrontEndConfig)
    return {"feature_size": module.feature_size, "step_seconds": config.step_seconds}


# For each kind of DataModule: its model, and what that model must be told about the data.
_MODELS: dict[str, tuple[Callable[..., LightningModule], Callable[[Any], dict[str, Any]]]] = {
    "SpeechToTextDataModule": (
        CtcModel,
        lambda data: _speech_sizes(data) | {"tokenizer": functools.partial(getattr, data, "tokenizer")},
    ),
    "KaldiChunkDataModule": (XVectorModel, lambda data: _speech_sizes(data) | {"classes": data.num_classes}),
    "TextDataModule": (TextModel, lambda data: {"source_size": data.source_vocab_size, "target_size": data.vocab_size}),
    "TextToSpeechDataModule": (
        SynthesisModel,
        lambda data: {"vocab_size": data.vocab_size, "speakers": data.num_speakers, "feature_size": data.feature_size},
    ),
}


def reference_model(module: BaseDataModule, options: Mapping[str, Any]) -> LightningModule:
    make, sizes = _MODELS[pipeline_of(module).config.kind]
    sets = {role: module.split_names(role) for role in ("val", "test")}
    return make(**sizes(module), sets=sets, **options)


def train(
    module: BaseDataModule, *, model: Mapping[str, Any], trainer: Mapping[str, Any], ckpt_path: str | None
) -> None:
    pipeline = pipeline_of(module)
    kind = pipeline.config.kind
    if kind not in _MODELS:
        raise SettingsError(
            f"train has no model for a {kind}, since it cannot know what the model should learn. "
            "Write your own LightningModule. The programs in examples/ show how."
        )
    pipeline.reader.require("train")
    folder = absolute(local_path("trainer.default_root_dir", str(trainer["default_root_dir"])))
    callbacks: list[Callback] = [_EpochReport(), DataMonitor()]
    if trainer.get("enable_checkpointing", True):
        # One folder for every launch, so that ckpt_path=last finds what the previous one left.
        callbacks.append(ModelCheckpoint(folder / CHECKPOINTS, save_last=True, enable_version_counter=False))
    if trainer.get("enable_progress_bar", True):
        callbacks.append(TQDMProgressBar())
    defaults = {
        "logger": CSVLogger(folder, name="logs"),
        "log_every_n_steps": 1,
        "gradient_clip_val": 5.0,
        "callbacks": callbacks,
    }
    arguments = {**defaults, "enable_model_summary": False, **trainer, "default_root_dir": folder}
    if arguments["max_epochs"] is None and arguments["max_steps"] == -1:
        arguments["max_epochs"] = _DEFAULT_EPOCHS
    try:
        runner = Trainer(**arguments)
    except Exception as error:
        raise SettingsError(f"The Trainer cannot use its settings: {error} Check the trainer.* overrides.") from error
    if ckpt_path and (is_http(ckpt_path) or without_secrets(ckpt_path) != ckpt_path):
        # Lightning would log the URL with its signature, and take any earlier download of that name for it.
        ckpt_path = str(pipeline.reader.paths.file(ckpt_path))
    path = ckpt_path
    if "://" in str(ckpt_path):
        # Lightning may have credentials for it that data.remote lacks. If not, it reports the error.
        with contextlib.suppress(CheckpointError):
            module.use_checkpoint(ckpt_path)
    else:
        ckpt_path = ckpt_path if ckpt_path in (None, "last") else str(absolute(str(ckpt_path)))
        if path := checkpoint_to_resume(runner, ckpt_path):
            # The model takes its sizes from the checkpoint's assets.
            module.load_state_dict(state_in(read_plain(path), path, kind))
    # The other ranks are not launched yet, so a mistake in the checkpoint or the data is reported only once.
    pipeline.prepare(("train", "val"))
    torch.manual_seed(pipeline.config.seed)
    warnings.filterwarnings("ignore", ".*(no last checkpoint available|exists and is not empty|LeafSpec).*")
    network = reference_model(module, model)
    saves = runner.is_global_zero and runner.checkpoint_callback and not trainer.get("fast_dev_run")
    try:
        with taken_over(folder, path) if saves else contextlib.nullcontext():
            runner.fit(network, datamodule=module, ckpt_path=ckpt_path, weights_only=True)
        if pipeline.reader.splits["test"]:
            runner.test(network, datamodule=module)
    except SIGTERMException:
        # Lightning would exit with 0, which tells a scheduler that the job is finished.
        sys.exit(128 + signal.SIGTERM)


@contextlib.contextmanager
def taken_over(folder: Path, resumed: PathLike | None) -> Iterator[None]:
    """Gives this run the folder's checkpoints, if it resumes from one of them. Otherwise they are moved aside."""
    lock = FileLock(folder / ".train.lock", timeout=_SECONDS_TO_WAIT)
    with contextlib.ExitStack() as stack:
        with explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(lock)
            except Timeout:
                raise SettingsError(
                    f"Another run is training in {folder}. Give this one its own trainer.default_root_dir."
                ) from None
            if not _continues_in(folder, resumed) and any((folder / CHECKPOINTS).glob("*.ckpt")):
                _move_aside(folder / CHECKPOINTS)
        yield


def _continues_in(folder: Path, resumed: PathLike | None) -> bool:
    if resumed is None:
        return False
    path = Path(resumed)
    # Lightning keeps the checkpoint of a requeued SLURM job in the folder itself.
    home = folder if path.name.startswith("hpc_ckpt_") else folder / CHECKPOINTS
    return path.parent.resolve() == home.resolve()


def _move_aside(checkpoints: Path) -> None:
    names = (checkpoints.with_name(f"{CHECKPOINTS}-{number}") for number in itertools.count(1))
    moved = checkpoints.rename(next(name for name in names if not name.exists()))
    log.info(
        "Moved an earlier run's checkpoints to %s. To resume that run, set ckpt_path=%s.", moved, moved / "last.ckpt"
    )
