import numpy as np
import pyarrow as pa
import pytest

from speech_datamodule.manifests.strings import count_repeats, trimmed


@pytest.mark.parametrize("width", [1, 8, 40])
@pytest.mark.parametrize("grouped_from", [1, 10**9])
def test_a_repeated_id_is_never_missed_among_many_unsorted_ones(width, grouped_from, monkeypatch):
    monkeypatch.setattr("speech_datamodule.manifests.strings._MANY_CELLS", grouped_from)
    rng = np.random.default_rng(width)
    ids = [f"{'é' * (n % width)}{n}" for n in rng.permutation(70_000)]

    def column(values):
        return pa.chunked_array([values[:100], [], values[100:]], pa.large_string())[1:]

    assert count_repeats(column(ids)) == count_repeats(column(sorted(ids))) == 0
    for first, second in [(1, 2), (99, 69_999), *rng.choice(np.arange(1, 70_000), (10, 2), replace=False)]:
        assert count_repeats(column([ids[first] if n == second else name for n, name in enumerate(ids)])) == 1


@pytest.mark.parametrize("space", ["", " ", "\t", "\xa0", "\u3000"])
def test_any_white_space_is_trimmed(space):
    assert trimmed(pa.chunked_array([["a"], ["", f"{space}b{space}"]])).to_pylist() == ["a", "", "b"]
