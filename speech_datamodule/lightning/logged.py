"""What the model has given to `self.log`. Plateau schedulers and early stopping read it, and Lightning saves none."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from speech_datamodule.lightning.internals import current_results, epoch_results, settled_metrics


def latest_values(trainer: Trainer, *, is_within_hook: bool) -> dict[str, float]:
    """Within a hook, what was just logged has not settled yet. Every rank must then call this."""
    if is_within_hook:
        return _numbers(trainer.callback_metrics)
    return _numbers(settled_metrics(trainer))


def epoch_values(trainer: Trainer) -> dict[str, float]:
    """What training has logged for the epoch, reduced as at its end. Every rank must call this."""
    return _numbers(epoch_results(trainer).metrics(on_step=False)["callback"])


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items() if torch.is_tensor(value) and value.numel() == 1}


def restore_values(trainer: Trainer, values: dict[str, float]) -> None:
    device = trainer.strategy.root_device
    settled_metrics(trainer).update({name: torch.tensor(value, device=device) for name, value in values.items()})


def has_monitored_values(trainer: Trainer) -> bool:
    monitored = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
    return monitored <= settled_metrics(trainer).keys()


def synced_at_each_step(trainer: Trainer) -> str | None:
    """Returns the name of such a value, if the current loader has one."""
    return next((meta.name for meta in _synced(trainer) if meta.on_step), None)


def summed_over_ranks(trainer: Trainer) -> str | None:
    return next((meta.name for meta in _synced(trainer) if meta.is_sum_reduction), None)


def _synced(trainer: Trainer) -> list[Any]:
    metas = [result.meta for result in current_results(trainer) if result.is_tensor]
    return [meta for meta in metas if meta.sync.should and not meta.sync.rank_zero_only]


def sums(trainer: Trainer) -> dict[str, tuple[float, int]]:
    """Returns the total and the count so far of each number that training logs for the epoch."""
    return {
        key: (float(result.value), int(getattr(result, "cumulated_batch_size", 0)))
        for key, result in epoch_results(trainer).items()
        if result.is_tensor and result.meta.on_epoch and not result.has_reset
    }


def add_sums(trainer: Trainer, earlier: dict[str, Any]) -> None:
    """Moves the `earlier` sums into the epoch's. Those whose values have not been logged again stay in `earlier`."""
    if not earlier:
        return
    for key in earlier.keys() & sums(trainer).keys():
        result = epoch_results(trainer)[key]
        total, count = earlier.pop(key)
        if result.meta.is_mean_reduction:
            result.value = result.value + total
            result.cumulated_batch_size = result.cumulated_batch_size + count
        else:
            result.value = result.meta.reduce_fx(torch.stack([result.value, result.value.new_tensor(total)]))
