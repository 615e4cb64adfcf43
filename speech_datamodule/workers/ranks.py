"""This process's rank, and the size of its job."""

import os
from typing import Any, NamedTuple

import torch.distributed


class Ranks(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_size: int = 1


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def job_store() -> Any:
    """Returns the process group's key-value store, or None. Ranks can share values there without waiting."""
    if not is_distributed():
        return None
    # torchrun may keep one store for all its restarts.
    prefix = f"speech_datamodule/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return torch.distributed.PrefixStore(prefix, torch.distributed.distributed_c10d._get_default_store())


def ranks_without_trainer() -> Ranks:
    """Reads the ranks from the process group, or from torchrun's variables if there is no group yet."""
    if is_distributed():
        rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        return Ranks()
    return Ranks(rank, world_size, int(os.environ.get("LOCAL_WORLD_SIZE", min(world_size, 8))))
