import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import soundfile

from speech_datamodule import (
    AudioDataModule,
    DataError,
    KaldiChunkDataModule,
    Manifest,
    Noise,
    Source,
    SpeechToTextDataModule,
    TextToSpeechDataModule,
    compose_datamodule,
    read_manifest,
)
from tests.support.corpora import assert_same_batches, module, noise, only_batch, varied, write_split, write_tsv
from tests.support.jobs import Recorder, fit, ids_of, run_python, trainer
from tests.support.remote_data import put, table_of, wav
from tests.support.servers import serving

GOOD = [f"all{n}" for n in range(12) if n % 4 >= 2]
POOR = [f"all{n}" for n in range(12) if n % 4 < 2]


@pytest.fixture
def root(tmp_path):
    """all.tsv has every row. good.tsv has those with two votes or more, which differ in text and speaker."""
    rows = [row | {"votes": n % 4} for n, row in enumerate(write_split(tmp_path / "corpus", "all", varied(12)))]
    rows = [row if row["votes"] >= 2 else row | {"tgt_text": "QXZ", "speaker": "other"} for row in rows]
    write_tsv(tmp_path / "corpus/all.tsv", rows)
    write_tsv(tmp_path / "corpus/good.tsv", [row for row in rows if row["votes"] >= 2])
    return tmp_path / "corpus"


def test_rows_left_out_reach_neither_the_tokenizer_the_statistics_nor_the_speakers(root):
    for name in POOR:
        (root / f"{name.replace('all', 'all_')}.wav").unlink()
    chosen, by_hand = (
        module(root, train=one, normalize="global") for one in (Source("all", where="votes >= 2"), "good")
    )
    assert chosen.vocab_size == by_hand.vocab_size and chosen.tokenizer.unk_id in chosen.tokenizer.encode("Q")
    assert chosen.speakers == by_hand.speakers and "other" not in chosen.speakers
    assert_same_batches(fit(chosen, max_epochs=1).batches(), fit(by_hand, max_epochs=1).batches())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SpeechToTextDataModule, {"tokenizer": {"model_type": "char"}}),
        (KaldiChunkDataModule, {}),
        (AudioDataModule, {}),
        (TextToSpeechDataModule, {"normalize": False}),
    ],
)
def test_every_datamodule_with_manifests_takes_sources(root, kind, options):
    good, best = Source("all.tsv", where="votes >= 2"), {"path": "all.tsv", "name": "best", "where": "votes == 3"}
    data = kind(root=root, train=good, val=[good, best], on_leak="keep", loader={"num_workers": 0}, **options)
    assert data.split_names("val") == ["all.tsv", "best"] and data.split_names("test") == []
    assert [sorted(ids_of(loader)) for loader in data.val_dataloader()] == [sorted(GOOD), sorted(GOOD[1::2])]
    assert set(ids_of(data.train_dataloader())) == set(GOOD)


def test_two_unnamed_sources_of_one_file_are_numbered_and_two_of_one_name_are_refused(root):
    halves = [Source("all", part=(0, 0.5)), Source("all", part=(0.5, 1))]
    data = module(root, train=halves[0], val=halves)
    assert data.split_names("val") == ["all", "all#2"]
    assert sorted(ids_of(batch for loader in data.val_dataloader() for batch in loader)) == sorted(GOOD + POOR)
    with pytest.raises(DataError, match=r"Two different sources in data.val are named 'x'"):
        module(root, val=[Source("all", name="x"), Source("good", name="x")])


def test_constants_are_columns_and_names_take_mixing_weights(root):
    train = [
        Source("all", name="fr", where="votes >= 2", constants={"language": "fr", "task": "translate"}),
        Source("all", name="de", where="votes < 2", constants={"language": "de", "task": "transcribe"}),
    ]
    batch = only_batch(module(root, train=train, extras=["task"]).train_dataloader())
    expected = dict.fromkeys(GOOD, ("fr", "translate")) | dict.fromkeys(POOR, ("de", "transcribe"))
    assert dict(zip(batch.ids, zip(batch.target_languages, batch.extras["task"], strict=True), strict=True)) == expected
    without_german = module(root, train=train, mixing={"by": "split", "weights": {"de": 0}})
    assert set(ids_of(without_german.train_dataloader())) == set(GOOD)


def test_a_root_and_a_map_of_columns_stay_with_their_source(root, tmp_path):
    (other := tmp_path / "other").mkdir()
    soundfile.write(other / "all_0.wav", samples := noise(4000, 99), 16000)
    (other / "m.csv").write_text("file,said\nall_0.wav,red\n")
    source = Source("m.csv", root=other, manifest=Manifest(columns={"audio": "file", "text": "said"}))
    ours, theirs = module(root, train="all", val=["good", source], on_leak="keep", features="waveform").val_dataloader()
    assert sorted(ids_of(ours)) == sorted(GOOD) and only_batch(theirs).texts == ["red"]
    assert np.array_equal(only_batch(theirs).inputs[0] * 32768, samples)


def test_the_format_of_the_corpus_is_not_forced_on_the_noise(root):
    soundfile.write(root / "hum.wav", np.full(8000, 0.25), 16000)
    (root / "noise.jsonl").write_text(json.dumps({"audio_filepath": "hum.wav", "duration": 0.5}))
    options = {"train": "good", "features": "waveform", "manifest": {"format": "fairseq"}}
    clean = only_batch(module(root, **options).train_dataloader())
    noisy = only_batch(module(root, augment=[Noise(manifest="noise.jsonl")], **options).train_dataloader())
    added = (noisy.inputs - clean.inputs)[:, :3000]
    assert added.min() > 0.001 and added.std(dim=1).max() < 1e-6


def test_sources_from_hydra(root):
    data = compose_datamodule(
        f"data.root={root}",
        "data.train=[{path: all, where: \"votes >= 2 and speaker in ['s0', 's1', 's2']\"}]",
        "data.val=[good, {path: all, name: poor, where: 'votes < 2', part: [0, 1], by: speaker}]",
        "data.on_leak=keep",
        "data.tokenizer.model_type=char",
        "data.loader.num_workers=0",
    )
    assert sorted(ids_of(data.train_dataloader())) == sorted(GOOD) and data.split_names("val") == ["good", "poor"]
    assert sorted(ids_of(data.val_dataloader()[1])) == sorted(POOR)
    with pytest.raises(DataError, match=r"wher.*where"):
        compose_datamodule("data.train=[{path: all, wher: 'votes < 2'}]")


@pytest.mark.long
def test_sources_from_lightning_cli(root, tmp_path):
    (tmp_path / "main.py").write_text(
        "from lightning.pytorch.cli import LightningCLI\n"
        "from speech_datamodule import SpeechToTextDataModule\n"
        "from tests.support.jobs import Recorder, ids_of\n"
        "cli = LightningCLI(Recorder, SpeechToTextDataModule)\n"
        "served = [sorted(ids_of(cli.model.batches(kind))) for kind in ('train', 'val')]\n"
        "print(served, cli.datamodule.split_names('val'))"
    )
    train = [{"path": "all", "where": "votes >= 2", "part": [0, 1], "manifest": {"format": "fairseq"}}]
    data = {"root": str(root), "train": train, "tokenizer": {"model_type": "char"}, "loader": {"num_workers": 0}}
    data["on_leak"] = "keep"
    settings = {"data": data, "trainer": {"max_epochs": 1, "num_sanity_val_steps": 0, "enable_progress_bar": False}}
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    expected = f"{[sorted(GOOD), sorted(GOOD + GOOD + POOR)]} ['good', 'all']"
    first = run_python("main.py", "fit", "--config=run.yaml", "--data.val=[good, all]")
    assert first.stdout.endswith(expected + "\n"), first.stderr
    (checkpoint,) = tmp_path.glob("lightning_logs/*/checkpoints/*")
    again = run_python(
        "main.py",
        "fit",
        "--config=lightning_logs/version_0/config.yaml",
        "--trainer.max_epochs=2",
        f"--ckpt_path={checkpoint}",
    )
    assert again.stdout.endswith(expected + "\n"), again.stderr


def test_a_selection_resumes_exactly_and_a_changed_one_is_named(root, tmp_path):
    def make(where="votes >= 1"):
        return module(root, train=Source("all", where=where, part=(0, 0.9)), batching={"max_rows": 3})

    runner = trainer(max_steps=1)
    runner.fit(Recorder(), datamodule=make())
    runner.save_checkpoint(path := tmp_path / "one.ckpt")
    whole = fit(make(), max_epochs=2).batches()
    for data in (make(), SpeechToTextDataModule.from_checkpoint(path)):
        assert_same_batches(fit(data, ckpt_path=path, max_epochs=2).batches(), whole[1:])
    with pytest.raises(DataError, match="all had 9 rows and has 6"):
        fit(make("votes >= 2"), ckpt_path=path, max_epochs=2)


def test_a_table_can_be_read_changed_and_served(root, tmp_path):
    table = read_manifest("all", root=root)
    assert table["votes"].to_pylist() == [n % 4 for n in range(12)]
    table = table.filter(pc.field("votes") >= 2)
    # With no root, since the table's paths are absolute.
    assert_same_batches(
        module(tmp_path / "none", train=table).train_dataloader(), module(root, train="good").train_dataloader()
    )
    loud = table.set_column(table.column_names.index("text"), "text", pc.utf8_upper(table["text"]))
    assert sorted(only_batch(module(root, train=Source(loud)).train_dataloader()).texts) == sorted(
        loud["text"].to_pylist()
    )


def test_a_checkpoint_does_not_hold_a_table_but_notices_that_it_changed(root, tmp_path):
    table, runner = read_manifest("all", root=root), trainer(max_steps=1)
    runner.fit(Recorder(), datamodule=module(root, train=table, batching={"max_rows": 3}))
    runner.save_checkpoint(path := tmp_path / "one.ckpt")
    again = SpeechToTextDataModule.from_checkpoint(path, train=table)
    assert len(fit(again, ckpt_path=path, max_epochs=1).batches()) == 3
    with pytest.raises(DataError, match="rows"):
        fit(SpeechToTextDataModule.from_checkpoint(path, train=table.slice(1)), ckpt_path=path, max_epochs=1)
    with pytest.raises(DataError, match="Pass it again"):
        SpeechToTextDataModule.from_checkpoint(path)
    assert SpeechToTextDataModule.from_checkpoint(path, train=None).vocab_size == again.vocab_size


@pytest.mark.parametrize(
    "form",
    [
        "nemo_offsets.json",
        "speechbrain.csv",
        "hub.parquet",
        "common_voice/dev.tsv",
        "lhotse_cuts.jsonl.gz",
        "kaldi_segments",
    ],
)
def test_the_table_of_a_real_manifest_serves_the_same_batches(reference, tmp_path, form):
    root, form = reference / "prompts", f"formats/{form}"
    batches = [
        module(root, train=one, features="waveform", cache_dir=tmp_path).train_dataloader()
        for one in (form, read_manifest(form, root=root))
    ]
    assert_same_batches(*batches)


def test_two_parts_of_one_manifest_are_told_apart_in_reports(root):
    data = module(root, train=Source("all", part=(0, 0.5)), val=Source("all", part=(0.5, 1)))
    assert list(data.coverage()) == ["all", "all (val)"]


def test_mistakes_in_naming_a_source_are_explained(root):
    with pytest.raises(TypeError, match=r"Noise takes its options by name\. They are: manifest="):
        Noise("musan")
    with pytest.raises(DataError, match=r"No file matches 'noise/\*.wav'"):
        read_manifest("noise/*.wav", root=root)
    with pytest.raises(DataError, match="was given 2 splits"):
        read_manifest(["all", "good"], root=root)
    with pytest.raises(DataError, match=r"has the keys \['where'\], but no path"):
        module(root, train=[{"where": "votes > 1"}])


def test_read_manifest_finds_remote_audio_under_the_root_or_beside_the_manifest(tmp_path):
    places = {f"{top}/{n}/a.wav": folder for top, folder in [("far", ""), ("near", "lists/")] for n in range(5)}
    for name, folder in places.items():
        put(tmp_path / "corpus" / folder / name, wav(1))
    put(tmp_path / "corpus/lists/dev.tsv", table_of(*places, "absent.wav", "/local.wav"))
    with serving(tmp_path / "corpus") as server:
        found = read_manifest("lists/dev.tsv", root=server.url)["audio"].to_pylist()
    expected = [f"{server.url}/{folder}{name}" for name, folder in places.items()]
    assert found == [*expected, f"{server.url}/absent.wav", "/local.wav"]
    # One file of each top-level folder is enough.
    assert {path.split("/")[-2] for _, path in server.asked if path.endswith("/a.wav")} == {"0"}


@pytest.mark.parametrize(
    ("column", "problem"), [("audio", "row 2: it names no audio"), ("text", "row 2: it has no text")]
)
def test_a_null_cell_in_a_table_costs_only_its_row(root, column, problem):
    rows = read_manifest("good", root=root).drop_columns("n_frames").to_pylist()
    rows[1][column] = None
    table = pa.Table.from_pylist(rows)
    with pytest.raises(DataError, match=problem):
        list(module(root, train=table).train_dataloader())
    # The same holds for what read_manifest makes of that table.
    for given in (table, read_manifest(table)):
        batch = only_batch(module(root, train=given, on_error="skip").train_dataloader())
        assert sorted(batch.ids) == sorted({*GOOD} - {GOOD[1]})


def test_a_table_may_hold_the_audio_itself(root):
    table = pa.table({"id": ["a", "b"], "audio": [wav(3), wav(4)], "text": ["x", "y"]})
    batch = only_batch(module(root, train=table, features="waveform").train_dataloader())
    levels = (batch.inputs * 32768).mean(dim=1).tolist()
    assert sorted(zip(batch.ids, batch.texts, levels, strict=True)) == [("a", "x", 3), ("b", "y", 4)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table({"audio": pa.array([], pa.string())}), "has no rows"),
        (pa.table({"audio": ["a.wav"], "Audio": ["b.wav"]}), "two columns with the same name"),
        (pa.table({"file": ["a.wav"]}), "columns.audio=file"),
        (pa.table({"audio": ["a.wav", "b.wav"], "start": ["0", "soon"]}), "row 2: start is 'soon'"),
    ],
)
def test_a_fault_in_a_table_is_named(table, message):
    with pytest.raises(DataError, match=f"the Arrow table 'mine'.*{message}"):
        read_manifest(Source(table, name="mine"))


def test_a_constant_replaces_the_manifests_own_column(root):
    table = read_manifest(Source("all", where="votes == 3", constants={"votes": 9}), root=root)
    assert table["id"].to_pylist() == ["all3", "all7", "all11"] and table["votes"].to_pylist() == [9] * 3
