"""A small Transformer, for translation or, with no sources, as a language model."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric

from speech_datamodule.recipes.base import ReferenceModel, length_mask
from speech_datamodule.tasks.text.batch import TextBatch


class TextModel(ReferenceModel):
    """One causal stack reads the source and then the target."""

    def __init__(
        self, *, source_size: int, target_size: int, sets: Mapping[str, Sequence[str]], width: int, learning_rate: float
    ) -> None:
        super().__init__(learning_rate, sets, {"accuracy": MeanMetric, "loss": MeanMetric})
        self._source_size = source_size
        self.embed = nn.Embedding(source_size + target_size, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.classify = nn.Linear(width, target_size)

    def forward(self, batch: TextBatch) -> tuple[Tensor, Tensor]:
        """Returns the scores and the true id of every target token."""
        inside = length_mask(batch.target_lengths, batch.targets.shape[1])
        hidden, visible = self._embedded(batch.prev_output_tokens + self._source_size), torch.ones_like(inside)
        if batch.sources is not None and batch.source_lengths is not None:
            hidden = torch.cat([self._embedded(batch.sources), hidden], dim=1)
            visible = torch.cat(
                [length_mask(batch.source_lengths.clamp_min(1), batch.sources.shape[1]), visible], dim=1
            )
        later = visible.new_ones(hidden.shape[1], hidden.shape[1]).triu(1)
        hidden = self.layers(hidden, mask=later, src_key_padding_mask=~visible)
        return self.classify(hidden[:, -inside.shape[1] :][inside]), batch.targets[inside]

    def loss(self, batch: TextBatch) -> Tensor:
        return nn.functional.cross_entropy(*self(batch))

    def score(self, batch: TextBatch) -> dict[str, tuple]:
        scores, targets = self(batch)
        losses = nn.functional.cross_entropy(scores, targets, reduction="none")
        return {"accuracy": ((scores.argmax(dim=1) == targets).float(),), "loss": (losses,)}

    def _embedded(self, ids: Tensor) -> Tensor:
        rates = 1000 ** -torch.linspace(0, 1, self.embed.embedding_dim // 2, device=ids.device)
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] * rates
        return self.embed(ids) + 2 * torch.cat([angles.sin(), angles.cos()], dim=1).to(self.embed.weight.dtype)
