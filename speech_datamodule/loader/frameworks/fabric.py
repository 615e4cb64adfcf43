"""Lightning Fabric, which moves the batches itself, and whose strategy says which processes are one replica."""

from types import FrameType
from typing import Any

from speech_datamodule.loader.frameworks.base import Framework, is_sharding
from speech_datamodule.workers.ranks import Ranks, ranks_without_trainer

# Fabric is published under two names.
_MODULES = ("lightning.fabric.fabric", "lightning_fabric.fabric")


class FabricFramework(Framework):
    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    @classmethod
    def calling(cls, caller: FrameType) -> "FabricFramework | None":
        """`setup_dataloaders` tells a loader nothing, but it reads the loader's sampler."""
        if caller.f_globals.get("__name__") not in _MODULES or "self" not in caller.f_locals:
            return None
        return cls(caller.f_locals["self"].strategy)

    def ranks(self) -> Ranks:
        replicas = self._strategy.distributed_sampler_kwargs
        return Ranks(replicas["rank"], replicas["num_replicas"], ranks_without_trainer().local_size)

    @property
    def shards_model(self) -> bool:
        return is_sharding(type(self._strategy))
