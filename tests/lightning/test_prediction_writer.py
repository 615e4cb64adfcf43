import csv
import json
import os

import numpy as np
import pytest
import soundfile
import torch
from lightning.pytorch import LightningModule

from speech_datamodule import AudioDataModule, DataError, PredictionWriter, Task, TaskDataModule
from tests.support.corpora import module, noise, varied, write_split
from tests.support.jobs import run_ranks, trainer
from tests.support.pairs import Calling, task_module

SAMPLES = {"a.wav": 9000, "b.wav": 80_000, "c.wav": 4000, "d.wav": 50_000}


class Model(LightningModule):
    def __init__(self, predict=None):
        super().__init__()
        self.weight, self._predict = torch.nn.Parameter(torch.ones(())), predict

    def predict_step(self, batch, batch_index, dataloader_idx=0):
        if self._predict:
            return self._predict(batch)
        return {"first": (batch.inputs[:, 0] * 32768).long(), "samples": batch.input_lengths}


@pytest.fixture
def root(tmp_path):
    write_split(root := tmp_path / "corpus", "train", varied(3))
    (root / "talks").mkdir()
    for name, samples in SAMPLES.items():
        soundfile.write(root / "talks" / name, noise(samples, samples), 16000)
    return root


def written(data, path, predict=None):
    trainer(callbacks=[PredictionWriter(path)]).predict(Model(predict), datamodule=data, return_predictions=False)
    with open(path, encoding="utf-8", newline="") as file:
        lines = list(map(json.loads, file) if path.suffix == ".jsonl" else csv.DictReader(file, dialect="excel-tab"))
    assert all(os.path.isabs(line["audio"]) and os.path.isfile(line.pop("audio")) for line in lines)
    return lines


def transcribe(root, predict, workers=0):
    options = {"windows": {"seconds": 2}, "batching": {"max_rows": 2}, "loader": {"num_workers": workers}}
    return written(module(root, predict=predict, features="waveform", **options), root.parent / "out/all.jsonl")


def window(name, start, stop):
    first = noise(SAMPLES[name], SAMPLES[name])[start].item()
    times = {"start_seconds": start / 16000, "end_seconds": stop / 16000, "start": start / 16000, "end": stop / 16000}
    return {"id": name, **times, "first": first, "samples": stop - start}


WINDOWS = [
    *(window("a.wav", 0, 9000), window("b.wav", 0, 32_000), window("b.wav", 32_000, 64_000)),
    *(window("b.wav", 64_000, 80_000), window("c.wav", 0, 4000)),
    *(window("d.wav", 0, 32_000), window("d.wav", 32_000, 50_000)),
]


@pytest.mark.parametrize(("world_size", "workers"), [(1, 1), (3, 0)])
def test_every_rank_finds_one_file_in_the_order_of_the_input(root, world_size, workers):
    assert run_ranks(world_size, transcribe, root, "talks", workers) == [WINDOWS] * world_size


def test_sets_with_fewer_rows_than_ranks_are_written_once(root):
    sources = [{"path": "talks/c.wav", "name": "one"}, "talks", {"path": "talks/d.wav", "name": "two"}]
    expected = [("one", WINDOWS[4:5]), ("talks", WINDOWS), ("two", WINDOWS[5:])]
    lines = [{"source": source} | line for source, windows in expected for line in windows]
    assert run_ranks(3, transcribe, root, sources) == [lines] * 3
    assert run_ranks(2, transcribe, root, "talks/a.wav") == [WINDOWS[:1]] * 2


def test_any_text_survives_a_tsv(root, tmp_path):
    texts = dict(zip(SAMPLES, ['"quoted"', "a\ttab", "two\nlines", "żółć"], strict=True))
    data = AudioDataModule(predict=root / "talks", loader={"num_workers": 0})
    lines = written(data, tmp_path / "out.tsv", lambda batch: [texts[name] for name in batch.ids])
    assert [(line["id"], line["prediction"]) for line in lines] == list(texts.items())


def test_a_skipped_row_has_no_line(root, tmp_path):
    (root / "talks/b.wav").write_text("not audio")
    lines = written(module(root, predict="talks", features="waveform", on_error="skip"), tmp_path / "out.jsonl")
    assert [(line["id"], line["samples"]) for line in lines] == [one for one in SAMPLES.items() if one[0] != "b.wav"]


class Reversed(Task):
    def load(self, row, draw):
        return row.number, len(row.audio())

    def collate(self, items):
        return dict(zip(("rows", "samples"), map(list, zip(*items[::-1], strict=True)), strict=True))


def test_a_task_that_reorders_its_batch(root, tmp_path):
    data = TaskDataModule(Reversed(), predict=root / "talks", windows={"seconds": 2}, loader={"num_workers": 0})
    lines = written(data, tmp_path / "out.jsonl", lambda batch: {"samples": np.array(batch["samples"])})
    assert lines == [{name: value for name, value in one.items() if name != "first"} for one in WINDOWS]


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda batch: None, "returned None, for a batch of 4"),
        (lambda batch: ["a"], "a list of 1, for a batch of 4"),
        (lambda batch: (batch.inputs,) * 4, "a tuple of 4"),
        (lambda batch: {"loss": torch.ones(())}, "a Tensor under 'loss'"),
        (lambda batch: {"id": batch.ids}, "'id', which PredictionWriter adds"),
        (lambda batch: {"Audio": batch.inputs}, "'Audio', which PredictionWriter adds"),
        (lambda batch: ["\ud800"] * 4, "UTF-8 cannot hold"),
        (lambda batch: [object()] * 4, "cannot write"),
    ],
)
def test_results_that_are_not_one_for_each_row_are_refused(root, tmp_path, predict, message):
    with pytest.raises(DataError, match=message):
        written(module(root, predict="talks"), tmp_path / "out.jsonl", predict)
    assert not (tmp_path / "out.jsonl").exists()


def test_tensors_inside_the_results_are_written_as_lists(root, tmp_path):
    data = module(root, predict="talks")
    lines = written(data, tmp_path / "out.jsonl", lambda batch: [torch.stack([n, 2 * n]) for n in batch.rows])
    assert [line["prediction"] for line in lines] == [[n, 2 * n] for n in range(4)]


def test_a_batch_that_does_not_say_which_rows_it_holds_is_refused(root, tmp_path):
    data = task_module(root, Calling(lambda row, draw: row.id), train=None, predict="talks")
    with pytest.raises(DataError, match=r"Keep row\.number"):
        written(data, tmp_path / "out.jsonl", lambda batch: batch)


@pytest.mark.parametrize("path", ["out.txt", "s3://me:hidden@bucket/out.csv?token=hidden", "https://me:hidden@a/out"])
def test_a_path_that_cannot_be_written_is_refused_without_its_credentials(path):
    with pytest.raises(DataError, match=r"out.*\. Name a") as caught:
        PredictionWriter(path)
    assert "hidden" not in str(caught.value)
