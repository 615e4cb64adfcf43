"""The DataModule for language models and text translation."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from speech_datamodule.cache import digest, file_version
from speech_datamodule.datamodules import tokenizing
from speech_datamodule.datamodules.base import CommonOptions, Group, PlannedDataModule
from speech_datamodule.datamodules.binarizing import binarize
from speech_datamodule.datamodules.builder import Serving
from speech_datamodule.datamodules.planning import Evaluation, Measured, Training, token_rules
from speech_datamodule.datamodules.text_builder import TextBuilder
from speech_datamodule.datamodules.text_files import Side, TextSplit, find_dictionary, find_text_splits
from speech_datamodule.datamodules.text_table import TextTable
from speech_datamodule.datamodules.tokenizer_training import Texts
from speech_datamodule.datamodules.tokenizing import TokenizerArgument
from speech_datamodule.datamodules.workers import usable_cores
from speech_datamodule.errors import SettingsError
from speech_datamodule.manifests.splits import Splits, split_names
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.options import checked
from speech_datamodule.sampling.batching import Caps
from speech_datamodule.sampling.mixing import Mixing
from speech_datamodule.storage.indexed import IndexedSequences
from speech_datamodule.text.blocks import file_lines
from speech_datamodule.text.coverage import Coverage, coverage_table, measure_coverage
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.protocol import TokenizerLike, fingerprint
from speech_datamodule.text.targets import Targets
from speech_datamodule.textfile import reading
from speech_datamodule.urls import is_url

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TOKENS_PER_BATCH = 4096


class TextDataModule(PlannedDataModule):
    """Serves `TextBatch`. docs/text.md describes each argument, under the config key of its name."""

    _kind = "TextDataModule"
    _asset_settings = ("tokenizer", "source_tokenizer")

    def __init__(
        self,
        *,
        pairs: Splits = None,
        alignments: bool = False,
        tokenizer: TokenizerArgument = None,
        source_tokenizer: TokenizerArgument = None,
        language_tag: Literal["auto", "prepend", "none"] = "auto",
        mixing: Mixing | Group = None,
        **common: "Unpack[CommonOptions]",
    ) -> None:
        super().__init__(**common)
        if self._root_url or any(is_url(name) for names in self._splits.values() for name in names):
            raise SettingsError("Text is memory-mapped, so it cannot be read by URL. Copy it to a local folder.")
        self.pairs = split_names("pairs", pairs, self.root)
        self.alignments: bool = checked("data.alignments", alignments, bool)
        self._sources = {"tokenizer": tokenizing.tokenizer_source(tokenizer)}
        if source_tokenizer is not None:
            self._sources["source_tokenizer"] = tokenizing.tokenizer_source(source_tokenizer)
        self.language_tag = checked("data.language_tag", language_tag, Literal["auto", "prepend", "none"])
        self.batching = self.batching.capped_by_tokens(_TOKENS_PER_BATCH)
        self.mixing = Mixing.of(mixing)
        self.batching.require_unset(
            "text has no seconds", "max_seconds", "pad_to_seconds", "quadratic_seconds", "token_groups"
        )
        self.mixing.require_unset("text has no seconds", "epoch_hours")
        self.filter.require_unset("lines have no ids of their own", "exclude")
        self.filter.require_unset("text has no seconds", "min_seconds", "max_seconds", "ctc_subsampling")
        if getattr(self._sources["tokenizer"], "sampling", None) is not None:
            raise SettingsError("data.tokenizer.sampling cannot apply to text that is binarized once. Set it to null.")
        if len({"-" in pair for pair in self.pairs}) > 1:
            raise SettingsError(f"data.pairs is {self.pairs}. Give either pairs or single languages.")

    @property
    def tokenizer(self) -> TokenizerLike:
        """Of the targets, and of the sources unless they have their own."""
        return self._tokenizer("tokenizer")

    @property
    def source_tokenizer(self) -> TokenizerLike:
        return self._tokenizer("source_tokenizer")

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @property
    def source_vocab_size(self) -> int:
        return self.source_tokenizer.vocab_size

    def coverage(self) -> dict[str, Coverage]:
        """Of each file of raw text, over its first 100,000 lines."""
        return {
            side.path.name: measure_coverage(tokenizer, tokenizing.first_lines(file_lines(side.path)))
            for role in self._splits
            for split in self._text_splits(role)
            for side, tokenizer in ((split.source, self.source_tokenizer), (split.target, self.tokenizer))
            if side and not side.is_binarized
        }

    def _settings(self) -> dict[str, Any]:
        names = ("pairs", "alignments", "language_tag", "mixing")
        tokenizers = {name: tokenizing.tokenizer_setting(source) for name, source in self._sources.items()}
        return super()._settings() | {name: getattr(self, name) for name in names} | tokenizers

    def _text_splits(self, role: str) -> list[TextSplit]:
        find = functools.partial(find_text_splits, root=self.root, pairs=self.pairs, wants_alignments=self.alignments)
        return self._once(("files", role), lambda: [split for name in self._splits[role] for split in find(name)])

    def _tables(self, role: str) -> list[Table]:
        return [
            self._once(("table", split.name), functools.partial(self._open, split)) for split in self._text_splits(role)
        ]

    def _open(self, split: TextSplit) -> TextTable:
        sides = {name: side for name in ("source", "target", "alignments") if (side := getattr(split, name))}
        return TextTable(
            split.name,
            {name: self._sequences(name, side) for name, side in sides.items()},
            {name: Path(f"{side.path}.bin") if side.is_binarized else side.path for name, side in sides.items()},
            {f"{name}_language": side.language for name, side in sides.items()},
            self._cache,
        )

    def _sequences(self, name: str, side: Side) -> IndexedSequences:
        if side.is_binarized:
            return IndexedSequences(Path(f"{side.path}.idx"), Path(f"{side.path}.bin"))
        options: dict[str, Any] = {"kind": "alignments"}
        with reading(side.path):
            key = [file_version(side.path)]
        if name != "alignments":
            asset = "source_tokenizer" if name == "source" else "tokenizer"
            options = {"model": self._tokenizer(asset)}
            key += [digest(self._tokenizer_asset(asset)), fingerprint(options["model"])]
        index, data = self._cache.files(
            "text",
            key,
            (".idx", ".bin"),
            lambda stem: binarize(side.path, stem, workers=min(usable_cores(), 8), **options),
        )
        return IndexedSequences(index, data, is_cached=True)

    def _tokenizer(self, name: str) -> TokenizerLike:
        source = self._sources.get(name, self._sources["tokenizer"])
        return self._once(name, lambda: tokenizing.tokenizer_of(self._tokenizer_asset(name), source))

    def _tokenizer_asset(self, name: str) -> dict[str, Any]:
        def make() -> dict[str, Any]:
            source, has_own = self._sources.get(name, self._sources["tokenizer"]), "source_tokenizer" in self._sources
            splits = next(filter(None, map(self._text_splits, self._splits)), [])
            sources, targets = [split.source for split in splits if split.source], [split.target for split in splits]
            sides = (sources or targets) if name == "source_tokenizer" else targets
            if isinstance(source, TokenizerOptions) and source.trains and any(side.is_binarized for side in sides):
                source = dataclasses.replace(
                    source, dictionary=find_dictionary([side for side in sides if side.is_binarized])
                )
            elif not has_own:
                sides = sources + targets

            def texts() -> Sequence[Texts]:
                self._require("train")
                return [
                    Texts.of_file(side.path, side.language) for side in dict.fromkeys(sides) if not side.is_binarized
                ]

            return tokenizing.make_tokenizer_asset(source, texts, self.mixing.alpha, self._cache, self._file)

        return self._asset(name, make)

    def _make_assets(self) -> None:
        for name in ("tokenizer", "source_tokenizer"):
            self._tokenizer_asset(name)

    def _tags(self, corpus: Corpus) -> list[list[int]]:
        targets = Targets(self.tokenizer, "seq2seq", self.language_tag)
        self._tell(tokenizing.check_language_tags(targets, corpus))
        plain = len(self.tokenizer.encode("")) + 1
        return [targets.encode("", table.value("target_language", 0))[:-plain] for table in corpus.tables]

    def _measured(self, corpus: Corpus) -> Measured:
        parts = []
        for table, tag in zip(corpus.tables, self._tags(corpus), strict=True):
            assert isinstance(table, TextTable)
            sides = table.sides
            parts.append(
                np.maximum(
                    sides["target"].lengths.astype(np.int64) + len(tag), sides.get("source", sides["target"]).lengths
                )
            )
        lengths, cap = np.concatenate(parts), self.batching.max_tokens
        costs = self.batching.padded_lengths(lengths, 1)
        return Measured(
            corpus=corpus,
            lengths=lengths,
            costs=costs,
            caps=Caps(cost=cap, rows=self.batching.max_rows, row_multiple=self._row_multiple()),
            too_long={f"longer than data.batching.max_tokens={cap}": costs > cap} if cap else {},
            unit="M tokens",
            unit_length=1e6,
        )

    def _plan_training(self, corpus: Corpus) -> Training:
        measured = self._measured(corpus)
        rules = token_rules(measured.lengths, self.filter)
        return measured.training(rules, self.mixing, self.batching, self.seed, self._plan_version)

    def _plan_evaluation(self, corpus: Corpus) -> Evaluation:
        return self._measured(corpus).evaluation()

    def _builder(self, serving: Serving, *, is_training: bool) -> TextBuilder:
        multiple = self.batching.pad_to_multiple or 1
        return TextBuilder(serving, self.source_tokenizer, self.tokenizer, self._tags(serving.corpus), multiple)

    def _summary_sections(self) -> list[str]:
        coverage = self.coverage()
        return [f"Vocabulary size: {self.vocab_size}.", *([coverage_table(coverage)] if coverage else [])]
