"""A user's task gets all that the built-in DataModules have."""

import collections
import dataclasses
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from speech_datamodule import (
    DataError,
    DataMonitor,
    RowError,
    Task,
    TaskDataModule,
    assert_exact,
    compose_datamodule,
    pad,
)
from speech_datamodule.workers.containers import pinned
from tests.support.corpora import open_state
from tests.support.jobs import Recorder, command, run_ranks, trainer
from tests.support.pairs import Calling, Enhance, task_module, varied_samples, write_jsonl, write_pairs
from tests.support.resuming import SaveAt
from tests.support.servers import serving
from tests.tasks.test_batches import needs_gpu


@pytest.fixture
def rows(tmp_path):
    return write_pairs(tmp_path / "corpus", "train", varied_samples(12))


@pytest.fixture
def root(tmp_path, rows):
    return tmp_path / "corpus"


class Model(Recorder):
    def training_step(self, batch, batch_index):
        self.seen["train"].append((self.current_epoch, batch))
        return self.weight**2


def fit(data, path=None, **options):
    trainer(**{"max_epochs": 2, **options}).fit(model := Model(), data, ckpt_path=path, weights_only=True)
    return model.batches()


def crops(batches):
    """Each row's id, with its crop's first sample and its length."""
    return [
        (name, float(noisy[0]), int(length))
        for batch in batches
        for name, noisy, length in zip(batch["ids"], batch["noisy"], batch["lengths"], strict=True)
    ]


def checkpoint(data, folder):
    fit(data, max_steps=2, callbacks=[SaveAt(folder)])
    return folder / "2-on_train_batch_end.ckpt"


def test_it_resumes_from_every_step_with_any_workers(root, tmp_path):
    whole = fit(task_module(root, loader={"num_workers": 2}), callbacks=[saver := SaveAt(tmp_path)])
    assert len(saver.saved) == 8 and crops(whole[:4]) != crops(whole[4:])
    assert all(torch.equal(batch["clean"], -batch["noisy"]) for batch in whole)
    for path, done in saver.saved.items():
        assert crops(fit(task_module(root), path)) == crops(whole[done:])


def on_a_rank(root, path, folder):
    return crops(fit(task_module(root, batching={"max_rows": 2}), path, max_epochs=1, callbacks=[SaveAt(folder)]))


def test_it_resumes_on_another_number_of_ranks_with_the_same_crops(root, tmp_path):
    first = run_ranks(2, on_a_rank, root, None, tmp_path)
    rest = run_ranks(3, on_a_rank, root, tmp_path / "1-on_train_batch_end.ckpt", tmp_path / "again")
    assert len({name for served in first for name, *_ in served}) == 12
    assert sorted(crop for served in rest for crop in served) == sorted(crop for served in first for crop in served[2:])


@pytest.mark.long
def test_workers_may_be_spawned(root):
    spawned = task_module(root, loader={"num_workers": 1, "multiprocessing_context": "spawn"})
    assert crops(spawned.train_dataloader()) == crops(task_module(root).train_dataloader())


@dataclass(frozen=True, kw_only=True)
class Longer(Enhance):
    gain: float = 1.0


class WithConstants(Enhance):
    threshold = 1


def test_a_changed_task_is_named_at_a_resume(root, tmp_path, monkeypatch):
    path = checkpoint(task_module(root), tmp_path)
    with pytest.raises(DataError, match=r"data\.task\.seconds was 0\.25 and is 0\.1\b"):
        fit(task_module(root, Enhance(seconds=0.1)), path)
    with pytest.raises(DataError, match=r"data\.task was Enhance and is Longer"):
        fit(task_module(root, Longer()), path)
    path = checkpoint(task_module(root, WithConstants()), tmp_path)
    monkeypatch.setattr(WithConstants, "threshold", 2)
    with pytest.raises(DataError, match=r"data\.task\.threshold was 1 and is 2"):
        fit(task_module(root, WithConstants()), path)


def test_a_changed_column_is_named_but_the_corpus_may_move(root, rows, tmp_path):
    def with_paths_in(folder, **changed):
        write_jsonl(folder / "train.jsonl", [row | {"clean": str(folder / row["clean"])} | changed for row in rows])
        return task_module(folder)

    path, moved = checkpoint(with_paths_in(root), tmp_path), shutil.copytree(root, tmp_path / "moved")
    assert len(fit(with_paths_in(moved), path)) == 6
    with pytest.raises(DataError, match="differs in its snr column"):
        fit(with_paths_in(moved, snr=0), path)


@dataclass(frozen=True)
class Classify(Task):
    levels: tuple = (1, 2.5)
    folder: Path = Path("a")
    names: dict = dataclasses.field(default_factory=lambda: {"a": [1, None]})

    def make_assets(self, split):
        return {"topics": {name: number for number, name in enumerate(sorted(set(split.column("topic"))))}}

    def load(self, row, draw):
        return row.assets["topics"][row["topic"]]

    def collate(self, items):
        return torch.tensor(items)


def test_from_checkpoint_gives_the_task_and_its_assets_with_no_corpus(root, rows, tmp_path):
    path = checkpoint(task_module(root, Classify(levels=(3, 4))), tmp_path)
    write_jsonl((moved := root.rename(tmp_path / "moved")) / "dev.jsonl", rows[2:3])
    data = TaskDataModule.from_checkpoint(path)
    assert data.task == Classify(levels=(3, 4)) and data.assets == {"topics": {"t0": 0, "t1": 1, "t2": 2}}
    assert data.hparams["task"] == {"_task": "Classify", "levels": [3, 4], "folder": "a", "names": {"a": [1, None]}}
    data = TaskDataModule.from_checkpoint(path, root=moved, train=None, test="dev")
    assert [batch.tolist() for batch in data.test_dataloader()] == [[2]]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Classify(names={1: 2}), "the names of its task"),
        (Classify(levels=np.ones(2)), "the levels of its task"),
        (Calling(max, list), "the settings of its task"),
    ],
)
def test_a_task_that_a_checkpoint_cannot_hold_must_be_passed_again(root, tmp_path, task, message):
    torch.save(task_module(root, task).state_dict(), tmp_path / "a.ckpt")
    with pytest.raises(DataError, match=f"cannot hold {message}.*pass the task again"):
        TaskDataModule.from_checkpoint(tmp_path / "a.ckpt")
    assert TaskDataModule.from_checkpoint(tmp_path / "a.ckpt", task=task).task is task


def test_a_checkpoint_makes_nothing_be_imported(root, tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text("open('the code was run', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    state = open_state(task_module(root))
    state["settings"]["task"] |= {"_task": "Other", "_rebuild": {"module": "elsewhere", "types": {}}}
    torch.save(state, tmp_path / "a.ckpt")
    with pytest.raises(DataError, match="Other, which has not been imported from elsewhere"):
        TaskDataModule.from_checkpoint(tmp_path / "a.ckpt")
    assert not Path("the code was run").exists()


def test_batches_are_planned_from_the_tasks_lengths_and_filtered_by_the_rows_own(root, rows):
    class Short(Enhance):
        def lengths(self, split):
            return np.minimum(split.seconds, 0.1)

    plan = task_module(root, Short(), batching={"max_seconds": 0.45}, filter={"min_seconds": 0.3}).plan()
    assert sorted(np.concatenate(list(plan))) == [index for index, row in enumerate(rows) if row["duration"] >= 0.3]
    assert max(map(len, plan)) == 4


def test_mixing_and_skipping(root, rows):
    def load(row, draw):
        if row["snr"] == 3:
            raise RowError("it is not to our taste")
        return row["topic"], row.audio("clean")

    (root / rows[6]["clean"]).unlink()
    data = task_module(root, Calling(load), on_error="skip", mixing={"by": "topic", "weights": {"t1": 0, "t2": 2}})
    counts = collections.Counter(topic for batch in data.train_dataloader() for topic, _ in batch)
    drawn = np.concatenate(list(data.plan())).tolist()
    assert counts["t2"] > 3 * counts["t0"] > counts["t1"] == 0
    assert data.skipped["training"] == drawn.count(3) + drawn.count(6) == len(drawn) - counts.total() > 1
    with pytest.raises(DataError, match=r"train\.jsonl, id 'train3': it is not to our taste"):
        list(task_module(root, Calling(load), filter={"max_seconds": 0.44}).train_dataloader())


Pair = collections.namedtuple("Pair", ["first", "second"])


@dataclass(frozen=True, slots=True)
class Frozen:
    audio: torch.Tensor
    rest: dict


def nested(items):
    audio, lengths = pad(item.repeat(4) for item in items)
    rest = {"same": audio, "view": audio[:1], "list": [lengths, "text"], "own": torch.stack([audio, -audio])}
    return Pair(Frozen(audio, rest), (audio.bfloat16(), audio[:, :5].bfloat16(), torch.tensor(1.5), audio > 0))


def tensors_in(batch):
    rest = batch.first.rest
    return [batch.first.audio, rest["same"], rest["view"], rest["list"][0], rest["own"], *batch.second]


def test_a_batch_of_any_shape_comes_whole_from_a_worker_and_stays_as_it_was(root):
    task = Calling(lambda row, draw: row.audio(), nested)
    expected = [tensors_in(batch) for batch in task_module(root, task).train_dataloader()]
    # Only a part of each batch is kept, so that the worker uses the memory of the rest again.
    loader = task_module(root, task, loader={"num_workers": 1}).train_dataloader()
    kept = [tensors_in(batch)[1:] for batch in loader]
    for _ in range(3):
        list(loader)
    for ours, theirs in zip(kept, expected, strict=True):
        assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(ours, theirs[1:], strict=True))


def test_every_tensor_of_a_batch_is_pinned_and_moved(root, monkeypatch):
    data = task_module(root, Calling(lambda row, draw: row.audio(), nested))
    batch = next(iter(data.train_dataloader()))
    assert all(tensor.is_meta for tensor in tensors_in(data.transfer_batch_to_device(batch, torch.device("meta"), 0)))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    assert all(tensor.is_meta for tensor in tensors_in(pinned(batch))) and batch.first.rest["list"][1] == "text"
    assert not any(tensor.is_meta for tensor in tensors_in(batch)) and len(fit(data, max_epochs=1)) == 4


@needs_gpu
def test_a_batch_reaches_the_gpu(root):
    data = task_module(root, Calling(lambda row, draw: row.audio(), nested), loader={"num_workers": 1})
    assert all(tensor.is_pinned() for tensor in tensors_in(next(iter(data.train_dataloader()))))
    assert all(tensor.is_cuda for batch in fit(data, accelerator="gpu") for tensor in tensors_in(batch))


@pytest.mark.filterwarnings("ignore:You have overridden")
def test_a_models_own_way_of_moving_batches_is_kept(root):
    class Moving(Model):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return "moved by the model"

    trainer(max_steps=1).fit(model := Moving(), task_module(root))
    assert model.batches() == ["moved by the model"]


def test_the_monitor_measures_the_audio_that_was_read(root, rows):
    trainer(max_epochs=1, callbacks=[DataMonitor()]).fit(model := Model(), task_module(root, Enhance(seconds=0.5)))
    figures, batches = model.trainer.callback_metrics, model.batches()
    assert float(figures["data/hours/train"]) == pytest.approx(sum(min(row["duration"], 0.5) for row in rows) / 3600)
    filled = sum(int(batch["lengths"].sum()) for batch in batches) / sum(batch["noisy"].numel() for batch in batches)
    assert float(figures["data/padding"]) == pytest.approx(1 - filled, abs=1e-6) and filled < 1


def from_global_generators():
    return Calling(
        lambda row, draw: (len(row.audio()), random.random(), np.random.rand(), float(torch.rand(()))),
        lambda items: (items, random.random()),
    )


def test_the_global_generators_are_keyed_and_put_back(root):
    assert_exact(lambda: task_module(root, from_global_generators()), batches=6)
    torch.manual_seed(0)
    numbers = [
        item[1:] for items, _ in task_module(root, from_global_generators()).train_dataloader() for item in items
    ]
    assert len(np.unique(numbers)) == 36 and torch.rand(()) == torch.rand((), generator=torch.manual_seed(0))


def test_remote_rows_give_the_same_numbers_from_the_global_generators(root, caplog):
    with serving(root) as server:
        assert crops(task_module(server.url).train_dataloader()) == crops(task_module(root).train_dataloader())
        assert "one at a time" not in caplog.text
        remote = list(task_module(server.url, from_global_generators()).train_dataloader())
    assert remote == list(task_module(root, from_global_generators()).train_dataloader())
    assert caplog.text.count("one at a time") == 1


def test_hydra_makes_the_task(root):
    overrides = ["data=task", "data.task._target_=tests.support.pairs.Enhance", f"data.root={root}", "data.train=train"]
    for override in ("data.task.seconds=0.1", "+data.task.seconds=0.1"):
        assert compose_datamodule(*overrides, override).task == Enhance(seconds=0.1)
    assert compose_datamodule(*overrides).hparams == TaskDataModule(Enhance(), root=root, train="train").hparams
    with pytest.raises(DataError, match=r"data\.task: cannot make tests\.support\.pairs\.Enhance.*secs"):
        compose_datamodule(*overrides, "data.task.secs=1")
    with pytest.raises(DataError, match=r"data\.task\._target_ is not set"):
        compose_datamodule("data=task")


@pytest.mark.long
def test_the_commands(root, rows):
    (root / rows[4]["clean"]).write_bytes(b"")
    given = ["data=task", "data.task._target_=tests.support.pairs.Enhance", f"data.root={root}", "data.train=train"]
    assert (
        command("check", *given).returncode == 1 and Path("check/exclude.txt").read_text() == "train\ttrain\ttrain4\n"
    )
    assert "train4-clean.flac" in json.loads(Path("check/report.json").read_text())["findings"][0]["message"]
    assert command("inspect", *given).returncode == 0 and Path("inspect.html").read_text().count("<audio") >= 1
    assert "reads another audio column" in command("pack", *given).stderr
    assert "train has no model for a TaskDataModule" in command("train", *given).stderr


@dataclass(frozen=True)
class Hiding(Enhance):
    lengths: int = 3


class WrongLengths(Enhance):
    def lengths(self, split):
        return [1.0]


class WrongAssets(Enhance):
    def make_assets(self, split):
        return {"topics": set(split.column("topic"))}


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (Enhance, {}, r"Give an instance: Enhance\(\)"),
        (print, {}, "subclass of speech_datamodule.Task"),
        (Hiding(), {}, r"Hiding\.lengths hides Task's member"),
        (WrongLengths(), {}, r"shape \(1,\) for 12 rows"),
        (WrongAssets(), {}, r"WrongAssets\.make_assets returned a set"),
        (Calling(lambda row, draw: 1, lambda items: None), {}, "collate returned None"),
        (
            Enhance(),
            {"batching": {"pad_to_multiple": 8}},
            r"pad_to_multiple does nothing unless Enhance.load calls row\.inputs",
        ),
        (Enhance(), {"filter": {"max_tokens": 8}}, "max_tokens"),
    ],
)
def test_a_mistake_is_named(root, task, options, message):
    with pytest.raises(DataError, match=message):
        list(task_module(root, task, **options).train_dataloader())


class HalfSeconds(Calling):
    def lengths(self, split):
        return np.full(len(split), 0.5)


def half_seconds(tmp_path, load):
    write_pairs(tmp_path / "corpus", "train", [24000] * 8)
    return task_module(
        tmp_path / "corpus", HalfSeconds(load), val="train", batching={"max_seconds": 2, "order": "sorted"}
    )


@pytest.mark.parametrize(
    "load",
    [
        lambda row, draw: row.audio(),
        lambda row, draw: {"audio": 2 * row.audio(sample_rate=8000)[None, :8000]},
        lambda row, draw: (row.audio(seconds=0.5), row.audio("clean", channels=[0, 0]).numpy()),
        lambda row, draw: row.features(draw).T,
        lambda row, draw: row.features(draw, row.audio(seconds=0.5).repeat(3)),
    ],
)
def test_lengths_that_understate_cannot_break_the_cap(tmp_path, load):
    data = half_seconds(tmp_path, load)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        with pytest.raises(DataError, match=r"load returned 1\.\d+ s of .*'train\d'.*max_seconds=2.*\.lengths"):
            list(loader)


@pytest.mark.parametrize(
    "load",
    [
        lambda row, draw: (row.audio()[4000:12000].clone(), torch.zeros(192)),
        lambda row, draw: (row.features(draw)[:50], row.audio(sample_rate=48000)[:24000]),
        lambda row, draw: (row.audio(seconds=0.5), row.audio("clean", aligned=False)),
    ],
)
def test_a_task_may_read_more_than_it_returns(tmp_path, load):
    assert list(map(len, half_seconds(tmp_path, load).train_dataloader())) == [4, 4]
