"""Splits a rendered conversation as one text, with control tokens only where its template wrote them."""

import bisect
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from speech_datamodule.text.hub import imported
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.text.protocol import any_of
from speech_datamodule.util.errors import RowError

# Unicode keeps these four for a program's internal use. The first breaks up a control token in a message.
_BREAK = "\ufdd0"
CLIP = "\ufdd1"
ANSWER_START = "\ufdd2"
ANSWER_END = "\ufdd3"
# How the name of a stand-in starts. It is plain, so that any normalizer keeps it.
_STAND_IN = "qzj7control"
_OUR_MARKS = re.compile(f"[{_BREAK}-{ANSWER_END}\ud800-\udfff]|{_STAND_IN}")


class ControlTokens:
    """A copy of the tokenizer reads each control token as text, and knows it under another name instead.

    What the template wrote is given that name. So the text is still split whole, with the tokenizer's own rules for
    spaces and merges, and a message has no way to spell a control token.
    """

    def __init__(self, tokenizer: PretrainedTokenizer, tokens: Iterable[str], audio_token: str | None) -> None:
        """`tokens` are those that the template may write. `CLIP` is written for the audio token."""
        written = {*tokens}
        self.pattern = any_of(written)
        self._unfinished = {token[:length] for token in written for length in range(1, len(token))}
        self._longest = max(map(len, written), default=0)
        self._openers = any_of({token[0] for token in written})
        self._unk_id = tokenizer.unk_id
        self._splitter = tokenizer.own_copy()

        ids = {token: self._splitter.token_to_id(token) for token in sorted(written)}
        if audio_token is not None:
            ids[CLIP] = self._splitter.token_to_id(audio_token)
        self._names = {token: f"{_STAND_IN}{number}q" for number, token in enumerate(ids)}
        self._named = any_of(self._names)
        self._add_stand_ins(ids)

        # By the copy's id: the tokenizer's own id, and whether text must not give it.
        self._own_ids = np.arange(tokenizer.vocab_size + len(ids))
        for token, name in self._names.items():
            self._own_ids[self._splitter.token_to_id(name)] = ids[token]
        self._is_reserved = np.zeros(len(self._own_ids), dtype=bool)
        self._is_reserved[[index for token, index in ids.items() if not _is_unknown(token, index, tokenizer)]] = True

    def _add_stand_ins(self, ids: dict[str, int]) -> None:
        tokenizers = imported("tokenizers")
        added = self._splitter.get_added_tokens_decoder()
        stand_ins = []
        unmarked = []
        for token, index in ids.items():
            own = added.get(index)
            rules = {"normalized": False}
            if own is not None:
                rules = {"lstrip": own.lstrip, "rstrip": own.rstrip, "normalized": own.normalized}
                if not own.special:
                    unmarked.append(tokenizers.AddedToken(own.content, special=True, **rules))
            stand_ins.append(tokenizers.AddedToken(self._names[token], **rules))
        self._splitter.add_special_tokens(unmarked)
        self._splitter.add_tokens(stand_ins)
        self._splitter.encode_special_tokens = True
        # Some would take a token's spaces off its offsets.
        self._splitter.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)

    def as_text(self, value: Any) -> Any:
        """Returns a copy of a message's value in which `pattern` finds nothing, even once its texts are joined."""
        if isinstance(value, str):
            if found := _OUR_MARKS.search(value):
                raise RowError(f"its text has {found[0]!a}, which is not allowed in a message. Remove that.")
            return self._openers.sub(self._broken, value)
        if isinstance(value, dict):
            return {self.as_text(name): self.as_text(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self.as_text, value))
        if value is None or isinstance(value, int | float):
            return value
        raise RowError(f"its messages hold a {type(value).__name__}. Use only what JSON can hold.")

    def _broken(self, opener: re.Match[str]) -> str:
        text = opener.string
        start = opener.start()
        if self.pattern.match(text, start) or text[start : start + self._longest].rstrip() in self._unfinished:
            return opener[0] + _BREAK
        return opener[0]

    def encode(self, parts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        """Splits the joined parts, which by turns are not learnt and learnt. Returns the ids and each part's first.

        A token that spans two parts is the learnt one's.
        """
        named = [self._named.sub(self._name_of, part).replace(_BREAK, "") for part in parts]
        text = "".join(named)
        encoding = self._splitter.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, dtype=np.int64)
        offsets = encoding.offsets if len(parts) > 1 else []
        firsts = [0]
        position = 0
        for number, part in enumerate(named[:-1]):
            position += len(part)
            if number % 2:
                firsts.append(bisect.bisect_left(offsets, position, key=operator.itemgetter(0)))
                continue
            first = bisect.bisect_right(offsets, position, key=operator.itemgetter(1))
            # A control token may take in the spaces that follow it.
            if _STAND_IN in text[offsets[first][0] : position]:
                first += 1
            firsts.append(first)
        if self._is_reserved[ids].any():
            ids, firsts = self._respelled(ids, firsts)
        return self._own_ids[ids], firsts

    def _name_of(self, found: re.Match[str]) -> str:
        return self._names[found[0]]

    def _respelled(self, ids: np.ndarray, firsts: list[int]) -> tuple[np.ndarray, list[int]]:
        """Some vocabularies hold control tokens as ordinary pieces too, and any piece may be the audio token."""
        spellings = [self._characters(index) if self._is_reserved[index] else [index] for index in ids.tolist()]
        starts = np.cumsum([0, *map(len, spellings)])
        return np.concatenate(spellings), starts[firsts].tolist()

    def _characters(self, index: int) -> list[int]:
        piece = self._splitter.id_to_token(index)
        found = [self._unk_id if one is None else one for one in map(self._splitter.token_to_id, piece)]
        if self._is_reserved[found].any():
            raise RowError(
                f"its text cannot be written without the token {piece!r}, which is not for text. Remove that text, or "
                "give data.audio_tokens.token a token of its own."
            )
        return found


def _is_unknown(token: str, index: int, tokenizer: PretrainedTokenizer) -> bool:
    """A tokenizer with no unknown token has another of its special ones as `unk_id`."""
    return index == tokenizer.unk_id and "unk" in token.lower()
