"""What the DataModules over speech manifests share: finding them, and reading and measuring their rows."""

import functools
import os
import posixpath
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.datamodules.base import CommonOptions, Group, PlannedDataModule
from speech_datamodule.datamodules.fingerprint import checksum
from speech_datamodule.datamodules.planning import Evaluation, Measured, duration_rules
from speech_datamodule.datamodules.row_lengths import FramesUnit, Lengths, declared_lengths
from speech_datamodule.datamodules.speech_rows import SpeechRows
from speech_datamodule.errors import ManifestError, SettingsError
from speech_datamodule.features.contracts import Extractor
from speech_datamodule.features.waveform import Waveform
from speech_datamodule.manifests.columns import report_unmapped
from speech_datamodule.manifests.formats import SUFFIXES, read_speech_manifest
from speech_datamodule.manifests.remote import RemoteManifests
from speech_datamodule.manifests.splits import Manifest, find_manifest
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.options import PathLike, checked
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.remote import Remote, RemoteFiles
from speech_datamodule.textfile import filled_lines
from speech_datamodule.urls import is_url

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AudioOptions(CommonOptions, total=False):
    manifest: Manifest | Group
    n_frames_unit: FramesUnit
    audio_root: PathLike | None
    allow_commands: bool
    remote: Remote | Group


class AudioDataModule(PlannedDataModule):
    features: Extractor | Waveform
    _asset_settings: ClassVar[tuple[str, ...]] = ("audio_root", "n_frames_unit", "manifest")

    def __init__(
        self,
        *,
        manifest: Manifest | Group = None,
        n_frames_unit: FramesUnit = "auto",
        audio_root: PathLike | None = None,
        allow_commands: bool = False,
        remote: Remote | Group = None,
        **common: "Unpack[CommonOptions]",
    ) -> None:
        super().__init__(**common)
        self.manifest = Manifest.of(manifest)
        self.batching.require_unset("speech is capped in seconds and rows", "max_tokens")
        self.n_frames_unit: FramesUnit = checked("data.n_frames_unit", n_frames_unit, FramesUnit)
        self.audio_root: str | None = checked("data.audio_root", audio_root, PathLike | None)
        # Never among the saved settings: a checkpoint must not be able to turn it on.
        self.allow_commands: bool = checked("data.allow_commands", allow_commands, bool)
        self._remote = RemoteFiles(Remote.of(remote), self._cache.folder)
        # From here on, no URL that might be logged or saved holds credentials.
        self._root_url, self.audio_root = (
            self._remote.hide(str(url)) if is_url(url) else url for url in (self._root_url, self.audio_root)
        )
        self._splits = {
            role: [self._remote.hide(name) if is_url(name) else name for name in names]
            for role, names in self._splits.items()
        }
        # `check` sets this, to report what would otherwise stop the reading.
        self._is_lenient = False

    @abstractmethod
    def _step_seconds(self) -> float:
        """One step of the model's input."""

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {name: getattr(self, name) for name in AudioDataModule._asset_settings}

    def _further_columns(self, table: Table) -> dict[str, str | None]:
        always_read, digests = table.content_digests(), {}
        for name in self._columns_read():
            # Paths are left out, so that a corpus can be moved.
            if (column := table.column_for(name)) != "audio" and column not in always_read:
                key = f"original {name}" if name in always_read else name
                digests[key] = table.column_digest(column, self._cache) if column else None
        return digests

    def _columns_read(self) -> list[str]:
        """Beyond those that every DataModule reads."""
        return ["channel", *self.extras]

    def _plan_facts(self, corpus: Corpus) -> dict[str, Any]:
        excluded = self._excluded(corpus)
        rows = np.zeros(0) if excluded is None else np.flatnonzero(excluded)
        return {"excluded": checksum(rows), "n_frames_unit": self.n_frames_unit}

    def _tables(self, role: str) -> list[Table]:
        return list(map(self._table, self._splits[role]))

    def _table(self, name: str) -> Table:
        return self._once(("table", name), functools.partial(self._read, name))

    def _read(self, name: str) -> Table:
        wants_audio = isinstance(self.features, Waveform)
        if url := self._url(name):
            table = self._remote_manifests().table(name, url, self.manifest, wants_audio, self._label_file)
        else:
            path = find_manifest(name, self.root, SUFFIXES)
            labels = self._label_file(path if path.is_dir() else path.parent)
            table = read_speech_manifest(self._cache, name, path, self.manifest, wants_audio, labels)
        if table.notes.get("repeated_ids") and not self._is_lenient:
            raise ManifestError(table.notes["repeated_ids"])
        if (index := table.notes["first_command"]) is not None and not self.allow_commands:
            raise SettingsError(
                f"{table.describe(index)} is read by running a command: {table.value('audio', index)!r}. "
                "If you trust this manifest, set data.allow_commands=true."
            )
        self._tell(report_unmapped(table, self.manifest))
        return table

    def _label_file(self, folder: Path | str) -> Path | None:
        return None

    def _url(self, name: str) -> str | None:
        """Of a split or a file, if it is remote."""
        if is_url(name):
            return name
        return posixpath.join(self._root_url, name) if self._root_url and not os.path.isabs(name) else None

    def _remote_manifests(self) -> RemoteManifests:
        return RemoteManifests(self._remote, self._cache, self.bad_rows.retries)

    def _file_in(self, folder: Path | str, name: str) -> Path | None:
        """A local copy if the folder is remote, and None if there is no such file."""
        if is_url(path := os.path.join(folder, name)):
            return self._remote_manifests().file(path)
        return Path(path) if os.path.exists(path) else None

    def _file(self, path: PathLike) -> Path:
        path = self._remote.hide(str(path)) if is_url(path) else os.fspath(path)
        if (url := self._url(path)) and (copy := self._remote_manifests().file(url)):
            return copy
        if url and not super()._file(path).exists():
            raise ManifestError(f"There is no file at {url}. Check the URL.")
        return super()._file(path)

    def _folders(self, table: Table) -> list[Path | str]:
        folders: list[Path | str] = []
        if self.audio_root:
            folders.append(self._url(self.audio_root) or super()._file(self.audio_root))
        if self._root_url:
            folders.append(self._root_url)
        return folders + ([table.folder] if is_url(table.manifest) else super()._folders(table))

    def _concurrent_reads(self, corpus: Corpus) -> int:
        places = [place for table in corpus.tables for place in (*self._folders(table), table.value("audio", 0))]
        return self._remote.options.concurrency if any(map(is_url, places)) else 1

    def _locator(self, table: Table) -> Locator:
        return Locator(
            self._folders(table),
            retries=self.bad_rows.retries,
            allow_commands=self.allow_commands,
            embedded=table.embedded,
            remote=self._remote,
        )

    def _declared(self, table: Table) -> Lengths:
        skips = self.on_error == "skip" or self._is_lenient or self.filter.exclude is not None
        return declared_lengths(
            table, self._locator(table), self._cache, self.features, self.n_frames_unit, skips=skips
        )

    def _rows(self, corpus: Corpus) -> SpeechRows:
        def make() -> SpeechRows:
            return SpeechRows(
                corpus, list(map(self._locator, corpus.tables)), list(map(self._declared, corpus.tables)), self.features
            )

        return self._once(("rows", *(table.name for table in corpus.tables)), make)

    def _measured(self, corpus: Corpus, stretch: float = 1.0) -> Measured:
        return Measured.in_seconds(corpus, self._rows(corpus).lengths(), self.batching, self._step_seconds(), stretch)

    def _plan_evaluation(self, corpus: Corpus) -> Evaluation:
        return self._measured(corpus).evaluation(self._excluded(corpus))

    def _excluded(self, corpus: Corpus) -> np.ndarray | None:
        if self.filter.exclude is None:
            return None
        ids = pa.array([line for _, line in filled_lines(self._file(self.filter.exclude))], pa.large_string())
        return np.concatenate([pc.is_in(table.columns["id"], ids).to_numpy(False) for table in corpus.tables])

    def _filter_rules(self, corpus: Corpus, lengths: np.ndarray) -> dict[str, np.ndarray]:
        excluded = self._excluded(corpus)
        rules = {} if excluded is None else {"listed in data.filter.exclude": excluded}
        return rules | duration_rules(lengths, self.filter)
