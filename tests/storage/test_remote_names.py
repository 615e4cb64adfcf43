"""Special characters in the names of remote files."""

import traceback

import pytest

from speech_datamodule import AudioDataModule, DataError, Source, read_manifest
from speech_datamodule.util.urls import without_secrets
from tests.support.corpora import assert_same_batches
from tests.support.remote_data import levels, opened, put, table_of, tar, wav
from tests.support.servers import serving

NAMES = ["a#1.wav", "what?.wav", "100%.wav", "a%20b.wav", "x#y?/c d+é.wav", "a.wav#2.wav", "k?v=1.wav"]


def test_a_relative_path_is_a_files_name(tmp_path):
    for level, name in enumerate([*NAMES, "a", "a.wav", "what"]):
        put(tmp_path / "c#1" / name, wav(level))
    put(tmp_path / "c#1/s#.tar", tar({"a.wav": wav(7)}))
    put(tmp_path / "c#1/m?5%.tsv", table_of(*NAMES, f"s#.tar:512:{len(wav(7))}"))
    with serving(tmp_path) as server:
        assert levels(server.url, "c#1/m?5%") == levels(None, f"{server.url}/c%231/m%3F5%25.tsv") == list(range(8))
        roots = tmp_path / "c#1", f"{server.url}/c%231"
        here, there = (Source(read_manifest("m?5%.tsv", root=root)) for root in roots)
        loaders = (AudioDataModule(val=one, loader={"num_workers": 0}) for one in (here, there))
        assert_same_batches(*(data.val_dataloader() for data in loaders))


def test_paths_that_are_written_as_in_a_url_still_work(tmp_path):
    put(tmp_path / "a b.wav", wav(1))
    put(tmp_path / "c#.wav", wav(2))
    put(tmp_path / "my set.tsv", table_of("a%20b.wav", "c%23.wav", "a b.wav#t=1"))
    with serving(tmp_path) as server:
        assert levels(server.url, "my%20set") == [1, 2, 1]
        put(tmp_path / "d.wav", wav(3))
        put(tmp_path / "signed.tsv", table_of("d.wav?key=d.wav"))
        server.query = "key={name}"
        assert levels(None, f"{server.url}/signed.tsv?key=signed.tsv") == [3]


def test_a_path_with_two_meanings_is_refused(tmp_path):
    for level, name in enumerate(["a b", "a%20b"]):
        put(tmp_path / f"{name}.wav", wav(level))
        put(tmp_path / f"{name}.tsv", table_of("a%20b.wav"))
    with serving(tmp_path) as server:
        with pytest.raises(DataError, match=r"^a%20b.wav: it could mean both .*/a%2520b.wav and .*Write the full URL"):
            levels(server.url, "a b")
        with pytest.raises(DataError, match=r"^a%20b: it could mean both"):
            levels(server.url, "a%20b")
        # One is beside the manifest, and the other under the root.
        put(tmp_path / "c d.wav", wav(1))
        put(tmp_path / "inner/c%20d.wav", wav(2))
        put(tmp_path / "inner/m.tsv", table_of("c%20d.wav"))
        with pytest.raises(DataError, match="could mean both"):
            levels(server.url, "inner/m")
        put(tmp_path / "full.tsv", table_of(f"{server.url}/a%20b.wav", f"{server.url}/a%2520b.wav"))
        assert levels(server.url, "full") == [0, 1]


@pytest.mark.parametrize("name", ["a.wav#2.wav", "a.wav?.wav"])
def test_a_missing_file_is_named_and_is_not_taken_for_another(tmp_path, name):
    put(tmp_path / "a.wav", wav(1))
    put(tmp_path / "m.tsv", table_of(name))
    with serving(tmp_path) as server, pytest.raises(DataError) as refusal:
        levels(server.url, "m")
    assert str(refusal.value).startswith(f"{name}: there is no such file")


def test_a_question_mark_in_a_full_url_is_refused_and_both_remedies_work(tmp_path):
    for level, name in enumerate(("spk", "spk1", "spk2")):
        put(tmp_path / name / "a.wav", wav(level))
    with serving(tmp_path, lists=True) as server:
        for url in (server.url, f"file://{tmp_path}"):
            with pytest.raises(DataError, match=rf"^The \? after {url}/spk starts") as refusal:
                AudioDataModule(train=f"{url}/spk?/*")
            assert ("%3F" in str(refusal.value)) == (url == server.url)
            assert levels(url, "spk?/*") == [1, 2]
        assert levels(None, f"{server.url}/spk%3F/*") == levels(None, f"file://{tmp_path}/spk?/a.wav") == [1, 2]


def test_only_a_query_that_looks_like_a_pattern_is_refused(tmp_path):
    with serving(tmp_path) as server:
        for name in ("s?.tar", "s??.tar", "spk?", "a?b.wav?key=hunter2"):
            with pytest.raises(DataError, match="wildcard") as refusal:
                AudioDataModule(train=f"{server.url}/{name}")
            assert "hunter2" not in str(refusal.value)
        for name in ("a.tsv?hunter2", "a.tsv?key=hunter2.tsv", "*.tar?key=hunter2*"):
            data = AudioDataModule(train=f"{server.url}/{name}")
            assert data.split_names("train") == [f"{server.url}/{name.partition('?')[0]}"]


def test_a_relative_paths_signature_is_not_shown(tmp_path):
    put(tmp_path / "m.tsv", table_of("a.wav?key=hunter2"))
    with serving(tmp_path) as server:
        _, locator = opened(server.url, "m")
        server.failures, location = [500] * 2, "a.wav?key=hunter2"
        with pytest.raises(DataError, match=r"^a.wav: .*500") as refusal:
            locator.read(location, print)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://me:word@host/my set/a.tsv?word", "http://host/my set/a.tsv"),
        ("at 'https://host/a?word.wav' here", "at 'https://host/a' here"),
        ("s3://bucket/what?.wav", "s3://bucket/what?.wav"),
        ("s3://bucket/a?key=word.wav", "s3://bucket/a"),
        ("abfs://box@account.dfs.core.windows.net/a?sig=word", "abfs://box@account.dfs.core.windows.net/a"),
    ],
)
def test_what_counts_as_a_secret(text, shown):
    assert without_secrets(text) == shown
