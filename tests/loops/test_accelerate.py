"""Accelerate's `prepare`, its gathering and its saved states. test_setups.py has random stops and resumes."""

import itertools
import json
import logging

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from torch.distributed.device_mesh import init_device_mesh

from speech_datamodule import DataError, SpeechToTextDataModule, Task, TaskDataModule, demo_corpus, pad, replay
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import CHECKOUT, ids_of, run_ranks


def small(root, **options):
    return module(root, **{"val": "dev", "batching": {"max_rows": 4}, **options})


class Features(Task):
    def load(self, row, draw):
        return row.inputs(draw)

    def collate(self, items):
        return {"inputs": pad(items)[0]}


def test_a_batch_is_moved_to_the_device_unless_prepare_is_told_not_to(root):
    accelerator = Accelerator(cpu=True)
    for make in (small, lambda root, **more: TaskDataModule(Features(), root=root, train="train", **more)):
        loaders = [make(root, features_on_device=True, features="fbank").train_dataloader() for _ in range(2)]
        moved, left = (next(iter(one)) for one in accelerator.prepare(*loaders, device_placement=[None, False]))
        if make is small:
            assert moved.inputs.shape[1] > 0 and left.inputs.shape[1] == 0
        else:
            assert torch.is_tensor(moved["inputs"]) and not torch.is_tensor(left["inputs"])


def test_the_last_batch_of_an_epoch_ends_an_optimizer_step(root):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    loader, ends = accelerator.prepare(small(root).train_dataloader()), []
    for _ in itertools.chain(loader, loader):
        with accelerator.accumulate():
            ends.append(accelerator.sync_gradients)
    assert [number for number, is_end in enumerate(ends) if is_end] == [3, 7, 9, 13, 17, 19]


def test_skipping_batches_and_an_accumulation_that_does_not_fit_are_refused(root):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = accelerator.prepare(small(root).train_dataloader())
    for skipping in (skip_first_batches, accelerator.skip_first_batches):
        with pytest.raises(DataError, match="No batch needs skipping"):
            list(skipping(loader, 2))
    with pytest.raises(DataError, match="Set gradient_accumulation_steps=4"):
        list(accelerator.prepare(small(root, batching={"batches_per_step": 4}).train_dataloader()))


def test_two_datamodules_resume_and_another_number_of_them_is_refused(root, tmp_path):
    def prepared(accelerator, count):
        accelerator.free_memory()
        return [accelerator.prepare(small(root, seed=seed).train_dataloader()) for seed in range(count)]

    accelerator = Accelerator(cpu=True)
    running = list(map(iter, prepared(accelerator, 2)))
    for batches in (running[0], running[1], running[1]):
        next(batches)
    accelerator.save_state(tmp_path / "saved")
    resumed = prepared(accelerator, 2)
    accelerator.load_state(tmp_path / "saved")
    for loader, batches in zip(resumed, running, strict=True):
        assert_same_batches(loader, batches)
    prepared(accelerator, 1)
    with pytest.raises(DataError, match=r"loaders of 2 DataModule.*those of 1"):
        accelerator.load_state(tmp_path / "saved")


def test_evaluation_takes_the_saved_assets_and_a_state_without_ours_is_reported(root, tmp_path, caplog):
    accelerator, data = Accelerator(cpu=True), small(root)
    accelerator.save_state(tmp_path / "bare")
    next(iter(accelerator.prepare(data.train_dataloader())))
    accelerator.save_state(tmp_path / "saved")
    with caplog.at_level(logging.WARNING):
        accelerator.load_state(tmp_path / "bare")
    assert "holds no position in this data" in caplog.text

    write_split(root, "other", varied(5), texts=["xyz"] * 5)
    accelerator.free_memory()
    other = small(root, train="other")
    loader = accelerator.prepare(other.val_dataloader())
    accelerator.load_state(tmp_path / "saved")
    assert_same_batches(loader, data.val_dataloader())
    with pytest.raises(DataError, match="cannot resume exactly"):
        next(iter(other.train_dataloader()))
    assert_same_batches(SpeechToTextDataModule.from_checkpoint(tmp_path / "saved").val_dataloader(), loader)


def gathered(root, name, max_rows):
    # Made before there are ranks.
    loader = small(root, val=name, batching={"max_rows": max_rows}).val_dataloader()
    accelerator = Accelerator(cpu=True)
    rows, ids = [], []
    try:
        for batch in accelerator.prepare(loader):
            rows += accelerator.gather_for_metrics(({"rows": batch.rows}, batch.rows.sum()))[0]["rows"].tolist()
            ids += accelerator.gather_for_metrics(batch.ids)
    except DataError as error:
        return str(error)
    assert ids == [f"{name}{row}" for row in rows]
    return sorted(rows)


def gathered_afterwards(root):
    accelerator = Accelerator(cpu=True)
    rows = [batch.rows for batch in accelerator.prepare(small(root, batching={"max_rows": 1}).val_dataloader())]
    return sorted(accelerator.gather_for_metrics(torch.cat(rows)).tolist())


def test_going_back_inside_a_step_drops_its_gradients(root, tmp_path):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), torch.nn.Linear(1, 1)
    model, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), small(root).train_dataloader())
    accelerator.save_state(tmp_path / "saved")
    accelerator.backward(model(torch.ones(1)).sum())
    accelerator.load_state(tmp_path / "saved")
    assert model.weight.grad is None and len(loader.dataset) == 37


def test_gather_for_metrics_gives_each_row_once_or_refuses_on_every_rank(root):
    write_split(root, "one", [0.3])
    assert run_ranks(2, gathered, root, "dev", 4) == [list(range(11))] * 2
    assert run_ranks(2, gathered_afterwards, root) == [list(range(11))] * 2
    assert run_ranks(2, gathered, root, "one", 4) == [[0]] * 2
    assert all("call gather_for_metrics at each step" in one for one in run_ranks(2, gathered, root, "dev", 1))


def on_a_mesh(root):
    accelerator = Accelerator(cpu=True)
    # Accelerate builds its mesh only for GPUs.
    accelerator.state.device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
    prepared = accelerator.prepare(small(root).train_dataloader())
    validation = accelerator.prepare(small(root).val_dataloader())
    rows = [row for batch in validation for row in accelerator.gather_for_metrics(batch.rows).tolist()]
    return ids_of(prepared), ids_of(small(root).train_dataloader()), sorted(rows)


def test_the_mesh_is_followed(root):
    shares = [small(root, loader={"num_workers": 0, "rank": rank, "world_size": 2}) for rank in (0, 0, 1, 1)]
    expected = [ids_of(data.train_dataloader()) for data in shares]
    assert run_ranks(4, on_a_mesh, root) == [(ids, ids, list(range(11))) for ids in expected]


def test_a_stored_state_of_format_3_resumes_and_replays(tmp_path):
    sample = json.loads((CHECKOUT / "tests/samples/sealed-state-3.json").read_text(encoding="utf-8"))
    torch.save(sample["file"], tmp_path / "speech_datamodule.pt")
    assert [batch.ids for batch in replay(tmp_path, step=0, root=demo_corpus())[0]] == sample["trained"]
    data = SpeechToTextDataModule.from_checkpoint(tmp_path, root=demo_corpus(), loader={"num_workers": 0})
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = accelerator.prepare(data.train_dataloader())
    accelerator.load_state(tmp_path)
    assert next(iter(loader)).ids == sample["next"]
