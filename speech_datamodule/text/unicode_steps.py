"""The steps that change case and remove punctuation, by Unicode's rules and the text's language."""

import functools
import re
import unicodedata

# The languages to which Unicode's SpecialCasing.txt gives rules of their own for i.
_TURKIC = ("tr", "tur", "turkish", "az", "aze", "azj", "azerbaijani", "azeri")
_LITHUANIAN = ("lt", "lit", "lithuanian")
_ACCENTS = [chr(code) for code in range(0x300, 0x370)]
_ABOVE = "".join(mark for mark in _ACCENTS if unicodedata.combining(mark) == 230)
_NOT_ABOVE = "".join(mark for mark in _ACCENTS if unicodedata.combining(mark) not in (0, 230))
_DOTTED_CAPITAL = re.compile(f"I([{_NOT_ABOVE}]*)\u0307")
_DOTTED_SMALL = re.compile(f"([ijį][{_NOT_ABOVE}]*)\u0307")
_ACCENTED_CAPITAL = re.compile(f"[IJĮ](?=[{_NOT_ABOVE}]*[{_ABOVE}])")
_TURKIC_LOWER = str.maketrans("Iİ", "ıi")
_LITHUANIAN_LOWER = str.maketrans({"Ì": "i\u0307\u0300", "Í": "i\u0307\u0301", "Ĩ": "i\u0307\u0303"})
# For each set of rules, a pattern for the text whose case they may change in their own way.
AFFECTED_TEXT = {"tr": "[Iİi]", "lt": f"[ÌÍĨ{_ABOVE}]"}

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


class _TextInLanguage(str):
    """Text that says which rules for case hold for it, so that this reaches the steps through any tokenizer."""

    rules: str


@functools.cache
def case_rules(language: str | None) -> str:
    """Returns "tr", "lt", or "" for the rules of all other languages."""
    code = re.split("[-_ ]", (language or "").lower())[0]
    if code in _TURKIC:
        return "tr"
    if code in _LITHUANIAN:
        return "lt"
    return ""


def in_language(text: str, language: str | None) -> str:
    """Returns the same text, in a form for which the steps follow that language's rules."""
    rules = case_rules(language)
    if not rules:
        return text
    marked = _TextInLanguage(text)
    marked.rules = rules
    return marked


def rules_of(text: str) -> str:
    return text.rules if isinstance(text, _TextInLanguage) else ""


def turkic_lower(text: str) -> str:
    return _DOTTED_CAPITAL.sub(r"i\1", text).translate(_TURKIC_LOWER).lower()


def turkic_upper(text: str) -> str:
    return text.replace("i", "İ").upper()


def lithuanian_lower(text: str) -> str:
    """A small i or j keeps its dot under an accent."""
    return _ACCENTED_CAPITAL.sub("\\g<0>\u0307", text).translate(_LITHUANIAN_LOWER).lower()


def lithuanian_upper(text: str) -> str:
    return _DOTTED_SMALL.sub(r"\1", text).upper()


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
