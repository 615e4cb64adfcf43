"""`data.prompt`: a template over a row's columns, whose tokens start the row's target."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from speech_datamodule.config.options import suggestion
from speech_datamodule.table.table import Table
from speech_datamodule.text.pretrained import PretrainedTokenizer, adds_language, language_in
from speech_datamodule.text.protocol import OwnTokenizer, TokenizerLike, any_of
from speech_datamodule.text.scanning import distinct_rows
from speech_datamodule.util.errors import ManifestError, SettingsError
from speech_datamodule.util.limits import MAX_PROMPT_CHARACTERS
from speech_datamodule.util.reporting import name_some

_PART = re.compile(r"\{\{|\}\}|\{[^{}]+\}|[{}]|[^{}]+")
# Text of this shape can only be meant as one token.
_TOKEN_SHAPE = re.compile(r"<\|[^<>]*\|>|<lang:[^<>]*>")
_MOST_PROMPTS_KEPT = 10_000
_PREVIOUS_TEXT = "<|startofprev|>"

Values = tuple[str, ...]


class Prompt:
    """A parsed template. Whatever is between braces is a column's name; nothing is formatted or run."""

    def __init__(self, template: str, key: str = "data.prompt") -> None:
        if len(template) > MAX_PROMPT_CHARACTERS:
            raise SettingsError(
                f"{key} has {len(template):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}. Shorten it."
            )
        # Literal text and columns alternate, so there is one more literal than there are columns.
        self.template, self.columns, self.literals = template, list[str](), [""]
        for part in _PART.findall(template):
            if part in ("{", "}"):
                raise SettingsError(
                    f"{key} is {template!r}, which has a stray {part}. Write a column as {{name}}, and a "
                    f"literal brace as {part * 2}."
                )
            if part.startswith("{") and part != "{{":
                self.columns.append(part[1:-1])
                self.literals.append("")
            else:
                self.literals[-1] += part[0] if part in ("{{", "}}") else part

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
        text, is_literal = self.literals[0], [True] * len(self.literals[0])
        for value, literal in zip(values, self.literals[1:], strict=True):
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


class _Encoded(NamedTuple):
    """A row's prompt. `ending` is its text from its last control token on, and `ending_ids` are that text's own."""

    ids: list[int]
    ending: str = ""
    ending_ids: Sequence[int] = ()


class PromptEncoder:
    """Encodes prompts. They skip the normalizer, which is meant for transcripts."""

    def __init__(self, prompt: Prompt, tokenizer: TokenizerLike) -> None:
        self.prompt, self._tokenizer = prompt, tokenizer
        self._token_ids: dict[str, int] = {}
        self._other_names: dict[str, str] = {}
        if isinstance(tokenizer, OwnTokenizer):
            self._token_ids = tokenizer.control_ids()
            self._other_names = tokenizer.other_names()
        self._tokens = any_of({*self._token_ids, *self._other_names})
        self._kept: dict[Values, _Encoded] = {}
        self._is_whisper = False
        # Whether a prompt and its answer are split as one text. A translation model splits a text on its own.
        self.joins = False
        if isinstance(tokenizer, PretrainedTokenizer):
            self._is_whisper = tokenizer.is_whisper
            self.joins = tokenizer.splits_whole_text and not tokenizer.language_ids
        # Whisper's previous text comes before its usual start token, so the prompt's first token starts the decoder.
        self.decoder_start_id: int | None = None
        if self._is_whisper and prompt.template.startswith(_PREVIOUS_TEXT):
            self.decoder_start_id = self._token_ids.get(_PREVIOUS_TEXT)

    def encode(self, values: Values) -> list[int]:
        """Returns the ids that a model generates from. If it `joins`, spaces at the end are left to the answer."""
        return self._encoded(values).ids

    def joined(self, values: Values, text: str) -> tuple[list[int], int]:
        """Returns the target for a prompt that `joins`, and how many of its tokens are the prompt's alone."""
        tokenizer = self._tokenizer
        assert isinstance(tokenizer, PretrainedTokenizer)
        prompt, ending, ending_ids = self._encoded(values)
        answer = tokenizer.prepared(text)
        start = len(prompt) - len(ending_ids)
        whole = tokenizer.encode_whole(ending + answer, ending_ids)
        if whole is None or prompt[start:] != ending_ids:
            # A cell spells a control token, so the two are split apart.
            spaces = ending[len(ending.rstrip(" ")) :]
            return [*prompt, *tokenizer.encode_as_written(spaces + answer), tokenizer.eos_id], len(prompt)
        ids = [*prompt[:start], *whole, tokenizer.eos_id]
        # A token that spans the two is the answer's.
        length = len(prompt)
        while ids[:length] != prompt[:length]:
            length -= 1
        return ids, length

    def _encoded(self, values: Values) -> _Encoded:
        encoded = self._kept.get(values)
        if encoded is None:
            encoded = self._encode(self._parts(values))
            if self.decoder_start_id is not None:
                encoded = encoded._replace(ids=encoded.ids[1:])
            if len(self._kept) < _MOST_PROMPTS_KEPT:
                self._kept[values] = encoded
        return encoded

    def _parts(self, values: Values) -> list[tuple[str, bool]]:
        """Returns the texts and the tokens by turns, with a text first and last."""
        parts = []
        for text, is_token in self.prompt.cut(values, self._tokens):
            if is_token and text not in self._token_ids:
                parts.append((self._other_names[text], True))
            else:
                parts.append((text, is_token))
        return parts

    def _encode(self, parts: list[tuple[str, bool]]) -> _Encoded:
        tokenizer = self._tokenizer
        if not isinstance(tokenizer, OwnTokenizer):
            return _Encoded([token for text, _ in parts if text for token in tokenizer.encode(text)])
        if adds_language(tokenizer):
            # NLLB's token is its bare code, so the template has no brackets to put around a column.
            language = language_in("".join(text for text, _ in parts))
            if language in tokenizer.language_ids:
                return _Encoded([tokenizer.language_ids[language]])
        if not self.joins:
            return _Encoded(tokenizer.encode_prompt(parts))
        assert isinstance(tokenizer, PretrainedTokenizer)
        ids = tokenizer.encode_prompt([*parts[:-1], (parts[-1][0].rstrip(" "), False)])
        ending = "".join(text for text, _ in parts[-2:])
        written = [self._token_ids[text] for text, is_token in parts[-2:] if is_token]
        return _Encoded(ids, ending, tokenizer.encode_whole(ending.rstrip(" "), written) or [])

    def languages(self, table: Table) -> Iterator[str]:
        """Yields what each token of the prompts would mean, were it a language's."""
        columns = self.prompt.columns_in(table)
        for index in self.prompt.rows_with_distinct_tokens(table):
            for text, is_token in self._parts(values_of(table, columns, index)):
                if is_token:
                    yield language_in(text)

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
                if is_token and part not in self._token_ids and part not in self._other_names:
                    raise ManifestError(
                        f"{table.describe(index)}: its prompt has {part[:80]}, which is not in the vocabulary. "
                        f"{self._hint(part)}Fix the row's columns or data.prompt."
                    )
        if adds_language(tokenizer):
            self._require_language_tokens(tokenizer, table, columns)
        first = self.encode(values_of(table, columns, 0))
        if tokenizer.unk_id in first and tokenizer.unk_id not in (tokenizer.eos_id, tokenizer.pad_id):
            return f"{table.describe(0)}: the tokenizer cannot encode all of its prompt, which gets unknown tokens."
        return None

    def _require_language_tokens(self, tokenizer: PretrainedTokenizer, table: Table, columns: Sequence[str]) -> None:
        if tokenizer.is_language_last:
            raise SettingsError(
                "This model's targets end with their language's token, and have no prompt. Set data.prompt=null."
            )
        known = tokenizer.language_ids
        stated = list(filter(table.has, ["target_language"]))
        for rows, _ in distinct_rows(table, [*columns, *stated], range(len(table))):
            for index in sorted(rows):
                ids = self.encode(values_of(table, columns, index))
                language = "".join(values_of(table, stated, index))
                # A row that has the model's own code needs that token. For any other, the prompt chooses.
                allowed = [known[language]] if language in known else known.values()
                if len(ids) != 1 or ids[0] not in allowed:
                    raise ManifestError(
                        f"{table.describe(index)}: data.prompt is not the token of its language {language[:80]!r}. "
                        f"Set data.prompt=null, and make target_language one of the model's codes: {name_some(known)}."
                    )

    def _hint(self, token: str) -> str:
        """Never offers a token that only looks alike, since the codes of two languages may differ in one letter."""
        if token == "<||>":
            return "A cell is empty. "
        for known in self._token_ids:
            if known.lower() == token.lower():
                return f"Did you mean {known!r}? "
        if self._other_names:
            return "Write a language as Whisper's code or its English name, with no region. "
        return ""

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
        values = values_of(table, self.prompt.columns_in(table), 0)
        first = self.encode(values)
        start = tokenizer.decoder_start_id
        has_previous_text = self.decoder_start_id is not None
        if first[:1] == [start] and start not in (tokenizer.bos_id, tokenizer.eos_id) and not has_previous_text:
            return "data.prompt starts with the decoder's start token, so prev_output_tokens has it twice. Remove it."
        if self._is_whisper and first.count(start) != int(has_previous_text):
            return (
                "data.prompt gives Whisper its start tokens out of order. With previous text, write "
                "<|startofprev|> {column}<|startoftranscript|> first. With none, leave both tokens out."
            )
        ends_in_word = self.prompt.template[-1].isalnum() and self._parts(values)[-1][0] != ""
        if self.joins and ends_in_word and table.has("text"):
            assert isinstance(tokenizer, PretrainedTokenizer)
            if tokenizer.prepared(table.value("text", 0))[:1].isalnum():
                return (
                    f"{table.describe(0)}: the last word of its prompt would run into the first of its text. End "
                    "data.prompt with a space, a line break or a control token."
                )
        return None
