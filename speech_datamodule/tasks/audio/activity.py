"""Who speaks in each frame of a window, for diarization."""

import dataclasses
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from speech_datamodule.config.options import Options
from speech_datamodule.corpus.segments.timeline import INSTANT_SECONDS, Segment, column_of_segments
from speech_datamodule.pipeline.split import Split
from speech_datamodule.table.facts import PARENT, PROBLEM
from speech_datamodule.util.errors import ManifestError, RowError
from speech_datamodule.workers.padding import long_tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Activity(Options):
    """Turns the rows' timed segments into `batch.activity`, which says who speaks in each frame.

    It equals what `Annotation.discretize` of pyannote.core gives. See docs/long-recordings.md.

    Args:
        rate: The number of frames in a second. None gives no activity.
        max_speakers: The size of the last axis. A window with more speakers keeps those who speak most. None keeps
            them all, and the size is then the most in the batch.

    Example:
        activity = Activity(rate=50, max_speakers=4)
        meetings = Source("recordings", segments="all.rttm")
        data = AudioDataModule(train=meetings, windows=Windows(seconds=10), activity=activity)
    """

    key = "data.activity"

    rate: float | None = None
    max_speakers: int | None = None

    def check(self) -> None:
        self.require_positive("rate", "max_speakers")
        self.require("rate", bool(self.rate or not self.max_speakers), "the number of frames a second, such as 50")


class Speaking(NamedTuple):
    """`frames` is (frames, speakers). Segments that name no speaker are one speaker, None."""

    frames: np.ndarray
    speakers: list[str | None]


def frame_count(seconds: float, rate: float) -> int:
    return round(seconds / (1 / rate))


def speaking_in(
    segments: Sequence[Segment], start: float, seconds: float, channels: Container[int] | None, options: Activity
) -> Speaking:
    """Takes a row's segments, and the part and the channels of it that are served. None is all channels."""
    assert options.rate
    heard = [
        one
        for one in segments
        if min(one.end - start, seconds) - max(one.start - start, 0) > INSTANT_SECONDS
        and (channels is None or one.channel is None or one.channel in channels)
    ]
    names = {one.speaker for one in heard}
    if None in names and len(names) > 1:
        raise RowError(
            "it has speech of an unknown speaker beside named ones, such as an STM's ignore_time_segment_in_scoring. "
            "Name that speaker, or leave that time out with a UEM."
        )
    speakers = sorted(names, key=str)
    step = 1 / options.rate
    frames = np.zeros((frame_count(seconds, options.rate), len(speakers)), np.float32)
    for one in heard:
        # From the frame whose middle is nearest to its start, to the one whose middle is nearest to its end.
        first, last = (round((time - start - step / 2) / step) for time in (one.start, one.end))
        frames[max(first, 0) : last + 1, speakers.index(one.speaker)] = 1
    if len(speakers) <= (options.max_speakers or len(speakers)):
        return Speaking(frames, speakers)
    kept = np.sort(np.argsort(-frames.sum(axis=0), kind="stable")[: options.max_speakers]).tolist()
    return Speaking(frames[:, kept], [speakers[place] for place in kept])


def activity_fields(rows: Sequence[Speaking], seconds: float, options: Activity) -> dict[str, Any]:
    """Returns a batch's fields. `seconds` is the length that its audio is padded to."""
    assert options.rate
    width = options.max_speakers or max(1, *(len(one.speakers) for one in rows))
    activity = np.zeros((len(rows), frame_count(seconds, options.rate), width), np.float32)
    for padded, one in zip(activity, rows, strict=True):
        padded[: len(one.frames), : len(one.speakers)] = one.frames
    return {
        "activity": torch.from_numpy(activity),
        "activity_lengths": long_tensor(len(one.frames) for one in rows),
        "speakers": [one.speakers for one in rows],
    }


def require_annotated(split: Split) -> None:
    """A recording that nobody annotated would be learnt as silence."""
    excluded = split.excluded
    for table, start in zip(split.corpus.tables, split.corpus.starts, strict=False):
        column = column_of_segments(table.uncut)
        if column is None:
            raise ManifestError(
                f"data.activity needs timed segments, but {table.manifest} has none. Name their file, as in "
                "Source(path, segments='all.rttm'). If its rows are spans of recordings, use segments='rows'."
            )
        is_unknown = pc.is_in(table.uncut.cells(column), pa.array(["", "null"], pa.large_string())).to_numpy(False)
        if table.cut_from:
            is_unknown = is_unknown[table.columns[PARENT].to_numpy()]
        if excluded is not None:
            is_unknown &= ~excluded[start : start + len(table)]
        if table.has(PROBLEM):
            is_unknown &= pc.equal(table.columns[PROBLEM], "").to_numpy(False)
        if is_unknown.any():
            raise ManifestError(
                f"{table.describe(int(is_unknown.argmax()))} has no segments, so it is not known who speaks in it. If "
                "nobody does, list it in a UEM or give it []. Otherwise, add its id to the file of data.filter.exclude."
            )
