"""What the benchmarks share: contenders timed in turn, so that a busy machine slows them all alike."""

import os
import random
import statistics
import time
from pathlib import Path

REFERENCE_DATA = Path(os.environ.get("SPEECH_REFERENCE_DATA", Path(__file__).parents[2] / "shared" / "data"))


def use_one_thread():
    """Call before NumPy or torch is imported."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def race(contenders, rounds, clock=time.process_time, before=lambda: None, warm_up=1):
    """The seconds that each contender took in each round, after the rounds to warm up.

    Each round has another order, since a contender pays for the caches that the one before it left cold.
    """
    seconds = {name: [] for name in contenders}
    rng = random.Random(0)
    for _ in range(warm_up + rounds):
        for name in rng.sample(list(contenders), len(contenders)):
            before()
            start = clock()
            contenders[name]()
            seconds[name].append(clock() - start)
    return {name: times[warm_up:] for name, times in seconds.items()}


def times_as_long(seconds, name, base):
    """The median, over rounds, of one contender's time against another's."""
    return statistics.median(a / b for a, b in zip(seconds[name], seconds[base], strict=True))


def report(title, seconds, amount, unit, ours="ours"):
    print(f"\n{title}")
    for name, times in seconds.items():
        ratio = "" if name == ours else f"   {ours} is {times_as_long(seconds, name, ours):5.2f} times as fast"
        print(f"  {name:<22}{amount / statistics.median(times):>12,.0f} {unit}{ratio}")


def drain(batches):
    for _ in batches:
        pass
