"""Runs a task on a work order."""

import contextlib
import itertools
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from speech_datamodule.corpus.expected_files import files_of_partners, files_of_row
from speech_datamodule.frontend.config import FrontEndConfig
from speech_datamodule.frontend.inputs import SpeechItem
from speech_datamodule.pipeline.row import Row, RowSource, Trace
from speech_datamodule.pipeline.task import Task
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.partners import Pool
from speech_datamodule.storage.clips import are_as_declared
from speech_datamodule.storage.opening_ahead import Expected
from speech_datamodule.util.errors import DataError, RowError, SettingsError
from speech_datamodule.util.global_random import globals_put_back, globals_state, seed_globals
from speech_datamodule.util.reporting import log
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.batch import Batch, Usage
from speech_datamodule.workers.builder import BatchBuilder, BatchResult, BuildContext
from speech_datamodule.workers.containers import DeviceFeatures, LazyInput, map_tensors
from speech_datamodule.workers.transport import in_shared_memory

Loaded = tuple[Row, Any]

_ROWS_TRIED = 200


class TaskBuilder(BatchBuilder[Loaded]):
    def __init__(self, context: BuildContext, task: Task, source: RowSource) -> None:
        super().__init__(context)
        self.task, self.source = task, source
        tables = self.corpus.tables
        self._has_bad_rows = any(table.problem_columns(needs_text=context.needs_text) for table in tables)

    def load(self, row: int, draw: Draw) -> Loaded:
        if self._has_bad_rows and (problem := self.corpus.problem(row, needs_text=self.context.needs_text)):
            raise RowError(problem)
        given = Row(self.source, row, draw)
        return given, self.task.load(given, draw)

    def expected_files(
        self, row: int, draw: Draw, groups: Container[Hashable] | None
    ) -> Iterator[tuple[Hashable, Expected]]:
        if self.source.rows:
            yield from files_of_row(self.source.rows, row, groups)
            for name, pool in self.source.partners.items():
                if isinstance(pool, Pool):
                    yield from files_of_partners(self.source.rows, name, pool, row, draw, groups)
        if self.source.inputs and self.source.inputs.augmenter:
            yield from self.source.inputs.augmenter.files(draw, groups)

    def build(self, order: WorkOrder, result: BatchResult) -> None:
        # A user's fast path would wait for a network row by row. Ours read only what is on the disk.
        may_wait = self.context.concurrent_reads > 1 and self.task.is_guarded
        if not may_wait and not self._has_bad_rows:
            with contextlib.suppress(RowError):
                result.batch = self.task.build_batch(order, self.context.draws(order))
        rows: list[Row] = []
        if result.batch is None:
            if not (loaded := self.load_all(order, result)):
                return
            rows, result.batch = [row for row, _ in loaded], self.collate(order, loaded)
        if isinstance(result.batch, Batch):
            result.batch.skipped = [self.corpus.value("id", row) for row, _ in result.problems]
        result.usage = self.usage(result.batch, rows)
        if result.usage.step_seconds is None and self.source.rows:
            result.audio = [(row.number, row.trace.all_seconds) for row in rows if row.trace.all_seconds]

    def usage(self, batch: Any, rows: list[Row]) -> Usage:
        measured = self.task.measure_batch(batch)
        if measured is None:
            usage = self._usage_of(rows)
            if self.source.inputs and self.source.inputs.batching.packed and usage.lengths:
                return usage._replace(padded_length=sum(usage.lengths) / len(usage.lengths))
            return usage
        if not (isinstance(measured, tuple) and len(measured) == 4 and all(map(_is_sized, measured[:2]))):
            raise SettingsError(
                f"{type(self.task).__name__}.measure_batch returned {str(measured)[:80]}. Return None, or (a list of "
                "the rows' numbers, a list of their lengths, the padded length, the seconds in one step)."
            )
        return Usage(*measured)

    def _usage_of(self, rows: list[Row]) -> Usage:
        numbers = [row.number for row in rows]
        inputs = self.source.inputs
        if any(row.trace.clips for row in rows):
            return self._usage_of_clips(rows)
        if inputs and any(row.trace.lazy_steps for row in rows):
            step = inputs.step_seconds
            padded = inputs.padded_steps(max(row.trace.lazy_steps for row in rows))
            lengths = [row.trace.lazy_steps * step + row.trace.partner_seconds for row in rows]
            return Usage(numbers, lengths, padded * step + max(row.trace.partner_seconds for row in rows), 1.0)
        seconds = [row.trace.all_seconds for row in rows]
        return Usage(numbers, seconds, max(seconds, default=0), 1.0)

    def _usage_of_clips(self, rows: list[Row]) -> Usage:
        """Clips are likely to be padded one by one, unless they go with a main audio."""
        if any(row.trace.seconds for row in rows):
            read = [(row.number, row.trace.all_seconds) for row in rows]
        else:
            read = [(row.number, clip.seconds_read) for row in rows for clip in row.trace.clips if clip.seconds_read]
        lengths = [seconds for _, seconds in read]
        padded = max(lengths, default=0.0)
        lazy_steps = max(row.trace.lazy_steps for row in rows)
        if self.source.inputs and lazy_steps:
            padded = max(padded, self.source.inputs.padded_steps(lazy_steps) * self.source.inputs.step_seconds)
        return Usage([number for number, _ in read], lengths, padded, 1.0)

    def finished(self, order: WorkOrder) -> Any:
        """Builds the batch in this process. Any work that is normally left to the device is done on the CPU."""
        if (built := self[order]).error:
            raise built.error
        return computed_here(built.batch)

    def collate(self, order: WorkOrder, loaded: list[Loaded]) -> Any:
        return self.task.collate([item for _, item in loaded])


def computed_here(batch: Any) -> Any:
    """Does on the CPU any work that was left to the device."""
    if isinstance(batch, Batch):
        return batch.to("cpu")
    return map_tensors(batch, DeviceFeatures.computed, kind=DeviceFeatures)


class GuardedBuilder(TaskBuilder):
    """For a task that may draw from the global generators, overlook a setting, or return a batch of any shape."""

    def __init__(
        self, context: BuildContext, task: Task, source: RowSource, config: FrontEndConfig, uncounted: frozenset[int]
    ) -> None:
        """`uncounted` are the rows for which the task's `tokens` raised `RowError`."""
        super().__init__(context, task, source)
        self._uncounted = uncounted
        self._fixed_seconds = config.batching.pad_to_seconds
        self._cap = config.batching.seconds_cap
        self._is_packed = config.batching.packed
        # The default cap on seconds need not hold for clips if the user has sized the batches in another way.
        has_other_cap = config.has_default_cap and (config.batching.max_rows or config.batching.max_tokens)
        self._plans_clips = bool(has_other_cap) or any(
            getattr(type(task), name) is not getattr(Task, name) for name in ("lengths", "plan_batches")
        )
        self._lazy_setting = _setting_of_lazy_inputs(config)
        self._expects_features = config.has_transforms and context.is_training
        self._may_use_threads = True
        self._loads_on_threads = False

    def load(self, row: int, draw: Draw) -> Loaded:
        if not self._loads_on_threads:
            seed_globals(draw.generator("global generators"))
        try:
            if row in self._uncounted:
                self.task.tokens(Row(self.source, row))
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

    def load_on_threads(self, draws: list[tuple[int, Draw]], threads: int) -> Iterable[tuple[int, Loaded | RowError]]:
        if self._may_use_threads:
            before = globals_state()
            self._loads_on_threads = True
            try:
                loaded = list(super().load_on_threads(draws, threads))
            finally:
                self._loads_on_threads = False
            if globals_state() == before:
                return loaded
            # Threads share those generators, so their numbers would depend on which row finished first.
            log.warning(
                "%s.load draws from a global random generator, so remote rows that cannot be fetched ahead are now "
                "read one at a time. Use draw.generator instead, so that they can be read concurrently.",
                type(self.task).__name__,
            )
            self._may_use_threads = False
        return super().load_on_threads(draws, 1)

    def collate(self, order: WorkOrder, loaded: list[Loaded]) -> Any:
        name = type(self.task).__name__
        traces = [trace for row, _ in loaded for trace in (row.trace, *row.trace.partners)]
        self._require_settings_used(order, traces)
        self._require_within_cap(loaded)
        self._require_within_padding(loaded)
        seed_globals(next(self.context.draws(order))[1].generator("global generators of the batch"))
        if (batch := super().collate(order, loaded)) is None:
            raise SettingsError(f"{name}.collate returned None. Return the batch.")
        if any(trace.lazy_steps for trace in traces):
            map_tensors(batch, self._refuse_unpadded, kind=LazyInput)
        return map_tensors(batch, in_shared_memory) if get_worker_info() else batch

    def _refuse_unpadded(self, _: LazyInput) -> None:
        raise SettingsError(
            f"{type(self.task).__name__}.collate returned what row.inputs gave. Give those to pad, which computes them."
        )

    def _require_settings_used(self, order: WorkOrder, traces: list[Trace]) -> None:
        """Looks at the first batch. A task may want features for some rows only, so others are tried too."""
        name = type(self.task).__name__
        every = itertools.chain(traces, self._other_traces(order))
        if self._lazy_setting:
            if not any(one.lazy_steps for one in every):
                raise SettingsError(
                    f"{self._lazy_setting} does nothing unless {name}.load calls row.inputs, and collate gives the "
                    "results to pad or concatenate. Do that, or remove the setting."
                )
        elif self._expects_features and not any(one.has_features or one.lazy_steps for one in every):
            raise SettingsError(
                f"data.augment and data.transforms do nothing unless {name}.load calls row.features or row.inputs. "
                "Call one there, or remove those settings."
            )
        self._lazy_setting = None
        self._expects_features = False

    def _other_traces(self, order: WorkOrder) -> Iterator[Trace]:
        """Loads rows from all over the split, each with a draw of its own."""
        rows = np.linspace(0, len(self.corpus) - 1, _ROWS_TRIED).astype(np.int64)
        for row, draw in self.context.draws(WorkOrder(rows, order.epoch, 0)):
            try:
                loaded, _ = self.load(row, draw)
            except RowError:
                continue
            yield loaded.trace

    def _require_within_cap(self, loaded: list[Loaded]) -> None:
        """A plan cannot know that `lengths` understates what `load` returns, so that is caught here."""
        cap = self._cap
        if cap is None or (len(loaded) == 1 and not self.context.is_training):
            return
        if not self._plans_clips:
            self._require_few_clips(cap, loaded)
        if self._is_packed:
            self._require_sum_within(cap, loaded)
            return
        room = cap / len(loaded)
        for row, item in loaded:
            if not row.trace.lazy_steps and all(one.steps * one.step_seconds <= room for one in row.trace.reads):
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

    def _require_few_clips(self, cap: float, loaded: list[Loaded]) -> None:
        """A row with no main audio is planned at 0 seconds, whatever clips it has."""
        seconds = sum(row.trace.all_seconds for row, _ in loaded if row.trace.clips and not row.seconds)
        if seconds > cap and len(loaded) > 1:
            name = type(self.task).__name__
            raise SettingsError(
                f"{name}.load read {seconds:.0f} s of clips for one batch, which exceeds data.batching.max_seconds="
                f"{cap:g}. Give {name} a method lengths(split) that returns split.clip_seconds of their column."
            )

    def _require_sum_within(self, cap: float, loaded: list[Loaded]) -> None:
        seconds = sum(_seconds_returned(row, item) for row, item in loaded)
        # Each row's length in the manifest may have been rounded.
        if seconds > cap and not are_as_declared(seconds / len(loaded), cap / len(loaded)):
            name = type(self.task).__name__
            raise SettingsError(
                f"{name}.load returned {seconds:.2f} s for a pack of {len(loaded)} rows, which exceeds "
                f"data.batching.max_seconds={cap:g}. Make {name}.lengths return the most seconds that load can return, "
                "or crop in load."
            )

    def _require_within_padding(self, loaded: list[Loaded]) -> None:
        most = self._fixed_seconds
        if not (most and self.context.is_training and self.source.inputs):
            return
        for row, _ in loaded:
            seconds = row.trace.lazy_steps * self.source.inputs.step_seconds
            if seconds > most and not are_as_declared(seconds, most):
                name = type(self.task).__name__
                raise SettingsError(
                    f"{name}.load returned {seconds:.2f} s of {self.corpus.describe(row.number)}, which exceeds "
                    f"data.batching.pad_to_seconds={most:g}. Make {name}.lengths return the most seconds that load "
                    "can return, or crop in load."
                )


def _setting_of_lazy_inputs(config: FrontEndConfig) -> str | None:
    """Returns the key of a setting that only `pad` can apply."""
    if config.features_on_device:
        return "data.features_on_device"
    for name in ("pad_to_multiple", "pad_to_seconds", "fixed_length"):
        if getattr(config.batching, name):
            return f"data.batching.{name}"
    return None


def _seconds_returned(row: Row, item: Any) -> float:
    """Returns the length of the item's longest signal. One that could be of several reads counts as the shortest."""
    found = [0.0]

    def note(value: Any) -> Any:
        if isinstance(value, SpeechItem):
            found.append(len(value) * value.inputs.step_seconds)
        elif isinstance(value, torch.Tensor | np.ndarray):
            readings = [read.seconds_in(value.shape) for read in row.trace.reads]
            found.append(min((seconds for seconds in readings if seconds is not None), default=0.0))
        return value

    map_tensors(item, note, note)
    return max(found)


def _is_sized(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray | torch.Tensor)
