"""Reads and numbers speakers and other labels."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from speech_datamodule.table.columns import holds_json
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some

# torch's losses ignore this index, so an unknown label is never trained or scored as another one.
UNKNOWN_LABEL = -100


class RowLabels:
    """Each row's label as text, which is empty if it has none.

    `name` is one of our columns. With `is_header` it is what a user wrote in `data.label`, so the cells may be of
    any type, and are trimmed.
    """

    def __init__(self, corpus: Corpus, name: str, *, is_header: bool = False) -> None:
        self._corpus = corpus
        self._name = name
        self._columns = []
        self._labels = []
        for table in corpus.tables:
            if is_header:
                column = "label" if name == "auto" else table.column_for(name) or ""
                labels = _classes_in(table, column, name)
            else:
                column = name
                labels = table.categories(column)[1]
            self._columns.append(column)
            self._labels.append(np.array(labels, dtype=object))

    def distinct(self) -> list[str]:
        return sorted({label for labels in self._labels for label in labels if label})

    def numbered(self, rule: Literal["by_text", "by_value", "as_written"] = "by_text") -> dict[str, int]:
        """Counts from 0 in sorted order. `by_value` puts 2 before 10, if all the labels are whole numbers."""
        labels = self.distinct()
        if rule == "as_written":
            return {label: int(label) for label in labels}
        if rule == "by_value" and all(re.fullmatch(r"-?[0-9]+", label) for label in labels):
            labels.sort(key=int)
        return {label: number for number, label in enumerate(labels)}

    def unknown(self, numbers: Mapping[str, int]) -> list[str]:
        return [label for label in self.distinct() if label not in numbers]

    def describe_unknown(self, numbers: Mapping[str, int]) -> str | None:
        """Returns the start of a message if some labels have no number, and otherwise None."""
        unknown = self.unknown(numbers)
        if not unknown:
            return None
        tables = zip(self._corpus.tables, self._labels, strict=True)
        where = ", ".join(str(table.manifest) for table, labels in tables if not set(unknown).isdisjoint(labels))
        return f"{where} has {len(unknown)} {self._name}(s) with no number: {name_some(unknown)}."

    def of(self, rows: list[int]) -> list[str]:
        labels = np.empty(len(rows), dtype=object)
        for number, places, indices in self._corpus.by_table(np.array(rows)):
            codes, _ = self._corpus.tables[number].coded(self._columns[number])
            labels[places] = self._labels[number][codes[indices]]
        return labels.tolist()


def numbers_of(labels: Iterable[str], numbers: Mapping[str, int]) -> list[int]:
    return [numbers.get(label, UNKNOWN_LABEL) for label in labels]


def count_classes(numbers: Mapping[str, int]) -> int:
    """A file of labels may leave gaps in the numbers."""
    return max(numbers.values(), default=-1) + 1


def require_one_class(table: Table) -> None:
    """Refuses a field `label` of lists or scores, which the reader has kept apart from the classes."""
    is_mapped = any(column == "label" and field != "label" for field, column in table.facts.origins.items())
    column = table.column_for("label") or ""
    if holds_json(column) and not is_mapped:
        _classes_in(table, column, "label")


def _classes_in(table: Table, column: str, header: str) -> list[str]:
    """Returns the label of each of the column's codes."""
    codes, cells = table.categories(column)
    values = [json.loads(cell) if holds_json(column) else cell for cell in cells]
    for code, value in enumerate(values):
        if isinstance(value, list | dict | float):
            raise ManifestError(
                f"{table.describe(int(np.argmax(codes == code)))}: its {header} is {str(value)[:40]}, which is not "
                "one class. Take it from data.extras instead, and set data.label to another column or null."
            )
    return ["" if value is None else str(value).strip() for value in values]
