"""PredictionWriter's whole transcripts and subtitles."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import srt
import webvtt
from lightning.pytorch import LightningModule

from speech_datamodule import DataError, PredictionWriter, RowError, Source, Task, TaskDataModule, read_manifest
from speech_datamodule.formats import pieces
from speech_datamodule.loader.predictions import text_file
from speech_datamodule.storage import outputs
from tests.support.corpora import module, write_split
from tests.support.extraction import audio_to_predict
from tests.support.jobs import run_ranks, trainer
from tests.support.pairs import write_jsonl

RATE = 16000
# A word is half a second of one value, and the first says which recording it is of.
TALKS = {"a.wav": range(100, 103), "b.wav": range(200, 219), "more/c.wav": range(300, 310)}
WINDOWS = {"seconds": 3, "overlap_seconds": 1}


@pytest.fixture
def root(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.3, 0.4])
    (root / "talks/more").mkdir(parents=True)
    for name, words in TALKS.items():
        soundfile.write(root / "talks" / name, np.array(words, np.int16).repeat(RATE // 2), RATE)
    return root


def plain(values):
    return " ".join(f"w{value}" for value in values)


def stamped(values):
    return "".join(f"<|{place / 2:.2f}|> w{value}<|{place / 2 + 0.5:.2f}|>" for place, value in enumerate(values))


def listed(values):
    return [{"start": place / 2, "end": place / 2 + 0.5, "text": f"w{value}"} for place, value in enumerate(values)]


class Listener(LightningModule):
    def __init__(self, say=stamped, fails_at=None):
        super().__init__()
        self.say = say
        self.fails_at = fails_at
        self.rows = 0

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        if batch_idx == self.fails_at:
            raise KeyError("the model failed")
        batch = (
            batch if isinstance(batch, dict) else {"waves": map(lambda w, n: w[:n], batch.inputs, batch.input_lengths)}
        )
        said = [self.say((wave[:: RATE // 2] * 32768).int().tolist()) for wave in batch["waves"]]
        self.rows += len(said)
        return said


def write(root, path, model=None, data=None, whole=True, predict="talks", **options):
    options = {"windows": WINDOWS, "batching": {"max_rows": 2}, "features": "waveform", "normalize": None} | options
    data = data or module(root, predict=predict, **options)
    runner = trainer(callbacks=[PredictionWriter(path, whole=whole)])
    runner.predict(model or Listener(), data, return_predictions=False)
    if str(path).endswith(".jsonl"):
        return list(map(json.loads, Path(path).read_text().splitlines()))
    return None


def line_of(root, name):
    seconds = len(TALKS[name]) / 2
    place = {"id": name, "start_seconds": 0, "end_seconds": seconds, "audio": str(root / "talks" / name)}
    return place | {"start": 0, "end": seconds, "prediction": plain(TALKS[name]), "segments": listed(TALKS[name])}


def cues_in(path):
    """As other people's parsers read them."""
    if path.suffix == ".srt":
        cues = srt.parse(path.read_text(encoding="utf-8"))
        return [{"start": c.start.total_seconds(), "end": c.end.total_seconds(), "text": c.content} for c in cues]

    def seconds(time):
        return time.in_seconds() + time.milliseconds / 1000

    return [{"start": seconds(c.start_time), "end": seconds(c.end_time), "text": c.text} for c in webvtt.read(path)]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file())


@pytest.mark.parametrize(("say", "windows"), [(stamped, WINDOWS), (listed, WINDOWS), (stamped, {"seconds": 2})])
def test_each_recording_has_one_line_with_each_word_once_at_its_time(root, say, windows, monkeypatch):
    monkeypatch.setattr(text_file, "_BUCKET_BYTES", 300)
    assert write(root, "out.jsonl", Listener(say), windows=windows) == [line_of(root, name) for name in TALKS]


def test_text_with_no_times_is_a_cue_for_each_window(root):
    line = write(root, "out.jsonl", Listener(plain))[2]
    assert line["prediction"] == plain(TALKS["more/c.wav"])
    first, second = line["segments"]
    assert (first["start"], second["end"]) == (0, 5) and 2 <= first["end"] == second["start"] <= 3


def test_with_no_overlap_no_word_is_dropped(root):
    lines = write(root, "out.jsonl", Listener(lambda values: "no no"), windows={"seconds": 2})
    assert [line["prediction"].split() for line in lines] == [["no"] * 2 * windows for windows in (1, 5, 3)]


def test_other_columns_are_kept_for_each_window(root, caplog):
    model = Listener(lambda values: {"text": plain(values), "first": values[0]})
    line = write(root, "out.jsonl", model)[2]
    assert line["text"] == plain(TALKS["more/c.wav"]) and "prediction" not in line
    assert line["windows"] == [{"start": 0, "end": 3, "first": 300}, {"start": 2, "end": 5, "first": 304}]
    write(root, "out/{id}.srt", model)
    assert caplog.text.count("Subtitles have no place for 'first'") == 1


@pytest.mark.parametrize("name", ["out.jsonl", "out.tsv"])
def test_whole_lines_of_spans_are_a_split_and_a_join(root, tmp_path, name):
    (root / "m.csv").write_text("id,audio,start,duration\nx,talks/b.wav,2,7\ny,talks/b.wav,1,1\n")
    write(root, name, predict="m.csv")
    if name == "out.tsv":
        with open(name, newline="") as file:
            assert json.loads(next(csv.DictReader(file, dialect="excel-tab"))["segments"]) == listed(range(204, 218))
    expected = {"x": range(204, 218), "y": range(202, 204)}
    data = module(root, test=str(tmp_path / name), features="waveform", normalize=None, batching={"max_rows": 1})
    found = {batch.ids[0]: (batch.inputs[0] * 32768).tolist() for batch in data.test_dataloader()}
    assert found == {key: np.repeat(values, RATE // 2).tolist() for key, values in expected.items()}
    assert read_manifest(name)["text"].to_pylist() == list(map(plain, expected.values()))
    joined = read_manifest(Source("m.csv", join=tmp_path / name), root=root)
    assert joined["prediction"].to_pylist() == list(map(plain, expected.values()))
    assert "end_seconds" not in joined.column_names


def test_a_whole_line_of_stored_features_names_all_their_frames(root, tmp_path):
    np.save(root / "a.npy", frames := np.random.default_rng(0).random((530, 80), dtype=np.float32))
    (root / "m.tsv").write_text("id\taudio\tn_frames\na\ta.npy\t530\n")
    model = Listener()
    model.predict_step = lambda batch, batch_idx: ["red"] * len(batch)
    write(root, "out.jsonl", model, predict="m", features="fbank", normalize="none", windows={"seconds": 2})
    (batch,) = module(root, test=str(tmp_path / "out.jsonl"), features="fbank", normalize="none").test_dataloader()
    assert np.array_equal(batch.inputs[0], frames) and batch.texts == ["red red red"]


class Middles(Task):
    def load(self, row, draw):
        return row.number, row.audio(start=1.5, seconds=2)

    def collate(self, items):
        ((row, wave),) = items
        return {"rows": [row], "waves": [wave], "start_seconds": [1.5], "end_seconds": [3.5]}


def test_overlapping_crops_of_one_row_are_merged_and_what_no_crop_holds_is_missing(root):
    data = audio_to_predict(root, "talks", crop={"seconds": 2, "evaluation": "windows"})
    assert [line["segments"] for line in write(root, "out.jsonl", data=data)[1:]] == list(map(listed, TALKS.values()))[
        1:
    ]
    data = TaskDataModule(Middles(), predict=root / "talks/more", loader={"num_workers": 0})
    (line,) = write(root, "out.jsonl", data=data)
    assert line["missing"] == [{"start": 0, "end": 1.5}, {"start": 3.5, "end": 5}]


class Failing(Task):
    def load(self, row, draw):
        if (row.id, row.start_seconds) in [("b.wav", 0), ("b.wav", 4), ("b.wav", 6), ("a.wav", 0)]:
            raise RowError("it is damaged")
        return row.number, row.audio()

    def collate(self, items):
        return {"rows": [row for row, _ in items], "waves": [wave for _, wave in items]}


def test_skipped_windows_leave_a_marked_gap(root, tmp_path, caplog):
    def data():
        options = {"windows": WINDOWS, "on_error": "skip", "loader": {"num_workers": 0}}
        return TaskDataModule(Failing(), predict=root / "talks", **options)

    gapped, whole = write(root, "out.jsonl", data=data())
    assert whole == line_of(root, "more/c.wav") and (gapped["start"], gapped["end"]) == (0, 9.5)
    assert gapped["missing"] == [{"start": 0, "end": 2}, {"start": 5, "end": 8}]
    assert gapped["prediction"] == f"[not transcribed] {plain(range(204, 210))} [not transcribed] w216 w217 w218"
    assert gapped["segments"][0] == {"start": 0, "end": 2, "text": None}
    assert "1 transcript(s), such as that of 'b.wav', lack audio" in caplog.text
    write(root, "out/{id}.vtt", data=data())
    assert cues_in(tmp_path / "out/b.wav.vtt")[7] == {"start": 5, "end": 8, "text": "[not transcribed]"}


@pytest.mark.parametrize("suffix", ["srt", "vtt"])
@pytest.mark.parametrize("start", ["", "file://"])
def test_subtitles_go_on_after_a_stop_and_never_replace_an_edited_file(root, tmp_path, suffix, start):
    path = f"{start}{tmp_path}/out/{{id}}.{suffix}"
    with pytest.raises(KeyError):
        write(root, path, Listener(fails_at=2), whole=False)
    write(root, path, model := Listener(), whole=False)
    assert model.rows == 8 - 4 and files_in(tmp_path / "out") == [f"{name}.{suffix}" for name in TALKS]
    assert not list((tmp_path / "out").glob(".*.pieces"))
    for name, words in TALKS.items():
        assert cues_in(tmp_path / f"out/{name}.{suffix}") == listed(words)
    write(root, path, Listener(lambda values: ""))
    edited = tmp_path / f"out/b.wav.{suffix}"
    assert cues_in(edited) == []
    edited.write_text("corrected")
    with pytest.raises(DataError, match=f"out/b.wav.{suffix} would be overwritten"):
        write(root, path, model := Listener())
    assert model.rows == 0 and edited.read_text() == "corrected"


def test_a_stop_between_a_file_and_its_signature_is_no_obstacle(root, tmp_path, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(outputs, "_sign", lambda path: 1 / 0)
        write(root, "out/{id}.srt")
    (tmp_path / "out/b.wav.srt").write_text("my own")
    with pytest.raises(DataError, match=r"b\.wav\.srt would be overwritten"):
        write(root, "out/{id}.srt")
    (tmp_path / "out/b.wav.srt").unlink()
    write(root, "out/{id}.srt", model := Listener())
    assert model.rows == 0 and len(files_in(tmp_path / "out")) == 3


def test_one_file_is_for_one_recording(root, tmp_path):
    with pytest.raises(DataError, match=r"one recording, but there are 3\. Put \{id\}"):
        write(root, "talk.srt", model := Listener())
    assert model.rows == 0 and not list(tmp_path.glob("*talk*"))
    write(root, "talk.srt", predict="talks/b.wav")
    assert cues_in(tmp_path / "talk.srt") == listed(TALKS["b.wav"])


def with_ids(root, ids):
    return write_jsonl(root / "m.jsonl", [{"id": name, "audio": "talks/a.wav"} for name in ids]) and "m.jsonl"


def test_any_id_names_its_own_file_in_the_folder(root, tmp_path):
    ids = ["../up", f"{tmp_path}/abs", "a/b", "a%2Fb", "a//b", "..", ".x.srt.written", "x", "x.srt/y", "c:\\d?", "{id}"]
    ids += ["é" * 200 + "1", "é" * 200 + "2", "talk [1].mp3"]
    write(root, "deep/out/{id}.srt", predict=with_ids(root, ids))
    found = files_in(tmp_path / "deep")
    assert len(found) == len(ids) and sorted(os.listdir(tmp_path)) == ["cache", "corpus", "deep"]
    assert {"out/%2E.%2Fup.srt", "out/a/b.srt", "out/a%252Fb.srt", "out/talk [1].mp3.srt"} <= set(found)
    assert os.listdir(tmp_path / "deep") == ["out"]


def test_recordings_that_would_share_a_file_are_refused(root, tmp_path):
    with pytest.raises(DataError, match=r"'Talk' in m\.jsonl and of 'talk' in m\.jsonl would both be.*more than case"):
        write(root, "out/{id}.srt", predict=with_ids(root, ["Talk", "other", "talk"]))
    sources = [Source("talks", name="one"), Source("talks", name="two")]
    with pytest.raises(DataError, match=r"would both be.*\{source\}/\{id\}\.srt"):
        write(root, "out/{id}.srt", predict=sources)
    write(root, "out/{source}/{id}.srt", predict=sources)
    assert files_in(tmp_path / "out") == [f"{source}/{name}.srt" for source in ("one", "two") for name in TALKS]


def test_no_text_breaks_a_format(root, tmp_path):
    text = "a <b> & c\r\n\r\n \n2\n00:00:01,000 --> 00:00:02,000\nżółć"
    model = Listener(lambda values: [{"start": 0, "end": 1, "text": text, "speaker": "A > B"}, *listed(values)[2:]])
    for name in ("a.srt", "a.vtt"):
        write(root, name, model, predict="talks/a.wav")
    last = {"start": 1, "end": 1.5, "text": "w102"}
    kept = "a <b> & c\n2 00:00:01,000 -> 00:00:02,000\nżółć"
    assert cues_in(tmp_path / "a.srt") == [{"start": 0, "end": 1, "text": kept}, last]
    kept = "a &lt;b&gt; &amp; c\n2\n00:00:01,000 --&gt; 00:00:02,000\nżółć"
    assert cues_in(tmp_path / "a.vtt") == [{"start": 0, "end": 1, "text": kept}, last]
    assert webvtt.read("a.vtt")[0].voice == "A &gt; B"


def test_what_cannot_give_transcripts_is_refused_at_once(root):
    with pytest.raises(DataError, match=r"Name a \.jsonl or \.tsv file, or subtitles"):
        PredictionWriter("codes", whole=True)
    with pytest.raises(DataError, match=r"only \{id\} and \{source\}"):
        PredictionWriter("out/{name}.srt")
    with pytest.raises(DataError, match="which is no text"):
        write(root, "out.jsonl", model := Listener(len))
    assert model.rows == 2


def write_both(root, folder):
    write(root, f"{folder}/{{id}}.vtt")
    return write(root, folder / "all.jsonl")


@pytest.mark.long
def test_ranks_share_a_recordings_windows(root, tmp_path):
    assert run_ranks(3, write_both, root, tmp_path / "out") == [[line_of(root, name) for name in TALKS]] * 3
    assert cues_in(tmp_path / "out/b.wav.vtt") == listed(TALKS["b.wav"])


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_pieces_with_no_end_seconds_gain_them(root, tmp_path, name, monkeypatch):
    content = pieces.piece_content
    with monkeypatch.context() as patched, pytest.raises(KeyError):
        patched.setattr(pieces, "piece_content", lambda table, draws: content(table.drop_columns("end_seconds"), draws))
        write(root, name, Listener(fails_at=2), whole=False)
    lines = write(root, name, whole=False) or pq.read_table(name).sort_by("_row").to_pylist()
    assert [line["end_seconds"] for line in lines] == [1.5, 3, 5, 7, 9, 9.5, 3, 5]
