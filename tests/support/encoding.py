"""Sound files of every kind, as real encoders write them, and what FFmpeg's own program decodes from them."""

import shutil
import subprocess

import numpy as np
import pytest
import soundfile

from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.sources import as_float

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="The ffmpeg program writes the files.")


def voice(seconds, seed=0):
    """At 16 kHz: a gliding buzz in syllables, with hiss and pauses, so that codecs vary their bit rate and mode."""
    rng, times = np.random.default_rng(seed), np.arange(round(16000 * seconds)) / 16000
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(3 * times + seed)) / 16000
    buzz = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12))
    loudness = np.maximum(np.sin(9 * times), 0) * (np.sin(1.3 * times) > -0.8)
    hiss = rng.standard_normal(len(times)) * (0.002 + 0.2 * (np.sin(5 * times) > 0.8))
    return (5000 * (buzz * loudness + hiss)).astype(np.int16)


def ffmpeg(*arguments, given=None):
    return subprocess.run(["ffmpeg", "-v", "error", *arguments], input=given, capture_output=True, check=True).stdout


def encode(path, samples, options=""):
    """`options` are ffmpeg's. With `-f`, the file is written through a pipe, so its header cannot be filled in."""
    source = ["-f", "s16le", "-ar", "16000", "-ac", str(samples[0].size), "-i", "-", *options.split()]
    if "-f " in options:
        path.write_bytes(ffmpeg(*source, "-", given=samples.tobytes()))
    else:
        ffmpeg(*source, "-y", path, given=samples.tobytes())
    return path


def by_ffmpeg(path, rate):
    """The first channel."""
    decoder = ["-c:a", "libopus"] * (path.suffix == ".opus")
    return np.frombuffer(
        ffmpeg(*decoder, "-i", path, "-af", "pan=mono|c0=c0", "-ar", str(rate), "-f", "f32le", "-"), np.float32
    )


def by_libsndfile(path):
    return soundfile.read(path, dtype="float32", always_2d=True)[0][:, 0]


def read(path, start=0, stop=None, channels=0):
    def samples(sound):
        sound.channels = channels
        return as_float(sound.read(start, sound.sample_count if stop is None else stop))

    return Locator([path.parent], cache_folder=path.parent / "cache").read(path.name, samples)


def header(path):
    """The rate and the length that planning goes by."""
    return Locator([path.parent]).read(path.name, lambda sound: (sound.sample_rate, sound.stated_count()))


def sphere(samples, content, coding):
    fields = {"channel_count -i": samples[0].size, "sample_count -i": len(samples), "sample_rate -i": 16000}
    fields |= {"sample_n_bytes -i": 2, "sample_byte_format -s2": "01", f"sample_coding -s{len(coding)}": coding}
    lines = ["NIST_1A", "   1024", *(f"{name} {value}" for name, value in fields.items()), "end_head\n"]
    return "\n".join(lines).encode().ljust(1024) + content


def shorten(samples, kind=5, block=256):
    """Shorten version 2, with each sample predicted by the one before it. Kind 5 is 16-bit PCM, and 8 is mu-law."""
    bits = []

    def rice(value, low_bits):
        bits.append("0" * (value >> low_bits) + format(1 << low_bits | value % (1 << low_bits), "b"))

    def number(value):
        rice(value.bit_length(), 2)
        rice(value, value.bit_length())

    samples = samples.reshape(len(samples), -1).astype(int)
    for value in (kind, samples.shape[1], block, 0, 0, 0):
        number(value)
    steps = np.diff(samples, axis=0, prepend=0)
    for start in range(0, len(steps), block):
        if len(steps) - start < block:
            rice(5, 2)
            number(len(steps) - start)
        for channel in steps[start : start + block].T:
            rice(1, 2)
            rice(energy := int(abs(channel).mean()).bit_length(), 3)
            for step in channel.tolist():
                rice(2 * step if step >= 0 else -2 * step - 1, energy + 1)
    rice(4, 2)
    text = "".join(bits)
    text += "0" * (-len(text) % 32)
    return b"ajkg\x02" + int("1" + text, 2).to_bytes(len(text) // 8 + 1, "big")[1:]
