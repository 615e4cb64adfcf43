"""Finds the files of a split of text, and presents them as a table with a row for each line."""

import contextlib
import glob
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.storage.indexed import IndexedSequences
from speech_datamodule.table.facts import Facts
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, file_version
from speech_datamodule.util.errors import ManifestError, SettingsError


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


class TextTable(Table):
    """`sides` has `target`, and may have `source` and `alignments`. `origins` are the user's files, for messages."""

    def __init__(
        self,
        name: str,
        sides: dict[str, IndexedSequences],
        origins: dict[str, Path],
        languages: dict[str, str],
        cache: Cache,
    ) -> None:
        self.name, self.manifest, self.sides, self.origins = name, origins["target"], sides, origins
        self.key = name
        self._languages, self._cache, self._length = languages, cache, len(sides["target"])
        self.columns, self.facts = {}, Facts()
        if len(set(map(len, sides.values()))) > 1:
            counts = " and ".join(f"{origins[side]} has {len(sequences)}" for side, sequences in sides.items())
            raise ManifestError(f"The numbers of lines differ: {counts}. Give each side one line for every pair.")
        if self._length == 0:
            raise ManifestError(f"{self.manifest} is empty. Add lines, or leave it out.")

    def __reduce__(self) -> tuple[Any, ...]:
        return TextTable, (self.name, self.sides, self.origins, self._languages, self._cache)

    def value(self, column: str, index: int) -> Any:
        return f"{self.name}:{index + 1}" if column == "id" else self._languages.get(column)

    def texts(self, column: str, indices: np.ndarray) -> Sequence[str]:
        return [self.value(column, index) or "" for index in indices.tolist()]

    def has(self, column: str) -> bool:
        return bool(self.value(column, 0))

    def categories(self, column: str) -> tuple[np.ndarray, list[str]]:
        return np.broadcast_to(np.int32(0), len(self)), [self._languages.get(column, "")]

    def content_digests(self) -> dict[str, str | None]:
        def checksum(sequences: IndexedSequences) -> str:
            return self._cache.value(
                "checksum", file_version(sequences.data), lambda: f"{zlib.crc32(sequences.content()):08x}"
            )

        return {side: checksum(sequences) for side, sequences in self.sides.items()}

    def describe(self, index: int) -> str:
        return f"{self.name}, line {index + 1}"
