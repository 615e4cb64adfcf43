"""Cuts the long rows of a prediction set into windows. Each window is a row of a derived table."""

import dataclasses
from typing import Literal

import numpy as np

from speech_datamodule.config.options import Options, require_plannable
from speech_datamodule.corpus.lengths import frame_seconds, probe_rows
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.sounds import true_lengths
from speech_datamodule.plan.batching import Batching
from speech_datamodule.plan.windows import WindowLayout
from speech_datamodule.table.caching import derived_table, some_rows
from speech_datamodule.table.facts import INNER_SECONDS, TEXT_PROBLEM, VIEW_START, WINDOW_START, Reading
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, checksum
from speech_datamodule.util.limits import MAX_WINDOWS_PER_ROW

# What the key of a table of windows adds to its source's.
_WINDOWS_KEY = " (windows)"
_USUAL_SECONDS = 30.0
_SHORTEST_SECONDS = 0.1
# A shorter last window would be of no use to a model, and might not hold one frame.
_SHORTEST_LAST_SECONDS = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Windows(Options):
    """Sets how long recordings are cut into windows for prediction.

    `SpeechToTextDataModule` and `TaskDataModule` cut the rows of `predict`. Validation and test rows stay whole, since
    a transcript cannot be cut. A window keeps its row's id and has no text. `batch.start_seconds` says where each one
    starts in its row; in your own task that is `row.start_seconds`.

    Only the window is decoded, and features and `utterance` normalisation are computed for it alone. The windows cover
    the whole row. If the last would be under a second, it takes the end of the one before it. See docs/evaluation.md.

    Args:
        seconds: The length of the longest window, from 0.1 up. `auto` cuts plain audio at 30 s, or at
            `batching.max_seconds` or `batching.pad_to_seconds` if that is less. It leaves the rows of a manifest whole,
            unless an overlap is set. None leaves every row whole.
        overlap_seconds: How much of a window the next one repeats. Merging the repeated words is left to you.

    Example:
        windows = Windows(seconds=1, overlap_seconds=0.25)
        data = SpeechToTextDataModule.from_checkpoint("last.ckpt", predict="dev", windows=windows)
    """

    key = "data.windows"

    seconds: float | Literal["auto"] | None = "auto"
    overlap_seconds: float = 0.0

    def check(self) -> None:
        size = _USUAL_SECONDS if self.seconds == "auto" else self.seconds
        self.require("seconds", size is None or size >= _SHORTEST_SECONDS, f"{_SHORTEST_SECONDS} or more")
        self.require_overlap_within(size)

    def require_overlap_within(self, size: float | None) -> None:
        if size is None:
            self.require("overlap_seconds", not self.overlap_seconds, "0, or set data.windows.seconds")
        else:
            most = size - _SHORTEST_SECONDS / 2
            self.require("overlap_seconds", 0 <= self.overlap_seconds <= most, f"a number from 0 to {most:g}")

    def size_for(self, table: Table, batching: Batching) -> float | None:
        if self.seconds != "auto":
            return self.seconds
        # An overlap shows that windows are wanted.
        if not (table.facts.rows_are == "files" or self.overlap_seconds):
            return None
        size = min(filter(None, [_USUAL_SECONDS, batching.seconds_cap, batching.pad_to_seconds]))
        self.require_overlap_within(size)
        return size


def cut_into_windows(rows: SpeechRows, size: float, overlap: float, cache: Cache) -> Table:
    """Returns the table of windows, or the original table if no row is longer than `size` seconds."""
    (table,), (declared,), rate = rows.corpus.tables, rows.declared, rows.extractor.sample_rate
    seconds = declared.counts * float(declared.unit)
    if len(long := np.flatnonzero((seconds > size + 1e-9) & ~table.without_audio())) == 0:
        return table
    # Windows start at a whole sample, or at a whole frame of stored features.
    is_sound = any(header.sample_rate for header in probe_rows(table, rows.locators[0], cache).values())
    step = 1 / rate if is_sound else frame_seconds(rows.extractor, table)
    # A manifest's lengths are often rounded, and the last window must end where the audio does.
    lengths = np.rint(true_lengths(rows, long, cache) / rate / step).astype(np.int64)

    steps = max(1, int(size / step + 1e-6))
    shared = min(round(overlap / step), steps - 1)
    require_plannable(
        lengths.sum(dtype=float) / (steps - shared),
        len(table),
        MAX_WINDOWS_PER_ROW,
        f"The windows of {table.name}",
        f"Raise data.windows.seconds, or check the length of {table.describe(int(long[lengths.argmax()]))}.",
    )

    def cut() -> Reading:
        shortest = min(round(_SHORTEST_LAST_SECONDS / step), steps // 2)
        layout = WindowLayout(size=steps, hop=steps - shared, shortest_last=shortest)
        counts = layout.counts(lengths)
        places = np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)
        starts, sizes = layout.spans(lengths.repeat(counts), places)
        repeats = np.ones(len(table), dtype=np.int64)
        repeats[long] = counts
        parents = np.arange(len(table)).repeat(repeats)
        is_window, (columns, facts) = np.isin(parents, long), some_rows(table, parents)
        # A row's transcript does not apply to one of its windows.
        for name in ("text", "source_text", TEXT_PROBLEM):
            columns.pop(name, None)
        inner = table.numbers(INNER_SECONDS, parents)
        view_start = table.numbers(VIEW_START, parents)
        duration, window_start = seconds[parents], np.zeros(len(parents))
        inner[is_window] = np.where(np.isnan(inner), duration, inner)[is_window]
        duration[is_window], window_start[is_window] = sizes * step, np.round(starts * step, 9)
        view_start[is_window] = np.nan_to_num(view_start[is_window]) + starts * step
        changed = {"duration": duration, INNER_SECONDS: inner, VIEW_START: view_start, WINDOW_START: window_start}
        return columns | changed, facts

    windows = derived_table(
        cache, table, ["windows", size, overlap, step, checksum(seconds, "<f8"), checksum(lengths)], cut
    )
    windows.key = table.key + _WINDOWS_KEY
    return windows


def source_key(table: Table) -> str:
    """Returns the key of the table's source, whether or not it has been cut into windows."""
    return table.key.removesuffix(_WINDOWS_KEY)
