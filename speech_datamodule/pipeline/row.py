"""One row of a manifest, as a task's `load` sees it."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from speech_datamodule.corpus.clip import Clip, as_tensor, clip_of
from speech_datamodule.corpus.from_files import cell_files_key
from speech_datamodule.corpus.references import (
    Reference,
    location_in,
    location_in_pack,
    reference_of,
    references_in,
    with_list_parsed,
)
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.segments.timeline import Segment, Timeline
from speech_datamodule.corpus.sounds import ChannelChoice, Part, RowSounds, Span, checked_channels
from speech_datamodule.corpus.window_places import window_place
from speech_datamodule.frontend.inputs import SpeechInputs
from speech_datamodule.pipeline.tokenizers import required
from speech_datamodule.plan.partners import Partner, Pool
from speech_datamodule.storage.array_files import read_array
from speech_datamodule.storage.clips import resampled
from speech_datamodule.table.columns import Owner
from speech_datamodule.table.table import Corpus
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.rng import Draw, keyed_integer
from speech_datamodule.workers.containers import LazyInput

# As in Kaldi's tables, with or without its brackets.
_SPACED_NUMBERS = re.compile(r" *\[? *([-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?( +|$|(?=\])))+\]? *")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowSource:
    """What all the rows of a split share. Text has no `rows`, and `inputs` need a front end and a plan."""

    corpus: Corpus
    assets: Mapping[str, Any]
    tokenizer: TokenizerLike | None = None
    extras: Sequence[str] = ()
    rows: SpeechRows | None = None
    # One for each table, of the rows that its windows were cut from.
    timelines: Sequence[Timeline] = ()
    inputs: SpeechInputs | None = None
    # With a name's options in place of its pool, each row stands in for its own partners.
    partners: Mapping[str, Pool | Partner] = dataclasses.field(default_factory=dict)

    def files_key(self, sample: Sequence["Row"]) -> list[Any]:
        """Returns a cache key for the files in one table's cells, if these rows of it were asked for any."""
        if self.rows is None or not any(row.trace.clips or row.trace.arrays for row in sample):
            return []
        number, _ = self.corpus.locate(sample[0].number)
        table = self.corpus.tables[number]
        return cell_files_key(table, self.rows.locators[number], ["audio", *table.columns_of(Owner.MANIFEST)])


class Read(NamedTuple):
    """The size of a signal that a row gave to `load`. `width` is its number of channels or bins."""

    steps: int
    width: int
    step_seconds: float

    def seconds_in(self, shape: Sequence[int]) -> float | None:
        """Returns how long a tensor of that shape lasts, if it could be this signal or a crop, in any order of axes."""
        axes = [size for size in shape if size != 1]
        if self.width in axes:
            axes.remove(self.width)
        if len(axes) != 1 or axes[0] > self.steps or (self.width != 1 and self.width not in shape):
            return None
        return axes[0] * self.step_seconds


class Trace:
    """What `load` has asked one row for, so that the guards, `DataMonitor` and `pack` need not look inside a task.

    It has no constructor, since one is made for every row.
    """

    seconds: float = 0.0
    reads: tuple[Read, ...] = ()
    # The column, the sample rate and the channels of each call of `audio` that lines up with the main audio.
    sounds: tuple[tuple[str, int, ChannelChoice], ...] = ()
    # All that `clips` returned, and the other files that `audio` read. Each knows whether its audio was read.
    clips: tuple[Clip, ...] = ()
    # The location of each file that `array` read.
    arrays: tuple[str, ...] = ()
    has_features: bool = False
    # The length of the longest result of `inputs`, or 0 if it was not called.
    lazy_steps: int = 0
    partners: tuple["Trace", ...] = ()

    @property
    def all_seconds(self) -> float:
        """How much was read of the main audio, of the clips and of the partners."""
        return self.seconds + sum(clip.seconds_read for clip in self.clips) + self.partner_seconds

    @property
    def partner_seconds(self) -> float:
        return sum(partner.all_seconds for partner in self.partners) if self.partners else 0.0


class Row:
    """One row of a manifest, with methods that read its audio and features. `Task.load` is given one.

    `row["room"]` returns a cell, by the manifest's own name for the column or by its standard name (docs/formats.md).
    `id`, `speaker`, `label` and the languages are always text, and so are a CSV's other cells. In JSON and Parquet,
    other cells keep their types. `"room" in row` is true if the row has that column and the cell is not empty.

    Members: `id`, `seconds`, `number`, `start_seconds`, `segments`, `assets`, `tokenizer`, `extras`, `get`, `audio`,
    `audios`, `clips`, `array`, `features`, `inputs`, `partner`.

    Attributes:
        number: The row's place in its split, counted through the split's manifests in order. `PredictionWriter` needs
            these numbers in the batch, under `"rows"`.

    Example:
        def load(self, row, draw):
            first_half = row.audio(seconds=row.seconds / 2, sample_rate=8000)
            return row.id, first_half, row.get("speaker", "unknown")
    """

    __slots__ = ("_draw", "_main_parts", "_source", "number", "trace")

    def __init__(self, source: RowSource, number: int, draw: Draw | None = None) -> None:
        # Rows are numbered through all of a split's manifests, as in `plan`.
        self.number = number
        self.trace = Trace()
        self._source = source
        self._draw = draw
        self._main_parts: dict[Any, Part] = {}

    def __repr__(self) -> str:
        return f"Row({self._source.corpus.describe(self.number)})"

    def __getitem__(self, column: str) -> Any:
        number, index = self._source.corpus.locate(self.number)
        table = self._source.corpus.tables[number]
        return table.value(table.require_column(column, is_own=True), index)

    def __contains__(self, column: str) -> bool:
        return self.get(column) is not None

    def get(self, column: str, default: Any = None) -> Any:
        """Returns a cell of a column that some manifests or rows may lack.

        Args:
            column: The manifest's own name for the column, or its standard name.
            default: What to return if this row's manifest has no such column, or if the cell is empty.
        """
        number, index = self._source.corpus.locate(self.number)
        table = self._source.corpus.tables[number]
        value = table.value(table.own_column(column) or "", index)
        return default if value is None or value == "" else value

    @property
    def id(self) -> str:
        """The row's id."""
        return self._source.corpus.value("id", self.number)

    @property
    def seconds(self) -> float:
        """The row's length in seconds, from the manifest or else from the audio's header. With neither, it is 0."""
        return self._rows.declared_seconds(*self._source.corpus.locate(self.number))

    @property
    def start_seconds(self) -> float:
        """For a window, where it starts in the row that it was cut from. Otherwise it is 0."""
        number, index = self._source.corpus.locate(self.number)
        return window_place(self._source.corpus.tables[number], index, self._draw).start_seconds

    @property
    def segments(self) -> list[Segment]:
        """A list of each `Segment` that overlaps the row or the window, in order of their starts."""
        number, index = self._source.corpus.locate(self.number)
        place = window_place(self._source.corpus.tables[number], index, self._draw)
        return self._source.timelines[number].between(place.parent, place.start, self.seconds)

    @property
    def assets(self) -> Mapping[str, Any]:
        """What the task's `make_assets` returned, or a checkpoint's copy of that."""
        return self._source.assets

    @property
    def tokenizer(self) -> TokenizerLike:
        """The tokenizer that `TaskDataModule` was given or has trained, or a checkpoint's copy of that."""
        return required(self._source.tokenizer)

    @property
    def extras(self) -> dict[str, Any]:
        """The row's cell of each column in `data.extras`. It is None if the row's manifest lacks that column."""
        number, index = self._source.corpus.locate(self.number)
        table = self._source.corpus.tables[number]
        return {name: table.value(table.column_for(name) or "", index) for name in self._source.extras}

    def audio(
        self,
        column: str = "audio",
        *,
        start: float | None = None,
        seconds: float | None = None,
        sample_rate: int = 16000,
        channels: int | Sequence[int] | Literal["all"] | None = None,
        aligned: bool = True,
    ) -> torch.Tensor:
        """Returns the row's audio as float32 samples from -1 to 1. Only the part that you ask for is decoded.

        The result is never augmented.

        Args:
            column: Any column that names audio, in any kind of storage. In a tar shard, `a.clean.wav` is the column
                `clean`.
            start: Where to start, in seconds from the start of the row. The row may itself be a span of a longer file.
                None is the row's start.
            seconds: How much to read. The result is shorter if the row ends sooner. None reads to the row's end.
            sample_rate: The result's sample rate. Audio at another rate is resampled.
            channels: None returns mono: the channel that the manifest names, or else the mean of all. A number picks
                one channel, counting from 0. A list or `"all"` returns the shape (channels, samples).
            aligned: Treats a column other than the main one as another version of the row's audio. It then shares the
                row's span, and returns the same number of samples as the main column. Up to 0.1 s is cut off or filled
                with silence, and a greater difference makes the row bad. Set it to false for an unrelated file, such as
                an enrolment utterance.

        Raises:
            RowError: The audio cannot be read, or `start` is not before the row's end.
        """
        if not isinstance(column, str):
            raise SettingsError(
                f"row.audio was given {column!r} for its column. Give a time by name, as start= or seconds=."
            )
        start, seconds = (None if value is None else float(value) for value in (start, seconds))
        for name, value in (("start", start), ("seconds", seconds), ("sample_rate", sample_rate)):
            if value is not None and not (math.isfinite(value) and (value > 0 or (name == "start" and value == 0))):
                raise SettingsError(f"row.audio was given {name}={value} for {self!r}. Give a positive number.")

        def choose(length: int) -> Span | None:
            first = round((start or 0) * sample_rate)
            if first >= length:
                raise RowError(f"start={start or 0:g} is not before its end, at {length / sample_rate:g} s")
            count = length if seconds is None else max(1, round(seconds * sample_rate))
            return None if first == 0 and count >= length else Span(first, min(count, length - first))

        sounds, chosen = RowSounds(self._rows, self.number, sample_rate, self._draw), checked_channels(channels)
        key, corpus = (start or 0, seconds, sample_rate), self._source.corpus
        own_column = column
        if column != "audio":
            own_column = corpus.tables[corpus.locate(self.number)[0]].require_column(column)
        if own_column != "audio" and not aligned:
            samples = sounds.separate(column, choose, chosen)
            (clip,) = self._clips([Reference(sounds.location(column))])
            clip.seconds_read = len(samples) / sample_rate
            return as_tensor(samples)
        self.trace.sounds += ((own_column, sample_rate, chosen),)
        if own_column == "audio":
            samples, self._main_parts[key] = sounds.main(choose, chosen)
        else:
            samples = sounds.aligned(column, self._main_parts.get(key) or sounds.locate(choose), chosen)
        self.trace.seconds = max(self.trace.seconds, len(samples) / sample_rate)
        if aligned:
            self.trace.reads += (Read(len(samples), math.prod(samples.shape[1:]), 1 / sample_rate),)
        return as_tensor(samples)

    def audios(
        self,
        column: str,
        *,
        sample_rate: int = 16000,
        channels: int | Sequence[int] | Literal["all"] | None = None,
    ) -> list[torch.Tensor]:
        """Returns the audio of each clip in a cell that holds a list. An empty cell gives an empty list.

        Args:
            column: A column whose cells are what `clips` takes.
            sample_rate: As for `audio`.
            channels: As for `audio`.

        Raises:
            RowError: A clip cannot be read.
        """
        return [clip.audio(sample_rate, channels) for clip in self.clips(self[column])]

    def clips(self, references: Any) -> list[Clip]:
        """Returns a `Clip` for each audio in a list, from any place in the row's cells. No file is opened yet.

        Args:
            references: A list, a single item, or None. An item is a path or URL in any kind of storage, or a mapping.
                A mapping has one of `path`, `audio` and `bytes`. It may have a `start` or `offset` and a `duration` or
                `end`, in seconds, and a `channel`.

        Raises:
            RowError: An item names no audio, or its span makes no sense.
        """
        return self._clips(list(map(reference_of, references_in(references))))

    def array(self, column: str) -> torch.Tensor:
        """Returns a cell as a tensor of the type and the shape that it was stored with.

        JSON has no types, so its numbers become int64, or float64 if any of them has a decimal point.

        Args:
            column: A column whose cells are lists of numbers, nested to any depth, or numbers with spaces between
                them. Or each is the location of a `.npy` file or of an entry in a Kaldi archive, in any storage.

        Raises:
            RowError: The cell is empty, its lists differ in length, or its file cannot be read.
        """
        number, index = self._source.corpus.locate(self.number)
        table = self._source.corpus.tables[number]
        own_column = table.require_column(column, is_own=True)
        stored = table.array(own_column, index)
        if stored is not None:
            return torch.from_numpy(stored.copy())
        cell = with_list_parsed(table.value(own_column, index))
        if not isinstance(cell, str) or not cell.strip():
            return torch.from_numpy(_numbers_in(cell, column))
        if _SPACED_NUMBERS.fullmatch(cell):
            return torch.from_numpy(_numbers_in(list(map(_number_in, cell.strip(" []").split())), column))
        location = location_in(cell)
        self.trace.arrays += (location,)
        location = location_in_pack(Reference(location), table, index) or location
        return torch.from_numpy(read_array(self._rows.locators[number], location))

    def features(
        self, draw: Draw, waveform: torch.Tensor | None = None, *, sample_rate: int = 16000, view: int = 0
    ) -> torch.Tensor:
        """Returns the model's input, made by the DataModule's `features`, `normalize`, `transforms` and `augment`.

        By default that is normalised fbank, as (frames, bins). With `features="waveform"`, it is the augmented samples.
        Augmentation applies in training only.

        Args:
            draw: The draw that `load` was given.
            waveform: Mono samples that you cropped or mixed, which are left unchanged. None uses the whole row, which
                may then also be stored features.
            sample_rate: The sample rate of `waveform`.
            view: Each number gives different random augmentation, for making several views of one row.
        """
        signal, draw = self._signal("features", draw, waveform, sample_rate, view)
        inputs = self._inputs()
        features = torch.from_numpy(inputs.finished(self.number, signal, draw))
        self.trace.has_features = True
        if waveform is None:
            self.trace.seconds = max(self.trace.seconds, self.seconds)
        self.trace.reads += (Read(len(features), math.prod(features.shape[1:]), inputs.step_seconds),)
        return features

    def inputs(
        self, draw: Draw, waveform: torch.Tensor | None = None, *, sample_rate: int = 16000, view: int = 0
    ) -> LazyInput:
        """Returns the same input as `features`, but leaves the computing to `pad`. Its `len` is its number of frames.

        `pad` then writes the features straight into the batch, pads as `data.batching` says, and obeys
        `data.features_on_device`. Use it unless `load` must look at the features, and give each result to `pad` once.

        Args:
            draw: The draw that `load` was given.
            waveform: As for `features`.
            sample_rate: As for `features`.
            view: As for `features`.
        """
        signal, draw = self._signal("inputs", draw, waveform, sample_rate, view)
        item = self._inputs().item(self.number, signal, draw)
        if waveform is None:
            self.trace.seconds = max(self.trace.seconds, self.seconds)
        self.trace.lazy_steps = max(self.trace.lazy_steps, item.shape[0])
        return item

    def partner(self, name: str) -> Any:
        """Returns the `Row` that the plan has chosen for this draw, or a list of them if its `count` is over 1.

        Its features have augmentation of their own. The batch was planned with what the task's `lengths` and `tokens`
        give for it, so crop it as you would crop the row.

        Args:
            name: One of the names in the DataModule's `partners`.
        """
        if self._draw is None:
            raise SettingsError(
                "Only the row that `load` is given has partners. `tokens` counts one row, and the plan adds the "
                "partners' counts to it."
            )
        pool = self._source.partners.get(name)
        if pool is None:
            raise SettingsError(
                f"row.partner was given {name!r}, but data.partners has {list(self._source.partners) or 'none'}. Add "
                f"it there, as in partners={{{name!r}: {{'same': 'speaker'}}}}."
            )
        if isinstance(pool, Partner):
            return self if pool.count == 1 else [self] * pool.count
        numbers = pool.pick(self.number, self._draw)
        if not numbers:
            raise RowError(f"it has no partner {name!r}, for which it needs {pool.options.in_words()}.")
        partners = [_PartnerRow(self._source, number, name, place) for place, number in enumerate(numbers)]
        self.trace.partners += tuple(partner.trace for partner in partners)
        return partners[0] if pool.options.count == 1 else partners

    def _clips(self, references: list[Reference]) -> list[Clip]:
        number, index = self._source.corpus.locate(self.number)
        table = self._source.corpus.tables[number]
        clips = [clip_of(reference, table, index, self._rows.locators[number]) for reference in references]
        self.trace.clips += tuple(clips)
        return clips

    def _signal(
        self, method: str, draw: Draw, waveform: torch.Tensor | None, sample_rate: int, view: int
    ) -> tuple[np.ndarray, Draw]:
        if not isinstance(draw, Draw) or isinstance(waveform, str):
            raise SettingsError(
                f'row.{method} takes the draw and then any samples, as in row.{method}(draw, row.audio("clean")).'
            )
        if view:
            draw = draw._replace(seed=keyed_integer(draw.seed, "view", view))
        if waveform is None:
            return self._rows.read(self.number, self._draw), draw
        samples = torch.as_tensor(waveform).detach()
        if samples.ndim != 1 or not samples.is_floating_point():
            raise SettingsError(
                f"row.{method} was given {samples.dtype} of shape {tuple(samples.shape)}. Give one channel of floats."
            )
        return resampled(samples.float().numpy().copy(), sample_rate, self._rows.extractor.sample_rate), draw

    def _inputs(self) -> SpeechInputs:
        if self._source.inputs is None:
            raise SettingsError("A row has no features while its tokens are counted. Work them out from row.seconds.")
        return self._source.inputs

    @property
    def _rows(self) -> SpeechRows:
        assert self._source.rows is not None
        return self._source.rows


def _naming_the_partner(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def named(self: "_PartnerRow", *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except RowError as error:
            raise type(error)(f"its partner {self.name!r} is {self.described}: {error}") from error

    return named


class _PartnerRow(Row):
    """A fault in it makes the draw bad, so its errors must say which row is at fault."""

    __slots__ = ("_place", "name")

    def __init__(self, source: RowSource, number: int, name: str, place: int) -> None:
        super().__init__(source, number)
        self.name = name
        self._place = place

    @property
    def described(self) -> str:
        return self._source.corpus.describe(self.number)

    audio = _naming_the_partner(Row.audio)
    audios = _naming_the_partner(Row.audios)
    array = _naming_the_partner(Row.array)
    features = _naming_the_partner(Row.features)
    inputs = _naming_the_partner(Row.inputs)

    def _signal(self, *arguments: Any) -> tuple[np.ndarray, Draw]:
        signal, draw = super()._signal(*arguments)
        return signal, draw._replace(seed=keyed_integer(draw.seed, "partner", self.name, self._place))


def _number_in(word: str) -> int | float:
    return int(word) if word.lstrip("+-").isdecimal() else float(word)


def _numbers_in(cell: Any, column: str) -> np.ndarray:
    with contextlib.suppress(ValueError):
        values = np.array(cell)
        if values.dtype.kind in "biuf":
            # Whole numbers can be joined to either kind without changing it.
            return values if values.size else values.astype(np.int64)
    raise RowError(
        f"its column {column!r} holds {str(cell)[:60] or 'nothing'}. Put lists of numbers there, all of one length at "
        "each depth, or the path of a .npy file."
    )
