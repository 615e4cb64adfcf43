"""Assigns numbers to speakers and other labels."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal

import pyarrow.compute as pc

from speech_datamodule.table.blocks import first_where
from speech_datamodule.table.columns import Kind, holds_json
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.reporting import name_some

# torch's losses ignore this index, so an unknown label is never trained or scored as another one.
UNKNOWN_LABEL = -100


def number_labels(labels: list[str], rule: Literal["by_text", "by_value", "as_written"] = "by_text") -> dict[str, int]:
    """Counts from 0 in sorted order. `by_value` puts 2 before 10, if all the labels are whole numbers."""
    if rule == "as_written":
        return {label: int(label) for label in labels}
    labels = sorted(labels)
    if rule == "by_value" and all(re.fullmatch(r"-?[0-9]+", label) for label in labels):
        labels.sort(key=int)
    return {label: number for number, label in enumerate(labels)}


def numbers_of(labels: Iterable[str], numbers: Mapping[str, int]) -> list[int]:
    return [numbers.get(label, UNKNOWN_LABEL) for label in labels]


def count_classes(numbers: Mapping[str, int]) -> int:
    """A file of labels may leave gaps in the numbers."""
    return max(numbers.values(), default=-1) + 1


def column_of_other_labels(table: Table) -> str | None:
    """Returns the column of a field `label` that is not text, unless the user has mapped another field as the label."""
    column = table.column_for("label") or ""
    is_mapped = any(ours == "label" and field != "label" for field, ours in table.facts.origins.items())
    return column if holds_json(column) and not is_mapped else None


def column_of_label_lists(table: Table) -> str | None:
    """A reader keeps such lists apart from the column `label`, which has the rows with a single class."""
    column = column_of_other_labels(table)
    if column is None or table.kind(column) is Kind.ARRAY:
        return column
    return None if first_where(table.columns[column], lambda some: pc.starts_with(some, "[")) is None else column


def unknown_labels(corpus: Corpus, column: str, numbers: Mapping[str, int]) -> str | None:
    """Returns the start of a message if the corpus has labels with no number, and otherwise None."""
    unknown = [name for name in corpus.distinct(column) if name not in numbers]
    tables = (table for table in corpus.tables if unknown and not set(unknown).isdisjoint(table.categories(column)[1]))
    where = ", ".join(str(table.manifest) for table in tables)
    return f"{where} has {len(unknown)} {column}(s) with no number: {name_some(unknown)}." if unknown else None
