"""Lays the rows of several manifests on their recordings, to find those that share some speech."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from speech_datamodule.corpus.same_audio import Side
from speech_datamodule.corpus.spans import Spans, codes_of, combined, firsts_of, spans_of, speeds_of
from speech_datamodule.plan.intervals import Intervals
from speech_datamodule.table.strings import joined


def on_lines(sides: Sequence[Side]) -> tuple[Spans, np.ndarray]:
    """Returns all the tables' spans in turn, and numbers that are equal for those that can be heard together."""
    spans = [spans_of(side.table, side.lengths(), side.locator) for side in sides]
    every = spans[0]
    files = every.recordings
    if len(sides) > 1:
        every = Spans(*map(np.concatenate, zip(*spans, strict=True)))
        names = list(map(_recording_names, sides, spans))
        codes = np.split(codes_of(pa.concat_arrays(names)), np.cumsum(list(map(len, names))))
        files = np.concatenate([own[one.recordings] for own, one in zip(codes, spans, strict=False)])
    channels = np.concatenate([side.table.numbers("channel", np.arange(len(side.table))) for side in sides])
    if channels.max() < 0:
        return every, files
    # A row that names no channel may hear all of them.
    channels[np.isin(files, files[channels < 0])] = -1
    return every, combined(files, channels + 1)


def rows_sharing_speech(side: Side, other: Side, other_rows: np.ndarray) -> np.ndarray:
    """Returns the rows of `side` that share over half of their time, or of the other's, with one of `other_rows`."""
    if not len(other_rows) or not side.has_name(other.names(other_rows)).any():
        return np.zeros(0, np.int64)
    spans, lines = on_lines([side, other])
    every = Intervals.of(lines, spans.starts, spans.ends)
    ours = every.take(np.arange(len(side.table)))
    theirs = every.take(len(side.table) + other_rows)
    found = []
    for rows, places in theirs.overlapping(ours):
        first, second = ours.take(rows), theirs.take(places)
        shared = np.minimum(first.ends, second.ends) - np.maximum(first.starts, second.starts)
        found.append(rows[2 * shared > np.minimum(first.ends - first.starts, second.ends - second.starts)])
    return np.unique(np.concatenate(found))


def _recording_names(side: Side, spans: Spans) -> pa.Array:
    """Returns text for each recording that is the same in every manifest, however that writes its path."""
    firsts = firsts_of(spans.recordings)
    speeds = pa.array(speeds_of(side.table, firsts))
    return joined(side.resolved(firsts, reads_embedded=False), speeds, separator=" ")
