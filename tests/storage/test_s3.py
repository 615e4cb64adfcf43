"""Against S3 servers on loopback: moto's, and MinIO where it is installed. Only MinIO checks signatures."""

import contextlib
import functools
import os
import shutil
import subprocess
import time
import traceback
import urllib.request

import pytest
import s3fs
from moto.server import ThreadedMotoServer

from speech_datamodule import DataError, Source, SpeechToTextDataModule, read_manifest
from speech_datamodule.storage import s3
from tests.state.test_checkpoints_by_url import deepspeed, fsdp, pieces
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.extraction import Extractor, codes_of, extract, logged
from tests.support.jobs import TIMEOUT_SECONDS, free_port
from tests.support.kaldi_data import chunk_module
from tests.support.remote_data import rows, shard, table_of, texts, write_corpus
from tests.support.resuming import assert_resumes_from_every_step
from tests.support.tools import pack
from tests.tools.test_pack import OPTIONS, batches, write_kaldi

USER, SECRET = "reader", "hunter2-hunter2"


@contextlib.contextmanager
def moto(port, folder):
    (server := ThreadedMotoServer("127.0.0.1", port, verbose=False)).start()
    try:
        yield
    finally:
        server.stop()


@contextlib.contextmanager
def minio(port, folder):
    if not shutil.which("minio"):
        pytest.skip("MinIO is not installed.")
    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [
        "minio",
        "--certs-dir",
        folder / "certs",
        "server",
        "--quiet",
        "--address",
        f"127.0.0.1:{port}",
        folder / "minio",
    ]
    with subprocess.Popen(command, env=os.environ | settings) as server:
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not is_ready(port):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield
        finally:
            server.kill()


def is_ready(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/minio/health/cluster", timeout=5):
        return True
    return False


@pytest.fixture(params=[moto, minio])
def access(request, tmp_path, monkeypatch):
    """The storage options of a server that holds a pack at s3://speech/packed and a Kaldi folder at .../kaldi."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    write_split(tmp_path / "corpus", "train", varied(10), language="en")
    pack(module(tmp_path / "corpus"), tmp_path / "packed")
    write_kaldi(tmp_path / "kaldi")
    with request.param(port := free_port(), tmp_path):
        options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": USER, "secret": SECRET}
        options["client_kwargs"] = {"region_name": "us-east-1"}
        (bucket := s3fs.S3FileSystem(**options)).call_s3("create_bucket", Bucket="speech")
        for path in [*tmp_path.glob("packed/*"), *tmp_path.glob("kaldi/*")]:
            bucket.pipe_file(f"speech/{path.relative_to(tmp_path)}", path.read_bytes())
        yield options


def on_s3(access, workers):
    return SpeechToTextDataModule(
        root="s3://speech/packed",
        train="train",
        remote={"storage_options": access},
        loader={"num_workers": workers},
        **OPTIONS,
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["codes", "out.jsonl"])
def test_predictions_are_written_to_a_bucket_and_joined_from_it(access, tmp_path, name):
    root, url, remote = tmp_path / "corpus", f"s3://speech/out/{name}", {"storage_options": access}
    with pytest.raises(KeyError):
        extract(root, url, Extractor(tmp_path / "log", (0, 2, None)), remote=remote)
    with pytest.raises(DataError, match=r"unfinished|nothing at"):
        read_manifest(Source("train", join=url), root=root, remote=remote)
    extract(root, url, Extractor(tmp_path / "log"), remote=remote)
    assert len(logged(tmp_path / "log")) == 10
    for source in (Source("train", join=url), url):
        table = read_manifest(source, root=root, remote=remote)
        assert table["codes"].to_pylist() == [codes_of(root / f"train_{index}.wav") for index in range(10)]
    extract(root, url, remote=remote)
    with pytest.raises(DataError, match="Cannot write in s3://absent/"):
        extract(root, f"s3://absent/{name}", remote=remote)


@pytest.mark.long
def test_subtitles_are_written_to_a_bucket(access, tmp_path):
    model = Extractor()
    model.predict_step = lambda batch, batch_idx: batch.ids
    bucket = s3fs.S3FileSystem(**access, use_listings_cache=False)
    for _ in range(2):
        extract(tmp_path / "corpus", "s3://speech/srt/{id}.srt", model, remote={"storage_options": access})
    assert len(bucket.find("speech/srt")) == 2 * 10
    assert bucket.cat_file("speech/srt/train0.srt") == b"1\n00:00:00,000 --> 00:00:00,200\ntrain0\n\n"
    bucket.pipe_file("speech/srt/train3.srt", b"corrected")
    with pytest.raises(DataError, match=r"s3://speech/srt/train3\.srt would be overwritten"):
        extract(tmp_path / "corpus", "s3://speech/srt/{id}.srt", model, remote={"storage_options": access})


def test_s3_gives_the_local_batches_and_resumes_exactly(access, tmp_path):
    loader = on_s3(access, 1).train_dataloader()
    assert_same_batches(loader, batches(tmp_path / "corpus"))
    assert SECRET not in str(loader.state_dict())
    assert assert_resumes_from_every_step(functools.partial(on_s3, access), tmp_path, ["on_train_batch_end"]) >= 4
    make = functools.partial(chunk_module, train="kaldi", normalize="speaker", chunks={"repeat": 3})
    assert_same_batches(
        make("s3://speech", remote={"storage_options": access}).train_dataloader(), make(tmp_path).train_dataloader()
    )


@pytest.mark.long
def test_patterns_and_folders(access, tmp_path):
    names, bucket = write_corpus(tmp_path / "all"), s3fs.S3FileSystem(**access)
    for path in filter(os.path.isfile, (tmp_path / "all").rglob("*")):
        bucket.pipe_file(f"speech/{path.relative_to(tmp_path)}", path.read_bytes())
    for name in names:
        assert rows("s3://speech/all", name, storage_options=access) == rows(tmp_path / "all", name), name


@pytest.mark.long
def test_a_second_start_gets_no_object_and_sees_another_writers_change(access, monkeypatch):
    writer, calls, call = s3fs.S3FileSystem(**access, skip_instance_cache=True), [], s3fs.S3FileSystem._call_s3

    async def counted(self, method, *args, **kwargs):
        calls.append(method)
        return await call(self, method, *args, **kwargs)

    def start():
        calls.clear()
        return [texts("s3://speech/new", name, storage_options=access) for name in ("*.tar", "s.tar", "m.tsv")]

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    # Our own copies of a request do not pass through s3fs.
    copied = s3._copied
    monkeypatch.setattr(s3, "_copied", lambda *arguments: calls.append("get_object") or copied(*arguments))
    for text in ("old", "new"):
        writer.pipe({"speech/new/s.tar": shard(1, text), "speech/new/m.tsv": table_of("a.wav", text=text).encode()})
        assert start() == [[text]] * 3 and "get_object" in calls
        assert start() == [[text]] * 3 and "get_object" not in calls and len(calls) <= 3


@pytest.mark.parametrize("access", [minio], indirect=True)
def test_a_wrong_secret_is_said_to_be_denied_and_is_not_shown(access):
    with pytest.raises(DataError, match=r"s3://speech/packed/train.*denied") as refusal:
        on_s3(access | {"secret": SECRET + "x"}, 0).setup("fit")
    assert SECRET not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.long
@pytest.mark.parametrize("save", [fsdp, deepspeed, pieces])
def test_a_sharded_checkpoint(access, tmp_path, save):
    data = module(tmp_path / "corpus")
    data.setup("fit")
    save(data, tmp_path / "last.ckpt")
    s3fs.S3FileSystem(**access).put(str(tmp_path / "last.ckpt"), "speech/last.ckpt", recursive=True)
    restored = SpeechToTextDataModule.from_checkpoint("s3://speech/last.ckpt", remote={"storage_options": access})
    assert restored.tokenizer.pieces == data.tokenizer.pieces
