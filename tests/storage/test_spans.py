"""In every codec, a file gives all of its audio, a span equals that slice of it, and no decoder prints anything."""

import json
import sys
import tarfile

import numpy as np
import pytest
import soundfile

from speech_datamodule.storage.blob import FileBlob
from speech_datamodule.storage.sounds import ffmpeg, opus, seek_index
from speech_datamodule.storage.sounds import sphere as shorten
from speech_datamodule.util.errors import SettingsError
from tests.support import encoding
from tests.support.corpora import module, only_batch
from tests.support.encoding import by_ffmpeg, by_libsndfile, encode, header, needs_ffmpeg, read, sphere, voice
from tests.support.servers import serving

pytestmark = needs_ffmpeg
# The suffix, and ffmpeg's options. With `-f`, the header is left as a pipe leaves it.
KINDS = [
    ("mp3", "-b:a 8k"),
    ("mp3", "-b:a 8k -ar 24000 -ac 2"),
    ("mp3", "-q:a 9 -ar 8000"),
    ("mp3", "-q:a 5 -ar 44100 -ac 2"),
    ("mp3", "-b:a 32k -ar 48000 -write_id3v1 1 -metadata title=a"),
    ("mp3", "-q:a 3 -f mp3"),
    ("mp3", "-q:a 6 -ar 48000 -write_xing 0"),
    ("mp2", "-ar 32000"),
    ("wav", "-c:a libmp3lame -q:a 4"),
    ("opus", "-b:a 6k -application voip"),
    ("opus", "-b:a 16k -application voip -frame_duration 60"),
    ("opus", "-b:a 32k -ar 48000 -f opus"),
    ("opus", "-b:a 96k -ar 48000 -ac 2 -frame_duration 2.5"),
    ("opus", "-af pan=5.1|c0=c0|c2=0.5*c0"),
    ("ogg", "-q:a 0"),
    ("ogg", "-ar 44100 -ac 2 -f ogg"),
    ("flac", "-f flac"),
    ("flac", "-ac 2 -ar 44100 -sample_fmt s32 -f flac"),
    ("flac", "-ac 2 -frame_size 16000"),
    ("wav", "-c:a pcm_s24le -f wav"),
    ("wav", "-rf64 always"),
    ("wav", "-rf64 always -f wav"),
    ("wav", "-c:a adpcm_ima_wav"),
    ("wav", "-c:a libgsm_ms -ar 8000"),
    ("aiff", "-write_id3v2 1 -metadata title=a"),
    ("aiff", "-f aiff"),
    ("au", "-f au"),
    ("caf", ""),
    ("caf", "-f caf"),
    ("w64", ""),
    ("w64", "-f w64"),
    ("m4a", "-b:a 24k"),
    ("m4a", "-ar 44100 -ac 2 -movflags faststart"),
    ("m4a", "-movflags empty_moov -frag_duration 2000000 -f mp4"),
    ("m4a", "-c:a alac"),
    ("mp4", "-c:a libmp3lame -b:a 16k"),
    ("aac", ""),
    ("webm", "-b:a 16k"),
    ("webm", "-ar 48000 -f webm"),
    ("webm", "-c:a libvorbis"),
    ("wma", "-b:a 24k"),
    ("wma", "-ar 44100 -ac 2 -f asf"),
]


@pytest.fixture(params=["short", "long"])
def length(request, monkeypatch):
    """A long file is indexed. Here a few seconds count as long, so that the files are quick to make."""
    if request.param == "long":
        for module_ in (seek_index, ffmpeg, shorten):
            monkeypatch.setattr(module_, "LONG_SECONDS", 2)
        monkeypatch.setattr(seek_index, "_SMALLEST_LONG_BYTES", 0)
    return request.param


def assert_spans_equal_slices(path, whole, count=12, tolerance=1e-5):
    rng, size = np.random.default_rng(0), len(whole)
    starts = [
        0,
        1,
        size - 1,
        *(size - rng.integers(1, size // 8, 4)).tolist(),
        *rng.integers(size, size=count).tolist(),
    ]
    for start in starts:
        stop = min(start + int(rng.integers(1, size // 3)), size)
        np.testing.assert_allclose(
            read(path, start, stop), whole[start:stop], rtol=0, atol=tolerance, err_msg=str(start)
        )


@pytest.mark.parametrize(("suffix", "options"), KINDS)
def test_every_kind_of_file_is_whole_and_its_spans_are_its_slices(tmp_path, capfd, length, suffix, options):
    path = encode(tmp_path / f"a.{suffix}", voice(9.0123), options)
    (rate, stated), whole = header(path), read(path)
    # FFmpeg cannot read all that it writes to a pipe.
    theirs = voice(9.0123) / 32768 if suffix in ("aiff", "w64") or "rf64" in options else by_ffmpeg(path, rate)
    assert 0 <= stated - len(whole) <= rate / 20 * suffix.startswith("mp")
    # Releases of FFmpeg differ in whether they cut off a last frame's padding. In W64, it writes up to 3 more samples.
    assert abs(len(whole) - len(theirs)) <= (1024 if suffix in ("m4a", "mp4", "webm") else 3 if suffix == "w64" else 1)
    count = min(len(whole), len(theirs))
    error = np.linalg.norm(whole[:count] - theirs[:count]) / np.linalg.norm(theirs)
    # FFmpeg decodes Opus at 48 kHz, and rounds ADPCM another way.
    # A long file in AAC or WMA gets other random numbers for its bands of noise.
    is_other_noise = length == "long" and suffix in ("m4a", "aac", "wma")
    assert error < (0.7 if suffix == "opus" else 0.3 if is_other_noise or "adpcm" in options else 1e-3)
    assert_spans_equal_slices(path, whole, tolerance=1e-4 if suffix in ("opus", "webm") else 1e-5)
    assert capfd.readouterr() == ("", "")


def test_a_long_aac_file_with_no_bands_of_noise_equals_ffmpegs_decode(tmp_path):
    path = encode(tmp_path / "a.m4a", voice(62), "-aac_pns 0 -aac_coder fast")
    np.testing.assert_allclose(read(path)[: 62 * 16000], by_ffmpeg(path, 16000)[: 62 * 16000], rtol=0, atol=1e-5)
    assert len(list((tmp_path / "cache/seek").glob("*/*"))) == 1


@pytest.mark.parametrize("has_libopus", [True, False])
@pytest.mark.parametrize(("subtype", "kind"), [("OPUS", "OGG"), ("VORBIS", "OGG"), ("MPEG_LAYER_III", "MP3")])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 1), (24000, 2), (48000, 1)])
def test_a_whole_file_is_what_libsndfile_gives(tmp_path, monkeypatch, has_libopus, subtype, kind, rate, channels):
    if not has_libopus:
        monkeypatch.setattr(opus, "library", lambda: None)
    samples = np.stack([voice(3.7 * rate / 16000, seed) for seed in range(channels)], 1)
    soundfile.write(path := tmp_path / "a", samples, rate, subtype, format=kind)
    # libsndfile may hold another release of libopus. 1.3.1 and 1.5.2 differ by less than one step of 16 bits.
    tolerance = 2**-15 if has_libopus and subtype == "OPUS" else 1e-5
    np.testing.assert_allclose(read(path), by_libsndfile(path), rtol=0, atol=tolerance)
    assert_spans_equal_slices(path, read(path), tolerance=1e-4)


@pytest.mark.parametrize("channels", [1, 2])
def test_shorten_gives_the_samples_that_were_compressed(tmp_path, length, channels):
    samples = np.stack([voice(3.01, seed) for seed in range(channels)], 1)
    (path := tmp_path / "a.wv1").write_bytes(sphere(samples, encoding.shorten(samples), "pcm,embedded-shorten-v2.00"))
    assert header(path) == (16000, len(samples))
    np.testing.assert_array_equal(read(path, channels=list(range(channels))) * 32768, samples)
    assert_spans_equal_slices(path, samples[:, 0] / 32768, count=2, tolerance=0)
    assert len(list(tmp_path.glob("cache/seek/*/*.flac"))) == (length == "long")


@pytest.mark.parametrize("suffix", ["mp3", "opus", "ogg"])
def test_files_that_were_joined_are_read_to_the_end(tmp_path, capfd, length, suffix):
    first, second = (encode(tmp_path / f"{n}.{suffix}", voice(3, n), "-fflags +bitexact") for n in range(2))
    (path := tmp_path / "joined").write_bytes(first.read_bytes() + second.read_bytes())
    whole = read(path)
    np.testing.assert_allclose(whole[:48000], read(first), atol=1e-5)
    # An MP3 keeps the padding around the join.
    assert 96000 <= len(whole) <= 96000 + 4000 * (suffix == "mp3")
    assert np.linalg.norm(whole[48000:]) == pytest.approx(np.linalg.norm(read(second)), rel=0.01)
    assert_spans_equal_slices(path, whole, tolerance=1e-4)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("options", ["-ar 48000 -b:a 64k", "-ar 44100 -b:a 128k"])
def test_an_mp3_of_constant_rate_is_planned_with_the_length_that_old_checkpoints_have(tmp_path, options):
    path = encode(tmp_path / "a.mp3", voice(5.3), f"{options} -write_xing 0")
    assert header(path)[1] == soundfile.info(path).frames > len(read(path))


def test_an_mp3_may_start_in_the_middle_of_a_frame(tmp_path):
    content = encode(tmp_path / "a.mp3", voice(3), "-f mp3 -id3v2_version 0 -reservoir 0").read_bytes()
    (path := tmp_path / "b").write_bytes(content[50:])
    np.testing.assert_allclose(read(path)[2000:], read(tmp_path / "a.mp3")[2576:], atol=1e-5)


@pytest.mark.parametrize("suffix", ["flac", "mp3", "opus", "ogg", "m4a", "webm", "wma", "aiff"])
def test_a_span_in_an_archive_reads_little_of_it(tmp_path, monkeypatch, suffix):
    options = {"flac": "-ac 2 -f flac", "m4a": "-aac_coder fast", "opus": "-compression_level 0"}
    options |= {"webm": options["opus"], "ogg": "-q:a 10"}
    path = encode(tmp_path / f"a.{suffix}", np.tile(voice(10), 15), options.get(suffix, ""))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(path, "a")
    with tarfile.open(tmp_path / "a.tar") as archive:
        member = tmp_path / f"a.tar:{archive.getmember('a').offset_data}:{path.stat().st_size}"
    first, sizes, read_into = read(member, 1_000_000, 1_016_000), [], FileBlob.read_into
    monkeypatch.setattr(FileBlob, "read_into", lambda *given: sizes.append(given[2].nbytes) or read_into(*given))
    np.testing.assert_array_equal(read(member, 1_000_000, 1_016_000), first)
    assert 0 < sum(sizes) < path.stat().st_size * (0.7 if suffix == "ogg" else 0.2)
    np.testing.assert_array_equal(read(path, 1_000_000, 1_016_000), first)


@pytest.mark.parametrize("suffix", ["flac", "ogg", "opus", "sph", "wav"])
def test_an_entry_with_no_stated_length_ends_before_the_next(tmp_path, suffix):
    paths = [tmp_path / f"{n}.{suffix}" for n in range(2)]
    for n, path in enumerate(paths):
        soundfile.write(path, voice(3, n), 16000, format="NIST") if suffix == "sph" else encode(path, voice(3, n))
    (tmp_path / "a.ark").write_bytes(b"a " + paths[0].read_bytes() + b"b " + paths[1].read_bytes())
    np.testing.assert_array_equal(read(tmp_path / "a.ark:2"), whole := read(paths[0]))
    assert_spans_equal_slices(tmp_path / "a.ark:2", whole, tolerance=1e-4)


def test_an_index_is_made_again_when_it_is_damaged_or_its_file_has_changed(tmp_path):
    path = encode(tmp_path / "a.mp3", np.tile(voice(7), 9), "-q:a 9")
    span = read(path, 500_000, 501_000)
    (index,) = tmp_path.glob("cache/seek/*/*")
    good = index.read_bytes()
    index.write_bytes(good[:200] + bytes(len(good) - 200))
    np.testing.assert_array_equal(read(path, 500_000, 501_000), span)
    assert index.read_bytes() == good
    encode(path, np.tile(voice(7, 1), 10), "-q:a 9")
    np.testing.assert_allclose(read(path, 1_100_000, 1_101_000), by_libsndfile(path)[1_100_000:1_101_000], atol=1e-5)


@pytest.mark.parametrize("suffix", ["mp3", "opus", "m4a"])
def test_a_remote_span_takes_two_requests_once_its_file_is_indexed(tmp_path, suffix):
    options = {"m4a": "-aac_coder fast", "opus": "-compression_level 0"}
    whole = read(encode(tmp_path / f"a.{suffix}", np.tile(voice(10), 9), options.get(suffix, "")))
    with serving(tmp_path) as server:
        for start in (70, 40):
            row = {"audio_filepath": f"{server.url}/a.{suffix}", "offset": start, "duration": 5}
            (tmp_path / "m.json").write_text(json.dumps(row))
            loader = module(tmp_path, train=None, predict="m.json", features="waveform").predict_dataloader()
            server.requests.clear()
            np.testing.assert_allclose(only_batch(loader).inputs[0], whole[start * 16000 :][:80000], atol=1e-4)
        # One more asks for the size.
        assert len(server.requests) <= 3


def test_a_folder_of_m4a_trains_through_workers_and_names_the_extra_where_it_is_absent(tmp_path, monkeypatch):
    (tmp_path / "train").mkdir()
    for n in range(3):
        encode(tmp_path / f"train/{n}.m4a", voice(1 + n / 3, n))
        (tmp_path / f"train/{n}.txt").write_text("a b")
    batch = only_batch(module(tmp_path, features="waveform", loader={"num_workers": 1}).train_dataloader())
    for name, samples, count in zip(batch.ids, batch.inputs, batch.input_lengths, strict=True):
        np.testing.assert_allclose(
            samples[:count][:16000], by_ffmpeg(tmp_path / "train" / name, 16000)[:16000], atol=1e-5
        )
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(SettingsError, match=r"speech-datamodule\[ffmpeg\]"):
        read(tmp_path / "train/0.m4a")


def test_a_long_file_whose_packets_cannot_be_indexed_is_decoded_whole(tmp_path, monkeypatch):
    path = encode(tmp_path / "a.m4a", samples := voice(1), "-c:a alac")
    monkeypatch.setattr(ffmpeg, "LONG_SECONDS", 0.5)
    monkeypatch.setattr(ffmpeg, "make_index", lambda *_: None)
    np.testing.assert_array_equal(read(path, 9000, 15000), samples[9000:15000] / 32768)
