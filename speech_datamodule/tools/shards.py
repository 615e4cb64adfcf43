"""Writes a table's rows to uncompressed zips, one to a worker, and keeps those that an earlier run finished."""

import glob
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speech_datamodule.cache import atomic, write_whole
from speech_datamodule.errors import DataError
from speech_datamodule.loading.builder import BatchBuilder, BatchResult, BuildContext
from speech_datamodule.loading.one_pass import each_order
from speech_datamodule.reporting import log
from speech_datamodule.rng import Draw
from speech_datamodule.run_settings import Loader
from speech_datamodule.sampling.orders import WorkOrder, cut


class Packed(NamedTuple):
    """A row's files, by the ends of their names, and its number of samples or frames."""

    files: dict[str, bytes]
    length: int


class Placed(NamedTuple):
    """`locations` are `shard:offset:size`, by the same names."""

    row: int
    locations: dict[str, str]
    length: int


def remove_receipts(stem: Path) -> None:
    """Nothing shows that a source was changed in place, so only an interrupted run may keep shards."""
    for receipt in stem.parent.glob(f".{glob.escape(stem.name)}-{'[0-9]' * 9}.zip.json"):
        receipt.unlink()


class ShardWriter(BatchBuilder[tuple[int, Packed]]):
    """A work order is a shard. Its receipt is written last, and marks it as done for whatever `key` stands for."""

    def __init__(self, context: BuildContext, packed: Callable[[int, Draw], Packed], stem: Path, key: str) -> None:
        super().__init__(context)
        self._packed, self._stem, self._key = packed, stem, key

    def write_all(self, rows: np.ndarray, sizes: np.ndarray, loader: Loader) -> Iterator[Placed]:
        """`sizes` are how many of the rows each shard takes."""
        orders = cut(rows, sizes, epoch=0)
        self._remove_leftovers({self._shard(order).name for order in orders})
        return self._written(orders, loader)

    def _written(self, orders: Sequence[WorkOrder], loader: Loader) -> Iterator[Placed]:
        for built in each_order(self, orders, loader, f"Packing {self.corpus.tables[0].name}"):
            for _, problem in built.problems:
                log.warning("Leaving out %s", problem)
            yield from (Placed(*placed) for placed in built.batch)

    def load(self, row: int, draw: Draw) -> tuple[int, Packed]:
        return row, self._packed(row, draw)

    def __getitem__(self, order: WorkOrder) -> BatchResult:
        shard, built = self._shard(order), BatchResult(len(order.rows))
        receipt, key = shard.with_name(f".{shard.name}.json"), [self._key, zlib.crc32(order.rows.tobytes())]
        try:
            done = json.loads(receipt.read_text()) if receipt.exists() and shard.exists() else {}
            if done.get("key") != key or done["size"] != shard.stat().st_size:
                receipt.unlink(missing_ok=True)
                done = {"key": key, "rows": self._write(order, shard, built), "size": shard.stat().st_size}
                # A row that was left out may have been fixed by the next run.
                if not built.problems:
                    write_whole(receipt, json.dumps(done).encode())
            built.batch = done["rows"]
        except OSError as error:
            built.error = DataError(f"Cannot write {shard}: {error}. Check the folder and its free space.")
        except DataError as error:
            built.error = error
        return built

    def _shard(self, order: WorkOrder) -> Path:
        return Path(f"{self._stem}-{order.first_draw:09d}.zip")

    def _remove_leftovers(self, wanted: set[str]) -> None:
        """Of a run that was killed, or that cut other shards."""
        stem = re.escape(self._stem.name)
        ours = re.compile(rf"{stem}-\d{{9}}\.zip|\.{stem}(-\d{{9}}\.zip|\.tsv|\.jsonl|\.cmvn\.ark)\.\w+\.partial")
        for path in self._stem.parent.iterdir():
            if ours.fullmatch(path.name) and path.name not in wanted:
                path.unlink()

    def _write(self, order: WorkOrder, shard: Path, built: BatchResult) -> list[Placed]:
        placed, at_once = [], self.context.concurrent_reads
        with atomic(shard) as partial, partial.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
            for first in range(0, len(order.rows), at_once):
                for row, (files, length) in self.load_all(order.part(first, first + at_once), built):
                    placed.append(Placed(row, {}, length))
                    for ending, content in files.items():
                        archive.writestr(zipfile.ZipInfo(f"{row}.{ending}"), content)
                        placed[-1].locations[ending] = f"{shard.name}:{file.tell() - len(content)}:{len(content)}"
        return placed
