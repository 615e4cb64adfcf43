import os
import signal

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.corpora import assert_same_batches, module, varied, write_split
from tests.jobs import Recorder, command, run_ranks, trainer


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
