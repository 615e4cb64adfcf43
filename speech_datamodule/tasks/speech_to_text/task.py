"""The task that serves speech and its text, for recognition and translation."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from speech_datamodule.corpus.labels import UNKNOWN_LABEL, number_labels, numbers_of, unknown_labels
from speech_datamodule.features.contracts import Waveform
from speech_datamodule.features.filterbank import Filterbank
from speech_datamodule.formats.mapping import problem_of_empty_texts
from speech_datamodule.formats.parsers.label_files import read_name_list
from speech_datamodule.pipeline import text_checks
from speech_datamodule.pipeline.planner import Planner
from speech_datamodule.pipeline.report import Report
from speech_datamodule.pipeline.row import Row
from speech_datamodule.pipeline.split import Split
from speech_datamodule.plan.batching import ticks
from speech_datamodule.plan.filtering import ctc_steps_needed
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.tasks.built_in import BuiltInTask
from speech_datamodule.tasks.speech_to_text.batch import SpeechToTextBatch
from speech_datamodule.tasks.speech_to_text.token_counts import token_counts
from speech_datamodule.tasks.speech_to_text.whisper import whisper_refusal
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.prompts import Prompt, PromptEncoder, values_of
from speech_datamodule.text.sentences import require_text
from speech_datamodule.text.targets import TagPlace, Target, TargetKind, Targets
from speech_datamodule.text.tokenizer import Tokenizer
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.errors import DataError, ManifestError, SettingsError
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.batch import Usage
from speech_datamodule.workers.containers import LazyInput
from speech_datamodule.workers.padding import concatenate, decoder_inputs, long_tensor, pad, pad_ids

_USUAL_CTC_SUBSAMPLING = 4


class SpeechToText(BuiltInTask):
    needs_text = True

    def __init__(self, target_kind: TargetKind, language_tag: TagPlace, prompt: Prompt | None) -> None:
        self._target_kind = target_kind
        self._language_tag = language_tag
        self._prompt = prompt

    # Batches

    def prepare(self, split: Split) -> None:
        corpus = split.corpus
        self._inputs = split.inputs
        self._is_packed = split.config.batching.packed
        self._encodes_text = corpus.has("text") and not (self._prompt and split.is_prediction)
        self._targets = None
        if self._encodes_text or self._prompt:
            self._targets = self._targets_of(split, samples=split.is_training)
        self._prompts = self._prompts_of(split)
        # Another tokenizer than ours may choose its tokens at random, which no plan can allow for.
        self._planned_tokens = None
        if self._encodes_text and split.config.batching.caps_tokens and type(split.tokenizer) is not Tokenizer:
            self._planned_tokens = self._token_counts(split)[0]
        self._prompt_columns = list(map(self._prompt.columns_in, corpus.tables)) if self._prompt else []
        self._speakers = None
        if split.config.speakers and corpus.has("speaker"):
            self._speakers = _checked_speakers(split)

    def load(self, row: Row, draw: Draw) -> tuple[LazyInput, int, Draw]:
        return row.inputs(draw), row.number, draw

    def collate(self, items: list[tuple[LazyInput, int, Draw]]) -> SpeechToTextBatch:
        items.sort(key=lambda item: -len(item[0]))
        drawn = [(row, draw) for _, row, draw in items]
        if not self._is_packed:
            return self._batch(drawn, *pad(one for one, _, _ in items))
        inputs, offsets = concatenate(one for one, _, _ in items)
        batch = self._batch(drawn, inputs, offsets.diff().long())
        batch.offsets = offsets
        return batch

    def measure_batch(self, batch: SpeechToTextBatch) -> Usage:
        if self._is_packed:
            lengths = batch.input_lengths.tolist()
            return Usage(batch.rows.tolist(), lengths, len(batch.inputs) / len(batch), self._inputs.step_seconds)
        return batch.measure(self._inputs.step_seconds)

    def build_batch(self, order: WorkOrder, draws: Iterable[tuple[int, Draw]]) -> SpeechToTextBatch | None:
        """Reads stored features or WAV files all at once. Returns None if the rows must go through `load`."""
        if self._is_packed:
            return None
        stored = self._inputs.stored_places(order.rows)
        if not stored:
            wavs = self._inputs.wav_reader.read(order.rows)
            if wavs is None:
                return None
            padded = self._inputs.from_wavs(wavs, list(draws), longest_first=True)
            return self._batch(padded.drawn, padded.inputs, torch.from_numpy(padded.lengths))
        (files, places), drawn = stored, list(draws)
        longest_first = np.argsort(-places[:, 2], kind="stable")
        places, drawn = places[longest_first], [drawn[place] for place in longest_first.tolist()]
        chunks, lengths = np.column_stack([places, np.zeros_like(longest_first), places[:, 2]]), places[:, 2].tolist()
        inputs = self._inputs.read_directly(files, chunks, lengths, drawn)
        return None if inputs is None else self._batch(drawn, inputs, long_tensor(lengths))

    def _batch(self, drawn: list[tuple[int, Draw]], inputs: Any, lengths: torch.Tensor) -> SpeechToTextBatch:
        fields = self._row_fields(drawn)
        if self._targets:
            fields |= self._target_fields(self._targets, drawn, self._encoded(self._targets, drawn, fields))
        return SpeechToTextBatch(**fields, inputs=inputs, input_lengths=lengths)

    def _row_fields(self, drawn: list[tuple[int, Draw]]) -> dict[str, Any]:
        rows = [row for row, _ in drawn]
        speaker_ids = None
        if self._speakers is not None:
            speaker_ids = long_tensor(numbers_of(self.fields.column("speaker", rows), self._speakers))
        return self.fields.common(rows) | {
            "start_seconds": self.fields.window_starts(rows),
            "texts": self.fields.column("text", rows),
            "source_texts": self.fields.column("source_text", rows),
            "source_languages": self.fields.column("source_language", rows),
            "target_languages": self.fields.column("target_language", rows),
            "speaker_ids": speaker_ids,
        }

    def _encoded(self, targets: Targets, drawn: list[tuple[int, Draw]], fields: dict[str, Any]) -> list[Target]:
        blanks = [""] * len(drawn)
        start = self._prompts.decoder_start_id if self._prompts else None
        encoded = []
        for (row, draw), text, language in zip(
            drawn, fields["texts"] or blanks, fields["target_languages"] or blanks, strict=True
        ):
            if self._prompts:
                ids, prompt_length = self._prompted(row, text, language, draw)
            else:
                ids, prompt_length = targets.encode(text, language, draw), None
            encoded.append(Target(ids, prompt_length, targets.decoder_start(ids) if start is None else start))
        return encoded

    def _target_fields(self, targets: Targets, drawn: list[tuple[int, Draw]], encoded: list[Target]) -> dict[str, Any]:
        ids, prompt_lengths, starts = map(list, zip(*encoded, strict=True))
        pad_id = targets.tokenizer.pad_id
        padded, lengths = pad_ids(ids, pad_id), long_tensor(map(len, ids))
        if self._planned_tokens is not None:
            rows = [row for row, _ in drawn]
            is_longer = lengths.numpy() > self._planned_tokens[rows]
            if is_longer.any():
                row = self.fields.corpus.describe(rows[is_longer.argmax()])
                raise SettingsError(
                    f"{row} has more tokens than when it was counted, so the "
                    "caps cannot hold. Turn off the tokenizer's own dropout, or use data.tokenizer.sampling."
                )
        fields = {"targets": padded, "target_lengths": lengths}
        if prompt_lengths[0] is not None:
            fields["prompt_lengths"] = long_tensor(prompt_lengths)
        if targets.kind == "seq2seq":
            fields["prev_output_tokens"] = decoder_inputs(padded, lengths, starts, pad_id)
        return fields

    def _prompted(self, row: int, text: str, language: str, draw: Draw) -> tuple[list[int], int]:
        """Returns a row's target, and the length of its prompt."""
        assert self._prompts and self._targets
        corpus = self.fields.corpus
        number, index = corpus.locate(row)
        values = values_of(corpus.tables[number], self._prompt_columns[number], index)
        if self._encodes_text and self._prompts.joins:
            return self._prompts.joined(values, in_language(text, language))
        prompt = self._prompts.encode(values)
        if not self._encodes_text:
            return prompt, len(prompt)
        return prompt + self._targets.encode(text, language, draw), len(prompt)

    # Planning

    def plan_batches(self, split: Split, planner: Planner) -> Training | Evaluation:
        if split.is_training:
            return self._plan_training(split, planner)
        return self._plan_evaluation(split, planner)

    def columns_read(self, split: Split) -> list[str]:
        return self._prompt.columns if self._prompt else []

    def make_report(self, split: Split) -> Report:
        return _SpeechToTextReport(split, self._target_kind, self._prompt)

    def _plan_training(self, split: Split, planner: Planner) -> Training | Evaluation:
        config = split.config
        for table in split.corpus.tables:
            require_text(table)
        split.refuse(problem_of_empty_texts(split.corpus))
        split.refuse(self._slip_in_prompt(split))
        subsampling = config.filter.ctc_subsampling
        if not (planner.needs_tokens or subsampling):
            return self._by_length(split, planner, None, {}, rounds_up=False)
        samples = False
        if _sampling(split) is not None and (config.filter.max_tokens or subsampling or config.batching.caps_tokens):
            samples = planner.corrects("limits on tokens do not count what data.tokenizer.sampling adds")
        tokens, ctc_steps = self._token_counts(split, samples=samples)
        drop = {}
        if subsampling:
            least_stretch = config.stretches()[0]
            outputs = split.audio.lengths() // ticks(config.step_seconds * subsampling / least_stretch)
            drop[f"too short for CTC at data.filter.ctc_subsampling={subsampling}"] = outputs < ctc_steps
        return self._by_length(split, planner, tokens, drop, rounds_up=_rounds_up(split))

    def _plan_evaluation(self, split: Split, planner: Planner) -> Training | Evaluation:
        has_own_model = split.config.train or split.has_checkpoint
        if not has_own_model and (slip := self._slip_in_prompt(split)):
            raise SettingsError(slip)
        tokens = None
        if planner.needs_tokens and (split.corpus.has("text") or self._prompt):
            tokens = self._token_counts(split)[0]
        return self._by_length(split, planner, tokens, {}, rounds_up=_rounds_up(split))

    def _by_length(
        self, split: Split, planner: Planner, tokens: np.ndarray | None, drop: dict[str, np.ndarray], *, rounds_up: bool
    ) -> Training | Evaluation:
        plan = planner.by_length(tokens=tokens, drop=drop, rounds_up=rounds_up)
        self._refuse_for_whisper(split, plan.rows if isinstance(plan, Training) else None)
        return plan

    def _refuse_for_whisper(self, split: Split, served: np.ndarray | None) -> None:
        split.refuse(whisper_refusal(split, self._target_kind, lambda: self._prompts_of(split), served))

    def _slip_in_prompt(self, split: Split) -> str | None:
        if self._prompt is None:
            return None
        return PromptEncoder(self._prompt, split.tokenizer).slip(split.kept.corpus.tables[0])

    def _token_counts(self, split: Split, samples: bool = False) -> np.ndarray:
        return token_counts(split, self._targets_of(split, samples), self._prompts_of(split))

    def _targets_of(self, split: Split, samples: bool = False) -> Targets:
        tokenizer = split.tokenizer
        targets = Targets(tokenizer, self._target_kind, self._language_tag, _sampling(split) if samples else None)
        prompts = None
        if self._prompt:
            prompts = PromptEncoder(self._prompt, tokenizer)
        else:
            split.refuse_training(text_checks.check_language_tags(targets, split.kept.corpus))
        split.refuse_training(text_checks.check_language_of_text(tokenizer, split.kept.corpus, prompts))
        return targets

    def _prompts_of(self, split: Split) -> PromptEncoder | None:
        if self._prompt is None:
            return None
        prompts = PromptEncoder(self._prompt, split.tokenizer)
        for table in split.kept.corpus.tables:
            split.warn(prompts.check(table))
        return prompts


class _SpeechToTextReport(Report):
    """A tokenizer that cannot be made is reported by `check` itself."""

    def __init__(self, split: Split, target_kind: TargetKind, prompt: Prompt | None) -> None:
        super().__init__(split)
        self._target_kind = target_kind
        self._prompt = prompt

    def problems(self) -> list[Any]:
        if not self._prompt and getattr(self.split.config.tokenizer, "trains", False):
            return []
        try:
            tokenizer = self.split.tokenizer
        except DataError:
            return []
        try:
            prompts = PromptEncoder(self._prompt, tokenizer) if self._prompt else None
            warnings = {"prompt": prompts and prompts.check(self.split.corpus.tables[0])}
        except DataError as refusal:
            return [("error", "prompt", str(refusal))]
        # Only a warning, since a filter may drop the row.
        warnings["Whisper's limits"] = whisper_refusal(self.split, self._target_kind, lambda: prompts)
        return [("warning", kind, message) for kind, message in warnings.items() if message]

    def problem_of_text(self, text: str, seconds: float) -> Any:
        config = self.split.config
        try:
            tokenizer = self.split.tokenizer
        except DataError as error:
            if not config.train:
                self.split.warn(f"Rows are not checked for CTC, as there is no tokenizer: {error}")
            return None
        subsampling = config.filter.ctc_subsampling or _USUAL_CTC_SUBSAMPLING
        steps = int(seconds / config.step_seconds / subsampling + 1e-6)
        needed = ctc_steps_needed(tokenizer.encode(text))
        if steps >= needed:
            return None
        is_fatal = self._target_kind == "ctc" and not config.filter.ctc_subsampling
        message = f"Its text needs {needed} outputs, but its audio gives {steps} at a subsampling of {subsampling}."
        return "error" if is_fatal else "warning", "too short for CTC", message

    def preview(self, batch: SpeechToTextBatch) -> tuple[torch.Tensor | None, str]:
        first = batch.inputs[0] if batch.offsets is None else batch.inputs[: batch.offsets[1]]
        if batch.targets is None:
            return first, ""
        pieces = getattr(self.split.tokenizer, "pieces", None)
        return first, " ".join(pieces[token] if pieces else str(token) for token in batch.targets[0].tolist())


def speaker_numbers(split: Split) -> Mapping[str, int]:
    def number(training: Split) -> dict[str, int]:
        source = split.config.speakers
        if isinstance(source, str):
            return read_name_list(split.file(source))
        return number_labels(training.corpus.distinct("speaker")) if source else {}

    return split.asset("speakers", number)


def _checked_speakers(split: Split) -> Mapping[str, int]:
    speakers = speaker_numbers(split)
    if unknown := unknown_labels(split.kept.corpus, "speaker", speakers):
        if isinstance(split.config.speakers, str):
            raise ManifestError(f"{unknown} Add them to {split.config.speakers}, or set data.speakers=false.")
        split.warn(f"{unknown} They are given {UNKNOWN_LABEL}.")
    return speakers


def _sampling(split: Split) -> float | None:
    source = split.config.tokenizer
    return source.sampling if isinstance(source, TokenizerOptions) else None


def _rounds_up(split: Split) -> bool:
    """Whether a row's last frame may be a partial one. For a user's extractor, that is not known."""
    extractor = split.config.features
    return not isinstance(extractor, Filterbank | Waveform) or not getattr(extractor, "snip_edges", True)
