"""The columns that every reader of annotations gives, and the rules for their times."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from speech_datamodule.table.blocks import Part
from speech_datamodule.table.strings import edges_and_bytes
from speech_datamodule.util.errors import ManifestError

TEXT = pa.large_string()
# No column has nulls. What a file does not say is "".
SCHEMA = pa.schema(
    [
        ("recording", TEXT),
        ("channel", TEXT),
        ("start", pa.float64()),
        ("end", pa.float64()),
        ("speaker", TEXT),
        ("text", TEXT),
        ("line", pa.int64()),
    ]
)
EMPTY = pa.scalar("", TEXT)


class Entry(NamedTuple):
    """A segment in a file that describes one recording."""

    line: int
    start: float
    end: float
    speaker: str
    text: str


def error_at(path: Path, line: int, problem: str) -> ManifestError:
    return ManifestError(f"{path}, line {line}: {problem}")


def sizes(texts: pa.Array) -> np.ndarray:
    edges, _ = edges_and_bytes(texts)
    return edges[1:] - edges[:-1]


def checked_part(path: Path, lines: np.ndarray, start: np.ndarray, end: np.ndarray, **texts: pa.Array) -> Part:
    """Refuses impossible times, and drops the segments that have neither a length nor text."""
    is_possible = (start >= 0) & (end >= start) & np.isfinite(end)
    if not is_possible.all():
        row = is_possible.argmin()
        raise error_at(
            path,
            lines[row],
            f"a segment cannot start at {start[row]:.12g} s and end at {end[row]:.12g} s. "
            "Give it a start of 0 or more, and a finite end that is not before its start.",
        )
    blank = pa.repeat(EMPTY, len(lines))
    part = dict.fromkeys(SCHEMA.names, blank) | texts
    part.update(start=pa.array(start), end=pa.array(end), line=pa.array(lines))
    is_kept = (end > start) | (sizes(part["text"]) > 0)
    if is_kept.all():
        return part
    return {name: column.filter(is_kept) for name, column in part.items()}


def from_entries(path: Path, entries: Sequence[Entry]) -> Part:
    return checked_part(
        path,
        np.array([entry.line for entry in entries], np.int64),
        np.array([entry.start for entry in entries], np.float64),
        np.array([entry.end for entry in entries], np.float64),
        speaker=pa.array([entry.speaker for entry in entries], TEXT),
        text=pa.array([entry.text for entry in entries], TEXT),
    )
