"""Runs work on threads and yields the results in order, holding only a few of them at a time."""

import contextlib
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_CGROUP = Path("/sys/fs/cgroup")
# For versions 2 and 1 of control groups.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def map_in_order(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, *, batch: int = 1
) -> Iterator[Result]:
    if workers == 1:
        yield from map(work, items)
        return
    remaining = iter(items)
    waiting: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while some := list(itertools.islice(remaining, batch)):
            waiting.append(pool.submit(list, map(work, some)))
            if len(waiting) > workers:
                yield from waiting.popleft().result()
        while waiting:
            yield from waiting.popleft().result()


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while some := list(itertools.islice(remaining, size)):
        yield some


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores(local_ranks: int = 1) -> int:
    """Returns this process's share of the cores, where the machine has that many ranks."""
    own = len(allowed_cores())
    # srun may bind each rank to cores of its own, and then they are not divided again.
    of_all_ranks = int(min(max(own, _slurm_cores(local_ranks)), cpu_quota()))
    return max(min(own, of_all_ranks // local_ranks), 1)


def cpu_quota() -> float:
    """Returns the cores that a container may keep busy, which can be fewer than it sees."""
    for names in _QUOTA_FILES:
        # The quota is `max` or -1 if there is none.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                return math.ceil(quota / period)
    return math.inf


def _slurm_cores(local_ranks: int) -> int:
    """Returns the cores that the job has on this machine, or 0 if that is not known."""
    if "SLURM_CPUS_ON_NODE" in os.environ:
        return int(os.environ["SLURM_CPUS_ON_NODE"])
    # torchrun starts all its ranks from one task.
    tasks = 1 if "TORCHELASTIC_RUN_ID" in os.environ else int(os.environ.get("SLURM_NTASKS_PER_NODE", local_ranks))
    return tasks * int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
