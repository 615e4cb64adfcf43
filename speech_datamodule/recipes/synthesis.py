"""A small synthesiser like FastSpeech: tokens are stretched to frames, and then decoded."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric

from speech_datamodule.recipes.base import ConvolutionStack, ReferenceModel, length_mask
from speech_datamodule.tasks.text_to_speech.batch import TextToSpeechBatch


class SynthesisModel(ReferenceModel):
    def __init__(
        self,
        *,
        vocab_size: int,
        speakers: int,
        feature_size: int,
        sets: Mapping[str, Sequence[str]],
        width: int,
        learning_rate: float,
    ) -> None:
        super().__init__(learning_rate, sets, {"loss": MeanMetric})
        self.embed = nn.Embedding(vocab_size + speakers + 1, width)
        self.encoder, self.decoder = ConvolutionStack(width, layers=2), ConvolutionStack(width, layers=2)
        self.project, self._first_speaker = nn.Linear(width, feature_size), vocab_size

    def forward(self, batch: TextToSpeechBatch) -> Tensor:
        """With no durations, every token gets the same number of frames."""
        assert batch.features is not None and batch.feature_lengths is not None
        hidden = self.embed(batch.tokens)
        if batch.speaker_ids is not None:
            hidden = hidden + self.embed(self._first_speaker + batch.speaker_ids)[:, None]
        hidden = self.encoder(hidden, batch.token_lengths)
        frames = torch.arange(batch.features.shape[1], device=hidden.device).repeat(len(batch), 1)
        if batch.durations is None:
            places = frames * batch.token_lengths[:, None] // batch.feature_lengths[:, None]
        else:
            places = torch.searchsorted(batch.durations.cumsum(dim=1), frames, right=True)
        stretched = hidden.take_along_dim(places.clamp_max(hidden.shape[1] - 1)[..., None], dim=1)
        return self.project(self.decoder(stretched, batch.feature_lengths))

    def loss(self, batch: TextToSpeechBatch) -> Tensor:
        assert batch.features is not None and batch.feature_lengths is not None
        return (self(batch) - batch.features)[length_mask(batch.feature_lengths, batch.features.shape[1])].abs().mean()

    def score(self, batch: TextToSpeechBatch) -> dict[str, tuple]:
        assert batch.feature_lengths is not None
        return {"loss": (self.loss(batch), batch.feature_lengths.sum())}
