"""Kills a two-process job with SIGKILL at seeded moments, resumes it each time, and compares the final weights.

python scripts/kill_and_resume.py [--kills 20] [--seed 0]
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import logging
import multiprocessing
import random
import signal
import socket
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch._dynamo  # Imported once here, and not again by every rank's optimizer.
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from speech_datamodule import compose_datamodule

RANKS = 2
TIMEOUT_SECONDS = 600
MOST_BATCHES_BETWEEN_KILLS = 9
OVERRIDES = ["data=demo", "data/augment=specaugment", "data.batching.max_seconds=12", "data.loader.num_workers=1"]
OVERRIDES += ["data.seed_model=false"]


class Model(LightningModule):
    """Every input value, every target and every dropout mask reaches the weights."""

    def __init__(self, batches_seen):
        super().__init__()
        self.weight, self.batches_seen = torch.nn.Parameter(torch.linspace(-1, 1, 80)), batches_seen

    def training_step(self, batch, batch_index):
        if self.global_rank == 0:
            self.batches_seen.value += 1
        inputs = torch.nn.functional.dropout(batch.inputs, 0.1)
        return ((inputs @ self.weight).tanh().mean(dim=1) - batch.targets.float().mean(dim=1).sin()).square().mean()

    def validation_step(self, batch, batch_index):
        self.log("loss", (batch.inputs @ self.weight).mean(), batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def run_rank(rank, port, folder, epochs, batches_seen):
    os.setpgid(0, 0)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    model = Model(batches_seen)
    trainer = Trainer(
        accelerator="cpu",
        devices=RANKS,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        callbacks=ModelCheckpoint(folder, save_last=True, every_n_train_steps=1, enable_version_counter=False),
        logger=False,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = compose_datamodule(*OVERRIDES, f"data.cache_dir={folder / 'cache'}")
    trainer.fit(model, datamodule=data, ckpt_path="last", weights_only=True)
    torch.save((model.weight.detach(), trainer.global_step), folder / f"final{rank}.pt")


def run_job(folder, epochs, kill_after=None):
    """`kill_after` is a number of batches, and then a further wait in seconds."""
    context = multiprocessing.get_context("fork")
    batches_seen = context.RawValue("i", 0)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    ranks = [context.Process(target=run_rank, args=(n, port, folder, epochs, batches_seen)) for n in range(RANKS)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while any(process.is_alive() for process in ranks) and time.monotonic() < deadline:
        if kill_after and batches_seen.value >= kill_after[0]:
            time.sleep(kill_after[1])
            break
        time.sleep(0.002)
    for process in ranks:
        if process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)
    for process in ranks:
        process.join()
    expected = -signal.SIGKILL if kill_after else 0
    if ranks[0].exitcode != expected:
        sys.exit(f"The job ended with {ranks[0].exitcode}, not {expected}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    moments, epochs = random.Random(arguments.seed), 1 + arguments.kills // 4
    with tempfile.TemporaryDirectory() as temporary:
        unbroken, broken = Path(temporary, "unbroken"), Path(temporary, "broken")
        run_job(unbroken, epochs)
        for kill in range(arguments.kills):
            run_job(broken, epochs, (moments.randint(1, MOST_BATCHES_BETWEEN_KILLS), moments.uniform(0, 0.05)))
            saved = torch.load(broken / "last.ckpt")["global_step"] if (broken / "last.ckpt").exists() else 0
            print(f"kill {kill + 1}: the last checkpoint is of step {saved}", flush=True)
        run_job(broken, epochs)
        (expected, steps), (weights, _) = (torch.load(folder / "final0.pt") for folder in (unbroken, broken))
    if not torch.equal(weights, expected):
        sys.exit(f"The weights differ by up to {(weights - expected).abs().max():g}.")
    print(f"After {arguments.kills} kills in {steps} steps, the weights equal those of the unbroken run.")


if __name__ == "__main__":
    main()
