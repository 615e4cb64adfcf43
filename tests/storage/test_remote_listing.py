"""Patterns and folders mean by URL what they mean here."""

import functools
import http.server
import re

import pytest

from speech_datamodule import AudioDataModule, DataError
from tests.support.corpora import assert_same_batches
from tests.support.remote_data import levels, opened, parquet, put, rows, table_of, texts, wav, write_corpus
from tests.support.servers import etag, serving


@pytest.fixture(params=["http", "file"])
def url(request, tmp_path):
    with serving(tmp_path / "corpus", marks=etag, lists=True) as server:
        yield server.url if request.param == "http" else f"file://{tmp_path}/corpus"


def test_the_rows_are_the_local_ones(url, tmp_path):
    for name in write_corpus(tmp_path / "corpus"):
        assert rows(url, name) == rows(tmp_path / "corpus", name), name
    assert levels(url, "train") == [1, 2] and levels(url, "tree") == [12, 10, 11, 13, 14, 15]
    here, there = (
        AudioDataModule(root=root, val="tree", loader={"num_workers": 0}) for root in (tmp_path / "corpus", url)
    )
    assert_same_batches(here.val_dataloader(), there.val_dataloader())


def test_the_refusals_are_the_local_ones(url, tmp_path):
    write_corpus(root := tmp_path / "corpus")
    put(root / "half/train-00001-of-00002.parquet", parquet(1))
    for split in ("train", "test"):
        put(root / f"mixed/{split}/a.wav", wav(1))
    put(root / "empty/readme.md", "x")
    for name in ("data", "half", "half/train", "data/{train,dev}-*.parquet", "mixed", "empty"):
        with pytest.raises(DataError) as local:
            opened(root, name)
        with pytest.raises(DataError, match=re.escape(str(local.value).replace(str(root), url))):
            opened(url, name)
    for name in ("tree/*.flac", "data/*.tar"):
        with pytest.raises(DataError, match=re.escape(f"No file matches {url}/{name}")):
            opened(url, name)


def test_a_folder_that_must_be_local_is_not_read_as_plain_audio(url, tmp_path):
    folders = {
        "LibriSpeech": ["1/2/1-2.trans.txt", "1/2/1-2-0.wav"],
        "MLS": ["transcripts.txt", "audio/a.wav"],
        "MuST-C": ["txt/dev.yaml", "wav/a.wav"],
    }
    for kind, files in folders.items():
        for file in files:
            put(tmp_path / "corpus" / kind / file, "x")
        with pytest.raises(DataError, match=f"{kind} folder, which cannot be read by URL"):
            opened(url, kind)


def test_a_link_that_leads_in_a_circle_is_refused(url, tmp_path):
    put(tmp_path / "corpus/tree/a.wav", wav(1))
    (tmp_path / "corpus/tree/back").symlink_to(".")
    with pytest.raises(DataError, match="in a circle"):
        opened(url, "tree")


@pytest.mark.parametrize("status", [403, 404])
def test_a_server_that_cannot_list(tmp_path, status):
    write_corpus(tmp_path / "corpus")
    with serving(tmp_path / "corpus", status_of_missing=status) as server:
        assert levels(server.url, "wds/s#{0..1}.tar") == [3, 4]
        for name in ("wds/*.tar", "tree/**/*.wav", *(["train", "tree"] if status == 404 else [])):
            with pytest.raises(DataError, match=r"cannot be listed.*shards must be named"):
                opened(server.url, name)


def test_a_patterns_query_reaches_every_request(tmp_path):
    write_corpus(tmp_path / "corpus")
    with serving(tmp_path / "corpus", lists=True, query="key=word") as server:
        assert levels(None, f"{server.url}/tree/b*/**/*.wav?key=word") == [13, 14]


@pytest.mark.long
def test_pythons_own_server(tmp_path):
    """It sends Last-Modified alone, and redirects from a folder's name to its index page."""
    names = write_corpus(root := tmp_path / "corpus")
    with serving(root, functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)) as server:
        # It ignores ranges, which tars need.
        for name in (name for name in names if not name.startswith(("wds", "nemo"))):
            assert rows(server.url, name) == rows(root, name), name
        for text in ("one", "two", "six"):
            put(root / "m.tsv", table_of("a.wav", text=text))
            assert texts(server.url, "m") == [text]


def test_a_busy_server_is_not_taken_to_have_an_empty_folder(tmp_path):
    write_corpus(tmp_path / "corpus")
    with serving(tmp_path / "corpus", lists=True, failures=[503]) as server:
        assert levels(server.url, "wds/*.tar") == [3, 4]
