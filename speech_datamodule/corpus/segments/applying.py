"""Applies a source's timed segments to its table, after its joins and before its selection."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from speech_datamodule.config.segments import OWN_ROWS, Segments
from speech_datamodule.corpus.joins import Joined
from speech_datamodule.corpus.lengths import Lengths, probe_rows
from speech_datamodule.corpus.paths import Paths
from speech_datamodule.corpus.segments import new_rows
from speech_datamodule.corpus.segments.files import AnnotationFile, Annotations, find_files, versions_of
from speech_datamodule.corpus.segments.matching import Matched, matched
from speech_datamodule.corpus.segments.timeline import (
    column_of_segments,
    listed_segments,
    placed_in_rows,
    segments_or_own,
)
from speech_datamodule.corpus.selection import IS_UNUSABLE
from speech_datamodule.corpus.spans import Spans, recordings_of, spans_of
from speech_datamodule.corpus.stages import Notices
from speech_datamodule.plan.intervals import Intervals
from speech_datamodule.storage.locations import Locator
from speech_datamodule.table.caching import added_columns, derived_table
from speech_datamodule.table.facts import PARENT, Facts, Reading
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, checksum
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some

# Which segments a DataModule serves as rows of their own: none, those of `Source.segments`, or a manifest's too.
AsRows = Literal["none", "named", "all"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Segmenting:
    """`lengths` gives 0 for a row that cannot be read, since a selection may yet leave it out."""

    options: Segments | None
    paths: Paths
    cache: Cache
    locator: Locator
    lengths: Callable[[Table], Lengths]
    notices: Notices

    def applied(self, whole: Joined, as_rows: AsRows) -> Joined:
        if self.options:
            if OWN_ROWS in self.options.paths:
                whole = self._in_recordings(whole)
            files, regions = find_files(self.options, whole.table, self.locator, self.paths)
            if files:
                whole = whole._replace(table=self._with_files(whole.table, files))
            if regions:
                whole = self._in_regions(whole, regions)
        if column_of_segments(whole.table) and (as_rows == "all" or (as_rows == "named" and self.options)):
            return self._in_segments(whole)
        return whole

    def _in_recordings(self, whole: Joined) -> Joined:
        table = whole.table
        self._require_sound(table)

        def make() -> Reading:
            spans = self._spans(table)
            recordings = spans.recordings
            segments = new_rows.in_recordings(segments_or_own(table, spans), spans)
            read = new_rows.recordings_as_rows(table, recordings)
            return new_rows.with_segments_column(read, segments, np.ones(recordings.max() + 1, bool))

        recordings = self._derived(table, ["recordings and segments"], make)
        gaps = [gap._replace(rows=np.bincount(recordings_of(table), gap.rows) > 0) for gap in whole.gaps]
        return Joined(recordings, recordings, gaps)

    def _with_files(self, table: Table, files: list[AnnotationFile]) -> Table:
        def make(facts: Facts) -> dict[str, Any]:
            return new_rows.with_segments_column(({}, facts), *self._matched(table, files))[0]

        key = ["segments", self._key_of(files), self._key_of_lengths(table)]
        table = table.with_columns_of(added_columns(self.cache, table, key, make))
        lacking = np.flatnonzero(pc.equal(table.columns[column_of_segments(table) or ""], "null"))
        if len(lacking) == len(table):
            raise ManifestError(f"{name_some(file.name for file in files)} names no recording of {table.manifest}.")
        if len(lacking):
            self.notices.tell(f"Source.segments has nothing for {_some_rows(table, lacking)}.")
        return table

    def _in_regions(self, whole: Joined, files: list[AnnotationFile]) -> Joined:
        table = whole.table
        self._require_sound(table)

        def make() -> Reading:
            spans = self._spans(table)
            regions, _ = self._matched(table, files)
            if not len(regions):
                raise ManifestError(f"{files[0].name} has no region in the audio of {table.manifest}. Check its names.")
            parents, starts, ends = new_rows.merged_regions(new_rows.with_bad_rows(regions, table, spans), spans)
            read = new_rows.parts_as_rows(table, spans, parents, starts, ends)
            if not column_of_segments(table) and not table.has("text"):
                return read
            segments = placed_in_rows(segments_or_own(table, spans), Intervals.of(parents, starts, ends), starts, table)
            # A UEM says that its regions were annotated, so one with no segment is silent.
            return new_rows.with_segments_column(read, segments, np.ones(len(parents), bool))

        regions = self._derived(table, ["regions", self._key_of(files)], make)
        lacking = np.setdiff1d(np.arange(len(table)), regions.columns[PARENT].to_numpy())
        if len(lacking):
            self.notices.tell(f"The UEM has no region of {_some_rows(table, lacking)}. They are left out.")
        return _in_place_of(whole, regions)

    def _in_segments(self, whole: Joined) -> Joined:
        table = whole.table
        self._require_sound(table)

        def make() -> Reading:
            spans = self._spans(table)
            segments = listed_segments(table, spans)
            if not len(segments):
                raise ManifestError(f"No row of {table.manifest} has a segment. Check its segments.")
            has_text = pc.any(pc.not_equal(segments["text"], "")).as_py()
            segments = new_rows.with_bad_rows(segments, table, spans, keeps_texts=has_text)
            return new_rows.segments_as_rows(table, spans, segments)

        segments = self._derived(table, ["segments as rows"], make)
        if segments.has(IS_UNUSABLE):
            rows = np.flatnonzero(segments.columns[IS_UNUSABLE].to_numpy())
            self.notices.tell(
                f"{len(rows):,} of the {len(segments):,} segments of {table.name} have no text, or run outside its "
                f"audio, and are left out. The first is at {segments.value('start', int(rows[0])):g} s in "
                f"{segments.describe(int(rows[0]))}."
            )
        return _in_place_of(whole, segments)

    def _matched(self, table: Table, files: list[AnnotationFile]) -> Matched:
        assert self.options
        found = Annotations.read(files, self.options.tiers)
        spans = self._spans(table)
        file_seconds = np.zeros(spans.recordings.max() + 1)
        file_seconds[spans.recordings] = spans.seconds
        if not spans.is_whole_file.all():
            recordings = self._derived(
                table, ["recordings"], lambda: new_rows.recordings_as_rows(table, spans.recordings)
            )
            counts, unit = self.lengths(recordings)
            file_seconds = counts * float(unit)
        return matched(found, table, spans, file_seconds, self.options.on_unknown == "ignore")

    def _spans(self, table: Table) -> Spans:
        return spans_of(table, self.lengths(table), self.locator)

    def _derived(self, table: Table, key: list[Any], make: Callable[[], Reading]) -> Table:
        return derived_table(self.cache, table, [key, self._key_of_lengths(table)], make)

    def _key_of_lengths(self, table: Table) -> list[Any]:
        counts, unit = self.lengths(table)
        return [checksum(counts, "<f8"), unit]

    def _key_of(self, files: list[AnnotationFile]) -> list[Any]:
        assert self.options
        return [versions_of(files), self.options.tiers, self.options.on_unknown]

    def _require_sound(self, table: Table) -> None:
        if not table.has_audio or not any(
            one.sample_rate for one in probe_rows(table, self.locator, self.cache).values()
        ):
            raise ManifestError(
                f"{table.manifest} has no audio to cut at its segments' times. Use a manifest of audio."
            )


def _in_place_of(whole: Joined, parts: Table) -> Joined:
    parents = parts.columns[PARENT].to_numpy()
    return Joined(parts, parts, [gap._replace(rows=gap.rows[parents]) for gap in whole.gaps])


def _some_rows(table: Table, rows: np.ndarray) -> str:
    ids = name_some(table.texts("id", rows[:5]), len(rows))
    return f"{len(rows):,} of the {len(table):,} row(s) of {table.name}: {ids}"
