"""`data.prompt`: a template over a row's columns, whose tokens start the row's target."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from speech_datamodule.errors import ManifestError, SettingsError
from speech_datamodule.limits import MAX_PROMPT_CHARACTERS
from speech_datamodule.manifests.table import Table
from speech_datamodule.options import suggestion
from speech_datamodule.text.protocol import OwnTokenizer, TokenizerLike, any_of
from speech_datamodule.text.scanning import distinct_rows

_PART = re.compile(r"\{\{|\}\}|\{[^{}]+\}|[{}]|[^{}]+")
# Text of this shape can only be meant as one token.
_TOKEN_SHAPE = re.compile(r"<\|[^<>]*\|>|<lang:[^<>]*>")
_MOST_PROMPTS_KEPT = 10_000

Values = tuple[str, ...]


class Prompt:
    """A parsed template. Whatever is between braces is a column's name; nothing is formatted or run."""

    def __init__(self, template: str) -> None:
        if len(template) > MAX_PROMPT_CHARACTERS:
            raise SettingsError(
                f"data.prompt has {len(template):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}. Shorten it."
            )
        # Literal text and columns alternate, so there is one more literal than there are columns.
        self.template, self.columns, self._literals = template, list[str](), [""]
        for part in _PART.findall(template):
            if part in ("{", "}"):
                raise SettingsError(
                    f"data.prompt is {template!r}, which has a stray {part}. Write a column as {{name}}, and a "
                    f"literal brace as {part * 2}."
                )
            if part.startswith("{") and part != "{{":
                self.columns.append(part[1:-1])
                self._literals.append("")
            else:
                self._literals[-1] += part[0] if part in ("{{", "}}") else part

    def columns_in(self, table: Table) -> list[str]:
        """Returns the table's own name for each column of the template."""
        for name in self.columns:
            if not table.own_column(name):
                raise ManifestError(
                    f"data.prompt uses {{{name}}}, but {table.manifest} has no such column. "
                    f"{suggestion(name, table.headers())}Its columns are: {', '.join(table.headers())}. To give all "
                    f"of its rows one value, name it as a source with constants, as in "
                    f'Source("{table.name}", constants={{"{name}": ...}}).'
                )
        return [table.require_column(name) for name in self.columns]

    def rows_with_distinct_tokens(self, table: Table) -> list[int]:
        """Returns the first row for each set of values that fill in a token, as in <|{target_language}|>."""
        tokens, first_rows = "".join(_TOKEN_SHAPE.findall(self.template)), dict[Values, int]()
        named = zip(self.columns, self.columns_in(table), strict=True)
        columns = [column for name, column in named if f"{{{name}}}" in tokens]
        for rows, _ in distinct_rows(table, columns, range(len(table))):
            for index in sorted(rows):
                first_rows.setdefault(values_of(table, columns, index), index)
        return list(first_rows.values())

    def cut(self, values: Values, tokens: re.Pattern[str]) -> Iterator[tuple[str, bool]]:
        """Yields the prompt in parts, each with whether it is one of `tokens`.

        Both ends of a token must come from the template. So a column can choose a token, but can never insert one.
        """
        text, is_literal = self._literals[0], [True] * len(self._literals[0])
        for value, literal in zip(values, self._literals[1:], strict=True):
            text += value + literal
            is_literal += [False] * len(value) + [True] * len(literal)
        done = 0
        for found in tokens.finditer(text):
            if is_literal[found.start()] and is_literal[found.end() - 1]:
                yield from [(text[done : found.start()], False), (found[0], True)]
                done = found.end()
        yield text[done:], False

    def vocabulary(self, tables: Iterable[Table], most: int | None = None) -> tuple[list[str], list[str], set[str]]:
        """Returns what a tokenizer is trained on: the prompts' tokens, `most` of their plain texts, and all characters.

        The tokens and the texts are sorted and have no repeats.
        """
        tokens, texts, characters = set[str](), set[str](), set[str]()
        for table in tables:
            columns = self.columns_in(table)
            for rows, _ in distinct_rows(table, columns, range(len(table))):
                parts = {part for index in rows for part in self.cut(values_of(table, columns, index), _TOKEN_SHAPE)}
                plain = [text for text, is_token in parts if not is_token and text.strip()]
                tokens.update(text for text, is_token in parts if is_token)
                texts.update(plain)
                characters.update(*plain)
                # A column of free text gives every row a prompt of its own.
                if most and len(texts) > 2 * most:
                    texts = set(sorted(texts)[:most])
        return sorted(tokens), sorted(texts)[:most], characters


def values_of(table: Table, columns: Sequence[str], index: int) -> Values:
    values, size = [], 0
    for column in columns:
        cell = table.value(column, index)
        values.append("" if cell is None else str(cell))
        size += len(values[-1])
        if size > MAX_PROMPT_CHARACTERS:
            raise ManifestError(
                f"{table.describe(index)}: its cells give data.prompt over the limit of {MAX_PROMPT_CHARACTERS:,} "
                "characters. Shorten them, or leave the row out with a source's where."
            )
    return tuple(values)


class PromptEncoder:
    """Encodes prompts. They skip the normalizer, which is meant for transcripts."""

    def __init__(self, prompt: Prompt, tokenizer: TokenizerLike) -> None:
        self.prompt, self._tokenizer = prompt, tokenizer
        self._token_ids = tokenizer.control_ids() if isinstance(tokenizer, OwnTokenizer) else {}
        self._tokens = any_of(self._token_ids)
        self._kept: dict[Values, list[int]] = {}

    def encode(self, values: Values) -> list[int]:
        if (ids := self._kept.get(values)) is None:
            tokenizer, ids = self._tokenizer, []
            as_text = tokenizer.encode_as_written if isinstance(tokenizer, OwnTokenizer) else tokenizer.encode
            for part, is_token in self.prompt.cut(values, self._tokens):
                ids += [self._token_ids[part]] if is_token else as_text(part) if part else []
            if len(self._kept) < _MOST_PROMPTS_KEPT:
                self._kept[values] = ids
        return ids

    def lengths(self, table: Table, rows: range) -> np.ndarray:
        """Returns the number of tokens in each row's prompt."""
        columns = self.prompt.columns_in(table)
        return np.concatenate(
            [
                np.array([len(self.encode(values_of(table, columns, index))) for index in distinct])[codes]
                for distinct, codes in distinct_rows(table, columns, rows)
            ]
        )

    def check(self, table: Table) -> str | None:
        """Raises if a row's prompt has a token that the vocabulary lacks. Returns a warning, or None."""
        tokenizer, columns = self._tokenizer, self.prompt.columns_in(table)
        if not isinstance(tokenizer, OwnTokenizer):
            return None
        for index in self.prompt.rows_with_distinct_tokens(table):
            for part, is_token in self.prompt.cut(values_of(table, columns, index), _TOKEN_SHAPE):
                if is_token and part not in self._token_ids:
                    hint = "A cell is empty. " if part == "<||>" else suggestion(part[:80].lower(), self._token_ids)
                    raise ManifestError(
                        f"{table.describe(index)}: its prompt has {part[:80]}, which is not in the vocabulary. "
                        f"{hint}Fix the row's columns or data.prompt."
                    )
        first = self.encode(values_of(table, columns, 0))
        if tokenizer.unk_id in first and tokenizer.unk_id not in (tokenizer.eos_id, tokenizer.pad_id):
            return f"{table.describe(0)}: the tokenizer cannot encode all of its prompt, which gets unknown tokens."
        return None

    def slip(self, table: Table) -> str | None:
        """Says what is almost surely a mistake in the template, unless a model has already been trained with it."""
        tokenizer = self._tokenizer
        if "\\n" in self.prompt.template:
            return (
                "data.prompt has a backslash and an n, not a line break. In a shell, quote the override as $'...'. "
                "If you mean those two characters, put them in a column, such as one of a source's constants."
            )
        if not isinstance(tokenizer, OwnTokenizer):
            return None
        first = self.encode(values_of(table, self.prompt.columns_in(table), 0))
        if first[:1] == [tokenizer.decoder_start_id] and first[0] not in (tokenizer.bos_id, tokenizer.eos_id):
            return "data.prompt starts with the decoder's start token, so prev_output_tokens has it twice. Remove it."
        return None
