"""Scans a table's columns a block of rows at a time, so that memory does not grow with the table."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.table.blocks import BLOCK_ROWS, blocks
from speech_datamodule.table.table import Table
from speech_datamodule.text.unicode_steps import case_rules, in_language


def text_blocks(column: pa.Array) -> Iterator[pa.Array]:
    for block in blocks(column):
        yield block.cast(pa.large_string())


def row_texts(
    table: Table, rows: range, select: Callable[[pa.Array], np.ndarray] | None = None
) -> Iterator[tuple[np.ndarray, list[str]]]:
    """Yields for each block its row numbers and their texts, which follow their language's rules for case.

    `select` returns the places in a block that are wanted.
    """
    codes, languages = table.categories("target_language")
    has_own_rules = any(map(case_rules, languages))
    start = rows.start
    for block in text_blocks(table.columns["text"][rows.start : rows.stop]):
        numbers = np.arange(start, start + len(block))
        start += len(block)
        if select:
            places = select(block)
            numbers = numbers[places]
            block = block.take(places)
        texts = block.to_pylist()
        if has_own_rules:
            texts = list(map(in_language, texts, (languages[code] for code in codes[numbers].tolist())))
        yield numbers, texts


def texts_at(column: pa.Array, rows: np.ndarray) -> Iterator[str]:
    """Yields the text of each of `rows`, which must be sorted."""
    start = 0
    for block in blocks(column):
        first, last = np.searchsorted(rows, [start, start + len(block)])
        if first < last:
            yield from block.take(rows[first:last] - start).to_pylist()
        start += len(block)


def places_in_group(codes: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Returns for each row how many earlier rows have its code. `counted` carries the totals from block to block."""
    counts, order = np.bincount(codes, minlength=len(counted)), np.argsort(codes, kind="stable")
    places = np.empty(len(codes), np.int64)
    places[order] = np.arange(len(codes)) + np.repeat(counted + counts - np.cumsum(counts), counts)
    counted += counts
    return places


def group_sizes(codes: np.ndarray, groups: int) -> np.ndarray:
    """Returns the number of rows with each code."""
    totals = np.zeros(groups, np.int64)
    for start in range(0, len(codes), BLOCK_ROWS):
        totals += np.bincount(codes[start : start + BLOCK_ROWS], minlength=groups)
    return totals


def spread_rows(codes: np.ndarray, totals: np.ndarray, most: int) -> list[np.ndarray]:
    """Returns for each code at most `most` of its rows, evenly spread. `totals` come from `group_sizes`."""
    strides, counted, chosen = -(-totals // most), np.zeros_like(totals), []
    for start in range(0, len(codes), BLOCK_ROWS):
        block = codes[start : start + BLOCK_ROWS]
        chosen.append(start + np.flatnonzero(places_in_group(block, counted) % strides[block] == 0))
    rows = np.concatenate(chosen)
    ends = np.cumsum(group_sizes(codes[rows], len(totals)))
    return np.split(rows[np.argsort(codes[rows], kind="stable")], ends[:-1])


def distinct_rows(table: Table, columns: Sequence[str], rows: range) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yields for each block the first row with each set of values in these columns, and which one each row equals."""
    if not columns:
        yield [rows.start], np.broadcast_to(np.int64(0), len(rows))
        return
    start, (first, *others) = rows.start, (table.columns[name] for name in columns)
    for block in blocks(first[rows.start : rows.stop]):
        codes = np.zeros(len(block), np.int64)
        for cells in (block, *(other[start : start + len(block)] for other in others)):
            own = pc.dictionary_encode(cells).indices.fill_null(-1).to_numpy().astype(np.int64) + 1
            _, firsts, codes = np.unique(codes * (own.max() + 1) + own, return_index=True, return_inverse=True)
        yield (start + firsts).tolist(), codes
        start += len(block)
