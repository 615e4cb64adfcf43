"""Damaged Opus and MP3 through each of their decoders, which must refuse alike or agree."""

import functools
import io
from unittest import mock

import numpy as np
import pytest
import soundfile

from speech_datamodule.storage.blob import MemoryBlob
from speech_datamodule.storage.clips import SoundClip
from speech_datamodule.storage.sounds import mpg123, opus
from speech_datamodule.storage.sounds.ogg_pages import pages, written
from speech_datamodule.storage.sounds.opening import open_sound
from speech_datamodule.storage.sounds.seek_index import SeekIndexes
from speech_datamodule.util.errors import RowError
from tests.native.test_kernel_mutations import TRIALS, one_of, run_trials, without_kernels
from tests.support.encoding import voice

pytestmark = pytest.mark.timeout(240 + TRIALS // 5)


@functools.cache
def encoded(kind, subtype, rate, channels):
    samples = np.stack([voice(1.2 * rate / 16000, seed) for seed in range(channels)], 1)
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def outcome(content, rate=None, start=None):
    """The samples, or the refusal."""
    try:
        sound = open_sound(MemoryBlob(content), SeekIndexes(None))
        sound.channels = 0
        clip = SoundClip(sound, 2, start, rate or sound.sample_rate)
        clip.accept_length()
        samples = clip.whole()
    except RowError as error:
        return str(error)
    assert len(samples) == clip.whole_length
    return samples


def changed(rng, content, most=None):
    """Has other values in a few of its first `most` bytes."""
    values = np.frombuffer(content, np.uint8).copy()
    places = rng.integers(min(most or len(values), len(values)), size=one_of(rng, 1, 1, 5, 50))
    values[places] = rng.integers(256, size=len(places))
    return values.tobytes()


def with_damaged_page(rng, page):
    kind = rng.integers(5)
    if kind == 0:
        return page._replace(body=changed(rng, page.body, one_of(rng, 2, None)))
    if kind == 1:
        return page._replace(granule=int(rng.integers(-2, one_of(rng, 10, 100_000, 2**62))))
    if kind == 2:
        return page._replace(flags=page.flags ^ 1)
    lacing = rng.choice([0, 1, 2, 40, 254, 255], rng.integers(30)).astype(np.uint8).tobytes()
    if kind == 3:
        lacing = changed(rng, page.lacing)
    return page._replace(lacing=lacing, body=page.body[: sum(lacing)].ljust(sum(lacing), b"\xff"))


def opus_trial(rng):
    """The checksums are right, so the damage reaches the packets."""
    stream = list(pages(encoded("OGG", "OPUS", one_of(rng, 16000, 48000), one_of(rng, 1, 2))))
    place = rng.integers(len(stream))
    stream[place] = with_damaged_page(rng, stream[place])
    arguments = written(stream), one_of(rng, None, 8000, 16000), one_of(rng, None, rng.uniform(0, 1.2))
    ours = outcome(*arguments)
    with without_kernels():
        np.testing.assert_array_equal(ours, outcome(*arguments))
    return "refused" if isinstance(ours, str) else "decoded"


@pytest.mark.usefixtures("kernels")
def test_damaged_opus_packets():
    if not opus.library():
        pytest.skip("There is no libopus.")
    outcomes = run_trials(opus_trial)
    assert outcomes["refused"] > 0.2 and outcomes["decoded"] > 0.2


def mp3_trial(rng):
    content = changed(rng, encoded("MP3", "MPEG_LAYER_III", one_of(rng, 8000, 16000, 44100), one_of(rng, 1, 2)))
    start = one_of(rng, None, rng.uniform(0, 1.2))
    ours = outcome(content, start=start)
    with mock.patch.object(mpg123, "library", lambda: None):
        theirs = outcome(content, start=start)
    if isinstance(ours, str) or isinstance(theirs, str):
        assert str(ours) == str(theirs)
        return "refused"
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * max(1, abs(theirs).max()))
    return "decoded"


def test_damaged_mp3_frames():
    if not mpg123.library():
        pytest.skip("There is no libmpg123.")
    outcomes = run_trials(mp3_trial)
    assert outcomes["refused"] > 0.05 and outcomes["decoded"] > 0.2
