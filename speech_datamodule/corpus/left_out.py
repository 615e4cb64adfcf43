"""The rows that a run leaves out by name: those in data.filter.exclude, and training rows that evaluation has too."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.cache import checksum
from speech_datamodule.corpus.exclude_file import Candidate, ExcludeFile, exclusion_line
from speech_datamodule.corpus.from_files import files_key
from speech_datamodule.corpus.reader import ROLES
from speech_datamodule.corpus.same_audio import MOST_FILES_LOOKED_AT, Side, rows_also_in
from speech_datamodule.corpus.windows import WINDOWS_KEY
from speech_datamodule.errors import DataError, ManifestError, RowError, SettingsError
from speech_datamodule.manifests.table import Corpus, Table

if TYPE_CHECKING:
    from speech_datamodule.corpus.speech_reader import SpeechReader

OnLeak = Literal["raise", "drop", "keep"]

_LISTED, _LEAKED = "listed in data.filter.exclude", "also in an evaluation set"
_EVALUATION = ("val", "test")


class LeftOut:
    def __init__(self, reader: "SpeechReader", on_leak: OnLeak) -> None:
        self._reader, self.on_leak = reader, on_leak
        # Whether data.filter comes from a checkpoint. Its list says nothing about what is predicted later.
        self.is_inherited = False
        # Gives the mask of the rows that a checkpoint's run left out, or None if it had another training corpus.
        self.in_checkpoint: Callable[[Corpus], np.ndarray | None] | None = None
        # By the key of their source. The file is read once, as it may be edited during a run.
        self._listed_ids: dict[str, pa.Array] | None = None

    def by_reason(self, corpus: Corpus) -> dict[str, np.ndarray]:
        """Returns a mask of the corpus's rows for each reason that is in force."""
        masks = {}
        if self._has_list(corpus.tables[0]):
            masks[_LISTED] = np.concatenate([self._listed(table) for table in corpus.tables])
        if self.on_leak == "drop" and any(table.key in self._reader.splits["train"] for table in corpus.tables):
            masks[_LEAKED] = np.concatenate([self._dropped(table) for table in corpus.tables])
        return masks

    def fix(self, corpus: Corpus, is_listed: np.ndarray) -> None:
        """Takes these rows in place of the file's, to rebuild an earlier part of a run."""
        parts = zip(corpus.tables, np.split(is_listed, corpus.starts[1:-1]), strict=True)
        self._listed_ids = {table.key: table.columns["id"].filter(part) for table, part in parts}

    def lines_for(self, corpus: Corpus, rows: np.ndarray) -> list[str]:
        """Returns a line of the exclude file for each training row: its id alone, unless another manifest has it."""
        ids = corpus.texts("id", rows)
        manifests = defaultdict(set)
        for one in self._readable(ROLES):
            cells = one.table.columns["id"]
            for row_id in cells.filter(pc.is_in(cells, pa.array(ids, cells.type))).to_pylist():
                manifests[row_id].add(one.table.manifest)
        tables = [corpus.tables[corpus.locate(row)[0]] for row in rows.tolist()]
        return [
            exclusion_line("train", table, row_id) if len(manifests[row_id]) > 1 else row_id
            for table, row_id in zip(tables, ids, strict=True)
        ]

    def require_no_leak(self, evaluation: Corpus | None = None) -> None:
        """Refuses training rows that this evaluation set has too. None stands for every set, before training."""
        reader = self._reader
        if self.on_leak == "keep" or reader.is_lenient or not reader.splits["train"]:
            return
        trained = [one.table for one in self._readable(["train"])]
        if len(trained) < len(reader.splits["train"]):
            # A checkpoint is often evaluated where its training data is not. Training itself stops at its own error.
            return
        corpus, is_past = Corpus(trained), False
        left_out = self.in_checkpoint(corpus) if self.in_checkpoint and evaluation else None
        if left_out is None:
            left_out = reader.excluded(corpus)
        else:
            is_past = True
        for held_out in evaluation.tables if evaluation else [one.table for one in self._readable(_EVALUATION)]:
            for table, start in zip(trained, corpus.starts, strict=False):
                rows = self.shared_rows(table, held_out)
                if len(rows := rows if left_out is None else rows[~left_out[start + rows]]):
                    raise self._leak_error(table, rows, held_out, is_past=is_past)

    def is_trained_on_whole(self, table: Table) -> bool:
        """Whether the very same source is named for training, which is how users test that a model can learn."""
        reader = self._reader

        def identity(one: Table) -> object:
            return one.manifest, one.version, reader.locator(one).folders

        return any(identity(one.table) == identity(table) for one in self._readable(["train"]))

    def shared_rows(self, trained: Table, held_out: Table) -> np.ndarray:
        """Returns the rows of `trained` that have the audio and the span of a row that is evaluated."""
        reader, none = self._reader, np.zeros(0, dtype=np.int64)

        def find() -> np.ndarray:
            if not (trained.has("audio") and held_out.has("audio")) or self.is_trained_on_whole(held_out):
                return none
            evaluated = np.flatnonzero(~self._listed(held_out))
            compare = functools.cache(lambda: rows_also_in(self._side(trained), self._side(held_out), evaluated))
            key = self._version(trained), self._version(held_out), checksum(evaluated)
            # Only the absence of a leak is cached, since a leak can be mended by moving files.
            return compare() if reader.store.cache.value("leak", key, lambda: len(compare()) > 0) else none

        return reader.store.once(("shared rows", trained.key, held_out.key), find)

    def _version(self, table: Table) -> object:
        locator = self._reader.locator(table)
        if len(table) > MOST_FILES_LOOKED_AT:
            return table.version, locator.folders
        # Its links are followed, and one may have been pointed at another file.
        return table.version, files_key(table, locator, np.arange(len(table)))

    def _side(self, table: Table) -> Side:
        reader = self._reader

        def make() -> Side:
            peers = reader.tables("train") if table.key in reader.splits["train"] else [table]
            lengths = functools.cache(functools.partial(reader.declared_lengths, table, skips=True))
            return Side(
                table, reader.locator(table), lengths, follows_links=sum(map(len, peers)) <= MOST_FILES_LOOKED_AT
            )

        # A training table is compared with few sets, and its names are too large to keep.
        return make() if table.key in reader.splits["train"] else reader.store.once(("side", table.key), make)

    def _leak_error(self, trained: Table, rows: np.ndarray, held_out: Table, *, is_past: bool) -> DataError:
        own = rows_also_in(self._side(held_out), self._side(trained), rows)
        own = own[~self._listed(held_out)[own]]
        remedy = "Set data.on_leak=drop to leave them out of training, or data.on_leak=keep to train on them."
        if is_past:
            remedy = "The checkpoint was trained on them. Evaluate other rows, or set data.on_leak=keep."
        return ManifestError(
            f"{len(own)} of the {len(held_out)} row(s) of the evaluation set {held_out.name} have the same audio and "
            f"span as {len(rows)} row(s) of the training source {trained.name}, such as "
            f"{trained.describe(int(rows[0]))}. {remedy}"
        )

    def _dropped(self, table: Table) -> np.ndarray:
        is_shared = np.zeros(len(table), dtype=bool)
        for role in _EVALUATION if table.key in self._reader.splits["train"] else ():
            for held_out in self._reader.tables(role):
                is_shared[self.shared_rows(table, held_out)] = True
        return is_shared

    def _has_list(self, table: Table) -> bool:
        if self.is_inherited and self._reader.is_only_predicted(table):
            return False
        return self._listed_ids is not None or self._reader.run.filter.exclude is not None

    def _listed(self, table: Table) -> np.ndarray:
        reader = self._reader
        if not self._has_list(table):
            return np.zeros(len(table), dtype=bool)
        if self._listed_ids is None:
            roles = ROLES[:3] if self.is_inherited else ROLES
            file, found = ExcludeFile(reader.paths.file(reader.run.filter.exclude or "")), list(self._readable(roles))
            knows_all = len(found) == sum(len(reader.splits[role]) for role in roles)
            knows_all &= bool(reader.splits["train"]) or not self.is_inherited
            self._listed_ids = file.ids_by_source(found, knows_all_sources=knows_all)
        ids = self._listed_ids.get(table.key.removesuffix(WINDOWS_KEY))
        return np.zeros(len(table), dtype=bool) if ids is None else pc.is_in(table.columns["id"], ids).to_numpy(False)

    def _readable(self, roles: Sequence[str]) -> Iterator[Candidate]:
        """Yields the sources that can be read. Any other raises its error when it is used."""
        reader = self._reader

        def attempt(key: str) -> Table | None:
            with contextlib.suppress(ManifestError, RowError, SettingsError):
                return reader.table(key)
            return None

        for role in roles:
            for key in reader.splits[role]:
                if (table := reader.store.once(("readable", key), functools.partial(attempt, key))) is not None:
                    yield Candidate(role, reader.sources[key], table)
