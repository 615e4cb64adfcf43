"""Joins pieces of a transcript, in scripts with spaces between words and in those without."""

import re
from collections.abc import Iterable

# Thai and Lao put a space between sentences, so they are not among these.
_UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]")


def needs_space_before(text: str) -> bool:
    """False for text that starts in Chinese or Japanese."""
    return not _UNSPACED.match(text)


def joined_texts(texts: Iterable[str]) -> str:
    whole = ""
    for text in filter(None, map(str.strip, texts)):
        if whole and (needs_space_before(text) or needs_space_before(whole[-1])):
            whole += " "
        whole += text
    return whole
