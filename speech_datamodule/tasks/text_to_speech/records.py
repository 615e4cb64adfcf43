"""Turns a row of any manifest into a text-to-speech record, and loads its features and waveform."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.features.mel import span_of
from speech_datamodule.features.spectrogram import Spectrogram
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.sources import Matrix, Sound, as_float
from speech_datamodule.table.blocks import first_where
from speech_datamodule.table.columns import Kind, extra_column, is_extra
from speech_datamodule.table.facts import plain_name
from speech_datamodule.table.table import Table
from speech_datamodule.tasks.text_to_speech.utterances import UtteranceMaker, read_array
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.rng import Draw

Tokens = str | Callable[[str], Sequence[str] | Sequence[int]]

_ARRAY = r"^\s*\[|\.npy|\d(\s+|,\s*[-+]?[\d.]+,|,\s+)\s*[-+]?\d"


def token_column(table: Table, tokens: Tokens) -> str | None:
    """Returns the column that lists each row's tokens, or None if they are made from its text."""
    if not isinstance(tokens, str):
        return None
    return table.column_for("phones" if tokens == "auto" else tokens)


def aligned_columns(table: Table, ignored: Sequence[str]) -> dict[str, str]:
    """Returns the columns of a manifest of audio that hold its durations, pitch, energy and speaker embeddings."""
    if table.facts.synthesis_stage or table.facts.is_text_only:
        return {}
    columns = {}
    for field in ("durations", "pitch", "energy", "spk_emb"):
        column = table.column_for(field)
        if not column or not is_extra(column) or field in map(plain_name, ignored):
            continue
        # A mean pitch, or a word such as "high", only describes the row.
        is_array = table.kind(column) is Kind.ARRAY
        if is_array or first_where(table.columns[column], _look_like_arrays) is not None:
            columns[field] = column
    return columns


def _look_like_arrays(cells: pa.Array) -> pa.Array:
    return pc.match_substring_regex(cells, _ARRAY)


def _array_in(cell: Any, field: str) -> Any:
    """Returns a path as it is, and numbers as a list. In a table they are text, such as `3 4` or `[3, 4]`."""
    if not isinstance(cell, str) or ".npy" in cell:
        return cell
    try:
        return [float(number) for number in re.split(r"[\s,]+", cell.strip(" []"))]
    except ValueError:
        raise RowError(f"its {field} is not a .npy file or a list of numbers. Fix the row.") from None


def record_of(table: Table, index: int, tokens: Tokens) -> dict[str, Any]:
    """Returns a row of PaddleSpeech's metadata as it was written, or any other row in the form of raw metadata."""
    if table.facts.synthesis_stage:
        return json.loads(table.value(extra_column("record"), index))
    column = token_column(table, tokens)
    if not column and not (table.has("text") and (callable(tokens) or tokens in ("auto", "characters"))):
        raise SettingsError(
            f"{table.manifest} has no column for data.tokens={tokens}. Add the column, or change data.tokens."
        )
    written = table.value(column or "text", index) or ""
    if callable(tokens):
        written = tokens(written)
    elif column and isinstance(written, str):
        written = written.split()
    record = {"utt_id": table.value("id", index), "phones": list(written)}
    return record | ({"speaker": speaker} if (speaker := table.value("speaker", index)) else {})


def read_wave(locator: Locator, location: str, sample_rate: int) -> np.ndarray:
    def decode(source: Sound | Matrix) -> np.ndarray:
        if not isinstance(source, Sound) or source.sample_rate != sample_rate:
            found = f"at {source.sample_rate} Hz" if isinstance(source, Sound) else "not audio"
            raise RowError(
                f"it is {found}, but data.sample_rate is {sample_rate}. Set the rate that the features were made at"
            )
        return as_float(source.read(0, source.sample_count))

    stored = read_array(locator, location)
    return locator.read(location, decode) if stored is None else stored.reshape(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Synthesis:
    """Loads a row's features and waveform. There is a maker for each table."""

    rows: SpeechRows
    makers: Sequence[UtteranceMaker]
    # What `aligned_columns` gives for each table.
    aligned: Sequence[Mapping[str, str]]
    tokens: Tokens
    spectrogram: Spectrogram
    hop_length: int

    def raw(self, row: int) -> tuple[dict[str, Any], np.ndarray, np.ndarray | None]:
        """Returns the record, its features before normalising, and the waveform if they were computed from it."""
        number, index = self.rows.corpus.locate(row)
        table = self.rows.corpus.tables[number]
        record = record_of(table, index, self.tokens)
        for field, column in self.aligned[number].items():
            cell = table.value(column, index)
            if cell in (None, ""):
                raise RowError(f"it has no {field}, though other rows do. Fill it in.")
            record[field] = _array_in(cell, field)
        if "feats" in record:
            return record, self.makers[number].features(record), None
        samples = as_float(self.rows.read(row))
        features = self.spectrogram(torch.from_numpy(samples), self.rows.extractor.sample_rate, self.hop_length).numpy()
        return record, features, span_of(samples, 0, len(features) * self.hop_length, "constant")

    def raw_features(self, row: int, draw: Draw) -> np.ndarray:
        return self.raw(row)[1]
