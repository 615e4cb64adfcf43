"""The DataModule for a user's own task."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden

from speech_datamodule.config.components import component
from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Group, Settings
from speech_datamodule.config.source import Manifest, Splits
from speech_datamodule.corpus.config import BadRows, Loader, OnChange, OnError
from speech_datamodule.corpus.leaks import OnLeak
from speech_datamodule.corpus.lengths import FramesUnit
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.corpus.windows import Windows
from speech_datamodule.features.components import extractor_from
from speech_datamodule.features.normalize import Normalize
from speech_datamodule.frontend.front_end import FrontEnd
from speech_datamodule.lightning.datamodules.base import FrontEndDataModule
from speech_datamodule.lightning.datamodules.settings import suggests_arguments
from speech_datamodule.lightning.datamodules.shared_arguments import describes_shared_arguments
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.pipeline.task import Task
from speech_datamodule.plan.batching import Batching
from speech_datamodule.plan.filtering import Filter
from speech_datamodule.plan.mixing import Mixing
from speech_datamodule.storage.remote import Remote
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.workers.containers import copying_to, map_tensors


@describes_shared_arguments
class TaskDataModule(FrontEndDataModule):
    """Serves the batches of your own `Task`. See docs/tasks.md.

    `features`, `normalize`, `transforms` and `augment` apply where the task calls `row.features`.

    Members: `assets`, `feature_size`, `inputs_from`.

    Args:
        task: An instance of your subclass of `Task`. In a config, name the class in `data.task._target_`, and set its
            fields beside that.
        extras: Must be empty. Read `row[column]` in your task's `load` instead.

    Example:
        class Samples(Task):
            def load(self, row, draw):
                return row.audio()

            def collate(self, items):
                return pad(items)

        data = TaskDataModule(Samples(), root="corpus", train="train_en")
        samples, lengths = next(iter(data.train_dataloader()))
    """

    _kind = "TaskDataModule"

    @suggests_arguments
    def __init__(
        self,
        task: Task | Mapping[str, Any],
        *,
        root: PathLike | None = None,
        train: Splits = None,
        val: Splits = None,
        test: Splits = None,
        predict: Splits = None,
        batching: Batching | Group = None,
        filter: Filter | Group = None,
        windows: Windows | Group = None,
        mixing: Mixing | Group = None,
        features: Any = None,
        normalize: Normalize | Group | str = None,
        transforms: Any = None,
        split_transforms: Group = None,
        augment: Any = None,
        manifest: Manifest | Group = None,
        n_frames_unit: FramesUnit = "auto",
        audio_root: PathLike | None = None,
        allow_commands: bool = False,
        remote: Remote | Group = None,
        seed: int = 0,
        seed_model: bool = False,
        extras: Sequence[str] = (),
        on_error: OnError = "raise",
        bad_rows: BadRows | Group = None,
        on_change: OnChange = "raise",
        on_leak: OnLeak = "raise",
        handle_signals: bool = True,
        loader: Loader | Group = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        super().__init__()
        self._configure(_make_engine, locals())

    @property
    def assets(self) -> Mapping[str, Any]:
        """What the task's `make_assets` returned, or a checkpoint's copy of that."""
        return self._engine.task_assets()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Unlike Lightning's own, this takes frozen dataclasses, and copies while the GPU is still computing."""
        model = self.trainer and self.trainer.lightning_module
        if model and is_overridden("transfer_batch_to_device", model):
            return model.transfer_batch_to_device(batch, device, dataloader_idx)
        move = functools.partial(move_data_to_device, device=device)
        if hasattr(batch, "to"):
            return move(batch)
        with copying_to(device, non_blocking=device.type == "cuda") as copy:
            return map_tensors(batch, copy, move)


def _make_engine(settings: Settings) -> Engine:
    task = settings.convert("task", _task_from)
    reader = SpeechReader(settings, settings.convert("features", extractor_from), needs_audio=True)
    run = reader.run
    if run.extras:
        raise SettingsError("data.extras is for the built-in batches. Read row[column] in your task's load instead.")
    run.filter.require_unset("only your task knows its tokens", "max_tokens", "ctc_subsampling")
    run.batching.require_no_tokens("only your task knows its tokens")
    run.batching.require_unset("your task's collate does the padding", "pad_to_multiple", "pad_to_seconds")
    return Engine(settings, reader, task, FrontEnd(settings, reader))


def _task_from(given: Any) -> Task:
    if isinstance(given, Mapping) and not given.get("_target_"):
        raise SettingsError("data.task._target_ is not set. Name your task's class there, as in my_tasks.Enhance.")
    task = component(given, "data.task", {}, keeps_nulls=True) if isinstance(given, Mapping) else given
    if isinstance(task, type) and issubclass(task, Task):
        raise SettingsError(f"data.task is the class {task.__name__}. Give an instance: {task.__name__}().")
    if not isinstance(task, Task):
        raise SettingsError(
            f"data.task is {task!r}. Give an instance of a subclass of speech_datamodule.Task, or in a config name "
            "the class in data.task._target_."
        )
    own = {*getattr(task, "__dict__", ()), *getattr(task, "__dataclass_fields__", ())}
    if taken := sorted(name for name in own if not name.startswith("_") and hasattr(Task, name)):
        raise SettingsError(f"{type(task).__name__}.{taken[0]} hides Task's member of that name. Rename it.")
    return task
