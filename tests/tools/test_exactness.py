import os

import pytest
import torch
from torch.utils.data import get_worker_info

from speech_datamodule import assert_exact
from tests.support.corpora import module, varied, write_split
from tests.support.pairs import Calling, task_module, varied_samples, write_pairs


@pytest.fixture
def root(tmp_path):
    write_pairs(tmp_path / "corpus", "train", varied_samples(7))
    return tmp_path / "corpus"


def test_exact_datamodules_pass(root, tmp_path):
    assert_exact(lambda: task_module(root, val="train"))
    assert_exact(task_module(root, Calling(lambda row, draw: torch.tensor([float("nan")]))), batches=2, workers=1)
    write_split(speech := tmp_path / "speech", "train", varied(6))
    options = {"augment": "specaugment", "batching": {"max_rows": 2}, "features_on_device": True}
    assert_exact(lambda: module(speech, val="train", **options), batches=5)


class Counting(Calling):
    """It keeps state between rows, which a worker has its own copy of and a checkpoint lacks."""

    def __init__(self):
        self._count = 0

    def load(self, row, draw):
        self._count += 1
        return self._count

    def collate(self, items):
        return {"counts": torch.tensor(items)}


@pytest.mark.parametrize(
    ("make", "workers", "message"),
    [
        (Counting, 2, r"Batch 1 of training is not the same with 2 workers: batch\['counts'\] differs"),
        (Counting, 1, "Batch 1 of training is not the same after a resume at batch 1"),
        (
            lambda: Calling(lambda row, draw: os.urandom(8)),
            1,
            r"Batch 0 of training .* in a second run: batch\[0\] was",
        ),
        (
            lambda: Calling(lambda row, draw: draw.is_training or bool(get_worker_info())),
            1,
            r"val \(train\) .* 1 workers",
        ),
    ],
)
def test_each_kind_of_inexact_task_is_caught(root, make, workers, message):
    with pytest.raises(AssertionError, match=message):
        assert_exact(lambda: task_module(root, make(), val="train"), batches=6, workers=workers)
