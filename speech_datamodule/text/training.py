"""Trains a SentencePiece model, whose bytes are the same on every machine."""

import io
import re
import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece

from speech_datamodule.table.strings import edges_and_bytes
from speech_datamodule.text.normalizers import TextSteps, steps_of
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.limits import MAX_LINE_BYTES
from speech_datamodule.util.reporting import log

# The model's bytes depend on the number of threads, so that number is fixed.
_THREADS = 4
# A `char` model is given a size above the number of Unicode characters, so that it keeps every one.
_ANY_ALPHABET = 1_200_000
# SentencePiece refuses a user's symbol that has the name of its own unknown piece.
_OTHER_UNKNOWN_NAME = "<unknown_piece>"
_MARKERS = {"<s>": "bos_id", "<pad>": "pad_id", "</s>": "eos_id"}

# These are not combining marks, but they too depend on their neighbours: the lower case of sigma depends on its place
# in the word, and Hangul and Kirat Rai letters compose.
_DEPENDENT_LETTERS = re.compile("[σ\u1160-\u11ff\U00016d63-\U00016d6a]")


class TooLittleTextError(SettingsError):
    """Training failed in a way that more text might fix."""


def warn_of_special_names(options: TokenizerOptions, *, text_has_unk: bool) -> None:
    if text_has_unk and not any("<unk>" in symbol for symbol in options.user_symbols):
        log.warning(
            "The training text holds <unk>, which will be split into several tokens. "
            'To keep it as one, add "<unk>" to data.tokenizer.user_symbols.'
        )
    for symbol, name in _MARKERS.items():
        if symbol in options.user_symbols and getattr(options, name) >= 0:
            log.warning(
                "data.tokenizer.user_symbols has %s, so id %d stands for that text, and the tokenizer's %s moves past "
                "the model's last piece. Remove the symbol unless your text contains it.",
                symbol,
                getattr(options, name),
                name,
            )


def train_model(
    sentences: list[str], characters: set[str], control_symbols: Sequence[str], options: TokenizerOptions
) -> bytes:
    if not sentences:
        raise TooLittleTextError(
            "There is no text to train a tokenizer on. Fill the text column, or set data.tokenizer.model."
        )
    log.info("Training a %s tokenizer on %d sentences.", options.model_type, len(sentences))
    # A character that is only in sentences outside the sample is added as a sentence, so that it is never unknown.
    required = characters if options.character_coverage == 1 else set()
    unseen = sorted(required.difference(*sentences))
    # The model stores every option that is passed, so passing even the default name would change its bytes.
    renamed: dict[str, Any] = {"unk_piece": _OTHER_UNKNOWN_NAME} if "<unk>" in options.user_symbols else {}
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*sentences, *unseen]),
            model_writer=model,
            model_type=options.model_type,
            vocab_size=_ANY_ALPHABET if options.model_type == "char" else options.vocab_size,
            hard_vocab_limit=options.model_type != "char",
            character_coverage=options.character_coverage,
            byte_fallback=options.byte_fallback,
            max_sentencepiece_length=options.max_piece_length,
            split_by_whitespace=options.split_by_whitespace,
            add_dummy_prefix=options.add_dummy_prefix,
            required_chars="".join(sorted(c for c in required if c.isprintable() and c not in " ▁▅")),
            normalization_rule_name="identity",
            max_sentence_length=MAX_LINE_BYTES,
            # As control symbols, tags are never produced from a transcript that happens to contain one.
            control_symbols=list(control_symbols),
            user_defined_symbols=list(options.user_symbols),
            bos_id=options.bos_id,
            pad_id=options.pad_id,
            eos_id=options.eos_id,
            unk_id=options.unk_id,
            num_threads=_THREADS,
            minloglevel=2,
            **renamed,
        )
    except (RuntimeError, ValueError) as error:
        raise _explain(str(error), options) from error
    return model.getvalue()


def _explain(message: str, options: TokenizerOptions) -> SettingsError:
    asked = f"data.tokenizer.vocab_size is {options.vocab_size}"
    if most := re.search(r"set it to a value <= (\d+)", message):
        return TooLittleTextError(
            f"{asked}, more than this text can fill. Set it to at most {most[1]}, "
            "or set data.tokenizer.model_type=char."
        )
    if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", message):
        return SettingsError(f"{asked}, too few for the text's characters. Set it to at least {least[1]}.")
    return SettingsError(f"SentencePiece could not train a model: {message} Check the options of data.tokenizer.")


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
