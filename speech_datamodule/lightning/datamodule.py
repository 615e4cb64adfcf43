"""The one Lightning DataModule that all of ours are. It only connects an engine to Lightning's hooks."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from speech_datamodule.corpus.reader import ROLES
from speech_datamodule.engine.engine import Engine
from speech_datamodule.errors import SettingsError
from speech_datamodule.frontend.front_end import FrontEnd
from speech_datamodule.lightning.internals import checkpoint_to_resume, is_scaling_batch_size, running_stage
from speech_datamodule.lightning.loader import PlannedLoader, make_loader
from speech_datamodule.lightning.samplers import EvaluationSampler, TrainingSampler
from speech_datamodule.lightning.settings import ConfiguredDataModule
from speech_datamodule.lightning.tracker import Tracker
from speech_datamodule.options import PathLike
from speech_datamodule.resume import checkpoint
from speech_datamodule.resume.checkpoint_files import read_plain, state_in
from speech_datamodule.sampling.orders import Lazy

_ROLES_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class BaseDataModule(ConfiguredDataModule):
    def _connect(self, engine: Engine) -> None:
        super()._connect(engine)
        self._tracker = Tracker(self, engine, self._record)
        engine.store.rank = self._tracker.rank

    # Lightning's hooks

    def prepare_data(self) -> None:
        """Fills the cache. Lightning's wait for this has no time limit, unlike any later one."""
        stage = running_stage(self.trainer)
        if self._engine.store.are_assets_restored and stage is None:
            return
        self._prepare(_ROLES_OF_STAGE[stage] if stage else ROLES)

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
        return make_loader(TrainingSampler(self._tracker, self._engine.training_builder))

    def val_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        return self._evaluation_loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        """The position in training, the settings, and all that a model depends on."""
        state = self._record.to_state() | self._tracker.to_state()
        return {checkpoint.FORMAT_KEY: 2 if "earlier" in state["place"] else 1, "kind": self._kind} | state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint.require_format(state_dict, self._kind)
        self._engine.store.restore(state_dict["assets"])
        self._tracker.unchecked_state = None
        # Evaluating a checkpoint needs its assets, and neither its training data nor its position in them.
        is_evaluating = running_stage(self._tracker.running_trainer()) not in (None, "fit")
        if is_evaluating or not self._engine.reader.splits["train"]:
            self._record.warn_of_other_inputs(state_dict)
        else:
            self._tracker.restore(state_dict, self._record.changes_since(state_dict["fingerprint"]))

    # The rest of the public interface

    def plan(self, epoch: int = 0, world_size: int = 1) -> Sequence[np.ndarray]:
        """The row numbers of each training batch. Batch k goes to rank k % world_size."""
        orders = self._engine.whole_epoch(epoch, world_size)
        return Lazy(range(len(orders)), lambda index: orders[index].rows)

    def batch_at(self, epoch: int = 0, index: int = 0, world_size: int = 1) -> Any:
        """The batch of `plan(epoch, world_size)[index]`, as training gets it. No other row is read."""
        orders = self._engine.whole_epoch(epoch, world_size)
        if not -len(orders) <= index < len(orders):
            raise SettingsError(
                f"There is no batch {index}. An epoch on {world_size} rank(s) has {len(orders)}, counted from 0."
            )
        return self._engine.training_builder().finished(orders[index])

    def use_checkpoint(self, ckpt_path: PathLike | None, trainer: Trainer | None = None) -> str | None:
        """Takes the tokenizer, statistics and labels of the checkpoint that `fit` will resume.

        Call it before you size the model, so that a new corpus cannot change `vocab_size` or `num_classes`:

            data.use_checkpoint("last", trainer)
            trainer.fit(MyModel(data.vocab_size), datamodule=data, ckpt_path="last")

        Args:
            ckpt_path: What `fit` will be given. Nothing happens if that leads to no checkpoint.
            trainer: Needed for "last", and for SLURM's own checkpoint.

        Returns:
            The checkpoint's path, or None.
        """
        if trainer is None and ckpt_path in ("last", "best", "hpc"):
            raise SettingsError(
                f"Only a Trainer knows where {ckpt_path!r} is. Call use_checkpoint({ckpt_path!r}, trainer)."
            )
        if (path := checkpoint_to_resume(trainer, ckpt_path) if trainer else ckpt_path) is None:
            return None
        state = state_in(read_plain(path, self._arguments.get("remote")), path, self._kind)
        checkpoint.require_format(state, self._kind)
        self._engine.store.restore(state["assets"])
        return str(path)

    @property
    def epoch(self) -> int:
        """The epoch that training is in, or was last in."""
        return self._tracker.position().epoch

    @property
    def skipped(self) -> dict[str, int]:
        """Totals over all ranks and resumes: rows skipped in `training` and `evaluation`, and `substitutes` taken."""
        return self._tracker.ledger.totals()

    def split_names(self, role: str) -> list[str]:
        """The names of the sources of "train", "val", "test" or "predict". Each evaluation loader has one."""
        if role not in ROLES:
            raise SettingsError(f"split_names was given {role!r}. Give one of {', '.join(ROLES)}.")
        return self._engine.reader.names(role)

    def summary(self) -> str:
        """Prepares everything, and describes it."""
        self._prepare(ROLES)
        return self._engine.summary()

    # Internals

    def _prepare(self, roles: Sequence[str]) -> None:
        self._engine.prepare(roles)
        if "train" in roles and self._engine.reader.splits["train"]:
            # Now, so that saving a checkpoint needs nothing from the cache.
            self._record.fingerprint("train")

    def _evaluation_loaders(self, role: str) -> PlannedLoader | list[PlannedLoader]:
        engine, loaders = self._engine, []
        for table in engine.reader.served_tables(role):
            builder, orders = functools.partial(engine.evaluation_builder, table, role), engine.evaluation(table).orders
            loaders.append(make_loader(EvaluationSampler(self._tracker, builder, role, table.key, orders)))
        return loaders[0] if len(loaders) == 1 else loaders

    def _adopt(self, state: dict[str, Any], *, with_position: bool) -> None:
        self._engine.store.restore(state["assets"])
        self._record.warn_of_other_inputs(state)
        if with_position:
            self._tracker.restore(state, changes="")
            self._tracker.unchecked_state = state


class FrontEndDataModule(BaseDataModule):
    """Adds the public members of the DataModules that have `features`."""

    @property
    def feature_size(self) -> int:
        """The last dimension of the model's input; 1 for waveforms."""
        return self._front_end.feature_size

    def inputs_from(self, waveform: torch.Tensor | np.ndarray, sample_rate: int) -> torch.Tensor:
        """One mono waveform, from -1 to 1, as an evaluation batch would hold it."""
        return self._front_end.inputs_from(waveform, sample_rate)

    @property
    def _front_end(self) -> FrontEnd:
        assert self._engine.front_end
        return self._engine.front_end
