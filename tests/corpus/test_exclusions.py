"""data.filter.exclude: which rows a line names, and that those rows leave no trace."""

import json

import numpy as np
import pytest
import torch

from speech_datamodule import (
    AudioDataModule,
    DataError,
    KaldiChunkDataModule,
    SpeechToTextDataModule,
    Task,
    TaskDataModule,
    TextToSpeechDataModule,
)
from tests.support.corpora import assert_same_batches, module, open_state, write_split, write_tsv
from tests.support.jobs import Recorder, ids_of, trainer

QUICK = {"loader": {"num_workers": 0}}


@pytest.fixture
def root(tmp_path):
    """Both training sources and the validation set have the ids 0 and 1."""
    root = tmp_path / "corpus"
    for name in ("a", "b", "dev"):
        rows = write_split(root, name, [0.3] * 3)
        write_tsv(root / f"{name}.tsv", [rows[0] | {"id": 0}, rows[1] | {"id": 1}, rows[2]])
    return root


def excluding(root, text, **options):
    (root / "exclude.txt").write_bytes(text.encode())
    return module(root, **{"train": ["a", "b"], "val": "dev", "filter": {"exclude": "exclude.txt"}, **options})


@pytest.mark.parametrize(
    ("text", "training", "validation"),
    [
        ("a2\ndev2\n", [0, 1, 3, 4, 5], ["0", "1"]),
        ("\ufeffb\t1\r\n\r\nb.tsv\t0 \r\n", [0, 1, 2, 5], ["0", "1", "dev2"]),
        ("train\ta\t0\nval\tdev\t1\ntest\tother\t0\n", [1, 2, 3, 4, 5], ["0", "dev2"]),
        ("a2\nlong gone\n", [0, 1, 3, 4, 5], ["0", "1", "dev2"]),
        ("", [0, 1, 2, 3, 4, 5], ["0", "1", "dev2"]),
    ],
)
def test_a_line_names_one_row(root, text, training, validation):
    data = excluding(root, text)
    assert sorted(np.concatenate(data.plan()).tolist()) == training
    assert sorted(ids_of(data.val_dataloader())) == validation


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n", r"could mean .*b.tsv, id '1'.* a row of .*a.tsv.*'train\\tb\\t1'"),
        ("a_2.wav\n", r"names no row of this run. It lists 'a_2.wav', and a row is named like '0'"),
        ("old\ta2\n", r"no such source, but a has the id 'a2'.*'train\\ta\\ta2'"),
        ("b2\na2\tnoisy\n", r"no such source, but a has the id 'a2'"),
        ("a2\tnoisy\tchecked\n", r"line 1: 'a2' is not one of train"),
        ("dev\t0\ndev\t1\ndev2\n", "lists all 3 row"),
    ],
)
def test_an_unclear_list_is_refused(root, text, message):
    with pytest.raises(DataError, match=message):
        excluding(root, text).setup("fit")


def test_a_manifests_own_ids_count_as_well_as_ours(root):
    rows = [{"id": 10 + n, "audio_filepath": f"a_{n}.wav", "duration": 0.315, "text": "a"} for n in range(3)]
    (root / "nemo.json").write_text("\n".join(map(json.dumps, rows)))
    assert ids_of(excluding(root, "10\na_2\n", train="nemo.json").train_dataloader()) == ["a_1"]


class Counting(Task):
    def make_assets(self, split):
        return {"speakers": sorted(set(split.column("speaker"))), "seconds": round(split.seconds.sum(), 3)}

    def load(self, row, draw):
        return row.id

    def collate(self, items):
        return items


RECOGNITION = {"tokenizer": {"model_type": "char"}, "speakers": True, "batching": {"max_tokens": 200}}
MODULES = {
    "tags": (SpeechToTextDataModule, RECOGNITION | {"language_tag": "prepend", "normalize": "global"}),
    "prompt": (SpeechToTextDataModule, RECOGNITION | {"prompt": "<|{tgt_lang}|>", "normalize": "speaker"}),
    "synthesis": (TextToSpeechDataModule, {"normalize": True, "sample_rate": 16000}),
    "chunks": (KaldiChunkDataModule, {"chunks": {"min_frames": 10, "max_frames": 10, "window_frames": 20}}),
    "audio": (AudioDataModule, {"label": "speaker", "crop": {"seconds": 0.2, "evaluation": "windows"}}),
    "task": (TaskDataModule, {"task": Counting()}),
}


@pytest.mark.parametrize("name", MODULES)
def test_excluded_rows_leave_no_trace(tmp_path, name):
    """The assets and the evaluation batches are those of manifests that never had the rows."""
    for split in ("train", "dev"):
        rows = write_split(tmp_path, split, [0.3, 0.4, 0.5, 0.6, 0.7], language="en")
        odd = rows[4] | {"tgt_text": "ЖЖ?", "tgt_lang": "ru", "speaker": "a first" if split == "train" else "s0"}
        write_tsv(tmp_path / f"{split}.tsv", [*rows[:4], odd])
        write_tsv(tmp_path / f"clean_{split}.tsv", rows[:4])
    (tmp_path / "exclude.txt").write_text("train4\ndev4\n")
    kind, options = MODULES[name]
    listed = kind(train="train", val="dev", filter={"exclude": "exclude.txt"}, **options, **QUICK)
    clean = kind(train="clean_train", val="clean_dev", **options, **QUICK)
    for data in (listed, clean):
        data.setup("fit")
        list(data.train_dataloader())
    assert open_state(listed)["assets"] == open_state(clean)["assets"] != {}
    if name != "task":
        assert_same_batches(listed.val_dataloader(), clean.val_dataloader())


def test_prediction_from_a_checkpoint_needs_no_list_and_loses_no_namesake(root):
    (run := trainer(max_steps=1)).fit(Recorder(), excluding(root, "a2\ndev2\n"))
    run.save_checkpoint("last.ckpt")
    assert len(ids_of(SpeechToTextDataModule.from_checkpoint("last.ckpt").val_dataloader())) == 2

    write_tsv(root / "inbox.tsv", [{"id": "a2", "audio": "dev_0.wav"}])
    (root / "exclude.txt").unlink()
    data = SpeechToTextDataModule.from_checkpoint("last.ckpt", predict="inbox")
    model = Recorder()
    trainer().predict(model, data)
    assert ids_of(model.batches("predict")) == ["a2"]
    with pytest.raises(DataError, match=r"exclude\.txt"):
        data.val_dataloader()


def test_statistics_skip_an_excluded_row_although_others_are_cached(root):
    def mean(text):
        data = excluding(root, text, normalize="global")
        data.setup("fit")
        return torch.tensor(open_state(data)["assets"]["statistics"]["mean"])

    assert not torch.equal(mean("a2\n"), mean("a\t0\n"))
