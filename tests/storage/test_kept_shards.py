"""Shards that fit `cache_gigabytes` are fetched whole, once for a node."""

import collections
import errno
import multiprocessing
import random
import shutil

import pytest

from speech_datamodule import Remote, SpeechToTextDataModule
from speech_datamodule.storage import remote_cache
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.remote import RemoteFiles
from speech_datamodule.util.errors import ChangedError
from speech_datamodule.util.parallel import map_in_order
from tests.storage.test_hub import ROOT, hub  # noqa: F401
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import TIMEOUT_SECONDS
from tests.support.kaldi_data import chunk_module
from tests.support.pairs import Calling, task_module, varied_samples, write_jsonl, write_pairs
from tests.support.remote_data import levels, put, shard, tar, wav
from tests.support.servers import etag, serving
from tests.support.tools import pack
from tests.tools.test_pack import write_kaldi

SIZE = 100_000


def content_of(name):
    return random.Random(name).randbytes(SIZE)


@pytest.fixture
def server(tmp_path):
    for name in "abcd":
        put(tmp_path / "corpus" / name, content_of(name))
    with serving(tmp_path / "corpus", marks=etag, cache=tmp_path / "cache") as server:
        yield server


class Run:
    def __init__(self, server, names, shards_that_fit=2.5):
        self.url = server.url
        self.files = RemoteFiles(Remote(cache_gigabytes=shards_that_fit * SIZE / 1e9), server.cache)
        self.listings = Listings(self.files, 1)
        urls = [f"{server.url}/{name}" for name in names]
        self.listings.files.note_shards([(url, self.listings.version(url), SIZE) for url in urls])

    def read(self, name, offset=1000, size=5000):
        locator = Locator([self.url], retries=1, remote=self.files)
        return locator.read_blob(f"{name}:{offset}:{size}", lambda blob, _: blob.bytes_at(0, blob.size))

    def end(self):
        """As when its process ends."""
        self.files._cache._release()

    def read_all(self, name):
        parts = map_in_order(lambda offset: self.read(name, offset), range(0, SIZE, 5000), 8)
        assert b"".join(parts) == content_of(name)


def bytes_kept(server):
    """Leaves out the few bytes of bookkeeping."""
    sizes = [path.stat().st_size for path in server.cache.rglob("*") if path.is_file()]
    return sum(size for size in sizes if size > 1000)


def read_as_a_rank(server):
    run = Run(server, "ab")
    for name in "ab":
        run.read_all(name)


def test_processes_threads_starts_and_the_index_share_one_request(server):
    server.delay = 0.05
    ranks = [multiprocessing.get_context("fork").Process(target=read_as_a_rank, args=(server,)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(TIMEOUT_SECONDS)
    assert [rank.exitcode for rank in ranks] == [0] * 3
    run = Run(server, "ab")
    run.read_all("a")
    with run.listings.streamed(f"{server.url}/a") as file, run.listings.whole(f"{server.url}/b") as path:
        assert (file.read(), path.read_bytes()) == (content_of("a"), content_of("b"))
    assert server.requests == [("/a", 0), ("/b", 0)] and server.sizes == [SIZE] * 2
    assert collections.Counter(server.asked)["HEAD", "/a"] == 4


def test_shards_that_do_not_all_fit_are_read_by_rows(server):
    assert Run(server, "abc").read("a") == content_of("a")[1000:6000] and server.sizes == [5000]


@pytest.mark.long
def test_shards_and_rows_share_the_budget(server):
    rows = Run(server, "abcd")
    for name in "abc":
        rows.read_all(name)
    assert 2 * SIZE < bytes_kept(server) <= 2.5 * SIZE
    shards = Run(server, "ab")
    for name in "abc":
        shards.read_all(name)
        assert bytes_kept(server) <= 2.5 * SIZE
    assert bytes_kept(server) > 2.3 * SIZE
    # Once no run uses the shards, they give way to rows.
    shards.end()
    rows = Run(server, "abcd")
    for _ in range(2):
        server.sizes.clear()
        rows.read_all("c")
        rows.read_all("d")
    assert server.sizes == [] and bytes_kept(server) <= 2.5 * SIZE


def test_only_a_finished_runs_shards_are_evicted(server):
    first = Run(server, "ab")
    first.read_all("a")
    first.read_all("b")
    Run(server, "cd").read("c")
    first.read_all("a")
    assert server.sizes == [SIZE, SIZE, 5000]
    first.end()
    second = Run(server, "bc")
    second.read_all("b")
    second.read_all("c")
    assert server.sizes[3:] == [SIZE] and bytes_kept(server) <= 2.5 * SIZE


def test_a_new_version_replaces_the_old_and_is_never_kept_as_the_old(server):
    early = multiprocessing.get_context("fork").Process(target=read_as_a_rank, args=(server,))
    early.start()
    early.join(TIMEOUT_SECONDS)
    put(server.folder / "a", content_of("new"))
    late = Run(server, "ac", 9)
    assert late.read("a") == content_of("new")[1000:6000] and bytes_kept(server) == 2 * SIZE
    for new in (content_of("new"), b"shorter"):
        put(server.folder / "c", new)
        with pytest.raises(ChangedError, match="c:1000:5000: it changed"):
            late.read("c")
    put(server.folder / "c", content_of("c"))
    Run(server, "c", 9).read_all("c")


@pytest.mark.long
def test_a_deleted_or_shortened_copy_is_fetched_again_but_not_for_ever(server):
    run = Run(server, "a")
    run.read_all("a")
    next(path for path in server.cache.rglob("*") if path.stat().st_size == SIZE).write_bytes(b"short")
    run.read_all("a")
    for _ in range(2):
        shutil.rmtree(server.cache)
        run.read_all("a")
    assert server.sizes == [SIZE] * 3 + [5000] * 20


def test_a_full_disk_costs_only_speed(server, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(remote_cache.os, "fsync", full)
    run = Run(server, "a")
    run.read_all("a")
    assert server.sizes == [SIZE] + [5000] * 20 and "No space left" in caplog.text
    with run.listings.streamed(f"{server.url}/a") as file:
        assert file.read() == content_of("a")


def test_a_cache_that_cannot_be_written_costs_only_speed(server):
    put(server.cache, "a file in the folder's place")
    Run(server, "a").read_all("a")


def gets(server, suffix):
    return [path for method, path in server.asked if method == "GET" and path.endswith(suffix)]


@pytest.mark.parametrize("content", ["features", pytest.param("audio", marks=pytest.mark.long)])
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_a_pack_is_fetched_once_by_all_workers_epochs_and_starts(tmp_path, content, start):
    def loader(root, **options):
        shared = {"tokenizer": {"model_type": "char"}, "batching": {"max_rows": 3}}
        return SpeechToTextDataModule(root=root, train="sub/train.tsv", **shared, **options).train_dataloader()

    write_split(tmp_path / "loose", "train", varied(14))
    pack(module(tmp_path / "loose"), tmp_path / "corpus/sub", content=content, shard_hours=2 / 3600)
    zips = sorted(f"/sub/{path.name}" for path in tmp_path.glob("corpus/sub/*.zip"))
    with serving(tmp_path / "corpus", marks=etag) as server:
        for workers in (2, 0):
            options = {"num_workers": workers, "multiprocessing_context": start if workers else None}
            remote = loader(server.url, remote={"cache_gigabytes": 1}, loader=options)
            local = loader(tmp_path / "corpus", loader={"num_workers": 0})
            for _ in range(2):
                assert_same_batches(remote, local)
    assert len(zips) > 1 and sorted(gets(server, ".zip")) == zips


@pytest.mark.long
def test_arks_and_the_archives_of_clips_are_kept_too(tmp_path):
    write_kaldi(tmp_path / "corpus/train")
    write_pairs(tmp_path / "pairs", "train", varied_samples(6))
    write_jsonl(tmp_path / "pairs/train.jsonl", [{"clips": [f"train{number}.flac"]} for number in range(6)])
    task = Calling(lambda row, draw: len(row.audios("clips")[0]))
    pack(task_module(tmp_path / "pairs", task), tmp_path / "corpus/packed")
    chunks = {"min_frames": 4, "max_frames": 6, "repeat": 3}
    with serving(tmp_path / "corpus", marks=etag, lists=True) as server:
        keeping = {"remote": {"cache_gigabytes": 1}}
        remote = chunk_module(server.url, chunks=chunks, **keeping).train_dataloader()
        assert_same_batches(remote, chunk_module(tmp_path / "corpus", chunks=chunks).train_dataloader())
        batches = task_module(f"{server.url}/packed", task, **keeping).train_dataloader()
        assert sorted(length for batch in batches for length in batch) == sorted(varied_samples(6))
    archives = [path for path, _ in server.requests if path.endswith((".ark", ".zip"))]
    assert archives == ["/train/feats.ark", "/packed/train-000000000.zip"]


def test_the_hub_is_asked_once_for_each_shard_and_workers_call_no_api(hub):  # noqa: F811
    for number in range(3):
        members = {f"k{number}-{n}.{kind}": one for n in range(4) for kind, one in (("wav", wav(n)), ("txt", b"x"))}
        put(hub.folder / f"s{number}.tar", tar(members))
    options = {"tokenizer": {"model_type": "char"}, "batching": {"max_rows": 2}, "loader": {"num_workers": 2}}
    remote = {**hub.access, "cache_gigabytes": 1}
    loader = SpeechToTextDataModule(root=ROOT, train="*.tar", remote=remote, **options).train_dataloader()
    hub.calls.clear()
    assert sum(map(len, loader)) == 12
    assert hub.calls == [] and sorted(hub.asked) == [("GET", f"/s{number}.tar") for number in range(3)]


def test_a_copy_that_is_damaged_is_refused_and_then_fetched_again(server, tmp_path):
    put(server.folder / "s.tar", shard(1))
    assert levels(server.url, "s.tar", cache_gigabytes=1) == [1]
    (copy,) = tmp_path.glob("user-cache/*/remote-shards/*-*")
    copy.write_bytes(shard(2))
    with pytest.raises(ChangedError):
        levels(server.url, "s.tar", cache_gigabytes=1)
    assert levels(server.url, "s.tar", cache_gigabytes=1) == [1] and len(gets(server, ".tar")) == 2
