"""The file in data.filter.exclude. A line is `id`, `source<TAB>id` or `role<TAB>source<TAB>id`."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.source import Source
from speech_datamodule.corpus.config import ROLES
from speech_datamodule.formats.splits import short_name
from speech_datamodule.table.columns import holds_json
from speech_datamodule.table.table import Table
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.textfile import filled_lines


class Candidate(NamedTuple):
    """A source whose rows a line can name."""

    role: str
    source: Source
    table: Table

    def line_for(self, row_id: str) -> str:
        return exclusion_line(self.role, self.table, row_id)

    def is_called(self, name: str) -> bool:
        if name in (_name_of(self.role, self.table), self.source.name):
            return True
        if not isinstance(path := self.source.path, str):
            return False
        # `dev` and `dev.tsv` are one manifest.
        return name == path or _without_suffix(name) == path or name == _without_suffix(path)


class _Scope(NamedTuple):
    """What a line says before its id. Each is empty if the line does not give it."""

    role: str
    source: str


class ExcludeFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._ids: dict[_Scope, list[str]] = defaultdict(list)
        for number, line in filled_lines(path):
            *scope, row_id = line.split("\t", 2)
            if len(scope) == 2 and scope[0] not in ROLES:
                raise ManifestError(
                    f"{path}, line {number}: {scope[0]!r} is not one of {', '.join(ROLES)}. Write an id on each line, "
                    "or a source and an id, or a role, a source and an id, with a tab between them."
                )
            self._ids[_Scope(*["", "", *scope][-2:])].append(row_id.strip(" "))

    def ids_by_source(self, candidates: Sequence[Candidate], *, knows_all_sources: bool) -> dict[str, pa.Array]:
        """Returns the ids of the listed rows, as batches give them, by the key of their source."""
        rows: dict[str, np.ndarray] = {}
        strays = []
        for scope, listed in self._ids.items():
            of_role = [one for one in candidates if scope.role in ("", one.role)]
            named = [one for one in of_role if not scope.source or one.is_called(scope.source)]
            ids = pa.array(dict.fromkeys(listed), pa.large_string())
            if not named:
                strays.append(scope)
            for candidate, is_listed in self._matches(scope, ids, named):
                if not (scope.source or knows_all_sources or candidate.role == "train"):
                    raise self._ambiguous(candidate, is_listed, "a source of this run that cannot be read here")
                rows[candidate.table.key] = is_listed | rows.get(candidate.table.key, False)
        for candidate in candidates:
            self._refuse_strays(strays, candidate)
            self._refuse_spaces(candidate)
        roles = {"", *(one.role for one in candidates)}
        if not rows and knows_all_sources and (own := [scope for scope in self._ids if scope.role in roles]):
            raise ManifestError(
                f"{self.path} (data.filter.exclude) names no row of this run. It lists {self._ids[own[0]][0]!r}, and "
                f"a row is named like {candidates[0].table.value('id', 0)!r}. Correct the list, or unset the option."
            )
        tables = {one.table.key: one.table for one in candidates}
        return {key: tables[key].columns["id"].filter(is_listed) for key, is_listed in rows.items()}

    def _matches(
        self, scope: _Scope, ids: pa.Array, named: Sequence[Candidate]
    ) -> Iterator[tuple[Candidate, np.ndarray]]:
        """Yields masks of the rows that have one of the ids. It refuses an id that could mean different rows."""
        earlier: list[tuple[Candidate, str, np.ndarray]] = []
        for candidate in named:
            table = candidate.table
            # `check` gives the role, and means our own id wherever a row has it.
            left = ids
            for column in dict.fromkeys(["id", table.column_for("id") or "id"]):
                cells = _id_cells(table, column)
                is_listed = pc.is_in(cells, left).to_numpy(False)
                if not is_listed.any():
                    continue
                is_found = pc.is_in(ids, cells.filter(is_listed)).to_numpy(False)
                for other, other_column, was_found in earlier:
                    are_same_rows = other.table.manifest == table.manifest and other_column == column
                    if not are_same_rows and (both := is_found & was_found).any():
                        shared = pc.is_in(cells, ids.filter(both)).to_numpy(False)
                        if other.table is not table:
                            raise self._ambiguous(candidate, shared, str(other.table.manifest))
                        if not cells.filter(shared).equals(table.columns["id"].filter(shared)):
                            raise self._ambiguous(candidate, shared, "another row, whose file has that name")
                earlier.append((candidate, column, is_found))
                left = ids.filter(~is_found) if scope.role else ids
                yield candidate, is_listed

    def _refuse_strays(self, strays: Sequence[_Scope], candidate: Candidate) -> None:
        """Lines for a source that this run lacks do nothing, unless one of their fields is the id of a row."""
        lines = {}
        for scope in strays:
            if scope.role in ("", candidate.role):
                for row_id in self._ids[scope]:
                    lines[row_id] = lines[scope.source] = (scope.source, row_id)
        if not lines:
            return
        cells = candidate.table.columns["id"]
        found = cells.filter(pc.is_in(cells, pa.array(lines, cells.type)))
        if len(found):
            name = found[0].as_py()
            source, row_id = lines[name]
            raise ManifestError(
                f"{self.path} lists {row_id!r} of the source {source!r}. This run has no such source, but "
                f"{candidate.table.name} has the id {name!r}. If you mean that row, write the line as "
                f"{candidate.line_for(name)!r}. If not, remove it."
            )

    def _refuse_spaces(self, candidate: Candidate) -> None:
        """A line whose tabs have become spaces would be read as an id that no row has."""
        meant = {}
        for line in self._ids.get(_Scope("", ""), ()):
            *scope, row_id = line.removeprefix(f"{candidate.role} ").split(maxsplit=1) or [""]
            if scope and candidate.is_called(scope[0]):
                meant[row_id] = line
        if not meant:
            return
        cells = candidate.table.columns["id"]
        found = cells.filter(pc.is_in(cells, pa.array(meant, cells.type))).to_pylist()
        if found and meant[found[0]] not in cells.to_pylist():
            raise ManifestError(
                f"{self.path} has spaces between the fields of the line {meant[found[0]]!r}. Separate them with "
                f"tabs, as in {candidate.line_for(found[0])!r}."
            )

    def _ambiguous(self, candidate: Candidate, is_listed: np.ndarray, other: str) -> ManifestError:
        row = int(is_listed.argmax())
        line = candidate.line_for(candidate.table.value("id", row))
        return ManifestError(
            f"{self.path} lists an id that could mean {candidate.table.describe(row)}, or a row of {other}. Put the "
            f"role and the source before the id, with tabs between them, as in {line!r}."
        )


def exclusion_line(role: str, table: Table, row_id: str) -> str:
    """Returns the line that names this row and no other."""
    return f"{role}\t{_name_of(role, table)}\t{row_id}"


def _name_of(role: str, table: Table) -> str:
    # The key's mark for the role depends on the run's other sources.
    return table.key.removesuffix(f" ({role})")


def _id_cells(table: Table, column: str) -> pa.Array:
    cells = table.cells(column)
    return pc.utf8_trim(cells, '"') if holds_json(column) else cells


def _without_suffix(name: str) -> str:
    return posixpath.join(posixpath.dirname(name), short_name(Path(name)))
