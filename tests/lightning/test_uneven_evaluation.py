"""Evaluation sets that cannot give every rank equally many batches. Each is evaluated rightly or refused."""

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from speech_datamodule import DataError
from tests.support.corpora import module, varied, write_split
from tests.support.jobs import Recorder, ids_of, run_ranks, trainer

needs_fsdp = pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="No FSDP for CPUs in this torch.")


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(4))
    write_split(tmp_path / "corpus", "dev", varied(5))
    write_split(tmp_path / "corpus", "one", varied(1))
    return tmp_path / "corpus"


class Logging(Recorder):
    def __init__(self, **arguments):
        super().__init__()
        self.arguments = arguments

    def validation_step(self, batch, batch_index, dataloader_idx=0):
        self.seen["all"].append((0, batch))
        self.log("frames", batch.input_lengths.float().mean(), batch_size=len(batch), **self.arguments)

    def test_step(self, batch, batch_index):
        self.validation_step(batch, batch_index)


class Sharded(Recorder):
    def __init__(self):
        super().__init__()
        del self.weight
        self.layer = torch.nn.Linear(80, 2)

    def configure_model(self):
        if not isinstance(self.layer, torch.distributed.fsdp.FSDPModule):
            mesh = torch.distributed.init_device_mesh("cpu", (2,))
            torch.distributed.fsdp.fully_shard(self.layer, mesh=mesh, reshard_after_forward=True)

    def validation_step(self, batch, batch_index):
        self.layer(batch.inputs)
        self.seen["all"].append((0, batch))

    test_step = predict_step = validation_step


class OwnStrategy(DDPStrategy):
    """Leaves the sharding to the model."""

    def setup(self, trainer):
        self.model_to_device()


def outcome(root, model, stage, split="dev", max_rows=1, on_error="raise", **options):
    """The ids that this rank saw, or the refusal."""
    role = "val" if stage in ("fit", "validate") else stage
    data = module(root, **{role: split}, batching={"max_rows": max_rows}, on_error=on_error)
    try:
        getattr(trainer(max_epochs=1, inference_mode=False, **options), stage)(model, datamodule=data)
    except DataError as error:
        return str(error)
    return ids_of(model.batches("all"))


def sharded_outcomes(root):
    def run(stage, **options):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        return outcome(root, Sharded(), stage, **{"strategy": strategy} | options)

    refused = [run("fit"), run("predict"), run("test", strategy=OwnStrategy())]
    return refused, run("predict", max_rows=2), run("validate", limit_val_batches=2), run("predict", split="one")


@needs_fsdp
def test_a_sharded_model_takes_equal_steps_or_is_refused_on_every_rank(root):
    refused, split, limited, whole = zip(*run_ranks(2, sharded_outcomes, root), strict=True)
    for message in refused[0] + refused[1]:
        assert "sharded" in message and "5 rows in 5 batches" in message and "data.batching" in message
    assert sorted(split[0] + split[1]) == [f"dev{row}" for row in range(5)]
    assert list(map(len, limited)) == [2, 2] and whole == (["one0"], ["one0"])


def logging_outcomes(root):
    each_step, summed = {"on_step": True, "sync_dist": True}, {"reduce_fx": "sum", "sync_dist": True}
    return [
        outcome(root, Logging(**each_step), "validate"),
        outcome(root, Logging(**each_step), "test"),
        outcome(root, Logging(**summed), "validate", ["dev", "one"]),
        outcome(root, Logging(**summed), "validate"),
        outcome(root, Logging(**each_step), "test", "one"),
    ]


def test_logging_that_would_hang_or_count_rows_twice_is_refused_on_every_rank(root):
    validated, tested, doubled, summed, whole = zip(*run_ranks(2, logging_outcomes, root), strict=True)
    assert all("sync 'frames' at each step" in message for message in validated + tested)
    assert all("each row of the evaluation set one 2 times" in message for message in doubled)
    assert sorted(summed[0] + summed[1]) == [f"dev{row}" for row in range(5)] and whole == (["one0"], ["one0"])


def test_a_manifest_that_is_refused_is_refused_on_every_rank(root):
    (root / "dev.tsv").write_text('id\taudio\tn_frames\ttgt_text\nx\tdev_0.wav\t20\n"')
    first, second = run_ranks(2, outcome, root, Recorder(), "fit")
    assert first == second and "dev.tsv" in first


def validate_without_a_row(root, is_sharded):
    if is_sharded:
        result = outcome(root, Sharded(), "validate", on_error="skip", strategy=OwnStrategy())
    else:
        result = outcome(root, Logging(on_step=True, sync_dist=True), "validate", on_error="skip")
    if "fewer than planned" in result:
        # The process ends with the error, as a program would, and that frees the other rank.
        raise DataError(result)


@pytest.mark.parametrize("is_sharded", [False, pytest.param(True, marks=[needs_fsdp, pytest.mark.long])])
def test_a_rank_that_loses_a_step_to_a_bad_row_stops_a_model_that_needs_it(root, is_sharded):
    write_split(root, "dev", varied(4))
    (root / "dev_1.wav").unlink()
    errors = run_ranks(2, validate_without_a_row, root, is_sharded, may_fail=True)
    assert sum(isinstance(error, DataError) for error in errors) == 1
