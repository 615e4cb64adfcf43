"""One row of a manifest, as a task's `load` sees it."""

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.sounds import ChannelChoice, Part, RowSounds, Span
from speech_datamodule.errors import RowError, SettingsError
from speech_datamodule.frontend.inputs import SpeechInputs
from speech_datamodule.manifests.facts import WINDOW_START
from speech_datamodule.manifests.table import Corpus
from speech_datamodule.rng import Draw, keyed_integer
from speech_datamodule.storage.clips import resampled
from speech_datamodule.storage.sources import as_float


@dataclasses.dataclass(frozen=True)
class RowSource:
    """What all the rows of a split share. Text has no `rows`, and synthesis has no `inputs`."""

    corpus: Corpus
    assets: Mapping[str, Any]
    rows: SpeechRows | None
    inputs: SpeechInputs | None


class Row:
    """`row[column]` is a cell, under the manifest's own name for the column or under ours."""

    __slots__ = ("_main_parts", "has_used_front_end", "number", "seconds_read", "source")

    def __init__(self, source: RowSource, number: int) -> None:
        # Rows are numbered on through a split's manifests, as in `plan`.
        self.source, self.number = source, number
        self.seconds_read, self.has_used_front_end = 0.0, False
        self._main_parts: dict[Any, Part] = {}

    def __repr__(self) -> str:
        return f"Row({self.source.corpus.describe(self.number)})"

    def __getitem__(self, column: str) -> Any:
        number, index = self.source.corpus.locate(self.number)
        table = self.source.corpus.tables[number]
        return table.value(table.require_column(column, is_own=True), index)

    def __contains__(self, column: str) -> bool:
        return self.get(column) is not None

    def get(self, column: str, default: Any = None) -> Any:
        """The cell, or `default` if this row's manifest has no such column or the row has no value in it."""
        number, index = self.source.corpus.locate(self.number)
        table = self.source.corpus.tables[number]
        value = table.value(table.own_column(column) or "", index)
        return default if value is None or value == "" else value

    @property
    def id(self) -> str:
        return self.source.corpus.value("id", self.number)

    @property
    def seconds(self) -> float:
        """The row's length, as its manifest or else its header gives it."""
        return self._rows.declared_seconds(*self.source.corpus.locate(self.number))

    @property
    def start_seconds(self) -> float:
        """Where this window for prediction starts in the row that it was cut from. It is 0 for any other row."""
        return self.source.corpus.value(WINDOW_START, self.number) or 0.0

    @property
    def assets(self) -> Mapping[str, Any]:
        """What the task's `make_assets` gave."""
        return self.source.assets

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
        """Float32 samples from -1 to 1. Only the part that is asked for is decoded.

        Args:
            column: Any column that names audio, in any kind of storage.
            start: In seconds from the start of the row. If the row is a span of a longer file, that is the span's.
            seconds: How much to read. The result is shorter if the row ends sooner.
            sample_rate: The audio is resampled if it has another rate.
            channels: By default the result is mono: the channel that the manifest names, or else the mean. A number
                picks one channel. A list or "all" gives (channels, samples).
            aligned: A further column is taken to be another version of the row's audio. It shares the row's span,
                must have its length, and gives the same number of samples. Set this to false for a file of its own,
                such as an enrolment utterance.
        """
        if not isinstance(column, str):
            raise SettingsError(f"row.audio was given {column!r} for its column. Write a time as start= or seconds=.")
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

        sounds, chosen = RowSounds(self._rows, self.number, sample_rate), checked_channels(channels)
        key, corpus = (start or 0, seconds, sample_rate), self.source.corpus
        if corpus.tables[corpus.locate(self.number)[0]].require_column(column) == "audio":
            samples, self._main_parts[key] = sounds.main(choose, chosen)
        elif aligned:
            samples = sounds.aligned(column, self._main_parts.get(key) or sounds.locate(choose), chosen)
        else:
            samples = sounds.separate(column, choose, chosen)
        self.seconds_read = max(self.seconds_read, len(samples) / sample_rate if aligned else 0)
        return torch.from_numpy(np.require(as_float(samples).T, requirements=["C", "W"]))

    def features(
        self, draw: Draw, waveform: torch.Tensor | None = None, *, sample_rate: int = 16000, view: int = 0
    ) -> torch.Tensor:
        """The model's input, made by the DataModule's `features`, `normalize`, `transforms` and `augment`.

        Augmentation applies in training only. With `features="waveform"`, the result is the augmented samples.

        Args:
            draw: The one that `load` was given.
            waveform: Mono samples, which are left unchanged. By default it is the whole row, which may then also be
                stored features.
            sample_rate: That of `waveform`.
            view: Each number gives other random augmentation, for several views of one row.
        """
        if not isinstance(draw, Draw) or isinstance(waveform, str):
            raise SettingsError(
                'row.features takes the draw and then any samples, as in row.features(draw, row.audio("clean")).'
            )
        inputs, self.has_used_front_end = self.source.inputs, True
        assert inputs is not None
        if waveform is None:
            signal = self._rows.read(self.number)
            self.seconds_read = max(self.seconds_read, self.seconds)
        else:
            samples = torch.as_tensor(waveform).detach()
            if samples.ndim != 1 or not samples.is_floating_point():
                raise SettingsError(
                    f"row.features was given {samples.dtype} of shape {tuple(samples.shape)}. "
                    "Give one channel of floats."
                )
            signal = resampled(samples.float().numpy().copy(), sample_rate, self._rows.extractor.sample_rate)
        draw = draw._replace(seed=keyed_integer(draw.seed, "view", view)) if view else draw
        return torch.from_numpy(inputs.finished(self.number, signal, draw))

    @property
    def _rows(self) -> SpeechRows:
        assert self.source.rows is not None
        return self.source.rows


def checked_channels(given: Any) -> ChannelChoice:
    if given is None:
        return None
    if isinstance(given, str) and given == "all":
        return "all"
    try:
        numbers = list(map(operator.index, given if np.ndim(given) else [given]))
    except TypeError:
        numbers = []
    if not numbers or min(numbers) < 0:
        raise SettingsError(f'channels is {given!r}. Give a number from 0 up, a list of such numbers, or "all".')
    return numbers if np.ndim(given) else numbers[0]
