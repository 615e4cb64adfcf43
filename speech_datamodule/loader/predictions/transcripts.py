"""Puts the lines of each recording's windows together as one transcript."""

import bisect
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.pieces import ORDER, WHOLE
from speech_datamodule.loader.predictions.cues import Cue, heard_in
from speech_datamodule.loader.predictions.overlaps import merge
from speech_datamodule.loader.predictions.rank_writer import PredictedSet
from speech_datamodule.loader.predictions.text_file import Line, lines_in_order
from speech_datamodule.storage.clips import are_as_declared
from speech_datamodule.table.facts import PARENT, VIEW_START, WINDOW_START
from speech_datamodule.table.table import Table
from speech_datamodule.text.spacing import joined_texts
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.reporting import log

# What stands in a text for audio that has no prediction.
MISSING = "[not transcribed]"
# While lines are sorted by their recording, this has each one's own row.
_OWN_ROW = "_own_row"
_ROUNDING_SECONDS = 1e-6
_SHORTEST_GAP_SECONDS = 0.1

_Span = tuple[float, float]


class Transcript(NamedTuple):
    """`place` and `hidden` are as a line's, and `name` is the column for the text."""

    row: int
    place: dict[str, Any]
    hidden: dict[str, Any]
    name: str
    cues: list[Cue]
    # Each window's times and other columns, if it has any.
    windows: list[dict[str, Any]]


class _Source(NamedTuple):
    predicted: PredictedSet
    number: int
    table: Table
    first_row: int


@dataclasses.dataclass
class _Stretch:
    """Windows that repeat each other's ends, or else one window. `row` is the latest one's."""

    row: int
    start: float
    end: float
    cues: list[Cue]

    def is_repeated_by(self, row: int, start: float, repeating: set[int]) -> bool:
        """A task may also serve parts of one row that overlap."""
        is_same_audio = row == self.row or (row == self.row + 1 and row in repeating)
        return is_same_audio and start < self.end - _ROUNDING_SECONDS


class Transcripts:
    """A recording is the rows of one source that have one id. It is known by the first, counted through all sets."""

    def __init__(self, sets: Sequence[PredictedSet]) -> None:
        self._sources: list[_Source] = []
        for one in sets:
            corpus = one.sampler.builder().corpus
            for number, table in enumerate(corpus.tables):
                if np.isnan(one.places.spans(number, np.arange(min(len(table), 1)))[1]).any():
                    raise SettingsError(
                        f"The rows of {table.name} have no audio of their own, so they have no whole transcripts or "
                        "subtitles. Give PredictionWriter a .jsonl or .tsv file, without whole=True."
                    )
                self._sources.append(_Source(one, number, table, one.first_row + int(corpus.starts[number])))
        windows = getattr(sets[0].sampler.run.pipeline.config, "windows", None)
        self._overlap = windows.overlap_seconds if windows else 0.0
        self._recording_of = np.concatenate([one.first_row + _first_uses(one.table) for one in self._sources])

    def recordings(self) -> np.ndarray:
        return np.flatnonzero(self._recording_of == np.arange(len(self._recording_of)))

    def source_and_id(self, row: int) -> tuple[str, str]:
        source = self._source_of(row)
        return source.predicted.places.source(source.number), str(source.table.value("id", row - source.first_row))

    def check(self, results: Mapping[str, Any]) -> None:
        heard_in(results, 0, 1)

    def lines(self, tables: Iterable[pa.Table], scratch: Path) -> Iterator[Line]:
        return map(_as_line, self.read(tables, scratch))

    def read(self, tables: Iterable[pa.Table], scratch: Path) -> Iterator[Transcript]:
        """Takes the pieces. Only one recording's lines are held as objects at a time."""
        recording_of = self._recording_of
        by_recording = np.argsort(recording_of, kind="stable")
        in_order = recording_of[by_recording]
        lines = lines_in_order(len(recording_of), map(self._by_recording, tables), scratch)
        incomplete = 0
        example = ""
        for first, own in itertools.groupby(lines, lambda line: recording_of[line.hidden[_OWN_ROW]]):
            low, high = np.searchsorted(in_order, [first, first + 1])
            transcript = self._transcript(by_recording[low:high], list(own))
            if any(cue.text is None for cue in transcript.cues):
                incomplete += 1
                example = example or transcript.place["id"]
            yield transcript
        if incomplete:
            log.warning(
                "%d transcript(s), such as that of %r, lack audio that was skipped or not served. Each gap is marked "
                "%s.",
                incomplete,
                example,
                MISSING,
            )

    def _source_of(self, row: int) -> _Source:
        return self._sources[bisect.bisect_right(self._sources, row, key=lambda one: one.first_row) - 1]

    def _by_recording(self, table: pa.Table) -> pa.Table:
        recordings = pa.array(self._recording_of[table[ORDER].to_numpy()])
        return table.append_column(_OWN_ROW, table[ORDER]).drop_columns(ORDER).append_column(ORDER, recordings)

    def _transcript(self, rows: np.ndarray, lines: list[Line]) -> Transcript:
        source = self._source_of(rows[0])
        indices = rows - source.first_row
        starts, ends = source.predicted.places.spans(source.number, indices)
        spans = dict(zip(rows.tolist(), zip(starts.tolist(), ends.tolist(), strict=True), strict=True))
        speakers = dict(zip(spans, _speakers(source.table, indices), strict=False))
        repeating = set(rows[1:][self._are_repeating(source.table, indices, ends[:-1] - starts[1:])].tolist())
        stretches: list[_Stretch] = []
        served: dict[int, list[_Span]] = {row: [] for row in spans}
        windows = []
        for line in sorted(lines, key=lambda line: line.hidden[_OWN_ROW]):
            row = line.hidden[_OWN_ROW]
            start = line.place.get("start_seconds", spans[row][0])
            end = line.place.get("end_seconds", spans[row][1])
            served[row].append((start, end))
            cues, name, others = heard_in(json.loads(line.results), start, end)
            if others:
                windows.append(_times(start, end) | others)
            if speakers.get(row):
                for cue in cues:
                    cue.others.setdefault("speaker", speakers[row])
            if stretches and stretches[-1].is_repeated_by(row, start, repeating):
                merge(stretches[-1].cues, cues, start, stretches[-1].end)
                stretches[-1].row = row
                stretches[-1].end = end
            else:
                stretches.append(_Stretch(row, start, end, cues))
        cues = [cue for stretch in stretches for cue in stretch.cues] + _gaps(spans, served, repeating)
        cues.sort(key=lambda cue: cue.start)
        windows.sort(key=lambda window: window["start"])
        last = max(end for some in (spans.values(), *served.values()) for _, end in some)
        return Transcript(int(rows[0]), *_whole_place(lines, last), name, cues, windows)

    def _are_repeating(self, table: Table, indices: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """For each row but the first, whether it is a window that repeats the end of the one before it.

        Timed segments may overlap too, but those are two people's speech.
        """
        step = table.facts.window_step
        if not (self._overlap and step and table.has(PARENT)):
            return np.zeros(len(shared), dtype=bool)
        return (np.diff(table.numbers(PARENT, indices)) == 0) & (abs(shared - self._overlap) <= step)


def _gaps(spans: dict[int, _Span], served: dict[int, list[_Span]], repeating: set[int]) -> list[Cue]:
    """Returns a cue for each part of the rows that no line is for."""
    gaps: list[Cue] = []
    for row, (start, end) in spans.items():
        if served[row]:
            gaps += _left_by(served[row], start, end)
            continue
        if row in repeating and served[row - 1]:
            start = spans[row - 1][1]
        if row + 1 in repeating:
            end = spans[row + 1][0]
        if gaps and abs(gaps[-1].end - start) < _ROUNDING_SECONDS:
            gaps[-1].end = end
        else:
            gaps.append(Cue(start, end, None))
    return [gap for gap in gaps if gap.start < gap.end]


def _left_by(parts: list[_Span], start: float, end: float) -> Iterator[Cue]:
    """A task may serve only parts of a row, whose length may not be quite as declared."""
    reached = start
    for first, last in parts:
        if first > reached + _SHORTEST_GAP_SECONDS:
            yield Cue(reached, first, None)
        reached = max(reached, last)
    if not are_as_declared(min(reached, end) - start, end - start):
        yield Cue(reached, end, None)


def _first_uses(table: Table) -> np.ndarray:
    """Returns the first row that has each row's id."""
    if not table.has(WINDOW_START):
        return np.arange(len(table))
    ids = table.columns["id"]
    return pc.index_in(ids, ids).to_numpy().astype(np.int64)


def _speakers(table: Table, indices: np.ndarray) -> list[Any]:
    """Returns each row's speaker, if the recording has several."""
    if len(indices) == 1 or not table.has("speaker"):
        return []
    speakers = [table.value("speaker", index) for index in indices.tolist()]
    return speakers if len(set(speakers)) > 1 else []


def _whole_place(lines: list[Line], end: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the columns of a line that starts where the recording's row does, and ends at `end`."""
    first = lines[0]
    hidden = {name: value for name, value in first.hidden.items() if name != _OWN_ROW}
    for name in hidden.keys() - {VIEW_START}:
        # Such as the channel, if each speaker has their own.
        if any(line.hidden.get(name) != hidden[name] for line in lines):
            del hidden[name]
    place: dict[str, Any] = {name: first.place[name] for name in ("source", "id") if name in first.place}
    place |= {"start_seconds": 0.0, "end_seconds": round(end, 9)}
    if "audio" not in first.place:
        return place, hidden
    offset = first.place.get("start_seconds", 0)
    start = first.place["start"]
    if VIEW_START in hidden:
        hidden[VIEW_START] = round(hidden[VIEW_START] - offset, 9)
    elif not hidden.get(WHOLE):
        start = max(round(start - offset, 9), 0.0)
    return place | {"audio": first.place["audio"], "start": start, "end": round(start + end, 9)}, hidden


def _times(start: float, end: float) -> dict[str, Any]:
    """Rounded to a microsecond, so that a sum such as 28 + 1.1 reads well."""
    return {"start": round(float(start), 6), "end": round(float(end), 6)}


def _as_line(transcript: Transcript) -> Line:
    cues = transcript.cues
    results: dict[str, Any] = {
        transcript.name: joined_texts(cue.text or MISSING for cue in cues),
        "segments": [_times(cue.start, cue.end) | {"text": cue.text} | cue.others for cue in cues],
    }
    missing = [_times(cue.start, cue.end) for cue in cues if cue.text is None]
    if missing:
        results["missing"] = missing
    if transcript.windows:
        results["windows"] = transcript.windows
    return Line(transcript.place, json.dumps(results, ensure_ascii=False), transcript.hidden)
