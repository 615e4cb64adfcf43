"""Plain loops and Fabric: shares, epochs, and states for any checkpointer."""

import inspect
import itertools
import json
import math
import os

import pytest
import torch
import torch.distributed.checkpoint as checkpoints
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy

from speech_datamodule import DataError, Loader, SpecAugment, SpeechToTextDataModule, Task, TaskDataModule, replay
from tests.support.corpora import assert_same_batches, module
from tests.support.jobs import ids_of, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def small(root, **options):
    return module(root, **{"val": "dev", "batching": {"max_rows": 4}, "augment": [SpecAugment()], **options})


def share(rank, world_size):
    return Loader(num_workers=0, rank=rank, world_size=world_size)


def test_a_named_share_is_that_ranks_part_of_the_plan_and_of_each_evaluation_set(root):
    plan = [sorted(rows) for rows in small(root).plan(0, 3)]
    validated = []
    for rank in range(3):
        data = small(root, loader=share(rank, 3))
        assert [sorted(batch.rows.tolist()) for batch in data.train_dataloader()] == plan[rank::3]
        validated += ids_of(data.val_dataloader())
    assert sorted(validated) == sorted(f"dev{row}" for row in range(11))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 1}, "needs data.loader.world_size"),
        ({"world_size": 2}, "from 0 to 1"),
        ({"rank": 2, "world_size": 2}, "from 0 to 1"),
    ],
)
def test_half_a_share_is_refused(options, message):
    with pytest.raises(DataError, match=message):
        Loader(**options)


def with_shares(root, ranks, world_size):
    torch.distributed.init_process_group("gloo")
    data = small(root, loader=share(ranks[int(os.environ["RANK"])], world_size))
    try:
        return ids_of(data.train_dataloader())
    except DataError as error:
        return str(error)


def test_peers_get_the_same_batches_and_a_share_that_no_process_takes_is_refused(root):
    assert run_ranks(2, with_shares, root, [0, 0], 1) == [ids_of(small(root).train_dataloader())] * 2
    assert sum("would never be served" in result for result in run_ranks(2, with_shares, root, [0, 0], 2)) == 1


def under_fabric(root):
    early = small(root, batching={"max_rows": 4, "batches_per_step": 2})
    validation = early.val_dataloader()
    strategy = ModelParallelStrategy(lambda model, mesh: model, data_parallel_size=2, tensor_parallel_size=2)
    fabric = Fabric(accelerator="cpu", devices=4, strategy=strategy)
    fabric.launch()
    return [ids_of(loader) for loader in fabric.setup_dataloaders(early.train_dataloader(), validation)]


def test_fabrics_mesh_is_followed(root):
    replicas = [small(root, batching={"max_rows": 4, "batches_per_step": 2}, loader=share(rank, 2)) for rank in (0, 1)]
    first, second = ([ids_of(data.train_dataloader()), ids_of(data.val_dataloader())] for data in replicas)
    assert run_ranks(4, under_fabric, root) == [first, first, second, second]


def test_set_epoch_chooses_the_epoch_and_undoes_a_look_at_the_first_batch(root):
    data = small(root)
    loader = data.train_dataloader()
    for epoch in (3, 3, 0, 1):
        next(iter(loader))
        loader.set_epoch(epoch)
        assert data.epoch == epoch
        assert_same_batches(loader, [data.batch_at(epoch, index) for index in range(len(loader))])
    assert_same_batches([next(iter(loader))], [data.batch_at(2, 0)])


@pytest.mark.parametrize("done", [3, 10])
def test_set_epoch_keeps_a_loaded_position_and_refuses_to_go_back_past_it(root, done):
    loader = small(root).train_dataloader()
    loader.set_epoch(2)
    batches = iter(loader)
    list(itertools.islice(batches, done))
    resumed = small(root).train_dataloader()
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(DataError, match=r"set_epoch\(0\) would lose the position .* in epoch 2"):
        resumed.set_epoch(0)
    resumed.set_epoch(2)
    next(iter(resumed), None)
    resumed.set_epoch(2)
    assert_same_batches(resumed, batches)
    resumed.set_epoch(3)
    assert_same_batches(resumed, loader)


@pytest.mark.parametrize("holder", ["data", "loader"])
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_torchs_distributed_checkpoint_holds_the_state_after_a_change_of_settings(
    root, tmp_path, holder, is_asynchronous
):
    if is_asynchronous and "no_dist" not in inspect.signature(checkpoints.async_save).parameters:
        pytest.skip("This torch saves asynchronously only with a process group.")
    first = small(root, batching={"max_rows": 2})
    list(itertools.islice(first.train_dataloader(), 3))
    data, resumed = small(root, on_change="continue"), small(root, on_change="continue")
    data.load_state_dict(first.state_dict())
    loader = data.train_dataloader()
    batches = iter(loader)
    taken = list(itertools.islice(batches, 2))
    saved = {"input": data if holder == "data" else loader}
    if is_asynchronous:
        checkpoints.async_save(saved, checkpoint_id=tmp_path / "saved", no_dist=True).result()
    else:
        checkpoints.save(saved, checkpoint_id=tmp_path / "saved")
    checkpoints.load(
        {"input": resumed if holder == "data" else resumed.train_dataloader()}, checkpoint_id=tmp_path / "saved"
    )
    assert_same_batches(resumed.train_dataloader(), batches)
    assert_same_batches(replay(tmp_path / "saved", step=4)[0], taken[1:])
    assert SpeechToTextDataModule.from_checkpoint(tmp_path / "saved").tokenizer.pieces == first.tokenizer.pieces


ODD_ASSETS = {"numbers": {1: (2, [3, (4,)]), ("a", None): math.inf}, "names": {"speech_datamodule_tuple": [1]}}


class OddAssets(Task):
    def make_assets(self, train):
        return ODD_ASSETS

    def load(self, row, draw):
        return row.assets

    def collate(self, items):
        return items


def test_a_state_is_json_with_fixed_keys_and_loses_nothing_of_a_tasks_assets(root):
    def made(task):
        return TaskDataModule(task, root=root, train="train", loader={"num_workers": 0})

    data = made(OddAssets())
    fresh = data.state_dict()
    list(data.train_dataloader())
    state = json.loads(json.dumps(data.state_dict()))
    assert state.keys() == fresh.keys() and {type(value) for value in state.values()} == {int, str}
    resumed = made(OddAssets())
    resumed.load_state_dict(state)
    assert dict(next(iter(resumed.train_dataloader()))[0]) == ODD_ASSETS


def test_a_loop_that_fetches_ahead_saves_the_batches_that_it_has_trained_on(root, tmp_path):
    (root / "train_5.wav").unlink()
    whole = small(root, on_error="skip", normalize="none")
    expected = list(whole.train_dataloader())
    loader = small(root, on_error="skip", normalize="none").train_dataloader()
    list(loader)
    for steps in range(len(expected) + 1):
        resumed = small(root, on_error="skip", normalize="none")
        resumed.load_state_dict(state := loader.state_dict(steps=steps))
        assert resumed.skipped["training"] == sum(len(batch.skipped) for batch in expected[:steps])
        if steps < len(expected):
            assert_same_batches(resumed.train_dataloader(), expected[steps:])
        torch.save(state, tmp_path / "state.pt")
        with pytest.raises(DataError, match="has no record"):
            replay(tmp_path / "state.pt", step=steps)
    with pytest.raises(DataError, match="steps=11, but this pass over the loader has served 10"):
        loader.state_dict(steps=11)

    # The next pass has fetched nothing yet, and its count must not be taken for the last one's.
    iter(loader)
    resumed.load_state_dict(loader.state_dict(steps=0))
    assert_same_batches(resumed.train_dataloader(), whole.train_dataloader())

    list(itertools.islice(loader, 7))
    resumed.load_state_dict(loader.state_dict(steps=8))
    assert resumed.skipped["training"] == sum(len(batch.skipped) for batch in expected[:8])
    assert_same_batches(resumed.train_dataloader(), expected[8:])


@pytest.mark.parametrize("batches_per_step", [None, 4])
def test_replay_counts_a_plain_loops_steps_over_epochs_and_resumes(root, tmp_path, batches_per_step):
    batching = {"max_rows": 4, "batches_per_step": batches_per_step}
    data, resumed = small(root, batching=batching), small(root, batching=batching)
    loader = data.train_dataloader()
    batches = [*loader, *itertools.islice(loader, 3)]
    resumed.load_state_dict(data.state_dict())
    batches += resumed.train_dataloader()
    torch.save({"data": resumed.state_dict()}, tmp_path / "state.pt")
    size = batches_per_step or 1
    for step in (0, 3, 4, len(batches) // size - 1):
        assert_same_batches(replay(tmp_path / "state.pt", step=step)[0], batches[step * size : (step + 1) * size])
