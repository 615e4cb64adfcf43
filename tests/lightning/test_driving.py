"""The position in training, however Lightning is driven. test_setups.py tries these ways in combination."""

import functools
import itertools
import os
import pickle

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from speech_datamodule import DataError, SpeechToTextDataModule
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import Recorder, fit, ids_of, run_python, run_ranks, trainer
from tests.support.resuming import SaveAt

OPTIONS = {"val": "dev", "augment": "specaugment", "batching": {"max_rows": 2}}
STEPS = 6


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "dev", varied(6))
    write_split(tmp_path / "corpus", "train", varied(2 * STEPS))
    return tmp_path / "corpus"


@pytest.fixture
def unbroken(root):
    return fit(module(root, **OPTIONS), max_epochs=3).batches()


def fit_loaders(loaders, ckpt_path=None, model=Recorder, validation=None, **options):
    trainer(**{"max_epochs": 3} | options).fit(model := model(), loaders, validation, ckpt_path=ckpt_path)
    return model


def with_early_loaders(root):
    """They are made before there is a process group or a Trainer."""
    rank = os.environ.pop("RANK")
    data = module(root, **OPTIONS, test="dev", predict="dev")
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader(), data.predict_dataloader()
    os.environ["RANK"] = rank
    model, runner = Recorder(), trainer(max_epochs=1)
    runner.fit(model, *loaders[:2])
    runner.test(model, loaders[2], verbose=False)
    runner.predict(model, loaders[3])
    model.afterwards = ids_of(loaders[2])
    return model


def test_loaders_that_are_handed_to_the_trainer_are_sharded_in_every_stage(root):
    ranks, validation = run_ranks(2, with_early_loaders, root), [f"dev{n}" for n in range(6)]
    assert sorted(ids_of(ranks[0].batches() + ranks[1].batches())) == sorted(f"train{n}" for n in range(12))
    for kind in ("val", "test", "predict"):
        assert sorted(ids_of(ranks[0].batches(kind) + ranks[1].batches(kind))) == validation
    assert sorted(ranks[0].afterwards) == validation


def test_a_checkpoint_resumes_whichever_way_the_loaders_are_given(root, tmp_path, unbroken):
    class Renamed(SpeechToTextDataModule):
        pass

    fit(module(root, **OPTIONS), max_epochs=2, callbacks=[SaveAt(tmp_path / "module")])
    fit_loaders(module(root, **OPTIONS).train_dataloader(), callbacks=[SaveAt(tmp_path / "loaders")])
    for path in (tmp_path / name / "8-on_train_batch_end.ckpt" for name in ("module", "loaders")):
        other_tokenizer = module(root, **OPTIONS, tokenizer={"vocab_size": 25})
        assert_same_batches(fit_loaders(other_tokenizer.train_dataloader(), path).batches(), unbroken[8:])
        assert_same_batches(fit(Renamed.from_checkpoint(path), path, max_epochs=3).batches(), unbroken[8:])
        with pytest.raises(DataError, match=r"data\.seed was 0 and is 1"):
            fit_loaders(module(root, **OPTIONS, seed=1).train_dataloader(), path)


def test_a_checkpoint_from_other_loaders_goes_on_at_the_trainers_place(root, tmp_path, unbroken, caplog):
    fit_loaders(torch.utils.data.DataLoader(unbroken[:STEPS], batch_size=None), callbacks=[SaveAt(tmp_path)])
    resumed = fit(module(root, **OPTIONS), tmp_path / "8-on_train_batch_end.ckpt", max_epochs=3)
    assert_same_batches(resumed.batches(), unbroken[8:])
    assert "holds no position in this data" in caplog.text


def test_one_loader_goes_on_to_further_epochs_under_further_trainers(root, unbroken):
    loader = module(root, **OPTIONS).train_dataloader()
    assert_same_batches([batch for _ in range(3) for batch in fit_loaders(loader, max_epochs=1).batches()], unbroken)


def test_one_trainer_fits_again_and_resumes_again(root, tmp_path, unbroken):
    saver, model, data = SaveAt(tmp_path, ["on_validation_end"], most=STEPS), Recorder(), module(root, **OPTIONS)
    (runner := trainer(max_epochs=1, callbacks=[saver])).fit(model, datamodule=data)
    runner.fit_loop.max_epochs = 3
    runner.fit(model, datamodule=data)
    runner.fit(model, datamodule=data, ckpt_path=tmp_path / f"{STEPS}-on_validation_end.ckpt")
    assert_same_batches(model.batches(), unbroken + unbroken[STEPS:])


def test_the_trainer_of_lightnings_other_package_is_followed(root, unbroken):
    class Model(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(batch)
            return self.weight * 1

        configure_optimizers = Recorder.configure_optimizers

    seen, path = [], None
    for steps in (8, 3 * STEPS):
        runner = pytorch_lightning.Trainer(
            accelerator="cpu", devices=1, max_steps=steps, logger=False, enable_progress_bar=False
        )
        runner.fit(Model(), module(root, **OPTIONS).train_dataloader(), ckpt_path=path)
        runner.save_checkpoint(path := "a.ckpt")
    assert_same_batches(seen, unbroken)


class Reloading(Recorder):
    """`choose` gives the DataModule for an epoch."""

    def __init__(self, choose, reads_estimated_steps):
        super().__init__()
        self.choose, self.reads_estimated_steps = choose, reads_estimated_steps

    def train_dataloader(self):
        return self.choose(self.current_epoch).train_dataloader()

    def configure_optimizers(self):
        assert not self.reads_estimated_steps or self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize("reads_estimated_steps", [False, True])
@pytest.mark.parametrize(("seeds", "are_kept"), [((0, 0, 0), False), ((0, 1, 0), True), ((0, 1, 1), False)], ids=str)
def test_datamodules_that_are_swapped_or_made_anew_each_epoch_go_on_and_resume(
    root, tmp_path, seeds, are_kept, reads_estimated_steps
):
    def make(seed):
        return module(root, train="dev", batching={"max_rows": 2}, augment="specaugment", seed=seed)

    def run(path, callbacks, **limit):
        of_seed = functools.cache(make) if are_kept else make
        model = Reloading(lambda epoch: of_seed(seeds[epoch]), reads_estimated_steps)
        runner = trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=callbacks, **limit)
        runner.fit(model, ckpt_path=path)
        return model.batches()

    own = {seed: make(seed).train_dataloader() for seed in seeds}
    expected = [batch for seed in seeds for batch in own[seed]]
    saver = SaveAt(tmp_path, ["on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end"], most=7)
    assert_same_batches(run(None, [saver]), expected)
    run(None, [cut := SaveAt(tmp_path / "cut", ["on_train_epoch_end"])], max_steps=2)
    for path, done in (saver.saved | cut.saved).items():
        assert_same_batches(run(path, []), expected[done:])


def test_a_swapped_datamodule_with_another_tokenizer_needs_a_decision(root, tmp_path):
    def resume(data, path):
        runner = trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1, callbacks=[SaveAt(tmp_path, [hook])])
        runner.fit(model := Reloading(lambda epoch: data, False), ckpt_path=path)
        return ids_of(model.batches())

    hook, path = "on_train_epoch_end", tmp_path / "1-on_train_epoch_end.ckpt"
    resume(module(root), None)
    path = path.rename(tmp_path / "first.ckpt")
    write_split(root, "other", varied(2), texts=["xyz", "qq"])
    with pytest.raises(DataError, match="not trained with its speakers and tokenizer"):
        resume(module(root, train="other"), path)
    (kept := module(root, train="other", filter={"unknown_tokens": "keep"})).use_checkpoint(path)
    for data in (kept, module(root, train="other", on_change="new_epoch")):
        assert sorted(resume(data, path)) == ["other0", "other1"]


class TwoToAStep(Recorder):
    def training_step(self, dataloader_iter):
        return sum(super(TwoToAStep, self).training_step(*next(dataloader_iter)[:2]) for _ in range(2))


def test_a_step_that_takes_two_batches_from_the_iterator_resumes_exactly(root, tmp_path, unbroken):
    def run(path, callbacks):
        trainer(max_epochs=3, callbacks=callbacks).fit(model := TwoToAStep(), module(root, **OPTIONS), ckpt_path=path)
        return model

    saver = SaveAt(tmp_path, ["on_train_batch_start", "on_train_batch_end"], most=10)
    assert_same_batches(run(None, [saver]).batches(), unbroken)
    for path, done in saver.saved.items():
        assert_same_batches((resumed := run(path, [])).batches(), unbroken[done:])
        is_validation_owed = path.name == f"{STEPS}-on_train_batch_end.ckpt"
        assert resumed.validations == 3 - done // STEPS + is_validation_owed


class Combining(Recorder):
    def training_step(self, batch, batch_index):
        self.seen["second"].append((self.current_epoch, batch["second"]))
        return super().training_step(batch["ours"], batch_index) if batch["ours"] else self.weight * 1


class Endless:
    def __iter__(self):
        return itertools.count()


@pytest.mark.parametrize(
    ("mode", "other", "steps"),
    [("min_size", range(4), 4), ("max_size", range(9), STEPS), ("min_size", Endless(), STEPS)],
    ids=["shorter", "longer", "no length"],
)
def test_our_loader_combined_with_another_resumes_exactly(root, tmp_path, unbroken, mode, other, steps):
    def run(path, callbacks):
        loaders = CombinedLoader({"ours": module(root, **OPTIONS).train_dataloader(), "second": other}, mode)
        return fit_loaders(loaders, path, Combining, callbacks=callbacks).batches()

    expected = [batch for epoch in range(3) for batch in unbroken[epoch * STEPS :][:steps]]
    assert_same_batches(run(None, [saver := SaveAt(tmp_path, most=8)]), expected)
    for path, done in saver.saved.items():
        assert_same_batches(run(path, []), expected[done:])


def two_of_ours(root, path, folder, on_change="raise"):
    loaders = {
        name: module(root, **OPTIONS | {"train": split}, on_change=on_change).train_dataloader()
        for name, split in (("ours", "train"), ("second", "dev"))
    }
    return fit_loaders(loaders, path, Combining, callbacks=[SaveAt(folder)], max_epochs=2)


def test_a_shorter_loader_of_ours_is_cycled_through_further_epochs(root, tmp_path, unbroken):
    whole = two_of_ours(root, None, tmp_path)
    assert_same_batches(
        whole.batches("second"), fit(module(root, **OPTIONS | {"train": "dev"}), max_epochs=4).batches()
    )
    for done in (2, 3, 4, 6, 10):
        resumed = two_of_ours(root, tmp_path / f"{done}-on_train_batch_end.ckpt", tmp_path / "again")
        assert_same_batches(resumed.batches(), unbroken[done : 2 * STEPS])
        assert_same_batches(resumed.batches("second"), whole.batches("second")[done:])


def test_other_ranks_in_the_middle_of_a_combined_epoch_are_refused_by_name(root, tmp_path):
    two_of_ours(root, None, tmp_path)
    arguments = root, tmp_path / "2-on_train_batch_end.ckpt", tmp_path / "again"
    for error in run_ranks(2, two_of_ours, *arguments, may_fail=True):
        assert isinstance(error, DataError) and "ranks was 1 and is 2" in str(error) and "combined" in str(error)
    ranks = run_ranks(2, two_of_ours, *arguments, "new_epoch")
    assert sorted(ids_of(ranks[0].batches() + ranks[1].batches())) == sorted([f"train{n}" for n in range(12)] * 2)


class Wrapper:
    """`change` is applied to each pass over the loader."""

    def __init__(self, loader, change, share=1):
        self.loader, self.change, self.share = loader, change, share

    def __len__(self):
        return int(len(self.loader) * self.share)

    def __iter__(self):
        return self.change(iter(self.loader))


def prefetching(batches):
    ahead = list(itertools.islice(batches, 3))
    while ahead:
        ahead += itertools.islice(batches, 1)
        yield ahead.pop(0)


def endless(loader):
    while True:
        yield from loader


@pytest.mark.parametrize("wrap", [lambda loader: Wrapper(loader, prefetching), endless], ids=["prefetching", "endless"])
def test_a_wrapped_loader_resumes_exactly(root, tmp_path, unbroken, wrap):
    def run(path, callbacks):
        wrapped = wrap(module(root, **OPTIONS).train_dataloader())
        return fit_loaders(wrapped, path, callbacks=callbacks, max_steps=3 * STEPS).batches()

    assert_same_batches(run(None, [saver := SaveAt(tmp_path, most=8)]), unbroken)
    for path, done in saver.saved.items():
        assert_same_batches(run(path, []), unbroken[done:])


def test_a_wrapper_that_takes_two_batches_for_a_step_cannot_resume_in_an_epoch(root, tmp_path):
    def every_second():
        return Wrapper(module(root, **OPTIONS).train_dataloader(), lambda all_: itertools.islice(all_, 1, None, 2), 0.5)

    fit_loaders(every_second(), callbacks=[SaveAt(tmp_path)])
    with pytest.raises(DataError, match="more than one batch for a step"):
        fit_loaders(every_second(), tmp_path / "2-on_train_batch_end.ckpt")


def test_a_wrapper_with_no_length_resumes_only_if_it_cannot_be_joining_batches(root, tmp_path, unbroken):
    def prefetched(path):
        wrapped = prefetching(endless(module(root, **OPTIONS).train_dataloader()))
        return fit_loaders(wrapped, path, callbacks=[SaveAt(tmp_path / "prefetched")], max_steps=8).batches()

    def run(path, model):
        wrapped = itertools.islice(endless(module(root, **OPTIONS).train_dataloader()), 1, None, 2)
        fit_loaders(wrapped, path, model, callbacks=[SaveAt(tmp_path)], max_steps=4)

    run(None, Recorder)
    with pytest.raises(DataError, match=r"4 batches more than its 2 step.*joining batches"):
        run(tmp_path / "2-on_train_batch_end.ckpt", Recorder)
    prefetched(None)
    assert_same_batches(prefetched(tmp_path / "prefetched/5-on_train_batch_end.ckpt"), unbroken[5:8])
    with pytest.raises(DataError, match="wrapped in something that has no length"):
        run(tmp_path / "1-on_train_batch_end.ckpt", TwoToAStep)


REBUILDS = {
    "batch sampler": lambda ours: DataLoader(
        ours.dataset, batch_sampler=ours.batch_sampler, collate_fn=ours.collate_fn
    ),
    "sampler": lambda ours: DataLoader(ours.dataset, sampler=ours.sampler, collate_fn=ours.collate_fn),
    "no batching": lambda ours: DataLoader(ours.dataset, sampler=ours.sampler, batch_size=None),
}


@pytest.mark.parametrize("rebuild", REBUILDS.values(), ids=REBUILDS)
@pytest.mark.parametrize("role", ["train", "val"])
def test_a_loader_that_is_rebuilt_from_its_parts_is_refused(root, role, rebuild):
    loader = getattr(module(root, **OPTIONS), f"{role}_dataloader")()
    # After a pass too, when the copy would otherwise repeat that pass.
    for _ in range(2):
        with pytest.raises(DataError, match="loader has been rebuilt"):
            list(rebuild(loader))
        assert len(list(loader)) == len(loader) > 0


def test_a_loaded_place_that_fit_does_not_use_is_reported(root, tmp_path, unbroken, caplog):
    fit(module(root, **OPTIONS), max_epochs=1, callbacks=[SaveAt(tmp_path)])
    path = tmp_path / "2-on_train_batch_end.ckpt"
    assert_same_batches(
        fit(SpeechToTextDataModule.load_from_checkpoint(path), path, max_epochs=3).batches(), unbroken[2:]
    )
    assert "give fit the ckpt_path" not in caplog.text
    assert_same_batches(fit(SpeechToTextDataModule.load_from_checkpoint(path), max_epochs=3).batches(), unbroken)
    assert "beginning of epoch 0 of the data" in caplog.text


class Leaking(Recorder):
    def on_train_batch_start(self, batch, batch_index):
        if batch_index == 2:
            next(iter(()))


class Skipping(Recorder):
    def on_train_batch_start(self, batch, batch_index):
        return -1 if batch_index == 2 else None


def test_an_epoch_that_ends_early_is_an_error_unless_it_was_asked_to(root, unbroken):
    with pytest.raises(DataError, match="Epoch 0 ended after 4 of its 6 batches"):
        fit_loaders(Wrapper(module(root, **OPTIONS).train_dataloader(), lambda all_: itertools.islice(all_, 4)))
    with pytest.raises(DataError, match=r"after 2 of its 6 batches.*StopIteration"):
        fit_loaders(module(root, **OPTIONS).train_dataloader(), model=Leaking)
    skipping = fit_loaders(module(root, **OPTIONS).train_dataloader(), model=Skipping)
    assert_same_batches(skipping.batches(), unbroken[:2] + unbroken[6:8] + unbroken[12:14])


class Looking(Callback):
    def on_train_batch_end(self, trainer, *_):
        next(iter(trainer.train_dataloader))


def test_a_look_at_the_running_loader_does_not_disturb_its_workers(root, unbroken):
    model = fit(module(root, **OPTIONS, loader={"num_workers": 1}), max_epochs=2, callbacks=[Looking()])
    assert_same_batches(model.batches(), unbroken[: 2 * STEPS])


def test_a_loader_that_the_model_iterates_itself_keeps_its_own_epochs(root, unbroken):
    class WithOwnLoader(Recorder):
        def on_train_epoch_start(self):
            self.seen["own"] += [(0, batch) for batch in own]

    own = module(root, **OPTIONS).train_dataloader()
    model = fit_loaders(module(root, **OPTIONS, seed=1).train_dataloader(), model=WithOwnLoader)
    assert_same_batches(model.batches("own"), unbroken)


@pytest.mark.parametrize("way", ["datamodule", "loaders"])
def test_a_search_for_the_learning_rate_uses_up_nothing(root, unbroken, way):
    class Tunable(Recorder):
        lr = 0.01

    data, model = module(root, **OPTIONS), Tunable()
    runner = trainer(max_epochs=3, callbacks=[LearningRateFinder(num_training_steps=8, early_stop_threshold=None)])
    runner.fit(model, data if way == "datamodule" else data.train_dataloader())
    assert_same_batches(model.batches()[8:], unbroken)


def test_a_validation_that_an_exception_interrupted_is_run_again_whole(root, tmp_path):
    class Failing(Recorder):
        def validation_step(self, batch, batch_index):
            assert batch_index < 2

    saver = ModelCheckpoint(tmp_path, filename="failed", save_on_exception=True)
    with pytest.raises(AssertionError):
        trainer(max_epochs=1, callbacks=[saver], enable_checkpointing=True).fit(Failing(), module(root, **OPTIONS))
    resumed = fit(module(root, **OPTIONS), tmp_path / "failed.ckpt", max_epochs=1)
    assert not resumed.batches() and sorted(ids_of(resumed.batches("val"))) == [f"dev{n}" for n in range(6)]


class Decaying(Recorder):
    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def final_learning_rate(root, path, folder):
    runner = trainer(max_epochs=2, callbacks=[SaveAt(folder)])
    runner.fit(model := Decaying(), module(root, **OPTIONS), ckpt_path=path)
    return runner.optimizers[0].param_groups[0]["lr"], model.validations


def test_an_epoch_whose_rest_is_too_small_for_the_new_ranks_is_validated_and_steps_its_scheduler(root, tmp_path):
    assert final_learning_rate(root, None, tmp_path) == (0.0025, 2)
    assert (
        run_ranks(3, final_learning_rate, root, tmp_path / "5-on_train_batch_end.ckpt", tmp_path / "3")
        == [(0.0025, 2)] * 3
    )


def test_deepspeeds_setup_finds_a_batch_size(root):
    """DeepSpeed itself needs a GPU. This is the part of Lightning's strategy that reads the loader."""

    class Asking(Callback):
        def on_fit_start(self, trainer, model):
            sizes.append(DeepSpeedStrategy._auto_select_batch_size(trainer.strategy))

    sizes = []
    assert len(fit(module(root, **OPTIONS), max_epochs=1, callbacks=[Asking()]).batches()) == STEPS and sizes == [1]


class Sharded(Recorder):
    def __init__(self):
        super().__init__()
        del self.weight
        self.layer = torch.nn.Linear(80, 2)

    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_index):
        self.seen["train"].append((self.current_epoch, batch))
        return self.layer(batch.inputs).square().mean()

    def configure_optimizers(self):
        assert (
            self.trainer.estimated_stepping_batches
            == 2 * STEPS // self.trainer.strategy.distributed_sampler_kwargs["num_replicas"]
        )
        return super().configure_optimizers()


def sharded(root, path, folder, replicas, way):
    strategy = ModelParallelStrategy(data_parallel_size=replicas, tensor_parallel_size=2 // replicas)
    data, model = module(root, **OPTIONS), Sharded()
    runner = trainer(max_epochs=2, strategy=strategy, callbacks=[SaveAt(folder, most=2)])
    runner.fit(model, data if way == "datamodule" else data.train_dataloader(), ckpt_path=path)
    return model.batches()


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="This torch has no FSDP for CPUs.")
@pytest.mark.parametrize(("replicas", "way"), [(2, "datamodule"), (1, "loaders")])
def test_fsdp_resumes_from_a_sharded_checkpoint(root, tmp_path, replicas, way):
    """It restores the checkpoint only after the optimizers are set up. Ranks that share a replica share its batches."""
    whole = run_ranks(2, sharded, root, None, tmp_path, replicas, way)
    path = tmp_path / "2-on_train_batch_end.ckpt"
    for rank, resumed in enumerate(run_ranks(2, sharded, root, path, tmp_path / "again", replicas, way)):
        assert_same_batches(resumed, whole[rank][2:])
    assert len(set(ids_of(whole[0][:3] + whole[1][:3]))) == 6 * replicas
    assert path.is_dir() and SpeechToTextDataModule.from_checkpoint(path).batching.max_rows == 2


class Writing(Recorder):
    def on_train_end(self):
        torch.save(self.batches(), f"rank{self.global_rank}.pt")


def spawned(root, path, way):
    data = module(root, **OPTIONS)
    runner = trainer(max_epochs=2, devices=2, strategy="ddp_spawn", callbacks=[] if path else [SaveOnce()])
    runner.fit(Writing(), data if way == "datamodule" else data.train_dataloader(), ckpt_path=path)


class SaveOnce(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            trainer.save_checkpoint("two.ckpt")


@pytest.mark.long
def test_ddp_spawn_shards_and_resumes(root, tmp_path):
    for path, way, done in ((None, "datamodule", 0), ("two.ckpt", "loaders", 2)):
        call = f"spawned(Path({str(root)!r}), {path!r}, {way!r})"
        result = run_python("-c", f"from pathlib import Path; from tests.lightning.test_driving import spawned; {call}")
        assert result.returncode == 0, result.stderr
        for rank in (0, 1):
            planned = [rows for epoch in (0, 1) for rows in module(root, **OPTIONS).plan(epoch, 2)[rank::2]]
            served = torch.load(f"rank{rank}.pt", weights_only=False)
            assert [sorted(batch.rows.tolist()) for batch in served] == [sorted(rows) for rows in planned[done:]]


def test_a_lightning_without_a_name_that_we_use_is_refused_at_the_start(root):
    runner, model = trainer(max_epochs=1), Recorder()
    del runner.fit_loop.epoch_loop.val_loop._has_run
    with pytest.raises(DataError, match=r"Lightning \d.* has no Trainer.fit_loop.epoch_loop.val_loop._has_run"):
        runner.fit(model, datamodule=module(root, **OPTIONS))
    assert not model.batches()


@pytest.mark.parametrize("kind", ["train", "val"])
def test_a_loader_that_was_looked_at_can_be_pickled_for_spawned_ranks(tmp_path, kind):
    write_split(root := tmp_path / "corpus", "train", varied(4))
    loader = getattr(module(root, val="train", batching={"max_rows": 2}), f"{kind}_dataloader")()
    next(iter(loader))
    batches = list(pickle.loads(pickle.dumps(loader)))
    assert sorted(ids_of(batches)) == [f"train{n}" for n in range(4)]
    assert_same_batches(batches, loader)
