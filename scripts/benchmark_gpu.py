"""Training on a GPU through a real Trainer, with speed, reverb, noise and SpecAugment with time warping.

It gives the audio that one worker makes in a CPU second, the share of a step spent waiting for data, the throughput
against batches that are on the GPU already, and whether copies are pinned and overlap the model. Each case has its
own process and time limit. One that passes its limit prints where it was, and the others still run.

python scripts/benchmark_gpu.py [--clips 200] [--steps 100] [--workers 2] [--timeout 120]
python scripts/benchmark_gpu.py --only-workers    # needs no GPU
python scripts/benchmark_gpu.py --tiny            # on the CPU, to see that it works
"""

from timing import REFERENCE_DATA, use_one_thread

use_one_thread()

import argparse
import contextlib
import faulthandler
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from long_clips import make_long_clips
from torch import nn

from speech_datamodule import DataMonitor, Noise, Reverb, SpecAugment, SpeechToTextDataModule, Speed

JOINED_FRAMES, HEADS, READY_BATCHES, PROFILED_STEPS = 4, 12, 20, 10
TINY = {"device": "cpu", "clips": 6, "steps": 6, "layers": 1, "width": 24, "max_seconds": 40}


class Encoder(LightningModule):
    """A Transformer whose step never makes the CPU wait for the GPU. Its layers share weights, to start quickly."""

    def __init__(self, layers, width):
        super().__init__()
        self.layers = layers
        self.layer = nn.TransformerEncoderLayer(width, HEADS, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.project = nn.Linear(80 * JOINED_FRAMES, width)

    def training_step(self, batch, batch_index):
        hidden = self.project(batch.inputs.reshape(len(batch), -1, 80 * JOINED_FRAMES))
        for _ in range(self.layers):
            hidden = self.layer(hidden)
        return hidden.float().square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=self.device.type == "cuda")


class Stopwatch(Callback):
    """Seconds of audio a second over the second half of the steps; with a `profile`, the GPU's events too."""

    def __init__(self, profile=None):
        self.profile = profile
        self.lengths = []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_index):
        self.lengths.append(batch.input_lengths)
        if trainer.global_step == trainer.max_steps // 2:
            if pl_module.on_gpu:
                torch.cuda.synchronize()
            if self.profile:
                self.profile.start()
            self.lengths = []
            self.start = time.perf_counter()
        elif trainer.global_step == trainer.max_steps:
            frames = torch.cat(self.lengths).sum().item()
            self.speed = frames / 100 / (time.perf_counter() - self.start)
            if self.profile:
                self.profile.stop()


def module(given, workers, on_device, split="flac"):
    return SpeechToTextDataModule(
        root=given.folder,
        train=split,
        augment=[Speed(), Reverb(), Noise(), SpecAugment(time_warp=80)],
        mixing={"epoch_hours": 2 * given.steps * given.max_seconds / 3600},
        batching={"max_seconds": given.max_seconds, "pad_to_multiple": 8 * JOINED_FRAMES},
        features_on_device=on_device,
        tokenizer={"model_type": "char"},
        loader={"num_workers": workers},
        cache_dir=given.folder / "cache",
    )


def fit(given, precision, steps, *callbacks, **data):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(
        accelerator=given.device, devices=1, precision=precision, max_steps=steps, callbacks=list(callbacks), **quiet
    )
    trainer.fit(Encoder(given.layers, given.width), **data)
    return trainer.callback_metrics


def worker_speed(given, split, on_device):
    batches = iter(module(given, 0, on_device, split).train_dataloader())
    next(batches)
    start = time.process_time()
    frames = sum(int(batch.input_lengths.sum()) for batch in itertools.islice(batches, 5))
    return frames / 100 / (time.process_time() - start)


def ceiling(given, precision):
    loader = module(given, 0, True).train_dataloader()
    ready = [batch.to(given.device) for batch in itertools.islice(loader, READY_BATCHES)]
    watch = Stopwatch()
    fit(given, precision, given.steps, watch, train_dataloaders=itertools.cycle(ready))
    return watch.speed


def training(given, precision, workers, on_device):
    watch = Stopwatch()
    monitor = DataMonitor(every_n_batches=given.steps // 2)
    metrics = fit(given, precision, given.steps, watch, monitor, datamodule=module(given, workers, on_device))
    return watch.speed, float(metrics["data/wait_share"])


def copies(given, precision, on_device):
    """The shares of the time of copies to the GPU that come from pinned memory, and that run beside a kernel."""
    profile = torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, given.device.upper())])
    steps = min(2 * PROFILED_STEPS, given.steps)
    fit(given, precision, steps, Stopwatch(profile), datamodule=module(given, max(given.workers), on_device))
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [event.time_range for event in events if not event.name.startswith(("Memcpy", "Memset"))]
    to_device = [event for event in events if "HtoD" in event.name]
    total = sum(copy.time_range.elapsed_us() for copy in to_device)
    if not total:
        return "no copy to a GPU was seen"
    pinned = sum(copy.time_range.elapsed_us() for copy in to_device if "Pinned" in copy.name)
    beside = sum(
        max(0, min(copy.time_range.end, kernel.end) - max(copy.time_range.start, kernel.start))
        for copy in to_device
        for kernel in kernels
    )
    return f"copies are {pinned / total:.0%} pinned, and {beside / total:.0%} beside a kernel"


def device_name(given):
    return torch.cuda.get_device_name() if given.device == "cuda" else "The CPU, whose figures say nothing of a GPU"


def run_case(answer, function, given, arguments):
    # A process group of its own, so that its workers can be ended with it.
    os.setpgrp()
    faulthandler.register(signal.SIGALRM)
    # The workers start as they would in a user's program.
    multiprocessing.set_start_method(None, force=True)
    warnings.simplefilter("ignore")
    for name in ("speech_datamodule", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # cuDNN compiles its attention anew for each shape of batch.
    torch.backends.cuda.enable_cudnn_sdp(False)
    answer.send(function(given, *arguments))


class Cases:
    """Runs each case in a new process, so that none inherits the threads or the CUDA state of another."""

    def __init__(self, given):
        self.given = given
        self.failures = 0

    def run(self, function, *arguments):
        """Returns the function's result, or None if it failed or passed the time limit."""
        context = multiprocessing.get_context("spawn")
        answers, answer = context.Pipe(duplex=False)
        process = context.Process(target=run_case, args=(answer, function, self.given, arguments))
        process.start()
        answer.close()
        try:
            if answers.poll(self.given.timeout):
                return answers.recv()
            problem = f"passed its limit of {self.given.timeout:g} s"
            # It prints its threads' stacks.
            os.kill(process.pid, signal.SIGALRM)
        except EOFError:
            problem = "failed"
        finally:
            process.join(1)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        print(f"  {function.__name__}{arguments} {problem}")
        self.failures += 1
        return None


def report_workers(cases):
    print("One worker, in seconds of audio for each CPU second")
    for split, on_device in itertools.product(("flac", "wav"), (False, True)):
        speed = cases.run(worker_speed, split, on_device)
        if speed:
            print(f"  {split}, features_on_device={on_device}: {speed:,.0f}")


def report_training(cases, precision):
    print(precision)
    most = cases.run(ceiling, precision)
    if most:
        print(f"  With batches that are on the device already: {most:,.0f} s of audio a second")
    for workers, on_device in itertools.product(cases.given.workers, (False, True)):
        result = cases.run(training, precision, workers, on_device)
        if result:
            speed, wait = result
            share = f", {speed / most:.0%} of that" if most else ""
            print(f"  {workers} workers, features_on_device={on_device}: wait {wait:.1%}; {speed:,.0f} a second{share}")
    for on_device in (False, True):
        found = cases.run(copies, precision, on_device)
        if found:
            print(f"  features_on_device={on_device}: {found}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--clips", type=int, default=200)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--workers", type=int, nargs="+", default=[2])
    parser.add_argument("--precisions", nargs="+", default=["bf16-mixed", "bf16-true"])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--max-seconds", type=float, default=800, help="the audio in a batch")
    parser.add_argument("--timeout", type=float, default=120, help="the limit on each case, in seconds")
    parser.add_argument("--only-workers", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    if parser.parse_args().tiny:
        parser.set_defaults(**TINY)
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    cases = Cases(given)
    with tempfile.TemporaryDirectory() as temporary:
        given.folder = Path(temporary)
        make_long_clips(REFERENCE_DATA / "prompts/train_en.tsv", given.folder, given.clips)
        report_workers(cases)
        name = None if given.only_workers else cases.run(device_name)
        if name:
            print(name)
            for precision in given.precisions:
                report_training(cases, precision)
    sys.exit(1 if cases.failures else 0)


if __name__ == "__main__":
    main()
