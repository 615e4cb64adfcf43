"""No writer replaces an input or a file of another kind, or its own earlier output before the new one is whole."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from speech_datamodule import (
    DataError,
    Dictionary,
    TextToSpeechDataModule,
    Tokenizer,
    binarize,
    normalize,
    train_tokenizer,
)
from speech_datamodule.recipes import training
from tests.cli.test_recipes import fit
from tests.lightning.test_prediction_writer import written
from tests.support.corpora import module, varied, write_split, write_tsv
from tests.support.jobs import ids_of
from tests.support.tools import check, inspect, pack


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(4))
    return tmp_path / "corpus"


def contents(folder):
    """The files that a user sees."""
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def text(version):
    Path("text.en").write_text("a b\nb c\n" + "d e\n" * version)
    return "text.en"


def raw_metadata(version, name="raw"):
    Path(name).mkdir(exist_ok=True)
    lines = []
    for number in range(2):
        np.save(f"{name}/{number}.npy", np.random.default_rng([number, version]).random((5, 3), np.float32))
        record = {"utt_id": f"u{number}", "phones": [f"a{version + 1}"], "speaker": f"s{version}", "feats_lengths": 5}
        lines.append(json.dumps(record | {"feats": f"{number}.npy"}) + "\n")
    Path(name, "metadata.jsonl").write_text("".join(lines))
    return f"{name}/metadata.jsonl"


def predict(root, path, version=0):
    return written(module(root, predict="train"), Path(path), lambda batch: {"text": [version] * len(batch)})


# Each writes to out/, and another version gives another result.
WRITERS = {
    "tokenizer": lambda root, version: Tokenizer(dictionary=Dictionary.build(text(version))).save("out/a"),
    "dictionary": lambda root, version: Dictionary.build(text(version)).save("out/a.txt"),
    "binarize": lambda root, version: binarize(text(version), "out/a", dictionary=Dictionary([("a", 1)])),
    "normalize": lambda root, version: normalize(raw_metadata(version), "out"),
    "inspect": lambda root, version: inspect(module(root, batching={"max_rows": 1 + version}), Path("out/a.html")),
    "check": lambda root, version: check(module(root, val=["train"] * version), Path("out")),
    "pack": lambda root, version: pack(module(root), Path("out"), content=["audio", "features"][version]),
    "jsonl": lambda root, version: predict(root, "out/a.jsonl", version),
    "tsv": lambda root, version: predict(root, "out/a.tsv", version),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_writer_replaces_its_own_output_and_no_other_file(root, write):
    write(root, 0)
    first = contents("out")
    write(root, 1)
    second = contents("out")
    assert first.keys() == second.keys() and first != second
    for name in first:
        shutil.rmtree("out")
        Path("out").mkdir()
        Path("out", name).write_bytes(b"chapter 1\nThe user's own.\n")
        with pytest.raises(DataError, match=f"{name} would be overwritten"):
            write(root, 0)
        assert contents("out") == {name: b"chapter 1\nThe user's own.\n"}


def test_a_model_that_is_saved_under_the_name_of_its_text_keeps_that_text(caplog):
    Path("a.txt").write_text("chapter one\n")
    for add_dummy_prefix in (True, False):
        tokenizer = train_tokenizer("a.txt", model_type="char", add_dummy_prefix=add_dummy_prefix)
        tokenizer.save("a")
        assert Tokenizer(model="a.model", dictionary="a.dict.txt").encode("one") == tokenizer.encode("one")
    assert Path("a.txt").read_text() == "chapter one\n" and "the dictionary is a.dict.txt" in caplog.text
    for name in ("a.model", "a.dict.txt"):
        earlier = Path(name).read_bytes()
        Path(name).write_text("chapter two\n")
        with pytest.raises(DataError, match=f"{name} would be overwritten"):
            tokenizer.save("a")
        Path(name).write_bytes(earlier)


def test_an_input_is_kept_even_if_it_is_of_the_outputs_kind(root):
    binarize(text(0), "a", dictionary=Dictionary([("a", 1)]))
    Path("a.bin").write_text("a a\n")
    Path("link").symlink_to("a.bin")
    with pytest.raises(DataError, match=r"a\.bin is an input"):
        binarize("link", "a", dictionary=Dictionary([("a", 1)]))
    with pytest.raises(DataError, match=r"train\.tsv is an input"):
        predict(root, root / "train.tsv")


def test_predictions_that_were_corrected_or_came_from_elsewhere_are_kept(root):
    predict(root, "a.jsonl")
    shutil.copy("a.jsonl", "references.jsonl")
    Path("a.jsonl").write_text(Path("a.jsonl").read_text().replace(": 0,", ": 7,"))
    for name in ("a.jsonl", "references.jsonl"):
        with pytest.raises(DataError, match="as PredictionWriter wrote it"):
            predict(root, name)
    Path("unsigned.jsonl").write_text('{"id": "a", "start_seconds": 0.0, "prediction": "b"}\n')
    assert len(predict(root, "unsigned.jsonl")) == 4


def test_normalized_metadata_that_was_edited_is_kept():
    metadata = normalize(raw_metadata(0), "out")
    metadata.write_text(metadata.read_text().splitlines(keepends=True)[0])
    before = contents("out")
    with pytest.raises(DataError, match=r"metadata\.jsonl would be overwritten"):
        normalize(raw_metadata(1), "out")
    assert contents("out") == before


def test_a_failed_normalize_leaves_the_earlier_result_whole():
    normalize(raw_metadata(0), "out")
    before, metadata = contents("out"), raw_metadata(1)
    Path(metadata).write_text(Path(metadata).read_text().replace('5, "feats": "1', '99, "feats": "1'))
    with pytest.raises(DataError, match="feats_lengths is 99"):
        normalize(metadata, "out", train=raw_metadata(1, "other"), workers=1)
    assert contents("out") == before and not list(Path("out").glob("*.partial"))


def test_normalize_leaves_no_map_of_an_earlier_run_beside_new_ids():
    normalize(raw_metadata(0), "out")
    Path("phones.txt").write_text("<pad> 0\nx 1\ny 2\na1 3\n")
    normalize(raw_metadata(0), "out", phones="phones.txt")
    assert Path("out/phone_id_map.txt").read_text() == Path("phones.txt").read_text()


def test_a_pack_keeps_the_maps_that_another_split_in_its_folder_needs():
    def pack_as(name, version):
        normalize(raw_metadata(version), name).rename(f"{name}/{name}.jsonl")
        pack(TextToSpeechDataModule(root=name, train=name, loader={"num_workers": 0}), Path("out"))

    pack_as("train", 0)
    pack_as("dev", 0)
    with pytest.raises(DataError, match=r"dev\.jsonl may need it"):
        pack_as("test", 1)


def test_a_pack_whose_second_split_fails_leaves_the_earlier_pack_whole(root):
    write_split(root, "dev", [0.7])
    pack(module(root, val="dev"), Path("out"))
    before = contents("out")
    (root / "dev_0.wav").write_bytes(b"")
    with pytest.raises(DataError, match="dev0"):
        pack(module(root, val="dev"), Path("out"), content="features")
    assert contents("out") == before


def test_a_pack_keeps_a_shard_that_any_of_its_rows_is_read_from(root):
    pack(module(root), Path("out"))
    packed = Path("out/train.tsv").read_text().splitlines()[1].split("\t")
    rows = write_split(root, "train", varied(2))
    write_tsv(root / "train.tsv", [rows[1], rows[0] | {"audio": Path("out").absolute() / packed[1]}])
    assert len(ids_of(module(root).train_dataloader())) == 2
    with pytest.raises(DataError, match=r"overwrite its sources, such as out/train-000000000\.zip"):
        pack(module(root), Path("out"))


def test_a_pack_keeps_a_zip_and_a_table_that_only_look_like_its_own(root):
    pack(module(root), Path("out"))
    shutil.copy("out/train.tsv", "out/dev.tsv")
    write_split(root, "dev", [0.7])
    with pytest.raises(DataError, match=r"dev\.tsv would be overwritten"):
        pack(module(root, train="dev"), Path("out"))
    with zipfile.ZipFile("out/train-000000009.zip", "w") as archive:
        archive.write(root / "train_0.wav", "0.wav")
    with pytest.raises(DataError, match=r"train-000000009\.zip would be overwritten"):
        pack(module(root), Path("out"))


def test_pack_holds_unreadable_rows_of_unknown_length_to_the_limit(root):
    rows = [{"id": f"r{number}", "audio": f"train_{number}.wav", "text": "a"} for number in range(30)]
    (root / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"train": "m.jsonl", "on_error": "skip", "filter": {"min_seconds": 0.1}}
    with pytest.raises(DataError, match=r"26 of .*max_share"):
        pack(module(root, **options), Path("out"))
    pack(module(root, bad_rows={"max_share": 0.9}, **options), Path("out"))
    assert len(Path("out/m.tsv").read_text().splitlines()) == 1 + 4


@pytest.mark.parametrize("is_input", [False, True])
def test_check_only_adds_to_a_list_that_is_its_input_or_was_edited(root, is_input):
    listed = Path("out/exclude.txt")
    audio = (root / "train_0.wav").read_bytes()
    (root / "train_0.wav").write_bytes(b"")
    check(module(root), Path("out"))
    if not is_input:
        listed.write_text(listed.read_text() + "train1")
    before = listed.read_text().splitlines()
    (root / "train_0.wav").write_bytes(audio)
    (root / "train_2.wav").write_bytes(b"")
    for _ in range(2):
        check(module(root, filter={"exclude": listed if is_input else None}), Path("out"))
        assert listed.read_text().splitlines() == [*before, "train\ttrain\ttrain2"]


def test_check_drops_a_mended_row_from_its_own_list(root):
    (root / "train_0.wav").rename("away.wav")
    check(module(root), Path("out"))
    assert "train0" in Path("out/exclude.txt").read_text()
    Path("away.wav").rename(root / "train_0.wav")
    check(module(root), Path("out"))
    assert Path("out/exclude.txt").read_text() == ""


def test_train_moves_aside_the_checkpoints_of_any_run_but_the_one_that_it_resumes(root):
    fit(module(root, targets="ctc"))
    fit(module(root, targets="ctc"), "last", max_epochs=2)
    first = contents("runs/checkpoints")
    fit(module(root, targets="ctc", seed=1))
    second = contents("runs/checkpoints")
    fit(module(root, targets="ctc"), "runs/checkpoints-1/last.ckpt", max_epochs=3)
    assert [contents(f"runs/checkpoints-{number}") for number in (1, 2, 3)] == [first, second, {}]
    assert sorted(contents("runs/checkpoints")) == ["epoch=2-step=3.ckpt", "last.ckpt"]


def test_two_runs_do_not_train_in_one_folder(root, monkeypatch):
    monkeypatch.setattr(training, "_SECONDS_TO_WAIT", 0)
    with training.taken_over(Path("runs").absolute(), None), pytest.raises(DataError, match="Another run"):
        fit(module(root, targets="ctc"))
