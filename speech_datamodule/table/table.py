"""The table that every manifest becomes: Arrow, cached and memory-mapped."""

import bisect
import functools
import itertools
import json
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.config.options import absolute, suggestion
from speech_datamodule.storage.locations import parse_location
from speech_datamodule.storage.shards import ShardMap
from speech_datamodule.table.array_cells import array_in, as_json, value_in
from speech_datamodule.table.array_links import LinkedFiles, without_places
from speech_datamodule.table.blocks import blocks, converted, spilling_in
from speech_datamodule.table.clip_columns import as_sizes, names_clips
from speech_datamodule.table.columns import Kind, Owner, holds_json, type_of
from speech_datamodule.table.facts import PROBLEM, TEXT_PROBLEM, plain_name
from speech_datamodule.table.row_audio import AudioColumns, RowAudio
from speech_datamodule.table.strings import edges_and_bytes, unsigned
from speech_datamodule.table.table_file import digest_of, read_table
from speech_datamodule.util.cache import Cache, put_back
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.memory import mapped
from speech_datamodule.util.urls import is_url, without_signatures

# These decide what is trained on.
CONTENT_COLUMNS = (
    "id",
    "n_frames",
    "start",
    "duration",
    "first_sample",
    "last_sample",
    "text",
    "source_text",
    "speaker",
    "label",
    "source_language",
    "target_language",
)
# What the digest of a column of arrays starts with.
ARRAY_DIGEST = "array "
# And of a column that names clips in shards.
CLIP_DIGEST = "clips "


class Table:
    """One manifest's rows. It is pickled as its path, so every process maps the same pages.

    `manifest` is a path, or a URL as text. `joined` have further columns for the same rows, from other files.
    """

    # Unique among the DataModule's tables, unlike the name.
    key: str
    # The source's own root, if it has one.
    root: Path | str | None = None
    # The whole manifest, if a source has selected these rows from it.
    selected_from: "Table | None" = None
    # The source's own rows, if these are windows of them.
    cut_from: "Table | None" = None

    def __init__(self, name: str, manifest: Path | str, cached: Path, joined: Sequence["Table"] = ()) -> None:
        self.name, self.key, self.manifest, self.cached = name, name, manifest, cached
        # The files stay mapped, so that deleting the cache does not end a run.
        self._content = mapped(cached)
        self.columns, self.facts, self._digests = read_table(self._content)
        self._own_shards = ShardMap(cached.with_suffix(".clips"), self.facts.has_earlier_index)
        # A derived table is given its parent's. `links` has the files of each column whose arrays are elsewhere.
        self.shards = self._own_shards
        self.links: dict[str, LinkedFiles] = {}
        self._length = len(next(iter(self.columns.values())))
        self._decoded: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._joined = joined
        for other in joined:
            self.columns |= other.columns
            self._digests |= other._digests
            self.facts = other.facts
        self._json_columns = set(filter(holds_json, self.columns))

    def __reduce__(self) -> tuple[Any, ...]:
        put_back(self.cached, self._content)
        self._own_shards.put_back()
        return Table, (self.name, self.manifest, self.cached, self._joined), self._surroundings()

    def with_columns_of(self, other: "Table") -> "Table":
        """`other` has the facts of the result."""
        table = Table(self.name, self.manifest, self.cached, [*self._joined, other])
        table.take_place_of(self)
        table.links = {name: files for name, files in self.links.items() if not other.has(name)} | other.links
        return table

    def take_place_of(self, parent: "Table") -> None:
        vars(self).update(parent._surroundings())

    def _surroundings(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "root": self.root,
            "shards": self.shards,
            "links": self.links,
            "cut_from": self.cut_from,
        }

    @property
    def uncut(self) -> "Table":
        """The rows that these are windows of, or else the table itself."""
        return self.cut_from or self

    @property
    def version(self) -> list[str]:
        """Changes whenever any column does."""
        return [self.cached.name, *(other.cached.name for other in self._joined)]

    def __len__(self) -> int:
        return self._length

    def value(self, column: str, index: int) -> Any:
        """Returns one cell, or None if the manifest has no such column."""
        if column not in self.columns:
            return None
        value = self.columns[column][index].as_py()
        return self._decoded_cell(column, value) if column in self._json_columns else value

    def _decoded_cell(self, column: str, cell: Any) -> Any:
        if isinstance(cell, str):
            return json.loads(cell)
        return value_in(self.links[column].followed(cell) if column in self.links else cell)

    def array_cell(self, column: str, index: int) -> bytes | pa.Buffer:
        """Returns a cell of a column of arrays, with its numbers in it."""
        cell = self.columns[column][index]
        if isinstance(cell, pa.DictionaryScalar):
            cell = cell.value
        return self.links[column].followed(cell.as_py()) if column in self.links else cell.as_buffer()

    def array(self, column: str, index: int) -> np.ndarray | None:
        """Returns a view of a cell that is stored as an array, or None for any other."""
        if self.kind(column) is not Kind.ARRAY:
            return None
        return array_in(self.array_cell(column, index))

    def array_cells(self, column: str) -> pa.Array:
        """Returns all the cells that `array_cell` would. Linked arrays are read into memory."""
        cells = self.columns[column]
        if isinstance(cells, pa.DictionaryArray):
            cells = cells.dictionary_decode()
        if column not in self.links:
            return cells
        return pa.array((self.links[column].followed(cell.as_py()) for cell in cells), pa.large_binary())

    def cells(self, column: str) -> pa.Array:
        """Returns a column for code that compares cells. Arrays become JSON text, which is slow if they are large."""
        return as_json(self.array_cells(column)) if self.kind(column) is Kind.ARRAY else self.columns[column]

    def audio(self, index: int, seconds: float) -> RowAudio:
        """Returns which audio the row is. `seconds` is its declared length, which may come from its file's header."""
        return self._audio_columns.row(index, self.columns["audio"][index].as_py(), seconds)

    @property
    def has_audio(self) -> bool:
        return self.has("audio") and self.facts.first_audio is not None

    @property
    def first_location(self) -> str:
        """The audio of the first row that has any, or else empty text."""
        return self.value("audio", self.facts.first_audio or 0) or ""

    @functools.cached_property
    def clip_columns(self) -> list[str]:
        """The columns that name clips in the table's shards."""
        return [name for name, cells in self.columns.items() if self.shards.shards and names_clips(name, cells)]

    def without_audio(self) -> np.ndarray:
        """Returns a mask of the good rows that have no audio."""
        if not self.facts.lacks_audio:
            return np.broadcast_to(False, len(self))
        names = filter(self.has, ("audio", PROBLEM))
        return np.all([pc.equal(self.columns[name], "").to_numpy(False) for name in names], axis=0)

    @functools.cached_property
    def _audio_columns(self) -> AudioColumns:
        return AudioColumns(self.columns, self.facts.conventions)

    def numbers(self, column: str, indices: np.ndarray) -> np.ndarray:
        """Returns a copy of those cells, which are blank if the manifest has no such column."""
        if column not in self.columns:
            return np.full(len(indices), self.kind(column).blank)
        return self.columns[column].to_numpy()[indices]

    @property
    def folder(self) -> Path | str:
        if isinstance(self.manifest, str):
            return posixpath.dirname(self.manifest)
        return absolute(self.manifest if self.manifest.is_dir() else self.manifest.parent)

    def has(self, column: str) -> bool:
        return column in self.columns

    def kind(self, column: str) -> Kind:
        return type_of(column).kind

    def columns_of(self, owner: Owner) -> list[str]:
        return [column for column in self.columns if type_of(column).owner is owner]

    def is_text(self, column: str) -> bool:
        stored = self.columns[column].type
        return (pa.types.is_large_string(stored) or pa.types.is_dictionary(stored)) and not holds_json(column)

    def values(self, column: str) -> Iterator[Any]:
        """Yields a whole column, without holding a Python object for every row."""
        for block in blocks(self.columns[column]):
            if column in self._json_columns:
                yield from (self._decoded_cell(column, cell) for cell in block.to_pylist())
            else:
                yield from block.to_pylist()

    def categories(self, column: str) -> tuple[np.ndarray, list[str]]:
        """Returns a code for each row, and the value of each code. An absent column is empty text throughout."""
        if column not in self.columns:
            return np.broadcast_to(np.int32(0), len(self)), [""]
        encoded = self.cells(column)
        if not pa.types.is_dictionary(encoded.type):
            encoded = pc.dictionary_encode(encoded)
        return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()

    def texts(self, column: str, indices: np.ndarray) -> Sequence[str] | np.ndarray:
        """Returns those cells, or empty text if the manifest has no such column."""
        values = self.columns.get(column)
        if values is not None and not isinstance(values, pa.DictionaryArray):
            # Arrow's `take` costs more to call than a batch's worth of slices.
            edges, content = edges_and_bytes(values)
            text = content.data
            return [
                str(text[a:b], "utf-8")
                for a, b in zip(edges[indices].tolist(), edges[indices + 1].tolist(), strict=True)
            ]
        codes, names = self.coded(column)
        return names[codes[indices]]

    def coded(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Like `categories`, but cached, and with the values as an array."""
        if column not in self._decoded:
            codes, names = self.categories(column)
            self._decoded[column] = codes, np.array(names, dtype=object)
        return self._decoded[column]

    def column_for(self, header: str) -> str | None:
        """Returns our name for a column, given the manifest's name or ours. None if there is no such column."""
        headers = self.facts.headers
        name = headers.get(header.strip().lower()) or headers.get(plain_name(header), header)
        return name if name in self.columns else None

    def own_column(self, header: str) -> str | None:
        """Like `column_for`, but speakers do not stand in for labels, nor empty cells for audio."""
        column = self.column_for(header)
        if column == "audio" and not self.has_audio:
            return None
        return None if column == "label" and self.facts.are_labels_speakers else column

    def require_column(self, header: str, *, is_own: bool = False) -> str:
        if column := self.own_column(header) if is_own else self.column_for(header):
            return column
        raise ManifestError(
            f"{self.manifest} has no column {header!r}. {suggestion(header, self.headers())}"
            f"Its columns are: {', '.join(self.headers())}."
        )

    def headers(self) -> list[str]:
        """Returns the names that `own_column` accepts."""
        return sorted(filter(self.own_column, {*self.facts.headers, *self.columns_of(Owner.STANDARD)}))

    def movable_columns(self) -> list[str]:
        """Returns the manifest's extra columns that stay the same if the corpus is moved: all but absolute paths."""

        def is_fixed_path(value: Any) -> bool:
            if not isinstance(value, str) or parse_location(value)[0] in self.shards.numbers:
                return False
            return is_url(value) or (value.startswith("/") and "." in value)

        headers = {column: header for header, column in self.facts.headers.items()}
        extras = [column for column in self.columns_of(Owner.MANIFEST) if not is_fixed_path(self.value(column, 0))]
        return [headers.get(column, column) for column in extras]

    def digest(self, column: str) -> str | None:
        """Returns a hash of a column's content, which does not depend on how or where the manifest was saved."""
        return self._digests.get(column)

    def column_digest(self, column: str, cache: Cache) -> str:
        """Like `digest`, for any column. It is computed when it is first asked for."""
        for other in reversed(self._joined):
            if other.has(column):
                return other.column_digest(column, cache)

        def compute() -> str:
            cells = self.columns[column]
            if column in self.links:
                cells = converted(pa.chunked_array([cells]), without_places)
            if self.kind(column) is Kind.ARRAY:
                return ARRAY_DIGEST + digest_of(cells)
            if column in self.clip_columns:
                return CLIP_DIGEST + digest_of(as_sizes(cells))
            # A URL's signature may be renewed between a checkpoint and its resume.
            return digest_of(unsigned(cells, without_signatures) if pa.types.is_large_string(cells.type) else cells)

        with spilling_in(cache.folder):
            return cache.value("digest", [self.cached.name, column], compute)

    def digest_as_json(self, column: str, cache: Cache) -> str:
        """Returns the digest that a column of arrays has in a JSON manifest, and had in release 0.1.0."""

        def compute() -> str:
            return digest_of(converted(pa.chunked_array([self.array_cells(column)]), as_json))

        with spilling_in(cache.folder):
            return cache.value("digest", [*self.version, column, "json"], compute)

    def content_digests(self) -> dict[str, str | None]:
        """Returns the digests of the columns that decide what is trained on.

        Paths are left out, so a corpus can move.
        """
        return {column: self.digest(column) for column in CONTENT_COLUMNS}

    def describe(self, index: int) -> str:
        return f"{self.manifest}, id {self.value('id', index)!r}"

    def problem_columns(self, *, needs_text: bool) -> list[str]:
        """Returns the columns that say what is wrong with a row. Most tables have none."""
        return [name for name in (PROBLEM, TEXT_PROBLEM)[: 1 + needs_text] if name in self.columns]


class Corpus:
    """Several tables, whose rows are numbered consecutively."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = list(tables)
        self.starts = [0, *itertools.accumulate(map(len, tables))]

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def key(self) -> str:
        return " + ".join(table.key for table in self.tables)

    @property
    def uncut(self) -> "Corpus":
        return Corpus([table.uncut for table in self.tables])

    def locate(self, row: int) -> tuple[int, int]:
        """Returns the number of the table that holds the row, and the row's index in it."""
        number = bisect.bisect_right(self.starts, row) - 1
        return number, row - self.starts[number]

    def value(self, column: str, row: int) -> Any:
        number, index = self.locate(row)
        return self.tables[number].value(column, index)

    def by_table(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice, np.ndarray]]:
        """Yields (table number, places in `rows`, indices in the table) for each table that holds some of the rows."""
        if len(self.tables) == 1:
            yield 0, slice(None), rows
            return
        numbers = np.searchsorted(self.starts, rows, side="right") - 1
        for number in set(numbers.tolist()):
            places = np.flatnonzero(numbers == number)
            yield number, places, rows[places] - self.starts[number]

    def texts(self, column: str, rows: np.ndarray) -> list[str]:
        """Returns the rows' cells, with empty text where a manifest has no such column."""
        texts = np.full(len(rows), "", dtype=object)
        for number, places, indices in self.by_table(rows):
            texts[places] = self.tables[number].texts(column, indices)
        return texts.tolist()

    def categories(self, column: str) -> tuple[np.ndarray, list[str]]:
        """Returns a code for each row, and the sorted values of the codes."""
        parts = [table.categories(column) for table in self.tables]
        names = sorted({name for _, local in parts for name in local})
        code_of = {name: code for code, name in enumerate(names)}
        return np.concatenate([np.array([code_of[name] for name in local])[codes] for codes, local in parts]), names

    def problem(self, row: int, *, needs_text: bool) -> str | None:
        """Returns what the manifest's reader found wrong with a row, or None."""
        number, index = self.locate(row)
        table = self.tables[number]
        problems = (table.value(name, index) for name in table.problem_columns(needs_text=needs_text))
        return next((f"{problem}." for problem in problems if problem), None)

    def describe(self, row: int) -> str:
        number, index = self.locate(row)
        return self.tables[number].describe(index)

    def has(self, column: str) -> bool:
        return any(table.has(column) for table in self.tables)

    def without_audio(self) -> np.ndarray:
        """Returns a mask of the good rows that have no audio."""
        return np.concatenate([table.without_audio() for table in self.tables])

    def distinct(self, column: str) -> list[str]:
        """Returns the column's distinct values that are not empty, sorted."""
        return sorted({value for table in self.tables for value in table.categories(column)[1] if value})
