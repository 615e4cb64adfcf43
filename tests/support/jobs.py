"""Real Trainers in real processes."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer

TIMEOUT_SECONDS = 150
CHECKOUT = Path(__file__).resolve().parents[2]

# Ranks fork from a clean server that has done the slow imports once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "tests.support.corpora",
        "tests.support.resuming",
        "tests.support.setups",
        "tests.support.changes",
        "tests.support.loop_setups",
        "torch._dynamo",
        "tests.support.frozen",
    ]
)


class Recorder(LightningModule):
    """Keeps every batch that it is given, as (epoch, batch) for training and (loader, batch) otherwise."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen, self.validations = defaultdict(list), 0

    def training_step(self, batch, batch_index):
        self.seen["train"].append((self.current_epoch, batch))
        return (self.weight - batch.rows.float().mean()) ** 2

    def validation_step(self, batch, batch_index, dataloader_idx=0):
        self.seen["val"].append((dataloader_idx, batch))
        self.log("rows", float(len(batch)), batch_size=1, reduce_fx="sum", sync_dist=True)

    def on_validation_end(self):
        self.validations += 1

    def test_step(self, batch, batch_index, dataloader_idx=0):
        self.seen["test"].append((dataloader_idx, batch))

    def predict_step(self, batch, batch_index, dataloader_idx=0):
        self.seen["predict"].append((dataloader_idx, batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    def batches(self, kind="train", of=None):
        return [batch for key, batch in self.seen[kind] if of in (None, key)]

    def __getstate__(self):
        return {**super().__getstate__(), "_trainer": None}


def trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Trainer(**{**quiet, "accelerator": "cpu", "devices": devices, "num_sanity_val_steps": 0, **options})


def fit(datamodule, ckpt_path=None, **options):
    model = Recorder()
    trainer(**options).fit(model, datamodule=datamodule, ckpt_path=ckpt_path, weights_only=True)
    return model


def ids_of(batches):
    return [name for batch in batches for name in batch.ids]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _as_rank(function, arguments, environment, answer):
    # The server keeps the variables of whichever test started it.
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    try:
        result = function(*arguments)
    except BaseException as error:
        traceback.print_exc()
        result = error
    answer.write_bytes(pickle.dumps(result))
    if torch.distributed.is_initialized() and not isinstance(result, BaseException):
        # The first rank holds the store that the others may still be using.
        torch.distributed.barrier()


def run_ranks(world_size, function, *arguments, may_fail=False):
    """Calls the function in one process for each rank, as torchrun would. Returns what each returned or raised."""
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size))
    with tempfile.TemporaryDirectory() as folder:
        answers, processes = [Path(folder, str(rank)) for rank in range(world_size)], []
        for rank, answer in enumerate(answers):
            environment = shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            processes.append(_CONTEXT.Process(target=_as_rank, args=(function, arguments, environment, answer)))
            processes[-1].start()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, f"{len(hung)} of {world_size} ranks hung"
        results = [pickle.loads(answer.read_bytes()) if answer.exists() else None for answer in answers]
    for result in results:
        if isinstance(result, BaseException) and not may_fail:
            raise result
    return results


def run_python(*arguments, timeout=TIMEOUT_SECONDS, **options):
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment, **options)


def command(*arguments):
    return run_python("-m", "speech_datamodule", *arguments)
