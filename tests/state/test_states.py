"""What a saved state holds of a task, and the states that must be refused."""

import dataclasses

import numpy as np
import pytest
import torch

from speech_datamodule import DataError, Task, TaskDataModule
from tests.support.corpora import module, open_state, varied, write_split
from tests.support.pairs import Calling, audio_module, task_module


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(6))
    return tmp_path / "corpus"


def state_of(data):
    next(iter(data.train_dataloader()))
    return open_state(data)


def test_a_state_of_something_else_is_refused(root):
    with pytest.raises(DataError, match="not made by speech_datamodule"):
        module(root).load_state_dict({"epoch": 3})
    with pytest.raises(DataError, match="made with AudioDataModule, not SpeechToTextDataModule"):
        module(root).load_state_dict(state_of(audio_module(root)))


def test_a_plan_from_a_later_release_is_refused(root):
    state = state_of(module(root))
    state["fingerprint"]["plan"]["version"] = 1000
    with pytest.raises(DataError, match=r"later release.*Upgrade"):
        module(root).load_state_dict(state)


class WithAssets(Calling):
    def __init__(self, assets):
        super().__init__(lambda row, draw: row.id)
        self._make = lambda: assets

    def make_assets(self, split):
        return self._make()


def test_assets_from_numpy_are_saved_so_that_they_load_with_weights_only(root, tmp_path):
    assets = {"names": [np.str_("a")], "range": (np.float32(0.5), np.int64(2)), "ids": {np.int64(1): np.bool_(True)}}
    torch.save(state_of(task_module(root, WithAssets(assets))), tmp_path / "a.ckpt")
    saved = torch.load(tmp_path / "a.ckpt", weights_only=True)["assets"]["task assets"]
    assert saved == {"names": ["a"], "range": (0.5, 2), "ids": {1: True}}


def test_assets_must_have_names(root):
    with pytest.raises(DataError, match=r"WithAssets\.make_assets returned a list\. Return a dict"):
        state_of(task_module(root, WithAssets(["a"])))


@dataclasses.dataclass(frozen=True)
class Scaled(Task):
    factor: float = 1.0

    def load(self, row, draw):
        return row.seconds * self.factor

    def collate(self, items):
        return items


def test_a_task_is_rebuilt_from_its_fields_unless_they_were_renamed(root, tmp_path):
    torch.save(state := state_of(task_module(root, Scaled(np.float32(0.5)))), path := tmp_path / "a.ckpt")
    assert TaskDataModule.from_checkpoint(path).task == Scaled(0.5)
    task = state["settings"]["task"]
    task["gain"], task["_rebuild"]["types"] = task.pop("factor"), {"gain": "plain"}
    torch.save(state, path)
    with pytest.raises(DataError, match=r"fields of Scaled have changed.*'gain'.*pass the task again"):
        TaskDataModule.from_checkpoint(path)
