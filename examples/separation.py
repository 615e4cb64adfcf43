"""Separation: each row is mixed with one of another speaker, and a small network learns to take them apart.

    python examples/separation.py [FOLDER]

FOLDER has dev/ and test/, each with a folder of audio for each speaker. With none, toy voices are made.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from toy_corpus import write_toy_speakers

from speech_datamodule import Task, TaskDataModule

RATE, WINDOW = 16000, 512


@dataclass(frozen=True)
class Mix(Task):
    seconds: float = 1.0

    def load(self, row, draw):
        generator = draw.generator("mix")
        voices = torch.zeros(2, round(self.seconds * RATE))
        for voice, one in zip(voices, (row, row.partner("other")), strict=True):
            crop = one.audio(start=generator.uniform(0, max(0, one.seconds - self.seconds)), seconds=self.seconds)
            voice[: len(crop)] = crop / (crop.std() + 1e-6) * 10 ** generator.uniform(-0.1, 0.1)
        return voices

    def collate(self, items):
        voices = torch.stack(items)
        return voices.sum(dim=1), voices

    def lengths(self, split):
        return np.full(len(split), self.seconds)


class Separator(LightningModule):
    def __init__(self, bins=WINDOW // 2 + 1):
        super().__init__()
        convolution = torch.nn.Conv1d
        self.masks = torch.nn.Sequential(convolution(bins, 512, 1), torch.nn.ReLU(), convolution(512, 2 * bins, 1))

    def spectra(self, waves):
        window = torch.hann_window(WINDOW, device=self.device)
        return torch.stft(waves, WINDOW, WINDOW // 2, window=window, return_complex=True).abs()

    def loss(self, batch):
        """Either order of the two voices is right."""
        mixtures, voices = self.spectra(batch[0]), self.spectra(batch[1].flatten(0, 1)).unflatten(0, (-1, 2))
        found = self.masks(mixtures.log1p()).unflatten(1, (2, -1)).softmax(dim=1) * mixtures[:, None]
        errors = [(order - voices).square().mean(dim=(1, 2, 3)) for order in (found, found.flip(1))]
        return torch.minimum(*errors).mean()

    def training_step(self, batch, batch_index):
        return self.loss(batch)

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.loss(batch), batch_size=len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.002)


def main(root):
    torch.manual_seed(0)
    partners = {"other": {"different": "speaker"}}
    data = TaskDataModule(Mix(), root=root, train="dev", val="test", partners=partners, batching={"max_seconds": 32})
    model, trainer = Separator(), Trainer(max_epochs=15, devices=1, logger=False, enable_checkpointing=False)
    before = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data)
    print(f"The validation loss went from {before:.4f} to {trainer.callback_metrics['val_loss']:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else write_toy_speakers(Path(folder)))
