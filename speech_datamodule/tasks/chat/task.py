"""The task that serves conversations."""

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
from speech_datamodule.tasks.built_in import BuiltInTask
from speech_datamodule.tasks.chat.audio_tokens import begun_frames
from speech_datamodule.tasks.chat.batch import ChatBatch
from speech_datamodule.tasks.chat.conversations import COLUMNS, MAIN_AUDIO, has_conversations, may_list_clips
from speech_datamodule.tasks.chat.instructions import Instructions
from speech_datamodule.tasks.chat.report import ChatReport
from speech_datamodule.tasks.chat.row_encoder import RowEncoder, Size
from speech_datamodule.tasks.chat.template import chat_template
from speech_datamodule.tasks.chat.token_fields import IGNORED, packed_fields, padded_fields
from speech_datamodule.text.chat_encoder import ChatEncoder
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.batch import Usage
from speech_datamodule.workers.padding import long_tensor, pad

# Raise it when the same row would get other counts, so that cached ones are made again.
_COUNT_VERSION = 1


class _Item(NamedTuple):
    row: int
    input_ids: np.ndarray
    labels: np.ndarray
    text: str
    clips: list[Any]
    clip_steps: list[int]
    clip_tokens: list[int]


class Chat(BuiltInTask):
    def __init__(self, instructions: Instructions) -> None:
        self._instructions = instructions
        self._encoder: ChatEncoder | None = None

    # Batches

    def prepare(self, split: Split) -> None:
        config = split.config
        self._rows = self._row_encoder(split)
        self._batching = config.batching
        self._is_prediction = split.is_prediction
        self._refuses_long_clips = split.is_training or bool(config.most_seconds)
        self._cache_folder = config.cache.folder
        inputs = split.inputs
        # A second, so that an encoder's convolutions accept the shape.
        self._no_inputs = (0, inputs.padded_steps(round(1 / inputs.step_seconds)), *inputs.step_shape())
        self._planned_tokens = self._sizes(split, stops=False).tokens
        encoder = self._rows.chat
        tokenizer = encoder.tokenizer
        # A model finds the clips by their token, in the padding too.
        self._pad_id = next(one for one in (tokenizer.pad_id, tokenizer.eos_id, 0, 1) if one != encoder.audio_id)

    def load(self, row: Row, draw: Draw) -> _Item:
        rows = self._rows
        (conversation,) = rows.choices(row, draw)
        ids, is_learnt = rows.encode(conversation, is_prompt=self._is_prediction)
        clips = [self._clip(row, draw, reference, view) for view, reference in enumerate(conversation.clips)]
        samples = [round(clip.seconds * rows.sample_rate) for clip in clips]
        tokens = list(map(rows.tokens_of, samples))
        labels = np.where(is_learnt, ids, IGNORED)
        if clips:
            repeats = np.ones(len(ids), dtype=np.int64)
            repeats[ids == rows.chat.audio_id] = tokens
            ids = ids.repeat(repeats)
            labels = labels.repeat(repeats)
        self._require_as_planned(row, len(ids))
        steps = list(map(len, clips))
        if rows.audio_tokens.count == "qwen2_audio":
            steps = list(map(begun_frames, samples))
        return _Item(row.number, ids, labels, conversation.last_answer, clips, steps, tokens)

    def _clip(self, row: Row, draw: Draw, reference: Any, view: int) -> Any:
        if reference is MAIN_AUDIO:
            return row.inputs(draw)
        rate = self._rows.sample_rate
        waveform = row.clips([reference])[0].audio(sample_rate=rate)
        if self._refuses_long_clips and self._rows.is_long(len(waveform)):
            raise RowError(
                f"its clip {view + 1} lasts {len(waveform) / rate:g} s, which does not fit in "
                f"data.batching.pad_to_seconds={self._batching.pad_to_seconds:g}. Give the clip a shorter span."
            )
        return row.inputs(draw, waveform, sample_rate=rate, view=view)

    def _require_as_planned(self, row: Row, tokens: int) -> None:
        planned = self._planned_tokens[row.number]
        if tokens > planned:
            raise RowError(
                f"it has {tokens} tokens, but was planned with {planned}, so the caps cannot hold. If a clip has "
                f"changed, have the rows counted again: `rm {self._cache_folder}/tokens-*`. Otherwise make sure that "
                "data.audio_tokens.count gives no fewer tokens for a longer clip."
            )

    def collate(self, items: list[_Item]) -> ChatBatch:
        ids = [item.input_ids for item in items]
        labels = [item.labels for item in items]
        if self._batching.packed and not self._is_prediction:
            tokens = packed_fields(ids, labels, self._pad_id, self._batching)
        else:
            tokens = padded_fields(ids, labels, self._pad_id, self._batching, on_left=self._is_prediction)
        clips = [clip for item in items for clip in item.clips]
        rows = [item.row for item in items]
        return ChatBatch(
            **self.fields.common(rows),
            start_seconds=self.fields.window_starts(rows),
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
            # Prediction pads its prompts.
            may_pack=not split.is_prediction,
        )

    def columns_read(self, split: Split) -> list[str]:
        table = split.corpus.tables[0]
        return list(filter(table.own_column, [*COLUMNS, *self._instructions.columns]))

    def make_report(self, split: Split) -> Report:
        return ChatReport(split, self.encoder_for)

    def encoder_for(self, split: Split) -> ChatEncoder:
        """All splits share one, until a checkpoint brings another tokenizer or template."""
        tokenizer = split.tokenizer
        assert isinstance(tokenizer, PretrainedTokenizer)
        if self._encoder is None or self._encoder.tokenizer is not tokenizer:
            self._encoder = ChatEncoder(tokenizer, chat_template(split), split.config.audio_tokens.token)
        return self._encoder

    def _row_encoder(self, split: Split) -> RowEncoder:
        config = split.config
        tables = split.corpus.tables
        return RowEncoder(
            chat=self.encoder_for(split),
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
        """Returns a `Size` of arrays."""
        config = split.config
        rows = self._row_encoder(split)
        rate = rows.sample_rate
        key = [
            _COUNT_VERSION,
            chat_template(split),
            describe([config.audio_tokens, config.instructions, config.root, config.audio_root, config.n_frames_unit]),
            own_settings(config.audio_tokens, "audio_tokens"),
            [rate, rows.pad_to_seconds, rows.stretch, split.is_training],
        ]
        return Size(*split.count_rows(rows.size, key, width=len(Size._fields), stops=stops))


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
