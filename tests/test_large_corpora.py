"""What only a large corpus reaches: spilling to disk, shared arrays, and the memory that each row costs."""

import ctypes
import itertools
import mmap
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from speech_datamodule import Task, TaskDataModule
from speech_datamodule.plan import slots, training
from speech_datamodule.state import served
from speech_datamodule.table import blocks, random_reads
from speech_datamodule.util import memo, memory, shared_arrays
from speech_datamodule.util.cache import Cache
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import CHECKOUT, run_python


def treat_as_large(monkeypatch):
    for owner in (memory, shared_arrays):
        monkeypatch.setattr(owner, "LARGE_BYTES", 1)
    monkeypatch.setattr(memo, "LEAST_ROWS", 1)
    monkeypatch.setattr(training, "_DRAWS_PER_THREAD", 1)
    monkeypatch.setattr(served, "_BATCHES_AT_ONCE", 1)
    monkeypatch.setattr(slots, "_SLOTS_AT_ONCE", 3)
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 3)
    monkeypatch.setattr(blocks, "_MOST_BYTES_IN_MEMORY", 0)


@pytest.mark.parametrize(
    "options",
    [
        {"mixing": {"alpha": 0.3}, "on_error": "skip"},
        {"mixing": {"epoch_hours": 0.001, "schedule": [{"epoch": 1, "alpha": 0}]}, "normalize": "global"},
        {"batching": {"max_tokens": 40, "order": "sorted", "pad_to_multiple": 4, "costliest_first": True}},
    ],
)
def test_the_ways_of_a_large_corpus_change_no_batch_and_no_checkpoint(tmp_path, monkeypatch, options):
    for language, count in (("en", 14), ("fr", 5)):
        write_split(tmp_path / "corpus", language, varied(count), language=language)

    def run():
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        data = module(tmp_path / "corpus", train=["en", "fr"], **options)
        return [batch for _ in range(2) for batch in data.train_dataloader()], data.state_dict()

    batches, state = run()
    assert not list((tmp_path / "cache").glob("plan-*"))
    treat_as_large(monkeypatch)
    assert_same_batches((large := run())[0], batches)
    assert large[1] == state and list((tmp_path / "cache").glob("plan-*"))


def test_a_shared_array_is_pickled_as_its_place_and_outlives_the_cache(tmp_path):
    values = np.arange(1_000_000)
    first, second = (shared_arrays.shared(Cache(tmp_path / "cache"), values.copy()) for _ in range(2))
    assert len(list((tmp_path / "cache").glob("array-*.bytes"))) == 1 and not second.flags.writeable
    shutil.rmtree(tmp_path / "cache")
    assert len(sent := pickle.dumps(shared_arrays.by_reference(first[5:]))) < 1000
    assert np.array_equal(pickle.loads(sent), values[5:])


def test_an_array_stays_in_memory_where_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert shared_arrays.shared(Cache(tmp_path / "file/cache"), values := np.arange(1_000_000)) is values


def test_only_the_pages_of_a_file_are_given_back(tmp_path):
    values = np.arange(1_000_000)
    values.tofile(tmp_path / "values")
    for buffer in (pa.py_buffer(values.copy()), memory.mapped(tmp_path / "values")):
        memory.drop_pages(buffer)
        assert np.array_equal(np.frombuffer(buffer, np.int64), values)


def bytes_advised_as_random():
    """Of this process's maps of tables, as the kernel lists them."""
    maps = re.findall(r"\.table\nSize: +(\d+) kB.*?VmFlags:([ \w]*)", Path("/proc/self/smaps").read_text(), re.DOTALL)
    return sum(1024 * int(size) for size, flags in maps if "rr" in flags.split())


class Advised(Task):
    def load(self, row, draw):
        return bytes_advised_as_random()

    def collate(self, items):
        return items


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="Only Linux lists its advice.")
@pytest.mark.parametrize("workers", [0, 1])
def test_small_cells_are_read_at_random_only_while_a_batch_is_built(tmp_path, workers):
    columns = {"id": [f"u{row}" for row in range(200)], "note": ["n" * 5_000] * 200, "book": ["b" * 40_000] * 200}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "train.parquet")
    options = {"cache_dir": tmp_path / "cache", "batching": {"max_rows": 1}, "loader": {"num_workers": workers}}
    data = TaskDataModule(task=Advised(), train=tmp_path / "train.parquet", **options)
    (advised,) = next(iter(data.train_dataloader()))
    assert 200 * 5_000 <= advised < 200 * 6_000
    assert bytes_advised_as_random() == 0


@pytest.mark.parametrize("waits_per_batch", [0, 100])
def test_cells_are_asked_for_ahead_only_after_a_batch_has_waited(tmp_path, monkeypatch, waits_per_batch):
    rows = write_split(tmp_path / "corpus", "train", varied(8))
    treat_as_large(monkeypatch)
    asked = []

    def advise(span, advice):
        if advice == mmap.MADV_WILLNEED:
            asked.append(ctypes.string_at(span.start, len(span)))

    monkeypatch.setattr(random_reads, "advise", advise)
    monkeypatch.setattr(random_reads, "_waits_for_disk", itertools.count(0, waits_per_batch).__next__)
    _, second = module(tmp_path / "corpus", batching={"max_rows": 4}).train_dataloader()
    for row in rows:
        cells = [row["id"].encode(), row["audio"].encode(), np.int64(row["n_frames"]).tobytes()]
        is_expected = waits_per_batch > 0 and row["id"] in second.ids
        assert [cell in asked for cell in cells] == [is_expected] * 3


@pytest.mark.long
@pytest.mark.timeout(900)
def test_ten_million_rows_keep_to_their_memory(reference, tmp_path):
    result = run_python(CHECKOUT / "scripts/benchmark_large_run.py", "--rows=10000000", timeout=850)
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"A cold start.* (\d+) bytes a row", result.stdout)[1]) < 100
    assert int(re.search(r"A warm start.* (\d+) MB of private", result.stdout)[1]) < 100
    held = list(map(float, re.findall(r"(\S+) bytes a row more", result.stdout)))
    assert len(held) == 3 and max(held) < 20
