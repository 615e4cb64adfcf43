import numpy as np
import pytest

from speech_datamodule.corpus.derived import DerivedColumn, on_threads
from speech_datamodule.util.cache import Cache
from speech_datamodule.util.job import Job

ROWS = np.arange(5, 305)


def column(folder, compute, **changes):
    settings = {"kind": "halves", "key": "key", "rows": ROWS, "dtype": "<f4", "width": 2, "piece_size": 70}
    return DerivedColumn(cache=Cache(folder), compute=compute, **settings | changes)


def halves(asked):
    return on_threads(lambda row: asked.append(row) or (row, row / 2), "Halving")


@pytest.mark.parametrize("fill", [DerivedColumn.load, lambda column: column.fill_together(Job())])
def test_a_column_is_computed_only_if_the_cached_one_is_absent_or_damaged(tmp_path, fill):
    asked = []
    derived = column(tmp_path, halves(asked), beside={".last": lambda values: b"%d" % values[-1, 0]})
    for _ in range(2):
        fill(derived)
        assert sorted(asked) == ROWS.tolist()
    derived.files()[0].write_bytes(b"damaged")
    fill(derived)
    assert len(asked) == 2 * len(ROWS)
    assert derived.load().tolist() == [[row, row / 2] for row in ROWS] and derived.files()[1].read_text() == "304"


def test_a_pass_that_stopped_goes_on_from_its_last_finished_piece(tmp_path):
    def stopping(pieces):
        yield from halves([])(pieces[:2])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        column(tmp_path, stopping).load()
    asked = []
    assert column(tmp_path, halves(asked)).load().tolist() == [[row, row / 2] for row in ROWS]
    assert sorted(asked) == ROWS[140:].tolist() and not list(tmp_path.glob("*.receipts"))


def test_with_no_key_nothing_is_written(tmp_path):
    assert column(tmp_path, halves([]), key=None, rows=range(3)).load().tolist() == [[0, 0], [1, 0.5], [2, 1]]
    assert not list(tmp_path.iterdir())
