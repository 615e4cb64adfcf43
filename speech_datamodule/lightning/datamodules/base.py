"""The base of all our DataModules. It only connects an engine to Lightning's hooks."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Trainer

from speech_datamodule.config.options import PathLike
from speech_datamodule.corpus.reader import ROLES
from speech_datamodule.frontend.front_end import FrontEnd
from speech_datamodule.lightning.datamodules.settings import ConfiguredDataModule
from speech_datamodule.lightning.internals import checkpoint_to_resume, is_scaling_batch_size, running_stage
from speech_datamodule.lightning.loader import PlannedLoader, UnavailableLoader, make_loader
from speech_datamodule.lightning.samplers import EvaluationSampler, TrainingSampler
from speech_datamodule.lightning.tracker import Tracker
from speech_datamodule.loader.as_trained import AsTrained
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.plan.orders import Lazy
from speech_datamodule.state import checkpoint
from speech_datamodule.state.checkpoint_files import read_plain, state_in
from speech_datamodule.util.errors import DataError, ManifestError, SettingsError

_ROLES_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class BaseDataModule(ConfiguredDataModule):
    """Every DataModule has these members, besides Lightning's hooks.

    They work on any rank and at any time. The first process to need something prepares it, under the cache's lock.
    Settings are fixed once the DataModule is made, and can be read as attributes, such as `data.batching`.

    Members: `plan`, `batch_at`, `summary`, `split_names`, `epoch`, `skipped`, `hparams`, `state_dict`,
    `load_state_dict`, `use_checkpoint`, `from_checkpoint`, `load_from_checkpoint`.
    """

    def _connect(self, engine: Engine) -> None:
        super()._connect(engine)
        self._tracker = Tracker(self, engine, self._record)
        self._as_trained = AsTrained(engine, self._record)
        engine.store.rank = self._tracker.rank
        engine.store.is_fitting = functools.partial(getattr, self._tracker, "is_fitting")

    # Lightning's hooks

    def prepare_data(self) -> None:
        """Fills the cache. Lightning's wait for this has no time limit, unlike any later one."""
        stage = running_stage(self.trainer)
        if self._engine.store.are_assets_restored and stage is None:
            return
        try:
            self._prepare(_ROLES_OF_STAGE[stage] if stage else ROLES)
        except (ManifestError, SettingsError):
            # The other ranks would see only a lost connection. `setup` raises this again, on all of them.
            if not (self.trainer and stage and self.trainer.world_size > 1):
                raise

    def setup(self, stage: str | None = None) -> None:
        roles = _ROLES_OF_STAGE[getattr(stage, "value", stage)] if stage else ROLES
        if self.trainer and is_scaling_batch_size(self.trainer) and not hasattr(self, "batch_size"):
            raise SettingsError(
                "scale_batch_size cannot size these batches, which have a cap and no fixed number of rows. Call "
                "speech_datamodule.find_max_batch(model, data, trainer) instead."
            )
        if stage:
            self._engine.reader.require(roles[0])
        self._prepare(roles)
        if self.trainer and running_stage(self.trainer):
            self._tracker.set_up_by(self.trainer)
        if "train" in roles and self._engine.reader.splits["train"]:
            self._engine.store.tell(self._engine.training().report, is_warning=False)

    def train_dataloader(self) -> PlannedLoader:
        if running_stage(self._tracker.running_trainer()) in (None, "fit"):
            self._as_trained.forget()
            return self._training_loader()
        try:
            return self._training_loader()
        except DataError as error:
            # DeepSpeed's set-up asks for this loader in every stage, but does not use it.
            return cast(PlannedLoader, UnavailableLoader(error))

    def val_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        return self._evaluation_loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        """Returns the position in training, the settings and the assets, as plain values."""
        state = self._record.to_state() | self._tracker.to_state()
        return {checkpoint.FORMAT_KEY: 2 if "earlier" in state["place"] else 1, "kind": self._kind} | state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes on from a saved state. A Trainer calls this when it resumes; call it yourself in a plain loop.

        Args:
            state_dict: What `state_dict()` returned, on any rank.
        """
        checkpoint.require_format(state_dict, self._kind)
        self._engine.store.restore(state_dict)
        self._tracker.unchecked_state = None
        # Evaluating a checkpoint needs its assets, and neither its training data nor its position in them.
        is_evaluating = running_stage(self._tracker.running_trainer()) not in (None, "fit")
        if is_evaluating or not self._engine.reader.splits["train"]:
            self._as_trained.load(state_dict)
        else:
            self._as_trained.resume(state_dict)
            self._tracker.restore(state_dict, self._record.changes_since(state_dict["fingerprint"]))

    # The rest of the public interface

    def plan(self, epoch: int = 0, world_size: int = 1) -> Sequence[np.ndarray]:
        """Returns the row numbers of each training batch of an epoch, without making any batch.

        Rows are numbered through the training manifests in order, before filtering.

        Args:
            epoch: The epoch, counted from 0.
            world_size: The number of ranks. Batch k goes to rank `k % world_size`.
        """
        orders = self._engine.whole_epoch(epoch, world_size)
        return Lazy(range(len(orders)), lambda index: orders[index].rows)

    def batch_at(self, epoch: int = 0, index: int = 0, world_size: int = 1) -> Any:
        """Returns one training batch as the model gets it, with its augmentation. No other row is read.

        Args:
            epoch: The epoch, counted from 0.
            index: The batch's place in `plan(epoch, world_size)`.
            world_size: The number of ranks.
        """
        orders = self._engine.whole_epoch(epoch, world_size)
        if not -len(orders) <= index < len(orders):
            raise SettingsError(
                f"There is no batch {index}. An epoch on {world_size} rank(s) has {len(orders)}, counted from 0."
            )
        return self._engine.training_builder().finished(orders[index])

    def use_checkpoint(self, ckpt_path: PathLike | None, trainer: Trainer | None = None) -> str | None:
        """Takes the tokenizer, statistics and labels of the checkpoint that `fit` will resume.

        Call it before you size the model, so that a new corpus cannot change `vocab_size` or `num_classes`. See
        docs/long-runs.md.

        Args:
            ckpt_path: What `fit` will be given. Nothing happens if there is no such checkpoint yet.
            trainer: The Trainer, which is needed to find `"last"` or SLURM's own checkpoint.

        Returns:
            The checkpoint's path, or None if there is none.
        """
        if trainer is None and ckpt_path in ("last", "best", "hpc"):
            raise SettingsError(
                f"Only a Trainer knows where {ckpt_path!r} is. Call use_checkpoint({ckpt_path!r}, trainer)."
            )
        if (path := checkpoint_to_resume(trainer, ckpt_path) if trainer else ckpt_path) is None:
            return None
        state = state_in(read_plain(path, self._engine.reader.paths.remote.options), path, self._kind)
        checkpoint.require_format(state, self._kind)
        self._engine.store.restore(state)
        return str(path)

    @property
    def epoch(self) -> int:
        """The epoch that training is in, or was last in. With no Trainer, each pass over the loader is a new epoch."""
        return self._tracker.position().epoch

    @property
    def skipped(self) -> dict[str, int]:
        """The numbers of rows skipped in `training` and in `evaluation`, over all ranks and resumes.

        `substitutes` counts the rows that stood in for a training batch with no good row.
        """
        return self._tracker.ledger.totals()

    def split_names(self, role: str) -> list[str]:
        """Returns the names of the sources. For evaluation, they are in the order of `dataloader_idx`.

        Args:
            role: `"train"`, `"val"`, `"test"` or `"predict"`.
        """
        if role not in ROLES:
            raise SettingsError(f"split_names was given {role!r}. Give one of {', '.join(ROLES)}.")
        return self._engine.reader.names(role)

    def summary(self) -> str:
        """Prepares everything, and returns the description that the `prepare` command prints."""
        self._prepare(ROLES)
        return self._engine.summary()

    # Internals

    def _prepare(self, roles: Sequence[str]) -> None:
        if roles == _ROLES_OF_STAGE["fit"]:
            self._as_trained.forget()
        self._engine.prepare(roles)
        if "train" in roles and self._engine.reader.splits["train"]:
            # Now, so that saving a checkpoint needs nothing from the cache.
            self._record.fingerprint("train")

    def _training_loader(self) -> PlannedLoader:
        # The plan comes first, since it names a bad row by its place in the manifest.
        self._engine.training()
        loader = make_loader(TrainingSampler(self._tracker, self._engine.training_builder))
        # Last, since making the builder can add a refusal.
        if not self._tracker.unchecked_state:
            self._engine.require_sound_plan()
            # The first validation may be hours away.
            for corpus in self._engine.evaluation_sets("val") if self._tracker.is_fitting else ():
                self._engine.require_sound_evaluation(corpus)
        return loader

    def _evaluation_loaders(self, role: str) -> PlannedLoader | list[PlannedLoader]:
        engine, loaders = self._engine, []
        self._as_trained.require_same_inputs()
        for corpus in engine.evaluation_sets(role):
            builder = functools.partial(engine.evaluation_builder, corpus, role)
            engine.require_sound_evaluation(corpus)
            orders = engine.evaluation(corpus).orders
            loaders.append(make_loader(EvaluationSampler(self._tracker, builder, role, corpus.key, orders)))
        return loaders[0] if len(loaders) == 1 else loaders

    def _adopt(self, state: dict[str, Any], overrides: Mapping[str, Any], *, with_position: bool) -> None:
        self._as_trained.adopt(state, overrides)
        if "batching" not in overrides:
            self._engine.run.has_default_cap = state.get("has_default_cap", False)
        if with_position:
            self._tracker.restore(state, changes="")
            self._tracker.unchecked_state = state


class FrontEndDataModule(BaseDataModule):
    """Adds the public members of the DataModules that have `features`."""

    @property
    def feature_size(self) -> int:
        """The size of the last axis of the model's input, or 1 for waveforms."""
        return self._front_end.feature_size

    def inputs_from(self, waveform: torch.Tensor | np.ndarray, sample_rate: int) -> torch.Tensor:
        """Returns the model's input for one waveform, as an evaluation batch would hold it.

        Args:
            waveform: Mono samples from -1 to 1.
            sample_rate: Their sample rate. They are resampled if the features need another.
        """
        self._as_trained.require_same_inputs()
        return self._front_end.inputs_from(waveform, sample_rate)

    @property
    def _front_end(self) -> FrontEnd:
        assert self._engine.front_end
        return self._engine.front_end
