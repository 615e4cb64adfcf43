from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from speech_datamodule.table import strings
from speech_datamodule.table.strings import trimmed


@pytest.mark.parametrize("width", [1, 8, 40])
@pytest.mark.parametrize("collides", [False, True])
def test_repeats_are_counted_exactly_even_where_hashes_collide(width, collides, monkeypatch):
    if collides:
        monkeypatch.setattr(strings, "_hashes", lambda block: np.zeros(len(block), np.uint64))
    rng = np.random.default_rng(width)
    ids = ["", *(f"{'é' * (n % width)}{n}" for n in rng.permutation(70_000))]

    def uses(values):
        return strings.earlier_uses(pa.chunked_array([["x", *values[:100]], [], values[100:]], pa.large_string())[1:])

    assert uses(ids) is None and uses(sorted(ids)) is None
    assert uses(sorted([*ids, sorted(ids)[99]])).nonzero()[0].tolist() == [100]
    again, seen, expected = [*ids, "", *(ids[n] for n in rng.integers(0, 500, 900))], Counter(), []
    for name in again:
        expected.append(seen[name])
        seen[name] += 1
    assert uses(again).tolist() == expected


@pytest.mark.parametrize("space", ["", " ", "\t", "\xa0", "\u3000"])
def test_any_white_space_is_trimmed(space):
    assert trimmed(pa.chunked_array([["a"], ["", f"{space}b{space}"]])).to_pylist() == ["a", "", "b"]
