import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from speech_datamodule.lightning import preemption
from speech_datamodule.pipeline.task_builder import TaskBuilder
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import Recorder, command, run_ranks, trainer


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(32))
    return tmp_path / "corpus"


class SignalInsideAStep(Callback):
    """As a scheduler does, signals the workers too, and from outside their parent."""

    def __init__(self, number, ranks):
        self.number, self.ranks = number, ranks

    def on_before_backward(self, trainer, model, loss):
        if len(model.batches()) == 3 and trainer.global_rank in self.ranks:
            targets = [os.getpid(), *(worker.pid for worker in trainer.train_dataloader._iterator._workers)]
            if (sender := os.fork()) == 0:
                for target in targets:
                    os.kill(target, self.number)
                os._exit(0)
            os.waitpid(sender, 0)


def job(root, folder, ckpt_path, interruption=None, slurm=None):
    if slurm:
        rank = os.environ.pop("RANK")
        size = os.environ.pop("WORLD_SIZE")
        os.environ.update(SLURM_JOB_ID="77", SLURM_JOB_NAME="job", SLURM_NODEID="0", SLURM_NTASKS=size, PATH=slurm)
        os.environ.update(SLURM_NTASKS_PER_NODE=size, SLURM_PROCID=rank, SLURM_LOCALID=rank)
    callbacks = [ModelCheckpoint(folder, save_top_k=0), *filter(None, [interruption])]
    runner = trainer(
        max_epochs=2, accumulate_grad_batches=2, callbacks=callbacks, enable_checkpointing=True, default_root_dir=folder
    )
    model, data = Recorder(), module(root, batching={"max_rows": 2}, augment="specaugment", loader={"num_workers": 1})
    try:
        runner.fit(model, datamodule=data, ckpt_path=ckpt_path)
    except SystemExit:
        model.was_stopped = True
    return model


@pytest.mark.parametrize(("world_size", "signalled"), [(1, [0]), (2, [0, 1]), (2, [1])])
def test_sigterm_saves_at_a_step_boundary_and_last_resumes_exactly(root, tmp_path, world_size, signalled):
    unbroken = run_ranks(world_size, job, root, tmp_path / "unbroken", "last")
    stopped = run_ranks(world_size, job, root, tmp_path / "run", "last", SignalInsideAStep(signal.SIGTERM, signalled))
    resumed = run_ranks(world_size, job, root, tmp_path / "run", "last")
    for whole, first, second in zip(unbroken, stopped, resumed, strict=True):
        assert first.was_stopped and len(first.batches()) == 4
        assert_same_batches(first.batches() + second.batches(), whole.batches())
        assert second.weight == whole.weight


def test_slurms_signal_saves_at_a_step_boundary_and_requeues_once(root, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/requests\n')
    (tmp_path / "bin/scontrol").chmod(0o755)
    slurm = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    whole = run_ranks(2, job, root, tmp_path / "run", None, SignalInsideAStep(signal.SIGUSR1, [0, 1]), slurm)
    assert (tmp_path / "requests").read_text() == "requeue 77\n"
    assert torch.load(tmp_path / "run/hpc_ckpt_1.ckpt")["global_step"] == 2
    for ckpt_path in (None, "last"):
        for first, resumed in zip(
            whole, run_ranks(2, job, root, tmp_path / "run", ckpt_path, None, slurm), strict=True
        ):
            assert_same_batches(resumed.batches(), first.batches()[4:])
            assert resumed.weight == first.weight


@pytest.mark.long
def test_one_command_line_serves_a_requeued_job(tmp_path):
    def weights(folder, steps):
        result = command(
            "train",
            "ckpt_path=last",
            f"trainer.max_steps={steps}",
            f"trainer.default_root_dir={folder}",
            "model.width=8",
        )
        assert result.returncode == 0, result.stderr
        return torch.load(tmp_path / folder / "checkpoints/last.ckpt")["state_dict"]["project.weight"]

    halfway = weights("broken", 2)
    assert torch.equal(weights("broken", 4), unbroken := weights("unbroken", 4)) and not torch.equal(halfway, unbroken)


def test_the_programs_own_sigterm_handler_is_called_at_the_step_boundary(root):
    class SignalOnce(Callback):
        def on_before_backward(self, trainer, model, loss):
            if trainer.global_step == 1:
                signal.raise_signal(signal.SIGTERM)

    runner, steps_when_called = trainer(max_epochs=1, callbacks=[SignalOnce()]), []
    original = signal.signal(signal.SIGTERM, lambda *_: steps_when_called.append(runner.global_step))
    try:
        with pytest.raises(SystemExit):
            runner.fit(Recorder(), datamodule=module(root, batching={"max_rows": 2}))
    finally:
        signal.signal(signal.SIGTERM, original)
    assert steps_when_called == [2]


class SignalAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_before_backward(self, trainer, model, loss):
        if trainer.global_step + 1 == self.step:
            signal.raise_signal(signal.SIGTERM)


def stop_at(root, step, ckpt_path=None, plugins=None, **saving):
    """Returns the step of each checkpoint in the folder. An epoch has 4 steps."""
    callbacks = [ModelCheckpoint("saved", filename="best", **saving), SignalAt(step)]
    runner = trainer(max_epochs=9, callbacks=callbacks, enable_checkpointing=True, plugins=plugins)
    with pytest.raises(SystemExit):
        runner.fit(Recorder(), datamodule=module(root, batching={"max_rows": 8}), ckpt_path=ckpt_path)
    return {path.stem: torch.load(path)["global_step"] for path in Path("saved").iterdir()}


def test_a_run_replaces_its_own_last_checkpoint_and_not_another_runs(root):
    assert stop_at(root, 1, save_top_k=0) == {"last": 1}
    assert stop_at(root, 2, save_top_k=0) == {"last": 1, "last-v1": 2}
    assert stop_at(root, 3, "last", save_top_k=0) == {"last": 1, "last-v1": 3}
    assert stop_at(root, 6, save_top_k=0, save_last=True) == {"last": 1, "last-v1": 3, "last-v2": 6}


class InPlace(TorchCheckpointIO):
    """Writes as Lightning does when the temporary folder is on another disk."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        Path(path).parent.mkdir(exist_ok=True)
        torch.save(checkpoint, path)


class InBackground(AsyncCheckpointIO):
    def __init__(self):
        super().__init__(InPlace())


@pytest.mark.parametrize("plugin", [InPlace, InBackground])
def test_a_signal_does_not_write_through_a_link_to_the_best_checkpoint(root, plugin):
    assert stop_at(root, 4, plugins=InPlace(), save_last="link") == {"best": 4, "last": 4}
    Path("saved/last.ckpt").unlink()
    Path("saved/last.ckpt").symlink_to("best.ckpt")
    assert stop_at(root, 6, "last", plugins=plugin(), save_last="link") == {"best": 4, "last": 6}


def stuck_job(root, folder, stuck_row, workers):
    """The process that reads `stuck_row` signals its rank, and never returns."""
    preemption._SECONDS_BETWEEN_LOOKS = 0.1
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
    rank_process, build = os.getpid(), TaskBuilder.build

    def hanging(builder, order, result):
        if stuck_row in builder.corpus.texts("id", order.rows):
            # A worker runs ahead, so the trainer is given time to come to this batch.
            time.sleep(workers)
            os.kill(rank_process, signal.SIGTERM)
            time.sleep(600)
        return build(builder, order, result)

    TaskBuilder.build = hanging
    callbacks = [ModelCheckpoint(folder, save_top_k=0)]
    runner = trainer(max_epochs=2, accumulate_grad_batches=2, callbacks=callbacks, enable_checkpointing=True)
    model, data = Recorder(), module(root, val="dev", batching={"max_rows": 4}, loader={"num_workers": workers})
    with pytest.raises(SystemExit) if stuck_row else contextlib.nullcontext():
        runner.fit(model, datamodule=data, ckpt_path="last")
    return model


@pytest.mark.parametrize(
    ("world_size", "workers", "kind", "batch"),
    [
        (2, 1, "train", 2),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [(1, 0, "val", 1), (1, 1, "train", 0), (1, 1, "train", 3), (2, 0, "train", 3)]
        ),
    ],
)
def test_sigterm_saves_while_a_read_is_stuck(root, tmp_path, world_size, workers, kind, batch):
    write_split(root, "dev", varied(16))
    unbroken = run_ranks(world_size, stuck_job, root, tmp_path / "unbroken", None, 0)
    stuck_row = unbroken[-1].batches(kind)[batch].ids[0]
    stopped = run_ranks(world_size, stuck_job, root, tmp_path / "run", stuck_row, workers)
    resumed = run_ranks(world_size, stuck_job, root, tmp_path / "run", None, 0)
    for whole, first, second in zip(unbroken, stopped, resumed, strict=True):
        assert_same_batches(first.batches() + second.batches(), whole.batches())
        assert first.validations + second.validations == whole.validations
        torch.testing.assert_close(second.weight, whole.weight)
