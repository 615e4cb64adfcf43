"""Quick checks on a whole column of text."""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Column: TypeAlias = pa.Array | pa.ChunkedArray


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


def count_repeats(column: Column) -> int:
    """How many cells equal an earlier one. Sorted ids are common, and need no hashing."""
    is_ascending = pc.all(pc.less(column[:-1], column[1:])).as_py()
    return 0 if is_ascending else len(column) - pc.count_distinct(column).as_py()
