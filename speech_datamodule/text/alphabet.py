"""Collects every character that a corpus has after the normalizer and the pre-tokenizer."""

import re
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.manifests.strings import edges_and_bytes
from speech_datamodule.text.normalizers import TextSteps, steps_of
from speech_datamodule.text.unicode_steps import in_language

# These are not combining marks, but they too depend on their neighbours: the lower case of sigma depends on its place
# in the word, and Hangul and Kirat Rai letters compose.
_DEPENDENT_LETTERS = re.compile("[σ\u1160-\u11ff\U00016d63-\U00016d6a]")


class _Characters:
    def __init__(self) -> None:
        self._is_seen = np.zeros(sys.maxunicode + 1, bool)

    def new_in(self, content: bytes) -> list[str]:
        """Returns the characters in this UTF-8 text that no earlier call has seen."""
        # Removing known ASCII bytes leaves valid UTF-8, and for most text leaves very little to decode.
        rest = content.translate(None, np.flatnonzero(self._is_seen[:128]).astype(np.uint8).tobytes())
        codes = np.frombuffer(rest.decode().encode("utf-32-le"), "<u4")
        new = np.unique(codes[~self._is_seen[codes]])
        self._is_seen[new] = True
        return list(map(chr, new.tolist()))


class Alphabet:
    """Collects the `characters` of a text, a block at a time. `has_unk` says whether the text contains <unk>.

    If every step is a named one, most characters always become the same thing. The steps are then applied only to
    the rows that have a character which may still produce something new.
    """

    def __init__(self, steps: TextSteps, language: str | None = None) -> None:
        self._language = language
        self.characters, self.has_unk = set[str](), False
        self._steps, self._written, self._made = steps, _Characters(), _Characters()
        self._are_steps_named = not (steps.char_format or steps.pre_tokenizer) and all(
            isinstance(step, str) for step in steps_of(steps.normalizer)
        )
        # What each character that may still add something becomes, or None if that depends on its neighbours.
        self._pending: dict[str, set[str] | None] = {}

    def add(self, block: pa.Array) -> None:
        if not self._steps.is_empty:
            block = self._rows_that_may_add(block) if self._are_steps_named else block
            block = pa.array(map(self._applied, block.to_pylist()), pa.large_string())
        content = _bytes_of(block)
        self.characters.update(self._made.new_in(content))
        # Bytes are quicker to search than rows, but a match in them may span two rows.
        if not self.has_unk and b"<" in content and b"<unk>" in content:
            self.has_unk = pc.any(pc.match_substring(block, "<unk>")).as_py()

    def _rows_that_may_add(self, block: pa.Array) -> pa.Array:
        self._pending |= {character: self._becomes(character) for character in self._written.new_in(_bytes_of(block))}
        self._pending = {
            character: made
            for character, made in self._pending.items()
            if made is None or not made <= self.characters or ("<" in made and not self.has_unk)
        }
        if not self._pending:
            return block[:0]
        listed = "".join(f"\\x{{{ord(character):x}}}" for character in self._pending)
        return block.filter(pc.match_substring_regex(block, f"[{listed}]"))

    def _becomes(self, character: str) -> set[str] | None:
        parts = unicodedata.normalize("NFKD", character)
        if unicodedata.category(parts[0]).startswith("M") or _DEPENDENT_LETTERS.match(parts.casefold()):
            return None
        # Between digits, no step drops an apostrophe or a space. Between letters, some punctuation stays.
        letter = "א" if character == "״" else "l"
        return set(self._applied(f"0{character}0")[1:-1] + self._applied(f"{letter}{character}{letter}")[1:-1])

    def _applied(self, text: str) -> str:
        return self._steps(in_language(text, self._language))


def _bytes_of(block: pa.Array) -> bytes:
    edges, content = edges_and_bytes(block)
    return content[edges[0] : edges[-1]].tobytes()
