"""What the DataModules share: splits, preparation, loaders and resuming."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypedDict, TypeVar

import numpy as np

from speech_datamodule.cache import Cache
from speech_datamodule.datamodules import checkpoint
from speech_datamodule.datamodules.builder import BatchBuilder, Serving
from speech_datamodule.datamodules.feeds import EvaluationFeed, TrainingFeed
from speech_datamodule.datamodules.fingerprint import (
    differences,
    of_evaluation,
    of_training,
    setting_differences,
    table_fingerprint,
    upgraded,
)
from speech_datamodule.datamodules.lightning_internals import running_stage
from speech_datamodule.datamodules.loader import PlannedLoader, make_loader
from speech_datamodule.datamodules.planning import Evaluation, Training
from speech_datamodule.datamodules.settings import ConfiguredDataModule
from speech_datamodule.datamodules.skips import BadRows
from speech_datamodule.datamodules.tracker import Tracker
from speech_datamodule.datamodules.workers import Loader
from speech_datamodule.errors import SettingsError
from speech_datamodule.manifests.splits import Splits, split_names
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.options import PathLike, absolute, checked, local_path
from speech_datamodule.reporting import format_table, log
from speech_datamodule.sampling.batching import Batching
from speech_datamodule.sampling.filtering import Filter
from speech_datamodule.sampling.orders import Lazy
from speech_datamodule.sampling.schedule import Place, Schedule
from speech_datamodule.sampling.training import PLAN_VERSION
from speech_datamodule.urls import is_url

Value = TypeVar("Value")
Group = Mapping[str, Any] | None

_ROLES_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
# The settings that decide what a model is given in evaluation.
_INPUT_SETTINGS = ("features", "normalize", "transforms", "n_frames_per_step", "spectrogram", "sample_rate")


class CommonOptions(TypedDict, total=False):
    root: PathLike | None
    train: Splits
    val: Splits
    test: Splits
    predict: Splits
    seed: int
    cache_dir: PathLike | None
    batching: Batching | Group
    filter: Filter | Group
    loader: Loader | Group
    extras: Sequence[str]
    on_error: Literal["raise", "skip"]
    bad_rows: BadRows | Group
    on_change: Literal["raise", "new_epoch"]
    handle_signals: bool
    seed_model: bool


class PlannedDataModule(ConfiguredDataModule, ABC):
    """Everything is made when it is first needed, on any rank, so the order of Lightning's calls does not matter.

    Assets are what a model depends on and a checkpoint holds: tokenizer, statistics and label maps.
    """

    # Settings that name an asset's source. The checkpoint's own copy is used, so they may change on a resume.
    _asset_settings: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        *,
        root: PathLike | None = None,
        train: Splits = None,
        val: Splits = None,
        test: Splits = None,
        predict: Splits = None,
        seed: int = 0,
        cache_dir: PathLike | None = None,
        batching: Batching | Group = None,
        filter: Filter | Group = None,
        loader: Loader | Group = None,
        extras: Sequence[str] = (),
        on_error: Literal["raise", "skip"] = "raise",
        bad_rows: BadRows | Group = None,
        on_change: Literal["raise", "new_epoch"] = "raise",
        handle_signals: bool = True,
        seed_model: bool = False,
    ) -> None:
        super().__init__()
        self._launch_folder = absolute(".")
        self._root_url = str(root) if is_url(root) else None
        self._given_root = (
            None if root is None or self._root_url else absolute(str(checked("data.root", root, PathLike | int)))
        )
        self.root = self._given_root or self._launch_folder
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._splits = {role: split_names(role, names, self.root) for role, names in given.items()}
        self.seed: int = checked("data.seed", seed, int)
        self._cache = Cache(None if cache_dir is None else absolute(local_path("data.cache_dir", cache_dir)))
        self.batching, self.filter = Batching.of(batching), Filter.of(filter)
        self.loader, self.bad_rows = Loader.of(loader), BadRows.of(bad_rows)
        self.extras: Sequence[str] = checked("data.extras", extras, Sequence[str])
        self.on_error: str = checked("data.on_error", on_error, Literal["raise", "skip"])
        self.on_change: str = checked("data.on_change", on_change, Literal["raise", "new_epoch"])
        self.handle_signals: bool = checked("data.handle_signals", handle_signals, bool)
        self.seed_model: bool = checked("data.seed_model", seed_model, bool)

        self._assets: dict[str, Any] = {}
        self._are_assets_restored = False
        self._derived: dict[Any, Any] = {}
        self._plan_version = PLAN_VERSION
        # A state whose place was taken before the corpus was read, and is yet to be checked against it.
        self._unchecked_state: dict[str, Any] | None = None
        self._tracker = Tracker(self)

    @abstractmethod
    def _tables(self, role: str) -> list[Table]: ...

    @abstractmethod
    def _plan_training(self, corpus: Corpus) -> Training: ...

    @abstractmethod
    def _plan_evaluation(self, corpus: Corpus) -> Evaluation: ...

    @abstractmethod
    def _builder(self, serving: Serving, *, is_training: bool) -> BatchBuilder: ...

    @abstractmethod
    def _make_assets(self) -> None:
        """Asks for each asset that the training data determines."""

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments that shape the batches."""
        return {"batching": self.batching, "filter": self.filter}

    def _fingerprint_parts(self) -> dict[str, Any]:
        """What else shapes the training batches: `components` as plain values, and `sounds` as manifests."""
        return {"components": {key: value for found in self._own_settings.values() for key, value in found.items()}}

    def _further_columns(self, table: Table) -> dict[str, str | None]:
        """The digests of the columns that these settings read, beyond those that are always read."""
        return {}

    def _plan_facts(self, corpus: Corpus) -> dict[str, Any]:
        """What can explain a difference between two plans."""
        return {}

    def _row_multiple(self) -> int:
        return self.batching.row_multiple or 1

    def _concurrent_reads(self, corpus: Corpus) -> int:
        return 1

    def _summary_sections(self) -> list[str]:
        return []

    # Lightning's hooks

    def prepare_data(self) -> None:
        """Fills the cache. Lightning's wait for this has no time limit, unlike any later one."""
        stage = running_stage(self.trainer)
        if self._are_assets_restored and stage is None:
            return
        self._prepare(_ROLES_OF_STAGE[stage] if stage else tuple(self._splits))

    def setup(self, stage: str | None = None) -> None:
        roles = _ROLES_OF_STAGE[getattr(stage, "value", stage)] if stage else tuple(self._splits)
        if stage:
            self._require(roles[0])
        self._prepare(roles)
        if self.trainer and running_stage(self.trainer):
            self._tracker.set_up_by(self.trainer)
        if "train" in roles and self._splits["train"]:
            self._tell(self._training().report, is_warning=False)

    def train_dataloader(self) -> PlannedLoader:
        return make_loader(TrainingFeed(self._tracker, self._training_builder), self.loader)

    def val_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> PlannedLoader | list[PlannedLoader]:
        return self._evaluation_loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        has_trained = "training" in self._derived
        if has_trained:
            self._make_assets()
        return {
            checkpoint.FORMAT_KEY: checkpoint.FORMAT_VERSION,
            "kind": self._kind,
            "settings": checkpoint.describe(self._saved_settings()),
            "assets": dict(self._assets),
            "fingerprint": self._without_moving_parts(self._fingerprint("train")) if has_trained else None,
            **self._tracker.to_state(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint.require_format(state_dict, self._kind)
        self._restore_assets(state_dict["assets"])
        self._unchecked_state = None
        # Evaluating a checkpoint needs its assets, and neither its training data nor its place in them.
        if running_stage(self._tracker.running_trainer()) not in (None, "fit") or not self._splits["train"]:
            self._warn_of_other_inputs(state_dict)
        else:
            self._tracker.restore(state_dict, self._changes_since(state_dict["fingerprint"]))

    def __getstate__(self) -> dict[str, Any]:
        # For ddp_spawn. What is derived is quicker to make again from the cache than to send.
        return vars(self) | {"_derived": {}}

    # The rest of the public interface

    def plan(self, epoch: int = 0, world_size: int = 1) -> Sequence[np.ndarray]:
        """The row numbers of each training batch. Batch k goes to rank k % world_size."""
        if epoch < 0 or world_size < 1:
            raise SettingsError(f"There is no plan for epoch {epoch} on {world_size} ranks. Epochs count from 0.")
        orders = self._schedule().rest(Place(epoch), world_size).orders
        return Lazy(range(len(orders)), lambda index: orders[index].rows)

    @property
    def epoch(self) -> int:
        """The epoch that training is in, or was last in."""
        return self._tracker.place().epoch

    @property
    def skipped(self) -> dict[str, int]:
        """Totals over all ranks and resumes: rows skipped in `training` and `evaluation`, and `substitutes` taken."""
        return self._tracker.ledger.totals()

    def summary(self) -> str:
        """Prepares everything, and describes it."""
        self._prepare(tuple(self._splits))
        rows = [[f"{role} {table.name}", len(table)] for role in self._splits for table in self._tables(role)]
        sections = [format_table(["split", "rows"], rows)]
        if self._splits["train"]:
            training = self._training()
            batches = f"An epoch has {training.plan.draw_count} draws in {training.plan.batch_count} batches."
            sections += [training.report, "\n".join(filter(None, [training.warning, batches]))]
        return "\n\n".join([*sections, *self._summary_sections(), f"Cache: {self._cache.folder}"])

    # For subclasses

    def _once(self, name: Any, make: Callable[[], Value]) -> Value:
        """A value that follows from the settings and the assets."""
        if name not in self._derived:
            self._derived[name] = make()
        return self._derived[name]

    def _asset(self, name: str, make: Callable[[], Value]) -> Value:
        if name not in self._assets:
            self._assets[name] = make()
        return self._assets[name]

    def _training_corpus(self) -> Corpus:
        self._require("train")
        return self._once("corpus", lambda: Corpus(self._tables("train")))

    def _training(self) -> Training:
        training = self._once("training", lambda: self._plan_training(self._training_corpus()))
        self._tell(training.warning)
        return training

    def _first_corpus(self) -> Corpus:
        """The training corpus, or else the first that there is."""
        role = next((role for role, names in self._splits.items() if names), "train")
        return self._training_corpus() if role == "train" else Corpus(self._tables(role)[:1])

    def _folders(self, table: Table) -> list[Path | str]:
        """Where the relative paths inside a manifest start."""
        return [self._given_root, table.folder] if self._given_root else [table.folder, self._launch_folder]

    def _file(self, path: PathLike) -> Path:
        """A file that an option names: under the root if it is there, or else from where the job was launched."""
        path = Path(path).expanduser()
        return self.root / path if (self.root / path).exists() else self._launch_folder / path

    def _serving(self, corpus: Corpus, substitutes: np.ndarray | None = None) -> Serving:
        for name in self.extras:
            if not any(table.column_for(name) for table in corpus.tables):
                raise SettingsError(
                    f"data.extras asks for {name!r}, but {corpus.tables[0].manifest} has no such column. "
                    "Add it, or remove it from data.extras."
                )
        skips = self.on_error == "skip"
        return Serving(
            corpus=corpus,
            seed=self.seed,
            skips_bad_rows=skips,
            extras=self.extras,
            substitutes=substitutes if skips else None,
            concurrent_reads=self._concurrent_reads(corpus),
        )

    def _tell(self, message: str | None, *, is_warning: bool = True) -> None:
        """Logs once, on the first rank."""
        if message and self._tracker.ranks().rank == 0:
            self._once(("told", message), lambda: (log.warning if is_warning else log.info)("%s", message))

    # Internals

    def _require(self, role: str) -> None:
        if not self._splits[role]:
            raise SettingsError(f"data.{role} is not set. Name a manifest there, and its folder in data.root.")

    def _prepare(self, roles: Sequence[str]) -> None:
        for role in roles:
            if role == "train" and self._splits[role]:
                self._make_assets()
                self._training_builder()
                # Now, so that saving a checkpoint needs nothing from the cache.
                self._fingerprint("train")
            else:
                for table in self._tables(role):
                    self._evaluation(table)
                    # With no training data, a checkpoint may yet bring the assets that a builder needs.
                    if self._splits["train"] and "train" in roles:
                        self._evaluation_builder(table)

    def _schedule(self) -> Schedule:
        return Schedule(self._training().plan, self._row_multiple())

    def _training_builder(self) -> BatchBuilder:
        def make() -> BatchBuilder:
            return self._builder(self._serving(self._training_corpus(), self._training().rows), is_training=True)

        return self._once("builder", make)

    def _evaluation(self, table: Table) -> Evaluation:
        evaluation = self._once(("evaluation", table.name), lambda: self._plan_evaluation(Corpus([table])))
        self._tell(evaluation.warning)
        return evaluation

    def _evaluation_builder(self, table: Table) -> BatchBuilder:
        return self._once(
            ("builder", table.name), lambda: self._builder(self._serving(Corpus([table])), is_training=False)
        )

    def _evaluation_loaders(self, role: str) -> PlannedLoader | list[PlannedLoader]:
        loaders = []
        for table in self._tables(role):
            builder = functools.partial(self._evaluation_builder, table)
            feed = EvaluationFeed(self._tracker, builder, role, table.name, self._evaluation(table).orders)
            loaders.append(make_loader(feed, self.loader))
        return loaders[0] if len(loaders) == 1 else loaders

    def _saved_settings(self) -> dict[str, Any]:
        common = {"root": self._root_url or self._given_root, **self._splits, "seed": self.seed, "extras": self.extras}
        handling = {"on_error": self.on_error, "bad_rows": self.bad_rows, "seed_model": self.seed_model}
        return common | handling | self._settings()

    def _adopt(self, state: dict[str, Any], *, with_place: bool) -> None:
        self._restore_assets(state["assets"])
        self._warn_of_other_inputs(state)
        if with_place:
            self._tracker.restore(state, changes="")
            self._unchecked_state = state

    def _check_adopted_state(self) -> None:
        if self._unchecked_state:
            self.load_state_dict(self._unchecked_state)

    def _warn_of_other_inputs(self, state: dict[str, Any]) -> None:
        trained_with = (state["fingerprint"] or {}).get("settings", {})
        saved = {name: value for name, value in trained_with.items() if name in _INPUT_SETTINGS}
        if found := setting_differences(saved, checkpoint.describe(self._settings(), with_files=False)):
            self._tell(f"The model will get other inputs than it was trained on: {'; '.join(found)}.")

    def _restore_assets(self, assets: Mapping[str, Any]) -> None:
        if replaced := [name for name, asset in assets.items() if self._assets.get(name, asset) != asset]:
            self._tell(f"Using the checkpoint's {' and '.join(replaced)} in place of what the data and settings give.")
        if any(self._assets.get(name) != asset for name, asset in assets.items()):
            self._derived.clear()
        self._assets |= assets
        self._are_assets_restored = True

    def _fingerprint(self, role: str) -> dict[str, Any]:
        def make() -> dict[str, Any]:
            tables = self._tables(role)
            if role == "train":
                named = {name: value for name, value in self._settings().items() if name not in self._asset_settings}
                settings, plan, parts = (
                    {"seed": self.seed, **named},
                    of_training(self._training()),
                    self._fingerprint_parts(),
                )
            else:
                settings, plan, parts = {"batching": self.batching}, of_evaluation(map(self._evaluation, tables)), {}
            return {
                "settings": checkpoint.describe(settings, with_files=False),
                "data": [table_fingerprint(table, self._further_columns(table)) for table in tables],
                "plan": plan | self._plan_facts(Corpus(tables)),
                **parts,
            }

        return self._once(("fingerprint", role), make)

    def _changes_since(self, saved: dict[str, Any] | None) -> str:
        """In words, and empty if there are none. A run that has not changed keeps the plan that it began with."""
        if saved is None:
            return ""
        saved = upgraded(saved, self._training())
        if saved["plan"]["version"] != self._training().version:
            self._use_plan_version(saved["plan"]["version"])
        if changes := "; ".join(differences(saved, self._fingerprint("train"))):
            self._use_plan_version(PLAN_VERSION)
        return changes

    def _use_plan_version(self, version: int) -> None:
        if version != self._plan_version:
            self._plan_version = version
            for name in ("training", ("fingerprint", "train")):
                self._derived.pop(name, None)
