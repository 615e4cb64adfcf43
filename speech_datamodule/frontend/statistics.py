"""Normalisation statistics: read from a file, or computed in one pass and cached."""

import dataclasses
import functools
import hashlib
import zipfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.errors import DataError, ManifestError, RowError
from speech_datamodule.features.normalize import Moments, Statistics
from speech_datamodule.features.pipeline import Pipeline
from speech_datamodule.frontend.inputs import SpeechInputs
from speech_datamodule.loading.builder import BatchBuilder, BuildContext
from speech_datamodule.loading.one_pass import each_row
from speech_datamodule.manifests.table import Corpus
from speech_datamodule.resume.checkpoint import describe
from speech_datamodule.rng import Draw
from speech_datamodule.sampling.batching import Batching
from speech_datamodule.storage.kaldi_files import whole_matrix
from speech_datamodule.storage.locations import Locator
from speech_datamodule.textfile import reading


def from_kaldi(sums: np.ndarray) -> Statistics:
    """The sums and the count, then the sums of squares."""
    if sums.ndim != 2 or len(sums) != 2 or sums.shape[1] < 2 or not np.isfinite(sums).all() or sums[0, -1] < 1:
        raise RowError("it is not CMVN statistics of one frame or more. Make it with compute-cmvn-stats")
    mean, mean_square = sums[:, :-1] / sums[0, -1]
    return Statistics.of(mean, np.sqrt(np.maximum(mean_square - mean**2, 0)))


def read_statistics(path: Path) -> Statistics:
    """fairseq's .npz with the arrays `mean` and `std`, or Kaldi's sums."""
    if not zipfile.is_zipfile(path):
        return Locator([path.parent]).read(str(path), lambda source: from_kaldi(whole_matrix(source, exact=True)))
    try:
        with reading(path), np.load(path, allow_pickle=False) as arrays:
            mean, std = (np.asarray(arrays[name], dtype=np.float64).ravel() for name in ("mean", "std"))
    except (ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise ManifestError(
            f"{path} does not hold statistics ({error}). Give an .npz with `mean` and `std`."
        ) from error
    if mean.shape != std.shape or not np.isfinite([mean, std]).all() or (std < 0).any():
        raise ManifestError(
            f"{path}: `mean` and `std` must be finite and of one size, and `std` not negative. Make it again."
        )
    return Statistics.of(mean, std)


class _MomentsBuilder(BatchBuilder[tuple[str, Moments]]):
    def __init__(self, context: BuildContext, values: Callable[[int, Draw], np.ndarray], by: str | None) -> None:
        super().__init__(context)
        self._values, self._by = values, by

    def load(self, row: int, draw: Draw) -> tuple[str, Moments]:
        return (self._by and self.corpus.value(self._by, row)) or "", Moments.of(self._values(row, draw))


def compute_moments(
    reader: SpeechReader,
    corpus: Corpus,
    rows: np.ndarray,
    values: Callable[[int, Draw], np.ndarray],
    by: str | None = None,
) -> dict[str, Moments]:
    """For each value of the column `by`, or for all rows under the empty name."""
    totals: dict[str, Moments] = defaultdict(Moments)
    problem = ""
    builder = _MomentsBuilder(dataclasses.replace(BuildContext.of(reader, corpus), seed=0), values, by)
    for built in each_row(builder, rows, reader.run.loader, "Computing statistics"):
        problem = built.problems[-1][1] if built.problems else problem
        for name, moments in built.batch or ():
            if totals[name].count and len(totals[name].mean) != len(moments.mean):
                raise DataError(f"{corpus.tables[0].manifest} has features of several widths. Use one kind.")
            totals[name] += moments
    if not totals:
        raise DataError(f"No row could be read to compute statistics. The last: {problem}")
    return totals


def corpus_statistics(
    reader: SpeechReader, corpus: Corpus, rows: np.ndarray, width: int | None, by: str | None = None
) -> dict[str, Any]:
    """Of the extracted features, as `compute_moments` groups them. They are cached."""
    source, extraction = reader.rows(corpus), Pipeline(reader.extractor)
    inputs = SpeechInputs(rows=source, pipelines=[extraction] * len(corpus.tables), width=width, batching=Batching())
    # A user's extractor is known by what it makes of a second of noise.
    noise = Draw(0, 0, 0).generator("trial").uniform(-1, 1, reader.extractor.sample_rate).astype(np.float32)
    trial = extraction.compute(noise, Draw(0, 0, 0), None).std().item()
    key = [
        [[table.cached.name, locator.folders] for table, locator in zip(corpus.tables, source.locators, strict=True)],
        [hashlib.sha256(rows.tobytes()).hexdigest(), by],
        [describe(reader.extractor), f"{trial:.4g}", reader.run.on_error],
    ]

    def compute() -> dict[str, Any]:
        moments = compute_moments(reader, corpus, rows, functools.partial(_extracted, inputs), by)
        return {name: total.statistics().to_state() for name, total in moments.items()}

    return reader.store.cache.value("statistics", key, compute)


def _extracted(inputs: SpeechInputs, row: int, draw: Draw) -> np.ndarray:
    return inputs.finished(row, inputs.rows.read(row), draw)
