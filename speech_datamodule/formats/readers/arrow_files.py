"""Opens a Parquet or Arrow file as batches, and turns batches into records."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from speech_datamodule.formats.parsers.delimited import require_few_columns
from speech_datamodule.formats.readers.embedded_audio import holds_audio
from speech_datamodule.table.array_cells import encoded
from speech_datamodule.table.facts import plain_name
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.urls import is_url, name_in

BATCH_ROWS = 64
# `read_manifest` gives cells that Arrow would change as JSON text. A column of this name and theirs marks those rows.
JSON_MARK = "_json:"
_UNITS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# Without it, Arrow holds a whole row group of a column.
_BUFFER_BYTES = 1 << 20
_FAILURES = (OSError, ValueError, OverflowError, pa.ArrowException)


@dataclasses.dataclass(frozen=True)
class ArrowFile:
    """`where` is the user's path or URL, also if a copy is read. `read` takes the names of the columns, and a size."""

    where: str
    schema: pa.Schema
    read: Callable[[list[str], int], Iterable[pa.RecordBatch]]
    is_compressed: bool = False

    @property
    def name(self) -> str:
        return name_in(self.where) if is_url(self.where) else Path(self.where).name

    @property
    def may_hold_audio(self) -> bool:
        """Bytes may also be in a dictionary, or in a type of the user's own."""
        stored = [getattr(kind, "storage_type", kind) for kind in self.schema.types]
        return any(holds_audio(kind) or "binary" in str(kind) for kind in stored)

    def batches(self, columns: list[str], rows: int = BATCH_ROWS) -> Iterator[pa.RecordBatch]:
        try:
            yield from self.read(columns, rows)
        except _FAILURES as error:
            raise unreadable(self.where, error) from error

    def records(self, columns: list[str], arrays: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
        for batch in self.batches(columns):
            yield from self.records_in(batch, arrays)

    def records_in(self, batch: pa.RecordBatch, arrays: Sequence[str] = ()) -> list[dict[str, Any]]:
        """Those columns that are in `arrays` are given as `ArrayCell`."""
        others = [name for name in batch.schema.names if name not in arrays]
        try:
            records = with_plain_times(pa.Table.from_batches([batch]).select(others)).to_pylist()
            records = records or [{} for _ in range(len(batch))]
            for name in arrays:
                for record, cell in zip(records, encoded(batch.column(name)), strict=True):
                    record[name] = cell
            for mark in (name for name in others if name.startswith(JSON_MARK)):
                name = mark.removeprefix(JSON_MARK)
                for record in records:
                    if record.pop(mark) and isinstance(record.get(name), str):
                        record[name] = json.loads(record[name])
        except _FAILURES as error:
            raise unreadable(self.where, error) from error
        return records

    def metadata(self, key: bytes) -> Any:
        try:
            return json.loads((self.schema.metadata or {}).get(key, "{}"))
        except ValueError as error:
            raise unreadable(self.where, error) from error

    def declared(self) -> dict[str, Any]:
        """Returns what the dataset declares of each column."""
        return self.metadata(b"huggingface").get("info", {}).get("features") or {}

    def features(self, kind: str) -> dict[str, dict[str, Any]]:
        features = self.declared().items()
        return {name: one for name, one in features if isinstance(one, dict) and one.get("_type") == kind}


def of_table(where: str, table: pa.Table) -> ArrowFile:
    return ArrowFile(where, table.schema, lambda columns, rows: table.select(columns).to_batches(rows))


def open_parquet(path: Path, where: str) -> ArrowFile:
    try:
        file = pyarrow.parquet.ParquetFile(
            path, page_checksum_verification=True, buffer_size=_BUFFER_BYTES, pre_buffer=False
        )
        schema = file.schema_arrow
    except _FAILURES as error:
        raise unreadable(where, error, "is not a whole Parquet file") from error

    def read(columns: list[str], rows: int) -> Iterator[pa.RecordBatch]:
        count = 0
        for batch in file.iter_batches(rows, columns=columns, use_threads=False):
            count += len(batch)
            yield batch
        # Arrow passes over a page whose type it does not know.
        if count != file.metadata.num_rows:
            raise unreadable(where, f"{count} of its {file.metadata.num_rows} rows can be read")

    return ArrowFile(where, schema, read, _is_compressed(file.metadata))


def _is_compressed(metadata: pyarrow.parquet.FileMetaData) -> bool:
    """Goes by the largest column, which is the audio if there is any."""
    if not metadata.num_row_groups:
        return False
    columns = list(map(metadata.row_group(0).column, range(metadata.num_columns)))
    return bool(columns) and max(columns, key=lambda one: one.total_uncompressed_size).compression != "UNCOMPRESSED"


def open_arrow(path: Path, where: str) -> ArrowFile:
    try:
        content = pa.memory_map(str(path)).read_buffer()
        if content[:6].to_pybytes() == b"ARROW1":
            table = pa.ipc.open_file(content).read_all()
        elif content[max(0, len(content) - len(_END_OF_STREAM)) :].to_pybytes() == _END_OF_STREAM:
            table = pa.ipc.open_stream(content).read_all()
        else:
            # Arrow does not notice a stream that is cut off between two batches.
            raise ValueError("it has no end mark")
        # Nothing else checks the offsets before they are followed.
        table.validate(full=True)
    except _FAILURES as error:
        raise unreadable(where, error, "is not a whole Arrow file") from error
    return of_table(where, table)


def unreadable(path: Path | str, cause: object, problem: str = "is damaged") -> ManifestError:
    cause = " ".join(str(cause).split())
    return ManifestError(f"{path} {problem} ({cause}). Download it again, or save it again.")


def require_distinct_columns(path: Path | str, columns: list[str]) -> None:
    require_few_columns(path, len(columns))
    if len(set(map(plain_name, columns))) < len(columns):
        raise ManifestError(f"{path} has two columns with the same name, among {columns}. Rename one.")


def with_plain_times(table: pa.Table) -> pa.Table:
    """Turns lengths of time into seconds, and drops nanoseconds, which Python's own types cannot hold."""
    for place, field in enumerate(table.schema):
        if pa.types.is_duration(field.type):
            counts = table.column(place).cast(pa.int64()).cast(pa.float64(), safe=False)
            table = table.set_column(place, field.name, pc.divide(counts, _UNITS_PER_SECOND[field.type.unit]))
        elif (kind := _in_microseconds(field.type)) != field.type:
            table = table.set_column(place, field.name, table.column(place).cast(kind, safe=False))
        if pa.types.is_timestamp(field.type):
            try:
                pc.min_max(table.column(place)).as_py()
            except (OverflowError, ValueError):
                # Python has no such year, or this machine has no such time zone.
                table = table.set_column(place, field.name, table.column(place).cast(pa.int64()))
    return table


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        return pa.timestamp("us", kind.tz)
    if "[ns" not in str(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_in_microseconds(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_in_microseconds(kind.key_type), _in_microseconds(kind.item_type))
    if pa.types.is_nested(kind):
        return pa.large_list(_in_microseconds(kind.field(0).type))
    return {pa.time64("ns"): pa.time64("us"), pa.duration("ns"): pa.duration("us")}.get(kind, kind)
