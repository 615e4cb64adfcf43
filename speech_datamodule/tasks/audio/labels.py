"""Reads one class label for each row, from any column."""

import json

import numpy as np

from speech_datamodule.table.columns import holds_json
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import ManifestError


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
    """Looks up each row's label as text."""

    def __init__(self, corpus: Corpus, header: str) -> None:
        self._corpus, self._header = corpus, header
        self._labels = [np.array(labels_in(table, header)[1], dtype=object) for table in corpus.tables]

    def distinct(self) -> list[str]:
        return sorted({label for labels in self._labels for label in labels if label})

    def of(self, rows: list[int]) -> np.ndarray:
        labels = np.empty(len(rows), dtype=object)
        for number, places, indices in self._corpus.by_table(np.array(rows)):
            table = self._corpus.tables[number]
            codes, _ = table.coded(_label_column(table, self._header))
            labels[places] = self._labels[number][codes[indices]]
        return labels
