"""Reads speech manifests, and joins a file of frame labels to each."""

import os
from pathlib import Path

from speech_datamodule.corpus.config import ROLES
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.formats.parsers.label_files import read_label_lines
from speech_datamodule.formats.splits import short_name
from speech_datamodule.frontend.config import FrontEndConfig
from speech_datamodule.table.caching import added_columns
from speech_datamodule.table.table import Table
from speech_datamodule.tasks.audio.frame_labels import FrameLabels, LabelCutter
from speech_datamodule.util.cache import file_version
from speech_datamodule.util.errors import ManifestError, SettingsError


class AudioReader(SpeechReader):
    def __init__(self, config: FrontEndConfig, frame_labels: FrameLabels) -> None:
        super().__init__(config, config.features, needs_audio=True, segments_as_rows="none")
        if frame_labels.rate:
            self.window_grid = LabelCutter(frame_labels.rate, config.features.sample_rate).period
        self._pattern = frame_labels.file and os.fspath(frame_labels.file)

    def whole_table(self, key: str) -> Table:
        """The file has a line for every row of the manifest, so it is joined before any rows are left out."""
        table = super().whole_table(key)
        if not self._pattern or not any(key in keys for keys in self.splits.values()):
            return table
        path, is_optional = self._label_path(table), self.is_only_predicted(table)
        labelled = [other for role in ROLES[:3] for other in self.splits[role] if other != key]
        tables = map(super().whole_table, labelled)
        others = [one for one in tables if one.manifest != table.manifest and self._label_path(one) == path]
        if is_optional and (others or not path.is_file()):
            return table
        if not path.is_file():
            raise ManifestError(
                f"There is no {path.name} for the frame labels of {table.manifest}, beside it or under data.root. "
                "Check data.frame_labels.file."
            )
        if others:
            raise SettingsError(
                f"Both {table.name} and {others[0].name} would take their frame labels from {path}. Put {{split}} in "
                "data.frame_labels.file, as in {split}.km, or keep each file beside its manifest."
            )
        labels = added_columns(
            self.config.cache,
            table,
            ["frame labels", file_version(path)],
            lambda _: read_label_lines(path, table.manifest, len(table)),
        )
        return table.with_columns_of(labels)

    def _label_path(self, table: Table) -> Path:
        name = str(self._pattern).replace("{split}", short_name(Path(table.manifest)))
        return self.paths.file_beside(table.folder, name)
