"""Every character of a corpus, as it is after the normalizer and the pre-tokenizer."""

import re
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.manifests.strings import edges_and_bytes
from speech_datamodule.text.normalizers import TextSteps, steps_of

# Not marks, yet they depend on their neighbours: sigma's case does, and Hangul and Kirat Rai letters compose.
_DEPENDENT_LETTERS = re.compile("[σ\u1160-\u11ff\U00016d63-\U00016d6a]")


class _Characters:
    def __init__(self) -> None:
        self._is_seen = np.zeros(sys.maxunicode + 1, bool)

    def new_in(self, content: bytes) -> list[str]:
        """The characters of this UTF-8 that no earlier call has met."""
        # Taking ASCII out leaves valid UTF-8, and of most text very little.
        rest = content.translate(None, np.flatnonzero(self._is_seen[:128]).astype(np.uint8).tobytes())
        codes = np.frombuffer(rest.decode().encode("utf-32-le"), "<u4")
        new = np.unique(codes[~self._is_seen[codes]])
        self._is_seen[new] = True
        return list(map(chr, new.tolist()))


class Alphabet:
    """`has_unk` says whether the text spells <unk>.

    With only named steps, most characters always become the same thing. So the steps are applied only to the rows
    with a character that may still give something new.
    """

    def __init__(self, steps: TextSteps) -> None:
        self.characters, self.has_unk = set[str](), False
        self._steps, self._written, self._made = steps, _Characters(), _Characters()
        self._are_steps_named = not (steps.char_format or steps.pre_tokenizer) and all(
            isinstance(step, str) for step in steps_of(steps.normalizer)
        )
        # What each character may become, or None where its neighbours decide.
        self._open: dict[str, set[str] | None] = {}

    def add(self, block: pa.Array) -> None:
        if not self._steps.is_empty:
            block = self._rows_that_may_add(block) if self._are_steps_named else block
            block = pa.array(map(self._steps, block.to_pylist()), pa.large_string())
        content = _bytes_of(block)
        self.characters.update(self._made.new_in(content))
        # Bytes are quicker to search than rows, but a match in them may span two rows.
        if not self.has_unk and b"<" in content and b"<unk>" in content:
            self.has_unk = pc.any(pc.match_substring(block, "<unk>")).as_py()

    def _rows_that_may_add(self, block: pa.Array) -> pa.Array:
        self._open |= {character: self._outcome(character) for character in self._written.new_in(_bytes_of(block))}
        self._open = {
            character: made
            for character, made in self._open.items()
            if made is None or not made <= self.characters or ("<" in made and not self.has_unk)
        }
        if not self._open:
            return block[:0]
        listed = "".join(f"\\x{{{ord(character):x}}}" for character in self._open)
        return block.filter(pc.match_substring_regex(block, f"[{listed}]"))

    def _outcome(self, character: str) -> set[str] | None:
        parts = unicodedata.normalize("NFKD", character)
        if unicodedata.category(parts[0]).startswith("M") or _DEPENDENT_LETTERS.match(parts.casefold()):
            return None
        # Between digits, no step drops an apostrophe or a space.
        return set(self._steps(f"0{character}0")[1:-1])


def _bytes_of(block: pa.Array) -> bytes:
    edges, content = edges_and_bytes(block)
    return content[edges[0] : edges[-1]].tobytes()
