"""Nothing of ours makes an ordinary training step wait for the device."""

import os
import signal
import time

import pytest
import torch
from lightning.pytorch import Callback

from speech_datamodule import DataError, DataMonitor, SpecAugment
from speech_datamodule.lightning import monitor
from speech_datamodule.loader.batch_loader import BatchLoader
from speech_datamodule.workers.ranks import job_store
from tests.lightning.test_casting import Keeping, made, tensors_in
from tests.support.corpora import module, varied, write_split
from tests.support.devices import Literals, Operations, meta_trainer
from tests.support.jobs import Recorder, run_ranks, trainer
from tests.tasks.test_batches import needs_gpu

AUGMENT = ["speed", "reverb", "noise", SpecAugment(time_warp=5)]
CASES = [
    ("ours", {}),
    ("ours", {"features_on_device": True, "transforms": ["deltas"], "seed_model": True}),
    ("dict", {"features_on_device": True, "features": "whisper"}),
    ("frozen", {"features_on_device": True, "normalize": "global"}),
]


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(12))
    return tmp_path / "corpus"


class Between(Callback):
    """Calls `start` after the first step, which fills caches, and `stop` after the fifth."""

    def __init__(self, start, stop):
        self.actions = {0: start, 4: stop}

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self.actions.get(index, lambda: None)()


def watching(operations):
    return Between(operations.__enter__, lambda: operations.__exit__(None, None, None))


@pytest.mark.parametrize(("shape", "options"), CASES, ids=range(len(CASES)))
def test_a_step_reads_nothing_back_and_copies_only_the_loaders_tensors(root, monkeypatch, shape, options):
    served, original = [], BatchLoader.served
    monkeypatch.setattr(BatchLoader, "served", lambda self: (served.append(one.batch) or one for one in original(self)))
    operations, literals, marks, counts = Operations(), Literals(), [], []

    def mark():
        marks.append(len(operations.copies))
        counts.append(literals.count)

    callbacks = [DataMonitor(every_n_batches=2), Between(mark, mark)]
    data = made(root, shape, augment=AUGMENT, batching={"max_rows": 2}, **options)
    with operations, literals:
        meta_trainer(max_epochs=1, precision="bf16-true", callbacks=callbacks).fit(Keeping().to("meta"), data)
    copies = operations.copies[slice(*marks)]
    assert not any(blocks for _, blocks in copies) and counts[0] == counts[1]
    # These are the tensors that the loader pins.
    assert sorted(source.data_ptr() for source, _ in copies) == sorted(
        map(torch.Tensor.data_ptr, tensors_in(served[1:5]))
    )


def test_the_monitor_reports_only_what_the_device_has_finished(root, monkeypatch):
    model, reported = Recorder(), {}

    class Lagging(monitor._Moment):
        """The device is two steps behind."""

        def __init__(self, device):
            super().__init__(device)
            self.step = model.global_step

        @property
        def has_passed(self):
            return model.global_step >= self.step + 2

        def __sub__(self, earlier):
            assert self.has_passed or model.global_step == 12
            return super().__sub__(earlier)

    class Reports(Callback):
        def on_train_batch_end(self, trainer, *_):
            reported.setdefault(float(trainer.callback_metrics.get("data/hours/train", 0)), trainer.global_step)

    monkeypatch.setattr(monitor, "_Moment", Lagging)
    runner = trainer(max_epochs=1, callbacks=[DataMonitor(every_n_batches=4), Reports()])
    runner.fit(model, datamodule=module(root, batching={"max_rows": 1}))
    hours = [int(batch.input_lengths) / 360_000 for batch in model.batches()]
    assert list(reported.values()) == [1, 6, 10]
    assert list(reported) == pytest.approx([0, sum(hours[:4]), sum(hours[:8])])
    assert runner.callback_metrics["data/hours/train"] == pytest.approx(sum(hours))


def operations_of_a_rank(root):
    operations, keys = Operations(), []

    def count_keys():
        torch.distributed.barrier()
        keys.append(job_store().num_keys())
        torch.distributed.barrier()

    data = module(root, batching={"max_rows": 1})
    trainer(max_epochs=1, callbacks=[watching(operations), DataMonitor(every_n_batches=2)]).fit(Keeping(), data)
    trainer(max_epochs=1, callbacks=[Between(count_keys, count_keys)]).fit(Keeping(), data)
    return operations.names, keys


def test_ranks_make_no_collective_call_between_steps_and_leave_nothing_in_the_store(root):
    for names, (keys_before, keys_after) in run_ranks(2, operations_of_a_rank, root):
        assert names and [name for name in names if name.startswith("c10d")] == []
        assert keys_before == keys_after


def failing_rank(root):
    class Failing(Keeping):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 1 and self.global_rank == 1:
                # The first rank is waiting for this one by then, and a signal must not end that wait.
                time.sleep(0.2)
                os.kill(pids[0], signal.SIGTERM)
                time.sleep(0.1)
                raise KeyError("lost")

        def on_train_start(self):
            torch.distributed.all_gather_object(pids, os.getpid())

    pids = [0, 0]
    trainer(max_epochs=1).fit(Failing(), module(root, batching={"max_rows": 1}))


def test_a_rank_that_fails_does_not_leave_the_others_waiting(root):
    first, second = run_ranks(2, failing_rank, root, may_fail=True)
    assert isinstance(second, KeyError) and isinstance(first, DataError)
    assert "another rank failed with KeyError: 'lost'" in str(first)


@needs_gpu
@pytest.mark.parametrize(("shape", "options"), CASES, ids=range(len(CASES)))
def test_cuda_sees_no_synchronising_call(root, shape, options):
    strict = Between(lambda: torch.cuda.set_sync_debug_mode("error"), lambda: torch.cuda.set_sync_debug_mode("default"))
    runner = trainer(
        accelerator="gpu", max_epochs=1, precision="bf16-true", callbacks=[DataMonitor(every_n_batches=2), strict]
    )
    try:
        runner.fit(Keeping(), made(root, shape, augment=AUGMENT, batching={"max_rows": 2}, **options))
    finally:
        torch.cuda.set_sync_debug_mode("default")
