"""Settings and data that would give a model wrong inputs are errors that say what to change."""

import numpy as np
import pytest
import torch

from speech_datamodule import DataError, Fbank, Noise, Normalize
from tests.support.corpora import module, write_split, write_tsv


@pytest.fixture
def root(tmp_path):
    """`mixed` has stored features of two widths, and no speakers."""
    write_split(root := tmp_path / "corpus", "train", [0.2, 0.3])
    write_split(root, "other", [0.2])
    for number, width in enumerate([80, 80, 40]):
        np.save(root / f"{number}.npy", np.ones((20, width), np.float32))
    write_tsv(root / "mixed.tsv", [{"id": n, "audio": f"{n}.npy", "n_frames": 20, "tgt_text": "a"} for n in range(3)])
    np.savez(root / "uneven.npz", mean=np.zeros(80), std=np.ones(79))
    return root


ON_DEVICE = {"features_on_device": True}
REFUSED = {
    "An extractor must be callable": {"features": torch.abs},
    "A transform must be callable": {"transforms": [5]},
    "for training only": {"transforms": ["noise"]},
    "split_transforms.train holds Deltas": {"features": "waveform", "split_transforms": {"train": ["deltas"]}},
    "other give 240 bins, but feature_size is 80": {"train": "train,other", "split_transforms": {"other": ["deltas"]}},
    "gives 40 bins, but the corpus has 80": {"train": "mixed"},
    "rows with no speaker": {"train": "mixed", "normalize": "speaker"},
    "of one size": {"normalize": Normalize(mode="global", stats="uneven.npz")},
    "several files of statistics": {"normalize": "global", "transforms": [Normalize(mode="global", stats="a.npz")]},
    "with waveforms, your own extractor or dither": {"features": Fbank(dither=1), **ON_DEVICE},
    "with stored features": {"train": "mixed", **ON_DEVICE},
    "differ between": {"train": "train,other", "split_transforms": {"other": ["specaugment"]}, **ON_DEVICE},
}


@pytest.mark.parametrize("message", REFUSED)
def test_settings_that_cannot_work(root, message):
    with pytest.raises(DataError, match=message):
        list(module(root, **REFUSED[message]).train_dataloader())


def test_a_bad_noise_file_stops_the_run_and_is_not_blamed_on_the_speech(root):
    (root / "other_0.wav").write_bytes(b"not audio" * 100)
    data = module(root, augment=[Noise(manifest="other")], on_error="skip", n_frames_unit="frames")
    with pytest.raises(DataError, match=r"other\.tsv.*other_0\.wav"):
        list(data.train_dataloader())


def test_a_single_waveform_must_be_mono_and_has_no_speaker(root):
    with pytest.raises(DataError, match="one channel"):
        Fbank()(torch.zeros(1, 1600))
    with pytest.raises(DataError, match="one channel"):
        module(root).inputs_from(torch.zeros(2, 1600), 16000)
    with pytest.raises(DataError, match="all of a speaker's rows"):
        module(root, normalize="speaker").inputs_from(torch.zeros(1600), 16000)
