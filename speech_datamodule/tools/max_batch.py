"""Searches for the highest cap under which a model's worst batches fit in memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

from lightning.pytorch import LightningModule, Trainer

from speech_datamodule.config.options import checked
from speech_datamodule.lightning.datamodules.base import BaseDataModule
from speech_datamodule.lightning.datamodules.settings import pipeline_of, with_settings
from speech_datamodule.lightning.internals import shards_model
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.tools.trial_steps import fits, model_put_back
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.reporting import log

Cap = Literal["max_seconds", "max_tokens", "max_joint_size", "max_rows"]

_FIRST_GUESSES = {"max_seconds": 200, "max_tokens": 4096, "max_joint_size": 1 << 20, "max_rows": 32}
_PRECISION, _NO_LIMIT = 0.02, 10**15
# Each epoch batches other rows together. One large epoch will hold a costly batch, but a small one may not.
_MOST_EPOCHS, _ENOUGH_DRAWS = 20, 1_000_000


class _Trial(NamedTuple):
    """`module` is None where the cap is too low to give any batch."""

    module: BaseDataModule | None
    orders: list[WorkOrder]

    @property
    def rows(self) -> list[list[int]]:
        return sorted(sorted(order.rows.tolist()) for order in self.orders)


def find_max_batch(
    model: LightningModule, data: BaseDataModule, trainer: Trainer, *, cap: Cap | None = None, margin: float = 0.05
) -> float:
    """Finds the highest batch cap that fits in memory, and prints it as an override.

    Each cap is tried with the worst batches of its plan, by length, rows and targets. They go through real forward
    passes, backward passes and optimizer steps on the Trainer's first device, with room left for DDP's copy of the
    gradients. Call it from one process, and then start training with the new cap.

    It does not run validation or the Trainer's callbacks, and cannot size a sharded model. If the corpus or another cap
    stops the batches from growing before memory runs out, it says so and returns the last cap that it tried.

    Args:
        model: Its weights and buffers are restored afterwards. Other attributes that its `training_step` changes stay
            changed.
        data: The search starts from its cap, and its other caps still apply. Its settings and its position in the data
            do not change.
        trainer: Supplies the device, precision, gradient accumulation and clipping. It is not run.
        cap: The key under `data.batching` to search: `max_seconds`, `max_tokens`, `max_joint_size` or `max_rows`. None
            takes the first of those that is set. For a transducer, whose memory grows with rows × frames × tokens, give
            `max_joint_size`.
        margin: The fraction by which the result stays below the highest cap that fitted, since memory fragments.

    Returns:
        The cap. It is also printed, as in `data.batching.max_seconds=142.5`.

    Example:
        data = AudioDataModule(root="corpus", train="train_de", batching=Batching(max_seconds=60))
        max_seconds = find_max_batch(model, data, Trainer(max_steps=2))
    """
    pipeline = pipeline_of(data)
    names = get_args(Cap)
    name = checked("cap", cap, Cap | None) or next(
        (one for one in names if getattr(pipeline.config.batching, one)), None
    )
    if name is None:
        raise SettingsError(f"data.batching has no cap to search. Give find_max_batch a cap: {', '.join(names)}.")
    if not 0 <= margin < 1:
        raise SettingsError(f"find_max_batch's margin is {margin}. Give a fraction from 0 up to 1, such as 0.05.")
    if shards_model(trainer):
        raise SettingsError(
            "find_max_batch runs on one device, so it cannot size a sharded model. Set "
            "data.batching.costliest_first=true, and a cap that is too high fails at the first step."
        )
    pipeline.prepare(("train",))
    unit = 0.1 if name == "max_seconds" else 1
    # A cap that this DataModule cannot have is an error, and not a cap that is too low.
    _with_cap(data, name, _NO_LIMIT)
    trial = functools.lru_cache(maxsize=2)(lambda units: _plan_trial(data, name, round(units * unit, 1)))

    @functools.cache
    def does_fit(units: int) -> bool:
        module, orders = trial(units)
        if module is None:
            return True
        result = fits(model, module, trainer, orders, weights)
        log.info("data.batching.%s=%s %s.", name, _shown(units * unit), "fits" if result else "runs out of memory")
        return result

    def can_grow(units: int) -> bool:
        return trial(units).module is None or trial(units).rows != trial(2 * units).rows

    with model_put_back(model) as weights:
        start = max(1, round((getattr(pipeline.config.batching, name) or _FIRST_GUESSES[name]) / unit))
        units, has_run_out = _highest(start, does_fit, can_grow)
        units = max(min(units, 1), int(units * (1 - margin))) if has_run_out else units
        # A lower cap has other batches, which are not always cheaper.
        while units and not does_fit(units):
            units = int(units * (1 - _PRECISION))
    if not units or (module := trial(units).module) is None:
        raise SettingsError(
            f"No data.batching.{name} fits: even one row runs out of memory. Use a smaller model or a lower precision."
        )
    if (dropped := len(pipeline.training().rows) - len(pipeline_of(module).training().rows)) > 0:
        log.warning("Under this cap, %d more row(s) are too long for a batch of their own, and are dropped.", dropped)
    if not has_run_out:
        log.warning("Memory never ran out: the corpus or another cap limits the batches first.")
    print(f"data.batching.{name}={_shown(units * unit)}")
    return round(units * unit, 1)


def _highest(start: int, does_fit: Callable[[int], bool], can_grow: Callable[[int], bool]) -> tuple[int, bool]:
    """Doubles and then bisects. Returns the highest value that fitted, and whether memory ever ran out."""
    low, high = 0, start
    while does_fit(high):
        if not can_grow(high) or high > _NO_LIMIT:
            return high, False
        low, high = high, 2 * high
    while high - low > max(1, _PRECISION * low):
        middle = (low + high) // 2
        low, high = (middle, high) if does_fit(middle) else (low, middle)
    return low, True


def _with_cap(data: BaseDataModule, name: str, value: float) -> BaseDataModule:
    pipeline = pipeline_of(data)
    groups = pipeline.config.costliest()
    # A trial has its own accumulation.
    groups["batching"] = groups.get("batching", {}) | {name: value, "batches_per_step": None}
    changed = {key: dataclasses.replace(getattr(pipeline.config, key), **options) for key, options in groups.items()}
    module = with_settings(data, changed | {"handle_signals": False})
    # Its warnings are about a cap that is only being tried.
    pipeline_of(module).notices.silence()
    return module


def _plan_trial(data: BaseDataModule, name: str, value: float) -> _Trial:
    try:
        plan = pipeline_of(module := _with_cap(data, name, value)).training().plan
    except SettingsError:
        return _Trial(None, [])
    epochs = min(_MOST_EPOCHS, -(-_ENOUGH_DRAWS // plan.draw_count))
    return _Trial(module, list(plan.costliest(epochs)))


def _shown(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0")
