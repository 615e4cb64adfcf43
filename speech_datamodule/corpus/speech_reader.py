"""Reads speech manifests, and knows how long their rows are and where their audio is."""

import contextlib
import dataclasses
import functools
import json
import math
import operator
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Settings
from speech_datamodule.config.source import Manifest, Source
from speech_datamodule.corpus.exclude_file import Candidate
from speech_datamodule.corpus.from_files import note_archives
from speech_datamodule.corpus.leaks import OnLeak
from speech_datamodule.corpus.left_out import LeftOut
from speech_datamodule.corpus.lengths import (
    FramesUnit,
    Lengths,
    declared_lengths,
    frame_seconds,
    read_lengths_together,
    step_seconds,
)
from speech_datamodule.corpus.reader import ROLES, Reader
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.selection import needs_seconds, selected
from speech_datamodule.corpus.sources import named, open_source, sources_of
from speech_datamodule.corpus.two_places import require_one_place
from speech_datamodule.corpus.where import Condition
from speech_datamodule.corpus.windows import Windows, cut_into_windows
from speech_datamodule.features.components import extractor_name
from speech_datamodule.features.contracts import Extractor, Waveform
from speech_datamodule.formats.mapping import require_mapped, require_one_text
from speech_datamodule.formats.splits import held_out_marks
from speech_datamodule.formats.unused_fields import require_fields_used
from speech_datamodule.storage.known_files import KnownFiles
from speech_datamodule.storage.locations import Locator
from speech_datamodule.table.caching import derived_table, some_rows
from speech_datamodule.table.facts import ALTERATIONS
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.cache import checksum
from speech_datamodule.util.errors import ManifestError, RowError, SettingsError
from speech_datamodule.util.job import Job
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.urls import is_url

_SOUNDS = "augment"
# These turn seconds into frames by the shift that the features' settings have.
_COUNTING_FRAMES = (
    "filter.ctc_subsampling",
    "batching.pad_to_seconds",
    "batching.pad_to_multiple",
    "batching.max_joint_size",
)
# The usual names of a column that says which split a row belongs to.
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")


class SpeechReader(Reader):
    """Rows are read at the `extractor`'s rate. `needs_audio` chooses a Kaldi folder's wav.scp over its feats.scp."""

    def __init__(
        self,
        settings: Settings,
        extractor: Extractor | Waveform,
        *,
        needs_audio: bool = False,
        needs_text: bool = False,
    ) -> None:
        super().__init__(settings)
        self._needs_text = needs_text
        self.extractor, self._needs_audio = extractor, needs_audio or isinstance(extractor, Waveform)
        self._manifest = settings.convert("manifest", Manifest.of)
        self._windows = settings.convert("windows", Windows.of) if "windows" in settings else Windows(seconds=None)
        self._n_frames_unit: FramesUnit = settings.check("n_frames_unit", FramesUnit)
        self._known: dict[tuple[Path | str, ...], KnownFiles] = {}
        self._allow_commands: bool = settings.check("allow_commands", bool)
        settings.check("audio_root", PathLike | None)
        self._audio_root = settings.convert("audio_root", lambda path: path and self.paths.without_credentials(path))
        self.left_out = LeftOut(self, settings.check("on_leak", OnLeak))
        self._settings = settings
        self._lists: dict[tuple[Path | str, int], Table] = {}

    def with_sources(self, sources: Mapping[str, Any]) -> "SpeechReader":
        """Returns a silent reader of a checkpoint's training data, which gets no credentials and runs no commands."""

        def make() -> SpeechReader:
            unused = dict.fromkeys(("val", "test", "predict", "remote", "filter"))
            settings = Settings({**self._settings, **unused, **sources}, allow_commands=False, on_leak="keep")
            reader = SpeechReader(settings, self.extractor, needs_audio=self._needs_audio)
            reader.store.rank = lambda: -1
            reader.store.input_version = self.store.input_version
            return reader

        return self.store.once(("reader", repr(sources)), make)

    def tables_of(self, key: str) -> list[Table]:
        table = self.table(key)
        if doubt := self.store.once(("doubt", key), lambda: self._doubt_about(table)):
            # A run that began before these checks goes on as it was, and a Trainer loads its checkpoint after setup.
            is_awaited = self.store.is_fitting() and key in (*self.splits["train"], *self.splits["val"])
            if not is_awaited and not (key in self.splits["train"] and self.store.input_version == 1):
                raise ManifestError(doubt)
            self.doubts[key] = doubt
        return [table]

    def require_clear_text(self, table: Table, options: Manifest) -> None:
        if self._needs_text:
            require_one_text(table, options, is_for_synthesis=False)

    def _doubt_about(self, table: Table) -> str | None:
        """Returns why the table's audio or text may not be the ones that its manifest means."""
        options = self._options(table.key)
        try:
            self.require_found(table)
            require_fields_used(table, options, self.locator(table))
            self.require_clear_text(table, options)
        except ManifestError as error:
            return str(error)
        return None

    def require_found(self, table: Table) -> None:
        """Refuses a mapping that leads to no column, and a path that leads to two files."""
        others, is_saved = self._mapped_alike(table.key), self.store.are_assets_restored
        self.store.tell(require_mapped(table, self._options(table.key), others, is_saved=is_saved))
        self._require_one_place(table)

    def _require_one_place(self, table: Table) -> None:
        if isinstance(self.sources[table.key].path, str):
            likely = self.paths.likely_folders(table, self._audio_root)
            require_one_place(table, self.locator(table), likely, self.store.cache)

    def _mapped_alike(self, key: str) -> Iterator[Table]:
        for other in self.readable(ROLES):
            if self._options(other.table.key).mapping == self._options(key).mapping:
                yield other.table

    def table(self, key: str, *, is_for_use: bool = True) -> Table:
        """Returns the rows that the source selects."""
        return self.store.once(("table", key), lambda: self._read(key, is_for_use))

    def readable(self, roles: Sequence[str]) -> Iterator[Candidate]:
        """Yields the sources that can be read. Any other raises its error when it is used."""

        def attempt(key: str) -> Table | None:
            with contextlib.suppress(ManifestError, RowError, SettingsError):
                return self.table(key)
            return None

        for role in roles:
            for key in self.splits[role]:
                table = self.store.once(("readable", key), functools.partial(attempt, key))
                if table is not None:
                    yield Candidate(role, self.sources[key], table)

    def served_sets(self, role: str) -> list[Corpus]:
        sets = [[table for key in keys for table in self.tables_of(key)] for keys in self.sets[role]]
        if role != "predict":
            return list(map(_evaluation_set, sets))

        def in_windows(table: Table) -> Table:
            return self.store.once(("windows", table.key), functools.partial(self._in_windows, table))

        return [Corpus(list(map(in_windows, tables))) for tables in sets]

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
            if source.manifest is None and self._manifest != Manifest():
                with contextlib.suppress(ManifestError):
                    return self._sounds(source)
            raise ManifestError(f"A step's manifest in data.augment cannot be used. {error}") from error

    def _sounds(self, source: Source) -> Table:
        key = self.add(source, _SOUNDS, str(source.name))
        table = self.table(key)
        self._require_one_place(table)
        require_fields_used(table, self._options(key), self.locator(table))
        return table

    def whole_table(self, key: str) -> Table:
        """Returns all the rows of the source's manifest, before any selection."""
        source, is_sound = self.sources[key], not any(key in keys for keys in self.splits.values())
        label_file = (lambda _: None) if is_sound else self.label_file
        table = open_source(
            source,
            self.paths,
            self.store.cache,
            self._options(key),
            self._wants_audio() or is_sound,
            label_file,
            self._audio_root,
        )
        table.key = key
        return table

    def label_file(self, folder: Path | str) -> Path | None:
        """Returns the file that labels the Kaldi data in this folder, or None to use the folder's own."""
        return None

    def locator(self, table: Table) -> Locator:
        folders = self.paths.audio_folders(table, self._audio_root)
        return Locator(
            folders,
            retries=self.run.bad_rows.retries,
            allow_commands=self._allow_commands,
            embedded=table.embedded,
            remote=self.paths.remote,
            cache_folder=self.store.cache.folder,
            known=self._known.setdefault((table.manifest, *folders), KnownFiles(folders)),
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
        masks = list(self.left_out.by_reason(corpus).values())
        return np.any(masks, axis=0) if masks else None

    def kept_rows(self, corpus: Corpus) -> np.ndarray:
        excluded = self.excluded(corpus)
        return np.arange(len(corpus)) if excluded is None else np.flatnonzero(~excluded)

    def kept(self, corpus: Corpus) -> Corpus:
        def without_excluded(table: Table) -> Table | None:
            rows = self.kept_rows(Corpus([table]))
            if len(rows) == len(table):
                return table
            if len(rows) == 0:
                return None
            kept = derived_table(self.store.cache, table, ["kept", checksum(rows)], lambda: some_rows(table, rows))
            kept.key = f"{table.key} (kept)"
            return kept

        made = (self.store.once(("kept", one.key), functools.partial(without_excluded, one)) for one in corpus.tables)
        # With no row left, the plan gives the error.
        return Corpus([table for table in made if table is not None] or corpus.tables)

    def require_no_leak(self, evaluation: Corpus | None = None) -> None:
        self.left_out.leaks.require_none(evaluation)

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

    def _wants_audio(self) -> bool:
        """Kaldi made the features of a feats.scp, so any other extractor needs the wav.scp."""
        return self._needs_audio or (self.store.input_version > 1 and extractor_name(self.extractor) != "fbank")

    def _skips_bad_headers(self) -> bool:
        return self.run.on_error == "skip" or self.is_lenient or self.run.filter.exclude is not None

    def _options(self, key: str) -> Manifest:
        return Manifest.of(self.sources[key].manifest or self._manifest)

    def _read(self, key: str, is_for_use: bool) -> Table:
        whole = self.whole_table(key)
        self._require_read_alike(whole)
        note_archives(whole, self.locator(whole), self.store.cache)
        if whole.facts.repeated_ids and is_for_use and not self.is_lenient:
            raise ManifestError(whole.facts.repeated_ids)
        table = self._selected(whole, self.sources[key])
        if (index := table.facts.first_command) is not None and is_for_use and not self._allow_commands:
            raise SettingsError(
                f"{table.describe(index)} is read by running a command: {table.value('audio', index)!r}. "
                "If you trust this manifest, set data.allow_commands=true."
            )
        if is_for_use and key in self.splits["train"] and self.left_out.leaks.on_leak != "keep":
            _refuse_held_out_marks(table, self.sources[key])
        for note in [*table.facts.notes, *self._notes(table)] if is_for_use else table.facts.notes:
            self.store.tell(f"{table.manifest} {note}")
        return table

    def _require_read_alike(self, table: Table) -> None:
        """Lists in one folder, with as many cells and no header, are splits of one corpus."""
        names = table.facts.implied_header
        if not names:
            return
        other = self._lists.setdefault((table.folder, len(names)), table)
        if other.facts.implied_header != names:
            raise ManifestError(
                f"{other.manifest} looks like {'|'.join(other.facts.implied_header)}, but {table.manifest} looks like "
                f"{'|'.join(names)}. Give each a header, or name the cells of both in data.manifest.columns."
            )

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

    def _notes(self, table: Table) -> Iterator[str]:
        if (shift := frame_seconds(self.extractor, table)) != frame_seconds(self.extractor):
            remedy = f"Set data.features.frame_shift_ms={shift * 1000:g}"
            for option in _COUNTING_FRAMES:
                if operator.attrgetter(option)(self.run):
                    raise SettingsError(
                        f"{table.manifest} has a frame_shift of {shift:g} s, so data.{option} would count its frames "
                        f"wrongly. {remedy}."
                    )
            yield f"has a frame_shift of {shift:g} s, and its lengths are counted in such frames. {remedy} to match."
        if table.facts.first_command is not None and table.has("start"):
            yield (
                "takes spans of the output of commands, so each span runs its command on the whole recording. "
                "`speech-datamodule pack` would do that once, and make training much faster."
            )


def _evaluation_set(tables: list[Table]) -> Corpus:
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
    return Corpus(tables)


def _refuse_held_out_marks(table: Table, source: Source) -> None:
    chosen_by = set(map(table.column_for, Condition(source.where).names)) if source.where else set()
    for header in _SPLIT_COLUMNS:
        column = table.column_for(header)
        if not column or column in chosen_by:
            continue
        values = table.categories(column)[1]
        if marks := held_out_marks(values):
            others = [value for value in values if value and value not in marks]
            where = f"{header} == {others[0]!r}" if len(others) == 1 else f"{header} not in {marks!r}"
            if source.where:
                where = f"({source.where}) and {where}"
            path = json.dumps(source.path if isinstance(source.path, str) else "...")
            override = shlex.quote(f"data.train=[{{path: {path}, where: {json.dumps(where)}}}]")
            raise ManifestError(
                f"{table.manifest} is used for training, but its column {header} marks some rows as "
                f"{name_some(marks)}. Choose the rows to train on with Source({path}, where={where!r}), or on the "
                f"command line with {override}"
            )
