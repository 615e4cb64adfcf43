"""Rarer containers and scales, and files that have lost only a little."""

import io
import struct

import numpy as np
import pytest

from speech_datamodule import read_manifest
from speech_datamodule.storage.sounds.ogg_pages import pages
from speech_datamodule.storage.sounds.ogg_pages import written as ogg_file
from tests.storage.test_damaged_audio import assert_refused, written
from tests.support.encoding import by_ffmpeg, by_libsndfile, encode, needs_ffmpeg, read, voice


@needs_ffmpeg
def test_a_folder_serves_whatever_can_be_decoded(tmp_path, caplog):
    (folder := tmp_path / "calls").mkdir()
    content = encode(tmp_path / "a.mov", voice(1), "-c:a aac").read_bytes()
    served = {"a.MOV": content, "b.3gp": content, "c.dat": content, "d": written("WAV"), "e.001": written("FLAC")}
    others = {"d.bak": written("WAV"), "README": b"riffs and more", "f.heic": b"\0\0\0\x18ftypheic", "g.ape": b"MAC "}
    for name, content in (served | others).items():
        (folder / name).write_bytes(content)
    assert read_manifest(folder, cache_dir=tmp_path / "cache")["id"].to_pylist() == list(served)
    assert all(len(read(folder / name)) >= 16000 for name in served)
    assert "without 'g.ape'" in caplog.text


@pytest.mark.parametrize(
    ("kind", "subtype"), [("WAV", "FLOAT"), ("WAV", "DOUBLE"), ("AIFF", "FLOAT"), ("CAF", "FLOAT")]
)
def test_floats_on_a_scale_of_whole_numbers_are_refused_but_a_loud_mixture_is_not(tmp_path, kind, subtype):
    samples = voice(1).astype(np.float32)
    for scaled in (samples, -abs(samples) / 100):
        assert_refused(tmp_path, written(kind, scaled, subtype), "where full scale is 1")
    (tmp_path / "a").write_bytes(written(kind, samples / 2048, subtype))
    np.testing.assert_array_equal(read(tmp_path / "a"), samples / 2048)


@needs_ffmpeg
@pytest.mark.parametrize(("suffix", "codec"), [("mka", "pcm_f32le"), ("ogg", "libvorbis")])
def test_unscaled_floats_are_refused_in_other_containers(tmp_path, suffix, codec):
    path = encode(tmp_path / f"a.{suffix}", voice(1), f"-af volume=1000 -c:a {codec}")
    assert_refused(tmp_path, path.read_bytes(), "where full scale is 1")


@pytest.mark.parametrize("kind", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST"])
@pytest.mark.parametrize("subtype", ["PCM_16", "ULAW"])
def test_pcm_that_has_lost_or_hides_a_little_is_refused(tmp_path, kind, subtype):
    content = written(kind, voice(1), subtype)
    for lost in (1, 2, 8, 36, 44, 4000):
        assert_refused(tmp_path, content[:-lost], "cut short")
    if kind != "NIST":
        assert_refused(tmp_path, content + b"\x81\x92" * 200, "more follow")


@pytest.mark.parametrize(("outer", "inner"), [(-8, 0), (-8, -8), (0, 0), (-8, -36)])
def test_a_whole_wav_whose_writer_counted_the_header_as_samples_is_read(tmp_path, outer, inner):
    content = bytearray(written("WAV", voice(1)))
    struct.pack_into("<I", content, 4, len(content) + outer)
    struct.pack_into("<I", content, 40, len(content) + inner)
    (tmp_path / "a").write_bytes(content)
    np.testing.assert_array_equal(read(tmp_path / "a") * 32768, voice(1))


@needs_ffmpeg
@pytest.mark.parametrize(("seconds", "channels", "options"), [(2, 1, ""), (3, 2, "-f ogg -c:a flac"), (62, 1, "")])
def test_flac_in_ogg_is_read_whole_and_in_spans(tmp_path, either_arithmetic, seconds, channels, options):
    samples = np.resize(voice(3), 16000 * seconds)
    path = encode(tmp_path / "a.oga", np.stack([samples] * channels, 1), options)
    for start, stop in [(0, len(samples)), (0, 10), (15_000, 30_001), (len(samples) - 5000, len(samples))]:
        np.testing.assert_array_equal(read(path, start, stop) * 32768, samples[start:stop])
    assert_refused(tmp_path, path.read_bytes()[:-100], "cut short")
    (tmp_path / "joined").write_bytes(2 * path.read_bytes())
    np.testing.assert_array_equal(read(tmp_path / "joined") * 32768, np.tile(samples, 2))


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_an_ogg_needs_no_end_mark_unless_a_packet_is_unfinished(tmp_path, subtype):
    """Android's recorder writes no mark."""
    content = written("OGG", voice(4), subtype)
    (tmp_path / "marked").write_bytes(content)
    *start, last = pages(content)
    (tmp_path / "unmarked").write_bytes(ogg_file([*start, last._replace(flags=last.flags & 1)]))
    np.testing.assert_array_equal(read(tmp_path / "unmarked")[:64000], read(tmp_path / "marked"))
    begun = last._replace(flags=0, granule=-1, lacing=b"\xff", body=bytes(255))
    assert_refused(tmp_path, ogg_file([*start, begun]), "cut short")


@needs_ffmpeg
def test_flac_in_ogg_that_states_its_length_cannot_lose_a_page(tmp_path):
    first, *rest = pages(encode(tmp_path / "a.oga", voice(3)).read_bytes())
    first = first._replace(body=first.body[:31] + (48000).to_bytes(4, "big") + first.body[35:])
    (tmp_path / "whole").write_bytes(ogg_file([first, *rest]))
    np.testing.assert_array_equal(read(tmp_path / "whole") * 32768, voice(3))
    assert_refused(tmp_path, ogg_file([first, *rest[:-1]]), "cut short")


@needs_ffmpeg
@pytest.mark.parametrize("codec", ["libopus", "flac"])
def test_other_audio_of_an_ogg_video_is_read_as_it_is_alone(tmp_path, codec):
    alone = encode(tmp_path / "a.ogg", voice(3), f"-c:a {codec}")
    video = f"-filter_complex color=size=16x16:duration=3[v] -map [v] -map 0 -c:a {codec}"
    np.testing.assert_array_equal(read(encode(tmp_path / "a.ogv", voice(3), video)), read(alone))


def early_vorbis(content, segments):
    """Moves the first segments of audio to the headers' page."""
    first, headers, audio, *rest = pages(content)
    size = sum(audio.lacing[:segments])
    joined = headers._replace(lacing=headers.lacing + audio.lacing[:segments], body=headers.body + audio.body[:size])
    if segments is None:
        return ogg_file([first, joined._replace(flags=audio.flags, granule=audio.granule), *rest])
    return ogg_file([first, joined, audio._replace(lacing=audio.lacing[segments:], body=audio.body[size:]), *rest])


@pytest.mark.parametrize("seconds", [0.3, 5])
@pytest.mark.parametrize("segments", [None, 1, 5])
def test_early_vorbis_keeps_the_audio_on_its_headers_page(tmp_path, seconds, segments):
    content = written("OGG", voice(seconds))
    expected = by_libsndfile(io.BytesIO(content))
    (tmp_path / "a").write_bytes(early_vorbis(content, segments))
    np.testing.assert_array_equal(read(tmp_path / "a"), expected)
    for start in (100, len(expected) // 2, len(expected) - 700):
        np.testing.assert_array_equal(read(tmp_path / "a", start, start + 600), expected[start : start + 600])


@needs_ffmpeg
@pytest.mark.parametrize("codec", ["libvorbis", "libopus", "flac"])
def test_an_ogg_with_two_audio_tracks_is_refused(tmp_path, codec):
    path = encode(tmp_path / "a.ogg", voice(1), f"-map 0 -map 0 -c:a {codec}")
    assert_refused(tmp_path, path.read_bytes(), "2 audio tracks")


@needs_ffmpeg
def test_the_vorbis_of_a_video_is_read(tmp_path):
    path = encode(tmp_path / "a.ogv", voice(2), "-filter_complex color=size=16x16:duration=2[v] -map [v] -map 0")
    assert len(read(path)) == 32000
    np.testing.assert_allclose(read(path)[:30000], by_ffmpeg(path, 16000)[:30000], atol=1e-4)
