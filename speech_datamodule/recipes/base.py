"""What the reference models share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

_WARM_UP_STEPS = 30


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """Returns a (B, size) mask that is false on the padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


class ConvolutionStack(nn.Module):
    """Residual convolutions over (B, T, width). Padding is zeroed, so a row's result does not depend on its batch."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, width, 3, padding="same", dilation=2 ** (layer % 3)) for layer in range(layers)
        )

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        mask = length_mask(lengths, hidden.shape[1])[..., None]
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            hidden = hidden + nn.functional.gelu(convolution((norm(hidden) * mask).mT).mT)
        return hidden * mask


def framed(inputs: Tensor, lengths: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Joins each `size` steps of (B, T, F) or (B, samples) into one."""
    inputs = inputs.reshape(*inputs.shape[:2], -1)
    padded = nn.functional.pad(inputs, (0, 0, 0, -inputs.shape[1] % size))
    return padded.reshape(len(inputs), -1, size * inputs.shape[2]), (lengths + size - 1) // size


class ReferenceModel(LightningModule, ABC):
    """`sets` names the evaluation sets of `val` and `test`. Each has its own copy of the metrics."""

    def __init__(
        self, learning_rate: float, sets: Mapping[str, Sequence[str]], metrics: Mapping[str, type[Metric]]
    ) -> None:
        super().__init__()
        self.learning_rate, self._sets = learning_rate, sets
        self.metrics = nn.ModuleDict(
            {
                f"{role}_{name}_{index}": make()
                for role in ("val", "test")
                for index in range(len(sets[role]))
                for name, make in metrics.items()
            }
        )

    @abstractmethod
    def loss(self, batch: Any) -> Tensor: ...

    @abstractmethod
    def score(self, batch: Any) -> dict[str, tuple]:
        """Returns the arguments with which to update each metric."""

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, batch_size=len(batch), prog_bar=True, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._evaluate("val", batch, dataloader_idx)

    def test_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._evaluate("test", batch, dataloader_idx)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.learning_rate)

        def rise_then_fall(step: int) -> float:
            progress = (step + 1) / _WARM_UP_STEPS
            return min(progress, (progress / 4) ** -0.5, 1.0)

        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, rise_then_fall), "interval": "step"}
        ]

    def _evaluate(self, role: str, batch: Any, index: int) -> None:
        suffix = f"/{self._sets[role][index]}" if len(self._sets[role]) > 1 else ""
        for name, arguments in self.score(batch).items():
            metric: Any = self.metrics[f"{role}_{name}_{index}"]
            metric.update(*arguments)
            self.log(f"{role}_{name}{suffix}", metric, batch_size=len(batch), prog_bar=True, add_dataloader_idx=False)
