"""Keeps the gradients of an optimizer step that a checkpoint interrupts.

They are stored in the optimizers' groups, which Lightning restores however the loaders were given.
"""

from typing import Any

import torch
from lightning.pytorch import Trainer

_KEY = "speech_datamodule_gradients"


def save_gradients(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Every rank must call this. It saves the mean over the ranks, which gives the same step as each one's own."""
    for optimizer, saved in zip(trainer.optimizers, checkpoint["optimizer_states"], strict=True):
        for number, group in enumerate(optimizer.param_groups):
            means = [_mean_gradient(trainer, parameter) for parameter in group["params"]]
            # A sharded optimizer's state is only on the first rank.
            if saved:
                saved["param_groups"][number][_KEY] = means


def restore_gradients(trainer: Trainer) -> None:
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            for parameter, gradient in zip(group["params"], group.pop(_KEY, ()), strict=False):
                if gradient is not None:
                    parameter.grad = gradient.to(parameter)


def _mean_gradient(trainer: Trainer, parameter: torch.Tensor) -> torch.Tensor | None:
    gradient = parameter.grad
    if not trainer.strategy.reduce_boolean_decision(gradient is not None, all=False):
        return None
    if gradient is None:
        gradient = torch.zeros_like(parameter)
    return trainer.strategy.reduce(gradient.clone(), reduce_op="mean").cpu()
