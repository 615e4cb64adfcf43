"""Results of functions of arrays, kept in the cache."""

import multiprocessing
import time
from pathlib import Path

import numpy as np
import pytest

from speech_datamodule.plan.batching import Caps
from speech_datamodule.util import memo as memo_module
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.memo import Memo


def noted(*arguments):
    """Returns its arguments' text, and notes each call in the working folder."""
    with Path("calls").open("a") as file:
        file.write("x")
    return repr(arguments)


def calls():
    return len(Path("calls").read_text())


def slowly_doubled(values):
    noted()
    time.sleep(0.3)
    return 2 * values


def assorted(values):
    return {"same": values, 3: (values.reshape(2, -1)[:, ::2], [None, 0.1, np.float32(2), values[:0] > 1])}


@pytest.fixture
def memo(tmp_path):
    return Memo(Cache(tmp_path / "cache"))


def test_arguments_that_differ_in_any_way_have_their_own_results(memo):
    zeros = np.zeros(4, np.int32)
    values = [1, 1.0, True, "1", [1], (1,), {1: 2}, [(1, 2)], np.int32(1), Caps(cost=1, rows=2), Caps(cost=2, rows=1)]
    values += [zeros, zeros.view(np.float32), zeros.reshape(2, 2), zeros[:3], np.arange(4)[::2], np.arange(2)]
    for _ in range(2):
        assert [memo.lasting(noted, value) for value in values] == [repr((value,)) for value in values]
    assert calls() == len(values)


def test_an_array_is_known_by_all_its_content(memo):
    values = np.zeros(600_000, np.int8)
    memo.lasting(noted, values)
    memo.lasting(noted, np.broadcast_to(np.int8(0), len(values)))
    assert calls() == 1
    values[-1] = 1
    memo.lasting(noted, values)
    assert calls() == 2


def test_a_result_comes_back_as_it_was_and_holds_no_copy_of_an_argument(memo):
    values = np.arange(100_000)
    found = memo.lasting(assorted, values)
    assert repr(found) == repr(assorted(values))
    assert found["same"] is values and not found[3][0].flags.writeable
    (entry,) = memo.cache.folder.glob("*.arrays")
    assert entry.stat().st_size < 0.51 * values.nbytes


def test_hidden_inputs_are_never_cached(memo):
    class Own(Caps):
        pass

    for function in (lambda: 1, Caps(cost=1, rows=1).rows_within):
        with pytest.raises(TypeError, match="inputs besides its arguments"):
            memo.lasting(function)
    for value in (Own(cost=1, rows=1), Path("file"), np.array([object()])):
        memo.lasting(noted, value)
    assert calls() == 3 and not memo.cache.folder.exists()


def test_other_code_makes_a_result_again(memo, tmp_path, monkeypatch):
    monkeypatch.setattr(memo_module, "_PACKAGE", tmp_path)
    monkeypatch.setattr(memo_module, "_source_digest", memo_module._source_digest.__wrapped__)
    for source in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "code.py").write_text(source)
        memo.lasting(noted)
    assert calls() == 2


def test_processes_that_start_at_once_compute_once(memo):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        results = pool.starmap_async(memo.lasting, [(slowly_doubled, np.arange(5))] * 4).get(timeout=60)
    assert [result.tolist() for result in results] == [[0, 2, 4, 6, 8]] * 4
    assert calls() == 1


def test_only_the_passing_results_that_were_used_last_stay(memo):
    memo.lasting(noted, "lasting")
    for epoch in range(1, 8):
        for number in (0, epoch):
            memo.passing(noted, number)
            # Beyond one tick of the file system's clock.
            time.sleep(0.015)
    memo.lasting(noted, "lasting")
    assert calls() == 1 + 8
    assert len(list(memo.cache.folder.glob("epoch-*.arrays"))) == 4


def test_a_cache_that_cannot_be_written_costs_one_call(tmp_path, memo, monkeypatch):
    def no_space(*_):
        raise OSError("No space left on device")

    (tmp_path / "file").touch()
    assert Memo(Cache(tmp_path / "file/cache")).passing(noted, 1) == "(1,)"
    monkeypatch.setattr(memo_module, "_write", no_space)
    assert memo.lasting(noted, 2) == "(2,)"
    assert calls() == 2
