"""A table of `read_manifest`, saved as Parquet, is an index of its shards."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from speech_datamodule import DataError, Source, read_manifest
from speech_datamodule.util.errors import ChangedError
from tests.support.remote_data import put, tar
from tests.support.servers import etag, serving
from tests.support.shards import KINDS, clip, expected, served, started, write_compressed, write_idx, write_webdataset

SAMPLE = Path(__file__).parents[1] / "samples/index-1"
IN_PLACE = [kind for kind in KINDS if kind != "compressed"]


@pytest.fixture
def server(tmp_path):
    (tmp_path / "www").mkdir()
    with serving(tmp_path / "www", marks=etag, lists=True) as server:
        yield server


def publish(server, kind, *, below="", by_url=True):
    write, name = KINDS[kind]
    for number in range(3):
        write(server.folder / "old" / below, number)
    table = read_manifest(f"{server.url if by_url else 'www'}/old/{below}{name}", cache_dir="publisher")
    pq.write_table(table, server.folder / "old/index.parquet")
    server.asked.clear()
    server.requests.clear()
    return table


def downloads(server):
    return [path for path, _ in server.requests]


def files_in_shard(kind):
    return 1 if kind in ("webdataset", "parquet") else 2


def marks_of_each_copy(path):
    return {"ETag": f'"{path.stat().st_ino} {path.stat().st_mtime_ns}"'}


@pytest.mark.parametrize("kind", IN_PLACE)
def test_another_machine_asks_only_for_the_index_and_the_versions(server, kind):
    publish(server, kind)
    data = started(f"{server.url}/old/index.parquet")
    assert downloads(server) == ["/old/index.parquet"] and len(server.asked) == 2 + 3 * files_in_shard(kind)
    assert served(data) == expected(range(3))


@pytest.mark.parametrize("kind", IN_PLACE)
@pytest.mark.parametrize(("below", "by_url", "marks"), [("", True, etag), ("é 1/b/", False, marks_of_each_copy)])
def test_the_paths_survive_a_move(server, kind, below, by_url, marks):
    server.marks = marks
    publish(server, kind, below=below, by_url=by_url)
    shutil.copytree(server.folder / "old", server.folder / "new")
    data = started(f"{server.url}/new/index.parquet")
    assert downloads(server) == ["/new/index.parquet"] and len(server.asked) < 15 + 3 * files_in_shard(kind)
    # The original was still there at the start, but is not what is read.
    shutil.rmtree(server.folder / "old")
    assert served(data) == expected(range(3)) == served(started("www/new/index.parquet"))


def test_further_audio_moves_too(server):
    def audio(level):
        return {"bytes": clip(level), "path": None}

    (server.folder / "öld").mkdir()
    rows = [{"audio": audio(1), "clean": audio(2), "turns": [{"say": 'a "b" c:1:2', "audio": audio(3)}], "text": "a"}]
    pq.write_table(pa.Table.from_pylist(rows), server.folder / "öld/s.parquet", compression="none")
    put(server.folder / "öld/s.tar", tar({"u.mix.wav": clip(1), "u.clean.wav": clip(2)}))
    tables = {"table": "öld/s.parquet", "tar": Source("öld/s.tar", manifest={"columns": {"audio": "mix.wav"}})}
    before = {name: read_manifest(split, root="www") for name, split in tables.items()}
    for name, table in before.items():
        pq.write_table(table, server.folder / f"öld/{name}.parquet")
    (server.folder / "öld").rename(server.folder / "nëw")
    for name, table in before.items():
        moved = read_manifest(f"{server.url}/nëw/{name}.parquet").drop_columns(["_shards"]).to_pylist()
        text = json.dumps(table.drop_columns(["_shards"]).to_pylist(), ensure_ascii=False)
        assert text.count("öld") >= 3
        assert moved == json.loads(text.replace(f"{server.folder}/öld", f"{server.url}/nëw"))


@pytest.mark.parametrize("kind", ["webdataset", "parquet", "nemo", "shar"])
@pytest.mark.parametrize("where", ["in place", "after a move", "on a disk"])
@pytest.mark.parametrize("text", ["T", "a much longer text" * 1000], ids=["same size", "longer"])
def test_a_shard_that_has_changed_is_named_at_the_start(server, kind, where, text):
    publish(server, kind)
    folder = "old" if where == "in place" else "new"
    (server.folder / "old").rename(server.folder / folder)
    KINDS[kind][0](server.folder / folder, 1, text)
    with pytest.raises(DataError, match=r"1\.\w+' changed after .*index.parquet was made. Save the table"):
        started(f"{'www' if where == 'on a disk' else server.url}/{folder}/index.parquet")


@pytest.mark.parametrize("kind", ["webdataset", "parquet"])
def test_a_shard_that_is_only_uploaded_again_is_compared_once(server, kind):
    server.marks = marks_of_each_copy
    publish(server, kind)
    KINDS[kind][0](server.folder / "old", 1)
    for _ in range(2):
        data = started(f"{server.url}/old/index.parquet")
    assert [path.rpartition(".")[0] for path in downloads(server)] == ["/old/index", "/old/s1"]
    assert served(data) == expected(range(3))


@pytest.mark.parametrize("kind", ["nemo", "shar"])
def test_manifests_need_not_be_published_with_their_tars(server, kind):
    publish(server, kind)
    shutil.copytree(server.folder / "old", server.folder / "new", ignore=shutil.ignore_patterns("*.json*"))
    KINDS[kind][0](server.folder / "old", 1, "another text")
    server.asked.clear()
    assert served(started(f"{server.url}/new/index.parquet")) == expected(range(3))
    assert all(path.startswith("/new/") for _, path in server.asked)


@pytest.mark.parametrize("gigabytes", [None, 1])
def test_other_audio_is_never_served_where_versions_say_nothing(server, gigabytes):
    def write(levels):
        # The clips differ only in one sample, far from either end.
        clips = [clip(0, 8000)[:9000] + bytes([level]) + bytes(7043) for level in levels]
        put(server.folder / "s.tar", tar({f"u{row}.wav": one for row, one in enumerate(clips)}))

    write([1, 2])
    pq.write_table(read_manifest("www/s.tar"), server.folder / "index.parquet")
    write([2, 1])
    data = started(f"{server.url}/index.parquet", on_error="skip", extras=[], remote={"cache_gigabytes": gigabytes})
    with pytest.raises(ChangedError, match=r"s\.tar.*has changed since it was indexed"):
        list(data.test_dataloader())
    with pytest.raises(DataError, match=r"s\.tar' changed after"):
        started("www/index.parquet")


def test_a_leak_is_found_between_an_index_and_its_folder_with_an_idx(server):
    publish(server, "shar")
    for path in server.folder.glob("old/*.tar"):
        write_idx(path)
    with pytest.raises(DataError, match=r"^2 of the 2 row.*as 2 row"):
        started(Source("www/old", where="id in ['u2', 'u7']"), train="www/old/index.parquet").test_dataloader()


def test_a_missing_shard_is_named_unless_no_row_is_in_it(server):
    table = publish(server, "webdataset")
    (server.folder / "old/s1.tar").unlink()
    for split in (f"{server.url}/old/index.parquet", Source(table)):
        with pytest.raises(DataError, match=r"has rows in .*s1\.tar, but there is no such file"):
            started(split)
    others = table.filter(pc.invert(pc.match_substring(table["audio"], "s1.tar")))
    assert served(started(Source(others))) == expected([0, 2])


def test_a_table_whose_paths_were_rewritten_by_hand_still_works(server):
    table = publish(server, "webdataset", by_url=False)
    (server.folder / "old").rename(server.folder / "new")
    table = table.set_column(1, "audio", pc.replace_substring(table["audio"], "/old/", "/new/"))
    assert served(started(Source(table))) == expected(range(3))


def test_joined_and_shuffled_indexes_need_no_metadata(server):
    for number in range(2):
        write_webdataset(server.folder / f"old/{number}", number)
    both = pa.concat_tables(read_manifest(f"{server.url}/old/{number}") for number in range(2))
    pq.write_table(both.take([5, 0, 3, 1, 4, 2]).replace_schema_metadata(None), server.folder / "old/index.parquet")
    (server.folder / "old").rename(server.folder / "new")
    server.requests.clear()
    data = started(f"{server.url}/new/index.parquet")
    assert downloads(server) == ["/new/index.parquet"] and served(data) == expected(range(2))


def test_an_index_elsewhere_keeps_its_paths_though_a_shard_there_has_the_same_name(server, tmp_path):
    table = publish(server, "webdataset")
    put(tmp_path / "mine/s0.tar", tar({"a.wav": clip(50)}))
    pq.write_table(table, "mine/index.parquet")
    assert served(started("mine/index.parquet")) == expected(range(3))


@pytest.mark.parametrize("name", ["index", "train"])
def test_an_index_among_its_parquet_shards_does_not_double_their_rows(server, name):
    publish(server, "parquet")
    (server.folder / "old/index.parquet").rename(server.folder / f"old/{name}.parquet")
    with pytest.raises(DataError, match=f"{name}.parquet is a saved table of read_manifest.*twice"):
        started(f"{server.url}/old")


def test_an_index_of_unpacked_audio_is_refused_on_another_machine(tmp_path):
    write_compressed(tmp_path, 0)
    pq.write_table(read_manifest("s0.parquet", cache_dir="publisher"), "index.parquet")
    assert served(started("index.parquet")) == expected([0])
    shutil.rmtree("publisher")
    with pytest.raises(DataError, match=r"unpacked into a cache.*Name its Parquet files"):
        started("index.parquet")


@pytest.mark.parametrize(
    ("column", "cell", "problem"),
    [
        ("_clips", "0 512", "_clips is not as read_manifest wrote it"),
        ("_clips", "7 512 1 1 0 1 1", "_clips is not as read_manifest wrote it"),
        ("_shards", "[1]", "_shards is not as read_manifest wrote it"),
        ("_shards", '{"format": 2}', "later release"),
    ],
)
def test_a_damaged_description_is_refused(server, column, cell, problem):
    table = publish(server, "webdataset")
    table = table.set_column(table.column_names.index(column), column, pa.repeat(cell, len(table)))
    with pytest.raises(DataError, match=problem):
        started(Source(table))


def test_a_saved_table_keeps_what_alters_its_audio(tmp_path):
    put(tmp_path / "a.wav", clip(100, 16000))
    source = {"type": "file", "channels": [0], "source": "a.wav"}
    halved = [{"name": "Volume", "kwargs": {"factor": 0.5}}]
    recording = {"id": "r", "sources": [source], "sampling_rate": 16000, "duration": 1, "transforms": halved}
    span = {"id": "a", "start": 0, "duration": 1, "channel": 0}
    put(tmp_path / "cuts.jsonl", json.dumps(span | {"recording": recording, "supervisions": [span | {"text": "x"}]}))
    put(tmp_path / "spans.csv", "ID,duration,wav,start,stop,wrd\na,0.25,a.wav,4000,8000,x\n")
    for name, row in {"cuts.jsonl": ("x", 50, 16000), "spans.csv": ("x", 100, 4000)}.items():
        pq.write_table(read_manifest(name), f"{name}.parquet")
        assert served(started(f"{name}.parquet")) == {"a": row}


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_index_of_format_1_opens(server, is_remote):
    """It was made of one tar and one Parquet file. Their digests are compared locally, and their rows by URL."""
    shutil.copytree(SAMPLE, server.folder, dirs_exist_ok=True)
    found = served(started(f"{server.url if is_remote else 'www'}/index.parquet"))
    assert found == {"a": ("one", 1, 1600), "b": ("two", 2, 2400)}
