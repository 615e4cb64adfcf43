"""Turns text into a synthesis model's tokens, and counts them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from speech_datamodule.table.table import Table
from speech_datamodule.tasks.text_to_speech.records import Tokens, record_of
from speech_datamodule.text.phones import Blank, phone_ids, with_blanks
from speech_datamodule.text.scanning import text_blocks
from speech_datamodule.util.errors import RowError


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


@dataclasses.dataclass(frozen=True)
class PhoneCounter:
    """`speller` is set only for a table of text with no recordings."""

    tokens: Tokens
    blank: Blank
    speller: Speller | None

    def __call__(self, table: Table, rows: range) -> np.ndarray:
        if self.blank == "syllable" or not self._reads_characters(table):
            return np.array([self._counts(self._record(table, index)) for index in rows])
        blocks = text_blocks(table.columns["text"][rows.start : rows.stop])
        lengths = np.concatenate([pc.utf8_length(block).to_numpy() for block in blocks])
        return np.column_stack([lengths, 2 * lengths + 1 if self.blank == "phone" else lengths])

    def _reads_characters(self, table: Table) -> bool:
        if self.speller or table.facts.synthesis_stage or not table.has("text"):
            return False
        column = {"auto": "phones", "characters": "characters"}.get(self.tokens if isinstance(self.tokens, str) else "")
        return column is not None and not table.column_for(column)

    def _record(self, table: Table, index: int) -> dict[str, Any]:
        if self.speller:
            return {"phones": self.speller.symbols_of_row(table, index)}
        return record_of(table, index, self.tokens)

    def _counts(self, record: dict[str, Any]) -> tuple[int, int]:
        if "phones" not in record:
            return len(record.get("text", ())), len(record.get("text", ()))
        phones = record["phones"]
        try:
            return len(phones), len(with_blanks(phones, self.blank))
        except RowError:
            # The error is reported later, when the row is loaded.
            return len(phones), len(phones)
