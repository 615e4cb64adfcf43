"""Finds the rows whose text a tokenizer cannot spell."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.reader import Reader
from speech_datamodule.pipeline.counting import counted
from speech_datamodule.pipeline.tokenizing import TokenizerSource
from speech_datamodule.storage.indexed import IndexedSequences
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.text.blocks import file_lines
from speech_datamodule.text.encoders import encode_texts, whole_words
from speech_datamodule.text.normalizers import StepName
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.text.scanning import group_sizes, row_texts, texts_at
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.cache import despite_deletion
from speech_datamodule.util.reporting import name_some

MOST_SHARE_OF_ROWS = 0.01
_EXAMPLE_ROWS = 20
# The steps of data.tokenizer.normalizer that an error may suggest, once they have been tried.
_REMEDIES: Sequence[list[StepName]] = (
    ["upper"],
    ["lower"],
    ["remove_punctuation"],
    ["remove_punctuation", "upper"],
    ["remove_punctuation", "lower"],
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnknownRows:
    """The `rows` of a table that have an unknown token, in order. `texts` yields the text of some of them."""

    table: Table
    origin: Path | str
    tokenizer: TokenizerLike
    rows: np.ndarray
    texts: Callable[[np.ndarray], Iterable[str]]
    # A checkpoint's tokenizer keeps its own normalizer.
    is_restored: bool

    def findings(self) -> Iterator[tuple[bool, str]]:
        """Yields for each language that has such rows whether they are too many, and a description."""
        if not len(self.rows):
            return
        codes, languages = self.table.categories("target_language")
        totals = group_sizes(codes, len(languages))
        for code in np.unique(codes[self.rows]).tolist():
            rows = self.rows[codes[self.rows] == code]
            share = len(rows) / totals[code]
            language = f" in {languages[code]}" if len(languages) > 1 else ""
            yield (
                # One odd row says little, however small the corpus.
                len(rows) > 1 and share > MOST_SHARE_OF_ROWS,
                f"The tokenizer cannot spell the text of {self.origin}: {len(rows):,} of {totals[code]:,} rows"
                f"{language} ({share:.1%}) have unknown tokens. The first is {self.table.describe(int(rows[0]))}. "
                f"{self._causes(list(self.texts(rows[:_EXAMPLE_ROWS])), languages[code])}",
            )

    def _causes(self, texts: list[str], language: str) -> str:
        def is_unknown(text: str) -> bool:
            ids = list(self.tokenizer.encode(in_language(text, language)))
            return ids.count(self.tokenizer.unk_id) > _written_unknowns(text)

        words = list(filter(is_unknown, dict.fromkeys(" ".join(texts).split())))
        characters = list(filter(is_unknown, dict.fromkeys("".join(words))))
        causes = f"It lacks {name_some(characters or words or texts)}."
        if characters:
            causes = f"It lacks {name_some(characters)}, as in {name_some(words)}."
        if self.is_restored:
            return f"{causes} The tokenizer is the checkpoint's. Correct the text, or start a run with a new tokenizer."
        for names in _REMEDIES:
            steps = TokenizerOptions(normalizer=names).steps
            if not any(is_unknown(steps.normalize(in_language(text, language))) for text in texts):
                return f"{causes} Adding [{','.join(names)}] to the tokenizer's normalizer mends the first rows."
        return f"{causes} Correct the text, or replace those in the tokenizer's normalizer."


def is_counted(
    reader: Reader, table: Table, source: TokenizerSource, tokenizer: Callable[[], TokenizerLike], is_training: bool
) -> bool:
    """Whether to look for unknown tokens. A tokenizer that was trained on the text has all that the user wanted."""
    is_trained = isinstance(source, TokenizerOptions) and source.trains
    is_wanted = not is_trained or reader.config.filter.unknown_tokens == "drop"
    if not is_wanted and not reader.assets.are_restored:
        return False
    # from_checkpoint may bring a pretrained tokenizer that its settings do not name.
    made = tokenizer()
    if isinstance(made, PretrainedTokenizer):
        # One of bytes has no unknown token, and its end token stands in.
        return made.unk_id != made.eos_id
    if is_wanted or not is_training:
        return is_wanted
    return table.name in reader.stages.once(("new texts",), lambda: _new_texts(reader))


def _new_texts(reader: Reader) -> set[str]:
    """Returns the names of the training tables whose text the checkpoint's run did not have."""

    def text_of(digests: Mapping[str, str | None]) -> list[str | None]:
        return [digests.get(name) for name in ("text", "source", "target")]

    saved = reader.assets.restored_training or {"data": []}
    known = [text_of(table["columns"]) for table in saved["data"]]
    return {table.name for table in reader.tables("train") if text_of(table.content_digests()) not in known}


def in_table(table: Table, tokenizer: TokenizerLike, identity: list[str] | None, reader: Reader) -> UnknownRows:
    """`identity` stands for the tokenizer in the cache. With None, nothing is cached."""
    find = functools.partial(_find_in_rows, tokenizer, whole_words(tokenizer))
    key = None if identity is None else ["unknown", *table.version, *identity]
    rows = np.flatnonzero(counted(table, find, reader.config.loader, reader.config.cache, key, dtype="|b1"))
    texts = functools.partial(texts_at, table.columns["text"])
    is_restored = reader.assets.are_restored
    return UnknownRows(
        table=table, origin=table.manifest, tokenizer=tokenizer, rows=rows, texts=texts, is_restored=is_restored
    )


def in_file(table: Table, path: Path, ids: IndexedSequences, tokenizer: TokenizerLike, reader: Reader) -> UnknownRows:
    """`ids` is the cached result of binarizing the file."""

    def write(entry: Path) -> None:
        counts = ids.count_in_each(tokenizer.unk_id)
        rows = np.flatnonzero(counts)
        written = np.fromiter(map(_written_unknowns, _lines_at(path, rows)), np.int32, len(rows))
        np.save(entry, rows[counts[rows] > written])

    rows = despite_deletion(lambda: np.load(reader.config.cache.file("unknown", ids.data.name, ".npy", write)))
    texts = functools.partial(_lines_at, path)
    is_restored = reader.assets.are_restored
    return UnknownRows(table=table, origin=path, tokenizer=tokenizer, rows=rows, texts=texts, is_restored=is_restored)


def mask_of(found: Sequence[UnknownRows], corpus: Corpus) -> np.ndarray:
    is_unknown = np.zeros(len(corpus), dtype=bool)
    for table, start in zip(corpus.tables, corpus.starts, strict=False):
        for one in found:
            if one.table is table:
                is_unknown[start + one.rows] = True
    return is_unknown


def _written_unknowns(text: str) -> int:
    """Corpora such as TED-LIUM and WikiText write the token on purpose, and nothing is lost by that."""
    lowered = text.lower()
    return lowered.count("<unk>") + lowered.count("[unk]")


def _find_in_rows(tokenizer: TokenizerLike, known_words: pa.Array | None, table: Table, rows: range) -> np.ndarray:
    """Returns a mask of the rows. One that has only `known_words` need not be encoded."""
    is_unknown = np.zeros(len(rows), dtype=bool)
    select = None if known_words is None else functools.partial(_with_other_words, known_words)
    for numbers, texts in row_texts(table, rows, select):
        encoded = encode_texts(tokenizer, texts)
        places = np.flatnonzero(encoded.ids == tokenizer.unk_id)
        lines, counts = np.unique(np.searchsorted(np.cumsum(encoded.lengths), places, side="right"), return_counts=True)
        written = [_written_unknowns(texts[line]) for line in lines.tolist()]
        is_unknown[numbers[lines[counts > written]] - rows.start] = True
    return is_unknown


def _with_other_words(known_words: pa.Array, block: pa.Array) -> np.ndarray:
    words = pc.split_pattern(block, " ")
    is_other = pc.invert(pc.is_in(words.flatten(), known_words))
    return np.unique(pc.list_parent_indices(words).filter(is_other).to_numpy())


def _lines_at(path: Path, rows: np.ndarray) -> Iterator[str]:
    is_wanted = np.zeros(rows.max(initial=-1) + 1, dtype=bool)
    is_wanted[rows] = True
    return itertools.compress(file_lines(path), is_wanted)
