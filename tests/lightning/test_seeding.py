"""data.seed_model: the model's own random draws follow from the seed, the place in training and the rank."""

import concurrent.futures
import random

import numpy as np
import pytest
import torch

from tests.support.corpora import module, varied, write_split
from tests.support.jobs import Recorder, run_ranks, trainer
from tests.support.resuming import EVERY_HOOK, SaveAt


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(8))
    return tmp_path / "corpus"


def draw():
    return random.random() + np.random.rand() + torch.rand(()).item()


class Noisy(Recorder):
    """Draws wherever a model might: in the step, while its batch is moved, and when an epoch starts."""

    def __init__(self):
        super().__init__()
        self.draws, self.of_epoch = [], {}

    def on_train_epoch_start(self):
        self.of_epoch[self.current_epoch] = draw()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch.inputs = batch.inputs + draw()
        return batch

    def training_step(self, batch, batch_index):
        self.draws.append(draw())
        kept = torch.nn.functional.dropout(batch.inputs, 0.5)
        return super().training_step(batch, batch_index) * 0.1 + self.weight * (kept.mean() + self.draws[-1])


def run(root, path=None, callbacks=(), **options):
    data = module(root, **{"val": "train", "batching": {"max_rows": 2}, "seed_model": True} | options)
    trainer(max_epochs=2, callbacks=list(callbacks)).fit(model := Noisy(), data, ckpt_path=path)
    return model


def resumed_from_every_hook(root, folder):
    whole = run(root, callbacks=[saver := SaveAt(folder, EVERY_HOOK)])
    for path in saver.saved:
        resumed = run(root, path)
        assert resumed.weight == whole.weight and resumed.of_epoch.items() <= whole.of_epoch.items(), path
    return whole.draws


def test_a_model_with_dropout_resumes_to_the_same_weights(root, tmp_path):
    first, second = run_ranks(2, resumed_from_every_hook, root, tmp_path)
    assert len(set(first + second)) == 8


def test_the_draws_follow_the_seed_and_are_left_alone_by_default(root):
    assert run(root).draws == run(root).draws != run(root, seed=1).draws
    assert run(root, seed_model=False).draws != run(root, seed_model=False).draws


def test_a_trainer_on_another_thread_is_seeded_too(root):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(run, root).result().draws == run(root).draws


def test_a_plain_loop_is_seeded_at_each_batch(root):
    first, second = (module(root, batching={"max_rows": 2}, seed_model=True) for _ in range(2))
    drawn = [(draw(), first.state_dict()) for _ in first.train_dataloader()]
    second.load_state_dict(drawn[0][1])
    assert [draw() for _ in second.train_dataloader()] == [value for value, _ in drawn[1:]]
    assert len({value for value, _ in drawn}) == 4
