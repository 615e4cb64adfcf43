"""Counts the tokens of speech-to-text targets, a block of rows at a time."""

import functools

import numpy as np

from speech_datamodule.pipeline.split import Split
from speech_datamodule.plan.filtering import ctc_steps_needed
from speech_datamodule.table.table import Table
from speech_datamodule.text.encoders import encode_splits, encode_texts
from speech_datamodule.text.prompts import PromptEncoder, values_of
from speech_datamodule.text.scanning import row_texts
from speech_datamodule.text.targets import Targets
from speech_datamodule.text.tokenizer import Tokenizer


def token_counts(split: Split, targets: Targets, prompts: PromptEncoder | None) -> np.ndarray:
    """Returns two numbers for each row: the length of its target, and the outputs that CTC needs for its text.

    With subword sampling, they are the highest that any draw can have.
    """
    key = [targets.kind, targets.tag, prompts and prompts.prompt.template, targets.sampling is not None]
    return split.count(functools.partial(count_tokens, targets, prompts), key, width=2)


def count_tokens(targets: Targets, prompts: PromptEncoder | None, table: Table, rows: range) -> np.ndarray:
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
