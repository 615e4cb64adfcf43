"""Checks that a tokenizer suits a corpus: that it covers the text, and has a tag for each language."""

import dataclasses
import functools

import pyarrow.compute as pc

from speech_datamodule.table.blocks import first_where
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.text.coverage import Coverage, measure_coverage
from speech_datamodule.text.pretrained import PretrainedTokenizer, adds_language
from speech_datamodule.text.prompts import PromptEncoder
from speech_datamodule.text.protocol import OwnTokenizer, TokenizerLike, text_steps
from speech_datamodule.text.scanning import group_sizes, spread_rows, texts_at
from speech_datamodule.text.targets import Targets
from speech_datamodule.text.tokenizer import Tokenizer
from speech_datamodule.text.unicode_steps import AFFECTED_TEXT, case_rules, in_language
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.reporting import name_some

# Coverage is measured on at most this many lines.
MOST_LINES = 100_000


def table_coverage(table: Table, tokenizer: TokenizerLike, most: int = MOST_LINES) -> dict[str, Coverage]:
    """Returns the coverage of each language, measured on at most `most` evenly spread rows."""
    if not table.has("text"):
        return {}
    codes, languages = table.categories("target_language")
    totals, coverages = group_sizes(codes, len(languages)), {}
    for language, total, rows in zip(languages, totals.tolist(), spread_rows(codes, totals, most), strict=True):
        texts = (in_language(text, language) for text in texts_at(table.columns["text"], rows))
        coverage = measure_coverage(tokenizer, texts)
        sample = f"{len(rows):,} of {total:,} rows, evenly spread" if len(rows) < total else None
        coverages[f"{table.key} {language}".strip()] = dataclasses.replace(coverage, sample=sample)
    return coverages


def check_language_of_text(tokenizer: TokenizerLike, corpus: Corpus, prompts: PromptEncoder | None) -> str | None:
    """Returns the problem if the case of i depends on whether the text is a transcript or a translation."""
    if not (isinstance(tokenizer, OwnTokenizer) and text_steps(tokenizer).changes_case):
        return None
    for table in corpus.tables:
        if not table.has("text") or table.has("target_language"):
            continue
        named = list(table.categories("source_language")[1])
        if prompts:
            named += prompts.languages(table)
        for language in filter(case_rules, named):
            is_affected = functools.partial(pc.match_substring_regex, pattern=AFFECTED_TEXT[case_rules(language)])
            if first_where(table.columns["text"], is_affected) is not None:
                return (
                    f"{table.manifest} has speech or a prompt in {language!r}, but does not say which language its "
                    "text is in. data.tokenizer.normalizer needs that to change the case of i. Add a target_language "
                    f"column, or give the source constants={{target_language: {language}}}."
                )
    return None


def require_model_languages(tokenizer: PretrainedTokenizer, corpus: Corpus, column: str) -> None:
    """A translation model needs each text's language, in its own code."""
    for table in corpus.tables:
        for language in table.categories(column)[1]:
            if language not in tokenizer.language_ids:
                raise SettingsError(
                    f"{table.manifest} has rows whose {column} is {language!r}, for which the model has no token. "
                    f"Give its own codes, in that column, in a source's constants, or in data.pairs for data=text: "
                    f"{name_some(tokenizer.language_ids)}."
                )


def check_language_tags(targets: Targets, corpus: Corpus) -> str | None:
    """Raises if a tag that the settings require is missing. If `auto` lacks one, returns the problem."""
    tokenizer = targets.tokenizer
    if targets.kind == "seq2seq" and adds_language(tokenizer):
        if targets.tag != "auto":
            raise SettingsError("This model needs its own token for each text's language. Set data.language_tag=auto.")
        require_model_languages(tokenizer, corpus, "target_language")
    if targets.kind == "ctc" or targets.tag == "none":
        return None
    if isinstance(tokenizer, PretrainedTokenizer) and targets.tag != "auto":
        raise SettingsError(
            f"data.language_tag is {targets.tag}, but a pretrained tokenizer has no such tags. Set it to none, and "
            "write the model's own tag in data.prompt, as in <|{target_language}|>."
        )
    if not isinstance(tokenizer, Tokenizer):
        if targets.tag == "append":
            raise SettingsError("data.language_tag=append does not work with your own tokenizer. Use prepend or none.")
        return None
    known = set(tokenizer.languages)
    for table in corpus.tables:
        missing = [language for language in table.categories("target_language")[1] if language not in known]
        remedy = "Give each row a language that has a tag, or set data.language_tag=none."
        if missing and targets.tag != "auto":
            lacking = name_some(f"<lang:{language}>" for language in missing if language)
            problem = f"needs {lacking}, which the vocabulary lacks" if lacking else "has rows with no tgt_lang"
            raise SettingsError(f"{table.manifest} {problem}. {remedy}")
        if any(missing) and known:
            lacking = name_some(filter(None, missing))
            return f"The vocabulary has no tag for {lacking} in {table.manifest}, which makes it <unk>. {remedy}"
    return None
