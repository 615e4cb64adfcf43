"""Reads speech manifests, and knows how long their rows are and where their audio is."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.cache import checksum
from speech_datamodule.corpus.lengths import (
    FramesUnit,
    Lengths,
    declared_lengths,
    frame_seconds,
    read_lengths_together,
    step_seconds,
)
from speech_datamodule.corpus.naming import named, sources_of
from speech_datamodule.corpus.opening import open_source
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.windows import Windows, cut_into_windows
from speech_datamodule.errors import ManifestError, SettingsError
from speech_datamodule.features.contracts import Extractor
from speech_datamodule.features.waveform import Waveform
from speech_datamodule.job import Job
from speech_datamodule.manifests.columns import report_unmapped
from speech_datamodule.manifests.facts import ALTERATIONS
from speech_datamodule.manifests.selection import needs_seconds, selected
from speech_datamodule.manifests.splits import mixed_splits
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.options import PathLike
from speech_datamodule.reporting import name_some
from speech_datamodule.settings import Settings
from speech_datamodule.source import Manifest, Source
from speech_datamodule.storage.locations import Locator
from speech_datamodule.textfile import filled_lines
from speech_datamodule.urls import is_url

_SOUNDS = "augment"


class SpeechReader(Reader):
    """Rows are read at the `extractor`'s rate. `needs_audio` chooses a Kaldi folder's wav.scp over its feats.scp."""

    def __init__(self, settings: Settings, extractor: Extractor | Waveform, *, needs_audio: bool = False) -> None:
        super().__init__(settings)
        self.extractor, self._needs_audio = extractor, needs_audio or isinstance(extractor, Waveform)
        self._manifest = settings.convert("manifest", Manifest.of)
        self._windows = settings.convert("windows", Windows.of) if "windows" in settings else Windows(seconds=None)
        self._n_frames_unit: FramesUnit = settings.check("n_frames_unit", FramesUnit)
        self._allow_commands: bool = settings.check("allow_commands", bool)
        settings.check("audio_root", PathLike | None)
        self._audio_root = settings.convert("audio_root", lambda path: path and self.paths.without_credentials(path))
        # The ids that data.filter.exclude lists.
        self.listed_ids: pa.Array | None = None

    def tables_of(self, key: str) -> list[Table]:
        return [self.table(key)]

    def table(self, key: str, *, is_for_use: bool = True) -> Table:
        """Returns the rows that the source selects."""
        return self.store.once(("table", key), lambda: self._read(key, is_for_use))

    def served_tables(self, role: str) -> list[Table]:
        tables = self.tables(role)
        if role != "predict":
            return tables
        return [self.store.once(("windows", one.key), functools.partial(self._in_windows, one)) for one in tables]

    def other_sounds(self, given: Any) -> Table:
        """Reads noises or impulse responses. data.manifest is used only if they cannot be read without it."""
        path = self.paths.other_split(given) if isinstance(given, PathLike) else None
        sources = sources_of("augment", [path] if path else given, self.paths)
        if len(sources) != 1:
            raise SettingsError(f"data.augment has a manifest of {len(sources)} sources. Give each its own step.")
        (source,) = named("augment", sources)
        try:
            return self.table(self.add(dataclasses.replace(source, manifest=source.manifest or Manifest()), _SOUNDS))
        except ManifestError as error:
            if source.manifest is None and self._manifest != Manifest():
                with contextlib.suppress(ManifestError):
                    return self.table(self.add(source, _SOUNDS))
            raise ManifestError(f"A step's manifest in data.augment cannot be used. {error}") from error

    def whole_table(self, key: str) -> Table:
        """Returns all the rows of the source's manifest, before any selection."""
        source, is_sound = self.sources[key], not any(key in keys for keys in self.splits.values())
        label_file = (lambda _: None) if is_sound else self.label_file
        table = open_source(
            source, self.paths, self.store.cache, self._options(key), self._needs_audio or is_sound, label_file
        )
        table.key = key
        return table

    def label_file(self, folder: Path | str) -> Path | None:
        """Returns the file that labels the Kaldi data in this folder, or None to use the folder's own."""
        return None

    def locator(self, table: Table) -> Locator:
        return Locator(
            self.paths.audio_folders(table, self._audio_root),
            retries=self.run.bad_rows.retries,
            allow_commands=self._allow_commands,
            embedded=table.embedded,
            remote=self.paths.remote,
            cache_folder=self.store.cache.folder,
        )

    def locators(self, corpus: Corpus) -> list[Locator]:
        return list(map(self.locator, corpus.tables))

    def declared_lengths(self, table: Table, *, skips: bool = False) -> Lengths:
        skips = skips or self._skips_bad_headers()
        return declared_lengths(
            table, self.locator(table), self.store.cache, self.extractor, self._n_frames_unit, skips=skips
        )

    def read_lengths_together(self, key: str, job: Job) -> None:
        """Reads the source's lengths across the job, so that each rank then finds them in its cache."""
        if needs_seconds(self.sources[key]):
            whole = self.whole_table(key)
            read_lengths_together(whole, self.locator(whole), self.store.cache, job, skips=True)
        table = self.table(key)
        read_lengths_together(table, self.locator(table), self.store.cache, job, skips=self._skips_bad_headers())

    def step_seconds(self) -> float:
        """Returns the seconds in one frame of the features, or in one sample of a waveform."""
        return step_seconds(self.extractor)

    def rows(self, corpus: Corpus) -> SpeechRows:
        def make() -> SpeechRows:
            declared = map(self.declared_lengths, corpus.tables)
            lengths = [Lengths(self.store.share(counts), unit) for counts, unit in declared]
            return SpeechRows(corpus, self.locators(corpus), lengths, self.extractor)

        return self.store.once(("rows", *(table.key for table in corpus.tables)), make)

    def excluded(self, corpus: Corpus) -> np.ndarray | None:
        """Returns whether data.filter.exclude lists each row. That file is read once, as it may be edited in a run."""
        if self.run.filter.exclude is None:
            return None
        return np.concatenate([self._excluded(table) for table in corpus.tables])

    def concurrent_reads(self, corpus: Corpus) -> int:
        places = [place for table in corpus.tables for place in (*self.locator(table).folders, table.value("audio", 0))]
        return self.paths.remote.options.concurrency if any(map(is_url, places)) else 1

    def column_digests(self, table: Table, names: Sequence[str]) -> dict[str, str | None]:
        always_read, digests = table.content_digests(), {}
        for name in ("channel", *filter(table.has, ALTERATIONS), *names):
            # Paths are left out, so that a corpus can be moved.
            if (column := table.column_for(name)) != "audio" and column not in always_read:
                key = f"original {name}" if name in always_read else name
                digests[key] = table.column_digest(column, self.store.cache) if column else None
        return digests

    def plan_facts(self, corpus: Corpus) -> dict[str, Any]:
        excluded = self.excluded(corpus)
        rows = np.zeros(0) if excluded is None else np.flatnonzero(excluded)
        return {"excluded": checksum(rows), "n_frames_unit": self._n_frames_unit}

    def _excluded(self, table: Table) -> np.ndarray:
        if self.listed_ids is None:
            lines = filled_lines(self.paths.file(self.run.filter.exclude or ""))
            self.listed_ids = pa.array([line for _, line in lines], pa.large_string())
        return pc.is_in(table.columns["id"], self.listed_ids).to_numpy(False)

    def _skips_bad_headers(self) -> bool:
        return self.run.on_error == "skip" or self.is_lenient or self.run.filter.exclude is not None

    def _options(self, key: str) -> Manifest:
        return Manifest.of(self.sources[key].manifest or self._manifest)

    def _read(self, key: str, is_for_use: bool) -> Table:
        whole = self.whole_table(key)
        if whole.facts.repeated_ids and is_for_use and not self.is_lenient:
            raise ManifestError(whole.facts.repeated_ids)
        table = self._selected(whole, self.sources[key])
        if (index := table.facts.first_command) is not None and is_for_use and not self._allow_commands:
            raise SettingsError(
                f"{table.describe(index)} is read by running a command: {table.value('audio', index)!r}. "
                "If you trust this manifest, set data.allow_commands=true."
            )
        self.store.tell(report_unmapped(whole, self._options(key)))
        for note in [*table.facts.notes, *self._notes(table, key)] if is_for_use else table.facts.notes:
            self.store.tell(f"{table.manifest} {note}")
        return table

    def _selected(self, table: Table, source: Source) -> Table:
        if not needs_seconds(source):
            return selected(self.store.cache, table, source, None, keeps_seconds=False)
        # The selection may leave out an unreadable row, so that is not an error yet.
        counts, unit = self.declared_lengths(table, skips=True)
        seconds = np.where(counts > 0, np.round(counts * unit, 9), np.nan)
        return selected(self.store.cache, table, source, seconds, keeps_seconds=unit == 1)

    def _in_windows(self, table: Table) -> Table:
        if (size := self._windows.size_for(table, self.run.batching)) is None:
            counts, unit = self.declared_lengths(table)
            if self._windows.seconds == "auto" and counts.max() * unit > (self.run.batching.max_seconds or math.inf):
                self.store.tell(f"To cut the long rows of {table.name} into windows, set data.windows.seconds.")
            return table
        windows = cut_into_windows(self.rows(Corpus([table])), size, self._windows.overlap_seconds, self.store.cache)
        if windows is not table:
            self.store.tell(
                f"The {len(table)} row(s) of {table.name} are predicted as {len(windows)} windows of up to {size:g} s, "
                "which keep their row's id. data.windows.seconds sets that size, and null leaves rows whole.",
                is_warning=self._windows.seconds == "auto",
            )
        return windows

    def _notes_on_overlap(self, held_out: Source) -> Iterator[str]:
        for trained in map(self.sources.__getitem__, self.splits["train"]):
            if not (trained.part and held_out.part and (trained.path, trained.root) == (held_out.path, held_out.root)):
                continue
            are_apart = trained.part[1] <= held_out.part[0] or held_out.part[1] <= trained.part[0]
            if not are_apart or (trained.by or "id") != (held_out.by or "id"):
                yield (
                    "is split into parts for training and evaluation that can share rows. Give both the same `by`, "
                    "and ranges that do not overlap."
                )

    def _notes(self, table: Table, key: str) -> Iterator[str]:
        if (shift := frame_seconds(self.extractor, table)) != frame_seconds(self.extractor):
            yield (
                f"has a frame_shift of {shift:g} s, and its lengths are counted in such frames. Set "
                f"data.features.frame_shift_ms={shift * 1000:g}, so that padding and filters count the same way."
            )
        if table.facts.first_command is not None and table.has("start"):
            yield (
                "takes spans of the output of commands, so each span runs its command on the whole recording. "
                "`speech-datamodule pack` would do that once, and make training much faster."
            )
        if key not in self.splits["train"] and key not in self.splits["predict"]:
            yield from self._notes_on_overlap(self.sources[key])
        column = table.column_for("split") if key in self.splits["train"] else None
        if column and (splits := mixed_splits(table.categories(column)[1])):
            yield (
                f"has rows of the splits {name_some(splits)}, and all are trained on. To choose one, give a source "
                "with where=\"split == 'train'\"."
            )
