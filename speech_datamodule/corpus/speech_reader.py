"""Reads speech manifests, and knows how long their rows are and where their audio is."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.cache import checksum
from speech_datamodule.corpus.lengths import FramesUnit, Lengths, declared_lengths, step_seconds
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.errors import ManifestError, SettingsError
from speech_datamodule.features.contracts import Extractor
from speech_datamodule.features.waveform import Waveform
from speech_datamodule.manifests.columns import report_unmapped
from speech_datamodule.manifests.formats import read_speech_manifest
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.options import PathLike
from speech_datamodule.settings import Settings
from speech_datamodule.source import Manifest
from speech_datamodule.storage.locations import Locator
from speech_datamodule.textfile import filled_lines
from speech_datamodule.urls import is_url


class SpeechReader(Reader):
    """Rows are read at the `extractor`'s rate. `needs_audio` chooses a Kaldi folder's wav.scp over its feats.scp."""

    def __init__(self, settings: Settings, extractor: Extractor | Waveform, *, needs_audio: bool = False) -> None:
        super().__init__(settings)
        self.run.batching.require_unset("speech is capped in seconds and rows", "max_tokens")
        self.extractor, self._needs_audio = extractor, needs_audio or isinstance(extractor, Waveform)
        self._manifest = settings.convert("manifest", Manifest.of)
        self._n_frames_unit: FramesUnit = settings.check("n_frames_unit", FramesUnit)
        self._allow_commands: bool = settings.check("allow_commands", bool)
        settings.check("audio_root", PathLike | None)
        self._audio_root = settings.convert("audio_root", lambda path: path and self.paths.without_credentials(path))

    def tables_of(self, split: str) -> list[Table]:
        return [self.table(split)]

    def table(self, name: str) -> Table:
        return self.store.once(("table", name), functools.partial(self._read, name))

    def label_file(self, folder: Path | str) -> Path | None:
        """The file that holds the labels of the Kaldi data in this folder, if it is not utt2spk."""
        return None

    def locator(self, table: Table) -> Locator:
        return Locator(
            self.paths.audio_folders(table, self._audio_root),
            retries=self.run.bad_rows.retries,
            allow_commands=self._allow_commands,
            embedded=table.embedded,
            remote=self.paths.remote,
        )

    def declared_lengths(self, table: Table) -> Lengths:
        skips = self.run.on_error == "skip" or self.is_lenient or self.run.filter.exclude is not None
        return declared_lengths(
            table, self.locator(table), self.store.cache, self.extractor, self._n_frames_unit, skips=skips
        )

    def step_seconds(self) -> float:
        """One frame of the features, or one sample of a waveform."""
        return step_seconds(self.extractor)

    def rows(self, corpus: Corpus) -> SpeechRows:
        def make() -> SpeechRows:
            locators, lengths = map(self.locator, corpus.tables), map(self.declared_lengths, corpus.tables)
            return SpeechRows(corpus, list(locators), list(lengths), self.extractor)

        return self.store.once(("rows", *(table.name for table in corpus.tables)), make)

    def excluded(self, corpus: Corpus) -> np.ndarray | None:
        """For each row, whether data.filter.exclude lists it."""
        if self.run.filter.exclude is None:
            return None
        ids = pa.array([line for _, line in filled_lines(self.paths.file(self.run.filter.exclude))], pa.large_string())
        return np.concatenate([pc.is_in(table.columns["id"], ids).to_numpy(False) for table in corpus.tables])

    def concurrent_reads(self, corpus: Corpus) -> int:
        places = [place for table in corpus.tables for place in (*self.locator(table).folders, table.value("audio", 0))]
        return self.paths.remote.options.concurrency if any(map(is_url, places)) else 1

    def column_digests(self, table: Table, names: Sequence[str]) -> dict[str, str | None]:
        always_read, digests = table.content_digests(), {}
        for name in ("channel", *names):
            # Paths are left out, so that a corpus can be moved.
            if (column := table.column_for(name)) != "audio" and column not in always_read:
                key = f"original {name}" if name in always_read else name
                digests[key] = table.column_digest(column, self.store.cache) if column else None
        return digests

    def plan_facts(self, corpus: Corpus) -> dict[str, Any]:
        excluded = self.excluded(corpus)
        rows = np.zeros(0) if excluded is None else np.flatnonzero(excluded)
        return {"excluded": checksum(rows), "n_frames_unit": self._n_frames_unit}

    def _read(self, name: str) -> Table:
        if url := self.paths.url(name):
            table = self.paths.remote_manifests().table(name, url, self._manifest, self._needs_audio, self.label_file)
        else:
            path = self.paths.manifest(name)
            labels = self.label_file(path if path.is_dir() else path.parent)
            table = read_speech_manifest(self.store.cache, name, path, self._manifest, self._needs_audio, labels)
        if table.facts.repeated_ids and not self.is_lenient:
            raise ManifestError(table.facts.repeated_ids)
        if (index := table.facts.first_command) is not None and not self._allow_commands:
            raise SettingsError(
                f"{table.describe(index)} is read by running a command: {table.value('audio', index)!r}. "
                "If you trust this manifest, set data.allow_commands=true."
            )
        self.store.tell(report_unmapped(table, self._manifest))
        return table
