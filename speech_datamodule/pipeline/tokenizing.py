"""Gives a DataModule its tokenizer, which is passed in, loaded or trained, and counts each row's tokens with it."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from speech_datamodule.config.components import component
from speech_datamodule.config.options import PathLike
from speech_datamodule.corpus.config import Loader
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.pipeline.counting import counted
from speech_datamodule.plan.filtering import ctc_steps_needed
from speech_datamodule.state.checkpoint import describe
from speech_datamodule.table.table import Table
from speech_datamodule.text.cached_training import Prompts, trained_model
from speech_datamodule.text.encoders import encode_splits, encode_texts
from speech_datamodule.text.hub import fetch_tokenizer
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.text.prompts import Prompt, PromptEncoder, values_of
from speech_datamodule.text.protocol import TokenizerLike, fingerprint, missing_members, text_steps
from speech_datamodule.text.scanning import row_texts
from speech_datamodule.text.sentences import Texts
from speech_datamodule.text.targets import Targets
from speech_datamodule.text.tokenizer import (
    Tokenizer,
    load_tokenizer,
    restore_tokenizer,
    with_declared_ids,
    with_own_blank,
)
from speech_datamodule.util.cache import Cache, digest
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


def _is_saved_whole(tokenizer: object) -> TypeGuard[Tokenizer | PretrainedTokenizer]:
    """Returns whether a checkpoint can hold it. A user's subclass may override `encode`, so it does not count."""
    return type(tokenizer) in (Tokenizer, PretrainedTokenizer)


def users_code(tokenizer: TokenizerLike) -> Callable[[str], object] | None:
    """Returns the part of encoding that the user wrote, if any. Only its output on all the text can show a change."""
    if not _is_saved_whole(tokenizer):
        return lambda text: list(map(int, tokenizer.encode(text)))
    steps = text_steps(tokenizer)
    return steps if steps.has_functions else None


def tokenizer_setting(source: TokenizerSource) -> Any:
    """Returns what `from_checkpoint` needs to make the tokenizer again. Our own tokenizers are saved as assets."""
    return TokenizerOptions(**text_steps(source).arguments) if _is_saved_whole(source) else source


def make_tokenizer_asset(
    source: TokenizerSource,
    texts: Callable[[], Sequence[Texts]],
    alpha: float,
    reader: Reader,
    prompt: Prompt | None = None,
    *,
    for_ctc: bool = False,
    is_source: bool = False,
) -> dict[str, Any]:
    if isinstance(source, TokenizerOptions) and source.pretrained is not None:
        name = str(source.pretrained)
        folder = reader.paths.local(name)
        saved = fetch_tokenizer(name, folder, source.user_symbols, reader.store.cache, is_source=is_source)
        return {"pretrained": saved, **source.steps.to_state()}
    if isinstance(source, TokenizerOptions):
        options = source
        model = options.model and _model_file(str(options.model), reader)
        if options.trains:
            sources = texts()
            prompts = Prompts(prompt, reader.asset_corpus().tables) if prompt else None
            model = trained_model(sources, options, alpha, reader.store.cache, prompts)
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


def token_counts(
    table: Table, targets: Targets, prompts: PromptEncoder | None, asset: dict[str, Any], cache: Cache, loader: Loader
) -> np.ndarray:
    """Returns two numbers for each row: the length of its target, and the outputs that CTC needs for its text.

    With subword sampling, they are the highest that any draw can have.
    """
    behaviour = [digest(asset), fingerprint(targets.tokenizer), targets.kind, targets.tag]
    behaviour += [prompts.prompt.template] if prompts else []
    behaviour += ["sampled"] if targets.sampling is not None else []
    count = functools.partial(_count_tokens, targets, prompts)
    key = None if users_code(targets.tokenizer) else [table.cached.name, behaviour]
    return counted(table, count, loader, cache, key)


def _count_tokens(targets: Targets, prompts: PromptEncoder | None, table: Table, rows: range) -> np.ndarray:
    parts, tokenizer = [], targets.tokenizer
    if not table.has("text"):
        assert prompts
        return np.column_stack([prompts.lengths(table, rows), np.zeros(len(rows), np.int64)])
    if prompts and prompts.joins:
        return _count_joined(prompts, table, rows)
    for _, texts in row_texts(table, rows):
        if targets.sampling is not None and isinstance(tokenizer, Tokenizer):
            choices = (encode_splits(tokenizer, text) for text in texts)
            parts.append(np.array([(one.lengths.max(), one.ctc_steps().max()) for one in choices]))
        else:
            encoded = encode_texts(tokenizer, texts)
            parts.append(np.column_stack([encoded.lengths, encoded.ctc_steps()]))
    counts = np.concatenate(parts)
    codes, languages = table.categories("target_language")
    added = np.array([len(targets.encode("", language)) for language in languages]) - len(tokenizer.encode(""))
    counts[:, 0] += added[codes[rows.start : rows.stop]]
    if prompts:
        counts[:, 0] += prompts.lengths(table, rows)
    return counts


def _count_joined(prompts: PromptEncoder, table: Table, rows: range) -> np.ndarray:
    columns = prompts.prompt.columns_in(table)
    counts = np.zeros((len(rows), 2), np.int64)
    for numbers, texts in row_texts(table, rows):
        for row, text in zip(numbers.tolist(), texts, strict=True):
            ids, prompt_length = prompts.joined(values_of(table, columns, row), text)
            counts[row - rows.start] = len(ids), ctc_steps_needed(ids[prompt_length:-1])
    return counts
