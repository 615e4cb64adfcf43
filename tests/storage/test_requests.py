"""What rows cost at the server: its requests and its connections. S3 is a plain server here, which is read unsigned."""

import collections
import json
import shutil
import time

import pytest
import soundfile

from speech_datamodule import AudioDataModule, Noise, OneOf, Reverb, Source, SpeechToTextDataModule, TaskDataModule
from speech_datamodule.storage.remote import Remote, RemoteFiles
from speech_datamodule.util.cache import Cache
from tests.storage.test_servers import s3_options
from tests.support.corpora import assert_same_batches, noise, varied, write_split, write_tsv
from tests.support.jobs import TIMEOUT_SECONDS
from tests.support.pairs import Calling, write_jsonl
from tests.support.remote_data import put
from tests.support.servers import Throttling, etag, gathering, serving
from tests.support.tools import pack

HERE = {"loader": {"num_workers": 0}}


def speech(root, rows=4, train="train.tsv", **options):
    shared = {"tokenizer": {"model_type": "char"}, "batching": {"max_rows": rows}, **HERE}
    return SpeechToTextDataModule(root=root, train=train, **shared | options)


def reached(protocol, server, monkeypatch):
    """The root and the remote options for the folder `bucket`."""
    if protocol == "s3":
        return "s3://bucket", s3_options(server, monkeypatch)
    return f"{server.url}/bucket", {}


def ready(data, server):
    """The loader, with the start's requests and kept rows out of the way."""
    loader = data.train_dataloader()
    shutil.rmtree(Cache(None).folder / "remote", ignore_errors=True)
    server.asked.clear()
    server.sizes.clear()
    return loader


@pytest.mark.parametrize("protocol", ["s3", pytest.param("http", marks=pytest.mark.long)])
@pytest.mark.parametrize("gigabytes", [None, 1e-4])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_row_costs_one_get(tmp_path, monkeypatch, protocol, gigabytes, is_packed):
    write_split(tmp_path / ("loose" if is_packed else "bucket"), "train", varied(24))
    if is_packed:
        pack(speech(tmp_path / "loose"), tmp_path / "bucket")
    with serving(tmp_path, marks=etag) as server:
        root, remote = reached(protocol, server, monkeypatch)
        loader = ready(speech(root, remote=remote | {"cache_gigabytes": gigabytes}), server)
        assert_same_batches(loader, speech(tmp_path / "bucket").train_dataloader())
    assert [method for method, _ in server.asked] == ["GET"] * 24


@pytest.mark.parametrize("protocol", ["s3", pytest.param("http", marks=pytest.mark.long)])
@pytest.mark.parametrize("gigabytes", [None, 1])
def test_a_span_costs_a_get_for_its_header_and_one_for_itself(tmp_path, monkeypatch, protocol, gigabytes):
    (tmp_path / "bucket").mkdir()
    for number in range(6):
        soundfile.write(tmp_path / f"bucket/{number}.wav", noise(160_000, number), 16000)
    spans = [{"audio_filepath": f"{number}.wav", "offset": 5, "duration": 1, "text": "x"} for number in range(6)]
    put(tmp_path / "bucket/train.json", "\n".join(map(json.dumps, spans)))
    with serving(tmp_path, marks=etag) as server:
        root, remote = reached(protocol, server, monkeypatch)
        loader = ready(speech(root, train="train.json", remote=remote | {"cache_gigabytes": gigabytes}), server)
        assert_same_batches(loader, speech(tmp_path / "bucket", train="train.json").train_dataloader())
    assert [method for method, _ in server.asked] == ["GET"] * 12


@pytest.mark.parametrize("protocol", ["s3", pytest.param("http", marks=pytest.mark.long)])
def test_a_later_start_checks_a_kept_row_with_one_byte(tmp_path, monkeypatch, protocol):
    with serving(tmp_path, marks=etag) as server:
        root, remote = reached(protocol, server, monkeypatch)
        for content, sizes in ((b"old", [3]), (b"old", [1]), (b"new", [1, 3])):
            put(tmp_path / "bucket/a", content)
            server.sizes.clear()
            files = RemoteFiles(Remote(**remote, cache_gigabytes=1), tmp_path / "cache")
            assert [files.read(f"{root}/a", 0, None) for _ in range(2)] == [content] * 2 and server.sizes == sizes


@pytest.mark.parametrize("protocol", ["s3", pytest.param("http", marks=pytest.mark.long)])
@pytest.mark.parametrize("concurrency", [3, pytest.param(120, marks=pytest.mark.long)])
def test_concurrency_is_the_number_of_connections(tmp_path, monkeypatch, protocol, concurrency):
    rows = write_split(tmp_path / "bucket", "train", [0.1] * (2 * concurrency + 10), same_audio=True)
    for number, row in enumerate(rows):
        (tmp_path / f"bucket/{number}.wav").hardlink_to(tmp_path / "bucket" / row["audio"])
        row["audio"] = f"{number}.wav"
    write_tsv(tmp_path / "bucket/train.tsv", rows)
    with gathering(tmp_path) as server:
        root, remote = reached(protocol, server, monkeypatch)
        loader = speech(root, concurrency + 5, remote=remote | {"concurrency": concurrency}).train_dataloader()
        # The first epoch starts on threads, and the second is fetched ahead.
        for _ in range(2):
            server.gathers, server.most_at_once = concurrency, 0
            server.connections.clear()
            assert sum(map(len, loader)) == len(rows)
            assert server.most_at_once == concurrency == len(server.connections)


def wait_until(is_true):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_next_batch_is_fetched_before_it_is_asked_for(tmp_path):
    write_split(tmp_path / "corpus", "train", [0.2] * 16)
    with serving(tmp_path / "corpus") as server:
        batches = iter(ready(speech(server.url), server))
        assert len(next(batches)) == len(next(batches)) == 4
        wait_until(lambda: len(server.asked) == 12)
        assert len(list(batches)) == 2 and len(server.asked) == 16


def test_a_request_that_was_made_ahead_is_throttled_and_fails_like_any_other(tmp_path, waits):
    rows = write_split(tmp_path / "corpus", "train", [0.2] * 16)
    skipping = {"on_error": "skip", "bad_rows": {"max_share": 0.5}}
    with serving(tmp_path / "corpus", Throttling) as server:
        remote, local = (speech(root, **skipping).train_dataloader() for root in (server.url, tmp_path / "corpus"))
        assert_same_batches(remote, local)
        (tmp_path / "corpus" / rows[5]["audio"]).unlink()
        server.refusals = [(429, {"Retry-After": "7"})] * 3
        server.failures = [500]
        server.asked.clear()
        assert_same_batches(remote, local)
    assert len(server.asked) == 16 and sorted(wait >= 7 for wait in waits) == [False, True, True, True]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.long)])
def test_remote_noises_and_responses_are_fetched_together_for_local_speech(tmp_path, workers):
    def data(place):
        babble = Noise(manifest=Source("noises.tsv", root=place), min_count=2, max_count=4)
        augment = ["speed", Reverb(manifest=Source("rooms.tsv", root=place)), OneOf([babble, Noise()], weights=[9, 1])]
        return speech(tmp_path / "corpus", 2, augment=augment, loader={"num_workers": workers})

    write_split(tmp_path / "corpus", "train", varied(12))
    write_split(tmp_path / "sounds", "noises", varied(60))
    write_split(tmp_path / "sounds", "rooms", [0.05] * 30)
    with gathering(tmp_path / "sounds") as server:
        remote, local = data(server.url).train_dataloader(), data(tmp_path / "sounds").train_dataloader()
        assert_same_batches(remote, local)
        server.gathers, server.most_at_once = 8, 0
        assert_same_batches(remote, local)
    # Two rows on threads would make two requests at a time.
    assert server.most_at_once >= 8


def write_columns(tmp_path, url):
    """Local audio, and further files at `url`."""
    rows = []
    for number in range(12):
        names = [f"{kind}{number}.wav" for kind in ("main", "clean", "unused", "first", "second")]
        for seed, name in enumerate(names):
            soundfile.write(tmp_path / name, noise(1600, 5 * number + seed), 16000)
        clean, unused, first, second = (f"{url}/{name}" for name in names[1:])
        clips = [{"path": first}, {"path": second}]
        rows.append({"audio": names[0], "duration": 0.1, "clean": clean, "unused": unused, "clips": clips})
    write_jsonl(tmp_path / "train.jsonl", rows)


def sums(tmp_path, load):
    task = Calling(lambda row, draw: [float(audio.sum()) for audio in load(row, draw)], list)
    return TaskDataModule(task, root=tmp_path, train="train.jsonl", batching={"max_rows": 2}, **HERE).train_dataloader()


def test_only_the_columns_that_a_task_reads_are_fetched_ahead(tmp_path):
    def load(row, draw):
        return [row.audio(), row.audio("clean"), *row.audios("clips")]

    write_columns(tmp_path, tmp_path)
    local = sums(tmp_path, load)
    expected = [list(local), list(local)]
    with gathering(tmp_path) as server:
        write_columns(tmp_path, server.url)
        remote = sums(tmp_path, load)
        server.asked.clear()
        assert list(remote) == expected[0]
        server.gathers, server.most_at_once = 12, 0
        assert list(remote) == expected[1] and server.most_at_once == 12
    kinds = collections.Counter(path.strip("/0123456789.wav") for _, path in server.asked)
    assert kinds == {"clean": 24, "first": 24, "second": 24}


def test_clips_that_a_task_chooses_among_are_fetched_on_threads_and_only_once_chosen(tmp_path):
    with gathering(tmp_path) as server:
        write_columns(tmp_path, server.url)
        remote = sums(tmp_path, lambda row, draw: [row.clips(row["clips"])[row.number % 2].audio()])
        server.asked.clear()
        list(remote)
        server.gathers, server.most_at_once = 2, 0
        list(remote)
    assert len(server.asked) == 24 and server.most_at_once == 2


@pytest.mark.long
def test_a_further_column_of_the_audio_task_is_fetched_ahead(tmp_path):
    def loader():
        options = {"columns": ["clean"], "batching": {"max_rows": 2}, **HERE}
        return AudioDataModule(root=tmp_path, train="train.jsonl", **options).train_dataloader()

    with gathering(tmp_path) as server:
        write_columns(tmp_path, server.url)
        remote = loader()
        list(remote)
        server.gathers, server.most_at_once = 4, 0
        server.asked.clear()
        list(remote)
    assert len(server.asked) == 12 and server.most_at_once == 4


@pytest.mark.long
def test_pack_fetches_its_rows_together(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(12))
    with gathering(tmp_path / "corpus") as server:
        data = speech(server.url)
        data.plan()
        server.gathers, server.most_at_once, server.patience = 8, 0, 0.1
        pack(data, tmp_path / "packed")
    assert server.most_at_once >= 8
