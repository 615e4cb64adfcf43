"""Training a tokenizer once, through the cache, from manifests or text files."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.cache import Cache, digest, file_version
from speech_datamodule.manifests.formats import is_manifest, read_speech_manifest
from speech_datamodule.manifests.guessing import missing_text
from speech_datamodule.manifests.table import Table
from speech_datamodule.manifests.text_columns import read_text_column
from speech_datamodule.options import PathLike, absolute
from speech_datamodule.reporting import progress
from speech_datamodule.sampling.mixing import Mixing, Stratum, draw_ratios, total_lengths
from speech_datamodule.source import Manifest
from speech_datamodule.text.blocks import file_lines
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.prompts import Prompt
from speech_datamodule.text.tokenizer import Tokenizer, language_tag, load_tokenizer
from speech_datamodule.text.training import train_model, warn_of_special_names
from speech_datamodule.textfile import reading

# Part of the key. Raise it when training gives another model for the same text and options.
_TRAINING_VERSION = 2


def require_text(table: Table) -> None:
    if not table.has("text"):
        raise missing_text(table.manifest, table.headers())


class Texts(NamedTuple):
    """`version` changes whenever the text does. `codes` are each line's place in `languages`, if there are several."""

    version: Any
    lines: Callable[[], Iterable[str]]
    languages: Sequence[str] = ("",)
    codes: np.ndarray | None = None

    @classmethod
    def of_table(cls, table: Table) -> "Texts":
        require_text(table)
        codes, languages = table.categories("target_language")
        return cls(
            [table.digest("text"), table.digest("target_language")], lambda: table.values("text"), languages, codes
        )

    @classmethod
    def of_file(cls, path: Path, language: str = "") -> "Texts":
        with reading(path):
            return cls(file_version(path), functools.partial(file_lines, path), [language])


class Prompts(NamedTuple):
    """The prompts of the training rows, which the model must be able to spell too."""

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
    """`alpha` balances the languages, unless the options have their own."""
    steps, languages = options.steps, sorted({language for source in sources for language in source.languages})
    alpha = 1.0 if len(languages) == 1 else alpha if options.alpha is None else options.alpha

    def lines() -> Iterator[str]:
        return map(steps, itertools.chain.from_iterable(source.lines() for source in sources))

    def write(path: Path) -> None:
        copies = _copies(sources, languages, alpha, options.max_sentences)
        sentences, characters, has_unk = [], set[str](), False
        for text, count in zip(progress(lines(), "Reading text", total=len(copies)), copies, strict=True):
            characters.update(text)
            has_unk = has_unk or "<unk>" in text
            sentences += [text] * int(count) if text.strip() else []
        warn_of_special_names(options, text_has_unk=has_unk)
        control = [language_tag(language) for language in languages if language]
        if prompts:
            tokens, texts = prompts.prompt.vocabulary(prompts.tables)
            control += [token for token in tokens if token not in (*control, *options.user_symbols)]
            sentences += texts[: options.max_sentences]
            characters.update(*texts)
        path.write_bytes(train_model(sentences, characters, control, options))

    # A function can change under the same name, so it is known by what it makes of the text.
    content = [[source.version, list(source.languages)] for source in sources] + [
        steps.has_functions and _digest_of(lines())
    ]
    settings = vars(dataclasses.replace(options, sampling=None, alpha=alpha)) | steps.to_state()
    del settings["pretrained"]
    content += [prompts.version(cache)] if prompts else []
    return cache.file("tokenizer", [_TRAINING_VERSION, content, settings], ".model", write)


def _copies(sources: Sequence[Texts], languages: list[str], alpha: float, most: int | None) -> np.ndarray:
    """How often each line is trained on. SentencePiece's own subsampling differs between processes even when seeded."""
    sizes = [np.fromiter(map(len, source.lines()), dtype=np.int64) for source in sources]
    codes = np.concatenate(
        [
            np.array([languages.index(name) for name in source.languages])[
                np.zeros_like(size) if source.codes is None else source.codes
            ]
            for source, size in zip(sources, sizes, strict=True)
        ]
    )
    strata = [Stratum(name, rows) for code, name in enumerate(languages) if len(rows := np.flatnonzero(codes == code))]
    ratios = (
        draw_ratios(strata, total_lengths(strata, np.concatenate(sizes)), Mixing(alpha=alpha)) if strata else np.ones(0)
    )
    # No line is left out for the sake of balance: the largest language keeps all of its own.
    wanted = [round(len(stratum.rows) * ratio / min(ratios)) for stratum, ratio in zip(strata, ratios, strict=True)]
    total, copies = sum(wanted), np.zeros(len(codes), dtype=np.int64)
    for (_, rows, _), count in zip(strata, wanted, strict=True):
        copies[rows] = np.diff(np.arange(len(rows) + 1) * (count * min(total, most or total) // total) // len(rows))
    return copies


def _digest_of(texts: Iterator[str]) -> str:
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
    """From text files, manifests, or a `column` of CSV or JSON. A mapping gives each file's language.

    Every rank may call it: the first trains, and the others wait and load the result.
    """
    chosen, cache = TokenizerOptions.of(options), Cache(None if cache_dir is None else absolute(cache_dir))
    chosen.require_unset("train_tokenizer trains one of its own", "pretrained")
    if isinstance(sources, Mapping):
        listed = list(sources.items())
    else:
        listed = [("", path) for path in ([sources] if isinstance(sources, PathLike) else sources)]

    def texts(language: str, path: Path) -> Texts:
        if column:
            lines = read_text_column(path, column)
            return Texts(digest(lines), lambda: lines, [language])
        if not is_manifest(path):
            return Texts.of_file(path, language)
        found = Texts.of_table(read_speech_manifest(cache, path.name, path, Manifest(), False, None))
        return found._replace(languages=[language], codes=None) if language else found

    model = trained_model([texts(language, absolute(path)) for language, path in listed], chosen, 1.0, cache)
    return load_tokenizer(model, None, chosen.steps)
