"""Writes a window's target in the tokens that Whisper was trained on.

<|startofprev|> earlier words<|startoftranscript|><|en|><|transcribe|><|0.00|> some words<|2.40|><|2.70|> more<|4.00|>
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from speech_datamodule.table.segment_cells import TOLERANCE_SECONDS
from speech_datamodule.table.table import Table
from speech_datamodule.text.pretrained import TIMESTAMP_SHAPE, PretrainedTokenizer
from speech_datamodule.text.prompts import PromptEncoder, values_of
from speech_datamodule.text.scanning import row_texts
from speech_datamodule.text.spacing import needs_space_before
from speech_datamodule.text.targets import Target

WHISPER_SECONDS = 30.0
WHISPER_TOKENS = 448
_STEP_SECONDS = 0.02
# The end token, and <|notimestamps|>.
_ADDED_TOKENS = 2


class Counts(NamedTuple):
    """For each row: the tokens of its text, what a target adds besides timestamps, and if it has any already."""

    text: np.ndarray
    added: np.ndarray
    has_timestamps: np.ndarray


@dataclasses.dataclass
class TimedTargets:
    """`limit` is the most tokens that the decoder takes, with the one that it starts from."""

    tokenizer: PretrainedTokenizer
    prompts: PromptEncoder | None
    limit: int

    def __post_init__(self) -> None:
        ids = self.tokenizer.control_ids()
        self._no_timestamps = ids["<|notimestamps|>"]
        self._previous = ids["<|startofprev|>"]
        # Older vocabularies do not list the timestamps, but their models have them in the same place.
        self._first_timestamp = ids.get("<|0.00|>", self._no_timestamps + 1)

    @property
    def most_previous(self) -> int:
        """As in Whisper's own decoding, with the token that ends them."""
        return self.limit // 2

    def target(
        self,
        prompt: Sequence[int],
        texts: Sequence[str],
        times: tuple[Sequence[float], Sequence[float]] | None,
        previous: Sequence[str],
    ) -> Target:
        """`times` are the texts' starts and ends. A lone segment that is too long for timestamps has none."""
        pieces = list(map(self._encoded, texts))
        head = [token for token in prompt if token != self._no_timestamps]
        body = self._with_timestamps(pieces, *times) if times else []
        if not body or len(head) + len(body) + _ADDED_TOKENS > self.limit:
            head.append(self._no_timestamps)
            body = [token for piece in pieces for token in piece]
        body.append(self.tokenizer.eos_id)

        start = self.tokenizer.decoder_start_id
        if self.prompts and self.prompts.decoder_start_id is not None:
            start = self.prompts.decoder_start_id
        room = min(self.most_previous, self.limit - 1 - len(head) - len(body)) - 1
        earlier = self._encoded(*previous) if previous else []
        if earlier and room > 0:
            head = [*earlier[-room:], start, *head]
            start = self._previous
        return Target(head + body, len(head), start)

    def count(self, table: Table, rows: range) -> np.ndarray:
        """Returns the fields of `Counts` for each row."""
        counts = np.zeros((len(rows), len(Counts._fields)), np.int64)
        counts[:, 1] = _ADDED_TOKENS
        if self.prompts:
            columns = self.prompts.prompt.columns_in(table)
            is_written = self._no_timestamps in self.prompts.encode(values_of(table, columns, rows.start))
            counts[:, 1] += self.prompts.lengths(table, rows) - is_written
        for numbers, texts in row_texts(table, rows):
            counts[numbers - rows.start, 0] = [len(self._encoded(text)) for text in texts]
            counts[numbers - rows.start, 2] = [self._has_timestamps(text) for text in texts]
        return counts

    def _has_timestamps(self, text: str) -> bool:
        return "<|" in text and bool(TIMESTAMP_SHAPE.search(self.tokenizer.prepared(text)))

    def _encoded(self, *texts: str) -> list[int]:
        written = ""
        for text in texts:
            prepared = self.tokenizer.prepared(text).strip()
            if prepared and needs_space_before(prepared):
                written += " "
            written += prepared
        return self.tokenizer.encode_as_written(written)

    def _with_timestamps(self, pieces: list[list[int]], starts: Sequence[float], ends: Sequence[float]) -> list[int]:
        """Timestamps never go back, so segments that overlap share one pair."""
        if max(ends) - starts[0] > WHISPER_SECONDS + _STEP_SECONDS / 2:
            return []
        ids: list[int] = []
        latest = starts[0]
        for piece, start, end in zip(pieces, starts, ends, strict=True):
            if not piece:
                continue
            if ids and start < latest - TOLERANCE_SECONDS / 2:
                ids.pop()
            else:
                ids.append(self._timestamp(max(start, latest) - starts[0]))
            latest = max(latest, end)
            ids += [*piece, self._timestamp(latest - starts[0])]
        return ids

    def _timestamp(self, seconds: float) -> int:
        return self._first_timestamp + round(seconds / _STEP_SECONDS)
