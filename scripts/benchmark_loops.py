"""The loader's speed in each training loop, by the wall clock, against its speed under Lightning.

python scripts/benchmark_loops.py [--rounds 9] [--workers 0 1]

The model has one weight, so a step costs only what the loop itself spends on it.
"""

from timing import REFERENCE_DATA, times_as_long, use_one_thread

use_one_thread()

import argparse
import gc
import itertools
import logging
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import lightning
import torch
import transformers
from accelerate import Accelerator
from long_clips import make_long_clips

from speech_datamodule import SpeechToTextDataModule, TransformersMixin

CLIPS, COPIES = 200, 10


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.moments = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, input_features, attention_mask=None, labels=None, decoder_input_ids=None):
        self.moments.append(time.perf_counter())
        return {"loss": self.weight * input_features[0, 0, 0]}

    def training_step(self, batch):
        return self(batch.inputs)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Trainer(TransformersMixin, transformers.Trainer):
    pass


def take_steps(model, optimizer, loader, backward):
    for batch in loader:
        backward(model(batch.inputs)["loss"])
        optimizer.step()
        optimizer.zero_grad()


def under_lightning(model, data, folder):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(model, datamodule=data)


def in_a_plain_loop(model, data, folder):
    take_steps(model, model.configure_optimizers(), data.train_dataloader(), torch.Tensor.backward)


def under_fabric(model, data, folder):
    fabric = lightning.Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(model, model.configure_optimizers())
    take_steps(model, optimizer, fabric.setup_dataloaders(data.train_dataloader()), fabric.backward)


def under_accelerate(model, data, folder):
    accelerator = Accelerator(cpu=True)
    take_steps(*accelerator.prepare(model, model.configure_optimizers(), data.train_dataloader()), accelerator.backward)


def under_transformers(model, data, folder):
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
    args = transformers.TrainingArguments(
        folder, use_cpu=True, num_train_epochs=1, optim="sgd", max_grad_norm=0, **quiet
    )
    trainer = Trainer(model, args, data=data)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


LOOPS = {
    "Lightning": under_lightning,
    "plain loop": in_a_plain_loop,
    "Fabric": under_fabric,
    "Accelerate": under_accelerate,
    "transformers": under_transformers,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        _, audio_seconds = make_long_clips(REFERENCE_DATA / "prompts/train_en.tsv", folder, CLIPS)
        shared = {
            "root": folder,
            "augment": "specaugment",
            "tokenizer": {"vocab_size": 300},
            "cache_dir": folder / "cache",
        }
        for kind, workers in itertools.product(("flac", "zip"), options.workers):
            seconds = {name: [] for name in LOOPS}
            for number in range(options.rounds):
                for name in random.Random(number).sample(list(LOOPS), len(LOOPS)):
                    # Otherwise a forked worker would collect the loader of an earlier run.
                    gc.collect()
                    model = Model()
                    data = SpeechToTextDataModule(train=[kind] * COPIES, loader={"num_workers": workers}, **shared)
                    LOOPS[name](model, data, temporary)
                    # From the first batch to the last, which leaves out each loop's start.
                    seconds[name].append(model.moments[-1] - model.moments[0])
            print(f"\n{kind}, {workers} worker(s)")
            for name, times in seconds.items():
                speed, ratio = (
                    audio_seconds * COPIES / statistics.median(times),
                    times_as_long(seconds, "Lightning", name),
                )
                print(f"  {name:<14}{speed:>10,.0f} s of audio a second   {ratio:.2f} times as fast as under Lightning")


if __name__ == "__main__":
    main()
