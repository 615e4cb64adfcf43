"""Reads a batch's plain WAV files in one call of native/wav.c. In Python, a short one costs more to open than to read.

Whatever is not just as declared is left unread. The usual reader then serves it, or says what is wrong with it.
"""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from speech_datamodule import native
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.storage.blob import HEAD_BYTES, MemoryBlob
from speech_datamodule.storage.clips import are_as_declared, longest_as_declared
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.opening_ahead import SLOW_SECONDS, are_opens_quick
from speech_datamodule.table.facts import ALTERATIONS, FILE_SECONDS
from speech_datamodule.table.strings import edges_and_bytes
from speech_datamodule.table.table import Table
from speech_datamodule.util.errors import ChangedError, RowError
from speech_datamodule.util.memory import recycled
from speech_datamodule.util.reporting import name_some, watched
from speech_datamodule.util.urls import is_url

# As in wav.c, which fills in the last three.
_FIELDS = ("name_start", "name_stop", "first", "most", "place", "count", "file_samples", "file_bytes")
_WAV = np.dtype([(name, np.int64) for name in _FIELDS])
# A longer row gains nothing, and is checked against its file before memory is taken for it.
_LONGEST_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class WavBatch:
    """Row k is the `counts[k]` of `samples` from `places[k]` on. A count of 0 is a row that was not read."""

    samples: np.ndarray
    places: np.ndarray
    counts: np.ndarray

    def signals(self) -> list[np.ndarray | None]:
        spans = zip(self.places.tolist(), self.counts.tolist(), strict=True)
        return [self.samples[place : place + count] if count else None for place, count in spans]

    def cut(self, starts: np.ndarray, sizes: np.ndarray) -> "WavBatch":
        return WavBatch(self.samples, self.places + starts, sizes)

    def widen(self, order: np.ndarray, out: np.ndarray) -> None:
        """Fills a padded batch of floats with the rows in that order."""
        library = native.kernels_for(out)
        assert library and out.shape[0] == len(order) and out.shape[1] >= self.counts.max()
        rows = np.column_stack([self.places[order], self.counts[order]])
        library.widen_rows(self.samples.ctypes.data, rows.ctypes.data, *out.shape, out.ctypes.data)


class WavReader:
    def __init__(self, rows: SpeechRows) -> None:
        self._rows = rows
        self._rate = rows.extractor.sample_rate
        self._folders = list(map(_folders_if_plain, rows.corpus.tables, rows.locators))

    def read(self, rows: np.ndarray) -> WavBatch | None:
        """Returns None if it can read no row."""
        if not (any(self._folders) and native.kernels() and are_opens_quick()):
            return None
        parts = [part for part in self._rows.corpus.by_table(rows) if self._folders[part[0]]]
        seconds = self._rows.seconds_of(rows)
        seconds[~(seconds <= _LONGEST_SECONDS)] = 0
        # One more than fits shows that a file is longer than it may be.
        room = np.where(seconds > 0, longest_as_declared(seconds) * self._rate + 2, 0).astype(np.int64)
        places = np.cumsum(room) - room
        batch = WavBatch(recycled([int(room.sum())], np.int16), places, np.zeros(len(rows), np.int64))
        for number, which, indices in parts:
            wavs = np.zeros(len(indices), _WAV)
            wavs["most"] = room[which]
            wavs["place"] = places[which]
            batch.counts[which] = self._read_table(number, indices, seconds[which], wavs, batch.samples)
        return batch if batch.counts.any() else None

    def _read_table(
        self, number: int, indices: np.ndarray, seconds: np.ndarray, wavs: np.ndarray, out: np.ndarray
    ) -> np.ndarray:
        """Returns each row's number of samples, or 0."""
        table = self._rows.corpus.tables[number]
        edges, names = edges_and_bytes(table.columns["audio"])
        wavs["name_start"] = edges[indices]
        wavs["name_stop"] = edges[indices + 1]
        if table.has("start"):
            starts = table.numbers("start", indices)
            is_span = starts >= 0
            wavs["first"] = np.rint(np.where(is_span, starts, 0).clip(max=1e9) * self._rate)
            wavs["most"][is_span] = np.rint(seconds[is_span] * self._rate)
            wavs["most"][starts < 0] = 0
        heads = np.empty((len(wavs), HEAD_BYTES), np.uint8)
        library = native.kernels()
        assert library
        arguments = self._folders[number], names.ctypes.data, wavs.ctypes.data, len(wavs), self._rate, SLOW_SECONDS
        watched(lambda: library.read_wavs(*arguments, heads.ctypes.data, out.ctypes.data), _files_of, (table, indices))

        is_good = (wavs["count"] > 0) & are_as_declared(wavs["count"] / self._rate, seconds)
        if table.has(FILE_SECONDS):
            stated = table.numbers(FILE_SECONDS, indices)
            is_good &= np.isnan(stated) | are_as_declared(wavs["file_samples"] / self._rate, stated)
        if table.has("channel"):
            is_good &= table.numbers("channel", indices) <= 0
        if not self._rows.locators[number].known.is_idle():
            is_good &= _are_known(self._rows.locators[number], table.texts("audio", indices), heads, wavs, is_good)
        return wavs["count"] * is_good


def _folders_if_plain(table: Table, locator: Locator) -> bytes | None:
    """Returns the folders as wav.c takes them, if the table's rows are likely to be local WAV files as they are."""
    is_altered = any(map(table.has, (*ALTERATIONS, "first_sample", "last_sample")))
    if is_altered or table.facts.conventions.truncates_times or table.facts.conventions.channel:
        return None
    if not table.first_location.lower().endswith(".wav") or table.columns["audio"].type != pa.large_string():
        return None
    if any(map(is_url, [table.first_location, *locator.folders])) or not all(locator.folders):
        return None
    return b"".join(os.fsencode(folder) + b"\0" for folder in locator.folders)


def _are_known(
    locator: Locator, locations: Sequence[str] | np.ndarray, heads: np.ndarray, wavs: np.ndarray, is_read: np.ndarray
) -> bool:
    """Whether the files are those that the cached lengths and statistics came from."""
    try:
        for location, head, size, was_read in zip(
            locations, heads, wavs["file_bytes"].tolist(), is_read.tolist(), strict=True
        ):
            if was_read:
                start = MemoryBlob(head[:size].tobytes())
                start.size = size
                locator.known.check(location, start)
    except (ChangedError, RowError):
        return False
    return True


def _files_of(rows: tuple[Table, np.ndarray]) -> str:
    table, indices = rows
    return f"one of {name_some(table.texts('audio', indices))}"
