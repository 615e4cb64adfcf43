"""`Source.where`: a condition in Python's syntax. It is parsed and then evaluated by Arrow, never run as code."""

import ast
import functools
import itertools
import json
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.parsers.cells import NUMBER
from speech_datamodule.table.blocks import first_true
from speech_datamodule.table.columns import holds_json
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
_WORDS = {"true": True, "false": False, "null": None}
_STRING_OR_NAME = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|`([^`]+)`""")
_FALSE_CELL = r"(?i)^\s*(|false|no|[-+]?0*\.?0*|\[\]|\{\})\s*$"

# One answer for each row. It is null where a cell could not be compared.
Mask: TypeAlias = pa.Array


class _Name(str):
    """A column's name, as opposed to quoted text."""


class Condition:
    def __init__(self, text: str) -> None:
        self._text, self._quoted_names = text, dict[str, str]()
        self.names: set[str] = set()
        if len(text) > MAX_LINE_BYTES:
            raise self._refusal(f"it is longer than the limit of {MAX_LINE_BYTES:,} characters")
        try:
            tree = ast.parse(f"(\n{_STRING_OR_NAME.sub(self._without_backticks, text)}\n)", mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._refusal("it cannot be parsed") from None
        self._test = self._parse(tree.body, 0)

    def rows(self, table: Table, seconds: np.ndarray | None) -> np.ndarray:
        """Returns whether each row is kept. An unreadable row has NaN `seconds`, and is kept so that it is reported."""
        columns = {name: self._column(name, table, seconds) for name in self.names}
        mask = self._test(columns)
        for name, column in columns.items() if mask.null_count else ():
            if column.was_taken_as_numbers and name != "seconds":
                row = first_true(pc.and_(mask.is_null(), column.each(column.numbers).is_null()))
                if row is not None:
                    raise ManifestError(
                        f"{table.describe(row)}: its {name} is {str(column.each(column.texts)[row])[:40]!r}, which "
                        "Source.where compares with a number. Fix that cell, or compare it with text in quotes."
                    )
        return mask.fill_null(True).to_numpy(zero_copy_only=False)

    @staticmethod
    def _column(name: str, table: Table, seconds: np.ndarray | None) -> "_Column":
        if name == "seconds":
            return _Column(pa.array(seconds, from_pandas=True), is_json=False)
        try:
            found = table.require_column(name, is_own=True)
        except ManifestError as error:
            raise ManifestError(
                f"{error} Source.where names it; if it is meant as text, put it in quotes. A row's length is `seconds`."
            ) from None
        return _Column(table.cells(found), is_json=holds_json(found))

    # From the syntax tree to a function of the columns

    def _without_backticks(self, found: re.Match[str]) -> str:
        if found[1]:
            return found[1]
        self._quoted_names[stand_in := f"_name_{len(self._quoted_names)}_"] = found[2]
        return f" {stand_in} "

    def _parse(self, node: ast.expr, depth: int) -> Callable[[dict[str, "_Column"]], Mask]:
        if depth > _MOST_NESTING:
            raise self._refusal(f"it is nested more than {_MOST_NESTING} deep")
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            inner = self._parse(node.operand, depth + 1)
            return lambda columns: pc.invert(inner(columns))
        if isinstance(node, ast.BoolOp):
            tests = [self._parse(value, depth + 1) for value in node.values]
        elif isinstance(node, ast.Compare):
            sides = itertools.pairwise(map(self._value, [node.left, *node.comparators]))
            tests = [self._comparison(type(sign), *pair) for sign, pair in zip(node.ops, sides, strict=True)]
        else:
            tests = [self._comparison(ast.NotEq, self._value(node), False)]
        join = pc.or_kleene if isinstance(getattr(node, "op", None), ast.Or) else pc.and_kleene
        return lambda columns: functools.reduce(join, (test(columns) for test in tests))

    def _value(self, node: ast.expr, *, is_in_list: bool = False) -> Any:
        if isinstance(node, ast.Name):
            if node.id in _WORDS:
                return _WORDS[node.id]
            if is_in_list:
                raise self._refusal(f"{node.id} is in a list without quotes")
            self.names.add(name := self._quoted_names.get(node.id, node.id))
            return _Name(name)
        if isinstance(node, ast.List | ast.Tuple | ast.Set) and not is_in_list:
            return [self._value(item, is_in_list=True) for item in node.elts]
        sign = -1 if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) else 1
        constant = node.operand if isinstance(node, ast.UnaryOp) and sign < 0 else node
        if isinstance(constant, ast.Constant):
            value: Any = constant.value
            if type(value) is int and value > _LARGEST_NUMBER:
                raise self._refusal("a whole number with so many digits must be in quotes")
            if type(value) in (int, float):
                return sign * float(value)
            if sign > 0 and isinstance(value, str | bool | None):
                return value.encode(errors="replace").decode() if isinstance(value, str) else value
        raise self._refusal("it has a call, a sum or something else that is not a column or a plain value")

    def _comparison(self, sign: type, left: Any, right: Any) -> Callable[[dict[str, "_Column"]], Mask]:
        if sign in _OPPOSITES:
            opposite = self._comparison(_OPPOSITES[sign], left, right)
            return lambda columns: pc.invert(opposite(columns))
        sign = ast.Eq if sign is ast.Is else sign
        if sign is ast.In:
            if isinstance(left, _Name) and isinstance(right, list):
                return lambda columns: columns[left].is_among(right)
            if isinstance(right, _Name) and not isinstance(left, _Name | list):
                return lambda columns: columns[right].holds(left)
            raise self._refusal("`in` takes a column and a list, or a value and a column")
        if not isinstance(left, _Name):
            sign, left, right = _MIRRORED[sign], right, left
        if not isinstance(left, _Name) or isinstance(right, list):
            raise self._refusal("each comparison needs a column, and a list needs `in`")
        if isinstance(right, _Name):
            return lambda columns: columns[left].compared_with_column(_ORDERS[sign], columns[right])
        if sign is ast.Eq:
            return lambda columns: columns[left].is_among([right])
        if not isinstance(right, str | float):
            raise self._refusal(f"nothing is more or less than {right}")

        def compared(columns: dict[str, "_Column"]) -> Mask:
            if isinstance(right, str) and re.fullmatch(NUMBER, right) and columns[left].holds_numbers():
                raise self._refusal(f"{right!r} is in quotes, and as text '10' is less than '2'")
            return columns[left].compared(_ORDERS[sign], right)

        return compared

    def _refusal(self, reason: str) -> SettingsError:
        return SettingsError(
            f"Source.where is {self._text[:200]!r}, but {reason}. Compare columns with numbers or quoted text, "
            "as in: up_votes >= 2 and locale in ['fr', 'de'] and not `is flagged`"
        )


class _Column:
    """A column, seen as text or as numbers, whichever it is compared with. An empty cell is "" or NaN."""

    def __init__(self, cells: pa.Array, *, is_json: bool) -> None:
        # Where few values are distinct, each is looked at once.
        self._codes = cells.indices if isinstance(cells, pa.DictionaryArray) else None
        self._cells, self._is_json = cells if self._codes is None else cells.dictionary, is_json
        self.was_taken_as_numbers = False

    def each(self, values: pa.Array) -> pa.Array:
        """Expands one value for each distinct cell to one for each row."""
        return values if self._codes is None else values.take(self._codes)

    @functools.cached_property
    def texts(self) -> pa.Array:
        cells = self._cells
        if not pa.types.is_large_string(cells.type):
            return pc.if_else(pc.is_nan(self.numbers), "", cells.cast(pa.large_string()))
        if not self._is_json:
            return cells
        if not pc.any(pc.starts_with(cells, '"')).as_py():
            return pc.if_else(pc.is_in(cells, pa.array(["null", "NaN"])), "", cells)
        return self._of_json(lambda value, cell: value if isinstance(value, str) else "" if value is None else cell)

    @functools.cached_property
    def numbers(self) -> pa.Array:
        """The cells as numbers, with null where a cell is not one."""
        if pa.types.is_integer(self._cells.type):
            # Our own whole numbers are -1 where they are missing.
            return pc.if_else(pc.less(self._cells, 0), np.nan, self._cells.cast(pa.float64()))
        if pa.types.is_floating(self._cells.type):
            return self._cells
        texts = self.texts
        if not pc.all(pc.ascii_is_decimal(texts)).as_py():
            texts = pc.utf8_trim_whitespace(texts)
            is_empty = pc.match_substring_regex(texts, "(?i)^(nan)?$")
            texts = pc.if_else(is_empty, "nan", pc.if_else(pc.match_substring_regex(texts, f"^{NUMBER}$"), texts, None))
        return texts.cast(pa.float64())

    def compared(self, order: str, value: str | float) -> Mask:
        self.was_taken_as_numbers |= isinstance(value, float)
        return self.each(pc.call_function(order, [self.numbers if isinstance(value, float) else self.texts, value]))

    def compared_with_column(self, order: str, other: "_Column") -> Mask:
        """Compares as numbers, unless both columns hold text."""
        if self.holds_numbers() or other.holds_numbers():
            self.was_taken_as_numbers = other.was_taken_as_numbers = True
            return pc.call_function(order, [self.each(self.numbers), other.each(other.numbers)])
        return pc.call_function(order, [self.each(self.texts), other.each(other.texts)])

    def is_among(self, values: list[Any]) -> Mask:
        found = [pa.repeat(False, len(self._cells))]
        texts = ["" if value is None else value for value in values if isinstance(value, str | None)]
        if texts:
            found.append(pc.is_in(self.texts, pa.array(texts, pa.large_string())))
        if numbers := [value + 0.0 for value in values if isinstance(value, float)]:
            self.was_taken_as_numbers = True
            # Adding zero makes -0.0 the same as 0.0.
            is_listed = pc.is_in(pc.add(self.numbers, 0.0), pa.array(numbers))
            found.append(pc.if_else(self.numbers.is_valid(), is_listed, None))
        for truth in {value for value in values if isinstance(value, bool)}:
            found.append(pc.not_equal(pc.match_substring_regex(self.texts, _FALSE_CELL), truth))
        return self.each(functools.reduce(pc.or_kleene, found))

    def holds(self, value: Any) -> Mask:
        """Returns whether `value` is a part of each cell's text, or an item of its JSON list."""
        if not self._is_json:
            part = f"{value:.15g}" if isinstance(value, float) else str(value)
            return self.each(pc.match_substring(self.texts, part))
        kinds = list | dict | str if isinstance(value, str) else list
        return self._of_json(lambda cell, _: isinstance(cell, kinds) and value in cell, pa.bool_())

    def holds_numbers(self) -> bool:
        """Whether most of its filled cells are numbers."""
        return pc.sum(pc.is_finite(self.numbers), min_count=0).as_py() > self.numbers.null_count

    def _of_json(self, convert: Callable[[Any, str], Any], kind: pa.DataType | None = None) -> pa.Array:
        distinct = pc.dictionary_encode(self._cells)
        values = [convert(json.loads(cell), cell) for cell in distinct.dictionary.to_pylist()]
        return pa.array(values, kind or pa.large_string()).take(distinct.indices)
