import json
import logging
import math
from collections import Counter

import numpy as np
import pytest

from speech_datamodule import DataError, SpeechToTextDataModule
from tests.support.corpora import module, write_split, write_tsv
from tests.support.plans import LENGTH_SHAPES, large_plan_figures, planned, repeated_pairs, step_figures


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


def served(data, epoch=0, world_size=1):
    return Counter(np.concatenate(list(data.plan(epoch, world_size))).tolist())


@pytest.mark.parametrize("seed", range(40))
def test_any_plan_covers_its_rows_within_the_caps_in_equal_steps(root, seed):
    rng = np.random.default_rng(seed)
    splits = {name: rng.lognormal(0.5, rng.uniform(0, 1), rng.integers(30, 400)).clip(0.05, 15) for name in "abc"}
    cap, most_rows = int(rng.integers(20, 120)), [None, 4, 16][seed % 3]
    batching = {
        "max_seconds": cap,
        "max_rows": most_rows,
        "order": ["bucketed", "sorted", "random", "bucketed"][seed % 4],
    }
    alpha, world_size = float(rng.choice([1, 1, 0.5, 0])), int(rng.choice([1, 2, 3, 8]))
    options = {
        "batching": batching | {"row_multiple": [None, 4][seed % 5 == 0]},
        "mixing": {"alpha": alpha},
        "seed": seed,
    }
    data, frames = planned(root, splits, **options)
    again, _ = planned(root, splits, **options)

    edges = np.cumsum([0, *map(len, splits.values())])
    shares = np.add.reduceat(frames, edges[:-1]) / frames.sum()
    ratios = shares**alpha / (shares**alpha).sum() / shares
    plans = [list(data.plan(epoch, world_size)) for epoch in range(4)]
    assert {len(plan) for plan in plans} == {len(plans[0])} and len(plans[0]) % world_size == 0
    for epoch, plan in enumerate(plans):
        assert all(0 < len(rows) <= (most_rows or math.inf) for rows in plan)
        assert all(len(rows) * frames[rows].max() <= cap * 100 for rows in plan)
        assert [rows.tolist() for rows in again.plan(epoch, world_size)] == [rows.tolist() for rows in plan]
        counts = np.bincount(np.concatenate(plan), minlength=len(frames))
        for of_split, ratio in zip(np.split(counts, edges[1:-1]), ratios, strict=True):
            assert of_split.sum() == math.ceil(round(len(of_split) * ratio, 6))
            assert of_split.max() - of_split.min() <= 1


@pytest.mark.parametrize("alpha", [1.0, 0.5])
@pytest.mark.parametrize("shape", LENGTH_SHAPES)
def test_a_large_corpus_pads_little_fills_the_cap_and_changes_batch_mates(shape, alpha):
    padding, fill, largest, repeated = large_plan_figures(shape, alpha)
    assert padding <= 0.02 and fill >= 0.95 and largest <= 400
    assert alpha != 1 or repeated <= 0.10


@pytest.mark.parametrize("shape", LENGTH_SHAPES)
def test_a_small_corpus_changes_its_batches_too(root, shape):
    data, _ = planned(root, {"a": LENGTH_SHAPES[shape](np.random.default_rng(1), 600)})
    assert repeated_pairs(list(data.plan(0)), list(data.plan(1))) < 0.5


def test_neighbouring_seeds_share_no_epoch(root):
    orders = [
        tuple(np.concatenate(list(planned(root, {"a": [1] * 50}, seed=seed)[0].plan(epoch))))
        for seed in range(3)
        for epoch in range(3)
    ]
    assert len(set(orders)) == 9


@pytest.mark.parametrize("alpha", ["0.0", "0.2", "0.5", "1.0"])
def test_draws_follow_fairseqs_size_ratios(reference, alpha):
    ratios = json.loads((reference / "prompts/expected/size_ratios.json").read_text())[alpha]
    sizes = [len((reference / f"prompts/{name}.tsv").read_text().splitlines()) - 1 for name in ratios]
    data = SpeechToTextDataModule(root=reference / "prompts", train=list(ratios), mixing={"alpha": float(alpha)})
    drawn = np.histogram(np.concatenate(list(data.plan())), np.cumsum([0, *sizes]) - 0.5)[0]
    assert drawn.tolist() == [math.ceil(size * ratio) for size, ratio in zip(sizes, ratios.values(), strict=True)]


def test_a_split_that_is_drawn_down_is_walked_through(root):
    data, _ = planned(root, {"big": np.linspace(1, 2, 300), "small": [1.5] * 20}, mixing={"alpha": 0})
    assert len(served(data)) < 200
    assert set(served(data, 0) + served(data, 1)) == set(range(320))


def test_copies_of_a_row_go_to_different_batches(root):
    splits = {"big": [1] * 300, "small": [1] * 50}
    data, _ = planned(root, splits, mixing={"alpha": 0}, batching={"max_seconds": 20})
    assert max(served(data).values()) == 4
    assert all(len(set(rows.tolist())) == len(rows) for epoch in range(3) for rows in data.plan(epoch))


def test_languages_inside_one_split_are_mixed_and_logged(root, caplog):
    rows = write_split(root, "train", [36] * 100, language="en", has_audio=False)
    write_tsv(root / "train.tsv", [row | {"tgt_lang": "fr"} if index < 10 else row for index, row in enumerate(rows)])
    data = module(root, n_frames_unit="frames", mixing={"alpha": 0.5})
    with caplog.at_level(logging.INFO):
        data.setup("fit")
    assert sum(count for row, count in served(data).items() if row < 10) == 25
    assert ["en-fr", "10", "0.100", "10.0%", "25.0%", "2.50"] in [line.split() for line in caplog.text.splitlines()]
    assert served(module(root, n_frames_unit="frames", mixing={"alpha": 0.5, "by": "split"})) == Counter(range(100))


def test_shares_are_computed_after_filtering(root, caplog):
    splits = {"big": [1] * 90, "small": [1] * 10 + [60]}
    data, _ = planned(root, splits, mixing={"alpha": 0}, filter={"max_seconds": 30})
    counts = served(data)
    assert 100 not in counts and sum(counts[row] for row in range(90, 100)) == 50
    assert "Dropped 1 of 101" in caplog.text


def test_a_training_row_past_the_cap_is_dropped_and_counted(root, caplog):
    data, _ = planned(root, {"a": [1, 2, 50.01, 50]}, batching={"max_seconds": 50})
    assert set(served(data)) == {0, 1, 3}
    assert "1 longer than data.batching.max_seconds=50" in caplog.text


def test_filtering_out_everything_says_why(root):
    data, _ = planned(root, {"a": [1, 1, 9]}, filter={"min_seconds": 2, "max_seconds": 5})
    with pytest.raises(DataError, match=r"All 3 .* 2 shorter .* 1 longer"):
        data.plan()


def test_the_ctc_filter_counts_repeated_tokens(root):
    (root.parent / "dict.txt").write_text("a 1\nb 1\n")
    write_split(root, "train", [0.16, 0.12, 0.12, 1], has_audio=False, texts=["a a b", "a a b", "a b a", "a b a b"])
    options = {"n_frames_unit": "frames", "tokenizer": {"dictionary": root.parent / "dict.txt"}, "targets": "ctc"}
    assert set(served(module(root, filter={"ctc_subsampling": 4}, **options))) == {0, 2, 3}
    assert set(served(module(root, filter={"max_tokens": 3}, **options))) == {0, 1, 2}


def test_sorted_is_longest_first_with_ties_shuffled(root):
    data, frames = planned(root, {"a": [1, 2, 3] * 20}, batching={"order": "sorted", "max_seconds": 12})
    first, second = (np.concatenate(list(data.plan(epoch, 2))) for epoch in (0, 1))
    assert frames[first].tolist() == sorted(frames, reverse=True) and first.tolist() != second.tolist()


def test_row_multiple_shapes_all_but_the_remainder(root):
    data, _ = planned(root, {"a": np.linspace(1, 5, 1003)}, batching={"max_seconds": 100, "row_multiple": 8})
    assert sum(len(rows) % 8 != 0 for rows in data.plan(0, 4)) == 1


def test_caps_count_the_padding_options(root):
    data, _ = planned(root, {"a": [1.01] * 40}, batching={"max_seconds": 10, "pad_to_multiple": 100})
    assert max(map(len, data.plan())) == 5
    data, _ = planned(root, {"a": [1] * 40 + [4]}, batching={"max_seconds": 10, "pad_to_seconds": 3})
    assert max(map(len, data.plan())) == 3 and 40 not in served(data)


def test_draws_that_ranks_cannot_share_wait_for_the_next_epoch(root):
    data, _ = planned(root, {"a": [1] * 7}, batching={"max_rows": 1})
    epochs = [served(data, epoch, 4) for epoch in range(8)]
    assert all(sum(counts.values()) == len(counts) == 4 for counts in epochs)
    assert all(set(epochs[epoch] + epochs[epoch + 1]) == set(range(7)) for epoch in range(7))
    with pytest.raises(DataError, match=r"7 row.* 8 ranks"):
        data.plan(0, 8)


@pytest.mark.long
def test_each_batching_option_has_its_effect():
    _, token_padding, wait = step_figures()
    assert step_figures(token_groups=4)[1] < 0.6 * token_padding
    assert step_figures(quadratic_seconds=30)[2] < 0.3 * wait and step_figures(balance_ranks=True)[2] < 0.1 * wait


@pytest.mark.parametrize("balance_ranks", [False, True])
def test_the_costliest_batch_comes_first_and_nothing_else_changes(root, balance_ranks):
    splits = {"a": LENGTH_SHAPES["long-tailed"](np.random.default_rng(0), 2000)}
    data, frames = planned(root, splits, batching={"costliest_first": True, "balance_ranks": balance_ranks})
    costs = [len(rows) * frames[rows].max() for rows in data.plan(1, 4)]
    assert max(costs[:4]) == max(costs) and served(data, 1, 4) == Counter(range(2000))


def test_weights_combine_with_the_temperature_and_an_epoch_has_its_hours(root):
    def drawn(**mixing):
        counts = served(planned(root, {"a": [36] * 90, "b": [36] * 10}, mixing=mixing)[0])
        return [sum(counts[row] for row in rows) for rows in (range(90), range(90, 100))]

    assert drawn(alpha=0.5, weights={"b": 3}) == [50, 50] and drawn(weights={"a": 0}) == [0, 100]
    assert drawn(alpha=0, epoch_hours=0.4) == [20, 20]
    with pytest.raises(DataError, match=r"data.mixing.weights.*'c'"):
        drawn(weights={"c": 1})


def many_speakers(root, speakers, rows=20_000, batching=None, **mixing):
    """The DataModule, and each row's hours and speaker. The first tenth of the speakers have half of the rows."""
    rng = np.random.default_rng(0)
    frames = (100 * LENGTH_SHAPES["long-tailed"](rng, rows)).astype(int)
    owners = np.where(np.arange(rows) % 2, rng.integers(speakers, size=rows), rng.integers(speakers // 10, size=rows))
    cells = zip(range(rows), frames, owners, strict=True)
    write_tsv(
        root / "train.tsv",
        [{"id": n, "audio": "a.wav", "n_frames": f, "tgt_text": "a", "speaker": s} for n, f, s in cells],
    )
    data = module(root, n_frames_unit="frames", batching=batching, mixing={"by": "speaker"} | mixing)
    return data, frames / 360_000, owners


@pytest.mark.parametrize(
    ("speakers", "alpha", "hours", "batching"),
    [(1000, 0.5, 2, None), (5000, 0, 0.5, None), (100, 1, 1, {"pad_to_seconds": 60}), (4000, 0.5, 40, None)],
)
def test_epochs_of_many_groups_have_their_hours_and_no_trend(root, speakers, alpha, hours, batching):
    data, lengths, owners = many_speakers(root, speakers, batching=batching, alpha=alpha, epoch_hours=hours)
    plans = [list(data.plan(epoch)) for epoch in range(40)]
    drawn = [np.concatenate(plan) for plan in plans]
    totals, draws = np.array([lengths[rows].sum() for rows in drawn]), np.concatenate(drawn)
    assert np.abs(totals / hours - 1).max() < 0.03 and abs(np.corrcoef(totals, np.arange(40))[0, 1]) < 0.5
    assert (
        len(set(map(len, plans))) == 1 and max(len(rows) * lengths[rows].max() for rows in plans[7]) <= 200.001 / 3600
    )
    wanted = np.bincount(owners, lengths) ** alpha * (np.bincount(owners) > 0)
    share = lengths[draws[owners[draws] < speakers // 10]].sum() / totals.sum()
    assert share == pytest.approx(wanted[: speakers // 10].sum() / wanted.sum(), rel=0.05)


def test_short_epochs_of_many_groups_go_through_every_row(root):
    data, lengths, _ = many_speakers(root, 1000, epoch_hours=2)
    epochs = math.ceil(lengths.sum() / 2)
    counts = np.bincount(np.concatenate([rows for epoch in range(epochs) for rows in data.plan(epoch)]))
    assert len(counts) == len(lengths) and counts.min() == 1 and counts.mean() < 1 + 1 / (epochs - 1)


def test_any_column_can_group(root):
    write_tsv(
        root / "train.tsv",
        [row | {"Domain": "ab"[n < 5]} for n, row in enumerate(write_split(root, "train", [1] * 50, has_audio=False))],
    )
    counts = served(module(root, n_frames_unit="frames", mixing={"alpha": 0, "by": "domain"}))
    assert [counts[row] for row in range(5)] == [5] * 5


def test_sorted_stays_longest_first_where_single_rows_do_not_divide_among_the_ranks(root):
    data, frames = planned(root, {"a": [3, 1, 7, 5, 2, 6, 4]}, batching={"order": "sorted", "max_rows": 1})
    lengths = [frames[np.concatenate(list(data.plan(epoch, world_size=3)))].tolist() for epoch in range(2)]
    assert all(len(one) == 6 and one == sorted(set(one), reverse=True) for one in lengths)
    assert {*lengths[0], *lengths[1]} == set(frames.tolist())
