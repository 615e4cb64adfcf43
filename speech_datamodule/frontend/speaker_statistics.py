"""The statistics of a row's speaker."""

from collections.abc import Mapping

from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.errors import RowError
from speech_datamodule.features.normalize import Statistics
from speech_datamodule.frontend.statistics import from_kaldi
from speech_datamodule.storage.kaldi_files import whole_matrix

_MOST_KEPT = 50_000


class SpeakerStatistics:
    """Reads a speaker's statistics from the folder's cmvn.scp if it has one, and otherwise uses the computed ones."""

    def __init__(self, rows: SpeechRows, computed: Mapping[str, Statistics]) -> None:
        self._rows, self._computed = rows, computed
        self._read: dict[tuple[int, str], Statistics] = {}

    def __call__(self, row: int) -> Statistics:
        corpus = self._rows.corpus
        location, number = corpus.value("cmvn", row), corpus.locate(row)[0]
        if not location:
            speaker = corpus.value("speaker", row)
            if location == "" or speaker not in self._computed:
                raise RowError(f"its speaker {speaker!r} has no statistics. Add them to cmvn.scp, or fix their rows.")
            return self._computed[speaker]
        if (number, location) not in self._read:
            if len(self._read) >= _MOST_KEPT:
                self._read.clear()
            locator = self._rows.locators[number]
            self._read[number, location] = locator.read(
                location, lambda source: from_kaldi(whole_matrix(source, exact=True))
            )
        return self._read[number, location]
