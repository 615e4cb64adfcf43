"""The rows of the training data or of one evaluation set, as a task sees them."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from speech_datamodule.pipeline.planning import Measured, duration_rules, exclusion_note, window_batches
from speech_datamodule.plan.batching import TICKS_PER_SECOND, ticks
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.table.table import Corpus
from speech_datamodule.util.errors import SettingsError

if TYPE_CHECKING:
    from speech_datamodule.pipeline.pipeline import Engine

_LONGEST_PLANNED_SECONDS = 1e9


class Split:
    """The rows of the training data, or of one evaluation set. `Task.lengths` and `Task.make_assets` are given one.

    `len(split)` is its number of rows, before any filter. `make_assets` alone is not shown the rows that
    `filter.exclude` or `on_leak` leaves out.

    Members: `seconds`, `column`, `is_training`, `assets`.

    Attributes:
        is_training: Whether this is the training data.

    Example:
        def make_assets(self, split):
            return {"speakers": sorted(set(split.column("speaker"))), "hours": split.seconds.sum() / 3600}
    """

    def __init__(
        self, engine: "Engine", corpus: Callable[[], Corpus], *, is_training: bool, is_prediction: bool = False
    ) -> None:
        # The manifests are read only when they are needed, since a checkpoint may supply all that is asked for.
        self.engine, self._read, self.is_training = engine, corpus, is_training
        self.is_prediction = is_prediction
        self._corrected: list[str] = []

    def __len__(self) -> int:
        return len(self.corpus)

    @property
    def seconds(self) -> np.ndarray:
        """An array of each row's length in seconds, from the manifest or else from the audio's header."""
        return self.ticks / TICKS_PER_SECOND

    @property
    def assets(self) -> Mapping[str, Any]:
        """What the task's `make_assets` returned, or a checkpoint's copy of that."""
        return self.engine.task_assets()

    def column(self, name: str) -> list[Any]:
        """Returns a list of each row's value in a column. A row that lacks it has None, or empty text.

        Args:
            name: The manifest's own name for the column, or its standard name.
        """
        values: list[Any] = []
        for table in self.corpus.tables:
            cells = table.values(column := table.require_column(name, is_own=True))
            values += map(json.loads, cells) if column.startswith("json:") else cells
        return values

    # For the built-in tasks

    @functools.cached_property
    def corpus(self) -> Corpus:
        return self._read()

    @functools.cached_property
    def kept(self) -> "Split":
        """The same split without its excluded rows. Assets are made from this, and checked against it."""
        return _KeptSplit(self)

    @property
    def is_only_predicted(self) -> bool:
        return self.engine.reader.is_only_predicted(self.corpus.tables[0])

    @property
    def ticks(self) -> np.ndarray:
        return self.engine.speech.rows(self.corpus).lengths()

    def spread(self, of_kept: np.ndarray) -> np.ndarray:
        """Takes values for the rows of `kept` on the last axis, and puts zeros in for the excluded rows."""
        excluded = self.engine.reader.excluded(self.corpus)
        if excluded is None or of_kept.shape[-1] == len(self):
            return of_kept
        values = np.zeros((*of_kept.shape[:-1], len(self)), of_kept.dtype)
        values[..., ~excluded] = of_kept
        return values

    def refuse_training(self, problem: str | None) -> None:
        """Refuses training when it starts. An evaluation set may hold what a model has not learnt, so it is told."""
        if problem and self.is_training:
            self.engine.store.refusals().append(problem)
        else:
            self.engine.store.tell(problem)

    def corrects(self, fault: str) -> bool:
        """Whether to correct a fault that training plans had before version 3. A run that began with it keeps it."""
        self._corrected.append(fault)
        return self.engine.plan_version >= 3 or not self.is_training

    def measure(self, seconds: Any = None, tokens: np.ndarray | None = None, *, rounds_up: bool = False) -> Measured:
        """Works out what each row costs in a batch. If `seconds` is None, the declared lengths are used.

        `rounds_up` says that the features may have one step more than fits whole in a row.
        """
        engine, lengths = self.engine, self.ticks if seconds is None else self._as_ticks(seconds)
        stretch = engine.front_end.stretches()[1] if engine.front_end and self.is_training else 1.0
        batching, step = engine.run.batching, engine.step_seconds()
        spare = 0.0
        if rounds_up and batching.max_joint_size and self.corrects("batches can exceed data.batching.max_joint_size"):
            spare = step
        measured = Measured.in_seconds(self.corpus, lengths, batching, step, stretch, spare)
        return measured if tokens is None else measured.with_targets(tokens, batching, step)

    def filter_rules(self) -> dict[str, np.ndarray]:
        """Returns masks of the rows that data.filter drops for their id or their whole length, by reason."""
        return self.engine.speech.left_out.by_reason(self.corpus) | duration_rules(self.ticks, self.engine.run.filter)

    def sparing_bad_rows(self, rules: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A row that cannot be measured is not short. It stays in the plan, to be counted as bad when it is read."""
        rows = self.engine.speech.rows(self.corpus).unmeasured()
        excluded = self.engine.speech.excluded(self.corpus)
        if excluded is not None:
            rows = rows[~excluded[rows]]
        if not any(broken[rows].any() for broken in rules.values()):
            return dict(rules)
        if not self.corrects("limits on length drop unreadable rows as short"):
            return dict(rules)
        is_measured = np.ones(len(self), dtype=bool)
        is_measured[rows] = False
        return {reason: broken & is_measured for reason, broken in rules.items()}

    def with_corrections(self, training: Training) -> Training:
        """Notes in the plan each fault that `corrects` was asked about."""
        for fault in self._corrected:
            training = training.corrected_in(3, fault, self.engine.plan_version)
        return training

    def plan_training(self, measured: Measured, rules: Mapping[str, np.ndarray] | None = None) -> Training:
        engine, run, rules = self.engine, self.engine.run, self.filter_rules() if rules is None else rules
        if engine.is_speech:
            rules = self.sparing_bad_rows(rules)
        measured = measured.shared(engine.store.share)
        training = measured.training(rules, engine.mixing, run.batching, run.seed, engine.plan_version, engine.store)
        if run.has_default_cap and len(training.rows) < len(self):
            self.refuse_training(
                measured.default_cap_refusal(rules, self.ticks if engine.is_speech else measured.lengths)
            )
        return self.with_corrections(training)

    def plan_evaluation(self, measured: Measured) -> Evaluation:
        excluded = self.engine.speech.excluded(self.corpus)
        evaluation = measured.evaluation(excluded)
        if refusal := self._length_refusal(measured, excluded):
            return Evaluation(evaluation.orders, refusal=refusal)
        return evaluation

    def plan_windows(self, counts: np.ndarray, batch_rows: int, seconds: float) -> Evaluation:
        note = exclusion_note(self.corpus, self.engine.speech.excluded(self.corpus))
        return Evaluation(window_batches(counts, batch_rows, seconds), note)

    def _length_refusal(self, measured: Measured, excluded: np.ndarray | None) -> str | None:
        most = self.engine.front_end.most_seconds if self.engine.front_end else None
        if not most:
            return None
        is_long = measured.lengths > ticks(most)
        rows = np.flatnonzero(is_long if excluded is None else is_long & ~excluded)
        if not len(rows):
            return None
        remedy = f'Cut them into segments, or leave them out: give their Source where="seconds <= {most:g}".'
        if self.is_only_predicted:
            remedy = f"To predict them in windows, set data.windows.seconds={most:g}."
        return (
            f"{self.corpus.describe(int(rows[0]))} lasts {measured.lengths[rows[0]] / TICKS_PER_SECOND:g} s, and is "
            f"the first of {len(rows):,} row(s) over data.batching.pad_to_seconds={most:g}. Whisper's encoder takes "
            f"no longer batch. {remedy}"
        )

    def _as_ticks(self, given: Any) -> np.ndarray:
        seconds = np.asarray(given, dtype=np.float64)
        if seconds.shape != (len(self),) or not ((seconds >= 0) & (seconds <= _LONGEST_PLANNED_SECONDS)).all():
            raise SettingsError(
                f"{type(self.engine.task).__name__}.lengths returned an array of shape {seconds.shape} for "
                f"{len(self)} rows. Return one number of seconds for each row, which is finite and not negative."
            )
        return np.rint(seconds * TICKS_PER_SECOND).astype(np.int64)


class _KeptSplit(Split):
    def __init__(self, whole: Split) -> None:
        def read() -> Corpus:
            return whole.engine.reader.kept(whole.corpus)

        super().__init__(whole.engine, read, is_training=whole.is_training, is_prediction=whole.is_prediction)
        self._whole = whole

    @property
    def ticks(self) -> np.ndarray:
        # Taken from the whole split, so that no header is read twice.
        excluded = self.engine.reader.excluded(self._whole.corpus)
        if excluded is None or len(self) == len(self._whole):
            return self._whole.ticks
        return self._whole.ticks[~excluded]
