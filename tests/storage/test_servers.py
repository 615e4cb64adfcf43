"""Servers that throttle, break, check signatures or lie behind a proxy. All are on loopback, and no wait is real."""

import base64
import email.utils
import errno
import multiprocessing
import os
import random
import socket
import threading
import traceback
import types

import aiohttp
import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_storage_options

from speech_datamodule import AudioDataModule, DataError, Loader, Remote
from speech_datamodule.corpus.paths import Paths
from speech_datamodule.storage import clients, throttling
from speech_datamodule.storage.proxies import variable_for
from speech_datamodule.storage.remote import RemoteFiles, remote_of
from speech_datamodule.util import reporting
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import RowError, ThrottledError, WorkerError
from speech_datamodule.util.urls import as_sent, without_secrets
from speech_datamodule.workers.processes import loader_arguments
from tests.storage.test_remote import by_id, write_recording
from tests.support.remote_data import levels, opened, put, shard, table_of, wav
from tests.support.servers import Handler, Throttling, etag, serving

HERE = {"loader": {"num_workers": 0}}
CONTENT = random.Random(0).randbytes(40_000)


def fetched(url, **remote):
    files = RemoteFiles(remote_of({"root": url, "remote": remote}), Cache(None).folder)
    return files.read(files.hide(url), 0, None)


def copied(url, **remote):
    return Paths(None, Cache(None), Remote(**remote), 1).file(url).read_bytes()


def date(seconds):
    return email.utils.formatdate(seconds, usegmt=True)


@pytest.mark.parametrize(
    ("status", "headers", "least"),
    [
        (429, {"Retry-After": "120"}, 120),
        (503, {"retry-after": date(1090), "Date": date(1000)}, 90),
        (503, {"Retry-After": "Thu Jan  1 00:18:10 1970", "Date": date(1000)}, 90),
        (403, {"Retry-After": "7"}, 7),
        (429, {"RateLimit": '"api";r=0;t=55'}, 55),
        (429, {"Retry-After": "soon"}, 0.25),
        (429, {"Retry-After": date(0)}, 0.25),
    ],
)
def test_a_request_waits_as_long_as_it_is_asked_to(tmp_path, waits, status, headers, least):
    put(tmp_path / "a", b"content")
    with serving(tmp_path, Throttling, refusals=[(status, headers)] * 2) as server:
        assert fetched(f"{server.url}/a") == b"content"
    assert len(waits) == 2 and least <= waits[0] <= least + 0.25 and least <= waits[1]


def test_pauses_grow_and_differ_and_leave_the_global_generator_alone(tmp_path, waits):
    put(tmp_path / "a", b"content")
    random.seed(0)
    state = random.getstate()
    with serving(tmp_path, Throttling, refusals=[(503, {})] * 20) as server:
        assert fetched(f"{server.url}/a") == b"content"
    assert len(set(waits)) == 20 and waits[0] <= 0.5 and all(15 <= wait <= 30 for wait in waits[6:])
    assert random.getstate() == state


@pytest.mark.parametrize("name", ["m.tsv", "s.tar", "*.tar", "tree", "escaped.tsv"])
def test_every_kind_of_request_outlasts_throttling(tmp_path, waits, name):
    class Reluctant(Throttling):
        def do_GET(self):
            request = self.command, self.path, self.headers["Range"]
            heard.append(request)
            if heard.count(request) % 4:
                self.refuse(429, {"Retry-After": "2"})
            else:
                super().do_GET()

        do_HEAD = do_GET

    heard = []
    put(tmp_path / "corpus/tree/ann/a b.wav", wav(3))
    put(tmp_path / "corpus/m.tsv", table_of("tree/ann/a b.wav"))
    put(tmp_path / "corpus/escaped.tsv", table_of("tree/ann/a%20b.wav"))
    put(tmp_path / "corpus/s.tar", shard(3))
    with serving(tmp_path / "corpus", Reluctant, lists=True, marks=etag) as server:
        assert levels(server.url, name) == [3]
    assert len(waits) == len(heard) * 3 // 4


def test_lasting_throttling_stops_the_run_and_makes_no_row_bad(tmp_path, waits):
    put(tmp_path / "a.wav", wav(1))
    with serving(tmp_path, Throttling) as server:
        put(tmp_path / "m.tsv", table_of(f"{server.url}/a.wav?key=hunter2"))
        data = AudioDataModule(train="m.tsv", on_error="skip", **HERE)
        server.refusals = [(429, {})] * 99
        with pytest.raises(ThrottledError, match=r"status 429.* after 600 s.*max_wait_seconds=1260") as refusal:
            data.plan()
        assert sum(waits) == pytest.approx(600) and "hunter2" not in "".join(traceback.format_exception(refusal.value))
        server.refusals = []
        loader = data.train_dataloader()
        server.refusals = [(429, {"Retry-After": "3600"})]
        with pytest.raises(ThrottledError, match="asks for 3,600 s more"):
            list(loader)
        assert sum(waits) == pytest.approx(600) and not any(data.skipped.values())
        server.refusals = [(429, {"Retry-After": "3600"})]
        assert fetched(f"{server.url}/a.wav", max_wait_seconds=7260) == wav(1)


def test_throttling_inside_a_decoder_is_not_taken_for_the_end(tmp_path, waits):
    class AfterTheHeader(Throttling):
        def do_GET(self):
            if self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
                super().do_GET()
            else:
                self.refuse(429, {"Retry-After": "9999"})

    write_recording(tmp_path, "long.wav")
    with serving(tmp_path, AfterTheHeader) as server:
        files = RemoteFiles(Remote(), tmp_path)
        blob = files.blob(f"{server.url}/long.wav", 0, None, partly=True, retried=lambda attempt: attempt())
        with pytest.raises(ThrottledError), blob:
            assert len(blob.as_file().read()) < blob.size
        with pytest.raises(ThrottledError):
            by_id(server.url, "spans", features="waveform", on_error="skip")


def failure(**members):
    error = Exception()
    vars(error).update(members)
    return error


def test_other_clients_errors_are_told_apart():
    translated = OSError(errno.EIO, "slow")
    details = {"HTTPStatusCode": 429, "HTTPHeaders": {"retry-after": "4"}}
    translated.__cause__ = failure(response={"ResponseMetadata": details})
    hub = failure(response=types.SimpleNamespace(status_code=429, headers={"Retry-After": "5"}))
    busy = [translated, hub, failure(code=429), OSError(errno.EBUSY, "SlowDown")]
    assert [throttling.busy_in(error).seconds for error in busy] == [4, 5, 0, 0]
    others = [failure(code=500), failure(status=404, headers={"Retry-After": "1"}), PermissionError()]
    assert [throttling.busy_in(error) for error in others] == [None] * 3


def s3_options(server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return {"storage_options": {"endpoint_url": server.url, "anon": True, "client_kwargs": {"region_name": "here"}}}


def test_s3_obeys_retry_after(tmp_path, waits, monkeypatch):
    put(tmp_path / "bucket/a", b"content")
    with serving(tmp_path, Throttling, refusals=[(503, {"Retry-After": "40"})] * 7, marks=etag) as server:
        assert copied("s3://bucket/a", **s3_options(server, monkeypatch)) == b"content"
    assert len(waits) == 7 and min(waits) >= 40


def test_an_s3_version_is_asked_for_and_only_of_its_own_file(tmp_path, monkeypatch):
    put(tmp_path / "bucket/a.txt", b"content")
    with serving(tmp_path, query="versionId=old") as server:
        files = RemoteFiles(Remote(**s3_options(server, monkeypatch)), tmp_path)
        assert files.read(files.hide("s3://bucket/a.txt?versionId=old"), 0, None) == b"content"
        put(tmp_path / "bucket/b.txt", b"other")
        server.query = ""
        assert files.read("s3://bucket/b.txt", 0, None) == b"other"


class Breaking(Handler):
    """Sends 10,000 bytes of each response, `server.breaks` times. Like S3, it ignores If-Range."""

    def do_GET(self):
        server = self.server
        content = (path := server.folder / self.path[1:]).read_bytes()
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * server.honours_ranges
        if start and server.range_status:
            self.send_error(server.range_status)
            return
        server.requests.append(start)
        self.send_response(206 if start else 200)
        for name, value in {"Content-Length": len(content) - start, **server.marks(path)}.items():
            self.send_header(name, value)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        if len(server.requests) > server.breaks:
            self.wfile.write(content[start:])
            return
        server.on_break()
        self.close_connection = True
        self.wfile.write(content[start : start + 10_000])
        server.resume.wait(30)


def breaking(folder, **settings):
    put(folder / "bucket/a", CONTENT)
    (resume := threading.Event()).set()
    return serving(
        folder,
        Breaking,
        **{"breaks": 9, "range_status": None, "on_break": list, "marks": etag, "resume": resume} | settings,
    )


@pytest.mark.parametrize("read", [fetched, copied])
@pytest.mark.parametrize("marks", [etag, lambda path: {"Last-Modified": date(1000)}])
def test_a_broken_download_is_continued(tmp_path, read, marks):
    with breaking(tmp_path, marks=marks) as server:
        assert read(f"{server.url}/bucket/a") == CONTENT
        assert server.requests == [0, 10_000, 20_000, 30_000]


@pytest.mark.parametrize(
    "settings",
    [
        {"marks": lambda path: {}},
        {"marks": lambda path: {"ETag": 'W/"1"'}},
        {"honours_ranges": False},
        {"range_status": 501},
    ],
)
def test_a_download_that_cannot_be_continued_starts_again_and_not_for_ever(tmp_path, waits, settings):
    with breaking(tmp_path, breaks=99, **settings) as server:
        with pytest.raises(RowError, match="2 times in a row"):
            copied(f"{server.url}/bucket/a")
        server.breaks = len(server.requests) + 1
        assert copied(f"{server.url}/bucket/a") == CONTENT and set(server.requests) == {0}


@pytest.mark.parametrize(
    ("protocol", "new"), [("http", bytes(40_000)), ("http", b"short" * 5000), ("s3", bytes(40_000))], ids=range(3)
)
def test_parts_of_two_versions_are_never_joined(tmp_path, waits, monkeypatch, protocol, new):
    with breaking(tmp_path, breaks=1, on_break=lambda: put(tmp_path / "bucket/a", new)) as server:
        url = f"{server.url}/bucket/a" if protocol == "http" else "s3://bucket/a"
        remote = s3_options(server, monkeypatch) if protocol == "s3" else {}
        assert copied(url, **remote) == new and 10_000 in server.requests
        # The new bytes were not kept as the old version.
        put(tmp_path / "bucket/a", CONTENT)
        assert copied(url, **remote) == CONTENT


def test_only_silence_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(clients, "_SILENT_SECONDS", 0.5)
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=1e-6))
    with breaking(tmp_path, breaks=1, resume=threading.Event()) as server:
        assert copied(f"{server.url}/bucket/a") == CONTENT and server.requests[:2] == [0, 10_000]
        assert not server.resume.is_set()
        server.resume.set()


def test_a_request_for_a_tars_index_is_watched_for_a_stall(tmp_path):
    class Looking(Handler):
        def do_GET(self):
            watched.append([subject for _, _, subject in reporting._waits.copy().values()])
            super().do_GET()

    watched = []
    put(tmp_path / "s.tar", shard(1))
    with serving(tmp_path, Looking, marks=etag) as server:
        opened(server.url, "s.tar")
    assert watched and all(f"{server.url}/s.tar" in subjects for subjects in watched)


class Echoing(Handler):
    """Answers with the request's target, or sends /away on to `server.elsewhere`."""

    def do_GET(self):
        self.server.requests.append(self.headers)
        if self.path.endswith("/away"):
            self.send_whole(b"", {"Location": self.server.elsewhere}, 302)
        else:
            self.send_whole(self.path.encode(), {})


def test_urls_and_redirects_are_sent_as_they_were_written(tmp_path):
    signed = "/a%3ab%7E/%2F.wav?type=audio%2Fwav&t=1%3A2&sig=a%7e+b|c%3D&empty&list=[1]"
    with serving(tmp_path, Echoing) as server:
        assert fetched(server.url + signed).decode() == signed
        assert fetched(server.url + signed, storage_options={"params": {"k": "v"}}).decode() == f"{signed}&k=v"
        for place in (signed, server.url + signed):
            server.elsewhere = place
            assert fetched(f"{server.url}/away").decode() == signed
        server.elsewhere = "/a b.wav?x=%2F y"
        assert fetched(f"{server.url}/away") == b"/a%20b.wav?x=%2F%20y"


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        (
            "http://Me:P%40@Host.org:81/é 5%/[a].wav?q=é#part",
            "http://Me:P%40@host.org:81/%C3%A9%205%25/%5Ba%5D.wav?q=%C3%A9",
        ),
        ("https://host/a/./b//../c/../.d;e?p=/../", "https://host/a/b/.d;e?p=/../"),
        ("https://bücher.example:8/a", "https://xn--bcher-kva.example:8/a"),
        ("http://[::1]:8?a", "http://[::1]:8?a"),
    ],
)
def test_only_what_a_request_cannot_hold_is_changed(url, sent):
    assert as_sent(url) == as_sent(sent) == sent


@pytest.fixture
def closed(monkeypatch):
    """The URL of a port of ours that takes no connections. No proxy variable is set."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{port.getsockname()[1]}"


def test_the_proxy_is_used_and_no_login_goes_astray(tmp_path, monkeypatch, closed):
    put(tmp_path / "netrc", "default login me password hunter2\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with serving(tmp_path, Echoing) as proxy, serving(tmp_path, Echoing) as direct:
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "you:p%40ss@"))
        monkeypatch.setenv("no_proxy", direct.url.removeprefix("http://"))
        assert fetched(f"{closed}/a?b=%2F").decode() == f"{closed}/a?b=%2F"
        proxy.elsewhere = f"{direct.url}/b"
        assert fetched(f"{closed}/away") == b"/b"
        direct.elsewhere = f"{closed}/c"
        assert fetched(f"{direct.url}/away", storage_options={"headers": {"Authorization": "own"}}).endswith(b"/c")
        assert fetched(f"{closed}/d", storage_options={"proxy": direct.url}).decode() == f"{closed}/d"
    login = f"Basic {base64.b64encode(b'you:p@ss').decode()}"
    assert [(one["Proxy-Authorization"], one["Authorization"]) for one in proxy.requests] == [(login, None)] * 3
    assert [one["Authorization"] for one in direct.requests] == [None, "own", None]
    assert not any(one["Proxy-Authorization"] for one in direct.requests)


def test_a_proxy_that_fails_is_named_without_its_password(tmp_path, monkeypatch, closed, waits):
    class Refusing(Handler):
        def do_CONNECT(self):
            self.send_error(407)

    secure = closed.replace("http", "https")
    with serving(tmp_path, Refusing) as proxy:
        for address in (proxy.url, closed, closed.replace("http", "socks5")):
            monkeypatch.setenv("HTTPS_PROXY", address.replace("://", "://me:hunter2@"))
            with pytest.raises(DataError, match=r"https_proxy.*no_proxy") as refusal:
                copied(f"{secure}/a")
            assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


def test_which_hosts_have_a_proxy():
    variables = {"https": "proxy:1", "all": "http://proxy:2", "no": "10.0.0.0/8, .inner.example,host:81"}
    expected = {
        "https://a.example": "https",
        "http://host": "all",
        "http://host:81": None,
        "https://10.1.2.3:9": None,
        "https://me@a.inner.example": None,
    }
    assert {url: variable_for(url, variables) for url in expected} == expected
    assert variable_for("http://host", {"all": "socks5://proxy"}) is None


@pytest.fixture
def clusters(tmp_path, monkeypatch):
    """Registers cluster://HOST/path, a folder for each host. Returns the password that each host was given."""
    passwords = {}

    class Cluster(LocalFileSystem):
        cachable = False

        def __init__(self, host="default", password=None):
            super().__init__()
            self.folder = tmp_path / host
            passwords[host] = password

        @staticmethod
        def _get_kwargs_from_urls(url):
            host = infer_storage_options(url).get("host")
            return {"host": host} if host else {}

        def cat_file(self, path):
            return (self.folder / path.rpartition("/")[2]).read_bytes()

    real = fsspec.get_filesystem_class
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda name: Cluster if name == "cluster" else real(name))
    monkeypatch.setattr(fsspec, "filesystem", lambda protocol, **options: Cluster(**options))
    for host in ("default", "one", "two"):
        put(tmp_path / host / "a", host)
    return passwords


def test_each_url_is_read_from_its_own_host_and_only_one_gets_the_password(tmp_path, clusters):
    remote = {"storage_options": {"password": "hunter2"}}
    files = RemoteFiles(remote_of({"root": "cluster://one/corpus", "remote": remote}), tmp_path)
    assert [files.read(f"cluster://{host}/a", 0, None) for host in ("one", "two", "")] == [b"one", b"two", b"default"]
    assert clusters == {"one": "hunter2", "two": None, "default": None}
    with pytest.raises(DataError, match=r"credentials_for=\[cluster://two\]"):
        RemoteFiles(Remote(**remote), tmp_path).read("cluster://two/a", 0, None)


def test_a_url_and_options_that_name_different_hosts_are_refused(clusters):
    options = {"host": "one", "password": "hunter2"}
    assert [fetched(f"cluster://{host}/a", storage_options=options) for host in ("one", "")] == [b"one"] * 2
    for url in ("cluster://two/a", "ftp://two/a"):
        with pytest.raises(DataError, match=r"has the host two, but data.remote.storage_options has one"):
            fetched(url, storage_options=options)
    assert without_secrets("oci://bucket@space/a") == "oci://bucket@space/a"


def test_an_azure_client_that_reaches_another_account_is_refused(monkeypatch):
    # Stands in for adlfs with a connection string, which may come from the environment.
    service = types.SimpleNamespace(account_name="ours.privatelink")
    client = types.SimpleNamespace(service_client=service, cat_file=lambda path: b"content")

    def named(url):
        return {"account_name": infer_storage_options(url)["host"].partition(".")[0]}

    kind = types.SimpleNamespace(_get_kwargs_from_urls=named)
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda protocol: kind)
    monkeypatch.setattr(fsspec, "filesystem", lambda protocol, **options: client)
    assert fetched("abfs://box@ours.dfs.core.windows.net/a") == b"content"
    with pytest.raises(DataError, match=r"account theirs, but ours\.privatelink would be read"):
        fetched("abfs://box@theirs.dfs.core.windows.net/a")


def test_a_denial_by_google_is_not_taken_for_a_broken_connection(monkeypatch):
    def cat_file(path):
        # As gcsfs reports status 403.
        raise OSError(f"Forbidden: {path}\nAnonymous caller does not have access")

    monkeypatch.setattr(fsspec, "filesystem", lambda protocol, **options: types.SimpleNamespace(cat_file=cat_file))
    with pytest.raises(PermissionError, match="access is denied"):
        fetched("gs://bucket/a")


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="Workers are not forked here.")
def test_workers_are_spawned_once_gcsfs_is_in_use(tmp_path, monkeypatch):
    def context(**options):
        return loader_arguments(Loader(num_workers=1, **options), 9, 1, feeds_gpu=False)["multiprocessing_context"]

    # No client is made: this stands in for it.
    client = types.SimpleNamespace(cat_file=lambda path: b"content")
    monkeypatch.setattr(fsspec, "filesystem", lambda protocol, **options: client)
    assert fetched("az://box/a") == b"content" and context() is None
    assert fetched("gs://bucket/a") == b"content" and context() == "spawn"
    assert context(multiprocessing_context="fork") == "fork"
    put(tmp_path / "a.wav", wav(1))
    data = AudioDataModule(train="a.wav", features="fbank", transforms=lambda values: values, loader={"num_workers": 1})
    with pytest.raises(WorkerError, match="top level of a module"):
        list(data.train_dataloader())
