"""`data=audio` with a list of classes for each row."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

from speech_datamodule import DataError, Source, read_manifest
from tests.support.corpora import only_batch
from tests.support.pairs import RATE, audio_module, ramp, write_jsonl
from tests.support.tools import pack


def write(root, labels, name="train", column="label"):
    soundfile.write(root / f"{name}.wav", ramp(800), RATE)
    rows = [{"id": k, "audio": f"{name}.wav", "speaker": "s", column: label} for k, label in enumerate(labels)]
    return write_jsonl(root / f"{name}.jsonl", rows)


def by_row(loader):
    batch = only_batch(loader)
    assert batch.labels.dtype == torch.float32
    return batch.labels[batch.rows.argsort()].tolist()


@pytest.mark.parametrize("way", ["file", "read_manifest", "pack"])
@pytest.mark.parametrize(("column", "label"), [("label", "auto"), ("label", "label"), ("tags", "tags")])
def test_lists_of_names_become_multi_hot(tmp_path, way, column, label):
    write(tmp_path, [["dog", "car"], "music", []], column=column)
    split = "train.jsonl"
    if way == "read_manifest":
        split = Source(read_manifest(split, root=tmp_path))
    elif way == "pack":
        (split,) = pack(audio_module(tmp_path, label=label), tmp_path / "packed").values()
    data = audio_module(tmp_path, train=split, label=label)
    assert by_row(data.train_dataloader()) == [[1, 1, 0], [0, 0, 1], [0, 0, 0]]
    assert (data.labels, data.num_classes) == ({"car": 0, "dog": 1, "music": 2}, 3)


@pytest.mark.parametrize("is_file", [False, True])
def test_lists_of_numbers_in_arrow_and_evaluation_with_other_labels(tmp_path, caplog, is_file):
    table = pa.Table.from_pylist(write(tmp_path, [[10, 2], [7]]))
    pq.write_table(table, tmp_path / "numbers.parquet")
    write(tmp_path, [[7, 99], 2], "dev")
    data = audio_module(tmp_path, train="numbers.parquet" if is_file else Source(table), val="dev", predict="dev.wav")
    assert by_row(data.train_dataloader()) == [[1, 0, 1], [0, 1, 0]]
    assert by_row(data.val_dataloader()) == [[0, 1, 0], [1, 0, 0]]
    assert "1 label(s) that training lacks: '99'. They are left out." in caplog.text
    assert only_batch(data.predict_dataloader()).labels is None


@pytest.mark.parametrize(
    ("labels", "problem"),
    [
        ([["dog"], None], r"id '1': it has no labels.*Write \[\]"),
        ([[0, 1], [1, 0]], "may be a list of classes or a mark for each class"),
        ([[3, 3, 5], [1]], "not one class or a list of classes"),
        ([[["a"]], []], "not one class or a list of classes"),
    ],
)
def test_lists_that_could_mean_something_else_are_refused(tmp_path, labels, problem):
    write(tmp_path, labels)
    with pytest.raises(DataError, match=problem):
        list(audio_module(tmp_path).train_dataloader())


def test_a_resume_notices_a_changed_list(tmp_path):
    write(tmp_path, [["a", "b"], ["b"]])
    data = audio_module(tmp_path)
    list(data.train_dataloader())
    state = data.state_dict()
    write(tmp_path, [["a", "b"], ["a"]])
    with pytest.raises(DataError, match="differs in its original label column"):
        changed = audio_module(tmp_path)
        changed.load_state_dict(state)
        changed.train_dataloader()
