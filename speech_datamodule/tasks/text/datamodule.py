"""The DataModule for language models and text translation."""

from collections.abc import Sequence
from typing import Literal

from speech_datamodule.engine.engine import Engine
from speech_datamodule.lightning.datamodule import BaseDataModule
from speech_datamodule.lightning.settings import suggests_arguments
from speech_datamodule.options import PathLike
from speech_datamodule.run_settings import BadRows, Loader, OnChange, OnError
from speech_datamodule.sampling.batching import Batching
from speech_datamodule.sampling.filtering import Filter
from speech_datamodule.sampling.mixing import Mixing
from speech_datamodule.settings import Group, Settings
from speech_datamodule.source import Names
from speech_datamodule.tasks.text.reader import TextReader
from speech_datamodule.tasks.text.task import TextTask
from speech_datamodule.tasks.tokenizing import TokenizerArgument
from speech_datamodule.text.coverage import Coverage
from speech_datamodule.text.protocol import TokenizerLike

_TOKENS_PER_BATCH = 4096


class TextDataModule(BaseDataModule):
    """Serves `TextBatch`. docs/text.md describes each argument, under the config key of its name."""

    _kind = "TextDataModule"

    @suggests_arguments
    def __init__(
        self,
        *,
        root: PathLike | None = None,
        train: Names = None,
        val: Names = None,
        test: Names = None,
        predict: Names = None,
        pairs: Names = None,
        alignments: bool = False,
        tokenizer: TokenizerArgument = None,
        source_tokenizer: TokenizerArgument = None,
        language_tag: Literal["auto", "prepend", "none"] = "auto",
        batching: Batching | Group = None,
        filter: Filter | Group = None,
        mixing: Mixing | Group = None,
        seed: int = 0,
        seed_model: bool = False,
        extras: Sequence[str] = (),
        on_error: OnError = "raise",
        bad_rows: BadRows | Group = None,
        on_change: OnChange = "raise",
        handle_signals: bool = True,
        loader: Loader | Group = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        super().__init__()
        self._configure(_make_engine, locals())

    @property
    def tokenizer(self) -> TokenizerLike:
        """Of the targets, and of the sources unless they have their own."""
        return TextReader.of(self._engine).tokenizer("tokenizer")

    @property
    def source_tokenizer(self) -> TokenizerLike:
        return TextReader.of(self._engine).tokenizer("source_tokenizer")

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @property
    def source_vocab_size(self) -> int:
        return self.source_tokenizer.vocab_size

    def coverage(self) -> dict[str, Coverage]:
        """Of each file of raw text, over its first 100,000 lines."""
        return TextReader.of(self._engine).coverage()


def _make_engine(settings: Settings) -> Engine:
    batching = settings.convert("batching", lambda given: Batching.of(given).capped_by_tokens(_TOKENS_PER_BATCH))
    mixing = settings.convert("mixing", Mixing.of)
    reader = TextReader(settings, mixing.alpha)
    batching.require_unset("text has no seconds", "max_seconds", "pad_to_seconds", "quadratic_seconds", "token_groups")
    batching.require_unset("text has no frames", "max_joint_size")
    batching.require("costliest_first", isinstance(batching.costliest_first, bool), "true, which counts tokens here")
    mixing.require_unset("text has no seconds", "epoch_hours")
    reader.run.filter.require_unset("lines have no ids of their own", "exclude")
    reader.run.filter.require_unset("text has no seconds", "min_seconds", "max_seconds", "ctc_subsampling")
    task = TextTask(settings.check("language_tag", Literal["auto", "prepend", "none"]))
    return Engine(settings, reader, task, asset_sources=("tokenizer", "source_tokenizer"))
