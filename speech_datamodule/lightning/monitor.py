"""A callback that tells whether the model is waiting for its data."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from speech_datamodule.lightning.internals import settled_metrics
from speech_datamodule.loader.batch_loader import BatchLoader
from speech_datamodule.loader.run import Run
from speech_datamodule.util.reporting import log
from speech_datamodule.workers.batch import Usage

# Fewer steps than this say more about starting the workers than about their speed.
_LEAST_STEPS_TO_WARN = 10


class _Moment:
    """A point in time. On a GPU, it is when the device's queue reaches this point.

    A late batch costs nothing while the GPU still has work queued.
    """

    def __init__(self, device: torch.device) -> None:
        self._seconds, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    @property
    def has_passed(self) -> bool:
        return self._event is None or self._event.query()

    def __sub__(self, earlier: "_Moment") -> float:
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


class _Step(NamedTuple):
    usage: Usage
    audio: Sequence[tuple[int, float]]
    fetch_seconds: float
    previous_end: _Moment
    start: _Moment
    end: _Moment


class DataMonitor(Callback):
    """A Lightning callback that logs whether the model is waiting for its data.

    It logs the first rank's figures under `data/`, every so many batches and at the end of each epoch. `wait_share` is
    the share of time spent fetching a batch while the device had nothing to do; on a GPU, a fetch that ends before the
    queued work does is free. `audio_seconds_per_second` is the throughput, and `padding` is the share of the batches
    that is padding. `hours/<source>` is the audio that the rank has had from each source so far, and `skipped` is the
    number of training rows skipped so far.

    For your own task, it counts the audio that `load` read, in any column. It logs nothing if the training loader is
    wrapped or combined with others.

    Args:
        every_n_batches: The number of batches between two reports.
        most_wait: If `wait_share` exceeds this, the rank warns once, and names the setting to change.

    Example:
        trainer = Trainer(max_steps=2, callbacks=[DataMonitor(every_n_batches=100, most_wait=0.1)])
    """

    def __init__(self, *, every_n_batches: int = 50, most_wait: float = 0.2) -> None:
        self._every, self._most_wait = every_n_batches, most_wait
        self._hours: dict[str, float] = {}
        self._has_warned = False
        self._run: Run | None = None
        self._steps: list[_Step] = []
        self._start: _Moment | None = None
        self._previous_end: _Moment | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"hours": self._hours_so_far()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._hours = dict(state_dict["hours"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = trainer.train_dataloader
        self._run = loader.rank_sampler.run if isinstance(loader, BatchLoader) else None
        self._steps, self._start, self._previous_end = [], None, None
        if self._run is None:
            log.warning("DataMonitor logs nothing, since the training loader is not one of speech_datamodule's.")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart_clock(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart_clock(pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._start = _Moment(pl_module.device)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loader = trainer.train_dataloader
        if self._start is None or not isinstance(loader, BatchLoader) or loader.usage is None:
            return
        end = _Moment(pl_module.device)
        moments = self._previous_end or self._start, self._start, end
        self._steps.append(_Step(loader.usage, loader.audio_read, loader.fetch_seconds, *moments))
        self._previous_end = end
        # The device may be a few steps behind. The report is put off until it has caught up, so that no step waits.
        if len(self._steps) >= self._every and self._steps[self._every - 1].end.has_passed:
            later = self._steps[self._every :]
            del self._steps[self._every :]
            self._report(trainer)
            self._steps = later
            self._restart_clock(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run = self._start = self._previous_end = None

    def _restart_clock(self, pl_module: LightningModule) -> None:
        """Starts timing again. The wait for the very first batch is not counted, since the workers are starting."""
        self._previous_end = self._previous_end and _Moment(pl_module.device)

    def _report(self, trainer: Trainer) -> None:
        if self._run is None or not self._steps:
            return
        figures = {f"data/{name}": float(value) for name, value in self._figures(self._run).items()}
        # `self.log` would reach the loggers only on the steps that log_every_n_steps picks.
        settled_metrics(trainer).update({name: torch.tensor(value) for name, value in figures.items()})
        for logger in trainer.loggers:
            logger.log_metrics(figures, step=trainer.global_step)
        if figures["data/wait_share"] > self._most_wait and len(self._steps) >= min(self._every, _LEAST_STEPS_TO_WARN):
            self._warn_once(trainer, self._run, figures["data/wait_share"])
        self._hours, self._steps = self._hours_so_far(), []

    def _figures(self, run: Run) -> dict[str, float]:
        usages = [step.usage for step in self._steps]
        served = sum(sum(usage.lengths) for usage in usages)
        padded = sum(len(usage.lengths) * usage.padded_length for usage in usages)
        # The gap between steps also includes other callbacks' work, such as saving a checkpoint.
        waited = sum(min(step.start - step.previous_end, step.fetch_seconds) for step in self._steps)
        elapsed = max(sum(step.end - step.previous_end for step in self._steps), 1e-9)
        figures = {
            "wait_share": waited / elapsed,
            "padding": 1 - served / padded if padded else 0.0,
            "skipped": run.ledger.totals()["training"],
        }
        if audio := self._audio():
            figures["audio_seconds_per_second"] = sum(seconds for _, seconds in audio) / elapsed
        return figures | {f"hours/{name}": hours for name, hours in self._hours_so_far().items()}

    def _audio(self) -> list[tuple[int, float]]:
        """Returns the number and the seconds of each row with audio since the last report."""
        audio: list[tuple[int, float]] = []
        for step in self._steps:
            rows, lengths, _, step_seconds = step.usage
            if step_seconds:
                audio += [(row, length * step_seconds) for row, length in zip(rows, lengths, strict=True)]
            else:
                audio += step.audio
        return audio

    def _hours_so_far(self) -> dict[str, float]:
        hours = dict(self._hours)
        audio = self._audio()
        if self._run and audio:
            rows = np.array([int(row) for row, _ in audio])
            seconds = np.array([float(seconds) for _, seconds in audio])
            corpus = self._run.pipeline.reader.training_corpus()
            for number, places, _ in corpus.by_table(rows):
                name = corpus.tables[number].name
                hours[name] = hours.get(name, 0.0) + float(seconds[places].sum()) / 3600
        return hours

    def _warn_once(self, trainer: Trainer, run: Run, share: float) -> None:
        if self._has_warned:
            return
        self._has_warned, pipeline = True, run.pipeline
        remedy = f"Raise data.loader.num_workers (now {getattr(trainer.train_dataloader, 'num_workers', 0)})."
        if pipeline.reader.concurrent_reads(pipeline.reader.training_corpus()) > 1:
            remedy += " For remote data, also raise data.remote.concurrency or set data.remote.cache_gigabytes."
        elif pipeline.config.values().get("features_on_device") is False:
            remedy += " With no cores to spare, set data.features_on_device=true or pack the corpus as features."
        log.warning("Rank %d spent %.0f%% of its time waiting for data. %s", trainer.global_rank, 100 * share, remedy)
