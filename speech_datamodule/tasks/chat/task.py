"""The task that serves conversations."""

import bisect
import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from speech_datamodule.features.normalize import Normalize
from speech_datamodule.pipeline.planner import Planner
from speech_datamodule.pipeline.report import Report
from speech_datamodule.pipeline.row import Row
from speech_datamodule.pipeline.split import Split
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.state.own_settings import own_settings
from speech_datamodule.storage.clips import longest_as_declared
from speech_datamodule.tasks.built_in import BuiltInTask
from speech_datamodule.tasks.chat.audio_tokens import AudioTokens, begun_frames
from speech_datamodule.tasks.chat.batch import ChatBatch
from speech_datamodule.tasks.chat.conversations import (
    COLUMNS,
    MAIN_AUDIO,
    Conversation,
    has_conversations,
    may_list_clips,
    read_conversation,
)
from speech_datamodule.tasks.chat.instructions import Instructions, instructed
from speech_datamodule.tasks.chat.template import chat_template
from speech_datamodule.tasks.chat.token_fields import IGNORED, packed_fields, padded_fields
from speech_datamodule.text.chat_encoder import ChatEncoder, Encoded
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.errors import DataError, RowError, SettingsError
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.batch import Usage
from speech_datamodule.workers.padding import long_tensor, pad

# Raise it when the same row would get other counts, so that cached ones are made again.
_COUNT_VERSION = 1
# Each step of augmentation may round a clip's length up by a sample.
_SPARE_SAMPLES = 8


class _Size(NamedTuple):
    """The most that a row can take up, whatever its draw."""

    tokens: int
    milliseconds: int
    padded_milliseconds: int
    has_long_clip: int


class _Item(NamedTuple):
    row: int
    input_ids: np.ndarray
    labels: np.ndarray
    text: str
    clips: list[Any]
    clip_steps: list[int]
    clip_tokens: list[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Conversations:
    """Reads and measures the conversations of one split."""

    encoder: ChatEncoder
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
        is_transcript = "text" in row and "messages" not in row and "conversations" not in row
        if self.have_conversations[table] and not is_transcript:
            return [read_conversation(row, expects_tags=self.expect_tags[table])]
        instructions = self.instructions.choices(row)
        if not self.is_training:
            instructions = instructions[:1]
        elif draw is not None and len(instructions) > 1:
            instructions = [instructions[draw.generator("instruction").integers(len(instructions))]]
        answer = None
        if "text" in row:
            answer = self.encoder.tokenizer.prepared(in_language(row["text"], row.get("target_language")))
        return [instructed(row, instruction, answer) for instruction in instructions]

    def encode(self, conversation: Conversation, *, is_prompt: bool) -> Encoded:
        if conversation.clips and self.encoder.audio_id is None:
            raise SettingsError(
                "The conversations have audio. Set data.audio_tokens.token to the token that stands for it, and "
                "data.audio_tokens.per_second to the number of vectors that your encoder gives for a second."
            )
        if is_prompt:
            if not conversation.prompt:
                raise RowError("it has no message before its answer. Add the user's.")
            return self.encoder.encode_prompt(conversation.prompt, conversation.tools)
        if not conversation.has_answer:
            raise RowError("it has no answer to learn. Add the assistant's message, or fill in its `text`.")
        return self.encoder.encode(conversation.turns, conversation.tools)

    def size(self, row: Row) -> _Size:
        choices = self.choices(row)
        first = choices[0]
        forms = [False]
        # An evaluation set has one plan, whether it is scored or predicted.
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
        return _Size(tokens, round(1000 * samples / self.sample_rate), math.ceil(1000 * padded), has_long_clip)

    def stretched(self, samples: int) -> int:
        return samples if self.stretch == 1 else math.ceil(samples * self.stretch) + _SPARE_SAMPLES

    def is_long(self, samples: int) -> bool:
        return 0 < self.pad_to_seconds * self.sample_rate < self.stretched(samples)

    def tokens_of(self, samples: int) -> int:
        tokens = self.audio_tokens.of_clip(samples, self.sample_rate)
        if tokens == 0:
            raise RowError(f"a clip of {samples} samples is too short to give an audio token. Leave the row out.")
        return tokens


class Chat(BuiltInTask):
    def __init__(self, instructions: Instructions) -> None:
        self._instructions = instructions
        self._encoder: ChatEncoder | None = None

    # Batches

    def prepare(self, split: Split) -> None:
        config = split.config
        self._conversations = self._conversations_of(split)
        self._batching = config.batching
        self._is_prediction = split.is_prediction
        self._refuses_long_clips = split.is_training or bool(config.most_seconds)
        self._cache_folder = config.cache.folder
        inputs = split.inputs
        # A second, so that an encoder's convolutions accept the shape.
        self._no_inputs = (0, inputs.padded_steps(round(1 / inputs.step_seconds)), *inputs.step_shape())
        self._planned = self._sizes(split, stops=False)
        encoder = self._conversations.encoder
        tokenizer = encoder.tokenizer
        # A model finds the clips by their token, in the padding too.
        self._pad_id = next(one for one in (tokenizer.pad_id, tokenizer.eos_id, 0, 1) if one != encoder.audio_id)

    def load(self, row: Row, draw: Draw) -> _Item:
        conversations = self._conversations
        (conversation,) = conversations.choices(row, draw)
        ids, is_learnt = conversations.encode(conversation, is_prompt=self._is_prediction)
        clips = [self._clip(row, draw, reference, view) for view, reference in enumerate(conversation.clips)]
        samples = [round(clip.seconds * conversations.sample_rate) for clip in clips]
        tokens = list(map(conversations.tokens_of, samples))
        labels = np.where(is_learnt, ids, IGNORED)
        if clips:
            repeats = np.ones(len(ids), dtype=np.int64)
            repeats[ids == conversations.encoder.audio_id] = tokens
            ids = ids.repeat(repeats)
            labels = labels.repeat(repeats)
        self._require_as_planned(row, len(ids))
        steps = list(map(len, clips))
        if conversations.audio_tokens.count == "qwen2_audio":
            steps = list(map(begun_frames, samples))
        return _Item(row.number, ids, labels, conversation.last_answer, clips, steps, tokens)

    def _clip(self, row: Row, draw: Draw, reference: Any, view: int) -> Any:
        if reference is MAIN_AUDIO:
            return row.inputs(draw)
        rate = self._conversations.sample_rate
        waveform = row.clips([reference])[0].audio(sample_rate=rate)
        if self._refuses_long_clips and self._conversations.is_long(len(waveform)):
            raise RowError(
                f"its clip {view + 1} lasts {len(waveform) / rate:g} s, which does not fit in "
                f"data.batching.pad_to_seconds={self._batching.pad_to_seconds:g}. Give the clip a shorter span."
            )
        return row.inputs(draw, waveform, sample_rate=rate, view=view)

    def _require_as_planned(self, row: Row, tokens: int) -> None:
        if tokens > self._planned.tokens[row.number]:
            raise RowError(
                f"it has {tokens} tokens, but was planned with {self._planned.tokens[row.number]}, so the caps cannot "
                f"hold. If a clip has changed, have the rows counted again: rm {self._cache_folder}/tokens-*. "
                "Otherwise make sure that data.audio_tokens.count gives no fewer tokens for a longer clip."
            )

    def collate(self, items: list[_Item]) -> ChatBatch:
        ids = [item.input_ids for item in items]
        labels = [item.labels for item in items]
        if self._batching.packed and not self._is_prediction:
            tokens = packed_fields(ids, labels, self._pad_id, self._batching)
        else:
            tokens = padded_fields(ids, labels, self._pad_id, self._batching, on_left=self._is_prediction)
        clips = [clip for item in items for clip in item.clips]
        return ChatBatch(
            **self.fields.common([item.row for item in items]),
            **tokens,
            inputs=pad(clips)[0] if clips else torch.zeros(self._no_inputs, dtype=torch.float32),
            input_lengths=long_tensor(steps for item in items for steps in item.clip_steps),
            lengths=long_tensor(map(len, ids)),
            audio_token_counts=long_tensor(count for item in items for count in item.clip_tokens),
            clip_counts=long_tensor(len(item.clips) for item in items),
            texts=[item.text for item in items],
            is_prompt=self._is_prediction,
        )

    def measure_batch(self, batch: ChatBatch) -> Usage:
        return Usage(batch.rows.tolist(), batch.lengths.tolist(), batch.input_ids.numel() / len(batch), None)

    # Planning

    def plan_batches(self, split: Split, planner: Planner) -> Training | Evaluation:
        _require_known_statistics(split)
        sizes = self._sizes(split, stops=split.config.on_error == "raise")
        limit = split.config.batching.pad_to_seconds
        is_long = sizes.has_long_clip > 0
        drop = {}
        if is_long.any():
            drop[f"with a clip longer than data.batching.pad_to_seconds={limit:g}"] = is_long
        if is_long.any() and split.config.most_seconds and not split.is_training:
            split.refuse(
                f"{split.corpus.describe(int(is_long.argmax()))} is the first of {is_long.sum():,} row(s) with a clip "
                f"over data.batching.pad_to_seconds={limit:g}, and Whisper's encoder takes no longer one. Cut them "
                "into shorter clips, or list their ids in data.filter.exclude."
            )
        return planner.by_tokens(
            np.maximum(sizes.tokens, 1),
            sizes.milliseconds / 1000,
            padded_seconds=sizes.padded_milliseconds / 1000,
            drop=drop,
            # Prediction pads its prompts, and shares its plan with scoring.
            may_pack=split.is_training,
        )

    def columns_read(self, split: Split) -> list[str]:
        table = split.corpus.tables[0]
        return list(filter(table.own_column, [*COLUMNS, *self._instructions.columns]))

    def make_report(self, split: Split) -> Report:
        return _ChatReport(split, self)

    def encoder_for(self, split: Split) -> ChatEncoder:
        """All splits share one, until a checkpoint brings another tokenizer or template."""
        tokenizer = split.tokenizer
        assert isinstance(tokenizer, PretrainedTokenizer)
        if self._encoder is None or self._encoder.tokenizer is not tokenizer:
            self._encoder = ChatEncoder(tokenizer, chat_template(split), split.config.audio_tokens.token)
        return self._encoder

    def _conversations_of(self, split: Split) -> _Conversations:
        config = split.config
        tables = split.corpus.tables
        return _Conversations(
            encoder=self.encoder_for(split),
            instructions=self._instructions,
            audio_tokens=config.audio_tokens,
            sample_rate=config.features.sample_rate,
            pad_to_seconds=config.batching.pad_to_seconds or 0,
            stretch=max(config.stretches()[1], 1) if split.is_training else 1,
            is_training=split.is_training,
            starts=split.corpus.starts,
            have_conversations=list(map(has_conversations, tables)),
            expect_tags=list(map(may_list_clips, tables)),
        )

    def _sizes(self, split: Split, *, stops: bool) -> Any:
        """Returns a `_Size` of arrays."""
        config = split.config
        conversations = self._conversations_of(split)
        rate = conversations.sample_rate
        key = [
            _COUNT_VERSION,
            chat_template(split),
            describe([config.audio_tokens, config.instructions, config.root, config.audio_root, config.n_frames_unit]),
            own_settings(config.audio_tokens, "audio_tokens"),
            [rate, conversations.pad_to_seconds, conversations.stretch, split.is_training],
        ]
        return _Size(*split.count_rows(conversations.size, key, width=len(_Size._fields), stops=stops))


def _require_known_statistics(split: Split) -> None:
    """Statistics are computed from the `audio` column, and a row's speaker need not be that of its clips."""
    table = next(filter(has_conversations, split.corpus.tables), None)
    if table is None:
        return
    for step in split.config.shared_steps:
        if not isinstance(step, Normalize):
            continue
        is_computed = split.is_training and not (step.stats or split.has_checkpoint)
        if step.mode == "speaker" or (step.mode == "global" and is_computed):
            raise SettingsError(
                f"The {step.mode} statistics cannot be computed from the clips of conversations, as in "
                f"{table.manifest}. Set data/normalize=utterance, or data/normalize=global with a file in "
                "data.normalize.stats."
            )


class _ChatReport(Report):
    def __init__(self, split: Split, task: Chat) -> None:
        super().__init__(split)
        self._task = task

    def problems(self) -> list[Any]:
        try:
            self._task.encoder_for(self.split)
        except DataError as error:
            return [("error", "chat template", str(error))]
        return []

    def preview(self, batch: ChatBatch) -> tuple[torch.Tensor | None, str]:
        """Shows a clip's tokens as their number, and puts brackets around what is learnt."""
        encoder = self._task.encoder_for(self.split)
        pieces = encoder.tokenizer.pieces
        length = int(batch.lengths[0])
        tokens = zip(batch.input_ids[0, :length].tolist(), (batch.labels[0, :length] != IGNORED).tolist(), strict=True)
        words = []
        for is_learnt, run in itertools.groupby(tokens, key=lambda token: token[1]):
            shown = []
            for index, same in itertools.groupby(index for index, _ in run):
                count = len(list(same))
                shown += [f"{pieces[index]}×{count}"] if index == encoder.audio_id else [pieces[index]] * count
            words += ["⟦", *shown, "⟧"] if is_learnt else shown
        inputs = batch.inputs[0, : batch.input_lengths[0]] if len(batch.inputs) else None
        return inputs, " ".join(words)
