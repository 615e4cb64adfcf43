"""The files of Hugging Face's datasets: Parquet, the folders that `save_to_disk` writes, and single Arrow files."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from speech_datamodule.config.source import Manifest
from speech_datamodule.formats.places import Place
from speech_datamodule.formats.readers.arrow_files import unreadable
from speech_datamodule.formats.readers.arrow_rows import is_exported, mixed_with_others
from speech_datamodule.formats.readers.arrow_tables import from_shard_parts, read_cells
from speech_datamodule.formats.shards.store import Sharded, ShardStore
from speech_datamodule.formats.shards.tables import Open, TableShard, indexed
from speech_datamodule.storage.shards import Shard
from speech_datamodule.table.blocks import BLOCK_ROWS, spilled
from speech_datamodule.table.facts import Reading
from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.reporting import name_some
from speech_datamodule.util.textfile import reading

STATE, INFO, SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"


def tables(
    store: ShardStore, origin: Path | str, shards: Sequence[Shard], open_file: Open, options: Manifest
) -> Sharded:
    files = indexed(store, shards, open_file, options)
    rows = [file.rows() for file in files]

    def read() -> Reading:
        if not is_exported(files[0].schema()):
            return from_shard_parts(origin, store.parts(rows), options)
        if not all(is_exported(file.schema()) for file in files):
            raise mixed_with_others(shards[0].where)
        return read_cells(origin, _joined(origin, files), options)

    return Sharded([one.key for one in rows], read)


def _joined(origin: Path | str, files: Sequence[TableShard]) -> pa.Table:
    found = []
    for one in files:
        with one.opened() as file:
            names = file.schema.names
            parts = spilled(dict(zip(names, batch.columns, strict=True)) for batch in file.batches(names, BLOCK_ROWS))
            found += [pa.table(part, metadata=file.schema.metadata) for part in parts]
    if not found:
        raise ManifestError(f"{origin} has no rows. Add rows, or leave this manifest out.")
    try:
        return pa.concat_tables(found, promote_options="permissive")
    except pa.ArrowException as error:
        raise ManifestError(f"The files of {origin} do not fit together ({error}). Make each a source.") from error


def saved_in(folder: Place) -> list[str]:
    if not (folder.has_file(SPLITS) or (folder.has_file(STATE) and folder.has_file(INFO))):
        return []
    return [name for name in folder.names if re.fullmatch(r"(state|data.*)\.(json|arrow)", name)]


def saved_files(path: Path, folder: Place) -> list[str]:
    """Returns the Arrow files in order. A folder may also hold `cache-*.arrow`, which later calls of `map` left.

    `folder` has the files, also if `path` is a copy.
    """
    if not path.is_dir():
        return [folder.below(path.name)]
    if (path / SPLITS).is_file():
        splits = list(map(str, _list_in(path / SPLITS, "splits")))
        if len(splits) > 1 or not (path / splits[0]).is_dir():
            raise ManifestError(
                f"{path} is a saved DatasetDict of Arrow files, with the splits {name_some(splits, most=12)}. "
                f"Name the folder of one, as in {path / splits[0]}."
            )
        path = path / splits[0]
        folder = folder.at(folder.below(splits[0]))
    if _list_in(path / STATE, "_indices_data_files", is_required=False):
        raise ManifestError(f"{path} keeps its choice of rows apart from its Arrow files. Load it, and save it again.")
    try:
        names = [str(entry["filename"]) for entry in _list_in(path / STATE, "_data_files")]
    except (KeyError, TypeError) as error:
        raise unreadable(path / STATE, "an entry of _data_files has no filename") from error
    if missing := [name for name in names if not folder.has_file(name)]:
        raise ManifestError(f"{path} lacks {name_some(missing)}, which {STATE} lists. Copy the folder again.")
    return list(map(folder.below, names))


def _list_in(path: Path, key: str, *, is_required: bool = True) -> list[Any]:
    try:
        with reading(path):
            found = json.loads(path.read_bytes()).get(key)
    except (ValueError, AttributeError) as error:
        raise unreadable(path, error) from error
    if is_required and not (found and isinstance(found, list)):
        raise ManifestError(f"{path} lists no {key}. Save a dataset that has rows, with save_to_disk.")
    return found
