"""The rows of the training data or of one evaluation set, as a task sees them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from speech_datamodule.config.options import PathLike
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.segments.joined_spans import JoinedSpans, JoinRules, joined_spans
from speech_datamodule.corpus.sounds import true_lengths
from speech_datamodule.corpus.speech_reader import SpeechReader
from speech_datamodule.frontend.front_end import FrontEnd
from speech_datamodule.frontend.inputs import SpeechInputs
from speech_datamodule.pipeline.counting import as_columns, counted
from speech_datamodule.pipeline.row import Row, RowSource
from speech_datamodule.pipeline.row_counts import Count, RowCounts
from speech_datamodule.pipeline.tokenizers import Tokenizers, Use, required
from speech_datamodule.plan.batching import TICKS_PER_SECOND
from speech_datamodule.plan.results import Training
from speech_datamodule.table.table import Corpus
from speech_datamodule.text.protocol import TokenizerLike

Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EarlierStages:
    """All that a split can ask for. The two functions run the stages of the assets and the plan when needed."""

    reader: Reader
    front_end: FrontEnd | None
    tokenizers: Tokenizers | None
    task_assets: Callable[[], Mapping[str, Any]]
    training: Callable[[], Training]


class Split:
    """The rows of the training data, or of one evaluation set. A task's optional methods are given one.

    `len(split)` is its number of rows, before any filter. `make_assets` alone is not shown the rows that
    `filter.exclude` or `on_leak` leaves out. Most tasks need only the first five members.

    Members: `seconds`, `column`, `is_training`, `assets`, `tokenizer`, `clip_seconds`, `source_tokenizer`, `config`,
    `is_prediction`, `needs_targets`, `has_checkpoint`, `kept`, `excluded`, `asset`, `file`, `count`, `count_rows`,
    `warn`, `refuse`, `refuse_training`, `corpus`, `audio`, `exact_lengths`, `joined_spans`, `inputs`,
    `training_plan`.

    Attributes:
        is_training: Whether this is the training data.
        is_prediction: Whether it is served by `predict_dataloader`.

    Example:
        def make_assets(self, split):
            return {"speakers": sorted(set(split.column("speaker"))), "hours": split.seconds.sum() / 3600}
    """

    def __init__(self, stages: EarlierStages, corpus: Callable[[], Corpus], use: Use) -> None:
        self._stages = stages
        self._reader = stages.reader
        # The manifests are read only when they are needed, since a checkpoint may supply all that is asked for.
        self._read = corpus
        self._use = use
        self.is_training = use == "training"
        self.is_prediction = use == "prediction"

    def __len__(self) -> int:
        return len(self.corpus)

    @property
    def seconds(self) -> np.ndarray:
        """An array of each row's length in seconds, from the manifest or else from the audio's header."""
        return self._ticks() / TICKS_PER_SECOND

    def column(self, name: str) -> list[Any]:
        """Returns a list of each row's value in a column. A row that lacks it has None, or empty text.

        Args:
            name: The manifest's own name for the column, or its standard name.
        """
        values: list[Any] = []
        for table in self.corpus.tables:
            values += table.values(table.require_column(name, is_own=True))
        return values

    def clip_seconds(self, column: str) -> np.ndarray:
        """Returns an array of each row's total seconds in a column of clips, which is 0 for an empty cell.

        A clip's length is the one that it states, or else its header's. The result is cached until the files change.

        Args:
            column: A column that `Row.audios` reads. A manifest that lacks it has zeros, if another has it.
        """
        assert isinstance(self._reader, SpeechReader)
        tables = self.corpus.tables
        if not any(table.own_column(column) for table in tables):
            tables[0].require_column(column, is_own=True)
        parts = []
        for table in tables:
            own_column = table.own_column(column)
            parts.append(self._reader.clip_seconds(table, own_column) if own_column else np.zeros(len(table)))
        return np.concatenate(parts)

    @property
    def assets(self) -> Mapping[str, Any]:
        """What the task's `make_assets` returned, or a checkpoint's copy of that."""
        return self._stages.task_assets()

    @property
    def tokenizer(self) -> TokenizerLike:
        """The DataModule's tokenizer. It is trained or loaded when it is first needed."""
        return required(self._stages.tokenizers).tokenizer("tokenizer")

    @property
    def source_tokenizer(self) -> TokenizerLike:
        """The tokenizer of a translation's sources. Unless the DataModule has one for them, it is `tokenizer`."""
        return required(self._stages.tokenizers).tokenizer("source_tokenizer")

    @property
    def config(self) -> Any:
        """The DataModule's arguments, checked and with their defaults, as in `split.config.batching.max_seconds`."""
        return self._reader.config

    @property
    def needs_targets(self) -> bool:
        """False if its manifests are used only for prediction, and so may lack text and labels."""
        return not self._reader.is_only_predicted(self.corpus.tables[0])

    @property
    def has_checkpoint(self) -> bool:
        """Whether the assets are those of a checkpoint's training."""
        return self._reader.assets.restored_training is not None

    @functools.cached_property
    def kept(self) -> "Split":
        """The same split without the rows that `filter.exclude` or `on_leak` leaves out."""
        return _KeptSplit(self)

    @property
    def excluded(self) -> np.ndarray | None:
        """A mask of the rows that `kept` lacks, or None if no setting leaves rows out by name."""
        return self._reader.excluded(self.corpus)

    def asset(self, name: str, make: Callable[["Split"], Value]) -> Value:
        """Returns one asset, which unlike those of `make_assets` is made only if it is asked for.

        Args:
            name: Its name in checkpoints. If a checkpoint holds it, that copy is returned.
            make: Takes the kept training rows, or else those of the first other set, and returns a plain value.
        """
        return self._reader.assets.get(name, lambda: make(first_split(self._stages).kept))

    def file(self, path: PathLike) -> Path:
        """Returns the local path of a file that a setting names. A remote file is copied into the cache.

        Args:
            path: A URL, or a path that is looked for under `data.root` and then in the launch folder.
        """
        return self._reader.paths.file(path)

    def count(self, count: Callable[[Any, range], np.ndarray], key: Any, *, width: int = 1) -> np.ndarray:
        """Returns whole numbers for each row, as int32 of (width, rows). They are computed on the workers, and cached.

        Excluded rows have zeros.

        Args:
            count: Takes one of `corpus.tables` and a range of its rows, and returns an array of (rows, width).
            key: Plain values that stand for all that `count` depends on, apart from the rows and the tokenizer.
            width: How many numbers each row has. With 1, `count` may also return the shape (rows,).
        """
        tokenizers = self._stages.tokenizers
        identity = tokenizers.identity() if tokenizers else []
        counts = []
        for table in self.kept.corpus.tables:
            whole_key = None if identity is None else [table.version, identity, key]
            counts.append(counted(table, count, self.config.loader, self.config.cache, whole_key, width=width))
        return self._spread(as_columns(counts))

    def count_rows(
        self, count: Callable[[Row], Sequence[int]], key: Any, *, width: int, stops: bool = False
    ) -> np.ndarray:
        """Like `count`, for a function of one `Row`, which may read the headers of its clips.

        A row for which it raises `RowError` has zeros, and is tried again at each start.

        Args:
            count: Takes a row that has no features, and returns whole numbers of 0 or more.
            key: Plain values that stand for all that `count` depends on, apart from the rows and the tokenizer.
            width: How many numbers each row has.
            stops: Whether to raise the first such error instead.
        """
        return self._row_counts(count, key, width=width, stops=stops, needs_text=False).values

    def warn(self, message: str | None) -> None:
        """Logs a warning, once and on the first rank only.

        Args:
            message: The warning. None logs nothing.
        """
        self._reader.notices.tell(message)

    def refuse(self, problem: str | None) -> None:
        """Refuses this split when its loader is made. A run that is resumed with no change gets a warning instead.

        Args:
            problem: What is wrong, and the remedy. None refuses nothing.
        """
        if problem:
            self._reader.notices.refusals(None if self.is_training else self.corpus.key).append(problem)

    def refuse_training(self, problem: str | None) -> None:
        """Refuses the training data, but only warns of an evaluation set, which may hold what a model never learnt.

        Args:
            problem: What is wrong, and the remedy. None does nothing.
        """
        if self.is_training:
            self.refuse(problem)
        else:
            self.warn(problem)

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The rows as Arrow columns, with one of its `tables` for each manifest, for work on whole columns.

        A table's `column_for(name)` turns a manifest's name for a column into the key for `columns[key]`, which is an
        Arrow array, and for `value(key, index)`, which is one cell.
        """
        return self._read()

    @property
    def audio(self) -> SpeechRows:
        """Opens the rows' audio or stored features by their numbers. `Row.audio` is built on it."""
        assert isinstance(self._reader, SpeechReader)
        return self._reader.rows(self.corpus)

    def exact_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Returns lengths in samples at the features' rate, from the files' headers. A manifest's are often rounded.

        Args:
            rows: The numbers of the rows.
        """
        return true_lengths(self.audio, rows, self.config.cache)

    def joined_spans(
        self,
        *,
        seconds: float,
        max_pause_seconds: float,
        columns: Sequence[str],
        is_kept: np.ndarray,
        tokens: np.ndarray,
        most_tokens: np.ndarray,
    ) -> list[JoinedSpans]:
        """Returns each table's rows joined into windows, as for `data.long_form`. Plan with each one's `is_drawn`.

        Args:
            seconds: The length of the longest window.
            max_pause_seconds: The longest gap between two rows of a window.
            columns: The columns in which the rows of a window must agree.
            is_kept: A mask of the rows that are served. No window covers any other.
            tokens: Each row's number of tokens.
            most_tokens: The most that a window which starts with each row may have.
        """
        assert isinstance(self._reader, SpeechReader)
        joined = []
        for table, start in zip(self.corpus.tables, self.corpus.starts, strict=False):
            own = (values[start : start + len(table)] for values in (is_kept, tokens, most_tokens))
            joined.append(joined_spans(self._reader, table, JoinRules(seconds, max_pause_seconds, columns, *own)))
        return joined

    @functools.cached_property
    def inputs(self) -> SpeechInputs:
        """Makes the model's inputs from any signal, or reads stored ones into a batch. `Row.inputs` is built on it.

        Its statistics come from the plan, so use it no earlier than `for_split`.
        """
        assert self._stages.front_end
        return self._stages.front_end.inputs(self.corpus, is_training=self.is_training)

    def training_plan(self) -> Training:
        """Returns what `plan_batches` gave for the training data. Its `rows` are those that the filters keep."""
        return self._stages.training()

    def _row_source(self) -> RowSource:
        """Its rows have no features, since those need the plan."""
        tokenizers = self._stages.tokenizers
        source = RowSource(
            corpus=self.corpus,
            assets=self.assets,
            tokenizer=tokenizers.for_rows() if tokenizers else None,
            extras=self.config.extras,
        )
        if not isinstance(self._reader, SpeechReader):
            return source
        timelines = list(map(self._reader.timeline, self.corpus.uncut.tables))
        return dataclasses.replace(source, rows=self.audio, timelines=timelines)

    def _row_counts(self, count: Count, key: Any, *, width: int, stops: bool, needs_text: bool) -> RowCounts:
        tokenizers = self._stages.tokenizers
        identity = tokenizers.identity() if tokenizers else []
        whole_key = None if identity is None else [identity, key]
        source = self._row_source()
        return RowCounts(self._reader, source, count, whole_key, width=width, stops=stops, needs_text=needs_text)

    def _ticks(self) -> np.ndarray:
        return self.audio.lengths()

    def _spread(self, of_kept: np.ndarray) -> np.ndarray:
        """Takes values for the rows of `kept` on the last axis, and puts zeros in for the excluded rows."""
        excluded = self.excluded
        if excluded is None or of_kept.shape[-1] == len(self):
            return of_kept
        values = np.zeros((*of_kept.shape[:-1], len(self)), of_kept.dtype)
        values[..., ~excluded] = of_kept
        return values


class _KeptSplit(Split):
    def __init__(self, whole: Split) -> None:
        super().__init__(whole._stages, lambda: whole._reader.kept(whole.corpus), whole._use)
        self._whole = whole

    def _ticks(self) -> np.ndarray:
        # Taken from the whole split, so that no header is read twice.
        excluded = self._whole.excluded
        if excluded is None or len(self) == len(self._whole):
            return self._whole._ticks()
        return self._whole._ticks()[~excluded]


def first_split(stages: EarlierStages) -> Split:
    """Returns the training data, or else the first evaluation set."""
    use: Use = "training" if stages.reader.splits["train"] else "evaluation"
    return Split(stages, stages.reader.first_corpus, use)
