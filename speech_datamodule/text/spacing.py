"""Joins pieces of a transcript, in scripts with spaces between words and in those without."""

import re
from collections.abc import Iterable

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, with their punctuation.
UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff"
)
_IS_UNSPACED = re.compile(f"[{UNSPACED}]")


def needs_space_before(text: str) -> bool:
    return not _IS_UNSPACED.match(text)


def joined_texts(texts: Iterable[str]) -> str:
    parts: list[str] = []
    for text in filter(None, map(str.strip, texts)):
        if parts and (needs_space_before(text) or needs_space_before(parts[-1][-1])):
            parts.append(" ")
        parts.append(text)
    return "".join(parts)
