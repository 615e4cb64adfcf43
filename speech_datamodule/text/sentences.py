"""The text that a tokenizer is trained on, and how often each of its lines is used."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.guessing import missing_text
from speech_datamodule.plan.mixing import Mixing, Stratum, draw_ratios
from speech_datamodule.table.table import Table
from speech_datamodule.text.blocks import map_blocks
from speech_datamodule.text.scanning import places_in_group, text_blocks
from speech_datamodule.text.unicode_steps import case_rules, in_language
from speech_datamodule.util.cache import digest, file_version
from speech_datamodule.util.textfile import reading

# The model's bytes depend on these. With shorter samples, rare words lose pieces that the whole text gives them.
_LEAST_ROWS_TO_SAMPLE = 100_000
_LEAST_CHARACTERS, _CHARACTERS_FOR_PIECE = 4_000_000, 2000


def require_text(table: Table) -> None:
    if not table.has("text"):
        raise missing_text(
            table.manifest, {name: table.value(table.require_column(name), 0) for name in table.headers()}
        )


class Texts(NamedTuple):
    """One source of training text.

    `version` changes whenever the text does. If there are several `languages`, `codes` gives each line's index in
    them. `own_rows` is false for the source side of text pairs, whose rows are already counted by the target side.
    """

    version: Any
    blocks: Callable[[], Iterable[pa.Array]]
    languages: Sequence[str] = ("",)
    codes: np.ndarray | None = None
    own_rows: bool = True

    @classmethod
    def of_table(cls, table: Table) -> "Texts":
        require_text(table)
        codes, languages = table.categories("target_language")
        version = [table.digest("text"), table.digest("target_language")]
        return cls(version, functools.partial(text_blocks, table.columns["text"]), languages, codes)

    @classmethod
    def of_file(cls, path: Path, language: str = "", *, own_rows: bool = True) -> "Texts":
        def blocks() -> Iterator[pa.Array]:
            return map_blocks(path, lambda block: pc.utf8_rtrim(block.lines, "\r\n"))

        with reading(path):
            return cls(file_version(path), blocks, [language], own_rows=own_rows)

    @classmethod
    def of_lines(cls, lines: list[str], language: str = "") -> "Texts":
        return cls(digest(lines), lambda: text_blocks(pa.array(lines, pa.large_string())), [language])


class Sentences:
    """Chooses evenly spread lines, with the languages balanced by `alpha`.

    SentencePiece's own subsampling is not used, because it differs between processes even when seeded.
    """

    def __init__(self, sources: Sequence[Texts], languages: list[str], alpha: float) -> None:
        self._sources, self.languages, self._corpus_rows = sources, languages, 0
        self._codes = {name: code for code, name in enumerate(languages)}
        self._lines, self._characters = np.zeros(len(languages), np.int64), np.zeros(len(languages))
        for source in sources:
            for block, codes in self._coded_blocks(source):
                self._lines += np.bincount(codes, minlength=len(languages))
                self._characters += np.bincount(codes, pc.utf8_length(block).to_numpy(), len(languages))
                self._corpus_rows += len(block) * source.own_rows
        self._balanced = np.zeros_like(self._lines)
        if len(present := np.flatnonzero(self._lines)):
            strata = [Stratum(languages[code], np.zeros(0, np.int64)) for code in present]
            ratios = draw_ratios(strata, np.maximum(self._characters[present], 1.0), Mixing(alpha=alpha))
            # Balancing only repeats lines and never drops them, so the largest language keeps each line once.
            self._balanced[present] = np.rint(self._lines[present] * ratios / min(ratios))

    def count(self, most: int | None) -> int:
        """Returns how many lines are chosen, given a limit of `most`."""
        total = int(self._balanced.sum())
        return min(total, most or total)

    def enough_for(self, vocab_size: int) -> int | None:
        """Returns how many lines give about as good a vocabulary as all of them, or None for a small corpus."""
        if self._corpus_rows < _LEAST_ROWS_TO_SAMPLE:
            return None
        sizes = zip(self._characters.tolist(), self._balanced.tolist(), self._lines.tolist(), strict=True)
        held = sum(int(characters) * balanced // lines for characters, balanced, lines in sizes if lines)
        return -(-max(_LEAST_CHARACTERS, _CHARACTERS_FOR_PIECE * vocab_size) * self.count(None) // max(held, 1))

    def blocks(self) -> Iterator[tuple[pa.Array, str]]:
        """Yields all the lines in blocks, each with the rules for case that hold for it."""
        names, rules = np.unique(list(map(case_rules, self.languages)), return_inverse=True)
        for source in self._sources:
            for block, codes in self._coded_blocks(source):
                if len(names) == 1:
                    yield block, str(names[0])
                    continue
                for number in np.unique(rules[codes]):
                    yield block.filter(rules[codes] == number), str(names[number])

    def chosen(self, most: int | None) -> Iterator[tuple[str, int]]:
        """Yields the lines to train on, each with its number of copies."""
        count, total, counted = self.count(most), self.count(None), np.zeros_like(self._lines)
        shares = np.array([balanced * count // max(total, 1) for balanced in self._balanced.tolist()])
        for source in self._sources:
            for block, codes in self._coded_blocks(source):
                places, taken, lines = places_in_group(codes, counted), shares[codes], self._lines[codes]
                copies = (places + 1) * taken // lines - places * taken // lines
                languages = [self.languages[code] for code in codes[copies > 0].tolist()]
                texts = map(in_language, block.filter(copies > 0).to_pylist(), languages)
                yield from zip(texts, copies[copies > 0].tolist(), strict=True)

    def _coded_blocks(self, source: Texts) -> Iterator[tuple[pa.Array, np.ndarray]]:
        shared, start = np.array([self._codes[name] for name in source.languages]), 0
        for block in filter(len, source.blocks()):
            own = np.zeros(len(block), np.int64) if source.codes is None else source.codes[start : start + len(block)]
            yield block, shared[own]
            start += len(block)
