"""Converts text to ids and back, through a SentencePiece model, a fairseq dictionary, or both."""

import base64
import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import sentencepiece

from speech_datamodule.config.options import PathLike
from speech_datamodule.storage.outputs import Kind, Output, readable_by, require_replaceable, write_outputs
from speech_datamodule.text.coverage import Coverage, measure_coverage
from speech_datamodule.text.dictionary import SPECIALS, Dictionary
from speech_datamodule.text.normalizers import Normalizer, PreTokenizer, TextSteps, moses_join
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.protocol import OwnTokenizer, checked_ids
from speech_datamodule.text.special_ids import SpecialIds, added_pieces, declared_ids, own_ids
from speech_datamodule.text.streaming import StreamDecoder
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.errors import ManifestError, SettingsError
from speech_datamodule.util.reporting import log
from speech_datamodule.util.textfile import reading

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLED_SPLITS = 32
_TAG = re.compile(r"<lang:(.+)>")
# Matches pieces such as <s>, <|fr|> and [noise], but not byte pieces such as <0x41>, which are text.
_CONTROL_SHAPE = re.compile(r"(?!<0x..>)(<.+>|\[.+\])")


def language_tag(language: str) -> str:
    return f"<lang:{language}>"


class Tokenizer(OwnTokenizer):
    """Converts text to ids and back, through a SentencePiece model, a fairseq dictionary, or both.

    A `.model` file does not hold the last four arguments, so give them again when you load one. See docs/text.md.

    Members: `encode`, `decode`, `split`, `normalize`, `sample`, `encode_batch`, `decode_batch`, `stream`, `coverage`,
    `pieces`, `languages`, `tag_id`, `save`, `vocab_size`, `bos_id`, `pad_id`, `eos_id`, `unk_id`, `blank_id`,
    `decoder_start_id`.

    Args:
        model: A SentencePiece `.model` file, or its bytes. Its ids never change. Pieces named `<blk>` and `<sos/eos>`
            keep their roles, and special ids that it lacks are added after its last piece. With no model, text is
            split at white space.
        dictionary: A fairseq `Dictionary` or its path, which then gives the ids.
        char_format: The text is written as characters, with `_` between words: `h i _ y o u`.
        normalizer: A step or a list of steps, as in `TokenizerOptions`.
        pre_tokenizer: Runs after the normalizer: `moses`, which needs the `moses` extra, or your own function.
        pre_tokenizer_language: The language whose rules Moses uses.

    Attributes:
        vocab_size: The number of ids, with the special ones.
        bos_id: The id of the start token, `<s>`.
        pad_id: The id of the padding token, `<pad>`.
        eos_id: The id of the end token, `</s>`.
        unk_id: The id of an unknown piece.
        blank_id: The CTC blank: the model's `<blk>` or `<blank>`, or else `bos_id`.
        decoder_start_id: The id that starts `prev_output_tokens`, which is `eos_id`, as in fairseq.

    Example:
        train_tokenizer("corpus/text/train.en", model_type="bpe", vocab_size=40).save("spm")
        tokenizer = Tokenizer("spm.model", normalizer="lower")
        assert tokenizer.decode(tokenizer.encode("Three four")) == "three four"
    """

    def __init__(
        self,
        model: PathLike | bytes | None = None,
        *,
        dictionary: PathLike | Dictionary | None = None,
        char_format: bool = False,
        normalizer: Normalizer = None,
        pre_tokenizer: PreTokenizer = None,
        pre_tokenizer_language: str = "en",
    ) -> None:
        if model is None and dictionary is None:
            raise SettingsError("A Tokenizer needs a SentencePiece model, a dictionary, or both.")
        self._processor = _load_processor(model)
        self._dictionary = dictionary if isinstance(dictionary, Dictionary | None) else Dictionary.load(dictionary)
        self._steps = TokenizerOptions(
            char_format=char_format,
            normalizer=normalizer,
            pre_tokenizer=pre_tokenizer,
            pre_tokenizer_language=pre_tokenizer_language,
        ).steps
        if self._dictionary is None:
            self._set_special_ids(own_ids(self._processor))
        else:
            self._set_special_ids(SpecialIds(Dictionary.bos_id, Dictionary.pad_id, Dictionary.eos_id, blank_id=0))

    def _set_special_ids(self, ids: SpecialIds) -> None:
        processor = self._processor
        self._spelt_markers: set[int] = set()
        if self._dictionary is None:
            size = processor.get_piece_size()
            self._pieces = processor.id_to_piece(list(range(size))) + added_pieces(ids, size)
            self.unk_id = processor.unk_id()
            # To SentencePiece, icefall's <blk> is a piece like any other, which a transcript could spell.
            self._spelt_markers = {index for index in ids if index < size and not processor.is_control(index)}
            self._spelt_markers.discard(self.unk_id)
        else:
            self._pieces = list(self._dictionary.symbols)
            self.unk_id = Dictionary.unk_id
            if processor is not None and self._dictionary.index("<unk>") != self.unk_id:
                # This dictionary has <unk> as ordinary text, so the unknown id takes the model's own name for it.
                self._pieces[self.unk_id] = processor.id_to_piece(processor.unk_id())
        self._special_ids = ids
        self._control_ids: dict[str, int] | None = None
        self.bos_id, self.pad_id, self.eos_id, self.blank_id = ids
        self.vocab_size = len(self._pieces)
        self.decoder_start_id = self.eos_id
        self._tags = {tag[1]: index for index, piece in enumerate(self._pieces) if (tag := _TAG.fullmatch(piece))}
        self._markers = {*ids, *self._tags.values()} - {self.unk_id}

    @property
    def languages(self) -> list[str]:
        """The languages that have a tag, such as `<lang:fr>`, in the vocabulary."""
        return list(self._tags)

    @property
    def pieces(self) -> list[str]:
        """The piece of each id."""
        return list(self._pieces)

    def tag_id(self, language: str) -> int:
        """Returns the id of a language's tag.

        Args:
            language: One of `languages`.
        """
        if language not in self._tags:
            raise SettingsError(
                f"The vocabulary has no {language_tag(language)}; it has tags for {self.languages}. "
                "Use a vocabulary with that tag, or set data.language_tag=none."
            )
        return self._tags[language]

    def encode(self, text: str, language: str | None = None) -> list[int]:
        """Returns the ids of a text, with no end token.

        Args:
            text: The text, before the normalizer.
            language: Puts this language's tag first, and follows its rules for case. None adds no tag.
        """
        ids = self.encode_as_written(self._steps(in_language(text, language)))
        return [self.tag_id(language), *ids] if language else ids

    def encode_as_written(self, text: str) -> list[int]:
        if self._dictionary is None:
            return self._renumbered(self._processor.encode(text))
        return self._ids_of(self._split(text))

    def control_ids(self) -> dict[str, int]:
        if self._control_ids is None:
            pieces = enumerate(self._pieces)
            self._control_ids = {piece: index for index, piece in pieces if _CONTROL_SHAPE.fullmatch(piece)}
        return self._control_ids

    def split(self, text: str) -> list[str]:
        """Returns the pieces of a text. An unknown piece is returned as it was written.

        Args:
            text: The text, before the normalizer.
        """
        return self._split(self._steps(text))

    def sample(self, text: str, generator: np.random.Generator, alpha: float) -> list[int]:
        """Returns the ids of one of the text's 32 likeliest splits, chosen at random. It needs a unigram model.

        Args:
            text: The text, before the normalizer.
            generator: Makes the choice. SentencePiece's own sampling is not used, because it cannot be seeded.
            alpha: A split's odds are its likelihood to this power.
        """
        splits = self._likeliest_splits(text)
        scores = alpha * np.array([sum(map(self._processor.get_score, split)) for split in splits], dtype=np.float64)
        return self._renumbered(splits[np.argmax(scores + generator.gumbel(size=len(splits)))])

    def _likeliest_splits(self, text: str) -> list[list[int]]:
        try:
            return self._processor.nbest_encode_as_ids(self._steps(text), _SAMPLED_SPLITS) or [[]]
        except (RuntimeError, AttributeError, ValueError) as error:
            raise SettingsError(
                "Subword sampling needs a unigram model. Set data.tokenizer.sampling to null."
            ) from error

    def _renumbered(self, ids: list[int]) -> list[int]:
        if self._dictionary is not None:
            return self._ids_of(map(self._processor.id_to_piece, ids))
        if not self._spelt_markers or self._spelt_markers.isdisjoint(ids):
            return ids
        return [self.unk_id if token in self._spelt_markers else token for token in ids]

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of some ids, without padding, start and end tokens, or language tags.

        Args:
            ids: The ids of one row, as a list, an array or a tensor.
        """
        text = self._join(self._text_ids(ids))
        return moses_join(text, self._steps.pre_tokenizer_language) if self._steps.pre_tokenizer == "moses" else text

    def encode_batch(
        self,
        labels: "Tensor",
        relative_lengths: "Tensor",
        index_to_label: Mapping[int, str] | Sequence[str],
        *,
        padding: int = 0,
    ) -> tuple["Tensor", "Tensor"]:
        """Encodes a padded batch of word or character indices, as SpeechBrain's tokenizer does.

        Args:
            labels: (B, T) indices of words, or of characters with `char_format`.
            relative_lengths: (B,) each row's length as a share of T.
            index_to_label: The word or character of each index.
            padding: The value that pads the result.

        Returns:
            The padded ids, and their relative lengths.
        """
        import torch

        rows = [self.encode(" ".join(index_to_label[index] for index in row)) for row in _cut(labels, relative_lengths)]
        longest = max(map(len, rows), default=0)
        ids = torch.tensor(
            [row + [padding] * (longest - len(row)) for row in rows], dtype=torch.long, device=labels.device
        )
        return ids, torch.tensor([len(row) / max(longest, 1) for row in rows], device=labels.device)

    def decode_batch(
        self, ids: "Tensor | Iterable[Iterable[int]]", relative_lengths: "Tensor | None" = None
    ) -> list[list[str]]:
        """Returns the words of each row.

        Args:
            ids: A padded (B, T) tensor, or a list of ids for each row.
            relative_lengths: (B,) each row's length as a share of T. None decodes whole rows.
        """
        return [self.decode(row).split() for row in (ids if relative_lengths is None else _cut(ids, relative_lengths))]

    def stream(self) -> StreamDecoder:
        """Returns a decoder for ids that arrive in chunks. It cannot be used with the Moses pre-tokenizer.

        Call its `decode(ids)` for each chunk, and then its `finish()`. Wherever the chunks are cut, the results join
        to the same text as decoding all the ids at once.
        """
        if self._steps.pre_tokenizer == "moses":
            raise SettingsError(
                "Moses needs later words to detokenize, so it cannot stream. Use decode on all the ids."
            )
        return StreamDecoder(self._text_ids, self._join, self._pieces, self.unk_id)

    def coverage(self, texts: Iterable[str]) -> Coverage:
        """Measures how well the vocabulary covers some text.

        Args:
            texts: The sentences to measure.

        Returns:
            An object with the numbers of `words`, `tokens` and `unknown` tokens, the `unknown_rate` and the
            `tokens_per_word`. Its `lost` counts each word that does not survive encoding and decoding.
        """
        return measure_coverage(self, texts)

    def save(self, prefix: PathLike) -> None:
        """Writes the SentencePiece model as `<prefix>.model`, and a fairseq dictionary as `<prefix>.txt`.

        Args:
            prefix: The path of the two files, without a suffix. Only a model and a dictionary are replaced. If
                `<prefix>.txt` is another file, such as the training text, a model's dictionary is `<prefix>.dict.txt`.
        """
        if self._steps != TextSteps():
            log.warning(
                "%s.model does not hold the normalizer, the pre-tokenizer or char_format. Give them again when you "
                "load it.",
                prefix,
            )
        dictionary = (self._dictionary or self._model_as_dictionary()).as_output(Path(f"{prefix}.txt"))
        if self._processor is None:
            write_outputs(dictionary)
            return
        try:
            require_replaceable(dictionary.path, dictionary.kind, content=dictionary.content)
        except SettingsError:
            log.warning("%s.txt is not a dictionary and is kept, so the dictionary is %s.dict.txt.", prefix, prefix)
            dictionary = dictionary._replace(path=Path(f"{prefix}.dict.txt"))
        kind = Kind("a SentencePiece model", readable_by(_load_processor))
        write_outputs(dictionary, Output(Path(f"{prefix}.model"), kind, self._processor.serialized_model_proto()))

    def to_state(self) -> dict[str, Any]:
        processor, dictionary = self._processor, self._dictionary
        state = {
            "model": None if processor is None else base64.b64encode(processor.serialized_model_proto()).decode(),
            "dictionary": None if dictionary is None else [list(entry) for entry in dictionary.entries()],
            **self._steps.to_state(),
        }
        if dictionary is None and self._special_ids != declared_ids(processor):
            state["special_ids"] = self._special_ids._asdict()
        return state

    def _split(self, text: str) -> list[str]:
        return text.split() if self._processor is None else self._processor.encode(text, out_type=str)

    def _model_as_dictionary(self) -> Dictionary:
        """A dictionary always starts with the special symbols. One that is also a piece of text is listed again."""
        pieces = self.pieces
        if "<unk>" in pieces:
            pieces[self.unk_id] = "<unk>"
        for special in set(SPECIALS).intersection(pieces):
            pieces.remove(special)
        return Dictionary((piece, 1) for piece in pieces)

    def _ids_of(self, pieces: Iterable[str]) -> list[int]:
        assert self._dictionary is not None
        # A literal <s> in the text must not become the CTC blank.
        return [self._dictionary.index(piece) or self.unk_id for piece in pieces]

    def _text_ids(self, ids: Iterable[int]) -> list[int]:
        return [token for token in checked_ids(ids, self.vocab_size) if token not in self._markers]

    def _join(self, ids: list[int]) -> str:
        if self._dictionary is None:
            return self._processor.decode(ids) if ids else ""
        pieces = [self._pieces[token] for token in ids]
        return self._processor.decode_pieces(pieces) if self._processor and pieces else " ".join(pieces)


def _load_processor(model: PathLike | bytes | None) -> Any:
    if model is None:
        return None
    name = "The given model" if isinstance(model, bytes) else str(model)
    with reading(name):
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(content)
    except (RuntimeError, ValueError, OSError) as error:
        raise ManifestError(
            f"{name} is not a SentencePiece model. Give the .model file that training wrote."
        ) from error
    return processor


def _cut(padded: Any, relative_lengths: "Tensor") -> list[list[int]]:
    rows = [list(map(int, row)) for row in (padded.tolist() if hasattr(padded, "tolist") else padded)]
    return [row[: round(float(share) * len(row))] for row, share in zip(rows, relative_lengths, strict=True)]


def load_tokenizer(
    model: PathLike | bytes | None, dictionary: PathLike | Dictionary | None, steps: TextSteps
) -> Tokenizer:
    tokenizer = Tokenizer(model, dictionary=dictionary)
    tokenizer._steps = steps
    return tokenizer


def restore_tokenizer(state: dict[str, Any], given: TextSteps) -> Tokenizer:
    dictionary = None if state["dictionary"] is None else Dictionary(state["dictionary"])
    tokenizer = load_tokenizer(state["model"] and base64.b64decode(state["model"]), dictionary, given.restored(state))
    if "special_ids" in state:
        return _with_ids(tokenizer, SpecialIds(**state["special_ids"]))
    return with_declared_ids(tokenizer)


def with_declared_ids(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer as it was before the names of its pieces counted, for what was stored with those ids."""
    if tokenizer._dictionary is not None:
        return tokenizer
    return _with_ids(tokenizer, declared_ids(tokenizer._processor))


def with_own_blank(tokenizer: Tokenizer, blank_id: int | None, *, for_ctc: bool) -> Tokenizer:
    """Returns the tokenizer with no more ids than its model needs. One whose ids were already chosen keeps them."""
    processor = tokenizer._processor
    if tokenizer._dictionary is not None or tokenizer._special_ids != own_ids(processor):
        return tokenizer
    return _with_ids(tokenizer, own_ids(processor, blank_id=blank_id, for_ctc=for_ctc))


def _with_ids(tokenizer: Tokenizer, ids: SpecialIds) -> Tokenizer:
    if ids == tokenizer._special_ids:
        return tokenizer
    changed = copy.copy(tokenizer)
    changed._set_special_ids(ids)
    return changed
