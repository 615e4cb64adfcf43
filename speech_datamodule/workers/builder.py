"""From a work order to a batch. This is all that runs in a worker."""

import contextlib
import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from speech_datamodule.corpus.reader import Reader
from speech_datamodule.plan.orders import WorkOrder
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.opening_ahead import MAIN_AUDIO, Expected, ExpectedFiles, OpeningAhead, on_any_thread
from speech_datamodule.table.random_reads import RandomReads
from speech_datamodule.table.table import Corpus
from speech_datamodule.util.errors import DataError, RowError
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.rng import Draw
from speech_datamodule.util.shared_arrays import by_reference
from speech_datamodule.workers.batch import Usage
from speech_datamodule.workers.containers import map_tensors, pinned
from speech_datamodule.workers.transport import sendable

Item = TypeVar("Item")

_MOST_SUBSTITUTES_TRIED = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildContext:
    """What every builder knows. If all of a training batch's rows are bad, one of `substitutes` replaces them."""

    corpus: Corpus
    seed: int
    skips_bad_rows: bool
    is_training: bool = False
    substitutes: np.ndarray | None = None
    concurrent_reads: int = 1
    needs_text: bool = False
    locators: Sequence[Locator] = ()

    @classmethod
    def of(cls, reader: Reader, corpus: Corpus) -> "BuildContext":
        """Returns the context for a pass that is not training."""
        return cls(
            corpus=corpus,
            seed=reader.config.seed,
            skips_bad_rows=reader.config.on_error == "skip",
            concurrent_reads=reader.concurrent_reads(corpus),
            locators=reader.locators(corpus),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"substitutes": by_reference(self.substitutes)}

    def draws(self, order: WorkOrder) -> Iterator[tuple[int, Draw]]:
        for number, row in enumerate(order.rows.tolist(), start=order.first_draw):
            yield row, Draw(self.seed, order.epoch, number, self.is_training)


class Assignment(NamedTuple):
    """A work order, and the one that the same worker will get next, whose remote files it can start to fetch."""

    order: WorkOrder
    following: WorkOrder | None = None


def assignments(orders: Iterable[WorkOrder], workers: int) -> Iterator[Assignment]:
    """torch deals to its workers in turn."""
    own, later = itertools.tee(orders)
    return itertools.starmap(Assignment, itertools.zip_longest(own, itertools.islice(later, max(workers, 1), None)))


@dataclasses.dataclass
class BatchResult:
    """A worker's answer. An error travels as a value, since torch would bury its message in a traceback."""

    drawn: int
    batch: Any = None
    usage: Usage | None = None
    # Where `usage` counts tokens, the number and the seconds of each row that had audio.
    audio: Sequence[tuple[int, float]] = ()
    problems: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    substituted: bool = False
    error: DataError | None = None
    # The loader adds this, so that it need not travel back from the worker.
    order: WorkOrder | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"batch": map_tensors(self.batch, sendable)}

    def pin_memory(self) -> "BatchResult":
        return dataclasses.replace(self, batch=pinned(self.batch))


class BatchBuilder(torch.utils.data.Dataset, ABC, Generic[Item]):
    """Loads an order's rows and handles the bad ones. By default, the batch is the list of `load`'s results."""

    def __init__(self, context: BuildContext) -> None:
        self.context, self.corpus = context, context.corpus
        self._random_reads = RandomReads(self.corpus)
        self._ahead = OpeningAhead(context.concurrent_reads)

    @abstractmethod
    def load(self, row: int, draw: Draw) -> Item:
        """Reads and checks one row. Everything that can find a row bad happens here."""

    def build(self, order: WorkOrder, result: BatchResult) -> None:
        result.batch = self.load_all(order, result) or None

    def __len__(self) -> int:
        """The number of rows, which programs read as `len(loader.dataset)`."""
        return len(self.corpus)

    def expected_files(
        self, row: int, draw: Draw, groups: Container[Hashable] | None
    ) -> Iterator[tuple[Hashable, Expected]]:
        """Yields the files that `load` may read, of those groups or of all. By default, it is the local main audio."""
        if self.context.locators and (groups is None or MAIN_AUDIO in groups):
            number, index = self.corpus.locate(row)
            location = self.corpus.tables[number].value("audio", index) or ""
            for file in self.context.locators[number].expected(location, partly=True):
                yield MAIN_AUDIO, file

    def __getitem__(self, given: WorkOrder | Assignment) -> BatchResult:
        order, following = given if isinstance(given, Assignment) else Assignment(given)
        result = BatchResult(len(order.rows))
        try:
            with (
                _one_thread(),
                self._random_reads.batch(order.rows),
                self._ahead.batch(self._files_of(order), self._files_of(following)),
            ):
                self.build(order, result)
        except DataError as error:
            result.error = error
        return result

    def _files_of(self, order: WorkOrder | None) -> ExpectedFiles:
        def files(groups: Container[Hashable] | None) -> Iterator[tuple[Hashable, Expected]]:
            for row, draw in self.context.draws(order) if order else ():
                # A bad row is reported when it is loaded.
                with contextlib.suppress(DataError):
                    yield from self.expected_files(row, draw, groups)

        return ExpectedFiles(order and (order.epoch, order.first_draw, order.rows.tobytes()), files)

    def load_all(self, order: WorkOrder, result: BatchResult) -> list[Item]:
        """Returns the good rows, and adds the bad ones to the result's problems."""
        items = []
        for row, item in self._attempts(order):
            if not isinstance(item, RowError):
                items.append(item)
                continue
            problem = f"{self.corpus.describe(row)}: {item}"
            if not self.context.skips_bad_rows:
                raise RowError(f"{problem} To skip bad rows, set data.on_error=skip.") from item
            result.problems.append((row, problem))
        if items or self.context.substitutes is None:
            return items
        # A rank with no batch would leave the others waiting for its gradients.
        result.substituted = True
        _, draw = next(self.context.draws(order))
        tries = min(len(self.context.substitutes), _MOST_SUBSTITUTES_TRIED)
        for row in draw.generator("substitute").choice(self.context.substitutes, tries, replace=False).tolist():
            with contextlib.suppress(RowError):
                return [self.load(row, draw)]
        raise DataError(
            f"No row of a batch could be read, and nor could any of {tries} other rows. Check that the data is still "
            f"reachable. The first problem was: {result.problems[0][1]}"
        )

    def load_on_threads(self, draws: list[tuple[int, Draw]], threads: int) -> Iterable[tuple[int, Item | RowError]]:
        return map_in_order(on_any_thread(self._attempt), draws, min(threads, len(draws)))

    def _attempts(self, order: WorkOrder) -> Iterator[tuple[int, Item | RowError]]:
        """Loads row after row, until one has to wait for a request that could not be made ahead."""
        draws = self.context.draws(order)
        for drawn in draws:
            if self._ahead.threads > 1:
                yield from self.load_on_threads([drawn, *draws], self._ahead.threads)
            else:
                yield self._attempt(drawn)

    def _attempt(self, drawn: tuple[int, Draw]) -> tuple[int, Item | RowError]:
        try:
            return drawn[0], self.load(*drawn)
        except RowError as error:
            return drawn[0], error


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Computes on one thread, as workers do. Otherwise sums would round differently when there are no workers."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
