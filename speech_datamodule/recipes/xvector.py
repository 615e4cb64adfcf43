"""A small x-vector classifier: convolutions, pooled statistics, and an embedding."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric

from speech_datamodule.recipes.base import ConvolutionStack, ReferenceModel, framed, length_mask
from speech_datamodule.tasks.chunks.batch import ChunkBatch

_STEP_SECONDS = 0.03


class XVectorModel(ReferenceModel):
    def __init__(
        self,
        *,
        feature_size: int,
        step_seconds: float,
        classes: int,
        sets: Mapping[str, Sequence[str]],
        width: int,
        learning_rate: float,
    ) -> None:
        super().__init__(learning_rate, sets, {"accuracy": MeanMetric})
        self._joined_steps = max(1, round(_STEP_SECONDS / step_seconds))
        self.project = nn.Linear(feature_size * self._joined_steps, width)
        self.encoder = ConvolutionStack(width, layers=3)
        self.embed = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, width))
        self.classify = nn.Sequential(nn.GELU(), nn.Linear(width, classes))

    def forward(self, batch: ChunkBatch) -> Tensor:
        """Returns the embedding of each chunk."""
        inputs = batch.inputs.mT if batch.channels_first else batch.inputs
        inputs, lengths = framed(inputs, batch.input_lengths, self._joined_steps)
        hidden = self.encoder(self.project(inputs), lengths)
        mean = hidden.sum(dim=1) / lengths[:, None]
        gaps = (hidden - mean[:, None]) * length_mask(lengths, hidden.shape[1])[..., None]
        return self.embed(torch.cat([mean, (gaps.square().sum(dim=1) / lengths[:, None] + 1e-5).sqrt()], dim=1))

    def loss(self, batch: ChunkBatch) -> Tensor:
        assert batch.labels is not None
        return nn.functional.cross_entropy(self.classify(self(batch)), batch.labels)

    def score(self, batch: ChunkBatch) -> dict[str, tuple]:
        if batch.labels is None:
            return {}
        return {"accuracy": ((self.classify(self(batch)).argmax(dim=1) == batch.labels)[batch.labels >= 0].float(),)}
