"""The only module that uses Lightning's private names. `require_internals` notices when an upgrade renames them."""

import enum
import functools
import inspect
import math
import operator
import signal
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from speech_datamodule.loader.frameworks.base import is_sharding
from speech_datamodule.util.errors import VersionError
from speech_datamodule.workers.ranks import Ranks

# Lightning is published under two names, and our loaders may be given to the Trainer of either.
_LOOP_MODULES = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_BATCHES, _VALIDATION = "epoch_loop.batch_progress", "epoch_loop.val_loop.batch_progress"
_COUNTERS = ("ready", "started", "processed", "completed")
_USED_NAMES = (
    *(
        f"fit_loop.{progress}.total.{name}"
        for progress in (_BATCHES, _VALIDATION, "epoch_progress")
        for name in _COUNTERS
    ),
    f"fit_loop.{_BATCHES}.is_last_batch",
    *(f"fit_loop.{name}" for name in ("_combined_loader", "_data_fetcher", "is_resuming", "restarting", "setup_data")),
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._restarting",
    *(f"fit_loop.epoch_loop.{name}" for name in ("advance", "on_advance_end", "update_lr_schedulers", "_results")),
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.val_loop._has_run",
    "_logger_connector._callback_metrics",
    "_accelerator_connector.cluster_environment",
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector._parse_ckpt_path",
    "_signal_connector._original_handlers",
    "_signal_connector._slurm_sigusr_handler_fn",
)
_USED_SAVER_NAMES = ("_every_n_train_steps", "_last_global_step_saved")
_USED_FETCHER_NAMES = ("_data_fetcher.fetched", "_data_fetcher.done", "_combined_loader._mode")


def require_internals(trainer: Trainer) -> None:
    wanted: list[tuple[Any, str]] = [(trainer, name) for name in _USED_NAMES]
    wanted += [(saver, name) for saver in model_checkpoints(trainer) for name in _USED_SAVER_NAMES]
    wanted.append((trainer.lightning_module or LightningModule, "_call_batch_hook"))
    if getattr(trainer.fit_loop, "_data_fetcher", None) is not None and trainer.train_dataloader is not None:
        wanted += [(trainer.fit_loop, name) for name in _USED_FETCHER_NAMES]
    for owner, name in wanted:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise VersionError(
                f"Lightning {lightning.__version__} has no {type(owner).__name__}.{name}, which speech_datamodule "
                "needs to keep its position in training. Install a supported version of Lightning; `pip check` "
                "shows which those are."
            ) from None


class Request(NamedTuple):
    """One of a Trainer's loops is setting up a loader, or fetching from it."""

    trainer: Trainer
    is_setting_up: bool


def current_request() -> Request | None:
    """Returns the Trainer whose loop is calling, or None for any other caller, such as a callback or a plain loop.

    A loader that was handed to `fit` is told nothing about the Trainer, so we look for it in the call stack.
    """
    frame, is_fetching = inspect.currentframe(), False
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_LOOP_MODULES):
            continue
        is_fetching |= module.endswith(".fetchers")
        is_setting_up = frame.f_code.co_name == "setup_data"
        if not (is_fetching or is_setting_up):
            return None
        if trainer := getattr(frame.f_locals.get("self"), "trainer", None):
            return Request(trainer, is_setting_up)
    return None


def is_in_loop(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(_LOOP_MODULES)


def call_batch_hook(trainer: Trainer, name: str, *arguments: Any) -> Any:
    """Calls one of the hooks that move a batch: the DataModule's, or else the model's."""
    return trainer.lightning_module._call_batch_hook(name, *arguments)


def ranks_of(trainer: Trainer) -> Ranks:
    # Under tensor parallelism, the ranks that share a replica of the model take the same batches.
    replicas = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return Ranks(replicas["rank"], replicas["num_replicas"], trainer.num_devices)


def shards_model(trainer: Trainer) -> bool:
    """Whether a rank may need the others for a forward pass."""
    classes: set[type] = {type(trainer.strategy)}
    if trainer.lightning_module is not None:
        # A model may also shard itself, under a strategy of the user's own.
        classes.update(map(type, trainer.lightning_module.modules()))
    return any(map(is_sharding, classes))


def running_stage(trainer: Trainer | None) -> str | None:
    """Returns fit, validate, test or predict while the Trainer is inside that call, and otherwise None."""
    if trainer is None or trainer.state.status != TrainerStatus.RUNNING or trainer.state.fn is None:
        return None
    return TrainerFn(trainer.state.fn.value).value


def may_be_alone(trainer: Trainer) -> bool:
    """After an exception, the other ranks may never come to an exchange."""
    return trainer.interrupted and trainer.world_size > 1


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def put_first(trainer: Trainer, callback: Callback) -> None:
    # A new list, since Lightning may be going through the old one.
    trainer.callbacks = [callback, *callbacks_of(trainer)]  # type: ignore[attr-defined]


def model_checkpoints(trainer: Trainer) -> list[Any]:
    return [callback for callback in callbacks_of(trainer) if hasattr(callback, "CHECKPOINT_NAME_LAST")]


def settled_metrics(trainer: Trainer) -> dict[str, Any]:
    """The dict behind `callback_metrics`. Reading this one never waits for another rank."""
    return trainer._logger_connector._callback_metrics


def epoch_results(trainer: Trainer) -> Any:
    """What training has logged in this epoch, by hook and name."""
    return trainer.fit_loop.epoch_loop._results


def current_results(trainer: Trainer) -> list[Any]:
    """What the running loop has logged for its current loader."""
    if trainer._results is None:
        return []
    return [result for _, result in trainer._results.valid_items()]


def is_finding_learning_rate(trainer: Trainer) -> bool:
    """Whether the learning rate finder is running. It removes all callbacks for a few steps, then undoes them."""
    return any(type(callback).__name__ == "_LRCallback" for callback in callbacks_of(trainer))


def is_scaling_batch_size(trainer: Trainer) -> bool:
    return any(kind.__name__ == "BatchSizeFinder" for one in callbacks_of(trainer) for kind in type(one).__mro__)


def checkpoint_to_resume(trainer: Trainer, ckpt_path: Any) -> Any:
    """Returns the file that `fit` will load for `ckpt_path`, or None. Under SLURM, it may load one unasked."""
    with warnings.catch_warnings():
        # `fit` gives these warnings itself.
        warnings.simplefilter("ignore")
        return trainer._checkpoint_connector._parse_ckpt_path(TrainerFn.FITTING, ckpt_path, True, False)


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal on which Lightning would requeue this SLURM job, unless the program handles it itself."""
    cluster: Any = trainer._accelerator_connector.cluster_environment
    if not (getattr(cluster, "auto_requeue", False) and cluster.requeue_signal):
        return None
    own_handler = trainer._signal_connector._original_handlers.get(cluster.requeue_signal)
    return cluster.requeue_signal if own_handler in (None, signal.SIG_DFL) else None


def requeue(trainer: Trainer) -> None:
    """Saves Lightning's own SLURM checkpoint, and calls `scontrol requeue`."""
    trainer._signal_connector._slurm_sigusr_handler_fn(requeue_signal(trainer) or 0, sys._getframe())


def call_original_sigterm_handler(trainer: Trainer) -> None:
    if callable(handler := trainer._signal_connector._original_handlers.get(signal.SIGTERM)):
        handler(signal.SIGTERM, sys._getframe())


def set_sigterm_broadcast(trainer: Trainer, *, is_on: bool) -> None:
    """On several ranks, Lightning asks before each fetch whether its handler got SIGTERM, and waits for the device."""
    replaced = vars(trainer.fit_loop.epoch_loop)
    if is_on:
        replaced.pop("_broadcast_sigterm_tensor", None)
    else:
        replaced["_broadcast_sigterm_tensor"] = _do_nothing


def _do_nothing() -> None:
    pass


def on_failure_to_predict(trainer: Trainer, handle: Callable[[BaseException], None]) -> None:
    """Has the next prediction call `handle` if it raises. Under ddp_spawn, no rank's `on_exception` is called."""
    loop = trainer.predict_loop
    run = loop.run

    def guarded() -> Any:
        vars(loop).pop("run", None)
        try:
            return run()
        except BaseException as error:
            handle(error)
            raise

    vars(loop)["run"] = guarded


class Next(enum.Enum):
    """What a resumed Trainer does first."""

    EPOCH_START = enum.auto()
    BATCH = enum.auto()
    EPOCH_END = enum.auto()


class Restart(NamedTuple):
    next: Next
    epoch: int
    steps: int
    # Whether it was saved after a step, and before the end of any validation that follows that step.
    precedes_validation: bool


class FitLoop:
    """A Trainer's training loop. A step takes one batch, unless `training_step` takes the iterator."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._loop: Any = trainer.fit_loop
        self._progress: Any = self._loop.epoch_loop.batch_progress

    @property
    def step_takes_iterator(self) -> bool:
        return hasattr(self._loop._data_fetcher, "iterator_wrapper")

    @property
    def steps_in_epoch(self) -> int:
        return self._progress.current.processed

    @property
    def batches_taken(self) -> int:
        """The batches that this epoch has taken. It is right only between two steps."""
        return self._loop._data_fetcher.fetched if self.step_takes_iterator else self.steps_in_epoch

    @property
    def steps_ever(self) -> int:
        return self._progress.total.processed

    @property
    def length(self) -> float:
        """Infinite if one of the loaders has no length."""
        return self.trainer.num_training_batches

    @property
    def loaders(self) -> list[Any]:
        return self._loop._combined_loader.flattened

    @property
    def holder_of_loaders(self) -> object:
        """An object that is replaced each time that Lightning asks for its training loaders."""
        return self._loop._combined_loader

    @property
    def reloads_loaders(self) -> bool:
        return bool(self._loop.trainer.reload_dataloaders_every_n_epochs)

    @property
    def overfits(self) -> bool:
        return bool(self._loop.trainer.overfit_batches)

    @property
    def cycles_loaders(self) -> bool:
        """Whether a loader that runs out before the epoch ends is started again."""
        return getattr(self._loop._combined_loader, "_mode", "max_size_cycle") == "max_size_cycle"

    @property
    def is_epoch_over(self) -> bool:
        return self._progress.is_last_batch and self._progress.current.ready == self._progress.current.processed

    @property
    def is_validation_due(self) -> bool:
        """Whether a validation follows the latest step."""
        return self._loop.epoch_loop._should_check_val_fx(self._loop._data_fetcher)

    @property
    def holds_half_a_step(self) -> bool:
        """Whether the gradients are those of the finished batches of an optimizer step that needs more."""
        current = self._progress.current
        is_between_batches = current.started == current.processed and not self.is_epoch_over
        return is_between_batches and current.processed % self.trainer.accumulate_grad_batches > 0

    @property
    def was_told_to_stop(self) -> bool:
        trainer = self.trainer
        return 0 <= trainer.max_steps <= trainer.global_step or trainer.should_stop or trainer.received_sigterm

    def stops_before(self, epoch: int) -> bool:
        most = self.trainer.max_epochs
        return (most is not None and 0 <= most <= epoch) or self.was_told_to_stop

    @property
    def ended_early(self) -> bool:
        """`is_last_batch` is also set when `on_train_batch_start` returns -1 to skip the rest."""
        is_short = self._loop._data_fetcher.fetched < self.length < math.inf
        return is_short and not (self._progress.is_last_batch or self.was_told_to_stop)

    def limited(self, steps: int) -> int:
        """The length of an epoch over one loader of that many batches."""
        limit = self.trainer.limit_train_batches
        return min(steps, limit) if isinstance(limit, int) else int(steps * limit)

    @property
    def checkpoint_in_memory(self) -> dict[str, Any]:
        """Empty, except while Lightning is restoring one."""
        return self.trainer._checkpoint_connector._loaded_checkpoint

    @property
    def has_restored_checkpoint(self) -> bool:
        """It ignores the temporary checkpoint that the learning rate finder makes before training."""
        return bool(self._loop.is_resuming and self.trainer.ckpt_path and self._loop.epoch_progress.total.ready)

    def settle_counters(self) -> Restart | None:
        """Normalises Lightning's progress counters: in the checkpoint, or in the loop if it has been restored."""
        if self.checkpoint_in_memory:
            loops = self.checkpoint_in_memory.get("loops")
            return _settle(loops["fit_loop"]) if loops else None
        live = {name: operator.attrgetter(name)(self._loop) for name in (_BATCHES, _VALIDATION, "epoch_progress")}
        counters = {name: progress.state_dict() for name, progress in live.items()}
        restart = _settle(counters)
        for name, progress in live.items():
            progress.load_state_dict(counters[name])
        self._loop.restarting = True
        return restart

    def forget_loaders(self) -> None:
        """Makes Lightning ask for them again. Reading `estimated_stepping_batches` sets them up before the resume."""
        self._loop._combined_loader = None

    def reload_loaders(self) -> None:
        self.forget_loaders()
        self._loop.setup_data()

    def forbid_saving_the_restored_step(self) -> None:
        """ModelCheckpoint forgets what it saved, and would save that step again with gradients half accumulated."""
        for saver in model_checkpoints(self.trainer):
            if saver._every_n_train_steps:
                saver._last_global_step_saved = self.trainer.global_step

    def move_to(self, *, steps: int, batches: int) -> None:
        """For `on_train_start`. The epoch continues as if it had taken that many steps and batches."""
        current = self._progress.current
        current.increment_by(steps - current.processed)
        # Lightning adds the steps to this when the epoch begins.
        self._loop._data_fetcher.fetched += batches - steps
        # If an earlier fit left this set, Lightning would skip every epoch.
        self._loop.epoch_loop.val_loop._has_run = False

    def move_to_epoch_end(self, steps: int) -> None:
        self.move_to(steps=steps, batches=steps)
        self._progress.is_last_batch = self._loop._data_fetcher.done = True
        getattr(self._loop._data_fetcher, "batches", []).clear()

    def step_epoch_schedulers(self) -> None:
        """Lightning does this in an epoch's last step."""
        self._loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def surround_steps(self, before: Callable[["FitLoop"], None], after: Callable[["FitLoop"], None]) -> None:
        """No hook comes before a batch is fetched and moved, or after all the hooks that end a step."""
        self._loop.epoch_loop.advance = functools.partial(self._advance, before, after)

    def _advance(self, before: Callable[["FitLoop"], None], after: Callable[["FitLoop"], None], fetcher: Any) -> None:
        epoch_loop = self._loop.epoch_loop
        is_restarting = epoch_loop.restarting
        # This turns off Lightning's own guess at whether the saved step was validated.
        epoch_loop.restarting = False
        before(self)
        if is_restarting and epoch_loop.done:
            raise StopIteration
        type(epoch_loop).advance(epoch_loop, fetcher)
        after(self)

    def finish_step(self, *, validates: bool) -> None:
        """Does what follows `on_train_batch_end`: the validation, and the plateau schedulers that count steps."""
        epoch_loop = self._loop.epoch_loop
        epoch_loop._should_check_val_fx = lambda _: validates and self.trainer.enable_validation
        try:
            epoch_loop.on_advance_end(self._loop._data_fetcher)
        finally:
            del epoch_loop._should_check_val_fx

    def finish_last_epoch(self) -> None:
        """Does what follows the previous epoch's `on_train_epoch_end`: the plateau schedulers that count epochs."""
        epochs = self._loop.epoch_progress.current
        epochs.completed -= 1
        self._loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        epochs.completed += 1

    def allow_plateau_step(self) -> None:
        """Lightning leaves it out at the end of a resumed epoch, since it has not saved the monitored value."""
        self._loop._restarting = False

    def set_max_steps(self, steps: int) -> None:
        self._loop.epoch_loop.max_steps = steps

    @property
    def reloaded_in_epoch(self) -> float:
        return self._loop._last_train_dl_reload_epoch

    def count_reloads_from(self, epoch: float) -> None:
        """Lightning would count `reload_dataloaders_every_n_epochs` from the resume."""
        every = self._loop.trainer.reload_dataloaders_every_n_epochs
        if every and math.isfinite(epoch):
            self._loop._last_train_dl_reload_epoch -= (self.reloaded_in_epoch - epoch) % every


def _settle(fit_loop: dict[str, Any]) -> Restart:
    """Whatever hook saved the checkpoint, leaves the counters in one of the three states of `Next`.

    Left alone, Lightning would count an empty epoch, lose one, or let its counts of started and finished ones drift.
    """
    batches, epochs, validation = fit_loop[_BATCHES], fit_loop["epoch_progress"], fit_loop[_VALIDATION]
    current, epoch = batches["current"], epochs["current"]
    steps, is_in_batch_end_hook = current["processed"], current["completed"] < current["processed"]
    is_over = batches["is_last_batch"] and current["ready"] == steps
    is_counted = epoch["processed"] >= epoch["started"]
    # An epoch that max_steps cut short is counted as finished too, but we go back to it.
    if epoch["ready"] > epoch["started"] or (is_counted and (is_over or not steps)):
        next_, steps = Next.EPOCH_START, 0
    else:
        next_ = Next.EPOCH_END if is_over else Next.BATCH
    for counters in (epochs["current"], epochs["total"]):
        finished = counters["started"] - (next_ != Next.EPOCH_START)
        counters.update(ready=counters["started"], processed=finished, completed=finished)
    # A step that was begun and not finished is taken again.
    for counters, count in ((current, steps), (batches["total"], batches["total"]["processed"])):
        counters.update(ready=count, started=count, processed=count, completed=count)
    batches["is_last_batch"] = next_ == Next.EPOCH_END
    # Lightning would restart a validation from its first batch, but keep its old count of batches.
    was_validating = validation["current"]["ready"] > validation["current"]["completed"]
    validation["current"].update(dict.fromkeys(_COUNTERS, 0))
    validation["total"].update(dict.fromkeys(_COUNTERS, validation["total"]["completed"]))
    return Restart(next_, epoch["processed"], steps, is_in_batch_end_hook or was_validating)
