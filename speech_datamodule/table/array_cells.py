"""The cells of a column of arrays. Each is bytes: a header with the type and the shape, and then the numbers.

A cell with no one shape, such as null or lists of several lengths, is JSON text, which never starts with a zero byte.
Packs hold these cells, so their layout must never change.
"""

import contextlib
import json
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# A zero byte, whether Arrow gives the cell as one flat list, NumPy's code for the type, and the number of axes.
_HEADER = struct.Struct("<x?3sB")
_ROWS_AT_ONCE = 1024


class ArrayCell(bytes):
    """Tells such a cell from other bytes in a record."""


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_array_type(kind: pa.DataType) -> bool:
    """Whether it is lists of numbers, to any depth."""
    kind = getattr(kind, "storage_type", kind)
    if not is_list(kind):
        return False
    while is_list(kind):
        kind = kind.value_type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def encoded(column: pa.Array) -> list[ArrayCell]:
    """Takes a column that `is_array_type` accepts."""
    kind = column.type
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    cells = []
    for row, values in enumerate(_arrays(column)):
        if values is None:
            cells.append(ArrayCell(json.dumps(column[row].as_py(), default=float).encode()))
        elif isinstance(kind, pa.FixedShapeTensorType) and _is_in_plain_order(kind):
            cells.append(_cell(values.reshape(kind.shape), is_flat=True))
        else:
            cells.append(_cell(values, is_flat=False))
    return cells


def _is_in_plain_order(kind: pa.FixedShapeTensorType) -> bool:
    return not kind.permutation or list(kind.permutation) == sorted(kind.permutation)


def _cell(values: np.ndarray, *, is_flat: bool) -> ArrayCell:
    header = _HEADER.pack(is_flat, values.dtype.str.encode(), values.ndim)
    return ArrayCell(header + struct.pack(f"<{values.ndim}I", *values.shape) + values.tobytes())


def _arrays(column: pa.Array) -> Iterator[np.ndarray | None]:
    """Yields each row's numbers, or None if it has a null or lists of several lengths."""
    levels = []
    leaves = column
    while is_list(leaves.type):
        sizes = pc.list_value_length(leaves).fill_null(-1).to_numpy()
        levels.append((sizes, np.concatenate([[0], sizes.clip(0).cumsum()])))
        leaves = leaves.flatten()
    is_null = leaves.is_null().to_numpy(False)
    has_nulls = leaves.null_count > 0
    if has_nulls and not pa.types.is_floating(leaves.type):
        leaves = leaves.fill_null(pa.scalar(0).cast(leaves.type))
    numbers = leaves.to_numpy(False)

    def array_at(row: int) -> np.ndarray | None:
        shape = []
        start = row
        stop = row + 1
        for sizes, edges in levels:
            size = sizes[start] if stop > start else 0
            if size < 0 or (stop > start + 1 and (sizes[start:stop] != size).any()):
                return None
            shape.append(size)
            start = edges[start]
            stop = edges[stop]
        if has_nulls and is_null[start:stop].any():
            return None
        return numbers[start:stop].reshape(shape)

    return map(array_at, range(len(column)))


def array_in(cell: Any) -> np.ndarray | None:
    """Returns a view of the numbers in a cell, which may be any buffer. Returns None if it is JSON."""
    if cell[0]:
        return None
    _, code, axes = _HEADER.unpack_from(cell)
    shape = struct.unpack_from(f"<{axes}I", cell, _HEADER.size)
    return np.frombuffer(cell, code.decode(), offset=_HEADER.size + 4 * axes).reshape(shape)


def value_in(cell: bytes) -> Any:
    """Returns what Arrow gives in Python for the list that the cell was made from."""
    values = array_in(cell)
    if values is None:
        return json.loads(cell)
    return _as_listed(cell, values).tolist()


def is_cell(content: bytes) -> bool:
    with contextlib.suppress(ValueError, TypeError, IndexError, struct.error):
        values = array_in(content)
        if values is None:
            json.loads(content)
        return values is None or values.dtype.kind in "biuf"
    return False


def _as_listed(cell: bytes, values: np.ndarray) -> np.ndarray:
    is_flat = _HEADER.unpack_from(cell)[0]
    return values.reshape(-1) if is_flat else values


def as_json(cells: pa.Array) -> pa.Array:
    return pa.array((json.dumps(value_in(cell.as_py())) for cell in cells), pa.large_string())


def as_lists(cells: pa.Array) -> pa.ChunkedArray | None:
    """Undoes `encoded`. Returns None if the cells have no one type."""
    pieces = [cells[start : start + _ROWS_AT_ONCE] for start in range(0, len(cells), _ROWS_AT_ONCE)]
    rows = (_one_row(cell.as_py()) for cell in cells)
    kind = next((row.type for row in rows if row is not None), None)
    if kind is None:
        return None

    def row_of(cell: bytes) -> pa.Array:
        row = _one_row(cell)
        if row is None:
            return pa.array([json.loads(cell)], kind)
        return row

    with contextlib.suppress(pa.ArrowException, OverflowError):
        return pa.chunked_array([pa.concat_arrays(list(map(row_of, piece.to_pylist()))) for piece in pieces], kind)
    return None


def _one_row(cell: bytes) -> pa.Array | None:
    values = array_in(cell)
    if values is None:
        return None
    if _as_listed(cell, values) is not values:
        return pa.FixedShapeTensorArray.from_numpy_ndarray(values[None].copy())
    lists = pa.array(values.flatten())
    for axis in reversed(range(values.ndim)):
        count = int(np.prod(values.shape[:axis]))
        lists = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * values.shape[axis], lists)
    return lists
