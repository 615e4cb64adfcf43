"""Reads Praat's TextGrids.

The long and the short form hold the same values in the same order, and whatever stands between them is a comment.
praatio is not used: it drops the sign of a negative time, and the last interval of a short file with no final line end,
and it takes a file that was cut short for a whole one.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from speech_datamodule.formats.annotations.columns import Entry, error_at, from_entries
from speech_datamodule.table.blocks import Part
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.textfile import not_utf8, open_bytes

EVERY_TIER = "*"

_SKIPPED = r'(?:[\s=:]|![^\n]*|\[[^\]\n]*\]|[A-Za-z][^\s="\[]*)*'
_VALUE = re.compile(_SKIPPED + r'("[^"]*(?:""[^"]*)*"|[^\s!]+|\Z)')
_ALIGNER_TIER = re.compile(r"(?:(.+) - )?(words|phones|utterances)")


class _Tier(NamedTuple):
    name: str
    entries: list[Entry]


class _Values:
    """Gives a file's texts, numbers and flags one by one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line = 1
        self._content = _content(path)
        self._found = _VALUE.finditer(self._content)
        self._place = 0

    def take(self) -> str:
        """It is "" at the end of the file."""
        found = next(self._found, None)
        if found is None:
            return ""
        self.line += self._content.count("\n", self._place, found.start(1))
        self._place = found.start(1)
        return found[1]

    def text(self) -> str:
        value = self.take()
        if len(value) < 2 or value[0] != '"' or value[-1] != '"':
            raise self.error(value, "a text in double quotes")
        return value[1:-1].replace('""', '"')

    def number(self) -> float:
        value = self.take()
        try:
            return float(value)
        except ValueError:
            raise self.error(value, "a number such as 12.5") from None

    def count(self) -> int:
        value = self.take()
        if not value.isdecimal():
            raise self.error(value, "a count")
        return int(value)

    def error(self, value: str, wanted: str) -> ManifestError:
        if not value:
            return error_at(self.path, self.line, f"the file stops where {wanted} should be. Copy or save it again.")
        return error_at(
            self.path,
            self.line,
            f"{value[:60]!r} stands where {wanted} should be. Check the counts and the quotes before it, "
            "or save the TextGrid from Praat as a text file.",
        )


def read_textgrid(path: Path, names: Sequence[str]) -> Iterator[Part]:
    tiers = _interval_tiers(_Values(path))
    if names:
        speakers = _named_speakers(path, tiers, names)
    else:
        speakers = _evident_speakers(path, tiers)
    entries = [
        entry._replace(speaker=speakers[tier.name]) for tier in tiers if tier.name in speakers for entry in tier.entries
    ]
    yield from_entries(path, entries)


def _content(path: Path) -> str:
    with open_bytes(path) as file:
        content = file.read()
    # Praat saves a file as UTF-16 once it has a letter beyond ASCII.
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE)) else "utf-8-sig"
    if content.startswith(b"ooBinaryFile"):
        raise ManifestError(f"{path} is in Praat's binary form. Open it in Praat, and save it as a text file.")
    try:
        return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise not_utf8(path, content.count(b"\n", 0, error.start) + 1) from None


def _interval_tiers(values: _Values) -> list[_Tier]:
    for wanted in ('"ooTextFile"', '"TextGrid"'):
        value = values.take()
        if value.replace(" short", "") != wanted:
            raise values.error(value, wanted)
    values.number()
    values.number()
    flag = values.take()
    if flag not in ("<exists>", "<absent>"):
        raise values.error(flag, "<exists>")
    tiers = []
    for _ in range(values.count() if flag == "<exists>" else 0):
        kind = values.text()
        if kind not in ("IntervalTier", "TextTier"):
            raise values.error(kind, '"IntervalTier" or "TextTier"')
        name = values.text().strip()
        values.number()
        values.number()
        if kind == "IntervalTier":
            tiers.append(_Tier(name, _intervals(values)))
            continue
        for _ in range(values.count()):
            values.number()
            values.text()
    extra = values.take()
    if extra:
        raise values.error(extra, "the end of the file")
    return tiers


def _intervals(values: _Values) -> list[Entry]:
    entries = []
    for _ in range(values.count()):
        start = values.number()
        line = values.line
        end = values.number()
        text = " ".join(values.text().split())
        if text:
            entries.append(Entry(line, start, end, "", text))
    return entries


def _named_speakers(path: Path, tiers: list[_Tier], names: Sequence[str]) -> dict[str, str]:
    """Returns the speaker of each tier that is read. It is the same whichever of the named tiers a file has."""
    present = [tier.name for tier in tiers]
    if EVERY_TIER in names:
        return {name: name for name in present}
    if not set(names) & set(present):
        raise ManifestError(
            f"{path} has no interval tier named {name_some(names)}. It has {name_some(present, most=20) or 'none'}. "
            "Name one of those in `tiers`, or rename the tier in the file."
        )
    if len(set(names)) == 1:
        return {names[0]: ""}
    return {name: name for name in names}


def _evident_speakers(path: Path, tiers: list[_Tier]) -> dict[str, str]:
    present = [tier.name for tier in tiers]
    if len(present) < 2:
        return dict.fromkeys(present, "")
    # Montreal Forced Aligner has a tier for each level of each speaker.
    levels = [found for found in map(_ALIGNER_TIER.fullmatch, present) if found]
    words = {found[0]: found[1] or "" for found in levels if found[2] == "words"}
    is_aligned = len(levels) == len(present) == len(set(present))
    if is_aligned and {found[1] or "" for found in levels} == set(words.values()):
        return words
    raise ManifestError(
        f"{path} has the interval tiers {name_some(present, most=20)}, which may be speakers or levels of one speech. "
        'Name those to read, as in Source(segments={"path": ..., "tiers": [...]}). '
        f'With several, each name is a speaker, and ["{EVERY_TIER}"] reads them all.'
    )
