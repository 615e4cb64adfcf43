"""`check`, `inspect` and `pack` on rows with no audio, with lists of clips and with arrays."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from speech_datamodule import DataError, Source, Task, read_manifest
from tests.support.chats import chat_module, chat_tokenizer, clip, said, text, write_clip, write_rows
from tests.support.corpora import noise
from tests.support.pairs import RATE, as_float, loaded, ramp, task_module, write_jsonl
from tests.support.tools import check, inspect, pack

SAMPLE = Path(__file__).parents[1] / "samples/pack-2"


def plain(value):
    """Tensors as values that can be compared."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return (value.dtype, value.shape, value.numpy().tobytes()) if hasattr(value, "dtype") else value


class Everything(Task):
    def load(self, row, draw):
        choices = row["choices"]
        return {
            "cells": [row.id, row["choices"], row["turns"], row["codes"]],
            "main": row.audio() if "audio" in row else None,
            "chosen": row.clips(choices[draw.generator("choice").integers(len(choices))])[0].audio(channels="all"),
            "nested": [one.audio(8000) for one in row.clips(row["turns"][0]["content"])],
            "enrolment": row.audio("enrolment", aligned=False, start=0.1),
            "arrays": [row.array("codes"), row.array("units")],
        }

    def collate(self, items):
        return items

    def lengths(self, split):
        return split.clip_seconds("choices")


def write_corpus(root):
    root.mkdir()
    for number in range(4):
        soundfile.write(root / f"{number}.wav", noise(4000 + 100 * number, number), RATE)
    soundfile.write(root / "two.ogg", np.stack([noise(9000, 5), noise(9000, 6)], axis=1), 22050)
    np.save(root / "units.npy", np.arange(6, dtype=np.uint16).reshape(2, 3))
    inside = {"bytes": (root / "3.wav").read_bytes(), "path": "gone.wav"}
    rows = [
        {
            "id": str(number),
            "audio": "0.wav" if number else None,
            "choices": [{"path": f"{k}.wav", "start": 0.01 * number} for k in range(3)] + [{"path": "two.ogg"}],
            "turns": [{"content": [{"audio": inside, "channel": None, "start": None}]}],
            "enrolment": "1.wav",
            "codes": [[number, 1], [2, 3]],
            "units": "units.npy",
        }
        for number in range(3)
    ]
    rows[1]["turns"][0]["content"].append({"audio": {"bytes": None, "path": "two.ogg"}, "channel": 1, "start": 0.1})
    table = pa.Table.from_pylist(rows)
    table = table.set_column(5, "codes", table["codes"].cast(pa.list_(pa.list_(pa.int16()))))
    pq.write_table(table, root / "train.parquet")
    return root


def epochs(data, count=6):
    return [plain(list(data.train_dataloader())) for _ in range(count)]


def test_a_pack_needs_no_other_file_and_gives_the_same_batches(tmp_path):
    root = write_corpus(tmp_path / "corpus")
    data = task_module(root, Everything(), train="train.parquet")
    expected = epochs(data)
    assert len({item["chosen"] for (batch,) in expected for item in batch}) > 6
    (first,) = pack(task_module(root, Everything(), train="train.parquet"), tmp_path / "first").values()
    shutil.rmtree(root)
    shutil.rmtree(tmp_path / "user-cache")
    assert epochs(task_module(tmp_path, Everything(), train=first)) == expected
    assert epochs(task_module(tmp_path, Everything(), train=Source(read_manifest(first)))) == expected
    (second,) = pack(task_module(tmp_path, Everything(), train=first), tmp_path / "second").values()
    # Packing again replaces a pack whose first row has no audio.
    pack(task_module(tmp_path, Everything(), train=first), tmp_path / "second")
    shutil.rmtree(first.parent)
    assert epochs(task_module(tmp_path, Everything(), train=second)) == expected


def test_the_sample_of_the_second_format_opens():
    def load(row, draw):
        return row["audios"], row.audios("audios"), row.array("codes"), row.array("units"), "audio" in row

    ((cell, (span,), codes, units, has_audio),) = loaded(SAMPLE, load).values()
    assert (cell, has_audio) == ([{"path": "a.wav", "start": 0.005}], False)
    assert np.array_equal(span, as_float(ramp(160))[80:])
    assert (codes.numpy().dtype, codes.tolist()) == (np.int16, [[1, 2], [3, 4]])
    assert (units.numpy().dtype, units.tolist()) == (np.uint8, [5, 6])


def test_a_damaged_array_in_a_pack_and_one_too_large_for_it_are_refused(tmp_path):
    (tmp_path / "train.tsv").write_text((SAMPLE / "train.tsv").read_text().replace("AAA8aTIC", "AAA8aTID"))
    with pytest.raises(DataError, match="line 2: array:codes is not an array"):
        loaded(tmp_path, lambda row, draw: 0)
    data = task_module(tmp_path, Lists(), train=Source(pa.table({"audios": [None], "codes": [np.zeros(100_000)]})))
    with pytest.raises(DataError, match=r"over the limit.*save its arrays as \.npy files"):
        pack(data, tmp_path / "packed")


class Lists(Task):
    def load(self, row, draw):
        return row.audios("audios"), row.array("codes")

    def collate(self, items):
        return items


def findings(data, output):
    check(data, output)
    found = json.loads((output / "report.json").read_text())["findings"]
    return {(one["id"], one["kind"]): one["message"] for one in found}


def test_check_reads_every_clip_and_array(tmp_path):
    for name, samples in {"a": noise(4000, 0), "b": noise(4000, 1), "quiet": np.zeros(4000)}.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE)
    shutil.copy(tmp_path / "b.wav", tmp_path / "copy.wav")
    rows = [
        {"id": "text", "audios": []},
        {"id": "good", "audios": ["a.wav"], "text": "yes"},
        {"id": "silent", "audios": ["a.wav", "quiet.wav"]},
        {"id": "missing", "audios": ["a.wav", "absent.wav"]},
        {"id": "long", "audios": [{"path": "a.wav", "end": 3}]},
        {"id": "ragged", "audios": [], "codes": [[1], []]},
        {"id": "leak", "audios": ["b.wav"]},
    ]
    write_jsonl(tmp_path / "train.jsonl", [{"codes": [1]} | row for row in rows])
    write_jsonl(tmp_path / "dev.jsonl", [{"id": "dev", "audios": ["copy.wav"], "codes": [1]}, {"id": "t", "codes": 1}])
    found = findings(task_module(tmp_path, Lists(), val="dev"), tmp_path / "report")
    assert found.keys() == {
        ("silent", "silent"),
        ("missing", "unreadable"),
        ("long", "wrong length"),
        ("ragged", "unreadable"),
        ("leak", "shared audio"),
    }
    assert found["silent", "silent"].startswith("quiet.wav: ")


def test_inspect_plays_the_clips_and_shows_the_cells(tmp_path):
    soundfile.write(tmp_path / "a.wav", noise(4000, 0), RATE)
    table = pa.table({"audios": [["a.wav", "a.wav"], []], "codes": pa.array([[1, 2], [3]], pa.list_(pa.int16()))})
    inspect(task_module(tmp_path, Lists(), train=Source(table), batching={"max_rows": 1}), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<audio") == 2
    assert "codes: int16 of shape (2,)" in page
    assert ">0.0% in all" in page


def test_the_commands_work_on_conversations(tmp_path):
    root = tmp_path / "corpus"
    chat_tokenizer().save_pretrained(model := tmp_path / "model")
    first, second = write_clip(root, "a.wav", 8000), write_clip(root, "b.wav", 16000)
    nemo = [
        {"from": "User", "type": "audio", "value": second, "duration": 0.25},
        {"from": "Assistant", "type": "text", "value": "no"},
    ]
    rows = [
        {"messages": said("Hello", "Hi")},
        {"messages": said([clip(first), text("and"), clip(second, start=0.5)], "yes")},
        {"messages": said("<audio> or <audio>", "both"), "audios": [second, first]},
        {"conversations": nemo},
        {"audio": first, "text": "one"},
    ]
    write_rows(root, rows)
    assert findings(chat_module(root, model), tmp_path / "report") == {}
    inspect(chat_module(root, model, batching={"max_rows": 1}), tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<audio ") == 6

    def batches(data):
        return [plain([one.ids, one.input_ids, one.labels, one.inputs]) for one in data.train_dataloader()]

    expected = batches(chat_module(root, model))
    (manifest,) = pack(chat_module(root, model), tmp_path / "packed").values()
    (root / second).unlink()
    assert findings(chat_module(root, model), tmp_path / "report").keys() == {(k, "unreadable") for k in "123"}
    shutil.rmtree(root)
    assert batches(chat_module(tmp_path, model, train=manifest)) == expected
