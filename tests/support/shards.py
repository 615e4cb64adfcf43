"""Sharded corpora whose every clip has its own level and length, and what a DataModule serves of them."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from speech_datamodule import AudioDataModule, Waveform
from tests.support.remote_data import put, tar

ROWS = 3


def samples_of(level):
    return 4000 + 160 * level


def clip(level, samples=None, kind="WAV"):
    file = io.BytesIO()
    soundfile.write(file, np.full(samples or samples_of(level), level, np.int16), 16000, format=kind)
    return file.getvalue()


def levels_of(shard):
    return range(shard * ROWS + 1, (shard + 1) * ROWS + 1)


def expected(shards):
    """Each row's text, level and length."""
    return {f"u{level}": (f"t{level}", level, samples_of(level)) for shard in shards for level in levels_of(shard)}


def write_webdataset(folder, shard, text="t"):
    members = {}
    for level in levels_of(shard):
        members |= {f"u{level}.wav": clip(level), f"u{level}.txt": f"{text}{level}".encode()}
    put(folder / f"s{shard}.tar", tar(members))


def write_parquet(folder, shard, text="t", **options):
    rows = [
        {"id": f"u{level}", "audio": {"bytes": clip(level), "path": None}, "text": f"{text}{level}"}
        for level in levels_of(shard)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / f"s{shard}.parquet", **{"compression": "none", **options})


def write_compressed(folder, shard, text="t"):
    write_parquet(folder, shard, text, compression="zstd")


def write_nemo(folder, shard, text="t"):
    put(folder / f"audio_{shard}.tar", tar({f"u{level}.wav": clip(level) for level in levels_of(shard)}))
    rows = ({"audio_filepath": f"u{level}.wav", "text": f"{text}{level}"} for level in levels_of(shard))
    put(folder / f"sharded_manifests/manifest_{shard}.json", "\n".join(map(json.dumps, rows)))


def write_shar(folder, shard, text="t"):
    cuts, members = [], {}
    for level in levels_of(shard):
        seconds = samples_of(level) / 16000
        source = {"type": "shar", "channels": [0], "source": ""}
        recording = {"id": "r", "sources": [source], "sampling_rate": 16000, "duration": seconds}
        span = {"id": f"u{level}", "start": 0, "duration": seconds, "channel": 0}
        cuts.append(span | {"recording": recording, "supervisions": [span | {"text": f"{text}{level}"}]})
        members |= {f"u{level}.wav": clip(level), f"u{level}.json": json.dumps(recording).encode()}
    put(folder / f"cuts.{shard:06}.jsonl", "\n".join(map(json.dumps, cuts)))
    put(folder / f"recording.{shard:06}.tar", tar(members))


def write_idx(path):
    """As Lhotse's create_tar_index does."""
    with tarfile.open(path) as archive:
        offsets = [member.offset for member in archive.getmembers()[::2]]
    put(path.with_name(f"{path.name}.idx"), np.array([*offsets, path.stat().st_size], "<u8").tobytes())


def write_indexed_shar(folder, shard, text="t"):
    write_shar(folder, shard, text)
    write_idx(folder / f"recording.{shard:06}.tar")


# How each is written, and named below its folder.
KINDS = {
    "webdataset": (write_webdataset, "s*.tar"),
    "parquet": (write_parquet, "s*.parquet"),
    "compressed": (write_compressed, "s*.parquet"),
    "nemo": (write_nemo, "sharded_manifests"),
    "shar": (write_shar, ""),
    "indexed shar": (write_indexed_shar, ""),
}


def started(split, cache="cache", workers=0, **settings):
    settings = {"features": Waveform(), "normalize": None, "extras": ["text"], **settings}
    data = AudioDataModule(test=split, cache_dir=cache, loader={"num_workers": workers}, **settings)
    data.prepare_data()
    data.setup("test")
    return data


def served(data):
    found = {}
    for batch in data.test_dataloader():
        for row, name in enumerate(batch.ids):
            samples = batch.inputs[row, : batch.input_lengths[row]] * 32768
            assert samples.min() == samples.max()
            found[name] = (batch.extras["text"][row], int(samples[0]), len(samples))
    return found


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
