"""Tells the system how a batch's rows are read from a large mapped table.

Without advice, each cell that is not in memory brings a few hundred kilobytes of its neighbours. A pass over a column
needs just that, so the advice lasts only as long as the batch.
"""

import contextlib
import functools
import mmap
import resource
import weakref
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from speech_datamodule.table.columns import Owner
from speech_datamodule.table.strings import edges_and_bytes
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.memory import addresses_of, advise, mapping_at

# A larger cell, such as an array, is read faster in one piece than page by page.
_MOST_CELL_BYTES = 1 << 14
# After a batch has waited for the disk, this many ask for their cells ahead. The next shows if that is still needed.
_BATCHES_FETCHED_AHEAD = 50

_spans_by_table = weakref.WeakKeyDictionary[Table, list[range]]()


class RandomReads:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._left_to_fetch = 0

    def batch(self, rows: np.ndarray) -> contextlib.AbstractContextManager[None]:
        return self._advised(rows) if self._has_large_table else contextlib.nullcontext()

    @functools.cached_property
    def _has_large_table(self) -> bool:
        return any(map(_spans_of, self._corpus.tables))

    @contextlib.contextmanager
    def _advised(self, rows: np.ndarray) -> Iterator[None]:
        spans = []
        for number, _, indices in self._corpus.by_table(rows):
            table = self._corpus.tables[number]
            for span in _spans_of(table):
                advise(span, mmap.MADV_RANDOM)
                spans.append(span)
            if self._left_to_fetch and _spans_of(table):
                _fetch(table, indices)
        self._left_to_fetch = max(self._left_to_fetch - 1, 0)
        waits = _waits_for_disk()
        try:
            yield
        finally:
            for span in spans:
                advise(span, mmap.MADV_NORMAL)
        if _waits_for_disk() - waits >= len(rows):
            self._left_to_fetch = _BATCHES_FETCHED_AHEAD


def _waits_for_disk() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def _spans_of(table: Table) -> list[range]:
    """Returns the addresses of the small cells of a large table. Neighbouring columns share a span."""
    if table not in _spans_by_table:
        buffers = [buffer for column in table.columns.values() for buffer in column.buffers() if buffer]
        spans: list[range] = []
        for buffer in sorted(buffers, key=lambda buffer: buffer.address):
            if buffer.size > _MOST_CELL_BYTES * len(table) or not mapping_at(buffer.address):
                continue
            span = addresses_of(buffer)
            if spans and span.start - spans[-1].stop < mmap.PAGESIZE:
                span = range(spans.pop().start, span.stop)
            spans.append(span)
        _spans_by_table[table] = spans
    return _spans_by_table[table]


def _fetch(table: Table, indices: np.ndarray) -> None:
    """Starts to read the rows' standard cells all at once, since a worker would wait for each in turn."""
    texts = []
    for name in table.columns_of(Owner.STANDARD):
        column = table.columns[name]
        if pa.types.is_large_string(column.type):
            edges, content = edges_and_bytes(column)
            _ask_for(edges, indices, indices + 2)
            texts.append((edges, content))
        elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            _ask_for(column.to_numpy(), indices, indices + 1)
    # Where a text lies is known only once its edges have come.
    for edges, content in texts:
        _ask_for(content, edges[indices], edges[indices + 1])


def _ask_for(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
    first = values.ctypes.data
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        advise(range(first + start * values.itemsize, first + stop * values.itemsize), mmap.MADV_WILLNEED)
