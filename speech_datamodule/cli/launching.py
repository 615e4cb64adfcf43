"""Joins the job that torchrun or srun started this process in."""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator

from speech_datamodule.util.errors import DataError, SettingsError
from speech_datamodule.util.job import Job
from speech_datamodule.util.reporting import keep_quiet, log

_TIME_TO_JOIN = datetime.timedelta(minutes=30)
# A rank may wait for hours while another parses a manifest. One that dies is noticed by its closed connection.
_TIME_TO_ANSWER = datetime.timedelta(days=14)
_FIRST_SLURM_PORT, _SLURM_PORTS = 15000, 10000
# Kept until the process ends. Freeing a group waits for gloo's threads while holding Python's lock, and in torch 2.6
# one of them may still need that lock to free the last message.
_groups_left: list[object] = []


@contextlib.contextmanager
def launched_job() -> Iterator[Job]:
    """An error on any rank is printed once, and ends them all. No rank leaves before the first has printed."""
    job = Job(*_rank_and_size())
    if job.size == 1:
        yield job
        return

    import torch.distributed

    if job.rank > 0:
        keep_quiet()
    _join(job)
    try:
        with job.together():
            yield job
    except DataError as error:
        if error is not job.shared_error:
            raise
        if job.rank == 0:
            print(f"error: {error}", file=sys.stderr, flush=True)
        job.wait()
        sys.exit(1)
    finally:
        _groups_left.append(torch.distributed.group.WORLD)
        torch.distributed.destroy_process_group()


def _is_from_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _rank_and_size() -> tuple[int, int]:
    # torchrun comes first, since srun is often what starts it.
    if _is_from_torchrun():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # An sbatch script has SLURM_NTASKS too, and the shell of `srun --pty` has its step's, but each is one process.
    if (size := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1 and "SLURM_PTY_PORT" not in os.environ:
        return int(os.environ["SLURM_PROCID"]), size
    return 0, 1


def _master_address() -> tuple[str, int]:
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if _is_from_torchrun():
        if not (address and port):
            raise SettingsError(
                "RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not. Start the command with torchrun, "
                "or unset WORLD_SIZE to run it alone."
            )
        return address, int(port)

    # Only its static method is used. An instance would refuse `srun --ntasks`, which is fine for these commands.
    from lightning.fabric.plugins.environments import SLURMEnvironment

    # A step may have only some of the job's nodes, and may run beside another step.
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    number = int(os.environ.get("SLURM_JOB_ID", 0)) + 101 * int(os.environ.get("SLURM_STEP_ID", 0))
    return (
        address or SLURMEnvironment.resolve_root_node_address(nodes),
        int(port or _FIRST_SLURM_PORT + number % _SLURM_PORTS),
    )


def _join(job: Job) -> None:
    import torch.distributed

    address, port = _master_address()
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    log.info("Waiting for %d ranks to connect to %s:%d.", job.size, address, port)
    try:
        store, _, _ = next(torch.distributed.rendezvous("env://", job.rank, job.size, timeout=_TIME_TO_JOIN))
        # torchrun may keep one store for all its restarts.
        store = torch.distributed.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        torch.distributed.init_process_group(
            "gloo", store=store, rank=job.rank, world_size=job.size, timeout=_TIME_TO_ANSWER
        )
    except RuntimeError as error:
        raise SettingsError(
            f"Rank {job.rank} of {job.size} could not join the others at {address}:{port}: {error}. Check that all "
            "ranks were started, or set MASTER_ADDR, MASTER_PORT or GLOO_SOCKET_IFNAME."
        ) from error
