"""Evaluation rows whose clips are those of a training row."""

import itertools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from speech_datamodule import ChatDataModule, DataError, Task, TaskDataModule
from speech_datamodule.corpus.clip_table import ClipFinder
from speech_datamodule.storage.locations import Locator
from speech_datamodule.tasks.chat.clip_finder import ConversationClips
from tests.support.chats import chat_module, chat_tokenizer, clip, said, write_clip, write_rows
from tests.support.jobs import Recorder, ids_of, trainer
from tests.support.tools import check, pack


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    chat_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def root(tmp_path):
    for place, name in enumerate("abcd"):
        write_clip(tmp_path / "corpus", f"{name}.wav", 8000 + 1600 * place)
    return tmp_path / "corpus"


def heard(*clips):
    return {"messages": said([clip(one) if isinstance(one, str) else one for one in clips], "red")}


def nemo(name, **span):
    return {"conversations": [{"from": "User", "type": "audio", "value": name, **span}, NEMO_ANSWER]}


NEMO_ANSWER = {"from": "Assistant", "type": "text", "value": "red"}
TEXT_ONLY = {"messages": said("what is audio?", "red")}
TAGGED = said("<audio>", "red")
SHARE_GPT = [{"from": "human", "value": "<audio>"}, {"from": "gpt", "value": "red"}]
FORMS_OF_A = [
    heard("./a.wav"),
    heard({"type": "audio_url", "audio_url": {"url": "a.wav"}}),
    heard(clip("a.wav", offset=0, duration=0.5)),
    {"messages": json.dumps(heard("a.wav")["messages"])},
    {"messages": TAGGED, "audios": ["a.wav"]},
    {"messages": TAGGED, "audio": "a.wav"},
    {"messages": TAGGED, "audio": ["a.wav"]},
    {"conversations": SHARE_GPT, "audios": "a.wav"},
    nemo("a.wav", duration=0.5),
    {"audio": "a.wav", "text": "red"},
]


def trained_on(data):
    return sorted(map(int, ids_of(data.train_dataloader())))


def with_rows(root, model, train, val, **options):
    write_rows(root, train)
    write_rows(root, val, "val")
    return chat_module(root, model, val="val.jsonl", **options)


@pytest.mark.parametrize("held_out", FORMS_OF_A)
def test_one_clip_is_the_same_in_every_form(root, model, held_out):
    others = [TEXT_ONLY, heard("b.wav"), heard("a.wav", "b.wav"), nemo("a.wav", duration=0.25)]
    # Its `audio` is not served.
    others.append(heard("c.wav") | {"audio": "a.wav"})
    data = with_rows(root, model, [*others, *FORMS_OF_A], [TEXT_ONLY, held_out], on_leak="drop")
    assert trained_on(data) == [0, 1, 2, 3, 4]


def test_a_leak_is_refused_or_kept_and_check_lists_it(root, model, tmp_path):
    rows = [heard("a.wav", "b.wav"), heard("a.wav", "c.wav")], [heard("a.wav", "d.wav"), heard("c.wav", "a.wav")]
    with pytest.raises(DataError, match=r"1 of the 2 row.* 1 row.*id '1'.*on_leak=drop"):
        with_rows(root, model, *rows).train_dataloader()
    assert trained_on(with_rows(root, model, *rows, on_leak="keep")) == [0, 1]
    check(with_rows(root, model, *rows), tmp_path / "report")
    exclude = tmp_path / "report/exclude.txt"
    assert trained_on(with_rows(root, model, *rows, filter={"exclude": exclude})) == [0]


def test_rows_are_compared_as_sets_of_files_spans_and_channels(root, model):
    spans = [{"start": 0, "end": 0.2}, {"start": 0.2, "end": 0.4}, {"start": 0.1, "end": 0.3}]
    clips = [clip(name, **span) for name in ("a.wav", "b.wav") for span in spans] + [clip("c.wav"), clip("d.wav")]
    sets = [one for size in (1, 2, 3) for one in itertools.combinations(range(len(clips)), size)]
    held_out = random.Random(0).sample(sets, 30)

    def respelled(one):
        rounded = {key: one[key] + 0.003 for key in ("start", "end") if key in one}
        return one | rounded | {"audio": str(root / one["audio"]), "channel": 0}

    train = [heard(*(clips[place] for place in one)) for one in sets]
    val = [heard(*(respelled(clips[place]) for place in reversed(one))) for one in held_out]
    data = with_rows(root, model, train, val, on_leak="drop")
    assert trained_on(data) == [number for number, one in enumerate(sets) if one not in held_out]


def test_clips_inside_parquet_go_by_their_rows_id_and_their_bytes(root, model):
    for name, pairs in (("train", ["ab", "ac"]), ("val", ["ad", "ca"])):
        audios = [[{"bytes": (root / f"{one}.wav").read_bytes(), "path": None} for one in pair] for pair in pairs]
        columns = {"id": ["0", "1"], "messages": [said("<audio><audio>", "red")] * 2, "audios": audios}
        pq.write_table(pa.table(columns), root / f"{name}.parquet")
    assert trained_on(chat_module(root, model, train="train.parquet", val="val.parquet", on_leak="drop")) == [0]


def test_a_manifest_of_text_and_a_bad_row_are_passed_over(root, model):
    assert trained_on(with_rows(root, model, [TEXT_ONLY, heard("a.wav")], [TEXT_ONLY])) == [0, 1]
    assert trained_on(with_rows(root, model, [TEXT_ONLY], [TEXT_ONLY, heard("a.wav")])) == [0]
    bad = heard(clip("a.wav", start=2, end=1))
    assert trained_on(with_rows(root, model, [heard("a.wav")], [bad, heard("b.wav")])) == [0]


def test_a_second_start_parses_no_row_and_no_start_opens_whole_clips(root, model, monkeypatch):
    write_rows(root, [heard("a.wav", "b.wav"), heard("c.wav")])
    write_rows(root, [heard("a.wav", "c.wav")], "val")
    monkeypatch.setattr(Locator, "read", None)
    for _ in range(2):
        reader = chat_module(root, model, val="val.jsonl")._pipeline.speech
        assert not reader.left_out.leaks.dropped(reader.tables("train")[0]).any()
        monkeypatch.setattr(ConversationClips, "clips", None)


def test_a_checkpoint_is_not_scored_on_conversations_that_it_trained_on(root, model):
    write_rows(root, [heard("a.wav", "b.wav")])
    write_rows(root, [heard("b.wav", "a.wav")], "seen")
    write_rows(root, [heard("a.wav")], "new")
    run = trainer(max_steps=1)
    run.fit(Recorder(), chat_module(root, model))
    run.save_checkpoint("last.ckpt")
    for overrides in ({}, {"train": None}):
        with pytest.raises(DataError, match="The checkpoint was trained on them"):
            ChatDataModule.from_checkpoint("last.ckpt", test="seen.jsonl", **overrides).test_dataloader()
    assert ids_of(ChatDataModule.from_checkpoint("last.ckpt", test="new.jsonl").test_dataloader()) == ["0"]


def test_namesakes_from_two_folders_are_no_leak_even_in_one_pack(root, model, tmp_path):
    write_rows(root, [heard("a.wav")])
    write_clip(root / "dev", "a.wav", 4000)
    write_rows(root / "dev", [heard("a.wav")], "val")
    val = {"path": "val.jsonl", "root": str(root / "dev"), "name": "val"}
    pack(chat_module(root, model, val=val), tmp_path / "pack")
    assert trained_on(chat_module(tmp_path / "pack", model, train="train", val="val")) == [0]


class Ids(Task):
    def load(self, row, draw):
        return int(row.id), row.audios("audio")

    def collate(self, items):
        return torch.tensor([number for number, _ in items])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_list_in_the_audio_cell_of_any_task(root, suffix):
    lists = [["a.wav", "b.wav"], ["a.wav", "c.wav"], ["d.wav"], []]
    rows = [{"id": str(number), "audio": audio} for number, audio in enumerate(lists)]
    write_rows(root, rows)
    pq.write_table(pa.Table.from_pylist(rows), root / "train.parquet")
    write_rows(root, [{"audio": ["a.wav", {"path": "b.wav"}]}, {"audio": "d.wav"}, {"audio": []}], "val")
    options = {"val": "val.jsonl", "on_leak": "drop", "loader": {"num_workers": 0}}
    data = TaskDataModule(task=Ids(), root=root, train=f"train.{suffix}", **options)
    assert sorted(torch.cat(list(data.train_dataloader())).tolist()) == [1, 3]


def test_no_row_of_a_plain_manifest_is_parsed(root, model, monkeypatch):
    for finder in (ClipFinder, ConversationClips):
        monkeypatch.setattr(finder, "clips", None)
    plain = [{"audio": "a.wav", "text": "red"}, {"audio": "b.wav", "text": "red"}]
    assert trained_on(
        with_rows(root, model, [*plain, {"messages": said("one", "red")}], plain[:1], on_leak="drop")
    ) == [1, 2]
