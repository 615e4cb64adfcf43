"""`data.long_form`: the task that serves a recording's consecutive segments as one window."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from speech_datamodule.config.options import Options
from speech_datamodule.corpus.labels import UNKNOWN_LABEL
from speech_datamodule.corpus.segments.joined_spans import JoinedSpans, Window
from speech_datamodule.pipeline.planner import Planner
from speech_datamodule.pipeline.row import Row
from speech_datamodule.pipeline.split import Split
from speech_datamodule.pipeline.task import Task
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.tasks.speech_to_text.task import SpeechToText
from speech_datamodule.tasks.speech_to_text.timed_targets import WHISPER_SECONDS, WHISPER_TOKENS, Counts, TimedTargets
from speech_datamodule.tasks.speech_to_text.window_tokens import NO_LIMIT, WindowTokens
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.text.prompts import Prompt, values_of
from speech_datamodule.text.sentences import require_text
from speech_datamodule.text.spacing import joined_texts
from speech_datamodule.text.targets import TagPlace, Target, TargetKind, Targets
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.containers import LazyInput


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongForm(Options):
    """Joins a recording's consecutive segments into windows, in training, validation and test.

    A segment is a row that is a span of a recording, or one of a row's timed segments. Each is served once an epoch.
    `data.filter` applies to the segments. See docs/long-recordings.md.

    Args:
        seconds: The length of the longest window. None joins nothing, unless one of the next two makes it 30.
        timestamps: The probability that a target has Whisper's timestamps. Evaluation has them only if it is 1.
        previous_text: The probability that a target starts with the text of the window before, as Whisper's prompt.
            Evaluation has it only if it is 1.
        max_pause_seconds: A longer gap between two segments ends the window, since it may hold speech with no text.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", long_form=LongForm(seconds=20))
    """

    key = "data.long_form"

    seconds: float | None = None
    timestamps: float = 0.0
    previous_text: float = 0.0
    max_pause_seconds: float = 2.0

    def check(self) -> None:
        self.require_positive("seconds")
        self.require_not_negative("max_pause_seconds")
        self.require_share("timestamps")
        self.require_share("previous_text")
        if self.seconds is None and (self.timestamps or self.previous_text):
            object.__setattr__(self, "seconds", WHISPER_SECONDS)
        if self.timestamps:
            self.require("seconds", (self.seconds or 0) <= WHISPER_SECONDS, "30 or less, where timestamps end")


class LongFormSpeechToText(SpeechToText):
    """The plan draws one segment of each window, and the draw's epoch says which others go with it."""

    def __init__(
        self, target_kind: TargetKind, language_tag: TagPlace, prompt: Prompt | None, options: LongForm
    ) -> None:
        super().__init__(target_kind, language_tag, prompt)
        self._options = options

    def for_split(self, split: Split) -> Task:
        return self._plain().for_split(split) if split.is_prediction else super().for_split(split)

    def plan_batches(self, split: Split, planner: Planner) -> Training | Evaluation:
        if split.is_prediction:
            return self._plain().plan_batches(split, planner)
        for table in split.corpus.tables:
            require_text(table)
        return super().plan_batches(split, planner)

    def _plain(self) -> SpeechToText:
        return SpeechToText(self._target_kind, self._language_tag, self._prompt)

    # Batches

    def prepare(self, split: Split) -> None:
        super().prepare(split)
        self._timed = self._timed_targets(split)
        sizes = self._sizes(split)
        if split.is_training:
            self._joined = split.training_plan().joined
        else:
            self._joined = self._join(split, sizes, _not_excluded(split))
        self._planned_tokens = sizes.of_windows(self._joined) if split.config.batching.caps_tokens else None

    def load(self, row: Row, draw: Draw) -> tuple[LazyInput, int, Draw]:
        window = self._window(row.number, draw)
        if len(window.rows) == 1:
            return super().load(row, draw)
        # Times are compared in steps, so a window may be a sample too long.
        seconds = min(round(max(window.ends) - window.starts[0], 9), self._options.seconds or 0)
        signal = self._inputs.rows.read(row.number, span=(window.starts[0], seconds))
        return self._inputs.item(row.number, signal, draw), row.number, draw

    def build_batch(self, order: WorkOrder, draws: Iterable[tuple[int, Draw]]) -> None:
        return None

    def _window(self, row: int, draw: Draw) -> Window:
        number, index = self.fields.corpus.locate(row)
        return self._joined[number].window(index, draw, self.fields.corpus.starts[number])

    def _row_fields(self, drawn: list[tuple[int, Draw]]) -> dict[str, Any]:
        windows = [self._window(*one) for one in drawn]
        corpus = self.fields.corpus
        fields = super()._row_fields(
            [(int(window.rows[0]), draw) for window, (_, draw) in zip(windows, drawn, strict=True)]
        )
        fields["start_seconds"] = [window.starts[0] for window in windows]
        for name, column in (("texts", "text"), ("source_texts", "source_text")):
            if corpus.has(column):
                fields[name] = [joined_texts(corpus.texts(column, window.rows)) for window in windows]
        if self._speakers is not None:
            are_mixed = [len(set(corpus.texts("speaker", window.rows))) > 1 for window in windows]
            fields["speaker_ids"][are_mixed] = UNKNOWN_LABEL
        return fields

    def _encoded(self, targets: Targets, drawn: list[tuple[int, Draw]], fields: dict[str, Any]) -> list[Target]:
        if self._timed is None:
            return super()._encoded(targets, drawn, fields)
        return [self._timed_target(self._timed, row, draw) for row, draw in drawn]

    def _timed_target(self, timed: TimedTargets, row: int, draw: Draw) -> Target:
        corpus = self.fields.corpus
        window = self._window(row, draw)
        number, index = corpus.locate(row)
        prompt = []
        if self._prompts:
            prompt = self._prompts.encode(values_of(corpus.tables[number], self._prompt_columns[number], index))
        language = corpus.value("target_language", row)

        def texts(rows: np.ndarray) -> list[str]:
            return [in_language(text, language) for text in corpus.texts("text", rows)]

        times = (window.starts, window.ends) if _happens(self._options.timestamps, draw, "timestamps") else None
        previous = texts(window.previous) if _happens(self._options.previous_text, draw, "previous text") else []
        return timed.target(prompt, texts(window.rows), times, previous)

    # Planning

    def _by_length(
        self, split: Split, planner: Planner, tokens: np.ndarray | None, drop: dict[str, np.ndarray], *, rounds_up: bool
    ) -> Training | Evaluation:
        is_kept = planner.kept_rows(tokens=tokens, drop=drop, rounds_up=rounds_up)
        self._refuse_for_whisper(split, np.flatnonzero(is_kept))
        sizes = self._sizes(split)
        split.refuse(sizes.refusal(split, is_kept))
        joined = self._join(split, sizes, is_kept)
        is_drawn = np.concatenate([one.is_drawn for one in joined])
        plan = planner.by_length(
            np.concatenate([one.seconds for one in joined]),
            tokens=None if tokens is None else sizes.of_windows(joined),
            filtered_tokens=tokens,
            drop=drop,
            drawn=is_drawn & is_kept,
            rounds_up=rounds_up,
        )
        if is_drawn.all():
            split.warn(
                f"data.long_form joins no rows of {split.corpus.key}. It needs spans of one recording, with pauses of "
                "up to data.long_form.max_pause_seconds and no other speech between them."
            )
        return dataclasses.replace(plan, joined=joined) if isinstance(plan, Training) else plan

    def _join(self, split: Split, sizes: WindowTokens, is_kept: np.ndarray) -> Sequence[JoinedSpans]:
        config = split.config
        seconds = self._options.seconds or 0
        columns = ["source_language", "target_language", *(self._prompt.columns if self._prompt else ())]
        if split.is_training:
            seconds /= config.stretches()[1]
            columns += config.mixing.columns
        return split.joined_spans(
            seconds=seconds,
            max_pause_seconds=self._options.max_pause_seconds,
            columns=columns,
            is_kept=is_kept,
            tokens=sizes.own,
            most_tokens=sizes.room,
        )

    def _timed_targets(self, split: Split) -> TimedTargets | None:
        tokenizer = split.tokenizer
        if isinstance(tokenizer, PretrainedTokenizer) and tokenizer.is_whisper and self._target_kind == "seq2seq":
            limit = getattr(split.config.tokenizer, "max_positions", None) or tokenizer.max_positions or WHISPER_TOKENS
            prompts = self._prompts_of(split)
            has_own = bool(prompts and prompts.decoder_start_id is not None and self._options.previous_text)
            self._options.require("previous_text", not has_own, "0, or take <|startofprev|> out of data.prompt")
            return TimedTargets(tokenizer, prompts, limit)
        for name in ("timestamps", "previous_text"):
            self._options.require(
                name, not getattr(self._options, name), "0, or use Whisper's tokenizer and seq2seq targets"
            )
        return None

    def _sizes(self, split: Split) -> WindowTokens:
        timed = self._timed_targets(split)
        if timed:
            key = ["long form", self._prompt and self._prompt.template]
            counts = Counts(*split.count(timed.count, key, width=len(Counts._fields)))
            has_timestamps, has_previous = self._options.timestamps > 0, self._options.previous_text > 0
            return WindowTokens.for_whisper(counts, timed, has_timestamps=has_timestamps, has_previous=has_previous)
        own = np.zeros(len(split), np.int32)
        if split.config.batching.needs_tokens or split.config.mixing.unit == "tokens":
            # The space between two texts may be a token.
            own = self._token_counts(split, samples=split.is_training)[0] + 1
        return WindowTokens(own, np.broadcast_to(NO_LIMIT, len(split)))


def _happens(probability: float, draw: Draw, purpose: str) -> bool:
    if probability in (0, 1) or not draw.is_training:
        return probability == 1
    return draw.generator(purpose).random() < probability


def _not_excluded(split: Split) -> np.ndarray:
    return np.ones(len(split), bool) if split.excluded is None else ~split.excluded
