"""The interface that a DataModule needs from a tokenizer."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from speech_datamodule.text.normalizers import TextSteps
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.errors import DataError

_IDS = ("vocab_size", "pad_id", "bos_id", "eos_id", "unk_id", "blank_id", "decoder_start_id")
_TRIAL_TEXTS = ("The quick brown fox, 0123456789.", "THE QUICK BROWN FOX", "Où été, größe, señor, да, 語")


class TokenizerLike(Protocol):
    @property
    def vocab_size(self) -> int: ...
    @property
    def pad_id(self) -> int: ...
    @property
    def bos_id(self) -> int: ...
    @property
    def eos_id(self) -> int: ...
    @property
    def unk_id(self) -> int: ...
    @property
    def blank_id(self) -> int: ...
    @property
    def decoder_start_id(self) -> int: ...

    def encode(self, text: str, language: str | None = None) -> Sequence[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class OwnTokenizer(ABC):
    """The further methods of our SentencePiece and pretrained tokenizers, which a checkpoint saves in full."""

    _steps: TextSteps

    def normalize(self, text: str, language: str | None = None) -> str:
        """Returns the text after the normalizer, which is what decoding its ids should give back.

        Args:
            text: The text as it is written in the corpus.
            language: The text's language, which decides the case of i in Turkish, Azerbaijani and Lithuanian.
        """
        return self._steps.normalize(in_language(text, language))

    @abstractmethod
    def encode_as_written(self, text: str) -> list[int]:
        """Encodes without the normalizer and the pre-tokenizer."""

    @abstractmethod
    def control_ids(self) -> dict[str, int]:
        """Returns the id of each control token that a prompt may name."""

    def other_names(self) -> dict[str, str]:
        """Returns the control token that each other spelling stands for, such as <|en|> for <|English|>."""
        return {}

    def encode_prompt(self, parts: Sequence[tuple[str, bool]]) -> list[int]:
        """Each part is a text, and whether it is a control token."""
        ids: list[int] = []
        for text, is_token in parts:
            if is_token:
                ids.append(self.control_ids()[text])
            elif text:
                ids += self.encode_as_written(text)
        return ids

    @abstractmethod
    def to_state(self) -> dict[str, Any]:
        """Returns the whole tokenizer as plain values."""


def text_steps(tokenizer: OwnTokenizer) -> TextSteps:
    """Returns the steps that the tokenizer applies to text before splitting it."""
    return tokenizer._steps


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of the tokens, as its one group, or nothing if there are none."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def checked_ids(ids: Iterable[int], vocab_size: int) -> list[int]:
    listed = ids.tolist() if hasattr(ids, "tolist") else list(map(int, ids))
    if strays := [token for token in listed if not 0 <= token < vocab_size]:
        raise DataError(
            f"Cannot decode the id {strays[0]}: ids run from 0 to {vocab_size - 1}. Cut each row at its length first."
        )
    return listed


def missing_members(candidate: object) -> list[str]:
    return [name for name in ("encode", "decode", *_IDS) if not hasattr(candidate, name)]


def fingerprint(tokenizer: TokenizerLike) -> str:
    """Identifies a tokenizer by how it encodes and decodes some samples, since a user's own cannot be saved."""

    def outcome(call: str, argument: object) -> object:
        try:
            result = getattr(tokenizer, call)(argument)
        except Exception:  # A small vocabulary may refuse a sample, which also helps to identify it.
            return None
        return result if isinstance(result, str) else [int(token) for token in result]

    ids = [str(getattr(tokenizer, name)) for name in _IDS]
    spread = range(0, tokenizer.vocab_size, max(1, tokenizer.vocab_size // 512))
    behaviour = [outcome("encode", text) for text in _TRIAL_TEXTS] + [outcome("decode", [token]) for token in spread]
    return hashlib.sha256(repr([ids, behaviour]).encode()).hexdigest()[:24]
