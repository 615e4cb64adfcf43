"""A large corpus's plan is kept in the cache. It must be the plan that would be made without it."""

import logging
import os
import shutil

import numpy as np
import pytest
import soundfile

from speech_datamodule import Batching, DataError, KaldiChunkDataModule, Task, TaskDataModule
from speech_datamodule.plan import slots, training
from speech_datamodule.plan.batching import Caps
from speech_datamodule.util import memo
from tests.support.corpora import module, noise, open_state, write_tsv

ROWS = 120
BASE = {"n_frames_unit": "frames", "batching": {"max_seconds": 8}, "mixing": {"alpha": 0.5}}
SCHEDULE = [{"epoch": 1, "alpha": 0}, {"epoch": 2, "weights": {"en": 0}}]
CHANGES = [
    {},
    {"seed": 5},
    {"filter": {"min_seconds": 0.5}},
    {"filter": {"max_tokens": 9}},
    {"mixing": {"alpha": 0.2}},
    {"mixing": {"alpha": 0.5, "unit": "rows"}},
    {"mixing": {"alpha": 0.5, "by": ["language", "speaker"]}},
    {"mixing": {"alpha": 0.5, "by": "speaker", "epoch_hours": 0.003}},
    {"mixing": {"schedule": SCHEDULE}},
    {"augment": {"speed": {"_target_": "speech_datamodule.Speed", "factors": [0.8, 1.0]}}},
    {"batching": {"max_seconds": 6}},
    {"batching": {"max_seconds": 8, "pad_to_multiple": 50, "quadratic_seconds": 5}},
    {"batching": {"max_seconds": 8, "pad_to_seconds": 1.5}},
    {"batching": {"max_seconds": 8, "order": "sorted"}},
    {"batching": {"max_seconds": 8, "max_tokens": 40, "costliest_first": True}},
    {"batching": {"max_seconds": 8, "max_joint_size": 2000, "token_groups": 2}},
    {"batching": {"max_seconds": 8, "packed": True}},
    {"batching": {"max_seconds": 8, "packed": True, "max_tokens": 40}},
    {"batching": {"max_seconds": None, "max_rows": 100_000}},
]


@pytest.fixture
def root(tmp_path):
    write_manifest(tmp_path / "corpus")
    return tmp_path / "corpus"


def write_manifest(root, **changed):
    generator = np.random.default_rng(0)
    columns = {
        "id": [f"u{row}" for row in range(ROWS)],
        "audio": [f"{row}.wav" for row in range(ROWS)],
        "n_frames": generator.integers(20, 200, ROWS),
        "tgt_text": ["a" * count for count in generator.integers(1, 12, ROWS)],
        "tgt_lang": ["en" if row % 5 else "fr" for row in range(ROWS)],
        "speaker": [f"s{row % 23}" for row in range(ROWS)],
    } | changed
    write_tsv(root / "train.tsv", [{name: cells[row] for name, cells in columns.items()} for row in range(ROWS)])


def outcome(data):
    epochs = [[rows.tolist() for rows in data.plan(epoch, world_size=1 + epoch)] for epoch in range(3)]
    return epochs, open_state(data)["fingerprint"]["plan"]


def lasting_entries(root):
    return {path.name: path.stat().st_mtime_ns for path in root.parent.glob("cache/plan-*.arrays")}


def checked_outcome(monkeypatch, root, make):
    """Plans with no cached plan, then with whatever is in the cache, and then again, when nothing may be left to do."""
    expected = outcome(make())
    with monkeypatch.context() as patch:
        patch.setattr(memo, "LEAST_ROWS", 1)
        assert outcome(make()) == expected
        entries = lasting_entries(root)
        # Sorting and shuffling would now fail.
        patch.setattr(slots, "longest_first", None)
        patch.setattr(training, "in_random_order", None)
        assert outcome(make()) == expected
    assert entries and lasting_entries(root) == entries
    return expected


def test_no_change_of_settings_meets_a_stale_plan(root, monkeypatch):
    found = [checked_outcome(monkeypatch, root, lambda one=one: module(root, **BASE | one))[0] for one in CHANGES]
    assert len(set(map(str, found))) == len(CHANGES)
    assert len(list(root.parent.glob("cache/epoch-*"))) <= 3 * 4


def test_no_change_of_files_meets_a_stale_plan(root, monkeypatch):
    def planned():
        return checked_outcome(monkeypatch, root, lambda: module(root, **BASE, filter={"exclude": "out.txt"}))[0]

    found = []
    for excluded in ("u3", "u4"):
        (root / "out.txt").write_text(excluded)
        found.append(planned())
    for changed in ({"n_frames": range(30, 30 + ROWS)}, {"tgt_lang": ["en", "en", "fr"] * ROWS}):
        write_manifest(root, **changed)
        found.append(planned())
    assert len(set(map(str, found))) == len(found)


def test_lengths_from_files_and_from_a_task_are_followed(tmp_path, monkeypatch):
    root = tmp_path / "corpus"
    write_tsv(root / "train.tsv", [{"id": f"u{row}", "audio": f"{row}.wav"} for row in range(12)])

    class Cropping(Task):
        def __init__(self, most_seconds):
            self.most_seconds = most_seconds

        def load(self, row, draw):
            return row.audio()

        def collate(self, items):
            return items

        def lengths(self, split):
            return np.minimum(split.seconds, self.most_seconds)

    def planned(most_seconds):
        options = {"root": root, "train": "train", "cache_dir": tmp_path / "cache", "batching": {"max_seconds": 1}}
        return checked_outcome(monkeypatch, root, lambda: TaskDataModule(task=Cropping(most_seconds), **options))[0]

    for row in range(12):
        soundfile.write(root / f"{row}.wav", noise(1600 + 500 * row), 16000)
    first = planned(1)
    soundfile.write(root / "0.wav", noise(12000), 16000)
    assert first != planned(1) != planned(0.2)


@pytest.mark.parametrize("by", ["speaker", "utterance"])
def test_chunks_are_the_same(root, monkeypatch, by):
    options = {"train": "train", "n_frames_unit": "frames", "chunks": {"by": by, "repeat": 2}}
    checked_outcome(
        monkeypatch, root, lambda: KaldiChunkDataModule(root=root, cache_dir=root.parent / "cache", **options)
    )


def test_a_warm_start_says_and_refuses_the_same(root, monkeypatch, caplog):
    monkeypatch.setattr(memo, "LEAST_ROWS", 1)
    write_manifest(root, n_frames=[30_000, *[100] * (ROWS - 1)])
    for _ in range(2):
        caplog.clear()
        with caplog.at_level(logging.INFO), pytest.raises(DataError, match="do not fit in a batch at the default"):
            data = module(root, n_frames_unit="frames", mixing={"alpha": 0.5})
            data.setup("fit")
            data.plan()
        assert f"Dropped 1 of {ROWS} training rows" in caplog.text and "Training mix, with alpha=0.5" in caplog.text


def test_a_small_corpus_puts_no_plan_in_the_cache(root):
    outcome(module(root, **BASE))
    assert not list(root.parent.glob("cache/*.arrays"))


def test_a_run_outlives_its_cache_and_damage_is_mended(root, monkeypatch, caplog):
    options = BASE | {"mixing": {"schedule": SCHEDULE}}
    expected = outcome(module(root, **options))
    monkeypatch.setattr(memo, "LEAST_ROWS", 1)
    data = module(root, **options)
    data.setup("fit")
    shutil.rmtree(root.parent / "cache")
    assert outcome(data) == expected
    outcome(module(root, **options))
    for path in root.parent.glob("cache/*.arrays"):
        with path.open("r+b") as file:
            file.write(os.urandom(8))
    assert outcome(module(root, **options)) == expected
    assert "is damaged" in caplog.text


def test_the_rest_of_an_epoch_in_the_fewest_batches_keeps_to_the_cap():
    lengths = np.random.default_rng(0).integers(20, 200, 500)
    caps = Caps(cost=1000, rows=None)
    plan = training.LengthPlan(lengths, [(np.arange(500), 500)], caps, Batching(), seed=0)
    plan.batch_count = 0
    batches = [order.rows for order in plan.remainder(0, np.zeros(500, np.int8), change=1).epoch(0)]
    batches.sort(key=lambda rows: (lengths[rows].max(), lengths[rows].min()), reverse=True)
    left = sorted(lengths, reverse=True)
    for rows in batches:
        size = 1000 // left[0]
        assert sorted(lengths[rows], reverse=True) == left[:size]
        left = left[size:]
    assert not left
