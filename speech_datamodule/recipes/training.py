"""Fits the reference model that suits a DataModule."""

import functools
import signal
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from speech_datamodule.datamodules.base import PlannedDataModule
from speech_datamodule.datamodules.checkpoint_files import read_plain, state_in
from speech_datamodule.datamodules.kaldi_chunks import KaldiChunkDataModule
from speech_datamodule.datamodules.monitor import DataMonitor
from speech_datamodule.datamodules.speech_base import SpeechDataModule
from speech_datamodule.datamodules.text import TextDataModule
from speech_datamodule.datamodules.text_to_speech import TextToSpeechDataModule
from speech_datamodule.errors import SettingsError
from speech_datamodule.options import absolute
from speech_datamodule.recipes.ctc import CtcModel
from speech_datamodule.recipes.synthesis import SynthesisModel
from speech_datamodule.recipes.transformer import TextModel
from speech_datamodule.recipes.xvector import XVectorModel

_DEFAULT_EPOCHS = 15


class _EpochReport(Callback):
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        figures = "  ".join(
            f"{name} {float(value):.4f}"
            for name, value in sorted(trainer.callback_metrics.items())
            if not name.startswith("data/")
        )
        pl_module.print(f"epoch {trainer.current_epoch}  step {trainer.global_step}  {figures}")


def reference_model(module: PlannedDataModule, options: Mapping[str, Any]) -> LightningModule:
    options = {**options, "sets": {role: [table.name for table in module._tables(role)] for role in ("val", "test")}}
    if isinstance(module, TextDataModule):
        return TextModel(source_size=module.source_vocab_size, target_size=module.vocab_size, **options)
    if isinstance(module, TextToSpeechDataModule):
        return SynthesisModel(
            vocab_size=module.vocab_size, speakers=module.num_speakers, feature_size=module.feature_size, **options
        )
    assert isinstance(module, SpeechDataModule)
    options |= {"feature_size": module.feature_size, "step_seconds": module._step_seconds()}
    if isinstance(module, KaldiChunkDataModule):
        return XVectorModel(classes=module.num_classes, **options)
    return CtcModel(tokenizer=functools.partial(getattr, module, "tokenizer"), **options)


def train(
    module: PlannedDataModule, *, model: Mapping[str, Any], trainer: Mapping[str, Any], ckpt_path: str | None
) -> None:
    module._require("train")
    folder = absolute(str(trainer["default_root_dir"]))
    callbacks: list[Callback] = [_EpochReport(), DataMonitor()]
    if trainer.get("enable_checkpointing", True):
        # One folder for every launch, so that ckpt_path=last finds what the previous one left.
        callbacks.append(ModelCheckpoint(folder / "checkpoints", save_last=True, enable_version_counter=False))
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
        raise SettingsError(f"The Trainer refuses its settings: {error} Check the trainer.* overrides.") from error
    # Before the other ranks are launched, so that a mistake is reported once.
    module._prepare(("train", "val"))
    torch.manual_seed(module.seed)
    if ckpt_path not in (None, "last") and "://" not in str(ckpt_path):
        ckpt_path = str(absolute(str(ckpt_path)))
        # So that the model is built with the checkpoint's sizes, and a wrong file is named before any rank starts.
        module.load_state_dict(state_in(read_plain(ckpt_path), ckpt_path, module._kind))
    warnings.filterwarnings("ignore", ".*(no last checkpoint available|exists and is not empty|LeafSpec).*")
    try:
        runner.fit(network := reference_model(module, model), datamodule=module, ckpt_path=ckpt_path, weights_only=True)
        if module._splits["test"]:
            runner.test(network, datamodule=module)
    except SIGTERMException:
        # Lightning would exit with 0, which tells a scheduler that the job is finished.
        sys.exit(128 + signal.SIGTERM)
