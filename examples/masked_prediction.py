"""Masked prediction as in HuBERT, on `AudioDataModule`: a small model learns the labels of frames that it cannot hear.

    python examples/masked_prediction.py [FOLDER]

FOLDER has the manifests `train` and `dev`, and train.km and dev.km with 50 labels a second, all below 500. With none,
a toy corpus is made.
"""

import sys
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from toy_corpus import write_toy_corpus

from speech_datamodule import AudioBatch, AudioDataModule, Batching, Crop, FrameLabels

FRAME, CLASSES, MASKED_FRAMES = 320, 500, 3


class MaskedPredictor(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv1d(FRAME // 2 + 1, 64, 9, padding="same"), torch.nn.GELU(), torch.nn.Conv1d(64, CLASSES, 1)
        )

    def loss(self, batch: AudioBatch):
        spectra = torch.fft.rfft(batch.inputs.unfold(1, FRAME, FRAME)).abs().log1p()
        labels = batch.frame_labels[:, : spectra.shape[1]]
        starts = (torch.rand(labels.shape, device=self.device) < 0.1).float()
        is_masked = torch.nn.functional.max_pool1d(starts, MASKED_FRAMES, 1, MASKED_FRAMES // 2).bool()
        scores = self.layers(spectra.masked_fill(is_masked[..., None], 0).mT)
        # Padding is labelled -100, which the loss ignores.
        return torch.nn.functional.cross_entropy(scores, labels.masked_fill(~is_masked, -100))

    def training_step(self, batch, batch_index):
        return self.loss(batch)

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.loss(batch), batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.003)


def main(root):
    torch.manual_seed(0)
    data = AudioDataModule(
        root=root,
        train="train",
        val="dev",
        crop=Crop(seconds=1, grid=FRAME),
        frame_labels=FrameLabels(file="{split}.km", rate=50),
        batching=Batching(max_rows=8),
        seed_model=True,
    )
    model, trainer = MaskedPredictor(), Trainer(max_epochs=8, devices=1, logger=False, enable_checkpointing=False)
    before = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data)
    print(f"The validation loss went from {before:.4f} to {trainer.callback_metrics['val_loss']:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else write_toy_corpus(Path(folder)))
