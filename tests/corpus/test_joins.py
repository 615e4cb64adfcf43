"""`Source(join=...)`: each format, its errors, and what is never read or copied."""

import pickle
import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from speech_datamodule import DataError, Join, Source, SpeechToTextDataModule, Task, read_manifest
from speech_datamodule.storage import blob
from tests.corpus.test_selection import saved
from tests.lightning.test_prediction_outputs import Returning
from tests.support.corpora import module, varied, write_split, write_tsv
from tests.support.extraction import codes_of, extract
from tests.support.jobs import fit, ids_of
from tests.support.pairs import Calling, task_module, write_jsonl
from tests.support.tools import check, pack

IDS = [f"train{index}" for index in range(12)]


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(len(IDS)))
    return tmp_path / "corpus"


def scores(count=15):
    rows = [{"id": f"train{index}", "score": index / 4, "note": f"n {index}"} for index in range(count)]
    return random.Random(0).sample(rows, count)


def joined(root, join, path="train", **options):
    return read_manifest(Source(path, join=join, **options), root=root)


def served(data):
    return sorted(item for batch in data.train_dataloader() for item in batch)


@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl", "parquet", "arrow"])
def test_columns_are_added_by_id_in_any_order(root, form):
    table = write_tsv(root / "scores.tsv", scores()) if form == "tsv" else saved(root, scores(), form, "scores")
    found = joined(root, table, where="score >= 1 and len(note) == 3")
    assert found.select(["id", "score", "note"]).to_pylist() == [
        {"id": f"train{index}", "score": index / 4, "note": f"n {index}"} for index in range(4, 10)
    ]


def test_kaldi_tables_are_named_after_their_files(root):
    write_jsonl(root / "bare.jsonl", [{"id": "a", "audio": "train_0.wav"}, {"id": "b", "audio": "train_1.wav"}])
    np.save(root / "x.npy", np.array([0.5], np.float32))
    files = {"text": "b two  words\na\n", "utt2spk": "a s\nb t\n", "utt2units": "a 1 2 3\nb [ 4.5 ]\n"}
    for name, content in (files | {"xvector.scp": "a x.npy\nb x.npy\n"}).items():
        (root / name).write_text(content)

    def load(row, draw):
        return row["text"], row["speaker"], row.array("units").tolist(), row.array("xvector").tolist()

    data = task_module(root, Calling(load), train=Source("bare", join=[*files, "xvector.scp"]))
    assert served(data) == [("", "s", [1, 2, 3], [0.5]), ("two  words", "t", [4.5], [0.5])]
    assert joined(root, "utt2units", "bare", where="len(units) == 3")["id"].to_pylist() == ["a"]
    with pytest.raises(DataError, match="its xvector names a file"):
        joined(root, "xvector.scp", "bare", where="len(xvector) > 1")


def test_joined_text_and_speakers_are_trained_on(root):
    write_jsonl(root / "bare.jsonl", [{"id": name, "audio": f"train_{n}.wav"} for n, name in enumerate(IDS)])
    for text in ("ab", "xyz"):
        write_jsonl(root / "labels.jsonl", [{"id": name, "sentence": text, "speaker": 7} for name in IDS])
        data = module(root, train=Source("bare", join="labels"), extras=["speaker"])
        batch = data.batch_at()
        assert (
            set(batch.texts) == {text} == {data.tokenizer.decode(batch.targets[0])}
            and batch.extras["speaker"][0] == "7"
        )


def test_floats_keep_their_values(root):
    values = [0.0, -0.0, 1.0, 1e-7, 1e21, 0.1, float("inf"), float("nan"), None, 123456789.125, -3.0, 2.5e-300]
    source = Source("train", join=pa.table({"id": IDS, "value": values}))
    found = served(task_module(root, Calling(lambda row, draw: (row.number, repr(row["value"]))), train=source))
    assert found == list(enumerate(map(repr, values)))


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (scores(10), r"lacks 2 of the 12 ids of the source train: 'train10', 'train11'.*'on_missing': 'drop'"),
        ([*scores(), scores()[2]], rf"1[67]: the id '{scores()[2]['id']}' is repeated.*Keep one row"),
        ([{"id": name, "text": "a"} for name in IDS], r"column 'text', and so has the source train.*'replace': True"),
        ([{"id": name, "duration": 1} for name in IDS], "'duration', which must come from the manifest"),
        ([{"key": name, "score": 1} for name in IDS], r"'columns': .'id': 'NAME'"),
        ([{"id": name} for name in IDS], "no column besides its ids"),
    ],
)
def test_a_fault_in_a_join_is_named_with_its_remedy(root, form, rows, message):
    with pytest.raises(DataError, match=f"(?s)scores.{form}.*{message}"):
        joined(root, saved(root, rows, form, "scores"))


def test_the_remedies_work(root):
    write_jsonl(root / "more.jsonl", [{"key": name, "text": name, "duration": 9} for name in IDS[:3]])
    options = {"path": "more", "on_missing": "drop"}
    renamed = joined(root, options | {"columns": {"id": "key", "new_text": "text"}})
    assert renamed["new_text"].to_pylist() == IDS[:3] and renamed["text"] == read_manifest(root / "train")["text"][:3]
    replaced = joined(root, Join(**options, columns={"id": "key", "text": "text"}, replace=True))
    assert replaced["text"].to_pylist() == IDS[:3]
    with pytest.raises(DataError, match=r"comes from a join\. Rename it there"):
        joined(root, options | {"columns": {"id": "key", "a": "text"}}, manifest={"columns": {"label": "a"}})


def test_only_selected_rows_need_to_be_in_a_join(root):
    """The codes were made only for the rows that scored well."""
    saved(root, scores(), "jsonl", "scores")
    saved(root, [{"id": name, "units": [1] * n} for n, name in enumerate(IDS) if n > 4], "parquet", "units")
    assert joined(root, ["scores", "units"], where="score > 1 and len(units) < 7")["id"].to_pylist() == IDS[5:7]
    with pytest.raises(DataError, match="lacks 5 of the 10"):
        joined(root, ["scores", "units"], where="len(units) > 6")
    (root / "exclude.txt").write_text("\n".join(IDS[:5]))
    source = Source("train", join="units")
    assert sorted(ids_of(module(root, train=source, filter={"exclude": "exclude.txt"}).train_dataloader())) == sorted(
        IDS[5:]
    )
    (root / "exclude.txt").write_text("\n".join(IDS[:4]))
    with pytest.raises(DataError, match=r"id train4: .*units\.parquet lacks it"):
        module(root, train=source, filter={"exclude": "exclude.txt"}).train_dataloader()


def test_one_output_serves_sources_with_the_same_ids_and_no_other_corpus(root, tmp_path):
    rows = write_split(root, "other", varied(12)[::-1])
    write_tsv(root / "other.tsv", [row | {"id": name} for row, name in zip(rows, IDS, strict=True)])
    extract(root, tmp_path / "both", predict=["train", "other"])
    for name in ("train", "other"):
        table = joined(root, "both", name)
        assert table["codes"].to_pylist() == list(map(codes_of, table["audio"].to_pylist()))
    with pytest.raises(DataError, match="made from the sources 'train', 'other'"):
        joined(root, "both", "train.tsv")
    extract(root, tmp_path / "one")
    with pytest.raises(DataError, match=r"made from .*train_0\.wav, but .* is other audio"):
        joined(root, "one", "other")
    assert len(joined(root, {"path": "one", "check_audio": False}, "other")) == 12


class Codes(Task):
    def tokens(self, row):
        return len(row.array("codes"))

    def load(self, row, draw):
        return row.id, row.array("codes").tolist()

    def collate(self, items):
        return items


class CodesOfTheirOwnLength(Codes):
    def lengths(self, split):
        return np.array([len(codes) / 32 for codes in split.column("codes")])


@pytest.mark.parametrize("manifest", ["train", "bare"])
@pytest.mark.parametrize("join", ["codes", "plain.parquet"])
def test_audio_that_nothing_reads_is_never_opened(root, tmp_path, manifest, join, monkeypatch):
    write_jsonl(root / "bare.jsonl", [{"id": name, "audio": f"train_{n}.wav"} for n, name in enumerate(IDS)])
    expected = sorted((name, codes_of(root / f"train_{n}.wav")) for n, name in enumerate(IDS))
    pq.write_table(pq.read_table(extract(root, tmp_path / "codes")).select(["id", "codes"]), "plain.parquet")
    task = Codes() if join == "codes" else CodesOfTheirOwnLength()
    options = {"batching": {"packed": True, "max_tokens": 60}, "cache_dir": tmp_path / "new"}
    source = Source(manifest, join=join, where="len(codes) > 0")
    with monkeypatch.context() as patch:
        patch.setattr(blob.FileBlob, "__init__", lambda *_: pytest.fail("The audio was opened."))
        assert served(task_module(root, task, train=source, **options)) == expected
    for path in root.glob("*.wav"):
        path.unlink()
    data = task_module(root, task, train=source, val=source, **options | {"cache_dir": tmp_path / "newer"})
    data.setup("fit")
    assert served(data) == expected and data.state_dict()
    if join == "codes":
        assert check(task_module(root, task, train=source, **options), tmp_path / "report")[1] == 0


def test_lengths_are_still_read_for_a_task_that_needs_them(root):
    saved(root, scores(), "jsonl", "scores")

    class Constant(Calling):
        def lengths(self, split):
            return np.ones(len(split))

    task = Constant(lambda row, draw: (row.number, row.seconds, len(row.audio())))
    data = task_module(root, task, train=Source("train", join="scores"), loader={"num_workers": 1})
    assert served(data) == served(task_module(root, task))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(("join", "copies"), [("codes", 0), ("plain.parquet", 1)])
def test_arrays_are_not_copied_by_joins_and_selections(root, tmp_path, join, copies):
    def big(row):
        return torch.randn(100_000, generator=torch.Generator().manual_seed(row))

    extract(root, tmp_path / "codes", Returning(lambda batch: {"big": list(map(big, batch.rows.tolist()))}))
    pq.write_table(pq.read_table("codes").select(["id", "big"]), "plain.parquet")
    train, val = (Source("train", join=join, part=part, name=str(part)) for part in ((0, 0.5), (0.5, 1)))
    task = Calling(lambda row, draw: torch.equal(row.array("big"), big(int(row.id.removeprefix("train")))))
    data = task_module(root, task, train=train, val=val, cache_dir=tmp_path / "own")
    assert [
        is_right
        for loader in (data.train_dataloader(), data.val_dataloader())
        for batch in loader
        for is_right in batch
    ] == [True] * 12
    data.state_dict()
    assert size_of(tmp_path / "own") / (12 * 400_000) == pytest.approx(copies, abs=0.02)
    table = data.train_dataloader().dataset.corpus.tables[0]
    shutil.rmtree(tmp_path / "own")
    assert all(served(data)) and pickle.loads(pickle.dumps(table)).array("array:big", 0).shape == (100_000,)


def test_a_damaged_array_is_never_served(root, tmp_path):
    (piece,) = extract(root, tmp_path / "codes").glob("*.parquet")
    content = piece.read_bytes()
    place = content.index(np.array(codes_of(root / "train_3.wav"), "<i4").tobytes())
    piece.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
    with pytest.raises(DataError, match=f"{piece.name} is damaged"):
        served(task_module(root, Codes(), train=Source("train", join="codes"), on_error="skip"))


def test_a_resume_notices_a_changed_join_but_not_one_that_was_moved_or_written_again(root, tmp_path):
    def data(join):
        return task_module(root, Codes(), train=Source("train", join={"path": join, "columns": ["codes"]}))

    extract(root, tmp_path / "codes")
    first = data("codes")
    next(iter(first.train_dataloader()))
    extract(root, tmp_path / "again", batching={"max_rows": 5})
    pq.write_table(pq.read_table("codes"), "plain.parquet")
    extract(root, tmp_path / "other", Returning(lambda batch: {"codes": batch.rows[:, None]}))
    for same in ("again", "plain.parquet"):
        data(same).load_state_dict(first.state_dict())
    with pytest.raises(DataError, match="differs in its codes column"):
        data("other").load_state_dict(first.state_dict())


def test_a_checkpoint_rebuilds_its_join_and_notices_other_text(root, tmp_path):
    write_jsonl(root / "labels.jsonl", [{"id": name, "text": "one"} for name in IDS])
    data = module(root, train=Source("train", join={"path": "labels", "replace": True}))
    fit(data, max_steps=1, enable_checkpointing=True, default_root_dir=tmp_path)
    (path,) = tmp_path.rglob("*.ckpt")
    assert set(SpeechToTextDataModule.from_checkpoint(path).batch_at().texts) == {"one"}
    write_jsonl(root / "labels.jsonl", [{"id": name, "text": "neo"} for name in IDS])
    with pytest.raises(DataError, match="differs in its text column"):
        fit(module(root, train=Source("train", join={"path": "labels", "replace": True})), path, max_steps=2)


def test_a_pack_holds_joined_arrays(root, tmp_path):
    extract(root, tmp_path / "codes")
    data = task_module(root, Codes(), train=Source("train", join="codes"))
    pack(data, tmp_path / "packed")
    expected = served(data)
    shutil.rmtree(tmp_path / "codes")
    assert served(task_module(tmp_path / "packed", Codes())) == expected
