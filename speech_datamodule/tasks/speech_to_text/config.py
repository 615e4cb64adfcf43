"""The settings of speech to text, and its pipeline."""

import math
from typing import Any

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Group, Mark, Plain, Setting, as_given, setting
from speech_datamodule.corpus.config import WINDOWS
from speech_datamodule.corpus.segments.applying import AsRows
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.corpus.windows import Windows
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.frontend.config import FrontEndConfig
from speech_datamodule.pipeline.pipeline import Pipeline, PipelineConfig
from speech_datamodule.pipeline.tokenizers import TranscriptTokenizer
from speech_datamodule.pipeline.tokenizing import TokenizerArgument, TokenizerSource, tokenizer_argument
from speech_datamodule.table.table import Table
from speech_datamodule.tasks.speech_to_text.long_form import LongForm, LongFormSpeechToText
from speech_datamodule.tasks.speech_to_text.task import SpeechToText, speaker_numbers
from speech_datamodule.text.prompts import Prompt
from speech_datamodule.text.targets import TagPlace, TargetKind
from speech_datamodule.util.errors import SettingsError


class SpeechToTextConfig(FrontEndConfig, PipelineConfig):
    kind = "SpeechToTextDataModule"
    can_pack = True

    tokenizer: Setting[TokenizerArgument, TokenizerSource] = tokenizer_argument(
        "A `TokenizerOptions` or a mapping of its options, the path of a SentencePiece model, or a tokenizer object. "
        "None trains SentencePiece on the training text, once."
    )
    targets: Plain[TargetKind] = setting(
        "`seq2seq` targets end with the end token, and come with `prev_output_tokens`. `ctc` targets have neither, "
        "and no language tag. The `train` command chooses `ctc`.",
        default="seq2seq",
        marks=Mark.REQUEST,
    )
    language_tag: Plain[TagPlace] = setting(
        "Where a target names its language. `prepend` puts `<lang:xx>` first. `append` puts `<s>` first, and the tag "
        "after `</s>`. Both refuse a language that has no tag. `auto` prepends if the vocabulary has tags. It refuses "
        "such a language in training, and gives it `<unk>` in evaluation. `none` adds no tag.",
        default="auto",
        marks=Mark.REQUEST,
    )
    prompt: Plain[str | None] = setting(
        'A template over columns, such as `"<|{target_language}|>"`, whose tokens start each target. See '
        "docs/pretrained-models.md.",
        default=None,
        convert=as_given,
        marks=Mark.REQUEST,
    )
    speakers: Setting[bool | PathLike, bool | str] = setting(
        "True numbers the training speakers in sorted order; any other speaker gets -100, with a warning. False "
        "numbers none. A path is a file with one name on each line.",
        default=True,
        marks=Mark.ASSET_SOURCE,
        asset="speakers",
    )
    n_frames_per_step: Plain[int] = setting(
        "Joins this many frames into one step of input, and drops the frames that are left over.",
        default=1,
        marks=Mark.SIGNAL,
    )
    windows: Setting[Windows | Group, Windows] = WINDOWS
    long_form: Setting[LongForm | Group, LongForm] = setting(
        "Joins a recording's segments into windows: a `LongForm`, or a mapping of its options.",
        default=None,
        convert=LongForm.of,
    )

    def resolve(self) -> None:
        super().resolve()
        self.windows.require("train", not self.windows.train, "null; a transcript cannot be cut. See data.long_form")
        if self.joins_rows:
            self._check_long_form()
        if not self.batching.packed:
            return
        self.batching.require_unset("packed rows are not padded. For one length, set fixed_length", "pad_to_seconds")
        if self.batching.fixed_length:
            self.batching.require("max_seconds", bool(self.batching.seconds_cap), "the length that packs are padded to")

    def make_pipeline(self) -> Pipeline:
        prompt = self._checked_prompt()
        as_rows: AsRows = "all" if self.joins_rows else "named"
        reader = SpeechReader(
            self, self.features, needs_audio=self.joins_rows, needs_text=True, segments_as_rows=as_rows
        )
        tokenizer = TranscriptTokenizer(self.tokenizer, reader, prompt=prompt, is_for_ctc=self.targets == "ctc")
        tag = "none" if prompt else self.language_tag
        task = SpeechToText(self.targets, tag, prompt)
        if self.joins_rows:
            task = LongFormSpeechToText(self.targets, tag, prompt, self.long_form)
        return Pipeline(self, reader, task, tokenizer)

    def make_assets(self, pipeline: Pipeline) -> None:
        speaker_numbers(pipeline.first_split())

    def costliest(self) -> dict[str, dict[str, Any]]:
        return {"batching": {"costliest_first": "joint"}}

    def reads_only_mono_audio(self, table: Table) -> bool:
        return True

    @property
    def joins_rows(self) -> bool:
        return self.long_form.seconds is not None

    def _check_long_form(self) -> None:
        options = self.long_form
        for name in ("pad_to_seconds", "seconds_cap"):
            most = getattr(self.batching, name) or math.inf
            options.require("seconds", (options.seconds or 0) <= most, f"{most:g} or less, to fit data.batching")
        if options.timestamps and self.stretches() != (1, 1):
            raise SettingsError(
                "Speed perturbation, or another stretch, would shift the audio against the timestamps of "
                "data.long_form. Remove it from data/augment."
            )
        if any(isinstance(step, Normalize) and step.mode == "speaker" for step in self.shared_steps):
            raise SettingsError("A window of data.long_form may have several speakers. Choose another data/normalize.")

    def _checked_prompt(self) -> Prompt | None:
        if self.prompt is None or self.prompt == "":
            return None
        if not isinstance(self.prompt, str):
            raise SettingsError(f"data.prompt is {self.prompt!r}. Give text, in quotes if it starts with a bracket.")
        if self.targets == "ctc":
            raise SettingsError("data.prompt is set, but CTC targets cannot have one. Set data.targets=seq2seq.")
        if self.language_tag not in ("auto", "none"):
            raise SettingsError(
                f"data.prompt and data.language_tag={self.language_tag} would both start the targets. Set "
                "data.language_tag=none. To keep the tag, write <lang:{target_language}> in the prompt."
            )
        return Prompt(self.prompt)
