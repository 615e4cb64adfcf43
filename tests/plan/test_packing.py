"""Packed plans, and the batches that they give."""

import dataclasses
import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch

from speech_datamodule import (
    AudioDataModule,
    Batching,
    DataError,
    Deltas,
    SpecAugment,
    Task,
    TaskDataModule,
    assert_exact,
    concatenate,
    pad,
    replay,
)
from speech_datamodule.plan.batching import Caps
from speech_datamodule.plan.packed import PackedPlan
from tests.support.corpora import assert_same_batches, module, varied, write_split, write_tsv
from tests.support.jobs import Recorder, trainer


def pairs_in(orders):
    return {pair for order in orders for pair in itertools.combinations(sorted(order.rows.tolist()), 2)}


@pytest.mark.parametrize("count", [100_000, 230_001])
def test_packs_are_full_mix_all_lengths_and_change_with_the_epoch(count):
    lengths = np.random.default_rng(0).lognormal(6.8, 0.8, count).clip(4, 8192).astype(np.int64)
    plan = PackedPlan(lengths, [(np.arange(count), count)], Caps(cost=8192, rows=None), Batching(packed=True), 0)
    first, second = list(plan.epoch(0)), list(plan.epoch(1))
    for orders in (first, second):
        assert np.array_equal(np.sort(np.concatenate([order.rows for order in orders])), np.arange(count))
        assert max(lengths[order.rows].sum() for order in orders) <= 8192
    assert lengths.sum() / 8192 / len(first) > 0.99
    assert np.median([lengths[order.rows].max() / lengths[order.rows].min() for order in first]) > 5
    assert len(pairs_in(first) & pairs_in(second)) < 0.01 * len(pairs_in(first))


def test_a_rows_copies_go_to_different_packs():
    lengths = np.random.default_rng(0).integers(50, 400, 5000)
    slots = [(np.arange(4800), 4800), (np.arange(4800, 5000), 800)]
    orders = PackedPlan(lengths, slots, Caps(cost=2000, rows=None), Batching(packed=True), 0).epoch(0)
    assert sum(len(order.rows) - len(set(order.rows)) for order in orders) < 8


@dataclasses.dataclass
class Ids(Task):
    def tokens(self, row):
        return int(row["size"])

    def load(self, row, draw):
        return torch.full((self.tokens(row),), row.number)

    def collate(self, items):
        return concatenate(items)


def write_sized(root, name, count, seed):
    rng = random.Random(seed)
    rows = write_split(root, name, [0.3] * count, same_audio=True)
    sizes = [min(int(rng.lognormvariate(3, 0.8)) + 1, 150) for _ in rows]
    write_tsv(root / f"{name}.tsv", [row | {"size": size} for row, size in zip(rows, sizes, strict=True)])
    return sizes


def rows_in(batch):
    values, offsets = batch
    return values[offsets[:-1]].tolist()


@pytest.mark.parametrize("seed", range(8))
def test_every_promise_of_a_plan_holds_under_both_caps_on_changing_ranks_and_settings(tmp_path, seed):
    rng, root = random.Random(seed), tmp_path / "corpus"
    sizes = write_sized(root, "a", 150, seed) + write_sized(root, "b", 40, seed + 1)
    mixing = [None, {"alpha": 0.3}, {"alpha": 0, "unit": "tokens"}, {"schedule": [{"epoch": 1, "weights": {"b": 3}}]}][
        seed % 4
    ]
    state, served, epoch = None, Counter(), rng.randint(0, 1)
    for steps in (2, 3, None):
        ranks, cap = rng.randint(1, 3), rng.choice([150, 200, 250])
        batching = {"packed": True, "max_tokens": cap, "max_seconds": 2.4, "max_rows": rng.choice([None, 6])}
        options = {"root": root, "train": ["a", "b"], "batching": batching, "mixing": mixing, "on_change": "continue"}
        modules = [
            TaskDataModule(Ids(), loader={"num_workers": 0, "rank": rank, "world_size": ranks}, **options)
            for rank in range(ranks)
        ]
        loaders = [data.train_dataloader() for data in modules]
        for loader in loaders:
            loader.load_state_dict(state)
            loader.set_epoch(epoch)
        assert len({len(modules[0].plan(one, ranks)) for one in range(3)}) == 1
        for batch in itertools.chain(*itertools.islice(zip(*loaders, strict=True), steps)):
            rows = rows_in(batch)
            assert len(batch[0]) == sum(sizes[row] for row in rows) <= cap and len(rows) <= (batching["max_rows"] or 8)
            served.update(rows)
        state = loaders[0].state_dict()
    wanted = Counter(np.concatenate(list(modules[0].plan(epoch))).tolist())
    if mixing is None:
        # The last rows may be too few for the ranks, and wait for the next epoch.
        assert not served - wanted and (wanted - served).total() < ranks
    else:
        assert (wanted - served).total() < ranks and served.total() < 1.3 * wanted.total()


def test_evaluation_serves_each_row_once_and_a_long_row_alone(tmp_path):
    sizes = write_sized(root := tmp_path / "corpus", "dev", 90, 0)
    data = TaskDataModule(
        Ids(), root=root, val="dev", batching={"packed": True, "max_tokens": 60}, loader={"num_workers": 0}
    )
    packs = list(map(rows_in, data.val_dataloader()))
    assert sorted(itertools.chain(*packs)) == list(range(90)) and max(sizes) > 60
    assert all(len(rows) == 1 or sum(sizes[row] for row in rows) <= 60 for rows in packs)
    assert len(packs) < 1.15 * sum(min(size, 60) for size in sizes) / 60


def test_a_resume_notices_other_numbers_of_tokens(tmp_path, monkeypatch):
    write_sized(root := tmp_path / "corpus", "train", 60, 0)

    def made():
        return TaskDataModule(Ids(), root=root, train="train", batching={"packed": True, "max_tokens": 300})

    data = made()
    data.plan()
    monkeypatch.setattr(Ids, "tokens", lambda self, row: int(row["size"]) + (row.number == 0))
    with pytest.raises(DataError, match="numbers of tokens"):
        made().load_state_dict(data.state_dict())


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(40))
    write_split(tmp_path / "corpus", "dev", varied(9))
    return tmp_path / "corpus"


@pytest.mark.parametrize("options", [{}, {"features": "waveform"}, {"transforms": [Deltas()], "n_frames_per_step": 3}])
def test_packed_speech_has_the_padded_batches_rows_end_to_end(root, options):
    padded = {}
    for batch in module(root, **options).train_dataloader():
        for place, name in enumerate(batch.ids):
            padded[name] = (
                batch.inputs[place, : batch.input_lengths[place]],
                batch.targets[place, : batch.target_lengths[place]],
            )
    for batch in module(root, batching={"packed": True, "max_seconds": 2}, **options).train_dataloader():
        assert batch.offsets.dtype == torch.int32 and batch.offsets[-1] == len(batch.inputs)
        for place, (name, inputs) in enumerate(
            zip(batch.ids, batch.inputs.split(batch.input_lengths.tolist()), strict=True)
        ):
            own_inputs, own_targets = padded.pop(name)
            assert torch.equal(inputs, own_inputs) and torch.equal(
                batch.targets[place, : len(own_targets)], own_targets
            )
    assert not padded


def test_a_fixed_length_or_a_multiple_pads_the_end_within_the_cap(root):
    for batch in module(
        root, batching={"packed": True, "max_seconds": 2, "fixed_length": True}, augment="speed"
    ).train_dataloader():
        assert batch.inputs.shape == (200, 80) and not batch.inputs[batch.offsets[-1] :].any()
    lengths = {
        len(batch.inputs)
        for batch in module(root, batching={"packed": True, "max_seconds": 2, "pad_to_multiple": 64}).train_dataloader()
    }
    assert 192 in lengths and lengths <= {64, 128, 192}


def test_packs_are_exact_through_workers_and_can_be_replayed(root, tmp_path):
    def made():
        return module(root, val="dev", batching={"packed": True, "max_seconds": 2}, augment=[SpecAugment()])

    assert_exact(made, batches=4, workers=1)
    model, runner = Recorder(), trainer(max_steps=12)
    runner.fit(model, datamodule=made())
    runner.save_checkpoint(tmp_path / "a.ckpt")
    assert_same_batches(replay(tmp_path / "a.ckpt", step=11)[0], model.batches()[11:])


class Understated(Task):
    def lengths(self, split):
        return split.seconds / 3

    def load(self, row, draw):
        return row.audio()

    def collate(self, items):
        return concatenate(items)


class StillPadded(Task):
    def load(self, row, draw):
        return row.inputs(draw)

    def collate(self, items):
        return pad(items)


def test_a_task_that_pads_its_packs_past_the_cap_is_refused(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [0.2] * 5 + [2])
    with pytest.raises(DataError, match=r"give the results of row.inputs to concatenate"):
        TaskDataModule(StillPadded(), root=root, train="train", batching={"packed": True, "max_seconds": 4}).batch_at()


def test_what_cannot_be_packed_is_refused(root):
    packed = {"packed": True, "max_seconds": 2}
    for options, message in [
        ({"order": "sorted"}, "rows of all lengths"),
        ({"row_multiple": 8}, "rows of all lengths"),
        ({"max_seconds": None, "max_rows": 4}, "or set max_seconds or max_tokens"),
        ({"pad_to_seconds": 1}, "set fixed_length"),
        ({"packed": False, "fixed_length": True}, "packed=true"),
    ]:
        with pytest.raises(DataError, match=message):
            module(root, batching=packed | options)
    with pytest.raises(DataError, match="batches are padded"):
        AudioDataModule(root=root, train="train", batching=packed)
    with pytest.raises(DataError, match="features_on_device cannot be used with rows that are put end to end"):
        module(root, batching=packed, features_on_device=True).batch_at()
    with pytest.raises(DataError, match=r"for a pack of \d+ rows, which exceeds"):
        list(
            TaskDataModule(
                Understated(), root=root, train="train", batching=packed, loader={"num_workers": 0}
            ).train_dataloader()
        )


def test_concatenate_keeps_the_type_and_takes_any_axis():
    codes = [torch.arange(6, dtype=torch.int16).reshape(2, 3), torch.ones(2, 1, dtype=torch.int16)]
    values, offsets = concatenate(codes, dim=-1, length=6, value=-1)
    assert values.tolist() == [[0, 1, 2, 1, -1, -1], [3, 4, 5, 1, -1, -1]] and values.dtype == torch.int16
    assert offsets.tolist() == [0, 3, 4] and offsets.dtype == torch.int32
    values, offsets = concatenate([[1, 2], [], np.array([3])], length=2)
    assert values.tolist() == [1, 2, 3] and values.dtype == torch.int64 and offsets.tolist() == [0, 2, 2, 3]
    with pytest.raises(DataError, match="concatenate may differ only along axis 0"):
        concatenate(codes)


def write_text_rows(root, name, count):
    sizes = np.random.default_rng(count).lognormal(3.5, 0.8, count).astype(int).clip(1, 500)
    write_tsv(root / f"{name}.tsv", [{"id": f"{name}{row}", "size": size} for row, size in enumerate(sizes)])
    return sizes


@pytest.mark.parametrize("packed", [False, True])
def test_rows_with_no_audio_are_batched_by_their_tokens(tmp_path, packed):
    sizes = write_text_rows(root := tmp_path / "corpus", "train", 5000)
    plan = TaskDataModule(Ids(), root=root, train="train", batching={"max_tokens": 512, "packed": packed}).plan()
    costs = [sizes[rows].sum() if packed else len(rows) * sizes[rows].max() for rows in plan]
    assert max(costs) <= 512 and sizes.sum() / sum(costs) > 0.97
    assert sizes.sum() / 512 / len(plan) > (0.98 if packed else 0.85)


def test_rows_with_no_audio_need_a_cap_and_a_unit_that_they_have(tmp_path):
    sizes = write_text_rows(root := tmp_path / "corpus", "text", 1200)
    sizes = np.append(sizes, write_sized(root, "speech", 100, 0))

    def plan(train=("text", "speech"), **options):
        return TaskDataModule(Ids(), root=root, train=list(train), **options).plan()

    for train in (["text"], ["text", "speech"]):
        with pytest.raises(DataError, match=r"1,200 rows .* have no audio.* Set data.batching.max_rows"):
            plan(train)
    batching = {"max_tokens": 512, "packed": True}
    with pytest.raises(DataError, match="the group split text has no audio"):
        plan(batching=batching, mixing={"alpha": 0})
    with pytest.raises(DataError, match="epoch_hours cannot apply"):
        plan(["text"], batching=batching, mixing={"epoch_hours": 1})
    rows = np.concatenate(list(plan(batching=batching, mixing={"alpha": 0, "unit": "tokens"})))
    assert sizes[rows[rows < 1200]].sum() == pytest.approx(sizes.sum() / 2, rel=0.02)
