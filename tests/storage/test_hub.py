"""The Hub's own file system, against a mock Hub on loopback."""

import hashlib
import json
import re
import shutil
import socket
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from speech_datamodule import Remote, SpeechToTextDataModule
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.remote import RemoteFiles
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import ChangedError
from tests.support import shards
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.remote_data import levels, opened, parquet, put, rows, shard, tar, texts, wav, write_corpus
from tests.support.servers import Throttling, etag, serving

constants = pytest.importorskip("huggingface_hub.constants")
ROOT = "hf://datasets/org/speech"


class Hub(Throttling):
    def do_GET(self):
        parts, folder = urlsplit(self.path), self.server.folder
        if parts.path.startswith("/api/"):
            self.server.calls.append(parts.path)
        if self.server.refusals:
            super().do_GET()
        elif file := re.fullmatch(r"/datasets/org/speech/resolve/main(/.*)", parts.path):
            self.path = file[1]
            super().do_GET()
        elif tree := re.fullmatch(r"/api/datasets/org/speech/tree/main/?(.*)", parts.path):
            if not (start := folder / unquote(tree[1])).is_dir():
                self.send_whole(b"{}", {"X-Error-Code": "EntryNotFound"}, 404)
                return
            found = start.rglob("*") if "recursive=true" in parts.query.lower() else start.iterdir()
            self.send_whole(json.dumps(list(map(self.entry, found))).encode(), {})
        elif re.fullmatch(r"/api/datasets/org/speech(/revision/main)?", parts.path):
            self.send_whole(b'{"id": "org/speech"}', {})
        else:
            self.send_whole(b"{}", {"X-Error-Code": "RepoNotFound"}, 404)

    do_HEAD = do_GET

    def do_POST(self):
        """The details of some paths."""
        self.server.calls.append(self.path)
        names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        found = [self.entry(path) for name in names if (path := self.server.folder / name).exists()]
        self.send_whole(json.dumps(found).encode(), {})

    def entry(self, path):
        content = b"" if path.is_dir() else path.read_bytes()
        return {
            "type": "directory" if path.is_dir() else "file",
            "path": str(path.relative_to(self.server.folder)),
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    look_up = socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"A request was meant for {host}, and not for the mock.")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")
    with serving(tmp_path / "corpus", Hub, marks=etag, calls=[]) as server:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.access = {"storage_options": {"endpoint": server.url, "token": False}}
        yield server


def test_a_second_start_downloads_only_the_shard_that_changed(hub):
    for number in range(2):
        put(hub.folder / f"data/train-0000{number}-of-00002.parquet", parquet(number, "old"))
    put(hub.folder / "s.tar", shard(1, "old"))

    def start():
        hub.requests.clear()
        return texts(ROOT, "train", **hub.access) + texts(ROOT, "s.tar", **hub.access)

    assert start() == ["old"] * 3 and len(hub.requests) > 2
    assert start() == ["old"] * 3 and hub.requests == []
    put(hub.folder / "data/train-00001-of-00002.parquet", parquet(1, "new"))
    assert start() == ["old", "new", "old"] and hub.requests == [("/data/train-00001-of-00002.parquet", 0)]
    put(hub.folder / "s.tar", shard(1, "new"))
    assert start() == ["old", "new", "new"]


def test_a_row_of_a_tar_fetches_only_itself_and_its_header(hub):
    put(hub.folder / "s.tar", tar({"a.wav": wav(1), "a.bin": bytes(1 << 20)}))
    opened(ROOT, "s.tar", **hub.access)
    hub.sizes.clear()
    assert levels(ROOT, "s.tar", **hub.access) == [1] and hub.sizes == [512 + len(wav(1))]


@pytest.mark.parametrize("gigabytes", [None, 1])
def test_workers_make_no_call_and_one_request_for_each_row(hub, gigabytes):
    write_split(hub.folder, "train", varied(12))
    remote = {**hub.access, "cache_gigabytes": gigabytes}
    options = {"tokenizer": {"model_type": "char"}, "batching": {"max_rows": 3}, "loader": {"num_workers": 2}}
    loader = SpeechToTextDataModule(root=ROOT, train="train", remote=remote, **options).train_dataloader()
    shutil.rmtree(Cache(None).folder / "remote", ignore_errors=True)
    hub.calls.clear()
    hub.asked.clear()
    assert_same_batches(loader, module(hub.folder, batching={"max_rows": 3}).train_dataloader())
    # An older client asks once in each worker whether the repository exists.
    assert len(hub.calls) <= (0 if hasattr(pytest.importorskip("huggingface_hub.utils"), "parse_hf_uri") else 2)
    assert sorted(hub.asked) == sorted(("GET", f"/train_{n}.wav") for n in range(12))


def test_a_large_file_is_known_by_the_hash_in_its_redirect(hub, tmp_path):
    class Large(Hub):
        def entry(self, path):
            size = path.stat().st_size
            return super().entry(path) | {"lfs": {"oid": sha256(path), "size": size, "pointerSize": 130}}

        def do_GET(self):
            if "/resolve/" not in self.path:
                super().do_GET()
                return
            tokens.append(self.headers["Authorization"])
            self.send_whole(b"", {"Location": f"{store.url}/a", "X-Linked-Etag": f'"{sha256(hub.folder / "a")}"'}, 302)

    class Store(Throttling):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            super().do_GET()

    def sha256(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    tokens = []
    put(hub.folder / "a", b"old")
    hub.RequestHandlerClass = Large
    remote = Remote(storage_options={"endpoint": hub.url, "token": "hf_test"}, credentials_for=["hf://"])
    listings = Listings(RemoteFiles(remote, tmp_path), 0)
    listings.version(f"{ROOT}/a")
    hub.calls.clear()
    with serving(hub.folder, Store) as store:
        with listings.whole(f"{ROOT}/a") as path:
            assert path.read_bytes() == b"old" and hub.calls == [] and tokens == ["Bearer hf_test", None]
        put(hub.folder / "a", b"new")
        with pytest.raises(ChangedError), listings.whole(f"{ROOT}/a"):
            pass


@pytest.mark.parametrize(
    ("compression", "gigabytes", "is_advised"), [("none", None, True), ("none", 1, False), ("zstd", None, False)]
)
def test_rows_that_would_meet_the_rate_limit_get_advice(hub, caplog, compression, gigabytes, is_advised):
    shards.write_parquet(hub.folder, 0, compression=compression)
    shards.started("s0.parquet", root=ROOT, remote={**hub.access, "cache_gigabytes": gigabytes})
    assert caplog.text.count("set data.remote.cache_gigabytes to 1 or more") == is_advised


def test_patterns_and_folders(hub):
    for name in write_corpus(hub.folder):
        assert rows(ROOT, name, **hub.access) == rows(hub.folder, name), name
    assert levels(f"{ROOT}@main", "tree", **hub.access) == levels(hub.folder, "tree")


def test_the_hubs_rate_limit_is_waited_out(hub, waits):
    put(hub.folder / "s.tar", shard(1))
    hub.refusals = [(429, {"RateLimit": '"api";r=0;t=200'})] * 2
    assert levels(ROOT, "*.tar", **hub.access) == [1]
    assert len(waits) == 2 and min(waits) >= 200
