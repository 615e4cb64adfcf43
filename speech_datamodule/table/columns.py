"""What each column of a table holds, and whose it is.

Checkpoints and packs hold the columns' names, so a name must never change. No other file takes one apart.
"""

import enum
import functools
import math
from typing import NamedTuple

import pyarrow as pa

from speech_datamodule.table.facts import (
    ALTERATIONS,
    FILE_SECONDS,
    MANIFEST_ROW,
    PARENT,
    PARENT_SECONDS,
    SHARDS,
    WINDOW_PLACE,
    WINDOW_START,
)


class Kind(enum.Enum):
    """What one cell is. A new kind needs its storage in table_file.py, and its value in `Table.value`."""

    TEXT = enum.auto()
    # Text with few distinct values, so each is stored once.
    CATEGORY = enum.auto()
    NUMBER = enum.auto()
    WHOLE_NUMBER = enum.auto()
    JSON = enum.auto()
    # See array_cells.py.
    ARRAY = enum.auto()

    @property
    def arrow_type(self) -> pa.DataType:
        return {Kind.NUMBER: pa.float64(), Kind.WHOLE_NUMBER: pa.int64()}.get(self, pa.large_string())

    @property
    def blank(self) -> object:
        """What a row holds if it has no value, since a table has no nulls."""
        return {Kind.NUMBER: math.nan, Kind.WHOLE_NUMBER: -1, Kind.JSON: "null"}.get(self, "")


class Owner(enum.Enum):
    # It has the same name and meaning in every format.
    STANDARD = enum.auto()
    # Users are not shown it.
    INTERNAL = enum.auto()
    # A further column, under the manifest's own name.
    MANIFEST = enum.auto()


class ColumnType(NamedTuple):
    kind: Kind
    owner: Owner
    # The name without the prefix that keeps a manifest's own columns apart from ours.
    field: str


# The columns that a manifest's fields can fill.
STANDARD = {
    "text": Kind.TEXT,
    "source_text": Kind.TEXT,
    "id": Kind.TEXT,
    "audio": Kind.TEXT,
    "speaker": Kind.CATEGORY,
    "label": Kind.CATEGORY,
    "source_language": Kind.CATEGORY,
    "target_language": Kind.CATEGORY,
    "start": Kind.NUMBER,
    "duration": Kind.NUMBER,
    "n_frames": Kind.WHOLE_NUMBER,
    "channel": Kind.WHOLE_NUMBER,
    "first_sample": Kind.WHOLE_NUMBER,
    "last_sample": Kind.WHOLE_NUMBER,
}
# The columns of ours that a source can set, under each name that they go by.
SETTABLE = {
    **{name: name for name in ("text", "source_text", "speaker", "label", "source_language", "target_language")},
    **dict.fromkeys(("language", "lang", "locale", "tgt_lang", "target_lang"), "target_language"),
    **dict.fromkeys(("src_lang", "source_lang"), "source_language"),
    "channel": "channel",
}
# Any other column of ours is text.
_KINDS = {
    **STANDARD,
    **dict.fromkeys(("archive", "cmvn", SHARDS), Kind.CATEGORY),
    **dict.fromkeys(("offset", MANIFEST_ROW, PARENT, WINDOW_PLACE), Kind.WHOLE_NUMBER),
    **dict.fromkeys((*ALTERATIONS, FILE_SECONDS, WINDOW_START, PARENT_SECONDS), Kind.NUMBER),
}
_PREFIXES = {Kind.TEXT: "extra:", Kind.JSON: "json:", Kind.ARRAY: "array:"}


@functools.lru_cache(maxsize=4096)
def type_of(column: str) -> ColumnType:
    for kind, prefix in _PREFIXES.items():
        if column.startswith(prefix):
            return ColumnType(kind, Owner.MANIFEST, column.removeprefix(prefix))
    owner = Owner.INTERNAL if column.startswith("_") else Owner.STANDARD
    return ColumnType(_KINDS.get(column, Kind.TEXT), owner, column)


def extra_column(field: str, kind: Kind = Kind.TEXT) -> str:
    """Returns the name of the column that holds one of the manifest's own fields."""
    return _PREFIXES[kind] + field


def is_extra(column: str) -> bool:
    return type_of(column).owner is Owner.MANIFEST


def holds_json(column: str) -> bool:
    """Whether `Table.cells` gives JSON text for it."""
    return type_of(column).kind in (Kind.JSON, Kind.ARRAY)
