"""A column as a condition sees it."""

import functools
import json
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.references import with_list_parsed
from speech_datamodule.formats.parsers.cells import NUMBER
from speech_datamodule.table.blocks import first_true

_FALSE_CELL = r"(?i)^\s*(|false|no|[-+]?0*\.?0*|\[\]|\{\})\s*$"
_ARRAY_FILE = r'\.(npy|ark:\d+(\[.*\])?)"?$|\.(zip|tar):\d+:\d+"?$'
_SPACED_NUMBERS = rf"^ *\[? *({NUMBER}( +{NUMBER})*)? *\]? *$"

# One answer for each row. It is null where a cell could not be compared.
Mask: TypeAlias = pa.Array


class Cells:
    """A column, seen as text or as numbers, whichever it is compared with. An empty cell is "" or NaN."""

    def __init__(self, cells: pa.Array, *, is_json: bool) -> None:
        # Where few values are distinct, each is looked at once.
        self._codes = cells.indices if isinstance(cells, pa.DictionaryArray) else None
        self._cells, self._is_json = cells if self._codes is None else cells.dictionary, is_json
        self._is_numeric = pa.types.is_floating(self._cells.type)
        self.was_taken_as_numbers = False

    @classmethod
    def of_numbers(cls, numbers: np.ndarray, is_unknown: np.ndarray) -> "Cells":
        return cls(pa.array(numbers, mask=is_unknown), is_json=False)

    def as_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's number, and a mask of the cells that are not one."""
        self.was_taken_as_numbers = True
        numbers = self.each(self.numbers)
        return numbers.to_numpy(zero_copy_only=False), numbers.is_null().to_numpy(zero_copy_only=False)

    def first_array_file(self) -> int | None:
        return first_true(self.each(pc.match_substring_regex(self._cells.cast(pa.large_string()), _ARRAY_FILE)))

    def lengths(self, *, may_be_lists: bool) -> np.ndarray:
        """Returns each row's number of characters, or of items in a list.

        A TSV has lists as JSON, and a Kaldi table as numbers with spaces between.
        """
        if self._is_json:
            found = self._of_json(_length_of, pa.int64())
        elif may_be_lists and self._are_all(_SPACED_NUMBERS) and pc.match_substring(self.texts, " ").true_count:
            found = pc.count_substring_regex(self.texts, NUMBER)
        elif may_be_lists and self._are_all(r"^(\[.*\])?$"):
            found = pa.array(map(_items_in, self.texts.to_pylist()), pa.int64())
        else:
            found = pc.utf8_length(self.texts)
        return self.each(found).to_numpy()

    def _are_all(self, pattern: str) -> bool:
        return not pc.match_substring_regex(self.texts, pattern).false_count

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

    def compared_with_column(self, order: str, other: "Cells") -> Mask:
        """Compares as numbers, unless both columns hold text."""
        if self._is_numeric or other._is_numeric or self.holds_numbers() or other.holds_numbers():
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


def _length_of(value: Any, cell: str) -> int:
    if isinstance(value, str | list | dict):
        return len(value)
    # A number is as long as it would be in a CSV.
    return 0 if value is None else len(cell)


def _items_in(cell: str) -> int:
    """A tag such as [noise] is text."""
    return len(with_list_parsed(cell))
