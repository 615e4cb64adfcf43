"""Random Trainer set-ups with random stops, in real processes, against a simple model of what should happen."""

from collections import Counter

import numpy as np
import pytest

from speech_datamodule import replay
from tests.support import changes
from tests.support.corpora import assert_same_batches
from tests.support.expected_runs import ExpectedRun
from tests.support.jobs import run_ranks
from tests.support.setups import FIRST_WITH_WINDOWS, Launch, draw_setup, make_module, run_launch, write_corpus

# 417 resumes a finished run whose loaders are reloaded.
SHORT = [*range(8), 417, FIRST_WITH_WINDOWS, FIRST_WITH_WINDOWS + 1]
LONG = [seed for seed in range(FIRST_WITH_WINDOWS + 60) if seed not in SHORT]


@pytest.mark.parametrize("seed", [*SHORT, *(pytest.param(seed, marks=pytest.mark.long) for seed in LONG)])
def test_a_random_setup_gives_the_expected_steps_rows_and_validations(tmp_path, seed):
    print(setup := draw_setup(seed))
    write_corpus(root := tmp_path / "corpus", setup)
    data, source = make_module(root, setup), None
    expected = ExpectedRun(
        setup, [setup.numbers(np.concatenate(list(data.plan(epoch)))).tolist() for epoch in range(40)]
    )
    for number, launch in enumerate(setup.launches):
        path = tmp_path / str(number) / "last.ckpt"
        events, hooks, skipped, weights = zip(
            *run_ranks(launch.ranks, run_launch, root, setup, launch, source, path), strict=True
        )
        assert len(set(hooks)) == 1
        expected.check(launch, events, hooks[0])
        if hooks[0] is None:
            break
        source = path
    assert set(skipped) == {expected.skipped}
    accumulates = setup.options["accumulate_grad_batches"] > 1
    # Lightning clears the gradients of a step that takes the iterator by a count that starts again at a resume.
    if not expected.have_ranks_changed and not (accumulates and setup.step_takes_iterator):
        whole = Launch(launch.ranks, 0, None, 0)
        unbroken = [result[-1] for result in run_ranks(whole.ranks, run_launch, root, setup, whole, None, None)]
        # Half-accumulated gradients are saved as their mean over the ranks, which rounds differently.
        is_rounded = whole.ranks > 1 and accumulates
        assert list(weights) == pytest.approx(unbroken, rel=1e-5 * is_rounded, abs=0) and unbroken[0] != 1


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 100))])
def test_random_changes_and_schedules_serve_what_is_owed_and_can_be_replayed(tmp_path, seed):
    accumulation, launches = changes.draw_launches(seed)
    print(accumulation, *launches, sep="\n")
    changes.write_corpus(root := tmp_path / "corpus")
    expected, epoch, step, source, everything, validations = changes.ExpectedCounts(), 0, 0, None, [], []
    for number, launch in enumerate(launches):
        # A list that names no row of the run is refused.
        listed = [name for name in launch.excluded if name[0] in [*launch.settings["train"], "c"]]
        (root / "excluded.txt").write_text("\n".join(listed))
        data = changes.make_module(root, launch)
        ids = [name for one in launch.settings["train"] for name in changes.FRAMES if name[0] == one]
        plans = [list(data.plan(one, launch.ranks)) for one in range(changes.EPOCHS)]
        wanted = [Counter(ids[row] for rows in plan for row in rows) for plan in plans]
        for one in range(changes.EPOCHS):
            changes.assert_mix_is_as_asked(wanted[one], launch, one)
        assert len(set(map(len, plans))) == 1

        path = tmp_path / f"{number}.ckpt"
        seen, validated, steps = zip(
            *run_ranks(launch.ranks, changes.run_launch, root, launch, accumulation, step, source, path), strict=True
        )
        if epoch not in validations:
            expected.call_for(wanted[epoch])
        first_whole_epoch = epoch + (number > 0)
        for of_ranks in zip(*seen, strict=True):
            if of_ranks[0][0] > epoch:
                expected.end_epoch()
                expected.call_for(wanted[epoch := epoch + 1])
            expected.serve([name for _, _, batch in of_ranks for name in batch.ids])
        for one in set(validated[0]) - set(range(first_whole_epoch)):
            assert sum(found == one for found, _, _ in seen[0]) * launch.ranks == len(plans[one])
        everything += [(step, rank, batch) for rank, own in enumerate(seen) for _, step, batch in own]
        validations, step, source = validations + validated[0], steps[0], path

    assert validations == list(range(changes.EPOCHS)) and expected.owed.total() < 2
    for one in range(step):
        for rank, batches in enumerate(replay(source, step=one, cache_dir=tmp_path / "cache")):
            assert_same_batches(batches, [batch for *key, batch in everything if key == [one, rank]])
