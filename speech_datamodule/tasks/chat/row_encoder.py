"""From a row to its conversation's tokens, and to the most of them that any draw can give."""

import bisect
import dataclasses
import math
from typing import NamedTuple

from speech_datamodule.pipeline.row import Row
from speech_datamodule.storage.clips import longest_as_declared
from speech_datamodule.tasks.chat.audio_tokens import AudioTokens
from speech_datamodule.tasks.chat.conversations import (
    MAIN_AUDIO,
    Conversation,
    read_conversation,
)
from speech_datamodule.tasks.chat.instructions import Instructions, instructed
from speech_datamodule.text.chat_encoder import ChatEncoder, Encoded
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.rng import Draw

# Each step of augmentation may round a clip's length up by a sample.
_SPARE_SAMPLES = 8


class Size(NamedTuple):
    """The most that a row can take up, whatever its draw."""

    tokens: int
    milliseconds: int
    padded_milliseconds: int
    has_long_clip: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowEncoder:
    """It is for one split."""

    chat: ChatEncoder
    instructions: Instructions
    audio_tokens: AudioTokens
    sample_rate: int
    pad_to_seconds: float
    stretch: float
    is_training: bool
    # For each manifest: its first row, whether it has conversations, and whether <audio> is a tag there.
    starts: list[int]
    have_conversations: list[bool]
    expect_tags: list[bool]

    def choices(self, row: Row, draw: Draw | None = None) -> list[Conversation]:
        """Returns all the conversations that a row can become, or with a draw only that draw's."""
        table = bisect.bisect_right(self.starts, row.number) - 1
        has_turns = "messages" in row or "conversations" in row
        is_transcript = not has_turns and ("text" in row or "audio" in row)
        if self.have_conversations[table] and not is_transcript:
            return [read_conversation(row, expects_tags=self.expect_tags[table])]
        instructions = self.instructions.choices(row)
        if not self.is_training:
            instructions = instructions[:1]
        elif draw is not None and len(instructions) > 1:
            instructions = [instructions[draw.generator("instruction").integers(len(instructions))]]
        answer = None
        if "text" in row:
            answer = self.chat.tokenizer.prepared(in_language(row["text"], row.get("target_language")))
        return [instructed(row, instruction, answer) for instruction in instructions]

    def encode(self, conversation: Conversation, *, is_prompt: bool) -> Encoded:
        if conversation.clips and self.chat.audio_id is None:
            raise SettingsError(
                "The conversations have audio. Set data.audio_tokens.token to the token that stands for it, and "
                "data.audio_tokens.per_second to the number of vectors that your encoder gives for a second."
            )
        if is_prompt:
            if not conversation.prompt:
                raise RowError("it has no message before its answer. Add the user's.")
            return self.chat.encode_prompt(conversation.prompt, conversation.tools)
        if not conversation.has_answer:
            raise RowError("it has no answer to learn. Add the assistant's message, or fill in its `text`.")
        return self.chat.encode(conversation.turns, conversation.tools)

    def size(self, row: Row) -> Size:
        choices = self.choices(row)
        first = choices[0]
        forms = [False]
        # An evaluation set is counted once, whether it is scored or predicted.
        if not self.is_training:
            forms = [True, False] if first.has_answer else [True]
        tokens = max(len(self.encode(one, is_prompt=is_prompt).ids) for one in choices for is_prompt in forms)
        samples = 0
        padded = 0.0
        has_long_clip = False
        for reference in first.clips:
            if reference is MAIN_AUDIO:
                length = round(row.seconds * self.sample_rate)
                most = math.ceil(longest_as_declared(row.seconds) * self.sample_rate)
            else:
                length = row.clips([reference])[0].samples(self.sample_rate)
                most = length
            samples += length
            has_long_clip |= self.is_long(length)
            padded += max(self.stretched(length) / self.sample_rate, self.pad_to_seconds)
            tokens += self.tokens_of(self.stretched(most)) - 1
        return Size(tokens, round(1000 * samples / self.sample_rate), math.ceil(1000 * padded), has_long_clip)

    def stretched(self, samples: int) -> int:
        return samples if self.stretch == 1 else math.ceil(samples * self.stretch) + _SPARE_SAMPLES

    def is_long(self, samples: int) -> bool:
        return 0 < self.pad_to_seconds * self.sample_rate < self.stretched(samples)

    def tokens_of(self, samples: int) -> int:
        tokens = self.audio_tokens.of_clip(samples, self.sample_rate)
        if tokens == 0:
            raise RowError(f"a clip of {samples} samples is too short to give an audio token. Leave the row out.")
        return tokens
