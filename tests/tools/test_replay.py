"""`batch_at` and `replay`. tests/lightning/test_setups.py replays random runs of several processes."""

import dataclasses
import shutil

import pytest
import torch

from speech_datamodule import DataError, KaldiChunkDataModule, Task, TaskDataModule, TextDataModule, pad, replay
from speech_datamodule.state import history
from speech_datamodule.tools.replaying import write_replay
from tests.support.corpora import assert_same_batches, module, open_state, varied, write_split, write_tsv
from tests.support.jobs import Recorder, ids_of, trainer


@pytest.fixture
def root(tmp_path):
    for name, count in (("train", 24), ("more", 6)):
        write_split(tmp_path / "corpus", name, varied(count))
    return tmp_path / "corpus"


def data(root, **options):
    defaults = {"batching": {"max_rows": 3}, "augment": ["speed", "noise", "specaugment"], "on_change": "continue"}
    return module(root, **defaults | options)


def run(datamodule, path, model=None, **options):
    """Trains on from `path` if it exists, and saves there."""
    model, runner = model or Recorder(), trainer(**options)
    runner.fit(model, datamodule=datamodule, ckpt_path=path if path.exists() else None)
    runner.save_checkpoint(path)
    return model.batches()


def replayed(path, steps, **overrides):
    overrides.setdefault("cache_dir", path.parent / "cache")
    return [batch for step in steps for batch in replay(path, step=step, **overrides)[0]]


@pytest.mark.parametrize("options", [{}, {"features_on_device": True}, {"loader": {"num_workers": 1}}])
def test_batch_at_is_the_batch_that_training_gets(root, tmp_path, options):
    batches, fresh = run(data(root, **options), tmp_path / "a.ckpt", max_epochs=2), data(root, **options)
    assert_same_batches([fresh.batch_at(epoch=n // 8, index=n % 8) for n in range(16)], batches)
    assert sorted(fresh.batch_at(1, 8, 3).rows.tolist()) == sorted(fresh.plan(1, 3)[8])
    assert open_state(fresh)["place"]["legs"] == []
    with pytest.raises(DataError, match=r"no batch 8.*has 8"):
        fresh.batch_at(index=8)


@pytest.mark.parametrize("kept", [0, 10**6])
def test_steps_before_an_edit_of_the_exclude_file_and_a_move_are_replayed(root, tmp_path, monkeypatch, kept):
    monkeypatch.setattr(history, "_MOST_KEPT_CHARACTERS", kept)
    path, options = tmp_path / "a.ckpt", {"filter": {"exclude": "bad.txt"}}
    (root / "bad.txt").write_text("train1\n")
    batches = run(data(root, **options), path, max_steps=2)
    (root / "bad.txt").write_text("train2\ntrain3\n")
    batches += run(data(root, **options), path, max_steps=3)
    batches += run(data(root, **options), path, max_steps=4)
    root = root.rename(tmp_path / "moved")
    for steps in (6, 12):
        batches += run(data(root, train=["more", "train"], **options), path, max_steps=steps)
        assert_same_batches(replayed(path, range(steps)), batches)
    assert_same_batches(replayed(path, [3], root=root.rename(tmp_path / "again")), batches[3:4])


def test_a_step_whose_data_has_changed_says_so(root, tmp_path):
    batches = run(data(root), path := tmp_path / "a.ckpt", max_steps=3)
    write_split(root, "train", varied(24), texts=["red"] * 24)
    with pytest.raises(DataError, match="has since changed: the manifest train differs in its text column"):
        replayed(path, [1])
    rows = write_split(root, "train", varied(24))
    write_tsv(root / "train.tsv", rows[1:])
    with pytest.raises(DataError, match="has since changed: the manifest train had 24 rows and has 23"):
        replayed(path, [1])
    write_tsv(root / "renamed.tsv", rows)
    (root / "train.tsv").unlink()
    assert ids_of(replayed(path, [1], train="renamed")) == batches[1].ids
    with pytest.raises(DataError, match=r"data.seed was 0 and is 1"):
        replayed(path, [1], train="renamed", seed=1)
    shutil.rmtree(root)
    with pytest.raises(DataError, match=r"Step 1 cannot be replayed.*corpus"):
        replayed(path, [1])


def test_a_step_that_is_not_recorded_is_named(root, tmp_path):
    run(data(root), path := tmp_path / "a.ckpt", max_steps=3)
    with pytest.raises(DataError, match=r"no record of step 3. Its steps are from 0 to 2"):
        replayed(path, [3])
    run(data(root), path := tmp_path / "b.ckpt", max_epochs=2, overfit_batches=2)
    with pytest.raises(DataError, match="no record of steps"):
        replayed(path, [0])


class TwoOptimizers(Recorder):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, dataloader_iter):
        for _ in range(2):
            self.manual_backward(super().training_step(*next(dataloader_iter)[:2]))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [super(TwoOptimizers, self).configure_optimizers() for _ in range(2)]


def test_a_step_may_take_several_batches_and_advance_several_optimizers(root, tmp_path):
    batches = run(data(root), path := tmp_path / "a.ckpt", TwoOptimizers(), max_epochs=2)
    assert len(batches) == 16
    for first in (0, 1):
        assert_same_batches(replayed(path, range(first, 16, 2)), batches)


def test_a_loader_that_is_cycled_is_replayed(root, tmp_path):
    class Model(Recorder):
        def training_step(self, batch, index):
            return super().training_step(batch[0], index)

    model, runner = Model(), trainer(max_epochs=2)
    runner.fit(model, [data(root, train="more").train_dataloader(), range(5)])
    runner.save_checkpoint(tmp_path / "a.ckpt")
    assert_same_batches(replayed(tmp_path / "a.ckpt", range(10)), model.batches())


@dataclasses.dataclass(frozen=True)
class Scaled(Task):
    change: object

    def load(self, row, draw):
        return self.change(row.audio()) * draw.generator("gain").random()

    def collate(self, items):
        return pad(items)[0]


def test_a_users_own_task_is_given_again(root, tmp_path):
    class Model(Recorder):
        def training_step(self, batch, _):
            self.seen["train"].append((0, batch))
            return self.weight

    options = {"root": root, "train": "train", "batching": {"max_rows": 3}, "cache_dir": tmp_path / "cache"}
    batches = run(TaskDataModule(task := Scaled(lambda x: -x), **options), tmp_path / "a.ckpt", Model(), max_steps=2)
    with pytest.raises(DataError, match="pass the task again"):
        replayed(tmp_path / "a.ckpt", [1])
    assert torch.equal(replayed(tmp_path / "a.ckpt", [1], task=task)[0], batches[1])


def test_the_page_has_every_row_and_keeps_text_as_text(root, tmp_path):
    write_split(root, "train", varied(24), texts=["<script>&"] * 24)
    batches = run(data(root), path := tmp_path / "a.ckpt", max_steps=2, accumulate_grad_batches=2)
    write_replay(path, 1, {"cache_dir": tmp_path / "cache"}, tmp_path / "step.html")
    page = (tmp_path / "step.html").read_text()
    assert (
        page.count("<audio") == page.count("<img") == page.count("&lt;script&gt;&amp;") == 6 and "<script" not in page
    )
    assert sorted((tmp_path / "step.ids.txt").read_text().split()) == sorted(ids_of(batches[2:]))


def test_chunks_and_text_are_replayed(root, tmp_path):
    options = {"root": root, "cache_dir": tmp_path / "cache", "loader": {"num_workers": 0}, "batching": {"max_rows": 4}}
    (root / "lines.en").write_text("".join(f"{'ab ' * (1 + n % 4)}\n" for n in range(20)))
    modules = {
        "<audio": KaldiChunkDataModule(train="train", chunks={"min_frames": 5, "max_frames": 9}, **options),
        "<small>ab": TextDataModule(train="lines", pairs="en", tokenizer={"model_type": "char"}, **options),
    }
    for number, (shown, datamodule) in enumerate(modules.items()):
        batches = run(datamodule, path := tmp_path / f"{number}.ckpt", max_steps=3)
        assert_same_batches(replayed(path, range(3)), batches)
        write_replay(path, 2, {"cache_dir": tmp_path / "cache"}, tmp_path / "step.html")
        assert (tmp_path / "step.html").read_text().count(shown) == 4
