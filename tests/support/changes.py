"""Random runs whose settings, schedules and ranks change at each resume, and a count of what they should serve."""

import math
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
from lightning.pytorch import Callback

from tests.support.corpora import module, write_tsv
from tests.support.jobs import Recorder, trainer

EPOCHS = 3
SOURCES = {"a": 30, "b": 17, "c": 8}
FRAMES = {f"{name}{n}": 8 + (n * 7 + size) % 13 for name, size in SOURCES.items() for n in range(size)}
TOKENS = {name: 1 + place * 5 % 9 for place, name in enumerate(FRAMES)}


class Launch(NamedTuple):
    """It stops after `steps` more optimizer steps, or at the end with None."""

    ranks: int
    steps: int | None
    settings: dict
    excluded: list


def write_corpus(root):
    root.mkdir()
    for name, frames in FRAMES.items():
        np.save(root / f"{name}.npy", np.random.default_rng(frames).standard_normal((frames, 30), np.float32))
    for source in SOURCES:
        rows = [
            {"id": name, "audio": f"{name}.npy", "n_frames": frames, "tgt_text": "x" * TOKENS[name]}
            for name, frames in FRAMES.items()
            if name[0] == source
        ]
        write_tsv(root / f"{source}.tsv", rows)


def _draw_mix(rng, sources):
    weights = {name: rng.choice([0, 0.5, 2, 3]) for name in sources if name != "a" and rng.random() < 0.4}
    return {"alpha": rng.choice([1, 1, 0.5, 0]), "weights": weights}


def _draw_settings(rng):
    rng.shuffle(sources := ["a", *rng.sample(["b", "c"], rng.randint(0, 2))])
    schedule = [{"epoch": epoch, **_draw_mix(rng, sources)} for epoch in (1, 2) if rng.random() < 0.3]
    batching = rng.choice([{"max_rows": rng.randint(3, 5)}, {"max_seconds": rng.choice([0.6, 0.8])}])
    batching |= rng.choice([{}, {}, {"order": "sorted"}, {"balance_ranks": True}, {"max_tokens": 30}])
    if "order" not in batching and rng.random() < 0.35:
        batching["packed"] = True
    return {
        "train": sources,
        "mixing": _draw_mix(rng, sources) | {"schedule": schedule},
        "batching": batching,
        "filter": {"min_seconds": rng.choice([None, None, 0.1])},
        "augment": rng.choice([None, "specaugment"]),
    }


def draw_launches(seed):
    rng, launches = random.Random(seed), []
    settings, excluded, stops = _draw_settings(rng), [], rng.randint(2, 4)
    for number in range(stops + 1):
        launches.append(Launch(rng.randint(1, 2), rng.randint(1, 4) if number < stops else None, settings, excluded))
        new, names = _draw_settings(rng), rng.sample(["train", "batching", "filter", "augment"], rng.randint(0, 2))
        settings = settings | {name: new[name] for name in names + ["mixing"] * ("train" in names)}
        excluded = rng.sample(list(FRAMES), 4) if rng.random() < 0.3 else excluded
    return rng.randint(1, 3), launches


def make_module(root, launch):
    settings = launch.settings | {"filter": launch.settings["filter"] | {"exclude": "excluded.txt"}}
    return module(root, val="c", targets="ctc", on_change="continue", **settings)


def run_launch(root, launch, accumulation, first_step, source, path):
    """On one rank. Gives (epoch, optimizer step, batch) for each batch, the epochs validated, and the next step."""
    seen, validated = [], []

    class Watch(Callback):
        def on_train_batch_start(self, trainer, model, batch, _):
            seen.append((trainer.current_epoch, trainer.global_step, batch))

        def on_validation_end(self, trainer, model):
            validated.append(trainer.current_epoch)

    steps = first_step + launch.steps if launch.steps else -1
    runner = trainer(max_epochs=EPOCHS, max_steps=steps, accumulate_grad_batches=accumulation, callbacks=[Watch()])
    runner.fit(Recorder(), datamodule=make_module(root, launch), ckpt_path=source, weights_only=True)
    runner.save_checkpoint(path)
    return seen, validated, runner.global_step


def assert_mix_is_as_asked(wanted, launch, epoch):
    """`wanted` counts the ids of a whole epoch. The shares are worked out here from the documented formula."""
    mixing, least = launch.settings["mixing"], launch.settings["filter"]["min_seconds"] or 0
    mix = [mixing, *(stage for stage in mixing["schedule"] if stage["epoch"] <= epoch)][-1]
    kept = {source: [] for source in launch.settings["train"]}
    for name, frames in FRAMES.items():
        if name[0] in kept and name not in launch.excluded and frames >= least * 100:
            kept[name[0]].append(name)
    sizes = {source: sum(map(FRAMES.get, names)) for source, names in kept.items()}
    shares = {source: size ** mix["alpha"] * mix["weights"].get(source, 1) for source, size in sizes.items()}
    assert set(wanted) <= {name for names in kept.values() for name in names}
    for source, names in kept.items():
        ratio = shares[source] / sum(shares.values()) * sum(sizes.values()) / sizes[source]
        counts = [wanted[name] for name in names]
        assert sum(counts) == math.ceil(ratio * len(names) - 1e-9) and max(counts) - min(counts) <= 1


class ExpectedCounts:
    """What an epoch is owed. Each change raises a row's total to what the new settings call for, and lowers none."""

    def __init__(self):
        self.served, self.owed = Counter(), Counter()

    def call_for(self, wanted):
        self.owed = Counter({name: count - self.served[name] for name, count in wanted.items()}) + Counter()

    def serve(self, ids):
        assert not Counter(ids) - self.owed, f"{Counter(ids) - self.owed} were not owed"
        self.served.update(ids)
        self.owed -= Counter(ids)

    def end_epoch(self):
        """A last draw that two ranks could not share is owed on top of the next epoch's."""
        assert self.owed.total() < 2, f"{self.owed} were lost"
        self.served = Counter({name: -count for name, count in self.owed.items()})
