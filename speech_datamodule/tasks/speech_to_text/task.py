"""The task that serves speech and its text, for recognition and translation."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Settings
from speech_datamodule.corpus.labels import UNKNOWN_LABEL, number_labels, unknown_labels
from speech_datamodule.features.contracts import Waveform
from speech_datamodule.features.filterbank import Filterbank
from speech_datamodule.formats.mapping import problem_of_empty_texts
from speech_datamodule.formats.parsers.label_files import read_name_list
from speech_datamodule.frontend.inputs import SpeechItem
from speech_datamodule.pipeline import text_checks, tokenizing, unknown_tokens
from speech_datamodule.pipeline.counting import as_columns
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.pipeline.planning import token_rules
from speech_datamodule.pipeline.row import Row, RowSource
from speech_datamodule.pipeline.split import Split
from speech_datamodule.pipeline.tool_support import Preview, Problem
from speech_datamodule.plan.batching import ticks
from speech_datamodule.plan.filtering import ctc_steps_needed
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.table.table import Table
from speech_datamodule.tasks.built_in import FrontEndTask
from speech_datamodule.tasks.speech_to_text.batch import SpeechToTextBatch
from speech_datamodule.tasks.speech_to_text.whisper import WhisperRules
from speech_datamodule.text.coverage import Coverage, coverage_table
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.text.prompts import Prompt, PromptEncoder, values_of
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.text.sentences import Texts, require_text
from speech_datamodule.text.targets import TagPlace, TargetKind, Targets
from speech_datamodule.text.tokenizer import Tokenizer
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.errors import DataError, ManifestError, SettingsError
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.padding import decoder_inputs, long_tensor, pad_ids

_USUAL_CTC_SUBSAMPLING = 4


def _rounds_up(engine: Engine) -> bool:
    """Whether a row's last frame may be a partial one. For a user's extractor, that is not known."""
    extractor = engine.speech.extractor
    return not isinstance(extractor, Filterbank | Waveform) or not getattr(extractor, "snip_edges", True)


class SpeechToText(FrontEndTask):
    needs_text = True

    def __init__(self, settings: Settings) -> None:
        self._tokenizer_source = tokenizing.tokenizer_source(settings["tokenizer"])
        settings["tokenizer"] = tokenizing.tokenizer_setting(self._tokenizer_source)
        source = self._tokenizer_source
        self._sampling = source.sampling if isinstance(source, TokenizerOptions) else None
        self._target_kind: TargetKind = settings.check("targets", TargetKind)
        self._language_tag: TagPlace = settings.check("language_tag", TagPlace)
        self._speaker_source: bool | str = settings.check("speakers", bool | PathLike)
        self._prompt = self._checked_prompt(settings["prompt"])

    def _checked_prompt(self, template: Any) -> Prompt | None:
        if template is None or template == "":
            return None
        if not isinstance(template, str):
            raise SettingsError(f"data.prompt is {template!r}. Give text, in quotes if it starts with a bracket.")
        if self._target_kind == "ctc":
            raise SettingsError("data.prompt is set, but CTC targets cannot have one. Set data.targets=seq2seq.")
        if self._language_tag not in ("auto", "none"):
            raise SettingsError(
                f"data.prompt and data.language_tag={self._language_tag} would both start the targets. Set "
                "data.language_tag=none. To keep the tag, write <lang:{target_language}> in the prompt."
            )
        self._language_tag = "none"
        return Prompt(template)

    # Batches

    def prepare(self, split: Split, source: RowSource) -> None:
        super().prepare(split, source)
        corpus = split.corpus
        self._encodes_text = corpus.has("text") and not (self._prompt and split.is_prediction)
        self._targets = (
            self._targets_of(split, samples=split.is_training) if self._encodes_text or self._prompt else None
        )
        if self._encodes_text and not split.is_training and not split.is_prediction:
            unknown_tokens.warn(split, self._unknown_rows(split))
        self._prompts = self._prompts_of(split)
        # Another tokenizer than ours may choose its tokens at random, which no plan can allow for.
        self._planned_tokens = None
        is_capped = self._encodes_text and split.engine.run.batching.caps_tokens
        if is_capped and type(self.tokenizer(split.engine)) is not Tokenizer:
            self._planned_tokens = self._token_counts(split)[0]
        self._prompt_columns = list(map(self._prompt.columns_in, corpus.tables)) if self._prompt else []
        self._speakers = self._speakers_of(split) if self._speaker_source and corpus.has("speaker") else None

    def load(self, row: Row, draw: Draw) -> SpeechItem:
        return self.inputs.item(row.number, self.inputs.rows.read(row.number), draw)

    def collate(self, items: list[SpeechItem]) -> SpeechToTextBatch:
        items.sort(key=lambda item: -item.shape[0])
        drawn, lengths = [(item.row, item.draw) for item in items], [item.shape[0] for item in items]
        return self._batch(drawn, self.inputs.fields(items), lengths)

    def build_batch(self, order: WorkOrder, draws: Iterable[tuple[int, Draw]]) -> SpeechToTextBatch | None:
        """Reads stored features straight into the batch. Returns None if the rows must go through `load`."""
        if not (stored := self.inputs.stored_places(order.rows)):
            return None
        (files, places), drawn = stored, list(draws)
        longest_first = np.argsort(-places[:, 2], kind="stable")
        places, drawn = places[longest_first], [drawn[place] for place in longest_first.tolist()]
        chunks, lengths = np.column_stack([places, np.zeros_like(longest_first), places[:, 2]]), places[:, 2].tolist()
        inputs = self.inputs.read_directly(files, chunks, lengths, drawn)
        return None if inputs is None else self._batch(drawn, {"inputs": inputs}, lengths)

    def _batch(self, drawn: list[tuple[int, Draw]], inputs: dict[str, Any], lengths: list[int]) -> SpeechToTextBatch:
        rows, draws = [row for row, _ in drawn], [draw for _, draw in drawn]
        texts, languages = self.fields.column("text", rows), self.fields.column("target_language", rows)
        speaker_ids = None
        if self._speakers is not None:
            speaker_ids = long_tensor(
                self._speakers.get(name, UNKNOWN_LABEL) for name in self.fields.column("speaker", rows)
            )
        return SpeechToTextBatch(
            **self.fields.common(rows),
            **(self._target_fields(self._targets, rows, texts, languages, draws) if self._targets else {}),
            **inputs,
            input_lengths=long_tensor(lengths),
            start_seconds=self.fields.window_starts(rows),
            texts=texts,
            source_texts=self.fields.column("source_text", rows),
            source_languages=self.fields.column("source_language", rows),
            target_languages=languages,
            speaker_ids=speaker_ids,
        )

    def _target_fields(
        self, targets: Targets, rows: list[int], texts: list[str], languages: list[str] | None, draws: list[Draw]
    ) -> dict[str, Any]:
        languages = languages or [""] * len(rows)
        fields, corpus = {}, self.fields.corpus
        if self._prompts:
            prompted = list(map(self._prompted, rows, texts or [""] * len(rows), languages, draws))
            encoded = [ids for ids, _ in prompted]
            fields["prompt_lengths"] = long_tensor(length for _, length in prompted)
        else:
            encoded = list(map(targets.encode, texts, languages, draws))
        pad_id = targets.tokenizer.pad_id
        padded, lengths = pad_ids(encoded, pad_id), long_tensor(map(len, encoded))
        if self._planned_tokens is not None:
            is_longer = lengths.numpy() > self._planned_tokens[rows]
            if is_longer.any():
                raise SettingsError(
                    f"{corpus.describe(rows[is_longer.argmax()])} has more tokens than when it was counted, so the "
                    "caps cannot hold. Turn off the tokenizer's own dropout, or use data.tokenizer.sampling."
                )
        fields |= {"targets": padded, "target_lengths": lengths}
        if targets.kind == "seq2seq":
            starts = list(map(targets.decoder_start, encoded))
            if self._prompts and self._prompts.decoder_start_id is not None:
                starts = [self._prompts.decoder_start_id] * len(rows)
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

    def plan_training(self, split: Split) -> Training:
        engine, limits = split.engine, split.engine.run.filter
        for table in split.corpus.tables:
            require_text(table)
        split.refuse_training(problem_of_empty_texts(split.corpus))
        split.refuse_training(self._slip_in_prompt(split))
        rules, tokens = split.filter_rules(), None
        rules |= unknown_tokens.training_rules(split, self._unknown_rows(split))
        if limits.max_tokens or limits.ctc_subsampling or engine.run.batching.needs_tokens:
            is_limited = limits.max_tokens or limits.ctc_subsampling or engine.run.batching.caps_tokens
            samples = False
            if is_limited and self._sampling is not None:
                samples = split.corrects("limits on tokens do not count what data.tokenizer.sampling adds")
            tokens, ctc_steps = self._token_counts(split, samples=samples)
            rules |= token_rules(tokens, limits)
            if (subsampling := limits.ctc_subsampling) and engine.front_end:
                least_stretch = engine.front_end.stretches()[0]
                outputs = split.ticks // ticks(engine.step_seconds() * subsampling / least_stretch)
                rules[f"too short for CTC at data.filter.ctc_subsampling={subsampling}"] = outputs < ctc_steps
        training = split.plan_training(split.measure(tokens=tokens, rounds_up=_rounds_up(engine)), rules)
        split.refuse_training(self._whisper_refusal(split, training.rows))
        return training

    def plan_evaluation(self, split: Split) -> Evaluation:
        has_own_model = split.engine.reader.splits["train"] or split.engine.store.are_assets_restored
        if not has_own_model and (slip := self._slip_in_prompt(split)):
            raise SettingsError(slip)
        tokens = None
        if split.engine.run.batching.caps_tokens and (split.corpus.has("text") or self._prompt):
            tokens = self._token_counts(split)[0]
        evaluation = split.plan_evaluation(split.measure(tokens=tokens, rounds_up=_rounds_up(split.engine)))
        return dataclasses.replace(evaluation, refusal=evaluation.refusal or self._whisper_refusal(split))

    def _whisper_refusal(self, split: Split, rows: np.ndarray | None = None) -> str | None:
        """`rows` are the ones that are served, if that is not all of the kept ones."""
        engine, source = split.engine, self._tokenizer_source
        # Other tokenizers are left alone, since evaluation may still be waiting for a checkpoint's.
        is_given = isinstance(source, PretrainedTokenizer) or getattr(source, "pretrained", None)
        if not is_given and "pretrained" not in engine.store.assets.get("tokenizer", {}):
            return None
        tokenizer = self.tokenizer(engine)
        if not isinstance(tokenizer, PretrainedTokenizer) or not tokenizer.is_whisper:
            return None
        limit = None
        if self._target_kind == "seq2seq":
            limit = getattr(source, "max_positions", None) or tokenizer.max_positions
        rules = WhisperRules(tokenizer, self._prompts_of(split), limit, reads_text=not split.is_only_predicted)
        return rules.refusal(split, rows)

    def _slip_in_prompt(self, split: Split) -> str | None:
        if self._prompt is None:
            return None
        return PromptEncoder(self._prompt, self.tokenizer(split.engine)).slip(split.kept.corpus.tables[0])

    def _token_counts(self, split: Split, samples: bool = False) -> np.ndarray:
        targets, prompts = self._targets_of(split, samples), self._prompts_of(split)
        asset, cache = self._tokenizer_asset(split.engine), split.engine.store.cache
        tables, loader = split.kept.corpus.tables, split.engine.run.loader
        counts = [tokenizing.token_counts(table, targets, prompts, asset, cache, loader) for table in tables]
        return split.spread(as_columns(counts))

    def _unknown_rows(self, split: Split) -> list[unknown_tokens.UnknownRows]:
        engine = split.engine
        tokenizer = functools.partial(self.tokenizer, engine)
        return [
            unknown_tokens.in_table(table, tokenizer(), self._tokenizer_asset(engine), engine.reader)
            for table in split.kept.corpus.tables
            if table.has("text") and unknown_tokens.is_counted(split, table, self._tokenizer_source, tokenizer)
        ]

    def columns_read(self, table: Table) -> list[str]:
        return self._prompt.columns if self._prompt else []

    # Assets

    def make_assets(self, split: Split) -> Mapping[str, Any]:
        self._tokenizer_asset(split.engine)
        self.speakers(split.engine)
        return {}

    def unsaved_settings(self, split: Split) -> dict[str, Any]:
        return tokenizing.unsaved_behaviour(self.tokenizer(split.engine), self._tokenizer_source, "data.tokenizer")

    def tokenizer(self, engine: Engine) -> TokenizerLike:
        source = self._tokenizer_source
        return engine.store.once("tokenizer", lambda: tokenizing.tokenizer_of(self._tokenizer_asset(engine), source))

    def speakers(self, engine: Engine) -> Mapping[str, int]:
        def number() -> dict[str, int]:
            if isinstance(source := self._speaker_source, str):
                return read_name_list(engine.reader.paths.file(source))
            return number_labels(engine.reader.asset_corpus(), "speaker") if source else {}

        return engine.store.asset("speakers", number)

    def _tokenizer_asset(self, engine: Engine) -> dict[str, Any]:
        def texts() -> list[Texts]:
            if not engine.reader.splits["train"]:
                raise SettingsError(
                    "There is no tokenizer. Set data.tokenizer.model or data.train, or use from_checkpoint."
                )
            return list(map(Texts.of_table, engine.reader.asset_corpus().tables))

        def make() -> dict[str, Any]:
            source, alpha = self._tokenizer_source, engine.mixing.alpha
            for_ctc = self._target_kind == "ctc"
            return tokenizing.make_tokenizer_asset(source, texts, alpha, engine.reader, self._prompt, for_ctc=for_ctc)

        return engine.store.asset("tokenizer", make)

    def _targets_of(self, split: Split, samples: bool = False) -> Targets:
        sampling = self._sampling if samples else None
        tokenizer = self.tokenizer(split.engine)
        targets = Targets(tokenizer, self._target_kind, self._language_tag, sampling)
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
        prompts = PromptEncoder(self._prompt, self.tokenizer(split.engine))
        for table in split.kept.corpus.tables:
            split.engine.store.tell(prompts.check(table))
        return prompts

    def _speakers_of(self, split: Split) -> Mapping[str, int]:
        speakers = self.speakers(split.engine)
        if unknown := unknown_labels(split.kept.corpus, "speaker", speakers):
            if isinstance(self._speaker_source, str):
                raise ManifestError(f"{unknown} Add them to {self._speaker_source}, or set data.speakers=false.")
            split.engine.store.tell(f"{unknown} They are given {UNKNOWN_LABEL}.")
        return speakers

    # For the tools

    def summary_sections(self, split: Split) -> list[str]:
        assert split.engine.front_end
        sizes = f"Feature size: {split.engine.front_end.feature_size}."
        if not (coverage := self.tokenizer_coverage(split)):
            return [sizes]
        return [f"{sizes} Vocabulary size: {self.tokenizer(split.engine).vocab_size}.", coverage_table(coverage)]

    def sampled_coverage(self, split: Split, table: Table) -> dict[str, Coverage]:
        if not table.has("text"):
            return {}
        return text_checks.table_coverage(table, self.tokenizer(split.engine))

    def costliest_settings(self) -> dict[str, Any]:
        return {"batching": {"costliest_first": "joint"}}

    def preview_batch(self, batch: SpeechToTextBatch) -> Preview:
        pieces = getattr(self._targets and self._targets.tokenizer, "pieces", None)
        tokens = [] if batch.targets is None else batch.targets[0].tolist()
        return Preview(batch.inputs[0], " ".join(pieces[token] if pieces else str(token) for token in tokens))

    def check_split(self, split: Split) -> list[Problem]:
        (table,) = split.corpus.tables
        if not self._prompt and getattr(self._tokenizer_source, "trains", False):
            is_first = [table.key] == list(split.engine.reader.splits["train"][:1]) and table.has("text")
            if is_first and isinstance(error := self._tokenizer_or_error(split.engine), DataError):
                return [
                    Problem("warning", "tokenizer", f"Training would stop, and rows were not checked for CTC: {error}")
                ]
            return []
        try:
            tokenizer = self.tokenizer(split.engine)
            warnings = {"prompt": self._prompt and PromptEncoder(self._prompt, tokenizer).check(table)}
        except DataError as refusal:
            return [Problem("error", "prompt" if self._prompt else "tokenizer", str(refusal))]
        # Only a warning, since a filter may drop the row.
        warnings["Whisper's limits"] = self._whisper_refusal(split)
        problems = [Problem("warning", kind, message) for kind, message in warnings.items() if message]
        may_refuse = (
            table.key in split.engine.reader.splits["train"] and split.engine.run.filter.unknown_tokens == "refuse"
        )
        for found in self._unknown_rows(split):
            for are_too_many, message in found.findings():
                problems.append(
                    Problem("error" if are_too_many and may_refuse else "warning", "unknown tokens", message)
                )
        return problems

    def _tokenizer_or_error(self, engine: Engine) -> TokenizerLike | DataError:
        """`check` goes on without a tokenizer, and must not try to train one again for each row."""

        def attempt() -> TokenizerLike | DataError:
            try:
                return self.tokenizer(engine)
            except DataError as error:
                return error

        return engine.store.once("tokenizer for check", attempt)

    def check_transcript(self, split: Split, text: str, seconds: float) -> Problem | None:
        engine = split.engine
        if isinstance(tokenizer := self._tokenizer_or_error(engine), DataError):
            if not engine.reader.splits["train"]:
                engine.store.tell(f"Rows are not checked for CTC, as there is no tokenizer: {tokenizer}")
            return None
        subsampling = engine.run.filter.ctc_subsampling or _USUAL_CTC_SUBSAMPLING
        steps, needed = (
            int(seconds / engine.step_seconds() / subsampling + 1e-6),
            ctc_steps_needed(tokenizer.encode(text)),
        )
        if steps >= needed:
            return None
        is_fatal = self._target_kind == "ctc" and not engine.run.filter.ctc_subsampling
        message = f"Its text needs {needed} outputs, but its audio gives {steps} at a subsampling of {subsampling}."
        return Problem("error" if is_fatal else "warning", "too short for CTC", message)
