"""The worker processes: how many there are, what to say when one dies, and one pass of theirs over some rows."""

import contextlib
import dataclasses
import errno
import multiprocessing
import operator
import pickle
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from speech_datamodule.config.loading import Loader
from speech_datamodule.plan.buckets import Bucket
from speech_datamodule.plan.orders import WorkOrder, cut
from speech_datamodule.storage.clients import forking_may_hang
from speech_datamodule.util.errors import WorkerError
from speech_datamodule.util.parallel import usable_cores
from speech_datamodule.util.reporting import progress
from speech_datamodule.workers.builder import BatchBuilder, BatchResult

_MOST_DEFAULT_WORKERS = 8
_LEAST_REMOTE_WORKERS = 4
_SECONDS_TO_END = 2


def loader_arguments(
    options: Loader,
    steps: int,
    local_ranks: int,
    *,
    feeds_gpu: bool,
    is_training: bool = False,
    is_remote: bool = False,
) -> dict[str, Any]:
    workers = options.num_workers
    if workers is None:
        workers = min(usable_cores(local_ranks) - 1, _MOST_DEFAULT_WORKERS)
        # A remote worker mostly waits, so several share a core.
        workers = min(max(workers, _LEAST_REMOTE_WORKERS * is_remote), steps)
    arguments: dict[str, Any] = {"pin_memory": feeds_gpu if options.pin_memory is None else options.pin_memory}
    if workers:
        context = options.multiprocessing_context
        if context is None and multiprocessing.get_start_method() == "fork" and forking_may_hang():
            context = "spawn"
        # Forking is quick, so evaluation sets, which may be dozens, do not each keep their workers alive.
        forks = (context or multiprocessing.get_start_method()) == "fork"
        arguments |= {
            "num_workers": workers,
            "prefetch_factor": options.prefetch_factor,
            "persistent_workers": options.persistent_workers and (is_training or not forks),
            "multiprocessing_context": context,
        }
    return arguments


def fetched(start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Yields from a DataLoader's iterator, and explains a dead worker or a full /dev/shm in a WorkerError."""
    try:
        results = start()
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise WorkerError(
            "The workers cannot start, because /dev/shm is full. Free some of it, give the container more "
            "(docker run --shm-size=1g), or set data.loader.num_workers=0."
        ) from error
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if "pickle" not in str(error) and "local object" not in str(error):
            raise
        raise WorkerError(
            f"The workers cannot start: {error}. They are not forked here, so they are sent your task and components. "
            "Define those at the top level of a module, or set data.loader.num_workers=0."
        ) from error
    try:
        yield from results
    except (OSError, EOFError, RuntimeError) as error:
        if dead := _dead_worker(getattr(results, "_workers", [])):
            raise WorkerError(_cause_of_death(dead.pid, dead.exitcode)) from error
        raise


def _dead_worker(workers: list[Any]) -> Any:
    """Returns a worker that has died, or None. It waits, since a connection breaks just before its process ends."""
    deadline = time.monotonic() + _SECONDS_TO_END
    while workers and time.monotonic() < deadline:
        # torch raises from its SIGCHLD handler when the process has ended.
        with contextlib.suppress(RuntimeError):
            if dead := [worker for worker in workers if worker.exitcode]:
                return dead[0]
            time.sleep(0.01)
    return None


def explain_worker_death(error: BaseException) -> str | None:
    found = re.match(r"DataLoader worker \(pid (\d+)\) is killed by signal: ([^.]+)", str(error))
    numbers = [number for number in signal.Signals if found and signal.strsignal(number) == found[2]]
    return _cause_of_death(int(found[1]), -numbers[0]) if found and numbers else None


def _cause_of_death(process: int, exit_code: int) -> str:
    how = f"was killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with status {exit_code}"
    remedies: dict[int, str] = {
        signal.SIGKILL: "Most often the machine or the job ran out of memory. Lower data.loader.num_workers, "
        "data.loader.prefetch_factor or the batch's caps, or ask for more memory.",
        signal.SIGBUS: "Either /dev/shm is full (docker run --shm-size=1g), or a memory-mapped file was truncated.",
    }
    remedy = remedies.get(-exit_code, "If it happens again, set data.loader.num_workers=0 to see the cause.")
    return f"A data loading worker (process {process}) {how}. {remedy} A resume from the last checkpoint loses no row."


def each_row(
    builder: BatchBuilder, rows: np.ndarray, loader: Loader, description: str, at_once: int = 32
) -> Iterator[BatchResult]:
    return each_order(
        builder, cut(rows, np.array(Bucket(len(rows), at_once).batch_sizes()), epoch=0), loader, description
    )


def each_order(
    builder: BatchBuilder, orders: Sequence[WorkOrder], loader: Loader, description: str, cores: int | None = None
) -> Iterator[BatchResult]:
    """`cores` is this process's share, where other ranks are reading too."""
    if not orders:
        return
    if loader.num_workers is None:
        # No model is running, so every core may read.
        workers = min(cores or usable_cores(), len(orders))
        loader = dataclasses.replace(loader, num_workers=workers if len(orders) > 1 else 0)
    arguments: dict[str, Any] = loader_arguments(loader, len(orders), 1, feeds_gpu=False) | {"pin_memory": False}
    answers = torch.utils.data.DataLoader(
        builder, sampler=orders, collate_fn=operator.itemgetter(0), generator=torch.Generator(), **arguments
    )
    for built in progress(fetched(answers.__iter__), description, total=len(orders)):
        if built.error:
            raise built.error
        yield built
