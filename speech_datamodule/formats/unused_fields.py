"""Refuses a table with a field that would change its rows, and that is neither used nor ignored."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.catalogue import FORMATS
from speech_datamodule.formats.guessing import SPAN_NAMES, has_other_unit, ignoring, override
from speech_datamodule.formats.mapping import origins, unused_columns
from speech_datamodule.formats.parsers.cells import (
    CHANNEL_LETTERS,
    NUMBER,
    ROUNDING_SECONDS,
)
from speech_datamodule.formats.parsers.records import leaves, problem_of
from speech_datamodule.storage.locations import Locator, parse_location
from speech_datamodule.storage.sources import Matrix, Sound
from speech_datamodule.table.blocks import Column, blocks, first_where
from speech_datamodule.table.facts import TEXT_PROBLEM
from speech_datamodule.table.table import Table
from speech_datamodule.util.errors import ManifestError, RowError
from speech_datamodule.util.reporting import name_some

# A field of such a name may hold a start and an end as a pair.
_PAIR_NAME = r"(time_?)?(stamps?|span|range|interval|times?|bounds)|segment"
# Any number but 0, or a time on a clock. A date is neither.
_TIME = r'^[\s"]*[\d.,:]*[1-9][\d.,:]*([eE][-+]?\d+)?\s*(m?s)?[\s"]*$'
_ZERO = r'^[\s"]*0[.0]*[\s"]*$'
# The name of a radio station is not one of these.
_CHANNEL = r'(?i)^[\s"]*(\d{1,2}(\.0)?|[ablr]|left|right|\[[\d, ]+\])[\s"]*$'
_SOMETHING = r'[^\s"\[\]{}]'
# Other loaders apply these, and we cannot. Each has what the rows are without it.
_UNSUPPORTED = {
    "vad": "the audio with its pauses",
    # Kaldi's recipes for speakers drop the pauses, and those for recognition keep them.
    "vad.scp": "the frames of pauses too, which Kaldi's select-voiced-frames drops",
    **dict.fromkeys(("spk2warp", "utt2warp"), "features with no warping for the vocal tract"),
    "wav_opts": "whole files",
    "text_filepath": "no text from those files",
    "token_labels": "the tokenizer's own tokens",
}
_MOST_FIELDS_PAIRED = 20


class _Field(NamedTuple):
    """A field that may be meant as one of our columns. `row` is one whose audio it would change."""

    ours: str
    field: str
    column: str
    row: int | None
    # Where the value is inside the field's cell, if that is a list or an object.
    key: str = ""

    @property
    def name(self) -> str:
        return f"{self.field}.{self.key}" if self.key else self.field

    def value(self, table: Table, row: int) -> Any:
        cell = table.value(self.column, row)
        return leaves({self.field: cell}).get(self.name) if self.key else cell


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.and_(pc.match_substring_regex(cells, pattern), pc.not_equal(cells, "null"))


def _first_match(cells: Column, pattern: str) -> int | None:
    return first_where(cells, lambda some: _matches(some.cast(pa.large_string()), pattern))


def require_fields_used(table: Table, options: Manifest, locator: Locator) -> None:
    if table.facts.rows_are in ("packed", "text") or FORMATS[table.facts.format].is_closed or not table.has_audio:
        return
    unused = unused_columns(table, options)
    _refuse_unsupported(table, options, unused)
    _refuse_parts(table, options, list(_by_name(table, unused)), locator)
    if not table.has("start") and not table.has("first_sample"):
        for field, column in unused.items():
            _refuse_parts(table, options, _inside(table, field, column), locator)
        _refuse_parts(table, options, _by_shape(table, unused, locator), locator)


def _refuse_unsupported(table: Table, options: Manifest, unused: Mapping[str, str]) -> None:
    places = dict.fromkeys(set(table.facts.unapplied_files) - set(options.ignore), str(table.manifest))
    for field in _UNSUPPORTED.keys() & unused.keys():
        if (row := _first_match(table.cells(unused[field]), _SOMETHING)) is not None:
            places[field] = table.describe(row)
    # NeMo reads that file only for a row that has no text.
    if next(origins(table, "text"), None) == "text" and not table.has(TEXT_PROBLEM):
        places.pop("text_filepath", None)
    if places:
        name = min(places)
        raise ManifestError(
            f"{places[name]}: its {name!r} cannot be applied, so you would get {_UNSUPPORTED[name]}. "
            f"Apply it to your data first, or do without it: {ignoring(options, [name])}"
        )


def _refuse_parts(table: Table, options: Manifest, found: Sequence[_Field], locator: Locator) -> None:
    # A start of 0 says nothing, but it belongs to the end that is beside it.
    rows = [field.row for field in found if field.row is not None]
    if not rows:
        return
    names = [field.name for field in found]
    meant = {field.ours: field for field in found}
    if set(names) == {"onset", "offset"}:
        meant = {"start": found[names.index("onset")], "end": found[names.index("offset")]}
    # One clip does not show that all rows are clips. A row that shares its file with another is likely a span.
    for row in dict.fromkeys([rows[0], 0, *_two_rows_of_one_file(table)]):
        trial = _Trial(table, row, meant.values(), locator)
        if "channel" in meant or trial.chooses_a_part(is_further=row != rows[0] or bool(found[0].key)):
            break
    else:
        return
    remedy = override({ours: field.name for ours, field in meant.items()})
    if trial.has_whole_duration():
        del trial.record["duration"]
        remedy += f" {ignoring(options, origins(table, 'duration'))}"
    problem = trial.problem()
    if len(meant) < len(found):
        problem = "several of them have the same meaning. Map those that you want, in data.manifest.columns"
    if any(map(has_other_unit, names)):
        problem = "times must be in seconds. Convert them"
    advice = f"They cannot be used as they are, since {problem}." if problem else f"To use them, add: {remedy}"
    raise ManifestError(
        f"{table.describe(row)}: the field(s) {name_some(names)} may choose a part of its audio, but are not used. "
        f"{advice}\nIf the audio is right without them, add: {ignoring(options, dict.fromkeys(f.field for f in found))}"
    )


def _two_rows_of_one_file(table: Table) -> list[int]:
    audio = next(iter(blocks(table.columns["audio"]))).cast(pa.large_string())
    counts = pc.value_counts(audio)
    values = counts.field("values")
    shared = values.filter(pc.and_(pc.greater(counts.field("counts"), 1), pc.not_equal(values, "")))
    return pc.indices_nonzero(pc.is_in(audio, shared[:1])).to_pylist()[:2]


def _inside(table: Table, field: str, column: str) -> list[_Field]:
    """Finds a start and a stop inside one field, as in `"segment": {"start": 1, "end": 2}` or `"span": [1, 2]`."""
    cell, last = table.value(column, 0), len(table) - 1
    if isinstance(cell, list) and len(cell) == 2 and re.fullmatch(_PAIR_NAME, field):
        return [_Field("start", field, column, last, "0"), _Field("end", field, column, last, "1")]
    times = {}
    for key, value in cell.items() if isinstance(cell, dict) else ():
        for ours in ("start", "end", "duration"):
            if isinstance(value, int | float) and re.fullmatch(SPAN_NAMES[ours], key.lower()):
                times[ours] = _Field(ours, field, column, last, key)
    return list(times.values()) if "start" in times and len(times) > 1 else []


def _by_shape(table: Table, unused: Mapping[str, str], locator: Locator) -> list[_Field]:
    """Finds two fields of any name that give two rows of one file a span each, one after the other."""
    rows = _two_rows_of_one_file(table) if len(unused) > 1 else []
    numbers = {field: [_number(table.value(column, row)) for row in rows] for field, column in unused.items()}
    varying = [field for field in numbers if len(set(numbers[field])) == 2]
    for start, end in itertools.permutations(varying[:_MOST_FIELDS_PAIRED], 2):
        earlier, later = sorted(zip(numbers[start], numbers[end], rows, strict=True))
        pair = [_Field("start", start, unused[start], later[2]), _Field("end", end, unused[end], later[2])]
        if earlier[0] < earlier[1] <= later[0] < later[1] and not _Trial(table, later[2], pair, locator).problem():
            return pair
    return []


class _Trial:
    """One row, read as if it had those cells under our names. Only its file's header is read."""

    def __init__(self, table: Table, row: int, mapped: Iterable[_Field], locator: Locator) -> None:
        cells = {ours: table.value(ours, row) for ours in ("audio", "start", "duration")}
        cells |= {field.ours: field.value(table, row) for field in mapped}
        self.record = {ours: None if str(cell) in ("", "nan") else cell for ours, cell in cells.items()}
        self._start = _number(self.record["start"])
        self._end = _number(self.record.get("end")) or self._start + _number(self.record["duration"])
        self._seconds, self._channels, self._failure = 0.0, 0, ""
        try:
            locator.read(cells["audio"], self._measure, partly=True)
        except RowError as error:
            self._failure = f"its audio cannot be read: {str(error).rstrip('.')}"

    def _measure(self, source: Sound | Matrix) -> None:
        if isinstance(source, Sound):
            self._seconds = source.stated_count() / source.sample_rate
            self._channels = source.channel_count
        else:
            self._failure = "its audio is stored features"

    def chooses_a_part(self, *, is_further: bool) -> bool:
        """A row after the first that is tried says nothing if it has no times, no readable file, or its whole file."""
        if is_further and (self._failure or not (self._start or self._end)):
            return False
        return not self._is_clip(may_start_file=is_further)

    def _is_clip(self, *, may_start_file: bool) -> bool:
        """Whether the file is already cut, so that its times only say where it came from."""
        is_member = parse_location(self.record["audio"] or "")[2] is not None
        # Shards hold clips, whatever unit their times have, unless the span can be cut from its member.
        if is_member and self.problem():
            return True
        is_whole = not self._failure and self._is_whole_length(self._end - self._start)
        return is_whole and (is_member or self._is_past_end() or (may_start_file and not self._start))

    def has_whole_duration(self) -> bool:
        """Whether the row has an end, and a duration that is its whole file's."""
        duration = _number(self.record["duration"])
        is_span = abs(self._end - self._start - duration) <= ROUNDING_SECONDS
        return bool(duration) and not is_span and self._is_whole_length(duration)

    def problem(self) -> str | None:
        if problem := problem_of(self.record) or self._failure:
            return problem
        channel = str(self.record.get("channel"))
        if _number(CHANNEL_LETTERS.get(channel, channel)) >= self._channels:
            return f"its file has {self._channels} channel(s), which count from 0"
        if self._is_past_end():
            return f"its file is only {self._seconds:g} s long, and times must be in seconds"
        return None

    def _is_whole_length(self, seconds: float) -> bool:
        return abs(seconds - self._seconds) <= ROUNDING_SECONDS

    def _is_past_end(self) -> bool:
        return max(self._start, self._end) > self._seconds + ROUNDING_SECONDS


def _by_name(table: Table, unused: Mapping[str, str]) -> Iterator[_Field]:
    has_start = table.has("start") or table.has("first_sample")
    has_end = table.has("duration") or table.has("last_sample")
    named = [
        (ours, field)
        for ours, pattern in SPAN_NAMES.items()
        for field in unused
        if re.fullmatch(pattern, field.rpartition(".")[2])
    ]
    needs_start = not has_start and any(ours == "start" for ours, _ in named)
    is_open = {
        "start": not has_start,
        "end": not has_end or needs_start,
        "duration": not has_end and (has_start or needs_start),
        "channel": not table.has("channel"),
    }
    for ours, field in named:
        if not is_open[ours]:
            continue
        cells = table.cells(unused[field])
        if ours == "channel":
            row = _first_match(cells, _CHANNEL)
            if row is not None and 2 * _count(cells, _CHANNEL) >= _count(cells, _SOMETHING):
                yield _Field(ours, field, unused[field], row)
        elif _first_match(cells, _TIME) is not None:
            # With no start, these only repeat the length.
            is_length = has_end if ours == "end" else ours == "duration" and not has_start
            yield _Field(ours, field, unused[field], None if is_length else _latest(cells))
        elif _first_match(cells, _ZERO) is not None:
            yield _Field(ours, field, unused[field], None)


def _latest(cells: Column) -> int:
    """Returns the row with the latest time, which best shows whether the times fit the files."""
    row, latest, start = _first_match(cells, _TIME) or 0, 0.0, 0
    for block in blocks(cells):
        texts = block.cast(pa.large_string())
        times = pc.if_else(pc.match_substring_regex(texts, f"^{NUMBER}$"), texts, "0").cast(pa.float64()).to_numpy()
        if times.max() > latest:
            row, latest = start + int(times.argmax()), times.max()
        start += len(block)
    return row


def _count(cells: Column, pattern: str) -> int:
    return sum(_matches(some.cast(pa.large_string()), pattern).true_count for some in blocks(cells))


def _number(cell: object) -> float:
    with contextlib.suppress(ValueError):
        return float(str(cell))
    return 0
