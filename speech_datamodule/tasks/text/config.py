"""The settings of `TextDataModule`, and its pipeline."""

from typing import Any, Literal

from speech_datamodule.config.settings import Group, Mark, Plain, Setting, as_given, setting
from speech_datamodule.config.source import Names, Source
from speech_datamodule.corpus.config import split_setting
from speech_datamodule.formats.splits import split_names
from speech_datamodule.pipeline.pipeline import Pipeline, PipelineConfig
from speech_datamodule.pipeline.tokenizing import TokenizerArgument, TokenizerSource, tokenizer_argument
from speech_datamodule.plan.batching import Batching, leaves_default
from speech_datamodule.plan.filtering import Filter
from speech_datamodule.plan.mixing import Mixing
from speech_datamodule.table.table import Table
from speech_datamodule.tasks.text.reader import TextReader
from speech_datamodule.tasks.text.task import TextTask
from speech_datamodule.util.errors import SettingsError

_TOKENS_PER_BATCH = 4096


def _batching(given: Any) -> Batching:
    return Batching.of(given).capped_by_tokens(_TOKENS_PER_BATCH)


class TextConfig(PipelineConfig):
    kind = "TextDataModule"
    default_cap = "max_tokens"

    train: Setting[Names, list[Source]] = split_setting(
        "The name that the training files start with, as in fairseq: `train` finds `train.en` and `train.fr`, raw or "
        "binarized. Give several as a list, or as one string with commas.",
        Mark.SOURCE,
    )
    pairs: Setting[Names, list[str]] = setting(
        'The language pairs to read, such as `["en-fr"]`, or single languages for a language model. None is every '
        "pair that fairseq binarized under the split's name, or else one file as a single side.",
        default=None,
        convert=as_given,
    )
    alignments: Plain[bool] = setting(
        "Also reads word alignments, from `train.align.en-fr` or `train.align`.", default=False
    )
    tokenizer: Setting[TokenizerArgument, TokenizerSource] = tokenizer_argument(
        "A `TokenizerOptions` or a mapping of its options, the path of a SentencePiece model, or a tokenizer object. "
        "None trains SentencePiece on raw text, and uses the dictionary beside binarized text."
    )
    source_tokenizer: Setting[TokenizerArgument, TokenizerSource | None] = tokenizer_argument(
        "The same, for a separate source vocabulary. None uses `tokenizer` for both sides.",
        asset="source_tokenizer",
        is_optional=True,
    )
    language_tag: Plain[Literal["auto", "prepend", "none"]] = setting(
        "`prepend` starts each target with `<lang:xx>`. `auto` does so if the vocabulary has tags. `none` adds no tag.",
        default="auto",
        marks=Mark.REQUEST,
    )
    batching: Setting[Batching | Group, Batching] = setting(
        "As for the other DataModules, but the cap is `max_tokens`: rows times the longest side. It is 4096 unless "
        "you set it. The options in seconds or frames are refused.",
        default=None,
        convert=_batching,
    )
    filter: Setting[Filter | Group, Filter] = setting(
        "As for the other DataModules, but only `max_tokens` applies.", default=None, convert=Filter.of
    )
    mixing: Setting[Mixing | Group, Mixing] = setting(
        "As for the other DataModules, but shares are counted in tokens.", default=None, convert=Mixing.of
    )

    def resolve(self) -> None:
        super().resolve()
        self.has_default_cap = leaves_default(self.given["batching"], "max_tokens", _TOKENS_PER_BATCH)
        self.hold("pairs", split_names("pairs", self.given["pairs"], self.paths.root))
        if len({"-" in pair for pair in self.pairs}) > 1:
            raise SettingsError(f"data.pairs is {self.pairs}. Give either pairs or single languages, but not both.")
        if getattr(self.tokenizer, "sampling", None) is not None:
            raise SettingsError("data.tokenizer.sampling cannot apply to text that is binarized once. Set it to null.")
        batching = self.batching
        batching.require_unset(
            "text has no seconds", "max_seconds", "pad_to_seconds", "quadratic_seconds", "token_groups"
        )
        batching.require_unset("text has no frames", "max_joint_size")
        counts_tokens = isinstance(batching.costliest_first, bool)
        batching.require("costliest_first", counts_tokens, "true, which counts tokens here")
        self.mixing.require_unset("text has no seconds", "epoch_hours")
        self.mixing.require("unit", self.mixing.unit != "hours", "tokens or rows; text has no seconds")
        self.filter.require_unset("lines have no ids of their own", "exclude")
        self.filter.require_unset("text has no seconds", "min_seconds", "max_seconds", "ctc_subsampling")

    def make_pipeline(self) -> Pipeline:
        sources = {"tokenizer": self.tokenizer}
        if self.source_tokenizer is not None:
            sources["source_tokenizer"] = self.source_tokenizer
        reader = TextReader(self, sources, self.pairs, alignments=self.alignments)
        return Pipeline(self, reader, TextTask(self.language_tag), reader)

    def reads_only_mono_audio(self, table: Table) -> bool:
        return False
