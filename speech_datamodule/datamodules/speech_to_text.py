"""The DataModule for speech recognition and translation."""

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from speech_datamodule.datamodules import tokenizing
from speech_datamodule.datamodules.base import Group
from speech_datamodule.datamodules.builder import Serving
from speech_datamodule.datamodules.fairseq import arguments_from_folder
from speech_datamodule.datamodules.planning import Training, token_rules
from speech_datamodule.datamodules.speakers import UNKNOWN_LABEL, number_labels, unknown_labels
from speech_datamodule.datamodules.speech_base import SpeechDataModule, SpeechOptions
from speech_datamodule.datamodules.speech_to_text_builder import SpeechToTextBuilder
from speech_datamodule.datamodules.tokenizer_training import Texts, require_text
from speech_datamodule.errors import ManifestError, SettingsError
from speech_datamodule.features.waveform import Waveform
from speech_datamodule.manifests.labels import read_name_list
from speech_datamodule.manifests.table import Corpus
from speech_datamodule.options import PathLike, checked
from speech_datamodule.sampling.batching import ticks
from speech_datamodule.sampling.mixing import Mixing
from speech_datamodule.text.coverage import Coverage, coverage_table
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.text.targets import TagPlace, TargetKind, Targets

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SpeechToTextDataModule(SpeechDataModule):
    """Serves `SpeechToTextBatch`. docs/configuration.md describes each argument, under the config key of its name."""

    _kind = "SpeechToTextDataModule"
    _asset_settings = (*SpeechDataModule._asset_settings, "tokenizer", "speakers")

    def __init__(
        self,
        *,
        mixing: Mixing | Group = None,
        tokenizer: tokenizing.TokenizerArgument = None,
        targets: TargetKind = "seq2seq",
        language_tag: TagPlace = "auto",
        speakers: bool | PathLike = True,
        n_frames_per_step: int = 1,
        **shared: "Unpack[SpeechOptions]",
    ) -> None:
        super().__init__(**shared)
        self.mixing = Mixing.of(mixing)
        self._tokenizer_source = tokenizing.tokenizer_source(tokenizer)
        self.targets: TargetKind = checked("data.targets", targets, TargetKind)
        self.language_tag: TagPlace = checked("data.language_tag", language_tag, TagPlace)
        self._speaker_source: bool | str = checked("data.speakers", speakers, bool | PathLike)
        self.n_frames_per_step = checked("data.n_frames_per_step", n_frames_per_step, int)
        if self.n_frames_per_step < 1 or (self.n_frames_per_step > 1 and isinstance(self.features, Waveform)):
            raise SettingsError(
                f"data.n_frames_per_step is {n_frames_per_step}. Set it to 1 or more, and to 1 for waveforms."
            )

    @classmethod
    def from_fairseq(
        cls, *, root: PathLike, config_yaml: PathLike = "config.yaml", **overrides: Any
    ) -> "SpeechToTextDataModule":
        """Set up from a fairseq folder's own config. An override beats that file, which beats our default."""
        if root is None:
            raise SettingsError("data.root is not set. Name the fairseq folder there.")
        access = {name: overrides[name] for name in ("cache_dir", "remote", "bad_rows") if name in overrides}
        reader = SpeechToTextDataModule(root=root, **access)
        config = os.path.join(reader._root_url or reader.root, config_yaml)
        return cls(**arguments_from_folder(root, config, functools.partial(reader._file_in, ""), overrides))

    @property
    def tokenizer(self) -> TokenizerLike:
        source = self._tokenizer_source
        return self._once("tokenizer", lambda: tokenizing.tokenizer_of(self._tokenizer_asset(), source))

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @property
    def speakers(self) -> Mapping[str, int]:
        """The number of each speaker, as in `speaker_ids`."""
        source = self._speaker_source
        if isinstance(source, str):
            return self._asset("speakers", lambda: read_name_list(self._file(source)))
        return self._asset("speakers", lambda: number_labels(self._first_corpus(), "speaker") if source else {})

    def coverage(self) -> dict[str, Coverage]:
        """For each split and language, over at most 100,000 rows."""
        tables = [table for role in self._splits for table in self._tables(role) if table.has("text")]
        return {
            name: found for table in tables for name, found in tokenizing.table_coverage(table, self.tokenizer).items()
        }

    def _settings(self) -> dict[str, Any]:
        names = ("mixing", "targets", "language_tag", "n_frames_per_step")
        return {
            **super()._settings(),
            **{name: getattr(self, name) for name in names},
            "tokenizer": tokenizing.tokenizer_setting(self._tokenizer_source),
            "speakers": self._speaker_source,
        }

    def _columns_read(self) -> list[str]:
        return [*super()._columns_read(), *self.mixing.columns]

    def _fingerprint_parts(self) -> dict[str, Any]:
        parts = super()._fingerprint_parts()
        parts["components"] |= tokenizing.unsaved_behaviour(self.tokenizer, self._tokenizer_source, "data.tokenizer")
        return parts

    def _plan_training(self, corpus: Corpus) -> Training:
        for table in corpus.tables:
            require_text(table)
        least, most = self._stretches()
        measured = self._measured(corpus, most)
        rules, tokens = self._filter_rules(corpus, measured.lengths), None
        if self.filter.max_tokens or self.filter.ctc_subsampling or self.batching.token_groups:
            targets, asset = self._targets(corpus), self._tokenizer_asset()
            counts = [tokenizing.token_counts(table, targets, asset, self._cache) for table in corpus.tables]
            tokens, ctc_steps = np.concatenate(counts).T
            rules |= token_rules(tokens, self.filter)
            if subsampling := self.filter.ctc_subsampling:
                outputs = measured.lengths // ticks(self._step_seconds() * subsampling / least)
                rules[f"too short for CTC at data.filter.ctc_subsampling={subsampling}"] = outputs < ctc_steps
        return measured.training(rules, self.mixing, self.batching, self.seed, self._plan_version, tokens)

    def _builder(self, serving: Serving, *, is_training: bool) -> SpeechToTextBuilder:
        corpus = serving.corpus
        return SpeechToTextBuilder(
            serving,
            inputs=self._inputs(corpus, is_training=is_training),
            targets=self._targets(corpus, is_training) if corpus.has("text") else None,
            speakers=self._speaker_numbers(corpus) if self._speaker_source and corpus.has("speaker") else None,
        )

    def _targets(self, corpus: Corpus, samples: bool = False) -> Targets:
        source = self._tokenizer_source
        sampling = source.sampling if samples and isinstance(source, TokenizerOptions) else None
        targets = Targets(self.tokenizer, self.targets, self.language_tag, sampling)
        self._tell(tokenizing.check_language_tags(targets, corpus))
        return targets

    def _speaker_numbers(self, corpus: Corpus) -> Mapping[str, int]:
        if unknown := unknown_labels(corpus, "speaker", self.speakers):
            if isinstance(self._speaker_source, str):
                raise ManifestError(f"{unknown} Add them to {self._speaker_source}, or set data.speakers=false.")
            self._tell(f"{unknown} They are given {UNKNOWN_LABEL}.")
        return self.speakers

    def _make_assets(self) -> None:
        self._tokenizer_asset()
        _ = self.speakers
        super()._make_assets()

    def _tokenizer_asset(self) -> dict[str, Any]:
        def texts() -> list[Texts]:
            if not self._splits["train"]:
                raise SettingsError(
                    "There is no tokenizer. Set data.tokenizer.model or data.train, or use from_checkpoint."
                )
            return list(map(Texts.of_table, self._tables("train")))

        return self._asset(
            "tokenizer",
            lambda: tokenizing.make_tokenizer_asset(
                self._tokenizer_source, texts, self.mixing.alpha, self._cache, self._file
            ),
        )

    def _summary_sections(self) -> list[str]:
        sizes = f"Feature size: {self.feature_size}."
        coverage = self.coverage()
        return [f"{sizes} Vocabulary size: {self.vocab_size}.", coverage_table(coverage)] if coverage else [sizes]
