"""A text file with one path on each line: of audio, or of tar shards as in WeNet's and WeSpeaker's shard lists."""

import itertools
from pathlib import Path

import pyarrow as pa

from speech_datamodule.config.options import absolute
from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.parsers.cells import repeated_ids
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.facts import Facts, Reading
from speech_datamodule.table.strings import unsigned
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import filled_lines, first_lines
from speech_datamodule.util.urls import is_url


def is_path_list(path: Path) -> bool:
    lines = first_lines(path)
    are_paths = all(is_named_as_sound(line) or line.endswith(".tar") for line in lines)
    return bool(lines) and are_paths and not any(all(mark in line for line in lines) for mark in "\t|")


def refusal_by_url(copy: Path) -> str:
    if next(filled_lines(copy), (0, ""))[1].endswith(".tar"):
        return "is a list of shards, which must be local. Name the shards, as in shards/*.tar."
    return ""


def listed_shards(path: Path) -> list[Path]:
    """WeNet's paths start where its recipe was run, which is a folder above the list."""

    def found(number: int, name: str) -> Path:
        places = (folder / name for folder in (path.parent, absolute("."), *path.parent.parents))
        if not is_url(name) and (shard := next(filter(Path.is_file, places), None)):
            return shard
        remedy = "Name remote shards with braces, as in s-{000..009}.tar" if is_url(name) else "Fix its path"
        raise ManifestError(f"{path}, line {number}: there is no local shard {name!r}. {remedy}.")

    lines = filled_lines(path)
    if not (first := next(lines, (0, "")))[1].endswith(".tar"):
        return []
    return list(itertools.starmap(found, [first, *lines]))


def read_path_list(path: Path, options: Manifest) -> Reading:
    lines = dict(filled_lines(path))
    if not lines:
        raise ManifestError(f"{path} is empty. Write the path of an audio file on each line.")
    paths = pa.array(lines.values(), pa.large_string())
    ids = unsigned(paths)
    repeats = repeated_ids(ids, lambda row, problem: ManifestError(f"{path}, line {list(lines)[row]}: {problem}"))
    return {"id": ids, "audio": paths}, Facts(repeated_ids=repeats, rows_are="files")
