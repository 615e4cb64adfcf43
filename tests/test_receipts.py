import pytest

from speech_datamodule import DataError
from speech_datamodule.util.job import Job, Receipts

RESULTS = [b"first", b"second", b"third"]


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda content: content[:-2], 2),
        (lambda content: content.replace(b"second", b"sekond"), 1),
        (lambda content: content[:25] + content, 1),
        (lambda content: bytes(len(content)), 0),
    ],
    ids=["cut short", "changed", "written by two runs", "zeros"],
)
def test_only_the_pieces_from_a_damaged_receipt_on_are_done_again(tmp_path, damage, kept):
    receipts, asked = Receipts(tmp_path / "folder/receipts"), []

    def work(numbers):
        asked.append(list(numbers))
        yield from map(RESULTS.__getitem__, numbers)

    assert list(Job().spread(3, work, receipts)) == RESULTS
    receipts.path.write_bytes(damage(receipts.path.read_bytes()))
    for _ in range(2):
        assert list(Job().spread(3, work, receipts)) == RESULTS
    assert asked == [[0, 1, 2], [0, 1, 2][kept:]]


def test_receipts_that_cannot_be_written_name_their_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match=r"Cannot write .*file/receipts"):
        Receipts(tmp_path / "file/receipts").add(0, b"result")
