"""Measures how well a tokenizer covers some text."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping

from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.util.reporting import format_table, name_some


@dataclasses.dataclass(frozen=True)
class Coverage:
    """`lost` counts the words that do not survive encoding and decoding.

    If only part of a split was measured, `sample` says in words which part.
    """

    words: int
    tokens: int
    unknown: int
    lost: Counter[str]
    sample: str | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def unknown_rate(self) -> float:
        return self.unknown / (self.tokens or 1)

    @property
    def tokens_per_word(self) -> float:
        return self.tokens / (self.words or 1)


def measure_coverage(tokenizer: TokenizerLike, texts: Iterable[str]) -> Coverage:
    words, tokens, unknown, lost = 0, 0, 0, Counter[str]()
    normalize = getattr(tokenizer, "normalize", str)
    for text in texts:
        ids, expected = list(tokenizer.encode(text)), normalize(text).split()
        words, tokens, unknown = words + len(expected), tokens + len(ids), unknown + ids.count(tokenizer.unk_id)
        if (decoded := tokenizer.decode(ids).split()) != expected:
            lost.update(Counter(expected) - Counter(decoded))
    return Coverage(words, tokens, unknown, lost)


def coverage_table(coverages: Mapping[str, Coverage]) -> str:
    rows = [
        [name, c.words, f"{c.tokens_per_word:.2f}", f"{c.unknown_rate:.2%}", c.lost.total()]
        for name, c in coverages.items()
    ]
    lost = [
        f"Lost in {name}: {name_some(word for word, _ in c.lost.most_common())}"
        for name, c in coverages.items()
        if c.lost
    ]
    samples = [f"The figures for {name} are from a sample: {c.sample}." for name, c in coverages.items() if c.sample]
    table = format_table(["coverage", "words", "tokens per word", "unknown", "words lost"], rows)
    return "\n".join([table, *samples, *lost])
