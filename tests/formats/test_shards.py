"""Each shard is indexed once and on its own, and Parquet is read in place."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from speech_datamodule import AudioDataModule, DataError, Source, read_manifest
from speech_datamodule.formats.readers import tar_shards
from speech_datamodule.formats.shards import tars
from speech_datamodule.storage.locations import parse_location
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.errors import ChangedError
from tests.support.remote_data import opened, put, tar
from tests.support.servers import Handler, etag, serving
from tests.support.shards import (
    KINDS,
    bytes_in,
    clip,
    expected,
    served,
    started,
    write_compressed,
    write_idx,
    write_indexed_shar,
    write_parquet,
    write_webdataset,
)


@pytest.fixture
def server(tmp_path):
    (tmp_path / "www").mkdir()
    with serving(tmp_path / "www", marks=etag, lists=True) as server:
        yield server


def fetched(server):
    """The shards that were read since the last call, once for each request."""
    names = sorted(path.rpartition("/")[2] for path, _ in server.requests if path.endswith((".tar", ".parquet")))
    server.requests.clear()
    return names


@pytest.mark.parametrize("kind", KINDS)
def test_a_start_reads_each_shard_once_and_a_later_one_only_what_is_new(server, kind):
    write, name = KINDS[kind]
    folder, url = server.folder / "corpus", f"{server.url}/corpus/{name}"

    def shard_file(number):
        return [
            path.name for path in folder.glob(f"*{number}.[tp]*") if path.suffix != ".idx" and kind != "indexed shar"
        ]

    for number in range(3):
        write(folder, number)
    data = started(url)
    # No row states its length, except in Shar.
    assert fetched(server) == [*shard_file(0), *shard_file(1), *shard_file(2)]
    assert served(data) == expected(range(3)) == served(started(str(folder / name)))
    assert len(fetched(server)) == (0 if kind == "compressed" else 9)

    write(folder, 3)
    data = started(url)
    assert fetched(server) == shard_file(3)
    assert served(data) == expected(range(4))

    fetched(server)
    write(folder, 1, text="T")
    data = started(url)
    assert fetched(server) == (shard_file(1) if name.startswith("s*") else [])
    assert served(data) == expected(range(4)) | {
        name: (text.upper(), *rest) for name, (text, *rest) in expected([1]).items()
    }


@pytest.mark.parametrize("kind", ["webdataset", "parquet"])
def test_other_options_cost_no_download(server, kind):
    write, name = KINDS[kind]
    for number in range(2):
        write(server.folder, number)
    read_manifest(f"{server.url}/{name}", cache_dir="cache")
    fetched(server)
    data = started(f"{server.url}/{name}", manifest={"columns": {"speaker": "txt" if "tar" in name else "text"}})
    assert fetched(server) == [] and served(data) == expected(range(2))


def test_the_rows_of_the_other_shards_are_not_parsed_again(tmp_path, monkeypatch):
    parsed = []
    rows = tar_shards._rows
    monkeypatch.setattr(tar_shards, "_rows", lambda index, *rest: parsed.append(index.shard.name) or rows(index, *rest))
    for count in 3, 4:
        write_webdataset(tmp_path / "wds", count - 3)
        write_webdataset(tmp_path / "wds", count)
        assert len(read_manifest("wds")) == 6 * (count - 2)
    assert parsed == ["s0.tar", "s3.tar", "s1.tar", "s4.tar"]


def noise(seed, count=20000, kind="FLAC", rate=16000, **options):
    file = io.BytesIO()
    soundfile.write(file, np.random.default_rng(seed).uniform(-0.5, 0.5, count), rate, format=kind, **options)
    return file.getvalue()


def content_at(location):
    path, offset, size, _ = parse_location(location)
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)


LAYOUTS = {
    "dictionary": {},
    "plain": {"use_dictionary": False, "write_page_index": True},
    "a page for each row": {"use_dictionary": False, "write_batch_size": 1, "data_page_size": 1, "row_group_size": 7},
    "version 2 pages": {"use_dictionary": False, "data_page_version": "2.0", "write_page_checksum": True},
    "lengths apart": {"use_dictionary": False, "column_encoding": {"audio.bytes": "DELTA_LENGTH_BYTE_ARRAY"}},
    "shared starts": {"use_dictionary": False, "column_encoding": {"audio.bytes": "DELTA_BYTE_ARRAY"}},
    "snappy": {"compression": "snappy"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_location_holds_its_cells_bytes(tmp_path, layout):
    def audio(seed):
        return {"bytes": noise(seed, 20000 + seed % 3), "path": "a.flac"}

    rows = [
        {
            "audio": audio(row % 16),
            "clean": audio(100 + row) if row % 4 else None,
            "turns": [audio(300 + row), audio(200)],
        }
        for row in range(20)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", **{"compression": "none", **LAYOUTS[layout]})
    found = read_manifest("a.parquet", cache_dir="cache").to_pylist()
    assert len(found) == 20
    for row, given in zip(found, rows, strict=True):
        assert content_at(row["audio"]) == given["audio"]["bytes"]
        assert (row["clean"] and content_at(row["clean"])) == (given["clean"] and given["clean"]["bytes"])
        assert list(map(content_at, row["turns"])) == [turn["bytes"] for turn in given["turns"]]
    audio_bytes = sum(len(one["bytes"]) for row in rows for one in (row["audio"], row["clean"], *row["turns"]) if one)
    if layout in ("shared starts", "snappy"):
        assert 0.9 < bytes_in(tmp_path / "cache") / audio_bytes < 1.02
    else:
        assert bytes_in(tmp_path / "cache") < 0.02 * (tmp_path / "a.parquet").stat().st_size


@pytest.mark.parametrize("gigabytes", [None, 1])
@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_remote_parquet_is_fetched_and_kept_once_at_most(server, tmp_path, compression, gigabytes):
    for shard in range(2):
        rows = [{"audio": {"bytes": noise(10 * shard + row, 80000)}, "text": "a"} for row in range(8)]
        pq.write_table(pa.Table.from_pylist(rows), server.folder / f"s{shard}.parquet", compression=compression)
    for _ in range(2):
        data = started(f"{server.url}/s{{0..1}}.parquet", remote={"cache_gigabytes": gigabytes})
        assert sum(len(batch.ids) for batch in data.test_dataloader()) == 16
    is_kept = compression == "snappy" or bool(gigabytes)
    assert len(fetched(server)) == (2 if is_kept else 2 + 2 * 16)
    assert bytes_in(tmp_path / "cache") / bytes_in(server.folder) == pytest.approx(int(is_kept), abs=0.02)


@pytest.mark.parametrize("honours_ranges", [False, True])
def test_parquet_is_unpacked_if_its_server_ignores_ranges(server, tmp_path, honours_ranges):
    server.offers_ranges = False
    server.honours_ranges = honours_ranges
    write_parquet(server.folder, 0)
    assert served(started(f"{server.url}/s0.parquet")) == expected([0])
    (copy,) = tmp_path.glob("cache/shards/*.audio")
    assert (copy.stat().st_size == 0) == honours_ranges


def test_a_saved_dataset_is_read_in_place_also_by_url(server, tmp_path):
    write_parquet(tmp_path, 0)
    table = pq.read_table("s0.parquet")
    put(server.folder / "saved/state.json", json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    put(server.folder / "saved/dataset_info.json", "{}")
    with pa.ipc.new_stream(str(server.folder / "saved/data-0.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    for split in (f"{server.url}/saved", "www/saved", f"{server.url}/saved/data-0.arrow"):
        assert served(started(split)) == expected([0])
    assert [path.stat().st_size for path in tmp_path.glob("cache/shards/*.audio")] == [0, 0]


def test_unpacked_audio_outlives_the_cache_and_is_made_again_if_damaged(tmp_path):
    for number in range(2):
        write_compressed(tmp_path, number)
    data = started("s*.parquet")
    shutil.rmtree("cache")
    assert served(data) == expected(range(2))
    started("s*.parquet")
    first, second = tmp_path.glob("cache/shards/*.audio")
    first.write_bytes(bytes(first.stat().st_size))
    second.unlink()
    assert served(started("s*.parquet")) == expected(range(2))


@pytest.mark.parametrize("is_large", [False, True])
def test_the_lengths_in_an_index_are_those_of_the_files(server, tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(tars, "_MOST_BYTES_HELD", 5000)
    files = {
        "a.wav": noise(0, 9001, "WAV", 8000),
        "b.flac": noise(1, 30011, rate=44100),
        "c.mp3": noise(2, 22222, "MP3"),
        "d.ogg": noise(3, 17001, "OGG"),
        "e.opus": noise(4, 18003, "OGG", subtype="OPUS"),
    }
    for name, content in files.items():
        put(tmp_path / "loose" / name, content)
    put(server.folder / "s.tar", tar(files))

    def seconds(split):
        data = AudioDataModule(test=split, cache_dir="cache")
        reader = data._pipeline.speech
        return reader.declared_lengths(reader.tables("test")[0]).counts.tolist()

    assert seconds(f"{server.url}/s.tar") == seconds("www/s.tar") == seconds("loose")
    assert seconds("loose")[:2] == [9001 / 8000, 30011 / 44100] and fetched(server) == ["s.tar"]


def test_a_damaged_member_is_a_bad_row_and_no_more(server):
    put(server.folder / "s.tar", tar({"u1.wav": clip(1), "u1.txt": b"t1", "u2.wav": b"RIFF", "u2.txt": b"t2"}))
    with pytest.raises(DataError, match=r"id 'u2'.*on_error=skip"):
        served(started(f"{server.url}/s.tar"))
    assert list(served(started(f"{server.url}/s.tar", on_error="skip"))) == ["u1"]


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_long_names_and_folders_in_a_streamed_tar(server, form):
    name = "é/" + "long" * 40
    with tarfile.open(server.folder / "s.tar", "w", format=form) as archive:
        folder = tarfile.TarInfo("é")
        folder.type = tarfile.DIRTYPE
        archive.addfile(folder)
        for suffix, content in {"bin": bytes(9216), "wav": clip(1), "txt": b"t1"}.items():
            member = tarfile.TarInfo(f"{name}.{suffix}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    assert served(started(f"{server.url}/s.tar")) == {name: expected([0])["u1"]}


@pytest.mark.parametrize("size", [300, 512, 5000, 9216, 9728])
def test_a_remote_tar_that_is_cut_short_is_refused(server, size):
    write_webdataset(server.folder, 0)
    put(server.folder / "s0.tar", (server.folder / "s0.tar").read_bytes()[:size])
    with pytest.raises(DataError, match=r"s0\.tar is not a whole, uncompressed tar"):
        started(f"{server.url}/s0.tar")


@pytest.mark.parametrize("is_remote", [False, True])
def test_parquet_that_is_rewritten_in_the_run_is_named_and_never_skipped(server, is_remote):
    def write(levels):
        rows = [{"audio": {"bytes": clip(level, 8000)}, "text": str(level)} for level in levels]
        pq.write_table(pa.Table.from_pylist(rows), server.folder / "a.parquet", compression="none")

    write([1, 2])
    split = f"{server.url if is_remote else 'www'}/a.parquet"
    data = started(split, on_error="skip")
    write([2, 1])
    with pytest.raises(ChangedError, match=r"a\.parquet.*Start again"):
        served(data)
    assert list(served(started(split)).values()) == [("2", 2, 8000), ("1", 1, 8000)]


def test_the_same_audio_in_two_remote_parquet_files_is_a_leak(server):
    for name, compression in {"train": "none", "test": "snappy"}.items():
        write_parquet(server.folder / name, 0, compression=compression)
    with pytest.raises(DataError, match="on_leak"):
        served(started(f"{server.url}/test", train=f"{server.url}/train"))


def test_a_resume_finds_further_audio_unchanged_after_a_move_or_unpacking(tmp_path):
    def state(folder, level, compression):
        rows = [{"id": "a", "audio": {"bytes": clip(1)}, "clean": {"bytes": clip(level)}}]
        (tmp_path / folder).mkdir()
        pq.write_table(pa.Table.from_pylist(rows), f"{folder}/a.parquet", compression=compression)
        table = opened(tmp_path / folder, "a.parquet")[0]
        assert "clean" in table.movable_columns()
        return table.column_digest(table.column_for("clean"), Cache(None))

    assert state("a", 2, "none") == state("b", 2, "none") == state("c", 2, "zstd") != state("d", 3, "none")


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_shar_folder_that_lacks_a_file_of_cuts_is_refused(server, is_remote):
    for number in range(3):
        write_indexed_shar(server.folder, number)
    (server.folder / "cuts.000001.jsonl").unlink()
    with pytest.raises(DataError, match=r"has recording\.000001\.tar, but no cuts\.000001"):
        started(server.url if is_remote else "www")


def test_a_file_of_cuts_brings_its_tar_by_url(server):
    for number in range(2):
        write_indexed_shar(server.folder, number)
    assert served(started(f"{server.url}/cuts.000001.jsonl")) == expected([1])


@pytest.mark.parametrize("fault", ["another size", "another count", "cut short", "no placeholder"])
def test_an_idx_that_does_not_fit_is_passed_over(server, fault):
    write_indexed_shar(server.folder, 0)
    index, cuts = server.folder / "recording.000000.tar.idx", server.folder / "cuts.000000.jsonl"
    offsets = np.fromfile(index, "<u8")
    if fault == "another size":
        (offsets + 512).tofile(index)
    elif fault == "another count":
        np.delete(offsets, 1).tofile(index)
    elif fault == "cut short":
        put(index, index.read_bytes()[:-3])
    else:
        put(cuts, cuts.read_text().replace('"recording":', '"unused":'))
    data = started(server.url)
    assert fetched(server) == ["recording.000000.tar"] and served(data) == expected([0])


@pytest.mark.parametrize("is_remote", [False, True])
def test_cuts_in_another_order_than_their_idx_are_never_served(server, is_remote):
    write_indexed_shar(server.folder, 0)
    cuts = server.folder / "cuts.000000.jsonl"
    put(cuts, "\n".join(cuts.read_text().splitlines()[::-1]))
    split = server.url if is_remote else "www"
    with pytest.raises(ChangedError, match=r"recording\.000000\.tar.*Remove the \.idx"):
        served(started(split, on_error="skip"))
    (server.folder / "recording.000000.tar.idx").unlink()
    assert served(started(split)) == expected([0])


def test_an_idx_gives_the_rows_of_lhotses_own_folder(server, tmp_path):
    lhotse = pytest.importorskip("lhotse")
    cuts = []
    for number in range(5):
        put(tmp_path / f"{number}.flac", noise(number, 8000 + 800 * number))
        cut = lhotse.Recording.from_file(tmp_path / f"{number}.flac").to_cut().with_id("é" * 60 + str(number))
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="a")]
        cuts.append(cut)
    lhotse.CutSet(cuts).to_shar(server.folder, fields={"recording": "wav"}, shard_size=2)
    (plain,) = started("www").test_dataloader()
    for path in server.folder.glob("*.tar"):
        write_idx(path)
    data = started(server.url)
    assert fetched(server) == []
    for other in (data, started("www"), started(Source(read_manifest(server.url).drop_columns(["_shards"])))):
        (batch,) = other.test_dataloader()
        assert batch.ids == plain.ids and (batch.inputs == plain.inputs).all()


class Stalling(Handler):
    def do_GET(self):
        if self.command == "GET" and self.path == "/s2.tar":
            self.server.is_reached.set()
            self.server.may_go_on.wait(120)
        super().do_GET()


@pytest.mark.long
def test_a_start_that_is_killed_keeps_its_finished_shards(tmp_path):
    for number in range(4):
        write_webdataset(tmp_path / "www", number)
    events = {"is_reached": threading.Event(), "may_go_on": threading.Event()}
    with serving(tmp_path / "www", Stalling, marks=etag, **events) as server:
        url = f"{server.url}/s{{0..3}}.tar"
        settings = f"data.train='{url}'", "data.cache_dir=cache", "data.remote.concurrency=1"
        with subprocess.Popen([sys.executable, "-m", "speech_datamodule", "prepare", "data=audio", *settings]) as start:
            try:
                assert server.is_reached.wait(120)
            finally:
                start.kill()
        assert fetched(server) == ["s0.tar", "s1.tar"]
        server.may_go_on.set()
        data = started(url)
        assert set(fetched(server)) == {"s2.tar", "s3.tar"} and served(data) == expected(range(4))


@pytest.mark.parametrize("kind", [pa.dictionary(pa.int32(), pa.binary()), pa.binary(len(clip(1)))])
def test_audio_in_rarer_types_of_bytes(kind):
    pq.write_table(pa.table({"id": ["u1"], "audio": pa.array([clip(1)], kind), "text": ["t1"]}), "a.parquet")
    assert served(started("a.parquet")) == {"u1": expected([0])["u1"]}
