"""The base of all our DataModules. It only connects a run to Lightning's hooks."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Trainer

from speech_datamodule.config.options import PathLike
from speech_datamodule.corpus.config import ROLES
from speech_datamodule.frontend.front_end import FrontEnd
from speech_datamodule.lightning.datamodules.settings import ConfiguredDataModule
from speech_datamodule.lightning.internals import checkpoint_to_resume, is_scaling_batch_size, running_stage
from speech_datamodule.loader.batch_loader import BatchLoader, evaluation_loaders, training_loader
from speech_datamodule.loader.run import FIT_ROLES
from speech_datamodule.pipeline.summary import summary
from speech_datamodule.plan.orders import Lazy
from speech_datamodule.state.checkpoint_files import read_plain, state_in
from speech_datamodule.state.sealed import sealed
from speech_datamodule.util.errors import DataError, ManifestError, SettingsError

_ROLES_OF_STAGE = {"fit": FIT_ROLES, "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class BaseDataModule(ConfiguredDataModule):
    """Every DataModule has these members, besides Lightning's hooks.

    They work on any rank and at any time. The first process to need something prepares it, under the cache's lock.
    Settings are fixed once the DataModule is made, and can be read as attributes, such as `data.batching`.

    Members: `plan`, `batch_at`, `summary`, `split_names`, `epoch`, `skipped`, `hparams`, `state_dict`,
    `load_state_dict`, `use_checkpoint`, `from_checkpoint`, `load_from_checkpoint`.
    """

    # Lightning's hooks

    def prepare_data(self) -> None:
        """Fills the cache. Lightning's wait for this has no time limit, unlike any later one."""
        stage = running_stage(self.trainer)
        if self._pipeline.assets.are_restored and stage is None:
            return
        try:
            self._run.prepare(_ROLES_OF_STAGE[stage] if stage else ROLES)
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
            self._pipeline.reader.require(roles[0])
        self._run.prepare(roles)
        if self.trainer and running_stage(self.trainer):
            self._loop.set_up_by(self.trainer)
        if "train" in roles and self._pipeline.reader.splits["train"]:
            self._pipeline.notices.tell(self._pipeline.training().report, is_warning=False)

    def train_dataloader(self) -> BatchLoader:
        if not self._loop.is_evaluating:
            self._run.as_trained.forget()
            return training_loader(self._run)
        try:
            return training_loader(self._run)
        except DataError as error:
            # DeepSpeed's set-up asks for this loader in every stage, but does not use it.
            return cast(BatchLoader, _UnavailableLoader(error))

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> BatchLoader | list[BatchLoader]:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> BatchLoader | list[BatchLoader]:
        return self._evaluation_loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        """Returns the position in training, the settings and the assets, as plain values.

        Outside Lightning's Trainer, its keys never change, so `torch.distributed.checkpoint` can hold it too.
        """
        state = self._run.state_dict()
        # Lightning stores a state whole, so it need not be turned into text.
        return state if self.trainer or "trainer" in state else sealed(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes on from a saved state. A Trainer or Accelerate calls this at a resume; call it yourself in a plain loop.

        Args:
            state_dict: What `state_dict()` returned, on any rank.
        """
        self._run.load_state_dict(state_dict)

    # The rest of the public interface

    def plan(self, epoch: int = 0, world_size: int = 1) -> Sequence[np.ndarray]:
        """Returns the row numbers of each training batch of an epoch, without making any batch.

        Rows are numbered through the training manifests in order, before filtering.

        Args:
            epoch: The epoch, counted from 0.
            world_size: The number of ranks. Batch k goes to rank `k % world_size`.
        """
        orders = self._pipeline.whole_epoch(epoch, world_size)
        return Lazy(range(len(orders)), lambda index: orders[index].rows)

    def batch_at(self, epoch: int = 0, index: int = 0, world_size: int = 1) -> Any:
        """Returns one training batch as the model gets it, with its augmentation. No other row is read.

        Args:
            epoch: The epoch, counted from 0.
            index: The batch's place in `plan(epoch, world_size)`.
            world_size: The number of ranks.
        """
        orders = self._pipeline.whole_epoch(epoch, world_size)
        if not -len(orders) <= index < len(orders):
            raise SettingsError(
                f"There is no batch {index}. An epoch on {world_size} rank(s) has {len(orders)}, counted from 0."
            )
        return self._pipeline.training_builder().finished(orders[index])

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
        config = self._pipeline.config
        self._run.use_assets(state_in(read_plain(path, config.paths.remote.options), path, config.kind))
        return str(path)

    @property
    def epoch(self) -> int:
        """The epoch that training is in, or was last in. In a plain loop, each pass over the loader is a new epoch."""
        return self._run.position().epoch

    @property
    def skipped(self) -> dict[str, int]:
        """The numbers of rows skipped in `training` and in `evaluation`, over all ranks and resumes.

        A row counts each time that it is drawn, and so once for each of its windows. `substitutes` counts the rows that
        stood in for a training batch with no good row.
        """
        return self._run.ledger.totals()

    def split_names(self, role: str) -> list[str]:
        """Returns the names of the sources. For evaluation, they are in the order of `dataloader_idx`.

        Args:
            role: `"train"`, `"val"`, `"test"` or `"predict"`.
        """
        if role not in ROLES:
            raise SettingsError(f"split_names was given {role!r}. Give one of {', '.join(ROLES)}.")
        return self._pipeline.reader.names(role)

    def summary(self) -> str:
        """Prepares everything, and returns the description that the `prepare` command prints."""
        self._run.prepare(ROLES)
        return summary(self._pipeline)

    def _evaluation_loaders(self, role: str) -> BatchLoader | list[BatchLoader]:
        loaders = evaluation_loaders(self._run, role)
        return loaders[0] if len(loaders) == 1 else loaders


@dataclasses.dataclass
class _UnavailableLoader:
    """Stands in for a loader that could not be made, and raises the cause once it is used."""

    error: DataError

    def __len__(self) -> int:
        raise self.error

    def __iter__(self) -> Iterator[Any]:
        raise self.error


class FrontEndDataModule(BaseDataModule):
    """Adds the public members of the DataModules that have `features`."""

    @property
    def feature_size(self) -> int:
        """The size of the last axis of the model's input, or 1 for waveforms."""
        return self._front_end.feature_size()

    def inputs_from(self, waveform: torch.Tensor | np.ndarray, sample_rate: int) -> torch.Tensor:
        """Returns the model's input for one waveform, as an evaluation batch would hold it.

        Args:
            waveform: Mono samples from -1 to 1.
            sample_rate: Their sample rate. They are resampled if the features need another.
        """
        self._run.as_trained.require_same_inputs()
        return self._front_end.inputs_from(waveform, sample_rate)

    @property
    def _front_end(self) -> FrontEnd:
        assert self._pipeline.front_end
        return self._pipeline.front_end
