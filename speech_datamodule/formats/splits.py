"""Finds the manifests that a split's name refers to, on the local disk or by URL."""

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
from speech_datamodule.formats.places import Found, LocalPlace, Place
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.limits import MAX_BRACE_NAMES
from speech_datamodule.util.reporting import name_some

# A split's name may leave out one of these.
SUFFIXES = (".tsv", ".csv", ".json", ".jsonl", ".jsonl.gz", ".parquet", ".tsv.gz", ".csv.gz", ".json.gz")
# A folder that has one of these files stands for that file.
_MANIFESTS_INSIDE = ("metadata.jsonl", "tarred_audio_manifest.json")
# So does a folder with one of these, unless it also holds shards.
TABLES_INSIDE = ("metadata.csv", "metadata.txt", "data.list", "raw.list")
_MOST_ENTRIES_SEARCHED = 5000
_BRACES = re.compile(r"\{(?:(\d{1,6})\.\.(\d{1,6})|([^{}]*,[^{}]*))\}")
_HUB_SHARD = re.compile(r"(?P<split>.+)-\d{5}-of-(?P<count>\d{5})\b.*")
_SHARD_SUFFIXES = (".parquet", ".tar")
# A pattern that ends in one of these matches manifests. Any other matches audio.
_PATTERN_SUFFIXES = (*_SHARD_SUFFIXES, ".json", ".jsonl")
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


def find_split(place: Place, inside: Sequence[str] = ()) -> Found | None:
    """Finds what a local or remote name refers to. `inside` are further files that a folder may stand for.

    `dev` is `dev.tsv` where there is one, since a folder of that name often holds its audio.
    """
    with_suffix = [place.where + suffix for suffix in SUFFIXES]
    in_folder = [os.path.join(place.where, name) for name in (*_MANIFESTS_INSIDE, *inside)]
    if found := place.first_present([*with_suffix, *in_folder, place.where]):
        return found
    folder = place.at(os.path.dirname(place.where))
    if place.name.endswith(_PATTERN_SUFFIXES):
        shards = _matching(folder, place.name)
        return Found(place, list(map(folder.below, shards))) if shards else None
    if place.is_pattern():
        return Found(place)
    if not place.name:
        return None
    return _hub_shards(folder, place.name) or _hub_shards(folder.at(folder.below("data")), place.name)


def _hub_shards(folder: Place, split: str) -> Found | None:
    for suffix in _SHARD_SUFFIXES:
        pattern = f"{glob.escape(split)}-[0-9][0-9][0-9][0-9][0-9]-of-*{suffix}"
        if shards := _matching(folder, pattern):
            _require_every_shard(folder.where, shards)
            # By URL only these shards are read, so a pattern that is easier on the eye can name them.
            if folder.path is None:
                pattern = f"{glob.escape(split)}-*{suffix}"
            return Found(folder.at(folder.below(pattern)), list(map(folder.below, shards)))
    return None


def find_manifest(name: str, root: Path) -> Path:
    path = root / os.path.expanduser(name)
    if found := find_split(LocalPlace(path)):
        return Path(found.place.where)
    if glob.has_magic(name):
        raise ManifestError(f"No file matches {name!r} in {root}. Check data.root. To search subfolders, use **/.")
    raise _not_found(name, root, path)


def _not_found(name: str, root: Path, path: Path) -> ManifestError:
    missing = f"There is no manifest {name!r} in {root}, and no other file or folder of that name."
    if not path.parent.is_dir():
        return ManifestError(f"{missing} The folder {path.parent} does not exist. Check data.root and the path.")
    # The folder may hold millions of clips.
    entries = sorted(itertools.islice(path.parent.glob("[!.]*"), _MOST_ENTRIES_SEARCHED))
    names = [entry.name.removesuffix(suffix) for entry in entries for suffix in SUFFIXES if entry.name.endswith(suffix)]
    hint = suggestion(path.name, names + [entry.name for entry in entries])
    if present := [entry.name for entry in entries if entry.name.endswith(SUFFIXES) or entry.is_dir()]:
        hint += f"{path.parent} has {name_some(present, most=12)}. "
    return ManifestError(f"{missing} {hint}Check data.root and the split's name.")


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
    if path.is_dir():
        return [path / name for name in shards_in(LocalPlace(path), suffix)]
    if path.exists():
        return [path]
    return [path.parent / name for name in _matching(LocalPlace(path.parent), path.name)]


def shards_in(folder: Place, suffix: str) -> list[str]:
    """Raises unless the folder's shards are exactly those of one split."""
    names = _matching(folder, f"*{suffix}")
    hub_splits = {shard["split"] for name in names if (shard := _HUB_SHARD.fullmatch(name))}
    splits = sorted(hub_splits) if len(hub_splits) > 1 else mixed_splits(names)
    if splits:
        example = re.sub(r"[0-9]{3,}.*", f"*{suffix}", splits[0])
        raise ManifestError(
            f"{folder.where} holds several splits: {name_some(splits)}. "
            f"Name the shards of one, as in {Path(folder.where).name}/{example}."
        )
    _require_every_shard(folder.where, names)
    return names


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


def _matching(folder: Place, pattern: str) -> list[str]:
    """If any name that the braces expand to matches, they all must."""
    present = [name for name in folder.names if name.startswith(".") == pattern.startswith(".")]
    found = {}
    for name in expand_braces(pattern):
        # Compiling a pattern is slow, so the names are first narrowed to those that start as it does.
        start = re.split(r"[*?\[]", name, maxsplit=1)[0]
        near = present[bisect.bisect_left(present, start) : bisect.bisect_left(present, start + chr(sys.maxunicode))]
        found[name] = [file for file in near if file == name == start or fnmatch.fnmatchcase(file, name)]
    missing = [name for name, files in found.items() if not files]
    if missing and len(missing) < len(found):
        place = os.path.join(folder.where, pattern)
        raise ManifestError(f"{place} lacks {name_some(missing)}. Copy them there, or narrow the pattern.")
    return [file for files in found.values() for file in files]


def _require_every_shard(folder: str, names: Sequence[str]) -> None:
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
