"""A file with one line of frame labels for each row of a manifest, such as fairseq's .km."""

import itertools
import re
from pathlib import Path

import pyarrow as pa

from speech_datamodule.errors import ManifestError
from speech_datamodule.manifests.facts import Facts, Reading
from speech_datamodule.textfile import numbered_lines

COLUMN = "frame labels"
_NOT_A_NUMBER = re.compile(r"[^0-9 \t-]|-(?![0-9])|(?<=[0-9])-")
_LINES_AT_ONCE = 10_000
# An hour of labels at 100 a second is 2 MB.
_LONGEST_LINE_BYTES = 1 << 24


def read_label_lines(path: Path, manifest: Path | str, row_count: int) -> Reading:
    """Only their order ties the lines to the rows, so a blank line counts, except after the last row."""
    lines, blocks, count = numbered_lines(path, limit=_LONGEST_LINE_BYTES), [], 0
    while block := list(itertools.islice(lines, _LINES_AT_ONCE)):
        for number, line in block:
            if found := _NOT_A_NUMBER.search(line):
                raise ManifestError(
                    f"{path}, line {number}: {line[found.start() :][:20]!r} is not a whole number. Write each row's "
                    "labels as numbers with spaces between them, with no header and no id in front."
                )
            count = number if number <= row_count or line.strip() else count
        blocks.append(pa.array([line for _, line in block], pa.large_string()))
    if count != row_count:
        raise ManifestError(
            f"{path} has {count} line(s), but {manifest} has {row_count} row(s). Give it one line for each row, "
            "in the same order."
        )
    return {COLUMN: pa.chunked_array(blocks)[:row_count]}, Facts()
