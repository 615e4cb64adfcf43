"""The search for the highest cap, with a model that runs out of memory past a known cost."""

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.tuner import Tuner

from speech_datamodule import DataError, KaldiChunkDataModule, find_max_batch
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import Recorder, trainer


class Limited(LightningModule):
    """Its optimizer's state takes a fifth of the memory, from the second step on."""

    def __init__(self, limit, cost=lambda batch: batch.inputs.shape[0] * batch.inputs.shape[1]):
        super().__init__()
        self.limit, self.cost = limit, cost
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(80), torch.nn.Dropout(), torch.nn.Linear(80, 1))

    def training_step(self, batch, _):
        if self.cost(batch) > self.limit * (1 if self.optimizers().state else 1.25):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.layers(batch.inputs.flatten(0, 1)).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        scheduler = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "absent"}
        return [optimizer], [scheduler | {"strict": self.trainer.max_epochs != 2}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("search") / "corpus"
    write_split(root, "train", varied(120), texts=["a" * (1 + n * 5 % 23) for n in range(120)])
    return root


@pytest.mark.parametrize("start", [0.7, pytest.param(200, marks=pytest.mark.long)])
def test_the_cap_found_is_just_under_the_limit_and_trains(root, capsys, start):
    found = find_max_batch(Limited(600), module(root, batching={"max_seconds": start}), trainer(), margin=0)
    assert 5.5 <= found <= 6.3 and capsys.readouterr().out == f"data.batching.max_seconds={found:g}\n"
    trainer(max_epochs=2).fit(Limited(600), datamodule=module(root, batching={"max_seconds": found}))


@pytest.mark.long
def test_a_transducers_cap_counts_its_targets(root):
    model = Limited(6000, lambda batch: batch.inputs.shape[1] * batch.targets.numel())
    found = find_max_batch(model, module(root), trainer(accumulate_grad_batches=4), cap="max_joint_size")
    assert 5000 < found < 6300
    trainer(max_epochs=2).fit(model, datamodule=module(root, batching={"max_joint_size": found}))


def test_chunks_are_tried_at_their_longest(root):
    chunks = {"min_frames": 2, "max_frames": 20, "same_length": True}
    data = KaldiChunkDataModule(root=root, train="train", chunks=chunks, cache_dir=root.parent / "cache")
    assert find_max_batch(Limited(400), data, trainer(), margin=0) == 20


@pytest.mark.parametrize("precision", ["32-true", pytest.param("64-true", marks=pytest.mark.long)])
def test_the_weights_the_position_and_the_random_state_are_untouched(root, precision):
    model, data, runner = Limited(600), module(root, batching={"max_seconds": 3}), trainer(precision=precision)
    model.layers[1].eval()
    next(iter(data.train_dataloader()))
    weights, state = {name: value.clone() for name, value in model.state_dict().items()}, data.state_dict()
    generator = torch.get_rng_state()
    find_max_batch(model, data, runner)
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
    assert data.state_dict() == state and torch.equal(generator, torch.get_rng_state())
    assert all(one.grad is None for one in model.parameters()) and not model.layers[1].training
    assert runner.global_step == 0 and data.trainer is None and data.batching.max_seconds == 3


def test_layers_that_are_made_late_are_left_untrained(root):
    class Late(Recorder):
        def configure_model(self):
            if not hasattr(self, "late"):
                self.late, self.lazy = torch.nn.Linear(80, 2), torch.nn.LazyLinear(1)

        def training_step(self, batch, _):
            loss = self.lazy(self.late(batch.inputs)).exp().mean()
            self.seen["weights"].append([self.late.bias.tolist(), self.lazy.bias.tolist()])
            return loss

    find_max_batch(model := Late(), module(root), trainer())
    first, second, *_ = model.seen["weights"]
    assert [model.late.bias.tolist(), model.lazy.bias.tolist()] == first != second


def test_the_same_objects_then_train_as_if_nothing_had_happened(root):
    def run(searches):
        model, data, runner = Recorder(), module(root, batching={"max_rows": 50}), trainer(max_epochs=1)
        if searches:
            find_max_batch(model, data, runner)
            model.seen.clear()
        runner.fit(model, datamodule=data)
        return model

    searched, plain = run(True), run(False)
    assert_same_batches(searched.batches(), plain.batches())
    assert searched.weight == plain.weight


@pytest.mark.long
def test_it_says_when_nothing_fits_when_rows_are_lost_and_when_everything_fits(root, caplog):
    data = module(root, batching={"max_seconds": 2})
    with pytest.raises(DataError, match="even one row runs out of memory"):
        find_max_batch(Limited(10), data, trainer())
    assert find_max_batch(Limited(50), data, trainer(), margin=0) == 0.5 and "too long for a batch" in caplog.text
    assert find_max_batch(Limited(10**9), data, trainer()) >= 72 and "Memory never ran out" in caplog.text


def test_another_error_is_not_taken_for_a_lack_of_memory(root):
    with pytest.raises(RuntimeError, match="cannot be converted"):
        find_max_batch(Limited(1, lambda batch: batch.inputs.item()), module(root), trainer())


def test_lightnings_own_search_points_here(root):
    with pytest.raises(DataError, match="find_max_batch"):
        Tuner(trainer()).scale_batch_size(Limited(600), datamodule=module(root))
