"""Plans over made-up lengths, and the figures by which they are judged."""

import tempfile
from pathlib import Path

import numpy as np

from tests.support.corpora import module, write_split

LENGTH_SHAPES = {
    # Four fifths near 14 s, and the rest spread thinly below.
    "librispeech": lambda rng, n: np.where(rng.random(n) < 0.8, rng.normal(14.2, 1.4, n), rng.uniform(1.5, 13, n)).clip(
        1.4, 17.2
    ),
    "long-tailed": lambda rng, n: rng.lognormal(1.5, 0.8, n).clip(0.3, 60),
}


def planned(root, splits, **options):
    """A DataModule over manifests with no audio, and each row's length in hundredths of a second."""
    for name, seconds in splits.items():
        write_split(root, name, seconds, has_audio=False, texts=["a"] * len(seconds))
    frames = np.concatenate([[round(length * 100) for length in seconds] for seconds in splits.values()])
    return module(root, train=list(splits), n_frames_unit="frames", **options), frames


def repeated_pairs(first, second):
    """Of the pairs of rows that share a batch in one plan, the share that do so in the other."""
    batch_in_second = {row: index for index, rows in enumerate(second) for row in rows.tolist()}
    again = [np.bincount([batch_in_second[row] for row in rows.tolist()]) for rows in first]
    return sum(int((n * (n - 1)).sum()) for n in again) / sum(len(rows) * (len(rows) - 1) for rows in first)


def large_plan_figures(shape, alpha):
    """Padding, fill, the largest batch in seconds, and repeated pairs (without mixing)."""
    seconds = LENGTH_SHAPES[shape](np.random.default_rng(0), 100_000)
    splits = dict(zip("abcd", np.split(seconds, [70_000, 90_000, 98_000]), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        data, frames = planned(Path(folder, "corpus"), splits, batching={"max_seconds": 400}, mixing={"alpha": alpha})
        first, second = (list(data.plan(epoch, world_size=8)) for epoch in (0, 1))
    real = sum(frames[rows].sum() for rows in first + second)
    areas = np.array([frames[rows].max() * len(rows) for rows in first + second])
    repeated = repeated_pairs(first, second) if alpha == 1 else None
    return 1 - real / areas.sum(), real / len(areas) / 40_000, areas.max() / 100, repeated


def step_figures(**batching):
    """Padding of audio and of tokens, and the share of attention time that 8 ranks spend waiting for the slowest."""
    rng = np.random.default_rng(0)
    seconds = LENGTH_SHAPES["long-tailed"](rng, 100_000)
    tokens = np.ceil(seconds * rng.lognormal(1.2, 0.25, len(seconds))).astype(int)
    with tempfile.TemporaryDirectory() as folder:
        write_split(root := Path(folder, "corpus"), "train", seconds, has_audio=False, texts=["a" * n for n in tokens])
        plan = list(module(root, n_frames_unit="frames", batching={"max_seconds": 200, **batching}).plan(world_size=8))

    def padding(lengths):
        return 1 - lengths.sum() / sum(lengths[rows].max() * len(rows) for rows in plan)

    # A model whose attention costs as much as the rest of it at 30 s.
    times = np.array([len(rows) * seconds[rows].max() * (1 + seconds[rows].max() / 30) for rows in plan]).reshape(-1, 8)
    return padding(seconds), padding(tokens), 1 - times.mean() / times.max(axis=1).mean()
