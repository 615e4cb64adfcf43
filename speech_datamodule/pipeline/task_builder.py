"""Runs a task on a work order."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from speech_datamodule.pipeline.row import Row, RowSource
from speech_datamodule.pipeline.task import Task
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.state.own_settings import names_in_code
from speech_datamodule.storage.clips import are_as_declared
from speech_datamodule.util.errors import DataError, RowError, SettingsError
from speech_datamodule.util.global_random import globals_put_back, globals_state, seed_globals
from speech_datamodule.util.reporting import log
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.batch import Batch, Usage
from speech_datamodule.workers.builder import BatchBuilder, BatchResult, BuildContext
from speech_datamodule.workers.containers import map_tensors
from speech_datamodule.workers.transport import in_shared_memory

Loaded = tuple[Row, Any]


class TaskBuilder(BatchBuilder[Loaded]):
    def __init__(self, context: BuildContext, task: Task, source: RowSource) -> None:
        super().__init__(context)
        self.task, self.source = task, source
        tables = self.corpus.tables
        self._has_bad_rows = any(table.problem_columns(needs_text=context.needs_text) for table in tables)

    def load(self, row: int, draw: Draw) -> Loaded:
        if self._has_bad_rows and (problem := self.corpus.problem(row, needs_text=self.context.needs_text)):
            raise RowError(problem)
        return (given := Row(self.source, row)), self.task.load(given, draw)

    def build(self, order: WorkOrder, result: BatchResult) -> None:
        # When reads wait for a network, loading the rows concurrently is quicker than the task's fast path.
        if self.context.concurrent_reads == 1 and not self._has_bad_rows:
            with contextlib.suppress(RowError):
                result.batch = self.task.build_batch(order, self.context.draws(order))
        rows: list[Row] = []
        if result.batch is None:
            if not (loaded := self.load_all(order, result)):
                return
            rows, result.batch = [row for row, _ in loaded], self.collate(order, loaded)
        if isinstance(result.batch, Batch):
            result.batch.skipped = [self.corpus.value("id", row) for row, _ in result.problems]
        result.usage = self.task.measure_batch(result.batch) or _usage_of(rows)

    def finished(self, order: WorkOrder) -> Any:
        """Builds the batch in this process. Any work that is normally left to the device is done on the CPU."""
        if (built := self[order]).error:
            raise built.error
        return built.batch.to("cpu") if isinstance(built.batch, Batch) else built.batch

    def collate(self, order: WorkOrder, loaded: list[Loaded]) -> Any:
        return self.task.collate([item for _, item in loaded])


class GuardedBuilder(TaskBuilder):
    """For a user's task, which may draw from the global generators, and may return a batch of any shape."""

    def __init__(self, context: BuildContext, task: Task, source: RowSource, *, expects_front_end: bool) -> None:
        super().__init__(context, task, source)
        self._expects_front_end = expects_front_end
        self._loads_on_threads = context.concurrent_reads > 1

    def load(self, row: int, draw: Draw) -> Loaded:
        if not self._loads_on_threads:
            seed_globals(draw.generator("global generators"))
        try:
            return super().load(row, draw)
        except DataError:
            raise
        except Exception as error:
            # A traceback shows these. `add_note` would need Python 3.11.
            vars(error).setdefault("__notes__", []).append(f"The row was {self.corpus.describe(row)}.")
            raise

    def build(self, order: WorkOrder, result: BatchResult) -> None:
        with globals_put_back():
            super().build(order, result)

    def load_all(self, order: WorkOrder, result: BatchResult, threads: int | None = None) -> list[Loaded]:
        if self._loads_on_threads:
            before, loaded = globals_state(), super().load_all(order, result)
            if globals_state() == before:
                return loaded
            # Threads share those generators, so their numbers would depend on which row finished first.
            log.warning(
                "%s.load draws from a global random generator, so remote rows are now read one at a time. "
                "Use draw.generator instead, so that they can be read concurrently.",
                type(self.task).__name__,
            )
            self._loads_on_threads, result.problems, result.substituted = False, [], False
        return super().load_all(order, result, threads=1)

    def collate(self, order: WorkOrder, loaded: list[Loaded]) -> Any:
        name = type(self.task).__name__
        if self._expects_front_end and not any(row.has_used_front_end for row, _ in loaded):
            problem = f"data.augment and data.transforms do nothing unless {name}.load calls row.features."
            # A task may call it for some rows only.
            if "features" not in names_in_code(self.task):
                raise SettingsError(f"{problem} Call it there, or remove those settings.")
            log.warning("%s", problem)
        self._expects_front_end = False
        self._require_within_cap(loaded)
        seed_globals(next(self.context.draws(order))[1].generator("global generators of the batch"))
        if (batch := super().collate(order, loaded)) is None:
            raise SettingsError(f"{name}.collate returned None. Return the batch.")
        return map_tensors(batch, in_shared_memory) if get_worker_info() else batch

    def _require_within_cap(self, loaded: list[Loaded]) -> None:
        """A plan cannot know that `lengths` understates what `load` returns, so that is caught here."""
        assert self.source.inputs
        cap = self.source.inputs.batching.max_seconds
        if cap is None or (len(loaded) == 1 and not self.context.is_training):
            return
        room = cap / len(loaded)
        for row, item in loaded:
            if all(read.steps * read.step_seconds <= room for read in row.reads):
                continue
            # A task may read a whole row and crop it, so only what it returned counts.
            seconds = _seconds_returned(row, item)
            if seconds > room and not are_as_declared(seconds, room):
                name = type(self.task).__name__
                raise SettingsError(
                    f"{name}.load returned {seconds:.2f} s of {self.corpus.describe(row.number)}, so its batch of "
                    f"{len(loaded)} would exceed data.batching.max_seconds={cap:g}. Make {name}.lengths return the "
                    "most seconds that load can return, or crop in load."
                )


def _seconds_returned(row: Row, item: Any) -> float:
    """Returns the length of the item's longest signal. One that could be of several reads counts as the shortest."""
    found = [0.0]

    def note(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            readings = [read.seconds_in(value.shape) for read in row.reads]
            found.append(min((seconds for seconds in readings if seconds is not None), default=0.0))
        return value

    map_tensors(item, note, note)
    return max(found)


def _usage_of(rows: list[Row]) -> Usage:
    seconds = [row.seconds_read for row in rows]
    return Usage([row.number for row in rows], seconds, max(seconds, default=0), 1.0)
