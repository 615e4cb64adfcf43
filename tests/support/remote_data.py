"""Small corpora for the tests of remote storage, and what reads them."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import soundfile

from speech_datamodule import Source
from speech_datamodule.config.source import Manifest
from speech_datamodule.corpus.paths import Paths
from speech_datamodule.corpus.sources import open_source
from speech_datamodule.storage.locations import Locator, parse_location
from speech_datamodule.storage.remote import Remote
from speech_datamodule.util.cache import Cache


def wav(level):
    """All have one size, and the level tells them apart."""
    soundfile.write(file := io.BytesIO(), np.full(800, level, np.int16), 16000, format="WAV")
    return file.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def table_of(*paths, text="x"):
    return "id\taudio\ttext\n" + "".join(f"u{number}\t{path}\t{text}\n" for number, path in enumerate(paths))


def parquet(level, text="x"):
    rows = pa.table({"audio": [{"bytes": wav(level), "path": "a.wav"}], "text": [text]})
    pyarrow.parquet.write_table(rows, file := io.BytesIO(), compression="none")
    return file.getvalue()


def tar(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def shard(level, text="x"):
    """Its text lies beyond the first few kilobytes."""
    return tar({f"k{level}.wav": wav(level), f"k{level}.bin": bytes(9000), f"k{level}.txt": text.encode()})


def write_corpus(root):
    """Returns names that each find some of it."""
    for number in range(2):
        put(root / f"data/train-0000{number}-of-00002.parquet", parquet(number + 1))
        put(root / f"wds/s#{number}.tar", shard(number + 3))
        put(root / f"nemo/audio_{number}.tar", tar({f"n{number}.wav": wav(number + 5)}))
        row = {"audio_filepath": f"n{number}.wav", "text": "x"}
        put(root / f"nemo/sharded_manifests/manifest_{number}.json", json.dumps(row))
    put(root / "data/test-00000-of-00001.parquet", parquet(7))
    put(root / "spark.parquet/part-0.parquet", parquet(9))
    put(root / "q?[1]/dev-00000-of-00001.parquet", parquet(8))
    for level, name in enumerate(["ann/a#1", "ann/a%20b", "ann/a b", "bob/what?", "bob/é 5%/deep", "top", ".old/a"]):
        put(root / f"tree/{name}.wav", wav(10 + level))
        put(root / f"tree/{name}.txt", f"text {level}")
    put(root / "lj/wavs/LJ001.wav", wav(20))
    put(root / "lj/metadata.csv", "LJ001|One.|One.\n")
    put(root / "list.txt", "tree/top.wav\ntree/ann/a#1.wav\n")
    return [
        *("train", "data/test", "data/train-*.parquet", "q?[1]", "q?[1]/dev", "wds", "wds/", "wds/s#?.tar"),
        *("nemo/sharded_manifests", "nemo/sharded_manifests/manifest_*.json", "lj", "spark", "list.txt"),
        *("tree", "tree/*/*.wav", "tree/**/*.wav", "tree/b*/**", "tree/ann/a?b.wav", "tree/[a]nn/*"),
    ]


def opened(root, name, **remote):
    """The table and its locator, as at a fresh start."""
    paths = Paths(root, cache := Cache(None), Remote(**remote), retries=1)
    source = Source(paths.without_credentials(name), name="it")
    table = open_source(source, paths, cache, Manifest(), True, lambda folder: None)
    return table, Locator(paths.audio_folders(table, None), retries=1, shards=table.shards, remote=paths.remote)


def rows(root, name, **remote):
    """Each row's id, text, speaker and level."""
    table, locator = opened(root, name, **remote)

    def level(location):
        def read():
            with locator.blob(*parse_location(location)[:3]) as blob:
                return int(soundfile.read(io.BytesIO(blob.bytes_at(0, blob.size)), dtype="int16")[0][0])

        return locator.retrying(location, read)

    columns = ("id", "text", "speaker")
    return [
        (*(table.value(column, row) for column in columns), level(table.value("audio", row)))
        for row in range(len(table))
    ]


def levels(root, name, **remote):
    return [row[-1] for row in rows(root, name, **remote)]


def texts(root, name, **remote):
    return list(opened(root, name, **remote)[0].values("text"))
