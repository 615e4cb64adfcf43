"""A pipeline's tokenizers, and what follows from them for any task: unknown tokens, coverage and `check`'s findings."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

from speech_datamodule.corpus.reader import Reader
from speech_datamodule.corpus.stages import stage
from speech_datamodule.pipeline import unknown_tokens
from speech_datamodule.pipeline.text_checks import table_coverage
from speech_datamodule.pipeline.tokenizing import (
    TokenizerSource,
    make_tokenizer_asset,
    tokenizer_of,
    unsaved_behaviour,
    users_code,
)
from speech_datamodule.pipeline.unknown_tokens import UnknownRows
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.text.coverage import Coverage
from speech_datamodule.text.prompts import Prompt
from speech_datamodule.text.protocol import TokenizerLike, fingerprint
from speech_datamodule.text.sentences import Texts
from speech_datamodule.util.cache import digest
from speech_datamodule.util.errors import DataError, SettingsError

Use = Literal["training", "evaluation", "prediction"]
Value = TypeVar("Value")


class Tokenizers(ABC):
    """A name is that of the setting and of the asset: `tokenizer` or `source_tokenizer`."""

    @abstractmethod
    def tokenizer(self, name: str) -> TokenizerLike: ...

    @abstractmethod
    def make_assets(self) -> None: ...

    @abstractmethod
    def unknown_rows(self, corpus: Corpus, use: Use) -> list[UnknownRows]:
        """Returns the rows that have an unknown token, for each text in which they are looked for."""

    @abstractmethod
    def coverage(self) -> dict[str, Coverage]:
        """Measures every split, on a sample."""

    def identity(self) -> list[str] | None:
        """Returns a cache key for what the tokenizer does, or None if it runs a user's code, which may change."""
        return None

    def for_rows(self) -> TokenizerLike | None:
        """Returns what `Row.tokenizer` gives. Prediction may need none, so most DataModules leave it to `for_split`."""
        return None

    def unsaved_settings(self) -> dict[str, Any]:
        """Returns what shapes the tokens but is not in the checkpoint's copy, by config key."""
        return {}

    def problems(self, table: Table) -> Iterator[tuple[Literal["error", "warning"], str, str]]:
        """Yields `check`'s findings about one manifest."""
        yield from ()


class TranscriptTokenizer(Tokenizers):
    """The one tokenizer of speech manifests' `text` column."""

    def __init__(
        self,
        source: TokenizerSource,
        reader: Reader,
        *,
        prompt: Prompt | None = None,
        is_for_ctc: bool = False,
        is_for_rows: bool = False,
    ) -> None:
        self.stages = reader.stages
        self._source = source
        self._reader = reader
        self._prompt = prompt
        self._is_for_ctc = is_for_ctc
        self._is_for_rows = is_for_rows
        self._failure: DataError | None = None

    def tokenizer(self, name: str = "tokenizer") -> TokenizerLike:
        if self._failure:
            raise self._failure.with_traceback(None)
        try:
            return self._tokenizer()
        except DataError as error:
            # `check` goes on without a tokenizer, and must not try to train one again for each row.
            if self._reader.is_lenient:
                self._failure = error
            raise

    def make_assets(self) -> None:
        self._asset()

    def unknown_rows(self, corpus: Corpus, use: Use) -> list[UnknownRows]:
        found = []
        for table in self._reader.kept(corpus).tables:
            if use == "prediction" or not table.has("text"):
                continue
            if unknown_tokens.is_counted(self._reader, table, self._source, self.tokenizer, use == "training"):
                found.append(unknown_tokens.in_table(table, self.tokenizer(), self.identity(), self._reader))
        return found

    def coverage(self) -> dict[str, Coverage]:
        coverage: dict[str, Coverage] = {}
        for role in self._reader.splits:
            for table in self._reader.tables(role):
                if table.has("text"):
                    coverage |= table_coverage(table, self.tokenizer())
        return coverage

    def identity(self) -> list[str] | None:
        if users_code(self.tokenizer()):
            return None
        return [digest(self._asset()), fingerprint(self.tokenizer())]

    def for_rows(self) -> TokenizerLike | None:
        return self.tokenizer() if self._is_for_rows else None

    def unsaved_settings(self) -> dict[str, Any]:
        return unsaved_behaviour(self.tokenizer(), self._source, "data.tokenizer")

    def problems(self, table: Table) -> Iterator[tuple[Literal["error", "warning"], str, str]]:
        training = self._reader.splits["train"]
        is_trained_here = not self._prompt and getattr(self._source, "trains", False)
        if is_trained_here and not ([table.key] == training[:1] and table.has("text")):
            return
        try:
            self.tokenizer()
        except DataError as error:
            if is_trained_here:
                yield "warning", "tokenizer", f"Training would stop, and rows were not checked for CTC: {error}"
            else:
                yield "error", "prompt" if self._prompt else "tokenizer", str(error)
            return
        may_refuse = table.key in training and self._reader.config.filter.unknown_tokens == "refuse"
        for found in self.unknown_rows(Corpus([table]), "evaluation"):
            for are_too_many, message in found.findings():
                yield "error" if are_too_many and may_refuse else "warning", "unknown tokens", message

    @stage
    def _tokenizer(self) -> TokenizerLike:
        return tokenizer_of(self._asset(), self._source)

    def _asset(self) -> dict[str, Any]:
        def make() -> dict[str, Any]:
            return make_tokenizer_asset(self._source, self._texts, self._reader, self._prompt, for_ctc=self._is_for_ctc)

        return self._reader.assets.get("tokenizer", make)

    def _texts(self) -> list[Texts]:
        if not self._reader.splits["train"]:
            raise SettingsError(
                "There is no tokenizer. Set data.tokenizer.model or data.train, or use from_checkpoint."
            )
        return list(map(Texts.of_table, self._reader.asset_corpus().tables))


def required(tokenizers: Value | None) -> Value:
    if tokenizers is None:
        raise SettingsError(
            'This DataModule has no tokenizer. Give TaskDataModule one, as in tokenizer={"model_type": "char"}, or in '
            "a config data.tokenizer.model_type=char."
        )
    return tokenizers
