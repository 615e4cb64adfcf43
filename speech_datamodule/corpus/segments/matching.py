"""Finds the recording that each line of annotation files names, and gives its segments to the rows of that."""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.options import suggestion
from speech_datamodule.corpus.segments.files import Annotations
from speech_datamodule.corpus.segments.timeline import OVERSHOOT_SECONDS, on_own_channels, placed_in_rows
from speech_datamodule.corpus.spans import Spans, codes_of, combined, firsts_of
from speech_datamodule.plan.intervals import Intervals
from speech_datamodule.table.facts import SPEED
from speech_datamodule.table.segment_cells import SCHEMA
from speech_datamodule.table.strings import unsigned
from speech_datamodule.table.table import Table

RECORDING_COLUMNS = ("recording_id", "recording")
_UNKNOWN, _AMBIGUOUS = -1, -2
_MOST_SUGGESTED = 1000
_MONO_LABELS = {"", "0", "1", "A"}


class Matched(NamedTuple):
    segments: pa.Table
    # Whether the files say anything about each row's recording.
    is_known: np.ndarray


class _Names(NamedTuple):
    """What files may call some lines of time. The recordings are numbered first, and then the rows."""

    names: pa.Array
    lines: np.ndarray


def recording_names(table: Table, rows: np.ndarray) -> pa.Array:
    """Returns what the manifest calls those rows' recordings, or else their files' names without the suffix."""
    stems = _stems(table.columns["audio"].take(rows))
    column = next(filter(None, map(table.column_for, RECORDING_COLUMNS)), None)
    if column is None:
        return stems
    named = table.cells(column).take(rows).cast(pa.large_string())
    if not table.is_text(column):
        named = pc.replace_substring_regex(named, r'^"(.*)"$|^null$|^[\[{].*', r"\1")
    return pc.if_else(pc.equal(named, ""), stems, named)


def matched(found: Annotations, table: Table, spans: Spans, file_seconds: np.ndarray, ignores_unknown: bool) -> Matched:
    """`file_seconds` is the length of each recording, or 0 if that cannot be read."""
    count = len(file_seconds)
    lines, of_empty_files = _lines_of(found, table, spans, ignores_unknown)
    channels = _channels(found)
    ends = _checked_ends(found, lines, table, spans, file_seconds)
    columns = [lines, found.lines["start"], ends, found.lines["speaker"], found.lines["text"], channels]
    # The lines that are ignored are negative, so no row is on them.
    segments = pa.table(columns, SCHEMA)

    own_lines = count + np.arange(len(table))
    in_files = Intervals.of(spans.recordings, spans.starts, spans.starts + spans.most_seconds)
    placed = placed_in_rows(segments, in_files, spans.starts, table)
    if (lines >= count).any():
        zeros = np.zeros(len(table))
        in_rows = placed_in_rows(segments, Intervals.of(own_lines, zeros, spans.most_seconds), zeros, table)
        placed = pa.concat_tables([placed, in_rows]).sort_by([("row", "ascending"), ("start", "ascending")])
    is_named = np.zeros(count + len(table), bool)
    for some in (lines, of_empty_files):
        is_named[some[some >= 0]] = True
    return Matched(on_own_channels(placed, table), is_named[spans.recordings] | is_named[own_lines])


def _checked_ends(
    found: Annotations, lines: np.ndarray, table: Table, spans: Spans, file_seconds: np.ndarray
) -> np.ndarray:
    """Returns the segments' ends, cut to fit their audio."""
    limits = np.concatenate([file_seconds, spans.seconds, [0]])
    limits = np.where(limits > 0, limits, np.inf)[lines]
    starts, ends = (found.lines[name].to_numpy() for name in ("start", "end"))
    is_outside = (ends > limits + OVERSHOOT_SECONDS) | (starts > limits)
    if is_outside.any():
        place = int(is_outside.argmax())
        line = int(lines[place])
        row = line - len(file_seconds) if line >= len(file_seconds) else int(np.argmax(spans.recordings == line))
        raise found.error(
            place,
            f"it runs from {starts[place]:g} to {ends[place]:g} s, but its audio ends at {limits[place]:g} s "
            f"({table.describe(row)}). Fix its times, or check that it was made for this audio.",
        )
    return np.minimum(ends, limits)


def _lines_of(found: Annotations, table: Table, spans: Spans, ignores_unknown: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the line of time that each segment is on, and those of the files that have no segment."""
    written = pc.dictionary_encode(found.lines["recording"]).combine_chunks()
    groups = combined(found.numbers, written.indices.to_numpy())
    places = firsts_of(groups)
    empty = np.setdiff1d(np.arange(len(found.files)), found.numbers[places])
    numbers = np.concatenate([found.numbers[places], empty])
    files = [found.files[number] for number in numbers]
    given = [*written.take(places).to_pylist(), *[""] * len(empty)]
    names = pa.array([name or file.stem for name, file in zip(given, files, strict=True)], pa.large_string())

    # Folders of annotations may mirror those of the audio.
    paths = pa.array([name or file.stem_in_folder for name, file in zip(given, files, strict=True)], pa.large_string())
    lines = np.full(len(names), _UNKNOWN)
    for written_names in (paths, names):
        for known in _names_in(table, spans):
            unknown = np.flatnonzero(lines == _UNKNOWN)
            if not len(unknown):
                break
            lines[unknown] = _looked_up(written_names.take(unknown), known)
    # A file that is about one recording is about the one that it is beside, whatever it calls that.
    beside = np.array([file.beside for file in files], np.int64)
    is_beside = (beside >= 0) & (np.bincount(numbers)[numbers] == 1)
    lines[is_beside] = spans.recordings[beside[is_beside]]
    if given == [""] and len(places) and lines[0] == _UNKNOWN and spans.recordings.max() == 0:
        lines[0] = 0

    for group in np.flatnonzero(lines[: len(places)] < 0).tolist():
        name = names[group].as_py()
        if lines[group] == _AMBIGUOUS:
            raise found.error(
                int(places[group]),
                f"{name!r} could be several recordings of {table.manifest}. Name it by its row's id, or put each "
                "recording's file beside it and give their suffix as the segments.",
            )
        if not ignores_unknown:
            rows = firsts_of(spans.recordings)[:_MOST_SUGGESTED]
            some = table.texts("id", rows) if spans.is_whole_file.all() else recording_names(table, rows).to_pylist()
            hint = suggestion(name, some)
            if not given[group] and "." in name:
                suffix = f".{name.partition('.')[2]}{posixpath.splitext(files[group].name)[1]}"
                hint = f"For files beside the audio, give their whole suffix: segments={suffix!r}. "
            raise found.error(
                int(places[group]),
                f"{table.manifest} has no recording {name!r}. {hint}Use a row's id or its file's "
                f"name without the suffix, such as {some[0]!r}. If the segments cover other splits too, use "
                "segments={'path': ..., 'on_unknown': 'ignore'}.",
            )
    return lines[groups], lines[len(places) :]


def _names_in(table: Table, spans: Spans) -> Iterator[_Names]:
    """Yields each kind of name, with the surest first."""
    firsts = firsts_of(spans.recordings)
    recordings = np.arange(len(firsts))
    if any(map(table.column_for, RECORDING_COLUMNS)):
        yield _Names(recording_names(table, firsts), recordings)
    ids = table.columns["id"]
    yield _Names(ids.filter(spans.is_whole_file), spans.recordings[spans.is_whole_file])
    # A file's times do not hold for a copy at another speed.
    is_as_recorded = ~(abs(table.numbers(SPEED, firsts) - 1) > 1e-9)
    audio = unsigned(table.columns["audio"].take(firsts[is_as_recorded]))
    for names in (_stems(audio), pc.replace_substring_regex(audio, "^.*/", ""), _without_suffix(audio)):
        yield _Names(names, recordings[is_as_recorded])
    # A pack has the names of plain audio only in its ids.
    whole_ids = ids.filter(spans.is_whole_file)
    for names in (_without_suffix(whole_ids), _stems(whole_ids)):
        yield _Names(names, spans.recordings[spans.is_whole_file])
    # Kaldi's aligners count from the start of each utterance.
    yield _Names(ids, len(firsts) + np.arange(len(table)))


def _looked_up(names: pa.Array, known: _Names) -> np.ndarray:
    # macOS stores the accents of a file's name apart from their letters.
    names, cells = (_decomposed(pa.chunked_array(some).combine_chunks()) for some in (names, known.names))
    is_wanted = pc.is_in(cells, names)
    cells = cells.filter(is_wanted)
    lines = known.lines[is_wanted.to_numpy(False)]
    codes = codes_of(cells)
    firsts = firsts_of(codes)
    of_name = lines[firsts]
    of_name[codes[lines != of_name[codes]]] = _AMBIGUOUS
    return np.append(of_name, _UNKNOWN)[pc.index_in(names, cells.take(firsts)).fill_null(-1).to_numpy()]


def _decomposed(names: pa.Array) -> pa.Array:
    return pc.utf8_normalize(names, "NFD")


def _stems(locations: pa.Array) -> pa.Array:
    return _without_suffix(pc.replace_substring_regex(unsigned(locations), "^.*/", ""))


def _without_suffix(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(names, r"\.\w+$", "")


def _channels(found: Annotations) -> np.ndarray:
    """Files write 1 or A for a mono recording too, so a channel counts only if some recording has another."""
    written = pc.dictionary_encode(found.lines["channel"]).combine_chunks()
    labels = written.dictionary.to_pylist()
    if len(labels) == 1 and labels[0] in _MONO_LABELS:
        return np.full(len(written), -1)
    if set(labels) <= _MONO_LABELS:
        recordings = combined(found.numbers, codes_of(found.lines["recording"]))
        if combined(recordings, written.indices.to_numpy()).max(initial=0) == recordings.max(initial=0):
            return np.full(len(written), -1)
    numbers = []
    for label in labels:
        if label.isdecimal() and len(label) < 5:
            numbers.append(int(label) - ("0" not in labels))
        elif len(label) == 1 and "A" <= label.upper() <= "Z":
            numbers.append(ord(label.upper()) - ord("A"))
        elif not label:
            numbers.append(-1)
        else:
            place = pc.index(found.lines["channel"], label).as_py()
            raise found.error(place, f"its channel is {label!r}. Write 1, 2 and so on, or A, B and so on.")
    return np.array(numbers, np.int64)[written.indices.to_numpy()]
