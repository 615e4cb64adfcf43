"""Evaluation rows that training has too."""

import io
import json
import os
import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from hydra.core.override_parser.overrides_parser import OverridesParser

from speech_datamodule import AudioDataModule, DataError, PredictionWriter, Source, read_manifest
from speech_datamodule.corpus import same_audio
from tests.support.corpora import module, noise, write_split, write_tsv
from tests.support.jobs import Recorder, fit, ids_of, trainer
from tests.support.tools import check, pack


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", [0.3] * 6)
    return tmp_path / "corpus"


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": "a b"} | row) + "\n" for row in rows))


def trained_on(data):
    return sorted(ids_of(data.train_dataloader()))


@pytest.mark.parametrize("role", ["val", "test"])
@pytest.mark.parametrize(
    "spelling", ["train_2.wav", "./other/../train_2.wav", "absolute", "linked/train_2.wav", "alias.wav"]
)
def test_a_shared_file_is_found_however_it_is_named(root, role, spelling):
    (root / "other").mkdir()
    (root / "linked").symlink_to(root)
    (root / "alias.wav").symlink_to(root / "train_2.wav")
    soundfile.write(root / "fresh.wav", noise(4000, 99), 16000)
    path = str(root / "train_2.wav") if spelling == "absolute" else spelling
    write_lines(root / "held.jsonl", [{"id": "x", "audio": path}, {"id": "train0", "audio": "fresh.wav"}])

    with pytest.raises(DataError, match=r"1 of the 2 row.*held.* 1 row.*'train2'.*on_leak=drop.*on_leak=keep"):
        fit(module(root, **{role: "held"}), max_steps=1)
    dropping = module(root, **{role: "held"}, on_leak="drop")
    assert trained_on(dropping) == ["train0", "train1", "train3", "train4", "train5"]
    assert sorted(ids_of(getattr(dropping, f"{role}_dataloader")())) == ["train0", "x"]
    assert len(trained_on(module(root, **{role: "held"}, on_leak="keep"))) == 6


def test_namesakes_in_other_folders_and_the_very_same_source_are_allowed(root):
    write_split(root / "dev", "train", [0.3] * 2)
    write_lines(root / "held.jsonl", [{"id": "train0", "audio": "dev/train_0.wav"}])
    assert len(trained_on(module(root, val="held", test="train.tsv", predict="train"))) == 6


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ({"part": (0, 0.6)}, {"part": (0.5, 1)}),
        ({"where": "speaker != 's0'"}, {"where": "speaker != 's1'"}),
        ({}, {"where": "speaker == 's1'"}),
    ],
)
def test_selections_of_one_manifest_must_not_share_rows(root, train, val):
    write_split(root, "train", [0.1] * 40)
    options = {"train": Source("train", **train), "val": Source("train", name="held", **val)}
    kept = module(root, **options, on_leak="keep")
    training, held = set(trained_on(kept)), set(ids_of(kept.val_dataloader()))
    with pytest.raises(DataError, match=f"{len(training & held)} of the {len(held)} row"):
        module(root, **options).setup("fit")
    assert trained_on(module(root, **options, on_leak="drop")) == sorted(training - held)


def test_only_the_same_span_and_channel_of_a_recording_is_shared(root):
    soundfile.write(root / "long.wav", np.column_stack([noise(64000, 1), noise(64000, 2)]), 16000)
    spans = {"same": (1.004, 0.5, 0), "later": (2, 0.5, 0), "longer": (3, 1, 0), "channel": (0, 0.5, 0)}
    held = [(1.0, 0.5, 0), (2.25, 0.5, 0), (3, 0.5, 0), (0, 0.5, 1)]

    def cut(name, start, seconds, channel):
        return {"id": name, "audio_filepath": "long.wav", "offset": start, "duration": seconds, "channel": channel}

    write_lines(root / "a.json", [cut(name, *span) for name, span in spans.items()])
    write_lines(root / "b.json", [cut(f"held{number}", *span) for number, span in enumerate(held)])
    data = module(
        root, train="a.json", val="b.json", on_leak="drop", extras=["id"], manifest={"columns": {"channel": "channel"}}
    )
    trained = [name for batch in data.train_dataloader() for name in batch.extras["id"]]
    assert sorted(trained) == ["channel", "later", "longer"]


def test_a_whole_file_is_the_span_that_covers_it(root):
    seconds = soundfile.info(root / "train_4.wav").duration
    write_lines(root / "b.json", [{"audio_filepath": "train_4.wav", "offset": 0, "duration": seconds}])
    write_lines(root / "a.jsonl", [{"id": f"u{number}", "audio": f"train_{number}.wav"} for number in (3, 4)])
    assert trained_on(module(root, train="a.jsonl", val="b.json", on_leak="drop")) == ["u3"]


def test_audio_inside_tables_is_compared_too(root):
    def write(name, seeds):
        cells = []
        for seed in seeds:
            soundfile.write(file := io.BytesIO(), noise(4000, seed), 16000, format="WAV")
            cells.append({"bytes": file.getvalue(), "path": "clip.wav"})
        pq.write_table(pa.table({"id": ["a", "b"], "audio": cells, "text": ["x", "y"]}), root / name)

    write("one.parquet", [1, 2])
    write("two.parquet", [3, 2])
    assert trained_on(module(root, train="one.parquet", val="two.parquet", on_leak="drop")) == ["a"]
    in_memory = read_manifest(root / "train.tsv").slice(4)
    with pytest.raises(DataError, match="2 of the 2 row"):
        module(root, val=in_memory).setup("fit")


def test_many_rows_with_few_file_names_are_told_apart_by_their_folders(root, monkeypatch):
    monkeypatch.setattr(same_audio, "MOST_FILES_LOOKED_AT", 3)

    def rows(speakers):
        paths = [f"wav/{speaker}/{video}/001.wav" for speaker in speakers for video in "xy"]
        return [{"id": path, "audio": path, "duration": 1, "text": "a"} for path in paths]

    write_lines(root / "a.jsonl", rows("abcd"))
    write_lines(root / "b.jsonl", rows("de"))
    data = module(root, train="a.jsonl", val="b.jsonl", on_leak="drop")
    assert sorted(np.concatenate(data.plan()).tolist()) == list(range(6))


@pytest.mark.parametrize("column", ["split", "subset"])
def test_a_training_table_that_marks_test_rows_needs_a_where(root, column):
    marks = ["train", "train", "TEST", "dev-clean"]
    write_lines(root / "all.jsonl", [{"id": f"u{n}", "audio": f"train_{n}.wav", column: marks[n]} for n in range(4)])
    for source in ("all", Source("all", where="id != 'u0'")):
        with pytest.raises(DataError, match=f"column {column} marks some rows as 'TEST', 'dev-clean'.*where="):
            module(root, train=source).setup("fit")
    assert trained_on(module(root, train=Source("all", where=f"{column} == 'train'"))) == ["u0", "u1"]


def test_a_checkpoint_is_not_scored_on_rows_that_it_trained_on(root, tmp_path):
    write_lines(root / "one.jsonl", [{"id": "x", "audio": "train_1.wav"}])
    write_lines(root / "two.jsonl", [{"id": "y", "audio": "train_2.wav"}])
    (run := trainer(max_steps=1)).fit(Recorder(), data := module(root, val="one", on_leak="drop"))
    run.save_checkpoint("last.ckpt")

    assert ids_of(type(data).from_checkpoint("last.ckpt", test="one").test_dataloader()) == ["x"]
    assert ids_of(type(data).from_checkpoint("last.ckpt", predict="two").predict_dataloader()) == ["y"]
    with pytest.raises(DataError, match="The checkpoint was trained on them"):
        type(data).from_checkpoint("last.ckpt", test="two").test_dataloader()
    with pytest.raises(DataError, match="The checkpoint was trained on them"):
        trainer().test(Recorder(), module(root, test="two", on_leak="drop"), ckpt_path="last.ckpt")
    os.remove(root / "train.tsv")
    assert ids_of(type(data).from_checkpoint("last.ckpt", test="two").test_dataloader()) == ["y"]


def test_a_pack_cannot_hide_a_leak(root, tmp_path):
    write_lines(root / "held.jsonl", [{"id": "x", "audio": "train_1.wav"}])
    with pytest.raises(DataError, match="on_leak=drop"):
        pack(module(root, val="held"), tmp_path / "pack")
    pack(module(root, val="held", on_leak="drop"), tmp_path / "pack")
    assert trained_on(module(tmp_path / "pack", val="held")) == ["train0", "train2", "train3", "train4", "train5"]


def test_check_drops_the_training_copy_and_no_readable_evaluation_row(root, tmp_path):
    dev = write_split(root, "dev", [0.4, 0.5, 0.6, 0.7])
    shutil.copy(root / "train_3.wav", root / "dev_0.wav")
    soundfile.write(root / "dev_1.wav", np.zeros(8240), 16000)
    (root / "dev_2.wav").write_text("not audio")
    write_tsv(
        root / "dev.tsv", [dev[0] | {"n_frames": 30}, *dev[1:3], dev[3] | {"audio": "train_5.wav", "n_frames": 30}]
    )
    options = {"root": root, "train": "train", "val": "dev", "loader": {"num_workers": 0}}
    summary, _ = check(AudioDataModule(**options), tmp_path / "out")
    data = AudioDataModule(**options, filter={"exclude": tmp_path / "out/exclude.txt"})
    assert trained_on(data) == ["train0", "train1", "train2", "train4"]
    assert sorted(ids_of(data.val_dataloader())) == ["dev0", "dev1", "dev3"]
    assert "1 row(s) with errors are not in exclude.txt" in summary


def test_several_manifests_form_one_evaluation_set(root):
    write_split(root, "dev", [0.3, 0.5])
    write_split(root / "more", "extra", [0.4])
    write_lines(root / "more/extra.jsonl", [{"id": "e", "audio": "extra_0.wav"}])
    data = module(root, val=[Source(["dev", "more/extra.jsonl"], name="both"), "dev"])
    assert data.split_names("val") == ["both", "dev"]
    assert [ids_of(loader) for loader in data.val_dataloader()] == [["dev1", "e", "dev0"], ["dev1", "dev0"]]
    assert len(fit(data, max_epochs=1).batches("val")) == 2

    with pytest.raises(DataError, match="1 of the 1 row"):
        write_lines(root / "leaked.jsonl", [{"id": "e", "audio": "train_0.wav"}])
        module(root, val=Source(["dev", "leaked"])).setup("fit")
    write_tsv(root / "bare.tsv", [{"id": "b", "audio": "dev_0.wav"}])
    with pytest.raises(DataError, match=r"bare.tsv has no text, but another manifest"):
        module(root, val=Source(["dev", "bare"])).setup("fit")


@pytest.mark.parametrize("as_root", [False, True])
def test_a_file_url_is_the_file(root, as_root):
    write_lines(root / "held.jsonl", [{"id": "x", "audio": "train_1.wav" if as_root else f"file://{root}/train_1.wav"}])
    val = Source("held.jsonl", root=f"file://{root}") if as_root else "held"
    assert "train1" not in trained_on(module(root, val=val, on_leak="drop"))


def test_one_manifest_of_a_source_is_not_the_very_same_source(root):
    write_split(root, "dev", [0.3, 0.5])
    both = Source(["train", "dev"], name="both")
    for train, val in [(both, "dev"), ("train", both)]:
        with pytest.raises(DataError, match="on_leak=drop"):
            module(root, train=train, val=val).setup("fit")
    for train, val in [(both, both), (["train", "dev"], both), (["train", "dev"], "dev")]:
        assert len(trained_on(module(root, train=train, val=val))) == 8
    for train in (both, ["train", "dev"]):
        assert trained_on(module(root, train=train, val="dev", on_leak="drop")) == [f"train{n}" for n in range(6)]
    assert len(trained_on(module(root, val="train", on_leak="drop"))) == 6


@pytest.mark.parametrize("marks", [["TRAIN", "TRAIN", "DEV"], ["train-clean", "train-other", "dev-clean"]])
def test_the_suggested_where_can_be_pasted(root, marks):
    write_lines(root / "all.jsonl", [{"id": f"u{n}", "audio": f"train_{n}.wav", "split": marks[n]} for n in range(3)])
    with pytest.raises(DataError) as refusal:
        module(root, train="all").setup("fit")
    (override,) = shlex.split(str(refusal.value).partition("command line with ")[2])
    assert trained_on(module(root, train=OverridesParser.create().parse_overrides([override])[0].value())) == [
        "u0",
        "u1",
    ]


def test_a_checkpoint_is_compared_with_its_own_training_data_wherever_it_is_evaluated(root, tmp_path):
    write_split(root, "dev", [0.3, 0.5])
    write_lines(tmp_path / "other/held.jsonl", [{"id": "x", "audio": str(root / "train_1.wav")}])
    (run := trainer(max_steps=1)).fit(Recorder(), data := module(root))
    run.save_checkpoint("last.ckpt")

    held = str(tmp_path / "other/held.jsonl")
    for overrides in ({"root": tmp_path / "other"}, {"train": None}, {"train": "dev"}):
        with pytest.raises(DataError, match="The checkpoint was trained on them"):
            type(data).from_checkpoint("last.ckpt", test=held, **overrides).test_dataloader()
    with pytest.raises(DataError, match="The checkpoint was trained on them"):
        trainer().test(Recorder(), module(root, train="dev", test=held), ckpt_path="last.ckpt")
    assert len(ids_of(type(data).from_checkpoint("last.ckpt", train=None, test="dev").test_dataloader())) == 2
    assert len(ids_of(type(data).from_checkpoint("last.ckpt", train=None, test="train").test_dataloader())) == 6


@pytest.mark.parametrize("change", ["excluded", "source removed"])
def test_rows_that_were_trained_on_before_a_change_stay_trained_on(root, change):
    write_split(root, "more", [0.3, 0.5])
    write_lines(root / "held.jsonl", [{"id": "x", "audio": "more_1.wav"}])
    (root / "exclude.txt").write_text("more1\n")
    (run := trainer(max_epochs=1)).fit(Recorder(), data := module(root, train=["train", "more"]))
    run.save_checkpoint("first.ckpt")

    later = {"on_change": "new_epoch"}
    if change == "excluded":
        later |= {"train": ["train", "more"], "filter": {"exclude": "exclude.txt"}}
    with pytest.raises(DataError, match="The checkpoint was trained on them"):
        trainer(max_epochs=2).fit(Recorder(), module(root, val="held", **later), ckpt_path="first.ckpt")
    (run := trainer(max_epochs=2)).fit(Recorder(), module(root, **later), ckpt_path="first.ckpt")
    run.save_checkpoint("second.ckpt")
    with pytest.raises(DataError, match="The checkpoint was trained on them"):
        type(data).from_checkpoint("second.ckpt", test="held").test_dataloader()
    assert ids_of(type(data).from_checkpoint("second.ckpt", test="held", on_leak="keep").test_dataloader()) == ["x"]


@pytest.mark.parametrize("line", ["train train u1", "train.jsonl u1"])
def test_an_exclusion_whose_tabs_became_spaces_is_refused(root, line):
    write_lines(root / "train.jsonl", [{"id": f"u{n}", "audio": f"train_{n}.wav"} for n in range(3)])
    (root / "train.tsv").unlink()
    (root / "exclude.txt").write_text(f"{line}\nu2\n")
    with pytest.raises(DataError, match="Separate them with tabs"):
        module(root, filter={"exclude": "exclude.txt"}).setup("fit")


def test_predictions_of_a_joined_set_name_their_manifest(root, tmp_path):
    for number in (1, 2):
        write_lines(root / f"p{number}.jsonl", [{"id": "x", "audio": f"train_{number}.wav"}])
    model = Recorder()
    model.predict_step = lambda batch, batch_idx: batch.rows
    data = module(root, predict=Source(["p1", "p2"], name="both"))
    trainer(callbacks=[PredictionWriter("out.jsonl")]).predict(model, data)
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(line["source"], line["prediction"]) for line in lines] == [("both: p1", 0), ("both: p2", 1)]


def test_a_second_pack_keeps_a_manifest_that_was_edited(root, tmp_path):
    pack(module(root), tmp_path / "pack")
    manifest = pack(module(root), tmp_path / "pack")["train"]
    manifest.write_text(edited := manifest.read_text().replace("train3", "corrected"))
    with pytest.raises(DataError, match="would be overwritten"):
        pack(module(root), tmp_path / "pack")
    assert manifest.read_text() == edited
