"""The DataLoader that every DataModule returns."""

import functools
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from speech_datamodule.datamodules.builder import BatchBuilder, Built
from speech_datamodule.datamodules.cursors import Pass
from speech_datamodule.datamodules.equal_steps import with_equal_steps
from speech_datamodule.datamodules.feeds import Feed
from speech_datamodule.datamodules.preemption import shield_worker
from speech_datamodule.datamodules.skips import SetPass
from speech_datamodule.datamodules.workers import Loader, fetched, loader_arguments
from speech_datamodule.errors import DataError


class PlannedLoader(DataLoader):
    """Lightning builds a loader again for `predict` and `overfit_batches`, from our attributes and its own sampler."""

    def __init__(self, dataset: BatchBuilder, *, feed: Feed, sampler: Any = None, **arguments: Any) -> None:
        # Only overfit_batches brings another sampler, and what it wants is the same batches every time.
        self.feed = feed if sampler is None or sampler is feed else feed.unchanging()
        # How long the latest batch kept its caller waiting.
        self.fetch_seconds = 0.0
        self._are_workers_shielded = False
        arguments |= {
            # One work order to a batch. With None there is no batch sampler, and DeepSpeed's set-up needs one.
            "batch_size": 1,
            "batch_sampler": None,
            "collate_fn": operator.itemgetter(0),
            # With no generator of its own, each pass would draw a number from the model's.
            "generator": torch.Generator(),
        }
        super().__init__(dataset, sampler=self.feed, **arguments)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that nothing starts until Lightning has restored its place and asks for a batch.
        feed, tracker = self.feed, self.feed.tracker
        current, counted_as = feed.begin()
        self._update_workers()
        # A look at the loader must not disturb the workers that persist for the training loop.
        results = self._checked(
            fetched(self._get_iterator if current.is_peek else super().__iter__), current, counted_as
        )
        if not feed.is_training and tracker.module.on_error == "skip" and feed.num_replicas > 1:
            results = with_equal_steps(results, current.orders, feed.builder())
        is_trained_on, seeds_model = feed.is_training and not current.is_peek, tracker.module.seed_model
        asked_at = time.perf_counter()
        for step, batch in enumerate(built.batch for built in results if built.batch is not None):
            # Not at the first batch, which one rank may look at alone.
            if is_trained_on and step == 1:
                tracker.compare_ranks_without_trainer()
            if is_trained_on and seeds_model:
                tracker.seed_model("batch", current.orders[step].epoch, current.orders[step].first_draw)
            current.reached(current.first_position + step + 1)
            self.fetch_seconds = time.perf_counter() - asked_at
            yield batch
            asked_at = time.perf_counter()
        current.finished()

    def state_dict(self) -> dict[str, Any]:
        """The DataModule's state. Empty under a Trainer, where it is saved elsewhere in the checkpoint."""
        tracker = self.feed.tracker
        return {} if tracker.is_fitting else tracker.module.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and not self.feed.tracker.is_fitting:
            self.feed.tracker.module.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        # For ddp_spawn, which can send neither running workers nor a generator.
        return vars(self) | {"_iterator": None, "generator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, generator=torch.Generator())

    def _update_workers(self) -> None:
        """A checkpoint with other assets may have been loaded since this loader was made, or a fit may have begun."""
        if self.feed.builder() is not self.dataset:
            vars(self).update(dataset=self.feed.builder(), _iterator=None)
        if self.feed.tracker.handles_signals and not self._are_workers_shielded:
            start = functools.partial(_start_shielded, self.worker_init_fn)
            vars(self).update(worker_init_fn=start, _are_workers_shielded=True, _iterator=None)

    def _checked(self, results: Iterator[Built], current: Pass, counted_as: SetPass) -> Iterator[Built]:
        """Raises a worker's error, and counts the rows that it skipped."""
        tracker, has_batch, last_problem = self.feed.tracker, False, ""
        for index, built in enumerate(results):
            if built.error:
                raise built.error
            if built.problems and not current.is_peek:
                last_problem, position = built.problems[-1][1], current.first_position + index
                tracker.ledger.record(built, current.orders[index], counted_as, position, tracker.module.bad_rows)
            has_batch |= built.batch is not None
            # Before the last batch rather than after it, since Lightning never asks for one more.
            if last_problem and index + 1 == len(current.orders):
                tracker.ledger.log_totals()
                if not has_batch:
                    raise DataError(
                        f"No evaluation row could be read on rank {self.feed.rank}. Leave the bad rows out with "
                        f"data.filter.exclude, so that the good ones are shared out again. The latest: {last_problem}"
                    )
            yield built


def make_loader(feed: Feed, options: Loader) -> PlannedLoader:
    trainer, builder = feed.tracker.module.trainer or feed.tracker.running_trainer(), feed.builder()
    arguments = loader_arguments(
        options,
        feed.steps(),
        feed.ranks.local_size,
        feeds_gpu=trainer.strategy.root_device.type == "cuda" if trainer else torch.cuda.is_available(),
        is_training=feed.is_training,
        is_remote=builder.serving.concurrent_reads > 1,
    )
    return PlannedLoader(builder, feed=feed, **arguments)


def _start_shielded(start: Callable[[int], None] | None, worker_id: int) -> None:
    shield_worker()
    if start:
        start(worker_id)
