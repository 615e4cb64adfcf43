"""Hugging Face Parquet: one file, or the shards of a split."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet

from speech_datamodule.manifests.arrow_rows import BATCH_ROWS, Shard, read_shards, unreadable
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.manifests.splits import shard_files
from speech_datamodule.source import Manifest


def parquet_files(path: Path) -> list[Path]:
    return shard_files(path, ".parquet")


def read_parquet(path: Path, options: Manifest, embedded: BinaryIO) -> Reading:
    return read_shards(path, map(_shard, parquet_files(path)), options, embedded)


def _shard(path: Path) -> Shard:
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
