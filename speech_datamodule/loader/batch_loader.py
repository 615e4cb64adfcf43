"""The DataLoader that every DataModule returns."""

import dataclasses
import functools
import operator
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from speech_datamodule.config.options import checked
from speech_datamodule.loader.accelerate_state import AccelerateState
from speech_datamodule.loader.cursor import Pass
from speech_datamodule.loader.equal_steps import with_equal_steps
from speech_datamodule.loader.frameworks.accelerate import AccelerateFramework
from speech_datamodule.loader.frameworks.base import Framework, Served
from speech_datamodule.loader.frameworks.fabric import FabricFramework
from speech_datamodule.loader.run import Run
from speech_datamodule.loader.samplers import EvaluationSampler, RankSampler, TrainingSampler
from speech_datamodule.loader.skips import SetPass
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.table.facts import WINDOW_START
from speech_datamodule.table.table import Corpus
from speech_datamodule.util.errors import DataError, SettingsError
from speech_datamodule.util.reporting import each_watched, name_some
from speech_datamodule.workers.batch import Usage
from speech_datamodule.workers.builder import Assignment, BatchBuilder, BatchResult, assignments
from speech_datamodule.workers.processes import fetched, loader_arguments

_MOST_IDS_NAMED = 32


class BatchLoader(DataLoader):
    """Lightning rebuilds a loader for `predict` and `overfit_batches`, from our attributes and its own sampler."""

    def __init__(
        self, dataset: BatchBuilder, *, rank_sampler: RankSampler, sampler: Any = None, **arguments: Any
    ) -> None:
        # Only overfit_batches passes another sampler, and it wants the same batches every time.
        self.rank_sampler = rank_sampler if sampler is None or sampler is rank_sampler else rank_sampler.unchanging()
        # The latest batch's order, how long it kept its caller waiting, and how much data it held.
        self.order: WorkOrder | None = None
        self.fetch_seconds = 0.0
        self.usage: Usage | None = None
        self.audio_read: Sequence[tuple[int, float]] = ()
        self._has_worker_start = False
        self._framework = Framework()
        arguments |= {
            # One work order to a batch. With None there is no batch sampler, and DeepSpeed's set-up needs one.
            "batch_size": 1,
            "batch_sampler": None,
            "collate_fn": operator.itemgetter(0),
            # With no generator of its own, each pass would draw a number from the model's.
            "generator": torch.Generator(),
        }
        super().__init__(dataset, sampler=self.rank_sampler, **arguments)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.rank_sampler.is_training:
            self.rank_sampler.run.loop.is_pass_pending = True
        return self._framework.hand_over(self.served(), self.rank_sampler.require_equal_steps)

    def served(self) -> Iterator[Served]:
        # A generator, so that nothing starts until Lightning has restored its position and asks for a batch.
        rank_sampler = self.rank_sampler
        run = rank_sampler.run
        current, counted_as = rank_sampler.begin()
        self._update_workers()
        # A callback that iterates over the loader must not disturb the training loop's persistent workers.
        results = self._checked(
            fetched(self._get_iterator if current.is_peek else super().__iter__), current, counted_as
        )
        may_lose_steps = run.pipeline.config.on_error == "skip" and rank_sampler.num_replicas > 1
        if may_lose_steps and isinstance(rank_sampler, EvaluationSampler) and rank_sampler.keeps_steps_equal:
            builder = rank_sampler.builder()
            results = with_equal_steps(results, current.orders, builder, rank_sampler.report_missing_steps)
        is_trained_on = rank_sampler.is_training and not current.is_peek
        asked_at = time.perf_counter()
        for step, built in enumerate(built for built in results if built.batch is not None):
            assert built.order
            # Not at the first batch, which one rank may look at alone.
            if is_trained_on and step == 1:
                run.compare_ranks_in_plain_loop()
            if is_trained_on and run.pipeline.config.seed_model:
                run.loop.seed_for_batch(built.order)
            current.reached(current.first_batch + step + 1)
            self.fetch_seconds, self.usage = time.perf_counter() - asked_at, built.usage
            self.audio_read = built.audio
            self.order = built.order
            skipped_rows = [row for row, _ in built.problems]
            yield Served(built.batch, built.order, skipped_rows, is_last=step + 1 == len(current.orders))
            asked_at = time.perf_counter()
        current.finished()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next training pass. Under Lightning's Trainer, that is the Trainer's to choose."""
        epoch = checked("set_epoch's epoch", epoch, int)
        if epoch < 0:
            raise SettingsError(f"set_epoch was given {epoch}. Epochs are counted from 0.")
        if self.rank_sampler.is_training and not self.rank_sampler.run.loop.is_fitting:
            self.rank_sampler.run.set_epoch(epoch)

    def join(self, framework: Framework) -> None:
        self._framework = framework
        self.rank_sampler.join(framework)

    @property  # type: ignore[override]
    def sampler(self) -> RankSampler:
        framework = FabricFramework.calling(sys._getframe(1))
        if framework:
            self.join(framework)
        return self.rank_sampler

    @sampler.setter
    def sampler(self, sampler: RankSampler) -> None:
        # Fabric's wrapper copies a loader's attributes.
        vars(self)["sampler"] = sampler

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Always true to `prepare`, which would otherwise build another loader and shard it again."""
        framework = AccelerateFramework.calling(sys._getframe(1))
        if framework:
            self.join(framework)
            AccelerateState.attach_to(framework.accelerator)
        return isinstance(self._framework, AccelerateFramework)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    @property
    def _index_sampler(self) -> "_Indices":
        """What torch's iterators read. The public samplers refuse, since a pass needs all of `__iter__`."""
        return _Indices(self.rank_sampler, self.num_workers)

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """The DataModule's state. Empty under Lightning's Trainer, where it is saved elsewhere in the checkpoint.

        With `steps`, it is the state after that many batches of this pass.
        """
        run = self.rank_sampler.run
        if run.loop.is_fitting:
            return {}
        if steps is None:
            return run.owner.state_dict()
        if not self.rank_sampler.is_training:
            raise SettingsError(
                "An evaluation loader has no position. Give steps= to the training loader's state_dict."
            )
        with run.saving_after(checked("state_dict's steps", steps, int)):
            return run.owner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        run = self.rank_sampler.run
        if state and not run.loop.is_fitting:
            run.owner.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        # For ddp_spawn, which can send neither running workers nor a generator.
        return vars(self) | {"_iterator": None, "generator": None, "_framework": Framework()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, generator=torch.Generator())

    def _update_workers(self) -> None:
        """Restarts the workers if a checkpoint has brought other assets, or if they must now ignore signals."""
        if self.rank_sampler.builder() is not self.dataset:
            vars(self).update(dataset=self.rank_sampler.builder(), _iterator=None)
        first = self.rank_sampler.run.loop.worker_start
        if first and not self._has_worker_start:
            start = functools.partial(_start_worker, first, self.worker_init_fn)
            vars(self).update(worker_init_fn=start, _has_worker_start=True, _iterator=None)

    def _describe(self, current: Pass, index: int) -> str:
        if index >= len(current.orders):
            return "the workers to stop"
        rows, corpus = current.orders[index].rows.tolist(), self.rank_sampler.builder().corpus
        ids = name_some([corpus.value("id", row) for row in rows], most=_MOST_IDS_NAMED)
        return f"the batch of the rows {ids}"

    def _checked(self, results: Iterator[BatchResult], current: Pass, counted_as: SetPass) -> Iterator[BatchResult]:
        """Raises a worker's error, and counts the rows that it skipped."""
        run, has_batch, last_problem = self.rank_sampler.run, False, ""
        for index, built in enumerate(each_watched(results, functools.partial(self._describe, current))):
            if built.error:
                raise built.error
            built.order = current.orders[index]
            if built.problems and not current.is_peek:
                last_problem, batch_number = built.problems[-1][1], current.first_batch + index
                run.ledger.record(built, built.order, counted_as, batch_number, run.pipeline.config.bad_rows)
            has_batch |= built.batch is not None
            # Before the last batch rather than after it, since Lightning never asks for one more.
            if last_problem and index + 1 == len(current.orders):
                run.ledger.log_totals()
                if not has_batch and self.rank_sampler.keeps_steps_equal:
                    raise DataError(
                        f"No evaluation row could be read on rank {self.rank_sampler.rank}. Leave the bad rows out "
                        "with data.filter.exclude, so that the good ones are shared out again. "
                        f"The latest bad row was {last_problem}"
                    )
            yield built


@dataclasses.dataclass
class _Indices:
    sampler: RankSampler
    workers: int

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[list[Assignment]]:
        return ([assignment] for assignment in assignments(self.sampler.orders, self.workers))


def member_of(batch: Any, name: str) -> Any:
    return batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)


def windows_in(batch: Any, corpus: Corpus, drawn: list[int] | None = None) -> tuple[list[int], list[float] | None]:
    """Returns the numbers of a batch's rows, and where their windows start if they have any.

    A task may sort its batch, so the batch's own "rows" come before those that were `drawn` for it.
    """
    given = member_of(batch, "rows")
    rows = drawn or []
    if given is not None:
        rows = torch.as_tensor(given).tolist()
    starts = member_of(batch, "start_seconds")
    if starts is None and corpus.has(WINDOW_START):
        starts = [corpus.value(WINDOW_START, row) or 0.0 for row in rows]
    return rows, None if starts is None else list(map(float, starts))


def training_loader(run: Run) -> BatchLoader:
    pipeline = run.pipeline
    loader = _loader(TrainingSampler(run, pipeline.training_builder))
    # Last, since making the builder can add a refusal.
    if not run.unchecked_state:
        pipeline.require_sound_plan()
        # The first validation may be hours away.
        for corpus in pipeline.evaluation_sets("val") if run.loop.is_fitting else ():
            pipeline.require_sound_evaluation(corpus, "val")
    return loader


def evaluation_loaders(run: Run, role: str) -> list[BatchLoader]:
    pipeline = run.pipeline
    run.as_trained.require_same_inputs()
    loaders = []
    for corpus in pipeline.evaluation_sets(role):
        pipeline.require_sound_evaluation(corpus, role)
        builder = functools.partial(pipeline.evaluation_builder, corpus, role)
        orders = pipeline.evaluation(corpus, role).orders
        loaders.append(_loader(EvaluationSampler(run, builder, role, corpus.key, orders)))
    return loaders


def _loader(rank_sampler: RankSampler) -> BatchLoader:
    run = rank_sampler.run
    builder = rank_sampler.builder()
    if rank_sampler.is_training and run.pipeline.config.batching.batches_per_step:
        # These ranks need not fit the steps, since a framework may yet say that several are one replica.
        steps = run.pipeline.schedule().steps(1)
    else:
        steps = rank_sampler.steps()
    arguments = loader_arguments(
        run.pipeline.config.loader,
        steps,
        rank_sampler.ranks.local_size,
        feeds_gpu=run.loop.feeds_gpu,
        is_training=rank_sampler.is_training,
        is_remote=builder.context.concurrent_reads > 1,
    )
    return BatchLoader(builder, rank_sampler=rank_sampler, **arguments)


def _start_worker(first: Callable[[], None], then: Callable[[int], None] | None, worker_id: int) -> None:
    first()
    if then:
        then(worker_id)
