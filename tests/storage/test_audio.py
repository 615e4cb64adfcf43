import io
import pickle
import resource
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import soundfile
import torch

from speech_datamodule import DataError
from tests.support.corpora import module, noise, only_batch, write_tsv
from tests.support.jobs import run_ranks


@pytest.fixture
def load(tmp_path):
    """The batch of one row."""

    def load(audio, frames=98, **options):
        write_tsv(tmp_path / "a.tsv", [{"id": "the-id", "audio": audio, "n_frames": frames}])
        options = {"n_frames_unit": "frames", "cache_dir": tmp_path / "cache", **options}
        return only_batch(module(tmp_path, train=None, test="a", **options).test_dataloader())

    return load


def encoded(samples, rate=16000, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, **options)
    return file.getvalue()


def test_every_ordinary_odd_file_loads(reference, tmp_path, either_arithmetic):
    batch = only_batch(module(reference / "awkward", train="readable", cache_dir=tmp_path).train_dataloader())
    assert batch.input_lengths.tolist() == [98] * 15 and batch.inputs.isfinite().all()
    rows = dict(zip(batch.ids, batch.inputs, strict=True))
    for lossless in ("r1", "r2", "r3", "r4", "r5", "r6", "r7", "r14"):
        assert torch.equal(rows[lossless], rows["r0"]), lossless


def test_one_window_of_samples_gives_one_finite_frame(reference, load):
    assert load(reference / "awkward/samples400.wav", 1).inputs.tolist() == [[[0.0] * 80]]
    with pytest.raises(DataError, match=r"the-id.*samples399.wav.*too short"):
        load(reference / "awkward/samples399.wav", 1)


def test_a_length_that_is_nearly_right_is_used_as_decoded(reference, load):
    assert load(reference / "awkward/speech.mp3", 106).input_lengths.tolist() == [98]
    with pytest.raises(DataError, match=r"the-id.*1.00 s long.*declares 0.50"):
        load(reference / "awkward/clean.wav", 50, n_frames_unit="auto")


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"])
@pytest.mark.parametrize("claimed", [None, 0, 0x7FFFF000, 0xFFFFFFFF])
def test_any_wav_is_the_mean_of_its_channels_even_when_streamed(tmp_path, load, subtype, claimed):
    content = bytearray(encoded(noise(48000).reshape(-1, 3) / 32768, format="WAV", subtype=subtype))
    expected = soundfile.read(io.BytesIO(content))[0].mean(axis=1)
    if claimed is not None:
        for place in (4, content.index(b"data") + 4):
            struct.pack_into("<I", content, place, claimed)
    (tmp_path / "a.wav").write_bytes(content)
    np.testing.assert_allclose(load("a.wav", features="waveform").inputs[0], expected, atol=1e-6)


def with_flac_length(count):
    content = encoded(noise(16000), format="FLAC")
    return content[:18] + (int.from_bytes(content[18:26], "big") >> 36 << 36 | count).to_bytes(8, "big") + content[26:]


def test_a_flac_written_to_a_pipe_is_read_to_its_end(tmp_path, load):
    (tmp_path / "a.flac").write_bytes(with_flac_length(0))
    assert (load("a.flac", features="waveform").inputs[0] * 32768).tolist() == noise(16000).tolist()


@pytest.mark.parametrize("change", [np.float16, np.float64, ">f4", np.int16, "fortran"])
def test_stored_features_of_any_type_and_order(tmp_path, load, change):
    values = np.arange(98 * 5).reshape(98, 5)
    np.save(tmp_path / "a.npy", np.asfortranarray(values, np.float32) if change == "fortran" else values.astype(change))
    assert load("a.npy", normalize="none").inputs[0].tolist() == values.tolist()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("normalize", ["utterance", "none"])
@pytest.mark.parametrize("row", [0, 60])
def test_one_value_that_is_not_finite_is_found(tmp_path, load, either_arithmetic, value, normalize, row):
    values = np.ones((98, 13), np.float32)
    values[row, 11] = value
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(DataError, match=r"the-id.*NaN or infinity"):
        load("a.npy", normalize=normalize)


def npy_header(shape, descr="<f4"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue()


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


SMALL_WAV = encoded(noise(16000), format="WAV")


@pytest.mark.parametrize(
    ("content", "frames", "cause"),
    [
        (npy_header((2_000_000, 80)) + bytes(100), 2_000_000, "cut short"),
        (npy_header((98, 10**9)) + bytes(100), 98, "cut short"),
        (npy_header((98, 1), "|O") + pickle.dumps(Trap()), 98, "never loaded"),
        (SMALL_WAV[:40] + struct.pack("<I", 3 * 10**9) + SMALL_WAV[44:], 98, "cut short"),
        (with_flac_length(2**35), 98, "over the limit"),
        (with_flac_length(16000 * 20_000), 2_000_000, "cut short"),
        (b"", 98, "not a sound"),
    ],
    ids=["npy rows", "npy width", "pickle", "wav", "flac over the limit", "flac as declared", "empty"],
)
def test_a_header_that_claims_too_much_is_refused_without_allocating(tmp_path, load, content, frames, cause):
    (tmp_path / "a").write_bytes(content)
    tracemalloc.start()
    with pytest.raises(DataError, match=f"the-id.*{cause}"):
        load("a", frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 and not (tmp_path / "unpickled").exists()


def zipped(path, name, content, compression=zipfile.ZIP_STORED):
    member = zipfile.ZipInfo(name)
    member.extra = struct.pack("<HH4s", 0xCAFE, 4, b"more")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member, content, compression)
    offset = 30 + sum(struct.unpack("<HH", path.read_bytes()[26:30]))
    return f"{path.name}:{offset}:{member.compress_size}"


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "NIST"])
def test_a_zip_slice_is_what_zipfile_reads(tmp_path, load, kind):
    place = zipped(tmp_path / "a.zip", "été/語.snd", encoded(noise(16000), format=kind))
    expected = soundfile.read(io.BytesIO(zipfile.ZipFile(tmp_path / "a.zip").read("été/語.snd")))[0]
    assert load(place, features="waveform").inputs[0].tolist() == expected.tolist()


def test_a_deflated_member_or_a_slice_past_the_end_is_explained(tmp_path, load):
    place = zipped(tmp_path / "a.zip", "a.wav", SMALL_WAV, zipfile.ZIP_DEFLATED)
    with pytest.raises(DataError, match="not compressed"):
        load(place)
    with pytest.raises(DataError, match="past the end"):
        load(place + "0")


def read_many_archives(root):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    options = {"train": None, "test": "a", "features": "waveform", "batching": {"max_rows": 100}}
    loaders = [module(root, loader={"num_workers": workers}, **options).test_dataloader() for workers in (0, 4)]
    return [
        {name: row[0].item() * 32768 for b in loader for name, row in zip(b.ids, b.inputs, strict=True)}
        for loader in loaders
    ]


def test_300_archives_are_read_by_the_parent_and_then_by_workers_with_few_descriptors(tmp_path):
    (root := tmp_path / "corpus").mkdir()
    places = [zipped(root / f"{n}.zip", "a", encoded(np.full(800, n, np.int16), format="WAV")) for n in range(300)]
    write_tsv(root / "a.tsv", [{"id": n, "audio": place, "n_frames": 800} for n, place in enumerate(places)])
    assert run_ranks(1, read_many_archives, root) == [[{str(n): n for n in range(300)}] * 2]
