"""Reads one class label for each row, from any column."""

import json
import re
from collections.abc import Mapping

import numpy as np

from speech_datamodule.corpus.labels import UNKNOWN_LABEL
from speech_datamodule.table.columns import holds_json
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import ManifestError


def number_classes(corpus: Corpus, header: str) -> dict[str, int]:
    """Numbers the labels in sorted order. Whole numbers are sorted by value, so 0 to 11 keep their numbers."""
    for table in corpus.tables if header != "auto" else ():
        table.require_column(header)
    names = {name for table in corpus.tables for name in labels_in(table, header)[1] if name}
    are_numbers = all(re.fullmatch(r"-?[0-9]+", name) for name in names)
    ordered = sorted(names, key=lambda name: (int(name) if are_numbers else 0, name))
    return {name: number for number, name in enumerate(ordered)}


def require_one_class(table: Table) -> None:
    """Refuses a field `label` of lists or scores, which the reader has kept apart from the classes."""
    is_mapped = any(column == "label" and field != "label" for field, column in table.facts.origins.items())
    if holds_json(table.column_for("label") or "") and not is_mapped:
        labels_in(table, "label")


def _label_column(table: Table, header: str) -> str:
    return "label" if header == "auto" else table.column_for(header) or ""


def labels_in(table: Table, header: str) -> tuple[np.ndarray, list[str]]:
    """Returns a code for each row, and each code's label as text. A missing label is the empty string."""
    column = _label_column(table, header)
    codes, cells = table.categories(column)
    values = [json.loads(cell) if holds_json(column) else cell for cell in cells]
    if wrong := [code for code, value in enumerate(values) if isinstance(value, list | dict | float)]:
        raise ManifestError(
            f"{table.describe(int(np.argmax(codes == wrong[0])))}: its {header} is {str(values[wrong[0]])[:40]}, "
            "which is not one class. Take it from data.extras instead, and set data.label to another column or null."
        )
    return codes, ["" if value is None else str(value).strip() for value in values]


class RowLabels:
    """Looks up each row's class number. `unknown` lists the labels that have no number."""

    def __init__(self, corpus: Corpus, header: str, numbers: Mapping[str, int]) -> None:
        self._corpus, self._header = corpus, header
        names = [labels_in(table, header)[1] for table in corpus.tables]
        self._numbers = [np.array([numbers.get(name, UNKNOWN_LABEL) for name in some]) for some in names]
        self.unknown = sorted({name for some in names for name in some if name and name not in numbers})
        self.has_any = any(any(some) for some in names)

    def of(self, rows: np.ndarray) -> np.ndarray:
        labels = np.empty(len(rows), dtype=np.int64)
        for number, places, indices in self._corpus.by_table(rows):
            table = self._corpus.tables[number]
            codes, _ = table.coded(_label_column(table, self._header))
            labels[places] = self._numbers[number][codes[indices]]
        return labels
