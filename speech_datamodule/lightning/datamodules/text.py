"""The DataModule for language models and text translation."""

from typing import Any

from speech_datamodule.lightning.datamodules.base import BaseDataModule
from speech_datamodule.lightning.datamodules.settings import takes
from speech_datamodule.pipeline.tokenizers import required
from speech_datamodule.tasks.text.config import TextConfig
from speech_datamodule.text.coverage import Coverage
from speech_datamodule.text.protocol import TokenizerLike


class TextDataModule(BaseDataModule):
    """Serves `TextBatch`, for language models and text translation. See docs/text.md.

    Members: `vocab_size`, `tokenizer`, `source_vocab_size`, `source_tokenizer`, `coverage`.

    Example:
        data = TextDataModule(root="corpus/text", train="train", pairs=["en-de"], tokenizer={"vocab_size": 40})
        batch = next(iter(data.train_dataloader()))
        print(batch.sources.shape, batch.targets.shape)
    """

    @takes(TextConfig)
    def __init__(self, **named: Any) -> None:
        super().__init__(TextConfig(**named))

    @property
    def tokenizer(self) -> TokenizerLike:
        """The tokenizer of the targets, and of the sources unless they have their own."""
        return self._pipeline.first_split().tokenizer

    @property
    def source_tokenizer(self) -> TokenizerLike:
        """The tokenizer of the sources."""
        return self._pipeline.first_split().source_tokenizer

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
        return required(self._pipeline.tokenizers).coverage()
