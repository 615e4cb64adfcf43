"""Turns a block of lines into ids. The lines may be words, raw text, ids or alignments."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.text.blocks import Block, Splitter
from speech_datamodule.text.dictionary import Dictionary, count_words
from speech_datamodule.text.protocol import TokenizerLike, text_steps
from speech_datamodule.text.tokenizer import Tokenizer
from speech_datamodule.text.unicode_steps import in_language


class Encoded(NamedTuple):
    """The ids of some lines end to end, each line's number of ids, and the words that became <unk>."""

    ids: np.ndarray
    lengths: np.ndarray
    replaced: Counter[str]

    @classmethod
    def of(cls, sequences: list[list[int]], replaced: Counter[str] | None = None) -> "Encoded":
        ids = np.fromiter(itertools.chain.from_iterable(sequences), dtype=np.int64)
        return cls(ids, np.array([len(sequence) for sequence in sequences], dtype=np.int64), replaced or Counter())

    def line_of(self, place: int) -> int:
        return int(np.searchsorted(np.cumsum(self.lengths), place, side="right"))

    def ctc_steps(self) -> np.ndarray:
        """Returns the outputs that CTC needs for each line: one for each token, and a blank between repeats."""
        ends, repeats = np.cumsum(self.lengths), np.flatnonzero(self.ids[1:] == self.ids[:-1])
        lines = np.searchsorted(ends, repeats, side="right")
        return self.lengths + np.bincount(lines[repeats + 1 < ends[lines]], minlength=len(ends))

    def reversed(self) -> "Encoded":
        ends = np.cumsum(self.lengths)
        return self._replace(
            ids=self.ids[np.repeat(2 * ends - self.lengths - 1, self.lengths) - np.arange(len(self.ids))]
        )

    def ended_with(self, token: int) -> "Encoded":
        return self._replace(ids=np.insert(self.ids, np.cumsum(self.lengths), token), lengths=self.lengths + 1)


class WordEncoder:
    def __init__(self, dictionary: Dictionary, split: Splitter | None) -> None:
        symbols = list(dict.fromkeys(dictionary.symbols))
        self._symbols, self._split = pa.array(symbols, pa.large_string()), split
        self._ids = np.array([*map(dictionary.index, symbols), dictionary.unk_id])

    def __call__(self, block: Block) -> Encoded:
        words, lengths = block.words(self._split)
        places = pc.index_in(words, self._symbols)
        replaced = count_words(words.filter(places.is_null())) if places.null_count else Counter()
        return Encoded(self._ids[places.fill_null(-1).to_numpy()], lengths, replaced)


def encode_texts(tokenizer: TokenizerLike, texts: list[str]) -> Encoded:
    """Gives the same ids as calling `encode` on each text, but faster for a plain SentencePiece model."""
    # A user's subclass may override `encode`.
    if not texts or type(tokenizer) is not Tokenizer or tokenizer._dictionary is not None:
        return Encoded.of([list(tokenizer.encode(text)) for text in texts])
    steps = text_steps(tokenizer)
    # One thread, since the caller's workers already use every core.
    rows = tokenizer._processor.encode(
        texts if steps.is_empty else list(map(steps, texts)), return_type="numpy", num_threads=1
    )
    ids = np.concatenate(rows, dtype=np.int64)
    for marker in tokenizer._spelt_markers:
        ids[ids == marker] = tokenizer.unk_id
    return Encoded(ids, np.fromiter(map(len, rows), np.int64, len(rows)), Counter())


def whole_words(tokenizer: TokenizerLike) -> pa.Array | None:
    """Returns the words that a tokenizer knows, if all it does is to look words up."""
    if type(tokenizer) is not Tokenizer or tokenizer._processor is not None or not text_steps(tokenizer).is_empty:
        return None
    words = [word for word in tokenizer.pieces if tokenizer.unk_id not in tokenizer.encode(word)]
    return pa.array(words, pa.large_string())


def encode_splits(tokenizer: Tokenizer, text: str) -> Encoded:
    """Gives every split of one text that `Tokenizer.sample` can choose."""
    return Encoded.of(list(map(tokenizer._renumbered, tokenizer._likeliest_splits(text))))


@dataclasses.dataclass(frozen=True)
class TextEncoder:
    tokenizer: TokenizerLike
    language: str | None = None

    def __call__(self, block: Block) -> Encoded:
        tokenizer = self.tokenizer
        texts = [in_language(text, self.language) for text in block.texts()]
        encoded = encode_texts(tokenizer, texts)
        if isinstance(tokenizer, Tokenizer):
            ends, unknown = np.cumsum(encoded.lengths), tokenizer.unk_id
            for line in np.unique(np.searchsorted(ends, np.flatnonzero(encoded.ids == unknown), side="right")):
                ids = encoded.ids[ends[line] - encoded.lengths[line] : ends[line]].tolist()
                pieces = zip(tokenizer.split(texts[line]), ids, strict=True)
                encoded.replaced.update(piece for piece, token in pieces if token == unknown and piece != "<unk>")
        return encoded


def encode_ids(block: Block) -> Encoded:
    words, lengths = block.words()
    _require(block, words, lengths, r"^\d{1,18}$", "a whole number of up to 18 digits")
    return Encoded(words.cast(pa.int64()).to_numpy(), lengths, Counter())


def encode_alignments(block: Block, parse: Callable[[str], Iterable[int]] | None) -> Encoded:
    if parse:
        return Encoded.of([list(map(int, parse(text))) for text in block.texts()])
    words, lengths = block.words()
    _require(block, words, lengths, r"^\d{1,18}-\d{1,18}$", "a pair of positions such as 0-1")
    return Encoded(pc.split_pattern(words, "-").flatten().cast(pa.int64()).to_numpy(), 2 * lengths, Counter())


def _require(block: Block, words: pa.Array, lengths: np.ndarray, pattern: str, wanted: str) -> None:
    place = pc.index(pc.match_substring_regex(words, pattern), False).as_py()
    if place >= 0:
        line = Encoded(lengths, lengths, Counter()).line_of(place)
        raise block.error(line, f"{words[place].as_py()[:40]!r} is not {wanted}. Fix the line, or set another kind.")
