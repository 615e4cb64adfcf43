"""Normalisation statistics: read from a file, or computed in one pass and cached."""

import array
import dataclasses
import functools
import itertools
import json
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.corpus.from_files import Derived, cached_from_files
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.features.chain import FeatureChain
from speech_datamodule.features.normalize import Moments, Statistics
from speech_datamodule.frontend.inputs import SpeechInputs
from speech_datamodule.plan.batching import Batching
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.storage.blob import FileBlob
from speech_datamodule.storage.kaldi import KaldiMatrix, is_kaldi
from speech_datamodule.storage.kaldi_files import whole_matrix
from speech_datamodule.storage.known_files import Sighting, recording
from speech_datamodule.storage.locations import parse_location
from speech_datamodule.table.table import Corpus
from speech_datamodule.util.cache import checksum
from speech_datamodule.util.errors import DataError, ManifestError, RowError
from speech_datamodule.util.limits import MAX_LINE_BYTES
from speech_datamodule.util.rng import Draw
from speech_datamodule.util.textfile import reading
from speech_datamodule.workers.builder import BatchBuilder, BuildContext
from speech_datamodule.workers.processes import each_row

Values = Callable[[int, Draw], np.ndarray]

_WENET_FIELDS = ("mean_stat", "var_stat", "frame_num")

_MOST_KEPT = 50_000


def from_kaldi(sums: np.ndarray) -> Statistics:
    """Converts Kaldi's CMVN matrix, whose first row has the sums and the count, and second the sums of squares."""
    if sums.ndim != 2 or len(sums) != 2 or sums.shape[1] < 2 or not np.isfinite(sums).all() or sums[0, -1] < 1:
        raise RowError("it is not CMVN statistics of one frame or more. Make it with compute-cmvn-stats")
    mean, mean_square = sums[:, :-1] / sums[0, -1]
    return Statistics.of(mean, np.sqrt(np.maximum(mean_square - mean**2, 0)))


def read_statistics(path: Path) -> Statistics:
    """Reads fairseq's .npz with the arrays `mean` and `std`, Kaldi's sums, or WeNet's sums in JSON."""
    if zipfile.is_zipfile(path):
        return _read_npz(path)
    file, offset, size, ranges = parse_location(str(path))
    with reading(path):
        try:
            with FileBlob(file, offset, size) as blob:
                if is_kaldi(blob):
                    return from_kaldi(_two_rows(whole_matrix(KaldiMatrix(blob, ranges), exact=True)))
                return _from_wenet(path, blob.bytes_at(0, min(blob.size, MAX_LINE_BYTES)))
        except RowError as error:
            # The error's own remedy is meant for an scp entry, so it is dropped.
            raise _not_statistics(path, str(error).partition(". ")[0]) from error


def _not_statistics(path: Path, cause: object) -> ManifestError:
    return ManifestError(
        f"{path} does not hold statistics ({cause}). Give data.normalize.stats an .npz with `mean` and `std`, "
        "the matrix from Kaldi's compute-cmvn-stats, or WeNet's global_cmvn."
    )


def _two_rows(sums: np.ndarray) -> np.ndarray:
    """WeNet also takes Kaldi's text on one line, if it has the final 0."""
    return sums.reshape(2, -1) if sums.ndim == 1 and len(sums) % 2 == 0 and not sums[-1:].any() else sums


def _from_wenet(path: Path, content: bytes) -> Statistics:
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _not_statistics(path, f"it is not an .npz, a Kaldi matrix or JSON: {error}") from error
    if missing := [name for name in _WENET_FIELDS if not isinstance(fields, dict) or name not in fields]:
        raise _not_statistics(path, f"its JSON has no {', '.join(missing)}")
    try:
        sums, squares, count = (np.array(fields[name], dtype=np.float64) for name in _WENET_FIELDS)
        if (squares < 0).any():
            raise ValueError("a sum of squares is negative")
        return from_kaldi(np.array([[*sums, count], [*squares, 0]]))
    except (ValueError, TypeError, OverflowError, RowError) as error:
        raise ManifestError(
            f"{path} does not hold usable statistics: `mean_stat` and `var_stat` must be equally long lists of finite "
            "numbers, `var_stat` not negative, and `frame_num` 1 or more. "
            "Make it again with WeNet's compute_cmvn_stats.py."
        ) from error


def _read_npz(path: Path) -> Statistics:
    try:
        with reading(path), np.load(path, allow_pickle=False) as arrays:
            mean, std = (np.asarray(arrays[name], dtype=np.float64).ravel() for name in ("mean", "std"))
    except (ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise _not_statistics(path, error) from error
    if mean.shape != std.shape or not np.isfinite([mean, std]).all() or (std < 0).any():
        raise ManifestError(
            f"{path}: `mean` and `std` must be finite and of one size, and `std` not negative. Make it again."
        )
    return Statistics.of(mean, std)


class _MomentsBuilder(BatchBuilder[tuple[str, Moments, list[Sighting]]]):
    def __init__(self, context: BuildContext, values: Values, by: str | None) -> None:
        super().__init__(context)
        self._values, self._by = values, by

    def load(self, row: int, draw: Draw) -> tuple[str, Moments, list[Sighting]]:
        with recording(of_content=True) as sightings:
            moments = Moments.of(self._values(row, draw))
        return (self._by and self.corpus.value(self._by, row)) or "", moments, sightings


def cached_moments(
    reader: SpeechReader,
    corpus: Corpus,
    rows: np.ndarray,
    values: Values,
    key: Any,
    summarize: Callable[[Moments], Any],
    by: str | None = None,
) -> dict[str, Any]:
    """Returns a summary of the moments for each value of the column `by`. With no column, all rows are under "".

    `key` must cover all that `values` depends on besides the rows and their files.
    """
    builder = _MomentsBuilder(dataclasses.replace(BuildContext.of(reader, corpus), seed=0), values, by)

    def compute(some: np.ndarray) -> Derived:
        totals: dict[str, Moments] = defaultdict(Moments)
        seen = array.array("q")
        failed: list[int] = []
        problem = ""
        for built in each_row(builder, some, reader.config.loader, "Computing statistics"):
            failed += [row for row, _ in built.problems]
            if built.problems:
                problem = built.problems[-1][1]
            for name, moments, sightings in built.batch or ():
                if totals[name].count and len(totals[name].mean) != len(moments.mean):
                    raise DataError(f"{corpus.tables[0].manifest} has features of several widths. Use one kind.")
                totals[name] += moments
                seen.extend(itertools.chain(*sightings))
        if not totals:
            raise RowError(f"No row could be read to compute statistics. The last error was: {problem}")
        return Derived({name: summarize(total) for name, total in totals.items()}, seen, failed)

    key = [key, by, reader.config.on_error, reader.assets.input_version]
    locators = reader.locators(corpus)
    return cached_from_files(reader.config.cache, "statistics", key, corpus, locators, rows, compute, of_content=True)


def corpus_statistics(
    reader: SpeechReader, corpus: Corpus, rows: np.ndarray, width: int | None, by: str | None = None
) -> dict[str, Any]:
    """Returns the statistics of the extracted features, grouped as in `cached_moments`."""
    rows = rows[~corpus.without_audio()[rows]]
    if not len(rows):
        raise ManifestError(
            f"{corpus.tables[0].manifest} has no audio column to compute statistics from. Choose "
            "data/normalize=utterance, or name a file of statistics in data.normalize.stats."
        )
    source, extraction = reader.rows(corpus), FeatureChain(reader.extractor)
    inputs = SpeechInputs(rows=source, chains=[extraction] * len(corpus.tables), width=width, batching=Batching())
    # The cache key identifies a user's extractor by its output for a second of noise that fades in from silence.
    noise = Draw(0, 0, 0).generator("trial").uniform(-1, 1, reader.extractor.sample_rate)
    noise = (noise * np.linspace(-0.1, 1, len(noise)).clip(0) ** 4).astype(np.float32)
    trial = extraction.compute(noise, Draw(0, 0, 0), None)
    key = [describe(reader.extractor), checksum(trial.ravel(), "<f4"), width, [unit for _, unit in source.declared]]
    values = functools.partial(_extracted, inputs)
    return cached_moments(reader, corpus, rows, values, key, lambda total: total.statistics().to_state(), by)


def _extracted(inputs: SpeechInputs, row: int, draw: Draw) -> np.ndarray:
    return inputs.finished(row, inputs.rows.read(row), draw)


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
