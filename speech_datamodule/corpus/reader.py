"""Turns the names of the splits into tables."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from speech_datamodule.config.settings import Settings
from speech_datamodule.config.source import Source
from speech_datamodule.corpus.config import RunSettings
from speech_datamodule.corpus.paths import Paths
from speech_datamodule.corpus.sources import members, named, sources_of
from speech_datamodule.corpus.store import Store
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.remote import remote_of
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import SettingsError

ROLES = ("train", "val", "test", "predict")


class Reader(ABC):
    """There is one subclass for speech and one for text. A role is one of `ROLES`, and has a list of splits."""

    def __init__(self, settings: Settings) -> None:
        self.run, self.store = RunSettings(settings), Store(settings)
        remote = remote_of(settings)
        self.paths = Paths(settings["root"], self.store.cache, remote, self.run.bad_rows.retries)
        # The keys of each role's sources. A key is the name, unless another role has a different source of that name.
        self.splits: dict[str, list[str]] = {}
        self.sources: dict[str, Source] = {}
        # The same keys, with those of one Source's manifests together.
        self.sets: dict[str, list[list[str]]] = {}
        for role in ROLES:
            given = sources_of(role, settings[role], self.paths)
            settings[role] = [source.path if source.is_only_a_name else source for source in given]
            groups = map(members, named(role, given))
            self.sets[role] = [[self.add(one, role, key) for key, one in group.items()] for group in groups]
            self.splits[role] = [key for keys in self.sets[role] for key in keys]
        settings["root"] = self.paths.given_root
        # `check` sets this, to report what would otherwise stop the reading.
        self.is_lenient = False
        # Why a new run may not use a source, by its key. They wait for a checkpoint that has trained on it.
        self.doubts: dict[str, str] = {}

    @abstractmethod
    def tables_of(self, key: str) -> list[Table]: ...

    def add(self, source: Source, use: str, key: str) -> str:
        """Registers a source, and returns its key, which is longer than `key` if another source has that."""
        while self.sources.setdefault(key, source) != source:
            key = f"{key} ({use})"
        return key

    def is_only_predicted(self, table: Table) -> bool:
        """Whether the table is used only for prediction, and so needs no text or labels."""
        return not any(table.key in self.splits[role] for role in ROLES[:3])

    def tables(self, role: str) -> list[Table]:
        return [table for key in self.splits[role] for table in self.tables_of(key)]

    def served_sets(self, role: str) -> list[Corpus]:
        """Returns what each of the role's evaluation loaders reads."""
        return [Corpus([table]) for table in self.tables(role)]

    def names(self, role: str) -> list[str]:
        return [str(self.sources[keys[0]].name) for keys in self.sets[role]]

    def require(self, role: str) -> None:
        if not self.splits[role]:
            raise SettingsError(f"data.{role} is not set. Name a manifest there, and its folder in data.root.")

    def training_corpus(self) -> Corpus:
        self.require("train")
        return self.store.once("corpus", lambda: Corpus(self.tables("train")))

    def first_corpus(self) -> Corpus:
        """Returns the training corpus, or else the first evaluation set."""
        role = next((role for role, names in self.splits.items() if names), "train")
        if role == "train":
            return self.training_corpus()
        return Corpus([self.tables_of(key)[0] for key in self.sets[role][0]])

    def asset_corpus(self) -> Corpus:
        """The rows that tokenizers and labels are made from."""
        return self.kept(self.first_corpus())

    def excluded(self, corpus: Corpus) -> np.ndarray | None:
        """Returns whether each row is left out by name, or None if no setting does that."""
        return None

    def kept(self, corpus: Corpus) -> Corpus:
        """Returns the corpus without its excluded rows. Assets are made from this, and checked against it."""
        return corpus

    def require_no_leak(self, evaluation: Corpus | None = None) -> None:
        """Refuses training rows that this evaluation set has too. None stands for every set, before training."""
        return

    def concurrent_reads(self, corpus: Corpus) -> int:
        """How many of a batch's rows a worker reads at the same time."""
        return 1

    def locators(self, corpus: Corpus) -> list[Locator]:
        """Returns what opens each table's audio. The list is empty for rows with no audio."""
        return []

    def column_digests(self, table: Table, names: Sequence[str]) -> dict[str, str | None]:
        """Returns the digests that a checkpoint needs for these columns, beyond `Table.content_digests`."""
        return {}

    def plan_facts(self, corpus: Corpus) -> dict[str, Any]:
        """Returns values for a checkpoint to save, which can later explain why two plans differ."""
        return {}
