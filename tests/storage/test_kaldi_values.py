"""Kaldi's formats, written here from their description, against values that are calculated without our reader."""

import io
import struct

import numpy as np
import pytest
import soundfile

from speech_datamodule import DataError, read_kaldi_matrix
from speech_datamodule.frontend import inputs
from tests.support.corpora import module, noise, only_batch, write_tsv
from tests.support.kaldi_data import ENCODINGS, chunk_module, encode, write_table

LEAST, SPREAD = -7.5, 31.25


def stored(encoding, rows, columns, seed=0):
    """Returns a random matrix's bytes, and the float64 values that they stand for."""
    rng = np.random.default_rng(seed)
    if not encoding.startswith("CM"):
        values = rng.normal(5, 4, (rows, columns))
        return encode(values, encoding), values
    header = b"\0B" + encoding.encode() + b" " + struct.pack("<ffii", LEAST, SPREAD, rows, columns)
    if encoding != "CM":
        top, dtype = (65535, "<u2") if encoding == "CM2" else (255, "u1")
        codes = rng.integers(top + 1, size=(rows, columns))
        codes[0, 0], codes[-1, -1] = 0, top
        return header + codes.astype(dtype).tobytes(), LEAST + SPREAD * codes / top
    percentiles = np.sort(rng.integers(65536, size=(columns, 4)))
    # Every byte occurs, so both sides of each joint between the three lines are covered.
    codes = rng.permutation(np.arange(columns * rows) % 256).reshape(columns, rows)
    values = [
        np.interp(column, [0, 64, 192, 255], LEAST + SPREAD * points / 65535)
        for column, points in zip(codes, percentiles, strict=True)
    ]
    return header + percentiles.astype("<u2").tobytes() + codes.astype("u1").tobytes(), np.transpose(values)


def write_ark(path, contents):
    """Returns each key's location."""
    path.parent.mkdir(parents=True, exist_ok=True)
    locations = {}
    with path.open("wb") as file:
        for key, content in contents.items():
            file.write(f"{key} ".encode())
            locations[key] = f"{path}:{file.tell()}"
            file.write(content)
    return locations


def write_features(folder, encoding, lengths, columns):
    """A key is its speaker, a dash and anything. Returns each key's location, and its values."""
    made = {key: stored(encoding, rows, columns, seed) for seed, (key, rows) in enumerate(lengths.items())}
    locations = write_ark(folder / "feats.ark", {key: content for key, (content, _) in made.items()})
    write_table(folder / "feats.scp", locations)
    write_table(folder / "utt2spk", {key: key.split("-")[0] for key in made})
    return locations, {key: values for key, (_, values) in made.items()}


def assert_close(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def assert_chunks_are_slices(data, matrices, tolerance=1e-5):
    seen = set()
    for batch in data.train_dataloader():
        for key, chunk, start, length in zip(batch.ids, batch.inputs, batch.starts, batch.input_lengths, strict=True):
            assert_close(chunk[:length], matrices[key][start : start + length], tolerance)
            assert not chunk[length:].any()
            seen.add(key)
    assert seen == matrices.keys()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_matrix_and_its_ranges_have_the_values_that_the_format_defines(tmp_path, encoding):
    locations, matrices = write_features(tmp_path, encoding, {"a-0": 1, "a-1": 40, "b-0": 9}, 11)
    for key, expected in matrices.items():
        assert read_kaldi_matrix(locations[key]).dtype == np.float32
        assert_close(read_kaldi_matrix(locations[key]), expected)
    whole = matrices["a-1"]
    parts = {"3:5": whole[3:6], "7:7,10:10": whole[7:8, 10:], ":,1:9": whole[:, 1:10], "30:41,:": whole[30:]}
    for ranges, expected in parts.items():
        assert_close(read_kaldi_matrix(f"{locations['a-1']}[{ranges}]"), expected)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_chunks_have_those_values(tmp_path, either_arithmetic, monkeypatch, request, encoding):
    """11 columns are a full vector of the kernel's and a part of one. A long `CM` is read column by column."""
    lengths = {"a-0": 3, "b-0": 41, "c-0": 4300 if encoding == "CM" else 90}
    _, matrices = write_features(tmp_path / "train", encoding, lengths, 11)
    results, read_chunks = [], inputs.read_chunks
    monkeypatch.setattr(inputs, "read_chunks", lambda *given: results.append(read_chunks(*given)) or results[-1])
    assert_chunks_are_slices(chunk_module(tmp_path, chunks={"min_frames": 1, "max_frames": 50, "repeat": 8}), matrices)
    # If the kernel refused a batch, its twin would read it, and a fault in the kernel would not show.
    has_kernel = request.node.callspec.params["either_arithmetic"] == "c" and encoding not in ("DM", "text")
    assert all(results) and results if has_kernel else not any(results)


@pytest.mark.parametrize("encoding", ["FM", "CM"])
def test_an_scp_with_ranges_gives_chunks_of_those_ranges(tmp_path, either_arithmetic, encoding):
    locations, matrices = write_features(tmp_path / "train", encoding, {"a-0": 40, "b-0": 60}, 11)
    ranges = {"a-0": "[5:29,2:9]", "b-0": "[50:61,0:7]"}
    write_table(tmp_path / "train/feats.scp", {key: locations[key] + ranges[key] for key in ranges})
    data = chunk_module(tmp_path, chunks={"min_frames": 4, "max_frames": 20, "repeat": 6})
    assert_chunks_are_slices(data, {"a-0": matrices["a-0"][5:30, 2:10], "b-0": matrices["b-0"][50:, :8]})


def test_speech_to_text_normalises_whole_compressed_matrices(tmp_path, either_arithmetic):
    locations, matrices = write_features(root := tmp_path / "corpus", "CM", {"a-0": 30, "b-0": 47}, 13)
    write_tsv(
        root / "a.tsv", [{"id": key, "audio": locations[key], "n_frames": len(matrices[key])} for key in matrices]
    )
    data = module(root, train=None, test="a")
    batch = only_batch(data.test_dataloader())
    assert data.feature_size == 13 and batch.ids == ["b-0", "a-0"]
    for key, row, length in zip(batch.ids, batch.inputs, batch.input_lengths, strict=True):
        assert_close(row[:length], (matrices[key] - matrices[key].mean(0)) / matrices[key].std(0), 1e-4)


def test_a_vector_in_an_archive_ends_where_the_next_entry_starts(tmp_path):
    contents = {"f": b"\0BFV \4\2\0\0\0" + struct.pack("<2f", 1, 2), "t": b" [ 3 4e1 -5 ]\n"}
    locations = write_ark(tmp_path / "v.ark", contents | {"d": b"\0BDV \4\1\0\0\0" + struct.pack("<d", 6)})
    assert [read_kaldi_matrix(place).tolist() for place in locations.values()] == [[1, 2], [3, 40, -5], [6]]


def cmvn(frames, encoding="DM"):
    """The sums and the count, then the sums of squares."""
    return encode(np.array([[*frames.sum(0), len(frames)], [*(frames**2).sum(0), 0]]), encoding)


@pytest.mark.parametrize(("encoding", "variances"), [("DM", True), ("text", False)])
def test_a_speaker_is_normalised_by_the_statistics_in_cmvn_scp(tmp_path, either_arithmetic, encoding, variances):
    """They are not those of the features, so computing them instead would show. In float32, b's variance is lost."""
    _, matrices = write_features(tmp_path / "train", "CM2", {"a-0": 20, "a-1": 25, "b-0": 30}, 5)
    rng = np.random.default_rng(0)
    frames = {"a": rng.normal(3, 2, (500, 5)), "b": rng.normal(3000, 1, (500, 5))}
    sums = {speaker: cmvn(values, encoding) for speaker, values in frames.items()}
    write_table(tmp_path / "train/cmvn.scp", write_ark(tmp_path / "train/cmvn.ark", sums))
    expected = {
        key: (values - frames[key[0]].mean(0)) / (frames[key[0]].std(0) if variances else 1)
        for key, values in matrices.items()
    }
    chunks = {"by": "utterance", "min_frames": 5, "max_frames": 15}
    data = chunk_module(tmp_path, chunks=chunks, normalize={"mode": "speaker", "variances": variances})
    assert_chunks_are_slices(data, expected, 2e-3)


@pytest.mark.parametrize(
    ("sums", "cause"), [({}, "speaker 'b' has no statistics"), ({"b": cmvn(np.ones((0, 5)))}, "not CMVN statistics")]
)
def test_a_speaker_without_usable_statistics_is_an_error(tmp_path, sums, cause):
    write_features(tmp_path / "train", "FM", {"a-0": 20, "b-0": 30}, 5)
    write_table(tmp_path / "train/cmvn.scp", write_ark(tmp_path / "cmvn.ark", {"a": cmvn(np.eye(5))} | sums))
    with pytest.raises(DataError, match=f"b-0.*{cause}"):
        list(chunk_module(tmp_path, test="train", normalize="speaker").test_dataloader())


@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
def test_a_sound_in_an_archive_ends_where_the_next_entry_starts(tmp_path, either_arithmetic, kind):
    sounds, files = {f"a-{number}": noise(5000 + 900 * number, number) for number in range(3)}, {}
    for key, samples in sounds.items():
        soundfile.write(file := io.BytesIO(), samples, 16000, format=kind)
        files[key] = file.getvalue()
    write_table((root := tmp_path / "corpus") / "dev/wav.scp", write_ark(root / "wav.ark", files))
    batch = only_batch(module(root, train=None, predict="dev", features="waveform").predict_dataloader())
    assert sorted(batch.ids) == list(sounds)
    for key, row, length in zip(batch.ids, batch.inputs, batch.input_lengths, strict=True):
        np.testing.assert_array_equal(row[:length], sounds[key] / 32768)
