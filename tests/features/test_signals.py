"""The signal processing of waveform augmentation, against sums in float64 and sines that are known at any time."""

import numpy as np
import pytest
import soxr

from speech_datamodule import native
from speech_datamodule.features import signals
from speech_datamodule.features.resampling import at_speed

# Small fractions, the last with a long period, and then those that are interpolated.
FACTORS = [0.5, 0.9, 1.1, 2, 1.04, 0.953, 0.5000001, 1 + 1e-9, 2**0.5, 1.9999]
both_ways = pytest.mark.usefixtures("either_arithmetic")


def random_signal(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def relative_error(found, expected):
    assert found.dtype == np.float32 and found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def tone_at_speed(frequency, factor, count=3000):
    """Returns the complex tone's result and its exact value, without the ends. The Nyquist frequency is 1."""
    tone = np.exp(1j * np.pi * frequency * np.arange(count))
    found = at_speed(tone.real, factor, 16000) + 1j * at_speed(tone.imag, factor, 16000)
    exact = np.exp(1j * np.pi * frequency * factor * np.arange(len(found)))
    return found[200:-200], exact[200:-200]


@both_ways
@pytest.mark.parametrize("factor", FACTORS)
def test_speed_has_a_flat_passband_and_no_delay_and_aliases_under_90_db(factor):
    edge = min(1, 1 / factor)
    for share in [*np.linspace(0, 0.9, 7), *np.linspace(0.905, 1, 39)]:
        found, exact = tone_at_speed(share * edge, factor)
        gain = np.mean(found / exact)
        assert np.abs(found - gain * exact).max() < 10 ** (-90 / 20) and abs(gain.imag) < 1e-5
        if share <= 0.92:
            assert abs(20 * np.log10(gain.real)) < (0.001 if share <= 0.9 else 0.1)
    for frequency in [*np.linspace(edge, min(1, 1.03 * edge), 16), *np.linspace(edge, 1, 8)]:
        assert np.abs(tone_at_speed(frequency, factor)[0]).max() < 10 ** (-90 / 20)


@pytest.mark.long
@both_ways
@pytest.mark.parametrize("factor", [1.1, 0.9371234567])
def test_speed_does_not_drift_in_minutes(factor):
    found, exact = tone_at_speed(0.8, factor, 2_000_000)
    assert np.abs(found - exact).max() < 1e-4


@both_ways
@pytest.mark.parametrize("factor", FACTORS)
@pytest.mark.parametrize("count", [1, 2, 17, 131, 2999])
def test_speed_takes_the_signal_to_be_silent_beyond_its_ends(factor, count):
    signal = random_signal(count)
    found = at_speed(signal, factor, 16000)
    followed = at_speed(np.append(signal, np.zeros(5000)), factor, 16000)
    np.testing.assert_allclose(found, followed[: len(found)], atol=2e-6)


@pytest.mark.long
def test_speed_fills_every_size_of_period_and_block(kernels, monkeypatch):
    """Under the sanitizers, this finds a read or a write past the end of an array."""
    random = np.random.default_rng(0)
    factors = [top / bottom for bottom in range(1, 27) for top in range(-(-bottom // 2), 2 * bottom + 1)]
    factors += random.uniform(0.5, 2, 60).tolist()
    cases = [(random_signal(int(2 ** random.uniform(0, 17))), factor) for factor in set(factors)]
    found = [at_speed(signal, factor, 16000) for signal, factor in cases]
    monkeypatch.setattr(native, "kernels", lambda: None)
    for (signal, factor), samples in zip(cases, found, strict=True):
        np.testing.assert_allclose(samples, at_speed(signal, factor, 16000), atol=1e-5)


@both_ways
@pytest.mark.parametrize("factor", FACTORS)
def test_a_click_in_the_first_sample_becomes_a_sinc(factor):
    band = 0.957 / max(factor, 1)
    found = at_speed(np.eye(1, 100)[0], factor, 16000)[:9]
    np.testing.assert_allclose(found, band * np.sinc(band * factor * np.arange(9)), atol=3e-3)


@both_ways
@pytest.mark.parametrize("factor", [*FACTORS, 0.8, 1.12, 0.56, 1.36])
def test_speed_gives_as_many_samples_as_a_change_of_rate(factor):
    for rate in (16000, 22050):
        for count in (0, 1, 2, 3, 7, 14, 17, 42, 51, 98, 1001):
            silence = np.zeros(count, np.float32)
            found = at_speed(silence, factor, rate)
            assert len(found) == len(soxr.resample(silence, rate * factor, rate)) and not found.any()


@both_ways
@pytest.mark.parametrize("count", [1, 700, 4096, 4097, 21_000])
@pytest.mark.parametrize("length", [1, 90, 4096, 4097, 13_000])
def test_convolution_equals_the_plain_sum(count, length):
    signal, response = random_signal(count), random_signal(length, 1)
    whole = np.convolve(signal.astype(float), response.astype(float))
    for delay in (0, length // 3, length - 1):
        error = signals.convolved(signal, response, delay) - whole[delay : delay + count]
        assert np.linalg.norm(error) < 5e-7 * np.linalg.norm(whole)


@both_ways
@pytest.mark.parametrize(("count", "length"), [(2_500_000, 3), (300_000, 160_000), (5000, 400_000)])
def test_a_long_convolution_has_no_seams(count, length):
    signal, response = random_signal(count), np.zeros(length, np.float32)
    delay = length // 2
    whole = np.zeros(count + length)
    for place, echo in ((0, 0.5), (delay, 1), (length - 1, -0.25)):
        response[place] = echo
        whole[place : place + count] += echo * signal.astype(float)
    np.testing.assert_allclose(signals.convolved(signal, response, delay), whole[delay : delay + count], atol=5e-6)


@both_ways
@pytest.mark.parametrize("count", [0, 1, 5000])
def test_silence_stays_silent(count):
    silence, sound = np.zeros(count, np.float32), random_signal(count)
    assert np.array_equal(signals.reverberated(silence, random_signal(900)), silence)
    assert np.array_equal(signals.reverberated(sound, np.zeros(900, np.float32)), silence)
    assert np.array_equal(signals.with_noise(silence, sound, 0), silence)
    assert np.array_equal(signals.with_noise(sound, silence, 1), sound)


@pytest.mark.parametrize(("length", "delay"), [(0, 0), (5, 5), (5, -1)])
def test_a_delay_outside_the_response_is_refused(length, delay):
    with pytest.raises(ValueError, match="cannot have a delay"):
        signals.convolved(random_signal(9), random_signal(length), delay)


@both_ways
@pytest.mark.parametrize("count", [1, 7, 511, 512, 1031, 2_000_003])
def test_levels_equal_those_in_float64(count):
    whole = np.random.default_rng(0).integers(-32768, 32768, count, np.int16)
    signal, noise = signals.as_signal(whole), random_signal(count // 2 + 1)
    assert np.array_equal(signal, whole / 32768) and np.array_equal(signals.as_signal(whole[::-2]), signal[::-2])
    assert signals.energy(signal) == pytest.approx(np.square(whole / 32768).sum(), rel=1e-6)
    looped = noise[np.arange(count) % len(noise)].astype(float)
    expected = signal + looped * 3 * count**0.5 / np.linalg.norm(looped)
    assert relative_error(signals.with_noise(signal, noise, 9 * count), expected) < 1e-6


@both_ways
def test_noises_and_responses_may_be_int16_and_no_argument_is_changed():
    signal, whole = random_signal(900), (random_signal(900, 1) * 3000).astype(np.int16)
    # Its peak is the one value whose absolute value int16 cannot hold.
    whole[40] = -32768
    floats = whole / np.float32(32768)
    assert np.array_equal(signals.with_noise(signal, whole, 2), signals.with_noise(signal, floats, 2))
    assert np.array_equal(signals.reverberated(signal, whole), signals.reverberated(signal, floats))
    assert np.array_equal(signal, random_signal(900)) and np.array_equal(floats * 32768, whole)


@both_ways
@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox])
def test_white_noise_and_what_is_drawn_after_it_are_numpys(kind):
    ours, theirs = np.random.Generator(kind(5)), np.random.Generator(kind(5))
    for count in (0, 1, 2, 3, 1001, 2_000_000):
        assert np.array_equal(signals.white_noise(ours, count), theirs.standard_normal(count, np.float32))
        assert (ours.integers(9), ours.random()) == (theirs.integers(9), theirs.random())


@both_ways
def test_a_made_up_response_decays_by_60_db():
    expected = random_signal(8000, 3) * np.geomspace(1, 1e-3, 8000)
    expected[0] = np.linalg.norm(expected)
    np.testing.assert_allclose(signals.decaying_response(np.random.default_rng(3), 8000), expected, rtol=3e-6)


def everything(signal, response):
    results = [at_speed(signal, factor, 16000) for factor in (0.9, 1.1, 0.953)]
    return [*results, signals.reverberated(signal, response), signals.with_noise(signal, signal, 3)]


def moved(values, offset):
    copy = np.frombuffer(bytearray(offset + values.nbytes), values.dtype, offset=offset)
    copy[:] = values
    return copy


@both_ways
@pytest.mark.parametrize("count", [300, 30_011])
def test_no_bit_depends_on_where_the_arrays_lie(count):
    signal, response = random_signal(count), random_signal(5000, 1)
    expected = everything(signal, response)
    for offset in (1, *range(4, 64, 4)):
        found = everything(moved(signal, offset), moved(response, offset))
        assert all(map(np.array_equal, found, expected))


def test_the_fallbacks_give_what_the_kernels_do(kernels, monkeypatch):
    signal, response = random_signal(30_011), random_signal(5000, 1)
    expected = everything(signal, response)
    monkeypatch.setattr(native, "kernels", lambda: None)
    assert max(map(relative_error, everything(signal, response), expected)) < 1e-6
