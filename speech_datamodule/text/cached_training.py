"""Trains a tokenizer on manifests or text files, and caches the result."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from speech_datamodule.config.options import PathLike, absolute
from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.readers.text_columns import read_text_column
from speech_datamodule.formats.reading import is_manifest, read_speech_manifest
from speech_datamodule.table.table import Table
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.prompts import Prompt
from speech_datamodule.text.sentences import Sentences, Texts
from speech_datamodule.text.tokenizer import Tokenizer, language_tag, load_tokenizer
from speech_datamodule.text.training import Alphabet, TooLittleTextError, train_model, warn_of_special_names
from speech_datamodule.text.unicode_steps import case_rules
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.reporting import log, progress

# Part of the cache key. Raise it when training gives a different model for the same text and options.
_TRAINING_VERSION = 2


class Prompts(NamedTuple):
    """The prompts of the training rows, which the tokenizer must also be able to encode."""

    prompt: Prompt
    tables: Sequence[Table]

    def version(self, cache: Cache) -> Any:
        digests = [
            [table.column_digest(column, cache) for column in self.prompt.columns_in(table)] for table in self.tables
        ]
        return [self.prompt.template, digests]


def trained_model(
    sources: Sequence[Texts], options: TokenizerOptions, alpha: float, cache: Cache, prompts: Prompts | None = None
) -> Path:
    """Returns the cached model's path. `alpha` balances the languages, unless the options set their own."""
    steps, languages = options.steps, sorted({language for source in sources for language in source.languages})
    alpha = 1.0 if len(languages) == 1 else alpha if options.alpha is None else options.alpha

    def write(path: Path) -> None:
        path.write_bytes(_train(Sentences(sources, languages, alpha), options, prompts))

    # A function can change and keep its name, so the key has a digest of its output instead.
    lines = (line for source in sources for block in source.blocks() for line in block.to_pylist())
    content = [[source.version, list(source.languages)] for source in sources] + [
        steps.has_functions and digest_of_texts(map(steps, lines))
    ]
    settings = vars(dataclasses.replace(options, sampling=None, alpha=alpha)) | steps.to_state()
    del settings["pretrained"], settings["sample_large_corpus"]
    content += [prompts.version(cache)] if prompts else []
    content += [["sampled", [source.own_rows for source in sources]]] if _may_sample(options) else []
    return cache.file("tokenizer", [_TRAINING_VERSION, content, settings], ".model", write)


def _may_sample(options: TokenizerOptions) -> bool:
    """A user who changes `max_sentences` has chosen how much text to train on."""
    return options.sample_large_corpus and options.max_sentences == TokenizerOptions().max_sentences


def _train(sentences: Sentences, options: TokenizerOptions, prompts: Prompts | None) -> bytes:
    steps, control = options.steps, [language_tag(language) for language in sentences.languages if language]
    alphabets = {rules: Alphabet(steps, rules) for rules in set(map(case_rules, sentences.languages))}
    prompt_texts: list[str] = []
    for block, rules in progress(sentences.blocks(), "Reading text"):
        alphabets[rules].add(block)
    warn_of_special_names(options, text_has_unk=any(one.has_unk for one in alphabets.values()))
    characters = set[str]().union(*(one.characters for one in alphabets.values()))
    if prompts:
        tokens, prompt_texts, prompt_characters = prompts.prompt.vocabulary(prompts.tables, options.max_sentences)
        control += [token for token in tokens if token not in (*control, *options.user_symbols)]
        characters = characters | prompt_characters

    def train_on(most: int | None, prompt_stride: int = 1) -> bytes:
        lines: list[str] = []
        for line, copies in sentences.chosen(most):
            lines += [text] * copies if (text := steps(line)).strip() else []
        return train_model(lines + prompt_texts[::prompt_stride], characters, control, options)

    allowed = sentences.count(options.max_sentences)
    if _may_sample(options) and (enough := sentences.enough_for(options.vocab_size)) and enough < allowed:
        log.info(
            "The tokenizer is trained on %d of %d sentences. To use them all, set "
            "data.tokenizer.sample_large_corpus=false.",
            enough,
            allowed,
        )
        try:
            return train_on(enough, prompt_stride=allowed // enough)
        except TooLittleTextError:
            log.info("Those sentences cannot fill the vocabulary, so training starts again without sampling.")
    return train_on(options.max_sentences)


def digest_of_texts(texts: Iterator[str]) -> str:
    content = hashlib.sha256()
    for text in texts:
        content.update(text.encode() + b"\0")
    return content.hexdigest()


def train_tokenizer(
    sources: PathLike | Sequence[PathLike] | Mapping[str, PathLike],
    *,
    column: str | None = None,
    cache_dir: PathLike | None = None,
    **options: Any,
) -> Tokenizer:
    """Trains a SentencePiece tokenizer, or loads it from the cache if it has been trained before.

    The result is cached under the text and the options, so every rank may call this: the first one trains, and the
    others wait and load the result. A DataModule trains its own tokenizer, so you need this only to use one on its
    own.

    Args:
        sources: A text file (plain or `.gz`) or a manifest in any format that we read, or a list of them. A mapping
            from language to file also gives each language a tag.
        column: The column that holds the text, in a CSV file or a JSON file. None detects what each file is.
        cache_dir: Where the model is cached. None is the user's cache folder.
        **options: The options of `TokenizerOptions` that control training, such as `vocab_size`, `model_type` and
            `normalizer`. `pretrained` is refused.

    Returns:
        The `Tokenizer`.

    Example:
        tokenizer = train_tokenizer("corpus/text/train.en", model_type="bpe", vocab_size=40)
        tokenizer.save("out/spm")  # writes out/spm.model and out/spm.txt
    """
    chosen, cache = TokenizerOptions.of(options), Cache(None if cache_dir is None else absolute(cache_dir))
    chosen.require_unset("train_tokenizer always trains a new tokenizer", "pretrained")
    if isinstance(sources, Mapping):
        listed = list(sources.items())
    else:
        listed = [("", path) for path in ([sources] if isinstance(sources, PathLike) else sources)]

    def texts(language: str, path: Path) -> Texts:
        if column:
            return Texts.of_lines(read_text_column(path, column), language)
        if not is_manifest(path):
            return Texts.of_file(path, language)
        found = Texts.of_table(read_speech_manifest(cache, path.name, path, Manifest(), False, None))
        return found._replace(languages=[language], codes=None) if language else found

    model = trained_model([texts(language, absolute(path)) for language, path in listed], chosen, 1.0, cache)
    return load_tokenizer(model, None, chosen.steps)
