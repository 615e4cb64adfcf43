"""data.batching.batches_per_step, in the plan and under Lightning. test_setups.py has the other loops."""

import itertools
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule

from speech_datamodule import AudioDataModule, DataError, Loader, SpecAugment, find_max_batch, replay
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import Recorder, fit, run_ranks, trainer


def stepped(root, *, rank=None, world_size=None, batching=(), **options):
    loader = Loader(num_workers=0, rank=rank, world_size=world_size)
    batching = {"max_rows": 3, "batches_per_step": 4, **dict(batching)}
    return module(root, batching=batching, loader=loader, augment=[SpecAugment()], **options)


def served_in_turn(loaders, most=None):
    return [batch for of_ranks in itertools.islice(zip(*loaders, strict=True), most) for batch in of_ranks]


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_ranks_serves_the_batches_of_one_rank_through_a_change_of_settings(tmp_path, seed):
    rng, root = random.Random(seed), tmp_path / "corpus"
    write_split(root, "train", varied(rng.randint(30, 50)))
    write_split(root, "more", varied(9))
    batching = {"batches_per_step": 6, "balance_ranks": seed % 2 == 1, "costliest_first": seed % 3 == 0}
    mixing = {"schedule": [{"epoch": 1, "weights": {"more": 3}}]} if seed % 2 else None
    launches = [(rng.randint(1, 2), batching | {"max_rows": rng.choice([2, 2, 3])}) for _ in range(5)]

    def run(sizes):
        state, batches = None, []
        for size, (steps, batching) in zip(sizes, launches, strict=True):
            options = {"train": ["train", "more"], "mixing": mixing, "on_change": "continue", "batching": batching}
            ranks = [stepped(root, rank=rank, world_size=size, **options) for rank in range(size)]
            for data in ranks if state else ():
                data.load_state_dict(state)
            served = served_in_turn([data.train_dataloader() for data in ranks], steps * 6 // size)
            assert served and len(served) % 6 == 0
            state, batches = ranks[-1].state_dict(), batches + served
        return batches

    assert_same_batches(run([rng.choice([2, 3, 6]) for _ in launches]), run([1] * len(launches)))


def test_every_row_is_served_once_and_balance_ranks_works_within_a_step(tmp_path):
    write_split(root := tmp_path / "corpus", "train", seconds := np.linspace(0.2, 3, 401))

    def spread(balance_ranks):
        data = stepped(root, batching={"balance_ranks": balance_ranks}, normalize="none")
        plan = list(data.plan(0, 2))
        assert sorted(np.concatenate(plan)) == list(range(401)) and len(plan) == 4 * 34
        assert all(map(np.array_equal, plan, data.plan(0, 1)))
        return np.ptp(np.array([seconds[rows].max() for rows in plan]).reshape(-1, 4), axis=1).mean()

    assert spread(True) < 0.2 * spread(False)


def test_ranks_that_do_not_fit_are_refused_with_those_that_do(root):
    with pytest.raises(DataError, match=r"3 ranks cannot share the 4 batches .* ranks: 1, 2, 4\. .* set it to 6"):
        list(stepped(root, rank=0, world_size=3).train_dataloader())
    with pytest.raises(DataError, match=r"37 row.* too few for one step of 40 batches"):
        stepped(root, batching={"batches_per_step": 40}).train_dataloader()
    data, resumed = stepped(root), stepped(root, rank=0, world_size=2)
    next(iter(data.train_dataloader()))
    resumed.load_state_dict(data.state_dict())
    with pytest.raises(DataError, match=r"inside an optimizer step, and 2 ranks cannot share the 3 .* on 1 rank"):
        list(resumed.train_dataloader())


class Manual(Recorder):
    def __init__(self, every):
        super().__init__()
        self.automatic_optimization, self.every = False, every

    def training_step(self, batch, batch_index):
        self.manual_backward(super().training_step(batch, batch_index))
        if (batch_index + 1) % self.every == 0:
            self.optimizers().step()


def test_an_accumulation_that_does_not_fit_is_refused_with_the_right_one(root):
    with pytest.raises(DataError, match=r"accumulate_grad_batches is 2. Set accumulate_grad_batches=4"):
        fit(stepped(root), max_epochs=1, accumulate_grad_batches=2)
    with pytest.raises(DataError, match="Set limit_train_batches to a multiple of 4, such as 8"):
        fit(stepped(root), max_epochs=1, accumulate_grad_batches=4, limit_train_batches=9)
    with pytest.raises(DataError, match=r"optimizer step after 2 batch.* one after every 4"):
        trainer(max_epochs=1).fit(Manual(2), datamodule=stepped(root))
    (runner := trainer(max_epochs=1)).fit(Manual(4), datamodule=stepped(root))
    assert runner.global_step == 4


def test_find_max_batch_needs_no_fitting_accumulation(root):
    data = AudioDataModule(root=root, train="train", batching={"max_seconds": 2, "batches_per_step": 4})
    assert find_max_batch(Recorder(), data, trainer(accumulate_grad_batches=4)) > 2


class Network(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(80, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))

    def training_step(self, batch, batch_index):
        return (self.layers(batch.inputs).mean(dim=(1, 2)) - batch.target_lengths).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def train(root, ranks, steps, source, path):
    torch.manual_seed(0)
    model, runner = Network(), trainer(max_steps=steps, accumulate_grad_batches=4 // ranks)
    runner.fit(model, datamodule=stepped(root, seed_model=True), ckpt_path=source)
    runner.save_checkpoint(path)
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def test_one_rank_two_ranks_and_two_then_one_end_with_the_same_weights(root, tmp_path):
    half, last = tmp_path / "half.ckpt", tmp_path / "last.ckpt"
    (one,) = run_ranks(1, train, root, 1, 10, None, last)
    two, _ = run_ranks(2, train, root, 2, 10, None, last)
    earlier, _ = run_ranks(2, train, root, 2, 6, None, half)
    (moved,) = run_ranks(1, train, root, 1, 10, half, last)
    assert two == pytest.approx(one, abs=1e-5) and moved == pytest.approx(one, abs=1e-5)
    assert earlier != pytest.approx(one, abs=1e-2)
    data = stepped(root)
    assert_same_batches(served_in_turn(replay(last, step=5)), [data.batch_at(1, index) for index in range(4, 8)])
    assert_same_batches(served_in_turn(replay(last, step=6)), [data.batch_at(1, index) for index in range(8, 12)])
