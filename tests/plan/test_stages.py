"""data.mixing.schedule."""

import numpy as np
import pytest

from speech_datamodule import DataError, Mixing, compose_datamodule
from tests.support.corpora import module, varied, write_split
from tests.support.jobs import fit, ids_of
from tests.support.plans import planned
from tests.support.resuming import assert_resumes_from_every_step
from tests.support.tools import inspect

SCHEDULE = [{"epoch": 1, "alpha": 0}, {"epoch": 3, "weights": {"noisy": 0}}, {"epoch": 4, "weights": {}}]


def lengths(low, high, count):
    return np.random.default_rng(count).uniform(low, high, count)


@pytest.mark.parametrize("world_size", [1, 3, 8])
@pytest.mark.parametrize(
    "batching", [{"max_seconds": 60}, {"max_rows": 16, "row_multiple": 4}, {"max_rows": 1}, {"order": "sorted"}]
)
def test_every_epoch_has_its_stages_shares_and_the_same_number_of_batches(tmp_path, batching, world_size):
    splits = {"clean": lengths(1, 3, 1000), "noisy": lengths(6, 12, 2000)}
    data, frames = planned(tmp_path / "corpus", splits, batching=batching, mixing={"schedule": SCHEDULE})
    plans, natural = [list(data.plan(epoch, world_size)) for epoch in range(6)], frames[:1000].sum() / frames.sum()
    assert len(set(map(len, plans))) == 1 and len(plans[0]) % world_size == 0
    for plan, share in zip(plans, [natural, 0.5, 0.5, 1, 0.5, 0.5], strict=True):
        rows = np.concatenate(plan)
        assert frames[rows[rows < 1000]].sum() / frames[rows].sum() == pytest.approx(share, abs=0.01)
        assert max(frames[one].max() * len(one) for one in plan) <= 100 * batching.get("max_seconds", 200)
        if most := batching.get("max_rows"):
            assert 0.85 * most < len(rows) / len(plan) and max(map(len, plan)) <= most


def test_a_stage_draws_what_its_mix_would_alone(tmp_path):
    splits, mix = {"clean": lengths(2, 9, 700), "noisy": lengths(2, 12, 2000)}, {"alpha": 0.3, "weights": {"clean": 2}}
    staged, _ = planned(tmp_path / "corpus", splits, mixing={"schedule": [{"epoch": 2, **mix}]})
    alone, _ = planned(tmp_path / "corpus", splits, mixing=mix)
    assert sorted(np.concatenate(staged.plan(1))) == list(range(2700))
    assert sorted(np.concatenate(staged.plan(5))) == sorted(np.concatenate(alone.plan(5)))


@pytest.fixture
def root(tmp_path):
    for name, count in (("clean", 4), ("noisy", 9)):
        write_split(tmp_path / "corpus", name, varied(count))
    return tmp_path / "corpus"


def annealed(root, workers=0):
    options = {"mixing": {"schedule": [{"epoch": 1, "weights": {"noisy": 0}}]}, "batching": {"max_rows": 4}}
    return module(root, train=["clean", "noisy"], augment="specaugment", loader={"num_workers": workers}, **options)


def test_a_trainer_follows_the_schedule_and_resumes_exactly(root, tmp_path):
    model = fit(annealed(root, workers=1), max_epochs=2)
    assert [{name[:5] for name in ids_of(model.batches(of=n))} for n in (0, 1)] == [{"clean", "noisy"}, {"clean"}]
    assert_resumes_from_every_step(lambda workers: annealed(root, workers), tmp_path, hooks=("on_train_batch_end",))


def test_prepare_and_inspect_show_each_stage(root, tmp_path):
    overrides = ["data.train=[clean,noisy]", "data.mixing.schedule=[{epoch:2,alpha:0},{epoch:5,weights:{noisy:3}}]"]
    overrides += [f"data.root={root}", f"data.cache_dir={tmp_path}/cache", "data.tokenizer.model_type=char"]
    _, second, third = (data := compose_datamodule(*overrides)).summary().split("Training mix from epoch ")[1:]
    assert second.startswith("2, with alpha=0") and second.count("50.0%") == 2
    assert third.startswith("5, with alpha=0") and "25.0%" in third and "75.0%" in third
    inspect(data, tmp_path / "page.html")
    assert "Hours by source from epoch 5" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([{"alpha": 1}], "schedule.epoch is None"),
        ([{"epoch": 2}, {"epoch": 2}], "epochs rise"),
        ([{"epoch": 1, "weight": {}}], "Did you mean 'weights'"),
        ([{"epoch": 1, "alpha": -1}], "schedule.alpha is -1"),
        ({"epoch": 1}, "a list"),
        ([{"epoch": 9, "weights": {"claen": 2}}], "schedule at epoch 9 has no option 'claen'"),
        ([{"epoch": 9, "weights": {"clean": 0, "noisy": 0}}], "schedule at epoch 9 are all 0"),
    ],
)
def test_a_wrong_schedule_is_named_before_training(root, schedule, message):
    with pytest.raises(DataError, match=message):
        module(root, train=["clean", "noisy"], mixing=Mixing(schedule=schedule)).setup("fit")


@pytest.mark.parametrize("max_rows", [1, 2])
@pytest.mark.parametrize("alpha", [0.7, 0])
def test_the_summary_says_how_often_a_short_stage_draws_each_row(tmp_path, caplog, alpha, max_rows):
    mixing = {"alpha": alpha, "schedule": [{"epoch": 1, "alpha": 1}]}
    splits = {"short": [0.25] * 100, "long": [1] * 900}
    data, _ = planned(tmp_path / "corpus", splits, mixing=mixing, batching={"max_rows": max_rows})
    draws = len(np.concatenate(data.plan(1)))
    table = data.summary().partition("Training mix from epoch 1")[2].splitlines()
    stated = [float(line.split()[-1]) for line in table if line.startswith("split ")]
    assert stated == pytest.approx([draws / 1000] * 2, abs=0.01)
    assert ("a row may come again" in caplog.text) == (draws > 1000)


def test_a_row_that_is_repeated_for_the_ranks_is_announced(tmp_path, caplog):
    mixing = {"schedule": [{"epoch": 1, "weights": {"a": 0}}]}
    data, _ = planned(tmp_path / "corpus", {"a": [0.4] * 5, "b": [1] * 3}, mixing=mixing, batching={"max_seconds": 1})
    assert len(np.concatenate(data.plan(1, world_size=4))) == 8 > len(np.concatenate(data.plan(1)))
    assert "To give the ranks equal steps" in caplog.text
