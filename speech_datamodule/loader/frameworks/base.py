"""What a plain loop learns from the library that runs it, if there is one."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from speech_datamodule.loader.cursor import Accumulation
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.workers.containers import on_device
from speech_datamodule.workers.ranks import Ranks, ranks_without_trainer

_SHARDING_CLASSES = (
    *("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAFSDPStrategy"),
    *("FSDPModule", "FullyShardedDataParallel"),
)


class Served(NamedTuple):
    """A batch, with what a framework may need to know about it."""

    batch: Any
    order: WorkOrder
    skipped_rows: list[int]
    is_last: bool


class Framework:
    """This base is for a loop that uses only torch."""

    # Whether the framework has a training loop of its own, which is running. It then says when a step has finished.
    is_training = False

    def ranks(self) -> Ranks:
        # Accelerate's state is global, so its mesh also holds for a loader that it was never given.
        return replica_of(ranks_without_trainer(), accelerate_peers())

    @property
    def shards_model(self) -> bool:
        return False

    def accumulation(self, needed: Accumulation | None) -> Accumulation:
        """Called when a training pass begins. `needed` is what data.batching.batches_per_step calls for."""
        return needed or Accumulation()

    def hand_over(self, served: Iterator[Served], require_equal_steps: Callable[[str], None]) -> Iterator[Any]:
        """Yields the batches of one pass over a loader that the framework was given."""
        for one in served:
            yield one.batch


def accelerate_peers() -> int:
    """Returns how many neighbouring processes hold parts of one replica, in Accelerate's device mesh."""
    module = sys.modules.get("accelerate.state")
    state = module.AcceleratorState._shared_state if module else {}
    mesh = state.get("ds_device_mesh") or state.get("device_mesh")
    if mesh is None:
        return 1
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))
    return sizes.get("tp", 1) * sizes.get("cp", 1)


def replica_of(process: Ranks, peers: int) -> Ranks:
    return Ranks(process.rank // peers, process.world_size // peers, process.local_size)


def is_sharding(kind: type) -> bool:
    """Whether a strategy or a module of this class may need the other ranks for a forward pass."""
    return any(parent.__name__ in _SHARDING_CLASSES for parent in kind.__mro__)


def require_accumulation(setting: str, found: int, needed: int, world_size: int) -> None:
    if found != needed:
        raise SettingsError(
            f"data.batching.batches_per_step={needed * world_size} on {world_size} rank(s) needs each rank to take "
            f"{needed} batch(es) for a step, but {setting} is {found}. Set {setting}={needed}."
        )


def moved(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        return value.to(device) if hasattr(value, "to") else value

    return batch.to(device) if hasattr(batch, "to") else on_device(batch, device, move_other=move)
