"""The DataModule for conversations."""

from typing import Any

from speech_datamodule.lightning.datamodules.base import FrontEndDataModule
from speech_datamodule.lightning.datamodules.settings import takes
from speech_datamodule.tasks.chat.config import ChatConfig
from speech_datamodule.tasks.chat.task import Chat
from speech_datamodule.text.protocol import TokenizerLike


class ChatDataModule(FrontEndDataModule):
    """Serves `ChatBatch`, for language models that are given text and audio. See docs/chat.md.

    Members: `feature_size`, `vocab_size`, `tokenizer`, `audio_token_id`, `inputs_from`.

    Example:
        data = ChatDataModule(
            root="corpus",
            train="train_en",
            tokenizer={"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct"},
            audio_tokens={"token": "<file_sep>", "per_second": 12.5},
            batching={"max_tokens": 2048, "packed": True},
        )
    """

    @takes(ChatConfig)
    def __init__(self, **named: Any) -> None:
        super().__init__(ChatConfig(**named))

    @property
    def tokenizer(self) -> TokenizerLike:
        """The chat model's tokenizer. It is loaded when it is first needed."""
        return self._pipeline.first_split().tokenizer

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        return self.tokenizer.vocab_size

    @property
    def audio_token_id(self) -> int | None:
        """The id of `audio_tokens.token`, or None if that is not set."""
        task = self._pipeline.task
        assert isinstance(task, Chat)
        return task.encoder_for(self._pipeline.first_split()).audio_id
