"""What the cells of each standard column may hold.

A rule reads cells in the three forms in which they come: one value of a record, a column that Arrow has parsed from
JSON, and a column of text. The second is only a fast path, which leaves anything unusual to the first.
"""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.table.blocks import Column, converted, first_true, first_where
from speech_datamodule.table.columns import STANDARD, Kind
from speech_datamodule.table.strings import earlier_uses, is_visible_ascii, trimmed
from speech_datamodule.util.errors import ManifestError

# It makes a row's exception, so that each format can say where the row is.
RowErrorMaker = Callable[[int, str], Exception]

NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# `1.000` and `1,000` are not among these, as they are a thousand in some countries.
_WHOLE_NUMBER = r"^(\d+([.,](0{0,2}|0{4,}))?|\d+([.,]\d+)?[eE]\+?\d+)$"
# A duration and an end may differ by this much, since each was rounded.
ROUNDING_SECONDS = 0.1
OTHER_DURATION = "its duration is not the time from its start to its end. Fix or remove one of them"
# Switchboard's names for the two sides of a call.
CHANNEL_LETTERS = {"A": 0, "B": 1}
_LARGEST_NUMBER = 1e12
# What Python's `strip` removes, which is not quite what Arrow calls white space. None is above U+3000.
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))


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


class Unusual(Exception):
    """The block must be read record by record."""


def require(condition: object) -> None:
    if not condition:
        raise Unusual


@dataclasses.dataclass(frozen=True)
class Text:
    """Text, or a whole number that stands for it."""

    is_trimmed: bool = True
    is_required: bool = False

    def of_value(self, name: str, value: Any) -> str:
        text = str(value)
        if type(value) is float:
            raise ValueError(decimal_problem(name, value))
        has_lone_surrogate = not text.isprintable() and text != text.encode(errors="replace").decode()
        if type(value) not in (str, int) or has_lone_surrogate:
            raise ValueError(f"{name} is {text[:40]!r}, which is not text")
        return text.strip() if self.is_trimmed else text

    def of_parsed(self, cells: pa.Array) -> pa.Array:
        require(cells.type in (pa.string(), pa.large_string(), pa.int64()))
        if cells.type != pa.large_string():
            cells = cells.cast(pa.large_string())
        if self.is_trimmed and not is_visible_ascii(cells):
            return pc.utf8_trim(cells, _SPACES)
        return cells

    def of_text(self, file: NamedCells, header: str) -> Column:
        cells = file.columns[header]
        if self.is_required:
            return filled(cells, header, file.error)
        return trimmed(cells) if self.is_trimmed else cells


class Seconds:
    """A number from 0 up."""

    def of_value(self, name: str, value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not 0 <= number < _LARGEST_NUMBER:
            raise ValueError(f"{name} is {str(value)[:40]!r}, which is not a number from 0 up")
        return number

    def of_parsed(self, cells: pa.Array) -> pa.Array:
        require(cells.type in (pa.int64(), pa.float64()))
        require(not pc.and_(pc.greater_equal(cells, 0), pc.less(cells, _LARGEST_NUMBER)).false_count)
        return cells.cast(pa.float64())

    def of_text(self, file: NamedCells, header: str) -> np.ndarray:
        cells = file.columns[header]
        # Where the separator is a semicolon, the comma is the decimal mark.
        if file.separator == ";":
            cells = pc.replace_substring(cells, ",", ".")
        return numbers(cells, header, file.error)


SECONDS = Seconds()


@dataclasses.dataclass(frozen=True)
class Count:
    """A whole number from 0 up, or one of the `letters` that stand for one."""

    is_required: bool = False
    letters: dict[str, int] = dataclasses.field(default_factory=dict)

    def of_value(self, name: str, value: Any) -> int:
        if isinstance(value, str):
            value = self.letters.get(value, value)
        number = SECONDS.of_value(name, value)
        if not number.is_integer():
            raise ValueError(f"{name} is {number:g}, which is not a whole number")
        return int(number)

    def of_parsed(self, cells: pa.Array) -> pa.Array:
        # Arrow refuses to make a whole number of a fraction.
        return SECONDS.of_parsed(cells).cast(pa.int64())

    def of_text(self, file: NamedCells, header: str) -> Column:
        cells = file.columns[header]
        if self.letters:
            cells = trimmed(cells)
        for letter, number in self.letters.items():
            cells = pc.if_else(pc.equal(cells, letter), str(number), cells)
        if self.is_required:
            return counts(cells, header, file.error)
        is_empty = pc.equal(trimmed(cells), "")
        return pc.if_else(is_empty, -1, counts(pc.if_else(is_empty, "0", cells), header, file.error))


Rule = Text | Seconds | Count
_BY_KIND: dict[Kind, Rule] = {
    Kind.TEXT: Text(),
    Kind.CATEGORY: Text(),
    Kind.NUMBER: SECONDS,
    Kind.WHOLE_NUMBER: Count(),
}
RULES: dict[str, Rule] = {
    **{name: _BY_KIND[kind] for name, kind in STANDARD.items()},
    **dict.fromkeys(("text", "source_text"), Text(is_trimmed=False)),
    **dict.fromkeys(("id", "audio"), Text(is_required=True)),
    "n_frames": Count(is_required=True),
    "channel": Count(letters=CHANNEL_LETTERS),
}


def decimal_problem(name: str, value: float) -> str:
    """pandas writes a column of whole numbers as 20.0 if it has a gap. We do not guess whether that is 20 or "20.0"."""
    problem = f"{name} is the decimal number {value!r}, but must be text or a whole number"
    return f'{problem}, such as "{value:.0f}" or {value:.0f}' if value.is_integer() else problem


def spans(columns: dict[str, Any], ends: np.ndarray, header: str, error: RowErrorMaker) -> dict[str, np.ndarray]:
    """Returns each row's start and duration. A row with an end and no start begins at the start of its file."""
    blank = np.full(len(ends), np.nan)
    starts = columns.get("start", blank)
    durations = columns.get("duration", blank)
    starts = np.where(np.isnan(ends), starts, np.nan_to_num(starts))
    if (row := first_true(pa.array(ends < starts))) is not None:
        raise error(row, f"{header} is before the start. Write both as seconds from the start of the file.")
    if (row := first_true(pa.array(abs(ends - starts - durations) > ROUNDING_SECONDS))) is not None:
        raise error(row, f"{OTHER_DURATION}.")
    return {"start": starts, "duration": np.where(np.isnan(durations), ends - starts, durations)}
