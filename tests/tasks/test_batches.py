import gc

import numpy as np
import pytest
import torch

from speech_datamodule import DataError
from speech_datamodule.lightning.datamodules.settings import pipeline_of
from speech_datamodule.util.memory import recycled
from tests.support.corpora import assert_same_batches, module, only_batch, varied, write_split, write_tsv
from tests.support.jobs import Recorder, fit, trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


@pytest.fixture
def root(tmp_path):
    rows = write_split(tmp_path / "corpus", "train", varied(6), language="en")
    write_tsv(tmp_path / "corpus/train.tsv", [row | {"Topic": f"t{index}"} for index, row in enumerate(rows)])
    return tmp_path / "corpus"


def tensors(batch):
    return [value for value in vars(batch).values() if torch.is_tensor(value)]


def test_fields_belong_to_their_rows(root):
    batch = only_batch(module(root, extras=["Topic", "n_frames"]).train_dataloader())
    rows = batch.rows.tolist()
    assert len(batch) == 6 and batch.ids == [f"train{row}" for row in rows] and batch.skipped == []
    assert batch.extras == {"Topic": [f"t{row}" for row in rows], "n_frames": batch.input_lengths.tolist()}
    assert batch.input_lengths.tolist() == sorted(batch.input_lengths.tolist(), reverse=True)
    assert batch.speaker_ids.tolist() == [row % 3 for row in rows]
    assert batch.source_languages == ["en"] * 6 and batch.source_texts is None
    with pytest.raises(DataError, match="'mood'"):
        module(root, extras=["mood"]).setup("fit")


def test_a_speaker_that_training_lacks_gets_no_other_speakers_number(root, caplog):
    write_tsv(root / "dev.tsv", [row | {"speaker": "new"} for row in write_split(root, "dev", [0.2])])
    assert only_batch(module(root, val="dev").val_dataloader()).speaker_ids.tolist() == [-100]
    assert "'new'" in caplog.text


def test_the_loaders_pinning_reaches_every_tensor(root, monkeypatch):
    data = module(root)
    built = data.train_dataloader().dataset[pipeline_of(data).schedule().plan.epoch(0)[0]]
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.clone()) or pinned[-1])
    result = torch.utils.data._utils.pin_memory.pin_memory(built).batch
    assert len(pinned) == 7 and list(map(id, tensors(result))) == list(map(id, pinned))
    assert_same_batches([result], [built.batch])
    assert data.train_dataloader().pin_memory == torch.cuda.is_available()


def test_lightning_moves_a_batch_to_a_gpu_without_blocking(root, monkeypatch):
    data, moves = module(root, loader={"pin_memory": False}), []
    batch = only_batch(data.train_dataloader())
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: moves.append(non_blocking) or tensor)
    data.transfer_batch_to_device(batch, torch.device("cuda", 0), 0)
    data.transfer_batch_to_device(batch, torch.device("cpu"), 0)
    assert moves == [True] * 7 + [False] * 7


def test_true_half_precision_casts_only_the_inputs(root):
    (batch,) = fit(module(root), max_epochs=1, precision="bf16-true").batches()
    assert batch.inputs.dtype == torch.bfloat16 and batch.input_lengths.dtype == torch.int64 and len(batch.texts) == 6


def test_memory_is_used_again_only_when_nothing_looks_at_it():
    first = recycled((300, 700), np.float32)
    address, view = first.ctypes.data, torch.from_numpy(first[5:])[3]
    del first
    gc.collect()
    other = recycled((300, 700), np.float32)
    assert other.ctypes.data != address
    del view
    assert recycled((290, 700), np.float32).ctypes.data == address


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_on_a_gpu_machine(root, workers):
    batch = only_batch(module(root, loader={"num_workers": workers}).train_dataloader())
    assert all(tensor.is_pinned() for tensor in tensors(batch))


@needs_gpu
def test_the_model_receives_the_same_batch_on_a_gpu(root):
    model = Recorder()
    trainer(accelerator="gpu", max_epochs=1).fit(model, datamodule=module(root, loader={"num_workers": 2}))
    assert all(tensor.is_cuda for tensor in tensors(model.batches()[0]))
    assert_same_batches([model.batches()[0].to("cpu")], module(root).train_dataloader())


@needs_gpu
def test_copies_that_run_ahead_of_a_busy_gpu_overwrite_nothing(tmp_path):
    write_split(root := tmp_path / "corpus", "train", [2] * 40)
    options = {"features": "waveform", "batching": {"max_rows": 1}}
    seen = []
    for batch in module(root, loader={"num_workers": 2}, **options).train_dataloader():
        moved = batch.to("cuda")
        torch.cuda._sleep(50_000_000)
        seen.append(moved.inputs.clone())
    expected = module(root, **options).train_dataloader()
    assert all(torch.equal(ours.cpu(), batch.inputs) for ours, batch in zip(seen, expected, strict=True))
