"""Finds each row's declared length: from its manifest, or from its file's header if the manifest has none."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from speech_datamodule.corpus.derived import ROWS_PER_TASK, DerivedColumn, Rows, on_threads
from speech_datamodule.corpus.from_files import files_key
from speech_datamodule.features.contracts import Extractor, Waveform
from speech_datamodule.storage.known_files import Watch, packed, recording
from speech_datamodule.storage.locations import Locator, is_named_as_sound
from speech_datamodule.storage.sources import Header, header_of
from speech_datamodule.table.clip_columns import known_headers
from speech_datamodule.table.facts import PROBLEM, WINDOW_START
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, despite_deletion, discard
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.job import Job, rows_per_piece
from speech_datamodule.util.reporting import progress

FramesUnit = Literal["auto", "frames", "samples"]

FRAME_SECONDS = 0.01
_ROWS_PROBED, _MOST_ROWS_TRIED = 5, 64
# Every rank works out all the lengths, so its temporary arrays must stay small.
_ROWS_AT_ONCE = 1 << 16
_HEADER_FIELDS = 3


class Lengths(NamedTuple):
    """Row k lasts `counts[k] * unit` seconds."""

    counts: np.ndarray
    unit: float


def step_seconds(extractor: Extractor | Waveform) -> float:
    return 1 / extractor.sample_rate if isinstance(extractor, Waveform) else extractor.frame_shift_ms / 1000


def frame_seconds(extractor: Extractor | Waveform, table: Table | None = None) -> float:
    """Returns the seconds in one stored frame, as the table's manifest states it or else as the settings do."""
    usual = FRAME_SECONDS if isinstance(extractor, Waveform) else step_seconds(extractor)
    stated = None if table is None else table.facts.frame_seconds
    # Kaldi writes 12.5 ms as 0.012.
    return usual if stated is None or math.isclose(stated * 1000, int(usual * 1000)) else stated


def read_header(table: Table, locator: Locator, index: int) -> Header:
    location = table.value("audio", index)
    if known := locator.known_clip(location):
        return known.header
    try:
        return locator.read(location, header_of, partly=True)
    except RowError as error:
        raise RowError(f"{table.describe(index)}: {error}") from error


def probe_rows(table: Table, locator: Locator, cache: Cache) -> dict[int, Header]:
    """Returns the headers of a few rows, spread over the table."""

    rows: np.ndarray | range = range(len(table))
    if table.facts.lacks_audio and table.has_audio:
        rows = np.flatnonzero(~table.without_audio())
    spread = np.unique([rows[place] for place in np.linspace(0, len(rows) - 1, _MOST_ROWS_TRIED).astype(int)])
    order = spread[np.argsort(np.arange(len(spread)) * 13 % len(spread), kind="stable")]
    failures: list[RowError] = []

    def probe(path: Path) -> None:
        found = []
        for index in order.tolist():
            try:
                found.append([index, *read_header(table, locator, index)])
            except RowError as error:
                failures.append(error)
            if len(found) == _ROWS_PROBED:
                break
        if not found:
            raise RowError(f"{failures[0]} None of the {len(failures)} row(s) tried could be opened.")
        path.write_text(json.dumps(found))

    def load() -> dict[int, Header]:
        path = cache.file("probe", files_key(table, locator, order[:_ROWS_PROBED]), ".json", probe)
        locator.known.samples.add(path)
        if failures:
            discard(path)
        return {index: Header(*fields) for index, *fields in json.loads(path.read_text())}

    return despite_deletion(load)


def declared_lengths(
    table: Table, locator: Locator, cache: Cache, extractor: Extractor | Waveform, unit: FramesUnit, *, skips: bool
) -> Lengths:
    if table.has(WINDOW_START):
        return Lengths(table.columns["duration"].to_numpy(), 1.0)
    if _has_only_counts(table):
        unit = "frames" if table.facts.counts_frames else unit
        counts = table.columns["n_frames"].to_numpy()
        counts = counts.clip(0) if table.has(PROBLEM) else counts
        return Lengths(counts, _seconds_per_count(table, locator, cache, extractor, unit))
    seconds, firsts, lasts = _stated_spans(table)
    unknown = np.flatnonzero(np.isnan(seconds))
    if len(unknown) == 0:
        return Lengths(seconds, 1.0)
    headers, watch = _load_headers(_headers(table, locator, cache, unknown, skips=skips))
    locator.known.add(watch)
    locator.known.unread_rows[table.cached.name] = unknown[~headers.any(axis=1)]
    step = frame_seconds(extractor, table)
    if len(unknown) == len(table) and not headers[:, 2].any():
        return Lengths((headers[:, 0] - firsts).clip(0), step)
    seconds = seconds.copy()
    for first in range(0, len(unknown), _ROWS_AT_ONCE):
        rows, (counts, _, rates) = unknown[first : first + _ROWS_AT_ONCE], headers[first : first + _ROWS_AT_ONCE].T
        # A span that has no end runs to the end of its file.
        counts = (np.where((lasts[rows] > firsts[rows]) & (rates > 0), lasts[rows], counts) - firsts[rows]).clip(0)
        seconds[rows] = np.where(rates > 0, counts / np.maximum(rates, 1), counts * step)
        if table.has("start"):
            starts = table.columns["start"].take(rows).to_numpy()
            seconds[rows] = np.maximum(seconds[rows] - np.nan_to_num(starts), 0)
    return Lengths(seconds, 1.0)


def read_lengths_together(table: Table, locator: Locator, cache: Cache, job: Job, *, skips: bool) -> None:
    """Puts the headers that `declared_lengths` will need in the cache of every rank."""
    if table.has(WINDOW_START) or _has_only_counts(table) or table.facts.is_text_only or table.facts.are_records:
        return
    if len(unknown := np.flatnonzero(np.isnan(_stated_spans(table)[0]))):
        _headers(table, locator, cache, unknown, skips=skips).fill_together(job)


def _has_only_counts(table: Table) -> bool:
    return table.has("n_frames") and table.has_audio and not table.has("duration")


def _stated_spans(table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each row's seconds (NaN where its header must be read), first sample and last sample."""
    seconds = table.columns["duration"].to_numpy() if table.has("duration") else np.broadcast_to(np.nan, len(table))
    firsts, lasts = (
        table.columns[name].to_numpy().clip(0) if table.has(name) else np.broadcast_to(np.int64(0), len(table))
        for name in ("first_sample", "last_sample")
    )
    # A span in samples has no length in seconds until its file's rate is known.
    if firsts.any() or lasts.any():
        seconds = np.where((firsts > 0) | (lasts > 0), np.nan, seconds)
    if table.facts.lacks_audio:
        seconds = np.where(table.without_audio(), np.nan_to_num(seconds), seconds)
    return seconds, firsts, lasts


def _seconds_per_count(
    table: Table, locator: Locator, cache: Cache, extractor: Extractor | Waveform, unit: str
) -> float:
    """Detects the unit of `n_frames`. Frames and samples differ so much that a few rows are enough to tell."""
    if unit == "samples":
        return 1 / extractor.sample_rate
    if unit == "frames":
        return FRAME_SECONDS if is_named_as_sound(table.first_location) else frame_seconds(extractor, table)

    def reading(index: int, header: Header) -> float:
        if header.width:
            return frame_seconds(extractor, table)
        measured = max(header.length, 1) / max(header.sample_rate, 1) / max(table.value("n_frames", index), 1)
        readings = (FRAME_SECONDS, 1 / extractor.sample_rate, 1 / max(header.sample_rate, 1))
        return min(readings, key=lambda seconds: abs(math.log(seconds / measured)))

    return Counter(reading(*probe) for probe in probe_rows(table, locator, cache).items()).most_common(1)[0][0]


def _headers(table: Table, locator: Locator, cache: Cache, indices: np.ndarray, *, skips: bool) -> DerivedColumn:
    """Each row has the fields of its `Header` and then its file's sighting. A bad row has zeros."""

    def read(index: int) -> tuple[int, ...]:
        try:
            with recording() as sightings:
                header = read_header(table, locator, index)
        except RowError as error:
            if not skips:
                remedy = "To skip bad rows, set data.on_error=skip."
                if table.facts.joined:
                    remedy += " If only joined columns are read, give the manifest durations or the task `lengths`."
                raise RowError(f"{error} {remedy}") from error
            return 0, 0, 0, 0, 0
        # A length from a shard's index has no sighting.
        place, found = sightings[-1] if sightings else (0, 0)
        return *header, place, found

    from_files = on_threads(read, f"Reading the lengths of {table.name}")

    def from_indexes(pieces: Sequence[Rows]) -> Iterator[np.ndarray]:
        for rows in progress(pieces, f"Reading the lengths of {table.name}"):
            headers = np.zeros((len(rows), _HEADER_FIELDS + 2), np.int64)
            headers[:, :_HEADER_FIELDS] = known_headers(table.shards, table.columns["audio"].take(np.asarray(rows)))
            is_unknown = ~headers.any(axis=1)
            if is_unknown.any():
                (headers[is_unknown],) = from_files([np.asarray(rows)[is_unknown]])
            yield headers

    return DerivedColumn(
        cache=cache,
        kind="headers",
        key=files_key(table, locator, indices),
        rows=indices,
        dtype="<i8",
        width=_HEADER_FIELDS + 2,
        piece_size=rows_per_piece(len(indices), ROWS_PER_TASK),
        compute=from_indexes if table.shards.has_lengths else from_files,
        beside={".seen": lambda headers: packed(headers[:, _HEADER_FIELDS:])},
    )


def _load_headers(column: DerivedColumn) -> tuple[np.ndarray, Watch]:
    """A row that could not be read is tried again at every start."""

    def opened() -> tuple[np.ndarray, Watch]:
        path, seen = column.files()
        # Mapped, so that a node's ranks share it. Writes to it stay in this process.
        return np.asarray(np.load(path, mmap_mode="c")), Watch(seen, "lengths")

    headers, watch = despite_deletion(opened)
    failed = np.flatnonzero(~headers.any(axis=1))
    if len(failed):
        headers[failed] = dataclasses.replace(column, key=None, rows=np.asarray(column.rows)[failed]).load()
    return headers[:, :_HEADER_FIELDS], watch
