"""Refuses a table with a field that would change its rows, and that is neither used nor ignored."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.errors import ManifestError, RowError
from speech_datamodule.manifests.blocks import Column, blocks, first_where
from speech_datamodule.manifests.cells import CHANNEL_LETTERS, NUMBER
from speech_datamodule.manifests.facts import TEXT_PROBLEM
from speech_datamodule.manifests.guessing import ignoring, override
from speech_datamodule.manifests.mapping import origins, unused_columns
from speech_datamodule.manifests.records import ROUNDING_SECONDS, problem_of
from speech_datamodule.manifests.table import Table
from speech_datamodule.reporting import name_some
from speech_datamodule.source import Manifest
from speech_datamodule.storage.locations import Locator, parse_location
from speech_datamodule.storage.sources import Matrix, Sound

_BEFORE = r"((seg|segment|utt|utterance|audio|clip|speech|time|ts|t)_?)?"
_AFTER = r"(_?(time|timestamp|ts))?(_?\(?(s|secs?|seconds|(?P<unit>ms|msec|millis|milliseconds|samples?|frames?))\)?)?"
# For each of our columns, the names of fields that may be meant as it.
_NAMES = {
    "start": rf"{_BEFORE}(start|begin|beg|onset|offset|from|tmin|xmin|stime){_AFTER}|first_sample|t0",
    "end": rf"{_BEFORE}(end|stop|finish|to|tmax|xmax|etime){_AFTER}|last_sample|t1",
    "duration": rf"{_BEFORE}(duration|dur){_AFTER}",
    "channel": r"(audio_)?(channel|chan)(_?(id|idx|index|selector))?",
}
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
    "wav_opts": "whole files",
    "text_filepath": "no text from those files",
    "token_labels": "the tokenizer's own tokens",
}
# Their readers apply every field that the format defines.
_CLOSED_FORMATS = ("lhotse", "paddlespeech")


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.and_(pc.match_substring_regex(cells, pattern), pc.not_equal(cells, "null"))


def _first_match(cells: Column, pattern: str) -> int | None:
    return first_where(cells, lambda some: _matches(some.cast(pa.large_string()), pattern))


def require_fields_used(table: Table, options: Manifest, locator: Locator) -> None:
    if table.facts.is_pack or table.facts.is_text_only or table.facts.format in _CLOSED_FORMATS:
        return
    # Kaldi's recipes for speakers drop the pauses, and those for recognition keep them.
    if table.facts.has_vad and "vad.scp" not in options.ignore:
        raise ManifestError(
            f"{table.manifest} has a vad.scp, which cannot be applied, so you would get the frames of its pauses too. "
            f"Drop them first with Kaldi's select-voiced-frames, or keep them: {ignoring(options, ['vad.scp'])}"
        )
    unused = unused_columns(table, options)
    _require_nested_times_used(table, options, unused, locator)
    # NeMo reads that file only for a row that has no text.
    if next(origins(table, "text"), None) == "text" and not table.has(TEXT_PROBLEM):
        unused.pop("text_filepath", None)
    for field, served in _UNSUPPORTED.items():
        if field in unused and (row := _first_match(table.columns[unused[field]], _SOMETHING)) is not None:
            raise ManifestError(
                f"{table.describe(row)}: its field {field!r} cannot be applied, so you would get {served}. "
                f"Apply it to your data first, or do without it: {ignoring(options, [field])}"
            )
    found = list(_times_and_channels(table, unused))
    # A start of 0 says nothing, but it belongs to the end that is beside it.
    rows = [row for _, _, row in found if row is not None]
    if not rows:
        return
    fields = [field for _, field, _ in found]
    mapping = {ours: field for ours, field, _ in found}
    if set(fields) == {"onset", "offset"}:
        mapping = {"start": "onset", "end": "offset"}
    columns = {ours: unused[field] for ours, field in mapping.items()}
    for row in _telling_rows(table, rows[0]):
        trial = _Trial(table, row, {ours: table.value(column, row) for ours, column in columns.items()}, locator)
        if "channel" in mapping or trial.chooses_a_part(is_further=row != rows[0]):
            break
    else:
        return
    remedy = override(mapping)
    if trial.has_whole_duration():
        del trial.record["duration"]
        remedy += f" {ignoring(options, origins(table, 'duration'))}"
    problem = trial.problem()
    if len(mapping) < len(found):
        problem = "several of them have the same meaning. Map those that you want, in data.manifest.columns"
    if any(map(_has_other_unit, fields)):
        problem = "times must be in seconds. Convert them"
    advice = f"They cannot be used as they are, since {problem}." if problem else f"To use them, add: {remedy}"
    raise ManifestError(
        f"{table.describe(row)}: the field(s) {name_some(fields)} may choose a part of its audio, but are not "
        f"used. {advice}\nIf the audio is right without them, add: {ignoring(options, fields)}"
    )


def _telling_rows(table: Table, latest: int) -> list[int]:
    """One clip does not show that all rows are clips. A row that shares its file with another is likely a span."""
    audio = next(iter(blocks(table.columns["audio"]))).cast(pa.large_string())
    counts = pc.value_counts(audio)
    shared = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    rows = [latest, 0]
    if len(shared):
        rows += pc.indices_nonzero(pc.equal(audio, shared[0])).to_pylist()[:2]
    return list(dict.fromkeys(rows))


def _require_nested_times_used(table: Table, options: Manifest, unused: Mapping[str, str], locator: Locator) -> None:
    """Looks for a start and an end inside a field, as in `"segment": {"start": 1, "end": 2}`."""
    if table.has("start") or table.has("first_sample"):
        return
    for field, column in unused.items():
        if not column.startswith("json:") or not _times_inside(field, table.value(column, 0)):
            continue
        for row in _telling_rows(table, len(table) - 1):
            times = _times_inside(field, table.value(column, row))
            trial = _Trial(table, row, {ours: value for ours, (_, value) in times.items()}, locator)
            if not times or not trial.chooses_a_part(is_further=True):
                continue
            advice = f"To use them, add: {override({ours: name for ours, (name, _) in times.items()})}"
            if problem := trial.problem():
                advice = f"They cannot be used as they are, since {problem}."
            raise ManifestError(
                f"{table.describe(row)}: the times in its field {field!r} may choose a part of its audio, but are not "
                f"used. {advice}\nIf the audio is right without them, add: {ignoring(options, [field])}"
            )


def _times_inside(field: str, cell: object) -> dict[str, tuple[str, float]]:
    """Returns the name to map and the value, by our column. It is empty unless the cell has a start and a stop."""
    inner: dict[str, object] = {}
    times = {}
    if isinstance(cell, list) and len(cell) == 2 and re.fullmatch(_PAIR_NAME, field):
        inner = {"0": cell[0], "1": cell[1]}
    elif isinstance(cell, dict):
        inner = cell
    for key, value in inner.items():
        name = {"0": "start", "1": "end"}[key] if isinstance(cell, list) else key.lower()
        for ours in ("start", "end", "duration"):
            if isinstance(value, int | float) and re.fullmatch(_NAMES[ours], name):
                times[ours] = (f"{field}.{key}", value)
    return times if "start" in times and len(times) > 1 else {}


class _Trial:
    """One row, read as if it had those cells under our names. Only its file's header is read."""

    def __init__(self, table: Table, row: int, mapped: Mapping[str, Any], locator: Locator) -> None:
        cells = {ours: table.value(ours, row) for ours in ("audio", "start", "duration")} | dict(mapped)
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


def _has_other_unit(field: str) -> bool:
    name = field.rpartition(".")[2]
    matches = (re.fullmatch(pattern, name) for pattern in _NAMES.values())
    return name.endswith("_sample") or any(match and match.groupdict().get("unit") for match in matches)


def _times_and_channels(table: Table, unused: Mapping[str, str]) -> Iterator[tuple[str, str, int | None]]:
    """Yields our name for each such field, its own, and a row whose audio it would change."""
    has_start = table.has("start") or table.has("first_sample")
    has_end = table.has("duration") or table.has("last_sample")
    named = [
        (ours, field)
        for ours, pattern in _NAMES.items()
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
        cells = table.columns[unused[field]]
        if ours == "channel":
            row = _first_match(cells, _CHANNEL)
            if row is not None and 2 * _count(cells, _CHANNEL) >= _count(cells, _SOMETHING):
                yield ours, field, row
        elif _first_match(cells, _TIME) is not None:
            # With no start, these only repeat the length.
            is_length = has_end if ours == "end" else ours == "duration" and not has_start
            yield ours, field, None if is_length else _latest(cells)
        elif _first_match(cells, _ZERO) is not None:
            yield ours, field, None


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
