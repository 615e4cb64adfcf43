"""Random set-ups of Accelerate and Hugging Face's Trainer, in real processes, against what docs/loops.md says."""

import itertools
import json

import numpy as np
import pytest

from speech_datamodule import replay
from tests.support.expected_runs import queues_after
from tests.support.jobs import run_ranks
from tests.support.loop_setups import Launch, draw_setup, make_module, needs_trainer, run_launch
from tests.support.setups import BAD_VALIDATION_ROWS, VALIDATION_ROWS, write_corpus

LOOPS = ["accelerate", pytest.param("transformers", marks=needs_trainer)]
# The long ones are ended with SIGKILL, a few batches after their checkpoint.
SHORT = [(seed, False) for seed in range(2)]
LONG = [pytest.param(seed, True, marks=pytest.mark.long) for seed in range(2, 60)]


def run_launches(root, setup, launches, folder):
    """Returns the events that a later launch did not undo, each with its ranks' values, and the last results."""
    events, source = [], None
    for number, launch in enumerate(launches):
        (own := folder / str(number)).mkdir(parents=True)
        results = run_ranks(launch.ranks, run_launch, root, setup, launch, source, own)
        files = [own / f"{rank}.jsonl" for rank in range(launch.ranks)]
        of_ranks = [list(map(json.loads, file.read_text().splitlines())) for file in files]
        assert len({tuple(event[0] for event in one) for one in of_ranks}) == 1, "the ranks' steps differ"
        found = [(same[0][0], [event[1:] for event in same]) for same in zip(*of_ranks, strict=True)]
        if results[0] is not None:
            return events + found, results, own
        saved = [kind for kind, _ in found].index("saved")
        events, source = events + found[:saved], found[saved][1][0][0]
    raise AssertionError("the last launch was stopped")


def steps_of(events):
    """The batches of each optimizer step, in order. Each has its rank, its rows and its skipped rows."""
    steps = [[]]
    for kind, of_ranks in events:
        if kind == "batch":
            steps[-1] += [(rank, *batch) for rank, batch in enumerate(of_ranks)]
        elif kind == "step":
            steps.append([])
    assert steps.pop() == [], "the last batches reached no optimizer step"
    return steps


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("seed", "is_killed"), SHORT + LONG)
def test_a_random_setup_gives_the_expected_steps_rows_and_weights(tmp_path, loop, seed, is_killed):
    print(setup := draw_setup(loop, seed, is_killed))
    write_corpus(root := tmp_path / "corpus", setup)
    data = make_module(root, setup)
    events, results, folder = run_launches(root, setup, setup.launches, tmp_path / "broken")
    steps = steps_of(events)
    ranks_used = {len(of_ranks) for _, of_ranks in events}

    epochs = 40 if setup.max_steps else setup.epochs
    queues = {tuple(np.concatenate([rows for epoch in range(epochs) for rows in data.plan(epoch)]).tolist())}
    for _, rows, skipped in itertools.chain(*steps):
        queues = {rest for queue in queues for rest in queues_after(setup, queue, rows, skipped)}
        assert queues, f"{rows} and the bad rows {skipped} are not what comes next"
    if setup.max_steps:
        assert len(steps) == setup.max_steps
    else:
        # A row that was too few for two ranks waits for an epoch that never comes.
        may_wait = len(ranks_used) > 1 and not setup.batches_per_step
        assert min(map(len, queues)) <= may_wait
    if setup.batches_per_step:
        assert {len(step) for step in steps} == {setup.batches_per_step}
    assert all(len(step) <= 2 * setup.accumulation_on(1) for step in steps)
    assert {count for _, count in results} == {sum(len(batch[2]) for batch in itertools.chain(*steps))}

    good = [row for row in range(VALIDATION_ROWS) if not (setup.bad_rows and row in BAD_VALIDATION_ROWS)]
    validations = [rows for kind, of_ranks in events if kind == "validation" for (rows,) in of_ranks]
    assert validations and all(rows == good for rows in validations)
    if loop == "transformers":
        assert events[-1] == ("finished", [[len(steps), len(steps)]] * len(results))

    for number in {0, len(steps) // 2, len(steps) - 1}:
        replayed = replay(folder / "final", step=number, cache_dir=tmp_path / "cache")
        expected = [[rows for own, rows, _ in steps[number] if own == rank] for rank in range(len(replayed))]
        assert [[batch.rows.tolist() for batch in batches] for batches in replayed] == expected
        assert sum(map(len, replayed)) == len(steps[number])

    if len(ranks_used) == 1 or setup.batches_per_step:
        whole = Launch(setup.launches[0].ranks, 0, None)
        unbroken_events, unbroken, _ = run_launches(root, setup, [whole], tmp_path / "unbroken")
        assert [[batch[1:] for batch in step] for step in steps_of(unbroken_events)] == [
            [batch[1:] for batch in step] for step in steps
        ]
        rounding = 1e-5 if len(ranks_used) > 1 else 0
        assert results[0][0] == pytest.approx(unbroken[0][0], rel=rounding, abs=0) and results[0][0] != 1
