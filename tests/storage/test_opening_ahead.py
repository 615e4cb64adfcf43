"""On slow storage, threads open the next files. Nothing else may change."""

import os
import threading
import time

import numpy as np
import pytest

from speech_datamodule import Noise, Source
from speech_datamodule.corpus import wav_batch
from tests.support.corpora import assert_same_batches, module, varied, write_split, write_tsv


@pytest.fixture
def slow_down(monkeypatch):
    """From then on, opening a row's file waits. It returns a list of whether each open was on the main thread."""

    def slow_down():
        def open_slowly(path, *others, open_now=os.open, **named):
            if str(path).endswith((".wav", ".npy")):
                opens.append(threading.current_thread() is threading.main_thread())
                time.sleep(0.003)
            return open_now(path, *others, **named)

        opens = []
        monkeypatch.setattr(os, "open", open_slowly)
        # The C reader's opens cannot be made to wait, so it takes its first one for slow.
        monkeypatch.setattr(wav_batch, "SLOW_SECONDS", -1)
        return opens

    return slow_down


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_batches_are_the_same_and_no_file_stays_open(tmp_path, slow_down, is_stored):
    rows = write_split(root := tmp_path / "corpus", "train", varied(150))
    for n, row in enumerate(rows if is_stored else ()):
        np.save(root / f"{n}.npy", np.random.default_rng(n).standard_normal((row["n_frames"], 8), np.float32))
        row["audio"] = f"{n}.npy"
    write_tsv(root / "train.tsv", rows)
    options = {"augment": "specaugment", "batching": {"max_rows": 50}}
    expected, loader = list(module(root, **options).train_dataloader()), module(root, **options).train_dataloader()
    opens, descriptors, threads = slow_down(), len(os.listdir("/dev/fd")), threading.active_count()
    assert_same_batches(loader, expected)
    assert len(opens) in (149, 150) and sum(opens) <= 20
    assert len(os.listdir("/dev/fd")) <= descriptors and threading.active_count() <= threads


def test_slow_noises_are_opened_ahead_beside_quick_speech(tmp_path, monkeypatch):
    def open_slowly(path, *others, open_now=os.open, **named):
        if "mount/" in str(path):
            opens.append(threading.current_thread() is threading.main_thread())
            time.sleep(0.003)
        return open_now(path, *others, **named)

    write_split(root := tmp_path / "corpus", "train", varied(80))
    write_split(tmp_path / "mount", "noises", varied(9))
    noise = Noise(manifest=Source("noises", root=tmp_path / "mount"))
    options = {"augment": [noise], "batching": {"max_rows": 10}}
    expected, loader = list(module(root, **options).train_dataloader()), module(root, **options).train_dataloader()
    opens = []
    monkeypatch.setattr(os, "open", open_slowly)
    assert_same_batches(loader, expected)
    assert len(opens) == 80 and sum(opens) <= 10


def test_a_missing_file_is_the_same_bad_row(tmp_path, slow_down):
    rows = write_split(root := tmp_path / "corpus", "train", varied(60))
    (root / rows[33]["audio"]).unlink()
    options = {"on_error": "skip", "bad_rows": {"max_share": 0.5}, "batching": {"max_rows": 20}}
    expected, loader = list(module(root, **options).train_dataloader()), module(root, **options).train_dataloader()
    opens, batches = slow_down(), list(loader)
    assert_same_batches(batches, expected)
    assert [name for batch in batches for name in batch.skipped] == [rows[33]["id"]] and not all(opens)
