"""Mistakes in settings and tasks that users will make. Each error names the cause and the remedy."""

import pytest
import torch

from speech_datamodule import DataError, RowError
from tests.support.corpora import module, varied, write_split
from tests.support.pairs import Calling, loaded, task_module


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(4))
    write_split(tmp_path / "corpus", "dev", varied(2))
    return tmp_path / "corpus"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batching": 16}, "data.batching is 16. Give a Batching"),
        ({"mixing": {"by": "accent"}}, "data.mixing.by is 'accent', but no training manifest"),
        ({"transforms": ["delta"]}, "no choice named 'delta'. Choose from .*deltas"),
        ({"transforms": [{"order": 2}]}, "mapping with no _target_"),
        ({"tokenizer": {"normalizer": {"_target_": "builtins.dict"}}}, "builtins.dict returned {}, which cannot be"),
    ],
)
def test_a_wrong_setting_is_named(root, options, message):
    with pytest.raises(DataError, match=message):
        module(root, **options).plan()


def test_an_evaluation_set_that_is_wholly_excluded_is_refused_before_training(root):
    (root / "bad.txt").write_text("dev0\ndev1\n")
    with pytest.raises(DataError, match=r"data\.filter\.exclude lists all 2 row\(s\) of dev"):
        module(root, val="dev", filter={"exclude": "bad.txt"}).setup("fit")


@pytest.mark.parametrize("arguments", [{"epoch": -1}, {"world_size": 0}])
def test_there_is_no_plan_before_the_first_epoch_or_for_no_ranks(root, arguments):
    with pytest.raises(DataError, match="There is no plan"):
        module(root).plan(**arguments)


def test_batch_at_raises_for_a_bad_row(root):
    (root / "train_2.wav").unlink()
    with pytest.raises(RowError, match=r"train2.*no such file"):
        module(root).batch_at()


@pytest.mark.parametrize("waveform", [torch.zeros(2, 8000), torch.zeros(8000, dtype=torch.int16)])
def test_features_are_not_made_from_stereo_or_integer_samples(root, waveform):
    with pytest.raises(DataError, match="Give one channel of floats"):
        loaded(root, lambda row, draw: row.features(draw, waveform))


def test_a_tasks_own_error_in_a_worker_is_not_reported_as_a_dead_worker(root, monkeypatch):
    def load(row, draw):
        raise RuntimeError("a bug in load")

    monkeypatch.setattr("speech_datamodule.workers.processes._SECONDS_TO_END", 0.05)
    data = task_module(root, Calling(load), loader={"num_workers": 1, "multiprocessing_context": "fork"})
    with pytest.raises(RuntimeError, match="a bug in load") as caught:
        next(iter(data.train_dataloader()))
    assert not isinstance(caught.value, DataError)
