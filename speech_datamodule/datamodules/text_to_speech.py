"""The DataModule for speech synthesis."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from speech_datamodule.datamodules.audio_base import AudioDataModule, AudioOptions
from speech_datamodule.datamodules.base import Group
from speech_datamodule.datamodules.builder import Serving
from speech_datamodule.datamodules.checkpoint import describe
from speech_datamodule.datamodules.components import component
from speech_datamodule.datamodules.planning import Training, token_rules
from speech_datamodule.datamodules.row_lengths import Lengths
from speech_datamodule.datamodules.speakers import number_labels
from speech_datamodule.datamodules.statistics import compute_moments
from speech_datamodule.datamodules.text_to_speech_builder import (
    Synthesis,
    TextToSpeechBuilder,
    Tokens,
    read_wave,
    record_of,
)
from speech_datamodule.datamodules.utterances import Scaler, UtteranceMaker, read_array, read_scaler
from speech_datamodule.errors import RowError, SettingsError
from speech_datamodule.features.spectrogram import Spectrogram
from speech_datamodule.features.waveform import Waveform
from speech_datamodule.manifests.labels import read_id_map
from speech_datamodule.manifests.paddle_tts import ARRAY_FIELDS, FILES_BESIDE
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.options import PathLike, checked
from speech_datamodule.reporting import progress
from speech_datamodule.sampling.mixing import Mixing
from speech_datamodule.text.phones import Blank, number_phones

if TYPE_CHECKING:
    from typing_extensions import Unpack

_USUAL_HOP = 256
_MOST_ROWS_TRIED = 64


class TextToSpeechDataModule(AudioDataModule):
    """Serves `TextToSpeechBatch`. docs/text-to-speech.md describes each argument, under the config key of its name."""

    _kind = "TextToSpeechDataModule"
    _asset_settings = (*AudioDataModule._asset_settings, *FILES_BESIDE, "pitch_stats", "energy_stats")

    def __init__(
        self,
        *,
        stats: PathLike | None = None,
        pitch_stats: PathLike | None = None,
        energy_stats: PathLike | None = None,
        phones: PathLike | None = None,
        speakers: PathLike | None = None,
        normalize: bool | None = None,
        blank: Blank | Literal["auto"] = "auto",
        tokens: Tokens | Mapping[str, Any] = "auto",
        sample_rate: int = 22050,
        hop_length: int | None = None,
        spectrogram: Spectrogram | Group = None,
        waveforms: bool = True,
        window_frames: int | None = None,
        mixing: Mixing | Group = None,
        **shared: "Unpack[AudioOptions]",
    ) -> None:
        super().__init__(**shared)
        files = {
            "stats": stats,
            "pitch_stats": pitch_stats,
            "energy_stats": energy_stats,
            "phones": phones,
            "speakers": speakers,
        }
        self._files = {name: checked(f"data.{name}", path, PathLike | None) for name, path in files.items()}
        self.normalize: bool | None = checked("data.normalize", normalize, bool | None)
        self.blank = checked("data.blank", blank, Blank | Literal["auto"])
        self.tokens: Tokens = (
            component(tokens, "data.tokens", {})
            if isinstance(tokens, Mapping)
            else checked("data.tokens", tokens, Tokens)
        )
        self.sample_rate: int = checked("data.sample_rate", sample_rate, int)
        self._given_hop: int | None = checked("data.hop_length", hop_length, int | None)
        self.window_frames: int | None = checked("data.window_frames", window_frames, int | None)
        self.waveforms: bool = checked("data.waveforms", waveforms, bool)
        for name, value in (("sample_rate", sample_rate), ("hop_length", hop_length), ("window_frames", window_frames)):
            if value is not None and value < 1:
                raise SettingsError(f"data.{name} is {value}. Set it to 1 or more.")
        self.features = Waveform(sample_rate=sample_rate)
        self.spectrogram, self.mixing = Spectrogram.of(spectrogram), Mixing.of(mixing)
        self.spectrogram.require(
            "f_max", (self.spectrogram.f_max or 0) <= sample_rate / 2, "half of data.sample_rate or less"
        )
        self.filter.require_unset("it is for recognition", "ctc_subsampling")

    @property
    def feature_size(self) -> int:
        return self._layout()["width"]

    @property
    def hop_length(self) -> int:
        return self._given_hop or self._layout()["hop_length"]

    @property
    def phones(self) -> Mapping[str, int]:
        return self._symbols()["ids"]

    @property
    def vocab_size(self) -> int:
        return self._symbols()["size"]

    @property
    def speakers(self) -> Mapping[str, int]:
        def number() -> dict[str, int]:
            if path := self._asset_file("speakers"):
                return read_id_map(path)
            corpus = self._first_corpus()
            return number_labels(corpus, "speaker", are_numbers=self._kind_of_data() == "normalised")

        return self._asset("speakers", number)

    @property
    def num_speakers(self) -> int:
        return max(self.speakers.values(), default=-1) + 1

    def denormalize(self, features: torch.Tensor) -> torch.Tensor:
        """(..., feature_size) back on the scale that a vocoder expects."""
        statistics = self._statistics()
        if statistics["feats"] is None:
            if statistics["is_normalised"]:
                raise SettingsError("The statistics of this normalised metadata are unknown. Name them in data.stats.")
            return features
        scaler = Scaler(statistics["feats"])
        return features * features.new_tensor(scaler.scale) + features.new_tensor(scaler.mean)

    def _settings(self) -> dict[str, Any]:
        names = ("normalize", "blank", "tokens", "sample_rate", "spectrogram", "waveforms", "window_frames", "mixing")
        return (
            super()._settings()
            | self._files
            | {name: getattr(self, name) for name in names}
            | {"hop_length": self._given_hop}
        )

    def _columns_read(self) -> list[str]:
        tokens = [] if callable(self.tokens) else ["phones" if self.tokens == "auto" else self.tokens]
        return [*super()._columns_read(), *self.mixing.columns, *tokens]

    def _further_columns(self, table: Table) -> dict[str, str | None]:
        def of_records() -> str:
            # Of the arrays, only which ones a record has: their paths may change.
            total = hashlib.sha256()
            for record in map(json.loads, table.values("extra:record")):
                total.update(repr([record.get("durations"), [name in record for name in ARRAY_FIELDS]]).encode())
            return total.hexdigest()[:24]

        columns = super()._further_columns(table)
        if "metadata" in table.notes:
            columns["durations or arrays"] = self._cache.value("digest", [table.cached.name, "records"], of_records)
        return columns

    def _make_assets(self) -> None:
        _ = self._layout(), self._symbols(), self.speakers, self._statistics()

    def _kind_of_data(self) -> str:
        return self._first_corpus().tables[0].notes.get("metadata", "audio")

    def _asset_file(self, name: str) -> Path | None:
        if self._files[name]:
            return self._file(self._files[name])
        if name not in FILES_BESIDE or self._kind_of_data() != "normalised":
            return None
        return self._file_in(self._first_corpus().tables[0].folder, FILES_BESIDE[name])

    def _records(self, corpus: Corpus) -> Iterator[dict[str, Any]]:
        return (record_of(table, index, self.tokens) for table in corpus.tables for index in range(len(table)))

    def _layout(self) -> dict[str, int]:
        def measure() -> dict[str, int]:
            table, failures = self._first_corpus().tables[0], []
            if "metadata" not in table.notes:
                return {"width": self.spectrogram.feature_size, "hop_length": _USUAL_HOP}
            locator = self._locator(table)
            # The longest rows tell the hop most exactly.
            for index in np.argsort(-table.columns["n_frames"].to_numpy(), kind="stable")[:_MOST_ROWS_TRIED].tolist():
                record = record_of(table, index, self.tokens)
                try:
                    features = read_array(locator, record["feats"])
                    if features is None or features.ndim != 2 or not len(features):
                        raise RowError(f"{record['feats']} is not a .npy of (frames, bins). Extract it again.")
                    tells_hop = "wave" in record and self.waveforms and not self._given_hop
                    hop = (
                        round(len(read_wave(locator, record["wave"], self.sample_rate)) / len(features))
                        if tells_hop
                        else _USUAL_HOP
                    )
                    return {"width": features.shape[1], "hop_length": max(hop, 1)}
                except RowError as error:
                    failures.append(f"{table.describe(index)}: {error}")
            raise RowError(failures[0])

        return self._asset("layout", measure)

    def _symbols(self) -> dict[str, Any]:
        def survey() -> dict[str, Any]:
            if path := self._asset_file("phones"):
                ids = read_id_map(path)
                return {"ids": ids, "size": max(ids.values()) + 1}
            corpus = self._first_corpus()
            if self._kind_of_data() == "normalised":
                return {"ids": {}, "size": max(table.notes["largest"]["token"] for table in corpus.tables) + 1}
            seen = {
                symbol
                for record in progress(self._records(corpus), "Listing tokens")
                for symbol in record.get("phones", ())
            }
            ids = number_phones(symbol for symbol in seen if isinstance(symbol, str))
            return {
                "ids": ids,
                "size": max([len(ids), *(int(symbol) + 1 for symbol in seen if not isinstance(symbol, str))]),
            }

        return self._asset("phones", lambda: self._cached("phones", self._first_corpus, survey))

    def _cached(self, kind: str, corpus: Callable[[], Corpus], compute: Callable[[], Any]) -> Any:
        if callable(self.tokens) or self._asset_file(kind):
            return compute()
        key = [[table.cached.name, self._locator(table).folders] for table in corpus().tables]
        return self._cache.value(kind, [key, describe(self._settings())], compute)

    def _statistics(self) -> dict[str, Any]:
        def compute() -> list[list[float]]:
            corpus = self._training_corpus()
            synthesis = self._synthesis(corpus, {})
            moments = compute_moments(self._serving(corpus), self._training().rows, synthesis.raw_features, self.loader)
            return moments[""].scaler()

        def find() -> dict[str, Any]:
            kind, files = self._kind_of_data(), {"feats": "stats", "pitch": "pitch_stats", "energy": "energy_stats"}
            found: dict[str, Any] = {
                field: (path := self._asset_file(name)) and read_scaler(path) for field, name in files.items()
            }
            if self.normalize is False and kind != "normalised":
                found["feats"] = None
            elif not found["feats"] and (kind == "raw" or (self.normalize and kind == "audio")):
                found["feats"] = self._cached("stats", self._training_corpus, compute)
            return found | {"is_normalised": kind == "normalised"}

        return self._asset("statistics", find)

    def _declared(self, table: Table) -> Lengths:
        if "metadata" in table.notes:
            return Lengths(table.columns["n_frames"].to_numpy(), self._step_seconds())
        return super()._declared(table)

    def _step_seconds(self) -> float:
        return self.hop_length / self.sample_rate

    def _plan_training(self, corpus: Corpus) -> Training:
        measured = self._measured(corpus)
        rules, tokens = self._filter_rules(corpus, measured.lengths), None
        if self.filter.max_tokens or self.batching.token_groups:
            tokens = np.array([len(record.get("phones") or record.get("text", ())) for record in self._records(corpus)])
            rules |= token_rules(tokens, self.filter)
        return measured.training(rules, self.mixing, self.batching, self.seed, self._plan_version, tokens)

    def _synthesis(self, corpus: Corpus, scalers: Mapping[str, Scaler]) -> Synthesis:
        makers: Sequence[UtteranceMaker] = [
            UtteranceMaker(
                locator=self._locator(table),
                scalers=scalers,
                phones=self.phones,
                speakers=self.speakers,
                blank=self.blank if self.blank != "auto" else "syllable" if "metadata" in table.notes else "none",
            )
            for table in corpus.tables
        ]
        return Synthesis(
            rows=self._rows(corpus),
            makers=makers,
            tokens=self.tokens,
            spectrogram=self.spectrogram,
            hop_length=self.hop_length,
        )

    def _builder(self, serving: Serving, *, is_training: bool) -> TextToSpeechBuilder:
        scalers = {field: Scaler(rows) for field in ("feats", "pitch", "energy") if (rows := self._statistics()[field])}
        return TextToSpeechBuilder(
            serving,
            self._synthesis(serving.corpus, scalers),
            self.batching,
            width=self.feature_size,
            waveforms=self.waveforms,
            window_frames=self.window_frames if is_training else None,
        )

    def _summary_sections(self) -> list[str]:
        return [
            f"Feature size: {self.feature_size}. Hop: {self.hop_length}. "
            f"Tokens: {self.vocab_size}. Speakers: {self.num_speakers}."
        ]
