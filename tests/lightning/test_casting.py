"""A batch is moved as it left the loader, and then gets the types that Lightning itself would give it."""

import copy
import dataclasses

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import DeepSpeedPrecision, FSDPPrecision, HalfPrecision

from speech_datamodule import Task, TaskDataModule, pad
from speech_datamodule.workers.containers import map_tensors
from tests.support.corpora import module, only_batch, varied, write_split
from tests.support.devices import Operations, meta_trainer
from tests.support.jobs import trainer
from tests.tasks.test_batches import needs_gpu

STAGES = ("fit", "validate", "test", "predict")
SPLITS = {"val": "train", "test": "train", "predict": "train", "on_leak": "keep"}


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(3))
    return tmp_path / "corpus"


class Keeping(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.seen.append(batch)

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@dataclasses.dataclass
class Plain:
    inputs: torch.Tensor
    rest: tuple


@dataclasses.dataclass(frozen=True)
class Frozen:
    inputs: torch.Tensor
    rest: tuple


SHAPES = {"dict": dict, "tuple": lambda **parts: tuple(parts.values()), "plain": Plain, "frozen": Frozen}


@dataclasses.dataclass(frozen=True)
class Shaped(Task):
    shape: str

    def load(self, row, draw):
        return row.inputs(draw)

    def collate(self, items):
        inputs, lengths = pad(items)
        return SHAPES[self.shape](inputs=inputs, rest=(lengths, lengths.double() / 7, "text"))


def made(root, shape, **options):
    if shape == "ours":
        return module(root, **options)
    return TaskDataModule(Shaped(shape), root=root, train="train", loader={"num_workers": 0}, **options)


def tensors_in(batch):
    found = []
    map_tensors(batch, lambda tensor: found.append(tensor) or tensor)
    return sorted(found, key=lambda tensor: (tensor.is_floating_point(), tensor.shape))


@pytest.mark.parametrize("shape", ["ours", *SHAPES])
def test_every_stage_moves_the_batch_before_it_is_cast(root, shape):
    data = made(root, shape, **SPLITS)
    sent = [tensor.dtype for tensor in tensors_in(data.batch_at())]
    for stage in STAGES:
        model = Keeping().to("meta")
        with Operations() as operations:
            getattr(meta_trainer(max_epochs=1, limit_val_batches=int(stage != "fit"), precision="bf16-true"), stage)(
                model, datamodule=data
            )
        assert [tensor.dtype for tensor in tensors_in([source for source, _ in operations.copies])] == sent
        assert [tensor.dtype for tensor in tensors_in(model.seen)] == [
            torch.bfloat16 if dtype.is_floating_point else dtype for dtype in sent
        ]


@pytest.mark.parametrize(
    ("plugin", "dtype"),
    [
        (lambda: {"precision": "16-true"}, torch.float16),
        (lambda: {"precision": "64-true"}, torch.float64),
        (lambda: {"plugins": FSDPPrecision("bf16-true")}, torch.bfloat16),
        (lambda: {"plugins": DeepSpeedPrecision("bf16-mixed")}, torch.bfloat16),
    ],
    ids=["16", "64", "fsdp", "deepspeed"],
)
def test_other_precisions_and_a_bare_loader(root, plugin, dtype):
    model = Keeping().to("meta")
    with Operations() as operations:
        meta_trainer(**plugin()).validate(model, module(root, **SPLITS).val_dataloader())
    assert {source.dtype for source, _ in operations.copies} == {torch.float32, torch.int64}
    assert model.seen[0].inputs.dtype == dtype


class Before(Keeping):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {"batch": batch, "own": torch.ones(2, 2, 2, 2)}


class Moving(Keeping):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return {"batch": batch.to(device), "own": torch.ones(2, 2, 2, 2)}


class After(Keeping):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {"batch": batch, "own": torch.ones(2, 2, 2, 2), "square": batch.inputs**2}


@pytest.mark.filterwarnings("ignore:You have overridden")
@pytest.mark.parametrize("kind", [Before, Moving, After])
@pytest.mark.parametrize("on_device", [False, True])
def test_a_users_hooks_give_what_they_give_without_us(root, kind, on_device):
    data = module(root, features_on_device=on_device, augment="gain")
    ours, theirs = kind(), kind()
    trainer(max_epochs=1, precision="bf16-true").fit(theirs, torch.utils.data.DataLoader([data.batch_at()], None))
    trainer(max_epochs=1, precision="bf16-true").fit(ours, datamodule=data)
    assert ours.seen[0]["own"].dtype == torch.float32 and ours.seen[0]["batch"].inputs.dtype == torch.bfloat16
    torch.testing.assert_close(tensors_in(ours.seen), tensors_in(theirs.seen), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:You have overridden")
@pytest.mark.parametrize("shape", ["ours", "frozen"])
def test_a_batch_that_is_cast_for_a_users_hook_is_pinned_again_and_keeps_its_samples(root, monkeypatch, shape):
    class Looking(Keeping):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    pinned = []
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.clone()) or pinned[-1])
    data = made(root, shape, features_on_device=True, augment="gain")
    with Operations() as operations:
        meta_trainer(max_epochs=1, precision="bf16-true").fit(Looking().to("meta"), datamodule=data)
    assert {tensor.data_ptr() for tensor in pinned} <= {source.data_ptr() for source, _ in operations.copies}
    assert max(pinned, key=torch.numel).dtype == torch.float32 and torch.bfloat16 in {one.dtype for one in pinned}


def test_a_users_own_precision_plugin_sees_the_batch_on_the_cpu(root):
    class Own(HalfPrecision):
        def convert_input(self, data):
            return data.inputs.device

    model = Keeping().to("meta")
    meta_trainer(max_epochs=1, plugins=Own("bf16-true")).fit(model, datamodule=module(root))
    assert model.seen == [torch.device("cpu")]


def test_a_model_that_fetches_can_still_cast_and_the_trainer_can_be_copied(root):
    class Fetching(Keeping):
        def training_step(self, dataloader_iter):
            self.seen.append(self.trainer.precision_plugin.convert_input(next(dataloader_iter)[0]))

    model, runner = Fetching(), trainer(max_epochs=1, precision="bf16-true")
    runner.fit(model, datamodule=module(root))
    assert model.seen[0].inputs.dtype == torch.bfloat16
    runner = trainer(precision="bf16-true")
    runner.validate(Keeping(), datamodule=module(root, **SPLITS))
    assert copy.deepcopy(runner.precision_plugin).convert_input(torch.ones(1)).dtype == torch.bfloat16


@pytest.mark.parametrize("shape", ["ours", "dict"])
def test_fabric_casts_only_once_the_features_are_made(root, shape):
    class Passing(torch.nn.Linear):
        def forward(self, batch):
            self.seen = batch

    data = made(root, shape, features_on_device=True, augment="gain")
    expected = tensors_in(data.batch_at())[-1].bfloat16()
    fabric = Fabric(accelerator="cpu", precision="bf16-true")
    model = Passing(1, 1)
    fabric.setup(model)(only_batch(fabric.setup_dataloaders(data.train_dataloader())))
    torch.testing.assert_close(tensors_in(model.seen)[-1], expected, rtol=0, atol=0)


@needs_gpu
@pytest.mark.filterwarnings("ignore:You have overridden")
@pytest.mark.parametrize("kind", [Keeping, Before])
def test_only_pinned_memory_is_copied_to_a_gpu(root, kind):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        runner = trainer(accelerator="gpu", max_epochs=1, precision="bf16-true")
        runner.fit(kind(), datamodule=module(root))
    assert sum("HtoD (Pinned" in event.name for event in profile.events()) == 7
