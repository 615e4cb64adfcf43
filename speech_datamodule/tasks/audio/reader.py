"""Reads speech manifests, and joins a file of frame labels to each."""

import functools
import os
from pathlib import Path

from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.errors import ManifestError, SettingsError
from speech_datamodule.features.contracts import Extractor
from speech_datamodule.features.waveform import Waveform
from speech_datamodule.manifests.label_lines import read_label_lines
from speech_datamodule.manifests.splits import short_name
from speech_datamodule.manifests.table import Table, cached_table
from speech_datamodule.settings import Settings
from speech_datamodule.tasks.audio.frame_labels import FrameLabels


class AudioReader(SpeechReader):
    def __init__(self, settings: Settings, extractor: Extractor | Waveform, frame_labels: FrameLabels) -> None:
        super().__init__(settings, extractor, needs_audio=True)
        self._pattern = frame_labels.file and os.fspath(frame_labels.file)
        self._labelled = {name for role in ("train", "val", "test") for name in self.splits[role]}

    def tables_of(self, split: str) -> list[Table]:
        if not self._pattern:
            return [self.table(split)]
        return [self.store.once(("labelled table", split), functools.partial(self._joined, split, str(self._pattern)))]

    def _joined(self, split: str, pattern: str) -> Table:
        table, path = self.table(split), self._label_path(split, pattern)
        others = [name for name in sorted(self._labelled - {split}) if self._label_path(name, pattern) == path]
        if split not in self._labelled and (others or not path.is_file()):
            # Prediction needs no labels.
            return table
        if not path.is_file():
            raise ManifestError(
                f"There is no {path.name} for the frame labels of {table.manifest}, beside it or under data.root. "
                "Check data.frame_labels.file."
            )
        if others:
            raise SettingsError(
                f"The frame labels of both {split} and {others[0]} would be {path}. Put {{split}} in "
                "data.frame_labels.file, as in {split}.km, or keep each file beside its manifest."
            )
        labels = cached_table(
            self.store.cache,
            split,
            path,
            lambda _: read_label_lines(path, table.manifest, len(table)),
            ["frame labels", len(table)],
            [path],
        )
        return Table(table.name, table.manifest, table.cached, labels)

    def _label_path(self, split: str, pattern: str) -> Path:
        table = self.table(split)
        return self.paths.file_beside(table.folder, pattern.replace("{split}", short_name(Path(table.manifest))))
