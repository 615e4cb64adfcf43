"""What `continue` and `batch_at` cost on a large corpus, against planning one epoch, and the size of the state.

python scripts/benchmark_steering.py [--rows 10000000] [--rounds 3]
"""

import argparse
import io
import logging
import tempfile
import time
from pathlib import Path

import torch
from benchmark_scale import write_corpus
from large_corpora import in_new_process
from timing import race, times_as_long

from speech_datamodule import SpeechToTextDataModule
from speech_datamodule.state.sealed import unsealed


def speech(folder, max_seconds):
    options = {"tokenizer": {"dictionary": "dict.txt"}, "mixing": {"alpha": 0.5}, "loader": {"num_workers": 0}}
    options |= {"batching": {"max_seconds": max_seconds}, "on_change": "continue"}
    return SpeechToTextDataModule(root=folder, train="train", cache_dir=folder / "cache", **options)


def first_batch(data, state=None):
    if state:
        data.load_state_dict(state)
    return next(iter(data.train_dataloader()))


def saved_after(data, state, steps):
    """The state after that many more steps, which are not taken since that would take hours."""
    data.load_state_dict(state)
    state = unsealed(data.state_dict())
    data.load_state_dict(state | {"place": state["place"] | {"legs": [[1, steps]]}})
    for which in ("first", "next"):
        start, state = time.perf_counter(), unsealed(data.state_dict())
        print(f"  the {which} state_dict takes {time.perf_counter() - start:.2f} s")
    torch.save({name: state[name] for name in ("place", "served", "history", "excluded")}, file := io.BytesIO())
    print(f"  the position and the counts take {file.tell() / 1e6:.2f} MB")
    return state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    logging.getLogger("speech_datamodule").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        in_new_process(lambda: write_corpus(folder, given.rows))
        steps = len((data := speech(folder, 200)).plan())
        print("A third of the way through an epoch:")
        state = saved_after(data, unsealed(data.state_dict()), steps // 3)
        print("Another third on, under half the cap:")
        saved_after(speech(folder, 100), state, 2 * steps // 3)
        contenders = {
            "planning to the first batch": lambda: first_batch(speech(folder, 100)),
            "continue": lambda: first_batch(speech(folder, 100), state),
            "batch_at": lambda: speech(folder, 100).batch_at(epoch=7, index=steps, world_size=8),
        }
        times = race(contenders, given.rounds, time.perf_counter)
    for name, seconds in times.items():
        print(f"{name:<28}{min(seconds):6.2f} s, {times_as_long(times, name, next(iter(times))):.2f} times as long")


if __name__ == "__main__":
    main()
