"""A user's task gets all that the built-in ones have: tokens, padding, the device, plans, reports and packs."""

import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule

from speech_datamodule import (
    DataError,
    Report,
    RowError,
    SpeechToTextDataModule,
    Task,
    TaskDataModule,
    assert_exact,
    compose_datamodule,
    pad,
)
from tests.support.corpora import open_state, write_split
from tests.support.jobs import trainer
from tests.support.tools import check, inspect, pack

CHARACTERS = {"model_type": "char", "add_dummy_prefix": False}
TEXTS = ["a", "bb b", "ab ab ab", "b", "aaa bbb aaa bbb", "ba", "a b a b a b a b a b", "abba"]
SECONDS = [0.3, 0.5, 0.4, 0.9, 0.6, 0.35, 0.7, 0.8]


@dataclasses.dataclass(frozen=True)
class Transcribe(Task):
    added: int = 0

    def tokens(self, row):
        return len(row.tokenizer.encode(row["text"])) + self.added

    def load(self, row, draw):
        return row.id, row.inputs(draw), row.tokenizer.encode(row["text"]) + [0] * self.added, row.extras

    def collate(self, items):
        ids, inputs, targets, extras = zip(*items, strict=True)
        inputs, lengths = pad(inputs)
        return {"ids": ids, "inputs": inputs, "lengths": lengths, "targets": pad(targets)[0], "extras": extras}


def write_corpus(root, texts=TEXTS):
    write_split(root, "train", SECONDS)
    header, *lines = (line.split("\t") for line in (root / "train.tsv").read_text().splitlines())
    rows = ["\t".join([*cells[:3], text, f"t{len(text)}"]) for cells, text in zip(lines, texts, strict=True)]
    (root / "train.tsv").write_text("\n".join(["\t".join([*header[:3], "tgt_text", "topic"]), *rows]) + "\n")


@pytest.fixture
def root(tmp_path):
    write_corpus(tmp_path / "corpus")
    return tmp_path / "corpus"


def made(root, task=None, **options):
    options = {"train": "train", "tokenizer": CHARACTERS, "loader": {"num_workers": 0}} | options
    return TaskDataModule(task or Transcribe(), root=root, **options)


def served(loader):
    return sorted(name for batch in loader for name in batch["ids"])


def test_tokens_cap_and_filter_the_batches(root):
    data = made(root, val="train", on_leak="keep", batching={"max_tokens": 16}, filter={"max_tokens": 10})
    assert served(data.train_dataloader()) == [f"train{k}" for k, text in enumerate(TEXTS) if len(text) <= 10]
    assert len(served(data.val_dataloader())) == len(TEXTS)
    for batch in (*data.train_dataloader(), *data.val_dataloader()):
        assert batch["targets"].numel() <= 16 or len(batch["ids"]) == 1


def test_the_joint_size_is_kept_to(root):
    batches = list(made(root, batching={"max_joint_size": 1400}).train_dataloader())
    assert max(len(batch["ids"]) for batch in batches) > 1
    assert all(batch["targets"].numel() * batch["inputs"].shape[1] <= 1400 for batch in batches)


@dataclasses.dataclass(frozen=True)
class Noting(Transcribe):
    def tokens(self, row):
        with open("calls.txt", "a") as file:
            print(row.id, file=file)
        return super().tokens(row) + int(os.environ.get("MORE_TOKENS", 0))


def test_counts_are_cached_until_the_task_or_what_it_calls_changes(root, monkeypatch):
    def kept(task):
        Path("calls.txt").write_text("")
        count = sum(map(len, made(root, task, filter={"max_tokens": 4}).plan()))
        return count, len(Path("calls.txt").read_text().split())

    (count, first_calls), (_, later_calls) = kept(Noting()), kept(Noting())
    assert count == 5 and first_calls == later_calls + len(TEXTS)
    assert kept(Noting(added=2))[0] == 3
    monkeypatch.setenv("MORE_TOKENS", "3")
    assert kept(Noting())[0] == 2


@dataclasses.dataclass(frozen=True)
class Picky(Transcribe):
    def tokens(self, row):
        if row.id == "train1":
            raise KeyError("an excluded row was looked at")
        if row.id == "train2":
            raise RowError("it is odd")
        return super().tokens(row)


def test_excluded_and_bad_rows_do_not_stop_the_count(root):
    (root / "exclude.txt").write_text("train1\n")
    data = made(root, Picky(), filter={"max_tokens": 100, "exclude": "exclude.txt"})
    assert sorted(np.concatenate(data.plan())) == [0, *range(2, 8)]


@dataclasses.dataclass(frozen=True)
class Waiting(Transcribe):
    def tokens(self, row):
        if row.id == "1" and not Path("arrived").exists():
            raise RowError("its file is missing")
        return 50 if row.id == "1" else 1


def test_a_row_that_could_not_be_counted_is_counted_at_the_next_start(root):
    # It is not among the rows that are counted at every start.
    rows = [{"id": str(number), "text": "a"} for number in range(102)]
    (root / "many.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"train": "many.jsonl", "filter": {"max_tokens": 10}}
    assert 1 in np.concatenate(made(root, Waiting(), **options).plan())
    Path("arrived").touch()
    assert 1 not in np.concatenate(made(root, Waiting(), **options).plan())


def test_the_tokenizer_is_the_built_in_tasks_own_and_comes_back_from_a_checkpoint(root, tmp_path):
    data = made(root)
    usual = SpeechToTextDataModule(root=root, train="train", tokenizer=CHARACTERS).tokenizer
    assert data.tokenizer.pieces == usual.pieces and "Vocabulary size" in data.summary()
    list(data.train_dataloader())
    torch.save({"TaskDataModule": data.state_dict()}, tmp_path / "a.ckpt")
    write_corpus(root, ["xyz"] * 8)
    restored = TaskDataModule.from_checkpoint(tmp_path / "a.ckpt")
    assert restored.tokenizer.pieces == usual.pieces
    with pytest.raises(DataError, match="cannot spell"):
        restored.train_dataloader()


def test_hydra_gives_a_task_a_tokenizer(root):
    task = f"data.task._target_={__name__}.Transcribe"
    data = compose_datamodule(
        "data=task", task, f"data.root={root}", "data.train=train", "data.tokenizer.model_type=char"
    )
    assert data.tokenizer.decode(data.tokenizer.encode("ab a")) == "ab a"


@pytest.mark.parametrize("padding", [{"pad_to_multiple": 16}, {"pad_to_seconds": 1}, {}])
@pytest.mark.parametrize("features_on_device", [False, True])
def test_inputs_are_those_of_the_built_in_task(root, padding, features_on_device):
    options = {
        "batching": {"max_rows": 3} | padding,
        "augment": {"_target_": "speech_datamodule.SpecAugment", "time_warp": 0},
    }
    expected = SpeechToTextDataModule(root=root, train="train", tokenizer=CHARACTERS, **options).batch_at()
    batch = made(root, features_on_device=features_on_device, **options).batch_at()
    order = [batch["ids"].index(name) for name in expected.ids]
    assert batch["lengths"][order].tolist() == expected.input_lengths.tolist()
    torch.testing.assert_close(batch["inputs"][order], expected.inputs, atol=2e-3, rtol=0)


class Seeing(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(80, 1), []

    def training_step(self, batch, index):
        self.seen.append(batch["inputs"].dtype)
        return self.layer(batch["inputs"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@pytest.mark.parametrize("gives_loader", [False, True])
def test_a_trainer_gets_device_features_in_its_precision(root, gives_loader):
    data = made(root, features_on_device=True, batching={"max_rows": 4}, loader={"num_workers": 1})
    model = Seeing()
    trainer(max_epochs=1, precision="bf16-true").fit(model, data.train_dataloader() if gives_loader else data)
    assert model.seen == [torch.bfloat16] * 2


def test_all_of_it_resumes_exactly(root):
    options = {"features_on_device": True, "batching": {"max_tokens": 40, "pad_to_multiple": 4}}
    assert_exact(lambda: made(root, **options))
    batch = next(iter(made(root, **options).train_dataloader()))
    assert batch["inputs"].to("cpu").shape[1] % 4 == 0


def test_extras_reach_the_row(root):
    batch = made(root, extras=["topic"], batching={"max_rows": 8}).batch_at()
    assert batch["extras"] == tuple({"topic": f"t{len(TEXTS[int(name[5:])])}"} for name in batch["ids"])


@dataclasses.dataclass(frozen=True)
class Sometimes(Task):
    def load(self, row, draw):
        return len(row.features(draw)) if row.id == "train6" else 0

    def collate(self, items):
        return items


def test_a_task_may_want_features_for_some_rows_only(root):
    data = made(root, Sometimes(), augment="specaugment", batching={"max_rows": 1, "order": "sorted"})
    assert sum(count > 0 for (count,) in data.train_dataloader()) == 1


@dataclasses.dataclass(frozen=True)
class Planned(Transcribe):
    topics: tuple = ()

    def for_split(self, split):
        return dataclasses.replace(self, topics=tuple(split.asset("topics", lambda rows: sorted(rows.column("topic")))))

    def plan_batches(self, split, planner):
        split.refuse("It has a row of one letter. Remove it." if self.added else None)
        return planner.by_length(drop={"that start with b": np.char.startswith(split.column("text"), "b")})

    def make_report(self, split):
        return Letters(split)

    def collate(self, items):
        return super().collate(items) | {"topics": self.topics}


class Letters(Report):
    def summary(self):
        return [f"Letters: {sum(map(len, self.split.column('text')))}."]

    def problem_of_text(self, text, seconds):
        return ("error", "short text", "It is one letter.") if len(text) == 1 else None

    def preview(self, batch):
        return batch["inputs"][0], f"ids {batch['targets'][0].tolist()}"


def test_a_task_plans_prepares_and_reports_as_a_built_in_one_does(root, tmp_path):
    data = made(root, Planned())
    assert served(data.train_dataloader()) == [f"train{k}" for k, text in enumerate(TEXTS) if text[0] == "a"]
    assert list(data.batch_at()["topics"]) == open_state(data)["assets"]["topics"] != []
    assert "3 that start with b" in data.summary() and f"Letters: {len(''.join(TEXTS))}." in data.summary()
    inspect(data, tmp_path / "page.html")
    assert "ids [" in (tmp_path / "page.html").read_text()
    check(made(root, Planned()), tmp_path / "check")
    assert (tmp_path / "check/report.json").read_text().count("It is one letter.") == 2
    with pytest.raises(DataError, match="row of one letter"):
        made(root, Planned(added=1)).train_dataloader()


@pytest.mark.parametrize("content", ["audio", "features"])
def test_a_pack_gives_the_same_batches(root, tmp_path, content):
    options = {"extras": ["topic"], "batching": {"max_rows": 3}}
    pack(made(root), tmp_path / "pack", content=content)
    for batch, other in zip(
        *(made(folder, **options).train_dataloader() for folder in (root, tmp_path / "pack")), strict=True
    ):
        assert batch["ids"] == other["ids"] and batch["extras"] == other["extras"]
        torch.testing.assert_close(batch["inputs"], other["inputs"])


@dataclasses.dataclass(frozen=True)
class Reading(Task):
    rate: int = 16000
    channels: str | None = None

    def load(self, row, draw):
        return row.audio(sample_rate=self.rate, channels=self.channels if draw.is_training else None)

    def collate(self, items):
        return items


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        (Reading(channels="all"), "audio", "chooses channels"),
        (Reading(rate=24000), "audio", "at 24000 Hz.*data.features.sample_rate=24000"),
        (Reading(), "features", "Set pack.content=audio"),
    ],
)
def test_a_pack_that_would_lose_what_the_task_reads_is_refused(root, tmp_path, task, content, message):
    with pytest.raises(DataError, match=message):
        pack(made(root, task), tmp_path / "pack", content=content)
    assert not (tmp_path / "pack/train.tsv").exists()


@dataclasses.dataclass(frozen=True)
class Unpadded(Transcribe):
    def collate(self, items):
        return items


@dataclasses.dataclass(frozen=True)
class GivesIds(Transcribe):
    def tokens(self, row):
        return row.tokenizer.encode(row["text"])


@dataclasses.dataclass(frozen=True)
class Understating(Transcribe):
    def lengths(self, split):
        return np.full(len(split), 0.1)


@dataclasses.dataclass(frozen=True)
class WithTokensField(Sometimes):
    tokens: str = "characters"


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (Transcribe(), {"tokenizer": None}, "has no tokenizer"),
        (Unpadded(), {}, "Give those to pad"),
        (GivesIds(), {"filter": {"max_tokens": 9}}, r"tokens returned \[.*'train0'.*whole number"),
        (Understating(), {"batching": {"max_seconds": 1}}, "would exceed data.batching.max_seconds"),
        (Sometimes(), {"features_on_device": True}, "features_on_device does nothing"),
        (WithTokensField(), {"batching": {"max_tokens": 9}}, r"give WithTokensField a method tokens\(row\)"),
        (Transcribe(), {"tokenizer": {"sampling": 0.1}}, "sampling cannot apply"),
    ],
)
def test_a_mistake_is_named(root, task, options, message):
    with pytest.raises(DataError, match=message):
        list(made(root, task, **options).train_dataloader())


def test_a_field_may_be_called_tokens(root):
    assert len(made(root, WithTokensField()).batch_at()) > 0


def with_methods(**methods):
    return type("Mine", (Transcribe,), methods)()


def planning(**arguments):
    return with_methods(plan_batches=lambda self, split, planner: planner.by_length(**arguments))


def in_windows(counts):
    def plan_batches(self, split, planner):
        return planner.by_length() if split.is_training else planner.in_windows(counts, 1.0)

    return with_methods(plan_batches=plan_batches)


def test_a_plan_of_ones_own_still_keeps_to_the_limits_on_tokens(root):
    task = planning(drop={"that start with b": [text[0] == "b" for text in TEXTS]})
    batches = list(made(root, task, batching={"max_tokens": 10}, filter={"max_tokens": 8}).train_dataloader())
    assert served(batches) == ["train0", "train2", "train7"]
    assert max(batch["targets"].numel() for batch in batches) <= 10


def test_a_row_whose_tokens_cannot_be_counted_is_bad(root):
    (root / "exclude.txt").write_text("train1\n")
    options = {"filter": {"max_tokens": 100, "exclude": "exclude.txt"}}
    with pytest.raises(RowError, match=r"'train2'.*it is odd"):
        list(made(root, Picky(), **options).train_dataloader())
    data = made(root, Picky(), on_error="skip", **options)
    assert "train2" not in served(data.train_dataloader()) and data.skipped["training"] == 1


def test_each_window_is_served_once(root):
    data = made(root, in_windows(np.ceil(np.array(SECONDS) / 0.5)), val="train", on_leak="keep")
    assert served(data.val_dataloader()) == [f"train{k}" for k in (0, 1, 2, 3, 3, 4, 4, 5, 6, 6, 7, 7)]


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (planning(drop=np.ones(8, bool)), {}, "needs a reason for each mask"),
        (planning(drop={"odd": [1, 3]}), {}, r"drop\['odd'\] is int64 of shape \(2,\)"),
        (planning(tokens=[1.5] * 8), {}, "`tokens` is float64"),
        (in_windows([1] * 4), {}, "for each of the 8 rows"),
        (in_windows([1] * 8), {"filter": {"exclude": "exclude.txt"}}, r"counts\[split.excluded\] = 0"),
        (
            with_methods(tokens=Task.tokens, plan_batches=lambda self, split, planner: planner.by_length()),
            {"batching": {"max_tokens": 99}},
            r"Give your task a method tokens\(row\)",
        ),
        (
            with_methods(for_split=lambda self, split: Transcribe(added=9)),
            {"batching": {"max_tokens": 99}},
            "planned before for_split",
        ),
        (with_methods(for_split=lambda self, split: None), {}, "for_split returned None"),
        (with_methods(columns_read=lambda self, split: "topic"), {}, "Return a list of names"),
        (with_methods(columns_read=lambda self, split: ["topc"]), {}, "names 'topc'.*topic"),
        (with_methods(measure_batch=lambda self, batch: (3, [1], 1, 1)), {}, "measure_batch returned"),
        (Understating(), {"batching": {"pad_to_seconds": 0.5}}, "exceeds data.batching.pad_to_seconds=0.5"),
    ],
)
def test_a_mistake_in_a_further_member_is_named(root, task, options, message):
    (root / "exclude.txt").write_text("train1\n")
    data = made(root, task, val="train", on_leak="keep", **options)
    with pytest.raises(DataError, match=message):
        data.setup("fit")
        list(data.train_dataloader())


@pytest.mark.parametrize("finding", ["too long", ("Error", "kind", "It is wrong.")])
@pytest.mark.parametrize("method", ["problems", "problem_of_text"])
def test_a_finding_of_another_form_is_refused(root, tmp_path, finding, method):
    report = type("Mine", (Report,), {method: lambda self, *text: finding if text else [finding]})
    check(made(root, with_methods(make_report=lambda self, split: report(split))), tmp_path / "check")
    assert "gave the finding" in (tmp_path / "check/report.json").read_text()


@pytest.mark.parametrize("features_on_device", [False, True])
def test_the_padding_that_is_measured_is_the_batchs_own(root, features_on_device):
    loader = made(root, batching={"pad_to_seconds": 2}, features_on_device=features_on_device).train_dataloader()
    batch = next(iter(loader))
    assert batch["inputs"].shape == (8, 200, 80)
    assert loader.usage.padded_length * loader.usage.step_seconds == pytest.approx(2)
    assert sum(loader.usage.lengths) * loader.usage.step_seconds == pytest.approx(batch["lengths"].sum() / 100)
