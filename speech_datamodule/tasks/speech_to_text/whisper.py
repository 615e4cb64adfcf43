"""Finds the rows that Whisper's decoder cannot be given: too many tokens, or a timestamp that it has no token for."""

import dataclasses
from collections.abc import Callable

import numpy as np

from speech_datamodule.pipeline.split import Split
from speech_datamodule.table.table import Table
from speech_datamodule.text.pretrained import TIMESTAMP_SHAPE, PretrainedTokenizer
from speech_datamodule.text.prompts import PromptEncoder, values_of
from speech_datamodule.text.scanning import distinct_rows, row_texts
from speech_datamodule.text.targets import TargetKind

_NO_TIMESTAMPS = "<|notimestamps|>"
_REMOVAL = r"""put {pattern: '^(<\|[0-9.]+\|>)+ *|<\|[0-9.]+\|>', replacement: ''} first in data.tokenizer.normalizer"""
# What is wrong with a row's timestamps. 0 is nothing.
_UNKNOWN, _BROKEN, _CONTRADICTED = 1, 2, 3
_PROBLEMS = {
    _UNKNOWN: (
        "has a timestamp that is not in the vocabulary. Whisper's are <|0.00|> to <|30.00|>, in steps of 0.02. Round "
        "it to one of those, or add it to the tokenizer and list it in data.tokenizer.user_symbols."
    ),
    _BROKEN: (
        "has a timestamp that data.tokenizer.normalizer breaks, even if user_symbols lists it. Leave out the step that "
        f"does so, such as remove_punctuation. To train without timestamps, {_REMOVAL}."
    ),
    _CONTRADICTED: (
        f"has timestamps, but data.prompt has {_NO_TIMESTAMPS}. Remove that token, or {_REMOVAL}. If you mean to have "
        "both, list the timestamps in data.tokenizer.user_symbols."
    ),
}


def whisper_refusal(
    split: Split, target_kind: TargetKind, prompts: Callable[[], PromptEncoder | None], rows: np.ndarray | None = None
) -> str | None:
    """`rows` are the ones that are served, if that is not all of the kept ones."""
    source = split.config.tokenizer
    # Other tokenizers are left alone, since evaluation may still be waiting for a checkpoint's.
    is_given = isinstance(source, PretrainedTokenizer) or getattr(source, "pretrained", None)
    if not is_given and not split.has_checkpoint:
        return None
    tokenizer = split.tokenizer
    if not isinstance(tokenizer, PretrainedTokenizer) or not tokenizer.is_whisper:
        return None
    limit = None
    if target_kind == "seq2seq":
        limit = getattr(source, "max_positions", None) or tokenizer.max_positions
    return WhisperRules(tokenizer, prompts(), limit, reads_text=split.needs_targets).refusal(split, rows)


@dataclasses.dataclass(frozen=True)
class WhisperRules:
    tokenizer: PretrainedTokenizer
    prompts: PromptEncoder | None
    limit: int | None
    reads_text: bool

    def refusal(self, split: Split, rows: np.ndarray | None) -> str | None:
        """Names the first row that breaks a rule. `rows` are the ones to look at, and None is all that are kept."""
        template = self.prompts and self.prompts.prompt.template
        lengths, problems = split.count(self._count, ["whisper", template, self.limit, self.reads_text], width=2)

        def among_served(is_found: np.ndarray) -> np.ndarray:
            return np.flatnonzero(is_found) if rows is None else rows[is_found[rows]]

        found = among_served(problems > 0)
        if len(found):
            return f"{split.corpus.describe(int(found[0]))} {_PROBLEMS[problems[found[0]]]}"
        found = among_served(lengths > (self.limit or np.inf))
        if not len(found):
            return None
        remedy = "Cut them into segments, or list their ids in the file of data.filter.exclude."
        if split.is_training:
            remedy = f"Cut them into segments, or leave them out with data.filter.max_tokens={self.limit}."
        return (
            f"{split.corpus.describe(int(found[0]))} has {lengths[found[0]]:,} tokens, and is the first of "
            f"{len(found):,} row(s) over the {self.limit} that Whisper's decoder takes. {remedy} If your own decoder "
            "takes more, set data.tokenizer.max_positions."
        )

    def _count(self, table: Table, rows: range) -> np.ndarray:
        """Returns each row's number of tokens, which is exact only if it is over the limit, and its problem."""
        counts = np.zeros((len(rows), 2), np.int64)
        is_denied = np.zeros(len(rows), bool)
        if self.prompts:
            counts[:, 0], counts[:, 1], is_denied = self._of_prompts(self.prompts, table, rows)
        if not self.reads_text or not table.has("text"):
            return counts
        limit = self.limit or np.inf
        for numbers, texts in row_texts(table, rows):
            room = limit - counts[numbers - rows.start, 0]
            for row, text, most in zip(numbers.tolist(), texts, room.tolist(), strict=True):
                place = row - rows.start
                prepared = self.tokenizer.prepared(text)
                if "<|" in text or "<|" in prepared:
                    counts[place, 1] = counts[place, 1] or self._problem(text, prepared, is_denied[place])
                # A token has at least one byte, so most rows need no encoding. A space and the end token may be added.
                if len(prepared.encode()) + 2 > most:
                    counts[place, 0] = self._length(table, row, text)
        return counts

    def _length(self, table: Table, row: int, text: str) -> int:
        if not self.prompts:
            return len(self.tokenizer.encode(text)) + 1
        values = values_of(table, self.prompts.prompt.columns_in(table), row)
        return len(self.prompts.joined(values, text)[0])

    def _of_prompts(self, prompts: PromptEncoder, table: Table, rows: range) -> np.ndarray:
        """Returns each prompt's length, its problem, and whether it says that there are no timestamps."""
        columns = prompts.prompt.columns_in(table)
        denial = self.tokenizer.control_ids().get(_NO_TIMESTAMPS)
        parts = []
        for distinct, codes in distinct_rows(table, columns, rows):
            facts = []
            for index in distinct:
                values = values_of(table, columns, index)
                ids = prompts.encode(values)
                cells = "\n".join(values)
                facts.append((len(ids), self._problem(cells, cells, is_denied=False), denial in ids))
            parts.append(np.array(facts, np.int64)[codes])
        return np.concatenate(parts).T

    def _problem(self, text: str, prepared: str, is_denied: bool) -> int:
        written = set(TIMESTAMP_SHAPE.findall(text))
        left = set(TIMESTAMP_SHAPE.findall(prepared))
        if not left <= self.tokenizer.timestamps:
            return _BROKEN if written <= self.tokenizer.timestamps else _UNKNOWN
        if written and not left:
            # They were removed whole, unless their digits are still there.
            without = self.tokenizer.prepared(TIMESTAMP_SHAPE.sub("", text))
            if sum(map(str.isdigit, prepared)) > sum(map(str.isdigit, without)):
                return _BROKEN
        if is_denied and not left.issubset(self.tokenizer.user_symbols):
            return _CONTRADICTED
        return 0
