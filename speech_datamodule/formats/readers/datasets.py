"""The files of Hugging Face's datasets: Parquet, the folders that `save_to_disk` writes, and single Arrow files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.places import Place
from speech_datamodule.formats.readers.arrow_rows import BATCH_ROWS, Shard, read_shards, unreadable
from speech_datamodule.formats.splits import shard_files
from speech_datamodule.table.facts import Reading
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.textfile import reading

STATE, INFO, SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def parquet_files(path: Path) -> list[Path]:
    return shard_files(path, ".parquet")


def read_parquet(path: Path, options: Manifest, embedded: BinaryIO) -> Reading:
    return read_shards(path, map(_parquet_shard, parquet_files(path)), options, embedded)


def _parquet_shard(path: Path) -> Shard:
    try:
        file = pyarrow.parquet.ParquetFile(path, page_checksum_verification=True)
        schema = file.schema_arrow
    except (OSError, ValueError, pa.ArrowException) as error:
        raise unreadable(path, error, "is not a whole Parquet file") from error

    def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        count = 0
        for batch in file.iter_batches(BATCH_ROWS, columns=columns):
            count += len(batch)
            yield batch
        # Arrow passes over a page whose type it does not know.
        if count != file.metadata.num_rows:
            raise unreadable(path, f"{count} of its {file.metadata.num_rows} rows can be read")

    return Shard(path, schema, batches)


def saved_in(folder: Place) -> list[str]:
    if not (folder.has_file(SPLITS) or (folder.has_file(STATE) and folder.has_file(INFO))):
        return []
    return [name for name in folder.names if re.fullmatch(r"(state|data.*)\.(json|arrow)", name)]


def saved_files(path: Path) -> list[Path]:
    """Returns the Arrow files in order. A folder may also hold `cache-*.arrow`, which later calls of `map` left."""
    if not path.is_dir():
        return [path]
    if (path / SPLITS).is_file():
        splits = list(map(str, _list_in(path / SPLITS, "splits")))
        if len(splits) > 1 or not (path / splits[0]).is_dir():
            raise ManifestError(
                f"{path} is a saved DatasetDict of Arrow files, with the splits {name_some(splits, most=12)}. "
                f"Name the folder of one, as in {path / splits[0]}."
            )
        path = path / splits[0]
    if _list_in(path / STATE, "_indices_data_files", is_required=False):
        raise ManifestError(f"{path} keeps its choice of rows apart from its Arrow files. Load it, and save it again.")
    try:
        files = [path / entry["filename"] for entry in _list_in(path / STATE, "_data_files")]
    except (KeyError, TypeError) as error:
        raise unreadable(path / STATE, "an entry of _data_files has no filename") from error
    if missing := [file.name for file in files if not file.is_file()]:
        raise ManifestError(f"{path} lacks {name_some(missing)}, which {STATE} lists. Copy the folder again.")
    return files


def read_saved(path: Path, options: Manifest, embedded: BinaryIO) -> Reading:
    return read_shards(path, map(_arrow_shard, saved_files(path)), options, embedded)


def _list_in(path: Path, key: str, *, is_required: bool = True) -> list[Any]:
    try:
        with reading(path):
            found = json.loads(path.read_bytes()).get(key)
    except (ValueError, AttributeError) as error:
        raise unreadable(path, error) from error
    if is_required and not (found and isinstance(found, list)):
        raise ManifestError(f"{path} lists no {key}. Save a dataset that has rows, with save_to_disk.")
    return found


def _arrow_shard(path: Path) -> Shard:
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
    except (OSError, ValueError, pa.ArrowException) as error:
        raise unreadable(path, error, "is not a whole Arrow file") from error
    return Shard(path, table.schema, lambda columns: table.select(columns).to_batches(BATCH_ROWS))
