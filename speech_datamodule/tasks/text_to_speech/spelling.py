"""Encodes text that has no recording into the ids that training would have given it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from speech_datamodule.errors import RowError
from speech_datamodule.manifests.table import Table
from speech_datamodule.tasks.text_to_speech.records import Tokens
from speech_datamodule.text.phones import Blank, phone_ids, with_blanks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Speller:
    """`tokens` is `characters`, a function, or the column of the phones that the model was trained on."""

    tokens: Tokens
    blank: Blank
    ids: Mapping[str, int]

    def symbols(self, text: str) -> list[Any]:
        if callable(self.tokens):
            return list(self.tokens(text))
        return list(text) if self.tokens == "characters" else text.split()

    def symbols_of_row(self, table: Table, index: int) -> list[Any]:
        """If the model needs phones and the table has no column of them, the text itself must be phones."""
        takes_phones = isinstance(self.tokens, str) and self.tokens != "characters"
        column = table.column_for(self.tokens) if takes_phones else None  # type: ignore[arg-type]
        written = table.value(column or "text", index) or ""
        return self.symbols(written) if isinstance(written, str) else list(written)

    def encode(self, symbols: Sequence[Any]) -> list[int]:
        if not symbols:
            raise RowError("it has no text to speak. Fill it in, or remove it.")
        return phone_ids(symbols, with_blanks(symbols, self.blank), self.ids, allows_unknown=True)
