"""Reads each row's class, or its list of classes, from any column."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from speech_datamodule.corpus.labels import column_of_label_lists, column_of_other_labels
from speech_datamodule.corpus.references import with_list_parsed
from speech_datamodule.table.columns import holds_json
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import ManifestError

# One class, or a list of them. Empty text is no label.
Label = str | tuple[str, ...]

_REMEDY = "Take it from data.extras instead, and set data.label to another column or null."


def require_classes(table: Table) -> None:
    """Refuses a field `label` of scores, which the reader has kept apart from the classes."""
    if column := column_of_other_labels(table):
        _labels_in(table, column, "label")


class RowLabels:
    """Looks up each row's label as text.

    With `auto`, speakers stand in for labels, unless there are lists. `lists` says that there are elsewhere, or that a
    field `label` of lists is to be passed over.
    """

    def __init__(self, corpus: Corpus, header: str, *, lists: bool | None = None) -> None:
        self._corpus = corpus
        if lists is None:
            lists = any(map(column_of_label_lists, corpus.tables))
        # For each table, its columns of labels and the label of each code there. A row has one in at most one column.
        self._labels = [
            {column: _labels_in(table, column, header) for column in _columns_of(table, header, lists)}
            for table in corpus.tables
        ]

    @property
    def has_lists(self) -> bool:
        return any(isinstance(label, tuple) for label in self._all())

    def distinct(self) -> list[str]:
        return sorted({name for label in self._all() for name in classes_of(label)})

    def of(self, row: int) -> Label:
        number, index = self._corpus.locate(row)
        table = self._corpus.tables[number]
        for column, labels in self._labels[number].items():
            label = labels[table.coded(column)[0][index]]
            if label != "":
                return label
        return ""

    def _all(self) -> Iterator[Label]:
        for of_table in self._labels:
            for labels in of_table.values():
                yield from labels


def classes_of(label: Label) -> tuple[str, ...]:
    if isinstance(label, tuple):
        return label
    return (label,) if label else ()


def _columns_of(table: Table, header: str, lists: bool) -> list[str]:
    if not lists or header not in ("auto", "label"):
        return ["label" if header == "auto" else table.column_for(header) or ""]
    columns = [column_of_label_lists(table) or ""]
    if not table.facts.are_labels_speakers:
        columns.append("label")
    return columns


def _labels_in(table: Table, column: str, header: str) -> list[Label]:
    """Returns the label of each of the column's codes."""
    codes, cells = table.coded(column)
    values = [json.loads(cell) if holds_json(column) else with_list_parsed(cell) for cell in cells]

    def refusal(code: int, problem: str) -> ManifestError:
        name = "label" if header == "auto" else header
        row = int(np.argmax(codes == code))
        return ManifestError(f"{table.describe(row)}: its {name} is {str(values[code])[:40]}, {problem}. {_REMEDY}")

    for code, value in enumerate(values):
        if not (value is None or isinstance(value, str | int) or _is_list_of_classes(value)):
            raise refusal(code, "which is not one class or a list of classes")
    lists = [code for code, value in enumerate(values) if isinstance(value, list)]
    if lists and all(values[code] in ([0, 1], [1, 0]) for code in lists):
        raise refusal(lists[0], "which may be a list of classes or a mark for each class")
    return list(map(_as_label, values))


def _is_list_of_classes(value: Any) -> bool:
    """Numbers that repeat are something else, such as a label for each frame or a mark for each class."""
    if not isinstance(value, list) or not all(type(item) in (str, int) for item in value):
        return False
    numbers = [item for item in value if type(item) is int]
    return len(set(numbers)) == len(numbers)


def _as_label(value: Any) -> Label:
    if isinstance(value, list):
        return tuple(filter(None, (str(item).strip() for item in value)))
    return "" if value is None else str(value).strip()
