"""Rarer forms of each format, which must be read correctly or refused with the remedy."""

import gzip
import json

import pytest

from speech_datamodule import DataError, Source, read_manifest
from speech_datamodule.formats.parsers import json_blocks
from speech_datamodule.formats.parsers.label_files import read_id_map, read_name_list
from tests.formats.test_more_layouts import served, sound, write
from tests.support.remote_data import put, tar, wav
from tests.support.servers import serving

RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}], "sampling_rate": 16000}
FEATURES = {"storage_type": "numpy_files", "storage_path": "f", "storage_key": "a.npy", "sampling_rate": 16000}
SEGMENTS = "- {wav: t.wav, offset: 0, duration: 1}"


def cut(name="c", speaker="s", **fields):
    supervisions = [{"start": 0, "duration": 1, "text": "x", "speaker": speaker}]
    return {"id": name, "start": 0, "duration": 1, "supervisions": supervisions, **(fields or {"recording": RECORDING})}


def stored(name="c", **changes):
    return cut(name, features=FEATURES | {"frame_shift": 0.01} | changes)


def read(root, files, **options):
    """The first of the files is the manifest."""
    for name, lines in files.items():
        put(root / name, lines) if isinstance(lines, bytes) else write(root / name, *lines)
    return read_manifest(Source(next(iter(files)), manifest=options), root=root)


FAULTS = [
    ({"m.jsonl": [{"audio": "a.wav", "speaker": 20.0}]}, 'line 1: speaker is the decimal number 20.0.*"20" or 20'),
    ({"m.jsonl": [cut(speaker=20.0)]}, 'its speaker is the decimal number 20.0.*"20" or 20'),
    ({"m.jsonl": [cut(speaker=["s"])]}, "its speaker is .*not text or a whole number"),
    ({"m.jsonl": [{"audio_filepath": "a.wav", "_skipme": True}]}, "has no rows"),
    ({"m.json": b'[\n{"audio": "caf\xe9.wav"}]'}, "line 2: this is not UTF-8"),
    ({"m.jsonl": [FEATURES]}, "features alone"),
    ({"recordings.jsonl": [RECORDING]}, "Put the supervisions beside it"),
    (
        {
            "supervisions.jsonl": [{"id": "s", "recording_id": "q", "start": 0, "duration": 1}],
            "recordings.jsonl": [RECORDING],
        },
        "its recording 'q' is unknown",
    ),
    ({"m.jsonl": [stored(), stored("d", frame_shift=0.02)]}, r"frame shifts \[0.01, 0.02\]"),
    ({"m.jsonl": [stored(storage_type="lilcom_hdf5")]}, "stored as lilcom_hdf5.*copy_feats"),
    ({"m.jsonl": [stored(start=0.5)]}, "starts before its features do"),
    ({"m.json": [{"u": {"wav": {"files": ["l.wav", "r.wav"]}}}]}, "id 'u': its wav has `files`"),
    (
        {"m.json": [{"audio_filepath": "b.wav", "shard_id": 0}], "audio_0.tar": tar({"a.wav": wav(1)})},
        "line 1: audio_0.tar has no 'b.wav'",
    ),
    # Cut off after its first member, which tarfile takes for the end.
    ({"m.tar": tar({"a.wav": bytes(512), "b.wav": bytes(512)})[:1024]}, "not a whole, uncompressed tar.*no end mark"),
    ({"m.tar": tar({"a.wav": wav(1), "a.txt": b"caf\xe9"})}, "a.txt.*as UTF-8"),
    ({"shards.list": ["absent.tar"]}, "line 1: there is no local shard 'absent.tar'"),
    ({"en-de/txt/dev.yaml": [SEGMENTS], "en-de/txt/dev.en": ["x"]}, "has no dev.de beside it"),
    ({"dev.yaml": [SEGMENTS], "dev.es": ["x"], "dev.fr": ["y"]}, "the spoken one is not clear"),
    ({"m.jsonl": [{"utt_id": "u", "feats": "a.npy", "feats_lengths": "5"}]}, "feats_lengths must be a whole number"),
]


@pytest.mark.parametrize(("files", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, files)


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        # A list of records, and not JSON lines.
        ({"m.json": [json.dumps([{"audio_filepath": "a.wav", "text": "x"}], indent=1)]}, {}, {"id": "a", "text": "x"}),
        # SpeechBrain's recipes for separation write a duration of 1.0 for every file.
        (
            {"m.csv": ["ID,duration,mix_wav,mix_wav_format", "u,1.0,/a.wav,wav"]},
            {"columns": {"audio": "mix_wav"}},
            {"audio": "/a.wav", "duration": None},
        ),
        ({"m.csv": ["ID,wav,transcription,translation", "u,a.wav,un,one"]}, {}, {"text": "one", "source_text": "un"}),
        ({"m.json": [{"u": {"uttid": "u", "wav": "a.wav", "label": "said"}}]}, {}, {"text": "said"}),
        (
            {"dev.yaml": [SEGMENTS], "dev.de": ["eins"], "dev.en": ["one"]},
            {},
            {"text": "eins", "source_text": "one", "target_language": "de"},
        ),
    ],
)
def test_a_rare_form_gives_the_right_columns(tmp_path, files, options, expected):
    (row,) = read(tmp_path, files, **options).to_pylist()
    assert {name: row.get(name) for name in expected} == expected


def test_json_lines_that_end_in_cr_lose_no_row_between_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(json_blocks, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(json_blocks, "MAX_LINE_BYTES", 70)
    records = [{"id": f"u{number}", "audio": "/a.wav", "text": "x" * (number % 7)} for number in range(40)]
    content = gzip.compress("\r".join(map(json.dumps, records)).encode())
    assert read(tmp_path, {"m.jsonl.gz": content}).to_pylist() == records


@pytest.mark.parametrize(
    ("reader", "lines", "message"),
    [
        (read_name_list, ["a", "", "b"], "line 2: it is blank"),
        (read_name_list, ["a", "b", "a"], "line 3: 'a' is listed twice"),
        (read_id_map, ["a 0", "a 1"], "line 2: 'a 1' is not a new"),
        (read_id_map, ["a 0", "b"], "line 2: 'b' is not a new"),
    ],
)
def test_a_list_of_names_that_would_be_numbered_wrongly_is_refused(tmp_path, reader, lines, message):
    with pytest.raises(DataError, match=message):
        reader(write(tmp_path / "names.txt", *lines))


def test_a_transcript_that_cannot_be_used_costs_only_its_row(tmp_path):
    for name, text in {"a": b"one", "b": b"caf\xe9", "c": b"0 0.5 sil\n0.5 1 ah\n"}.items():
        sound(tmp_path / f"tree/{name}.wav", 0)
        put(tmp_path / f"tree/{name}.lab", text)
    assert read_manifest("tree", root=tmp_path)["text"].to_pylist() == ["one", None, None]
    assert [row.id for row in served(tmp_path, "tree", on_error="skip", cache_dir=tmp_path / "cache")] == ["a.wav"]


def test_remote_manifests_bring_the_files_beside_them_or_say_what_is_wrong(tmp_path):
    write((root := tmp_path / "corpus") / "dev.tsv", "/audio", "a.wav\t800", "b.wav\t800")
    write(root / "dev.wrd", "ONE", "TWO")
    write(root / "shards.list", "s.tar")
    write(root / "dev.yaml", SEGMENTS)
    with serving(root, lists=True) as server:
        assert read_manifest("dev", root=server.url)["text"].to_pylist() == ["ONE", "TWO"]
        for name, message in [
            ("shards.list", "list of shards, which must be local"),
            ("dev.yaml", "MuST-C manifest, which cannot be read by URL"),
            ("dve", "no manifest at .*dve. That folder has 'dev.tsv'"),
        ]:
            with pytest.raises(DataError, match=message):
                read_manifest(name, root=server.url)
