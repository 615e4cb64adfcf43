"""Training a tokenizer on a sample against the whole text, and counting tokens on one core against all.

python scripts/benchmark_tokenizer.py [--rows 1000000] [--vocab-sizes 1000] [--languages en] [--only counting]

grown_text.py says how the text is made. Run it on an idle machine: counting is timed by the wall clock.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from grown_text import rows_of, write_manifest
from timing import times_as_long

from speech_datamodule import Loader, Manifest, Tokenizer, TokenizerOptions
from speech_datamodule.formats.reading import read_speech_manifest
from speech_datamodule.plan.filtering import ctc_steps_needed
from speech_datamodule.text.cached_training import trained_model
from speech_datamodule.text.sentences import Texts
from speech_datamodule.text.targets import Targets
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.parallel import usable_cores

HELD_OUT_ROWS = 10_000


def table_in(folder):
    return read_speech_manifest(Cache(folder / "cache"), "train", folder / "train.tsv", Manifest(), False, None)


def parse(folder):
    table_in(folder)


def cpu_seconds():
    """With those of the workers that have ended."""
    return sum(os.times()[:4])


def in_spawned_process(work, *arguments):
    """A forked one would count this process's memory in its peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def train(folder, options):
    """The model, the CPU seconds, and the whole process's peak gigabytes."""
    texts, start = Texts.of_table(table_in(folder)), cpu_seconds()
    model = trained_model([texts], options, 1.0, Cache(folder / "cache"))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return model, cpu_seconds() - start, peak


def compare_training(folder, vocab_size, alpha, languages):
    figures = {}
    for name, samples in {"whole": False, "sample": True}.items():
        options = TokenizerOptions(vocab_size=vocab_size, alpha=alpha, sample_large_corpus=samples)
        model, seconds, peak = in_spawned_process(train, folder, options)
        coverages = (Tokenizer(model).coverage(rows_of(language, HELD_OUT_ROWS, seed=0)) for language in languages)
        figures[name] = np.array([seconds, peak, *(coverage.tokens_per_word for coverage in coverages)])
    print(f"\nTraining {vocab_size:,} pieces\n  {'':<22}{'whole':>10}{'sample':>10}{'ratio':>10}")
    titles = ["CPU seconds", "peak GB", *(f"tokens per word, {language}" for language in languages)]
    for title, whole, sample in zip(titles, *figures.values(), strict=True):
        print(f"  {title:<22}{whole:10.3f}{sample:10.3f}{sample / whole:10.3f}", flush=True)


def count_row_by_row(table, targets, cache):
    counts = np.empty((len(table), 2), np.int32)
    for index, text in enumerate(table.values("text")):
        ids = targets.encode(text, None)
        counts[index] = len(ids), ctc_steps_needed(ids)
    return counts


def compare_counting(folder, rounds):
    # It imports torch, whose memory would count towards the peak of training.
    from speech_datamodule.pipeline.counting import counted
    from speech_datamodule.tasks.speech_to_text.token_counts import count_tokens

    def count(workers, table, targets, cache):
        counter = functools.partial(count_tokens, targets, None)
        return counted(table, counter, Loader(num_workers=workers), cache, "counts", width=2)

    model = in_spawned_process(train, folder, TokenizerOptions())[0]
    table, targets = table_in(folder), Targets(Tokenizer(model), "ctc", "none")
    contenders = {
        "row by row": count_row_by_row,
        "one core": functools.partial(count, 0),
        f"{usable_cores()} cores": functools.partial(count, None),
        "cached": functools.partial(count, None),
    }
    wall, cpu, expected = {name: [] for name in contenders}, {name: [] for name in contenders}, None
    for _ in range(rounds):
        for name, work in contenders.items():
            if name != "cached":
                cache = Cache(Path(tempfile.mkdtemp(dir=folder)))
            start, cpu_start = time.perf_counter(), cpu_seconds()
            counts = work(table, targets, cache)
            wall[name].append(time.perf_counter() - start)
            cpu[name].append(cpu_seconds() - cpu_start)
            expected = counts if expected is None else expected
            assert np.array_equal(counts, expected), name
    print(f"\nCounting tokens\n  {'':<22}{'CPU s':>10}{'wall s':>10}   times as fast as row by row")
    for name in contenders:
        seconds = f"{statistics.median(cpu[name]):10.2f}{statistics.median(wall[name]):10.2f}"
        print(f"  {name:<22}{seconds}{times_as_long(wall, 'row by row', name):10.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--vocab-sizes", type=int, nargs="+", default=[1000])
    parser.add_argument("--languages", nargs="+", default=["en"], choices=["en", "fr", "es", "it", "ru"])
    parser.add_argument("--alpha", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=3, help="of counting")
    parser.add_argument("--only", choices=["training", "counting"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_manifest(folder / "train.tsv", arguments.rows, arguments.languages)
        # Parsing has a peak of its own, which is not the tokenizer's.
        in_spawned_process(parse, folder)
        for vocab_size in arguments.vocab_sizes if arguments.only != "counting" else ():
            compare_training(folder, vocab_size, arguments.alpha, arguments.languages)
        if arguments.only != "training":
            compare_counting(folder, arguments.rounds)


if __name__ == "__main__":
    main()
