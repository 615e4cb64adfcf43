"""Quick checks on a whole column of text."""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.parallel import map_in_order

Column: TypeAlias = pa.Array | pa.ChunkedArray

_THREADS = 4
_MANY_CELLS = 300_000


def edges_and_bytes(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Cell k of a large_string array is `bytes[edges[k] : edges[k + 1]]`."""
    _, offsets, content = values.buffers()
    return np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset), np.frombuffer(content or b"", np.uint8)


def _chunks(column: Column) -> list[pa.Array]:
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    return [chunk.cast(pa.large_string()) for chunk in chunks if len(chunk)]


def is_visible_ascii(column: Column) -> bool:
    """If so, no cell holds white space of any kind."""
    # As signed numbers, the bytes beyond ASCII are negative.
    return all(
        content[edges[0] : edges[-1]].view(np.int8).min(initial=127) > ord(" ")
        for edges, content in map(edges_and_bytes, _chunks(column))
    )


def trimmed(column: Column) -> Column:
    return column if is_visible_ascii(column) else pc.utf8_trim_whitespace(column)


def joined(*parts: Column | str, separator: str = "") -> Column:
    """Each row's cells, one after the other. Plain text is the same in every row."""
    texts = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, separator))
    return pc.binary_join_element_wise(*(text.cast(pa.large_string()) for text in texts))


def count_repeats(column: Column) -> int:
    """How many cells equal an earlier one. Sorted ids are common, and need no hashing."""
    if len(column) < 2 or pc.all(pc.less(column[:-1], column[1:])).as_py():
        return 0
    if len(column) < _MANY_CELLS:
        return len(column) - len(pc.unique(column))
    # Equal cells have equal sums of bytes. Arrow's hash table for one such group fits in the CPU's cache.
    cells = pa.concat_arrays(_chunks(column))
    edges, content = edges_and_bytes(cells)
    sums = np.add.reduceat(np.append(content[: edges[-1]], np.uint8(0)), edges[:-1], dtype=np.uint8)
    sums[np.diff(edges) == 0] = 0
    groups = np.split(np.argsort(sums, kind="stable"), np.cumsum(np.bincount(sums))[:-1])
    return len(cells) - sum(map_in_order(lambda rows: len(pc.unique(cells.take(rows))), groups, _THREADS))
