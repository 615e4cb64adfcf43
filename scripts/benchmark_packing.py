"""Packed plans of log-normal rows under 8,192 tokens: their fill, and their time and memory against padded plans.

python scripts/benchmark_packing.py [--rows 10000000] [--rounds 3]
"""

from timing import race, times_as_long, use_one_thread

use_one_thread()

import argparse
import functools
import itertools
import statistics
import tracemalloc

import numpy as np

from speech_datamodule import Batching
from speech_datamodule.plan.batching import Caps
from speech_datamodule.plan.packed import PackedPlan
from speech_datamodule.plan.training import LengthPlan

CAP = 8192


def lengths_of(rows):
    """The median is 400 tokens."""
    return np.random.default_rng(0).lognormal(6, 0.8, rows).clip(4, CAP).astype(np.int64)


def planned(kind, lengths):
    every_row = (np.arange(len(lengths), dtype=np.int32), len(lengths))
    return kind(lengths, [every_row], Caps(cost=CAP, rows=None), Batching(packed=kind is PackedPlan), seed=0)


def to_the_first_batch(kind, lengths):
    return planned(kind, lengths).epoch(0)[0]


def pairs_in(orders):
    return {pair for order in orders for pair in itertools.combinations(sorted(order.rows.tolist()), 2)}


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for rows in (2_000, 100_000):
        lengths = lengths_of(rows)
        plan = planned(PackedPlan, lengths)
        first, second = pairs_in(plan.epoch(0)), pairs_in(plan.epoch(1))
        fill, repeated = lengths.sum() / CAP / plan.batch_count, len(first & second) / len(first)
        print(f"{rows:,} rows: packs are {fill:.1%} full, and {repeated:.2%} of their pairs meet again")

    lengths = lengths_of(options.rows)
    kinds = {"padded": LengthPlan, "packed": PackedPlan}
    contenders = {name: functools.partial(to_the_first_batch, kind, lengths) for name, kind in kinds.items()}
    seconds = race(contenders, options.rounds)
    print(f"\n{options.rows:,} rows, from their lengths to the first batch")
    for name, work in contenders.items():
        ratio = times_as_long(seconds, name, "padded")
        print(
            f"  {name}  {statistics.median(seconds[name]):.2f} s ({ratio:.2f} times), {peak_bytes(work) / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
