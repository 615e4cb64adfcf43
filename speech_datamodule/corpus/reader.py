"""From the names of the splits to their tables."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from speech_datamodule.corpus.paths import Paths
from speech_datamodule.corpus.store import Store
from speech_datamodule.errors import SettingsError
from speech_datamodule.manifests.splits import split_names
from speech_datamodule.manifests.table import Corpus, Table
from speech_datamodule.run_settings import RunSettings
from speech_datamodule.settings import Settings
from speech_datamodule.storage.remote import Remote

ROLES = ("train", "val", "test", "predict")


class Reader(ABC):
    """There is one kind for speech and one for text. A role is one of `ROLES`, and has a list of splits."""

    def __init__(self, settings: Settings) -> None:
        self.run, self.store = RunSettings(settings), Store(settings)
        remote = Remote.of(settings.get("remote"))
        self.paths = Paths(settings["root"], self.store.cache, remote, self.run.bad_rows.retries)
        self.splits = {
            role: list(map(self.paths.without_credentials, split_names(role, settings[role], self.paths.root)))
            for role in ROLES
        }
        settings.update(self.splits, root=self.paths.given_root)
        # `check` sets this, to report what would otherwise stop the reading.
        self.is_lenient = False

    @abstractmethod
    def tables_of(self, split: str) -> list[Table]: ...

    def tables(self, role: str) -> list[Table]:
        return [table for split in self.splits[role] for table in self.tables_of(split)]

    def require(self, role: str) -> None:
        if not self.splits[role]:
            raise SettingsError(f"data.{role} is not set. Name a manifest there, and its folder in data.root.")

    def training_corpus(self) -> Corpus:
        self.require("train")
        return self.store.once("corpus", lambda: Corpus(self.tables("train")))

    def first_corpus(self) -> Corpus:
        """The training corpus, or else the first evaluation set."""
        role = next((role for role, names in self.splits.items() if names), "train")
        return self.training_corpus() if role == "train" else Corpus(self.tables(role)[:1])

    def concurrent_reads(self, corpus: Corpus) -> int:
        """How many of a batch's rows a worker reads at the same time."""
        return 1

    def column_digests(self, table: Table, names: Sequence[str]) -> dict[str, str | None]:
        """For a checkpoint: the digests of these columns, where `Table.content_digests` lacks them."""
        return {}

    def plan_facts(self, corpus: Corpus) -> dict[str, Any]:
        """For a checkpoint: what can explain a difference between two plans."""
        return {}
