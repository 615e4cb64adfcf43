"""Ranks that see other data or settings stop, and say what differs."""

import os
import shutil

import numpy as np
import pytest
import torch

from speech_datamodule import DataError
from tests.support.corpora import module, varied, write_split
from tests.support.jobs import Recorder, run_ranks, trainer
from tests.support.kaldi_data import write_table

OPTIONS = {"val": "dev", "test": "dev", "batching": {"max_rows": 2}}


@pytest.fixture
def root(tmp_path):
    """Each rank's copy of the corpus is in `node<rank>`."""
    write_split(tmp_path / "node0", "dev", varied(6))
    rows = write_split(tmp_path / "node0", "train", varied(12))
    write_table(tmp_path / "node0/kaldi/wav.scp", {row["id"]: row["audio"] for row in rows})
    write_table(tmp_path / "node0/kaldi/text", {row["id"]: row["tgt_text"] for row in rows})
    (tmp_path / "node0/exclude.txt").write_text("train1\n")
    np.savez(tmp_path / "node0/stats.npz", mean=np.zeros(80), std=np.ones(80))
    for rank in (1, 2):
        shutil.copytree(tmp_path / "node0", tmp_path / f"node{rank}")
    return tmp_path


def own_module(root, options, of_last_rank):
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    options = OPTIONS | options | (of_last_rank if rank == ranks - 1 else {})
    return module(root / f"node{rank}", cache_dir=root / f"cache{rank}", **options)


def run(root, options, of_last_rank, way="datamodule"):
    data, model, runner = own_module(root, options, of_last_rank), Recorder(), trainer(max_epochs=1)
    try:
        if way == "test":
            runner.test(model, data, verbose=False)
        else:
            runner.fit(model, data if way == "datamodule" else data.train_dataloader())
    except DataError as error:
        assert not model.seen
        return str(error)
    return "finished"


def drop_last_line(path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))


FAULTS = {
    "stale manifest": (lambda node: drop_last_line(node / "train.tsv"), {}, "manifest train has 11 rows and not 12"),
    "stale validation": (lambda node: drop_last_line(node / "dev.tsv"), {}, "manifest dev has 5 rows and not 6"),
    "missing file": (
        lambda node: (node / "train_3.wav").unlink(),
        {"train": "kaldi", "on_error": "skip"},
        "an audio file is missing",
    ),
    "other exclusions": (
        lambda node: (node / "exclude.txt").write_text("train2\n"),
        {"filter": {"exclude": "exclude.txt"}},
        "data.filter.exclude names other rows",
    ),
    "other statistics": (
        lambda node: np.savez(node / "stats.npz", mean=np.ones(80), std=np.ones(80)),
        {"normalize": {"mode": "global", "stats": "stats.npz"}},
        "the statistics are not the same",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_every_rank_stops_and_names_the_rank_and_the_difference(root, name):
    damage, options, message = FAULTS[name]
    damage(root / "node1")
    for said in run_ranks(2, run, root, options, {}):
        assert "on rank 1: " in said and message in said


@pytest.mark.parametrize("way", ["datamodule", "loaders"])
def test_a_seed_for_each_rank_is_refused(root, way):
    for said in run_ranks(3, run, root, {}, {"seed": 2}, way):
        assert "on rank 2: data.seed is 2 and not 0." in said


def test_testing_compares_only_what_it_reads(root):
    assert run_ranks(2, run, root, {}, {"seed": 1}, "test") == ["finished"] * 2
    drop_last_line(root / "node1/dev.tsv")
    assert all("dev has 5 rows" in said for said in run_ranks(2, run, root, {}, {}, "test"))


def test_other_paths_workers_and_rounding_are_no_difference(root):
    np.savez(root / "node1/stats.npz", mean=np.full(80, 1e-6), std=np.full(80, 1.00001))
    options = {"normalize": {"mode": "global", "stats": "stats.npz"}}
    assert run_ranks(2, run, root, options, {"loader": {"num_workers": 1}}) == ["finished"] * 2


def plain_loop(root, of_last_rank, state_on_first_rank=None):
    torch.distributed.init_process_group("gloo")
    data = own_module(root, {}, of_last_rank)
    if state_on_first_rank and torch.distributed.get_rank() == 0:
        data.load_state_dict(state_on_first_rank)
    try:
        return str(len(list(data.train_dataloader())))
    except DataError as error:
        return str(error)


def test_a_plain_loop_stops_too(root):
    assert run_ranks(2, plain_loop, root, {}) == ["3", "3"]
    assert any("data.seed is" in said for said in run_ranks(2, plain_loop, root, {"seed": 1}))
    next(iter((data := module(root / "node0", **OPTIONS)).train_dataloader()))
    assert any("step 1 of epoch 0" in said for said in run_ranks(2, plain_loop, root, {}, data.state_dict()))
