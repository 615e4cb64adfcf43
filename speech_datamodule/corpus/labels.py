"""Assigns numbers to speakers and other labels."""

from collections.abc import Mapping

from speech_datamodule.table.table import Corpus
from speech_datamodule.util.reporting import name_some

# torch's losses ignore this index, so an unknown label is never trained or scored as another one.
UNKNOWN_LABEL = -100


def number_labels(corpus: Corpus, column: str, *, are_numbers: bool = False) -> dict[str, int]:
    return {name: int(name) if are_numbers else index for index, name in enumerate(corpus.distinct(column))}


def count_classes(numbers: Mapping[str, int]) -> int:
    """A file of labels may leave gaps in the numbers."""
    return max(numbers.values(), default=-1) + 1


def unknown_labels(corpus: Corpus, column: str, numbers: Mapping[str, int]) -> str | None:
    """Returns the start of a message if the corpus has labels with no number, and otherwise None."""
    unknown = [name for name in corpus.distinct(column) if name not in numbers]
    tables = (table for table in corpus.tables if unknown and not set(unknown).isdisjoint(table.categories(column)[1]))
    where = ", ".join(str(table.manifest) for table in tables)
    return f"{where} has {len(unknown)} {column}(s) with no number: {name_some(unknown)}." if unknown else None
