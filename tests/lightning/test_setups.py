"""Random Trainer set-ups with random stops, in real processes, against a simple model of what should happen."""

import numpy as np
import pytest

from tests.expected_runs import ExpectedRun
from tests.jobs import run_ranks
from tests.setups import draw_setup, make_module, run_launch, write_corpus

# 417 resumes a finished run whose loaders are reloaded.
SHORT = [*range(12), 417]
LONG = [seed for seed in range(520) if seed not in SHORT]


@pytest.mark.parametrize("seed", [*SHORT, *(pytest.param(seed, marks=pytest.mark.long) for seed in LONG)])
def test_a_random_setup_gives_the_expected_steps_rows_and_validations(tmp_path, seed):
    print(setup := draw_setup(seed))
    write_corpus(root := tmp_path / "corpus", setup)
    data, source = make_module(root, setup), None
    expected = ExpectedRun(setup, [np.concatenate(list(data.plan(epoch))).tolist() for epoch in range(40)])
    for number, launch in enumerate(setup.launches):
        path = tmp_path / str(number) / "last.ckpt"
        events, hooks, skipped = zip(
            *run_ranks(launch.ranks, run_launch, root, setup, launch, source, path), strict=True
        )
        assert len(set(hooks)) == 1
        expected.check(launch, events, hooks[0])
        if hooks[0] is None:
            break
        source = path
    assert set(skipped) == {expected.skipped}
