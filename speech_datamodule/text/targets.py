"""Turns a transcript into the ids that a model is trained to predict."""

import dataclasses
from typing import Literal, NamedTuple

from speech_datamodule.text.pretrained import adds_language
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.text.tokenizer import Tokenizer
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.rng import Draw

TargetKind = Literal["seq2seq", "ctc"]
TagPlace = Literal["auto", "prepend", "append", "none"]


class Target(NamedTuple):
    """A row's ids, how many of them are its prompt if there is one, and the token that its decoder starts from."""

    ids: list[int]
    prompt_length: int | None
    start: int | None


@dataclasses.dataclass(frozen=True)
class Targets:
    tokenizer: TokenizerLike
    kind: TargetKind
    tag: TagPlace
    sampling: float | None = None

    def encode(self, text: str, language: str | None, draw: Draw | None = None) -> list[int]:
        tokenizer = self.tokenizer
        text = in_language(text, language)
        language = None if self.kind == "ctc" or self.tag == "none" else language
        end = [] if self.kind == "ctc" else [tokenizer.eos_id]
        if language and adds_language(tokenizer):
            return tokenizer.with_language(tokenizer.encode(text) + end, language)
        if not isinstance(tokenizer, Tokenizer):
            return [*(tokenizer.encode(text, language=language) if language else tokenizer.encode(text)), *end]
        if draw and self.sampling is not None:
            ids = tokenizer.sample(text, draw.generator("subwords"), self.sampling) + end
        else:
            ids = tokenizer.encode(text) + end
        if not language:
            return ids
        if self.tag == "append":
            return [tokenizer.bos_id, *ids, tokenizer.tag_id(language)]
        if self.tag == "auto" and language not in tokenizer._tags:
            return [tokenizer.unk_id, *ids] if tokenizer._tags else ids
        return [tokenizer.tag_id(language), *ids]

    def decoder_start(self, target: list[int]) -> int | None:
        if self.kind == "ctc":
            return None
        if self.tag == "append" or (adds_language(self.tokenizer) and self.tokenizer.is_language_last):
            return target[-1]
        return self.tokenizer.decoder_start_id
