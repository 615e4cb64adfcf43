"""Whole files, read in one request."""

import multiprocessing
import os
import random
import signal
import traceback
import tracemalloc

import pytest

from speech_datamodule import Remote
from speech_datamodule.storage import streams
from speech_datamodule.storage.listing import Listings
from speech_datamodule.storage.remote import RemoteFiles
from speech_datamodule.util.errors import ChangedError, DeniedError, RowError
from tests.storage.test_hub import ROOT, hub  # noqa: F401
from tests.storage.test_servers import CONTENT, breaking, s3_options
from tests.support.jobs import TIMEOUT_SECONDS
from tests.support.remote_data import put
from tests.support.servers import Handler, Throttling, etag, serving

LARGE = random.Random(1).randbytes(3_000_001)


def started(tmp_path, **remote):
    return Listings(RemoteFiles(Remote(**remote), tmp_path / "cache"), 1)


def streamed(listings, url):
    listings.version(url)
    with listings.streamed(url) as file:
        pieces = list(iter(lambda: file.read(7001), b""))
    assert {len(piece) for piece in pieces[:-1]} <= {7001}
    return b"".join(pieces)


def whole(listings, url):
    listings.version(url)
    with listings.whole(url) as path:
        content = path.read_bytes()
    assert not path.exists()
    return content


@pytest.mark.parametrize("read", [streamed, whole])
@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_one_request_follows_the_version(tmp_path, monkeypatch, waits, read, protocol):
    class NoRanges(Throttling):
        def do_GET(self):
            self.send_error(400) if "Range" in self.headers else super().do_GET()

    put(tmp_path / "bucket/a", LARGE)
    with serving(tmp_path, NoRanges, marks=etag) as server:
        url = f"{server.url}/bucket/a" if protocol == "http" else "s3://bucket/a"
        listings = started(tmp_path, **(s3_options(server, monkeypatch) if protocol == "s3" else {}))
        listings.version(url)
        server.refusals = [(503, {"Retry-After": "9"})] * 3
        assert read(listings, url) == LARGE
    assert server.asked == [("HEAD", "/bucket/a"), ("GET", "/bucket/a")] and len(waits) == 3


@pytest.mark.parametrize("read", [streamed, whole])
def test_the_hub_takes_one_request_and_no_call(tmp_path, hub, read):  # noqa: F811
    put(hub.folder / "data/a b#.tar", LARGE)
    listings = started(tmp_path, **hub.access)
    listings.version(f"{ROOT}/data/a b#.tar")
    hub.calls.clear()
    assert read(listings, f"{ROOT}/data/a b#.tar") == LARGE
    assert hub.asked == [("GET", "/data/a b#.tar")] and hub.calls == []


@pytest.mark.parametrize("read", [streamed, whole])
def test_other_protocols(tmp_path, monkeypatch, read):
    monkeypatch.setattr(streams, "_RANGE_BYTES", 1 << 20)
    put(tmp_path / "a", LARGE)
    assert read(started(tmp_path), f"file://{tmp_path}/a") == LARGE


def test_ranges_of_two_versions_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_RANGE_BYTES", 1 << 20)
    put(tmp_path / "a", LARGE)
    with (
        pytest.raises(ChangedError, match="/a: it changed"),
        started(tmp_path).streamed(f"file://{tmp_path}/a") as file,
    ):
        file.read(10)
        put(tmp_path / "a", LARGE[::-1])
        file.read(2 << 20)


def test_memory_is_bounded_and_the_reader_may_stop(tmp_path):
    put(tmp_path / "a", bytes(64 << 20))
    with serving(tmp_path) as server:
        listings = started(tmp_path)
        listings.details(f"{server.url}/a")
        tracemalloc.start()
        try:
            with listings.streamed(f"{server.url}/a") as file:
                assert sum(len(file.read(1 << 16)) for _ in range(800)) == file.tell() == 800 << 16
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(("marks", "starts"), [(etag, [0, 10_000]), (lambda path: {}, [0, 0])])
def test_a_broken_stream_goes_on_only_with_the_same_bytes(tmp_path, waits, marks, starts):
    with breaking(tmp_path, breaks=1, marks=marks) as server:
        assert streamed(started(tmp_path), f"{server.url}/bucket/a") == CONTENT and server.requests == starts
        server.requests.clear()
        server.on_break = lambda: put(tmp_path / "bucket/a", CONTENT[::-1])
        with pytest.raises(ChangedError, match="bucket/a: it changed while"):
            streamed(started(tmp_path), f"{server.url}/bucket/a")


@pytest.mark.parametrize("read", [streamed, whole])
def test_a_file_that_is_replaced_after_its_version_was_taken_is_refused(tmp_path, read):
    put(tmp_path / "a", CONTENT)
    with serving(tmp_path, marks=etag) as server:
        listings = started(tmp_path)
        listings.version(f"{server.url}/a")
        put(tmp_path / "a", CONTENT[::-1])
        with pytest.raises(ChangedError):
            read(listings, f"{server.url}/a")


@pytest.mark.parametrize("read", [streamed, whole])
def test_an_end_that_comes_early_and_unannounced_is_noticed(tmp_path, waits, read):
    class Closing(Handler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(CONTENT[:30_000])
            self.close_connection = True

    put(tmp_path / "a", CONTENT)
    with serving(tmp_path, Closing) as server, pytest.raises(RowError, match=r"30,000 bytes, but .* 40,000"):
        read(started(tmp_path), f"{server.url}/a")


def test_a_denial_shows_no_signature(tmp_path):
    put(tmp_path / "a.tar", CONTENT)
    with serving(tmp_path, query="key=other") as server:
        listings = started(tmp_path)
        signed = f"{server.url}/a.tar?key=hunter2"
        with pytest.raises(DeniedError) as refusal, listings.streamed(listings.files.hide(signed)) as file:
            file.read(1)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


def die_with_a_copy(tmp_path, url):
    with started(tmp_path).whole(url):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_later_start_removes_a_killed_runs_copy_and_no_other(tmp_path):
    put(tmp_path / "a", CONTENT)
    url = f"file://{tmp_path}/a"
    with started(tmp_path).whole(url) as ours:
        killed = multiprocessing.get_context("fork").Process(target=die_with_a_copy, args=(tmp_path, url))
        killed.start()
        killed.join(TIMEOUT_SECONDS)
        assert len(list((tmp_path / "cache").rglob("whole"))) == 2
        started(tmp_path)
        assert list((tmp_path / "cache").rglob("whole")) == [ours]
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
