"""Where a tokenizer comes from, and how one is trained."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, get_args

from speech_datamodule.components import function_from
from speech_datamodule.errors import SettingsError
from speech_datamodule.options import Options, PathLike, suggestion
from speech_datamodule.text.normalizers import Normalizer, PreTokenizer, StepName, TextSteps, check_normalizer, steps_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerOptions(Options):
    """A `pretrained` tokenizer of Hugging Face's; or a SentencePiece `model`, a fairseq `dictionary`, or both.

    With none of them, a model is trained with the other options.
    """

    key = "data.tokenizer"

    pretrained: PathLike | None = None
    model: PathLike | None = None
    dictionary: PathLike | None = None
    char_format: bool = False
    normalizer: Normalizer = None
    pre_tokenizer: PreTokenizer = None
    pre_tokenizer_language: str = "en"
    sampling: float | None = None
    model_type: Literal["unigram", "bpe", "char"] = "unigram"
    vocab_size: int = 1000
    user_symbols: Sequence[str] = ()
    max_sentences: int | None = 2_000_000
    sample_large_corpus: bool = True
    alpha: float | None = None
    byte_fallback: bool = False
    character_coverage: float = 1.0
    max_piece_length: int = 16
    split_by_whitespace: bool = True
    add_dummy_prefix: bool = True
    bos_id: int = 0
    pad_id: int = 1
    eos_id: int = 2
    unk_id: int = 3

    def __post_init__(self) -> None:
        key, given = f"{self.key}.normalizer", self.normalizer
        steps = [function_from(step, key) for step in steps_of(given)]
        for step in steps:
            if isinstance(step, str) and step not in (names := get_args(StepName)):
                raise SettingsError(
                    f"{key} has no step {step!r}. {suggestion(step, names)}Its steps are: {', '.join(names)}, "
                    "{pattern: ..., replacement: ...}, and your own function."
                )
        object.__setattr__(self, "normalizer", steps if steps_of(given) is given else next(iter(steps), None))
        object.__setattr__(self, "pre_tokenizer", function_from(self.pre_tokenizer, f"{self.key}.pre_tokenizer"))
        super().__post_init__()

    def check(self) -> None:
        check_normalizer(self.normalizer, f"{self.key}.normalizer")
        if self.pretrained is not None:
            self.require_unset("it does not apply to a pretrained tokenizer", "model", "dictionary", "sampling")
        self.require_positive("vocab_size", "max_sentences", "max_piece_length")
        self.require_not_negative("alpha", "sampling", "unk_id")
        self.require("character_coverage", 0.98 <= self.character_coverage <= 1, "a number from 0.98 to 1")
        ids = [self.bos_id, self.pad_id, self.eos_id, self.unk_id]
        for name, value in zip(("bos_id", "pad_id", "eos_id"), ids, strict=False):
            self.require(
                name, value == -1 or (value >= 0 and ids.count(value) == 1), "an id of its own, or -1 for none"
            )

    @property
    def trains(self) -> bool:
        return self.pretrained is None and self.model is None and self.dictionary is None

    @property
    def steps(self) -> TextSteps:
        return TextSteps(**{field.name: getattr(self, field.name) for field in dataclasses.fields(TextSteps)})
