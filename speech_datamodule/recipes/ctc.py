"""A small convolutional recogniser, trained with CTC."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torchmetrics.text import CharErrorRate, WordErrorRate

from speech_datamodule.recipes.base import ConvolutionStack, ReferenceModel, framed
from speech_datamodule.tasks.speech_to_text.batch import SpeechToTextBatch
from speech_datamodule.text.protocol import OwnTokenizer, TokenizerLike

_OUTPUT_STEP_SECONDS = 0.04


class CtcModel(ReferenceModel):
    """`tokenizer` is a function, since loading a checkpoint may replace the DataModule's tokenizer."""

    def __init__(
        self,
        *,
        feature_size: int,
        step_seconds: float,
        tokenizer: Callable[[], TokenizerLike],
        sets: Mapping[str, Sequence[str]],
        width: int,
        learning_rate: float,
    ) -> None:
        super().__init__(learning_rate, sets, {"wer": WordErrorRate, "cer": CharErrorRate})
        self._tokenizer = tokenizer
        self._joined_steps = max(1, round(_OUTPUT_STEP_SECONDS / step_seconds))
        self.project = nn.Linear(feature_size * self._joined_steps, width)
        self.encoder = ConvolutionStack(width, layers=5)
        self.classify = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, tokenizer().vocab_size))

    def forward(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        inputs, lengths = framed(inputs, lengths, self._joined_steps)
        return self.classify(self.encoder(self.project(inputs), lengths)).float().log_softmax(dim=-1), lengths

    def loss(self, batch: SpeechToTextBatch) -> Tensor:
        assert batch.targets is not None and batch.target_lengths is not None
        scores, lengths = self(batch.inputs, batch.input_lengths)
        blank = self._tokenizer().blank_id
        return nn.functional.ctc_loss(
            scores.transpose(0, 1),
            batch.targets,
            lengths,
            batch.target_lengths,
            blank=blank,
            zero_infinity=True,
        )

    def score(self, batch: SpeechToTextBatch) -> dict[str, tuple]:
        if batch.texts is None:
            return {}
        references, tokenizer = batch.texts, self._tokenizer()
        # The model never learns the capitals or punctuation that the normalizer removes.
        if isinstance(tokenizer, OwnTokenizer):
            references = list(map(tokenizer.normalize, references, batch.target_languages or [""] * len(references)))
        return dict.fromkeys(["wer", "cer"], (self.transcribe(batch), references))

    def transcribe(self, batch: SpeechToTextBatch) -> list[str]:
        scores, lengths = self(batch.inputs, batch.input_lengths)
        tokenizer, transcripts = self._tokenizer(), []
        for best, length in zip(scores.argmax(dim=-1).cpu(), lengths.tolist(), strict=True):
            tokens = torch.unique_consecutive(best[:length])
            transcripts.append(tokenizer.decode(tokens[tokens != tokenizer.blank_id].tolist()))
        return transcripts
