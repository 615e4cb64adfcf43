"""The task that serves crops of audio, with the other columns, class label and frame labels that go with them."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from speech_datamodule.corpus.labels import UNKNOWN_LABEL, column_of_label_lists, number_labels, numbers_of
from speech_datamodule.corpus.segments.timeline import column_of_segments
from speech_datamodule.corpus.sounds import ChannelChoice, Part, RowSounds, Span
from speech_datamodule.corpus.window_places import window_place
from speech_datamodule.formats.parsers import label_files
from speech_datamodule.frontend.inputs import SpeechItem
from speech_datamodule.pipeline.planner import Planner
from speech_datamodule.pipeline.report import Report
from speech_datamodule.pipeline.row import Row
from speech_datamodule.pipeline.split import Split
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.storage.clips import are_as_declared
from speech_datamodule.storage.sources import as_float
from speech_datamodule.table.facts import PARENT_SECONDS, WINDOW_START
from speech_datamodule.tasks.audio.activity import Activity, Speaking, activity_fields, require_annotated, speaking_in
from speech_datamodule.tasks.audio.batch import AudioBatch
from speech_datamodule.tasks.audio.crops import Crop, Cropper
from speech_datamodule.tasks.audio.frame_labels import FrameLabels, LabelCutter
from speech_datamodule.tasks.audio.labels import RowLabels, classes_of, require_classes
from speech_datamodule.tasks.built_in import BuiltInTask
from speech_datamodule.util.errors import DataError, ManifestError, RowError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.batch import Usage
from speech_datamodule.workers.padding import long_tensor, pad, pad_ids

# The asset that says that the training rows have lists of classes.
_LISTS = "has lists of labels"
# Rows that are up to this many times as long as a crop may be read whole.
_MOST_READ_FOR_CROP = 4


class _Item(NamedTuple):
    """`sounds` are the main column and then the further ones. `prepared` is None until the crop is final."""

    row: int
    draw: Draw
    start: int
    # The samples that were read, before any repeat.
    size: int
    sounds: list[np.ndarray]
    frame_labels: np.ndarray | None
    speaking: Speaking | None
    prepared: SpeechItem | None = None


class AudioTask(BuiltInTask):
    def __init__(
        self,
        crop: Crop,
        sample_rate: int,
        columns: Sequence[str],
        channels: ChannelChoice,
        label: str | None,
        frame_labels: FrameLabels,
        activity: Activity,
    ) -> None:
        self._activity = activity if activity.rate else None
        self._crop, self._rate, self._columns, self._channels = crop, sample_rate, columns, channels
        self._label, self._frame_column = label, label_files.COLUMN if frame_labels.file else frame_labels.column
        self._cutter = LabelCutter(frame_labels.rate, sample_rate) if frame_labels.rate else None
        self._period = self._cutter.period if self._cutter else 1
        self._cropper = Cropper(crop, sample_rate, self._period)

    # Batches

    def prepare(self, split: Split) -> None:
        self._inputs = split.inputs
        self._is_training = split.is_training
        corpus = split.corpus
        self._has_windows = corpus.has(WINDOW_START)
        self._first_windows = None
        if not split.is_training and self._crop.evaluation == "windows":
            counts = self._window_counts(split)
            self._first_windows = np.cumsum(counts) - counts
        # Prediction needs no targets, so it skips the columns that its manifest lacks.
        if not split.needs_targets:
            self._columns = [name for name in self._columns if corpus.tables[0].column_for(name)]
            self._cutter = self._cutter if corpus.tables[0].column_for(self._frame_column or "") else None
        if self._activity:
            try:
                require_annotated(split)
            except ManifestError:
                if split.needs_targets:
                    raise
                self._activity = None
        for table in corpus.tables:
            for name in (*self._columns, *([self._frame_column] if self._cutter and self._frame_column else [])):
                table.require_column(name)
            if self._label == "auto" and "label" not in split.config.extras and split.needs_targets:
                require_classes(table)
        self._labels: RowLabels | None = None
        if self._label:
            self._prepare_labels(split, self._label)

    def _prepare_labels(self, split: Split, header: str) -> None:
        corpus = split.corpus
        self._numbers = split.assets["labels"]
        self._is_multi_hot = split.assets.get(_LISTS, False)
        self._needs_labels = self._is_multi_hot and split.needs_targets
        lists = self._is_multi_hot or self._lists_in(split)
        labels = RowLabels(corpus, header, lists=lists)
        if labels.has_lists and not self._is_multi_hot:
            if not split.needs_targets:
                return
            raise ManifestError(
                f"{corpus.tables[0].manifest} has lists of classes, but each training row has one class. Make both "
                "alike, or set data.label to another column or null."
            )
        if labels.distinct() or labels.has_lists:
            self._labels = labels
        kept = RowLabels(split.kept.corpus, header, lists=lists)
        unknown = [label for label in kept.distinct() if label not in self._numbers]
        # A speaker is a label by default, also for a model that has no use for one.
        is_asked_for = (
            header != "auto"
            or self._is_multi_hot
            or any("label" in table.facts.headers.values() for table in corpus.tables)
        )
        if unknown and split.is_training and is_asked_for:
            split.refuse(
                f"{name_some(table.name for table in corpus.tables)} has {len(unknown)} label(s) that the checkpoint "
                f"has no class for: {name_some(unknown)}. Leave those rows out, or start a new run."
            )
        elif unknown:
            outcome = "left out" if self._is_multi_hot else f"given {UNKNOWN_LABEL}"
            split.warn(
                f"{corpus.tables[0].manifest} has {len(unknown)} label(s) that training lacks: "
                f"{name_some(unknown)}. They are {outcome}."
            )

    def _lists_in(self, split: Split) -> bool | None:
        """A field `label` that is asked for in data.extras is not taken for the classes."""
        return False if self._label == "auto" and "label" in split.config.extras else None

    def load(self, row: Row, draw: Draw) -> _Item:
        # No loss ignores a row of a multi-hot target, and zeros would say that it has no class.
        if self._labels and self._needs_labels and self._labels.of(row.number) == "":
            raise RowError("it has no labels, though other rows have lists. Write [] if it has none of the classes.")
        reader = RowSounds(self._inputs.rows, row.number, self._rate, draw)
        samples, part = reader.main(functools.partial(self._span, row.number, draw), self._channels)
        others = [reader.aligned(name, part, self._channels, allows_mono=True) for name in self._columns]
        labels = (
            self._cutter.cut(row[self._frame_column or ""], self._in_row(row, draw, part)) if self._cutter else None
        )
        start = part.span.start + (round(row.start_seconds * self._rate) if self._has_windows else 0)
        item = _Item(
            row.number, draw, start, part.span.size, [samples, *others], labels, self._speaking(row, part.span)
        )
        size = self._cropper.size
        is_cropped = draw.is_training or self._first_windows is not None
        if self._crop.short == "repeat" and is_cropped and size and part.span.start == 0 and len(samples) < size:
            item = self._repeated(item, size)
        if self._crop.to_shortest and draw.is_training:
            # Checked here, since a row that is too short for one frame cannot be skipped once it is in `collate`.
            chain = self._inputs.chain(row.number)
            chain.require_steps(chain.extracted_shape(item.sounds[0])[0])
            return item
        return self._prepared(item)

    def _speaking(self, row: Row, span: Span) -> Speaking | None:
        if not self._activity:
            return None
        chosen = self._channels
        if chosen is None:
            chosen = self._inputs.rows.audio(*self.fields.corpus.locate(row.number)).channel
        channels = None if chosen is None or isinstance(chosen, str) else np.atleast_1d(chosen).tolist()
        return speaking_in(row.segments, span.start / self._rate, span.size / self._rate, channels, self._activity)

    def _in_row(self, row: Row, draw: Draw, part: Part) -> Part:
        """Takes a part of a window, and returns it as a part of the row that the window was cut from."""
        number, index = self.fields.corpus.locate(row.number)
        table = self.fields.corpus.tables[number]
        if not table.has(PARENT_SECONDS):
            return part
        start = round(window_place(table, index, draw).start * self._rate)
        return Part(Span(start + part.span.start, part.span.size), table.value(PARENT_SECONDS, index))

    def collate(self, items: list[_Item]) -> AudioBatch:
        if self._crop.to_shortest and items[0].draw.is_training:
            shortest = min(len(item.sounds[0]) for item in items)
            items = [self._prepared(self._shortened(item, shortest)) for item in items]
        rows, sample_lengths = [item.row for item in items], [len(item.sounds[0]) for item in items]
        # If the inputs are waveforms, the other columns are padded to the same length.
        is_waveform = self._inputs.width is None
        samples = self._inputs.padded_steps(max(sample_lengths)) if is_waveform else max(sample_lengths)
        if prepared := [item.prepared for item in items if item.prepared is not None]:
            inputs, lengths = pad(prepared)
        else:
            inputs = self._padded(items, 0, samples)
            lengths = long_tensor(sample_lengths)
        fields: dict[str, Any] = {}
        if self._cutter:
            labels = [item.frame_labels for item in items if item.frame_labels is not None]
            fields["frame_labels"] = pad_ids(labels, UNKNOWN_LABEL, max(1, self._cutter.count(samples)))
            fields["frame_label_lengths"] = long_tensor(map(len, labels))
        if self._activity:
            fields |= activity_fields(
                [item.speaking for item in items if item.speaking], samples / self._rate, self._activity
            )
        if self._first_windows is not None or self._has_windows:
            fields["end_seconds"] = [(item.start + item.size) / self._rate for item in items]
        return AudioBatch(
            **self.fields.common(rows),
            **fields,
            inputs=inputs,
            input_lengths=lengths,
            starts=long_tensor(item.start for item in items),
            start_seconds=[item.start / self._rate for item in items],
            sample_lengths=long_tensor(sample_lengths),
            audio={name: self._padded(items, place, samples) for place, name in enumerate(self._columns, start=1)},
            labels=self._labels_of(rows),
        )

    def build_batch(self, order: WorkOrder, draws: Iterable[tuple[int, Draw]]) -> AudioBatch | None:
        """Reads WAV files all at once, if nothing lines up with them."""
        has_more = self._columns or self._cutter or self._activity or (self._labels and self._needs_labels)
        has_windows = self._has_windows or self._first_windows is not None
        if has_more or has_windows or self._crop.to_shortest or self._channels is not None:
            return None
        size = self._cropper.size if self._is_training else None
        if size and not self._suits_crops(self._inputs.rows.seconds_of(order.rows) * self._rate):
            return None
        wavs = self._inputs.wav_reader.read(order.rows)
        if wavs is None or (size and not self._suits_crops(wavs.counts)):
            return None
        drawn = list(draws)
        starts = np.zeros(len(drawn), np.int64)
        if size:
            lengths = zip(drawn, wavs.counts.tolist(), strict=True)
            spans = [self._span(row, draw, length) or Span(0, length) for (row, draw), length in lengths]
            starts, sizes = np.array(spans, np.int64).T.copy()
            wavs = wavs.cut(starts, sizes)
        padded = self._inputs.from_wavs(wavs, drawn, longest_first=False)
        rows = order.rows.tolist()
        return AudioBatch(
            **self.fields.common(rows),
            inputs=padded.inputs,
            input_lengths=torch.from_numpy(padded.lengths),
            starts=torch.from_numpy(starts),
            start_seconds=(starts / self._rate).tolist(),
            sample_lengths=torch.from_numpy(padded.samples),
            labels=self._labels_of(rows),
        )

    def _suits_crops(self, lengths: np.ndarray) -> bool:
        """Whether rows of these numbers of samples are best read whole and then cut, with none to repeat."""
        size = self._cropper.size or 0
        fewest = size if self._crop.short == "repeat" else 1
        return bool(lengths.min() >= fewest and lengths.mean() <= _MOST_READ_FOR_CROP * size)

    def _labels_of(self, rows: list[int]) -> torch.Tensor | None:
        if self._labels is None:
            return None
        labels = list(map(self._labels.of, rows))
        if not self._is_multi_hot:
            return long_tensor(numbers_of(map(str, labels), self._numbers))
        marks = torch.zeros(len(rows), len(self._numbers))
        for place, label in enumerate(labels):
            marks[place, [self._numbers[name] for name in classes_of(label) if name in self._numbers]] = 1
        return marks

    def _span(self, row: int, draw: Draw, length: int) -> Span | None:
        if draw.is_training:
            return self._cropper.random_span(length, self._cropper.size or length, draw, "crop")
        if self._first_windows is None:
            return None
        return self._cropper.window(length, max(0, draw.number - int(self._first_windows[row])))

    def _repeated(self, item: _Item, size: int) -> _Item:
        """Each repeat starts where a label does, so that the two stay in step."""
        length = len(item.sounds[0])
        length = length - length % self._period or length
        labels = item.frame_labels
        if self._cutter and labels is not None:
            once = labels[: self._cutter.count(length)]
            labels = np.resize(once if len(once) else [UNKNOWN_LABEL], self._cutter.count(size))
        return item._replace(sounds=[sound[np.arange(size) % length] for sound in item.sounds], frame_labels=labels)

    def _shortened(self, item: _Item, size: int) -> _Item:
        if (span := self._cropper.random_span(len(item.sounds[0]), size, item.draw, "crop to shortest")) is None:
            return item
        labels = item.frame_labels
        if self._cutter and labels is not None:
            labels = labels[self._cutter.count(span.start) :][: self._cutter.count(size)]
        sounds = [sound[span.start : span.start + size] for sound in item.sounds]
        return item._replace(start=item.start + span.start, sounds=sounds, frame_labels=labels)

    def _prepared(self, item: _Item) -> _Item:
        """Runs the front end on a mono row. Audio with several channels skips it."""
        samples = item.sounds[0]
        return item._replace(prepared=self._inputs.item(item.row, samples, item.draw)) if samples.ndim == 1 else item

    def _padded(self, items: Sequence[_Item], place: int, samples: int) -> torch.Tensor:
        sounds = [as_float(item.sounds[place]).T for item in items]
        for item, sound in zip(items, sounds, strict=True):
            if sound.shape[:-1] != sounds[0].shape[:-1]:
                first, other = map(self.fields.corpus.describe, (items[0].row, item.row))
                raise DataError(
                    f"{first} has {len(sounds[0])} channel(s) and {other} has {len(sound)}, so they cannot share a "
                    "batch. List the channels that all rows have in data.channels."
                )
        return pad(sounds, dim=-1, multiple=samples)[0]

    def measure_batch(self, batch: AudioBatch) -> Usage:
        return batch.measure(self._inputs.step_seconds, time_axis=-1 if self._inputs.width is None else 1)

    # Planning

    def lengths(self, split: Split) -> np.ndarray:
        if not (split.is_training and self._cropper.size):
            return split.seconds
        seconds = self._cropper.size / self._rate
        return np.full(len(split), seconds) if self._crop.short != "whole" else np.minimum(split.seconds, seconds)

    def plan_batches(self, split: Split, planner: Planner) -> Training | Evaluation:
        size = self._cropper.size
        subject = f"A crop of {size} samples"
        if size and not split.is_training and self._crop.evaluation == "windows":
            return planner.in_windows(self._window_counts(split), size / self._rate, subject)
        drop = {}
        if size and split.is_training:
            planner.rows_per_batch(size / self._rate, subject)
            if self._crop.short == "drop":
                drop["shorter than data.crop"] = self._too_short(split, size)
        return planner.by_length(self.lengths(split), drop=drop)

    def _too_short(self, split: Split, size: int) -> np.ndarray:
        """A manifest's lengths are often rounded, so the header decides for the rows that are near the limit."""
        seconds = split.seconds
        limit = size / self._rate
        too_short = seconds < limit
        near = np.flatnonzero(are_as_declared(limit, seconds))
        too_short[near] = split.exact_lengths(near) < size
        return too_short

    def _window_counts(self, split: Split) -> np.ndarray:
        excluded = split.excluded
        kept = np.arange(len(split)) if excluded is None else np.flatnonzero(~excluded)
        counts = np.zeros(len(split), dtype=np.int64)
        counts[kept] = self._cropper.windows.counts(split.exact_lengths(kept))
        return counts

    def columns_read(self, split: Split) -> list[str]:
        (table,) = split.corpus.tables
        movable = set(map(table.column_for, table.movable_columns()))
        names = [name for name in self._columns if table.column_for(name) in movable]
        if self._label == "auto" and self._lists_in(split) is None and column_of_label_lists(table):
            names.append("label")
        if self._activity and column_of_segments(table):
            names.append("segments")
        return [*names, *(name for name in (self._label, self._frame_column) if name and name != "auto")]

    # Assets and tools

    def make_assets(self, split: Split) -> Mapping[str, Any]:
        if not self._label:
            return {"labels": {}}
        if self._label != "auto":
            for table in split.corpus.tables:
                table.require_column(self._label)
        labels = RowLabels(split.corpus, self._label, lists=self._lists_in(split))
        assets: dict[str, Any] = {"labels": number_labels(labels.distinct(), "by_value")}
        if labels.has_lists:
            assets[_LISTS] = True
        return assets

    def make_report(self, split: Split) -> Report:
        return _AudioReport(split)


class _AudioReport(Report):
    def summary(self) -> list[str]:
        labels = self.split.assets["labels"]
        return [f"Classes: {len(labels)}."] if labels else []

    def preview(self, batch: AudioBatch) -> tuple[torch.Tensor | None, str]:
        has_channels = isinstance(self.split.config.channels, list | str)
        return batch.inputs[0, 0] if has_channels else batch.inputs[0], ""
