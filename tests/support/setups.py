"""Random ways to drive a Trainer, stop it and resume it. tests/expected_runs.py says what each should give."""

import dataclasses
import os
import random
import signal
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tests.support.corpora import module, write_tsv
from tests.support.jobs import trainer
from tests.support.pairs import audio_module, write_jsonl
from tests.support.recordings import write_recording

VALIDATION_ROWS, BAD_VALIDATION_ROWS = 24, {4, 5, 6, 7}
LONGER_LOADER = 13
# From this seed on, the rows are windows: of data.long_form, and of data.windows, by turns.
FIRST_WITH_WINDOWS = 520
WAYS = (
    "datamodule",
    "loaders",
    "model's hooks",
    "user's datamodule",
    "beside a shorter loader",
    "beside a longer loader",
)
HOOKS = (
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
)
TRIGGERS = (*HOOKS, "ModelCheckpoint", "ModelCheckpoint by steps", "max_steps", "SIGTERM")


class Launch(NamedTuple):
    """It stops the `count`th time that its trigger comes up. The last launch has no trigger."""

    ranks: int
    workers: int
    trigger: str | None
    count: int


@dataclasses.dataclass(frozen=True)
class Setup:
    rows: int
    max_rows: int
    bad_rows: frozenset
    way: str
    step_takes_iterator: bool
    reads_estimated_steps: bool
    options: dict
    launches: tuple
    plateau: dict
    has_default_settings: bool = False
    windows: str | None = None

    def numbers(self, rows):
        """Takes training rows. With long_form, rows 3k to 3k + 2 are joined into windows 2k and 2k + 1."""
        return rows // 3 * 2 + (rows % 3 > 0) if self.windows == "long_form" else rows


def draw_setup(seed):
    setup = _draw_plain_setup(seed)
    if seed < FIRST_WITH_WINDOWS:
        return setup
    changes = {"rows": setup.rows // 2 * 2, "bad_rows": frozenset(), "has_default_settings": False}
    return dataclasses.replace(setup, windows=["long_form", "windows"][seed % 2], **changes)


def _draw_plain_setup(seed):
    rng = random.Random(seed)
    max_rows, way = rng.randint(2, 4), rng.choice(WAYS[:2] + WAYS)
    rows = rng.randint(7 * max_rows, 12 * max_rows)
    options = rng.choice([{"max_epochs": 3}, {"max_epochs": 2}, {"max_steps": rng.randint(8, 20)}])
    options |= {"accumulate_grad_batches": rng.choice([1, 1, 2, 3])}
    options |= rng.choice(
        [
            {},
            {"val_check_interval": rng.choice([0.5, 0.34, 1, 2])},
            {"val_check_interval": rng.choice([1.0, 0.5]), "check_val_every_n_epoch": 2},
            {"val_check_interval": rng.randint(3, 8), "check_val_every_n_epoch": None},
        ]
    )
    if way != "beside a longer loader":
        limits = [{"limit_train_batches": rng.choice([2, 3, 5, 0.7])}, {"overfit_batches": 2}]
        options |= rng.choices([{}, *limits], [7, 2, 1])[0]
    for name, value in (
        ("limit_val_batches", 2),
        ("num_sanity_val_steps", 2),
        ("reload_dataloaders_every_n_epochs", 1),
    ):
        options |= {name: value} if rng.random() < 0.2 and "overfit_batches" not in options else {}
    keeps_ranks = way == "beside a longer loader" or "overfit_batches" in options or rng.random() < 0.25
    ranks, launches, stops = rng.randint(1, 3), [], rng.choice([1, 1, 2, 3])
    for number in range(stops + 1):
        trigger = rng.choice(TRIGGERS) if number < stops else None
        count = (
            rng.randint(1, 2) if trigger and ("epoch" in trigger or trigger == "ModelCheckpoint") else rng.randint(1, 6)
        )
        launches.append(Launch(ranks, rng.choice([0, 0, 0, 1, 2]), trigger, count))
        ranks = ranks if keeps_ranks else rng.randint(1, 3)
    bad_rows = frozenset(rng.sample(range(rows), 3) if rng.random() < 0.3 else ())
    step_takes_iterator, reads_estimated_steps = rng.random() < 0.2, rng.random() < 0.2
    plateau = {"monitor": rng.choice(["score", "score", "loss"]), "interval": rng.choice(["epoch", "epoch", "step"])}
    if rng.random() < 0.15:
        # Lightning's and ours: the default cap of 200 s holds 8 rows, and the workers are chosen for us.
        options = {"max_epochs": 3, "num_sanity_val_steps": 2, "accumulate_grad_batches": 1}
        launches = [launch._replace(ranks=launches[0].ranks, workers=None) for launch in launches]
        return Setup(
            rng.randint(49, 96), 8, frozenset(), WAYS[0], False, False, options, tuple(launches), plateau, True
        )
    return Setup(
        rows, max_rows, bad_rows, way, step_takes_iterator, reads_estimated_steps, options, tuple(launches), plateau
    )


def write_corpus(root, setup):
    """The rows have one length, so a batch keeps the order of the plan."""
    root.mkdir()
    if setup.windows:
        _write_recordings(root, setup)
        return
    frames = 2500 if setup.has_default_settings else 10
    bad_validation = BAD_VALIDATION_ROWS if setup.bad_rows else ()
    for name, count, bad in (("train", setup.rows, setup.bad_rows), ("dev", VALIDATION_ROWS, bad_validation)):
        np.save(root / f"{name}.npy", np.random.default_rng(count).random((frames, 4), np.float32))
        files = [f"missing-{name}.npy" if row in bad else f"{name}.npy" for row in range(count)]
        rows = [{"id": row, "audio": file, "n_frames": frames, "tgt_text": "a"} for row, file in enumerate(files)]
        write_tsv(root / f"{name}.tsv", rows)


def _write_recordings(root, setup):
    """Each recording gives two windows. With long_form, its middle segment goes with either of the others."""
    for name in ("train", "dev"):
        write_recording(root / f"{name}.wav", 0.2 if name == "dev" else 3 * setup.rows)
    spans = [(0, 0.2), (0.2, 0.002), (0.202, 0.2)] if setup.windows == "long_form" else [(0, 0.5)]
    rows = [
        {"audio": "train.wav", "start": 5 * number + start, "duration": seconds, "text": "a"}
        for number in range(setup.rows // 2)
        for start, seconds in spans
    ]
    write_jsonl(root / "train.jsonl", rows)
    write_jsonl(root / "dev.jsonl", [{"id": row, "audio": "dev.wav", "text": "a"} for row in range(VALIDATION_ROWS)])


def make_module(root, setup, workers=0):
    if setup.has_default_settings:
        return module(root, val="dev", loader=None)
    options = {"batching": {"max_rows": setup.max_rows}, "loader": {"num_workers": workers}, "normalize": "none"}
    if setup.windows == "long_form":
        return module(root, val="dev", long_form={"seconds": 0.25}, **options)
    if setup.windows:
        return audio_module(root, val="dev", windows={"seconds": 0.22}, **options)
    return module(root, val="dev", on_error="skip" if setup.bad_rows else "raise", **options)


class Model(LightningModule):
    """Its weight depends on every row and its place, every mask of its dropout and every step of its scheduler."""

    def __init__(self, setup):
        super().__init__()
        self.weight, self.reads_estimated_steps = torch.nn.Parameter(torch.ones(())), setup.reads_estimated_steps
        self.events, self.validated, self.plateau = [], [], setup.plateau
        self.numbers = setup.numbers

    def training_step(self, batch, batch_index):
        batch = batch["ours"] if isinstance(batch, dict) else batch
        rows = self.numbers(batch.rows).tolist()
        self.events.append(("step", self.current_epoch, (rows, sorted(map(int, batch.skipped)))))
        kept = torch.nn.functional.dropout(batch.rows.repeat(8) / 10 + 1, 0.5)
        loss = (self.weight - kept.mean() - sum(batch.start_seconds) / 100) ** 2
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch), sync_dist=True)
        return loss

    def validation_step(self, batch, batch_index):
        self.validated += batch.rows.tolist()
        self.log("score", self.weight + torch.rand(()), batch_size=len(batch), sync_dist=True)
        # Hangs unless the ranks take equal steps.
        self.trainer.strategy.barrier()

    def configure_optimizers(self):
        assert not self.reads_estimated_steps or self.trainer.estimated_stepping_batches > 0
        optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)
        # No value is ever good enough, so every step but the first lowers the rate.
        plateau = ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=1e6, threshold_mode="abs")
        # Not strict, since it may come before the first validation.
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "strict": False, **self.plateau}}


class IteratorModel(Model):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


class Events(Callback):
    def on_train_epoch_start(self, trainer, model):
        model.events.append(("start", trainer.current_epoch, None))

    def on_validation_start(self, trainer, model):
        model.validated = []

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            model.events.append(("validation", trainer.current_epoch, model.validated))

    def on_train_epoch_end(self, trainer, model):
        model.events.append(("end", trainer.current_epoch, None))


class Stopped(Exception):
    """Its argument is the hook that saved the checkpoint."""


class StopAt(Callback):
    def __init__(self, launch, path):
        self._left, self._path = launch.count, path
        hook = "on_before_backward" if launch.trigger == "SIGTERM" else launch.trigger
        setattr(self, hook, lambda trainer, *_: self._count(trainer, hook))

    def _count(self, trainer, hook):
        self._left -= not trainer.sanity_checking
        if self._left == 0 and hook in HOOKS:
            trainer.save_checkpoint(self._path)
            raise Stopped(hook)
        if self._left == 0 and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)


class StoppingCheckpoint(ModelCheckpoint):
    """Saves when ModelCheckpoint would, and stops as if the job had been killed just then."""

    def __init__(self, launch, path):
        steps = launch.count if launch.trigger.endswith("steps") else None
        super().__init__(path.parent, filename=path.stem, every_n_train_steps=steps, enable_version_counter=False)
        self.saves_left = 1 if steps else launch.count

    def _after(self, hook, trainer, *arguments):
        step = self._last_global_step_saved
        getattr(super(), hook)(trainer, *arguments)
        self.saves_left -= step != self._last_global_step_saved
        if self.saves_left == 0:
            raise Stopped(hook)

    def on_train_batch_end(self, *arguments):
        self._after("on_train_batch_end", *arguments)

    def on_validation_end(self, *arguments):
        self._after("on_validation_end", *arguments)

    def on_train_epoch_end(self, *arguments):
        self._after("on_train_epoch_end", *arguments)


class UsersDataModule(LightningDataModule):
    def __init__(self, training_loader, validation_loader):
        super().__init__()
        self._training_loader, self._validation_loader = training_loader, validation_loader

    def train_dataloader(self):
        return self._training_loader()

    def val_dataloader(self):
        return self._validation_loader()


def _fit_arguments(setup, model, data):
    if setup.way == "datamodule":
        return {"datamodule": data}
    if setup.way == "user's datamodule":
        return {"datamodule": UsersDataModule(data.train_dataloader, data.val_dataloader)}
    if setup.way == "model's hooks":
        hooks = {
            "train_dataloader": lambda _: data.train_dataloader(),
            "val_dataloader": lambda _: data.val_dataloader(),
        }
        model.__class__ = type("ModelWithLoaders", (type(model),), hooks)
        return {}
    loaders = data.train_dataloader()
    if setup.way != "loaders":
        loaders = {"ours": loaders, "other": range(2 if "shorter" in setup.way else LONGER_LOADER)}
    return {"train_dataloaders": loaders, "val_dataloaders": data.val_dataloader()}


def run_launch(root, setup, launch, source, path):
    """On one rank. Gives its events, the hook that saved `path` or None at the end, skipped rows and the weight."""
    torch.manual_seed(int(os.environ["RANK"]))
    model, data = (
        (IteratorModel if setup.step_takes_iterator else Model)(setup),
        make_module(root, setup, launch.workers),
    )
    options, callbacks, hook = dict(setup.options), [Events()], None
    if launch.trigger == "max_steps":
        step = launch.count + (torch.load(source)["global_step"] if source else 0)
        options["max_steps"], hook = min(step, options.get("max_steps", step)), "max_steps"
    elif launch.trigger:
        callbacks.append((StoppingCheckpoint if "Model" in launch.trigger else StopAt)(launch, path))
    if launch.trigger == "SIGTERM":
        callbacks.append(ModelCheckpoint(path.parent, save_top_k=0))
    runner = trainer(callbacks=callbacks, enable_checkpointing=isinstance(callbacks[-1], ModelCheckpoint), **options)
    try:
        runner.fit(model, ckpt_path=source, **_fit_arguments(setup, model, data))
    except Stopped as stop:
        (hook,) = stop.args
    except SystemExit:
        hook = "on_train_batch_start"
    if hook == "max_steps":
        runner.save_checkpoint(path)
    runner.strategy.barrier()
    return model.events, hook, data.skipped["training"], model.weight.item()
