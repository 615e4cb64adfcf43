"""The rows that a run leaves out by name: those in data.filter.exclude, and training rows that evaluation has too."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.corpus.config import ROLES
from speech_datamodule.corpus.exclude_file import ExcludeFile, exclusion_line
from speech_datamodule.corpus.leaks import Leaks
from speech_datamodule.corpus.speech_tables import SpeechTables
from speech_datamodule.table.facts import PARENT, WINDOW_PLACE
from speech_datamodule.table.table import Corpus, Table

_LISTED, _LEAKED = "listed in data.filter.exclude", "also in an evaluation set"


class LeftOut:
    def __init__(self, reader: SpeechTables) -> None:
        self._reader = reader
        self.leaks = Leaks(reader, self._listed)
        # Whether data.filter comes from a checkpoint. Its list says nothing about what is predicted later.
        self.is_inherited = False
        # By the key of their source. The file is read once, as it may be edited during a run.
        self._listed_ids: dict[str, pa.Array] | None = None
        # By a table's key and version, since finding them is a pass over all its ids.
        self._listed_rows: dict[tuple[str, ...], np.ndarray] = {}

    def by_reason(self, corpus: Corpus) -> dict[str, np.ndarray]:
        """Returns a mask of the corpus's rows for each reason that is in force."""
        masks = {}
        if self._has_list(corpus.tables[0]):
            masks[_LISTED] = np.concatenate([self._listed(table) for table in corpus.tables])
        if self.leaks.on_leak == "drop" and any(map(self._is_trained_on, corpus.tables)):
            masks[_LEAKED] = np.concatenate([self._leaked(table) for table in corpus.tables])
        return masks

    def fix(self, corpus: Corpus, is_listed: np.ndarray) -> None:
        """Takes these rows in place of the file's, to rebuild an earlier part of a run."""
        parts = zip(corpus.tables, np.split(is_listed, corpus.starts[1:-1]), strict=True)
        self._listed_ids = {table.uncut.key: table.columns["id"].filter(part) for table, part in parts}
        self._listed_rows = {}

    def lines_for(self, corpus: Corpus, rows: np.ndarray) -> list[str]:
        """Returns a line of the exclude file for each training row: its id alone, unless another manifest has it."""
        ids = corpus.texts("id", rows)
        manifests = defaultdict(set)
        for one in self._reader.readable(ROLES):
            cells = one.table.columns["id"]
            for row_id in cells.filter(pc.is_in(cells, pa.array(ids, cells.type))).to_pylist():
                manifests[row_id].add(one.table.manifest)
        tables = [corpus.tables[corpus.locate(row)[0]] for row in rows.tolist()]
        return [
            exclusion_line("train", table, row_id) if len(manifests[row_id]) > 1 else row_id
            for table, row_id in zip(tables, ids, strict=True)
        ]

    def _is_trained_on(self, table: Table) -> bool:
        return (table.uncut if table.has(WINDOW_PLACE) else table).key in self._reader.splits["train"]

    def _leaked(self, table: Table) -> np.ndarray:
        if table.has(WINDOW_PLACE):
            return self.leaks.dropped(table.uncut)[table.columns[PARENT].to_numpy()]
        return self.leaks.dropped(table)

    def _has_list(self, table: Table) -> bool:
        if self.is_inherited and self._reader.is_only_predicted(table):
            return False
        return self._listed_ids is not None or self._reader.config.filter.exclude is not None

    def _listed(self, table: Table) -> np.ndarray:
        reader = self._reader
        if not self._has_list(table):
            return np.zeros(len(table), dtype=bool)
        if self._listed_ids is None:
            roles = ROLES[:3] if self.is_inherited else ROLES
            file = ExcludeFile(reader.paths.file(reader.config.filter.exclude or ""))
            found = list(reader.readable(roles))
            knows_all = len(found) == sum(len(reader.splits[role]) for role in roles)
            knows_all &= bool(reader.splits["train"]) or not self.is_inherited
            self._listed_ids = file.ids_by_source(found, knows_all_sources=knows_all)
        ids = self._listed_ids.get(table.uncut.key)
        is_listed = np.zeros(len(table), dtype=bool)
        if ids is not None:
            key = table.key, *table.version
            if key not in self._listed_rows:
                self._listed_rows[key] = pc.indices_nonzero(pc.is_in(table.columns["id"], ids)).to_numpy()
            is_listed[self._listed_rows[key]] = True
        return is_listed
