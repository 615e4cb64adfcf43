"""Reads and writes files that map names to numbers."""

import re
from collections.abc import Mapping
from pathlib import Path

from speech_datamodule.errors import ManifestError
from speech_datamodule.textfile import numbered_lines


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
