"""What `check` and `inspect` are told about conversations."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from speech_datamodule.pipeline.report import Report
from speech_datamodule.pipeline.split import Split
from speech_datamodule.tasks.chat.batch import ChatBatch
from speech_datamodule.tasks.chat.token_fields import IGNORED
from speech_datamodule.text.chat_encoder import ChatEncoder
from speech_datamodule.util.errors import DataError


class ChatReport(Report):
    def __init__(self, split: Split, encoder_for: Callable[[Split], ChatEncoder]) -> None:
        super().__init__(split)
        self._encoder_for = encoder_for

    def problems(self) -> list[Any]:
        try:
            self._encoder_for(self.split)
        except DataError as error:
            return [("error", "chat template", str(error))]
        return []

    def preview(self, batch: ChatBatch) -> tuple[torch.Tensor | None, str]:
        """Shows a clip's tokens as their number, and puts brackets around what is learnt."""
        encoder = self._encoder_for(self.split)
        pieces = encoder.tokenizer.pieces
        length = int(batch.lengths[0])
        tokens = zip(batch.input_ids[0, :length].tolist(), (batch.labels[0, :length] != IGNORED).tolist(), strict=True)
        words = []
        for is_learnt, run in itertools.groupby(tokens, key=lambda token: token[1]):
            shown = []
            for index, same in itertools.groupby(index for index, _ in run):
                count = len(list(same))
                shown += [f"{pieces[index]}×{count}"] if index == encoder.audio_id else [pieces[index]] * count
            words += ["⟦", *shown, "⟧"] if is_learnt else shown
        inputs = batch.inputs[0, : batch.input_lengths[0]] if len(batch.inputs) else None
        return inputs, " ".join(words)
