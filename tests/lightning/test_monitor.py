import csv
import time

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from speech_datamodule import DataMonitor
from tests.support.corpora import module, write_split
from tests.support.jobs import Recorder, trainer
from tests.support.resuming import SaveAt
from tests.tasks.test_batches import needs_gpu


@pytest.mark.parametrize("slow_part", ["loader", "model"])
def test_the_monitor_logs_its_figures_and_names_a_slow_loader_once(tmp_path, monkeypatch, caplog, slow_part):
    write_split(root := tmp_path / "corpus", "a", [0.36] * 11)
    write_split(root, "b", [0.18, 0.36])
    (root / "a_0.wav").unlink()
    # The clock moves only when the slow part runs, so nothing here depends on the machine's speed.
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def tick(seconds, result=None):
        clock[0] += seconds
        return result

    model = Recorder()
    model.on_before_backward = lambda loss: tick(0.1 if slow_part == "loader" else 100)
    data = module(root, train="a,b", on_error="skip", batching={"max_rows": 4}, augment=lambda values: tick(1, values))
    runner = trainer(max_epochs=2, callbacks=[DataMonitor(every_n_batches=4)])
    runner.fit(model, datamodule=data)
    figures, last = {name: float(value) for name, value in runner.callback_metrics.items()}, model.batches(of=1)
    assert (figures["data/hours/a"], figures["data/hours/b"], figures["data/skipped"]) == pytest.approx(
        (0.002, 0.0003, 2)
    )
    assert figures["data/padding"] == pytest.approx(
        1 - 414 / sum(batch.inputs[..., 0].numel() for batch in last), abs=1e-6
    )
    waited, worked = sum(map(len, last)), 4 * (0.1 if slow_part == "loader" else 100)
    assert figures["data/wait_share"] == pytest.approx(waited / (waited + worked))
    assert figures["data/audio_seconds_per_second"] == pytest.approx(4.14 / (waited + worked))
    assert caplog.text.count("data.loader.num_workers") == (slow_part == "loader")


def test_the_monitor_does_not_blame_the_loader_for_a_slow_callback(tmp_path, monkeypatch, caplog):
    write_split(root := tmp_path / "corpus", "train", [0.2] * 4)
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def save_slowly(*_, **__):
        clock[0] += 10

    runner = trainer(
        max_epochs=1, callbacks=[DataMonitor(every_n_batches=4), LambdaCallback(on_train_batch_end=save_slowly)]
    )
    runner.fit(Recorder(), datamodule=module(root, batching={"max_rows": 1}))
    assert runner.callback_metrics["data/wait_share"] == 0 and "waiting" not in caplog.text


def test_figures_reach_the_logger_whatever_its_interval_and_hours_survive_a_resume(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.36] * 8)
    first = trainer(max_steps=3, callbacks=[DataMonitor(), SaveAt(tmp_path)])
    first.fit(Recorder(), datamodule=module(root, batching={"max_rows": 1}))
    runner = trainer(max_steps=11, callbacks=[DataMonitor()], logger=CSVLogger(tmp_path))
    runner.fit(
        Recorder(), datamodule=module(root, batching={"max_rows": 1}), ckpt_path=tmp_path / "3-on_train_batch_end.ckpt"
    )
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        logged = {int(row["step"]): float(row["data/hours/train"]) for row in csv.DictReader(file)}
    assert logged == pytest.approx({8: 0.0008, 11: 0.0011})


def test_a_bare_loader_is_watched_too(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.18, 0.36])
    (runner := trainer(max_epochs=1, callbacks=[DataMonitor()])).fit(Recorder(), module(root).train_dataloader())
    assert runner.callback_metrics["data/padding"] == 0.25


@needs_gpu
def test_the_figures_on_a_gpu(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.36] * 8)
    runner = trainer(max_epochs=2, accelerator="gpu", callbacks=[DataMonitor(every_n_batches=3)])
    runner.fit(Recorder(), datamodule=module(root, batching={"max_rows": 1}, loader={"num_workers": 1}))
    figures = {name: float(value) for name, value in runner.callback_metrics.items()}
    assert 0 < figures["data/wait_share"] < 1 and figures["data/hours/train"] == pytest.approx(0.0016)


def test_it_says_that_it_cannot_measure_another_loader(tmp_path, caplog):
    write_split(root := tmp_path / "corpus", "train", [0.2] * 2)
    runner = trainer(max_epochs=1, callbacks=[DataMonitor(every_n_batches=1)])
    runner.fit(Recorder(), iter(list(module(root).train_dataloader())))
    assert runner.global_step == 1 and not runner.callback_metrics and "DataMonitor logs nothing" in caplog.text
