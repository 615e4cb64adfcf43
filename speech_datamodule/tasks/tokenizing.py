"""A DataModule's tokenizer: given, loaded, or trained once through the cache."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from speech_datamodule.cache import Cache, digest
from speech_datamodule.components import component
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.errors import CheckpointError, SettingsError
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.options import PathLike
from speech_datamodule.reporting import log, name_some
from speech_datamodule.resume.checkpoint import describe
from speech_datamodule.run_settings import Loader
from speech_datamodule.tasks.counting import counted
from speech_datamodule.text.cached_training import Prompts, trained_model
from speech_datamodule.text.coverage import MOST_UNKNOWN_SHARE, Coverage, measure_coverage
from speech_datamodule.text.encoders import encode_texts
from speech_datamodule.text.hub import fetch_tokenizer
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.text.prompts import Prompt, PromptEncoder
from speech_datamodule.text.protocol import TokenizerLike, fingerprint, missing_members, text_steps
from speech_datamodule.text.scanning import spread_rows, text_blocks, texts_at
from speech_datamodule.text.sentences import Texts
from speech_datamodule.text.targets import Targets
from speech_datamodule.text.tokenizer import Tokenizer, load_tokenizer, restore_tokenizer

TokenizerSource = TokenizerOptions | TokenizerLike
TokenizerArgument = TokenizerSource | PathLike | Mapping[str, Any] | None

# How many lines coverage is measured on: for a report, at a resume, and at every start.
MOST_LINES, SAMPLED_LINES, _LINES_CHECKED = 100_000, 2000, 200


def tokenizer_source(given: Any) -> TokenizerSource:
    if isinstance(given, Mapping) and "_target_" in given:
        # The config's own keys are still there beside the user's class, and are not meant for it.
        defaults = describe(TokenizerOptions())
        given = component({k: v for k, v in given.items() if defaults.get(k, k) != describe(v)}, "data.tokenizer", {})
    if isinstance(given, PathLike):
        return TokenizerOptions(model=given)
    if given is None or isinstance(given, Mapping | TokenizerOptions):
        return TokenizerOptions.of(given)
    if missing := missing_members(given):
        raise SettingsError(
            f"data.tokenizer is a {type(given).__name__} with no {', '.join(missing)}. Add those members. "
            "For one of Hugging Face's, give its name or folder as data.tokenizer.pretrained instead."
        )
    return given


def _is_saved_whole(tokenizer: object) -> TypeGuard[Tokenizer | PretrainedTokenizer]:
    """A user's subclass is not, since it may encode another way."""
    return type(tokenizer) in (Tokenizer, PretrainedTokenizer)


def tokenizer_setting(source: TokenizerSource) -> Any:
    """What `from_checkpoint` must be given to make the tokenizer again. Our own is in the assets."""
    return TokenizerOptions(**vars(text_steps(source))) if _is_saved_whole(source) else source


def make_tokenizer_asset(
    source: TokenizerSource,
    texts: Callable[[], Sequence[Texts]],
    alpha: float,
    reader: Reader,
    prompt: Prompt | None = None,
) -> dict[str, Any]:
    if isinstance(source, TokenizerOptions) and source.pretrained is not None:
        name = str(source.pretrained)
        saved = fetch_tokenizer(name, reader.paths.local(name), source.user_symbols, reader.store.cache)
        return {"pretrained": saved, **source.steps.to_state()}
    if isinstance(source, TokenizerOptions):
        options, cache, find = source, reader.store.cache, reader.paths.file
        model = options.model and find(options.model)
        if options.trains:
            model = trained_model(
                texts(), options, alpha, cache, Prompts(prompt, reader.tables("train")) if prompt else None
            )
        source = load_tokenizer(model, options.dictionary and find(options.dictionary), options.steps)
        if (
            options.model
            and not options.dictionary
            and options.vocab_size not in (TokenizerOptions().vocab_size, source.vocab_size)
        ):
            log.warning(
                "%s has %d pieces, and is used although data.tokenizer.vocab_size is %d.",
                model,
                source.vocab_size,
                options.vocab_size,
            )
    return source.to_state() if _is_saved_whole(source) else {"fingerprint": fingerprint(source)}


def tokenizer_of(asset: dict[str, Any], source: TokenizerSource) -> TokenizerLike:
    if "fingerprint" not in asset:
        options = tokenizer_setting(source)
        if _is_saved_whole(source) and source.to_state() == asset:
            return source
        if isinstance(options, TokenizerOptions):
            _warn_of_unused_steps(options, asset)
        if isinstance(options, TokenizerOptions) and "pretrained" in asset:
            return PretrainedTokenizer(asset["pretrained"], options.steps.restored(asset))
        if isinstance(options, TokenizerOptions):
            return restore_tokenizer(asset, options.steps)
    elif not isinstance(source, TokenizerOptions) and fingerprint(source) == asset["fingerprint"]:
        return source
    raise CheckpointError(
        "The checkpoint was made with another tokenizer than the one given, so its ids mean something else. "
        "Give the same tokenizer as data.tokenizer."
    )


def _warn_of_unused_steps(options: TokenizerOptions, asset: dict[str, Any]) -> None:
    for name, step in options.steps.to_state().items():
        if name in ("normalizer", "pre_tokenizer") and step is not None and step != asset.get(name):
            log.warning("The checkpoint's tokenizer keeps its own %s, so the one that was given is not used.", name)


def unsaved_behaviour(tokenizer: TokenizerLike, source: TokenizerSource, key: str) -> dict[str, Any]:
    """What shapes the tokens and is not in the checkpoint's copy of the tokenizer."""
    found: dict[str, Any] = {
        f"{key}.sampling": getattr(source, "sampling", None) if type(tokenizer) is Tokenizer else None
    }
    if _is_saved_whole(tokenizer) and text_steps(tokenizer).has_functions:
        found[f"the digest of what {key}.normalizer and .pre_tokenizer do"] = fingerprint(tokenizer)[:8]
    return found


def table_coverage(table: Table, tokenizer: TokenizerLike, most: int = MOST_LINES) -> dict[str, Coverage]:
    """For each language, over evenly spread rows."""
    if not table.has("text"):
        return {}
    codes, languages = table.categories("target_language")
    return {
        f"{table.key} {language}".strip(): measure_coverage(tokenizer, texts_at(table.columns["text"], rows))
        for language, rows in zip(languages, spread_rows(codes, len(languages), most), strict=True)
    }


def check_language_tags(targets: Targets, corpus: Corpus) -> str | None:
    """Raises where a tag that was asked for cannot be given. Otherwise returns a warning, if there is cause."""
    tokenizer = targets.tokenizer
    if targets.kind == "ctc" or targets.tag == "none":
        return None
    if isinstance(tokenizer, PretrainedTokenizer) and targets.tag != "auto":
        raise SettingsError(
            f"data.language_tag is {targets.tag}, but a pretrained tokenizer has no such tags. Set it to none, and "
            "write the model's own in data.prompt, as in <|{target_language}|>."
        )
    if not isinstance(tokenizer, Tokenizer):
        if targets.tag == "append":
            raise SettingsError("data.language_tag=append needs one of our tokenizers. Set it to prepend or none.")
        return None
    for table in corpus.tables:
        languages = table.categories("target_language")[1]
        missing = [language for language in languages if language not in tokenizer.languages]
        if missing and targets.tag != "auto":
            lacking = name_some(f"<lang:{language}>" for language in missing if language)
            problem = f"needs {lacking}, which the vocabulary lacks" if lacking else "has rows with no tgt_lang"
            raise SettingsError(
                f"{table.manifest} {problem}. Give each row a language that has a tag, or set data.language_tag=none."
            )
        if any(missing) and tokenizer.languages:
            return f"The vocabulary has no tag for {name_some(filter(None, missing))} of {table.name}; <unk> stands in."
    return None


def check_spelling(table: Table, tokenizer: TokenizerLike) -> str | None:
    """A warning if a pretrained vocabulary lacks much of the text, as one of capitals lacks the small letters."""
    if not isinstance(tokenizer, PretrainedTokenizer):
        return None
    for name, coverage in table_coverage(table, tokenizer, _LINES_CHECKED).items():
        if coverage.unknown_rate > MOST_UNKNOWN_SHARE:
            return (
                f"The pretrained tokenizer cannot spell the text of {name}: {coverage.unknown_rate:.1%} of its tokens "
                f"are unknown, as in {name_some(word for word, _ in coverage.lost.most_common())}. Fit the text to "
                "the vocabulary with data.tokenizer.normalizer, as in [remove_punctuation,upper]."
            )
    return None


def token_counts(
    table: Table, targets: Targets, prompts: PromptEncoder | None, asset: dict[str, Any], cache: Cache, loader: Loader
) -> np.ndarray:
    """For each row: the length of its target, and the steps that CTC needs for its text."""
    behaviour = [digest(asset), fingerprint(targets.tokenizer), targets.kind, targets.tag]
    behaviour += [prompts.prompt.template] if prompts else []
    count = functools.partial(_count_tokens, targets, prompts)
    return counted(table, count, loader, cache, [table.cached.name, behaviour])


def _count_tokens(targets: Targets, prompts: PromptEncoder | None, table: Table, rows: range) -> np.ndarray:
    parts, tokenizer = [], targets.tokenizer
    for block in text_blocks(table.columns["text"][rows.start : rows.stop]):
        encoded = encode_texts(tokenizer, block.to_pylist())
        parts.append(np.column_stack([encoded.lengths, encoded.ctc_steps()]))
    counts, (codes, languages) = np.concatenate(parts), table.categories("target_language")
    added = np.array([len(targets.encode("", language)) for language in languages]) - len(tokenizer.encode(""))
    counts[:, 0] += added[codes[rows.start : rows.stop]]
    if prompts:
        counts[:, 0] += prompts.lengths(table, rows)
    return counts
