"""Whisper's, Lhotse's and NeMo's features, and icefall's SpecAugment, against those libraries or their formulas."""

import random

import lhotse
import numpy as np
import pytest
import soundfile
import soxr
import torch
import torchaudio
from lhotse.dataset import SpecAugment as TheirSpecAugment
from transformers import AutoFeatureExtractor, Wav2Vec2FeatureExtractor, WhisperFeatureExtractor

from speech_datamodule import (
    AudioDataModule,
    DataError,
    NemoLogMel,
    Source,
    SpecAugment,
    SpeechToTextDataModule,
    WhisperLogMel,
    compose_datamodule,
)
from speech_datamodule.storage.sounds import opus
from tests.frontend.test_device_features import DEVICES, assert_close
from tests.support.corpora import module, noise, only_batch, open_state, write_split, write_tsv
from tests.support.encoding import voice
from tests.support.jobs import fit

PADDED = {"pad_to_seconds": 30, "max_seconds": 600}
# Around the edges of a frame, and of the 30 s that Whisper takes.
LENGTHS = (480_000, 479_999, 479_700, 479_400, 16_159, 16_000, 15_999, 401)


def speech_like(samples, seed=0):
    """A loud tone, faint noise and a gap, so that many bins are more than 80 dB below the highest."""
    signal = 9000 * np.sin(np.arange(samples) * (0.05 + seed / 100)) + noise(samples, seed) / 2000
    signal[samples // 3 : samples // 2] = 0
    return signal.astype(np.int16)


def write_clips(root, clips):
    root.mkdir(exist_ok=True)
    for number, clip in enumerate(clips):
        soundfile.write(root / f"{number}.wav", clip, 16000)
    write_tsv(root / "train.tsv", [{"id": n, "audio": f"{n}.wav", "text": "a b"} for n in range(len(clips))])
    return [clip / np.float32(32768) for clip in clips]


def whispers(clip, bins=80, padding="max_length"):
    return WhisperFeatureExtractor(feature_size=bins)(clip, sampling_rate=16000, padding=padding).input_features[0].T


def evaluated(root, **options):
    """Each row's input and length, in the manifest's order."""
    batch = only_batch(module(root, val="train", **options).val_dataloader()).to("cpu")
    return [(batch.inputs[place].numpy(), int(batch.input_lengths[place])) for place in batch.rows.argsort()]


@pytest.fixture
def real_clips(reference, tmp_path):
    paths = sorted((reference / "prompts/audio/en").glob("*.flac"))[::25][:8]
    return write_clips(tmp_path / "corpus", [soundfile.read(path, dtype="int16")[0] for path in paths])


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("bins", [80, 128])
def test_whispers_padded_features_of_real_speech(tmp_path, real_clips, either_arithmetic, bins, on_device):
    options = {"features": WhisperLogMel(num_mel_bins=bins), "batching": PADDED, "features_on_device": on_device}
    for (ours, length), clip in zip(evaluated(tmp_path / "corpus", **options), real_clips, strict=True):
        np.testing.assert_allclose(ours, whispers(clip, bins), atol=2e-3)
        assert length == len(clip) // 160


@pytest.mark.parametrize("options", [{}, {"features_on_device": True}, {"transforms": [torch.clone]}], ids=range(3))
def test_whispers_padded_features_at_the_edges(tmp_path, options):
    clips = [*map(speech_like, LENGTHS, range(9)), np.zeros(4000, np.int16), np.ones(4000, np.int16)]
    # Its only sound is in the samples after its last whole frame.
    clips.append(np.concatenate([np.zeros(1750, np.int16), noise(9)]))
    clips = write_clips(tmp_path / "corpus", clips)
    rows = evaluated(tmp_path / "corpus", features="whisper", batching=PADDED, **options)
    for (ours, _), clip in zip(rows, clips, strict=True):
        np.testing.assert_allclose(ours, whispers(clip), atol=2e-3, err_msg=str(len(clip)))


@pytest.mark.parametrize("on_device", [False, True])
def test_whispers_features_with_no_fixed_length_are_padded_with_zeros(tmp_path, either_arithmetic, on_device):
    clips = write_clips(tmp_path / "corpus", list(map(speech_like, LENGTHS[4:])))
    rows = evaluated(tmp_path / "corpus", features="whisper", features_on_device=on_device)
    for (ours, length), clip in zip(rows, clips, strict=True):
        np.testing.assert_allclose(ours[:length], whispers(clip, padding="longest"), atol=2e-3)
        assert not ours[length:].any()


def test_whispers_silence_is_not_masked_and_reaches_every_way_in(tmp_path):
    (clip,) = write_clips(root := tmp_path / "corpus", [speech_like(32_000)])
    options, expected = {"features": "whisper", "batching": PADDED}, whispers(clip)
    data = module(root, augment=SpecAugment(mask_value=9), **options)
    masked = only_batch(data.train_dataloader()).inputs[0].numpy()
    assert (masked[:200] == 9).any()
    np.testing.assert_allclose(masked[200:], expected[200:], atol=2e-3)
    np.testing.assert_allclose(data.inputs_from(torch.from_numpy(clip), 16000), expected, atol=2e-3)
    audio = AudioDataModule(root=root, val="train", loader={"num_workers": 0}, **options)
    np.testing.assert_allclose(only_batch(audio.val_dataloader()).inputs[0], expected, atol=2e-3)

    np.save(root / "stored.npy", expected[:203])
    row = {"id": "a", "audio": "stored.npy", "n_frames": 203, "text": "a", "features_from": "whisper"}
    write_tsv(root / "train.tsv", [row])
    np.testing.assert_allclose(evaluated(root, **options)[0][0], expected, atol=1e-6)


def test_lhotses_fbank(tmp_path, real_clips, either_arithmetic):
    rows = evaluated(tmp_path / "corpus", features="lhotse", normalize="none")
    for (ours, length), clip in zip(rows, real_clips, strict=True):
        error = np.abs(ours[:length] - lhotse.Fbank().extract(clip, 16000))
        # Lhotse's own float32 rounding shows in nearly empty bins.
        assert error.mean() < 1e-4 and error.max() < 1e-2


def nemos(clip, bins=80, window=400, fft_size=512):
    """In float64, by the steps of FilterbankFeatures. scripts/check_nemo.py compares with NeMo itself."""
    samples = torch.from_numpy(clip).double()
    samples = torch.cat([samples[:1], samples[1:] - 0.97 * samples[:-1]])
    hann = torch.hann_window(window, periodic=False, dtype=torch.float64)
    power = torch.stft(samples, fft_size, 160, window, hann, pad_mode="constant", return_complex=True).abs() ** 2
    filters = torchaudio.functional.melscale_fbanks(fft_size // 2 + 1, 0, 8000, bins, 16000, "slaney", "slaney")
    logs = (power.T @ filters.double() + 2**-24).log()[: len(clip) // 160]
    return ((logs - logs.mean(dim=0)) / (logs.std(dim=0) + 1e-5)).numpy()


@pytest.mark.parametrize(("bins", "window"), [(80, 400), (128, 400), (64, 320)])
def test_nemos_log_mel(tmp_path, real_clips, either_arithmetic, bins, window):
    rows = evaluated(tmp_path / "corpus", features=NemoLogMel(num_mel_bins=bins, frame_length_ms=window / 16))
    for (ours, length), clip in zip(rows, real_clips, strict=True):
        np.testing.assert_allclose(ours[:length], nemos(clip, bins, window), atol=2e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("features", "batching"), [("whisper", {"pad_to_seconds": 2}), ("whisper", None), ("lhotse", None), ("nemo", None)]
)
def test_the_device_gives_the_workers_batch(tmp_path, features, batching, device):
    write_clips(root := tmp_path / "corpus", [noise(4000 + 3001 * number, number) for number in range(6)])
    options = {"features": features, "batching": batching, "augment": SpecAugment(preset="icefall", time_warp=20)}
    on_device = fit(module(root, features_on_device=True, **options), max_epochs=1, accelerator=device).batches()
    assert_close(on_device, module(root, **options).train_dataloader())


@pytest.mark.parametrize("name", ["whisper", "lhotse", "nemo"])
def test_a_config_group_is_the_name_in_python(tmp_path, name):
    composed, plain = compose_datamodule(f"data/features={name}"), module(tmp_path, features=name)
    assert (composed.features, composed.normalize) == (plain.features, plain.normalize)


def test_whisper_takes_one_rate():
    with pytest.raises(DataError, match="only rate that Whisper takes"):
        WhisperLogMel(sample_rate=8000)


@pytest.mark.parametrize("frames", [150, 1200, 3000])
def test_icefalls_preset_masks_as_much_as_lhotse(frames):
    random.seed(0)
    torch.manual_seed(0)
    values, generator = torch.rand(600, frames, 2), np.random.default_rng(0)
    masked = TheirSpecAugment(time_warp_factor=None, num_frame_masks=10, features_mask_size=1)(values)
    theirs = (masked != values).any(dim=2).float().mean(dim=1)
    augment = SpecAugment(preset="icefall", time_warp=0, freq_masks=0)
    masked = torch.stack([augment.apply(row.clone(), augment.draw(generator, row.shape)) for row in values])
    ours = (masked != values).any(dim=2).float().mean(dim=1)
    assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=0.008) and 0.1 < ours.max() <= 0.15


def test_a_row_is_warped_and_masked_or_left_whole():
    augment, generator = SpecAugment(preset="icefall", probability=0.6), np.random.default_rng(0)
    draws = [augment.draw(generator, (1000, 80)) for _ in range(1000)]
    are_masked = [any(stop > start for start, stop in [*masks.bins, *masks.frames]) for masks in draws]
    assert are_masked == [masks.warp is not None for masks in draws] and 550 < sum(are_masked) < 650


def at_level(clip, decibels):
    return (clip / clip.std() * 10 ** (decibels / 20)).astype(np.float32)


@pytest.mark.parametrize("decibels", [-20, -45, -70])
def test_quiet_waveforms_are_normalised_as_in_transformers_or_fairseq(tmp_path, decibels):
    clip = at_level(noise(4000), decibels)
    ours = module(tmp_path, features="waveform", normalize="utterance").inputs_from(clip, 16000)
    np.testing.assert_allclose(ours, Wav2Vec2FeatureExtractor()(clip, sampling_rate=16000).input_values[0], atol=1e-5)
    (tmp_path / "config.yaml").write_text("use_audio_input: true\n")
    fairseqs = SpeechToTextDataModule.from_fairseq(root=tmp_path).inputs_from(clip, 16000)
    np.testing.assert_allclose(fairseqs, torch.nn.functional.layer_norm(torch.from_numpy(clip), [4000]), atol=1e-5)


def as_released(state):
    """The state as the last release wrote it."""
    del state["input_version"]
    for settings in (state["settings"], state["fingerprint"]["settings"]):
        del settings["normalize"]["epsilon"], settings["filter"]["unknown_tokens"]
    return state


@pytest.mark.skipif(not opus.library(), reason="There is no libopus.")
def test_a_released_run_keeps_resampling_its_opus(tmp_path):
    soundfile.write(path := tmp_path / "a.ogg", voice(1), 48000, "OPUS")
    (tmp_path / "train.jsonl").write_text('{"audio": "a.ogg", "text": "hello"}\n')
    resampled = soxr.resample(soundfile.read(path, dtype="float32")[0], 48000, 16000)

    def make():
        data = module(tmp_path, features="waveform", normalize="none")
        data.setup("fit")
        return data

    new = make()
    assert np.abs(new.batch_at(0, 0).inputs[0].numpy() - resampled).max() > 1e-3
    state = as_released(open_state(new))
    resumed = make()
    resumed.load_state_dict(state)
    np.testing.assert_allclose(resumed.batch_at(0, 0).inputs[0], resampled, atol=1e-4)


@pytest.mark.parametrize("is_fairseq", [False, True])
def test_a_released_run_keeps_its_scale_of_waveforms(tmp_path, is_fairseq):
    (clip,) = write_clips(root := tmp_path / "corpus", [noise(4000) // 200])
    (root / "config.yaml").write_text("use_audio_input: true\n")

    def make():
        if is_fairseq:
            return SpeechToTextDataModule.from_fairseq(root=root, train="train", tokenizer={"model_type": "char"})
        return module(root, features="waveform", normalize="utterance")

    first = make()
    first.setup("fit")
    state, expected = as_released(open_state(first)), torch.nn.functional.layer_norm(torch.from_numpy(clip), [4000])
    for _ in range(2):
        resumed = make()
        resumed.setup("fit")
        resumed.load_state_dict(state)
        torch.testing.assert_close(resumed.batch_at(0, 0).inputs[0], expected)
        state = open_state(resumed)
    torch.save({"SpeechToTextDataModule": state}, tmp_path / "last.ckpt")
    torch.testing.assert_close(
        SpeechToTextDataModule.from_checkpoint(tmp_path / "last.ckpt").inputs_from(clip, 16000), expected
    )


def test_a_row_that_whisper_cannot_take_is_refused_before_training(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.3])
    write_split(root, "dev", [0.3, 1.5, 0.4])
    options = {"features": "whisper", "batching": {"pad_to_seconds": 1}}
    with pytest.raises(DataError, match=r"'dev1'.* lasts 1.5 s.*pad_to_seconds=1\b.*where=.seconds <= 1."):
        fit(module(root, val="dev", **options), max_epochs=1, check_val_every_n_epoch=2)
    with pytest.raises(DataError, match="pad_to_seconds"):
        module(root, test="dev", **options).test_dataloader()
    with pytest.raises(DataError, match=r"data\.windows\.seconds=1\."):
        module(root, predict="dev", **options).predict_dataloader()
    shorter = module(root, val=Source("dev", where="seconds <= 1"), **options).val_dataloader()
    assert only_batch(shorter).inputs.shape == (2, 100, 80)
    windows = module(root, predict="dev", windows={"seconds": 1}, **options).predict_dataloader()
    assert only_batch(windows).inputs.shape == (4, 100, 80)


def test_a_rounded_length_does_not_stretch_whispers_batch(tmp_path):
    clips = write_clips(root := tmp_path / "corpus", [speech_like(480_700), speech_like(486_000)])
    write_tsv(root / "train.tsv", [{"audio": "0.wav", "duration": 30.0, "text": "a"}])
    ((ours, length),) = evaluated(root, features="whisper", batching=PADDED)
    np.testing.assert_allclose(ours, whispers(clips[0]), atol=2e-3)
    assert length == 3000
    write_tsv(root / "train.tsv", [{"audio": "1.wav", "duration": 30.0, "text": "a"}])
    with pytest.raises(DataError, match=r"lasts 30\.38 s, which is more than its manifest says"):
        evaluated(root, features="whisper", batching=PADDED)


@pytest.mark.long
@pytest.mark.parametrize("decibels", [-20, -45, -70, -100])
@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("openai/whisper-tiny", {"features": "whisper", "batching": PADDED}, 2e-3),
        ("openai/whisper-tiny", {"features": "whisper", "batching": PADDED, "features_on_device": True}, 2e-3),
        ("facebook/wav2vec2-base-960h", {"features": "waveform", "normalize": "utterance"}, 1e-4),
    ],
    ids=["whisper", "whisper on the device", "wav2vec2"],
)
def test_inputs_equal_a_published_processors(tmp_path, real_clips, name, options, tolerance, decibels):
    extractor, clips = AutoFeatureExtractor.from_pretrained(name), [at_level(clip, decibels) for clip in real_clips]
    for number, clip in enumerate(clips):
        soundfile.write(tmp_path / f"corpus/{number}.wav", clip, 16000, "FLOAT")
    for (ours, _), clip in zip(evaluated(tmp_path / "corpus", **options), clips, strict=True):
        theirs = extractor(clip, sampling_rate=16000)[extractor.model_input_names[0]][0].T
        np.testing.assert_allclose(ours[: len(theirs)], theirs, atol=tolerance)


@pytest.mark.parametrize("decibels", [-45, -70])
def test_lhotses_and_nemos_features_of_quiet_audio(tmp_path, decibels):
    clip = at_level(noise(8000), decibels)
    ours = module(tmp_path, train=None, features="lhotse", normalize="none").inputs_from(clip, 16000)
    np.testing.assert_allclose(ours, lhotse.Fbank().extract(clip, 16000), atol=2e-3)
    np.testing.assert_allclose(
        module(tmp_path, train=None, features="nemo").inputs_from(clip, 16000), nemos(clip), atol=2e-3
    )
