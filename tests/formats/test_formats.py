import csv
import functools
import gzip
import json
import shutil
import typing

import numpy as np
import pytest
import soundfile

from speech_datamodule import DataError, read_manifest
from speech_datamodule.config.source import Format
from speech_datamodule.formats.catalogue import FORMATS
from speech_datamodule.storage.locations import Locator
from tests.support.corpora import module, noise, only_batch
from tests.support.resuming import assert_resumes_from_every_step

FORMS = [
    *("nemo.json", "nemo_offsets.json", "speechbrain.csv", "speechbrain.json", "hub.parquet", "common_voice/dev.tsv"),
    *(
        "lhotse_cuts.jsonl.gz",
        "lhotse_supervisions.jsonl.gz",
        "lhotse_recordings.jsonl.gz",
        "kaldi_segments",
        "kaldi_pipes",
    ),
]


def rows_of(root, name, cache, **options):
    """Each row's id, text and samples, in the manifest's order."""
    batch = only_batch(
        module(root, train=name, val=name, features="waveform", cache_dir=cache, **options).val_dataloader()
    )
    samples = [(row[:length] * 32768).numpy() for row, length in zip(batch.inputs, batch.input_lengths, strict=True)]
    return [(batch.ids[place], batch.texts[place], samples[place]) for place in batch.rows.argsort().tolist()], batch


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_rows_of_the_tsv(reference, tmp_path, form):
    if form == "kaldi_pipes" and not shutil.which("ffmpeg"):
        pytest.skip("This folder's commands need ffmpeg.")
    root = reference / "prompts"
    with (root / "dev_fr.tsv").open(encoding="utf-8") as file:
        expected = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[
            : 5 if "offsets" in form or "segments" in form else None
        ]
    rows, _ = rows_of(root, f"formats/{form}", tmp_path, allow_commands=True)
    assert [text for _, text, _ in rows] == [row["tgt_text"] for row in expected]
    assert "nemo" in form or [name for name, _, _ in rows] == [row["id"] for row in expected]
    for (_, _, samples), row in zip(rows, expected, strict=True):
        original = soundfile.read(root / row["audio"], dtype="int16")[0]
        if "common_voice" in form:
            assert abs(len(samples) - len(original)) < 1600
        else:
            assert samples[: len(original)].tolist() == original.tolist() and len(samples) - len(original) < 160


def three_formats(root, cache, workers):
    names = ["formats/nemo_offsets.json", "formats/hub.parquet", "formats/lhotse_cuts.jsonl.gz"]
    options = {
        "mixing": {"alpha": 0.5, "by": "split", "weights": {"hub": 0.5}},
        "augment": ["speed", "noise", "specaugment"],
    }
    return module(
        root, train=names, cache_dir=cache, batching={"max_seconds": 15}, loader={"num_workers": workers}, **options
    )


def test_a_run_that_mixes_three_formats_resumes_exactly(reference, tmp_path):
    assert (
        assert_resumes_from_every_step(functools.partial(three_formats, reference / "prompts", tmp_path), tmp_path) >= 8
    )


STEREO = np.stack([noise(160_000), noise(160_000, 1)], axis=1)
MONO = STEREO[:, 0].tolist()


@pytest.fixture
def read(tmp_path):
    soundfile.write(tmp_path / "a.wav", STEREO[:, 0], 16000)
    soundfile.write(tmp_path / "two.wav", STEREO, 16000)

    def read(name, content, **options):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        rows, read.batch = rows_of(tmp_path, name, tmp_path / "cache", **options)
        return [(name, text, samples.tolist()) for name, text, samples in rows]

    return read


def test_nemo_spans_of_one_file_get_different_ids_and_keep_their_extras(read):
    records = [
        {"audio_filepath": "a.wav", "offset": start, "duration": 2, "text": "x", "snr": [start]}
        for start in (6, 0.5, 6)
    ]
    assert read("m.json", records, extras=["snr"]) == [
        ("a@6", "x", MONO[96_000:128_000]),
        ("a@0.5", "x", MONO[8000:40_000]),
        ("a@6#2", "x", MONO[96_000:128_000]),
    ]
    assert read.batch.extras == {"snr": [[6], [0.5], [6]]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", "ID,duration,wav,start,stop,wrd\nu,10.0,$data_root/a.wav,100,900,$data_root costs $5\n"),
        (
            "m.csv",
            "\ufeffMy corpus\r\n\r\nid;Duration;WAV;start;stop;wrd\r\n;;;;;\r\nu;0,05;a.wav;100;900;$data_root costs "
            "$5\r\n",
        ),
        (
            "m.json",
            json.dumps(
                {"u": {"wav": {"file": "{data_root}/a.wav", "start": 100, "stop": 900}, "words": "$data_root costs $5"}}
            ),
        ),
    ],
)
def test_speechbrains_root_is_expanded_in_paths_only_and_spans_count_samples(read, name, content):
    assert read(name, content) == [("u", "$data_root costs $5", MONO[100:900])]


def test_a_speechbrain_span_with_no_stop_runs_to_the_end(read):
    assert read("m.csv", "ID, duration, wav, start, wrd\nu, 10, a.wav, 150000, x\n") == [("u", "x", MONO[150_000:])]


def cut(**changes):
    recording = {
        "id": "r",
        "sources": [{"type": "file", "channels": [0, 1], "source": "two.wav"}],
        **changes.pop("recording", {}),
    }
    supervisions = [{"start": 0.5, "duration": 0.5, "text": "b"}, {"start": 0, "duration": 0.5, "text": "a"}]
    return {
        "id": "c",
        "start": 1,
        "duration": 1,
        "channel": 1,
        "supervisions": supervisions,
        "recording": recording,
        **changes,
    }


def test_a_lhotse_cut_takes_its_channel_and_joins_its_supervisions(read):
    assert read("cuts.jsonl.gz", [cut()]) == [("c", "a b", STEREO[16_000:32_000, 1].tolist())]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "c.jsonl",
            [cut(recording={"transforms": [{"name": "Tempo"}]})],
            r"id 'c': it uses the transforms \['Tempo'\]",
        ),
        ("c.jsonl", [cut(type="MixedCut")], "MixedCut"),
        ("c.jsonl", [cut(recording={"transforms": [{"name": "Resample"}]})], "its kwargs is missing"),
        ("c.jsonl", [cut(start=None)], "line 1, id 'c': its start is missing or null"),
        ("c.jsonl", [cut(channel=[1, 2])], r"the channels \[1, 2\]"),
        ("m.jsonl", '// exported\n{"audio": "a.wav"}\n', "line 1: Expecting"),
        ("m.csv", "audio,start,end,text\na.wav,2,1,x\n", "line 2: end is before the start"),
        ("m.tsv", "client_id\tpath\nc\ta.wav\n", "lacks 1 column.s., 'sentence'"),
        ("c.jsonl", [cut(duration=0.6)], "runs outside the cut"),
        ("c.jsonl", [cut(supervisions=[{"start": 0, "duration": 1, "text": "a", "channel": 0}])], "another channel"),
        ("m.json", [{"audio_filepath": "a.wav", "duration": "1,5", "text": "x"}], "line 1: duration is '1,5'"),
        ("m.json", [{"audio_filepath": "a.wav", "text": "x"}, {"audio_filepath": "a.wav"}], "line 2: it has no text"),
        ("m.json", '{"audio_filepath": "a.wav"}\n\n{"audio_filepath": \n', "line 3: Expecting"),
        ("m.json", '{"u": {"wav": "a.wav"},\n"u": {"wav": "a.wav"}}', "'u' is repeated"),
        ("m.csv", "file,words\na.wav,x\n", "data.manifest.columns"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    "content", ["File Name|Said|From|Secs\na.wav|x|1|2\n", [{"File Name": "a.wav", "Said": "x", "From": 1, "Secs": 2}]]
)
def test_any_table_through_a_map_of_columns(read, content):
    columns = {"audio": "File Name", "text": "Said", "start": "From", "duration": "Secs"}
    assert [row[1:] for row in read("m.txt", content, manifest={"columns": columns})] == [("x", MONO[16_000:48_000])]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("audio,start,end,text\na.wav,1,3,x\n", {}),
        ("audio, From, To, text\na.wav, 1, 3, x\n", {"start": "From", "end": "To"}),
        ([{"audio": "a.wav", "start": 1, "end": 3, "text": "x", "recording_id": "r"}], {}),
    ],
)
def test_a_span_may_be_given_by_its_end(read, content, columns):
    assert [row[1:] for row in read("m.txt", content, manifest={"columns": columns})] == [("x", MONO[16_000:48_000])]


def test_a_mapped_field_that_no_json_row_has_is_refused(read):
    with pytest.raises(DataError, match="has no column 'sayd'"):
        read("m.jsonl", [{"audio": "a.wav", "text": "x", "said": "y"}], manifest={"columns": {"text": "sayd"}})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.tsv", "id\taudio\tn_frames\ttgt_text\tAs Said\na\ta.wav\t160000\tx\ty\n"),
        ("m.csv", "ID,wav,wrd,As Said\na,a.wav,x,y\n"),
        ("m.json", [{"audio_filepath": "a.wav", "text": "x", "As Said": "y"}]),
    ],
)
def test_a_mapped_column_that_a_known_format_lacks_is_refused(read, name, content):
    assert read(name, content, manifest={"columns": {"text": "as said"}})[0][1] == "y"
    with pytest.raises(DataError, match=f"{name} has no column 'as sayd'"):
        read(name, content, manifest={"columns": {"text": "as sayd"}})


def test_json_fields_that_became_ours_can_be_asked_for_and_are_stored_once(read, tmp_path):
    records = [
        {"audio_filepath": "a.wav", "text": "1", "normalized_text": "one", "lang": "en", "offset": 8},
        {"audio_filepath": "a.wav", "normalized_text": "two", "lang": "fr", "offset": 9},
    ]
    rows = read("m.json", records, extras=["lang", "normalized_text", "offset"])
    assert [text for _, text, _ in rows] == ["1", "two"]
    assert read.batch.extras == {"lang": ["en", "fr"], "normalized_text": ["one", "two"], "offset": [8, 9]}
    data = module(tmp_path, train="m.json", mixing={"by": "lang", "weights": {"en": 3}}, cache_dir=tmp_path / "cache")
    draws = np.concatenate(list(data.plan())).tolist()
    assert draws.count(0) > draws.count(1)

    read(
        "n.jsonl",
        [{"audio": "a.wav", "sentence": "A.", "transcription": "y"}],
        extras=["sentence", "transcription"],
        manifest={"ignore": ["transcription"]},
    )
    assert read.batch.extras == {"sentence": ["A."], "transcription": ["y"]}
    assert read_manifest(tmp_path / "n.jsonl").column_names == ["id", "audio", "text", "transcription", "_identity"]


def test_a_lhotse_cut_of_all_channels_is_their_mean_in_any_order(read):
    cuts = [cut(type="MultiCut", channel=[1, 0])]
    assert read("c.jsonl", cuts) == [("c", "a b", STEREO[16_000:32_000].mean(axis=1).tolist())]


def test_lhotses_custom_fields_are_columns(read):
    supervisions = [{"start": n / 2, "duration": 0.5, "text": "x", "custom": {"Origin": "o", "n": n}} for n in (0, 1)]
    custom = {"normalized_text": "y", "last_sample": 5, "label": 1.5}
    rows = read(
        "c.jsonl",
        [cut(supervisions=supervisions, custom=custom)],
        extras=["Origin", "n", "last_sample", "label", "text"],
        manifest={"columns": {"text": "normalized_text"}},
    )
    assert rows == [("c", "y", STEREO[16_000:32_000, 1].tolist())]
    assert read.batch.extras == {"Origin": ["o"], "n": [[0, 1]], "last_sample": [5], "label": [1.5], "text": ["x x"]}


def test_every_format_can_be_named():
    assert {"auto", *FORMATS} == set(typing.get_args(Format))


def test_a_users_own_reader(read):
    def reader(path):
        return [{"audio": name, "text": "x", "start": 9, "duration": 1} for name in path.read_text().split()]

    assert read("list", "a.wav", manifest={"format": reader}) == [("a@9", "x", MONO[144_000:])]


def test_a_librispeech_folder_has_its_lengths_read_once(tmp_path, monkeypatch):
    (chapter := tmp_path / "corpus/train/19/198").mkdir(parents=True)
    for index in range(3):
        soundfile.write(chapter / f"19-198-{index}.flac", noise(8000 * (index + 1)), 16000)
    (chapter / "19-198.trans.txt").write_text("".join(f"19-198-{index} HELLO {index}\n" for index in range(3)))
    batch = only_batch(module(tmp_path / "corpus").train_dataloader())
    assert batch.texts == ["HELLO 2", "HELLO 1", "HELLO 0"] and batch.input_lengths.tolist() == [148, 98, 48]
    monkeypatch.setattr(Locator, "read", None)
    assert [rows.tolist() for rows in module(tmp_path / "corpus", filter={"min_seconds": 1.2}).plan()] == [[2]]
