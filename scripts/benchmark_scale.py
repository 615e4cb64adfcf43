"""From nothing to the first planned batch against Arrow's bare read, and the memory of each further process.

python scripts/benchmark_scale.py [--rows 1000000] [--rounds 5]
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
import soundfile
from timing import times_as_long

from speech_datamodule import KaldiChunkDataModule, Source, SpeechToTextDataModule

TEXT = "and so the little fox went down to the river where the old mill stood among the willows by the bend"


def write_corpus(folder, rows):
    frames = np.random.default_rng(0).integers(100, 1700, rows).tolist()
    # Kaldi's tables must be sorted. A TSV need not be, and then its ids are harder to prove distinct.
    shuffled = np.random.default_rng(1).permutation(rows).tolist()
    (folder / "kaldi").mkdir()
    for count in set(frames):
        soundfile.write(folder / f"{count}.wav", np.zeros(count * 160 + 240, np.int16), 16000)
    tables = {
        "train.tsv": lambda n: (
            f"utt{shuffled[n]:09d}\t{frames[n]}.wav\t{frames[n]}\t{TEXT[n % 20 :]}\tspk{n // 200}\t"
            f"{'en' if n % 9 else 'fr'}\n"
        ),
        "kaldi/feats.scp": lambda n: (
            f"utt{n:09d} corpus/fbank/raw_fbank.{n // 10_000}.ark:{n % 10_000 * 90_000 + 13}\n"
        ),
        "kaldi/utt2spk": lambda n: f"utt{n:09d} spk{n // 200}\n",
        "kaldi/utt2num_frames": lambda n: f"utt{n:09d} {frames[n]}\n",
    }
    for name, line in tables.items():
        with (folder / name).open("w") as file:
            file.write("id\taudio\tn_frames\ttgt_text\tspeaker\ttgt_lang\n" * (name == "train.tsv"))
            file.writelines(map(line, range(rows)))
    (folder / "dict.txt").write_text("".join(f"{word} 1\n" for word in set(TEXT.split())))


def speech(folder, train="train"):
    options = {"tokenizer": {"dictionary": "dict.txt"}, "mixing": {"alpha": 0.5}, "loader": {"num_workers": 2}}
    return SpeechToTextDataModule(root=folder, train=train, cache_dir=folder / "cache", **options)


def status_megabytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1000


def in_new_process(work):
    """Seconds, user CPU seconds and peak megabytes. A process that has started before has its memory ready."""

    def measure():
        before, start = status_megabytes("VmRSS"), time.perf_counter()
        work()
        results.put((time.perf_counter() - start, os.times().user, status_megabytes("VmHWM") - before))

    context = multiprocessing.get_context("fork")
    results, process = context.Queue(), context.Process(target=measure)
    process.start()
    result = results.get(timeout=600)
    process.join()
    return result


def start_up(title, folder, make, files, separator, rounds):
    options = pyarrow.csv.ParseOptions(delimiter=separator)
    contenders = {
        "Arrow": lambda: [pyarrow.csv.read_csv(file, parse_options=options) for file in files],
        "cold": lambda: make().plan(world_size=8)[0],
        "warm": lambda: make().plan(world_size=8)[0],
        "warm, 1,024 ranks": lambda: make().plan(world_size=1024)[0],
    }
    figures = {name: [] for name in contenders}
    for _ in range(rounds):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        for name, work in contenders.items():
            figures[name].append(in_new_process(work))
    seconds = {name: [taken for taken, _, _ in measured] for name, measured in figures.items()}
    for name, measured in figures.items():
        (taken, user, peak), ratio = np.median(measured, axis=0), times_as_long(seconds, name, "Arrow")
        print(f"{title:<7}{name:<19}{taken:6.2f} s, {ratio:4.1f} times Arrow's; user CPU {user:5.2f} s, {peak:5.0f} MB")


def selections(folder, rounds):
    """What each adds to a start whose manifest is cached, and whose selection is not."""
    sources = {
        "where": Source("train", where="seconds > 1.5 and tgt_lang in ['en', 'de'] and speaker != 'spk7'"),
        "part by id": Source("train", part=(0, 0.95)),
        "part by speaker": Source("train", part=(0, 0.95), by="speaker"),
        "where and part": Source("train", where="seconds > 1.5 and 'fox' in tgt_text or speaker", part=(0, 0.95)),
    }
    seconds = {name: [] for name in ("Arrow", "whole", *sources)}
    options = pyarrow.csv.ParseOptions(delimiter="\t")
    for _ in range(rounds):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        in_new_process(lambda: speech(folder).plan())
        seconds["Arrow"].append(
            in_new_process(lambda: pyarrow.csv.read_csv(folder / "train.tsv", parse_options=options))[0]
        )
        for name, source in {"whole": "train", **sources}.items():
            seconds[name].append(in_new_process(lambda source=source: speech(folder, source).plan(world_size=8)[0])[0])
    for name in sources:
        added = np.subtract(seconds[name], seconds["whole"])
        print(
            f"Source {name:<19}{np.median(added):6.2f} s more, {np.median(added / seconds['Arrow']):4.1f} times Arrow's"
        )


def megabytes(process):
    return int(Path(f"/proc/{process}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1000


def run_rank(rank, folder, barrier, sizes):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    multiprocessing.set_start_method("fork", force=True)
    loader = speech(folder).train_dataloader()
    for _ in zip(range(20), loader, strict=False):
        pass
    barrier.wait()
    sizes.put([megabytes(os.getpid()), *(megabytes(worker.pid) for worker in loader._iterator._workers)])
    barrier.wait()


def memory(folder):
    """The proportional set size of 2 ranks of 2 workers."""
    speech(folder).prepare_data()
    context = multiprocessing.get_context("spawn")
    barrier, sizes = context.Barrier(2), context.Queue()
    ranks = [context.Process(target=run_rank, args=(rank, folder, barrier, sizes)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    measured = [sizes.get(timeout=600) for _ in ranks]
    for rank in ranks:
        rank.join()
    return np.array(measured)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as large, tempfile.TemporaryDirectory() as small:
        folder = Path(large)
        in_new_process(lambda: write_corpus(folder, given.rows))
        write_corpus(Path(small), 10_000)
        kaldi = sorted((folder / "kaldi").iterdir())
        start_up(
            "Kaldi",
            folder,
            lambda: KaldiChunkDataModule(train=folder / "kaldi", cache_dir=folder / "cache"),
            kaldi,
            " ",
            given.rounds,
        )
        start_up("TSV", folder, lambda: speech(folder), [folder / "train.tsv"], "\t", given.rounds)
        selections(folder, given.rounds)
        full, base = memory(folder), memory(Path(small))
    print(f"Proportional set size in MB, as [rank, worker, worker]: {full.round().tolist()}")
    print(
        f"Bytes a row over a corpus of 10,000, for each process: {((full - base) * 1e6 / given.rows).round().tolist()}"
    )


if __name__ == "__main__":
    main()
