"""Decides which rows, as spans of a recording, may be served as one window, and looks a draw's window up."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from speech_datamodule.corpus.config import ROLES
from speech_datamodule.corpus.shared_speech import on_lines
from speech_datamodule.corpus.spans import Spans, codes_of, combined
from speech_datamodule.corpus.speech_tables import SpeechTables
from speech_datamodule.plan.intervals import STEPS_PER_SECOND, Intervals
from speech_datamodule.plan.joining import CUT_SETS, EVERY_SET, Limits, cuts_between
from speech_datamodule.table.caching import cached_table
from speech_datamodule.table.facts import MANIFEST_ROW, Facts, Reading
from speech_datamodule.table.segment_cells import TOLERANCE_SECONDS
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import checksum
from speech_datamodule.util.rng import Draw

_TOLERANCE = round(TOLERANCE_SECONDS * STEPS_PER_SECOND)
# Neighbours whose times were marked loosely may overlap by this much.
_LOOSE = round(0.2 * STEPS_PER_SECOND)
# Part of the cache's key. Raise it when the windows change.
_VERSION = 1


class JoinRules(NamedTuple):
    """Rows are joined only if they agree in the `columns`. The arrays have a value for each row."""

    seconds: float
    max_pause_seconds: float
    columns: Sequence[str]
    is_kept: np.ndarray
    tokens: np.ndarray
    most_tokens: np.ndarray


class Window(NamedTuple):
    """Some rows in order, with their times in their recording."""

    rows: np.ndarray
    starts: list[float]
    ends: list[float]
    # The rows of the window before it. There are none if other speech lies between.
    previous: np.ndarray


class JoinedSpans:
    """One table's windows. `is_drawn`, `seconds` and `tokens` have a value for each row.

    A row that is drawn stands for its window, and has the most that the window holds in any epoch.
    """

    def __init__(self, stored: Table) -> None:
        self._stored = stored
        numbers = {name: cells.to_numpy() for name, cells in stored.columns.items()}
        self.is_drawn = numbers["is drawn"].view(bool)
        self.seconds = numbers["seconds"]
        self.tokens = numbers["tokens"]
        self._places = numbers["place"]
        # These are in the order in which the rows are spoken.
        self._rows, self._starts, self._ends = (numbers[name] for name in ("row", "from", "to"))
        self._cuts = numbers["cuts"]
        self._follows = numbers["follows"]

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedSpans, (self._stored,)

    def digest(self) -> str:
        return checksum(self._rows) + checksum(self._cuts)

    def window(self, index: int, draw: Draw, first_row: int) -> Window:
        """`first_row` is the number that the table's first row has in its corpus."""
        bit = 1 << (draw.epoch % CUT_SETS if draw.is_training else 0)
        place = int(self._places[index])
        first = self._first_at(place, bit)
        stop = place + 1
        while stop < len(self._cuts) and not self._cuts.item(stop) & bit:
            stop += 1
        before = self._first_at(first - 1, bit) if self._follows[first] else first
        own = slice(first, stop)
        times = self._starts[own].tolist(), self._ends[own].tolist()
        return Window(first_row + self._rows[own], *times, first_row + self._rows[before:first])

    def _first_at(self, place: int, bit: int) -> int:
        while not self._cuts.item(place) & bit:
            place -= 1
        return place


def joined_spans(reader: SpeechTables, table: Table, rules: JoinRules) -> JoinedSpans:
    # Any manifest of the run may know of speech between two of this one's rows.
    tables = [table, *(one.table for one in reader.readable(ROLES[:3]))]
    wholes = [one.selected_from or one for one in tables]
    manifests = {repr([one.version, reader.locator(one).folders]): one for one in reversed(wholes)}
    others = [one for one in manifests.values() if one is not wholes[0] and _may_have_spans(one)]

    def read() -> Reading:
        return _Joining(reader, table, others, rules).columns(), Facts()

    lengths = [checksum(reader.declared_lengths(one, skips=True).counts, "<f8") for one in (wholes[0], *others)]
    options = [checksum(value) if isinstance(value, np.ndarray) else value for value in rules]
    key = ["joined spans", _VERSION, table.version, sorted(manifests), lengths, options, reader.config.seed]
    return JoinedSpans(cached_table(reader.config.cache, table.name, table.manifest, read, key, [], is_derived=True))


def _may_have_spans(table: Table) -> bool:
    return table.has_audio and any(map(table.has, ("start", "first_sample", "last_sample")))


class _Joining:
    def __init__(self, reader: SpeechTables, table: Table, others: list[Table], rules: JoinRules) -> None:
        self._table = table
        self._rules = rules
        self._seed = reader.config.seed
        whole = table.selected_from or table
        every, lines = on_lines([reader.side(one) for one in (whole, *others)])
        is_span = ~every.is_whole_file
        self._speech = Intervals.of(lines[is_span], every.starts[is_span], every.ends[is_span])
        spans = Spans(*(values[: len(whole)] for values in every))
        lines = lines[: len(whole)]
        own = table.columns[MANIFEST_ROW].to_numpy() if table.selected_from else slice(None)
        self._spans = Spans(*(values[own] for values in spans))
        self._in_files = Intervals.of(lines[own], self._spans.starts, self._spans.ends)
        is_left_out = ~spans.is_whole_file
        is_left_out[own] &= ~rules.is_kept
        self._left_out = Intervals.of(lines[is_left_out], spans.starts[is_left_out], spans.ends[is_left_out])

    def columns(self) -> dict[str, Any]:
        rules = self._rules
        order, segments = self._in_order()
        follows, is_break = self._links(order, segments)
        limits = Limits(self._length, rules.tokens[order], rules.most_tokens[order], _TOLERANCE)
        cuts = np.full(len(self._table), EVERY_SET, np.uint16)
        is_drawn = np.ones(len(self._table), bool)
        if len(order):
            cuts[: len(order)], is_drawn[: len(order)] = cuts_between(segments, is_break, limits, self._seed)

        # All other rows are windows of their own.
        is_alone = np.ones(len(self._table), bool)
        is_alone[order] = False
        rows = np.concatenate([order, np.flatnonzero(is_alone)])
        places = np.empty_like(rows)
        places[rows] = np.arange(len(rows))
        starts = self._spans.starts[rows]
        ends = self._spans.ends[rows]
        seconds = self._spans.seconds[rows]
        tokens = rules.tokens[rows].astype(np.int64)
        seconds[is_drawn], tokens[is_drawn] = _most_held(cuts, starts, ends, tokens)
        seconds[: len(order)] = seconds[: len(order)].clip(max=rules.seconds)
        spoken = {"row": rows, "from": starts, "to": ends, "cuts": cuts}
        spoken["follows"] = np.pad(follows, (0, len(rows) - len(order))).view(np.uint8)
        by_row = {"is drawn": is_drawn.view(np.uint8), "seconds": seconds, "tokens": tokens}
        return spoken | {"place": places} | {name: values[places] for name, values in by_row.items()}

    @property
    def _length(self) -> int:
        return int(self._rules.seconds * STEPS_PER_SECOND + 1e-6)

    def _in_order(self) -> tuple[np.ndarray, Intervals]:
        """Returns the rows that may be joined, and their times. Only rows on one line may share a window."""
        lines = self._spans.recordings
        for name in filter(None, map(self._table.column_for, ("channel", *self._rules.columns))):
            lines = combined(lines, codes_of(self._table.cells(name)))
        every = Intervals.of(lines, self._spans.starts, self._spans.ends)
        rows = np.flatnonzero(self._may_join() & (every.ends - every.starts <= self._length))
        order = rows[every.take(rows).order()]
        order = order[~self._are_said_twice(order, every.take(order))]
        return order, every.take(order)

    def _may_join(self) -> np.ndarray:
        table, spans, rules = self._table, self._spans, self._rules
        may_join = rules.is_kept & ~spans.is_whole_file & ~spans.is_padded & (spans.seconds > 0)
        may_join &= rules.tokens <= rules.most_tokens
        # An empty text may stand for speech that nobody wrote down.
        may_join &= pc.not_equal(table.columns["text"], "").to_numpy(False)
        for name in table.problem_columns(needs_text=True):
            may_join &= pc.equal(table.columns[name], "").to_numpy(False)
        if not len(self._left_out.starts):
            return may_join
        # A row that is left out adds no speech if a kept one has just its span, as a second translation does.
        kept = self._in_files.take(np.flatnonzero(rules.is_kept))
        unheard = self._left_out.take(np.flatnonzero(~np.isin(_hashes(self._left_out), _hashes(kept))))
        inner = Intervals(self._in_files.starts + _LOOSE // 2, self._in_files.ends - _LOOSE // 2)
        return may_join & (unheard.count_overlapping(inner) <= 0)

    def _are_said_twice(self, order: np.ndarray, segments: Intervals) -> np.ndarray:
        """Marks the rows that share most of their time with another, unless they name different speakers."""
        latest = np.maximum.accumulate(segments.ends)
        later = 1 + np.flatnonzero(latest[:-1] - segments.starts[1:] > _LOOSE)
        earlier = np.searchsorted(latest, latest[later - 1])
        lengths = segments.ends - segments.starts
        shared = np.minimum(segments.ends[earlier], segments.ends[later]) - segments.starts[later]
        first, second = (np.array(self._table.texts("speaker", order[some])) for some in (earlier, later))
        are_two_voices = (first != second) & (first != "") & (second != "")
        is_twice = (2 * shared > np.minimum(lengths[earlier], lengths[later])) & ~are_two_voices
        marks = np.zeros(len(order), bool)
        marks[earlier[is_twice]] = marks[later[is_twice]] = True
        return marks

    def _links(self, order: np.ndarray, segments: Intervals) -> tuple[np.ndarray, np.ndarray]:
        """Returns whether each row follows the one before with no other speech between, and whether it starts anew."""
        pauses = segments.starts - np.append(0, np.maximum.accumulate(segments.ends)[:-1])
        stops = self._in_files.starts[order]
        between = Intervals(stops - pauses + _TOLERANCE, stops - _TOLERANCE)
        is_clear = (pauses <= 2 * _TOLERANCE) | (self._speech.count_overlapping(between) == 0)
        follows = is_clear & segments.are_on_line_of_previous()
        return follows, ~follows | (pauses > self._rules.max_pause_seconds * STEPS_PER_SECOND)


def _most_held(
    cuts: np.ndarray, starts: np.ndarray, ends: np.ndarray, tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the most seconds and the most tokens that each window has in any set of cuts."""

    def held(number: int) -> np.ndarray:
        firsts = np.flatnonzero(cuts & (1 << number))
        return np.stack([np.maximum.reduceat(ends, firsts) - starts[firsts], np.add.reduceat(tokens, firsts)])

    most = functools.reduce(np.maximum, map(held, range(CUT_SETS)))
    return most[0].round(9), most[1]


def _hashes(intervals: Intervals) -> np.ndarray:
    # The product overflows on purpose.
    return intervals.starts * 0x2545F4914F6CDD1D + intervals.ends
