"""A read that hangs is named while it still hangs."""

import logging
import os
import time
from pathlib import Path

import pytest

from speech_datamodule.storage.locations import Locator
from speech_datamodule.util import reporting
from tests.support.corpora import module, varied, write_split
from tests.support.jobs import ids_of, run_ranks


class Reports(logging.Handler):
    """Writes the reports about one row to files, from whichever process makes them."""

    def emit(self, record):
        if (message := record.getMessage()).startswith("Still waiting") and "train_2.wav" in message:
            Path("file.txt").write_text(message)
        elif message.startswith("Still waiting") and "'train2'" in message:
            Path("batch.txt").write_text(message)


def read_with_a_stall(root, workers):
    os.chdir(root)
    reporting._STALLED_SECONDS = 0.2
    logging.getLogger("speech_datamodule").addHandler(Reports())
    loader = module(root, val="train", batching={"max_rows": 2}, loader={"num_workers": workers}).val_dataloader()
    blob = Locator.blob

    def hanging(locator, path, *arguments):
        while path == "train_2.wav" and not (Path("file.txt").exists() and Path("batch.txt").exists()):
            time.sleep(0.01)
        return blob(locator, path, *arguments)

    Locator.blob = hanging
    return sorted(ids_of(loader))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stalled_read_names_its_file_and_its_batch_and_then_goes_on(tmp_path, workers):
    write_split(root := tmp_path / "corpus", "train", varied(6))
    assert run_ranks(1, read_with_a_stall, root, workers) == [[f"train{row}" for row in range(6)]]
    assert (root / "batch.txt").read_text().count("'train") == 2
    assert "for train_2.wav." in (root / "file.txt").read_text()
