"""The steps that change case and remove punctuation, by Unicode's rules and the text's language."""

import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

# Unicode gives Turkish and Azerbaijani their own rules for i.
_TURKIC = ("tr", "tur", "turkish", "az", "aze", "azj", "azerbaijani", "azeri")
_TURKIC_LOWER = str.maketrans("Iİ", "ıi")

# The ASCII apostrophe, the Hebrew geresh, and the Armenian apostrophe.
_APOSTROPHES = "'׳՚"
# The typographic and the full-width one. Both become the ASCII one.
_OTHER_APOSTROPHES = "’＇"
_LETTER = r"[^\W\d_]"
_LATIN = r"[A-Za-z\u00c0-\u024f]"
# Punctuation that is part of a word where it stands between letters: Catalan's l·l, the ‘ of Uzbek and Hawaiian, and
# the gershayim of Hebrew acronyms. Chinese puts the middle dot between names.
_JOINER = re.compile(rf"((?<={_LATIN})[·‧‘](?={_LATIN})|(?<={_LETTER})״(?={_LETTER}))")
# Armenian writes its marks of stress, exclamation, question and abbreviation inside a word.
_ARMENIAN_MARKS = "՛՜՞՟"
# From an opening single quote to the mark that closes it, past any apostrophe that a letter follows.
_QUOTATION = re.compile(r"(?<!\w)[‘‚]((?:[^‘‚’]|(?<=\w)‘|’(?=\w))*)’(?!\w)")
_NEEDS_CONTEXT = re.compile("[·‧‘‚״]")


class _TurkicText(str):
    """Text that says which language it is in, so that this reaches the steps through any tokenizer."""


@functools.cache
def is_turkic(language: str | None) -> bool:
    return re.split("[-_ ]", (language or "").lower())[0] in _TURKIC


def in_language(text: str, language: str | None) -> str:
    """Returns the same text, in a form for which the steps follow that language's rules."""
    return _TurkicText(text) if is_turkic(language) else text


def in_languages(texts: list[str], codes: np.ndarray, languages: Sequence[str]) -> list[str]:
    """Applies `in_language` to each text. `codes` gives each one's place among the languages."""
    if not any(is_turkic(languages[code]) for code in np.unique(codes).tolist()):
        return texts
    return [in_language(text, languages[code]) for text, code in zip(texts, codes.tolist(), strict=True)]


def is_in_turkic(text: str) -> bool:
    return isinstance(text, _TurkicText)


def turkic_lower(text: str) -> str:
    return text.replace("I\u0307", "i").translate(_TURKIC_LOWER).lower()


def turkic_upper(text: str) -> str:
    return text.replace("i", "İ").upper()


class _PunctuationToSpace(dict[int, str]):
    """A table for `str.translate` that looks each further character up the first time it is seen."""

    def __missing__(self, code: int) -> str:
        is_punctuation = unicodedata.category(chr(code)).startswith("P")
        self[code] = " " if is_punctuation else chr(code)
        return self[code]


_PUNCTUATION = _PunctuationToSpace(
    {ord(mark): mark for mark in _APOSTROPHES}
    | {ord(mark): "'" for mark in _OTHER_APOSTROPHES}
    | {ord(mark): "" for mark in _ARMENIAN_MARKS}
)
_FIRST_PUNCTUATION = _PunctuationToSpace({ord(mark): mark for mark in _APOSTROPHES + _OTHER_APOSTROPHES})


def remove_punctuation(text: str) -> str:
    """Goes by Unicode category, so vowel signs and accents stay."""
    if not _NEEDS_CONTEXT.search(text):
        return _words_of(text.translate(_PUNCTUATION))
    # Every second part is a joiner.
    parts = _JOINER.split(_QUOTATION.sub(r" \1 ", text))
    parts[::2] = [part.translate(_PUNCTUATION) for part in parts[::2]]
    return _words_of("".join(parts))


def remove_punctuation_by_first_rules(text: str) -> str:
    """For a stored tokenizer whose steps have version 1. Its model has learnt the words as they were split then."""
    return _words_of(text.translate(_FIRST_PUNCTUATION))


def _words_of(text: str) -> str:
    """A word made only of apostrophes is removed."""
    return " ".join(word for word in text.split() if word.strip(_APOSTROPHES + _OTHER_APOSTROPHES))
