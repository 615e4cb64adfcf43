"""Times reading one row of codec tokens from a Parquet manifest, against other ways to get the same tensor."""

from timing import race, times_as_long, use_one_thread

use_one_thread()

import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from speech_datamodule import Task, TaskDataModule

ROWS, CODEBOOKS, FRAMES = 2000, 8, 500


class Rows(Task):
    def load(self, row, draw):
        return row

    def collate(self, items):
        return items


def main(folder):
    random = np.random.default_rng(0)
    codes = random.integers(1024, size=(ROWS, CODEBOOKS, FRAMES), dtype=np.int16)
    column = pa.array(codes.tolist(), pa.list_(pa.list_(pa.int16())))
    pq.write_table(pa.table({"id": np.arange(ROWS), "codes": column}), folder / "codes.parquet")
    for number in range(ROWS):
        np.save(folder / f"{number}.npy", codes[number])
    options = {"batching": {"max_rows": ROWS}, "loader": {"num_workers": 0}, "cache_dir": folder / "cache"}
    rows = TaskDataModule(Rows(), root=folder, train="codes.parquet", **options).batch_at()
    assert all(np.array_equal(row.array("codes"), codes[row.number]) for row in rows)
    in_memory = pq.read_table(folder / "codes.parquet")["codes"].combine_chunks()

    def with_arrow(row):
        cell = in_memory[row.number].values
        return torch.from_numpy(cell.flatten().to_numpy().reshape(len(cell), -1).copy())

    ways = {
        "row.array": lambda row: row.array("codes"),
        "pyarrow, in memory": with_arrow,
        "a .npy for each row": lambda row: torch.from_numpy(np.load(folder / f"{row.number}.npy")),
        "lists to a tensor": lambda row: torch.tensor(row["codes"]),
    }
    seconds = race({name: lambda read=read: list(map(read, rows)) for name, read in ways.items()}, rounds=5)
    print(f"A row of {CODEBOOKS} by {FRAMES} codes, in random order")
    for name, times in seconds.items():
        microseconds = statistics.median(times) / ROWS * 1e6
        print(f"  {name:<22}{microseconds:8.1f} µs   {times_as_long(seconds, name, 'row.array'):5.1f} times as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
