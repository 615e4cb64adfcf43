"""The task that serves phones or characters, with their spectrogram and waveform."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from speech_datamodule.corpus.labels import count_classes
from speech_datamodule.pipeline.planner import Planner
from speech_datamodule.pipeline.report import Report
from speech_datamodule.pipeline.row import Row
from speech_datamodule.pipeline.split import Split
from speech_datamodule.pipeline.task import Task
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.tasks.built_in import BuiltInTask
from speech_datamodule.tasks.text_to_speech.assets import SynthesisAssets
from speech_datamodule.tasks.text_to_speech.batch import TextToSpeechBatch
from speech_datamodule.tasks.text_to_speech.records import read_wave
from speech_datamodule.tasks.text_to_speech.spelling import Speller
from speech_datamodule.tasks.text_to_speech.utterances import Scaler, Utterance
from speech_datamodule.text.phones import BLANK, look_up, unknown_phones
from speech_datamodule.util.errors import DataError, RowError
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.batch import Usage
from speech_datamodule.workers.padding import long_tensor, pad_ids, pad_rows


class _Item(NamedTuple):
    row: int
    utterance: Utterance
    waveform: np.ndarray | None
    window_start: int
    embedding: np.ndarray | None
    prompt: "_Item | None" = None


def _rounds_up(split: Split) -> bool:
    """A spectrogram ends with a partial frame. Stored features declare their number of frames."""
    return not all(table.facts.synthesis_stage for table in split.corpus.tables)


class TextToSpeech(BuiltInTask):
    needs_text = True

    def __init__(self, assets: SynthesisAssets) -> None:
        self._assets = assets

    # Batches

    def for_split(self, split: Split) -> Task:
        assets = self._assets
        table = split.corpus.tables[0]
        if not split.is_training:
            symbols = (symbol for record in assets.records(split.kept.corpus) for symbol in record.get("phones", ()))
            split.warn(unknown_phones(symbols, assets.symbols()["ids"], table.manifest))
        if table.facts.is_text_only:
            return _TextOnly(assets.speller(), assets.speakers()).for_split(split)
        return super().for_split(split)

    def prepare(self, split: Split) -> None:
        assets = self._assets
        # The workers need none of the reader that it holds.
        del self._assets
        statistics = assets.statistics(split)
        scalers = {field: Scaler(statistics[field]) for field in ("feats", "pitch", "energy") if statistics[field]}
        self._synthesis = assets.synthesis(split.corpus, scalers, allows_unknown=not split.is_training)
        self._width = assets.reader.feature_size
        self._step_seconds = assets.reader.step_seconds()
        self._batching = split.config.batching
        self._waveforms = split.config.waveforms
        self._window_frames = split.config.window_frames if split.is_training else None
        self._has_prompts = bool(split.config.partners)

    def load(self, row: Row, draw: Draw) -> _Item:
        item = self._item(row, draw, self._window_frames)
        if not self._has_prompts:
            return item
        prompt = row.partner("prompt")
        try:
            return item._replace(prompt=self._item(prompt, draw, None))
        except RowError as error:
            raise RowError(f"its prompt is {self.fields.corpus.describe(prompt.number)}: {error}") from error

    def _item(self, row: Row, draw: Draw, window_frames: int | None) -> _Item:
        record, features, wave = self._synthesis.raw(row.number)
        maker, hop = self._synthesis.makers[self.fields.corpus.locate(row.number)[0]], self._synthesis.hop_length
        utterance, start = maker.make(record, features), 0
        if features.shape[1] != self._width:
            raise RowError(f"it has {features.shape[1]} bins, but the corpus has {self._width}. Extract it again.")
        if self._waveforms and "wave" in record:
            wave = read_wave(maker.locator, record["wave"], self._synthesis.rows.extractor.sample_rate)
            if abs(len(wave) - len(features) * hop) > hop:
                raise RowError(
                    f"{record['wave']} has {len(wave)} samples for {len(features)} frames, about "
                    f"{len(wave) / len(features):.0f} a frame, but data.hop_length is {hop}. "
                    "Set it to the hop that the features were made with."
                )
        if wave is not None and window_frames:
            start = int(draw.generator("window").integers(max(0, len(features) - window_frames) + 1))
            wave = wave[start * hop : (start + window_frames) * hop]
        embedding = maker.array(record["spk_emb"], "spk_emb").reshape(-1) if "spk_emb" in record else None
        return _Item(row.number, utterance, wave if self._waveforms else None, start, embedding)

    def collate(self, items: list[_Item]) -> TextToSpeechBatch:
        items.sort(key=lambda item: -len(item.utterance.features))
        batch = self._batch(items, self._window_frames)
        if self._has_prompts:
            batch.prompt = self._batch([item.prompt for item in items if item.prompt], None)
        return batch

    def _batch(self, items: list[_Item], window_frames: int | None) -> TextToSpeechBatch:
        rows, utterances = [item.row for item in items], [item.utterance for item in items]
        hop = self._synthesis.hop_length
        frames = self._batching.padded_steps(max(len(one.features) for one in utterances), self._step_seconds)

        def all_or_none(name: str, values: list[Any]) -> Any:
            if 0 < (missing := sum(value is None for value in values)) < len(values):
                lacking = rows[[value is None for value in values].index(True)]
                raise DataError(
                    f"{self.fields.corpus.describe(lacking)} has no {name}, though other rows do. "
                    "Give it to every row or to none."
                )
            return None if missing else values

        def contour(name: str) -> torch.Tensor | None:
            values = all_or_none(name, [getattr(utterance, name) for utterance in utterances])
            if not values:
                return None
            by_token = all(len(value) == len(u.tokens) for value, u in zip(values, utterances, strict=True))
            if not by_token and any(len(value) != len(u.features) for value, u in zip(values, utterances, strict=True)):
                raise DataError(
                    f"{self.fields.corpus.describe(rows[0])}: its batch has {name} both by phone and by frame. "
                    "Give every row the same kind."
                )
            return pad_rows(values, 0 if by_token else frames)

        waves = all_or_none("wave", [item.waveform for item in items])
        durations = all_or_none("durations", [utterance.durations for utterance in utterances])
        speakers = all_or_none("speaker", [utterance.speaker_id for utterance in utterances])
        embeddings = all_or_none("spk_emb", [item.embedding for item in items])
        if embeddings and len(set(map(len, embeddings))) > 1:
            raise DataError(
                f"{self.fields.corpus.describe(rows[0])}: its batch has spk_emb of several sizes. "
                "Make all the speaker embeddings with one model."
            )
        return TextToSpeechBatch(
            **self.fields.common(rows),
            texts=self._texts(rows),
            tokens=pad_ids(
                [utterance.tokens for utterance in utterances], self._synthesis.makers[0].phones.get(BLANK, 0)
            ),
            token_lengths=long_tensor(len(utterance.tokens) for utterance in utterances),
            features=pad_rows([utterance.features for utterance in utterances], frames),
            feature_lengths=long_tensor(len(utterance.features) for utterance in utterances),
            waveforms=waves and pad_rows(waves, (window_frames or frames) * hop),
            waveform_lengths=waves and long_tensor(map(len, waves)),
            window_starts=long_tensor(item.window_start for item in items) if waves and window_frames else None,
            durations=durations and pad_ids(durations, 0),
            pitch=contour("pitch"),
            energy=contour("energy"),
            speaker_ids=speakers and long_tensor(speakers),
            speaker_embeddings=embeddings and pad_rows(embeddings),
        )

    def _texts(self, rows: list[int]) -> list[str] | None:
        """Returns None for PaddleSpeech's metadata, which has phones or ids in place of text."""
        is_metadata = any(table.facts.synthesis_stage for table in self.fields.corpus.tables)
        return None if is_metadata else self.fields.column("text", rows)

    def measure_batch(self, batch: TextToSpeechBatch) -> Usage:
        assert batch.features is not None and batch.feature_lengths is not None
        return Usage(batch.rows.tolist(), batch.feature_lengths.tolist(), batch.features.shape[1], self._step_seconds)

    # Planning

    def plan_batches(self, split: Split, planner: Planner) -> Training | Evaluation:
        if not planner.needs_tokens:
            return planner.by_length(pads_partners_apart=True)
        plain, with_blanks = self._assets.token_counts(split.corpus)
        tokens = with_blanks if split.config.batching.caps_tokens else plain
        return planner.by_length(
            tokens=tokens, filtered_tokens=plain, rounds_up=_rounds_up(split), pads_partners_apart=True
        )

    def columns_read(self, split: Split) -> list[str]:
        tokens = split.config.tokens
        if callable(tokens):
            return []
        return ["phones" if tokens == "auto" else tokens]

    def make_report(self, split: Split) -> Report:
        return _SynthesisReport(split, self._assets)


class _TextItem(NamedTuple):
    row: int
    tokens: list[int]
    speaker_id: int | None


class _TextOnly(BuiltInTask):
    """Serves text with no audio. An evaluation set is a single table, so a row's number is also its index in it."""

    def __init__(self, speller: Speller, speakers: Mapping[str, int]) -> None:
        self._speller = speller
        self._speakers = speakers

    def prepare(self, split: Split) -> None:
        (self._table,) = split.corpus.tables

    def load(self, row: Row, draw: Draw) -> _TextItem:
        tokens = self._speller.encode(self._speller.symbols_of_row(self._table, row.number))
        if self._speakers and self._table.has("speaker"):
            return _TextItem(
                row.number, tokens, look_up(self._table.value("speaker", row.number), self._speakers, "speaker")
            )
        # If the model has only one speaker, the row need not name it.
        return _TextItem(row.number, tokens, next(iter(self._speakers.values())) if len(self._speakers) == 1 else None)

    def collate(self, items: list[_TextItem]) -> TextToSpeechBatch:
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


class _SynthesisReport(Report):
    def __init__(self, split: Split, assets: SynthesisAssets) -> None:
        super().__init__(split)
        self._assets = assets

    def summary(self) -> list[str]:
        assets = self._assets
        return [
            f"Feature size: {assets.reader.feature_size}. Hop: {assets.reader.hop_length}. "
            f"Tokens: {assets.symbols()['size']}. Speakers: {count_classes(assets.speakers())}."
        ]

    def preview(self, batch: TextToSpeechBatch) -> tuple[torch.Tensor | None, str]:
        return None if batch.features is None else batch.features[0], ""
