import functools
import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint

from speech_datamodule.plan.batching import Batching, Caps
from speech_datamodule.plan.schedule import Position, Schedule
from speech_datamodule.plan.training import LengthPlan
from tests.support.corpora import assert_same_batches, module, varied, write_split
from tests.support.jobs import CHECKOUT, Recorder, fit, ids_of, run_python, run_ranks, trainer
from tests.support.resuming import EVERY_HOOK, SaveAt, assert_resumes_from_every_step


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(24), language="en")
    write_split(tmp_path / "corpus", "fr", varied(5), language="fr")
    return tmp_path / "corpus"


def mixed(root, workers=0, **options):
    defaults = {"train": "train,fr", "val": "fr", "mixing": {"alpha": 0.5}, "augment": "specaugment"}
    return module(root, loader={"num_workers": workers}, **{**defaults, "batching": {"max_seconds": 2.5}, **options})


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_resume_from_any_hook_gives_the_same_tensors(root, tmp_path, world_size):
    counts = run_ranks(world_size, assert_resumes_from_every_step, functools.partial(mixed, root), tmp_path, EVERY_HOOK)
    assert min(counts) >= 18


@pytest.mark.parametrize(
    "options",
    [{"accumulate_grad_batches": 3}, {"val_check_interval": 2}, {"limit_train_batches": 3}, {"limit_val_batches": 0}],
    ids=str,
)
def test_resumes_are_exact_under_the_trainers_options(root, tmp_path, options):
    assert assert_resumes_from_every_step(functools.partial(mixed, root), tmp_path, EVERY_HOOK[2:], **options) >= 8


@pytest.mark.parametrize("last_run", [{"max_steps": 150}, {"max_epochs": 3}], ids=str)
def test_stopping_three_times_gives_the_unbroken_sequence(tmp_path, last_run):
    root, path, served = tmp_path / "corpus", None, []
    write_split(root, "train", [0.1] * 100, same_audio=True)
    write_split(root, "dev", [0.1])
    options = {"val": "dev", "batching": {"max_rows": 2}}
    for limit in ({"max_steps": 30}, {"max_steps": 40}, {"max_steps": 50}, last_run):
        model, runner = Recorder(), trainer(**limit)
        runner.fit(model, datamodule=module(root, **options), ckpt_path=path)
        runner.save_checkpoint(path := tmp_path / "last.ckpt")
        served += model.batches()
    assert_same_batches(served, fit(module(root, **options), max_epochs=3).batches())
    assert model.validations == 2


class Scheduled(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


def test_reading_estimated_stepping_batches_changes_nothing(root, tmp_path):
    whole = fit(mixed(root), max_epochs=2, callbacks=[SaveAt(tmp_path)]).batches()
    model = Scheduled()
    trainer(max_epochs=2).fit(model, datamodule=mixed(root, 2), ckpt_path=tmp_path / "3-on_train_batch_end.ckpt")
    assert_same_batches(model.batches(), whole[3:])


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_batch_start"])
@pytest.mark.parametrize("limit", ["max_epochs", "max_steps"])
def test_resuming_again_after_every_step_keeps_the_count_of_epochs(root, tmp_path, hook, limit):
    whole = fit(mixed(root), max_epochs=3)
    options, source = {limit: 3 if limit == "max_epochs" else len(whole.batches())}, None
    for done in range(len(whole.batches())):
        model = fit(mixed(root), source, callbacks=[SaveAt(tmp_path / str(done), [hook], most=1)], **options)
        assert [(epoch, batch.ids) for epoch, batch in model.seen["train"]] == [
            (epoch, batch.ids) for epoch, batch in whole.seen["train"][done:]
        ]
        source = tmp_path / f"{done}/1-{hook}.ckpt"


def test_a_resumed_run_saves_no_half_accumulated_step(root, tmp_path):
    def saved_after(steps, source):
        saver = ModelCheckpoint(tmp_path / str(steps), every_n_train_steps=1, save_top_k=-1)
        fit(
            mixed(root),
            source,
            max_steps=steps,
            accumulate_grad_batches=2,
            callbacks=[saver],
            enable_checkpointing=True,
        )
        return sorted(path.name for path in (tmp_path / str(steps)).iterdir())

    assert saved_after(1, None) == ["epoch=0-step=1.ckpt"]
    assert saved_after(2, tmp_path / "1/epoch=0-step=1.ckpt") == ["epoch=0-step=2.ckpt"]


def test_no_skipped_row_is_read(tmp_path):
    root = tmp_path / "corpus"
    write_split(root, "train", [0.1] * 200)
    options = {"batching": {"max_rows": 10}, "loader": {"num_workers": 2}}
    whole = fit(module(root, **options), max_epochs=1, callbacks=[SaveAt(tmp_path)]).batches()
    for row in torch.cat([batch.rows for batch in whole[:18]]).tolist():
        (root / f"train_{row}.wav").unlink()
    resumed = fit(
        module(root, cache_dir=tmp_path / "cache", **options), tmp_path / "18-on_train_batch_end.ckpt", max_epochs=1
    )
    assert_same_batches(resumed.batches(), whole[18:])


def leg(root, source, folder, options):
    data = mixed(root, batching={"max_seconds": 1.3})
    model = fit(data, source, max_epochs=3, callbacks=[SaveAt(folder, EVERY_HOOK[1:])], **options)
    model.steps = len(data.train_dataloader())
    return model


def draws(batches):
    """Each row's masked features, which differ from draw to draw."""
    return Counter(
        (name, row[:length].numpy().tobytes())
        for batch in batches
        for name, row, length in zip(batch.ids, batch.inputs, batch.input_lengths, strict=True)
    )


@pytest.mark.parametrize(
    ("world_sizes", "hook", "options"),
    [
        ((1, 2, 3), "on_train_batch_end", {}),
        pytest.param((3, 1, 2), "on_train_batch_start", {"accumulate_grad_batches": 2}, marks=pytest.mark.long),
    ],
)
def test_the_ranks_can_change_twice_in_one_epoch(root, tmp_path, world_sizes, hook, options):
    unbroken = leg(root, None, tmp_path / "unbroken", {})
    source, before = None, []
    for number, world_size in enumerate(world_sizes):
        ranks = run_ranks(world_size, leg, root, source, tmp_path / str(number), options)
        assert len({len(model.batches(of=0)) for model in ranks}) == 1 and {model.validations for model in ranks} == {3}
        for epoch in range(3):
            served = [batch for model in ranks for batch in model.batches(of=epoch)]
            assert draws(served + before * (epoch == 0)) == draws(unbroken.batches(of=epoch))
            assert epoch == 0 or len(served) == world_size * ranks[0].steps
        source = tmp_path / f"{number}/2-{hook}.ckpt"
        before += [batch for model in ranks for batch in model.batches()[:2]]


@pytest.mark.long
def test_ranks_can_change_at_the_end_of_an_epoch(root, tmp_path):
    first = leg(root, None, tmp_path / "one", {})
    for name in (
        f"{first.steps}-on_train_batch_end",
        f"{first.steps}-on_validation_end",
        f"{first.steps - 1}-on_train_batch_end",
    ):
        ranks = run_ranks(3, leg, root, tmp_path / f"one/{name}.ckpt", tmp_path / "three", {})
        served = draws(first.batches()[: int(name.split("-")[0])] + [b for model in ranks for b in model.batches()])
        # Draws too few for three ranks are carried on, and the batches that they displace after them.
        assert not served - draws(first.batches()) and sum((draws(first.batches()) - served).values()) <= 2 * 6
        assert not draws(first.batches(of=0) + first.batches(of=1)) - served
        assert [len(ranks[0].batches(of=epoch)) for epoch in (1, 2)] == [ranks[0].steps] * 2 and ranks[
            0
        ].validations >= 2


@pytest.mark.parametrize("seed", range(60))
def test_no_draw_is_lost_or_repeated_however_the_ranks_change(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(50, 400, rng.integers(300, 2000))
    strata = [(np.arange(200), int(rng.integers(100, 600))), (np.arange(200, len(lengths)), len(lengths) - 200)]
    caps = Caps(cost=int(rng.integers(1600, 6000)), rows=None)
    schedule = Schedule(LengthPlan(lengths, strata, caps, Batching(balance_ranks=seed % 2 == 1), seed))

    def draws_of(orders):
        return [(o.epoch, o.first_draw + place, row) for o in orders for place, row in enumerate(o.rows.tolist())]

    place, served = Position(), []
    while place.epoch < 4:
        world_size = int(rng.choice([1, 2, 3, 8, 24, 64]))
        orders = list(schedule.rest(place, world_size).orders)
        left = len(orders) // world_size
        assert len(orders) % world_size == 0 and left <= schedule.steps(world_size)
        assert place.segments or left == schedule.steps(world_size)
        assert all(0 < len(order.rows) * lengths[order.rows].max() <= caps.cost for order in orders)
        steps = int(rng.choice([left, max(left - 1, 0), rng.integers(left + 1)]))
        served += draws_of(orders[: steps * world_size])
        place = Position.from_state(place.after(steps, world_size).to_state())
        if steps == left:
            place = schedule.next_epoch(place, world_size)
    expected = [draw for epoch in range(4) for draw in draws_of(schedule.plan.epoch(epoch))]
    assert sorted(served + draws_of(place.carried)) == sorted(expected)


def plain_loop(root):
    torch.distributed.init_process_group("gloo")
    data = mixed(root, 1)
    loader, served, states = data.train_dataloader(), [], [data.state_dict()]
    for batch in itertools.chain(loader, loader):
        served.append(batch)
        states.append(data.state_dict())
    for done, state in enumerate(states[:-1]):
        resumed = mixed(root).train_dataloader()
        resumed.load_state_dict(state)
        batches = itertools.chain.from_iterable(itertools.repeat(resumed, 2))
        assert_same_batches(itertools.islice(batches, len(served) - done), served[done:])
    return served, ids_of(data.val_dataloader())


def test_a_plain_torch_loop_shards_advances_and_resumes(root):
    ranks = run_ranks(2, plain_loop, root)
    for rank, (served, _) in enumerate(ranks):
        planned = [rows for epoch in (0, 1) for rows in mixed(root).plan(epoch, 2)[rank::2]]
        assert [sorted(batch.rows.tolist()) for batch in served] == [sorted(rows.tolist()) for rows in planned]
    assert sorted(ranks[0][1] + ranks[1][1]) == [f"fr{index}" for index in range(5)]


def fabric_loop(root, path):
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    data, served = mixed(root), []
    for batch in fabric.setup_dataloaders(data.train_dataloader()):
        served.append(batch)
        if len(served) == 2:
            fabric.save(path, {"data": data})
    data = mixed(root)
    loader = fabric.setup_dataloaders(data.train_dataloader())
    fabric.load(path, {"data": data})
    assert_same_batches(loader, served[2:])
    return sum(map(len, served))


def test_a_fabric_loop_shards_and_resumes(root, tmp_path):
    assert sum(run_ranks(2, fabric_loop, root, tmp_path / "state.pt")) == sum(map(len, mixed(root).plan()))


@pytest.mark.long
def test_weights_after_real_kills_equal_the_unbroken_runs():
    result = run_python(CHECKOUT / "scripts/kill_and_resume.py", "--kills", 3)
    assert result.returncode == 0 and "the weights equal" in result.stdout, result.stdout + result.stderr
