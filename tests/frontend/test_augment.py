import numpy as np
import pytest
import soundfile
import torch

from speech_datamodule import (
    BandLimit,
    DataError,
    Gain,
    MuLaw,
    Noise,
    OneOf,
    OnWaveform,
    Reverb,
    SpeechToTextDataModule,
    Speed,
    compose_datamodule,
)
from tests.support.corpora import assert_same_batches, module, noise, only_batch, write_split, write_tsv
from tests.support.jobs import fit
from tests.support.resuming import SaveAt, assert_resumes_from_every_step

TONE = (0.25 * np.sin(2 * np.pi * 500 * np.arange(32000) / 16000)).astype(np.float32)


@pytest.fixture
def augmented(tmp_path):
    (root := tmp_path / "corpus").mkdir()
    sounds = {"tone": TONE, "hiss": noise(9000) / 32768, "room": np.bincount([30, 110], [0.8, 0.4], 200)}
    for name, samples in sounds.items():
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


def test_a_silent_response_is_refused_even_if_bad_rows_are_skipped(tmp_path):
    write_split(tmp_path, "train", [0.3])
    (tmp_path / "rooms").mkdir()
    soundfile.write(tmp_path / "rooms/dead.wav", np.zeros(100), 16000)
    with pytest.raises(DataError, match=r"dead\.wav: this impulse response is all zeros"):
        list(module(tmp_path, augment=[Reverb(manifest="rooms")], on_error="skip").train_dataloader())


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


def test_augmented_rows_are_the_same_for_any_number_of_workers(tmp_path, either_arithmetic):
    write_split(root := tmp_path / "corpus", "train", [0.3, 0.5, 1.3, 2] * 3)
    steps = [Speed(factors=(0.9, 1.1, 0.953)), Reverb(), BandLimit(), Noise(max_count=2), Noise(manifest="train")]
    options = {"features": "waveform", "augment": steps, "batching": {"max_rows": 3}}
    alone, shared = (list(module(root, loader={"num_workers": n}, **options).train_dataloader()) for n in (0, 2))
    assert_same_batches(shared, alone)


def test_a_band_limit_keeps_a_tone_inside_it_and_removes_one_outside(augmented):
    np.testing.assert_allclose(augmented("band_limit")[0, 400:-400], TONE[400:-400], atol=1e-4)
    np.testing.assert_allclose(augmented(BandLimit(low_hz=0, high_hz=9000))[0], TONE, atol=1e-6)
    for step in (BandLimit(low_hz=600), BandLimit(low_hz=0, high_hz=400)):
        assert decibels(augmented(step)[0, 400:-400]) < decibels(TONE) - 60


def test_mu_law_has_255_levels_and_a_telephones_noise():
    def coded(samples):
        return MuLaw().perturb(samples.astype(np.float32), 16000, np.random.default_rng(0), None)

    levels = np.unique(coded(np.linspace(-1.5, 1.5, 200_001)))
    np.testing.assert_allclose(levels[127:], (256 ** (np.arange(128) / 127) - 1) / 255, atol=1e-6)
    assert len(levels) == 255
    for peak in (0.9, 0.09):
        tone = peak * np.sin(np.arange(16000))
        assert 35 < decibels(tone) - decibels(coded(tone) - tone) < 40


@pytest.fixture
def musan(tmp_path):
    """The clean rows are at 500 Hz, and each other kind of sound is at a pitch of its own."""
    pitches = {"train/a": 500, "musan/noise/a": 1000, "musan/music/a": 2000}
    for name, pitch in (pitches | {f"musan/speech/{n}": 3000 + 10 * n for n in range(100)}).items():
        (path := tmp_path / f"corpus/{name}.wav").parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, 0.1 * np.sin(2 * np.pi * pitch * np.arange(1600) / 16000), 16000)
    rows = [{"id": n, "audio": "train/a.wav", "text": "a"} for n in range(240)]
    write_tsv(tmp_path / "corpus/train.tsv", rows)
    return tmp_path / "corpus"


def test_each_kind_of_noise_has_its_own_share_snr_and_count(musan):
    settings = [f"data.root={musan}", "data.train=train", "data.tokenizer.model_type=char", "data/features=waveform"]
    settings += ["data/augment=musan", "data.augment.musan.weights=[1,1,2]", "data.augment.musan.probability=0.8"]
    rows = only_batch(compose_datamodule(*settings, "data.loader.num_workers=1").train_dataloader()).inputs.numpy()
    spectra = np.abs(np.fft.rfft(rows)) + 1e-9
    snrs = 20 * np.log10(spectra[:, 50:51] / spectra)
    noises, music, voices = snrs[:, 100], snrs[:, 200], snrs[:, 300:400]
    counts = (voices < 25).sum(axis=1)
    assert ((noises < 25).astype(int) + (music < 25) + (counts > 0)).max() == 1
    np.testing.assert_allclose(
        [(noises < 25).mean(), (music < 25).mean(), (counts > 0).mean()], [0.2, 0.2, 0.4], atol=0.08
    )
    for found, least, most in ((noises, 0, 15), (music, 5, 15)):
        assert least - 0.1 < found.min() < least + 2 and most - 2 < found[found < 25].max() < most + 0.1
    # Two of a row's voices are now and then the same file.
    assert {3, 7} <= set(counts.tolist()) and counts.max() == 7 and 13 < np.median(voices[voices < 25]) < 20


def test_noises_inside_one_of_are_in_the_checkpoint(musan, tmp_path):
    steps = OneOf([Noise(manifest="musan/noise"), Noise(manifest="musan/speech", max_count=3), "mu_law"])
    saver, options = SaveAt(tmp_path), {"augment": [steps], "batching": {"max_rows": 120}}
    unbroken = fit(module(musan, **options), max_epochs=1, callbacks=[saver])
    rebuilt = SpeechToTextDataModule.from_checkpoint(path := next(iter(saver.saved)), loader={"num_workers": 0})
    assert_same_batches(fit(rebuilt, path, max_epochs=1).batches(), unbroken.batches()[1:])
    (musan / "musan/speech/7.wav").unlink()
    with pytest.raises(DataError, match=r"data\.augment\[0\]\.steps\[1\]\.manifest"):
        fit(module(musan, **options), path, max_epochs=1)


class Shaken:
    def __init__(self, size=0.1):
        self.size = size

    def __call__(self, waveform):
        return waveform.add_(self.size * torch.randn_like(waveform))


def test_your_own_step_gets_the_waveform_before_fbank(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.5] * 4)
    settings = [f"data.root={root}", "data.train=train", "data.tokenizer.model_type=char", "data/normalize=none"]
    own = "{_target_:speech_datamodule.OnWaveform,transform:{_target_:torchaudio.transforms.Vol,gain:0.5}}"
    plain, halved = (
        only_batch(compose_datamodule(*settings, "data.loader.num_workers=0", *more).train_dataloader()).inputs
        for more in ([], [f"+data.augment.quieter={own}"])
    )
    np.testing.assert_allclose(halved, plain - np.log(4), atol=1e-4)


def test_your_own_random_step_resumes_exactly_and_a_change_inside_it_is_named(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.3] * 4)

    def make(workers, size=0.1):
        options = {"batching": {"max_rows": 2}, "loader": {"num_workers": workers}}
        return module(root, augment=[OnWaveform(Shaken(size)), "specaugment"], **options)

    assert_resumes_from_every_step(make, tmp_path, hooks=["on_train_batch_end"])
    with pytest.raises(DataError, match=r"data\.augment\[0\]\.transform\.size"):
        fit(make(0, 0.2), tmp_path / "1-on_train_batch_end.ckpt", max_epochs=2)


def test_a_step_that_lengthens_rows_must_say_so_and_then_respects_the_cap(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.5] * 8)
    options = {"features": "waveform", "batching": {"max_seconds": 2}}
    with pytest.raises(DataError, match=r"given \d+ samples.*stretch"):
        list(module(root, augment=OnWaveform(lambda one: one.repeat(2)), **options).train_dataloader())
    data = module(root, augment=OnWaveform(lambda one: one.repeat(2), stretch=(1, 2)), **options)
    assert all(16000 < batch.inputs.numel() <= 32000 for batch in data.train_dataloader())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OneOf(["noise", "specaugment"]), "SpecAugment inside OneOf"),
        (lambda: OneOf(["speed"]), "keep its length"),
        (lambda: OneOf(["noise", "gain"], weights=[1]), "2 numbers"),
        (lambda: Noise(min_count=3), "max_count is 1"),
        (lambda: OnWaveform(Gain()), "your own callable"),
        (lambda: OnWaveform(lambda one: None), "returned None"),
        (lambda: OnWaveform(lambda one: one / 0), "returned NaN or infinity"),
        (lambda: Noise(manifest="absent"), "manifest in data.augment.*absent"),
        (lambda: BandLimit(low_hz=9000, high_hz=9500), "half of the sample rate"),
    ],
)
def test_a_mistaken_step_is_named(augmented, make, message):
    with pytest.raises(DataError, match=message):
        augmented(make())


@pytest.mark.parametrize(
    ("override", "key"), [("steps.music.min_snr=30", "steps.music.max_snr"), ("weights=[1]", "weights")]
)
def test_an_error_names_the_steps_own_key(override, key):
    with pytest.raises(DataError, match=f"^data.augment.musan.{key} is"):
        compose_datamodule("data/augment=musan", f"data.augment.musan.{override}")


@pytest.mark.parametrize("step", [Noise, Reverb, BandLimit, MuLaw])
def test_a_step_leaves_the_rows_outside_its_probability_unchanged(augmented, step):
    assert (augmented(step(probability=0)) == TONE).all()
    assert 0 < (augmented(step(probability=0.5)) == TONE).all(axis=1).sum() < 8


class Shift:
    def draw(self, generator, shape):
        assert shape == TONE.shape
        return generator.uniform(1, 2)

    def apply(self, values, shift):
        return values.add_(shift)


@pytest.mark.parametrize("step", [Shift(), OnWaveform(Shift())], ids=["on the input", "on the waveform"])
def test_your_own_draw_and_apply_are_keyed_by_the_draw(augmented, step):
    shifts = augmented(step) - TONE
    assert np.ptp(shifts, axis=1).max() < 1e-6 and 1 < shifts.min() < shifts.max() < 2
    assert len(set(shifts[:, 0])) == 8 and np.array_equal(augmented(step) - TONE, shifts)
