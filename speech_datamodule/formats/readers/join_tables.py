"""Reads the table of a `Join`: Parquet, JSON lines, a TSV or a CSV, or a Kaldi table."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats import pieces
from speech_datamodule.formats.parsers.cells import RowErrorMaker
from speech_datamodule.formats.parsers.delimited import DelimitedFile, Quoting, header_names
from speech_datamodule.formats.parsers.headless import first_row
from speech_datamodule.formats.parsers.json_columns import renamed_parts
from speech_datamodule.formats.parsers.json_records import is_json
from speech_datamodule.formats.parsers.keyed_file import KeyedFile
from speech_datamodule.formats.parsers.parts import IS_MADE, PLACE, from_parts
from speech_datamodule.formats.places import Found, Place
from speech_datamodule.formats.readers import predictions
from speech_datamodule.formats.readers.columns import without_spaces_after_separators
from speech_datamodule.formats.shards import linked
from speech_datamodule.formats.shards.store import ShardStore
from speech_datamodule.formats.splits import shards_in
from speech_datamodule.table.array_links import LinkedFiles
from speech_datamodule.table.blocks import Column, Part, converted, first_true
from speech_datamodule.table.columns import Kind, type_of
from speech_datamodule.table.facts import plain_name
from speech_datamodule.util.errors import ManifestError

_DELIMITED = (".tsv", ".csv", ".tsv.gz", ".csv.gz")
_KALDI_NAMES = {"spk": "speaker", "lang": "language"}


class Field(NamedTuple):
    """Text, JSON or arrays. A field that is costly to convert is converted only if it is used."""

    kind: Kind
    cells: Callable[[], Column]


class JoinRows(NamedTuple):
    """The fields, by their plain names."""

    fields: dict[str, Field]
    error: RowErrorMaker


@dataclasses.dataclass(frozen=True)
class JoinTable:
    """`key` changes whenever the rows do. `links` are the files of its arrays."""

    origin: str
    key: Any
    read: Callable[[], contextlib.AbstractContextManager[JoinRows]]
    links: LinkedFiles | None = None


def open_join(store: ShardStore, found: Found, id_field: str, wanted: Sequence[str], quoting: Quoting) -> JoinTable:
    """`wanted` are the fields that will be used, if not all."""
    place = found.place
    files = list(found.files)
    if not files and linked.holds_pieces(place):
        return _of_linked(place.where, linked.of_pieces(store, place))
    if not files and place.path and place.path.is_file():
        files = [place.where]
    files = files or list(map(place.below, shards_in(place, ".parquet")))
    if not files:
        raise ManifestError(f"{place.where} has no Parquet files to join. Name the file that has the columns.")
    _require_finished(place, files[0])
    shards = store.look_up(files)
    store.out_of_use(shards)
    if files[0].endswith(".parquet"):
        return _of_linked(place.where, linked.of_parquet(store, place.where, shards, wanted))
    if len(files) > 1:
        raise ManifestError(f"{place.where} matches {len(files)} files. Put their lines into one file to join them.")

    @contextlib.contextmanager
    def read() -> Iterator[JoinRows]:
        with store.named_copy(shards[0]) as path:
            yield _read_text(path, id_field, quoting)

    return JoinTable(place.where, [place.name, shards[0].version, quoting], read)


def join_in_memory(store: ShardStore, table: pa.Table, wanted: Sequence[str]) -> JoinTable:
    origin = "the Arrow table in Source.join"
    return _of_linked(origin, linked.in_memory(store, origin, table, wanted))


def _require_finished(place: Place, file: str) -> None:
    folder, _, name = file.rpartition("/")
    if pieces.is_piece(name) and place.at(folder).has_file(pieces.UNFINISHED):
        raise pieces.unfinished(folder)


def _of_linked(origin: str, table: linked.LinkedTable) -> JoinTable:
    @contextlib.contextmanager
    def read() -> Iterator[JoinRows]:
        rows = table.rows()
        fields = {type_of(name).field: _field_of(name, rows[name]) for name in rows.column_names}
        yield JoinRows(fields, lambda row, problem: ManifestError(f"{origin}, row {row + 1}: {problem}"))

    return JoinTable(origin, table.key, read, table.files)


def _field_of(name: str, cells: pa.ChunkedArray) -> Field:
    if type_of(name).kind is Kind.ARRAY:
        return Field(Kind.ARRAY, lambda: cells.fill_null(b"null"))
    if cells.type in (pa.string(), pa.large_string()):
        return Field(Kind.TEXT, lambda: converted(cells, lambda some: some.cast(pa.large_string()).fill_null("")))
    return Field(Kind.JSON, lambda: converted(cells, _as_json))


def _as_json(cells: pa.Array) -> pa.Array:
    if pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type):
        return cells.cast(pa.large_string()).fill_null("null")
    if not pa.types.is_floating(cells.type):
        return pa.array((json.dumps(cell, default=str) for cell in cells.to_pylist()), pa.large_string())
    numbers = cells.cast(pa.float64())
    texts = numbers.cast(pa.large_string())
    # Arrow writes 1.0 as 1, and has other words than JSON for what is not a number.
    is_odd = pc.or_(pc.equal(pc.floor(numbers), numbers), pc.is_nan(numbers)).fill_null(False)
    if is_odd.true_count:
        odd = pc.dictionary_encode(numbers.filter(is_odd))
        words = pa.array(map(json.dumps, odd.dictionary.to_pylist()), pa.large_string())
        texts = pc.replace_with_mask(texts, is_odd, words.take(odd.indices))
    return texts.fill_null("null")


def _known(kind: Kind, cells: Column) -> Field:
    return Field(kind, lambda: cells)


def _read_text(path: Path, id_field: str, quoting: Quoting) -> JoinRows:
    if path.suffix in (".ark", ".npy", ".npz", ".pt"):
        raise ManifestError(f"{path} is not a table that can be joined. Name an scp file or a TSV that points to it.")
    if is_json(path):
        return _read_json(path, id_field)
    names = header_names(path, [id_field])
    if not path.name.endswith(_DELIMITED) and len(names) < 2:
        return _read_kaldi(path, id_field)
    if not names and first_row(path).line:
        raise ManifestError(
            f"{path} has no header with a column {id_field!r} to join by. Add one, or name the column of ids, as in "
            "join={'path': ..., 'columns': {'id': 'NAME'}}."
        )
    if quoting == "auto" and set(names) >= set(predictions.PLACE):
        quoting = "spreadsheet"
    file = DelimitedFile(path, [id_field], quoting)
    columns = without_spaces_after_separators(file)
    return JoinRows({name: _known(Kind.TEXT, cells) for name, cells in columns.items()}, file.error)


def _read_kaldi(path: Path, id_field: str) -> JoinRows:
    """Its one column is named after the file: `score` for utt2score, and `xvector` for xvector.scp."""
    file = KeyedFile(path, allow_empty_values=True)
    name = plain_name(path.name.partition(".")[0].removeprefix("utt2"))
    fields = {id_field: _known(Kind.TEXT, file.keys), _KALDI_NAMES.get(name, name): _known(Kind.TEXT, file.values)}
    return JoinRows(fields, file.error)


def _read_json(path: Path, id_field: str) -> JoinRows:
    places = []

    def with_id(part: Part) -> Part:
        row = first_true(part[IS_MADE])
        if row is not None:
            raise ManifestError(
                f"{path}, {part[PLACE][row]}: its {id_field} is missing, or is not text or a whole number. Fill it "
                "in, or name the field of ids, as in join={'path': ..., 'columns': {'id': 'NAME'}}."
            )
        places.append(part[PLACE])
        return part

    parts = map(with_id, renamed_parts(path, {"id": [id_field], "audio": []}))
    columns, facts = from_parts(path, parts, audio_is_optional=True)
    fields = {}
    for header, column in facts.headers.items():
        if column != "audio" and column != "id":
            fields[plain_name(header)] = _known(type_of(column).kind, columns[column])
    fields[id_field] = _known(Kind.TEXT, columns["id"])
    return JoinRows(fields, lambda row, problem: ManifestError(f"{path}, {pa.chunked_array(places)[row]}: {problem}"))
