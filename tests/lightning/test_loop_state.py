"""With default settings, a resumed run ends as the unbroken one does: weights, validations and learning rates."""

import os
import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint

from speech_datamodule import DataError
from tests.support.corpora import module, varied, write_split
from tests.support.jobs import Recorder, run_ranks, trainer
from tests.support.resuming import EVERY_HOOK, SaveAt

HOOKS = (*EVERY_HOOK, "on_validation_batch_end")
KEY = "speech_datamodule_loop"


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(6))
    write_split(tmp_path / "corpus", "dev", varied(2))
    return tmp_path / "corpus"


def draw():
    return random.gauss(0, 1) + np.random.randn() + torch.rand(()).item()


class Model(Recorder):
    """Draws wherever a model might. Its scheduler halves the rate at every step but the first."""

    def __init__(self, **plateau):
        super().__init__()
        self.plateau = {"monitor": "score"} | plateau
        self.validated_at, self.monitored = [], []

    def on_train_epoch_start(self):
        draw()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch.inputs = batch.inputs + draw()
        return batch

    def training_step(self, batch, batch_index):
        super().training_step(batch, batch_index)
        loss = self.weight**2 * (torch.nn.functional.dropout(batch.inputs, 0.5).mean() + draw())
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch), sync_dist=True)
        self.log("worst", loss, on_step=False, on_epoch=True, batch_size=len(batch), reduce_fx="max")
        return loss

    def validation_step(self, batch, batch_index):
        self.log("score", self.weight + draw(), batch_size=len(batch), sync_dist=True)

    def on_validation_epoch_end(self):
        self.validated_at.append(self.trainer.fit_loop.total_batch_idx + 1)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=1e6, threshold_mode="abs"
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, **self.plateau}}

    def lr_scheduler_step(self, scheduler, metric):
        self.monitored.append(float(metric))
        scheduler.step(metric)


def run(root, path=None, plateau=(), gives_loaders=False, **options):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(99 if path else int(os.environ.get("RANK", 0)))
    data = module(root, val="dev", batching={"max_rows": 2})
    arguments = (data.train_dataloader(), data.val_dataloader()) if gives_loaders else (data,)
    model, runner = Model(**dict(plateau)), trainer(**{"max_epochs": 2} | options)
    runner.fit(model, *arguments, ckpt_path=path, weights_only=True)
    model.rate = runner.optimizers[0].param_groups[0]["lr"]
    model.logger_step = runner.fit_loop.epoch_loop._batches_that_stepped
    return model


def assert_resumes_from_every_hook(root, folder, options, hooks=HOOKS, tolerance=0):
    saver = SaveAt(folder, hooks, most=3)
    whole = run(root, callbacks=[saver], **options)
    for path, done in saver.saved.items():
        resumed = run(root, path, **options)
        assert resumed.weight.item() == pytest.approx(whole.weight.item(), rel=tolerance, abs=0), path
        assert (resumed.rate, resumed.logger_step) == (whole.rate, whole.logger_step), path
        assert resumed.monitored == pytest.approx(whole.monitored[-len(resumed.monitored) :], rel=1e-5), path
        first = done if "batch_end" in path.name else done + 1
        assert resumed.validated_at == [step for step in whole.validated_at if step >= first], path
    return whole.weight.item(), whole.rate


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gives_loaders": True, "val_check_interval": 2, "plateau": {"interval": "step", "frequency": 2}},
        {"accumulate_grad_batches": 2, "plateau": {"monitor": "loss"}, "max_steps": 4, "max_epochs": -1},
        pytest.param({"plateau": {"monitor": "worst", "frequency": 2}, "max_epochs": 4}, marks=pytest.mark.long),
        pytest.param({"val_check_interval": 2, "gives_loaders": True}, marks=pytest.mark.long),
        pytest.param({"plateau": {"monitor": "loss"}, "gives_loaders": True}, marks=pytest.mark.long),
        pytest.param({"plateau": {"monitor": "loss", "interval": "step", "strict": False}}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_resume_from_any_hook_ends_with_the_same_weights_rate_and_validations(root, tmp_path, options):
    assert assert_resumes_from_every_hook(root, tmp_path, options)[1] < 0.01


def test_each_rank_gets_its_own_random_state_and_the_mean_of_half_accumulated_gradients(root, tmp_path):
    options, hooks = {"accumulate_grad_batches": 2}, ["on_train_batch_end"]
    first, second = run_ranks(2, assert_resumes_from_every_hook, root, tmp_path, options, hooks, 1e-5)
    assert first[1] == second[1] < 0.01


def test_saving_changes_no_draw_of_a_fresh_run(root, tmp_path):
    class Drawing(Recorder):
        lr = 0.01

        def training_step(self, batch, batch_index):
            drawn.append(torch.rand(()).item())
            return super().training_step(batch, batch_index)

    drawn, finder = [], LearningRateFinder(num_training_steps=2, early_stop_threshold=None)
    data = module(root, batching={"max_rows": 2})
    torch.manual_seed(3)
    trainer(max_epochs=2, callbacks=[SaveAt(tmp_path, HOOKS), finder]).fit(Drawing(), data)
    torch.manual_seed(3)
    # Lightning's finder gives back the numbers that it drew.
    assert drawn[2:] == [torch.rand(()).item() for _ in range(6)]


def test_a_checkpoint_that_is_saved_long_after_the_stop_has_the_state_at_the_stop(root, tmp_path):
    whole, model = run(root), run(root, max_steps=4)
    model.trainer.validate(model, module(root, val="dev"), verbose=False)
    model.trainer.save_checkpoint(tmp_path / "late.ckpt")
    # This one has nothing to do, and hands the state on.
    run(root, tmp_path / "late.ckpt", max_steps=4).trainer.save_checkpoint(tmp_path / "again.ckpt")
    assert run(root, tmp_path / "again.ckpt").weight == whole.weight


@pytest.mark.parametrize("gives_loaders", [False, True])
def test_the_validation_after_the_very_last_step_is_run(root, tmp_path, gives_loaders):
    options = {"max_steps": 2, "val_check_interval": 2, "gives_loaders": gives_loaders}
    whole = run(root, callbacks=[SaveAt(tmp_path)], **options)
    resumed = run(root, tmp_path / "2-on_train_batch_end.ckpt", **options)
    assert resumed.validated_at == [2] and resumed.weight == whole.weight and resumed.trainer.max_steps == 2


def test_a_run_stops_early_at_the_validation_that_was_due(root, tmp_path):
    def stopped(path):
        stopper = EarlyStopping("score", patience=1, min_delta=1e6, check_on_train_epoch_end=False)
        saver = ModelCheckpoint(tmp_path / str(bool(path)), "{step}", every_n_train_steps=2, save_top_k=-1)
        model = run(root, path, callbacks=[stopper, saver], enable_checkpointing=True, val_check_interval=1)
        return model.validated_at[-1], model.trainer.global_step

    assert stopped(None) == stopped(tmp_path / "False/step=2.ckpt") == (2, 2)


@pytest.mark.parametrize("name", ["3-on_train_batch_end", "3-on_train_epoch_end", "2-on_train_batch_end"])
def test_a_checkpoint_with_no_state_of_the_loop_resumes_and_one_with_a_later_format_is_refused(root, tmp_path, name):
    whole = run(root, callbacks=[SaveAt(tmp_path, HOOKS)])
    checkpoint = torch.load(path := tmp_path / f"{name}.ckpt", weights_only=True)
    torch.save(checkpoint | {KEY: {"format": 2}}, path)
    with pytest.raises(DataError, match="later release"):
        run(root, path)
    del checkpoint[KEY]
    torch.save(checkpoint, path)
    resumed = run(root, path)
    if "batch" in name:
        assert (resumed.validated_at, resumed.rate) == ([3, 6], whole.rate)
    else:
        assert resumed.validated_at == [6]


def test_loaders_are_reloaded_in_the_epochs_of_the_unbroken_run(root, tmp_path):
    class Reloading(Recorder):
        def train_dataloader(self):
            epochs.append(self.current_epoch)
            return module(root, batching={"max_rows": 6}).train_dataloader()

    epochs, options = [], {"max_epochs": 5, "reload_dataloaders_every_n_epochs": 2}
    trainer(callbacks=[SaveAt(tmp_path, ["on_train_epoch_end"])], **options).fit(Reloading())
    assert epochs == [0, 2, 4]
    epochs.clear()
    trainer(**options).fit(Reloading(), ckpt_path=tmp_path / "1-on_train_epoch_end.ckpt")
    assert epochs[-2:] == [2, 4]


class FailingOnOneRank(Model):
    def on_train_batch_end(self, *_):
        if self.global_step == 2 and self.global_rank == 0:
            # The other rank never comes to the barrier that follows the saving.
            self.trainer.strategy.barrier = lambda *_: None
            raise ValueError


def fail_on_one_rank(root, folder):
    saver = ModelCheckpoint(folder, filename="failed", save_on_exception=True, every_n_epochs=0)
    data = module(root, val="dev", batching={"max_rows": 1})
    trainer(max_epochs=1, callbacks=[saver], enable_checkpointing=True).fit(FailingOnOneRank(), data)


def test_a_rank_that_fails_alone_saves_without_the_others(root, tmp_path):
    errors = run_ranks(2, fail_on_one_rank, root, tmp_path / "saved", may_fail=True)
    assert isinstance(errors[0], ValueError)
    assert torch.load(tmp_path / "saved/failed.ckpt", weights_only=True)["global_step"] == 2
