"""Measures the speed and the memory of PredictionWriter, what a join adds to a start, and how partners fill the cap."""

from timing import REFERENCE_DATA, race, times_as_long, use_one_thread

use_one_thread()

import argparse
import itertools
import logging
import multiprocessing
import resource
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from lightning.pytorch import LightningModule, Trainer

from speech_datamodule import AudioDataModule, PredictionWriter, Source, Task, TaskDataModule, read_manifest

QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
CODES = torch.randint(1024, (8, 4000), dtype=torch.int16)
TSV = pyarrow.csv.WriteOptions(delimiter="\t", quoting_style="none", quoting_header="none")


class Idle(LightningModule):
    """Returns a score for each row, and with `rate` that many tokens a second from 8 codebooks."""

    def __init__(self, rate=0):
        super().__init__()
        self.rate = rate

    def predict_step(self, batch, batch_index):
        if isinstance(batch, dict):
            return {
                "score": torch.rand(len(batch["rows"])),
                "codes": CODES[:1, : self.rate].expand(len(batch["rows"]), -1),
            }
        outputs = {"score": torch.rand(len(batch))}
        if self.rate:
            outputs["codes"] = [CODES[:, : length * self.rate // 16000] for length in batch.input_lengths.tolist()]
        return outputs


class Numbers(Task):
    is_guarded = False

    def load(self, row, draw):
        return row.number

    def collate(self, items):
        return {"rows": items}


def predict(model, data, path=None):
    callbacks = [PredictionWriter(path)] if path else []
    Trainer(accelerator="cpu", callbacks=callbacks, **QUIET).predict(model, data, return_predictions=False)


def speed(folder):
    table = read_manifest("train_en", root=REFERENCE_DATA / "prompts").select(["audio"])
    names = itertools.count()
    for workers, features in ((0, "waveform"), (2, "waveform"), (0, "fbank")):
        options = {"features": features, "loader": {"num_workers": workers}, "cache_dir": folder / "cache"}
        data = AudioDataModule(predict=pa.concat_tables([table] * 30), **options)

        def run(rate, suffix, data=data):
            return lambda: predict(Idle(rate), data, suffix is not None and folder / f"{next(names)}{suffix}")

        ways = {"no writer": run(0, None), "a score, to a folder": run(0, ""), "a score, to .jsonl": run(0, ".jsonl")}
        if features == "waveform":
            ways["8 by 50 tokens a second"] = run(50, "")
        seconds = race(ways, rounds=5, clock=time.perf_counter)
        print(f"\n{30 * len(table):,} rows of FLAC as {features}, with {workers} workers")
        for name, times in seconds.items():
            share = times_as_long(seconds, "no writer", name)
            print(f"  {name:<26}{30 * len(table) / statistics.median(times):>9,.0f} rows/s {share:6.0%}")


def write_manifest(folder, count):
    ids = [f"speaker{number % 997}-{number:08}" for number in range(count)]
    audio = [f"audio/{name}.flac" for name in ids]
    durations = np.random.default_rng(0).uniform(3, 10, count).round(2)
    pyarrow.csv.write_csv(pa.table({"id": ids, "audio": audio, "duration": durations}), folder / f"{count}.tsv", TSV)


def numbered(folder, **options):
    options = {"loader": {"num_workers": 0}, "batching": {"max_seconds": 2000}, "cache_dir": folder / "cache"} | options
    return TaskDataModule(Numbers(), root=folder, **options)


def peak_megabytes(folder, count, name):
    silence()
    predict(Idle(250), numbered(folder, predict=str(count)), name and folder / f"{count}-{name}")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(folder):
    print("\nPeak memory in MB, with 250 tokens a row")
    for name in (None, "codes", "lines.jsonl"):
        peaks = []
        for count in (100_000, 1_000_000):
            with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
                peaks.append(pool.apply(peak_megabytes, (folder, count, name)))
        print(f"  {name or 'no writer':<14}{peaks[0]:6.0f} for 100,000 rows, and {peaks[1]:.0f} for 1,000,000")


def joins(folder):
    """The other tables have the rows in the order in which they were predicted, which is not the manifest's."""
    if not (folder / "1000000-codes").exists():
        predict(Idle(250), numbered(folder, predict="1000000"), folder / "1000000-codes")
    scores = pq.read_table(folder / "1000000-codes", columns=["id", "score"])
    pq.write_table(scores, folder / "scores.parquet")
    pyarrow.csv.write_csv(scores, folder / "scores.tsv", TSV)
    pairs = list(zip(*scores.to_pydict().values(), strict=True))
    (folder / "scores.jsonl").write_text("".join(f'{{"id": "{name}", "score": {score}}}\n' for name, score in pairs))
    (folder / "utt2score").write_text("".join(f"{name} {score}\n" for name, score in pairs))

    def start(join, cache):
        began = time.perf_counter()
        numbered(folder, train=Source("1000000", join=join), cache_dir=cache).prepare_data()
        return time.perf_counter() - began

    print("\nSeconds that a join adds to a start on a million rows, at first and later")
    for join in ("1000000-codes", "scores.parquet", "scores.tsv", "scores.jsonl", "utt2score"):
        added = []
        for _ in range(3):
            with tempfile.TemporaryDirectory(dir=folder) as plain, tempfile.TemporaryDirectory(dir=folder) as cache:
                added.append([start(join, cache) - start(None, plain) for _ in range(2)])
        first, later = np.median(added, axis=0)
        print(f"  {join:<16}{first:6.2f}{later:6.2f}")


class Prompted(Numbers):
    def load(self, row, draw):
        return row.seconds + row.partner("prompt").seconds

    def collate(self, items):
        return sum(items)


def partners(folder):
    print("\nRows and prompts of 3 to 10 s, under a cap of 200 s")
    for count, per_speaker in ((2000, 10), (2000, 20), (2000, 100), (1_000_000, 100)):
        durations = np.random.default_rng(0).uniform(3, 10, count).round(2)
        numbers = np.arange(count)
        table = pa.table({"id": numbers, "duration": durations, "speaker": numbers // per_speaker})
        options = {
            "loader": {"num_workers": 0},
            "cache_dir": folder / "cache",
            "partners": {"prompt": {"same": "speaker"}},
        }
        shares = []
        for is_packed in (False, True):
            loader = TaskDataModule(
                Prompted(), train=table, batching={"packed": is_packed}, **options
            ).train_dataloader()
            shares.append(statistics.mean(itertools.islice(loader, 1000)) / 200)
        size = sum(array.nbytes for array in loader.dataset.source.partners["prompt"].classes) / count
        shown = f"{shares[0]:.0%} audio, or {shares[1]:.0%} packed"
        print(f"  {count:,} rows, {per_speaker} a speaker: {shown}; {size:.1f} bytes a row")


def silence():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def main():
    parts = {"speed": speed, "memory": memory, "joins": joins, "partners": partners}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    silence()
    with tempfile.TemporaryDirectory() as name:
        for count in (100_000, 1_000_000):
            write_manifest(Path(name), count)
        for part in [only] if only else parts:
            parts[part](Path(name))


if __name__ == "__main__":
    main()
