"""Hugging Face's Accelerate. `prepare` returns our own loader, which then does what Accelerate's loaders do."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from speech_datamodule.loader.cursor import Accumulation
from speech_datamodule.loader.frameworks.base import (
    Framework,
    Served,
    accelerate_peers,
    moved,
    replica_of,
    require_accumulation,
)
from speech_datamodule.workers.containers import map_tensors
from speech_datamodule.workers.ranks import Ranks, ranks_without_trainer


class AccelerateFramework(Framework):
    def __init__(self, accelerator: Any, *, moves_batches: bool) -> None:
        self.accelerator = accelerator
        self._moves_batches = moves_batches
        if not isinstance(accelerator.gather_for_metrics, functools.partial):
            accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator)

    @classmethod
    def calling(cls, caller: FrameType) -> "AccelerateFramework | None":
        """`prepare` tells a loader nothing, but it asks whether the loader is prepared already."""
        if caller.f_globals.get("__name__") != "accelerate.accelerator":
            return None
        accelerator = caller.f_locals["self"]
        placement = caller.f_locals.get("device_placement")
        return cls(accelerator, moves_batches=accelerator.device_placement if placement is None else placement)

    def ranks(self) -> Ranks:
        local_size = ranks_without_trainer().local_size
        process = Ranks(self.accelerator.process_index, self.accelerator.num_processes, local_size)
        return replica_of(process, accelerate_peers())

    @property
    def shards_model(self) -> bool:
        return shards_model(self.accelerator)

    def accumulation(self, needed: Accumulation | None) -> Accumulation:
        accelerator = self.accelerator
        batches = accelerator.gradient_accumulation_steps
        if needed:
            require_accumulation("gradient_accumulation_steps", batches, needed.batches, self.ranks().world_size)
            # A checkpoint's count is of batches on the ranks that saved it.
            accelerator.step = needed.taken
        return Accumulation(batches, accelerator.step % batches, accelerator.gradient_state.sync_with_dataloader)

    def hand_over(self, served: Iterator[Served], require_equal_steps: Callable[[str], None]) -> Iterator[Any]:
        active = _ActivePass(require_equal_steps)
        self.accelerator.gradient_state._add_dataloader(active)
        try:
            for one in served:
                active.end_of_dataloader = one.is_last
                active.batch_key = (one.order.epoch, one.order.first_draw)
                yield moved(one.batch, self.accelerator.device) if self._moves_batches else one.batch
        finally:
            # Accelerate's state may have been reset by the time that an abandoned pass is collected.
            if self.accelerator.gradient_state.initialized:
                self.accelerator.gradient_state._remove_dataloader(active)


def shards_model(accelerator: Any) -> bool:
    return accelerator.distributed_type.value in ("FSDP", "DEEPSPEED") or accelerate_peers() > 1


@dataclasses.dataclass(eq=False)
class _ActivePass:
    """Stands for the loader in Accelerate's gradient state, which ends an optimizer step with the last batch."""

    require_equal_steps: Callable[[str], None]
    batch_key: tuple[int, int] = (0, 0)
    end_of_dataloader: bool = False
    # The last batch has no repeated rows to drop.
    remainder: int = 0


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Accelerate's own needs as many rows on every rank, and would count a batch again for each rank that has it."""
    active = accelerator.gradient_state.active_dataloader
    is_ours = isinstance(active, _ActivePass)
    if accelerator.num_processes == 1 or not (is_ours or active is None):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    # After a pass, each replica has gathered results of its own.
    own_key: object = accelerator.process_index // accelerate_peers()
    if is_ours:
        active.require_equal_steps("The ranks call gather_for_metrics at each step")
        own_key = active.batch_key
    of_ranks: list[Any] = [None] * accelerator.num_processes
    own = map_tensors(input_data, lambda tensor: tensor.detach().to("cpu", copy=True))
    torch.distributed.all_gather_object(of_ranks, (own_key, own))
    of_batches: dict[object, Any] = {}
    for key, value in of_ranks:
        of_batches.setdefault(key, value)
    parts = list(of_batches.values())
    if use_gather_object or not _has_only_tensors(input_data):
        return [item for part in parts for item in part]
    return _concatenated(parts, accelerator.device)


def _has_only_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(map(_has_only_tensors, value))
    return isinstance(value, torch.Tensor)


def _concatenated(parts: list[Any], device: torch.device) -> Any:
    first = parts[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(torch.atleast_1d(parts)).to(device)
    if isinstance(first, Mapping):
        return {name: _concatenated([part[name] for part in parts], device) for name in first}
    items = [_concatenated(list(same), device) for same in zip(*parts, strict=True)]
    return getattr(first, "_make", type(first))(items)
