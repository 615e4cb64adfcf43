"""A Hugging Face tokenizer, made from the plain values that a checkpoint holds."""

import base64
import re
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from speech_datamodule.errors import CheckpointError
from speech_datamodule.text.hub import FAST_FILE, STATE_VERSION, imported, load_with_transformers
from speech_datamodule.text.normalizers import TextSteps
from speech_datamodule.text.protocol import OwnTokenizer, any_of, checked_ids

_CONTROL_SHAPE = re.compile(r"<[|｜].+[|｜]>")


class _Fast:
    """Uses the `tokenizers` library, which starts in a fraction of the time that `transformers` takes."""

    def __init__(self, content: bytes) -> None:
        self._theirs = imported("tokenizers").Tokenizer.from_buffer(content)
        self._theirs.no_padding()
        self._theirs.no_truncation()
        self._theirs.encode_special_tokens = True

    def vocabulary(self) -> dict[str, int]:
        return self._theirs.get_vocab()

    def encode(self, text: str, has_control: bool) -> list[int]:
        return self._theirs.encode(text, add_special_tokens=False).ids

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

    def decode(self, ids: list[int]) -> str:
        return self._theirs.decode(ids, group_tokens=False, clean_up_tokenization_spaces=False)


class PretrainedTokenizer(OwnTokenizer):
    """Gives Hugging Face's ids, except that text never produces a control token and nothing is added around it."""

    def __init__(self, saved: dict[str, Any], steps: TextSteps) -> None:
        if saved["version"] > STATE_VERSION:
            raise CheckpointError("A later release saved this checkpoint's tokenizer. Upgrade speech_datamodule.")
        self._saved, self._steps = saved, steps
        files = {name: zlib.decompress(base64.b64decode(packed)) for name, packed in saved["files"].items()}
        self._backend = _Fast(files[FAST_FILE]) if FAST_FILE in files else _Slow(files)
        self._ids = self._backend.vocabulary()
        self.vocab_size = max(self._ids.values()) + 1
        self.bos_id, self.pad_id, self.eos_id, self.unk_id, self.decoder_start_id = (
            saved[name] for name in ("bos_id", "pad_id", "eos_id", "unk_id", "decoder_start_id")
        )
        self.blank_id = self.pad_id
        # Whisper's timestamps are control tokens that it does not mark as special. A CTC vocabulary's | is text.
        control = [*saved["special_tokens"], *filter(_CONTROL_SHAPE.fullmatch, self._ids)]
        self._control_ids = {token: self._ids[token] for token in control if len(token) > 1}
        self._markers = {index: token for token, index in self._control_ids.items() if token not in saved["symbols"]}
        if "unk" in self._markers.get(self.unk_id, "").lower():
            del self._markers[self.unk_id]
        self._any_marker, self._any_symbol = any_of(self._markers.values()), any_of(saved["symbols"])

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling Hugging Face's object loses an option, and may keep the path of a deleted folder.
        return PretrainedTokenizer, (self._saved, self._steps)

    @property
    def pieces(self) -> list[str]:
        """The piece of each id."""
        by_id = {index: piece for piece, index in self._ids.items()}
        return [by_id.get(index, "") for index in range(self.vocab_size)]

    def encode(self, text: str, language: str | None = None) -> list[int]:
        """Returns the ids of the text alone. `language` is ignored: a pretrained model gets that from `data.prompt`."""
        return self.encode_as_written(self._steps(text))

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text, without control tokens. Repeated ids are kept, so merge a CTC model's repeats first."""
        return self._backend.decode(
            [token for token in checked_ids(ids, self.vocab_size) if token not in self._markers]
        )

    def encode_as_written(self, text: str) -> list[int]:
        ids: list[int] = []
        for place, part in enumerate(self._any_symbol.split(text)):
            ids += [self._ids[part]] if place % 2 else self._as_text(part)
        return ids

    def control_ids(self) -> dict[str, int]:
        return self._control_ids

    def to_state(self) -> dict[str, Any]:
        return {"pretrained": self._saved, **self._steps.to_state()}

    def _as_text(self, text: str) -> Sequence[int]:
        ids = self._backend.encode(text, bool(self._any_marker.search(text)))
        if self._markers.keys().isdisjoint(ids):
            return ids
        # Some vocabularies hold their control tokens as ordinary pieces too.
        return [piece for token in ids for piece in self._as_characters(token)]

    def _as_characters(self, token: int) -> list[int]:
        if token not in self._markers:
            return [token]
        return [self._ids.get(character, self.unk_id) for character in self._markers[token]]
