"""The steps that change text before it is split into pieces, both in training and in encoding."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from speech_datamodule.text import unicode_steps
from speech_datamodule.util.errors import SettingsError

StepName = Literal["lower", "upper", "nfc", "nfkc", "remove_punctuation", "collapse_spaces"]
# A mapping has a regular expression as its `pattern`, and a `replacement`.
Step = Callable[[str], str] | StepName | Mapping[str, str]
Normalizer = Step | Sequence[Step] | None
PreTokenizer = Callable[[str], str] | Literal["moses"] | None


def _collapse_spaces(text: str) -> str:
    return " ".join(text.split())


_NAMED: dict[str, Callable[[str], str]] = {
    "lower": str.lower,
    "upper": str.upper,
    "nfc": functools.partial(unicodedata.normalize, "NFC"),
    "nfkc": functools.partial(unicodedata.normalize, "NFKC"),
    "remove_punctuation": unicode_steps.remove_punctuation,
    "collapse_spaces": _collapse_spaces,
}
_NAMED_BY_RULES = {
    "": _NAMED,
    "tr": _NAMED | {"lower": unicode_steps.turkic_lower, "upper": unicode_steps.turkic_upper},
    "lt": _NAMED | {"lower": unicode_steps.lithuanian_lower, "upper": unicode_steps.lithuanian_upper},
}
# A stored tokenizer keeps the version of the steps that it was made with. Version 1 knew no languages.
_VERSION = 2
_NAMED_IN_VERSION_1 = _NAMED | {"remove_punctuation": unicode_steps.remove_punctuation_by_first_rules}
_CHANGED_STEPS = ("lower", "upper", "remove_punctuation")


def steps_of(normalizer: Normalizer) -> Sequence[Step]:
    if normalizer is None:
        return ()
    return normalizer if isinstance(normalizer, Sequence) and not isinstance(normalizer, str) else [normalizer]


def check_normalizer(normalizer: Normalizer, key: str) -> None:
    for step in steps_of(normalizer):
        if not isinstance(step, Mapping):
            continue
        if set(step) != {"pattern", "replacement"}:
            raise SettingsError(
                f"{key} has the step {step}. Give a regular expression as {{pattern: ..., replacement: ...}}, or "
                "your own function as {_target_: ...}."
            )
        try:
            re.sub(step["pattern"], step["replacement"], "")
        except (re.error, IndexError) as error:
            raise SettingsError(
                f"{key} has the step {step}, which Python's `re` refuses: {error}. Fix its pattern or replacement."
            ) from error


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSteps:
    char_format: bool = False
    normalizer: Normalizer = None
    pre_tokenizer: PreTokenizer = None
    pre_tokenizer_language: str = "en"
    version: int = _VERSION

    @property
    def arguments(self) -> dict[str, Any]:
        """The options that give these steps."""
        return {name: value for name, value in vars(self).items() if name != "version"}

    @property
    def changes_case(self) -> bool:
        return self.version > 1 and any(step in ("lower", "upper") for step in steps_of(self.normalizer))

    @property
    def has_functions(self) -> bool:
        return any(map(callable, [*steps_of(self.normalizer), self.pre_tokenizer]))

    @property
    def is_empty(self) -> bool:
        return not (self.char_format or steps_of(self.normalizer) or self.pre_tokenizer)

    def normalize(self, text: str) -> str:
        """Returns the text that decoding should give back."""
        named = _NAMED_BY_RULES[unicode_steps.rules_of(text)]
        if self.version == 1:
            named = _NAMED_IN_VERSION_1
        if self.char_format:
            text = _collapse_spaces("".join(" " if unit == "_" else unit for unit in text.split()))
        for step in steps_of(self.normalizer):
            if isinstance(step, str):
                text = named[step](text)
            else:
                text = _applied(step, text) if callable(step) else re.sub(step["pattern"], step["replacement"], text)
        return text

    def __call__(self, text: str) -> str:
        text = self.normalize(text)
        if self.pre_tokenizer is None:
            return text
        return (
            _applied(self.pre_tokenizer, text)
            if callable(self.pre_tokenizer)
            else moses_split(text, self.pre_tokenizer_language)
        )

    def to_state(self) -> dict[str, Any]:
        """A user's function cannot be saved, so it, or a list that holds one, is saved as the word "function"."""
        state = {name: _saved(value) for name, value in self.arguments.items()}
        if self.version > 1 and _has_changed_step(self.normalizer):
            state["steps_version"] = self.version
        return state

    def restored(self, state: dict[str, Any]) -> "TextSteps":
        """Returns the saved steps, taking from this object any functions that could not be saved."""
        saved = {name: state[name] for name in self.arguments if name in state}
        for name in [name for name, value in saved.items() if value == "function"]:
            saved[name] = getattr(self, name)
            if _saved(saved[name]) != "function":
                raise SettingsError(
                    f"This tokenizer was made with a {name} function, which a checkpoint cannot hold. "
                    f"Give it again, as tokenizer=TokenizerOptions({name}=...)."
                )
        if _has_changed_step(saved.get("normalizer")):
            saved["version"] = state.get("steps_version", 1)
        return TextSteps(**saved)


def _has_changed_step(normalizer: Normalizer) -> bool:
    return any(step in _CHANGED_STEPS for step in steps_of(normalizer))


def _applied(function: Callable[[str], str], text: str) -> str:
    if not isinstance(result := function(text), str):
        raise SettingsError(
            f"{getattr(function, '__name__', function)} of data.tokenizer returned {result!r:.60} for {text[:60]!r}. "
            "Make it return text."
        )
    return result


def _saved(value: Any) -> Any:
    if any(map(callable, steps_of(value))):
        return "function"
    return list(value) if isinstance(value, tuple) else value


@functools.cache
def _tools(language: str) -> tuple[Any, Any]:
    try:
        import sacremoses
    except ImportError as error:
        raise SettingsError(
            "The moses pre-tokenizer needs sacremoses. Install it with: pip install 'speech-datamodule[moses]'"
        ) from error
    return sacremoses.MosesTokenizer(language), sacremoses.MosesDetokenizer(language)


def moses_split(text: str, language: str) -> str:
    return _tools(language)[0].tokenize(text, aggressive_dash_splits=True, return_str=True, escape=True)


def moses_join(text: str, language: str) -> str:
    return _tools(language)[1].detokenize(text.split())
