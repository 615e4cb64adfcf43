"""The settings of `ChatDataModule`, and its pipeline."""

import dataclasses
from typing import Any

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Group, Mark, Setting, as_given, setting
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.features.whisper import WhisperLogMel
from speech_datamodule.frontend.config import FrontEndConfig
from speech_datamodule.pipeline.pipeline import Pipeline, PipelineConfig
from speech_datamodule.pipeline.tokenizers import TranscriptTokenizer
from speech_datamodule.pipeline.tokenizing import TokenizerArgument, TokenizerSource, tokenizer_argument
from speech_datamodule.plan.batching import Batching, leaves_default
from speech_datamodule.tasks.chat.audio_tokens import AudioTokens
from speech_datamodule.tasks.chat.clip_finder import ConversationClips
from speech_datamodule.tasks.chat.instructions import GivenInstructions, Instructions
from speech_datamodule.tasks.chat.task import Chat
from speech_datamodule.tasks.chat.template import TEMPLATE_ASSET, chat_template
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.util.errors import SettingsError

_TOKENS_PER_BATCH = 4096
_QWEN2_AUDIO_SECONDS = 30


def _batching(given: Any) -> Batching:
    # A cap on seconds alone would not limit the rows of text.
    batching = Batching.of(given).capped_by_tokens(_TOKENS_PER_BATCH)
    return dataclasses.replace(batching, max_tokens=batching.max_tokens or _TOKENS_PER_BATCH)


class ChatConfig(FrontEndConfig, PipelineConfig):
    kind = "ChatDataModule"
    can_pack = True
    default_cap = "max_tokens"

    tokenizer: Setting[TokenizerArgument, TokenizerSource] = tokenizer_argument(
        'The chat model\'s tokenizer, as in `{"pretrained": NAME}`, with its name on Hugging Face or its folder. A '
        "`normalizer` applies only to the `text` column."
    )
    chat_template: Setting[PathLike | None, str | None] = setting(
        "A Jinja template, or its file, to use in place of the model's own.",
        default=None,
        marks=Mark.ASSET_SOURCE,
        asset=TEMPLATE_ASSET,
    )
    audio_tokens: Setting[AudioTokens | Group, AudioTokens] = setting(
        "The tokens that stand for a clip: an `AudioTokens`, or a mapping of its options.",
        default=None,
        convert=AudioTokens.of,
        marks=Mark.COMPONENT | Mark.SIGNAL,
    )
    instructions: Setting[GivenInstructions, GivenInstructions] = setting(
        "What the user says in a row that has `text` and no conversation: a list of templates over columns, or a list "
        "for each value of the column `task`. Training takes one at random for each draw, and evaluation the first. "
        "None asks to write down the speech, in the `target_language` if the row has one. See docs/chat.md.",
        default=None,
        convert=as_given,
        marks=Mark.REQUEST,
    )
    batching: Setting[Batching | Group, Batching] = setting(
        "As for the other DataModules, but `max_tokens` counts whole conversations, and is 4096 unless you set it. "
        "`max_seconds` counts each clip at its own length, or at `pad_to_seconds`, and has no default. "
        "`pad_to_multiple` counts tokens.",
        default=None,
        convert=_batching,
    )

    def resolve(self) -> None:
        super().resolve()
        self.has_default_cap = leaves_default(self.given["batching"], "max_tokens", _TOKENS_PER_BATCH)
        self.filter.require_unset("a chat model has no CTC", "ctc_subsampling")
        reason = "conversations are batched by their tokens"
        self.batching.require_unset(reason, "max_joint_size", "quadratic_seconds", "token_groups")
        self.batching.require("costliest_first", self.batching.costliest_first in (True, False), f"true; {reason}")
        is_as_qwen = isinstance(self.features, WhisperLogMel) and self.most_seconds == _QWEN2_AUDIO_SECONDS
        if self.audio_tokens.count == "qwen2_audio" and not is_as_qwen:
            raise SettingsError(
                "Qwen2-Audio takes 30 s of Whisper's features. Set data/features=whisper "
                "data.features.num_mel_bins=128 data.batching.pad_to_seconds=30."
            )

    @property
    def input_batching(self) -> Batching:
        return dataclasses.replace(self.batching, pad_to_multiple=None, packed=False, fixed_length=False)

    def make_pipeline(self) -> Pipeline:
        reader = SpeechReader(self, self.features, audio_is_optional=True, clip_finder=ConversationClips())
        return Pipeline(self, reader, Chat(Instructions(self.instructions)), _ChatTokenizer(self.tokenizer, reader))

    def make_assets(self, pipeline: Pipeline) -> None:
        chat_template(pipeline.first_split())


class _ChatTokenizer(TranscriptTokenizer):
    """It is never trained here. That is checked late, since a checkpoint may bring one."""

    def __init__(self, source: TokenizerSource, reader: SpeechReader) -> None:
        super().__init__(source, reader)
        self._is_pretrained = getattr(source, "pretrained", None) is not None
        self._assets = reader.assets

    def tokenizer(self, name: str = "tokenizer") -> TokenizerLike:
        self.make_assets()
        return super().tokenizer(name)

    def make_assets(self) -> None:
        if not self._is_pretrained and "tokenizer" not in self._assets.values:
            raise SettingsError(
                "Conversations need a chat model's tokenizer. Set data.tokenizer.pretrained to the model's name or "
                'folder, or in Python tokenizer={"pretrained": ...}.'
            )
        super().make_assets()
