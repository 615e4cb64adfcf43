"""Kaldi data folders that are written on the spot."""

import numpy as np
import pytest

from speech_datamodule import DataError, Source, read_manifest
from tests.formats.test_more_layouts import Row, assert_rows, served, sound, write
from tests.support.corpora import assert_same_batches, module, only_batch
from tests.support.kaldi_data import numbered, write_folder
from tests.support.servers import serving


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


@pytest.fixture
def rows(root):
    """Writes the folder `dev`, of three segments of two recordings. Each of its files has its own order."""
    one, two = sound(root / "audio/one.flac", 0, 16000), sound(root / "audio/two.wav", 1, 16000)
    write(root / "dev/wav.scp", "two audio/two.wav", "one audio/one.flac")
    write(root / "dev/segments", "a one 0.00 0.25", "b two 0.5 0.875", "c one 0.5 -1")
    write(root / "dev/text", 'c il dit  "été"', "a un", "b deux")
    write(root / "dev/utt2spk", "b bo", "c\tann", "a ann")
    write(root / "dev/utt2lang", "a fr", "c fr", "b en")
    return [
        Row("a", one[:4000], "un", "ann", ("fr", "fr")),
        Row("b", two[8000:14000], "deux", "bo", ("en", "en")),
        Row("c", one[8000:], 'il dit  "été"', "ann", ("fr", "fr")),
    ]


def test_a_folders_files_are_joined_by_key_and_its_table_serves_the_same_batches(root, rows):
    assert_rows(served(root, "dev"), rows)
    splits = ("dev", read_manifest("dev", root=root))
    assert_same_batches(*(module(root, train=one, features="waveform").train_dataloader() for one in splits))


def test_segments_of_commands_are_read_only_if_commands_are_allowed(root, rows, caplog):
    write(root / "dev/wav.scp", "one cat audio/one.flac |", "two cat audio/two.wav |")
    with pytest.raises(DataError, match=r"id 'a' is read by running a command.*allow_commands=true"):
        served(root, "dev")
    assert_rows(served(root, "dev", allow_commands=True), rows)
    assert "runs its command on the whole recording" in caplog.text


@pytest.mark.parametrize("name", ["wav.SCP", "WAV.SCP"])
def test_an_scp_may_be_named_in_capitals(root, rows, name):
    (root / "dev/wav.scp").rename(root / "dev" / name)
    assert_rows(served(root, f"dev/{name}"), rows)
    with serving(root) as server:
        assert read_manifest(f"dev/{name}", root=server.url)["id"].to_pylist() == ["a", "b", "c"]


def test_a_folder_of_audio_warns_of_an_scp_in_capitals(root, rows, caplog):
    (root / "dev/wav.scp").rename(root / "audio/wav.SCP")
    assert read_manifest("audio", root=root)["id"].to_pylist() == ["one.flac", "two.wav"]
    assert "without 'wav.SCP'" in caplog.text


def test_kaldi_source_chooses_between_features_and_audio(root, rows):
    write_folder(root / "dev", {key: numbered(5, 80, base) for base, key in enumerate("abc")})
    write(root / "dev/vad.scp", "a vad.ark:2")

    def lengths(source, ignore=("vad.scp",), split="dev"):
        manifest = {"kaldi_source": source, "ignore": ignore}
        data = module(root, train=split, val=split, normalize="none", manifest=manifest)
        batch = only_batch(data.val_dataloader())
        return dict(zip(batch.ids, batch.input_lengths.tolist(), strict=True))

    assert lengths("wav", ()) == {row.id: 1 + (len(row.samples) - 400) // 160 for row in rows}
    assert lengths("auto") == lengths("feats") == dict.fromkeys("abc", 5)
    with serving(root) as server:
        for split in ("dev", f"{server.url.rstrip('/')}/dev"):
            with pytest.raises(DataError, match=r"its 'vad\.scp' cannot.*data\.manifest\.ignore=\[vad\.scp\]"):
                lengths("auto", (), split)
    (root / "dev/feats.scp").unlink()
    with pytest.raises(DataError, match=r"dev has no feats\.scp"):
        lengths("feats")


@pytest.mark.parametrize("name", ["spk2warp", "utt2warp"])
def test_warps_that_kaldi_would_apply_to_the_audio_are_refused(root, rows, name):
    write(root / "dev" / name, "a 0.9")
    with pytest.raises(DataError, match=rf"its '{name}' cannot be applied.*ignore=\[{name}\]"):
        module(root, train="dev", val="dev").val_dataloader()
    batch = only_batch(module(root, train="dev", val="dev", manifest={"ignore": [name]}).val_dataloader())
    assert sorted(batch.ids) == sorted(row.id for row in rows)


@pytest.mark.parametrize(("keys", "expected"), [("s-2 s-1", ["2", "9"]), ("s", ["9", "9"])])
def test_cmvn_is_found_by_utterance_or_by_speaker(root, keys, expected):
    write_folder(root / "dev", {"s-1": np.ones((5, 3)), "s-2": np.ones((5, 3))})
    write(root / "dev/cmvn.scp", *(f"{key} /cmvn.ark:{n}" for key, n in zip(keys.split(), (9, 2), strict=False)))
    assert read_manifest("dev", root=root)["cmvn"].to_pylist() == [f"/cmvn.ark:{offset}" for offset in expected]


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("wav.scp", ["one l.wav r.wav", "two l.wav r.wav"], "wav.scp, line 1: it names several files"),
        ("wav.scp", ["one one.wav"], "wav.scp lacks 1 key.*'two'.*fix_data_dir"),
        ("segments", ["a one 0 1 0", "b two 0 1"], "segments, line 2: 3 field.*not 4"),
        ("segments", ["a one 0 1", "", "b two 0,5 1"], "segments, line 3: the start is '0,5'"),
        ("segments", ["a one -2 1"], "segments, line 1: the start is -2"),
        ("segments", ["a one 1 1"], "segments, line 1: the end is not after the start"),
        ("segments", ["a one 0 1", "a two 0 1"], "segments, line 2: the id 'a' is repeated"),
        ("utt2spk", ["a ann", "c ann"], "utt2spk lacks 1 key.*'b'"),
        ("utt2spk", ["a ann", "b", "c ann"], "utt2spk, line 2: 'b' is a key alone"),
    ],
)
def test_a_fault_is_named_with_its_file(root, rows, name, lines, message):
    write(root / "dev" / name, *lines)
    with pytest.raises(DataError, match=message):
        read_manifest("dev", root=root)


def test_a_frame_shift_in_milliseconds_is_refused(root):
    write_folder(root / "dev", {"s-1": numbered(5)})
    write(root / "dev/frame_shift", "10")
    with pytest.raises(DataError, match="frame_shift, line 1: this is not a frame shift"):
        read_manifest(Source("dev", root=root))
