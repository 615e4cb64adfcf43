import itertools
import random
import unicodedata

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from pyannote.core import Annotation
from pyannote.core import Segment as Turn

from speech_datamodule import PredictionWriter, Source, read_manifest
from speech_datamodule.util.errors import CheckpointError, ManifestError, RowError
from tests.support.corpora import module
from tests.support.jobs import fit, trainer
from tests.support.pages import AnyModel
from tests.support.pairs import Calling, audio_module, loaded, task_module, write_jsonl
from tests.support.recordings import epoch_of, time_of, write_recording, write_recordings
from tests.support.resuming import SaveAt
from tests.support.servers import serving
from tests.support.tools import check, pack

# Recording, start, end, speaker and text. Q talks over P.
TURNS = [
    ("a", 0.5, 3, "P", "one"),
    ("a", 2.5, 4, "Q", 'two "é"'),
    ("a", 6, 9.5, "P", "three"),
    ("b", 1, 2, "R", "four"),
]


def rttm(turns):
    return "".join(
        f"SPEAKER {name} 1 {a} {round(b - a, 3)} <NA> <NA> {who} <NA> <NA>\n" for name, a, b, who, *_ in turns
    )


def stm(turns):
    return "".join(f"{name} 1 {who} {a} {b} {text}\n" for name, a, b, who, text in turns)


def srt(turns):
    def clock(seconds):
        return f"00:00:{seconds:06.3f}".replace(".", ",")

    return "".join(f"{n}\n{clock(a)} --> {clock(b)}\n{text}\n\n" for n, (_, a, b, _, text) in enumerate(turns, 1))


def of(name, turns=TURNS):
    return [turn for turn in turns if turn[0] == name]


def expected(speakers=True, texts=True):
    return {
        name: [(a, b, who if speakers else None, text if texts else None) for _, a, b, who, text in of(name)]
        for name in "ab"
    }


def segments_of(root, source, **options):
    found = loaded(root, lambda row, _: row.segments, source, **options)
    return {
        name.removesuffix(".wav"): [(round(one.start, 6), round(one.end, 6), one.speaker, one.text) for one in some]
        for name, some in found.items()
    }


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "corpus"
    for name, seconds in (("a", 10), ("b", 3)):
        write_recording(root / "audio" / f"{name}.wav", seconds)
    (root / "all.rttm").write_text(rttm(TURNS[::-1]))
    (root / "all.stm").write_text(stm(TURNS), encoding="utf-8")
    return root


def write_kaldi(root):
    folder = root / "kaldi"
    folder.mkdir()
    (folder / "wav.scp").write_text("".join(f"rec-{name} {root}/audio/{name}.wav\n" for name in "ab"))
    for file, line in (("segments", "rec-{0} {1} {2}"), ("utt2spk", "{3}"), ("text", "{4}")):
        lines = [f"u{number} {line.format(*turn)}\n" for number, turn in enumerate(TURNS)]
        (folder / file).write_text("".join(lines), encoding="utf-8")
    return folder


def lhotse_cuts(root):
    recordings = RecordingSet.from_recordings(Recording.from_file(root / f"audio/{name}.wav") for name in "ab")
    supervisions = SupervisionSet.from_segments(
        SupervisionSegment(f"u{number}", name, a, b - a, speaker=who, text=text)
        for number, (name, a, b, who, text) in enumerate(TURNS)
    )
    recordings.to_file(root / "recordings.jsonl")
    supervisions.to_file(root / "supervisions.jsonl")
    return CutSet.from_manifests(recordings, supervisions).modify_ids(lambda name: name[0]).to_eager()


def test_one_file_names_its_recordings(root):
    assert segments_of(root, Source("audio", segments="all.rttm")) == expected(texts=False)
    assert segments_of(root, {"path": "audio", "segments": root / "all.stm"}) == expected()


@pytest.mark.parametrize(("folder", "given"), [("audio", ".srt"), ("subs", "subs"), ("subs", "subs/*.srt")])
def test_a_file_for_each_recording(root, folder, given):
    (root / folder).mkdir(exist_ok=True)
    for name in "ab":
        (root / folder / f"{name}.srt").write_text(srt(of(name)), encoding="utf-8")
    assert segments_of(root, Source("audio", segments=given)) == expected(speakers=False)


def test_files_by_url(root):
    for name in "ab":
        (root / f"audio/{name}.srt").write_text(srt(of(name)), encoding="utf-8")
    write_jsonl(root / "talks.jsonl", [{"id": name, "audio": f"audio/{name}.wav"} for name in "ab"])
    with serving(root) as server:
        assert segments_of(server.url, Source("talks.jsonl", segments="all.stm")) == expected()
        assert segments_of(server.url, Source("talks.jsonl", segments=".srt")) == expected(speakers=False)


def test_the_only_recording_takes_a_file_of_any_name(root):
    (root / "english.srt").write_text(srt(of("b")))
    assert list(segments_of(root, Source("audio/b.wav", segments="english.srt")).values()) == [[(1, 2, None, "four")]]


def test_a_name_matches_however_its_accents_are_stored(root):
    write_recording(root / "other" / unicodedata.normalize("NFD", "é.wav"), 3)
    (root / "other.rttm").write_text(rttm([("é", 1, 2, "P")]), encoding="utf-8")
    assert list(segments_of(root, Source("other", segments="other.rttm")).values()) == [[(1, 2, "P", None)]]


@pytest.mark.parametrize(
    "cell",
    [
        lambda some: [{"start": a, "end": b, "speaker": who, "text": text} for _, a, b, who, text in some],
        lambda some: [
            {"offset": a, "duration": b - a, "spk": who, "text": t, "id": 1} for _, a, b, who, t in some[::-1]
        ],
        lambda some: dict(zip(["start", "end", "speaker", "text"], list(zip(*some, strict=True))[1:], strict=True)),
    ],
)
def test_a_list_in_a_cell_of_json_or_parquet(root, cell):
    write_jsonl(root / "talks.jsonl", [{"id": n, "audio": f"audio/{n}.wav", "segments": cell(of(n))} for n in "ab"])
    assert segments_of(root, "talks") == expected()
    pq.write_table(read_manifest("talks", root=root), root / "saved.parquet")
    assert segments_of(root, "saved.parquet") == expected()


def test_segments_go_with_an_exported_table_and_into_a_pack(root, tmp_path):
    source = Source("audio", name="talks", segments="all.stm")
    assert segments_of(root, read_manifest(source, root=root)) == expected()
    pack(audio_module(root, train=source, extras=["segments"]), tmp_path / "pack")
    assert segments_of(tmp_path / "pack", "talks") == expected()
    assert segments_of(tmp_path / "pack", Source("talks", segments=root / "all.rttm")) == expected(texts=False)


def test_a_folder_of_subtitles_may_mirror_that_of_the_audio(root):
    for name in "ab":
        write_recording(root / f"nested/{name}/talk.wav", 10)
        (root / f"subs/{name}").mkdir(parents=True)
        (root / f"subs/{name}/talk.srt").write_text(srt(of(name)), encoding="utf-8")
    found = segments_of(root, Source("nested", segments="subs"))
    assert found == {f"{name}/talk": some for name, some in expected(speakers=False).items()}


def test_a_recording_that_holds_a_span_of_evaluation_is_a_leak(root):
    (root / "dev.uem").write_text("a 1 8 10\n")
    (root / "train.uem").write_text("a 1 0 8\nb 1 0 3\n")
    options = {"val": Source("audio", name="dev", segments="dev.uem"), "windows": {"seconds": 2}}
    with pytest.raises(ManifestError, match=r"or overlap, 1 row.*a\.wav"):
        audio_module(root, train="audio", **options).train_dataloader()
    assert set(audio_module(root, train="audio", on_leak="drop", **options).batch_at().ids) == {"b.wav"}
    assert len(audio_module(root, train=Source("audio", segments="train.uem"), **options).train_dataloader()) == 2


def test_text_that_is_in_segments_or_in_spans_within_a_uem_is_used(root):
    (root / "all.uem").write_text("rec-a 1 0 5\nrec-b 1 0 3\n")
    texts = module(root, train=Source(write_kaldi(root), segments="all.uem")).batch_at().texts
    assert sorted(texts) == ["four", "one", 'two "é"']
    write_jsonl(root / "b.jsonl", [{"audio": "audio/b.wav", "segments": [{"start": 1, "end": 2, "text": "four"}]}])
    assert module(root, train="b.jsonl").batch_at().texts == ["four"]


def test_spans_are_their_own_segments_or_those_of_their_recording(root):
    write_kaldi(root)
    assert segments_of(root, "kaldi") == {
        "u0": [(0, 2.5, "P", "one"), (2, 2.5, "Q", 'two "é"')],
        "u1": [(0, 0.5, "P", "one"), (0, 1.5, "Q", 'two "é"')],
        "u2": [(0, 3.5, "P", "three")],
        "u3": [(0, 1, "R", "four")],
    }
    assert segments_of(root, Source("kaldi", segments="rows")) == {f"rec-{n}": some for n, some in expected().items()}


def test_a_file_gives_spans_their_part_of_it_by_recording_or_by_row(root):
    write_kaldi(root)
    (root / "words.ctm").write_text("rec-a 1 6.5 1 six\nu3 1 0.25 0.5 four\n")
    found = segments_of(root, Source("kaldi", segments="words.ctm"))
    assert found == {"u0": [], "u1": [], "u2": [(0.5, 1.5, None, "six")], "u3": [(0.25, 0.75, None, "four")]}


def test_lhotses_supervisions(root):
    cuts = lhotse_cuts(root)
    cuts.to_file(root / "cuts.jsonl")
    assert segments_of(root, "cuts.jsonl") == expected()
    assert segments_of(root, Source("supervisions.jsonl", segments="rows")) == expected()
    (cuts.subset(first=1) + cuts.subset(last=1).trim_to_supervisions()).to_file(root / "mixed.jsonl")
    assert segments_of(root, "mixed.jsonl") == {"a": expected()["a"], "u3": [(0, 1, "R", "four")]}


@pytest.mark.parametrize("hop", [None, 1.5])
def test_lhotses_windows_have_their_supervisions_and_long_form_serves_each_once(root, hop):
    cuts = lhotse_cuts(root).cut_into_windows(2.75, hop=hop).to_eager()
    cuts.to_file(root / "cuts.jsonl")
    assert segments_of(root, "cuts.jsonl") == {
        cut.id: [(max(s.start, 0), min(s.end, cut.duration), s.speaker, s.text) for s in cut.supervisions]
        for cut in cuts
    }
    assert segments_of(root, Source("cuts.jsonl", segments="rows")) == expected()
    (root / "shar").mkdir()
    cuts.to_shar(root / "shar", fields={"recording": "wav"})
    pack(audio_module(root, train="cuts.jsonl", extras=["segments"]), root / "pack")
    assert segments_of(root, "shar") == segments_of(root / "pack", "cuts") == segments_of(root, "cuts.jsonl")
    with pytest.raises(ManifestError, match=r"runs outside the cut.*long_form"):
        module(root, train="cuts.jsonl").train_dataloader()
    batch = module(root, train="cuts.jsonl", long_form={"seconds": 30}, features="waveform").batch_at(index=0)
    assert (batch.texts, batch.start_seconds) == (['one two "é" three', "four"], [0.5, 1])
    assert batch.input_lengths.tolist() == [9 * 16000, 16000]


def test_a_supervision_whose_audio_is_partly_in_another_split_is_left_out(root, caplog):
    lhotse_cuts(root).cut_into_windows(8).subset(first=1).to_file(root / "cuts.jsonl")
    assert module(root, train="cuts.jsonl", long_form={"seconds": 30}).batch_at(index=0).texts == ['one two "é"']
    assert "1 of the 3 segments" in caplog.text


def test_a_window_has_its_part_of_the_segments(root):
    def load(row, _):
        return row.start_seconds, [(one.start, one.end, one.speaker, one.is_whole) for one in row.segments]

    source = Source("audio", segments="all.stm", where="id == 'a.wav'")
    data = task_module(root, Calling(load), train=source, windows={"seconds": 3, "train": True})
    for start, found in (window for epoch in range(5) for batch in epoch_of(data, epoch) for window in batch):
        inside = [(a - start, b - start, who) for _, a, b, who, _ in of("a") if b > start and a < start + 3]
        assert found == [(max(a, 0), min(b, 3), who, a >= -0.02 and b <= 3.02) for a, b, who in inside]


def test_a_uem_limits_the_rows_to_its_regions(root, caplog):
    (root / "all.uem").write_text("a 1 0 2\na 1 1.5 2.75\na 1 7 10.2\n")
    data = audio_module(root, val=Source("audio", segments=["all.rttm", "all.uem"]), activity={"rate": 4}, train=None)
    (batch,) = data.val_dataloader()
    assert (batch.ids, batch.start_seconds, batch.end_seconds) == (["a.wav"] * 2, [7, 0], [10, 2.75])
    assert [time_of(samples[0]) for samples in batch.inputs] == [7, 0]
    assert batch.speakers == [["P"], ["P", "Q"]] and "no region of 1 of the 2" in caplog.text


def test_for_speech_to_text_each_segment_is_a_row(root):
    source = Source("audio", segments="all.stm")
    data = module(root, train=source, features="waveform", normalize=None, batching={"max_rows": 4})
    (batch,) = epoch_of(data, 0)
    found = zip(batch.ids, batch.start_seconds, batch.inputs, batch.input_lengths, batch.texts, strict=True)
    assert sorted((name, start, time_of(x[0]), start + n / 16000, text) for name, start, x, n, text in found) == [
        (f"{name}.wav", a, a, b, text) for name, a, b, _, text in TURNS
    ]
    assert data.speakers == {"P": 0, "Q": 1, "R": 2} and not check(data, root / "found")[1]
    chosen = module(root, train=Source("audio", segments="all.stm", where="speaker == 'P' and seconds > 3"))
    assert chosen.batch_at(index=0).texts == ["three"]


def test_a_diarizers_turns_give_a_whole_transcript_that_can_be_trained_on(root):
    model = AnyModel()
    model.predict_step = lambda batch, batch_idx=0: [f"yes at {start:g} yes" for start in batch.start_seconds]
    data = module(root, train=Source("audio", segments="all.stm"), predict=Source("audio", segments="all.rttm"))
    trainer(callbacks=[PredictionWriter(root / "whole.jsonl", whole=True)]).predict(model, data)
    said = {
        name: [(a, b, who if name == "a" else None, f"yes at {a:g} yes") for _, a, b, who, _ in of(name)]
        for name in "ab"
    }
    assert segments_of(root, "whole.jsonl") == said
    batch = module(root, train="whole.jsonl", long_form={"seconds": 30}).batch_at()
    assert "yes at 1 yes" in batch.texts


def test_a_part_keeps_a_recordings_segments_together(root):
    for part in ((0, 0.5), (0.5, 1)):
        rows = [{"audio": write_recording(root / f"r{n}.wav", 1)} for n in range(8)]
        write_jsonl(root / "many.jsonl", rows)
        (root / "many.stm").write_text(stm([(f"r{n}", a, a + 0.4, "P", "a") for n in range(8) for a in (0, 0.5)]))
        data = module(root, train=Source("many.jsonl", segments="many.stm", part=part))
        ids = sorted(name for batch in epoch_of(data, 0) for name in batch.ids)
        assert ids == sorted(2 * read_manifest(Source("many.jsonl", part=part), root=root)["id"].to_pylist())


def test_long_form_stops_at_speech_with_no_text(root):
    turns = [("a", 0, 1, "P", "x"), ("a", 1, 2, "P", "ignore_time_segment_in_scoring"), ("a", 2, 3, "P", "y")]
    (root / "all.stm").write_text(stm([*turns, ("a", 3, 4, "Q", "z")]))
    data = module(root, train=Source("audio", segments="all.stm"), long_form={"seconds": 30})
    assert data.batch_at(index=0).texts == ["y z", "x"]


def test_a_recording_that_cannot_be_read_is_a_bad_row_and_does_not_vanish(root):
    (root / "audio/b.wav").write_bytes(b"broken")
    with pytest.raises(RowError, match=r"b.wav"):
        epoch_of(module(root, train=Source("audio", segments="all.stm")), 0)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (("c", 0, 1, "P"), r"all\.rttm, line 5: .* has no recording 'c'.*on_unknown"),
        (("b", 2, 3.6, "P"), r"all\.rttm, line 5: it runs from 2 to 3\.6 s, but its audio ends at 3 s .*b\.wav"),
    ],
)
@pytest.mark.parametrize("split", ["audio", "kaldi"])
def test_a_segment_with_no_place_is_an_error(root, turn, message, split):
    write_kaldi(root)
    (root / "all.rttm").write_text(rttm([*TURNS, turn]))
    with pytest.raises(ManifestError, match=message if split == "audio" else message.removesuffix(r" .*b\.wav")):
        read_manifest(Source(split, segments="all.rttm"), root=root)


def test_a_file_may_cover_other_splits_if_that_is_said(root):
    source = Source("audio/b.wav", segments={"path": "all.stm", "on_unknown": "ignore"})
    assert list(segments_of(root, source).values()) == [expected()["b"]]


def test_a_name_that_fits_two_files_and_a_folder_of_two_kinds_are_refused(root):
    write_recording(root / "audio/more/a.wav", 10)
    (root / "all.rttm").write_text(rttm(of("a")))
    with pytest.raises(ManifestError, match="'a' could be several recordings"):
        read_manifest(Source("audio", segments="all.rttm"), root=root)
    with pytest.raises(ManifestError, match=r"\.rttm and \.stm files. Choose one kind"):
        read_manifest(Source("audio", segments=root), root=root)
    for given in ("none.rttm", ".vtt"):
        with pytest.raises(ManifestError, match="Check the"):
            read_manifest(Source("audio", segments=given), root=root)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (["hello"], "its segments are"),
        ([{"start": 1}], "needs a start, and an end"),
        ([{"start": 2, "end": 1}], "does not end after it starts"),
        ([{"start": 1000, "end": 2000}], "outside its audio. Write seconds"),
    ],
)
def test_a_bad_cell_is_named_only_if_segments_are_asked_for(root, cell, message):
    write_jsonl(root / "talks.jsonl", [{"id": "b", "audio": "audio/b.wav", "segments": cell}])
    assert loaded(root, lambda row, _: row["segments"], "talks") == {"b": cell}
    with pytest.raises(ManifestError, match=f"talks.jsonl, id 'b'.*{message}"):
        segments_of(root, "talks")


def test_a_resume_notices_changed_segments(root, tmp_path):
    def make():
        return audio_module(root, train=Source("audio", segments="all.rttm"), activity={"rate": 10})

    saver = SaveAt(tmp_path)
    fit(make(), max_steps=1, callbacks=[saver])
    fit(make(), *saver.saved, max_steps=2)
    (root / "all.rttm").write_text(rttm(TURNS[1:]))
    with pytest.raises(CheckpointError, match="differs in its segments"):
        fit(make(), *saver.saved, max_steps=2)


@pytest.mark.parametrize(
    ("rate", "cutting"),
    [(50, {"windows": {"seconds": 5}}), (12.5, {"windows": {"seconds": 7.3}}), (100, {"crop": {"seconds": 4}})],
)
def test_activity_equals_pyannotes(tmp_path, rate, cutting):
    rng = random.Random(0)
    write_recordings(tmp_path, "train", [41.37, 3.1])
    turns = []
    for name, seconds, count in (("train0", 39, 50), ("train1", 1, 2)):
        starts = [round(rng.uniform(0, seconds), 2) for _ in range(count)]
        turns += [(name, a, a + round(rng.uniform(0.01, 2), 2), rng.choice("PQRS")) for a in starts]
    (tmp_path / "all.rttm").write_text(rttm(turns))
    annotations = {"train0": Annotation(), "train1": Annotation()}
    for track, (_, name, _, start, seconds, _, _, speaker, *_) in enumerate(map(str.split, rttm(turns).splitlines())):
        annotations[name][Turn(float(start), float(start) + float(seconds)), track] = speaker
    source = Source("train", segments="all.rttm")
    data = audio_module(tmp_path, train=source, val=source, activity={"rate": rate}, **cutting)
    for batch in itertools.chain(*(epoch_of(data, epoch) for epoch in range(4)), data.val_dataloader()):
        for place, name in enumerate(batch.ids):
            start, seconds = batch.start_seconds[place], int(batch.sample_lengths[place]) / 16000
            theirs = annotations[name].discretize(Turn(start, start + seconds), resolution=1 / rate, duration=seconds)
            frames, speakers = theirs.data.shape
            assert (batch.speakers[place], batch.activity_lengths[place]) == (theirs.labels, frames)
            np.testing.assert_array_equal(batch.activity[place, :frames, :speakers], theirs.data)
            assert batch.activity[place].sum() == theirs.data.sum()


def test_activity_is_that_of_the_channels_that_are_served(tmp_path):
    soundfile.write(tmp_path / "call.wav", np.full((64000, 2), [0.25, -0.5]), 16000)
    (tmp_path / "call.stm").write_text("call A P 0.1 1.9 hello\ncall B Q 1.1 3.9 yes\n")

    def batch(source=(), **options):
        train = Source("call.wav", segments=".stm", **dict(source))
        return audio_module(tmp_path, train=train, activity={"rate": 1, **options.pop("most", {})}, **options).batch_at(
            index=0
        )

    both = batch(channels="all")
    assert both.inputs.shape == (1, 2, 64000) and both.activity[0].T.tolist() == [[1, 1, 0, 0], [0, 1, 1, 1]]
    assert batch(channels=1).speakers == batch({"constants": {"channel": 1}}).speakers == [["Q"]]
    assert batch(most={"max_speakers": 1}).speakers == [["Q"]]
    assert batch(most={"max_speakers": 3}).activity.shape == (1, 4, 3)
    rows = module(tmp_path, train=Source("call.wav", segments=".stm"), features="waveform", normalize=None)
    spoken = rows.batch_at(index=0)
    assert (spoken.texts, spoken.inputs[:, 0].tolist()) == (["yes", "hello"], [-0.5, 0.25])


def test_a_recording_that_nobody_annotated_is_not_taken_for_silence(root):
    (root / "all.rttm").write_text(rttm(of("a")))
    with pytest.raises(ManifestError, match=r"b.wav' has no segments"):
        audio_module(root, train=Source("audio", segments="all.rttm"), activity={"rate": 10}).train_dataloader()
    with pytest.raises(ManifestError, match="segments='rows'"):
        audio_module(root, train=write_kaldi(root), activity={"rate": 10}).train_dataloader()
    (root / "all.uem").write_text("b 1 0 3\n")
    silent = audio_module(root, train=Source("audio", segments=["all.rttm", "all.uem"]), activity={"rate": 10})
    assert silent.batch_at(index=0).activity.tolist() == [[[0]] * 30]
    unlabelled = audio_module(root, train=None, predict="audio", activity={"rate": 10}, windows={"seconds": 4})
    assert [batch.activity for batch in unlabelled.predict_dataloader()] == [None, None]
    partly = audio_module(root, train=None, predict=Source("audio", segments="all.rttm"), activity={"rate": 10})
    assert {batch.activity for batch in partly.predict_dataloader()} == {None}


def test_your_own_task_is_not_told_that_such_a_recording_is_silent(root):
    (root / "all.rttm").write_text(rttm(of("a")))
    with pytest.raises(RowError, match=r"b.wav'.*it has no segments"):
        segments_of(root, Source("audio", segments="all.rttm"))
    (root / "all.uem").write_text("b 1 0 3\n")
    assert segments_of(root, Source("audio", segments=["all.rttm", "all.uem"])) == {"b": []}
