"""Works on whole columns of text: trims and joins them, and finds repeats."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.table.blocks import Column, blocks, converted, gathered
from speech_datamodule.util.urls import without_signature

_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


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


def earlier_uses(ids: Column) -> np.ndarray | None:
    """Returns how many earlier cells equal each cell, or None if they all differ."""
    if _is_rising(ids) or (is_suspect := _may_repeat(ids)) is None:
        return None
    ends = np.cumsum([len(block) for block in blocks(ids)])
    suspects = gathered(
        block.filter(is_suspect[end - len(block) : end]) for block, end in zip(blocks(ids), ends, strict=True)
    )
    encoded = pc.dictionary_encode(suspects)
    del suspects
    seen, found = np.zeros(len(encoded.chunk(0).dictionary), np.uint32), []
    for codes in (block.indices.to_numpy() for block in encoded.chunks):
        order = np.argsort(codes, kind="stable")
        distinct, firsts, counts = np.unique(codes[order], return_index=True, return_counts=True)
        found.append(seen[codes])
        found[-1][order] += (np.arange(len(codes)) - firsts.repeat(counts)).astype(np.uint32)
        seen[distinct] += counts.astype(np.uint32)
    uses = np.zeros(len(ids), np.uint32)
    uses[is_suspect] = np.concatenate(found)
    return uses if seen.max() > 1 else None


def _is_rising(ids: Column) -> bool:
    """Sorted ids are common, and need no hashing."""
    last = None
    for block in blocks(ids):
        if (last is not None and last >= block[0].as_py()) or pc.greater_equal(block[:-1], block[1:]).true_count:
            return False
        last = block[-1].as_py()
    return True


def _may_repeat(ids: Column) -> np.ndarray | None:
    """Marks every cell that shares its hash with another, and a few more. Returns None if all hashes differ."""
    hashes = np.concatenate(list(map(_hashes, blocks(ids))))
    tops = (hashes >> np.uint64(64 - (bits := min(len(ids).bit_length() + 1, 32)))).astype(np.uint32)
    hashes.sort()
    if not len(shared := hashes[1:][hashes[1:] == hashes[:-1]]):
        return None
    del hashes
    is_shared = np.zeros(1 << bits, bool)
    shared >>= np.uint64(64 - bits)
    is_shared[shared.view(np.int64)] = True
    return is_shared[tops]


def _hashes(block: pa.Array) -> np.ndarray:
    """Hashes all the cells together, eight bytes of each at a time."""
    edges, content = edges_and_bytes(block.cast(pa.large_string()))
    padded = np.concatenate([content[edges[0] : edges[-1]], np.zeros(8, np.uint8)])
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    places, left = edges[:-1] - edges[0], np.diff(edges)
    hashes, rows = np.empty(len(block), np.uint64), np.arange(len(block))
    mixed = left.astype(np.uint64) << np.uint64(56)
    while len(rows):
        mixed ^= words[places] if (shortest := left.min()) >= 8 else words[places] & _LOW_BYTES[np.minimum(left, 8)]
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
        mixed *= np.uint64(0xBF58476D1CE4E5B9)
        if shortest <= 8:
            hashes[rows], goes_on = mixed, np.flatnonzero(left > 8)
            rows, places, left, mixed = rows[goes_on], places[goes_on], left[goes_on], mixed[goes_on]
        places += 8
        left -= 8
    return hashes
