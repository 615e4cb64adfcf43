"""Speech enhancement on a task of your own: a small filter learns to turn noisy audio into clean audio.

    python examples/enhancement.py [FOLDER]

FOLDER has train.jsonl and dev.jsonl with the columns `audio` and `clean`. With none, a toy corpus is made.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from toy_corpus import write_toy_corpus

from speech_datamodule import Batching, Draw, Row, Split, Task, TaskDataModule, pad


@dataclass(frozen=True, kw_only=True)
class Enhance(Task):
    seconds: float = 1.0

    def load(self, row: Row, draw: Draw):
        if not draw.is_training:
            return row.audio(), row.audio("clean")
        start = draw.generator("crop").uniform(0, max(0, row.seconds - self.seconds))
        return row.audio(start=start, seconds=self.seconds), row.audio("clean", start=start, seconds=self.seconds)

    def collate(self, items):
        noisy, clean = zip(*items, strict=True)
        (noisy, lengths), (clean, _) = pad(noisy), pad(clean)
        return {"noisy": noisy, "clean": clean, "lengths": lengths}

    def lengths(self, split: Split):
        return np.minimum(split.seconds, self.seconds) if split.is_training else split.seconds


class Denoiser(LightningModule):
    def __init__(self):
        super().__init__()
        self.filter = torch.nn.Conv1d(1, 1, 33, padding="same")

    def loss(self, batch):
        errors = self.filter(batch["noisy"][:, None])[:, 0] - batch["clean"]
        is_audio = torch.arange(errors.shape[1], device=self.device) < batch["lengths"][:, None]
        return errors[is_audio].square().mean()

    def training_step(self, batch, batch_index):
        return self.loss(batch)

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.loss(batch), batch_size=len(batch["lengths"]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(root):
    torch.manual_seed(0)
    data = TaskDataModule(Enhance(), root=root, train="train", val="dev", batching=Batching(max_rows=8))
    model, trainer = Denoiser(), Trainer(max_epochs=8, devices=1, logger=False, enable_checkpointing=False)
    before = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data)
    print(f"The validation loss went from {before:.4f} to {trainer.callback_metrics['val_loss']:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else write_toy_corpus(Path(folder)))
