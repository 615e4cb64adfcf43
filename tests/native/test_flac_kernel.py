import contextlib
import io

import numpy as np
import pytest
import soundfile

from speech_datamodule.storage.blob import FileBlob
from speech_datamodule.storage.sounds.flac import FlacSound
from speech_datamodule.util.errors import RowError
from tests.support.corpora import noise

pytestmark = pytest.mark.usefixtures("kernels")

TIME = np.arange(20_011)
SIGNALS = {
    "silence": np.zeros(9000),
    "one sample": np.array([-32768]),
    "full-scale noise": np.random.default_rng(0).integers(-32768, 32768, 9000),
    "wasted bits": noise(9000) // 64 * 64,
    "ramp": TIME - 10_000,
    "chord": sum(3000 * np.sin(TIME * step) for step in (0.02, 0.11, 0.3, 0.7, 1.3, 2.2)) + noise(len(TIME)) // 900,
    "clicks": np.where(TIME % 997 == 0, 32767, noise(len(TIME)) // 4000),
}


def encoded(samples, level=1.0, rate=16000):
    file = io.BytesIO()
    options = {} if soundfile.__version__.startswith("0.12.") else {"compression_level": level}
    soundfile.write(file, samples.astype(np.int16), rate, format="FLAC", **options)
    return file.getvalue()


def decoded(path, start=0, stop=None):
    """By the kernel alone, with None for a refusal."""
    with contextlib.suppress(RowError), FileBlob(str(path)) as blob:
        if blob.head.startswith(b"fLaC"):
            return (sound := FlacSound(blob)).decode_in_kernel(start, stop or sound.sample_count)
    return None


@pytest.mark.parametrize(("level", "rate"), [(0.0, 16000), (0.5, 11025), (1.0, 7000)])
@pytest.mark.parametrize("name", SIGNALS)
def test_every_kind_of_frame_decodes_to_what_was_encoded(tmp_path, name, level, rate):
    (tmp_path / "a.flac").write_bytes(encoded(SIGNALS[name], level, rate))
    np.testing.assert_array_equal(decoded(tmp_path / "a.flac"), SIGNALS[name].astype(np.int16))


def test_real_speech_equals_libsndfile(reference):
    files = sorted((reference / "prompts/audio").glob("*/*.flac"))
    assert len(files) > 500
    for file in files:
        np.testing.assert_array_equal(decoded(file), soundfile.read(file, dtype="int16")[0])


def test_damage_is_refused_and_never_misread(tmp_path):
    rng, samples, refused = np.random.default_rng(0), SIGNALS["chord"].astype(np.int16), 0
    whole = np.frombuffer(encoded(samples), np.uint8)
    for trial in range(1500):
        damaged = whole[: rng.integers(42, len(whole))].copy() if trial % 3 == 0 else whole.copy()
        start = rng.integers(42, min(len(damaged), 300 if trial % 2 else len(damaged)) + 1)
        damaged[start : start + rng.integers(1, 40)] = rng.choice([0, 255, rng.integers(256)])
        (tmp_path / "a.flac").write_bytes(damaged.tobytes())
        result = decoded(tmp_path / "a.flac")
        refused += result is None
        assert result is None or np.array_equal(result, samples)
    assert refused > 1300


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_any_span_is_found_however_uneven_the_bit_rate(tmp_path, level):
    samples = np.concatenate([np.zeros(3_000_000), noise(400_000), np.zeros(2_000_000), SIGNALS["chord"]])
    (tmp_path / "a.flac").write_bytes(encoded(samples, level))
    rng, edges = np.random.default_rng(0), [0, 1, 1151, 1152, 4095, 4096, 2_999_999, 3_400_000, len(samples) - 1]
    with FileBlob(str(tmp_path / "a.flac")) as blob:
        for start in [*edges, *rng.integers(len(samples), size=300).tolist()]:
            stop = min(len(samples), start + int(rng.choice([1, 4096, 16000, 100_000])))
            np.testing.assert_array_equal(
                FlacSound(blob).decode_in_kernel(start, stop), samples[start:stop].astype(np.int16)
            )
