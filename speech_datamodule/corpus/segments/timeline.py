"""Looks up the timed segments of any part of a row. They are cached as columns, so no Python object holds them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from speech_datamodule.config.options import require_plannable
from speech_datamodule.corpus.lengths import Lengths
from speech_datamodule.corpus.spans import Spans, spans_of, speeds_of
from speech_datamodule.plan.intervals import Intervals
from speech_datamodule.storage.locations import Locator
from speech_datamodule.table import segment_cells
from speech_datamodule.table.blocks import Part, spilled
from speech_datamodule.table.caching import cached_table
from speech_datamodule.table.facts import FILE_SECONDS, Facts, Reading
from speech_datamodule.table.segment_cells import SCHEMA, TOLERANCE_SECONDS
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, checksum
from speech_datamodule.util.errors import ManifestError, RowError
from speech_datamodule.util.limits import MAX_SEGMENTS_PER_ROW

# As in Kaldi. A segment that runs this far past its recording is cut to fit.
OVERSHOOT_SECONDS = 0.5
INSTANT_SECONDS = 1e-6


class Segment(NamedTuple):
    """A stretch of a row in which someone speaks. `Row.segments` is a list of these.

    Members: `start`, `end`, `speaker`, `text`, `channel`, `is_whole`.

    Attributes:
        start: Where it starts, in seconds from the start of the row or the window.
        end: Where it ends, counted in the same way.
        speaker: Who speaks, or None.
        text: What is said in all of it, or None.
        channel: Its channel, counting from 0, or None if the annotations do not tell channels apart.
        is_whole: False if it runs outside the row or the window. Its times are then cut to fit, and its text is not.

    Example:
        def load(self, row, draw):
            return row.audio(), [(one.start, one.end, one.text) for one in row.segments if one.is_whole]
    """

    start: float
    end: float
    speaker: str | None
    text: str | None
    channel: int | None
    is_whole: bool


class Timeline:
    """The segments of one table's rows. They are indexed when they are first asked for, in whichever process that is.

    With no column of segments, each row is a segment of itself, and of any row that overlaps it in its recording.
    """

    def __init__(self, table: Table, lengths: Callable[[], Lengths], locator: Locator, cache: Cache) -> None:
        self._table = table
        self._lengths = lengths
        self._locator = locator
        self._cache = cache

    @functools.cached_property
    def index(self) -> Table:
        """The columns of `SCHEMA` in order of row and start, and `reach`: the latest end so far in each row."""
        table = self._table
        lengths = self._lengths()

        def read() -> Reading:
            spans = spans_of(table, lengths, self._locator)
            segments = listed_segments(table, spans) if column_of_segments(table) else self._of_neighbours(spans)
            columns: dict[str, Any] = dict(zip(segments.column_names, segments.columns, strict=True))
            intervals = intervals_of(segments)
            latest = np.maximum.accumulate(intervals.ends)
            columns["reach"] = segments["end"].to_numpy()[np.searchsorted(latest, latest)]
            return columns, Facts()

        key = ["segments", table.version, checksum(lengths.counts, "<f8"), lengths.unit]
        return cached_table(self._cache, table.name, table.manifest, read, key, [], is_derived=True)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_numbers"}

    @functools.cached_property
    def _numbers(self) -> list[np.ndarray]:
        return [self.index.columns[name].to_numpy() for name in ("row", "start", "end", "reach", "channel")]

    def between(self, row: int, start: float, seconds: float) -> list[Segment]:
        """Returns the segments in that part of the row, with times counted from its start."""
        rows, starts, ends, reach, channels = self._numbers
        first, stop = rows.searchsorted([row, row + 1]).tolist()
        if first == stop:
            self._require_annotated(row)
        stop = first + starts[first:stop].searchsorted(start + seconds - INSTANT_SECONDS)
        places = np.arange(first + reach[first:stop].searchsorted(start - TOLERANCE_SECONDS), stop)
        places = places[(ends[places] > start + INSTANT_SECONDS) | (starts[places] >= start)]
        times = ((column[places] - start).tolist() for column in (starts, ends))
        words = (self.index.texts(name, places) for name in ("speaker", "text"))
        return [
            Segment(
                max(begins, 0.0),
                min(stops, seconds),
                speaker or None,
                text or None,
                channel if channel >= 0 else None,
                begins >= -TOLERANCE_SECONDS and stops <= seconds + TOLERANCE_SECONDS,
            )
            for begins, stops, speaker, text, channel in zip(*times, *words, channels[places].tolist(), strict=True)
        ]

    def _require_annotated(self, row: int) -> None:
        column = column_of_segments(self._table)
        if column and self._table.value(column, row) in (None, ""):
            raise RowError(
                "it has no segments, so it is not known what is said in it. If it is silent, list it in a UEM or give "
                "it []. Otherwise, add its id to the file of data.filter.exclude."
            )

    def _of_neighbours(self, spans: Spans) -> pa.Table:
        table = self._table
        if not (table.has("text") or table.has("speaker")) and spans.is_whole_file.all():
            raise ManifestError(f"{table.manifest} has no segments. Name them, as in Source(path, segments='a.rttm').")
        # A file that is listed twice is not speech over itself.
        lines = np.where(spans.is_whole_file | spans.is_padded, len(table) + np.arange(len(table)), spans.recordings)
        own = own_segments(table, spans, lines)
        found = placed_in_rows(own, Intervals.of(lines, spans.starts, spans.ends), spans.starts, table)
        is_heard = (found["end"].to_numpy() > TOLERANCE_SECONDS) & (
            found["start"].to_numpy() < spans.seconds[found["row"].to_numpy()] - TOLERANCE_SECONDS
        )
        return on_own_channels(found.filter(is_heard), table)


def column_of_segments(table: Table) -> str | None:
    return table.column_for(segment_cells.FIELD)


def intervals_of(segments: pa.Table) -> Intervals:
    return Intervals.of(*(segments[name].to_numpy() for name in ("row", "start", "end")))


def own_segments(table: Table, spans: Spans, lines: np.ndarray) -> pa.Table:
    """Returns each row as a segment of the line that it is on."""
    columns: list[Any] = [lines, spans.starts, spans.ends]
    columns += [table.columns.get(name, pa.repeat("", len(table))) for name in ("speaker", "text")]
    columns.append(table.numbers("channel", np.arange(len(table))))
    return pa.table(columns, SCHEMA.names).cast(SCHEMA)


def placed_in_rows(segments: pa.Table, rows: Intervals, starts: np.ndarray, table: Table) -> pa.Table:
    """Gives each row the segments that overlap it. The segments' `row` is their line, where the rows have `starts`."""
    intervals = intervals_of(segments)
    require_plannable(
        intervals.count_overlapping(rows).sum(dtype=float),
        len(segments) + len(starts),
        MAX_SEGMENTS_PER_ROW,
        f"The segments of all the rows of {table.name}",
        "Its rows overlap each other too much. Give each recording one row.",
    )

    def parts() -> Iterator[Part]:
        for owners, places in intervals.overlapping(rows):
            # Arrow would first join all the chunks.
            first = int(places.min(initial=len(segments)))
            found = segments[first : int(places.max(initial=0)) + 1].take(places - first).combine_chunks()
            part = {name: found[name].combine_chunks() for name in SCHEMA.names}
            times = {name: pa.array(found[name].to_numpy() - starts[owners]) for name in ("start", "end")}
            yield part | times | {"row": pa.array(owners)}

    return pa.concat_tables(pa.table(part, SCHEMA) for part in spilled(parts()))


def on_own_channels(segments: pa.Table, table: Table) -> pa.Table:
    """Leaves out the segments of other channels than the one that their row names."""
    if not table.has("channel"):
        return segments
    named = table.numbers("channel", segments["row"].to_numpy())
    channels = segments["channel"].to_numpy()
    return segments.filter((named < 0) | (channels < 0) | (named == channels))


def whole_rows(table: Table, spans: Spans) -> pa.Table:
    """Returns each row as its own only segment. One that cannot be read is given a second."""
    from_start = spans._replace(starts=np.zeros(len(table)), seconds=np.where(spans.seconds > 0, spans.seconds, 1))
    return own_segments(table, from_start, np.arange(len(table)))


def segments_or_own(table: Table, spans: Spans) -> pa.Table:
    return listed_segments(table, spans) if column_of_segments(table) else whole_rows(table, spans)


def listed_segments(table: Table, spans: Spans) -> pa.Table:
    """Returns the segments in the rows' cells, checked, and in order of row and start."""

    def error_at(row: int, problem: str) -> ManifestError:
        return ManifestError(f"{table.describe(row)}: {problem}")

    segments = segment_cells.of_cells(table.cells(column_of_segments(table) or ""), error_at)
    rows, starts, ends = (segments[name].to_numpy() for name in ("row", "start", "end"))
    every = np.arange(len(table))
    file_seconds = table.numbers(FILE_SECONDS, every) / speeds_of(table, every)
    # A segment may run on outside a span, but not outside the file.
    earliest = -spans.starts.clip(0)[rows]
    latest = np.where(spans.is_whole_file, spans.seconds, file_seconds - spans.starts)[rows]
    # The file of a pack or of Shar is itself cut from the recording.
    if table.facts.rows_are == "packed" or (table.facts.format == "lhotse" and table.shards.shards):
        earliest[:] = latest[:] = np.nan
    seconds = spans.seconds[rows]
    is_outside = (starts < earliest - TOLERANCE_SECONDS) | (ends > latest + OVERSHOOT_SECONDS)
    is_outside |= (starts > seconds) | (ends < 0)
    for is_wrong, problem in (
        (~(ends >= starts), "does not end after it starts. Fix its times."),
        (is_outside & (seconds > 0), "is outside its audio. Write seconds, counted from the start of the row."),
    ):
        if is_wrong.any():
            place = int(is_wrong.argmax())
            named = f"of its {seconds[place]:g} s, the segment from {starts[place]:g} to {ends[place]:g} s"
            raise error_at(int(rows[place]), f"{named} {problem}")
    segments = segments.set_column(2, "end", pa.array(np.where(seconds > 0, np.fmin(ends, latest), ends)))
    order = np.lexsort((starts, rows))
    return segments if (np.diff(order) == 1).all() else segments.take(order)
