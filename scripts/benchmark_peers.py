"""From files to finished batches on one core, against other loaders and other checkouts of this package.

python scripts/benchmark_peers.py
python scripts/benchmark_peers.py --formats short --batches waveform --peers spdl --against CHECKOUT --folder corpora

It needs Linux, and the ffmpeg program to write the lossy formats.
"""

from timing import race, times_as_long, use_one_thread

use_one_thread()

import argparse
import contextlib
import dataclasses
import os
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
from peers.contender import Contender
from peers.corpora import FORMATS, SAMPLE_RATE, make_corpus
from peers.loaders import Work

HERE = Path(__file__).resolve().parents[1]
KINDS = ["waveform", "features"]
OURS = "ours"
UNAUGMENTED = "Unaugmented"
# For each loader of peers/loaders.py, its title and the modules that it needs.
PEERS = {
    "dali": ("DALI", ["nvidia.dali"]),
    "spdl": ("SPDL", ["spdl.io"]),
    "webdataset": ("webdataset", ["webdataset"]),
    "datasets": ("`datasets`", ["datasets", "torchcodec.decoders"]),
    "lhotse": ("Lhotse", ["lhotse"]),
    "plain_loop": ("Plain loop", ["torchaudio", "av"]),
}


def start_contenders(stack, arguments):
    """Returns the checkouts of this package and the peers, each by its title."""
    core = psutil.Process().cpu_num()

    def start(title, loader, imports, **options):
        return stack.enter_context(contextlib.closing(Contender(title, loader, imports, core, **options)))

    def start_ours(title, checkout=HERE, **environment):
        if not (checkout / "speech_datamodule").is_dir():
            raise SystemExit(f"{checkout} is not a checkout of this package.")
        return start(
            title, "ours", ["speech_datamodule", "lightning"], checkout=checkout.resolve(), environment=environment
        )

    checkouts = [start_ours(OURS), *(start_ours(path.resolve().name, path) for path in arguments.against)]
    if arguments.no_kernels:
        checkouts.append(start_ours("No C kernels", SPEECH_DATAMODULE_KERNELS="0"))
    if any(FORMATS[name].augmented for name in arguments.formats):
        checkouts.append(start_ours(UNAUGMENTED))
    peers = [start(PEERS[name][0], name, PEERS[name][1]) for name in arguments.peers]
    started = {}
    for contender in [*peers, *checkouts]:
        why_missing = contender.why_missing()
        if why_missing:
            print(f"{contender.name} is left out: {why_missing}\n")
        else:
            started[contender.name] = contender
    return started


def takes_part(title, form):
    is_peer = any(title == peer for peer, _ in PEERS.values())
    if title == UNAUGMENTED:
        return form.augmented
    if is_peer and form.augmented:
        return title == "Lhotse"
    if is_peer and form.suffix == "zip":
        return title == "Plain loop"
    return True


def measure(contenders, work, rounds):
    """Returns the CPU seconds of each round, for each contender that can do the work."""
    plan, match = contenders[OURS].prepare(work)
    ready = {OURS: contenders[OURS]}
    matches = {OURS: match}
    for title, contender in contenders.items():
        if title == OURS or not takes_part(title, work.corpus.format):
            continue
        augmented = work.augmented and title != UNAUGMENTED
        checked = contender.prepare(dataclasses.replace(work, plan=plan, augmented=augmented))
        if checked:
            ready[title] = contender
            matches[title] = checked[1]
    seconds = race(ready, rounds, lambda: sum(one.cpu_seconds for one in ready.values()), warm_up=0)
    return seconds, matches


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_table(contenders, scratch, arguments):
    others = [title for title in contenders if title != OURS]
    print_row(["Files", "Batches", "Speed", *others])
    print("|---" * (3 + len(others)) + "|")
    batching = {"max_rows": arguments.max_rows} if arguments.max_rows else {}
    for kind in arguments.batches:
        for name in arguments.formats:
            clips = FORMATS[name].clips[KINDS.index(kind)]
            if clips == 0:
                continue
            corpus = make_corpus((arguments.folder or scratch).resolve(), name, arguments.clips or clips)
            work = Work(corpus, kind == "features", corpus.format.augmented, batching, scratch)
            seconds, matches = measure(contenders, work, arguments.rounds)
            audio = sum(len(corpus.reference(row)) for row in range(len(corpus.paths))) / SAMPLE_RATE
            ratios = {title: f"{times_as_long(seconds, title, OURS):.2f}x" for title in seconds}
            speed = f"{audio / statistics.median(seconds[OURS]):,.0f}"
            print_row([corpus.format.title, kind, speed, *(ratios.get(title, "") for title in others)])
            if arguments.verbose:
                for title, times in seconds.items():
                    speeds = " ".join(f"{audio / one:8,.0f}" for one in times)
                    print(f"  {title:<14}{speeds}   least correlation {matches[title]:.4f}", file=sys.stderr)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--batches", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="With no name, there are none.")
    parser.add_argument("--against", type=Path, nargs="+", default=[], help="Other checkouts of this package.")
    parser.add_argument("--no-kernels", action="store_true", help="Adds this checkout without its C kernels.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clips", type=int, help="The clips in each corpus. By default, slow formats have fewer.")
    parser.add_argument("--max-rows", type=int, help="The most rows in a batch, in place of the default batching.")
    parser.add_argument("--folder", type=Path, help="Keeps the corpora here between runs.")
    parser.add_argument("--verbose", action="store_true", help="Also shows each contender's speed in each round.")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    sys.path.insert(0, str(HERE))
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        os.environ["HF_HOME"] = str(scratch / "hub")
        print_table(start_contenders(stack, arguments), scratch, arguments)


if __name__ == "__main__":
    main()
