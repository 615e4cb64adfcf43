"""A second start fetches nothing that is unchanged, and never uses what has changed."""

import datetime
import email.utils
import gzip
import json
import os
import tracemalloc
import types

import pytest

from speech_datamodule.corpus.paths import Paths
from speech_datamodule.storage import versions
from speech_datamodule.storage.remote import Remote
from speech_datamodule.storage.versions import version_of
from speech_datamodule.util import cache
from tests.support.remote_data import levels, opened, parquet, put, shard, table_of, tar, texts, wav
from tests.support.servers import etag, serving


def last_modified(path):
    return {"Last-Modified": email.utils.formatdate(path.stat().st_mtime, usegmt=True)}


def write_sources(root, text, written):
    put(root / "m.tsv", table_of("a.wav", text=text))
    put(root / "data/train-00000-of-00001.parquet", parquet(1, text))
    put(root / "s.tar", shard(1, text))
    put(root / "nemo/audio_0.tar", tar({"a.wav": wav(1)}))
    put(root / "nemo/m.json", json.dumps({"audio_filepath": "a.wav", "text": text, "shard_id": 0}))
    put(root / "tree/a.wav", wav(1))
    put(root / "tree/a.txt", text)
    for path in root.rglob("*"):
        os.utime(path, (written, written))
    return ["m.tsv", "train", "s.tar", "nemo/m.json", "tree"]


@pytest.mark.parametrize("marks", [etag, last_modified])
def test_a_second_start_downloads_nothing_until_a_file_changes(tmp_path, marks):
    names = write_sources(root := tmp_path / "corpus", "old", 1e9)
    with serving(root, marks=marks, lists=True) as server:
        assert [texts(server.url, name) for name in names] == [["old"]] * 5 and sum(server.sizes) > 10_000
        server.sizes.clear()
        assert [texts(server.url, name) for name in names] == [["old"]] * 5 and server.sizes == []
        server.asked.clear()
        opened(server.url, "m.tsv"), opened(server.url, "s.tar")
        assert server.asked == [("HEAD", "/m.tsv"), ("HEAD", "/s.tar")]
        write_sources(root, "new", 1e9 + 1)
        assert [texts(server.url, name) for name in names] == [["new"]] * 5


def test_a_server_that_marks_no_version_is_read_again(tmp_path, caplog):
    names = write_sources(root := tmp_path / "corpus", "old", 1e9)
    with serving(root, lists=True) as server:
        first = [opened(server.url, name)[0].cached for name in names]
        assert [opened(server.url, name)[0].cached for name in names] == first
        write_sources(root, "new", 1e9)
        assert [texts(server.url, name) for name in names] == [["new"]] * 5
    assert "s.tar, so such shards are read at every start" in caplog.text


def test_a_signature_for_get_alone_costs_one_byte(tmp_path):
    put(tmp_path / "m.tsv", table_of("a.wav"))
    with serving(tmp_path, marks=etag, allows_head=False) as server:
        opened(server.url, "m.tsv")
        server.sizes.clear()
        assert texts(server.url, "m.tsv") == ["x"] and server.sizes == [1]


def test_kept_audio_does_not_outlive_its_tar_or_its_folder(tmp_path):
    with serving(tmp_path / "corpus", marks=etag, lists=True) as server:
        for level in (1, 2):
            put(tmp_path / "corpus/s.tar", shard(level))
            put(tmp_path / "corpus/tree/a.wav", wav(level))
            for name in ("s.tar", "tree") * 2:
                server.sizes.clear()
                assert levels(server.url, name, cache_gigabytes=1) == [level]
            assert server.sizes == []


def test_a_large_manifest_is_streamed_and_its_copy_is_read_again_only_if_touched(tmp_path, monkeypatch):
    put(tmp_path / "corpus/big.bin", bytes(64 << 20))
    checked, checksum = [], cache._checksum
    monkeypatch.setattr(cache, "_checksum", lambda path: checked.append(path) or checksum(path))
    with serving(tmp_path / "corpus", marks=lambda path: {"ETag": '"1"'}) as server:

        def copy():
            return Paths(server.url, cache.Cache(None), Remote(), 0).file("big.bin")

        tracemalloc.start()
        try:
            path, peak = copy(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 32 << 20 and checked
        checked.clear()
        assert copy() == path and checked == []
        with path.open("r+b") as file:
            file.write(b"damage")
        assert copy().read_bytes() == bytes(64 << 20)


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("m.tsv.gz", {}),
        ("m.tsv.gz", {"encode": gzip.compress}),
        ("m.tsv.gz", {"encode": gzip.decompress, "encoding": {}}),
        ("m.tsv", {"encode": gzip.compress}),
    ],
    ids=["as stored", "packed twice", "unpacked", "packed on the way"],
)
def test_content_encoding(tmp_path, name, sent):
    head, *lines = table_of("a.wav", "b.wav").encode().splitlines(keepends=True)
    # In several members, as bgzip writes it.
    put(tmp_path / name, b"".join(map(gzip.compress if name.endswith(".gz") else bytes, [head, *lines])))
    with serving(tmp_path, marks=etag, encodes=name, **sent) as server:
        assert texts(server.url, name) == texts(server.url, name) == ["x", "x"]
        assert server.requests == [(f"/{name}", 0)]


NOW = datetime.datetime(2030, 1, 1, tzinfo=datetime.timezone.utc).timestamp()


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(versions, "time", types.SimpleNamespace(time=lambda: NOW, sleep=(waits := []).append))
    return waits


@pytest.mark.parametrize("field", ["blob_id", "xet_hash", "generation", "ETag", "etag", "Content-MD5", "Digest"])
def test_each_file_systems_mark(field):
    assert version_of({"size": 1, field: "a"}) != version_of({"size": 1, field: "b"})


@pytest.mark.parametrize(
    "details",
    [{}, {"ETag": ""}, {"blob_id": None}, {"modify": "Jan 01 12:00"}, {"mtime": 0}, {"mtime": NOW + 60}],
)
def test_what_is_no_version(details, waits):
    assert version_of({"size": 1} | details) is None


def test_a_time_is_trusted_only_once_its_second_is_over(waits):
    now, before = (email.utils.formatdate(stamp, usegmt=True) for stamp in (NOW - 500, NOW - 501))
    assert version_of({"Last-Modified": before, "Date": now}) and waits.pop() == 0
    for mark in ("", 'W/"a"', f'"{int(NOW - 500):x}-1f"'):
        assert version_of({"Last-Modified": now, "Date": now, "ETag": mark}) and waits.pop() == 1
    assert version_of({"Last-Modified": now, "Date": now, "ETag": '"a"'}) and not waits
    assert version_of({"modify": "20300101000000"}) and waits.pop() == 2
    assert version_of({"mtime": datetime.datetime.fromtimestamp(NOW - 1, datetime.timezone.utc)}) and waits.pop() == 1
