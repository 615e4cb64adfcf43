"""Checks and parses whole columns. `error` makes a row's exception, so that each format can say where the row is."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.table.blocks import converted, first_true, first_where
from speech_datamodule.table.strings import earlier_uses, trimmed
from speech_datamodule.util.errors import ManifestError

RowErrorMaker = Callable[[int, str], Exception]

NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# `1.000` and `1,000` are not among these, as they are a thousand in some countries.
_WHOLE_NUMBER = r"^(\d+([.,](0{0,2}|0{4,}))?|\d+([.,]\d+)?[eE]\+?\d+)$"


class NamedCells(Protocol):
    """Columns of text, keyed by `plain_name`. `DelimitedFile` implements this."""

    path: Path
    separator: str
    columns: dict[str, Any]

    def error(self, row: int, problem: str) -> ManifestError: ...


@dataclasses.dataclass
class Cells:
    """Columns of text that do not come from a delimited file. `place` describes where a row is."""

    path: Path
    columns: dict[str, Any]
    place: Callable[[int], str]
    separator: str = "\t"

    def error(self, row: int, problem: str) -> ManifestError:
        return ManifestError(f"{self.path}, {self.place(row)}: {problem}")


def filled(column: pa.ChunkedArray, name: str, error: RowErrorMaker) -> pa.ChunkedArray:
    column = trimmed(column)
    if (row := first_where(column, lambda some: pc.equal(pc.binary_length(some), 0))) is not None:
        raise error(row, f"{name} is empty. Fill it in, or remove the row.")
    return column


def counts(column: pa.ChunkedArray, name: str, error: RowErrorMaker) -> pa.ChunkedArray:
    """Parses whole numbers, which may be written as `87.0` or `8.7E+01`."""
    values = converted(column, _whole_numbers)
    if (row := first_where(values, pc.is_null)) is not None:
        raise error(row, f"{name} is {column[row].as_py()[:40]!r}. Write it as a whole number, in at most 12 digits.")
    return values


def _whole_numbers(cells: pa.Array) -> pa.Array:
    """Returns null for a cell that is not a whole number."""
    if pc.all(pc.and_(pc.ascii_is_decimal(cells), pc.less_equal(pc.binary_length(cells), 12))).as_py():
        return cells.cast(pa.int64())
    text = trimmed(cells)
    text = pc.if_else(pc.match_substring_regex(text, _WHOLE_NUMBER), pc.replace_substring(text, ",", "."), "nan")
    values = text.cast(pa.float64())
    usable = pc.and_(pc.equal(pc.floor(values), values), pc.less(values, 1e12))
    return pc.if_else(usable, values, None).cast(pa.int64())


def numbers(column: pa.ChunkedArray, name: str, error: RowErrorMaker, *, least: float = 0) -> np.ndarray:
    """Parses numbers with a decimal point. Empty cells become NaN."""
    text = trimmed(column)
    if (row := first_where(text, lambda some: pc.invert(pc.match_substring_regex(some, f"^({NUMBER})?$")))) is not None:
        raise error(row, f"{name} is {column[row].as_py()[:40]!r}. Write it as seconds, as in 1.5.")
    parsed = converted(text, lambda some: pc.if_else(pc.equal(some, ""), "nan", some).cast(pa.float64()))
    values = parsed.to_numpy(zero_copy_only=False)
    if (row := first_true(pa.array((values < least) | np.isinf(values)))) is not None:
        raise error(row, f"{name} is {values[row]:g}. Write it as seconds, from 0 up.")
    return values


def repeated_ids(ids: pa.Array | pa.ChunkedArray, error: RowErrorMaker) -> str | None:
    """Returns the error message if ids repeat. It is saved with the table, so that `check` can keep reading."""
    try:
        require_unique_ids(ids, error)
    except ManifestError as refusal:
        return str(refusal)
    return None


def require_unique_ids(ids: pa.Array | pa.ChunkedArray, error: RowErrorMaker) -> None:
    if (uses := earlier_uses(ids)) is not None:
        row, repeats = int(np.argmax(uses > 0)), np.count_nonzero(uses)
        raise error(
            row,
            f"the id {ids[row].as_py()!r} is repeated; {repeats} row(s) repeat an id. Give each row its own, or "
            "have ids made with 'data.manifest.ignore=[id]'.",
        )
