"""Adds the columns of a source's joins to its table, by id."""

import json
import posixpath
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.options import suggestion
from speech_datamodule.config.source import Join, Manifest, Source
from speech_datamodule.corpus.paths import Paths
from speech_datamodule.formats.parsers.cells import RULES, Cells, filled
from speech_datamodule.formats.pieces import ORDER
from speech_datamodule.formats.places import Found
from speech_datamodule.formats.readers.columns import USUAL_NAMES
from speech_datamodule.formats.readers.join_tables import Field, JoinRows, JoinTable, join_in_memory, open_join
from speech_datamodule.formats.readers.predictions import PLACE
from speech_datamodule.formats.splits import find_split
from speech_datamodule.storage.clips import are_as_declared
from speech_datamodule.storage.commands import is_command
from speech_datamodule.storage.locations import is_named_as_sound
from speech_datamodule.table.blocks import BLOCK_ROWS, Column, are_equal, converted, first_where, gathered
from speech_datamodule.table.caching import added_columns
from speech_datamodule.table.columns import SETTABLE, STANDARD, Kind, extra_column, is_extra
from speech_datamodule.table.facts import TEXT_PROBLEM, Facts, plain_name
from speech_datamodule.table.strings import earlier_uses, unsigned
from speech_datamodule.table.table import Table
from speech_datamodule.util.cache import Cache, despite_deletion
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.urls import without_signature

# 1 for a row whose id the join lacks. A table has this column only if there is such a row.
IS_UNJOINED = "_is_unjoined"
# These only say which row a line of PredictionWriter is for.
_OF_THE_ROW = (*PLACE, "start_seconds", "end_seconds", "source")
_ROWS_COMPARED = 1000
_BLANKS: dict[Kind, str | bytes] = {Kind.TEXT: "", Kind.JSON: "null", Kind.ARRAY: b"null"}


class Gap(NamedTuple):
    """The rows whose ids a join lacks, and the columns that are blank in them."""

    origin: str
    join: Join
    columns: list[str]
    rows: np.ndarray


class Joined(NamedTuple):
    """A table with its joins' columns, and without them."""

    table: Table
    unjoined: Table
    gaps: Sequence[Gap] = ()


def with_joins(table: Table, source: Source, paths: Paths, cache: Cache, options: Manifest) -> Joined:
    unjoined = table
    gaps = []
    if source.root is not None:
        paths = paths.under(str(source.root))
    for join in source.joins:
        origin, added = despite_deletion(_Joining(table, source, join, paths, cache, options).added)
        if added.has(IS_UNJOINED):
            # The table's own speakers or labels are among them too, unchanged.
            columns = [name for name in added.columns if is_extra(name) or table.digest(name) != added.digest(name)]
            gaps.append(Gap(origin, join, columns, added.columns[IS_UNJOINED].to_numpy().view(bool)))
        table = table.with_columns_of(added)
    return Joined(table, unjoined, gaps)


class _Joining:
    def __init__(self, table: Table, source: Source, join: Join, paths: Paths, cache: Cache, options: Manifest) -> None:
        self._quoting = options.quoting
        self._table = table
        self._join = join
        self._paths = paths
        self._cache = cache
        self._source_names = [table.key, table.name, source.path if isinstance(source.path, str) else ""]
        self._names = {plain_name(new): plain_name(own) for new, own in join.names.items()}
        self._id_field = self._names.pop("id", "id")
        self._origin = ""

    def added(self) -> tuple[str, Table]:
        """Returns where the columns come from, and a table of them."""
        other = self._open()
        self._origin = other.origin

        def make(facts: Facts) -> dict[str, Any]:
            with other.read() as rows:
                return self._columns(rows, facts)

        options = [other.key, self._id_field, self._names, self._join.replace, self._join.check_audio]
        added = added_columns(self._cache, self._table, ["join", options, self._source_names], make)
        if other.links:
            added.links = {name: other.links for name in added.columns if added.kind(name) is Kind.ARRAY}
        return other.origin, added

    def _open(self) -> JoinTable:
        remote = self._paths.remote_manifests()
        wanted = sorted({self._id_field, *_OF_THE_ROW, *self._names.values()}) if self._names else []
        path = self._join.path
        if isinstance(path, pa.Table):
            return join_in_memory(remote.store, path, wanted)
        return open_join(remote.store, self._find(str(path)), self._id_field, wanted, self._quoting)

    def _find(self, name: str) -> Found:
        places = self._paths.places_of(name)
        for place in places:
            found = find_split(place)
            if found:
                return found
        raise ManifestError(
            f"Source.join names {name!r}, but there is nothing at {' or '.join(place.where for place in places)}. "
            "Check the path. PredictionWriter makes a .jsonl or a .tsv only once it has all the rows."
        )

    def _columns(self, rows: JoinRows, facts: Facts) -> dict[str, Any]:
        is_from_writer = set(PLACE) <= rows.fields.keys() or ORDER in rows.fields
        places = self._places(rows, is_from_writer)
        columns: dict[str, Any] = {}
        if (places < 0).any():
            columns[IS_UNJOINED] = (places < 0).astype(np.uint8)
        if set(PLACE) <= rows.fields.keys() and self._table.has_audio:
            columns |= self._lengths(rows, places)
        for name, own in self._chosen(rows, is_from_writer).items():
            field = rows.fields[own]
            column = self._column_for(name, field)
            self._make_room(name, own, column, facts)
            if is_extra(column):
                cells = field.cells()
                blank = _BLANKS[field.kind]
            else:
                cells = RULES[column].of_text(Cells(self._table.cached, {own: _texts(rows, own)}, str), own)
                blank = ""
            columns[column] = _at(cells, places, blank)
        if "text" in columns and self._table.has(TEXT_PROBLEM):
            columns[TEXT_PROBLEM] = pa.repeat(pa.scalar("", pa.large_string()), len(places))
        return columns

    def _places(self, rows: JoinRows, is_from_writer: bool) -> np.ndarray:
        """Returns each row's place among the join's, or -1."""
        if self._id_field not in rows.fields:
            raise ManifestError(
                f"{self._origin} has no column {self._id_field!r} to join by. Its columns are: "
                f"{name_some(rows.fields, most=30)}. Name that of the ids, as in join={{'path': ..., 'columns': "
                "{'id': 'NAME'}}."
            )
        ids = unsigned(filled(_texts(rows, self._id_field), self._id_field, rows.error))
        own = self._table.columns["id"]
        numbers = np.arange(len(ids))
        uses = earlier_uses(ids)
        if uses is not None and is_from_writer and "source" in rows.fields:
            is_own = pc.is_in(_texts(rows, "source"), pa.array(self._source_names, pa.large_string()))
            if pc.any(is_own).as_py():
                numbers = np.flatnonzero(is_own)
                ids = ids.filter(is_own)
                uses = earlier_uses(ids)
        if uses is not None:
            first = int(np.argmax(uses > 0))
            problem = f"the id {ids[first].as_py()!r} is repeated, and {np.count_nonzero(uses)} row(s) repeat an id."
            raise rows.error(int(numbers[first]), f"{problem} {self._remedy_for_repeats(rows, is_from_writer)}")
        if are_equal(ids, own):
            return numbers
        found = pc.index_in(own, pa.chunked_array(ids).combine_chunks()).fill_null(-1).to_numpy()
        return np.append(numbers, -1)[found]

    def _remedy_for_repeats(self, rows: JoinRows, is_from_writer: bool) -> str:
        if is_from_writer and "start_seconds" in rows.fields and _numbers(rows, "start_seconds").any():
            return (
                "Its lines are windows of longer rows. Use it as a split of its own, or predict again with "
                "windows={'seconds': None}."
            )
        if is_from_writer and "source" in rows.fields:
            sources = name_some(pc.unique(_texts(rows, "source")).to_pylist())
            return f"It was made from the sources {sources}. Give this Source the name that it had there."
        return "Keep one row for each id."

    def _lengths(self, rows: JoinRows, places: np.ndarray) -> dict[str, np.ndarray]:
        """Checks that the lines are of these rows' audio. They then give any lengths, so that no header is read."""
        table = self._table
        matched = np.flatnonzero(places >= 0)
        if table.facts.rows_are == "packed" or not self._join.check_audio or not len(matched):
            return {}
        seconds = np.append(np.round(_numbers(rows, "end") - _numbers(rows, "start"), 9), np.nan)[places]
        theirs = _texts(rows, "audio")
        are_same_files = True
        for row in matched[:: -(-len(matched) // _ROWS_COMPARED)].tolist():
            own = without_signature(table.value("audio", row))
            other = theirs[places[row]].as_py()
            stated = table.numbers("duration", np.array([row]))[0]
            has_other_length = stated > 0 and seconds[row] > 0 and not are_as_declared(seconds[row], stated)
            # A Kaldi folder gives its audio to one task and its features to another.
            is_comparable = (is_named_as_sound(own), is_command(own)) == (is_named_as_sound(other), is_command(other))
            if (is_comparable and _stem(own) != _stem(other)) or has_other_length:
                raise rows.error(
                    int(places[row]),
                    f"it was made from {seconds[row]:g} s of {other}, but {table.describe(row)} is other audio, in "
                    f"{own}. Predict on this source again. If they are the same rows after all, use "
                    "join={'path': ..., 'check_audio': False}.",
                )
            are_same_files &= other.endswith(own.removeprefix("./"))
        is_stated = table.has("duration") or table.has("first_sample")
        if is_stated or not are_same_files or (table.has("n_frames") and not is_named_as_sound(table.first_location)):
            return {}
        return {"duration": seconds}

    def _chosen(self, rows: JoinRows, is_from_writer: bool) -> dict[str, str]:
        """Returns the join's own name for each column to add."""
        others = [name for name in rows.fields if name != self._id_field and not name.startswith("_")]
        if is_from_writer:
            others = [name for name in others if name not in _OF_THE_ROW]
        for own in self._names.values():
            if own not in rows.fields:
                raise ManifestError(
                    f"{self._origin} has no column {own!r}, which Source.join asks for. {suggestion(own, others)}"
                    "Check the join's columns."
                )
        if not self._names and not others:
            raise ManifestError(f"{self._origin} has no column besides its ids, so it adds nothing. Check its header.")
        return self._names or {name: name for name in others}

    def _column_for(self, name: str, field: Field) -> str:
        """A column such as `sentence` is the text, as in a manifest, if the rows have no text yet."""
        ours = SETTABLE.get(name)
        if not ours:
            usual = (column for column, names in USUAL_NAMES.items() if name in names and column in SETTABLE)
            ours = next((column for column in usual if not self._table.own_column(column)), None)
        # Scores and lists of tags are called `label` too.
        if ours == "label" and field.kind is not Kind.TEXT and _first_not_text(field) is not None:
            ours = None
        if ours and ours != "channel":
            return ours
        if name in (*STANDARD, "end", "seconds") and name != "label":
            raise ManifestError(
                f"{self._origin} has a column {name!r}, which must come from the manifest itself. Name the columns to "
                f"add, or rename it, as in join={{'path': ..., 'columns': {{'other_{name}': {name!r}}}}}."
            )
        return extra_column(name, field.kind)

    def _make_room(self, name: str, own: str, column: str, facts: Facts) -> None:
        earlier = self._table.own_column(name if is_extra(column) else column)
        if earlier and (not self._join.replace or is_extra(column) != is_extra(earlier)):
            raise ManifestError(
                f"{self._origin} has a column {name!r}, and so has the source {self._table.name} already. Rename it, "
                f"as in join={{'path': ..., 'columns': {{'new_{name}': {own!r}}}}}, or name only the other columns "
                "there. To use it in place of the source's own, add 'replace': True."
            )
        facts.headers = {header: column if held == earlier else held for header, held in facts.headers.items()}
        facts.headers[name] = column
        facts.joined.append(column)
        if column == "label":
            facts.has_numbered_labels = False
            facts.label_file = None


def _at(cells: Column, places: np.ndarray, blank: str | bytes) -> Column:
    whole = pa.chunked_array(cells).combine_chunks()
    some = (places[start : start + BLOCK_ROWS] for start in range(0, len(places), BLOCK_ROWS))
    return gathered(whole.take(pa.array(rows, mask=rows < 0)).fill_null(blank) for rows in some)


def _first_not_text(field: Field) -> int | None:
    if field.kind is Kind.ARRAY:
        return 0
    return first_where(field.cells(), lambda some: pc.invert(pc.match_substring_regex(some, r'^("|null$|-?\d+$)')))


def _texts(rows: JoinRows, name: str) -> Column:
    field = rows.fields[name]
    if field.kind is Kind.TEXT:
        return field.cells()
    row = _first_not_text(field)
    if row is not None:
        raise rows.error(row, f"its {name} is neither text nor a whole number. Fix it, or join it under another name.")

    def unquoted(cells: pa.Array) -> pa.Array:
        if not pc.starts_with(cells, '"').true_count:
            return pc.if_else(pc.equal(cells, "null"), "", cells)
        values = map(json.loads, cells.to_pylist())
        return pa.array(("" if value is None else str(value) for value in values), pa.large_string())

    return converted(field.cells(), unquoted)


def _numbers(rows: JoinRows, name: str) -> np.ndarray:
    def parsed(cells: pa.Array) -> pa.Array:
        return pc.if_else(pc.is_in(cells, pa.array(["", "null"], cells.type)), "nan", cells).cast(pa.float64())

    try:
        return converted(rows.fields[name].cells(), parsed).to_numpy()
    except pa.ArrowException as error:
        raise rows.error(0, f"its column {name} does not hold seconds throughout. Remove that column.") from error


def _stem(location: str) -> str:
    """The audio may have been moved, or converted to another format."""
    return posixpath.splitext(posixpath.basename(location))[0]
