"""Turns the names of the splits into tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from speech_datamodule.config.source import Source
from speech_datamodule.corpus.config import ROLES, RunConfig
from speech_datamodule.corpus.sources import members, named
from speech_datamodule.corpus.stages import Assets, Notices, Stages, stage
from speech_datamodule.storage.locations import Locator
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.shared_arrays import shared


class Reader(ABC):
    """There is one subclass for speech and one for text. A role is one of `ROLES`, and has a list of splits."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.paths = config.paths
        self.stages = Stages()
        self.notices = Notices(self.stages)
        self.assets = Assets(self.notices)
        # The keys of each role's sources. A key is the name, unless another role has a different source of that name.
        self.splits: dict[str, list[str]] = {}
        self.sources: dict[str, Source] = {}
        # The same keys, with those of one Source's manifests together.
        self.sets: dict[str, list[list[str]]] = {}
        for role in ROLES:
            groups = map(members, named(role, getattr(config, role)))
            self.sets[role] = [[self.add(one, role, key) for key, one in group.items()] for group in groups]
            self.splits[role] = [key for keys in self.sets[role] for key in keys]
        # `check` sets this, to report what would otherwise stop the reading.
        self.is_lenient = False
        # Why a new run may not use a source, by its key. They wait for a checkpoint that has trained on it.
        self.doubts: dict[str, str] = {}
        # Whether a training loop has started, and may still load a checkpoint.
        self.awaits_checkpoint: Callable[[], bool] = bool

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

    @stage
    def training_corpus(self) -> Corpus:
        self.require("train")
        return Corpus([self.for_training(table) for table in self.tables("train")])

    def for_training(self, table: Table) -> Table:
        """Returns the rows that the plan draws from."""
        return table

    def share(self, array: np.ndarray) -> np.ndarray:
        """Shares a long-lived array with a value for each row, so that a node's ranks and workers hold it once."""
        return shared(self.config.cache, array)

    def first_corpus(self) -> Corpus:
        """Returns the training corpus, or else the first evaluation set."""
        role = next((role for role, names in self.splits.items() if names), "train")
        if role == "train":
            return self.training_corpus()
        return Corpus([self.tables_of(key)[0] for key in self.sets[role][0]])

    def asset_corpus(self) -> Corpus:
        """The rows that tokenizers and labels are made from."""
        return self.kept(self.first_corpus().uncut)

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
