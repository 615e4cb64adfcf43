"""Checks on whole columns. `error` makes the exception for a row, so that each format can name its own place."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.delimited import first_true
from speech_datamodule.manifests.strings import count_repeats, trimmed

RowErrorMaker = Callable[[int, str], ManifestError]

_NUMBER_OR_EMPTY = r"^([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)?$"


def filled(column: pa.ChunkedArray, name: str, error: RowErrorMaker) -> pa.ChunkedArray:
    column = trimmed(column)
    if (row := first_true(pc.equal(pc.binary_length(column), 0))) is not None:
        raise error(row, f"{name} is empty. Fill it in, or remove the row.")
    return column


def counts(column: pa.ChunkedArray, name: str, error: RowErrorMaker) -> pa.ChunkedArray:
    """Whole numbers. `98.0` is taken; `1.000` and `1,000` are not, as they are a thousand in some countries."""
    digits, is_decimal = column, pc.ascii_is_decimal(column)
    if not pc.all(is_decimal).as_py():
        digits = pc.replace_substring_regex(trimmed(column), r"[.,]00?$", "")
        is_decimal = pc.ascii_is_decimal(digits)
    usable = pc.and_(is_decimal, pc.less_equal(pc.binary_length(digits), 12))
    if (row := first_true(pc.invert(usable))) is not None:
        raise error(row, f"{name} is {column[row].as_py()[:40]!r}. Write it as a whole number, in at most 12 digits.")
    return digits.cast(pa.int64())


def numbers(column: pa.ChunkedArray, name: str, error: RowErrorMaker, *, least: float = 0) -> np.ndarray:
    """Decimal numbers, with a point. Empty cells are NaN."""
    text = trimmed(column)
    if (row := first_true(pc.invert(pc.match_substring_regex(text, _NUMBER_OR_EMPTY)))) is not None:
        raise error(row, f"{name} is {column[row].as_py()[:40]!r}. Write it as seconds, as in 1.5.")
    values = pc.if_else(pc.equal(text, ""), "nan", text).cast(pa.float64()).to_numpy(zero_copy_only=False)
    if (row := first_true(pa.array((values < least) | np.isinf(values)))) is not None:
        raise error(row, f"{name} is {values[row]:g}. Write it as seconds, from 0 up.")
    return values


def repeated_ids(ids: pa.Array | pa.ChunkedArray, error: RowErrorMaker) -> str | None:
    """The message that training would stop with. It is kept with the table, so that `check` can read on."""
    try:
        require_unique_ids(ids, error)
    except ManifestError as refusal:
        return str(refusal)
    return None


def require_unique_ids(ids: pa.Array | pa.ChunkedArray, error: RowErrorMaker) -> None:
    if repeats := count_repeats(ids):
        codes = pc.dictionary_encode(pa.chunked_array(ids).combine_chunks()).indices.to_numpy()
        row = int(np.argmax(codes != np.arange(len(codes))))
        raise error(
            row,
            f"the id {ids[row].as_py()!r} is repeated; {repeats} row(s) repeat an id. Give each row its own.",
        )
