"""Finds the manifests that a split's name refers to."""

import bisect
import fnmatch
import glob
import itertools
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from speech_datamodule.config.options import PathLike, checked, suggestion
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.limits import MAX_BRACE_NAMES
from speech_datamodule.util.reporting import name_some

# A folder that has one of these files stands for that file.
MANIFESTS_INSIDE = ("metadata.jsonl", "tarred_audio_manifest.json")
# So does a folder with one of these, unless it also holds shards.
TABLES_INSIDE = ("metadata.csv", "metadata.txt", "data.list", "raw.list")
_MOST_ENTRIES_SEARCHED = 5000
_BRACES = re.compile(r"\{(?:(\d{1,6})\.\.(\d{1,6})|([^{}]*,[^{}]*))\}")
_HUB_SHARD = re.compile(r"(?P<split>.+)-\d{5}-of-(?P<count>\d{5})\b.*")
SHARD_SUFFIXES = (".parquet", ".tar")
# A pattern that ends in one of these matches manifests. Any other matches audio.
PATTERN_SUFFIXES = (*SHARD_SUFFIXES, ".json", ".jsonl")
_ROLE_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def split_names(role: str, given: object, root: Path) -> list[str]:
    # A split named 2024 reaches us from a command line as a number.
    names = checked(f"data.{role}", given, PathLike | int | Sequence[PathLike | int] | None)
    if isinstance(names, tuple):
        return [str(name) for name in names]
    if names is None:
        return []
    if "://" in str(names) or os.path.exists(root / str(names)):
        return [str(names)]
    # A comma between braces belongs to a pattern.
    return [name.strip() for name in re.split(r",(?![^{}]*\})", str(names)) if name.strip()]


def find_manifest(name: str, root: Path, suffixes: Sequence[str]) -> Path:
    """`dev` is `dev.tsv` where there is one, since a folder of that name often holds its audio."""
    path = root / os.path.expanduser(name)
    files = [Path(f"{path}{suffix}") for suffix in suffixes]
    for candidate in (*files, *(path / inside for inside in MANIFESTS_INSIDE), path):
        if candidate.exists():
            return candidate
    if path.name.endswith(PATTERN_SUFFIXES):
        if _matches(path):
            return path
    elif glob.has_magic(name) and next(glob.iglob(os.path.expanduser(name), root_dir=root, recursive=True), None):
        return path
    for folder in (path.parent, path.parent / "data"):
        for suffix in SHARD_SUFFIXES:
            pattern = folder / hub_pattern(path.name, suffix)
            if shards := _matches(pattern):
                require_every_shard(folder, [shard.name for shard in shards])
                return pattern
    if glob.has_magic(name):
        raise ManifestError(f"No file matches {name!r} in {root}. Check data.root. To search subfolders, use **/.")
    raise _not_found(name, root, path, suffixes)


def _not_found(name: str, root: Path, path: Path, suffixes: Sequence[str]) -> ManifestError:
    missing = f"There is no manifest {name!r} in {root}, and no other file or folder of that name."
    if not path.parent.is_dir():
        return ManifestError(f"{missing} The folder {path.parent} does not exist. Check data.root and the path.")
    # The folder may hold millions of clips.
    entries = sorted(itertools.islice(path.parent.glob("[!.]*"), _MOST_ENTRIES_SEARCHED))
    names = [entry.name.removesuffix(suffix) for entry in entries for suffix in suffixes if entry.name.endswith(suffix)]
    hint = suggestion(path.name, names + [entry.name for entry in entries])
    if present := [entry.name for entry in entries if entry.name.endswith(tuple(suffixes)) or entry.is_dir()]:
        hint += f"{path.parent} has {name_some(present, most=12)}. "
    return ManifestError(f"{missing} {hint}Check data.root and the split's name.")


def hub_pattern(split: str, suffix: str) -> str:
    return f"{glob.escape(split)}-[0-9][0-9][0-9][0-9][0-9]-of-*{suffix}"


def fixed_part(pattern: Path) -> Path:
    """Returns the folder that a pattern starts from."""
    return next(folder for folder in pattern.parents if folder.is_dir())


def expand_braces(name: str) -> list[str]:
    """Expands `shard-{000..012}.tar` or `{en,fr}.tar` into its names."""
    # NeMo's spelling, for shells that would expand the braces themselves.
    name = re.sub(r"_OP_(\d+\.\.\d+)_CL_", r"{\1}", name)
    parts: list[Sequence[str]] = []
    count = 1
    while braces := _BRACES.search(name):
        first, last, listed = braces.groups()
        numbers = range(int(first or 0), int(last or 0) + 1)
        count *= listed.count(",") + 1 if listed else len(numbers)
        if count > MAX_BRACE_NAMES:
            raise ManifestError(
                f"The braces at {braces[0][:80]} stand for more than the limit of {MAX_BRACE_NAMES:,} names. "
                "Narrow them, or use * in their place."
            )
        if count == 0:
            raise ManifestError(f"The braces {braces[0]} count downwards. Put the smaller number first.")
        choices = listed.split(",") if listed else [str(number).zfill(len(first)) for number in numbers]
        parts += [[name[: braces.start()]], choices]
        name = name[braces.end() :]
    return list(map("".join, itertools.product(*parts, [name])))


def shard_files(path: Path, suffix: str) -> list[Path]:
    """Returns the file itself, the matches of a pattern, or the shards in a folder of one split."""
    if not path.is_dir():
        return [path] if path.exists() else _matches(path)
    shards = _matches(path / f"*{suffix}")
    require_one_split(path, [shard.name for shard in shards], suffix)
    return shards


def require_one_split(folder: Path | str, names: Sequence[str], suffix: str) -> None:
    """Raises unless the folder's shards are exactly those of one split."""
    hub_splits = {shard["split"] for name in names if (shard := _HUB_SHARD.fullmatch(name))}
    splits = sorted(hub_splits) if len(hub_splits) > 1 else mixed_splits(names)
    if splits:
        raise ManifestError(
            f"{folder} holds several splits: {name_some(splits)}. "
            f"Name the shards of one, as in {Path(folder).name}/{re.sub(r'[0-9]{3,}.*', '*' + suffix, splits[0])}."
        )
    require_every_shard(folder, names)


def mixed_splits(names: Iterable[str]) -> list[str]:
    """If the names mention more than one of training, validation and test, returns an example of each."""
    examples: dict[frozenset[str], str] = {}
    for name in names:
        if roles := _roles_in(name):
            examples.setdefault(roles, name)
    return list(examples.values()) if len(examples) > 1 else []


def held_out_marks(marks: Sequence[str]) -> list[str]:
    """Returns the values of a column that mark rows for validation or test, unless all its rows are marked alike."""
    roles = list(map(_roles_in, marks))
    if len(set(roles)) == 1:
        return []
    return [mark for mark, found in zip(marks, roles, strict=True) if found and "train" not in found]


def _roles_in(name: str) -> frozenset[str]:
    return frozenset(_ROLE_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _ROLE_WORDS)


def _matches(pattern: Path) -> list[Path]:
    """Only the last part of the path is a pattern."""
    # One listing, since the braces may stand for many names.
    names = glob.glob(".*" if pattern.name.startswith(".") else "*", root_dir=pattern.parent)
    return [pattern.parent / file for file in matching_names(str(pattern), pattern.name, names)]


def matching_names(place: str, pattern: str, names: Sequence[str]) -> list[str]:
    """If any name that the braces expand to matches, they all must. `place` is what an error calls the pattern."""
    present = sorted(names)
    found = {}
    for name in expand_braces(pattern):
        # Compiling a pattern is slow, so the names are first narrowed to those that start as it does.
        start = re.split(r"[*?\[]", name, maxsplit=1)[0]
        near = present[bisect.bisect_left(present, start) : bisect.bisect_left(present, start + chr(sys.maxunicode))]
        found[name] = [file for file in near if file == name == start or fnmatch.fnmatchcase(file, name)]
    missing = [name for name, files in found.items() if not files]
    if missing and len(missing) < len(found):
        raise ManifestError(f"{place} lacks {name_some(missing)}. Copy them there, or narrow the pattern.")
    return [file for files in found.values() for file in files]


def require_every_shard(folder: Path | str, names: Sequence[str]) -> None:
    """A download that stopped half way, or an older one left beside it, would otherwise be taken for the split."""
    shards = [shard for name in names if (shard := _HUB_SHARD.fullmatch(name))]
    for shard in shards:
        if int(shard["count"]) != len(shards):
            raise ManifestError(
                f"{folder} has {len(shards)} shard(s) of {shard['split']!r}, but {shard[0]} is one of "
                f"{int(shard['count'])}. Download the split again, or take the ones there by naming "
                f"{shard['split']}-*{Path(names[0]).suffix}."
            )


def short_name(manifest: Path) -> str:
    """Returns what `split_transforms` and the logs call a manifest."""
    return manifest.name if manifest.is_dir() else Path(manifest.name.removesuffix(".gz")).stem
