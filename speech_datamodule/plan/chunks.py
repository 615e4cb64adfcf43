"""Random chunks of utterances: the options, and a plan that computes each batch only when it is asked for."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from speech_datamodule.config.options import Options
from speech_datamodule.plan.orders import DRAWS_PER_CHANGE, Batches, Lazy, WorkOrder
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.memo import NO_MEMO, Memo
from speech_datamodule.util.rng import below, hashed

_REPEATS_BY_SPEAKER = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunks(Options):
    """Sets how `KaldiChunkDataModule` cuts random chunks from utterances, for speaker and language recognition.

    An item is a speaker or an utterance, and an epoch takes chunks from every item `repeat` times. `batching.max_rows`
    is the number of chunks in a batch. For audio, a frame is one frame shift of the features, or 10 ms of waveform.

    Args:
        by: What an item is. With `speaker` it is a label, and each chunk comes from one of its utterances, chosen
            uniformly. With `utterance` it is one utterance.
        min_frames: The shortest chunk. Lengths are uniform from this to `max_frames`, both included. Starts are uniform
            too.
        max_frames: The longest chunk.
        min_per_item: The fewest chunks that an item gives each time that it comes up.
        max_per_item: The most chunks that an item gives each time. A batch holds as many items as would fit if each
            gave this many.
        repeat: How many times an epoch takes each item. It costs no memory. None is 50 by speaker, and 1 by utterance.
        speakers_per_batch: Makes each batch P different speakers with K chunks each, where P is this number. K is
            `max_per_item` if that is more than 1, and otherwise `batching.max_rows` divided by P. Each pass over the
            speakers is filled up to a multiple of P. It needs `by="speaker"`.
        same_length: Gives all the chunks of a batch the same length.
        short: What to do with an utterance that is shorter than its chunk. `whole` serves all of it. `repeat` repeats
            it until it is long enough. `drop` leaves out utterances under `min_frames`, or under `max_frames` with
            `same_length`. `auto` is `repeat` with `same_length`, and otherwise `whole`.
        window_frames: Makes evaluation serve windows of this length instead of whole utterances. The last window is
            moved back so that it ends with the utterance.
        window_shift: The frames from the start of one window to the start of the next. None is `window_frames`.
        channels_first: Gives inputs the shape (B, F, T) instead of (B, T, F).
        new_speaker_per_speed: With the `speed` augmentation, makes a label at another speed a class of its own, such as
            `sp0.9-alice`. `num_classes` counts those classes. The original labels keep their numbers, even if 1 is not
            among the factors, and `batch.speakers` stays `alice`. It cannot be used with `speakers_per_batch`.

    Example:
        chunks = Chunks(min_frames=50, max_frames=100, same_length=True)
        data = KaldiChunkDataModule(root="corpus", train="kaldi/train", chunks=chunks)
    """

    key = "data.chunks"

    by: Literal["speaker", "utterance"] = "speaker"
    min_frames: int = 200
    max_frames: int = 400
    min_per_item: int = 1
    max_per_item: int = 1
    repeat: int | None = None
    speakers_per_batch: int | None = None
    same_length: bool = False
    short: Literal["auto", "whole", "repeat", "drop"] = "auto"
    window_frames: int | None = None
    window_shift: int | None = None
    channels_first: bool = False
    new_speaker_per_speed: bool = False

    def check(self) -> None:
        self.require_positive(
            "min_frames", "min_per_item", "repeat", "speakers_per_batch", "window_frames", "window_shift"
        )
        self.require("max_frames", self.max_frames >= self.min_frames, f"min_frames ({self.min_frames}) or more")
        self.require(
            "max_per_item", self.max_per_item >= self.min_per_item, f"min_per_item ({self.min_per_item}) or more"
        )
        self.require("by", self.by == "speaker" or not self.speakers_per_batch, "speaker to use speakers_per_batch")
        self.require("window_shift", bool(self.window_frames or not self.window_shift), "null, or set window_frames")
        if self.new_speaker_per_speed:
            self.require_unset(
                "with new_speaker_per_speed, a speaker's chunks get several labels", "speakers_per_batch"
            )

    @property
    def repeats_short(self) -> bool:
        return self.short == "repeat" or (self.short == "auto" and self.same_length)

    @property
    def shortest_kept(self) -> int:
        return 0 if self.short != "drop" else self.max_frames if self.same_length else self.min_frames


@dataclasses.dataclass
class _Remainder:
    orders: Sequence[WorkOrder]
    batch_count: int
    draw_count: int

    def epoch(self, epoch: int, world_size: int = 1) -> Sequence[WorkOrder]:
        return self.orders


class ChunkPlan:
    """Every batch has a fixed number of items, so there are as many batches in each epoch.

    Batch k numbers its draws from k times `stride`.
    """

    def __init__(
        self, rows: np.ndarray, labels: np.ndarray, options: Chunks, capacity: int, seed: int, memo: Memo = NO_MEMO
    ) -> None:
        self._seed, self._speakers_per_batch = seed, options.speakers_per_batch
        self._rows, self._sizes, self._firsts = memo.lasting(_items, rows, labels if options.by == "speaker" else None)
        items = len(self._sizes)

        self._least, self._most = options.min_per_item, options.max_per_item
        if self._speakers_per_batch and self._most == 1:
            self._least = self._most = max(1, capacity // self._speakers_per_batch)
        self._batch_items = self._speakers_per_batch or max(1, capacity // self._most)
        self.stride, self.item_chunks = self._batch_items * self._most, self._most if self._least == self._most else 1
        if self.stride > capacity:
            raise SettingsError(
                f"{self._batch_items} item(s) of up to {self._most} chunks exceed the cap of {capacity} chunks a "
                "batch. Raise data.batching.max_rows, or lower data.chunks.max_per_item or speakers_per_batch."
            )
        if self._batch_items > items and self._speakers_per_batch:
            raise SettingsError(
                f"data.chunks.speakers_per_batch is {self._batch_items}, but the training data has only {items} "
                f"speaker(s). Set it to at most {items}."
            )
        # A batch of distinct speakers cannot span two passes, so a pass is filled up with its own first items.
        self._pass_length = items + (-items % self._batch_items if self._speakers_per_batch else 0)
        self._length = self._pass_length * (options.repeat or (_REPEATS_BY_SPEAKER if options.by == "speaker" else 1))
        self.batch_count, self.draw_count = -(-self._length // self._batch_items), self._length * self._least

    def epoch(self, epoch: int, world_size: int = 1) -> Sequence[WorkOrder]:
        shuffled = functools.lru_cache(maxsize=2)(functools.partial(self._shuffled_passes, epoch))

        def batch_at(index: int) -> WorkOrder:
            places = np.arange(index * self._batch_items, min((index + 1) * self._batch_items, self._length))
            passes, within = np.divmod(places, self._pass_length)
            items = shuffled(int(passes[0]), int(passes[-1]))[passes - passes[0], within % len(self._sizes)]
            return self._order(items, epoch, index)

        return Lazy(range(self.batch_count), batch_at)

    def costliest(self, epochs: int) -> Sequence[WorkOrder]:
        """Chunk lengths are drawn later, so all full batches cost the same."""
        return self.epoch(0)[:1]

    def remainder(self, epoch: int, served: np.ndarray, change: int) -> Batches | None:
        chunks = np.maximum(np.add.reduceat(served[self._rows].astype(np.int64), self._firsts), 0)
        # Where an item gives a varying number of chunks, how often it has come up can only be estimated.
        turns = np.maximum(-(-chunks // self._most), np.rint(2 * chunks / (self._least + self._most)).astype(np.int64))
        left = np.maximum(self._length // self._pass_length - turns, 0)
        if not (pass_count := int(left.max())):
            return None
        # Each item's turns are spread evenly over the passes, from a start of its own.
        numbers = np.arange(len(left))
        starts, passes = below(pass_count, numbers, seed=self._seed, epoch=epoch, purpose=f"turns {change}"), []
        for number in range(pass_count):
            items = np.flatnonzero((starts + number * left) % pass_count < left)
            keys = hashed(items, seed=self._seed, epoch=epoch, purpose=f"items {change} {number}")
            passes.append(items[keys.argsort()])
        # A batch of distinct speakers cannot span two passes.
        batches = [
            items[start : start + self._batch_items]
            for items in (passes if self._speakers_per_batch else [np.concatenate(passes)])
            for start in range(0, len(items), self._batch_items)
        ]
        first = change * DRAWS_PER_CHANGE // self.stride
        orders = Lazy(range(len(batches)), lambda index: self._order(batches[index], epoch, first + index))
        return _Remainder(orders, len(orders), int(left.sum()) * self._least)

    def single_draws(self, epoch: int, count: int) -> Sequence[WorkOrder]:
        orders, sure = self.epoch(epoch), self._batch_items * self._least
        return Lazy(range(count), lambda draw: orders[draw // sure].part(draw % sure, draw % sure + 1))

    def _order(self, items: np.ndarray, epoch: int, index: int) -> WorkOrder:
        if self._most > 1:
            places = index * self._batch_items + np.arange(len(items))
            extra = below(self._most - self._least + 1, places, seed=self._seed, epoch=epoch, purpose="chunks")
            items = items.repeat(self._least + extra)
        draws = index * self.stride + np.arange(len(items))
        picks = below(self._sizes[items], draws, seed=self._seed, epoch=epoch, purpose="utterance")
        return WorkOrder(self._rows[self._firsts[items] + picks], epoch, index * self.stride)

    def _shuffled_passes(self, epoch: int, first: int, last: int) -> np.ndarray:
        counters = np.arange(first * len(self._sizes), (last + 1) * len(self._sizes))
        return hashed(counters, seed=self._seed, epoch=epoch, purpose="items").reshape(last + 1 - first, -1).argsort()


def _items(rows: np.ndarray, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the rows item by item, how many each item has, and where they start. With no labels, a row is an item."""
    if labels is None:
        sizes = np.ones(len(rows), dtype=np.int64)
    else:
        sizes = np.bincount(labels)
        sizes = sizes[sizes > 0]
        rows = rows[np.argsort(labels, kind="stable")]
    return rows, sizes, np.cumsum(sizes) - sizes
