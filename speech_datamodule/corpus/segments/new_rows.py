"""Makes other rows from a table's: one for each recording, for each region, or for each segment."""

import copy
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.segments.matching import recording_names
from speech_datamodule.corpus.segments.timeline import column_of_segments, intervals_of, whole_rows
from speech_datamodule.corpus.selection import IS_UNUSABLE, identities
from speech_datamodule.corpus.spans import Spans, codes_of, firsts_of, speeds_of
from speech_datamodule.table import segment_cells
from speech_datamodule.table.caching import repeated_rows
from speech_datamodule.table.facts import (
    FILE_SECONDS,
    FILL,
    IDENTITY,
    INNER_SECONDS,
    PARENT,
    PROBLEM,
    TEXT_PROBLEM,
    VIEW_START,
    WINDOW_START,
    Facts,
    Reading,
)
from speech_datamodule.table.segment_cells import TOLERANCE_SECONDS
from speech_datamodule.table.strings import earlier_uses, joined
from speech_datamodule.table.table import Table

# These say which part of its file a row is, or what is said in all of that.
_OF_THE_SPAN = (
    *("start", "duration", "n_frames", "first_sample", "last_sample", INNER_SECONDS, VIEW_START, FILL),
    *("text", "source_text", TEXT_PROBLEM),
)
_SAME_SECONDS = 0.001
# Aligners give some words no length.
_SHORTEST_SECONDS = 0.001


def recordings_as_rows(table: Table, recordings: np.ndarray) -> Reading:
    """Keeps the columns on which each recording's rows agree."""
    firsts = firsts_of(recordings)
    columns = {}
    for name, cells in table.columns.items():
        if name not in (*_OF_THE_SPAN, "label", "channel", IDENTITY, column_of_segments(table)):
            codes = codes_of(cells)
            if name == PROBLEM or (codes == codes[firsts][recordings]).all():
                columns[name] = cells.take(firsts)
    names = recording_names(table, firsts)
    uses = earlier_uses(names)
    columns["id"] = names if uses is None else pc.if_else(uses > 0, joined(names, "#", pa.array(uses + 1)), names)
    if table.has(FILE_SECONDS):
        speeds = speeds_of(table, firsts)
        columns["duration"] = table.numbers(FILE_SECONDS, firsts) / speeds
    facts = _without_lost_headers(table.facts, columns)
    facts.ids = "given"
    return columns, facts


def in_recordings(segments: pa.Table, spans: Spans) -> pa.Table:
    """Takes the segments of rows, and returns them as those of the rows' recordings."""
    segments = segments.take(_each_once(segments, spans)[0])
    rows = segments["row"].to_numpy()
    starts, ends = (np.round(spans.starts[rows] + segments[name].to_numpy(), 9) for name in ("start", "end"))
    moved = pa.table([spans.recordings[rows].astype(np.int64), starts, ends, *segments.columns[3:]], segments.schema)
    return moved.take(np.lexsort((starts, spans.recordings[rows])))


def with_segments_column(read: Reading, segments: pa.Table, is_known: np.ndarray) -> Reading:
    columns, facts = read
    facts.headers[segment_cells.FIELD] = segment_cells.COLUMN
    return columns | {segment_cells.COLUMN: segment_cells.as_cells(segments, is_known)}, facts


def with_bad_rows(parts: pa.Table, table: Table, spans: Spans, *, keeps_texts: bool = False) -> pa.Table:
    """Makes each bad row that has no part a part of itself, so that it is still reported.

    With `keeps_texts`, so is each such row that has a text of its own.
    """
    is_kept = np.zeros(len(table), bool)
    for name in filter(table.has, [PROBLEM, "text"] if keeps_texts else [PROBLEM]):
        is_kept |= pc.not_equal(table.columns[name], "").to_numpy(False)
    is_kept[parts["row"].to_numpy()] = False
    if not is_kept.any():
        return parts
    return pa.concat_tables([parts, whole_rows(table, spans).filter(is_kept)]).sort_by("row")


def merged_regions(regions: pa.Table, spans: Spans) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the row, the start and the end of each stretch that the regions cover. They are in order."""
    intervals = intervals_of(regions)
    is_first = np.append(True, intervals.starts[1:] > np.maximum.accumulate(intervals.ends)[:-1])
    firsts = np.flatnonzero(is_first)
    rows = regions["row"].to_numpy()[firsts]
    starts = regions["start"].to_numpy()[firsts].clip(0)
    ends = np.minimum(np.maximum.reduceat(regions["end"].to_numpy(), firsts), spans.most_seconds[rows])
    is_kept = ends - starts > TOLERANCE_SECONDS
    return rows[is_kept], starts[is_kept], ends[is_kept]


def parts_as_rows(table: Table, spans: Spans, parents: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Reading:
    """Each part is a span of its row's file, and keeps the row's id."""
    columns, facts = repeated_rows(table, parents, (*_OF_THE_SPAN, column_of_segments(table)))
    columns["start"] = np.round(spans.starts[parents] + starts, 9).clip(0)
    columns["duration"] = np.round(ends - starts, 9).clip(_SHORTEST_SECONDS)
    columns[WINDOW_START] = np.nan_to_num(table.numbers(WINDOW_START, parents)) + starts
    columns[PARENT] = parents
    if table.facts.ids != "given" or table.has(IDENTITY):
        columns[IDENTITY] = identities(table).take(parents)
    return columns, _without_lost_headers(facts, columns)


def segments_as_rows(table: Table, spans: Spans, segments: pa.Table) -> Reading:
    """A segment that has no text while others do, or whose audio is not all in the rows, is marked as unusable."""
    places, is_usable = _each_once(segments, spans)
    segments = segments.take(places)
    parents, starts, ends, channels = (segments[name].to_numpy() for name in ("row", "start", "end", "channel"))
    columns, facts = parts_as_rows(table, spans, parents, starts, ends)
    for name in ("text", "speaker"):
        is_filled = pc.not_equal(segments[name], "")
        if pc.any(is_filled).as_py():
            others = columns[name].cast(pa.large_string()) if name in columns else ""
            columns[name] = pc.if_else(is_filled, segments[name], others)
            facts.headers[name] = name
    if "text" in columns:
        is_usable &= pc.not_equal(columns["text"], "").to_numpy(False)
    if (channels >= 0).any():
        columns["channel"] = np.where(channels >= 0, channels, table.numbers("channel", parents))
    if not is_usable.all():
        columns[IS_UNUSABLE] = (~is_usable).astype(np.uint8)
    return columns, facts


def _each_once(segments: pa.Table, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
    """Rows that are cut from one recording may share a segment.

    Returns where each distinct segment first is, and whether the rows that have it hold all of its audio.
    """
    rows, starts, ends = (segments[name].to_numpy() for name in ("row", "start", "end"))
    lacks_start = (-starts).clip(0)
    lacks_end = (ends - spans.most_seconds[rows]).clip(0)
    if spans.recordings.max() + 1 == len(spans.recordings) or not len(rows):
        return np.arange(len(rows)), np.maximum(lacks_start, lacks_end) <= TOLERANCE_SECONDS

    times = [np.round(spans.starts[rows] + column, 6) for column in (starts, ends)]
    kinds = [
        spans.recordings[rows],
        *(codes_of(segments[name]) for name in ("speaker", "text", "channel")),
    ]
    order = np.lexsort((*times[::-1], *kinds))
    differs = [np.diff(codes[order]) != 0 for codes in kinds] + [
        abs(np.diff(one[order])) > _SAME_SECONDS for one in times
    ]
    firsts = np.flatnonzero(np.append(True, np.any(differs, axis=0)))

    def least(values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values[order], firsts)

    held = np.add.reduceat((ends - starts - lacks_start - lacks_end)[order], firsts)
    lacking = np.max([least(lacks_start), least(lacks_end), least(ends - starts) - held], axis=0)
    places = least(np.arange(len(rows)))
    in_order = np.argsort(places)
    return places[in_order], lacking[in_order] <= TOLERANCE_SECONDS


def _without_lost_headers(facts: Facts, columns: dict[str, Any]) -> Facts:
    facts = copy.deepcopy(facts)
    facts.headers = {header: column for header, column in facts.headers.items() if column in columns}
    facts.joined = [column for column in facts.joined if column in columns]
    return facts
