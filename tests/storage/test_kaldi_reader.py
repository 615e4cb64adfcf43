import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from speech_datamodule import DataError, read_kaldi_matrix
from speech_datamodule.storage.known_files import KnownFiles
from tests.support.corpora import module, only_batch, write_tsv
from tests.support.kaldi_data import ENCODINGS, chunk_module, encode, numbered, write_archive, write_folder, write_table

SETS = [
    (f"kaldi/{name}.scp", f"kaldi/expected/{name}.npz")
    for name in ("fm", "dm", "cm", "cm2", "cm3", "auto", "text", "ranges")
]
SETS += [("digits/test/feats.scp", "digits/expected/feats.npz")]


@pytest.mark.parametrize(("scp", "expected"), SETS)
def test_every_matrix_equals_kaldis_whole_and_as_any_chunk(reference, tmp_path, either_arithmetic, scp, expected):
    root, expected = reference / scp.split("/")[0], np.load(reference / expected)
    entries = dict(line.split() for line in (reference / scp).read_text().splitlines())
    wholes = {key: read_kaldi_matrix(location, root=root) for key, location in entries.items()}
    for key in expected:
        assert wholes[key].dtype == np.float32
        np.testing.assert_allclose(wholes[key], expected[key], atol=1e-4, rtol=0)

    for width in {whole.shape[1] for whole in wholes.values()}:
        keys = [key for key in entries if wholes[key].shape[1] == width]
        write_table(tmp_path / "part.scp", {key: entries[key] for key in keys})
        write_table(tmp_path / "utt2spk", {key: key for key in keys})
        data = chunk_module(root, train=tmp_path / "part.scp", chunks={"min_frames": 1, "max_frames": 70, "repeat": 40})
        for batch in data.train_dataloader():
            for key, chunk, start, length in zip(
                batch.ids, batch.inputs, batch.starts, batch.input_lengths, strict=True
            ):
                np.testing.assert_array_equal(chunk[:length], wholes[key][start : start + length])
                assert not chunk[length:].any()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_range_is_that_slice_of_the_whole(tmp_path, encoding):
    location = write_archive(tmp_path / "a.ark", {"k": np.random.default_rng(0).random((5000, 11))}, encoding)["k"]
    whole = read_kaldi_matrix(location)
    for ranges, part in {
        "3:5": whole[3:6],
        "4990:5001,2:2": whole[4990:, 2:3],
        ":,1:9": whole[:, 1:10],
        ":": whole,
    }.items():
        np.testing.assert_array_equal(read_kaldi_matrix(f"{location}[{ranges}]"), part)
    for ranges in ("5:3", "0:5003", "0:1,0:11", "-1:4", "1:2:3"):
        with pytest.raises(DataError, match=r"'k'.*a.ark:2.*range"):
            read_kaldi_matrix(f"{location}[{ranges}]")


@pytest.mark.parametrize(
    "content",
    [
        b"\0BFV \4\2\0\0\0" + struct.pack("<2f", 1.5, -2),
        b"\0BDV \4\2\0\0\0" + struct.pack("<2d", 1.5, -2),
        b" [ 1.5 -2 ]\r\n",
    ],
)
def test_a_vector_has_one_axis(tmp_path, content):
    (tmp_path / "a.vec").write_bytes(content)
    assert read_kaldi_matrix(tmp_path / "a.vec").tolist() == [1.5, -2]


@pytest.mark.parametrize("encoding", ENCODINGS[:-1])
def test_a_chunk_reads_only_its_own_bytes(tmp_path, either_arithmetic, encoding):
    write_folder(tmp_path / "train", {"a-0": numbered(60_000, 20)}, encoding)
    loader = chunk_module(tmp_path, chunks={"min_frames": 100, "max_frames": 100, "repeat": 1}).train_dataloader()
    list(loader)

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = bytes_read()
    batch = only_batch(loader)
    assert bytes_read() - before < 20_000
    start = int(batch.starts[0])
    np.testing.assert_array_equal(batch.inputs[0], read_kaldi_matrix("train/feats.ark:4")[start : start + 100])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_damaged_archive_gives_data_or_an_error_with_its_key_and_offset(tmp_path, monkeypatch, encoding):
    rng, refused = np.random.default_rng(0), 0
    write_folder(tmp_path / "train", {"the-key": numbered(12, 9)}, encoding)
    write_table(tmp_path / "train/utt2num_frames", {"the-key": 12})
    loader = chunk_module(tmp_path, chunks={"min_frames": 5, "max_frames": 20, "repeat": 2}).train_dataloader()
    # As if the disk had damaged it, which changes no time stamp.
    monkeypatch.setattr(KnownFiles, "check_archive", lambda *_: None)
    tracemalloc.start()
    for trial in range(300):
        content = bytearray(encode(numbered(12, 9), encoding))
        for place in rng.integers(24 if trial % 2 else len(content), size=rng.integers(4)):
            content[place] = rng.choice([0, 127, 255, rng.integers(256)])
        (tmp_path / "train/feats.ark").write_bytes(
            b"the-key " + content[: rng.integers(len(content)) if trial % 3 == 0 else None]
        )
        for read in (lambda: read_kaldi_matrix("train/feats.ark:8"), lambda: only_batch(loader).inputs.numpy()):
            try:
                assert read().dtype == np.float32
            except DataError as error:
                refused += 1
                assert "the-key" in str(error) and "feats.ark:8" in str(error)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 200 and peak < 20e6


def test_speech_to_text_reads_an_ark_offset(reference, tmp_path):
    entries = [line.split() for line in (reference / "digits/test/feats.scp").read_text().splitlines()]
    expected = np.load(reference / "digits/expected/feats.npz")
    rows = [{"id": key, "audio": place, "n_frames": len(expected[key])} for key, place in entries if key in expected]
    data = module(
        reference / "digits", train=None, test=write_tsv(tmp_path / "a.tsv", rows), normalize="none", cache_dir=tmp_path
    )
    batch = only_batch(data.test_dataloader())
    assert data.feature_size == 40 and len(batch) == len(expected)
    for key, row, length in zip(batch.ids, batch.inputs, batch.input_lengths, strict=True):
        np.testing.assert_allclose(row[:length], expected[key], atol=1e-4)
