"""Reads files with a line for each row of a manifest, and files that map names to numbers."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.table.blocks import first_true
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import numbered_lines

COLUMN = "frame labels"
_NOT_A_NUMBER = r"[^0-9 \t-]|-([^0-9]|$)|[0-9]-"
_LINES_AT_ONCE = 10_000
# An hour of labels at 100 a second is 2 MB.
_LONGEST_LINE_BYTES = 1 << 24


def row_lines(path: Path, manifest: Path | str, row_count: int) -> pa.ChunkedArray:
    """Only their order ties the lines to the rows, so a blank line counts, except after the last row."""
    lines, blocks, count = numbered_lines(path, limit=_LONGEST_LINE_BYTES), [], 0
    while block := list(itertools.islice(lines, _LINES_AT_ONCE)):
        count = max((number for number, line in block if number <= row_count or line.strip()), default=count)
        blocks.append(pa.array([line for _, line in block], pa.large_string()))
    if count != row_count:
        raise ManifestError(
            f"{path} has {count} line(s), but {manifest} has {row_count} row(s). Give it one line for each row, "
            "in the same order."
        )
    return pa.chunked_array(blocks, pa.large_string())[:row_count]


def read_label_lines(path: Path, manifest: Path | str, row_count: int) -> dict[str, pa.ChunkedArray]:
    lines = pc.replace_substring_regex(row_lines(path, manifest, row_count), r"(\d)\.0+\b", r"\1")
    if (row := first_true(pc.match_substring_regex(lines, _NOT_A_NUMBER))) is not None:
        word = next(word for word in re.split("[ \t]", lines[row].as_py()) if re.search(_NOT_A_NUMBER, word))
        raise ManifestError(
            f"{path}, line {row + 1}: {word[:20]!r} is not a whole number. Write each row's labels as numbers with "
            "spaces between them, with no header and no id in front."
        )
    return {COLUMN: lines}


def read_name_list(path: Path) -> dict[str, int]:
    """Reads one name from each line. The line number, from 0, is the id."""
    lines = [line.strip() for _, line in numbered_lines(path)]
    while lines and not lines[-1]:
        lines.pop()
    ids: dict[str, int] = {}
    for index, name in enumerate(lines):
        if not name or name in ids:
            problem = f"{name!r} is listed twice" if name else "it is blank"
            raise ManifestError(
                f"{path}, line {index + 1}: {problem}, and line numbers are the ids. Put a different name on each line."
            )
        ids[name] = index
    return ids


def read_id_map(path: Path) -> dict[str, int]:
    """Reads `name id` from each line."""
    ids: dict[str, int] = {}
    for number, line in numbered_lines(path):
        # The name may itself be a space, where the tokens are characters.
        entry = re.fullmatch(r"\s*(\S.*?)\s+(\d{1,9})\s*|(\s) (\d{1,9})\s*", line)
        name = entry and (entry[1] or entry[3])
        if line.strip() and (not entry or name in ids):
            raise ManifestError(
                f"{path}, line {number}: {line[:60]!r} is not a new `name id`. Give each name once, then its number."
            )
        if entry and name:
            ids[name] = int(entry[2] or entry[4])
    if not ids:
        raise ManifestError(f"{path} is empty. Write `name id` on each line.")
    return ids


def write_id_map(path: Path, ids: Mapping[str, int]) -> None:
    path.write_bytes("".join(f"{name} {index}\n" for name, index in ids.items()).encode())
