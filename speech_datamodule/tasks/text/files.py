"""Finds the files of a text split, by fairseq's names."""

import contextlib
import glob
import re
from pathlib import Path
from typing import NamedTuple

from speech_datamodule.errors import ManifestError, SettingsError


class Side(NamedTuple):
    """One language's file. `path` is raw text, which may be gzipped, or the prefix of a `.bin` and an `.idx`."""

    path: Path
    language: str
    is_binarized: bool


class TextSplit(NamedTuple):
    name: str
    source: Side | None
    target: Side
    alignments: Side | None


def _side(candidates: list[str], language: str) -> Side:
    for candidate in candidates:
        if Path(f"{candidate}.idx").exists() or Path(f"{candidate}.bin").exists():
            return Side(Path(candidate), language, True)
        if Path(candidate).is_file():
            return Side(Path(candidate), language, False)
    for candidate in candidates:
        if (gzipped := Path(f"{candidate}.gz")).is_file():
            return Side(gzipped, language, False)
    raise ManifestError(
        f"There is no {' or '.join(candidates)}, as text, with .gz, or with .bin and .idx. "
        "Check data.root, the split's name and data.pairs."
    )


def find_text_splits(name: str, root: Path, pairs: list[str], *, wants_alignments: bool) -> list[TextSplit]:
    """Returns a split for each of `pairs`.

    With no `pairs`, it returns one for each pair that fairseq binarized, or else the single file of that name.
    """
    prefix = re.sub(r"\.(bin|idx)$", "", str(root / name))
    if not pairs:
        found = (
            re.fullmatch(r"\.([^.]+-[^.]+)\.[^.]+\.idx", path[len(prefix) :])
            for path in glob.glob(f"{glob.escape(prefix)}.*")
        )
        pairs = sorted({match[1] for match in found if match})
    if not pairs:
        return [TextSplit(name, None, _side([prefix, f"{prefix}.txt"], ""), None)]

    splits = []
    for pair in pairs:
        *source, target = _sides(prefix, pair)
        candidates = [f"{prefix}.align.{pair}", f"{prefix}.{pair}.align", f"{prefix}.align"]
        alignments = _side(candidates, "") if wants_alignments and source else None
        splits.append(TextSplit(f"{name}.{pair}", source[0] if source else None, target, alignments))
    return splits


def _sides(prefix: str, pair: str) -> list[Side]:
    """A language may have a hyphen in its name, as in en-zh-CN, so the files decide where a pair divides."""

    def divided_at(hyphen: int) -> list[Side]:
        source = pair[:hyphen]
        target = pair[hyphen + 1 :]
        stems = (f"{prefix}.{pair}", f"{prefix}.{target}-{source}", prefix)
        return [_side([f"{stem}.{language}" for stem in stems], language) for language in (source, target)]

    if "-" not in pair:
        return [_side([f"{prefix}.{pair}"], pair)]
    if pair.count("-") == 1:
        return divided_at(pair.index("-"))
    found = []
    for hyphen in re.finditer("-", pair):
        with contextlib.suppress(ManifestError):
            found.append(divided_at(hyphen.start()))
    if len(found) != 1:
        raise SettingsError(
            f"data.pairs has {pair!r}, and the files {prefix}.* fit {len(found)} of the ways to divide it. Check the "
            "files' names, or use _ inside a code."
        )
    return found[0]


def find_dictionary(sides: list[Side]) -> Path:
    """Returns the dictionary that fairseq-preprocess left beside the binarized text."""
    found = []
    for side in sides:
        candidates = [side.path.parent / f"dict.{side.language}.txt", side.path.parent / "dict.txt"]
        found.append(next(filter(Path.is_file, candidates), None))
        if found[-1] is None:
            raise SettingsError(f"{side.path}.bin has no dictionary beside it. Name it in data.tokenizer.dictionary.")
    paths = list(filter(None, found))
    if len({path.read_bytes() for path in paths}) > 1:
        raise SettingsError(
            f"{' and '.join(map(str, dict.fromkeys(paths)))} differ. Binarize with one joined dictionary."
        )
    return paths[0]
