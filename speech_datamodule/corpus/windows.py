"""Cuts long rows into windows. Each window is a row of a derived table."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from speech_datamodule.config.options import Options, require_plannable
from speech_datamodule.corpus.lengths import frame_seconds, probe_rows
from speech_datamodule.corpus.quiet_cuts import QuietLayout, quiet_layout
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.sounds import true_lengths
from speech_datamodule.plan.batching import Batching
from speech_datamodule.plan.windows import MovingLayout, WindowLayout, places_in
from speech_datamodule.table.caching import derived_table, repeated_rows
from speech_datamodule.table.facts import (
    INNER_SECONDS,
    PARENT,
    PARENT_SECONDS,
    TEXT_PROBLEM,
    VIEW_START,
    WINDOW_PLACE,
    WINDOW_START,
    Reading,
)
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, checksum
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.limits import MAX_WINDOWS_PER_ROW

_USUAL_SECONDS = 30.0
_SHORTEST_SECONDS = 0.1
# A shorter last window would be of no use to a model, and might not hold one frame.
_SHORTEST_LAST_SECONDS = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Windows(Options):
    """Sets how long recordings are cut into windows.

    A window keeps its row's id and has no text. `batch.start_seconds` says where each one starts in its row; in your
    own task that is `row.start_seconds`.

    Only the window is decoded, and features and `utterance` normalisation are computed for it alone. Outside training,
    the windows cover the whole row. If the last would be under a second, it takes the end of the one before it. See
    docs/long-recordings.md.

    Args:
        seconds: The length of the longest window, from 0.1 up. `auto` cuts plain audio at 30 s, or at
            `batching.max_seconds` or `batching.pad_to_seconds` if that is less. It leaves the rows of a manifest whole,
            unless an overlap or a search is set. None leaves every row whole, as `auto` does for `AudioDataModule`.
        overlap_seconds: How much of a window the next one repeats, outside training. `PredictionWriter` can merge
            the repeated words.
        search_seconds: Outside training, each window ends at the quietest point in this many seconds before its
            latest end, so that no word is cut. 5 suits windows of 30 s, and 0 cuts at fixed times. It can be up to half
            of `seconds` less the overlap. Stored features cannot be searched.
        train: Whether training, validation and test rows are cut too, and not only those of `predict`. In training, a
            row then has full windows in proportion to its length, at places that change with the epoch. None is true
            for `AudioDataModule`, and otherwise false. Speech to text has `data.long_form` instead.

    Example:
        windows = Windows(seconds=1, overlap_seconds=0.25)
        data = SpeechToTextDataModule.from_checkpoint("last.ckpt", predict="dev", windows=windows)
    """

    key = "data.windows"

    seconds: float | Literal["auto"] | None = "auto"
    overlap_seconds: float = 0.0
    search_seconds: float = 0.0
    train: bool | None = None

    def check(self) -> None:
        size = _USUAL_SECONDS if self.seconds == "auto" else self.seconds
        self.require("seconds", size is None or size >= _SHORTEST_SECONDS, f"{_SHORTEST_SECONDS} or more")
        self.require_within(size)
        if self.train:
            self.require("seconds", isinstance(self.seconds, float), "the length of a training window, such as 10")

    def require_within(self, size: float | None) -> None:
        if size is None:
            self.require("overlap_seconds", not self.overlap_seconds, "0, or set data.windows.seconds")
            self.require("search_seconds", not self.search_seconds, "0, or set data.windows.seconds")
        else:
            most = size - _SHORTEST_SECONDS / 2
            self.require("overlap_seconds", 0 <= self.overlap_seconds <= most, f"a number from 0 to {most:g}")
            # With more, one long pause could be cut again and again.
            most = (size - self.overlap_seconds) / 2
            self.require("search_seconds", 0 <= self.search_seconds <= most + 1e-9, f"a number from 0 to {most:g}")

    def size_for(self, table: Table, batching: Batching) -> float | None:
        if self.seconds != "auto":
            return self.seconds
        # An overlap or a search shows that windows are wanted.
        if not (table.facts.rows_are == "files" or self.overlap_seconds or self.search_seconds):
            return None
        size = min(filter(None, [_USUAL_SECONDS, batching.seconds_cap, batching.pad_to_seconds]))
        self.require_within(size)
        return size


def cut_into_windows(
    rows: SpeechRows, size: float, options: Windows, cache: Cache, *, is_training: bool = False, grid: int = 1
) -> Table:
    """Returns the table of windows, or the original table if no row is longer than `size` seconds.

    Windows start at a multiple of `grid` samples, or at a whole frame of stored features.
    """
    (table,), (declared,), rate = rows.corpus.tables, rows.declared, rows.extractor.sample_rate
    seconds = declared.counts * float(declared.unit)
    if len(long := np.flatnonzero((seconds > size + 1e-9) & ~table.without_audio())) == 0:
        return table
    is_sound = any(header.sample_rate for header in probe_rows(table, rows.locators[0], cache).values())
    smallest = 1 / rate if is_sound else frame_seconds(rows.extractor, table)
    step = smallest * grid
    # A manifest's lengths are often rounded, and the last window must end where the audio does.
    exact = np.rint(true_lengths(rows, long, cache) / rate / smallest).astype(np.int64)
    lengths = np.maximum(exact // grid, 1) if is_training else -(-exact // grid)

    steps = max(1, int(size / step + 1e-6))
    shared = 0 if is_training else min(round(options.overlap_seconds / step), steps - 1)
    require_plannable(
        lengths.sum(dtype=float) / (steps - shared),
        len(table),
        MAX_WINDOWS_PER_ROW,
        f"The windows of {table.name}",
        f"Raise data.windows.seconds, or check the length of {table.describe(int(long[lengths.argmax()]))}.",
    )

    fixed = WindowLayout(
        size=steps, hop=steps - shared, shortest_last=min(round(_SHORTEST_LAST_SECONDS / step), steps // 2)
    )
    layout: WindowLayout | MovingLayout | QuietLayout = fixed
    key = ["windows", size, shared, step, is_training, checksum(seconds, "<f8"), checksum(exact)]
    if is_training:
        layout = MovingLayout(size=steps)
    elif options.search_seconds:
        if not is_sound:
            raise SettingsError(
                f"{table.name} is stored features, whose loudness is not known, so it cannot be cut at pauses. Set "
                "data.windows.search_seconds to 0, or use a manifest of audio."
            )
        search = min(round(options.search_seconds / step), fixed.hop // 2)
        layout = quiet_layout(rows, long, lengths, fixed, search, grid, cache)
        key.append(checksum(layout.ends))

    def cut() -> Reading:
        counts = layout.counts(lengths)
        places = places_in(counts)
        starts, sizes = layout.spans(lengths.repeat(counts), places)
        sizes = np.minimum(sizes * grid, exact.repeat(counts) - starts * grid)
        cuts = _Cuts(long, counts, exact * smallest, starts * step, sizes * smallest, places if is_training else None)
        columns, facts = _as_rows(table, seconds, cuts)
        facts.window_step = step
        return columns, facts

    windows = derived_table(cache, table, key, cut)
    windows.key = f"{table.key} ({'training windows' if is_training else 'windows'})"
    windows.cut_from = table
    return windows


class _Cuts(NamedTuple):
    """The rows that are cut, with their numbers of windows and their true lengths, and then all their windows."""

    rows: np.ndarray
    counts: np.ndarray
    row_seconds: np.ndarray
    starts: np.ndarray
    seconds: np.ndarray
    # None if they do not move.
    places: np.ndarray | None


def _as_rows(table: Table, seconds: np.ndarray, cuts: _Cuts) -> Reading:
    repeats = np.ones(len(table), dtype=np.int64)
    repeats[cuts.rows] = cuts.counts
    parents = np.arange(len(table)).repeat(repeats)
    is_window = np.isin(parents, cuts.rows)
    # A row's transcript does not apply to one of its windows, and its segments are looked up in the row itself.
    columns, facts = repeated_rows(table, parents, ("text", "source_text", TEXT_PROBLEM, table.column_for("segments")))

    duration = seconds[parents]
    inner = table.numbers(INNER_SECONDS, parents)
    inner[is_window] = np.where(np.isnan(inner), duration, inner)[is_window]
    view_start = table.numbers(VIEW_START, parents)
    view_start[is_window] = np.nan_to_num(view_start[is_window]) + cuts.starts
    window_start = np.nan_to_num(table.numbers(WINDOW_START, parents))
    window_start[is_window] = np.round(window_start[is_window] + cuts.starts, 9)
    parent_seconds = duration.copy()
    parent_seconds[is_window] = cuts.row_seconds.repeat(cuts.counts)
    duration[is_window] = cuts.seconds
    columns |= {"duration": duration, INNER_SECONDS: inner, VIEW_START: view_start, WINDOW_START: window_start}
    columns |= {PARENT: parents, PARENT_SECONDS: parent_seconds}
    if cuts.places is not None:
        columns[WINDOW_PLACE] = np.full(len(parents), -1)
        columns[WINDOW_PLACE][is_window] = cuts.places
    return columns, facts
