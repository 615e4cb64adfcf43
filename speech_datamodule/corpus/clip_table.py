"""Gives each clip that a manifest's rows are made of a row of its own, so that clips can be compared as columns."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.references import Reference, as_stored, reference_of
from speech_datamodule.table.blocks import BLOCK_ROWS, Part, blocks, spilled
from speech_datamodule.table.caching import derived_table
from speech_datamodule.table.columns import holds_json, type_of
from speech_datamodule.table.facts import MANIFEST_ROW, Facts, Reading
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import RowError

# Raise it when the same row would have other clips.
_VERSION = 1
_COLUMNS = (MANIFEST_ROW, "id", "audio", "start", "duration", "channel")


class ClipFinder:
    """Finds the clips that stand in the place of a row's one audio. A task that has them elsewhere extends this."""

    def marks(self, table: Table) -> dict[str, str]:
        """Returns a pattern for each column that may have clips. A row that matches none of them is not parsed."""
        column = table.own_column("audio")
        return {column: r"^\["} if column and holds_json(column) else {}

    def clips(self, table: Table, index: int) -> list[Any]:
        """Returns what `Row.clips` takes. It is empty if the row has no audio, or only the one in its `audio`."""
        cell = table.value(table.own_column("audio") or "", index)
        return cell if isinstance(cell, list) else []


def clip_table(table: Table, finder: ClipFinder, cache: Cache) -> Table | None:
    """Returns the distinct clips of each row in turn, or None if there are none. `MANIFEST_ROW` is their row."""
    marks = finder.marks(table)
    if not marks:
        return None

    def derive() -> Reading:
        parts = spilled(_parts(table, finder, _marked_rows(table, marks)))
        columns = {name: pa.chunked_array([part[name] for part in parts], _type(name)) for name in _COLUMNS}
        return columns, Facts(audio_folders=table.facts.audio_folders)

    clips = derived_table(cache, table, ["clips", _VERSION, type(finder).__name__], derive)
    return clips if len(clips) else None


def _marked_rows(table: Table, marks: dict[str, str]) -> np.ndarray:
    is_marked = np.zeros(len(table), dtype=bool)
    for column, pattern in marks.items():
        found = (pc.match_substring_regex(block, pattern) for block in blocks(table.columns[column]))
        is_marked |= pa.chunked_array(found).to_numpy()
    return np.flatnonzero(is_marked)


def _parts(table: Table, finder: ClipFinder, rows: np.ndarray) -> Iterator[Part]:
    for first in range(0, len(rows), BLOCK_ROWS):
        columns: dict[str, list[Any]] = {name: [] for name in _COLUMNS}
        for index in rows[first : first + BLOCK_ROWS].tolist():
            row_id = table.value("id", index)
            for clip in _references(table, finder, index):
                for name, cell in zip(_COLUMNS, (index, row_id, *clip), strict=True):
                    columns[name].append(type_of(name).kind.blank if cell is None else cell)
        yield {name: pa.array(cells, _type(name)) for name, cells in columns.items()}


def _references(table: Table, finder: ClipFinder, index: int) -> list[Reference]:
    """A bad row has none. It is reported when it is read."""
    with contextlib.suppress(RowError):
        named = dict.fromkeys(map(reference_of, finder.clips(table, index)))
        return [as_stored(reference, table, index) for reference in named]
    return []


def _type(column: str) -> pa.DataType:
    return type_of(column).kind.arrow_type
