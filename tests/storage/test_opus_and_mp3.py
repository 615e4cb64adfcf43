"""Opus that is decoded straight to a lower rate, and the ways in which MP3 reaches its decoder."""

import errno
import json
import os
from unittest import mock

import numpy as np
import pytest
import soundfile
import soxr

from speech_datamodule.storage import clips
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.sounds import decoded, mpg123, opus, seek_index
from speech_datamodule.storage.sounds.ogg_pages import pages, written
from tests.storage.test_damaged_audio import assert_refused
from tests.support.corpora import module, only_batch
from tests.support.encoding import by_libsndfile, encode, needs_ffmpeg, read, voice

needs_libopus = pytest.mark.skipif(not opus.library(), reason="There is no libopus.")
CELT = "-ar 48000 -b:a 96k -application lowdelay"
HYBRID = "-ar 48000 -b:a 20k"


def at_rate(path, rate, start=None, seconds=100, part=None):
    def samples(sound):
        clip = clips.SoundClip(sound, seconds, start, rate)
        clip.accept_length()
        return clip.part(*part) if part else clip.whole()

    return Locator([path.parent], cache_folder=path.parent / "cache").read(path.name, samples)


def decibels(values, reference):
    return 20 * np.log10(np.linalg.norm(values) / np.linalg.norm(reference))


@needs_ffmpeg
@needs_libopus
@pytest.mark.parametrize("options", [CELT, HYBRID])
def test_opus_at_a_lower_rate_is_in_step_with_the_original_and_about_as_close_as_resampled(tmp_path, options):
    samples = voice(2.0123) // 2
    path = encode(tmp_path / "a.opus", samples, options)
    for rate in (8000, 12000, 16000, 24000):
        original = soxr.resample(samples / 32768, 16000, rate)
        resampled = soxr.resample(by_libsndfile(path), 48000, rate)
        with mock.patch.object(soxr, "resample", side_effect=AssertionError):
            found = at_rate(path, rate)
        assert decibels(found - original, original) < max(decibels(resampled - original, original) + 1, -20)
        # SILK's own resampler is early by 40 microseconds, which is one sample at 24 kHz.
        shift = min(range(-3, 4), key=lambda shift: np.linalg.norm(np.roll(found, shift) - original))
        assert abs(shift) / rate < 50e-6


@needs_libopus
@pytest.mark.parametrize("rate", [8000, 16000, 24000])
def test_a_tone_above_the_lower_rates_band_is_not_folded_into_it(tmp_path, rate):
    tone = 0.3 * np.sin(1.25 * np.pi * rate * np.arange(48000) / 48000) * np.hanning(48000)
    soundfile.write(path := tmp_path / "a.ogg", tone, 48000, "OPUS")
    assert decibels(read(path), tone) > -3
    assert decibels(at_rate(path, rate), tone[:: 48000 // rate]) < -40


@needs_libopus
@pytest.mark.parametrize("delay", [312, 355, 359])
def test_every_length_is_the_one_that_resampling_gives(tmp_path, delay):
    """The last ones end with the last packet, where rounding may ask for one more sample than there is."""
    soundfile.write(path := tmp_path / "a.ogg", voice(0.3), 48000, "OPUS")
    head, tags, audio = pages(path.read_bytes())
    head = head._replace(body=head.body[:10] + delay.to_bytes(2, "little") + head.body[12:])
    end = int(opus.Packets.of([audio]).ticks[-1])
    for granule in range(end - 6, end + 1):
        path.write_bytes(written([head, tags, audio._replace(granule=granule)]))
        for rate in (8000, 12000, 16000, 24000):
            for first in (0, 1, 1003, granule - delay - 4):
                expected = soxr.resample(np.zeros(granule - delay - first), 48000, rate)
                assert len(at_rate(path, rate, first / 48000)) == len(expected)


@needs_ffmpeg
@needs_libopus
@pytest.mark.parametrize("options", [CELT + " -ac 2", HYBRID])
def test_spans_and_crops_at_a_lower_rate_are_slices_of_the_whole(tmp_path, monkeypatch, either_arithmetic, options):
    monkeypatch.setattr(seek_index, "LONG_SECONDS", 2)
    path = encode(tmp_path / "a.opus", voice(7), f"{options} -compression_level 3")
    whole = at_rate(path, 16000)
    assert len(whole) == 7 * 16000 and list(tmp_path.glob("cache/seek/*/*"))
    for first in (0, 1, 30_001, 90_017, 111_000):
        expected = whole[first:][:8000]
        for offset in (-1, 0, 1) if first else (0,):
            span = at_rate(path, 16000, (3 * first + offset) / 48000, 0.5)
            np.testing.assert_allclose(span, expected, rtol=0, atol=1e-4)
        np.testing.assert_allclose(at_rate(path, 16000, part=(first, 8000)), expected, rtol=0, atol=1e-4)
        crop = at_rate(path, 16000, first / 16000, 0.5, part=(700, 9000))
        np.testing.assert_allclose(crop, expected[700:], rtol=0, atol=1e-4)


@needs_libopus
def test_opus_that_starts_inside_a_packet_is_refused(tmp_path):
    soundfile.write(path := tmp_path / "a.ogg", voice(3), 16000, "OPUS")
    head, tags, first, *rest = pages(path.read_bytes())
    assert_refused(tmp_path, written([head, tags, first._replace(flags=1), *rest]), "middle of an Opus packet")


@pytest.mark.parametrize("way", ["libmpg123", "descriptor", "file object"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44100, 2)])
def test_mp3_is_the_same_however_it_is_decoded(tmp_path, monkeypatch, capfd, way, rate, channels):
    samples = np.stack([voice(2 * rate / 16000, seed) for seed in range(channels)], 1)
    soundfile.write(path := tmp_path / "a.mp3", samples, rate)
    expected = soundfile.read(path, dtype="float32", always_2d=True)[0]
    if way != "libmpg123":
        monkeypatch.setattr(mpg123, "library", lambda: None)
    elif mpg123.library():
        monkeypatch.setattr(decoded, "_Decoder", mock.Mock(side_effect=AssertionError))
    else:
        pytest.skip("There is no libmpg123.")
    if way == "file object":
        monkeypatch.setattr(os, "memfd_create", mock.Mock(side_effect=OSError(errno.ENOSYS, "")), raising=False)
    descriptors = len(os.listdir("/dev/fd"))
    for start in (0, rate, 2 * rate - 10):
        found = read(path, start, channels=list(range(channels)))
        np.testing.assert_allclose(found, expected[start:], rtol=0, atol=1e-5)
    assert len(os.listdir("/dev/fd")) <= descriptors and capfd.readouterr() == ("", "")


@pytest.mark.timeout(60)
def test_workers_that_are_forked_after_decoding_give_the_same_samples(tmp_path):
    rows = []
    for name, subtype in (("a.ogg", "OPUS"), ("b.mp3", None)):
        soundfile.write(tmp_path / name, voice(3), 48000, subtype)
        rows.append(json.dumps({"audio": name}))
    (tmp_path / "m.jsonl").write_text("\n".join(rows))
    options = {"train": None, "predict": "m.jsonl", "features": "waveform"}
    alone, forked = (
        only_batch(module(tmp_path, loader={"num_workers": count}, **options).predict_dataloader()) for count in (0, 2)
    )
    assert alone.input_lengths.tolist() == [16000, 16000]
    np.testing.assert_array_equal(alone.inputs, forked.inputs)
