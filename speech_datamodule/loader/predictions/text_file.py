"""Puts pieces together as one .jsonl or .tsv file, in the order of the input, with little memory."""

import contextlib
import csv
import json
import pickle
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa

from speech_datamodule.config.options import PathLike
from speech_datamodule.formats.pieces import ORDER
from speech_datamodule.loader.predictions.results import AS_JSON
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.output_folders import RemoteFolder
from speech_datamodule.storage.outputs import (
    Kind,
    explained,
    replacing,
    require_replaceable,
    signature_file,
    starts_with,
)
from speech_datamodule.storage.scratch import scratch_folder
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.parallel import in_batches
from speech_datamodule.util.urls import is_url

SUFFIXES = (".jsonl", ".tsv")
# Release 0.1.0 signed no file. Other columns than these could be those of a manifest, or of references.
_ONLY_PREDICTIONS = (
    rb"(source\t)?id\t(start_seconds\t)?prediction\r\n|"
    rb'\{("source": "[^"]*", )?"id": "[^"]*", ("start_seconds": [^,]*, )?"prediction": '
)
_PREDICTIONS = Kind("a file as PredictionWriter wrote it", starts_with(_ONLY_PREDICTIONS), is_signed=True)
# Lines are dealt by their row to files of about this size, and each of those is sorted in memory.
_BUCKET_BYTES = 1 << 23
_LINES_AT_ONCE = 1 << 10
_encoded = json.JSONEncoder(ensure_ascii=False).encode


class Line(NamedTuple):
    place: dict[str, Any]
    # A JSON object.
    results: str
    # The columns for our own use, which come last.
    hidden: dict[str, Any]


class OutputFile:
    """A file on a disk or by URL, which takes the place only of one of its kind."""

    def __init__(self, where: str, kind: Kind, listings: Listings) -> None:
        self._where = where
        self._kind = kind
        self._listings = listings
        self._folder, self._name = posixpath.split(where)

    def require_replaceable(self, inputs: Iterable[PathLike], content: bytes | None = None) -> None:
        if self._where in inputs:
            raise SettingsError(f"{self._where} is an input, and would be overwritten. Choose another output.")
        with self._local() as path:
            if is_url(self._where):
                for file in (path, signature_file(path)):
                    RemoteFolder(self._folder, self._listings).download(file)
            try:
                require_replaceable(path, self._kind, inputs, content)
            except SettingsError as error:
                raise SettingsError(str(error).replace(str(path), self._where)) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[TextIO]:
        with self._local() as path:
            with replacing(path, self._kind) as partial, partial.open("w", encoding="utf-8", newline="") as file:
                yield file
            if is_url(self._where):
                for written in (path, signature_file(path)):
                    RemoteFolder(self._folder, self._listings).upload(written)

    @contextlib.contextmanager
    def _local(self) -> Iterator[Path]:
        """Yields the file's path, or one for a copy of it."""
        if not is_url(self._where):
            yield Path(self._where)
            return
        with scratch_folder(self._listings.files.cache_folder) as folder, explained(folder):
            yield folder / self._name


class TextFile:
    """`lines` turns the pieces into the file's lines. It is given a scratch folder."""

    def __init__(
        self, where: str, listings: Listings, lines: Callable[[Iterable[pa.Table], Path], Iterable[Line]]
    ) -> None:
        self._file = OutputFile(where, _PREDICTIONS, listings)
        self._cache_folder = listings.files.cache_folder
        self._lines = lines
        folder, self._name = posixpath.split(where)
        self.pieces_at = f"{folder}/.{self._name}.pieces"

    def require_replaceable(self, inputs: Sequence[PathLike], *, is_begun: bool) -> None:
        self._file.require_replaceable(inputs)

    def write(self, tables: Iterable[pa.Table], inputs: Sequence[PathLike]) -> None:
        # Someone may have put a file there meanwhile.
        self._file.require_replaceable(inputs)
        with scratch_folder(self._cache_folder) as scratch, self._file.writing() as file:
            lines = self._lines(tables, scratch)
            if self._name.endswith(".jsonl"):
                file.writelines(map(_as_json, lines))
            else:
                _write_tsv(file, in_batches(lines, _LINES_AT_ONCE), scratch)


def lines_in_order(row_count: int, tables: Iterable[pa.Table], scratch: Path) -> Iterator[Line]:
    """`row_count` is more than any line's place in the input."""
    for table in _in_order(tables, row_count, scratch):
        shown = [name for name in table.column_names if not name.startswith("_")]
        hidden = sorted(set(table.column_names) - {*shown, ORDER, AS_JSON})
        for batch in table.to_batches(_LINES_AT_ONCE):
            yield from map(Line, _records(batch, shown), batch[AS_JSON].to_pylist(), _records(batch, hidden))


def _in_order(tables: Iterable[pa.Table], row_count: int, scratch: Path) -> Iterator[pa.Table]:
    rows_per_bucket = 0
    for table in tables:
        rows_per_bucket = rows_per_bucket or max(_BUCKET_BYTES * len(table) // table.nbytes, 1)
        table = table.sort_by(ORDER)
        buckets, firsts, counts = np.unique(
            table[ORDER].to_numpy() // rows_per_bucket, return_index=True, return_counts=True
        )
        for bucket, first, count in zip(buckets.tolist(), firsts.tolist(), counts.tolist(), strict=True):
            with (scratch / str(bucket)).open("ab") as file, pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table.slice(first, count))
    for path in (scratch / str(bucket) for bucket in range(-(-row_count // rows_per_bucket))):
        if not path.exists():
            continue
        parts = []
        with pa.OSFile(str(path)) as file:
            while file.tell() < file.size():
                parts.append(pa.ipc.open_stream(file).read_all())
        path.unlink()
        table = pa.concat_tables(parts, promote_options="permissive")
        yield table.sort_by([(name, "ascending") for name in (ORDER, "start_seconds") if name in table.column_names])


def _records(batch: pa.RecordBatch, names: list[str]) -> list[dict[str, Any]]:
    """Leaves out the nulls."""
    records: list[dict[str, Any]] = [{} for _ in range(len(batch))]
    for name in names:
        for record, value in zip(records, batch[name].to_pylist(), strict=True):
            if value is not None:
                record[name] = value
    return records


def _as_json(line: Line) -> str:
    parts = [_encoded(line.place), line.results, _encoded(line.hidden) if line.hidden else "{}"]
    return "{" + ", ".join([part[1:-1] for part in parts if part != "{}"]) + "}\n"


def _write_tsv(file: TextIO, batches: Iterable[list[Line]], scratch: Path) -> None:
    """The header has every name, so it is known only at the end."""
    latest: dict[str, Any] = {}
    with tempfile.TemporaryFile(dir=scratch) as kept:
        count = 0
        for lines in batches:
            results = json.loads(f"[{','.join(line.results for line in lines)}]")
            records = [line.place | own | line.hidden for line, own in zip(lines, results, strict=True)]
            for record in records:
                latest |= record
            pickle.dump(records, kept)
            count += 1
        kept.seek(0)
        table = csv.writer(file, "excel-tab")
        table.writerow(latest)
        for _ in range(count):
            table.writerows(map(_cell, map(record.get, latest)) for record in pickle.load(kept))


def _cell(value: Any) -> Any:
    return _encoded(value) if isinstance(value, (list, dict)) else value
