"""Parquet files, Arrow tables and saved datasets: their arrays, their types and their damage."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from speech_datamodule import DataError, Source, read_manifest
from tests.formats.test_more_layouts import encoded, served, sound, write


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


@pytest.fixture
def samples(root):
    return sound(root / "a.wav", 0, 8000).astype(np.int16)


def stored(root, table, route="parquet"):
    if route == "table":
        return Source(table, name="m")
    pyarrow.parquet.write_table(table, root / "m.parquet")
    return "m.parquet"


def with_array(values, kind, rate=16000):
    fields = [pa.array([values], kind), pa.array([rate], pa.int64()), pa.array(["a.wav"])]
    return pa.table({"audio": pa.StructArray.from_arrays(fields, ["array", "sampling_rate", "path"]), "text": ["a"]})


@pytest.mark.parametrize("route", ["parquet", "table"])
@pytest.mark.parametrize(("kind", "scale"), [(pa.int16(), 1), (pa.int64(), 1), (pa.float32(), 2**-15)])
def test_an_array_is_served_and_not_the_file_that_it_was_cut_from(root, samples, route, kind, scale):
    table = with_array((samples[:4000] * scale).tolist(), pa.list_(kind))
    (row,) = served(root, stored(root, table, route))
    assert row.samples.tolist() == samples[:4000].tolist()


@pytest.mark.parametrize(
    ("values", "kind", "rate", "message"),
    [
        ([70000, 0, 1], pa.list_(pa.int32()), 16000, "full scale is unknown"),
        ([128, 127, 129], pa.list_(pa.uint8()), 16000, "full scale is unknown"),
        ([0.1, 0.2], pa.list_(pa.float32()), None, "sampling_rate is None"),
        ([], pa.list_(pa.float32()), 16000, "not numbers in the shape"),
        ([0.1, None, 0.1], pa.list_(pa.float32()), 16000, "not numbers in the shape"),
        ([[0.1, 0.2]] * 500, pa.list_(pa.list_(pa.float32())), 16000, "not numbers in the shape"),
    ],
)
def test_an_unusable_array_does_not_give_way_to_its_path(root, samples, values, kind, rate, message):
    with pytest.raises(DataError, match=f"row 1 of m.parquet: its array .*{message}"):
        read_manifest(stored(root, with_array(values, kind, rate)), root=root)


@pytest.mark.parametrize("route", ["parquet", "table"])
def test_times_of_any_type_are_read(root, samples, route):
    moment = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))
    columns = {
        "audio": ["a.wav"],
        "text": ["a"],
        "start": pa.array([125], pa.duration("ms")),
        "duration": pa.array([250_000_000], pa.duration("ns")),
        "recorded": moment,
        "never": pa.array([2**60], pa.timestamp("ms")),
        "abroad": pa.array([2], pa.timestamp("ms", "No/Where")),
        "hour": pa.array([1], pa.time64("ns")),
        "edits": pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([moment], ["at"])),
        "marks": pa.MapArray.from_arrays([0, 1], pa.array(["a"]), moment),
    }
    split = stored(root, pa.table(columns), route)
    assert served(root, split)[0].samples.tolist() == samples[2000:6000].tolist()
    assert read_manifest(split, root=root)["recorded"].to_pylist() == ["2023-11-14 22:13:20.123456"]


@pytest.mark.parametrize("place", [4, 3000, -400])
def test_damage_anywhere_names_the_parquet_file(root, samples, place):
    table = pa.table({"audio": [encoded(samples)], "text": ["a"]})
    pyarrow.parquet.write_table(table, root / "m.parquet", compression="none", write_page_checksum=True)
    content = bytearray((root / "m.parquet").read_bytes())
    content[place : place + 399] = bytes(399)
    (root / "m.parquet").write_bytes(content)
    with pytest.raises(DataError, match=r"m\.parquet is (damaged|not a whole)"):
        read_manifest("m.parquet", root=root)


def test_two_columns_of_one_name_are_refused(root, samples):
    with pytest.raises(DataError, match="two columns with the same name"):
        read_manifest(stored(root, pa.table({"audio": ["a.wav"], "text": ["a"], "Text": ["b"]})), root=root)


def save(folder, samples, texts):
    """Writes a shard for each text, as `save_to_disk` does."""
    features = {"speech": {"_type": "Audio"}, "speaker": {"_type": "ClassLabel", "names": ["ann", "bo"]}}
    names = [f"data-{number:05}-of-{len(texts):05}.arrow" for number in range(len(texts))]
    write(folder / "state.json", {"_data_files": [{"filename": name} for name in names]})
    write(folder / "dataset_info.json", {"features": features})
    for number, name in enumerate([*names, "cache-1f.arrow"]):
        audio = {"bytes": encoded(samples[number:]), "path": "gone.wav"}
        row = {"speech": audio, "text": [*texts, "mapped"][number], "speaker": number % 2}
        table = pa.Table.from_pylist([row], metadata={"huggingface": json.dumps({"info": {"features": features}})})
        with pa.ipc.new_stream(str(folder / name), table.schema) as writer:
            writer.write_table(table)


def test_a_saved_dataset_gives_the_rows_that_its_state_lists(root, samples):
    save(root / "saved", samples, ["a", "b"])
    rows = [(row.text, row.speaker, row.samples.tolist()) for row in served(root, "saved")]
    assert rows == [("a", "ann", samples.tolist()), ("b", "bo", samples[1:].tolist())]
    assert read_manifest("saved/cache-1f.arrow", root=root)["text"].to_pylist() == ["mapped"]


def test_a_saved_dataset_dict_is_read_by_split(root, samples):
    save(root / "saved/train", samples, ["a"])
    write(root / "saved/dataset_dict.json", {"splits": ["train"]})
    assert read_manifest("saved", root=root)["text"].to_pylist() == ["a"]
    save(root / "saved/test", samples, ["b"])
    write(root / "saved/dataset_dict.json", {"splits": ["train", "test"]})
    assert read_manifest("test", root=root / "saved")["text"].to_pylist() == ["b"]
    with pytest.raises(DataError, match=r"splits 'train', 'test'.*saved/train"):
        read_manifest("saved", root=root)


def test_a_saved_dataset_is_read_by_url(root, samples):
    fsspec = pytest.importorskip("fsspec")
    save(root / "saved/train", samples, ["a", "b"])
    write(root / "saved/dataset_dict.json", {"splits": ["train", "test"]})
    fsspec.filesystem("memory").put(str(root / "saved"), f"/{root.parent.name}", recursive=True)
    assert read_manifest(f"memory://{root.parent.name}/train")["text"].to_pylist() == ["a", "b"]
    with pytest.raises(DataError, match=f"as in memory://{root.parent.name}/train"):
        read_manifest(f"memory://{root.parent.name}")


@pytest.mark.parametrize("kept", [None, 0, 3000, -8])
def test_a_saved_shard_that_is_missing_or_cut_is_named(root, samples, kept):
    save(root / "saved", samples, ["a", "b"])
    shard = root / "saved/data-00001-of-00002.arrow"
    shard.write_bytes(shard.read_bytes()[:kept])
    if kept is None:
        shard.unlink()
    with pytest.raises(DataError, match=r"data-00001-of-00002\.arrow"):
        read_manifest("saved", root=root)
