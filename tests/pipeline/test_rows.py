"""What `Row` gives a task."""

import io
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
import torch

from speech_datamodule import DataError, Fbank, Gain
from tests.support.corpora import noise, write_split
from tests.support.pairs import RATE, Calling, as_float, loaded, ramp, task_module, write_jsonl, write_pairs
from tests.support.servers import serving


@pytest.fixture
def root(tmp_path):
    write_pairs(tmp_path / "corpus", "train", [8000, 16000])
    return tmp_path / "corpus"


def one_row(root, samples, rate=RATE, clean=None, clean_rate=None, **cells):
    soundfile.write(root / "a.wav", samples, rate)
    soundfile.write(root / "b.wav", -samples if clean is None else clean, clean_rate or rate)
    write_jsonl(root / "train.jsonl", [{"id": "a", "audio": "a.wav", "clean": "b.wav"} | cells])


def test_cells_keep_their_types_and_a_wrong_name_suggests_the_right_one(root):
    def load(row, draw):
        return row.seconds, row["topic"], row["snr"], row["units"][:2], row.get("absent", 5), "snr" in row

    assert loaded(root, load) == {"train0": (0.5, "t0", 0, [0, 1], 5, True), "train1": (1.0, "t1", 1, [1, 2], 5, True)}
    with pytest.raises(DataError, match=r"train\.jsonl has no column 'cleen'\. Did you mean 'clean'"):
        loaded(root, lambda row, draw: row.audio("cleen"), on_error="skip")


def test_a_row_has_only_the_cells_that_its_manifest_gave_it(root):
    rows = [{"id": "a", "word": "yes"}, {"id": "b"}]
    write_jsonl(root / "train.jsonl", [row | {"audio": "a.wav", "duration": 1, "speaker": "s"} for row in rows])
    assert loaded(root, lambda row, draw: ("word" in row, "label" in row)) == {"a": (True, False), "b": (False, False)}
    with pytest.raises(DataError, match=r"no column 'label'.*are: audio, duration, id, speaker, word\."):
        loaded(root, lambda row, draw: row["label"])


def test_slips_in_a_tasks_load_are_named(root):
    with pytest.raises(DataError, match="takes the draw"):
        loaded(root, lambda row, draw: row.features(row.audio()))
    with pytest.raises(DataError, match="start= or seconds="):
        loaded(root, lambda row, draw: row.audio(0.5))
    assert len(loaded(root, lambda row, draw: row.audio(start=torch.tensor(0.25)))["train0"]) == 4000
    with pytest.raises(KeyError) as raised:
        loaded(root, lambda row, draw: {"train1": 1}[row.id])
    assert "id 'train0'" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    ("start", "seconds", "first", "last"),
    [(None, None, 0, 8000), (0.1, 0.2, 1600, 4800), (0.4, 9, 6400, 8000), (0.25, None, 4000, 8000)],
)
def test_a_part_is_that_slice_of_each_column(root, either_arithmetic, start, seconds, first, last):
    parts = loaded(
        root, lambda row, draw: [row.audio(name, start=start, seconds=seconds) for name in ("clean", "audio")]
    )
    clean, noisy = parts["train0"]
    assert noisy.dtype == torch.float32 and np.array_equal(noisy, as_float(ramp(8000)[first:last]))
    assert torch.equal(clean, -noisy)


def test_the_rows_own_span_holds_for_every_column(root):
    one_row(root, ramp(24000), start=0.5, duration=0.75)
    noisy, clean = loaded(root, lambda row, draw: [row.audio(name, start=0.25) for name in ("audio", "clean")])["a"]
    assert np.array_equal(noisy, as_float(ramp(24000)[12000:20000])) and torch.equal(clean, -noisy)


@pytest.mark.parametrize("order", [("audio", "clean"), ("clean", "audio")])
@pytest.mark.parametrize("count", [44101, 44102, 44103])
def test_columns_at_other_rates_are_resampled_to_one_length(root, order, count):
    one_row(root, noise(count), 44100, clean=noise(8003, 1), clean_rate=8000)
    whole = loaded(root, lambda row, draw: {name: row.audio(name) for name in order})["a"]
    part = loaded(root, lambda row, draw: {name: row.audio(name, start=0.3, seconds=0.4) for name in order})["a"]
    for name, samples, rate in (("audio", noise(count), 44100), ("clean", noise(8003, 1), 8000)):
        expected = soxr.resample(as_float(samples), rate, RATE)
        assert len(whole[name]) == len(soxr.resample(as_float(noise(count)), 44100, RATE))
        np.testing.assert_array_equal(whole[name], expected[: len(whole[name])])
        np.testing.assert_allclose(part[name], expected[4800:11200], atol=1e-4)


def test_a_column_that_ends_a_little_early_is_filled_with_silence(root):
    one_row(root, ramp(16000), clean=ramp(15900))
    late = loaded(root, lambda row, draw: [row.audio("clean", start=start) for start in (0.5, 0.999)])["a"]
    assert np.array_equal(late[0], np.pad(as_float(ramp(15900)[8000:]), (0, 100))) and late[1].tolist() == [0] * 16


@pytest.mark.parametrize("seconds", [None, 0.1])
def test_a_column_of_another_length_is_an_error_unless_it_is_a_file_of_its_own(root, seconds):
    one_row(root, ramp(16000), clean=ramp(12000))
    with pytest.raises(
        DataError, match=r"id 'a': b\.wav: the column 'clean' lasts 0\.75 s, but the row's audio lasts 1\.00"
    ):
        loaded(root, lambda row, draw: row.audio("clean", seconds=seconds))
    one_row(root, ramp(16000), clean=ramp(12000), start=0.5, duration=0.25)
    own = loaded(root, lambda row, draw: row.audio("clean", seconds=seconds, aligned=False))["a"]
    assert np.array_equal(own, as_float(ramp(1600 if seconds else 12000)))


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_channels(root, suffix):
    samples = np.stack([noise(4000, seed) for seed in range(3)], axis=1)
    soundfile.write(root / f"a.{suffix}", samples, RATE)
    write_jsonl(root / "train.jsonl", [{"id": "a", "audio": f"a.{suffix}"}])
    choices, expected = [None, 1, [2, 0], (1,), "all"], as_float(samples.T)[:, 1600:]
    mean, one, two, listed, every = loaded(root, lambda row, draw: [row.audio(start=0.1, channels=c) for c in choices])[
        "a"
    ]
    np.testing.assert_allclose(mean, expected.mean(axis=0), atol=1e-7)
    for got, wanted in ((one, expected[1]), (two, expected[[2, 0]]), (listed, expected[1:2]), (every, expected)):
        assert got.is_contiguous() and np.array_equal(got, wanted)
    assert loaded(root, lambda row, draw: row.audio(channels="all", sample_rate=8000).shape)["a"] == (3, 2000)
    with pytest.raises(DataError, match=r"3 channel\(s\), so there is no channel 3"):
        loaded(root, lambda row, draw: row.audio(channels=[0, 3]))


def test_a_mono_file_has_a_channel_axis_when_one_is_asked_for(root, either_arithmetic):
    assert loaded(root, lambda row, draw: row.audio("clean", channels="all", seconds=0.1).shape)["train0"] == (1, 1600)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": -1}, "start=-1"),
        ({"seconds": 0}, "seconds=0"),
        ({"start": float("nan")}, "start=nan"),
        ({"start": 5}, "start=5 is not before its end"),
        ({"channels": "left"}, "channels is 'left'"),
        ({"channels": []}, r"channels is \[\]"),
        ({"column": "snr"}, "its column 'snr' holds 1"),
    ],
)
def test_a_wrong_request_is_named(root, arguments, message):
    with pytest.raises(DataError, match=message):
        loaded(root, lambda row, draw: row.audio(**arguments))


def encoded(samples, kind="FLAC"):
    soundfile.write(file := io.BytesIO(), samples, RATE, format=kind)
    return file.getvalue()


def in_zip(root, sounds):
    with zipfile.ZipFile(root / "a.zip", "w") as archive:
        row = {}
        for name, content in sounds.items():
            archive.writestr(name, content)
            row[name] = f"a.zip:{archive.fp.tell() - len(content)}:{len(content)}"
    write_jsonl(root / "a.jsonl", [row])
    return "a.jsonl", {}


def in_parquet(root, sounds):
    pq.write_table(
        pa.table({name: [{"bytes": content, "path": f"{name}.flac"}] for name, content in sounds.items()}),
        root / "a.parquet",
    )
    return "a.parquet", {}


def in_tar(root, sounds):
    with tarfile.open(root / "a.tar", "w") as archive:
        for name, content in sounds.items():
            (member := tarfile.TarInfo(f"a.{name}.flac")).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return "a.tar", {"manifest": {"columns": {"audio": "audio.flac"}}}


def in_files(root, sounds):
    for name, content in sounds.items():
        (root / f"{name}.flac").write_bytes(content)
    (root / "a.csv").write_text("ID,duration,wav,clean\na,0.5,$data_root/audio.flac,$data_root/clean.flac\n")
    return "a.csv", {}


def by_command(root, sounds):
    in_files(root, sounds)
    write_jsonl(root / "a.jsonl", [{"audio": "audio.flac", "clean": "cat clean.flac |"}])
    return "a.jsonl", {"allow_commands": True}


@pytest.mark.parametrize("store", [in_zip, in_parquet, in_tar, in_files, by_command])
def test_every_kind_of_storage_works_for_a_further_column(root, store):
    split, options = store(root, {"audio": encoded(ramp(8000)), "clean": encoded(-ramp(8000))})
    (clean,) = loaded(root, lambda row, draw: row.audio("clean", start=0.3), split, **options).values()
    assert np.array_equal(clean, as_float(-ramp(8000)[4800:]))


def test_a_command_in_a_further_column_needs_permission(root):
    split, _ = by_command(root, {"audio": encoded(ramp(8000)), "clean": encoded(-ramp(8000))})
    with pytest.raises(DataError, match="allow_commands"):
        loaded(root, lambda row, draw: row.audio("clean"), split)


def test_only_the_span_of_a_remote_file_is_fetched(root):
    samples = noise(300 * RATE)
    for name in ("a", "b"):
        soundfile.write(root / f"{name}.flac", samples, RATE)
    write_jsonl(root / "train.jsonl", [{"id": "a", "audio": "a.flac", "clean": "b.flac", "duration": 300}])
    with serving(root) as server:
        clean = loaded(server.url, lambda row, draw: row.audio("clean", start=200, seconds=1))["a"]
    assert np.array_equal(clean, as_float(samples[200 * RATE : 201 * RATE]))
    assert sum(server.sizes) < (root / "b.flac").stat().st_size / 10


def test_features_are_the_front_ends(root):
    options = {"features": {"num_mel_bins": 20}, "normalize": "none"}
    found = loaded(
        root, lambda row, draw: [row.features(draw), row.features(draw, row.audio("clean", seconds=0.3))], **options
    )
    for features, samples in zip(found["train0"], (ramp(8000), -ramp(4800)), strict=True):
        torch.testing.assert_close(features, Fbank(num_mel_bins=20)(torch.from_numpy(as_float(samples))))


def test_features_may_be_stored_ones(tmp_path):
    np.save(tmp_path / "a.npy", stored := np.random.default_rng(0).random((30, 7), dtype=np.float32))
    (tmp_path / "train.tsv").write_text("id\taudio\tn_frames\ttgt_text\na\ta.npy\t30\tx\n")
    assert np.array_equal(loaded(tmp_path, lambda row, draw: row.features(draw), normalize="none")["a"], stored)
    with pytest.raises(DataError, match="stored features, but audio was asked for"):
        loaded(tmp_path, lambda row, draw: row.audio())


def test_augmentation_is_for_training_and_each_view_has_its_own(root):
    def load(row, draw):
        clean = row.audio()
        return clean, *(row.features(draw, clean, view=view) for view in (0, 0, 1))

    data = task_module(root, Calling(load), val="train", features="waveform", augment=Gain())
    for clean, first, again, second in next(iter(data.train_dataloader())):
        assert clean[100] * 32768 in (100, 107) and torch.equal(first, again)
        assert not torch.equal(first, clean) and not torch.equal(first, second)
        torch.testing.assert_close(first[:999] / first[100], clean[:999] / clean[100])
    assert all(torch.equal(clean, second) for clean, *_, second in next(iter(data.val_dataloader())))


def test_augmentation_that_the_task_never_applies_is_refused(root):
    with pytest.raises(DataError, match=r"do nothing unless Enhance\.load calls row\.features"):
        list(task_module(root, augment="specaugment").train_dataloader())


def test_a_kaldi_folder_gives_its_audio_and_a_fairseq_manifest_its_own_column_names(tmp_path):
    write_split(tmp_path, "fairseq", [0.2], texts=["red"])
    assert loaded(tmp_path, lambda row, draw: (row["tgt_text"], row["text"]), "fairseq") == {"fairseq0": ("red", "red")}
    (tmp_path / "kaldi").mkdir()
    for name, line in {
        "wav.scp": "r fairseq_0.wav",
        "segments": "a r 0.05 0.15",
        "feats.scp": "a absent.ark:2",
    }.items():
        (tmp_path / "kaldi" / name).write_text(line + "\n")
    assert np.array_equal(
        loaded(tmp_path, lambda row, draw: row.audio(), "kaldi")["a"], as_float(noise(3440)[800:2400])
    )
