"""A run on a very large NeMo manifest: a cold start, a warm one, batches, a checkpoint, a resume and a new epoch.

python scripts/benchmark_large_run.py [--rows 100000000] [--folder DIR] [--only workers]

A hundred million rows need 70 GB of disk. Each step has a new process, and its memory is counted from that one's start.
Private memory is what no other rank shares and the system cannot take back. The whole peak also counts mapped files.
"""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from large_corpora import in_new_process, megabytes, speech, write_manifest, write_recordings
from lightning.pytorch import LightningModule, Trainer

from speech_datamodule.table.blocks import release

MANIFEST, STEPS = "nemo.json", 300
STAGES = ("cold", "start", "batches", "workers", "resume")
COUNTED_BATCHES = 20
RANKS = 8


class Model(LightningModule):
    """It notes when each batch came, and what it held."""

    def __init__(self):
        super().__init__()
        self.weight, self.times, self.ids = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch, batch_index):
        self.times.append(time.perf_counter())
        self.ids.append(batch.ids)
        if batch_index == STEPS - 1:
            workers = (child.pid for child in multiprocessing.active_children())
            self.held = [megabytes("Pss_Anon", process, "smaps_rollup") for process in ("self", *workers)]
        return self.weight * batch.inputs.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def corpus(folder, method="fork", workers=2):
    """With the default tokenizer, which is trained."""
    loader = {"num_workers": workers, "multiprocessing_context": method}
    return speech(folder, MANIFEST, tokenizer={"vocab_size": 40}, loader=loader, on_error="skip")


def fit(data, steps, ckpt_path=None, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(max_steps=steps, accelerator="cpu", **quiet, **options)
    trainer.fit(model := Model(), data, ckpt_path=ckpt_path)
    return trainer, model


def start(folder):
    (data := corpus(folder)).setup("fit")
    data.plan(world_size=RANKS)[0]


def hold(folder, method):
    (folder / "held.txt").write_text(" ".join(map(str, fit(corpus(folder, method), STEPS)[1].held)))


def batch_rate(folder):
    times = fit(corpus(folder), STEPS)[1].times
    (folder / "rate.txt").write_text(str((STEPS - 1) / (times[-1] - times[0])))


def compare_rates(large, small):
    """A start reads only the table's first 4 GiB, so the rest of a larger one comes from the disk."""
    forget_pages(large)
    rates = []
    for folder in (small, large):
        in_new_process(partial(batch_rate, folder))
        rates.append(float((folder / "rate.txt").read_text()))
    print(f"{rates[1]:.0f} batches a second, which is {rates[1] / rates[0]:.0%} of the {rates[0]:.0f} for 10,000 rows")


def forget_pages(folder):
    """Takes the tables out of the page cache, apart from the pages that a process has in use."""
    for path in (folder / "cache").glob("*.table"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split("\nread_bytes:")[1].split()[0])


def count_reads(folder):
    """With no page of the table in memory, and the audio all there."""
    data = corpus(folder, workers=0)
    batches = iter(data.train_dataloader())
    next(batches)
    for path in (folder / "audio").iterdir():
        path.read_bytes()
    no_advice = mock.patch("speech_datamodule.table.random_reads.advise")
    for title, setting in (("with", contextlib.nullcontext()), ("without", no_advice)):
        for column in data._pipeline.reader.training_corpus().tables[0].columns.values():
            release(column)
        forget_pages(folder)
        before = bytes_read()
        with setting:
            list(itertools.islice(batches, COUNTED_BATCHES))
        read = (bytes_read() - before) / COUNTED_BATCHES / 1e6
        print(f"With a cold page cache, a batch reads {read:.2f} MB {title} the advice to read at random.", flush=True)


def save(folder):
    trainer, _ = fit(corpus(folder), STEPS)
    began = time.perf_counter()
    trainer.save_checkpoint(path := folder / "saved.ckpt")
    print(f"  saving took {time.perf_counter() - began:.1f} s, for {path.stat().st_size / 1e6:.1f} MB")


def resume(folder):
    began = time.perf_counter()
    _, model = fit(data := corpus(folder), STEPS + 2, folder / "saved.ckpt")
    print(f"  the first batch came after {model.times[0] - began:.1f} s")
    assert model.ids[0] == data.batch_at(0, STEPS).ids


def end_epoch(folder):
    times = fit(corpus(folder), 2 * STEPS, limit_train_batches=STEPS)[1].times
    pause, after = times[STEPS] - times[STEPS - 1], times[-1] - times[STEPS]
    print(f"  {pause:.1f} s between epochs; the next {STEPS} batches took {after:.1f} s")


def measured(title, work, rows):
    private = multiprocessing.Value("d")

    def watch(before):
        while True:
            private.value = max(private.value, megabytes("RssAnon") - before)
            time.sleep(0.005)

    def watched():
        threading.Thread(target=watch, args=[megabytes("RssAnon")], daemon=True).start()
        work()

    seconds, _, peak = in_new_process(watched)
    memory = f"{private.value:,.0f} MB of private memory, and {peak:,.0f} MB in all"
    print(f"{title}: {seconds:.1f} s, with a peak of {memory}, or {peak * 1e6 / rows:.0f} bytes a row", flush=True)


def delete(folder, *kinds):
    for kind in kinds:
        for path in (folder / "cache").glob(f"{kind}-*"):
            path.unlink()


def compare_starts(folder, rows):
    delete(folder, "plan", "epoch")
    measured("A start that makes the plan", partial(start, folder), rows)
    delete(folder, "epoch")
    measured("A start that shuffles its epoch", partial(start, folder), rows)
    measured("A warm start", partial(start, folder), rows)
    for pattern in ("*", "*.arrays"):
        size = sum(path.stat().st_size for path in (folder / "cache").glob(pattern))
        print(f"cache/{pattern} is {size / 1e9:.1f} GB.")


def compare_held(large, small, rows):
    """Anonymous memory in training, beyond that for 10,000 rows. Pages that processes share are divided among them."""
    for method in ("fork", "spawn", "forkserver"):
        held = []
        for folder in (large, small):
            in_new_process(partial(hold, folder, method))
            held.append([float(value) for value in (folder / "held.txt").read_text().split()])
        more = (sum(held[0]) - sum(held[1])) * 1e6 / rows
        sizes = [[round(value) for value in one] for one in held]
        print(f"{method}: the rank and its workers hold {sizes[0]} MB, against {sizes[1]}: {more:.1f} bytes a row more")


def written(folder, rows):
    if not (folder / MANIFEST).exists():
        write_recordings(folder)
        in_new_process(partial(write_manifest, folder / MANIFEST, rows))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--folder", type=Path, help="keeps the corpus for another run")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in ("speech_datamodule", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        folder = written(given.folder or Path(temporary, "large"), given.rows)
        small = written(Path(temporary, "small"), 10_000)
        if "cold" in given.only:
            shutil.rmtree(folder / "cache", ignore_errors=True)
            measured("A cold start", partial(start, folder), given.rows)
        if "start" in given.only:
            compare_starts(folder, given.rows)
        if "batches" in given.only:
            compare_rates(folder, small)
            in_new_process(partial(count_reads, folder))
        if "workers" in given.only:
            in_new_process(partial(start, small))
            compare_held(folder, small, given.rows)
        if "resume" in given.only:
            for title, work in (("Training and saving", save), ("Resuming", resume), ("Two short epochs", end_epoch)):
                measured(title, partial(work, folder), given.rows)


if __name__ == "__main__":
    main()
