"""Which audio a row is, as one value."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from speech_datamodule.table.facts import (
    FILE_SECONDS,
    FILL,
    GAIN,
    INNER_SECONDS,
    LOWEST_RATE,
    SPEED,
    VIEW_START,
    Conventions,
)


class RowAudio(NamedTuple):
    """A file, its span and channel, and how it is altered. It is read without its table, so a cell may hold several."""

    location: str
    # The declared length, after any padding or window.
    seconds: float
    conventions: Conventions
    # None means the mean of all.
    channel: int | None = None
    # Where the span starts. A sample comes before seconds, and a row with neither is its whole file.
    start: float | None = None
    first_sample: int | None = None
    # How long the manifest says that the whole file is.
    file_seconds: float | None = None

    # The gain and the lowest sample rate on the way apply only if there is a speed.
    speed: float | None = None
    gain: float = 1
    lowest_rate: float | None = None

    # The row is a window that starts at `view_start` in a clip of `inner_seconds`. Outside the clip it holds `fill`.
    inner_seconds: float | None = None
    view_start: float | None = None
    fill: float = 0

    @property
    def clip_seconds(self) -> float:
        """The declared length before any padding or window."""
        return self.inner_seconds or self.seconds

    def with_span(self, start: float, seconds: float) -> "RowAudio":
        """Returns another part of the same recording."""
        return self._replace(start=start, seconds=seconds, first_sample=None, inner_seconds=None, view_start=None)


# The column that holds each field.
_COLUMNS = {
    "channel": "channel",
    "start": "start",
    "first_sample": "first_sample",
    "last_sample": "last_sample",
    "file_seconds": FILE_SECONDS,
    "speed": SPEED,
    "gain": GAIN,
    "lowest_rate": LOWEST_RATE,
    "inner_seconds": INNER_SECONDS,
    "view_start": VIEW_START,
    "fill": FILL,
}


class AudioColumns:
    """Those of a table's columns that describe its audio. Most tables have few, and a row pays only for those."""

    def __init__(self, columns: Mapping[str, pa.Array], conventions: Conventions) -> None:
        self._conventions = conventions
        self._numbers = [(field, columns[name].to_numpy()) for field, name in _COLUMNS.items() if name in columns]

    def row(self, index: int, location: str, seconds: float) -> RowAudio:
        if not self._numbers:
            return RowAudio(location, seconds, self._conventions, self._conventions.channel)
        fields: dict[str, Any] = {}
        for field, numbers in self._numbers:
            value = numbers.item(index)
            # NaN is a blank cell.
            if value == value:
                fields[field] = value
        if fields.get("channel", -1) < 0:
            fields["channel"] = self._conventions.channel
        first = fields.pop("first_sample", None)
        last = fields.pop("last_sample", 0)
        if first is not None and (first > 0 or last > 0):
            fields["first_sample"] = max(first, 0)
        return RowAudio(location, seconds, self._conventions, **fields)
