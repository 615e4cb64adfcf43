"""Finds the phones, speakers and statistics of a synthesis corpus, in files or from the training data."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.corpus.labels import number_labels
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.features.normalize import Moments
from speech_datamodule.formats.parsers.label_files import read_id_map
from speech_datamodule.formats.readers.paddle_tts import FILES_BESIDE
from speech_datamodule.frontend.statistics import cached_moments
from speech_datamodule.pipeline.counting import as_columns, counted
from speech_datamodule.pipeline.split import Split
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.tasks.text_to_speech.reader import SynthesisReader
from speech_datamodule.tasks.text_to_speech.records import Synthesis, record_of
from speech_datamodule.tasks.text_to_speech.spelling import PhoneCounter, Speller
from speech_datamodule.tasks.text_to_speech.utterances import Scaler, UtteranceMaker, read_scaler
from speech_datamodule.text import phones
from speech_datamodule.util.errors import DataError, SettingsError
from speech_datamodule.util.reporting import progress

# The settings that decide which rows are scanned for phones and statistics, and what is found in them.
_IN_CACHE_KEYS = ("batching", "filter", "n_frames_unit", "tokens", "sample_rate", "hop_length", "spectrogram")
_ROWS_LOOKED_AT = 200


class SynthesisAssets:
    def __init__(self, reader: Reader) -> None:
        assert isinstance(reader, SynthesisReader)
        self.reader = reader
        self._config = reader.config

    def symbols(self) -> dict[str, Any]:
        """Returns the `ids` of the phones, and the vocabulary's `size`."""
        return self.reader.assets.get("phones", self._cached_symbols)

    def speakers(self) -> Mapping[str, int]:
        def number() -> dict[str, int]:
            if path := self.file("speakers"):
                return read_id_map(path)
            speakers = self.reader.asset_corpus().distinct("speaker")
            return number_labels(speakers, "as_written" if self.stage == "normalised" else "by_text")

        return self.reader.assets.get("speakers", number)

    def statistics(self, split: Split) -> dict[str, Any]:
        """Returns the means and scales of `feats`, `pitch` and `energy`, each of which may be None."""

        def compute() -> list[list[float]]:
            corpus, rows = self.reader.training_corpus(), split.training_plan().rows
            values = self.synthesis(corpus, {}).raw_features
            return cached_moments(self.reader, corpus, rows, values, self._described_settings(), Moments.scaler)[""]

        def find() -> dict[str, Any]:
            stage, normalize = self.stage, self._config.normalize
            files = {"feats": "stats", "pitch": "pitch_stats", "energy": "energy_stats"}
            found: dict[str, Any] = {
                field: (path := self.file(name)) and read_scaler(path) for field, name in files.items()
            }
            if normalize is False and stage != "normalised":
                found["feats"] = None
            elif not found["feats"] and (stage == "raw" or (normalize and stage is None)):
                self.reader.require("train")
                found["feats"] = compute()
            return found | {"is_normalised": stage == "normalised"}

        return self.reader.assets.get("statistics", find)

    @property
    def stage(self) -> str | None:
        """Whether the data is `raw` or `normalised` metadata. It is None for a manifest of audio."""
        return self.reader.first_corpus().tables[0].facts.synthesis_stage

    def file(self, name: str) -> Path | None:
        """Returns the file that a setting names, or else the one that the normaliser left beside its metadata."""
        if getattr(self._config, name):
            return self.reader.paths.file(getattr(self._config, name))
        if name not in FILES_BESIDE or self.stage != "normalised":
            return None
        return self.reader.paths.file_in(self.reader.first_corpus().tables[0].folder, FILES_BESIDE[name])

    def records(self, corpus: Corpus) -> Iterator[dict[str, Any]]:
        for table in corpus.tables:
            rows = range(len(table))
            if table.facts.is_text_only:
                speller = self.speller()
                yield from ({"phones": speller.symbols_of_row(table, index)} for index in rows)
            else:
                yield from (record_of(table, index, self._config.tokens) for index in rows)

    def token_counts(self, corpus: Corpus) -> np.ndarray:
        """Returns each row's number of tokens without blanks, and with them."""

        def of_table(table: Table) -> np.ndarray:
            speller = self.speller() if table.facts.is_text_only else None
            tokens, blank = speller.tokens if speller else self._config.tokens, self._blank(table)
            # A function can change and keep its name, so its counts are not cached.
            key = None if callable(tokens) else ["synthesis", table.version, tokens, blank]
            count = PhoneCounter(tokens, blank, speller)
            return counted(table, count, self._config.loader, self._config.cache, key, width=2)

        return as_columns(list(map(of_table, corpus.tables)))

    def speller(self) -> Speller:
        tokens = self._config.tokens
        blank: Any = self._config.blank
        if tokens == "auto":
            tokens = self.spelling()["tokens"]
        if blank == "auto":
            blank = self.spelling()["blank"]
        return Speller(tokens=tokens, blank=blank, ids=self.symbols()["ids"])

    def spelling(self) -> dict[str, str]:
        """Returns what `auto` resolved to in training for `tokens` and `blank`, since inference must use the same."""

        def find() -> dict[str, str]:
            try:
                is_restored = self.reader.assets.are_restored
                table = (self.reader.training_corpus() if is_restored else self.reader.first_corpus()).tables[0]
            except DataError as error:
                raise SettingsError(
                    "The checkpoint does not record how training turned text into ids, and the training manifest "
                    f"cannot be read. {error} You can instead give both settings, as in "
                    'from_checkpoint(..., tokens="characters", blank="none").'
                ) from error
            stage = table.facts.synthesis_stage
            blank: phones.Blank = "syllable" if stage else "none"
            if stage == "normalised":
                rows = [record["text"] for record in itertools.islice(self.records(Corpus([table])), _ROWS_LOOKED_AT)]
                blank = phones.blank_in(rows, self.symbols()["ids"].get(phones.BLANK, 0))
            return {"tokens": "phones" if stage or table.column_for("phones") else "characters", "blank": blank}

        return self.reader.assets.get("spelling", find)

    def synthesis(self, corpus: Corpus, scalers: Mapping[str, Scaler], *, allows_unknown: bool = False) -> Synthesis:
        reader = self.reader
        makers = [
            UtteranceMaker(
                locator=reader.locator(table),
                scalers=scalers,
                phones=self.symbols()["ids"],
                speakers=self.speakers(),
                blank=self._blank(table),
                allows_unknown=allows_unknown,
                allows_new_speakers=allows_unknown and bool(self._config.partners),
            )
            for table in corpus.tables
        ]
        return Synthesis(
            rows=reader.rows(corpus),
            makers=makers,
            aligned=list(map(reader.aligned_columns, corpus.tables)),
            tokens=self._config.tokens,
            spectrogram=self._config.spectrogram,
            hop_length=reader.hop_length,
        )

    def _blank(self, table: Table) -> Any:
        blank = self._config.blank
        if table.facts.is_text_only and blank == "auto":
            return self.spelling()["blank"]
        return blank if blank != "auto" else "syllable" if table.facts.synthesis_stage else "none"

    def _survey_symbols(self) -> dict[str, Any]:
        if path := self.file("phones"):
            ids = read_id_map(path)
            return {"ids": ids, "size": max(ids.values()) + 1}
        corpus = self.reader.asset_corpus()
        if corpus.tables[0].facts.is_text_only:
            raise SettingsError(
                "Encoding new text needs the symbols that the model was trained on. Make the DataModule with "
                "from_checkpoint, or set data.train or data.phones."
            )
        if self.stage == "normalised":
            return {"ids": {}, "size": max(table.facts.largest_token for table in corpus.tables) + 1}
        records = progress(self.records(corpus), "Listing tokens")
        seen = {symbol for record in records for symbol in record.get("phones", ())}
        ids = phones.number_phones(symbol for symbol in seen if isinstance(symbol, str))
        return {"ids": ids, "size": max([len(ids), *(int(one) + 1 for one in seen if not isinstance(one, str))])}

    def _cached_symbols(self) -> dict[str, Any]:
        if callable(self._config.tokens) or self.file("phones"):
            return self._survey_symbols()
        tables = [table.version for table in self.reader.asset_corpus().tables]
        return self._config.cache.value("phones", [tables, self._described_settings()], self._survey_symbols)

    def _described_settings(self) -> Any:
        return describe({name: getattr(self._config, name) for name in _IN_CACHE_KEYS})
