"""What the tools do with bad rows, bad input and a full disk."""

import errno
import itertools
import json
import zipfile

import numpy as np
import pytest
import torch

from speech_datamodule import DataError, TextDataModule, assert_exact, find_max_batch, normalize
from tests.support.corpora import module, write_split
from tests.support.jobs import Recorder, trainer
from tests.support.pairs import Calling, task_module, write_pairs
from tests.support.tools import check, inspect, pack


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", [0.5, 0.6, 0.7])
    return tmp_path / "corpus"


def test_a_row_that_the_manifests_reader_rejects_is_reported_and_not_packed(tmp_path, root):
    for number in (0, 2):
        (root / f"train_{number}.txt").write_text("a b")
    options = {"train": "*.wav", "on_error": "skip"}
    check(module(root, **options), tmp_path / "out")
    assert (tmp_path / "out/exclude.txt").read_text() == "train\t*.wav\ttrain_1.wav\n"
    (manifest,) = pack(module(root, **options), tmp_path / "packed").values()
    assert [line.split("\t")[0] for line in manifest.read_text().splitlines()[1:]] == ["train_0.wav", "train_2.wav"]


def test_check_reads_text_too(tmp_path):
    (tmp_path / "train.txt").write_text("a b\nb\n")
    data = TextDataModule(root=tmp_path, train="train", tokenizer={"model_type": "char"}, loader={"num_workers": 0})
    assert check(data, tmp_path / "out")[1] == 0 and json.loads((tmp_path / "out/report.json").read_text())["rows"] == 2


def test_an_output_that_cannot_be_written_is_not_blamed_on_the_data(tmp_path, root):
    (tmp_path / "out").write_text("a file")
    with pytest.raises(DataError, match=r"Cannot write .*receipts"):
        check(module(root), tmp_path / "out")


def test_a_full_disk_leaves_no_shard_and_no_manifest(tmp_path, root, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "writestr", full)
    with pytest.raises(DataError, match=r"Cannot write .*\.zip.*No space left"):
        pack(module(root, on_error="skip"), tmp_path / "packed")
    assert not any(path.is_file() for path in (tmp_path / "packed").rglob("*"))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_inspect_shows_a_bad_rows_error_and_not_its_substitute(tmp_path, root, on_error):
    (root / "train_1.wav").unlink()
    inspect(module(root, on_error=on_error, batching={"max_rows": 1}), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "no such file" in page and page.count("<audio") == 2


def test_a_bad_row_is_not_taken_for_a_batch_that_fits(root):
    (root / "train_2.wav").unlink()
    with pytest.raises(DataError, match="train2"):
        find_max_batch(Recorder(), module(root), trainer())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ([torch.zeros(3)], r"was torch.float32 \(2,\) and is torch.float32 \(3,\)"),
        ([np.zeros(2)], "was a Tensor and is a ndarray"),
        ([torch.zeros(2)] * 2, "had 1 items and has 2"),
    ],
)
def test_assert_exact_sees_another_shape_type_or_length(tmp_path, other, message):
    write_pairs(tmp_path / "pairs", "train", [800])
    items = itertools.chain([[torch.zeros(2)]] * 2, itertools.repeat(other))
    with pytest.raises(AssertionError, match=message):
        assert_exact(lambda: task_module(tmp_path / "pairs", Calling(lambda row, draw: next(items))), batches=2)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "has no records"),
        ([{"text": [1]}], "normalised already"),
        (
            [{"phones": ["a"]}, {"phones": ["a"], "feats": "wide.npy"}],
            "'u1': it has 3 bins, but earlier records have 2",
        ),
    ],
)
def test_normalize_refuses_metadata_that_it_cannot_use(tmp_path, records, message):
    np.save(tmp_path / "narrow.npy", np.ones((4, 2), np.float32))
    np.save(tmp_path / "wide.npy", np.ones((4, 3), np.float32))
    usual = {"feats": "narrow.npy", "feats_lengths": 4, "text_lengths": 1, "speaker": "s"}
    lines = [json.dumps({"utt_id": f"u{number}", **usual, **record}) + "\n" for number, record in enumerate(records)]
    (tmp_path / "raw.jsonl").write_text("".join(lines) or "[]")
    with pytest.raises(DataError, match=message):
        normalize(tmp_path / "raw.jsonl", tmp_path / "out")
    assert not (tmp_path / "out/metadata.jsonl").exists()
