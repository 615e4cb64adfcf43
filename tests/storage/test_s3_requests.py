"""After a bucket's first request, S3's rows go a shorter way. They must be signed and checked as botocore does it."""

import base64
import datetime
import json
import sys
import time
import types
import zlib

import botocore.auth
import botocore.awsrequest
import botocore.credentials
import pytest
import s3fs

from speech_datamodule import Remote
from speech_datamodule.storage import s3
from speech_datamodule.storage.remote import RemoteFiles
from tests.storage.test_s3 import SECRET, USER, minio
from tests.support.jobs import free_port
from tests.support.remote_data import put
from tests.support.servers import Throttling, serving


@pytest.fixture
def calls(monkeypatch):
    """The calls that go all through botocore."""
    made, call = [], s3fs.S3FileSystem._call_s3

    async def counted(self, method, *args, **kwargs):
        made.append(method)
        return await call(self, method, *args, **kwargs)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return made


def files_at(url, tmp_path, **options):
    options = {"endpoint_url": url, "client_kwargs": {"region_name": "us-east-1"}, **options}
    return RemoteFiles(Remote(storage_options=options, credentials_for=["s3://"]), tmp_path)


@pytest.mark.long
def test_minio_accepts_the_signature_of_any_name(tmp_path, calls):
    names = ["plain", "a b+c.wav", "é/5%25#=&.wav", "a~'(1)*!,;@$.wav"]
    with minio(port := free_port(), tmp_path):
        files = files_at(f"http://127.0.0.1:{port}", tmp_path, key=USER, secret=SECRET)
        store = s3fs.S3FileSystem(**files.options.storage_options)
        store.call_s3("create_bucket", Bucket="speech")
        for name in names:
            store.call_s3("put_object", Bucket="speech", Key=name, Body=name.encode())
        calls.clear()
        for name in names:
            assert files.read(f"s3://speech/{name}", 0, None) == name.encode()
            assert files.read(f"s3://speech/{name}", 1, 3) == name.encode()[1:4]
        with pytest.raises(FileNotFoundError):
            files.read("s3://speech/none", 0, None)
    assert calls == ["get_object"]


class Noting(Throttling):
    def do_GET(self):
        self.server.heard.append(self.headers)
        super().do_GET()


@pytest.fixture
def server(tmp_path):
    put(tmp_path / "bucket/a", b"content")
    with serving(tmp_path, Noting, heard=[]) as server:
        yield server


def read_often(files, count=3):
    assert [files.read("s3://bucket/a", 0, None) for _ in range(count)] == [b"content"] * count


def test_options_that_add_headers_are_kept(tmp_path, server, calls):
    extra = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    options = {"key": "k", "secret": "s", "token": "t", "requester_pays": True, "s3_additional_kwargs": extra}
    read_often(files_at(server.url, tmp_path, **options))
    first, _, last = ({name.lower(): value for name, value in one.items()} for one in server.heard)
    assert len(calls) == 1 and last["x-amz-request-payer"] == "requester" and last["x-amz-security-token"] == "t"
    for name in first.keys() - {"authorization", "x-amz-date", "amz-sdk-invocation-id", "amz-sdk-request"}:
        assert first[name] == last[name]
    assert first["authorization"].partition("Signature=")[0] == last["authorization"].partition("Signature=")[0]


@pytest.mark.parametrize("host", ["https://b.s3.example:443", "https://b.s3.example:8443", "http://[::1]:9000/b"])
def test_the_signature_is_botocores(monkeypatch, host):
    credentials = botocore.credentials.Credentials("key", "secret", "token").get_frozen_credentials()
    headers = {"range": "bytes=3-9", "x-amz-request-payer": "requester", "user-agent": "ours"}
    theirs = botocore.awsrequest.AWSRequest("GET", f"{host}/a%20b//c.wav", headers)
    botocore.auth.S3SigV4Auth(credentials, "s3", "eu-west-1").add_auth(theirs)
    now = time.strptime(theirs.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ")
    monkeypatch.setattr(s3, "time", types.SimpleNamespace(strftime=time.strftime, gmtime=lambda: now))
    s3._sign(theirs.url, headers, "eu-west-1", credentials)
    assert headers == {name.lower(): value for name, value in theirs.headers.items()}


@pytest.mark.long
def test_another_kind_of_signature_is_left_to_botocore(tmp_path, server, calls):
    read_often(files_at(server.url, tmp_path, key="k", secret="s", config_kwargs={"signature_version": "s3"}))
    assert len(calls) == 3 and all(one["Authorization"].startswith("AWS k:") for one in server.heard)


@pytest.mark.long
def test_credentials_that_expire_are_renewed(tmp_path, server, calls, monkeypatch):
    def issue(key):
        soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=2)
        given = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Expiration": soon.isoformat()}
        put(tmp_path / "issued", json.dumps(given))

    put(tmp_path / "show.py", f"print(open({str(tmp_path / 'issued')!r}).read())")
    put(tmp_path / "config", f"[profile test]\ncredential_process = {sys.executable} -S {tmp_path / 'show.py'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    files = files_at(server.url, tmp_path, profile="test")
    for key in ("OLD", "NEW"):
        issue(key)
        read_often(files, 1)
        assert f"Credential={key}/" in server.heard[-1]["Authorization"]
    assert len(calls) == 1


@pytest.mark.long
def test_a_server_that_refuses_the_short_way_gets_the_long_one(tmp_path, server, calls):
    class Strict(Noting):
        def do_GET(self):
            if "amz-sdk-request" in self.headers:
                super().do_GET()
            else:
                refused.append(self.path)
                self.refuse(403, {})

    refused = []
    server.RequestHandlerClass = Strict
    read_often(files_at(server.url, tmp_path, key="k", secret="s"), 5)
    assert len(refused) == 1 and len(calls) == 5


@pytest.mark.long
def test_throttling_is_waited_out_and_a_failure_is_tried_again(tmp_path, server, calls, waits):
    files = files_at(server.url, tmp_path, key="k", secret="s")
    read_often(files, 1)
    server.refusals = [(503, {"Retry-After": "40"})]
    read_often(files, 1)
    assert len(calls) == 1 and len(waits) == 1 and waits[0] >= 40
    server.failures = [500]
    read_often(files)
    assert len(calls) == 2


def test_a_wrong_checksum_is_noticed_either_way(tmp_path, server, calls):
    server.marks = lambda path: {
        "x-amz-checksum-crc32": base64.b64encode(zlib.crc32(b"content").to_bytes(4, "big")).decode()
    }
    files = files_at(server.url, tmp_path, key="k", secret="s")
    for _ in range(2):
        put(tmp_path / "bucket/a", b"damaged")
        with pytest.raises(OSError, match="checksum is wrong"):
            files.read("s3://bucket/a", 0, None)
    put(tmp_path / "bucket/a", b"content")
    read_often(files)
    assert len(calls) == 1
