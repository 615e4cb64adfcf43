"""The reader of speech: its tables, the rows that are left out of them, windows, and the sounds for augmentation."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.source import Manifest, Source
from speech_datamodule.corpus.left_out import LeftOut
from speech_datamodule.corpus.sources import named, sources_of
from speech_datamodule.corpus.speech_tables import SpeechTables
from speech_datamodule.corpus.stages import stage
from speech_datamodule.corpus.windows import cut_into_windows
from speech_datamodule.formats.unused_fields import require_fields_used
from speech_datamodule.table.caching import derived_table, some_rows
from speech_datamodule.table.facts import ALTERATIONS
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.cache import checksum
from speech_datamodule.util.errors import ManifestError, SettingsError

_SOUNDS = "augment"


class SpeechReader(SpeechTables):
    # Windows start at a multiple of this many samples.
    window_grid = 1

    @functools.cached_property
    def left_out(self) -> LeftOut:
        return LeftOut(self)

    def served_sets(self, role: str) -> list[Corpus]:
        sets = [[table for key in keys for table in self.tables_of(key)] for keys in self.sets[role]]
        if role != "predict":
            sets = list(map(_with_references, sets))
        if role == "predict" or (role != "train" and self.config.windows.train):
            sets = [list(map(self._in_windows, tables)) for tables in sets]
        return list(map(Corpus, sets))

    @stage
    def for_training(self, table: Table) -> Table:
        windows = self.config.windows
        if not windows.train:
            return table
        rows = self.rows(Corpus([table]))
        return cut_into_windows(
            rows, float(windows.seconds or 0), windows, self.config.cache, is_training=True, grid=self.window_grid
        )

    def is_only_predicted(self, table: Table) -> bool:
        return super().is_only_predicted(table.uncut if self.config.windows.train else table)

    def other_sounds(self, given: Any) -> Table:
        """Reads noises or impulse responses. data.manifest is used only if they cannot be read without it."""
        path = self.paths.other_split(given) if isinstance(given, PathLike) else None
        sources = sources_of("augment", [path] if path else given, self.paths)
        if len(sources) != 1:
            raise SettingsError(f"data.augment has a manifest of {len(sources)} sources. Give each its own step.")
        (source,) = named("augment", sources)
        try:
            plain = dataclasses.replace(source, manifest=source.manifest or Manifest())
            return self._sounds(plain)
        except ManifestError as error:
            if source.manifest is None and self.config.manifest != Manifest():
                with contextlib.suppress(ManifestError):
                    return self._sounds(source)
            raise ManifestError(f"A step's manifest in data.augment cannot be used. {error}") from error

    def excluded(self, corpus: Corpus) -> np.ndarray | None:
        masks = list(self.left_out.by_reason(corpus).values())
        return np.any(masks, axis=0) if masks else None

    def kept_rows(self, corpus: Corpus) -> np.ndarray:
        excluded = self.excluded(corpus)
        return np.arange(len(corpus)) if excluded is None else np.flatnonzero(~excluded)

    def kept(self, corpus: Corpus) -> Corpus:
        made = map(self._without_excluded, corpus.tables)
        # With no row left, the plan gives the error.
        return Corpus([table for table in made if table is not None] or corpus.tables)

    def require_no_leak(self, evaluation: Corpus | None = None) -> None:
        self.left_out.leaks.require_none(evaluation and evaluation.uncut)

    def column_digests(self, table: Table, names: Sequence[str]) -> dict[str, str | None]:
        always_read, digests = table.content_digests(), {}
        for name in ("channel", *filter(table.has, ALTERATIONS), *names):
            # Paths are left out, so that a corpus can be moved.
            if (column := table.column_for(name)) != "audio" and column not in always_read:
                key = f"original {name}" if name in always_read else name
                digests[key] = table.column_digest(column, self.config.cache) if column else None
        return digests

    def plan_facts(self, corpus: Corpus) -> dict[str, Any]:
        excluded = self.excluded(corpus)
        rows = np.zeros(0) if excluded is None else np.flatnonzero(excluded)
        facts: dict[str, Any] = {"excluded": checksum(rows), "n_frames_unit": self.config.n_frames_unit}
        if self.config.windows.train:
            facts["windows"] = self.config.windows.seconds
        return facts

    def _sounds(self, source: Source) -> Table:
        key = self.add(source, _SOUNDS, str(source.name))
        table = self.table(key)
        self._require_one_place(table)
        require_fields_used(table, self._options(key), self.locator(table))
        return table

    @stage
    def _without_excluded(self, table: Table) -> Table | None:
        excluded = self.excluded(Corpus([table]))
        if excluded is None or not excluded.any():
            return table
        if excluded.all():
            return None
        options = ["without", checksum(np.flatnonzero(excluded))]
        kept = derived_table(self.config.cache, table, options, lambda: some_rows(table, np.flatnonzero(~excluded)))
        kept.key = f"{table.key} (kept)"
        return kept

    @stage
    def _in_windows(self, table: Table) -> Table:
        if (size := self.config.windows.size_for(table, self.config.batching)) is None:
            counts, unit = self.declared_lengths(table)
            if self.config.windows.seconds == "auto" and counts.max() * unit > (
                self.config.batching.seconds_cap or math.inf
            ):
                self.notices.tell(f"To cut the long rows of {table.name} into windows, set data.windows.seconds.")
            return table
        rows = self.rows(Corpus([table]))
        windows = cut_into_windows(rows, size, self.config.windows, self.config.cache, grid=self.window_grid)
        if windows is not table and not self.config.windows.train:
            self.notices.tell(
                f"The {len(table)} row(s) of {table.name} are predicted as {len(windows)} windows of up to {size:g} s, "
                "which keep their row's id. data.windows.seconds sets that size, and null leaves rows whole.",
                is_warning=self.config.windows.seconds == "auto",
            )
        return windows


def _with_references(tables: list[Table]) -> list[Table]:
    """Rows with no reference would be scored as if theirs were empty."""
    for column in ("text", "label"):
        lacking = [table for table in tables if not table.has(column)]
        if column == "label" and all(table.facts.are_labels_speakers or table in lacking for table in tables):
            continue
        if 0 < len(lacking) < len(tables):
            raise ManifestError(
                f"{lacking[0].manifest} has no {column}, but another manifest of the set {tables[0].name} has. Add "
                "that column, or make it a set of its own."
            )
    return tables
