"""Stops the system from reading ahead in a mapped table while a batch's rows are taken from it.

Each cell that is not in memory would bring a few hundred kilobytes of its neighbours. A pass over a column needs just
that, so the advice lasts only as long as the batch.
"""

import contextlib
import mmap
import weakref
from collections.abc import Iterator

import numpy as np

from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.memory import addresses_of, advise, mapping_at

# A larger cell, such as an array, is read faster in one piece than page by page.
_MOST_CELL_BYTES = 1 << 14

_spans_by_table = weakref.WeakKeyDictionary[Table, list[range]]()


@contextlib.contextmanager
def reading_at_random(corpus: Corpus, rows: np.ndarray) -> Iterator[None]:
    spans = [span for number, _, _ in corpus.by_table(rows) for span in _spans_of(corpus.tables[number])]
    for span in spans:
        advise(span, mmap.MADV_RANDOM)
    try:
        yield
    finally:
        for span in spans:
            advise(span, mmap.MADV_NORMAL)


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
