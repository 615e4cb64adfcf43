"""A Hugging Face tokenizer, made from the plain values that a checkpoint holds."""

import base64
import functools
import re
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeGuard

from speech_datamodule.text.hub import FAST_FILE, STATE_VERSION, imported, load_with_transformers
from speech_datamodule.text.normalizers import TextSteps
from speech_datamodule.text.protocol import OwnTokenizer, any_of, checked_ids
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.errors import CheckpointError, SettingsError

_CONTROL_SHAPE = re.compile(r"<[|｜].+[|｜]>")
# One of Whisper's timestamps, or what is left of it after a normalizer.
TIMESTAMP_SHAPE = re.compile(r"<\| *\d[\d .,]*\|>")


def language_in(token: str) -> str:
    """Returns the code in a token such as <|fr|>, <lang:fr>, __fr__ or fra_Latn."""
    return token.strip("<|>_").removeprefix("lang:")


class _Fast:
    """Uses the `tokenizers` library, which starts in a fraction of the time that `transformers` takes."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._theirs = self.loaded()
        self._theirs.encode_special_tokens = True

    def loaded(self) -> Any:
        theirs = imported("tokenizers").Tokenizer.from_buffer(self._content)
        theirs.no_padding()
        theirs.no_truncation()
        return theirs

    @functools.cached_property
    def _with_control(self) -> Any:
        """A second copy, since threads would race to switch the option of one."""
        return self.loaded()

    def vocabulary(self) -> dict[str, int]:
        return self._theirs.get_vocab()

    def encode(self, text: str, has_control: bool) -> list[int]:
        return self._theirs.encode(text, add_special_tokens=False).ids

    def encode_with_control(self, text: str) -> list[int]:
        return self._with_control.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._theirs.decode(ids, skip_special_tokens=False)


class _Slow:
    """Uses `transformers`, for tokenizers that exist only in Python, such as CTC vocabularies."""

    def __init__(self, files: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                (Path(folder) / Path(name).name).write_bytes(content)
            self._theirs = load_with_transformers(folder)

    def vocabulary(self) -> dict[str, int]:
        return self._theirs.get_vocab()

    def encode(self, text: str, has_control: bool) -> list[int]:
        # Splitting special tokens would also split a CTC vocabulary's longer symbols, so it is done only if needed.
        return self._theirs.convert_tokens_to_ids(self._theirs.tokenize(text, split_special_tokens=has_control))

    def encode_with_control(self, text: str) -> list[int]:
        return self.encode(text, has_control=False)

    def decode(self, ids: list[int]) -> str:
        return self._theirs.decode(ids, group_tokens=False, clean_up_tokenization_spaces=False)


class _OneSide(_Slow):
    """The source or the target side of Marian's tokenizer. Each splits in its own way, and may have its own ids."""

    def __init__(self, files: dict[str, bytes], side: str) -> None:
        super().__init__(files)
        if side == "target":
            # This is what `text_target` calls. It switches back each time, which is not safe with threads.
            self._theirs._switch_to_target_mode()
        self._pieces = {index: piece for piece, index in self.vocabulary().items()}

    def vocabulary(self) -> dict[str, int]:
        return self._theirs.current_encoder | self._theirs.get_added_vocab()

    def decode(self, ids: list[int]) -> str:
        return self._theirs.convert_tokens_to_string([self._pieces.get(token, "") for token in ids])


def _backend_of(saved: dict[str, Any]) -> _Fast | _Slow:
    files = {name: zlib.decompress(base64.b64decode(packed)) for name, packed in saved["files"].items()}
    if FAST_FILE in files:
        return _Fast(files[FAST_FILE])
    if "side" in saved:
        return _OneSide(files, saved["side"])
    return _Slow(files)


class PretrainedTokenizer(OwnTokenizer):
    """Gives Hugging Face's ids, except that text never produces a control token and nothing is added around it.

    Whisper's timestamps are the exception: they belong in a transcript.
    """

    def __init__(self, saved: dict[str, Any], steps: TextSteps) -> None:
        if saved["version"] > STATE_VERSION:
            raise CheckpointError("A later release saved this checkpoint's tokenizer. Upgrade speech_datamodule.")
        self._saved, self._steps = saved, steps
        self._backend = _backend_of(saved)
        self.splits_whole_text = saved["version"] > 1
        languages = saved.get("languages", {"ids": {}, "are_last": False})
        # By the model's own code, the token that a translation model adds to each text.
        self.language_ids = {language_in(token): index for token, index in languages["ids"].items()}
        self.is_language_last: bool = languages["are_last"]
        whisper = saved.get("whisper", {})
        self.is_whisper = bool(whisper)
        self.max_positions: int | None = whisper.get("max_positions")
        self._whisper_codes: dict[str, str] = whisper.get("languages", {})
        self._ids = self._backend.vocabulary() | languages["ids"]
        self.vocab_size = max(self._ids.values()) + 1
        self.bos_id, self.pad_id, self.eos_id, self.unk_id, self.decoder_start_id = (
            saved[name] for name in ("bos_id", "pad_id", "eos_id", "unk_id", "decoder_start_id")
        )
        self.blank_id = self.pad_id
        # Whisper's timestamps are control tokens that it does not mark as special. A CTC vocabulary's | is text.
        control = [*saved["special_tokens"], *languages["ids"], *filter(_CONTROL_SHAPE.fullmatch, self._ids)]
        self._control_ids = {token: self._ids[token] for token in control if len(token) > 1}
        self._markers = {index: token for token, index in self._control_ids.items() if token not in saved["symbols"]}
        if "unk" in self._markers.get(self.unk_id, "").lower():
            del self._markers[self.unk_id]
        self.timestamps = set(filter(TIMESTAMP_SHAPE.fullmatch, self._control_ids if whisper else ()))
        self.user_symbols: list[str] = saved["symbols"]
        self._reserved = {index: token for index, token in self._markers.items() if token not in self.timestamps}
        self._any_reserved = any_of(self._reserved.values())
        self._any_symbol = any_of({*self.user_symbols, *self.timestamps})

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling Hugging Face's object loses an option, and may keep the path of a deleted folder.
        return PretrainedTokenizer, (self._saved, self._steps)

    @property
    def pieces(self) -> list[str]:
        """The piece of each id."""
        by_id = {index: piece for piece, index in self._ids.items()}
        return [by_id.get(index, "") for index in range(self.vocab_size)]

    def encode(self, text: str, language: str | None = None) -> list[int]:
        """Returns the ids of the text alone. `language` only chooses the normalizer's rules for case."""
        return self.encode_as_written(self.prepared(in_language(text, language)))

    def prepared(self, text: str) -> str:
        """Returns the text that is split into tokens."""
        prepared = self._steps(text)
        # A normalizer may put a space before the first word, but none belongs before the first timestamp.
        if self.timestamps and TIMESTAMP_SHAPE.match(text) and TIMESTAMP_SHAPE.match(prepared.lstrip(" ")):
            return prepared.lstrip(" ")
        return prepared

    def normalize(self, text: str, language: str | None = None) -> str:
        """Returns the text after the normalizer, and without the timestamps that decoding leaves out."""
        text = super().normalize(text, language)
        if not self.timestamps:
            return text
        return TIMESTAMP_SHAPE.sub(lambda found: found[0] if found[0] in self.user_symbols else "", text)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text, without control tokens. Repeated ids are kept, so merge a CTC model's repeats first."""
        return self._backend.decode(
            [token for token in checked_ids(ids, self.vocab_size) if token not in self._markers]
        )

    def encode_as_written(self, text: str) -> list[int]:
        parts = self._any_symbol.split(text)
        if self.splits_whole_text and len(parts) > 1:
            whole = self.encode_whole(text, [])
            if whole is not None:
                return whole
        ids: list[int] = []
        for place, part in enumerate(parts):
            ids += [self._ids[part]] if place % 2 else self._as_text(part)
        return ids

    def encode_whole(self, text: str, written: Sequence[int]) -> list[int] | None:
        """Returns transformers' ids, or None if they have other control tokens than the `written` ids have.

        That is so where a cell spells a control token, which must stay text.
        """
        ids = self._backend.encode_with_control(text)
        if list(filter(self._reserved.get, ids)) == list(filter(self._reserved.get, written)):
            return ids
        return None

    def encode_prompt(self, parts: Sequence[tuple[str, bool]]) -> list[int]:
        if self.splits_whole_text:
            written = [self._ids[text] for text, is_token in parts if is_token]
            whole = self.encode_whole("".join(text for text, _ in parts), written)
            if whole is not None:
                return whole
        return super().encode_prompt(parts)

    def with_language(self, ids: list[int], language: str) -> list[int]:
        """Adds a translation model's token for one of `language_ids`. `ids` already have their end token."""
        if self.is_language_last:
            return [*ids, self.language_ids[language]]
        return [self.language_ids[language], *ids]

    def control_ids(self) -> dict[str, int]:
        return self._control_ids

    def own_copy(self) -> Any:
        """Returns a new object of the `tokenizers` library, which the caller may change."""
        if not isinstance(self._backend, _Fast):
            raise SettingsError(
                f"The tokenizer of data.tokenizer.pretrained has no {FAST_FILE}, so it cannot say which tokens are an "
                "answer's. Convert it with transformers.convert_slow_tokenizer, and save it to a folder."
            )
        return self._backend.loaded()

    def other_names(self) -> dict[str, str]:
        return {
            f"<|{written}|>": f"<|{code}|>"
            for name, code in self._whisper_codes.items()
            for written in (name, name.title(), name.capitalize(), name.upper())
        }

    def to_state(self) -> dict[str, Any]:
        return {"pretrained": self._saved, **self._steps.to_state()}

    def _as_text(self, text: str) -> Sequence[int]:
        ids = self._backend.encode(text, bool(self._any_reserved.search(text)))
        if self._reserved.keys().isdisjoint(ids):
            return ids
        # Some vocabularies hold their control tokens as ordinary pieces too.
        return [piece for token in ids for piece in self._as_characters(token)]

    def _as_characters(self, token: int) -> list[int]:
        if token not in self._reserved:
            return [token]
        return [self._ids.get(character, self.unk_id) for character in self._reserved[token]]


def adds_language(tokenizer: object) -> TypeGuard[PretrainedTokenizer]:
    """Whether each text needs its language's token, as for NLLB, M2M100 and mBART."""
    return isinstance(tokenizer, PretrainedTokenizer) and bool(tokenizer.language_ids)
