"""Random ways to drive Accelerate and Hugging Face's Trainer, stop them and resume them."""

import dataclasses
import json
import os
import random
import signal
from typing import NamedTuple

import pytest
import torch
import transformers
from accelerate import Accelerator

from speech_datamodule import TransformersMixin
from tests.support.corpora import module

needs_trainer = pytest.mark.skipif(
    not hasattr(transformers.Trainer, "_run_epoch"), reason="TransformersMixin needs a later transformers."
)


class Launch(NamedTuple):
    """It saves after `saves_after` batches or steps, and stops `goes_on` batches later. The last one saves nothing."""

    ranks: int
    workers: int
    saves_after: int | None
    goes_on: int = 0


@dataclasses.dataclass(frozen=True)
class Setup:
    loop: str
    rows: int
    max_rows: int
    bad_rows: frozenset
    accumulation: int
    batches_per_step: int | None
    epochs: int
    max_steps: int | None
    launches: tuple
    is_killed: bool
    has_default_settings: bool = False
    windows: str | None = None

    def accumulation_on(self, ranks):
        return self.batches_per_step // ranks if self.batches_per_step else self.accumulation


def draw_setup(loop, seed, is_killed):
    rng = random.Random(seed)
    max_rows = rng.randint(2, 4)
    rows = rng.randint(7 * max_rows, 12 * max_rows)
    batches_per_step = rng.choice([None, None, 2, 4, 6])
    keeps_ranks, ranks, launches, stops = rng.random() < 0.3, rng.randint(1, 2), [], rng.choice([1, 2, 3])
    for number in range(stops + 1):
        count = rng.randint(1, 6)
        # Two ranks cannot finish a step of which an odd number of batches is left.
        count += count % 2 if loop == "accelerate" and batches_per_step and ranks == 1 else 0
        launches.append(Launch(ranks, rng.choice([0, 0, 1, 2]), count if number < stops else None, rng.randint(0, 3)))
        ranks = ranks if keeps_ranks else rng.randint(1, 2)
    return Setup(
        loop=loop,
        rows=rows,
        max_rows=max_rows,
        bad_rows=frozenset(rng.sample(range(rows), 3) if rng.random() < 0.3 else ()),
        accumulation=rng.choice([1, 2, 3]),
        batches_per_step=batches_per_step,
        epochs=rng.randint(2, 3),
        max_steps=rng.randint(6, 14) if loop == "transformers" and rng.random() < 0.4 else None,
        launches=tuple(launches),
        is_killed=is_killed,
    )


def make_module(root, setup, workers=0):
    return module(
        root,
        val="dev",
        batching={"max_rows": setup.max_rows, "batches_per_step": setup.batches_per_step},
        loader={"num_workers": workers},
        normalize="none",
        on_error="skip" if setup.bad_rows else "raise",
        # Without it, the model's dropout depends on the rank.
        seed_model=setup.batches_per_step is not None,
    )


class Stopped(Exception):
    pass


class Log:
    """One rank's events, in a file so that they outlive a kill."""

    def __init__(self, folder, setup, launch):
        self._path = folder / f"{os.environ['RANK']}.jsonl"
        self._setup, self._launch, self._batches_since_save = setup, launch, None

    def __call__(self, *event):
        if event[0] == "batch" and self._batches_since_save is not None:
            if self._batches_since_save == self._launch.goes_on:
                self._stop()
            self._batches_since_save += 1
        with self._path.open("a") as file:
            print(json.dumps(event), file=file)
        if event[0] == "saved":
            self._batches_since_save = 0

    def _stop(self):
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        if self._setup.is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        raise Stopped


class Model(torch.nn.Module):
    """Its weight depends on every row, and on every mask of its dropout."""

    def __init__(self, log):
        super().__init__()
        self.weight, self.log = torch.nn.Parameter(torch.ones(())), log

    def forward(self, labels, skipped):
        if self.training:
            self.log("batch", labels.tolist(), sorted(map(int, skipped)))
        kept = torch.nn.functional.dropout(labels.repeat(8) / 10 + 1, 0.5, self.training)
        return {"loss": (self.weight - kept.mean()) ** 2, "logits": labels * 2}


def run_accelerate(setup, launch, data, log, source, folder):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=setup.accumulation_on(launch.ranks))
    model = Model(log)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    model, optimizer, training, validation = accelerator.prepare(
        model, optimizer, data.train_dataloader(), data.val_dataloader()
    )
    if source:
        accelerator.load_state(source)
    taken = 0
    for epoch in range(data.epoch, setup.epochs):
        training.set_epoch(epoch)
        for batch in training:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch.rows, batch.skipped)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                log("step")
            taken += 1
            if taken == launch.saves_after:
                accelerator.save_state(folder / "saved")
                log("saved", str(folder / "saved"))
        gathered = [accelerator.gather_for_metrics(batch.rows) for batch in validation]
        log("validation", sorted(torch.cat(gathered).tolist()))
    return accelerator.unwrap_model(model).weight.item()


class Trainer(TransformersMixin, transformers.Trainer):
    def model_inputs(self, batch):
        return {"labels": batch.rows, "skipped": batch.skipped}


class Saver(transformers.TrainerCallback):
    def __init__(self, launch, log):
        self._steps_left, self._log = launch.saves_after or -1, log

    def on_step_end(self, args, state, control, **_):
        self._log("step")
        self._steps_left -= 1
        control.should_save = self._steps_left == 0

    def on_save(self, args, state, control, **_):
        self._log("saved", f"{args.output_dir}/checkpoint-{state.global_step}")


def arguments(folder, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    kind = (
        transformers.Seq2SeqTrainingArguments if "predict_with_generate" in options else transformers.TrainingArguments
    )
    return kind(str(folder), use_cpu=True, **quiet | options)


def run_transformers(setup, launch, data, log, source, folder):
    def score(found):
        assert (found.predictions == 2 * found.label_ids).all()
        log("validation", found.label_ids.tolist())
        return {}

    options = arguments(
        folder,
        num_train_epochs=setup.epochs,
        max_steps=setup.max_steps or -1,
        gradient_accumulation_steps=setup.accumulation_on(launch.ranks),
        eval_strategy="epoch",
        learning_rate=0.02,
        max_grad_norm=0,
    )
    trainer = Trainer(Model(log), options, data=data, compute_metrics=score, callbacks=[Saver(launch, log)])
    trainer.train(resume_from_checkpoint=source)
    log("finished", trainer.state.global_step, trainer.state.max_steps)
    trainer.save_model(folder / "final")
    return trainer.model.weight.item()


def run_launch(root, setup, launch, source, folder):
    """On one rank. Returns the weight and the count of skipped rows, unless it was stopped."""
    torch.manual_seed(int(os.environ["RANK"]))
    data, log = make_module(root, setup, launch.workers), Log(folder, setup, launch)
    run = run_accelerate if setup.loop == "accelerate" else run_transformers
    try:
        weight = run(setup, launch, data, log, source, folder)
    except Stopped:
        return None
    if setup.loop == "accelerate" and os.environ["RANK"] == "0":
        (folder / "final").mkdir()
        torch.save(data.state_dict(), folder / "final/speech_datamodule.pt")
    return weight, data.skipped["training"]
