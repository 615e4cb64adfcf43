"""Cells that hold arrays, and other nested values."""

import hashlib
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

from speech_datamodule import DataError, Source, read_manifest
from tests.support.corpora import open_state
from tests.support.pairs import RATE, Calling, as_float, loaded, ramp, task_module, write_jsonl

CODES = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
WAYS = ["parquet", "table", "read_manifest", "read_manifest and parquet"]


def split_of(root, table, way):
    pq.write_table(table, root / "rows.parquet", row_group_size=2)
    if way.startswith("read_manifest"):
        table = read_manifest("rows.parquet", root=root)
        pq.write_table(table, root / "rows.parquet")
    return "rows.parquet" if way.endswith("parquet") else Source(table)


def assert_same(tensor, expected):
    expected = torch.from_numpy(np.array(expected))
    assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
    assert torch.equal(tensor, expected)


@pytest.mark.parametrize("way", WAYS)
def test_arrows_lists_keep_their_type_and_shape(tmp_path, way):
    codes = [CODES[0], CODES[1, :, :2], CODES[0, :, :0]]
    columns = {
        "codes": pa.array([one.tolist() for one in codes], pa.large_list(pa.list_(pa.int16()))),
        "deep": pa.array([CODES.tolist()] * 3, pa.list_(pa.list_(pa.list_(pa.uint8(), 4)))),
        "speaker_vector": pa.array([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]], pa.list_(pa.float32(), 2)),
        "mask": pa.array([[True], [False, True], []]),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([*CODES, CODES[0]])),
    }
    table = pa.table({"id": ["0", "1", "2"], **columns})
    found = loaded(
        tmp_path,
        lambda row, draw: {name: (row.array(name), row[name]) for name in columns},
        split_of(tmp_path, table, way),
    )
    for row in range(3):
        arrays = {name: array for name, (array, _) in found[str(row)].items()}
        assert_same(arrays["codes"], codes[row])
        assert_same(arrays["deep"], CODES.astype(np.uint8))
        assert_same(arrays["speaker_vector"], np.float32([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]][row]))
        assert_same(arrays["mask"], np.array([[True], [False, True], []][row], bool))
        assert_same(arrays["tensor"], CODES[row % 2])
        assert {name: cell for name, (_, cell) in found[str(row)].items()} == {
            name: column[row].as_py() for name, column in columns.items()
        }


@pytest.mark.parametrize("way", WAYS)
def test_cells_with_no_one_shape_are_still_cells_but_are_not_arrays(tmp_path, way):
    cells = [[[1], [2, 3]], None, [[1, None]], [[4, 5]], [None, [1]]]
    table = pa.table({"id": list("abcde"), "codes": pa.array(cells, pa.list_(pa.list_(pa.int8())))})
    split = split_of(tmp_path, table, way)
    assert loaded(tmp_path, lambda row, draw: row["codes"], split) == dict(zip("abcde", cells, strict=True))
    (array,) = loaded(tmp_path, lambda row, draw: row.array("codes"), split, on_error="skip").values()
    assert_same(array, np.int8([[4, 5]]))
    with pytest.raises(DataError, match="its column 'codes' holds"):
        loaded(tmp_path, lambda row, draw: row.array("codes"), split)


def test_a_source_selects_by_a_list_of_numbers(tmp_path):
    pq.write_table(pa.table({"id": ["a", "b"], "tags": [[1, 2], [3]]}), tmp_path / "rows.parquet")
    source = Source("rows.parquet", where="3 in tags")
    assert loaded(tmp_path, lambda row, draw: row.array("tags").tolist(), source) == {"b": [3]}


def test_arrays_in_json_and_in_files(tmp_path):
    np.save(tmp_path / "a.npy", CODES)
    np.save(tmp_path / "b.npy", np.asfortranarray(CODES[0].astype(">f2")))
    np.save(tmp_path / "c.npy", CODES[0] > 3)
    entries = {
        "float": b"\0BFM " + struct.pack("<bibi2f", 4, 1, 4, 2, 0.5, 1.5),
        "double": b"\0BDV " + struct.pack("<bi2d", 4, 2, 0.1, 0.2),
        "lists": b"\0B" + struct.pack("<bibibibibi", 4, 2, 4, 1, 4, 7, 4, 1, 4, 8),
        "text": b"3 -1 4 \n",
        "whole": b"\0B" + struct.pack("<bibibi", 4, 2, 4, 7, 4, -8),
    }
    ark = b"".join(key.encode() + b" " + entry for key, entry in entries.items())
    (tmp_path / "a.ark").write_bytes(ark)
    places = {key: f"a.ark:{ark.index(entry)}" for key, entry in entries.items()}
    expected = [
        ([[1, 2], [3, 4]], np.int64([[1, 2], [3, 4]])),
        ([0.1, 2], np.float64([0.1, 2])),
        ("[1, 2]", np.int64([1, 2])),
        ([], np.int64([])),
        ("a.npy", CODES),
        ("a.npy[1:1]", CODES[1:]),
        ("b.npy", CODES[0].astype(np.float16)),
        ("c.npy", CODES[0] > 3),
        (places["float"], np.float32([[0.5, 1.5]])),
        (places["double"], np.float64([0.1, 0.2])),
        (places["text"], np.int32([3, -1, 4])),
        (places["whole"], np.int32([7, -8])),
    ]
    write_jsonl(tmp_path / "train.jsonl", [{"id": k, "codes": cell} for k, (cell, _) in enumerate(expected)])
    found = loaded(tmp_path, lambda row, draw: row.array("codes"))
    for number, (_, array) in enumerate(expected):
        assert_same(found[str(number)], array)
    for cell, problem in [
        (places["lists"], "not a Kaldi vector of whole numbers"),
        ("a.ark:1", "no Kaldi matrix or vector starts there"),
        ("train.jsonl", r"not a \.npy file"),
        ("absent.npy", "no such file"),
        (["a", "b"], "Put lists of numbers there"),
    ]:
        write_jsonl(tmp_path / "train.jsonl", [{"id": "a", "codes": cell}])
        with pytest.raises(DataError, match=f"id 'a': .*{problem}"):
            loaded(tmp_path, lambda row, draw: row.array("codes"))


@pytest.mark.parametrize("is_released", [False, True])
def test_a_resume_notices_a_change_in_an_array_and_nothing_else(tmp_path, is_released):
    def module(cells):
        pq.write_table(pa.table({"id": ["a", "b"], "codes": cells}), tmp_path / "train.parquet")
        return task_module(tmp_path, Calling(lambda row, draw: row.id), train="train.parquet")

    cells = [[[0.5, 1e-7]], None]
    data = module(cells)
    next(iter(data.train_dataloader()))
    state = open_state(data)
    if is_released:
        # Release 0.1.0 hashed the sizes and then the text of each cell's JSON.
        texts = [json.dumps(cell).encode() for cell in cells]
        digest = hashlib.sha1(np.int32(list(map(len, texts))).tobytes() + b"".join(texts)).hexdigest()[:24]
        state["fingerprint"]["data"][0]["columns"]["codes"] = digest

    def resume(cells):
        data = module(cells)
        data.load_state_dict(state)
        return len(data.train_dataloader())

    assert resume(cells) == 1
    with pytest.raises(DataError, match="differs in its codes column"):
        resume([[[0.5, 2e-7]], None])


@pytest.mark.parametrize("is_saved", [False, True])
def test_nested_cells_come_through_read_manifest_unchanged(tmp_path, is_saved):
    rows = [
        {"parts": [{"type": "audio", "audio": "a.wav"}, {"type": "text", "text": None}], "any": 1, "audio": ["a.wav"]},
        {"parts": [{"text": "b", "type": "text"}], "any": "1", "audio": str(tmp_path / "a.wav")},
    ]
    rows = [row | {"id": str(k), "turn": {"role": "user"}} for k, row in enumerate(rows)]
    soundfile.write(tmp_path / "a.wav", ramp(800), RATE)
    write_jsonl(tmp_path / "train.jsonl", rows)
    table = read_manifest("train.jsonl", root=tmp_path)
    assert table["turn"].to_pylist() == [{"role": "user"}] * 2
    pq.write_table(table, tmp_path / "saved.parquet")
    found = loaded(
        tmp_path,
        lambda row, draw: ({name: row[name] for name in rows[0]}, len(row.audios("audio")[0])),
        "saved.parquet" if is_saved else Source(table),
    )
    assert json.dumps([found["0"], found["1"]]) == json.dumps([(row, 800) for row in rows])


@pytest.mark.parametrize("way", WAYS)
def test_lists_of_audio_inside_parquet(tmp_path, way):
    soundfile.write(tmp_path / "a.wav", ramp(800), RATE)
    inside = {"bytes": (tmp_path / "a.wav").read_bytes(), "path": "absent.wav"}
    part = {"type": "audio", "audio": inside, "start": 0.025}
    row = {
        "id": "a",
        "audio": [inside, {"bytes": None, "path": str(tmp_path / "a.wav")}],
        "single": inside,
        "spans": [inside | {"end": 0.025}],
        "decoded": [{"array": [0.0, 0.5, -0.5], "sampling_rate": RATE}],
        "messages": [{"role": "user", "content": [{"type": "text", "audio": None, "start": None}, part]}],
        "pictures": [{"bytes": b"\x89PNG", "path": None}],
    }

    def load(row, draw):
        assert np.array_equal(row.audio("single", aligned=False), as_float(ramp(800)))
        (clip,) = row.clips(row["messages"][0]["content"][1])
        return [*row.audios("audio"), *row.audios("spans"), *row.audios("decoded"), clip.audio()], "pictures" in row

    sounds, has_pictures = loaded(tmp_path, load, split_of(tmp_path, pa.Table.from_pylist([row]), way))["a"]
    whole = as_float(ramp(800))
    for sound, expected in zip(sounds, [whole, whole, whole[:400], [0, 0.5, -0.5], whole[400:]], strict=True):
        assert np.array_equal(sound, expected)
    assert not has_pictures


@pytest.mark.parametrize("is_released", [False, True])
def test_a_resume_follows_further_audio_inside_parquet(tmp_path, is_released):
    def module(samples, compression):
        soundfile.write(tmp_path / "a.wav", ramp(samples), RATE)
        rows = [
            {"id": name, "audio": "a.wav", "duration": 1, "clean": (tmp_path / "a.wav").read_bytes()} for name in "ab"
        ]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet", compression=compression)
        return task_module(tmp_path, Calling(lambda row, draw: row.id), train="train.parquet")

    data = module(800, "none")
    next(iter(data.train_dataloader()))
    state = open_state(data)
    columns = state["fingerprint"]["data"][0]["columns"]
    if is_released:
        # Release 0.1.0 hashed the places of its own copies.
        texts = [b"<embedded>:0:1644", b"<embedded>:1644:1644"]
        assert "clean" in columns
        columns["clean"] = hashlib.sha1(np.int32(list(map(len, texts))).tobytes() + b"".join(texts)).hexdigest()[:24]

    def resume(*arguments):
        data = module(*arguments)
        data.load_state_dict(state)
        return len(data.train_dataloader())

    assert resume(800, "none") == resume(800, "zstd") == len(data.train_dataloader())
    if not is_released:
        with pytest.raises(DataError, match="differs in its clean column"):
            resume(900, "none")
