"""Storage that fails or changes in the middle of a read, and stored features that are not what a manifest says."""

import errno
import io
import os
import select

import fsspec
import numpy as np
import pytest
import soundfile

from speech_datamodule import DataError, Remote, read_kaldi_matrix
from speech_datamodule.storage import commands
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.remote import RemoteFiles
from speech_datamodule.util.errors import RowError
from tests.support.corpora import noise
from tests.support.remote_data import opened, put, wav
from tests.support.servers import Handler, serving


def encoded(samples, kind, subtype=None):
    soundfile.write(file := io.BytesIO(), samples, 16000, subtype, format=kind)
    return file.getvalue()


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def whole(source):
    return source.read(0, getattr(source, "row_count", None) or source.sample_count)


@pytest.mark.parametrize("tag", [b"", b"ID3\4" + bytes(6)], ids=["plain", "tagged"])
def test_a_read_that_fails_inside_a_decoder_is_retried_and_is_not_taken_for_the_end(tmp_path, monkeypatch, tag):
    samples = noise(100_000) / np.float32(32768)
    put(tmp_path / "a.tar", bytes(512) + (content := tag + encoded(samples, "WAV", "FLOAT")))
    location, preadv, failures = f"a.tar:512:{len(content)}", os.preadv, [OSError(errno.EIO, "Input/output error")] * 2

    def failing(descriptor, buffers, offset):
        if failures and offset < 300_000 < offset + len(buffers[0]):
            raise failures.pop()
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", failing)
    with pytest.raises(RowError, match="Input/output error"):
        Locator([tmp_path]).read(location, whole)
    np.testing.assert_array_equal(Locator([tmp_path], retries=1).read(location, whole), samples)
    assert not failures


def test_a_file_that_shrinks_after_it_is_opened_is_an_error(tmp_path):
    put(path := tmp_path / "a.wav", wav(1))
    with pytest.raises(RowError, match="ended while it was being read"):
        Locator([tmp_path]).read("a.wav", lambda sound: os.truncate(path, 700) or whole(sound))


def test_a_command_that_hangs_is_an_error_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "_TIMEOUT_SECONDS", 0.3)
    os.mkfifo(tmp_path / "alive")
    alive = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    with pytest.raises(RowError, match="did not finish"):
        Locator([tmp_path], allow_commands=True).read("sleep 20 3>alive | cat |", whole)
    # The pipe reports its end once the program that holds it open is gone.
    assert select.select([alive], [], [], 5)[0]
    os.close(alive)


def test_a_flac_with_no_stated_length_and_very_large_frames_is_read_whole(tmp_path):
    samples = np.random.default_rng(0).integers(-(2**23), 2**23, (3 * 4096, 4)) / 2**23
    content = bytearray(encoded(samples, "FLAC", "PCM_24"))
    content[22:26] = bytes(4)
    put(tmp_path / "a.flac", bytes(content))
    np.testing.assert_allclose(Locator([tmp_path]).read("a.flac", whole), samples.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize(
    ("content", "ranges", "cause"),
    [
        (saved(np.ones((10, 4))), "[5:11]", "rows 5 to 11 are wanted, but it has only 10"),
        (saved(np.ones((10, 4))), "[5:3]", "not a range"),
        (saved(np.ones(10)), "", r"its shape is \(10,\)"),
        (saved(np.ones((10, 4))).replace(b"shape", b"sh'pe"), "", "header is damaged"),
        (b"[\n 1 2\n 3 ]", "", "rows of equal length"),
        (wav(1), "[0:5]", "has a range"),
    ],
    ids=range(6),
)
def test_features_that_cannot_be_what_the_manifest_means(tmp_path, content, ranges, cause):
    put(tmp_path / "bad", content)
    with pytest.raises(RowError, match=f"^bad.*{cause}"):
        Locator([tmp_path]).read(f"bad{ranges}", whole)


def test_a_sound_is_not_a_kaldi_matrix(tmp_path):
    put(tmp_path / "a.wav", wav(1))
    with pytest.raises(RowError, match=r"^a.wav: it is not a Kaldi matrix"):
        read_kaldi_matrix("a.wav", root=tmp_path)


def remote_locator(root, cache):
    return Locator([root], retries=1, remote=RemoteFiles(Remote(), cache))


def test_a_remote_archive_that_is_cut_short_is_an_error(tmp_path):
    put(tmp_path / "a.tar", bytes(512) + wav(1)[:-2])
    with pytest.raises(RowError, match="past the end of the file"):
        remote_locator(f"file://{tmp_path}", tmp_path).read(f"a.tar:512:{len(wav(1))}", whole)


def test_a_subfolder_that_cannot_be_listed_is_an_error_and_is_not_left_out(tmp_path):
    class Refusing(Handler):
        def do_GET(self):
            self.send_error(403) if self.path == "/tree/bob/" else super().do_GET()

    for speaker in ("ann", "bob"):
        put(tmp_path / f"tree/{speaker}/a.wav", wav(1))
    with serving(tmp_path, Refusing, lists=True) as server, pytest.raises(DataError, match=r"tree/bob.*status 403"):
        opened(server.url, "tree")


def test_ftp_logs_in_once_and_again_after_its_connection_is_lost(tmp_path, monkeypatch):
    logins, answers = [], [wav(1), EOFError(), wav(2), wav(3)]

    class Connection:
        def __init__(self, protocol, **options):
            logins.append(options)

        def cat_file(self, path):
            assert path == "/corpus/a.wav"
            if isinstance(answer := answers.pop(0), Exception):
                raise answer
            return answer

    monkeypatch.setattr(fsspec, "filesystem", Connection)
    locator = remote_locator("ftp://me:p%40ss@example.invalid:2121/corpus", tmp_path)
    assert [locator.read("a.wav", whole)[0] for _ in range(3)] == [1, 2, 3]
    login = {"host": "example.invalid", "port": 2121, "username": "me", "password": "p@ss", "skip_instance_cache": True}
    assert logins == [login] * 2


def test_an_unknown_protocol_is_named(tmp_path):
    with pytest.raises(DataError, match="Cannot read nosuch:// URLs"):
        remote_locator("nosuch://corpus", tmp_path).read("a.wav", whole)
