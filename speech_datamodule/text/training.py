"""Trains a SentencePiece model, whose bytes are the same on every machine."""

import io
import re
from collections.abc import Sequence
from typing import Any

import sentencepiece

from speech_datamodule.errors import SettingsError
from speech_datamodule.limits import MAX_LINE_BYTES
from speech_datamodule.reporting import log
from speech_datamodule.text.options import TokenizerOptions

# The model's bytes depend on the number of threads, so that number is fixed.
_THREADS = 4
# A `char` model is given a size above the number of Unicode characters, so that it keeps every one.
_ANY_ALPHABET = 1_200_000
# SentencePiece refuses a user's symbol that has the name of its own unknown piece.
_OTHER_UNKNOWN_NAME = "<unknown_piece>"
_MARKERS = {"<s>": "bos_id", "<pad>": "pad_id", "</s>": "eos_id"}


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
