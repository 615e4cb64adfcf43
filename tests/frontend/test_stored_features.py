"""Stored features are served only as what they are."""

import lhotse
import numpy as np
import pytest
import soundfile
import torch

from speech_datamodule import DataError, Fbank, NemoLogMel, Source, SpeechToTextDataModule, WhisperLogMel
from tests.features.test_other_models import as_released, whispers
from tests.support.corpora import module, noise, only_batch, open_state, write_split, write_tsv
from tests.support.kaldi_data import write_archive, write_table
from tests.support.tools import pack


class Own(Fbank):
    pass


@pytest.fixture
def root(tmp_path):
    """`train` has stored features. `kaldi` has both those and audio."""
    write_split(root := tmp_path / "corpus", "audio", [0.2])
    np.save(root / "a.npy", np.ones((20, 80), np.float32))
    write_tsv(root / "train.tsv", [{"id": "a", "audio": "a.npy", "n_frames": 20, "tgt_text": "red"}])
    (root / "kaldi").mkdir()
    soundfile.write(root / "a.wav", noise(3200), 16000)
    write_table(root / "kaldi/feats.scp", write_archive(root / "feats.ark", {"a": np.ones((20, 80), np.float32)}))
    write_table(root / "kaldi/wav.scp", {"a": "a.wav"})
    write_table(root / "kaldi/text", {"a": "red"})
    return root


def served(root, train="train", **options):
    return only_batch(module(root, train=train, normalize="none", **options).train_dataloader()).inputs[0]


@pytest.mark.parametrize("features", ["whisper", "nemo", "lhotse", Own()])
def test_another_extractor_needs_the_manifests_word(root, features):
    name = features if isinstance(features, str) else "Own"
    with pytest.raises(DataError, match=rf"train\.tsv has stored features.*features_from: {name}"):
        served(root, features=features)
    with pytest.raises(DataError, match="has stored features"):
        module(root, train="audio", test="train", features=features).test_dataloader()
    assert served(root, Source("train", constants={"features_from": name}), features=features).eq(1).all()


def test_one_stored_row_among_audio_is_refused(root):
    write_tsv(root / "train.tsv", [{"audio": audio, "duration": 0.2, "text": "a"} for audio in ("a.wav", "a.npy")])
    with pytest.raises(DataError, match="has stored features"):
        served(root, features="whisper", on_error="skip")


def test_a_kaldi_folder_gives_its_audio_to_another_extractor(root):
    expected = whispers(noise(3200) / np.float32(32768), padding="longest")
    np.testing.assert_allclose(served(root, "kaldi", features="whisper"), expected, atol=2e-3)
    assert served(root, "kaldi").eq(1).all()


def test_a_released_run_goes_on_with_its_stored_features(root, caplog):
    options = {"train": "kaldi", "val": "train", "features": "whisper"}
    first = module(root, manifest={"kaldi_source": "feats"}, **options)
    first.setup("fit")
    resumed = module(root, **options)
    resumed.setup("fit")
    resumed.load_state_dict(as_released(open_state(first)))
    assert only_batch(resumed.train_dataloader()).inputs.eq(1).all()
    assert only_batch(resumed.val_dataloader()).inputs.eq(1).all()
    assert "a new one would be refused" in caplog.text


def test_a_width_that_was_asked_for_is_held_to(root):
    labelled = Source("train", constants={"features_from": "whisper"})
    with pytest.raises(DataError, match=r"of 80 bins, but data\.features asks for 128.*num_mel_bins=80"):
        served(root, labelled, features=WhisperLogMel(num_mel_bins=128))
    np.save(root / "a.npy", np.ones((20, 30), np.float32))
    for features in (Fbank(num_mel_bins=80), {"num_mel_bins": 40}):
        with pytest.raises(DataError, match="stored features of 30 bins"):
            served(root, features=features)
    for features in (None, Fbank(frame_shift_ms=10), {"num_mel_bins": None}, {"num_mel_bins": 30}):
        assert served(root, features=features).shape == (20, 30)


def test_a_pack_says_what_made_its_features(root):
    (manifest,) = pack(module(root, train="audio", features="nemo"), root / "pack", content="features").values()
    (again,) = pack(module(root, train=manifest), root / "again", content="features").values()
    for path in (manifest, again):
        torch.testing.assert_close(served(root, path, features="nemo"), NemoLogMel()(torch.from_numpy(noise(3440))))
        for other in ("whisper", "fbank"):
            with pytest.raises(DataError, match="stored features from 'nemo'"):
                served(root, path, features=other)
    (copied,) = pack(module(root, features="nemo"), root / "copy", content="features").values()
    with pytest.raises(DataError, match="nothing shows that 'nemo' made them"):
        served(root, copied, features="nemo")


@pytest.fixture
def cut(root):
    cut = lhotse.Recording.from_file(root / "a.wav").to_cut()
    cut.supervisions = [lhotse.SupervisionSegment("a", "a", 0, 0.2, text="red")]
    with lhotse.NumpyFilesWriter(root / "feats") as storage:
        cut = cut.compute_and_store_features(lhotse.Fbank(), storage)
    lhotse.CutSet([cut]).to_file(root / "cuts.jsonl")
    lhotse.CutSet([cut.drop_recording()]).to_file(root / "stored.jsonl")
    return cut


def test_lhotses_cuts_say_what_made_their_features(root, cut):
    options = {"manifest": {"lhotse_source": "features"}}
    np.testing.assert_array_equal(served(root, "cuts.jsonl", features="lhotse", **options), cut.load_features())
    with pytest.raises(DataError, match="stored features from 'lhotse'"):
        served(root, "cuts.jsonl", features="whisper", **options)


def test_lhotses_features_are_not_mixed_with_kaldis(root, cut):
    np.testing.assert_array_equal(served(root, "stored.jsonl"), cut.load_features())
    for splits, message in (
        (["stored.jsonl", "audio"], r"audio\.tsv has audio.*data/features=lhotse"),
        (["stored.jsonl", "train"], "nothing shows that 'lhotse' made them"),
        (["audio", "stored.jsonl"], "stored features from 'lhotse', but the model takes 'fbank'"),
    ):
        with pytest.raises(DataError, match=message):
            module(root, train=splits).train_dataloader()
        with pytest.raises(DataError, match=message):
            module(root, train=splits[0], test=splits[1]).test_dataloader()
    assert len(only_batch(module(root, train=["stored.jsonl", "audio"], features="lhotse").train_dataloader()).ids) == 2


def test_a_model_of_lhotses_stored_features_is_not_given_kaldis(root, cut):
    (first := module(root, train="stored.jsonl", normalize="none")).setup("fit")
    torch.save({"SpeechToTextDataModule": first.state_dict()}, path := root / "last.ckpt")
    with pytest.raises(DataError, match="data/features=lhotse"):
        SpeechToTextDataModule.from_checkpoint(path).inputs_from(noise(3200), 16000)
    with pytest.raises(DataError, match="data/features=lhotse"):
        SpeechToTextDataModule.from_checkpoint(path, predict=str(root / "a.wav")).predict_dataloader()
    (remedied := module(root, train=None, features="lhotse", normalize="none")).use_checkpoint(path)
    np.testing.assert_allclose(remedied.inputs_from(noise(3200), 16000), cut.load_features(), atol=1e-2)
