import json

import numpy as np
import pytest
import soundfile
import torch
import torchaudio

from speech_datamodule import DataError, Fbank, SpecAugment
from speech_datamodule.frontend import statistics
from tests.support.corpora import assert_same_batches, module, noise, only_batch, varied, write_split, write_tsv

KALDI_FLAGS = {"frame-length": "frame_length_ms", "frame-shift": "frame_shift_ms"}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


def stored(root, matrices, name="dev"):
    root.mkdir(exist_ok=True)
    for index, matrix in enumerate(matrices):
        np.save(root / f"{name}{index}.npy", matrix)
    rows = [{"id": i, "audio": f"{name}{i}.npy", "n_frames": len(m), "tgt_text": "a"} for i, m in enumerate(matrices)]
    write_tsv(root / f"{name}.tsv", rows)


@pytest.mark.parametrize("name", ["default80", "hamming40", "no_snip", "long_frames"])
def test_fbank_equals_kaldis(reference, either_arithmetic, name):
    recipe = json.loads((reference / "kaldi/expected/fbank.json").read_text())
    flags = dict(flag[2:].split("=") for flag in recipe["options"][name].split())
    options = {
        KALDI_FLAGS.get(k, k.replace("-", "_")): v if k == "window-type" else json.loads(v) for k, v in flags.items()
    }
    samples = soundfile.read(reference / "kaldi" / recipe["audio"], dtype="float32")[0]
    error = np.abs(
        Fbank(**options)(torch.from_numpy(samples)).numpy() - np.load(reference / "kaldi/expected/fbank.npz")[name]
    )
    assert error.mean() <= 1e-4 and error.max() <= 1e-2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window_type": "hamming", "num_mel_bins": 40, "low_freq": 60, "high_freq": -400},
        {"window_type": "hanning", "frame_length_ms": 50, "frame_shift_ms": 12.5, "preemphasis_coefficient": 0.9},
        {"snip_edges": False, "high_freq": 7000},
        {"num_mel_bins": 23, "window_type": "rectangular", "remove_dc_offset": False},
        {"window_type": "blackman", "sample_rate": 8000, "num_mel_bins": 40},
        {"sample_rate": 22050, "snip_edges": False},
        {"sample_rate": 44100, "num_mel_bins": 128},
        {"use_energy": True, "energy_floor": 1.0},
        {"use_power": False, "round_to_power_of_two": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("samples", [1200, 50_000])
def test_fbank_options_agree_with_torchaudio(either_arithmetic, options, samples):
    waveform = torch.from_numpy(noise(samples)) + 900
    theirs = {"num_mel_bins": 80, **options}
    theirs = {name.removesuffix("_ms"): value for name, value in theirs.items()}
    theirs["sample_frequency"] = theirs.pop("sample_rate", 16000)
    expected = torchaudio.compliance.kaldi.fbank(waveform[None].double(), **theirs)
    ours = Fbank(**options)(waveform)
    assert (ours - expected).abs().mean() <= 1e-4 and (ours - expected).abs().max() <= 1e-2
    assert torch.equal(ours, Fbank(**options)(waveform / 32768))


def test_a_constant_signal_is_silence(either_arithmetic):
    features = Fbank()(torch.full((1000,), 1234, dtype=torch.int16))
    torch.testing.assert_close(features, torch.full((4, 80), np.log(np.finfo(np.float32).eps)))


def test_dither_has_its_stated_strength_and_repeats():
    torch.manual_seed(0)
    expected = torchaudio.compliance.kaldi.fbank(torch.zeros(1, 80_000), dither=2.0, num_mel_bins=80).mean()
    first, second = (Fbank(dither=2.0)(torch.zeros(80_000)) for _ in range(2))
    assert first.mean().item() == pytest.approx(expected.item(), abs=0.05) and torch.equal(first, second)


@pytest.mark.parametrize("width", [80, 13, 200])
def test_normalising_keeps_a_small_spread_and_ignores_padding(root, either_arithmetic, width):
    values = (50 + 0.01 * np.random.default_rng(0).standard_normal((300, width))).astype(np.float32)
    values[:, 3] = 7.7
    stored(root, [values])
    stored(root, [np.ones((900, width), np.float32), values], "padded")
    alone, padded = (only_batch(module(root, train="dev", val=name).val_dataloader()) for name in ("dev", "padded"))
    exact = values.astype(np.float64)
    expected = (exact - exact.mean(axis=0)) / np.maximum(exact.std(axis=0), 1e-5)
    np.testing.assert_allclose(alone.inputs[0], expected, atol=1e-4)
    assert not alone.inputs[0, :, 3].any() and not padded.inputs[1, 300:].any()
    assert torch.equal(padded.inputs[1, :300], alone.inputs[0])


@pytest.mark.parametrize(("means", "variances"), [(True, False), (False, True)])
def test_means_and_variances_can_each_be_left(root, means, variances):
    values = np.random.default_rng(0).normal(5, 3, (50, 8))
    stored(root, [values])
    data = module(root, train="dev", val="dev", normalize={"means": means, "variances": variances})
    expected = (values - means * values.mean(axis=0)) / (values.std(axis=0) if variances else 1)
    np.testing.assert_allclose(only_batch(data.val_dataloader()).inputs[0], expected, atol=1e-4)


@pytest.mark.parametrize("workers", [0, 2])
def test_global_statistics_are_computed_once_from_the_training_rows(root, workers, monkeypatch):
    matrices = [np.random.default_rng(n).normal(n, 2, (20 + n, 6)).astype(np.float32) for n in range(70)]
    stored(root, matrices, "train")
    stored(root, matrices[:1])
    everything = np.concatenate(matrices).astype(np.float64)
    expected = (matrices[0] - everything.mean(axis=0)) / everything.std(axis=0)
    for _ in range(2):
        data = module(root, val="dev", normalize="global", loader={"num_workers": workers})
        np.testing.assert_allclose(only_batch(data.val_dataloader()).inputs[0], expected, atol=1e-4)
        monkeypatch.setattr(statistics._MomentsBuilder, "load", None)


def test_speaker_normalisation_uses_each_speakers_rows(root):
    write_split(root, "train", varied(9))
    raw, ours = (only_batch(module(root, val="train", normalize=mode).val_dataloader()) for mode in ("none", "speaker"))
    rows = [row[:length] for row, length in zip(raw.inputs, raw.input_lengths, strict=True)]
    same = torch.cat([row for row, speaker in zip(rows, raw.speaker_ids, strict=True) if speaker == raw.speaker_ids[0]])
    torch.testing.assert_close(ours.inputs[0], (rows[0] - same.mean(0)) / same.std(0, correction=0), atol=1e-4, rtol=0)


def test_statistics_of_another_width_are_refused(root):
    write_split(root, "train", [0.3])
    np.savez(root / "stats.npz", mean=np.zeros(40), std=np.ones(40))
    with pytest.raises(DataError, match=r"40 bins.* 80"):
        list(module(root, normalize={"mode": "global", "stats": "stats.npz"}).train_dataloader())


@pytest.mark.parametrize(
    ("preset", "bins", "frames"),
    [("lb", (1, 27), (1, 100)), ("ld", (2, 27), (2, 100)), ("sm", (2, 15), (2, 60)), ("ss", (2, 27), (2, 60))],
)
def test_specaugment_widths_are_uniform_below_the_presets(preset, bins, frames):
    generator = np.random.default_rng(0)
    draws = [SpecAugment(preset=preset).draw(generator, (300, 80)) for _ in range(3000)]
    for spans, (count, limit), size in (([d.bins for d in draws], bins, 80), ([d.frames for d in draws], frames, 300)):
        spans = np.array(spans)
        assert spans.shape[1] == count and spans.min() == 0 and spans.max() < size
        assert set(np.diff(spans).ravel()) == set(range(limit))


@pytest.mark.parametrize("mask_value", [None, -3.0])
def test_masks_take_the_mean_or_the_given_value(either_arithmetic, mask_value):
    augment = SpecAugment(mask_value=mask_value)
    for seed in range(20):
        values = torch.rand(200, 80) + 4
        masks, expected = augment.draw(np.random.default_rng(seed), (200, 80)), values.clone()
        for start, stop in masks.bins:
            expected[:, start:stop] = mask_value or values.mean()
        for start, stop in masks.frames:
            expected[start:stop] = mask_value or values.mean()
        torch.testing.assert_close(augment.apply(values, masks), expected)


def test_a_time_warp_moves_one_frame_and_keeps_the_ends():
    augment = SpecAugment(time_warp=20, freq_masks=0, time_masks=0)
    for seed in range(20):
        masks = augment.draw(np.random.default_rng(seed), (100, 2))
        warped = augment.apply(torch.arange(100.0)[:, None].repeat(1, 2), masks)[:, 0]
        moved, landing = masks.warp
        assert abs(moved - landing) < 20 and (warped.diff() >= 0).all()
        assert warped[landing - 1] < moved <= warped[landing]


def test_resampling_keeps_a_tone(root):
    root.mkdir()
    soundfile.write(root / "tone.wav", 0.5 * np.sin(2 * np.pi * 440 * np.arange(44100) / 44100), 44100)
    write_tsv(root / "dev.tsv", [{"id": "a", "audio": "tone.wav", "n_frames": 44100}])
    batch = only_batch(module(root, train=None, predict="dev", features="waveform").predict_dataloader())
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    np.testing.assert_allclose(batch.inputs[0, 200:-200], expected[200:-200], atol=1e-3)
    assert batch.targets is None and batch.texts is None and batch.speaker_ids is None


def test_shape_options_pad_the_time_axis(root):
    write_split(root, "train", [0.33, 0.2])
    for options, shape in [
        ({"batching": {"pad_to_multiple": 16}}, (2, 48, 80)),
        ({"batching": {"pad_to_seconds": 3}}, (2, 300, 80)),
        ({"batching": {"pad_to_seconds": 3}, "features": "waveform"}, (2, 48000)),
        ({"batching": {"pad_to_multiple": 8}, "n_frames_per_step": 3}, (2, 16, 240)),
    ]:
        batch = only_batch(module(root, **options).train_dataloader())
        assert batch.inputs.shape == shape and not batch.inputs[0, batch.input_lengths[0] :].any()


def test_a_wrong_declared_length_gives_the_same_batch_as_a_right_one(root):
    stored(root, [np.random.default_rng(n).random((50 + n, 80), np.float32) for n in range(4)], "train")
    right = list(module(root, augment="specaugment").train_dataloader())
    (root / "train.tsv").write_text((root / "train.tsv").read_text().replace("\t53\t", "\t55\t"))
    assert_same_batches(module(root, augment="specaugment").train_dataloader(), right)


class Loudness:
    sample_rate, frame_shift_ms, feature_size = 16000, 10, 1

    def __init__(self, gain=1):
        self.gain = gain

    def __call__(self, waveform):
        return self.gain * waveform.unfold(0, 160, 160).abs().mean(dim=1, keepdim=True)


def jitter(features):
    return features + torch.rand(()) + np.random.random()


def test_a_users_transform_is_keyed_and_leaves_the_global_generators_alone(root):
    write_split(root, "train", [0.3] * 4, same_audio=True)
    runs = []
    for seed in range(2):
        before = torch.manual_seed(seed).get_state()
        runs.append(list(module(root, features=Loudness(), normalize="none", augment=jitter).train_dataloader()))
        assert torch.equal(torch.get_rng_state(), before)
    assert_same_batches(*runs)
    assert runs[0][0].inputs.shape == (4, 31, 1) and len(set(runs[0][0].inputs[:, 0, 0].tolist())) == 4


@pytest.mark.parametrize("options", [{"augment": "specaugment"}, {"transforms": ["deltas"]}, {"n_frames_per_step": 2}])
def test_a_feature_transform_on_waveforms_is_refused(root, options):
    with pytest.raises(DataError, match="waveform"):
        module(root, features="waveform", **options)


@pytest.mark.parametrize(
    "augment",
    [SpecAugment(), SpecAugment(mask_value=2.0, time_masks=0), SpecAugment(freq_masks=0), SpecAugment(time_warp=3)],
)
def test_stored_features_get_the_masks_that_their_audio_does(tmp_path, either_arithmetic, augment):
    """Forty files are more than are opened at once."""
    rows = write_split(root := tmp_path / "corpus", "train", [0.3 + index / 100 for index in range(40)])
    for row in rows:
        np.save(
            root / f"{row['id']}.npy", Fbank()(torch.from_numpy(soundfile.read(root / row["audio"], dtype="int16")[0]))
        )
    write_tsv(root / "stored.tsv", [row | {"audio": f"{row['id']}.npy"} for row in rows])
    stored = only_batch(module(root, train="stored", augment=augment).train_dataloader())
    assert torch.equal(stored.inputs, only_batch(module(root, augment=augment).train_dataloader()).inputs)
    assert (stored.inputs != only_batch(module(root).train_dataloader()).inputs).any(dim=(1, 2)).sum() >= 35
