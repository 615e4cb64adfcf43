"""A file that has lost some of its audio, or whose header leaves some out, is refused."""

import io
import json
import subprocess

import numpy as np
import pytest
import soundfile

from speech_datamodule import DataError, Source
from speech_datamodule.storage.sounds.flac import StreamInfo
from speech_datamodule.util.errors import RowError
from tests.support.corpora import module, only_batch
from tests.support.encoding import encode, needs_ffmpeg, read, shorten, sphere, voice
from tests.support.tools import check

BY_LIBSNDFILE = ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "OGG", "MP3"]


def written(kind, samples=None, subtype=None, **options):
    soundfile.write(
        file := io.BytesIO(), voice(6) if samples is None else samples, 16000, subtype, format=kind, **options
    )
    return file.getvalue()


def assert_refused(tmp_path, content, message="", **span):
    (path := tmp_path / "bad").write_bytes(content)
    with pytest.raises(RowError, match=f"^bad: .*{message}"):
        read(path, **span)


@pytest.mark.parametrize("kind", BY_LIBSNDFILE)
@pytest.mark.parametrize("share", [0.31, 0.9])
def test_a_file_that_is_cut_short(tmp_path, either_arithmetic, kind, share):
    content = written(kind, endian="BIG" if (kind, share) == ("WAV", 0.9) else None)
    assert_refused(tmp_path, content[: int(share * len(content))], "cut short")


@needs_ffmpeg
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        *[(suffix, "") for suffix in ("opus", "m4a", "aac", "webm", "wma")],
        ("m4a", "-movflags faststart"),
        ("m4a", "-movflags empty_moov -frag_duration 1000000"),
        ("flac", "-f flac"),
    ],
)
def test_a_compressed_file_that_is_cut_short(tmp_path, suffix, options):
    content = encode(tmp_path / f"a.{suffix}", voice(6), options).read_bytes()
    assert_refused(tmp_path, content[: len(content) * 2 // 3], "cut short")


@needs_ffmpeg
@pytest.mark.parametrize(
    ("suffix", "options"),
    [("mp3", ""), ("mp3", "-f mp3"), ("opus", ""), ("ogg", ""), ("flac", "-ac 2"), ("webm", "-cluster_time_limit 900")],
)
def test_a_file_with_a_stretch_of_zeros(tmp_path, suffix, options):
    content = encode(tmp_path / f"a.{suffix}", voice(6), options).read_bytes()
    middle = len(content) * 3 // 5
    assert_refused(tmp_path, content[:middle] + bytes(2000) + content[middle + 2000 :], "damaged")


@needs_ffmpeg
@pytest.mark.parametrize(
    ("suffix", "options"),
    [("webm", "-b:a 24k"), ("webm", "-c:a libvorbis"), ("wma", "-b:a 48k"), ("wma", "-ar 44100 -b:a 160k")],
)
def test_damage_anywhere_in_webm_or_wma_never_loses_audio_silently(tmp_path, suffix, options):
    content = (path := encode(tmp_path / f"a.{suffix}", voice(8), options)).read_bytes()
    count, refused = len(read(path)), 0
    for at in range(len(content) // 5, len(content) * 9 // 10, len(content) // 30):
        path.write_bytes(content[:at] + bytes(1500) + content[at + 1500 :])
        try:
            assert len(read(path)) == count, at
        except RowError:
            refused += 1
    assert refused > 10


@needs_ffmpeg
@pytest.mark.parametrize(
    "options", ["-output_ts_offset 5", "-f lavfi -i color=size=16x16:rate=2:duration=5 -map 0 -map 1"]
)
@pytest.mark.parametrize("suffix", ["mkv", "asf"])
def test_a_late_start_or_a_longer_video_is_no_damage(tmp_path, suffix, options):
    soundfile.write(tmp_path / "a.wav", voice(2), 16000)
    command = ["ffmpeg", "-v", "error", "-i", "a.wav", *options.split(), "-b:a", "32k", f"a.{suffix}"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    assert len(read(tmp_path / f"a.{suffix}")) == pytest.approx(32000, abs=1024)


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_an_ogg_page_that_is_lost_or_repeated(tmp_path, subtype):
    pages = [b"OggS" + page for page in written("OGG", voice(12), subtype).split(b"OggS")[1:]]
    for changed in (pages[:2] + pages[3:], pages[:3] + pages[4:], pages[:4] + pages[3:]):
        assert_refused(tmp_path, b"".join(changed), "missing or repeated")


@pytest.mark.parametrize(("channels", "subtype"), [(1, "PCM_16"), (2, "PCM_16"), (1, "PCM_24")])
@pytest.mark.parametrize("has_length", [True, False])
def test_a_flac_frame_that_is_lost_or_repeated(tmp_path, either_arithmetic, channels, subtype, has_length):
    content = bytearray(written("FLAC", np.stack([voice(6, n) for n in range(channels)], 1), subtype))
    content[22:26] = content[22:26] if has_length else bytes(4)
    info = StreamInfo.of(content)
    places = [frame.byte for frame in info.frames(bytes(content))]
    assert len(places) == -(-96000 // info.block)
    for low, high in (places[:2], places[5:7], places[-2:]):
        assert_refused(tmp_path, content[:low] + content[high:], "damaged")
        assert_refused(tmp_path, content[:high] + content[low:], "damaged")
    assert_refused(tmp_path, content[: places[5]] + content[places[6] :], "damaged", start=18_000, stop=30_000)


@pytest.mark.parametrize("kind", ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC"])
def test_a_header_that_states_only_the_start(tmp_path, either_arithmetic, kind):
    """As a recorder leaves it when it is interrupted, and as files that were joined are."""
    short, whole = written(kind, voice(6)[:8192]), written(kind)
    assert_refused(tmp_path, short + whole, "joined")
    header = 42 if kind == "FLAC" else len(short) - 2 * 8192
    if kind == "NIST":
        (tmp_path / "a").write_bytes(short[:header] + whole[header:])
        np.testing.assert_array_equal(read(tmp_path / "a") * 32768, voice(6))
    else:
        assert_refused(tmp_path, short[:header] + whole[header:], "more")


@needs_ffmpeg
@pytest.mark.parametrize("suffix", ["m4a", "webm", "wma"])
def test_containers_that_were_joined(tmp_path, suffix):
    assert_refused(tmp_path, 2 * encode(tmp_path / f"a.{suffix}", voice(1)).read_bytes(), "joined")


@pytest.mark.parametrize("kind", ["MP3", "OGG"])
def test_files_of_two_rates_that_were_joined(tmp_path, kind):
    soundfile.write(other := io.BytesIO(), voice(2), 8000, format=kind)
    assert_refused(tmp_path, written(kind) + other.getvalue(), "joined")


def test_an_mp3_whose_header_states_too_few_frames_is_read_to_its_end(tmp_path):
    content = bytearray(written("MP3"))
    at = content.index(b"Xing") + 8
    content[at : at + 4] = (20).to_bytes(4, "big")
    (tmp_path / "a").write_bytes(content)
    assert 96000 <= len(read(tmp_path / "a")) < 96000 + 1152


@pytest.mark.parametrize("kind", BY_LIBSNDFILE)
@pytest.mark.parametrize("after", [b"TAG" + bytes(125), bytes(9000), b"ID3\3\0\0\0\0\x46\x28" + b"x" * 9000], ids=len)
def test_tags_and_padding_after_the_audio_are_no_fault(tmp_path, kind, after):
    (tmp_path / "a").write_bytes(written(kind) + after)
    assert len(read(tmp_path / "a")) == 96000


def test_a_large_chunk_after_a_wavs_samples_is_no_fault(tmp_path):
    (tmp_path / "a").write_bytes(written("WAV") + b"LIST" + (9000).to_bytes(4, "little") + b"x" * 9000)
    np.testing.assert_array_equal(read(tmp_path / "a") * 32768, voice(6))


def test_sphere_that_ffmpeg_cannot_decode_names_sph2pipe(tmp_path):
    samples = voice(1)
    assert_refused(tmp_path, sphere(samples, shorten(samples >> 8, kind=8), "ulaw,embedded-shorten-v2.00"), "sph2pipe")
    for content in (shorten(samples, kind=8), shorten(samples)[:9000]):
        assert_refused(tmp_path, sphere(samples, content, "pcm,embedded-shorten-v2.00"), "sph2pipe")


@needs_ffmpeg
def test_two_audio_tracks_are_refused(tmp_path):
    assert_refused(tmp_path, encode(tmp_path / "a.mp4", voice(1), "-map 0 -map 0").read_bytes(), "2 audio tracks")


@needs_ffmpeg
@pytest.mark.parametrize("suffix", ["mp3", "opus", "ogg", "flac", "m4a", "webm", "wma", "aac", "aiff", "caf", "w64"])
def test_any_damage_gives_audio_or_a_row_error(tmp_path, suffix):
    rng, content, refused = np.random.default_rng(0), encode(tmp_path / f"a.{suffix}", voice(1)).read_bytes(), 0
    for _ in range(120):
        at, changed = int(rng.integers(rng.choice([64, 700, len(content)]))), bytearray(content)
        changed[at : at + rng.choice([1, 4, 50, len(content)])] = rng.bytes(rng.choice([0, 1, 4]))
        (tmp_path / "b").write_bytes(changed)
        try:
            assert np.isfinite(read(tmp_path / "b")).all()
        except RowError:
            refused += 1
    assert refused > 30


def test_channels_that_cancel_are_refused_until_one_is_chosen(tmp_path):
    samples = voice(1)
    soundfile.write(tmp_path / "a.wav", np.stack([samples, -samples + voice(1, 1) // 50], 1), 16000)
    soundfile.write(tmp_path / "b.wav", np.stack([samples, voice(1, 1)], 1), 16000)
    (tmp_path / "m.jsonl").write_text("\n".join(json.dumps({"audio": f"{name}.wav", "text": "a b"}) for name in "ab"))
    with pytest.raises(DataError, match=r"a\.wav: its channels are in opposite phase.*constants=\{channel: 0\}"):
        list(module(tmp_path, train="m.jsonl").train_dataloader())
    assert check(module(tmp_path, train="m.jsonl"), tmp_path / "report")[1] == 1
    data = module(tmp_path, train=Source("m.jsonl", constants={"channel": 0}), features="waveform")
    np.testing.assert_array_equal(only_batch(data.train_dataloader()).inputs * 32768, [samples, samples])
