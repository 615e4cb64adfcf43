import numpy as np
import pytest

from speech_datamodule.plan.windows import WindowLayout


@pytest.mark.parametrize(
    ("options", "length", "expected"),
    [
        ({}, 7, [(0, 7)]),
        ({}, 18, [(0, 10), (8, 10)]),
        ({}, 19, [(0, 10), (8, 10), (9, 10)]),
        ({"grid": 4}, 19, [(0, 10), (8, 10), (12, 7)]),
        ({"shortest_last": 5}, 2, [(0, 2)]),
        ({"shortest_last": 5}, 22, [(0, 10), (8, 10), (16, 6)]),
        ({"shortest_last": 5}, 19, [(0, 10), (8, 8), (14, 5)]),
    ],
)
def test_where_the_windows_of_a_row_lie(options, length, expected):
    layout = WindowLayout(size=10, hop=8, **options)
    starts, sizes = layout.spans(length, np.arange(layout.counts(np.array(length))))
    assert list(zip(starts, sizes, strict=True)) == expected
