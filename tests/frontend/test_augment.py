import numpy as np
import pytest
import soundfile

from speech_datamodule import DataError, Gain, Noise, Reverb, Speed, compose_datamodule
from tests.corpora import module, noise, only_batch, write_split, write_tsv

TONE = (0.25 * np.sin(2 * np.pi * 500 * np.arange(32000) / 16000)).astype(np.float32)


@pytest.fixture
def augmented(tmp_path):
    (root := tmp_path / "corpus").mkdir()
    for name, samples in {"tone": TONE, "hiss": noise(9000), "room": np.bincount([30, 110], [0.8, 0.4], 200)}.items():
        soundfile.write(root / f"{name}.wav", samples, 16000, subtype="FLOAT")
        write_tsv(root / f"{name}.tsv", [{"id": n, "audio": f"{name}.wav", "text": "a"} for n in range(8)])
    return lambda *steps: only_batch(
        module(root, train="tone", features="waveform", augment=steps).train_dataloader()
    ).inputs.numpy()


def decibels(signal):
    return 10 * np.log10(np.square(signal, dtype=np.float64).mean(axis=-1))


@pytest.mark.parametrize("manifest", ["hiss", None])
def test_the_snr_is_the_one_asked_for(augmented, manifest):
    rows = augmented(Noise(manifest=manifest, min_snr=7, max_snr=7))
    np.testing.assert_allclose(decibels(TONE) - decibels(rows - TONE), 7, atol=0.1)
    ratios = decibels(TONE) - decibels(augmented(Noise(manifest=manifest)) - TONE)
    assert 5 <= ratios.min() < ratios.max() - 3 < 17


def test_a_faster_tone_is_higher_and_shorter(augmented):
    row = augmented(Speed(factors=[1.1]))[0]
    assert len(row) == round(32000 / 1.1) and np.abs(np.fft.rfft(row, 160_000)).argmax() / 10 == pytest.approx(
        550, abs=0.1
    )


def test_gain_and_reverberation(augmented):
    np.testing.assert_allclose(decibels(augmented(Gain(min_db=-6, max_db=-6))), decibels(TONE) - 6, atol=1e-3)
    expected = TONE + 0.5 * np.append(np.zeros(80), TONE[:-80])
    np.testing.assert_allclose(
        augmented(Reverb(manifest="room"))[0], expected * np.linalg.norm(TONE) / np.linalg.norm(expected), atol=1e-5
    )
    rows = augmented(Reverb())
    assert len({row.tobytes() for row in rows}) == 8 and np.allclose(decibels(rows), decibels(TONE), atol=1e-3)


def test_a_slowed_row_still_respects_the_cap_and_evaluation_is_untouched(tmp_path):
    write_split(tmp_path, "a", [1] * 40)
    overrides = ["data.train=a", "data.val=a", "data.tokenizer.model_type=char", "data.batching.max_seconds=10"]
    data = compose_datamodule(
        *overrides, "data/augment=[speed,gain,noise,reverb,specaugment]", "data.augment.speed.factors=[0.8,1]"
    )
    batches = list(data.train_dataloader())
    assert [type(step).__name__ for step in data.augment] == ["Speed", "Gain", "Noise", "Reverb", "SpecAugment"]
    assert max(batch.inputs[..., 0].numel() for batch in batches) <= 1000
    assert {length for batch in batches for length in batch.input_lengths.tolist()} == {100, 125}
    assert {batch.inputs.shape[1] for batch in data.val_dataloader()} == {100}


def test_stored_features_cannot_be_given_noise(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((9, 3)))
    write_tsv(tmp_path / "train.tsv", [{"id": 0, "audio": "a.npy", "n_frames": 9, "tgt_text": "a"}])
    with pytest.raises(DataError, match=r"data.augment.noise.*stored features"):
        list(module(tmp_path, augment="noise", cache_dir="cache").train_dataloader())
