"""Reads files with one line for each row of a manifest, such as the frame labels in fairseq's .km."""

import itertools
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.delimited import first_true
from speech_datamodule.manifests.facts import Facts, Reading
from speech_datamodule.textfile import numbered_lines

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


def read_label_lines(path: Path, manifest: Path | str, row_count: int) -> Reading:
    lines = pc.replace_substring_regex(row_lines(path, manifest, row_count), r"(\d)\.0+\b", r"\1")
    if (row := first_true(pc.match_substring_regex(lines, _NOT_A_NUMBER))) is not None:
        word = next(word for word in re.split("[ \t]", lines[row].as_py()) if re.search(_NOT_A_NUMBER, word))
        raise ManifestError(
            f"{path}, line {row + 1}: {word[:20]!r} is not a whole number. Write each row's labels as numbers with "
            "spaces between them, with no header and no id in front."
        )
    return {COLUMN: lines}, Facts()
