"""Opens speech manifests as tables, checks them, and knows how long their rows are and where their audio is."""

import contextlib
import functools
import json
import operator
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.config.source import Manifest, Source
from speech_datamodule.corpus.archives import keep_archives
from speech_datamodule.corpus.clip_lengths import clip_seconds
from speech_datamodule.corpus.clip_table import ClipFinder
from speech_datamodule.corpus.config import ROLES, SpeechConfig
from speech_datamodule.corpus.exclude_file import Candidate
from speech_datamodule.corpus.from_files import further_files, note_archives
from speech_datamodule.corpus.joins import Joined, with_joins
from speech_datamodule.corpus.lengths import (
    Lengths,
    declared_lengths,
    frame_seconds,
    read_lengths_together,
    step_seconds,
)
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.same_audio import Side
from speech_datamodule.corpus.segments.applying import AsRows, Segmenting
from speech_datamodule.corpus.segments.timeline import Timeline
from speech_datamodule.corpus.selection import needs_seconds, selected
from speech_datamodule.corpus.sources import open_source
from speech_datamodule.corpus.stages import stage
from speech_datamodule.corpus.two_places import require_one_place
from speech_datamodule.corpus.where import Condition
from speech_datamodule.features.components import extractor_name
from speech_datamodule.features.contracts import Extractor, Waveform
from speech_datamodule.formats.mapping import require_mapped, require_one_text
from speech_datamodule.formats.splits import held_out_marks
from speech_datamodule.formats.unused_fields import require_fields_used
from speech_datamodule.storage.known_files import KnownFiles
from speech_datamodule.storage.locations import Locator
from speech_datamodule.table.columns import holds_json
from speech_datamodule.table.facts import PARENT
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.cache import despite_deletion
from speech_datamodule.util.errors import ManifestError, RowError, SettingsError
from speech_datamodule.util.job import Job
from speech_datamodule.util.memo import Memo
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.urls import is_url

# These turn seconds into frames by the shift that the features' settings have.
_COUNTING_FRAMES = (
    "filter.ctc_subsampling",
    "batching.pad_to_seconds",
    "batching.pad_to_multiple",
    "batching.max_joint_size",
)
# The usual names of a column that says which split a row belongs to.
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")


class SpeechTables(Reader):
    """Rows are read at the `extractor`'s rate. `needs_audio` chooses a Kaldi folder's wav.scp over its feats.scp."""

    config: SpeechConfig

    def __init__(
        self,
        config: SpeechConfig,
        extractor: Extractor | Waveform,
        *,
        needs_audio: bool = False,
        needs_text: bool = False,
        is_for_use: bool = True,
        audio_is_optional: bool = False,
        clip_finder: ClipFinder | None = None,
        segments_as_rows: AsRows = "named",
    ) -> None:
        """Without `is_for_use`, tables are only looked at, so repeated ids and commands are no error.

        With `audio_is_optional`, a row with no audio is good. It lasts 0 seconds, unless it states a duration.
        """
        super().__init__(config)
        self.extractor = extractor
        self.clip_finder = clip_finder or ClipFinder()
        self._needs_audio = needs_audio or isinstance(extractor, Waveform)
        self._needs_text = needs_text
        self._segments_as_rows = segments_as_rows
        self._is_for_use = is_for_use
        self._audio_is_optional = audio_is_optional
        self._known: dict[tuple[Path | str, ...], KnownFiles] = {}
        self._lists: dict[tuple[Path | str, int], Table] = {}

    def with_sources(self, sources: Mapping[str, Any]) -> "SpeechTables":
        """Returns a silent reader of a checkpoint's training data, which gets no credentials and runs no commands."""

        def make() -> SpeechTables:
            own = {name: value for name, value in self.config.values().items() if name in SpeechConfig.settings}
            unused = dict.fromkeys(("val", "test", "predict", "remote", "filter"))
            arguments: dict[str, Any] = {**own, **unused, **sources, "allow_commands": False, "on_leak": "keep"}
            config = SpeechConfig(**arguments)
            reader = SpeechTables(
                config,
                self.extractor,
                needs_audio=self._needs_audio,
                audio_is_optional=self._audio_is_optional,
                segments_as_rows=self._segments_as_rows,
            )
            reader.notices.silence()
            reader.assets.input_version = self.assets.input_version
            return reader

        return self.stages.once(("reader", repr(sources)), make)

    def tables_of(self, key: str) -> list[Table]:
        table = self.table(key)
        if doubt := self._doubt_about(table):
            # A run that began before these checks goes on as it was, and a Trainer loads its checkpoint after setup.
            is_awaited = self.awaits_checkpoint() and key in (*self.splits["train"], *self.splits["val"])
            if not is_awaited and not (key in self.splits["train"] and self.assets.input_version == 1):
                raise ManifestError(doubt)
            self.doubts[key] = doubt
        return [table]

    @stage
    def table(self, key: str) -> Table:
        """Returns the rows that the source selects."""
        whole = self.whole_table(key)
        self._require_read_alike(whole)
        note_archives(whole, self.locator(whole), self.config.cache)
        keep_archives(whole, self.locator(whole), self.paths.remote, self.config.cache, self.config.bad_rows.retries)
        if whole.facts.repeated_ids and self._is_for_use and not self.is_lenient:
            raise ManifestError(whole.facts.repeated_ids)
        table = self._selected(self._segmented(self._joined(whole)), self.sources[key])
        if (index := table.facts.first_command) is not None and self._is_for_use and not self.config.allow_commands:
            raise SettingsError(
                f"{table.describe(index)} is read by running a command: {table.value('audio', index)!r}. "
                "If you trust this manifest, set data.allow_commands=true."
            )
        if self._is_for_use and key in self.splits["train"] and self.config.on_leak != "keep":
            _refuse_held_out_marks(table, self.sources[key])
        for note in [*table.facts.notes, *self._notes(table)] if self._is_for_use else table.facts.notes:
            self.notices.tell(f"{table.manifest} {note}")
        if self._is_for_use:
            self.notices.tell(self.paths.remote.advice())
        return table

    def whole_table(self, key: str) -> Table:
        """Returns all the rows of the source's manifest, before any selection."""
        source, is_sound = self.sources[key], not any(key in keys for keys in self.splits.values())
        label_file = (lambda _: None) if is_sound else self.label_file
        wants_audio = self._wants_audio() or is_sound or source.segments is not None
        settings = self.paths, self.config.cache, self._options(key), wants_audio
        table = despite_deletion(lambda: open_source(source, *settings, label_file, self.config.audio_root))
        table.key = key
        return table

    def label_file(self, folder: Path | str) -> Path | None:
        """Returns the file that labels the Kaldi data in this folder, or None to use the folder's own."""
        return None

    def readable(self, roles: Sequence[str]) -> Iterator[Candidate]:
        """Yields the sources that can be read. Any other raises its error when it is used."""
        for role in roles:
            for key in self.splits[role]:
                table = self._table_if_readable(key)
                if table is not None:
                    yield Candidate(role, self.sources[key], table)

    def locator(self, table: Table) -> Locator:
        folders = self.paths.audio_folders(table, self.config.audio_root)
        return Locator(
            folders,
            retries=self.config.bad_rows.retries,
            allow_commands=self.config.allow_commands,
            shards=table.shards,
            remote=self.paths.remote,
            cache_folder=self.config.cache.folder,
            known=self._known.setdefault((table.manifest, *folders), KnownFiles(folders)),
            always_resamples=self.assets.input_version == 1,
        )

    def locators(self, corpus: Corpus) -> list[Locator]:
        return list(map(self.locator, corpus.tables))

    def declared_lengths(self, table: Table, *, skips: bool = False) -> Lengths:
        skips = skips or self._skips_bad_headers()
        return declared_lengths(
            table, self.locator(table), self.config.cache, self.extractor, self.config.n_frames_unit, skips=skips
        )

    @stage
    def clip_seconds(self, table: Table, column: str) -> np.ndarray:
        skips = self._skips_bad_headers()
        return self.share(clip_seconds(table, column, self.locator(table), self.config.cache, skips=skips))

    def read_lengths_together(self, key: str, job: Job) -> None:
        """Reads the source's lengths across the job, so that each rank then finds them in its cache."""
        if needs_seconds(self.sources[key]) or self.sources[key].segments:
            whole = self._joined(self.whole_table(key)).table
            read_lengths_together(whole, self.locator(whole), self.config.cache, job, skips=True)
        table = self.table(key)
        read_lengths_together(table, self.locator(table), self.config.cache, job, skips=self._skips_bad_headers())

    def step_seconds(self) -> float:
        """Returns the seconds in one frame of the features, or in one sample of a waveform."""
        return step_seconds(self.extractor)

    @stage
    def rows(self, corpus: Corpus) -> SpeechRows:
        memo = Memo.for_rows(self.config.cache, len(corpus))
        return SpeechRows(corpus, self.locators(corpus), list(map(self._measure, corpus.tables)), self.extractor, memo)

    @stage
    def timeline(self, table: Table) -> Timeline:
        """Takes a table that is not cut into windows."""
        return Timeline(table, self._lengths_later(table), self.locator(table), self.config.cache)

    def side(self, table: Table, *, follows_links: bool = True) -> Side:
        """Returns the table as it is compared with others."""
        lengths = functools.cache(functools.partial(self.declared_lengths, table, skips=True))
        return Side(table, self.locator(table), lengths, follows_links=follows_links)

    def serves_recordings(self, table: Table) -> bool:
        """Whether a source's rows are long recordings or regions of them, and not utterances."""
        has_segments = self.sources[table.key].segments is not None
        return self._segments_as_rows == "none" and bool(has_segments or self.config.windows.train)

    def concurrent_reads(self, corpus: Corpus) -> int:
        places = [place for table in corpus.tables for place in (*self.locator(table).folders, table.first_location)]
        for table in corpus.tables:
            found = self.stages.once(("further files", table.key), functools.partial(further_files, table))
            places += [path for _, path in found]
        return self.paths.remote.options.concurrency if any(map(is_url, places)) else 1

    def require_clear_text(self, table: Table, options: Manifest) -> None:
        if self._needs_text:
            require_one_text(table, options, is_for_synthesis=False)

    def require_found(self, table: Table) -> None:
        """Refuses a mapping that leads to no column, and a path that leads to two files."""
        others, is_saved = self._mapped_alike(table.key), self.assets.are_restored
        self.notices.tell(require_mapped(table, self._options(table.key), others, is_saved=is_saved))
        self._require_one_place(table)

    @stage
    def _table_if_readable(self, key: str) -> Table | None:
        with contextlib.suppress(ManifestError, RowError, SettingsError):
            return self.table(key)
        return None

    @stage
    def _doubt_about(self, table: Table) -> str | None:
        """Returns why the table's audio or text may not be the ones that its manifest means."""
        options = self._options(table.key)
        # Its own columns no longer say how its manifest was read.
        if self.sources[table.key].segments or table.has(PARENT):
            table = self._joined(self.whole_table(table.key)).table
        try:
            self.require_found(table)
            require_fields_used(table, options, self.locator(table))
            self.require_clear_text(table, options)
        except ManifestError as error:
            return str(error)
        return None

    def _require_one_place(self, table: Table) -> None:
        if isinstance(self.sources[table.key].path, str):
            likely = self.paths.likely_folders(table, self.config.audio_root)
            require_one_place(table, self.locator(table), likely, self.config.cache)

    def _mapped_alike(self, key: str) -> Iterator[Table]:
        for other in self.readable(ROLES):
            if self._options(other.table.key).mapping == self._options(key).mapping:
                yield other.table

    def _wants_audio(self) -> bool:
        """Kaldi made the features of a feats.scp, so any other extractor needs the wav.scp."""
        return self._needs_audio or (self.assets.input_version > 1 and extractor_name(self.extractor) != "fbank")

    def _skips_bad_headers(self) -> bool:
        return self.config.on_error == "skip" or self.is_lenient or self.config.filter.exclude is not None

    def _options(self, key: str) -> Manifest:
        options = Manifest.of(self.sources[key].manifest or self.config.manifest)
        if self._audio_is_optional and any(key in keys for keys in self.splits.values()):
            return options.with_optional_audio()
        return options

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

    def _measure(self, table: Table) -> Lengths | Callable[[], Lengths]:
        """A task may read only joined columns. The audio is then never opened, unless its lengths are asked for."""
        if self._audio_is_optional and table.facts.joined and not table.has("duration"):
            return self._lengths_later(table)
        counts, unit = self.declared_lengths(table)
        return Lengths(self.share(counts), unit)

    def _lengths_later(self, table: Table) -> Callable[[], Lengths]:
        """Returns a function that can be sent to a worker."""
        settings = self.config.cache, self.extractor, self.config.n_frames_unit
        return functools.partial(
            declared_lengths, table, self.locator(table), *settings, skips=self._skips_bad_headers()
        )

    def _segmented(self, whole: Joined) -> Joined:
        table = whole.table
        source = self.sources[table.key]
        as_rows = self._segments_as_rows
        # Its only text may be in its segments.
        if as_rows == "named" and self._needs_text and not table.has("text"):
            as_rows = "all"
        # What is to be predicted must not be cut by its references, unless its source says so.
        if as_rows == "all" and self.is_only_predicted(table):
            as_rows = "named"
        segmenting = Segmenting(
            options=source.segment_options,
            paths=self.paths if source.root is None else self.paths.under(str(source.root)),
            cache=self.config.cache,
            locator=self.locator(table),
            lengths=functools.cache(functools.partial(self.declared_lengths, skips=True)),
            notices=self.notices,
        )
        return segmenting.applied(whole, as_rows)

    def _joined(self, whole: Table) -> Joined:
        return with_joins(whole, self.sources[whole.key], self.paths, self.config.cache, self._options(whole.key))

    def _selected(self, whole: Joined, source: Source) -> Table:
        select = functools.partial(selected, self.config.cache, whole, source, may_skip=self._skips_bad_headers())
        for gap in whole.gaps:
            if gap.join.on_missing == "drop":
                note = f"{gap.origin} lacks {gap.rows.sum():,} id(s) of {source.name}. Those rows are left out."
                self.notices.tell(note, is_warning=False)
        if not needs_seconds(source):
            return select(None, keeps_seconds=False)
        table = whole.table
        # The selection may leave out an unreadable row, so that is not an error yet.
        counts, unit = self.declared_lengths(table, skips=True)
        is_unknown = table.without_audio() & (counts == 0)
        if is_unknown.any() and (not table.has_audio or any(map(holds_json, table.columns))):
            raise ManifestError(
                f"{table.describe(int(is_unknown.argmax()))} has no main audio, so its Source cannot choose it by its "
                "seconds. Give such rows a duration, or use data.filter.min_seconds and max_seconds."
            )
        seconds = np.where(counts > 0, np.round(counts * unit, 9), np.nan)
        return select(seconds, keeps_seconds=unit == 1)

    def _notes(self, table: Table) -> Iterator[str]:
        if (shift := frame_seconds(self.extractor, table)) != frame_seconds(self.extractor):
            remedy = f"Set data.features.frame_shift_ms={shift * 1000:g}"
            for option in _COUNTING_FRAMES:
                if operator.attrgetter(option)(self.config):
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
