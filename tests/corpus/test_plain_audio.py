import numpy as np
import pytest
import soundfile
import torch

from speech_datamodule import AudioDataModule, DataError, KaldiChunkDataModule, Noise, Reverb, Source, read_manifest
from tests.support.corpora import module, noise, only_batch

FILES = ["id2/x/1.wav", "id1/y/1.flac", "id1/x/2.WAV", "id10/x/1.wav"]


@pytest.fixture
def tree(tmp_path):
    for number, name in enumerate(FILES):
        (path := tmp_path / "tree" / name).parent.mkdir(parents=True)
        soundfile.write(path, noise(4000 + number * 100, number), 16000, format=path.suffix[1:].upper())
    for junk in ("README", "id1/x/._2.wav", "id2/x/cover.jpg"):
        (tmp_path / "tree" / junk).write_text("not audio")
    return tmp_path / "tree"


def served(source, **options):
    data = AudioDataModule(train=source, val=source, loader={"num_workers": 0}, **options)
    batch = only_batch(data.val_dataloader())
    places = batch.rows.argsort().tolist()
    return data, batch, {batch.ids[n]: batch.inputs[n, : batch.input_lengths[n]] * 32768 for n in places}


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("tree", {name: name for name in sorted(FILES)}),
        ("tree/*/x/*.wav", {name: name for name in ("id10/x/1.wav", "id2/x/1.wav")}),
        ("tree/**/*.flac", {"id1/y/1.flac": "id1/y/1.flac"}),
        ("tree/id2/x/1.wav", {"1.wav": "id2/x/1.wav"}),
        ([f"tree/{name}" for name in FILES], {f"tree/{name}": name for name in FILES}),
        (Source([f"tree/{name}" for name in FILES]), {f"tree/{name}": name for name in FILES}),
        (Source("tree", where="seconds > 0.26 and folder == 'x'"), {name: name for name in FILES[2:]}),
    ],
)
def test_a_folder_a_pattern_a_file_and_a_list(tree, source, files):
    rows = served(source)[2]
    assert list(rows) == list(files)
    for name, samples in rows.items():
        assert np.array_equal(samples, soundfile.read(tree / files[name], dtype="int16")[0])


def test_folders_are_speakers_or_labels(tree):
    data, batch, _ = served(tree)
    assert data.labels == KaldiChunkDataModule(train=tree).labels == {"id1": 0, "id10": 1, "id2": 2}
    assert batch.labels.tolist() == [data.labels[name.split("/")[0]] for name in batch.ids]
    data, batch, _ = served(tree, label="folder")
    assert batch.labels.tolist() == [{"x": 0, "y": 1}[name.split("/")[1]] for name in batch.ids]


def test_a_file_that_is_added_or_rewritten_is_noticed(tree):
    served(tree)
    soundfile.write(tree / "id2/x/2.wav", noise(3000), 16000)
    soundfile.write(tree / "id2/x/1.wav", noise(9000), 16000)
    rows = served(tree)[2]
    assert (len(rows["id2/x/1.wav"]), len(rows["id2/x/2.wav"])) == (9000, 3000)


def test_links_are_followed_but_not_in_a_circle(tree, tmp_path):
    (tree / "id2").rename(tmp_path / "elsewhere")
    (tree / "id2").symlink_to(tmp_path / "elsewhere")
    (tree / "id1/up").symlink_to(tree)
    assert read_manifest(tree)["id"].to_pylist() == sorted(FILES)


def test_transcripts_beside_the_audio(tree):
    for name, suffix, text in zip(
        FILES, [".txt", ".lab", ".txt"], ["red\n", "\ufeffgrün\r\n", "one\ntwo"], strict=False
    ):
        (tree / name).with_suffix(suffix).write_text(text, encoding="utf-8")
    with pytest.raises(DataError, match=r"id10/x/1.wav: it has no .txt or .lab"):
        module(tree, train=tree).setup("fit")
    batch = only_batch(module(tree, train=tree, val=tree, on_error="skip").val_dataloader())
    assert dict(zip(batch.ids, batch.texts, strict=True)) == dict(zip(FILES, ["red", "grün", "one two"], strict=False))
    assert batch.skipped == FILES[3:]


@pytest.mark.parametrize(
    "source", ["sounds", "sounds/*/*.wav", ["sounds/a/1.wav"], Source("sounds", where="folder == 'a'")]
)
def test_noise_and_impulse_responses_from_plain_audio(tree, tmp_path, source):
    (tmp_path / "sounds/a").mkdir(parents=True)

    def training(*augment):
        return only_batch(
            AudioDataModule(train=tree, augment=augment, loader={"num_workers": 0}).train_dataloader()
        ).inputs[:, :4000]

    soundfile.write(tmp_path / "sounds/a/1.wav", np.full(8000, 0.25), 16000)
    clean = training()
    added = training(Noise(manifest=source, min_snr=20, max_snr=20)) - clean
    assert torch.allclose(added, clean.square().mean(1, keepdim=True).sqrt() / 10, rtol=0.02)

    soundfile.write(tmp_path / "sounds/a/1.wav", np.array([0.5, 0, 0.25] + [0] * 800), 16000)
    echoed = clean + torch.nn.functional.pad(clean, (2, -2)) / 2
    assert torch.cosine_similarity(training(Reverb(manifest=source)), echoed).min() > 0.9999


def test_what_is_probably_a_slip_is_named(tree, tmp_path, caplog):
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match="empty holds no audio files"):
        read_manifest("empty")
    with pytest.raises(DataError, match=r"has no text.*txt or .lab"):
        module(tree, train=tree).setup("fit")
    with pytest.raises(DataError, match="a list of audio files or a list of manifests, but not both"):
        read_manifest(Source(["tree/id2/x/1.wav", "train.tsv"]))
    (tree / "labels.csv").write_text("a,b\n")
    served(tree)
    assert "is read as plain audio, without 'labels.csv'" in caplog.text
    (tree / "id1").rename(tree / "train")
    (tree / "id2").rename(tree / "test")
    with pytest.raises(DataError, match="holds several splits"):
        read_manifest(tree)
