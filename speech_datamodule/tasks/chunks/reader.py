"""Reads Kaldi folders whose labels are in a file of the user's choice."""

import os
from pathlib import Path

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Settings
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.features.contracts import Extractor, Waveform
from speech_datamodule.table.table import Table
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.urls import without_secrets


class LabelledReader(SpeechReader):
    def __init__(self, settings: Settings, extractor: Extractor | Waveform) -> None:
        super().__init__(settings, extractor)
        self._labels: str | None = settings.check("labels", PathLike | None)

    def label_file(self, folder: Path | str) -> Path | None:
        """Returns where the label file would be. It need not exist, since a pack holds its own labels."""
        return self.paths.file_beside(folder, self._labels) if self._labels else None

    def tables_of(self, key: str) -> list[Table]:
        table = self.table(key)
        used, wanted = table.facts.label_file, os.path.basename(without_secrets(self._labels or ""))
        has_own_column = used is None and "label" in table.facts.headers.values()
        if wanted and used != wanted and not has_own_column:
            raise SettingsError(
                f"data.labels is {wanted}, but {table.manifest} is not a Kaldi folder, and its labels are "
                f"{f'those of {used}' if used else 'its speakers'}. Pack it again with data.labels set, or name "
                "a column in data.manifest.columns.label."
            )
        return [table]
