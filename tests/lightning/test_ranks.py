"""Ranks and epochs, through a real Trainer."""

import os
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from speech_datamodule import compose_datamodule
from speech_datamodule.lightning.datamodules.settings import pipeline_of
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import Recorder, fit, ids_of, run_ranks, trainer

FEW_BINS = {"num_mel_bins": 8}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


def fit_with_own_seed(root, options, epochs):
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    np.random.seed(rank)
    data = module(root, **options)
    model = fit(data, max_epochs=epochs)
    model.loader_length = len(data.train_dataloader())
    return model


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_ranks_take_equal_steps_and_share_every_row_once(root, world_size):
    rows = write_split(root, "train", [1] * 90 + [20] * 11)
    options = {"batching": {"max_seconds": 40}, "features": FEW_BINS}
    ranks = run_ranks(world_size, fit_with_own_seed, root, options, 5)
    for epoch in range(5):
        plan = module(root, **options).plan(epoch, world_size)
        for rank, model in enumerate(ranks):
            batches = model.batches(of=epoch)
            assert len(batches) == ranks[0].loader_length and all(map(len, batches))
            assert [sorted(b.rows.tolist()) for b in batches] == [
                sorted(rows.tolist()) for rows in plan[rank::world_size]
            ]
        assert sorted(ids_of(b for model in ranks for b in model.batches(of=epoch))) == sorted(
            row["id"] for row in rows
        )


def test_mixing_validates_after_every_whole_epoch(root):
    write_split(root, "en", varied(40), language="en")
    write_split(root, "fr", varied(5), language="fr")
    options = {"train": "en,fr", "val": "fr", "mixing": {"alpha": 0.3}, "batching": {"max_seconds": 2}}
    for model in run_ranks(2, fit_with_own_seed, root, options, 5):
        assert model.validations == 5
        assert [len(model.batches(of=epoch)) for epoch in range(5)] == [model.loader_length] * 5


def every_stage(root):
    models = []
    for use_distributed_sampler in (True, False):
        data = module(root, val=["a", "b"], test="a", predict=["b", "a"], batching={"max_seconds": 1.5})
        model, runner = Recorder(), trainer(max_epochs=1, use_distributed_sampler=use_distributed_sampler)
        for stage in (runner.fit, runner.validate, runner.test, runner.predict):
            stage(model, datamodule=data)
        models.append(model)
    return models


@pytest.mark.parametrize("world_size", [1, 2])
def test_every_stage_is_sharded_exactly_once(root, world_size):
    ids = {
        name: [row["id"] for row in write_split(root, name, varied(n))]
        for name, n in [("train", 15), ("a", 7), ("b", 10)]
    }
    for ranks in zip(*run_ranks(world_size, every_stage, root), strict=True):
        expected = [("train", 0, "train", 1), ("val", 0, "a", 2), ("val", 1, "b", 2), ("test", 0, "a", 1)]
        for kind, loader, name, times in [*expected, ("predict", 0, "b", 1), ("predict", 1, "a", 1)]:
            assert Counter(ids_of(b for model in ranks for b in model.batches(kind, loader))) == Counter(
                ids[name] * times
            )
        during_fit, afterwards = np.split(np.array(ids_of(ranks[0].batches("val", 1))), 2)
        assert during_fit.tolist() == afterwards.tolist()


def validate(root, options):
    model = Recorder()
    total = trainer().validate(model, datamodule=module(root, val="train", **options), verbose=False)[0]["rows"]
    return model.batches("val"), total


@pytest.mark.parametrize(
    ("world_size", "most_rows", "steps"), [(1, None, [1]), (2, 3, [2, 2]), (4, None, [1] * 4), (2, 1, [4, 3])]
)
def test_seven_validation_rows_are_served_once(root, world_size, most_rows, steps):
    write_split(root, "train", varied(7))
    ranks = run_ranks(world_size, validate, root, {"batching": {"max_rows": most_rows}})
    assert [len(batches) for batches, _ in ranks] == steps and {total for _, total in ranks} == {7}
    assert sorted(ids_of(batch for batches, _ in ranks for batch in batches)) == [f"train{n}" for n in range(7)]


class Averager(Recorder):
    def validation_step(self, batch, batch_index):
        self.log("frames", batch.input_lengths.float().mean(), batch_size=len(batch), sync_dist=True)


def validate_during_fit(root):
    runner = trainer(max_epochs=2, num_sanity_val_steps=2)
    runner.fit(Averager(), datamodule=module(root, val="few"))
    return runner.callback_metrics["frames"].item()


def test_fewer_validation_rows_than_ranks_give_the_exact_mean(root):
    write_split(root, "train", varied(6))
    write_split(root, "few", [0.2, 0.5])
    assert run_ranks(3, validate_during_fit, root) == [35] * 3


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.long
def test_persistent_workers_serve_what_no_workers_do(root, start_method):
    write_split(root, "train", varied(20))
    options = {"augment": "specaugment", "batching": {"max_seconds": 2}}
    alone = fit(module(root, **options), max_epochs=3)
    loader = {"num_workers": 2 if start_method == "fork" else 1, "multiprocessing_context": start_method}
    assert_same_batches(fit(module(root, loader=loader, **options), max_epochs=3).batches(), alone.batches())
    assert len({tuple(ids_of(alone.batches(of=epoch))) for epoch in range(3)}) == 3


@pytest.mark.parametrize("name", ["demo", "demo_chunks", "demo_text", "demo_synthesis"])
def test_a_module_and_its_builder_survive_the_pickling_that_spawn_does(name):
    data = compose_datamodule(
        f"data={name}", "data.loader.num_workers=0", *["data.normalize=false"] * ("synthesis" in name)
    )
    data.setup("fit")
    builder, order = data.train_dataloader().dataset, pipeline_of(data).schedule().plan.epoch(0)[0]
    copies = [
        pickle.loads(pickle.dumps(builder))[order].batch,
        next(iter(pickle.loads(pickle.dumps(data)).train_dataloader())),
    ]
    assert_same_batches(copies, [builder[order].batch] * 2)


def test_the_trainers_threads_do_not_change_a_batch(root):
    write_split(root, "train", [9, 8])
    options = {"features": "waveform", "normalize": "utterance"}
    torch.set_num_threads(2)
    try:
        threaded = list(module(root, **options).train_dataloader())
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert_same_batches(module(root, loader={"num_workers": 1}, **options).train_dataloader(), threaded)


def test_copies_of_one_audio_are_augmented_differently_and_repeatably(root):
    write_split(root, "train", [1] * 16, same_audio=True)
    options = {"augment": "specaugment", "batching": {"max_rows": 2}, "loader": {"num_workers": 2}}
    first, second = (
        [b for m in run_ranks(2, fit_with_own_seed, root, options, 1) for b in m.batches()] for _ in range(2)
    )
    assert len({row.numpy().tobytes() for batch in first for row in batch.inputs}) == 16
    assert_same_batches(first, second)


def test_one_long_row_never_pushes_a_batch_past_the_cap(root):
    write_split(root, "train", [1] * 5 + [20])
    model = fit(module(root, val="train", batching={"max_seconds": 50}), max_epochs=3)
    assert len(ids_of(model.batches())) == 18
    assert all(
        batch.inputs.shape[0] * batch.inputs.shape[1] <= 5000 for batch in model.batches() + model.batches("val")
    )


def test_a_validation_row_past_the_cap_gets_its_own_batch_and_one_warning(root, caplog):
    write_split(root, "train", varied(4))
    write_split(root, "dev", [0.3, 5, 0.2])
    model = fit(module(root, val="dev", batching={"max_seconds": 2}), max_epochs=2)
    assert [batch.ids for batch in model.batches("val")] == [["dev1"], ["dev0", "dev2"]] * 2
    assert caplog.text.count("too long") == 1


def test_a_filtered_row_of_an_upsampled_split_is_never_served(root):
    write_split(root, "big", [0.2] * 18)
    write_split(root, "small", [0.2, 0.2, 3])
    data = module(root, train=["big", "small"], mixing={"alpha": 0}, filter={"max_seconds": 1})
    counts = Counter(ids_of(fit(data, max_epochs=2).batches()))
    assert (counts["small0"], counts["small1"], counts["small2"]) == (10, 10, 0)


def test_with_no_trainer_each_pass_is_the_next_epoch(root):
    write_split(root, "train", varied(12))
    data = module(root, augment="specaugment", batching={"max_rows": 4})
    data.prepare_data()
    data.setup("fit")
    loader = data.train_dataloader()
    passes = [*loader, *loader, *data.train_dataloader()]
    assert data.epoch == 2
    assert_same_batches(fit(data, max_epochs=3).batches(), passes)


class Peeker(Recorder):
    def peek(self):
        next(iter(self.trainer.datamodule.train_dataloader()))

    on_fit_start = on_train_epoch_start = on_train_epoch_end = peek


def test_looking_at_the_loader_uses_up_nothing(root):
    write_split(root, "train", varied(12))
    model = Peeker()
    trainer(max_epochs=3).fit(model, datamodule=module(root, batching={"max_rows": 4}))
    assert_same_batches(model.batches(), fit(module(root, batching={"max_rows": 4}), max_epochs=3).batches())


def test_the_trainers_debugging_flags_work(root):
    write_split(root, "train", varied(12))

    def batches(**flags):
        return fit(module(root, val="train", batching={"max_rows": 3}), max_epochs=2, **flags).batches()

    whole = batches()
    assert_same_batches(batches(overfit_batches=2), whole[:2] * 2)
    assert_same_batches(batches(limit_train_batches=2), whole[:2] + whole[4:6])
    assert_same_batches(batches(reload_dataloaders_every_n_epochs=1, num_sanity_val_steps=2), whole)
    assert_same_batches(batches(fast_dev_run=True), whole[:1])
