"""Plans of chunks, at the limits of what their options allow."""

import numpy as np
import pytest

from speech_datamodule import DataError, KaldiChunkDataModule
from tests.support.corpora import varied, write_split


def chunked(folder, max_rows, **chunks):
    """Seven utterances of three speakers."""
    write_split(root := folder / "corpus", "train", varied(7), same_audio=True)
    return KaldiChunkDataModule(root=root, train="train", batching={"max_rows": max_rows}, chunks=chunks)


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ({"speakers_per_batch": 2, "max_per_item": 5}, "exceed the cap of 8 chunks"),
        ({"speakers_per_batch": 4}, "only 3 speaker.*at most 3"),
    ],
)
def test_batches_that_cannot_be_made_are_refused(tmp_path, chunks, message):
    with pytest.raises(DataError, match=message):
        chunked(tmp_path, 8, **chunks).plan()


def test_ranks_take_equal_steps_where_single_chunks_do_not_divide(tmp_path):
    data = chunked(tmp_path, 1, by="utterance")
    epochs = [np.concatenate(list(data.plan(epoch, world_size=3))).tolist() for epoch in range(4)]
    assert all(len(rows) == len(set(rows)) == 6 for rows in epochs)
    assert set().union(*epochs) == set(range(7))
