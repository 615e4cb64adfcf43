"""Quick checks on a whole column of text."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.manifests.blocks import Column, blocks, converted
from speech_datamodule.urls import without_signature


def edges_and_bytes(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Cell k of a large_string array is `bytes[edges[k] : edges[k + 1]]`."""
    _, offsets, content = values.buffers()
    return np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset), np.frombuffer(content or b"", np.uint8)


def is_visible_ascii(column: Column) -> bool:
    """Whether every byte is printable ASCII other than a space. If so, no cell needs trimming."""
    # As signed numbers, the bytes beyond ASCII are negative.
    return all(
        content[edges[0] : edges[-1]].view(np.int8).min(initial=127) > ord(" ")
        for edges, content in (edges_and_bytes(block.cast(pa.large_string())) for block in blocks(column))
    )


def trimmed(column: Column) -> Column:
    return column if is_visible_ascii(column) else converted(column, pc.utf8_trim_whitespace)


def unsigned(column: Column, convert: Callable[[str], str] = without_signature) -> Column:
    """Removes the logins and signatures from the URLs in a column."""

    def may_be_signed(block: pa.Array) -> bool:
        edges, content = edges_and_bytes(block.cast(pa.large_string()))
        text = content[edges[0] : edges[-1]].tobytes()
        has_marks = b"?" in text or (b"@" in text and b"://" in text)
        return has_marks and pc.match_substring_regex(block, r"\?\S*=|://\S*[?@]").true_count > 0

    if not any(map(may_be_signed, blocks(column))):
        return column
    return converted(column, lambda some: pa.array(map(convert, some.to_pylist()), pa.large_string()))


def joined(*parts: Column | str, separator: str = "") -> Column:
    """Concatenates each row's cells. A `str` is used in every row."""
    texts = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, separator))
    return pc.binary_join_element_wise(*(text.cast(pa.large_string()) for text in texts))
