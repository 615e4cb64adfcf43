"""The cells of a column of arrays. Each is bytes: a header with the type and the shape, and then the numbers.

A cell with no one shape, such as null or lists of several lengths, is JSON text, which never starts with a zero byte.
Packs hold these cells, so their layout must never change.
"""

import contextlib
import json
import struct
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.table.strings import edges_and_bytes

# A zero byte, whether Arrow gives the cell as one flat list, NumPy's code for the type, and the number of axes.
_HEADER = struct.Struct("<x?3sB")
# In place of that zero, for a cell whose numbers are in another file. See array_links.py.
LINK_MARK = 1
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


class Arrays(NamedTuple):
    """The numbers of a column's rows, end to end. Row k has `numbers[edges[k] : edges[k + 1]]`, in `shapes[k]`."""

    numbers: np.ndarray
    edges: np.ndarray
    shapes: np.ndarray
    # False for a row with a null, or with lists of several lengths.
    has_shape: np.ndarray
    # Whether Arrow gives each row as one flat list.
    is_flat: bool


def arrays_of(column: pa.Array) -> Arrays:
    """Takes a column that `is_array_type` accepts."""
    kind = column.type
    level = _storage(column)
    edges = np.arange(len(level) + 1)
    has_shape = np.ones(len(level), dtype=bool)
    axes = []
    while is_list(level.type):
        sizes = pc.list_value_length(level).fill_null(-1).to_numpy()
        counts = np.diff(edges)
        firsts = np.append(sizes, 0)[edges[:-1]].clip(0) * (counts > 0)
        has_shape &= ~_any_in_rows(sizes != firsts.repeat(counts), edges)
        axes.append(firsts)
        edges = np.concatenate([[0], sizes.clip(0).cumsum()])[edges]
        level = level.flatten()
    if level.null_count:
        has_shape &= ~_any_in_rows(level.is_null().to_numpy(False), edges)
        if not pa.types.is_floating(level.type):
            level = level.fill_null(pa.scalar(0).cast(level.type))
    if isinstance(kind, pa.FixedShapeTensorType) and _is_in_plain_order(kind):
        return Arrays(level.to_numpy(False), edges, np.tile(kind.shape, (len(column), 1)), has_shape, is_flat=True)
    return Arrays(level.to_numpy(False), edges, np.column_stack(axes), has_shape, is_flat=False)


def _any_in_rows(marks: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.diff(np.searchsorted(np.flatnonzero(marks), edges)) > 0


def _storage(column: pa.Array) -> pa.Array:
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def encoded(column: pa.Array) -> list[ArrayCell]:
    """Takes a column that `is_array_type` accepts."""
    numbers, edges, shapes, has_shape, is_flat = arrays_of(column)
    cells = []
    for row, shape in enumerate(shapes.tolist()):
        if has_shape[row]:
            cells.append(cell_of(numbers[edges[row] : edges[row + 1]].reshape(shape), is_flat=is_flat))
        else:
            cells.append(json_cell(column, row))
    return cells


def json_cell(column: pa.Array, row: int) -> ArrayCell:
    return ArrayCell(json.dumps(_storage(column)[row].as_py(), default=float).encode())


def _is_in_plain_order(kind: pa.FixedShapeTensorType) -> bool:
    return not kind.permutation or list(kind.permutation) == sorted(kind.permutation)


def cell_of(values: np.ndarray, *, is_flat: bool) -> ArrayCell:
    header = _HEADER.pack(is_flat, values.dtype.str.encode(), values.ndim)
    return ArrayCell(header + struct.pack(f"<{values.ndim}I", *values.shape) + values.tobytes())


def first_axes(cells: pa.Array) -> np.ndarray:
    """Returns what `len` gives for each cell, and 0 for null. A link has its shape in the same place."""
    edges, content = edges_and_bytes(cells)
    starts = edges[:-1]
    has_header = content[starts] <= LINK_MARK
    lengths = np.zeros(len(cells), np.int64)
    lengths[has_header] = content[starts[has_header, None] + _HEADER.size + np.arange(4)].view("<u4")[:, 0]
    for row in np.flatnonzero(~has_header).tolist():
        value = json.loads(cells[row].as_py())
        lengths[row] = len(value) if isinstance(value, list | dict | str) else 0
    return lengths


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
