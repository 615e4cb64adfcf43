"""The mixin that gives Hugging Face's Trainer our data. It can be imported without transformers."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from speech_datamodule.huggingface.inputs import inputs_for, require_fitting_targets, require_rows_kept_apart
from speech_datamodule.lightning.datamodules.base import BaseDataModule
from speech_datamodule.lightning.datamodules.settings import run_of
from speech_datamodule.lightning.datamodules.speech_to_text import SpeechToTextDataModule
from speech_datamodule.loader.batch_loader import BatchLoader
from speech_datamodule.loader.frameworks.base import moved
from speech_datamodule.state.checkpoint_files import write_own_file
from speech_datamodule.tasks.chat.batch import ChatBatch
from speech_datamodule.util.errors import SettingsError, VersionError

if TYPE_CHECKING:
    # The Trainer comes after the mixin in a user's class.
    _Trainer = Any
else:
    _Trainer = object

_EVALUATION_ROLES = ("val", "test", "predict")
_USED_NAMES = ("_init_training_state", "_run_epoch", "_wrap_model", "get_cp_size", "set_initial_training_values")
_INSTALL = "pip install --upgrade 'speech-datamodule[transformers]'"


class TransformersMixin(_Trainer):
    """Makes Hugging Face's `Trainer` or `Seq2SeqTrainer` train, evaluate and resume on a DataModule, exactly.

    Put it first among your class's bases. It needs the `transformers` extra. See docs/loops.md.

    Members: `model_inputs`, `evaluate`, `predict`.

    Args:
        *args: The Trainer's own arguments.
        data: Any of our DataModules. It takes the place of `train_dataset`, `eval_dataset` and `data_collator`.
        **kwargs: The Trainer's own arguments.

    Attributes:
        data: The DataModule.
        evaluated: The `id` and `start_seconds` of each line of the latest predictions. `compute_metrics` can read it.

    Example:
        from transformers import Seq2SeqTrainer

        class SpeechTrainer(TransformersMixin, Seq2SeqTrainer):
            pass
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        trainer = _trainer_among_bases(cls)
        if trainer and cls.__mro__.index(trainer) < cls.__mro__.index(TransformersMixin):
            raise SettingsError(f"Put the mixin first: class {cls.__name__}(TransformersMixin, {trainer.__name__}).")

    def __init__(self, *args: Any, data: BaseDataModule, **kwargs: Any) -> None:
        _require_trainer(type(self))
        from speech_datamodule.huggingface.progress import Progress, TrainerFramework

        if not isinstance(data, BaseDataModule):
            raise SettingsError(f"data is a {type(data).__name__}. Give one of speech_datamodule's DataModules.")
        if kwargs.get("train_dataset") is not None:
            raise SettingsError("Both data and train_dataset were given, and only data would be used. Leave one out.")
        self.data = data
        self.evaluated: list[Any] = []
        self._data_run = run_of(data)
        if kwargs.get("eval_dataset") is None and self._data_run.pipeline.reader.splits["val"]:
            # The loaders are made later, since a checkpoint may bring its own tokenizer.
            kwargs["eval_dataset"] = "val"
        super().__init__(*args, **kwargs)
        if self.args.auto_find_batch_size:
            raise SettingsError("auto_find_batch_size cannot size these batches. Lower the caps in data.batching.")
        if self.get_sp_size() > 1:
            raise SettingsError("DeepSpeed's sequence parallelism is not supported. Set sp_size=1.")
        self._data_framework = TrainerFramework(self)
        self._data_run.loop.framework = self._data_framework
        self._data_progress = Progress(self._data_run)
        # First, so that another callback sees the finished step in the state.
        self.callback_handler.callbacks.insert(0, self._data_progress)
        self._has_checked_targets = False
        self._has_checked_packs = False

    def model_inputs(self, batch: Any) -> Mapping[str, Any]:
        """Returns the model's keyword arguments for a batch. Override it for a model that takes others.

        A dict is returned as it is. docs/loops.md has the names for our own batches.

        Args:
            batch: The DataModule's batch, which is on the model's device.
        """
        if isinstance(self.data, SpeechToTextDataModule) and not self._has_checked_targets:
            require_fitting_targets(self.model, self.data.targets, self.data.tokenizer)
            self._has_checked_targets = True
        model = self.accelerator.unwrap_model(self.model)
        inputs = inputs_for(model, batch)
        if isinstance(batch, ChatBatch) and batch.offsets is not None and not self._has_checked_packs:
            # A sharded model can be called only through its wrapper, and on all ranks at once.
            if hasattr(model, "generate") and not self._data_run.loop.shards_model:
                require_rows_kept_apart(model, batch.input_ids.device)
            self._has_checked_packs = True
        return inputs

    # Training

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        from speech_datamodule.huggingface.progress import last_checkpoint

        folder = None
        if resume_from_checkpoint is True:
            folder = last_checkpoint(self.args.output_dir)
        elif resume_from_checkpoint:
            folder = os.fspath(resume_from_checkpoint)
        self._data_run.loop.framework = self._data_framework
        self._data_progress.start(folder, self.args.gradient_accumulation_steps)
        self.data.setup("fit")
        # The first evaluation may be hours away.
        self.data.val_dataloader()
        self._data_framework.is_training = True
        try:
            return super().train(folder, *args, **kwargs)
        finally:
            self._data_framework.is_training = False

    def get_train_dataloader(self) -> "_TrainingInputs":
        return _TrainingInputs(self, _required(self.data.train_dataloader()))

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _TrainingInputs):
            return self._data_run.pipeline.schedule().plan.draw_count
        return super().num_examples(dataloader)

    def set_initial_training_values(self, args: Any, *others: Any, **named: Any) -> tuple[Any, ...]:
        _, *values, _ = super().set_initial_training_values(args, *others, **named)
        length = self._data_progress.length(args)
        return length.epochs, *values, length.steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **kwargs)
        # No batch is skipped, since the loader starts where the checkpoint was saved.
        return self._data_progress.length(self.args).first_epoch, 0

    def _run_epoch(self, **named: Any) -> None:
        batches = self._data_progress.batches_left()
        steps = math.ceil(batches / self.args.gradient_accumulation_steps)
        super()._run_epoch(**named | {"steps_in_epoch": batches, "num_update_steps_per_epoch": steps})

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        # Ours is written first, so that no checkpoint looks finished without it.
        if self.args.should_save:
            folder = output_dir or self.args.output_dir
            os.makedirs(folder, exist_ok=True)
            write_own_file(folder, {"states": [self.data.state_dict()]})
        super().save_model(output_dir, *args, **kwargs)

    # Evaluation

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval", **options: Any
    ) -> dict[str, float]:
        """Scores each row once. With several sets, each metric has its set's name, as in `eval_dev_loss`.

        Args:
            eval_dataset: `"val"`, `"test"`, one of our loaders, or another DataModule for its `val`. None is `"val"`.
            ignore_keys: As in the Trainer.
            metric_key_prefix: As in the Trainer.
            **options: The arguments for `generate`, as in `Seq2SeqTrainer`.
        """
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        loaders = self._loaders_for("val" if given is None else given, ("val",))
        if loaders is None:
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **options)
        metrics: dict[str, float] = {}
        for loader in loaders:
            prefix = metric_key_prefix
            if len(loaders) > 1:
                prefix += f"_{loader.rank_sampler.set_name}"
            metrics |= super().evaluate(loader, ignore_keys, prefix, **options)
        return metrics

    def predict(self, test_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Returns the predictions for one set, in the order of its manifest. `evaluated` has their ids.

        Args:
            test_dataset: `"val"`, `"test"`, `"predict"`, one of our loaders, or another DataModule. None, or a
                DataModule, means its `predict`, or else its `test`.
            *args: The Trainer's own arguments.
            **kwargs: The Trainer's own arguments.
        """
        loaders = self._loaders_for(self.data if test_dataset is None else test_dataset, ("predict", "test"))
        if loaders is None:
            return super().predict(test_dataset, *args, **kwargs)
        if len(loaders) > 1:
            raise SettingsError(
                f"predict takes one set, and there are {len(loaders)}. Give it each of the loaders in turn, or make "
                "them one set with Source([...])."
            )
        return super().predict(loaders[0], *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loaders = self._loaders_for(self.eval_dataset if eval_dataset is None else eval_dataset, ("val",))
        return loaders[0] if loaders else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loaders = self._loaders_for(test_dataset, ("predict", "test"))
        return loaders[0] if loaders else super().get_test_dataloader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        from speech_datamodule.huggingface.evaluation import Evaluation

        arguments = (description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if not isinstance(dataloader, BatchLoader):
            return super().evaluation_loop(dataloader, *arguments)
        # With no batches, the Trainer's loop only makes the model ready for evaluation.
        super().evaluation_loop([], *arguments)
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        evaluation = Evaluation(self, dataloader, loss_only=loss_only, ignore_keys=ignore_keys)
        return evaluation.run(self._wrap_model(self.model, training=False), metric_key_prefix)

    def _loaders_for(self, given: Any, roles: tuple[str, ...]) -> list[BatchLoader] | None:
        """Returns None for data that is not ours. Of a DataModule, it takes the first of the roles that it has."""
        # The Trainer also names the sets in a dict of its own by text.
        if isinstance(given, str) and not isinstance(self.eval_dataset, dict):
            if given not in _EVALUATION_ROLES:
                raise SettingsError(f"There is no role {given!r}. Give one of {', '.join(_EVALUATION_ROLES)}.")
            return self._loaders_for(self.data, (given,))
        if isinstance(given, BaseDataModule):
            reader = run_of(given).pipeline.reader
            role = next((role for role in roles if reader.splits[role]), roles[0])
            reader.require(role)
            given = getattr(given, f"{role}_dataloader")()
        loaders = given if isinstance(given, list) else [given]
        if not (loaders and all(isinstance(loader, BatchLoader) for loader in loaders)):
            return None
        for loader in loaders:
            if loader.rank_sampler.is_training:
                raise SettingsError("A training loader cannot be evaluated. Name its data in data.val or data.test.")
            self._require_same_assets(loader)
            loader.join(self._data_framework)
        return loaders

    def _require_same_assets(self, loader: BatchLoader) -> None:
        own = self._data_run.pipeline
        other = loader.rank_sampler.run.pipeline
        if other is own:
            return
        if own.reader.splits["train"] and not own.assets.are_restored:
            own.make_assets()
        for name, asset in other.assets.values.items():
            # The speakers' numbers are only a further field of the batch.
            if name != "speakers" and own.assets.values.get(name, asset) != asset:
                raise SettingsError(
                    f"The data to evaluate does not have the {name} of the Trainer's own data. Make its DataModule "
                    "with from_checkpoint, or call use_checkpoint on it, with a folder that save_model wrote."
                )


class _TrainingInputs:
    """The training loader, as the model's arguments."""

    def __init__(self, trainer: TransformersMixin, loader: BatchLoader) -> None:
        self._trainer = trainer
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        for batch in self._loader:
            yield self._trainer.model_inputs(moved(batch, self._trainer.args.device))

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


def _required(loader: Any) -> BatchLoader:
    if not isinstance(loader, BatchLoader):
        raise SettingsError(
            f"The DataModule's train_dataloader returned a {type(loader).__name__}, whose position cannot be kept. "
            "Return our loader, and change its batches in model_inputs."
        )
    return loader


def _trainer_among_bases(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base.__module__.startswith("transformers.")), None)


def _require_trainer(cls: type) -> None:
    trainer = _trainer_among_bases(cls)
    if trainer is None:
        raise SettingsError(
            "TransformersMixin is not a Trainer by itself. Write `class Mine(TransformersMixin, Seq2SeqTrainer)`. To "
            f"install transformers: {_INSTALL}"
        )
    missing = [name for name in _USED_NAMES if not hasattr(trainer, name)]
    if missing:
        raise VersionError(
            f"This release of transformers has no Trainer.{missing[0]}, which TransformersMixin needs. Install one "
            f"that it supports: {_INSTALL}"
        )
