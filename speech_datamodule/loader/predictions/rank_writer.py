"""Collects one rank's lines, and writes them as pieces."""

import dataclasses
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from speech_datamodule.formats import pieces
from speech_datamodule.loader.batch_loader import BatchLoader, member_of, windows_in
from speech_datamodule.loader.predictions.ledger import Start, is_current, unified
from speech_datamodule.loader.predictions.places import Places, Served
from speech_datamodule.loader.predictions.results import AS_JSON, json_results, typed_results
from speech_datamodule.loader.samplers import EvaluationSampler
from speech_datamodule.storage.output_folders import OutputFolder
from speech_datamodule.table.facts import plain_name
from speech_datamodule.util.errors import DataError, SettingsError

# A piece is written when it reaches any of these. A kill loses that many seconds, and the batch that is under way.
PIECE_SECONDS = 40.0
_PIECE_ROWS = 1 << 13
_PIECE_BYTES = 1 << 23


@dataclasses.dataclass(frozen=True, eq=False)
class PredictedSet:
    """The draws and the rows of all the sets are numbered through."""

    loader: BatchLoader
    sampler: EvaluationSampler
    places: Places
    draws: slice
    first_row: int

    @property
    def end_row(self) -> int:
        return self.first_row + len(self.sampler.builder().corpus)


def sets_of(loaders: Sequence[Any]) -> list[PredictedSet]:
    sets = []
    first_draw = 0
    first_row = 0
    for loader in loaders:
        if not isinstance(loader, BatchLoader) or not isinstance(loader.rank_sampler, EvaluationSampler):
            raise SettingsError(
                "PredictionWriter works only with speech_datamodule's evaluation loaders. Give predict the DataModule, "
                "or its predict_dataloader() unwrapped."
            )
        sampler = loader.rank_sampler
        draws = slice(first_draw, first_draw + sampler.draw_count)
        sets.append(
            PredictedSet(loader, sampler, Places(sampler, is_one_of_several=len(loaders) > 1), draws, first_row)
        )
        first_draw = draws.stop
        first_row = sets[-1].end_row
    return sets


@dataclasses.dataclass(frozen=True)
class _Lines:
    served: Served
    results: pa.RecordBatch
    draws: np.ndarray


class RankWriter:
    def __init__(
        self,
        folder: OutputFolder,
        start: Start,
        rank: int,
        is_wanted: np.ndarray,
        check: Callable[[Mapping[str, Any]], None] | None,
        *,
        as_json: bool,
        is_shared: bool,
    ) -> None:
        """`check` is given each row's results as JSON holds them, so that what is of no use is refused at once."""
        self.folder = folder
        self.written: list[pieces.Piece] = []
        self._start = start
        self._rank = rank
        self._is_wanted = is_wanted
        self._check = check
        self._as_json = as_json
        self._is_shared = is_shared
        self._schema = start.schema
        self._checked: object = None
        self._set: PredictedSet | None = None
        self._waiting: list[_Lines] = []
        self._rows = 0
        self._bytes = 0
        self._since = time.monotonic()

    def lines_of(self, predicted: PredictedSet, batch: Any, outputs: Any) -> _Lines | None:
        """Returns those that are not written yet."""
        order = predicted.loader.order
        assert order is not None
        rows, starts = windows_in(batch, predicted.sampler.builder().corpus)
        if not rows or not set(rows) <= set(order.rows.tolist()):
            raise SettingsError(
                "PredictionWriter cannot tell which rows the batch holds. Keep row.number in your task's load, and put "
                'those numbers in the batch as "rows".'
            )
        results = self._as_columns(predicted, outputs, len(rows), has_starts=starts is not None)
        served = Served(np.array(rows), None if starts is None else np.array(starts), _ends(batch, len(rows)))
        # A row that was skipped is not finished, so the next run tries it again.
        first = predicted.draws.start + order.first_draw
        is_new = self._is_wanted[first : first + len(order.rows)] & (not predicted.sampler.is_repeat(order))
        if len(rows) < len(order.rows) or not is_new.all():
            is_new &= np.isin(order.rows, rows)
            places = np.flatnonzero(np.isin(rows, order.rows[is_new]))
            served = served.take(places)
            results = results.take(places)
        draws = np.flatnonzero(is_new) + first
        return _Lines(served, results, draws) if len(draws) else None

    def add(self, predicted: PredictedSet, lines: _Lines) -> None:
        """The lines that wait must be of the same set."""
        self._set = predicted
        self._waiting.append(lines)
        self._rows += len(lines.results)
        self._bytes += lines.results.get_total_buffer_size()

    def holds_other_than(self, predicted: PredictedSet) -> bool:
        return bool(self._waiting) and self._set is not predicted

    @property
    def is_due(self) -> bool:
        is_large = self._rows >= _PIECE_ROWS or self._bytes >= _PIECE_BYTES
        return is_large or time.monotonic() - self._since >= PIECE_SECONDS

    def flush(self) -> None:
        if self._waiting:
            if self._is_shared and not is_current(self.folder, self._start.run):
                self._waiting = []
                raise DataError(
                    f"Another run has taken over {self.folder.where}, or it was removed. Run one job at a time there."
                )
            content = pieces.piece_content(self._table(), _ranges([lines.draws for lines in self._waiting]))
            name = pieces.piece_name(self._start.output, self._start.run, self._rank, len(self.written))
            self.folder.write(name, content)
            self.written.append(pieces.Piece(name, len(content)))
        self._waiting = []
        self._rows = 0
        self._bytes = 0
        self._since = time.monotonic()

    def _as_columns(self, predicted: PredictedSet, outputs: Any, count: int, *, has_starts: bool) -> pa.RecordBatch:
        if self._as_json:
            columns, names = json_results(outputs, count)
            if self._check:
                for cell in columns[AS_JSON].to_pylist():
                    self._check(json.loads(cell))
        else:
            columns = typed_results(outputs, count)
            names = set(columns)
        if not columns:
            raise SettingsError("predict_step returned an empty dict, so PredictionWriter has nothing to write.")
        results = pa.record_batch(columns)
        if self._checked != (predicted, names, results.schema):
            ours = [*predicted.places.names(has_starts=has_starts), pieces.ORDER, pieces.WHOLE, pieces.CHANNEL]
            for name in names:
                if plain_name(str(name)) in ours:
                    raise SettingsError(
                        f"predict_step returned {name!r}, which PredictionWriter adds. Leave it out, or rename it."
                    )
            self._schema = unified([*filter(None, [self._schema]), results.schema])
            self._checked = (predicted, names, results.schema)
        return results

    def _table(self) -> pa.Table:
        assert self._set
        served = Served.joined([lines.served for lines in self._waiting])
        table = self._set.places.columns(served)
        results = [pa.Table.from_batches([lines.results]) for lines in self._waiting]
        joined = pa.concat_tables(results, promote_options="permissive")
        for name in joined.column_names:
            table = table.append_column(name, joined[name])
        return table.append_column(pieces.ORDER, pa.array(served.rows + self._set.first_row))


def _ends(batch: Any, count: int) -> np.ndarray:
    ends = member_of(batch, "end_seconds")
    return np.full(count, np.nan) if ends is None else np.array(list(map(float, ends)))


def _ranges(draws: list[np.ndarray]) -> list[list[int]]:
    numbers = np.concatenate(draws)
    breaks = np.flatnonzero(np.diff(numbers) != 1)
    return np.column_stack([numbers[np.append(0, breaks + 1)], numbers[np.append(breaks, -1)] + 1]).tolist()
