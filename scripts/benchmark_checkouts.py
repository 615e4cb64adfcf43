"""The DataModules against another checkout of this package, in turn on one core, to find what has become slower.

python scripts/benchmark_checkouts.py CHECKOUT [--only NAME ...] [--rounds 15]

Build the other checkout's kernels first. benchmark_peers.py compares the formats of audio.
"""

from timing import REFERENCE_DATA, drain, race, times_as_long, use_one_thread

use_one_thread()

import argparse
import dataclasses
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import kaldi_native_io
import numpy as np
import psutil

CHARACTERS = {"tokenizer": {"model_type": "char"}}
CHUNKS = {"chunks": {"by": "utterance", "min_frames": 300, "max_frames": 300, "repeat": 16}}
# Each has a DataModule and its arguments.
CASES = {
    "fbank": ("SpeechToText", {"train": "long/wav.tsv", "augment": "specaugment", **CHARACTERS}),
    "fbank-short-flac": ("SpeechToText", {"train": "short/flac.tsv", "augment": "specaugment", **CHARACTERS}),
    "whisper": ("SpeechToText", {"train": "long/wav.tsv", "features": "whisper", **CHARACTERS}),
    "nemo": ("SpeechToText", {"train": "long/wav.tsv", "features": "nemo", **CHARACTERS}),
    "stored": ("SpeechToText", {"train": ["long/zip.tsv"] * 4, "augment": "specaugment", **CHARACTERS}),
    "crops-flac": ("Audio", {"train": "short/flac.tsv", "crop": {"seconds": 1}}),
    "crops-wav": ("Audio", {"train": "short/wav.tsv", "crop": {"seconds": 1}}),
    "synthesis": ("TextToSpeech", {"train": "short/wav.tsv", "tokens": "characters"}),
    "chunks": ("KaldiChunk", {"train": "kaldi", **CHUNKS}),
    "text": ("Text", {"train": "lines.txt", "tokenizer": {"vocab_size": 300}}),
    "own-task": ("Task", {"train": "short/wav.tsv"}),
}
loaders = {}


def write_corpora(root):
    from long_clips import make_long_clips

    for name, count, seconds in (("long", 200, (8, 17)), ("short", 600, (2, 4))):
        (root / name).mkdir()
        rows, _ = make_long_clips(REFERENCE_DATA / "prompts/train_en.tsv", root / name, count, *seconds)
    (root / "lines.txt").write_text("".join(f"{row[3]}\n" for row in rows["wav"]) * 50, encoding="utf-8")
    (root / "kaldi").mkdir()
    rng = np.random.default_rng(0)
    with kaldi_native_io.FloatMatrixWriter(f"ark,scp:{root}/kaldi/feats.ark,{root}/kaldi/feats.scp") as writer:
        for number in range(256):
            writer.write(f"u{number}", rng.normal(10, 3, (1200, 80)).astype(np.float32))
    (root / "kaldi/utt2spk").write_text("".join(f"u{number} s{number % 50}\n" for number in range(256)))


def use_checkout(checkout, core):
    sys.path.insert(0, str(checkout))
    os.sched_setaffinity(0, {core})
    logging.getLogger("speech_datamodule").setLevel(logging.ERROR)


def make_loader(case, root):
    # Not at the top: each process first chooses its checkout.
    import speech_datamodule as package

    @dataclasses.dataclass(frozen=True)
    class Waveforms(package.Task):
        def load(self, row, draw):
            return row.audio()

        def collate(self, items):
            return package.pad(items)

    kind, options = CASES[case]
    module = getattr(package, f"{kind}DataModule")
    task = [Waveforms()] if kind == "Task" else []
    data = module(*task, root=root, loader={"num_workers": 0}, cache_dir=tempfile.mkdtemp(dir=root), **options)
    return data.train_dataloader()


def time_epoch(case, root):
    if case not in loaders:
        loaders[case] = make_loader(case, root)
    start = time.process_time()
    drain(loaders[case])
    return time.process_time() - start


def compare(case, root, processes, rounds):
    spent = [0.0]

    def epoch_in(process):
        return lambda: spent.append(spent[-1] + process.submit(time_epoch, case, root).result())

    seconds = race({name: epoch_in(process) for name, process in processes.items()}, rounds, lambda: spent[-1])
    print(f"{case:<18}{times_as_long(seconds, 'theirs', 'ours'):5.2f} times as fast", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if not (arguments.checkout / "speech_datamodule").is_dir():
        parser.error(f"{arguments.checkout} is not a checkout of this package.")
    core = psutil.Process().cpu_num()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, use_checkout, (Path(__file__).resolve().parents[1], core)) as ours,
        ProcessPoolExecutor(1, context, use_checkout, (arguments.checkout.resolve(), core)) as theirs,
    ):
        write_corpora(Path(folder))
        for case in arguments.only:
            compare(case, Path(folder), {"ours": ours, "theirs": theirs}, arguments.rounds)


if __name__ == "__main__":
    main()
