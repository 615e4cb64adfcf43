"""Joins a reader, a front end and a task, and provides the plans and the batch builders."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from speech_datamodule.config.settings import Settings
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.frontend.front_end import FrontEnd
from speech_datamodule.native import warn_if_no_kernels
from speech_datamodule.pipeline.row import RowSource
from speech_datamodule.pipeline.split import Split
from speech_datamodule.pipeline.task import Task
from speech_datamodule.pipeline.task_builder import GuardedBuilder, TaskBuilder
from speech_datamodule.plan.mixing import Mixing
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.plan.schedule import Position, Schedule
from speech_datamodule.plan.training import PLAN_VERSION
from speech_datamodule.state.checkpoint import plain_assets
from speech_datamodule.state.served import ServedRows
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import ManifestError, SettingsError
from speech_datamodule.util.reporting import format_table
from speech_datamodule.workers.builder import BuildContext

_TASK_ASSETS = "task assets"


class Engine:
    """Everything is made when it is first asked for, and kept in the reader's store."""

    def __init__(
        self,
        settings: Settings,
        reader: Reader,
        task: Task,
        front_end: FrontEnd | None = None,
        *,
        asset_sources: Sequence[str] = (),
    ) -> None:
        """`asset_sources` are the settings that only say where an asset comes from, so they may change at a resume."""
        self.settings, self.reader, self.task, self.front_end = settings, reader, task, front_end
        self.run, self.store, self.asset_sources = reader.run, reader.store, asset_sources
        self.mixing = settings.convert("mixing", Mixing.of) if "mixing" in settings else Mixing()
        self.plan_version = PLAN_VERSION
        self.resumes_unchanged = False
        if front_end:
            front_end.training_rows = self.training_rows

    @property
    def is_speech(self) -> bool:
        return isinstance(self.reader, SpeechReader)

    @property
    def speech(self) -> SpeechReader:
        assert isinstance(self.reader, SpeechReader)
        return self.reader

    def step_seconds(self) -> float:
        """Returns the duration of one step of the model's input."""
        return self.front_end.step_seconds if self.front_end else self.speech.step_seconds()

    # Splits and assets

    def first_split(self) -> Split:
        """The training data, or else the first evaluation set."""
        return Split(self, self.reader.first_corpus, is_training=bool(self.reader.splits["train"]))

    def evaluation_split(self, corpus: Corpus, role: str = "val") -> Split:
        return Split(self, lambda: corpus, is_training=False, is_prediction=role == "predict")

    def task_assets(self) -> Mapping[str, Any]:
        assets = self.store.assets
        if _TASK_ASSETS not in assets and (made := self._made_assets()):
            assets[_TASK_ASSETS] = made
        return assets.get(_TASK_ASSETS, {})

    def make_assets(self) -> None:
        """Makes all the assets that come from the training data."""
        self.task_assets()
        if self.front_end:
            self.front_end.make_assets()

    def columns_read(self, table: Table) -> list[str]:
        return [*self.run.extras, *self.mixing.columns, *self.task.columns_read(table)]

    # Plans

    def training(self) -> Training:
        def plan() -> Training:
            self.reader.require_no_leak()
            return self.task.plan_training(self._checked(self.first_split()))

        self.reader.require("train")
        training = self.store.once("training", plan)
        self.store.tell(training.warning)
        return training

    def require_sound_plan(self) -> None:
        """Raises the first refusal, unless a run that already has this plan is being resumed."""
        self.training()
        self._refuse(list(self.reader.doubts.values()))
        self._refuse([*self._input_refusals(self.reader.training_corpus()), *self.store.refusals()])

    def require_sound_evaluation(self, corpus: Corpus) -> None:
        """Refuses a set that the model cannot be given. Only a run that began before these checks may go on."""
        refusals = self._input_refusals(corpus)
        if refusal := self.evaluation(corpus).refusal:
            refusals.append(refusal)
        if refusals and self.store.input_version > 1:
            raise SettingsError(refusals[0])
        self._refuse(refusals)

    def training_rows(self) -> np.ndarray:
        return self.training().rows

    def schedule(self) -> Schedule:
        training = self.training()
        return self.store.once("schedule", lambda: Schedule(training.plan, training.row_multiple, self._counts_of))

    def whole_epoch(self, epoch: int, world_size: int) -> Sequence[WorkOrder]:
        """Returns an epoch's batches. It makes its own `Schedule`, since training is using the shared one's arrays."""
        if epoch < 0 or world_size < 1:
            raise SettingsError(
                f"There is no plan for epoch {epoch} on {world_size} ranks. Give an epoch of 0 or more, and a "
                "world_size of 1 or more."
            )
        self.require_sound_plan()
        training = self.training()
        return Schedule(training.plan, training.row_multiple).rest(Position(epoch), world_size).orders

    def served_rows(self) -> ServedRows:
        return self.store.once("served rows", lambda: ServedRows(self.reader.training_corpus()))

    def evaluation_sets(self, role: str) -> list[Corpus]:
        """Returns what each of the role's loaders reads. Rows that are scored must not have been trained on."""
        sets = self.reader.served_sets(role)
        if role != "predict":
            for corpus in sets:
                self.reader.require_no_leak(corpus)
        return sets

    def evaluation(self, corpus: Corpus) -> Evaluation:
        def plan() -> Evaluation:
            return self.task.plan_evaluation(self._checked(self.evaluation_split(corpus)))

        evaluation = self.store.once(("evaluation", corpus.key), plan)
        self.store.tell(evaluation.warning)
        return evaluation

    # Builders

    def training_builder(self) -> TaskBuilder:
        self.reader.require("train")
        return self.store.once("builder", lambda: self._builder(self.first_split()))

    def evaluation_builder(self, corpus: Corpus, role: str = "val") -> TaskBuilder:
        split = self.evaluation_split(corpus, role)
        return self.store.once(("builder", corpus.key, split.is_prediction), lambda: self._builder(split))

    def context(self, split: Split) -> BuildContext:
        for name in self.run.extras:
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

    def prepare(self, roles: Sequence[str]) -> None:
        """Fills the cache, and raises any error that can be found from the settings and the manifests."""
        has_training = "train" in roles and bool(self.reader.splits["train"])
        for role in roles:
            if role == "train" and has_training:
                self.make_assets()
                self.training()
                self.training_builder()
                continue
            for corpus in self.evaluation_sets(role):
                self.evaluation(corpus)
                # With no training data, a checkpoint may still supply the assets that a builder needs.
                if has_training:
                    self.evaluation_builder(corpus, role)

    def summary(self) -> str:
        splits = self.reader.splits
        rows = [[f"{role} {table.name}", len(table)] for role in splits for table in self.reader.tables(role)]
        sections = [format_table(["split", "rows"], rows)]
        if splits["train"]:
            self.require_sound_plan()
            training = self.training()
            draws = f"{'up to ' * bool(self.mixing.schedule)}{training.plan.draw_count}"
            batches = f"An epoch has {draws} draws in {training.plan.batch_count} batches."
            sections += [training.report, "\n".join(filter(None, [training.warning, batches]))]
        sections += self.task.summary_sections(self.first_split())
        return "\n\n".join([*sections, f"Cache: {self.store.cache.folder}"])

    def _input_refusals(self, corpus: Corpus) -> list[str]:
        return self.front_end.stored_features_refusals(corpus) if self.front_end else []

    def _refuse(self, refusals: Sequence[str]) -> None:
        for refusal in refusals:
            if not self.resumes_unchanged:
                raise SettingsError(refusal)
            self.store.tell(f"This run goes on as it was saved, but a new one would be refused: {refusal}")

    def _counts_of(self, served: dict[str, Any]) -> np.ndarray:
        return self.served_rows().counts_of(served)

    def _needs_text(self, split: Split) -> bool:
        return self.task.needs_text and not split.is_only_predicted

    def _checked(self, split: Split) -> Split:
        """Stops the run before it starts if reading a manifest found a bad row, unless bad rows are skipped."""
        for table in split.corpus.tables if self.run.on_error == "raise" else ():
            for column in table.problem_columns(needs_text=self._needs_text(split)):
                is_bad = pc.not_equal(table.columns[column], "").to_numpy(zero_copy_only=False)
                excluded = self.speech.excluded(Corpus([table]))
                for index in np.flatnonzero(is_bad if excluded is None else is_bad & ~excluded)[:1].tolist():
                    raise ManifestError(
                        f"{table.manifest}, {table.value(column, index)}. To skip bad rows, set data.on_error=skip."
                    )
        return split

    def _made_assets(self) -> dict[str, Any]:
        def make() -> dict[str, Any]:
            made = self.task.make_assets(self.first_split().kept)
            return plain_assets(made, f"{type(self.task).__name__}.make_assets")

        return self.store.once(_TASK_ASSETS, make)

    def _builder(self, split: Split) -> TaskBuilder:
        if self.is_speech and self.store.rank() == 0:
            warn_if_no_kernels()
        context, front_end, corpus = self.context(split), self.front_end, split.corpus
        source = RowSource(
            corpus=corpus,
            # Built-in tasks ask for each asset when they need it. Prediction, for example, needs no tokenizer.
            assets={} if self.task.is_built_in else self.task_assets(),
            rows=self.speech.rows(corpus) if self.is_speech else None,
            inputs=front_end.inputs(corpus, is_training=split.is_training) if front_end else None,
        )
        task = self.task.for_split(split, source)
        if task.is_built_in:
            return TaskBuilder(context, task, source)
        expects_front_end = bool(front_end and front_end.has_transforms and split.is_training)
        return GuardedBuilder(context, task, source, expects_front_end=expects_front_end)
