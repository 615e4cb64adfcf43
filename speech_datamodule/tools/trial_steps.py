"""Runs a few real training steps to see whether they fit in memory, and leaves the model as it was."""

import contextlib
import copy
import itertools
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.memory import garbage_collection_cuda, is_oom_error
from torch.nn.parameter import is_lazy

from speech_datamodule.lightning.datamodules.base import BaseDataModule
from speech_datamodule.lightning.datamodules.settings import pipeline_of
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.util.global_random import globals_put_back


class _Fitted(Exception):
    """Ends the trial before the end of an epoch, where a scheduler may want a validation metric."""


class FirstWeights(dict[str, Any]):
    """Each weight and buffer as it was when it first existed. Some are made in `setup`, or in a forward pass."""

    def add_new(self, model: LightningModule) -> None:
        for name, value in model.state_dict().items():
            if name not in self and not is_lazy(value):
                self[name] = value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)


class _Watcher(Callback):
    def __init__(self, batches: int, weights: FirstWeights, reserves_gradients: bool) -> None:
        self._weights = weights
        self._left, self._reserves_gradients, self._reserved = batches, reserves_gradients, list[torch.Tensor]()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._weights.add_new(pl_module)
        # DDP keeps a second copy of the gradients.
        if self._reserves_gradients:
            self._reserved = [
                torch.empty_like(one) for one in pl_module.parameters() if one.requires_grad and not is_lazy(one)
            ]

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._weights.add_new(pl_module)

    def on_train_batch_end(self, *_: Any) -> None:
        self._left -= 1
        if not self._left:
            raise _Fitted


class _Batches:
    """Repeats some batches. It has the length of a real epoch, since a learning rate schedule may depend on that."""

    def __init__(self, module: BaseDataModule, orders: Sequence[WorkOrder], length: int) -> None:
        self._builder, self._orders, self._length = pipeline_of(module).training_builder(), orders, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for order in itertools.cycle(self._orders):
            if (built := self._builder[order]).error:
                raise built.error
            # Not `finished`, which would compute on the CPU the features that must take up the device's memory.
            yield built.batch


def fits(
    model: LightningModule, module: BaseDataModule, trainer: Trainer, orders: Sequence[WorkOrder], weights: FirstWeights
) -> bool:
    # An optimizer makes its state in the first step. Under accumulation, a batch also meets the previous gradients.
    accumulated = min(trainer.accumulate_grad_batches, 2)
    orders = [order for order in (orders[0], *orders) for _ in range(accumulated)]
    batches = _Batches(module, orders, max(pipeline_of(module).training().plan.batch_count, len(orders) + 1))
    vars(module)["train_dataloader"] = lambda: batches
    # Freed only now, since the previous trial's error held on to its tensors until that trial had returned.
    model.zero_grad()
    garbage_collection_cuda()
    with tempfile.TemporaryDirectory() as folder, _quiet():
        try:
            Trainer(
                accelerator=type(trainer.accelerator)(),
                strategy=SingleDeviceStrategy(trainer.strategy.root_device),
                devices=1,
                plugins=[copy.deepcopy(trainer.precision_plugin), LightningEnvironment()],
                accumulate_grad_batches=accumulated,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
                max_epochs=max(trainer.max_epochs or 1, 1) if trainer.max_steps < 0 else -1,
                max_steps=max(trainer.max_steps, len(orders)) if trainer.max_steps >= 0 else -1,
                callbacks=[_Watcher(len(orders), weights, reserves_gradients=trainer.world_size > 1)],
                logger=DummyLogger(),
                default_root_dir=folder,
                limit_val_batches=0,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(model, datamodule=module)
        except _Fitted:
            pass
        except (RuntimeError, MemoryError) as error:
            if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or is_oom_error(error)):
                raise
            return False
    return True


@contextlib.contextmanager
def model_put_back(model: LightningModule) -> Iterator[FirstWeights]:
    """Restores the model's weights, buffers, device, type, modes and Trainer, and the random generators."""
    weights = FirstWeights()
    weights.add_new(model)
    device, dtype, modes = model.device, model.dtype, [(part, part.training) for part in model.modules()]
    trainer = vars(model).get("_trainer")
    with globals_put_back(), torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
        try:
            yield weights
        finally:
            model.zero_grad()
            model.to(device)
            if model.dtype != dtype:
                model.to(dtype)
            model.load_state_dict(model.state_dict() | weights, strict=False)
            model.trainer = trainer
            for part, is_training in modes:
                part.training = is_training


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Each Trainer would announce its devices and its tips again."""
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
