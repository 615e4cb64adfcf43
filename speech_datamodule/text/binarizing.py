"""Converts text files to fairseq's `.bin` and `.idx`."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from speech_datamodule.config.components import function_from
from speech_datamodule.config.options import PathLike, checked, local_path
from speech_datamodule.storage import outputs
from speech_datamodule.storage.indexed import MAGIC, TYPES, writing_sequences
from speech_datamodule.text.blocks import Block, Splitter, map_blocks
from speech_datamodule.text.dictionary import Dictionary
from speech_datamodule.text.encoders import Encoded, TextEncoder, WordEncoder, encode_alignments, encode_ids
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.text.tokenizer import Tokenizer
from speech_datamodule.util.errors import SettingsError

Kind = Literal["words", "ids", "alignments"]

_MOST_UINT16_SYMBOLS = 65_499


@dataclasses.dataclass(frozen=True)
class BinarizeSummary:
    """`tokens` includes end tokens. `replaced` counts each word that became <unk>. Summaries can be added."""

    sequences: int = 0
    tokens: int = 0
    replaced: Counter[str] = dataclasses.field(default_factory=Counter)

    def __add__(self, other: "BinarizeSummary") -> "BinarizeSummary":
        return BinarizeSummary(
            self.sequences + other.sequences, self.tokens + other.tokens, self.replaced + other.replaced
        )

    def __str__(self) -> str:
        replaced = self.replaced.total()
        share = replaced / (self.tokens or 1)
        return f"{self.sequences} sequences, {self.tokens} tokens, {replaced} replaced by <unk> ({share:.2%})"


def binarize(
    input: PathLike,
    output: PathLike | Callable[[np.ndarray], object],
    *,
    dictionary: Dictionary | PathLike | None = None,
    model: TokenizerLike | PathLike | None = None,
    language: str | None = None,
    kind: Kind = "words",
    append_eos: bool | None = None,
    reverse: bool = False,
    workers: int = 1,
    dtype: str | None = None,
    split: Splitter | None = None,
    parse_alignment: Callable[[str], Iterable[int]] | None = None,
    byte_range: tuple[int, int] | None = None,
) -> BinarizeSummary:
    """Converts a text file to fairseq's `<output>.bin` and `<output>.idx`.

    The files are written atomically, and memory use does not grow with the input. Only LF ends a line, and a file
    whose lines all end in CR alone is refused.

    Args:
        input: A text file with one sequence on each line. If its name ends in `.gz`, it is decompressed as it is
            read.
        output: The path of the two files, without a suffix. In Python it may instead be a function, which is called
            with each line's ids as an array. Only binarized text is replaced.
        dictionary: A fairseq `Dictionary` or its path, which gives the ids.
        model: The path of a SentencePiece model, or a tokenizer. With one, the input is raw text. Without one, the
            input is already split into the dictionary's symbols.
        language: The language of raw text, which the tokenizer's steps for case follow.
        kind: What each line holds: `words`, `ids`, or `alignments` such as `0-0 1-2`.
        append_eos: Adds the end token to each line. None means true, except for alignments.
        reverse: Reverses each line, before the end token is added.
        workers: The number of threads, each of which takes blocks of lines. The output does not depend on it.
        dtype: The name of the integer type to store. None means `uint16` for a vocabulary of under 65,500 symbols,
            and otherwise `uint32`.
        split: Your own function from a line to its words. None splits at white space.
        parse_alignment: Your own function from a line of alignments to a flat list of its numbers.
        byte_range: Reads only the lines that start in this (start, stop) range of bytes. None reads the whole file.
            It is only available in Python, and not for `.gz`.

    Returns:
        A summary with the numbers of `sequences` and of `tokens` (end tokens included), and `replaced`, which counts
        each word that became `<unk>`. Summaries can be added together.

    Example:
        dictionary = Dictionary.build("corpus/text/train.en")
        summary = binarize("corpus/text/train.en", "bin/train.en", dictionary=dictionary)
        print(summary.sequences, summary.tokens)
    """
    source = Path(checked("input", input, PathLike))
    kind, reverse = checked("kind", kind, Kind), checked("reverse", reverse, bool)
    if checked("workers", workers, int) < 1:
        raise SettingsError(f"workers is {workers}. Set it to 1 or more.")
    if dtype not in (None, *TYPES.values()):
        raise SettingsError(f"dtype is {dtype!r}. Choose from {', '.join(TYPES.values())}.")
    symbols = dictionary if isinstance(dictionary, Dictionary | None) else Dictionary.load(dictionary)
    tokenizer = Tokenizer(model, dictionary=symbols) if isinstance(model, PathLike) else model
    vocab_size = None
    if kind != "alignments" and (tokenizer or symbols):
        vocab_size = tokenizer.vocab_size if tokenizer else len(symbols or ())
    eos_id = tokenizer.eos_id if tokenizer else Dictionary.eos_id
    appends = kind != "alignments" if append_eos is None else checked("append_eos", append_eos, bool)
    stored = np.dtype(dtype or (np.uint16 if vocab_size and vocab_size <= _MOST_UINT16_SYMBOLS else np.uint32))
    encode = _encoder(
        kind,
        symbols,
        tokenizer,
        language,
        function_from(split, "split"),
        function_from(parse_alignment, "parse_alignment"),
    )

    def work(block: Block) -> Encoded:
        encoded = encode(block)
        encoded = encoded.reversed() if reverse else encoded
        encoded = encoded.ended_with(eos_id) if appends else encoded
        _require_in_range(block, encoded, stored, vocab_size)
        return encoded._replace(ids=encoded.ids.astype(stored))

    sequences, tokens, replaced = 0, 0, Counter[str]()
    with contextlib.ExitStack() as stack:
        append: Callable[[np.ndarray, np.ndarray], None]
        if callable(output):
            append = functools.partial(_stream, output)
        else:
            append = stack.enter_context(_writing(output, source, stored))
        for ids, lengths, unknown in map_blocks(source, work, workers=workers, byte_range=byte_range):
            append(ids, lengths)
            sequences, tokens = sequences + len(lengths), tokens + len(ids)
            replaced.update(unknown)
    return BinarizeSummary(sequences, tokens, replaced)


def _encoder(
    kind: Kind,
    dictionary: Dictionary | None,
    tokenizer: TokenizerLike | None,
    language: str | None,
    split: Splitter | None,
    parse_alignment: Callable[[str], Iterable[int]] | None,
) -> Callable[[Block], Encoded]:
    if kind != "words":
        return encode_ids if kind == "ids" else functools.partial(encode_alignments, parse=parse_alignment)
    if tokenizer:
        return TextEncoder(tokenizer, language)
    if dictionary is None:
        raise SettingsError("Binarizing words needs a vocabulary. Give a dictionary, a SentencePiece model, or both.")
    return WordEncoder(dictionary, split)


def _require_in_range(block: Block, encoded: Encoded, dtype: np.dtype, vocab_size: int | None) -> None:
    limits = {f"the range of {dtype}": int(np.iinfo(dtype).max)}
    limits |= {f"the vocabulary of {vocab_size}": vocab_size - 1} if vocab_size else {}
    for name, largest in limits.items():
        if (outside := (encoded.ids > min(largest, 2**63 - 1)) | (encoded.ids < 0)).any():
            place = int(outside.argmax())
            raise block.error(
                encoded.line_of(place),
                f"the id {encoded.ids[place]} is outside {name}. Check the dictionary and dtype.",
            )


@contextlib.contextmanager
def _writing(output: PathLike, source: Path, dtype: np.dtype) -> Iterator[Callable[[np.ndarray, np.ndarray], None]]:
    local_path("output", output)
    index = Path(f"{output}.idx")
    data = Path(f"{output}.bin")
    index_kind = outputs.Kind("the index of binarized text", outputs.starts_with(MAGIC))
    outputs.require_replaceable(index, index_kind, [source])
    # A .bin has no header, so only its index shows what it is.
    outputs.require_replaceable(data, outputs.Kind("binarized text", lambda _: index_kind.is_ours(index)), [source])
    with outputs.explained(f"{output}.bin and .idx"):
        index.parent.mkdir(parents=True, exist_ok=True)
        with writing_sequences(index, data, dtype) as append:
            yield append


def _stream(consume: Callable[[np.ndarray], object], ids: np.ndarray, lengths: np.ndarray) -> None:
    for sequence in np.split(ids, np.cumsum(lengths))[:-1]:
        consume(sequence)
