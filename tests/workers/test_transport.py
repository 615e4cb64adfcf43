"""Batches in memory that a real worker lends and uses again."""

import multiprocessing
import re
from pathlib import Path

import pytest
import torch

from tests.support.corpora import assert_same_batches, module, write_split
from tests.support.jobs import TIMEOUT_SECONDS


@pytest.fixture
def loader(tmp_path):
    """50 batches, each large enough to be shared, and of many sizes."""
    write_split(tmp_path / "corpus", "train", [1.1 + index / 50 for index in range(50)])

    def make(workers):
        # Pinning, the default on a GPU machine, would copy each batch out of the worker's memory.
        options = {"batching": {"max_rows": 1}, "loader": {"num_workers": workers, "pin_memory": False}}
        return module(tmp_path / "corpus", features="waveform", **options).train_dataloader()

    return make


def memory_of(tensor):
    """The inode of the shared file that holds the tensor."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            assert line.split()[1].endswith("s"), "it was copied"
            return line.split()[4]
    raise AssertionError("it is not mapped")


def shared_files(process):
    return set(
        re.findall(r"\d+ +(?:/dev/shm/torch_|/memfd:speech_datamodule)", Path(f"/proc/{process}/maps").read_text())
    )


def test_a_worker_fills_the_same_few_pieces_of_shared_memory(loader):
    ours, expected = loader(1), loader(0)
    for _ in range(2):
        used = set()
        for batch, same in zip(ours, expected, strict=True):
            assert torch.equal(batch.inputs, same.inputs)
            used.add(memory_of(batch.inputs))
    assert len(used) <= 12


def test_batches_that_are_kept_are_never_written_over(loader):
    assert_same_batches(list(loader(1)), loader(0))


def test_a_view_keeps_its_batchs_memory(loader):
    views = [batch.inputs[0, 100:110].numpy()[2:] for batch in loader(1)]
    assert [view.tolist() for view in views] == [batch.inputs[0, 102:110].tolist() for batch in loader(0)]


def test_a_forked_process_keeps_seeing_a_batch_that_its_parent_let_go(loader):
    batches, context = iter(loader(1)), multiprocessing.get_context("fork")
    held, epoch_over = [next(batches).inputs.numpy()], context.Event()
    expected = held[0].copy()

    def look_later():
        assert epoch_over.wait(TIMEOUT_SECONDS) and (held[0] == expected).all()

    (child := context.Process(target=look_later)).start()
    held.clear()
    assert sum(1 for _ in batches) == 49
    epoch_over.set()
    child.join(TIMEOUT_SECONDS)
    assert child.exitcode == 0


@pytest.mark.long
def test_forks_for_validation_leave_no_memory_behind_in_the_worker(loader):
    # The worker is forked with whatever earlier tests' Trainers still hold.
    inherited = shared_files("self")
    for _ in (ours := loader(1)):
        (child := multiprocessing.get_context("fork").Process(target=int)).start()
        child.join(TIMEOUT_SECONDS)
    assert 0 < len(shared_files(ours._iterator._workers[0].pid) - inherited) <= 8


@pytest.mark.parametrize("workers", [0, 1])
def test_a_numpy_view_and_a_shared_copy_outlive_the_batch(loader, workers):
    batches = iter(loader(workers))
    first = next(batches).inputs
    expected, view = first.clone(), first.numpy()
    # What putting it on a multiprocessing queue does.
    first.share_memory_()
    assert all(torch.equal(torch.from_numpy(view), expected) and torch.equal(first, expected) for _ in batches)
