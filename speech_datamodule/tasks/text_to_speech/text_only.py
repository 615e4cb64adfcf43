"""Batches of text with no audio, for a synthesis model to speak."""

from collections.abc import Mapping
from typing import NamedTuple

from speech_datamodule.pipeline.row import Row
from speech_datamodule.pipeline.split import Split
from speech_datamodule.tasks.built_in import BuiltInTask
from speech_datamodule.tasks.text_to_speech.batch import TextToSpeechBatch
from speech_datamodule.tasks.text_to_speech.spelling import Speller
from speech_datamodule.text.phones import BLANK, look_up
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.padding import long_tensor, pad_ids


class _Item(NamedTuple):
    row: int
    tokens: list[int]
    speaker_id: int | None


class TextOnly(BuiltInTask):
    """Serves one evaluation set. That is a single table, so a row's number is also its index in the table."""

    def __init__(self, speller: Speller, speakers: Mapping[str, int]) -> None:
        self._speller = speller
        self._speakers = speakers

    def prepare(self, split: Split) -> None:
        (self._table,) = split.corpus.tables

    def load(self, row: Row, draw: Draw) -> _Item:
        tokens = self._speller.encode(self._speller.symbols_of_row(self._table, row.number))
        if self._speakers and self._table.has("speaker"):
            return _Item(
                row.number, tokens, look_up(self._table.value("speaker", row.number), self._speakers, "speaker")
            )
        # If the model has only one speaker, the row need not name it.
        return _Item(row.number, tokens, next(iter(self._speakers.values())) if len(self._speakers) == 1 else None)

    def collate(self, items: list[_Item]) -> TextToSpeechBatch:
        items.sort(key=lambda item: -len(item.tokens))
        rows, speakers = (
            [item.row for item in items],
            [item.speaker_id for item in items if item.speaker_id is not None],
        )
        return TextToSpeechBatch(
            **self.fields.common(rows),
            texts=self.fields.column("text", rows),
            tokens=pad_ids([item.tokens for item in items], self._speller.ids.get(BLANK, 0)),
            token_lengths=long_tensor(len(item.tokens) for item in items),
            features=None,
            feature_lengths=None,
            speaker_ids=long_tensor(speakers) if speakers else None,
        )
