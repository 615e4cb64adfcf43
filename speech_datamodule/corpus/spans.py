"""Says which rows are spans of one recording, and where in it each lies."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.derived import READING_THREADS
from speech_datamodule.corpus.lengths import Lengths, read_header
from speech_datamodule.storage.locations import Locator
from speech_datamodule.table.blocks import Column
from speech_datamodule.table.facts import GAIN, INNER_SECONDS, LOWEST_RATE, SPEED, VIEW_START
from speech_datamodule.table.segment_cells import TOLERANCE_SECONDS
from speech_datamodule.table.table import Table
from speech_datamodule.util.parallel import map_in_order


class Spans(NamedTuple):
    """A recording is a file as its rows hear it, so a copy at another speed is another one, with its own times."""

    recordings: np.ndarray
    starts: np.ndarray
    # 0 for a row that cannot be read.
    seconds: np.ndarray
    is_whole_file: np.ndarray
    # Whether the row has silence that is not in its file.
    is_padded: np.ndarray

    @property
    def ends(self) -> np.ndarray:
        return self.starts + self.seconds

    @property
    def most_seconds(self) -> np.ndarray:
        """A row that cannot be read keeps all its segments, so that it is found to be bad and does not vanish."""
        return np.where(self.seconds > 0, self.seconds, np.inf)


def spans_of(table: Table, lengths: Lengths, locator: Locator) -> Spans:
    seconds = lengths.counts * float(lengths.unit)
    starts = starts_in_files(table, np.arange(len(table)), locator, seconds)
    is_whole_file = np.isnan(starts)
    starts[is_whole_file] = 0
    is_padded = np.zeros(len(table), bool)
    if table.has(VIEW_START):
        views = table.columns[VIEW_START].to_numpy()
        is_whole_file &= np.isnan(views)
        is_padded = (views < 0) | (views + seconds > table.columns[INNER_SECONDS].to_numpy() + TOLERANCE_SECONDS)
        starts += np.nan_to_num(views)
    return Spans(recordings_of(table), starts, seconds, is_whole_file, is_padded)


def recordings_of(table: Table) -> np.ndarray:
    """Numbers the recordings in the order in which they first come."""
    codes = codes_of(table.columns["audio"])
    for name in filter(table.has, (SPEED, GAIN, LOWEST_RATE)):
        codes = combined(codes, codes_of(table.columns[name]))
    return codes


def speeds_of(table: Table, indices: np.ndarray) -> np.ndarray:
    """Returns how much faster than their files those rows are heard."""
    return np.nan_to_num(table.numbers(SPEED, indices), nan=1)


def codes_of(cells: Column) -> np.ndarray:
    """Numbers the distinct values in the order in which they first come."""
    if isinstance(cells, pa.DictionaryArray):
        cells = cells.indices
    coded = pc.dictionary_encode(cells)
    return (coded.combine_chunks() if isinstance(coded, pa.ChunkedArray) else coded).indices.to_numpy()


def combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns a code for each distinct pair of codes."""
    return codes_of(pa.array((first.astype(np.int64) << 32) + second))


def firsts_of(codes: np.ndarray) -> np.ndarray:
    """Returns where each code first comes, for codes that are numbered in that order."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def starts_in_files(table: Table, indices: np.ndarray, locator: Locator, seconds: np.ndarray) -> np.ndarray:
    """Returns where those rows start in their files, or NaN for all of a file. `seconds` is their lengths."""
    starts = table.numbers("start", indices)
    if not table.has("first_sample") and not table.has("last_sample"):
        return starts
    firsts = table.numbers("first_sample", indices).clip(0)
    lasts = table.numbers("last_sample", indices)
    # A span's samples and its seconds give the file's rate.
    has_end = (lasts > firsts) & np.isnan(table.numbers(VIEW_START, indices))
    starts[has_end] = (firsts * seconds / np.maximum(lasts - firsts, 1))[has_end]
    others = np.flatnonzero(((firsts > 0) | (lasts > 0)) & ~has_end & (seconds > 0))
    headers = map_in_order(lambda index: read_header(table, locator, index), indices[others].tolist(), READING_THREADS)
    starts[others] = firsts[others] / np.array([max(header.sample_rate, 1) for header in headers])
    return starts
