"""Makes a tokenizer's asset from one that is passed in, loaded or trained, and the tokenizer from that asset."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

from speech_datamodule.config.components import component
from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Mark, setting
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.text.cached_training import Prompts, trained_model
from speech_datamodule.text.hub import fetch_tokenizer
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.text.prompts import Prompt
from speech_datamodule.text.protocol import TokenizerLike, fingerprint, missing_members, text_steps
from speech_datamodule.text.sentences import Texts
from speech_datamodule.text.tokenizer import (
    Tokenizer,
    load_tokenizer,
    restore_tokenizer,
    with_declared_ids,
    with_own_blank,
)
from speech_datamodule.util.errors import CheckpointError, ManifestError, SettingsError
from speech_datamodule.util.reporting import log

TokenizerSource = TokenizerOptions | TokenizerLike
TokenizerArgument = TokenizerSource | PathLike | Mapping[str, Any] | None

# A name on Hugging Face, such as openai/whisper-tiny or gpt2.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def tokenizer_source(given: Any) -> TokenizerSource:
    if isinstance(given, Mapping) and "_target_" in given:
        # The config still has our default keys beside the user's `_target_`, and they are not meant for that class.
        defaults = describe(TokenizerOptions())
        given = component({k: v for k, v in given.items() if defaults.get(k, k) != describe(v)}, "data.tokenizer", {})
    if isinstance(given, PathLike):
        return TokenizerOptions(model=given)
    if given is None or isinstance(given, Mapping | TokenizerOptions):
        return TokenizerOptions.of(given)
    if missing := missing_members(given):
        raise SettingsError(
            f"data.tokenizer is a {type(given).__name__} with no {', '.join(missing)}. Add those members. "
            "For a Hugging Face tokenizer, give its name or folder as data.tokenizer.pretrained instead."
        )
    return given


def optional_tokenizer_source(given: Any) -> TokenizerSource | None:
    return None if given is None else tokenizer_source(given)


def tokenizer_argument(description: str, *, asset: str = "tokenizer", is_optional: bool = False) -> Any:
    """Declares a config's setting for a tokenizer. Unless it `is_optional`, None trains one."""
    convert = optional_tokenizer_source if is_optional else tokenizer_source
    return setting(
        description, default=None, convert=convert, saved_as=tokenizer_setting, marks=Mark.ASSET_SOURCE, asset=asset
    )


def _is_saved_whole(tokenizer: object) -> TypeGuard[Tokenizer | PretrainedTokenizer]:
    """Returns whether a checkpoint can hold it. A user's subclass may override `encode`, so it does not count."""
    return type(tokenizer) in (Tokenizer, PretrainedTokenizer)


def users_code(tokenizer: TokenizerLike) -> Callable[[str], object] | None:
    """Returns the part of encoding that the user wrote, if any. Only its output on all the text can show a change."""
    if not _is_saved_whole(tokenizer):
        return lambda text: list(map(int, tokenizer.encode(text)))
    steps = text_steps(tokenizer)
    return steps if steps.has_functions else None


def tokenizer_setting(source: TokenizerSource | None) -> Any:
    """Returns what `from_checkpoint` needs to make the tokenizer again. Our own tokenizers are saved as assets."""
    return TokenizerOptions(**text_steps(source).arguments) if _is_saved_whole(source) else source


def make_tokenizer_asset(
    source: TokenizerSource,
    texts: Callable[[], Sequence[Texts]],
    reader: Reader,
    prompt: Prompt | None = None,
    *,
    for_ctc: bool = False,
    is_source: bool = False,
) -> dict[str, Any]:
    if isinstance(source, TokenizerOptions) and source.pretrained is not None:
        name = str(source.pretrained)
        folder = reader.paths.local(name)
        saved = fetch_tokenizer(name, folder, source.user_symbols, reader.config.cache, is_source=is_source)
        return {"pretrained": saved, **source.steps.to_state()}
    if isinstance(source, TokenizerOptions):
        options = source
        model = options.model and _model_file(str(options.model), reader)
        if options.trains:
            sources = texts()
            prompts = Prompts(prompt, reader.asset_corpus().tables) if prompt else None
            model = trained_model(
                sources, options, reader.config.mixing.alpha_of_languages, reader.config.cache, prompts
            )
        source = load_tokenizer(model, options.dictionary and reader.paths.file(options.dictionary), options.steps)
        if options.model:
            source = with_own_blank(source, options.blank_id, for_ctc=for_ctc)
        if (
            options.model
            and not options.dictionary
            and options.vocab_size not in (TokenizerOptions().vocab_size, source.vocab_size)
        ):
            log.warning(
                "%s has %d pieces, and is used as it is, although data.tokenizer.vocab_size is %d.",
                model,
                source.vocab_size,
                options.vocab_size,
            )
    elif type(source) is Tokenizer:
        source = with_own_blank(source, None, for_ctc=for_ctc)
    return source.to_state() if _is_saved_whole(source) else {"fingerprint": fingerprint(source)}


def _model_file(name: str, reader: Reader) -> Path:
    """A bare string is taken for a SentencePiece file, but users also give a Hugging Face name or folder that way."""
    hint = (
        f"For a Hugging Face name or folder, set data.tokenizer.pretrained={name}, "
        f'or in Python tokenizer={{"pretrained": "{name}"}}.'
    )
    if name in ("unigram", "bpe", "char"):
        hint = f'To train one, set data.tokenizer.model_type={name}, or in Python tokenizer={{"model_type": "{name}"}}.'
    may_be_hub_name = _HUB_NAME.fullmatch(name) and not name.endswith(".model")
    try:
        path = reader.paths.file(name)
    except ManifestError as error:
        if may_be_hub_name:
            raise ManifestError(f"{error} {hint}") from error
        raise
    if path.is_dir() or (may_be_hub_name and not path.exists()):
        raise ManifestError(f"There is no SentencePiece model file at {path}. Check data.tokenizer.model. {hint}")
    return path


def tokenizer_of(asset: dict[str, Any], source: TokenizerSource) -> TokenizerLike:
    """Returns the tokenizer that an asset describes. A user's own must be given again, and must match it."""
    if "fingerprint" not in asset:
        options = tokenizer_setting(source)
        if _is_saved_whole(source) and source.to_state() == asset:
            return source
        if isinstance(options, TokenizerOptions):
            _warn_of_unused_steps(options, asset)
            if "pretrained" in asset:
                return PretrainedTokenizer(asset["pretrained"], options.steps.restored(asset))
            return restore_tokenizer(asset, options.steps)
    elif not isinstance(source, TokenizerOptions) and fingerprint(source) == asset["fingerprint"]:
        return source
    elif isinstance(source, Tokenizer) and fingerprint(with_declared_ids(source)) == asset["fingerprint"]:
        return with_declared_ids(source)
    raise CheckpointError(
        "The checkpoint was made with another tokenizer than the one given, so its ids mean something else. "
        "Give the same tokenizer as data.tokenizer. One that chooses its tokens at random never matches."
    )


def _warn_of_unused_steps(options: TokenizerOptions, asset: dict[str, Any]) -> None:
    for name, step in options.steps.to_state().items():
        if name in ("normalizer", "pre_tokenizer") and step is not None and step != asset.get(name):
            log.warning("The checkpoint's tokenizer keeps its own %s, so the one that was given is not used.", name)


def unsaved_behaviour(tokenizer: TokenizerLike, source: TokenizerSource, key: str) -> dict[str, Any]:
    """Returns the settings that affect the tokens but are not in the checkpoint's copy of the tokenizer."""
    found: dict[str, Any] = {
        f"{key}.sampling": getattr(source, "sampling", None) if type(tokenizer) is Tokenizer else None
    }
    if _is_saved_whole(tokenizer) and text_steps(tokenizer).has_functions:
        found[f"the digest of what {key}.normalizer and .pre_tokenizer do"] = fingerprint(tokenizer)[:8]
    return found
