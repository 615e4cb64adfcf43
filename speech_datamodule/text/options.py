"""Where a tokenizer comes from, and how one is trained."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, get_args

from speech_datamodule.config.components import function_from
from speech_datamodule.config.options import Options, PathLike, suggestion
from speech_datamodule.text.normalizers import Normalizer, PreTokenizer, StepName, TextSteps, check_normalizer, steps_of
from speech_datamodule.util.errors import SettingsError


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerOptions(Options):
    """Chooses a tokenizer, or sets how one is trained.

    Give a `pretrained` Hugging Face tokenizer, or else a SentencePiece `model`, a fairseq `dictionary` or both. With
    none of them, a DataModule trains SentencePiece on its training text, with a tag for each target language, and
    the options from `model_type` on control that training. Unicode is not normalised unless you ask for it. See
    docs/text.md and docs/pretrained-models.md.

    Args:
        pretrained: A tokenizer's name on Hugging Face, or a folder that `save_pretrained` wrote. It cannot be used
            with `model`, `dictionary` or `sampling`.
        max_positions: The most tokens that your decoder takes, if it has Whisper's tokenizer but another length. A
            row with more is refused. None takes the limit from the model's config, which is 448 for Whisper.
        model: An existing SentencePiece `.model` file. It keeps its ids and its own blank, such as icefall's `<blk>`.
            Special ids that it lacks and the targets need are added after its last piece.
        blank_id: The CTC blank of `model`, where the file does not show it: the id of a special piece, or the number
            of pieces for a blank after the last one. None takes the model's own.
        dictionary: A fairseq dictionary file, which then gives the ids. With no `model`, text is split at white
            space.
        char_format: The text is written as characters, with `_` between words: `h i _ y o u`.
        normalizer: A step, or a list of steps that run in order, in both training and encoding. A step is `nfc`,
            `nfkc`, `lower`, `upper`, `remove_punctuation`, `collapse_spaces`, a regular expression as
            `{pattern: ..., replacement: ...}`, or your own function. `batch.texts` stay as they were written.
        pre_tokenizer: Runs after the normalizer: `moses`, which needs the `moses` extra, or your own function.
        pre_tokenizer_language: The language whose rules Moses uses.
        sampling: Turns on subword sampling in speech-to-text training, for unigram models. Each draw takes one of
            the 32 likeliest splits, with odds equal to its likelihood to this power, and is keyed like every other
            random choice. None is off. BPE dropout is not offered, because it cannot be seeded.
        model_type: The kind of SentencePiece model to train: `unigram`, `bpe` or `char`.
        vocab_size: The number of pieces. `char` ignores it.
        user_symbols: Pieces that are never split, such as `<noise>` or `<unk>`. They are matched after the
            normalizer and the pre-tokenizer. With `pretrained`, they are the control tokens that text may produce.
        max_sentences: The most sentences to train on, evenly spread through the corpus. The characters of the other
            sentences are still covered. None is no limit.
        sample_large_corpus: Trains on only as many sentences as the vocabulary needs, if the corpus has 100,000 rows
            or more and `max_sentences` has its default.
        alpha: Repeats the text of small languages, by the same rule as `Mixing`, so that they are not split into
            single letters. None takes `data.mixing.alpha`, or 1 in `train_tokenizer`.
        byte_fallback: Encodes unknown characters as their bytes, which takes 256 pieces of the vocabulary.
        character_coverage: The share of the text's characters that get a piece, from 0.98 to 1.
        max_piece_length: The most characters in a piece. SpeechBrain uses 10.
        split_by_whitespace: Keeps each piece within one word, as in SentencePiece.
        add_dummy_prefix: Adds a space before the text, so that the first word is split like any other, as in
            SentencePiece.
        bos_id: The id of `<s>`, which is also the CTC blank. The four default ids are fairseq's. -1 leaves the token
            out of the SentencePiece model, and it then gets an id after the model's last piece.
        pad_id: The id of `<pad>`, or -1 as for `bos_id`.
        eos_id: The id of `</s>`, or -1 as for `bos_id`.
        unk_id: The id of `<unk>`.

    Example:
        options = TokenizerOptions(model_type="bpe", vocab_size=40, normalizer=["nfkc", "lower"])
        data = SpeechToTextDataModule(root="corpus", train="train_en", tokenizer=options)
    """

    key = "data.tokenizer"

    pretrained: PathLike | None = None
    max_positions: int | None = None
    model: PathLike | None = None
    blank_id: int | None = None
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
        if self.model is None or self.dictionary is not None:
            self.require_unset("it applies only to a `model` with no `dictionary`", "blank_id")
        self.require_positive("vocab_size", "max_positions", "max_sentences", "max_piece_length")
        self.require_not_negative("alpha", "sampling", "unk_id")
        self.require("character_coverage", 0.98 <= self.character_coverage <= 1, "a number from 0.98 to 1")
        ids = [self.bos_id, self.pad_id, self.eos_id, self.unk_id]
        for name, value in zip(("bos_id", "pad_id", "eos_id"), ids, strict=False):
            self.require(
                name, value == -1 or (value >= 0 and ids.count(value) == 1), "an id that no other token has, or -1"
            )

    @property
    def trains(self) -> bool:
        return self.pretrained is None and self.model is None and self.dictionary is None

    @property
    def steps(self) -> TextSteps:
        return TextSteps(**{name: getattr(self, name) for name in TextSteps().arguments})
