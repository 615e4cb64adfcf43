"""From a config to batch builders, in stages. This file has them in the order in which they run."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import pyarrow.compute as pc

from speech_datamodule.corpus.config import RunConfig
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.corpus.stages import stage
from speech_datamodule.frontend.config import FrontEndConfig
from speech_datamodule.frontend.front_end import FrontEnd
from speech_datamodule.native import warn_if_no_kernels
from speech_datamodule.pipeline.planner import Planner
from speech_datamodule.pipeline.split import EarlierStages, Split, first_split
from speech_datamodule.pipeline.task import Task, counts_tokens
from speech_datamodule.pipeline.task_builder import GuardedBuilder, TaskBuilder
from speech_datamodule.pipeline.task_tokens import TaskTokens
from speech_datamodule.pipeline.tokenizers import Tokenizers
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.partners import Partner, Pool
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.plan.schedule import Position, Schedule
from speech_datamodule.plan.training import PLAN_VERSION
from speech_datamodule.state.checkpoint import plain_assets
from speech_datamodule.state.served import ServedRows
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import ManifestError, SettingsError
from speech_datamodule.workers.builder import BuildContext

Result = TypeVar("Result", Training, Evaluation)

_TASK_ASSETS = "task assets"


class PipelineConfig(RunConfig):
    """The base of each DataModule's own config. Its methods are what follows from the settings, and not from a task."""

    can_pack: ClassVar[bool] = False

    def resolve(self) -> None:
        super().resolve()
        if not self.can_pack:
            self.batching.require("packed", not self.batching.packed, "false; this DataModule's batches are padded")

    def make_pipeline(self) -> "Pipeline":
        raise NotImplementedError

    def make_assets(self, pipeline: "Pipeline") -> None:
        """Makes the assets that are the DataModule's own attributes, such as `speakers`."""

    def costliest(self) -> dict[str, dict[str, Any]]:
        """For `find_max_batch`: options, by group, under which the plan's costliest batches are the true worst."""
        return {}

    @property
    def joins_rows(self) -> bool:
        """Whether neighbouring spans of a recording are served as one."""
        return False

    def reads_only_mono_audio(self, table: Table) -> bool | None:
        """Whether a row's main audio is the only file that is read, as one channel. None if only `load` can show."""
        return None

    def files_beside_pack(self, pipeline: "Pipeline") -> dict[str, Path]:
        """For `pack`: the files to copy, by their new names."""
        return {}


class Pipeline:
    """Corpus, assets, plan, statistics and builder. Each stage runs when it is first needed, and uses earlier ones.

    The one exception is text, which is binarized as it is read, and so needs its tokenizer first.
    """

    def __init__(
        self, config: PipelineConfig, reader: Reader, task: Task, tokenizers: Tokenizers | None = None
    ) -> None:
        self.config = config
        self.reader = reader
        self.task = task
        self.tokenizers = tokenizers
        self.stages = reader.stages
        self.assets = reader.assets
        self.notices = reader.notices
        self.front_end = None
        if isinstance(config, FrontEndConfig):
            self.front_end = FrontEnd(config, self.speech, self.training_rows)
        self._earlier = EarlierStages(
            reader=reader,
            front_end=self.front_end,
            tokenizers=tokenizers,
            task_assets=self.task_assets,
            training=self.training,
        )
        self._plan_version = PLAN_VERSION
        # Whether a checkpoint is resumed with the data and the settings that it was saved with.
        self.resumes_unchanged = False

    def prepare(self, roles: Sequence[str]) -> None:
        """Runs every stage. That fills the cache, and raises any error that the settings and the manifests show."""
        has_training = "train" in roles and bool(self.reader.splits["train"])
        if has_training:
            self.reader.training_corpus()
            self._make_assets_of_corpus()
            self.training()
            self._make_statistics()
            self.training_builder()
        for role in roles:
            if role == "train":
                continue
            for corpus in self.evaluation_sets(role):
                self.evaluation(corpus, role)
                # With no training data, a checkpoint may still supply the assets that a builder needs.
                if has_training:
                    self.evaluation_builder(corpus, role)

    # 1. The corpus

    @property
    def is_speech(self) -> bool:
        return isinstance(self.reader, SpeechReader)

    @property
    def speech(self) -> SpeechReader:
        assert isinstance(self.reader, SpeechReader)
        return self.reader

    def first_split(self) -> Split:
        """Returns the training data, or else the first evaluation set."""
        return first_split(self._earlier)

    def evaluation_sets(self, role: str) -> list[Corpus]:
        """Returns what each of the role's loaders reads. Rows that are scored must not have been trained on."""
        sets = self.reader.served_sets(role)
        if role != "predict":
            for corpus in sets:
                self.reader.require_no_leak(corpus)
        return sets

    def evaluation_split(self, corpus: Corpus, role: str = "val") -> Split:
        return Split(self._earlier, lambda: corpus, "prediction" if role == "predict" else "evaluation")

    def columns_read(self, table: Table) -> list[str]:
        of_task = self.task.columns_read(self.evaluation_split(Corpus([table])))
        if self.task.is_guarded:
            self._require_columns(of_task, table)
        of_partners = [name for one in self.config.partners.values() for name in one.columns if table.column_for(name)]
        return [*self.config.extras, *self.config.mixing.columns, *of_partners, *of_task]

    def _require_columns(self, names: list[str], table: Table) -> None:
        """A resume would never notice a change to a column whose name was mistyped here."""
        subject = f"{type(self.task).__name__}.columns_read"
        if isinstance(names, str):
            raise SettingsError(f"{subject} returned {names!r}. Return a list of names.")
        if table.key not in self.reader.splits["train"]:
            return
        for name in names:
            if not any(one.column_for(name) for one in self.reader.tables("train")):
                raise SettingsError(
                    f"{subject} names {name!r}, which no training manifest has. The columns of {table.manifest} are: "
                    f"{', '.join(table.headers())}."
                )

    # 2. The assets

    def make_assets(self) -> None:
        """Makes all that a checkpoint holds. Statistics need the plan, so that is made on the way."""
        self._make_assets_of_corpus()
        self._make_statistics()

    def _make_assets_of_corpus(self) -> None:
        if self.tokenizers:
            self.tokenizers.make_assets()
        self.config.make_assets(self)
        self.task_assets()

    def task_assets(self) -> Mapping[str, Any]:
        if _TASK_ASSETS not in self.assets.values and self._made_assets():
            self.assets.values[_TASK_ASSETS] = self._made_assets()
        return self.assets.values.get(_TASK_ASSETS, {})

    @stage
    def _made_assets(self) -> dict[str, Any]:
        made = self.task.make_assets(self.first_split().kept)
        return plain_assets(made, f"{type(self.task).__name__}.make_assets")

    # 3. The plan

    def training(self) -> Training:
        self.reader.require("train")
        training = self._training()
        self.notices.tell(training.warning)
        return training

    def training_rows(self) -> np.ndarray:
        return self.training().rows

    @property
    def has_planned(self) -> bool:
        return self.stages.has_run(self._training)

    def use_plan_version(self, version: int) -> bool:
        """Plans as an earlier release did, for a run that began with it. Returns whether that is a change."""
        if version == self._plan_version:
            return False
        self._plan_version = version
        self.stages.forget(self._training, self._schedule, self.training_builder)
        return True

    def schedule(self) -> Schedule:
        self.training()
        return self._schedule()

    def whole_epoch(self, epoch: int, world_size: int) -> Sequence[WorkOrder]:
        """Returns an epoch's batches. It makes its own `Schedule`, since training is using the shared one's arrays."""
        if epoch < 0 or world_size < 1:
            raise SettingsError(
                f"There is no plan for epoch {epoch} on {world_size} ranks. Give an epoch of 0 or more, and a "
                "world_size of 1 or more."
            )
        self.require_sound_plan()
        return self._new_schedule().rest(Position(epoch), world_size).orders

    @stage
    def served_rows(self) -> ServedRows:
        joined = self._training().joined if self.config.joins_rows else ()
        return ServedRows(self.reader.training_corpus(), [one.digest() for one in joined])

    def evaluation(self, corpus: Corpus, role: str) -> Evaluation:
        evaluation = self._evaluation(corpus, _as_served(role))
        self.notices.tell(evaluation.warning)
        return evaluation

    def require_sound_plan(self) -> None:
        """Raises the first refusal, unless a run that already has this plan is being resumed."""
        self.training()
        self._refuse(list(self.reader.doubts.values()))
        self._refuse([*self._input_refusals(self.reader.training_corpus()), *self.notices.refusals(None)])

    def require_sound_evaluation(self, corpus: Corpus, role: str) -> None:
        """Refuses a set that the model cannot be given. Only a run that began before these checks may go on."""
        self.evaluation(corpus, role)
        refusals = [*self._input_refusals(corpus), *self.notices.refusals(corpus.key)]
        if refusals and self.assets.input_version > 1:
            raise SettingsError(refusals[0])
        self._refuse(refusals)

    @stage
    def _training(self) -> Training:
        self.reader.training_corpus()
        self.reader.require_no_leak()
        split = self.first_split()
        self._require_no_bad_row(split)
        planner = self._planner(split)
        return planner._with_corrections(self._planned(split, planner, Training))

    @stage
    def _evaluation(self, corpus: Corpus, role: str) -> Evaluation:
        split = self.evaluation_split(corpus, role)
        self._require_no_bad_row(split)
        return self._planned(split, self._planner(split), Evaluation)

    def _planner(self, split: Split) -> Planner:
        task_tokens = None
        if self._has_task_tokens(split):
            task_tokens = functools.partial(self._task_tokens, split.corpus, split.is_training)
        return Planner(split, self._earlier, self._plan_version, task_tokens)

    def _has_task_tokens(self, split: Split) -> bool:
        return counts_tokens(self.task) and (split.needs_targets or split.corpus.has("text"))

    @stage
    def _task_tokens(self, corpus: Corpus, is_training: bool) -> TaskTokens:
        split = self.first_split() if is_training else self.evaluation_split(corpus)
        return TaskTokens(self.task, split)

    def _planned(self, split: Split, planner: Planner, kind: type[Result]) -> Result:
        planned = self.task.plan_batches(split, planner)
        if not isinstance(planned, kind):
            raise SettingsError(
                f"{type(self.task).__name__}.plan_batches returned no plan for {kind.__name__.lower()}. Return what "
                "planner.by_length gives. planner.in_windows is only for a split that is not training."
            )
        return planned

    @stage
    def _schedule(self) -> Schedule:
        return self._new_schedule()

    def _new_schedule(self) -> Schedule:
        training = self._training()
        return Schedule(training.plan, training.row_multiple, self._counts_of, self.config.batching.batches_per_step)

    def _counts_of(self, served: dict[str, Any]) -> np.ndarray:
        return self.served_rows().counts_of(served)

    def _require_no_bad_row(self, split: Split) -> None:
        """Stops the run before it starts if reading a manifest found a bad row, unless bad rows are skipped."""
        if self.config.on_error != "raise":
            return
        for table in split.corpus.tables:
            for column in table.problem_columns(needs_text=self._needs_text(split)):
                is_bad = pc.not_equal(table.columns[column], "").to_numpy(zero_copy_only=False)
                excluded = self.reader.excluded(Corpus([table]))
                if excluded is not None:
                    is_bad &= ~excluded
                if is_bad.any():
                    problem = table.value(column, int(is_bad.argmax()))
                    raise ManifestError(f"{table.manifest}, {problem}. To skip bad rows, set data.on_error=skip.")

    def _needs_text(self, split: Split) -> bool:
        return self.task.needs_text and split.needs_targets

    def _input_refusals(self, corpus: Corpus) -> list[str]:
        return self.front_end.stored_features_refusals(corpus) if self.front_end else []

    def _refuse(self, refusals: Sequence[str]) -> None:
        for refusal in refusals:
            if not self.resumes_unchanged:
                raise SettingsError(refusal)
            self.notices.tell(f"This run goes on as it was saved, but a new one would be refused: {refusal}")

    # 4. The statistics

    def _make_statistics(self) -> None:
        if self.front_end:
            self.front_end.make_assets()

    # 5. The builder

    @stage
    def training_builder(self) -> TaskBuilder:
        # The plan comes first, since it names a bad row by its place in the manifest.
        return self._builder(self.first_split(), self.training().partners)

    def evaluation_builder(self, corpus: Corpus, role: str = "val") -> TaskBuilder:
        return self._evaluation_builder(corpus, _as_served(role))

    def trial_builder(self, corpus: Corpus) -> TaskBuilder:
        """For the commands that load every row with no plan. Each row stands in for its own partners."""
        if not self.config.partners:
            return self.evaluation_builder(corpus)
        return self._builder(self.evaluation_split(corpus), dict(self.config.partners))

    def context(self, split: Split) -> BuildContext:
        for name in self.config.extras:
            if not any(table.column_for(name) for table in split.corpus.tables):
                raise SettingsError(
                    f"data.extras asks for {name!r}, but {split.corpus.tables[0].manifest} has no such column. "
                    "Add it, or remove it from data.extras."
                )
        context = BuildContext.of(self.reader, split.corpus)
        substitutes = self.training_rows() if split.is_training and context.skips_bad_rows else None
        return dataclasses.replace(
            context, is_training=split.is_training, substitutes=substitutes, needs_text=self._needs_text(split)
        )

    @stage
    def _evaluation_builder(self, corpus: Corpus, role: str) -> TaskBuilder:
        split = self.evaluation_split(corpus, role)
        if self.tokenizers:
            # An evaluation set may hold what a model cannot write, and is served whole.
            for found in self.tokenizers.unknown_rows(corpus, "prediction" if split.is_prediction else "evaluation"):
                for _, description in found.findings():
                    self.notices.tell(description)
        return self._builder(split, self._evaluation(corpus, role).partners if self.config.partners else {})

    def _builder(self, split: Split, partners: Mapping[str, Pool | Partner]) -> TaskBuilder:
        if self.is_speech and self.notices.is_speaker():
            warn_if_no_kernels()
        context = self.context(split)
        source = dataclasses.replace(split._row_source(), partners=partners)
        if self.front_end:
            source = dataclasses.replace(source, inputs=split.inputs)
        task = self.task.for_split(split)
        if not isinstance(task, Task):
            raise SettingsError(f"{type(self.task).__name__}.for_split returned {task!r}. Return a task, such as self.")
        if not (task.is_guarded and self.front_end):
            return TaskBuilder(context, task, source)
        uncounted: frozenset[int] = frozenset()
        if self._has_task_tokens(split) and self._planner(split).needs_tokens:
            tokens = self._task_tokens(split.corpus, split.is_training)
            uncounted = tokens.bad_rows()
            if task is not self.task:
                tokens.require_same_from(task)
        return GuardedBuilder(context, task, source, self.front_end.config, uncounted)


def _as_served(role: str) -> str:
    """A set has the same plan and builder in `val` and in `test`."""
    return "predict" if role == "predict" else "val"
