"""Reads PaddleSpeech's metadata, or any speech manifest, for synthesis."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest, Source
from speech_datamodule.corpus.lengths import Lengths
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.features.contracts import Waveform
from speech_datamodule.formats.mapping import require_one_text
from speech_datamodule.formats.readers.paddle_tts import ARRAY_FIELDS
from speech_datamodule.formats.readers.sentences import read_sentences
from speech_datamodule.table.columns import extra_column
from speech_datamodule.table.table import Table
from speech_datamodule.tasks.text_to_speech.records import aligned_columns, read_wave, record_of, token_column
from speech_datamodule.tasks.text_to_speech.settings import USUAL_HOP, SynthesisSettings
from speech_datamodule.tasks.text_to_speech.utterances import read_array
from speech_datamodule.util.errors import RowError

_MOST_ROWS_TRIED = 64
# Text with no audio is batched as if it were spoken at this pace.
_SECONDS_PER_CHARACTER = 0.07


class SynthesisReader(SpeechReader):
    """PaddleSpeech's metadata counts frames, so its rows have no length in seconds until the hop is known."""

    config: SynthesisSettings

    def __init__(self, config: SynthesisSettings) -> None:
        super().__init__(config, Waveform(sample_rate=config.sample_rate))

    @property
    def feature_size(self) -> int:
        return self.layout()["width"]

    @property
    def hop_length(self) -> int:
        return self.config.hop_length or self.layout()["hop_length"]

    def layout(self) -> dict[str, int]:
        return self.assets.get("layout", self._measure_layout)

    def require_clear_text(self, table: Table, options: Manifest) -> None:
        if not token_column(table, self.config.tokens):
            require_one_text(table, options, is_for_synthesis=True)

    def aligned_columns(self, table: Table) -> dict[str, str]:
        # A table of only the rows that are kept has a longer key than its source's.
        key = max((key for key in self.sources if table.key.startswith(key)), key=len)
        return aligned_columns(table, self._options(key).ignore)

    def whole_table(self, key: str) -> Table:
        source = self.sources[key]
        if [role for role, keys in self.splits.items() if key in keys] == ["predict"] and (
            given := self._text_in(source)
        ) is not None:
            column = (
                self.config.tokens
                if isinstance(self.config.tokens, str) and self.config.tokens not in ("auto", "characters")
                else "phones"
            )
            if table := read_sentences(self.config.cache, str(source.name), given, self._options(key), column):
                table.key = key
                return table
        return super().whole_table(key)

    def step_seconds(self) -> float:
        return self.hop_length / self.extractor.sample_rate

    def declared_lengths(self, table: Table, *, skips: bool = False) -> Lengths:
        if table.facts.is_text_only:
            column = "text" if table.has("text") else table.column_for("phones") or "id"
            return Lengths(pc.utf8_length(table.columns[column]).to_numpy().clip(1), _SECONDS_PER_CHARACTER)
        if table.facts.synthesis_stage:
            return Lengths(table.columns["n_frames"].to_numpy(), self.step_seconds())
        return super().declared_lengths(table, skips=skips)

    def column_digests(self, table: Table, names: Sequence[str]) -> dict[str, str | None]:
        def of_records() -> str:
            # The arrays' paths may change, so the digest has only which arrays each record has.
            total = hashlib.sha256()
            for record in map(json.loads, table.values(extra_column("record"))):
                total.update(repr([record.get("durations"), [name in record for name in ARRAY_FIELDS]]).encode())
            return total.hexdigest()[:24]

        columns = super().column_digests(table, names)
        for field, column in self.aligned_columns(table).items():
            # Paths are left out, so that a corpus can be moved.
            if not str(table.value(column, 0)).endswith(".npy"):
                columns[field] = table.column_digest(column, self.config.cache)
        if table.facts.synthesis_stage:
            columns["durations or arrays"] = self.config.cache.value(
                "digest", [table.cached.name, "records"], of_records
            )
        return columns

    def _text_in(self, source: Source) -> Path | pa.Table | None:
        """Returns the Arrow table or the local file that a source names, or None for anything else."""
        if not isinstance(source.path, str):
            return source.path if isinstance(source.path, pa.Table) else None
        paths = self.paths if source.root is None else self.paths.under(str(source.root))
        return None if paths.url(source.path) else paths.manifest(source.path)

    def _measure_layout(self) -> dict[str, int]:
        # This reads the whole table, since selecting rows may itself need their lengths in seconds.
        key = next((key for keys in self.splits.values() for key in keys), None)
        table, failures = self.first_corpus().tables[0] if key is None else self.whole_table(key), []
        if not table.facts.synthesis_stage:
            return {"width": self.config.spectrogram.feature_size, "hop_length": USUAL_HOP}
        locator = self.locator(table)
        # The longest rows give the best estimate of the hop.
        for index in np.argsort(-table.columns["n_frames"].to_numpy(), kind="stable")[:_MOST_ROWS_TRIED].tolist():
            record, hop = record_of(table, index, self.config.tokens), USUAL_HOP
            try:
                features = read_array(locator, record["feats"])
                if features is None or features.ndim != 2 or not len(features):
                    raise RowError(f"{record['feats']} is not a .npy of (frames, bins). Extract it again.")
                if "wave" in record and self.config.waveforms and not self.config.hop_length:
                    hop = round(len(read_wave(locator, record["wave"], self.extractor.sample_rate)) / len(features))
                return {"width": features.shape[1], "hop_length": max(hop, 1)}
            except RowError as error:
                failures.append(f"{table.describe(index)}: {error}")
        raise RowError(failures[0])
