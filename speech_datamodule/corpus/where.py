"""`Source.where`: a condition in Python's syntax. It is parsed and then evaluated by Arrow, never run as code."""

import ast
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.where_cells import Cells, Mask
from speech_datamodule.formats.parsers.cells import NUMBER
from speech_datamodule.table.array_cells import first_axes
from speech_datamodule.table.blocks import first_true
from speech_datamodule.table.columns import Kind, holds_json, is_extra
from speech_datamodule.table.table import Table
from speech_datamodule.util.errors import ManifestError, SettingsError
from speech_datamodule.util.limits import MAX_LINE_BYTES

_MOST_NESTING = 100
# Numbers are compared as 64-bit floats, which cannot tell larger whole numbers apart.
_LARGEST_NUMBER = 2**53
_ORDERS: dict[type, str] = {
    ast.Eq: "equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_MIRRORED: dict[type, type] = {ast.Eq: ast.Eq, ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
_OPPOSITES: dict[type, type] = {ast.NotEq: ast.Eq, ast.IsNot: ast.Eq, ast.NotIn: ast.In}
_ARITHMETIC: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_WORDS = {"true": True, "false": False, "null": None}
_STRING_OR_NAME = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|`([^`]+)`""")


class _Rows:
    """The columns that a condition names. `unknown` marks, by column, the rows whose cell a join lacks."""

    def __init__(
        self, table: Table, names: set[str], seconds: np.ndarray | None, unknown: Mapping[str, np.ndarray]
    ) -> None:
        self._table = table
        self._unknown = unknown
        self._columns = {name: self._column(name) for name in names - {"seconds"}}
        # Those that have been looked at.
        self.seen: dict[str, Cells] = {}
        if "seconds" in names:
            self.seen["seconds"] = Cells(pa.array(seconds, from_pandas=True), is_json=False)

    def cells(self, name: str) -> Cells:
        if name not in self.seen:
            column = self._columns[name]
            self.seen[name] = Cells(self._table.cells(column), is_json=holds_json(column))
        return self.seen[name]

    def lengths(self, name: str) -> Cells:
        column = self._columns[name]
        if self._table.kind(column) is Kind.ARRAY:
            lengths = first_axes(self._table.columns[column])
        else:
            cells = self.cells(name)
            row = cells.first_array_file()
            if row is not None:
                raise ManifestError(
                    f"{self._table.describe(row)}: its {name} names a file, so Source.where cannot know its len. Join "
                    "a column of the lengths, or drop rows in your task's plan_batches."
                )
            lengths = cells.lengths(may_be_lists=is_extra(column))
        return Cells(pa.array(lengths, pa.float64()), is_json=False)

    def where_known(self, mask: Mask, names: frozenset[str]) -> Mask:
        for column in self._unknown.keys() & map(self._columns.get, names):
            mask = pc.if_else(self._unknown[column], None, mask)
        return mask

    def _column(self, name: str) -> str:
        try:
            return self._table.require_column(name, is_own=True)
        except ManifestError as error:
            raise ManifestError(
                f"{error} Source.where names it; if it is meant as text, put it in quotes. A row's length is `seconds`."
            ) from None


@dataclasses.dataclass(frozen=True)
class _Term:
    """A column, or a calculation with columns."""

    cells: Callable[[_Rows], Cells]
    names: frozenset[str]


_Test = Callable[[_Rows], Mask]


class Condition:
    def __init__(self, text: str) -> None:
        self._text = text
        self._quoted_names: dict[str, str] = {}
        self.names: set[str] = set()
        if len(text) > MAX_LINE_BYTES:
            raise self._refusal(f"it is longer than the limit of {MAX_LINE_BYTES:,} characters")
        try:
            tree = ast.parse(f"(\n{_STRING_OR_NAME.sub(self._without_backticks, text)}\n)", mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._refusal("it cannot be parsed") from None
        self._test = self._parse(tree.body, 0)

    def rows(self, table: Table, seconds: np.ndarray | None, unknown: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns whether each row is kept.

        A row is kept if the answer depends on a cell that is `unknown`, or on `seconds` that are NaN since it cannot be
        read. It is then reported.
        """
        rows = _Rows(table, self.names, seconds, unknown)
        mask = self._test(rows)
        for name, column in rows.seen.items() if mask.null_count else ():
            if column.was_taken_as_numbers and name != "seconds":
                row = first_true(pc.and_(mask.is_null(), column.each(column.numbers).is_null()))
                if row is not None:
                    raise ManifestError(
                        f"{table.describe(row)}: its {name} is {str(column.each(column.texts)[row])[:40]!r}, which "
                        "Source.where compares with a number. Fix that cell, or compare it with text in quotes."
                    )
        return mask.fill_null(True).to_numpy(zero_copy_only=False)

    # From the syntax tree to a function of the columns

    def _without_backticks(self, found: re.Match[str]) -> str:
        if found[1]:
            return found[1]
        stand_in = f"_name_{len(self._quoted_names)}_"
        self._quoted_names[stand_in] = found[2]
        return f" {stand_in} "

    def _require_shallow(self, depth: int) -> None:
        if depth > _MOST_NESTING:
            raise self._refusal(f"it is nested more than {_MOST_NESTING} deep")

    def _parse(self, node: ast.expr, depth: int) -> _Test:
        self._require_shallow(depth)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            inner = self._parse(node.operand, depth + 1)
            return lambda rows: pc.invert(inner(rows))
        if isinstance(node, ast.BoolOp):
            tests = [self._parse(value, depth + 1) for value in node.values]
        elif isinstance(node, ast.Compare):
            sides = itertools.pairwise(self._value(side, depth) for side in [node.left, *node.comparators])
            tests = [self._test_of(type(sign), *pair) for sign, pair in zip(node.ops, sides, strict=True)]
        else:
            tests = [self._test_of(ast.NotEq, self._value(node, depth), False)]
        join = pc.or_kleene if isinstance(getattr(node, "op", None), ast.Or) else pc.and_kleene
        return lambda rows: functools.reduce(join, (test(rows) for test in tests))

    def _value(self, node: ast.expr, depth: int, *, is_in_list: bool = False) -> Any:
        """Returns a `_Term`, a plain value, or a list of plain values."""
        self._require_shallow(depth)
        if isinstance(node, ast.Constant):
            return self._constant(node.value)
        if isinstance(node, ast.Name):
            if node.id in _WORDS:
                return _WORDS[node.id]
            if is_in_list:
                raise self._refusal(f"{node.id} is in a list without quotes")
            name = self._name(node)
            return _Term(lambda rows: rows.cells(name), frozenset([name]))
        if isinstance(node, ast.List | ast.Tuple | ast.Set) and not is_in_list:
            return [self._value(item, depth + 1, is_in_list=True) for item in node.elts]
        if isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op) in _ARITHMETIC:
            function = _ARITHMETIC[type(node.op)]
            operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
        elif _is_call_of(node, "abs"):
            function = np.absolute
            operands = node.args  # type: ignore[attr-defined]
        elif _is_call_of(node, "len") and not is_in_list:
            return self._length(node.args[0])  # type: ignore[attr-defined]
        else:
            raise self._refusal("it has something that is not a column, a plain value, arithmetic, len or abs")
        return self._calculation(function, [self._value(one, depth + 1, is_in_list=is_in_list) for one in operands])

    def _name(self, node: ast.Name) -> str:
        name = self._quoted_names.get(node.id, node.id)
        self.names.add(name)
        return name

    def _constant(self, value: Any) -> Any:
        if type(value) is int and value > _LARGEST_NUMBER:
            raise self._refusal("a whole number with so many digits must be in quotes")
        if type(value) in (int, float):
            return float(value)
        if isinstance(value, str):
            return value.encode(errors="replace").decode()
        if not isinstance(value, bool | None):
            raise self._refusal("it has a value that is not a number or text")
        return value

    def _length(self, node: ast.expr) -> _Term:
        if not isinstance(node, ast.Name) or node.id in (*_WORDS, "seconds"):
            raise self._refusal("len takes a column of text, lists or arrays")
        name = self._name(node)
        return _Term(lambda rows: rows.lengths(name), frozenset([name]))

    def _calculation(self, function: np.ufunc, operands: list[Any]) -> _Term | float:
        if not all(isinstance(one, _Term | float) for one in operands):
            raise self._refusal("arithmetic takes only columns and numbers")
        if not any(isinstance(one, _Term) for one in operands):
            with np.errstate(all="ignore"):
                number = float(function(*operands))
            if not np.isfinite(number):
                raise self._refusal("a calculation in it gives no finite number")
            return number

        def cells(rows: _Rows) -> Cells:
            pairs = [one.cells(rows).as_numbers() if isinstance(one, _Term) else (one, False) for one in operands]
            values, unknowns = zip(*pairs, strict=True)
            # Dividing by 0 gives infinity, or for 0 / 0 the same as an empty cell.
            with np.errstate(all="ignore"):
                return Cells.of_numbers(function(*values), functools.reduce(np.logical_or, unknowns))

        return _Term(cells, _names_in(operands))

    def _test_of(self, sign: type, left: Any, right: Any) -> _Test:
        test = self._comparison(sign, left, right)
        names = _names_in([left, right])
        return lambda rows: rows.where_known(test(rows), names)

    def _comparison(self, sign: type, left: Any, right: Any) -> _Test:
        if sign in _OPPOSITES:
            opposite = self._comparison(_OPPOSITES[sign], left, right)
            return lambda rows: pc.invert(opposite(rows))
        sign = ast.Eq if sign is ast.Is else sign
        if sign is ast.In:
            if isinstance(left, _Term) and isinstance(right, list):
                return lambda rows: left.cells(rows).is_among(right)
            if isinstance(right, _Term) and not isinstance(left, _Term | list):
                return lambda rows: right.cells(rows).holds(left)
            raise self._refusal("`in` takes a column and a list, or a value and a column")
        if not isinstance(left, _Term):
            sign, left, right = _MIRRORED[sign], right, left
        if not isinstance(left, _Term) or isinstance(right, list):
            raise self._refusal("each comparison needs a column, and a list needs `in`")
        if isinstance(right, _Term):
            return lambda rows: left.cells(rows).compared_with_column(_ORDERS[sign], right.cells(rows))
        if sign is ast.Eq:
            return lambda rows: left.cells(rows).is_among([right])
        if not isinstance(right, str | float):
            raise self._refusal(f"nothing is more or less than {right}")

        def compared(rows: _Rows) -> Mask:
            cells = left.cells(rows)
            if isinstance(right, str) and re.fullmatch(NUMBER, right) and cells.holds_numbers():
                raise self._refusal(f"{right!r} is in quotes, and as text '10' is less than '2'")
            return cells.compared(_ORDERS[sign], right)

        return compared

    def _refusal(self, reason: str) -> SettingsError:
        return SettingsError(
            f"Source.where is {self._text[:200]!r}, but {reason}. Compare columns with numbers or quoted text, "
            "as in: up_votes >= 2 and len(text) / seconds < 25 and locale in ['fr', 'de'] and not `is flagged`"
        )


def _is_call_of(node: ast.expr, name: str) -> bool:
    if not isinstance(node, ast.Call):
        return False
    return isinstance(node.func, ast.Name) and node.func.id == name and len(node.args) == 1 and not node.keywords


def _names_in(values: list[Any]) -> frozenset[str]:
    return frozenset(name for value in values if isinstance(value, _Term) for name in value.names)
