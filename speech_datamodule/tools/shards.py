"""Writes a table's rows to uncompressed zips, one to a worker, and keeps those that an earlier run finished."""

import functools
import json
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from speech_datamodule.config.loading import BadRows, Loader
from speech_datamodule.corpus.config import RunConfig
from speech_datamodule.corpus.from_files import changed_since
from speech_datamodule.plan.orders import Lazy, WorkOrder, cut
from speech_datamodule.util.cache import atomic, write_whole
from speech_datamodule.util.errors import DataError
from speech_datamodule.util.job import Job
from speech_datamodule.util.reporting import log
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.builder import BatchBuilder, BatchResult, BuildContext
from speech_datamodule.workers.processes import each_order


class Packed(NamedTuple):
    """A row's files, by file extension, and its number of samples or frames. `further` files go by their names."""

    files: dict[str, bytes]
    length: int
    further: Mapping[str, bytes] = {}


class Placed(NamedTuple):
    """Each file's `shard:offset:size`, by the same names."""

    row: int
    locations: dict[str, str]
    length: int
    further: dict[str, str]


def remove_receipts(folder: Path) -> None:
    """We cannot detect a source that was changed in place, so only an interrupted run's shards are reused."""
    for receipt in folder.glob(".*.zip.json"):
        receipt.unlink()


def _receipt_of(shard: Path) -> Path:
    return shard.with_name(f".{shard.name}.json")


def _placed_rows(results: Iterable[bytes], total: int, limit: BadRows) -> Iterator[Placed]:
    """A pack has no trace of the rows that it lacks, so training could not hold them to the limit later."""
    skipped = 0
    for result in results:
        problems, rows = json.loads(result)
        for _, problem in problems:
            log.warning("Leaving out %s", problem)
        skipped += len(problems)
        if skipped > max(limit.max_share * total, limit.always_allowed):
            raise DataError(
                f"{skipped} of the {total} rows to pack cannot be read, more than data.bad_rows.max_share="
                f"{limit.max_share:g}. Fix the data or raise that limit. The latest bad row was {problems[-1][1]}"
            )
        yield from (Placed(*placed) for placed in rows)


class ShardWriter(BatchBuilder[tuple[int, Packed]]):
    """A work order is a shard. Its receipt is written last, and marks it as done for the settings in `key`.

    The folder of `stem` must be this pack's alone.
    """

    def __init__(self, context: BuildContext, packed: Callable[[int, Draw], Packed], stem: Path, key: str) -> None:
        super().__init__(context)
        self._packed, self._stem, self._key = packed, stem, key

    def write_all(self, rows: np.ndarray, sizes: np.ndarray, config: RunConfig, job: Job) -> Iterator[Placed]:
        """`sizes` are how many of the rows each shard takes. Every rank must iterate."""
        orders = cut(rows, sizes, epoch=0)
        # No rank may begin a shard until this is done.
        with job.together():
            if job.rank == 0:
                self._remove_leftovers(set(map(self._shard, orders)))
        results = job.spread(len(orders), functools.partial(self._written, orders, config.loader, job.cores()))
        return _placed_rows(results, len(rows), config.bad_rows)

    def _written(
        self, orders: Sequence[WorkOrder], loader: Loader, cores: int, numbers: range
    ) -> Generator[bytes, None, None]:
        own = Lazy(numbers, orders.__getitem__)
        for built in each_order(self, own, loader, f"Packing {self.corpus.tables[0].name}", cores):
            yield json.dumps([built.problems, built.batch]).encode()

    def load(self, row: int, draw: Draw) -> tuple[int, Packed]:
        return row, self._packed(row, draw)

    def build(self, order: WorkOrder, built: BatchResult) -> None:
        shard = self._shard(order)
        receipt, key = _receipt_of(shard), [self._key, zlib.crc32(order.rows.tobytes())]
        try:
            done = json.loads(receipt.read_text()) if receipt.exists() and shard.exists() else {}
            is_whole = done.get("key") == key and done["size"] == shard.stat().st_size
            if not is_whole or self._is_outdated(order, shard) or self._has_more(order, done, built):
                receipt.unlink(missing_ok=True)
                built.problems.clear()
                done = {"key": key, "rows": self._write(order, shard, built), "size": shard.stat().st_size}
                write_whole(receipt, json.dumps(done).encode())
            built.batch = done["rows"]
        except OSError as error:
            raise DataError(f"Cannot write {shard}: {error}. Check the folder and its free space.") from error

    def _is_outdated(self, order: WorkOrder, shard: Path) -> bool:
        written = shard.stat().st_mtime_ns
        table = self.corpus.tables[0]
        return any(changed_since(table, locator, order.rows, written) for locator in self.context.locators)

    def _has_more(self, order: WorkOrder, done: dict[str, Any], built: BatchResult) -> bool:
        """Whether a row that was left out of a finished shard has been fixed since."""
        left_out = np.flatnonzero(~np.isin(order.rows, [row for row, *_ in done["rows"]]))
        return any(self.load_all(order.part(place, place + 1), built) for place in left_out.tolist())

    def _shard(self, order: WorkOrder) -> Path:
        return Path(f"{self._stem}-{order.first_draw:09d}.zip")

    def _remove_leftovers(self, shards: set[Path]) -> None:
        """Removes the files of a run that was killed, or that divided the rows into other shards."""
        self._stem.parent.mkdir(exist_ok=True)
        for path in set(self._stem.parent.iterdir()) - shards - set(map(_receipt_of, shards)):
            path.unlink()

    def _write(self, order: WorkOrder, shard: Path, built: BatchResult) -> list[Placed]:
        placed, at_once = [], self.context.concurrent_reads
        # A clip that several rows name is stored once.
        shared: dict[str, str] = {}
        with atomic(shard) as partial, partial.open("wb") as file, zipfile.ZipFile(file, "w") as archive:

            def add(name: str, content: bytes) -> str:
                archive.writestr(zipfile.ZipInfo(name), content)
                return f"{shard.name}:{file.tell() - len(content)}:{len(content)}"

            for first in range(0, len(order.rows), at_once):
                for row, (files, length, further) in self.load_all(order.part(first, first + at_once), built):
                    locations = {ending: add(f"{row}.{ending}", content) for ending, content in files.items()}
                    for name, content in further.items():
                        if name not in shared:
                            shared[name] = add(f"{row}.{name}", content)
                    placed.append(Placed(row, locations, length, {name: shared[name] for name in further}))
        return placed
