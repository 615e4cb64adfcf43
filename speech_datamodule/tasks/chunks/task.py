"""The task that serves random chunks of labelled utterances."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from speech_datamodule.corpus.labels import UNKNOWN_LABEL, count_classes, number_labels, numbers_of, unknown_labels
from speech_datamodule.corpus.lengths import frame_seconds
from speech_datamodule.corpus.sounds import fitted
from speech_datamodule.features.waveform_augment import Speed
from speech_datamodule.frontend.inputs import SpeechItem
from speech_datamodule.pipeline.costs import MOST_SHARE_DROPPED_BY_DEFAULT, dropped_warning, require_small_batch
from speech_datamodule.pipeline.planner import Planner
from speech_datamodule.pipeline.report import Report
from speech_datamodule.pipeline.row import Row
from speech_datamodule.pipeline.split import Split
from speech_datamodule.plan.chunks import ChunkPlan, Chunks
from speech_datamodule.plan.filtering import apply_rules
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.storage.clips import Clip
from speech_datamodule.tasks.built_in import BuiltInTask
from speech_datamodule.tasks.chunks.batch import ChunkBatch
from speech_datamodule.tasks.chunks.crops import WHOLE, Framing, RandomSpans, WindowSpans
from speech_datamodule.util.errors import ManifestError, RowError, SettingsError
from speech_datamodule.util.memo import Memo
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.batch import Usage
from speech_datamodule.workers.containers import DeviceFeatures
from speech_datamodule.workers.padding import allocate, long_tensor, pad


class Chunking(BuiltInTask):
    def __init__(self, options: Chunks) -> None:
        self._options = options

    # Batches

    def prepare(self, split: Split) -> None:
        self._inputs = split.inputs
        self._framing = Framing.of(self._inputs.rows.extractor)
        self._shift_ms = 1000 * frame_seconds(self._inputs.rows.extractor, split.corpus.tables[0])
        self._spans: RandomSpans | WindowSpans
        if split.is_training:
            plan = split.training_plan().plan
            assert isinstance(plan, ChunkPlan)
            self._spans = RandomSpans(self._options, plan.stride, split.config.seed)
        else:
            self._spans = self._windows(split)
        self._labels = None
        unknown = None
        if split.corpus.has("label"):
            self._labels = label_numbers(split)
            unknown = unknown_labels(split.kept.corpus, "label", self._labels)
        if unknown and split.is_training:
            split.refuse(f"{unknown} The checkpoint has no class for them. Drop them, or start anew.")
        elif unknown:
            split.warn(f"{unknown} They are given {UNKNOWN_LABEL}.")
        if split.is_training and self._labels and self._options.new_speaker_per_speed:
            first = next(iter(self._labels))
            if any(_at_speed(first, speed) not in self._labels for speed in _speeds(split)):
                raise SettingsError(
                    "The checkpoint has no classes for these speeds. Set data.augment.speed.factors to the ones "
                    "that it was trained with."
                )

    def load(self, row: Row, draw: Draw) -> tuple[SpeechItem, int, float]:
        order = WorkOrder(np.array([row.number]), draw.epoch, draw.number)
        sizes = self._spans.wanted(order)
        wanted = sizes.item()
        speed = self._inputs.augmenter.speed(draw) if self._inputs.augmenter else 1

        def read(clip: Clip) -> tuple[np.ndarray, int, int | None]:
            """Returns the signal, its first frame in the utterance, and the length that it must have at its speed."""
            if wanted == WHOLE:
                return clip.whole(), 0, None
            shift, overhang = self._framing if clip.sound else (1, 0)
            available = (int(clip.length / speed) - overhang) // shift
            if available < 1:
                raise RowError("it is shorter than one frame. Remove the row")
            start, frames = (one.item() for one in self._spans.within(order, sizes, np.array([available])))
            count = (wanted if self._options.repeats_short else frames) * shift + overhang
            first, needed = int(start * shift * speed), math.ceil(count * speed)
            signal = clip.part(first, min(math.ceil((frames * shift + overhang) * speed), clip.length - first))
            if len(signal) and len(signal) < needed and self._options.repeats_short:
                signal = signal[np.arange(needed) % len(signal)]
            # At another speed, the resampler may round the length down.
            return signal if speed == 1 or not clip.sound else fitted(signal, needed + 1), first // shift, count

        signal, start, count = self._inputs.rows.use(row.number, read)
        return self._inputs.item(row.number, signal, draw, count), start, speed

    def collate(self, items: list[tuple[SpeechItem, int, float]]) -> ChunkBatch:
        speech, starts, speeds = zip(*items, strict=True)
        inputs, lengths = pad(speech)
        return self._batch([item.row for item in speech], inputs, lengths, starts, speeds)

    def build_batch(self, order: WorkOrder, draws: Iterable[tuple[int, Draw]]) -> ChunkBatch | None:
        """Reads stored features straight into the batch. Returns None if the rows must go through `load`."""
        if not (stored := self._inputs.stored_places(order.rows)):
            return None
        files, places = stored
        wanted = self._spans.wanted(order)
        starts, counts = self._spans.within(order, wanted, places[:, 2])
        lengths = (wanted if self._options.repeats_short and wanted[0] != WHOLE else counts).tolist()
        inputs = self._inputs.read_directly(files, np.column_stack([places, starts, counts]), lengths, draws)
        if inputs is None:
            return None
        return self._batch(order.rows.tolist(), inputs, long_tensor(lengths), starts.tolist(), [1] * len(lengths))

    def _batch(
        self,
        rows: list[int],
        inputs: Any,
        lengths: torch.Tensor,
        starts: Sequence[int],
        speeds: Sequence[float],
    ) -> ChunkBatch:
        pending = None
        if isinstance(inputs, DeviceFeatures):
            pending = inputs.work
            inputs = inputs.placeholder
        channels_first = self._options.channels_first and inputs.ndim == 3
        labels = None
        if self._labels is not None:
            names = self.fields.column("label", rows)
            names = map(_at_speed, names, speeds) if self._options.new_speaker_per_speed else names
            labels = long_tensor(numbers_of(names, self._labels))
        return ChunkBatch(
            **self.fields.common(rows),
            inputs=allocate(inputs.mT.shape).copy_(inputs.mT) if channels_first else inputs,
            _pending=pending,
            input_lengths=lengths,
            starts=long_tensor(starts),
            start_seconds=[start * self._shift_ms / 1000 for start in starts],
            end_seconds=self._ends(rows, starts),
            labels=labels,
            speakers=self.fields.column("speaker", rows),
            channels_first=channels_first,
        )

    def _ends(self, rows: list[int], starts: Sequence[int]) -> list[float] | None:
        size = self._options.window_frames
        if size is None or isinstance(self._spans, RandomSpans):
            return None
        ends = []
        for row, start in zip(rows, starts, strict=True):
            whole = self._inputs.rows.declared_seconds(*self.fields.corpus.locate(row))
            ends.append(min((start + size) * self._shift_ms / 1000, whole))
        return ends

    def measure_batch(self, batch: ChunkBatch) -> Usage:
        return batch.measure(self._inputs.step_seconds, time_axis=2 if batch.channels_first else 1)

    def make_report(self, split: Split) -> Report:
        return _ChunkReport(split)

    # Planning

    def plan_batches(self, split: Split, planner: Planner) -> Training | Evaluation:
        if split.is_training:
            return self._plan_training(split, planner)
        size = self._options.window_frames
        if size is None:
            return planner.by_length()
        seconds = size * frame_seconds(split.config.features)
        return planner.in_windows(self._windows(split).counts, seconds, f"A chunk of {size} frames")

    def _plan_training(self, split: Split, planner: Planner) -> Training:
        config = split.config
        corpus = split.corpus
        options = self._options
        for table in corpus.tables:
            if "label" not in table.columns:
                raise ManifestError(
                    f"{table.manifest} has no labels. Add utt2spk, or name a label file in data.labels."
                )
        frames, shortest = _declared_frames(split), options.shortest_kept
        if shortest and (fastest := max(_speeds(split))) > 1:
            shortest = math.ceil((shortest + 1) * fastest)
        codes, names = corpus.categories("label")
        is_unlabelled = codes == (names.index("") if "" in names else -1)
        own_rules = planner.filter_rules()
        rules = own_rules | {
            "with no label": is_unlabelled,
            f"shorter than {shortest} frames": frames < shortest,
            "with no frames": frames == 0,
        }
        rules = planner.sparing_bad_rows(rules) | {"with no label": is_unlabelled}
        kept, dropped = apply_rules(len(corpus), rules)
        if config.on_error == "raise" and list(rules)[-1] in dropped:
            raise RowError(
                f"{corpus.describe(int(np.argmin(frames)))} has no frames. Remove it, or set data.on_error=skip."
            )
        rows = np.flatnonzero(kept)
        shift = frame_seconds(config.features)
        capacity = planner.rows_per_batch(options.max_frames * shift, f"A chunk of {options.max_frames} frames")
        plan = ChunkPlan(rows, codes[rows], options, capacity, config.seed, Memo.for_rows(config.cache, len(corpus)))
        longest = options.max_frames
        if not options.repeats_short:
            longest = min(longest, int(frames[rows].max()))
        require_small_batch(min(plan.stride, plan.draw_count * options.max_per_item), longest * shift)
        hours = frames[rows].sum() * shift / 3600
        classes = count_classes(label_numbers(split))
        report = f"Training on chunks of {len(rows)} utterances, {hours:.3f} hours, with {classes} classes."
        # If a batch must be split, this keeps each speaker's chunks together.
        multiple = plan.item_chunks if options.speakers_per_batch else config.batching.row_multiple or 1
        wanted_frames = frames * apply_rules(len(corpus), own_rules)[0]
        split.refuse(_unlabelled_refusal(split, is_unlabelled, wanted_frames))
        return Training(plan, rows, frames, report, dropped_warning(dropped, len(corpus)), row_multiple=multiple)

    def _windows(self, split: Split) -> WindowSpans:
        return WindowSpans(self._options, _declared_frames(split), split.excluded)


class _ChunkReport(Report):
    def preview(self, batch: ChunkBatch) -> tuple[torch.Tensor | None, str]:
        return batch.inputs[0].T if batch.channels_first else batch.inputs[0], ""


def label_numbers(split: Split) -> Mapping[str, int]:
    def number(training: Split) -> dict[str, int]:
        are_numbers = all(table.facts.has_numbered_labels for table in training.corpus.tables)
        numbers = number_labels(training.corpus.distinct("label"), "as_written" if are_numbers else "by_text")
        if split.config.chunks.new_speaker_per_speed:
            return _with_speeds(numbers, _speeds(split))
        return numbers

    return split.asset("labels", number)


def _unlabelled_refusal(split: Split, is_unlabelled: np.ndarray, wanted_frames: np.ndarray) -> str | None:
    rows = np.flatnonzero(is_unlabelled & (wanted_frames > 0))
    share = wanted_frames[rows].sum() / max(wanted_frames.sum(), 1)
    if share <= MOST_SHARE_DROPPED_BY_DEFAULT:
        return None
    return (
        f"{len(rows):,} training row(s), with {share:.0%} of the hours, have no label. The first is "
        f"{split.corpus.describe(int(rows[0]))}. Label them, or list them in data.filter.exclude."
    )


def _speeds(split: Split) -> list[float]:
    """Returns every speed factor that a training chunk can be given."""
    factors = [step.factors for step in split.config.augment if isinstance(step, Speed)]
    return sorted(set(map(math.prod, itertools.product(*factors))))


def _at_speed(label: str, speed: float) -> str:
    """Returns the label's name at that speed, as Kaldi's recipes write it."""
    return label if speed == 1 else f"sp{speed:g}-{label}"


def _with_speeds(numbers: dict[str, int], speeds: list[float]) -> dict[str, int]:
    """Adds a copy of every label for each speed other than 1. The original labels keep their numbers."""
    others, count = [speed for speed in speeds if speed != 1], count_classes(numbers)
    if not others:
        raise SettingsError("data.chunks.new_speaker_per_speed is true, but no speed changes. Add data/augment=speed.")
    added = {
        _at_speed(label, speed): place * count + number
        for place, speed in enumerate(others, start=1)
        for label, number in numbers.items()
    }
    if shared := added.keys() & numbers.keys():
        raise SettingsError(
            f"The corpus has the label {min(shared)!r}, so its speed has been perturbed already. Use the original "
            "corpus, or turn off data.chunks.new_speaker_per_speed."
        )
    return numbers | added


def _declared_frames(split: Split) -> np.ndarray:
    rows, parts = split.audio, []
    extractor = rows.extractor
    shift, overhang = Framing.of(extractor)
    for table, (counts, unit) in zip(split.corpus.tables, rows.declared, strict=True):
        samples = np.rint(counts * unit * extractor.sample_rate)
        parts.append(counts if unit == frame_seconds(extractor, table) else np.maximum(samples - overhang, 0) // shift)
    return np.concatenate(parts).astype(np.int64)
