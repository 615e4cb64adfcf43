"""The DataModule for language models and text translation."""

from collections.abc import Sequence
from typing import Literal

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Group, Settings
from speech_datamodule.config.source import Names
from speech_datamodule.corpus.config import BadRows, Loader, OnChange, OnError
from speech_datamodule.lightning.datamodules.base import BaseDataModule
from speech_datamodule.lightning.datamodules.settings import suggests_arguments
from speech_datamodule.lightning.datamodules.shared_arguments import describes_shared_arguments
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.pipeline.tokenizing import TokenizerArgument
from speech_datamodule.plan.batching import Batching, leaves_default
from speech_datamodule.plan.filtering import Filter
from speech_datamodule.plan.mixing import Mixing
from speech_datamodule.tasks.text.reader import TextReader
from speech_datamodule.tasks.text.task import TextTask
from speech_datamodule.text.coverage import Coverage
from speech_datamodule.text.protocol import TokenizerLike

_TOKENS_PER_BATCH = 4096


@describes_shared_arguments
class TextDataModule(BaseDataModule):
    """Serves `TextBatch`, for language models and text translation. See docs/text.md.

    Members: `vocab_size`, `tokenizer`, `source_vocab_size`, `source_tokenizer`, `coverage`.

    Args:
        train: The name that the training files start with, as in fairseq: `train` finds `train.en` and `train.fr`,
            raw or binarized. Give several as a list, or as one string with commas.
        pairs: The language pairs to read, such as `["en-fr"]`, or single languages for a language model. None is every
            pair that fairseq binarized under the split's name, or else one file as a single side.
        alignments: Also reads word alignments, from `train.align.en-fr` or `train.align`.
        tokenizer: A `TokenizerOptions` or a mapping of its options, the path of a SentencePiece model, or a tokenizer
            object. None trains SentencePiece on raw text, and uses the dictionary beside binarized text.
        source_tokenizer: The same, for a separate source vocabulary. None uses `tokenizer` for both sides.
        language_tag: `prepend` starts each target with `<lang:xx>`. `auto` does so if the vocabulary has tags. `none`
            adds no tag.
        batching: As for the other DataModules, but the cap is `max_tokens`: rows times the longest side. It is 4096
            unless you set it. The options in seconds or frames are refused.
        filter: As for the other DataModules, but only `max_tokens` applies.
        mixing: As for the other DataModules, but shares are counted in tokens.

    Example:
        data = TextDataModule(root="corpus/text", train="train", pairs=["en-de"], tokenizer={"vocab_size": 40})
        batch = next(iter(data.train_dataloader()))
        print(batch.sources.shape, batch.targets.shape)
    """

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
        """The tokenizer of the targets, and of the sources unless they have their own."""
        return TextReader.of(self._engine).tokenizer("tokenizer")

    @property
    def source_tokenizer(self) -> TokenizerLike:
        """The tokenizer of the sources."""
        return TextReader.of(self._engine).tokenizer("source_tokenizer")

    @property
    def vocab_size(self) -> int:
        """The number of token ids of the targets."""
        return self.tokenizer.vocab_size

    @property
    def source_vocab_size(self) -> int:
        """The number of token ids of the sources."""
        return self.source_tokenizer.vocab_size

    def coverage(self) -> dict[str, Coverage]:
        """Measures how well the tokenizer covers each file of raw text, on its first 100,000 lines."""
        return TextReader.of(self._engine).coverage()


def _make_engine(settings: Settings) -> Engine:
    has_default_cap = leaves_default(settings["batching"], "max_tokens", _TOKENS_PER_BATCH)
    batching = settings.convert("batching", lambda given: Batching.of(given).capped_by_tokens(_TOKENS_PER_BATCH))
    mixing = settings.convert("mixing", Mixing.of)
    reader = TextReader(settings, mixing.alpha)
    reader.run.has_default_cap = has_default_cap
    batching.require_unset("text has no seconds", "max_seconds", "pad_to_seconds", "quadratic_seconds", "token_groups")
    batching.require_unset("text has no frames", "max_joint_size")
    batching.require("costliest_first", isinstance(batching.costliest_first, bool), "true, which counts tokens here")
    mixing.require_unset("text has no seconds", "epoch_hours")
    reader.run.filter.require_unset("lines have no ids of their own", "exclude")
    reader.run.filter.require_unset("text has no seconds", "min_seconds", "max_seconds", "ctc_subsampling")
    task = TextTask(settings.check("language_tag", Literal["auto", "prepend", "none"]))
    return Engine(settings, reader, task, asset_sources=("tokenizer", "source_tokenizer"))
