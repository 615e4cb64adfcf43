"""A read that hangs is named while it still hangs."""

import logging
import os
import time
from pathlib import Path

import pytest

from speech_datamodule import native
from speech_datamodule.corpus.wav_batch import WavReader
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


def wait_for_reports():
    while not (Path("file.txt").exists() and Path("batch.txt").exists()):
        time.sleep(0.01)


def stall_in_python():
    blob = Locator.blob

    def hanging(locator, path, *arguments):
        if path == "train_2.wav":
            wait_for_reports()
        return blob(locator, path, *arguments)

    WavReader.read = lambda *_: None
    Locator.blob = hanging


def stall_in_c():
    read, read_wavs = WavReader.read, native.kernels().read_wavs

    def hanging(*arguments):
        wait_for_reports()
        return read_wavs(*arguments)

    def reading(reader, rows):
        native.kernels().read_wavs = hanging if 2 in rows else read_wavs
        return read(reader, rows)

    WavReader.read = reading


def read_with_a_stall(root, workers, stall):
    os.chdir(root)
    reporting._STALLED_SECONDS = 0.2
    logging.getLogger("speech_datamodule").addHandler(Reports())
    loader = module(root, val="train", batching={"max_rows": 2}, loader={"num_workers": workers}).val_dataloader()
    stall()
    return sorted(ids_of(loader))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stalled_read_names_its_file_and_its_batch_and_then_goes_on(tmp_path, workers):
    write_split(root := tmp_path / "corpus", "train", varied(6))
    assert run_ranks(1, read_with_a_stall, root, workers, stall_in_python) == [[f"train{row}" for row in range(6)]]
    assert (root / "batch.txt").read_text().count("'train") == 2
    assert "for train_2.wav." in (root / "file.txt").read_text()


def test_a_stall_in_a_batch_that_is_read_at_once_names_its_files(tmp_path, kernels):
    write_split(root := tmp_path / "corpus", "train", varied(6))
    assert run_ranks(1, read_with_a_stall, root, 0, stall_in_c) == [[f"train{row}" for row in range(6)]]
    assert (root / "file.txt").read_text().count(".wav") == 2
