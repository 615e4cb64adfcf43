"""Diarization: a small network learns who speaks when, from 5 s windows of long recordings.

    python examples/diarization.py [FOLDER]

FOLDER has train/ and dev/ with audio, and train.rttm and dev.rttm. With none, toy meetings are made.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from toy_corpus import write_toy_meetings

from speech_datamodule import Activity, AudioDataModule, Fbank, Source, Windows

SPEAKERS = 2


class Diarizer(LightningModule):
    def __init__(self, bins):
        super().__init__()
        convolution, relu = torch.nn.Conv1d, torch.nn.ReLU
        # Ten frames of features give one of activity.
        front = convolution(bins, 128, 10, stride=10, padding=1)
        self.layers = torch.nn.Sequential(
            front, relu(), convolution(128, 128, 1), relu(), convolution(128, SPEAKERS, 1)
        )

    def pairs(self, batch):
        """Returns the scores and the truth for all frames, with each window's speakers in the order that fits best."""
        scores = self.layers(batch.inputs.mT / 10).mT
        truth = batch.activity[:, : scores.shape[1]]
        is_real = torch.arange(truth.shape[1], device=self.device) < batch.activity_lengths[:, None]
        orders = torch.stack([truth[..., order] for order in itertools.permutations(range(SPEAKERS))])
        best = (orders * scores).sum(dim=(2, 3)).argmax(dim=0)
        return scores[is_real], orders[best, range(len(batch))][is_real]

    def training_step(self, batch, batch_index):
        return torch.nn.functional.binary_cross_entropy_with_logits(*self.pairs(batch))

    def validation_step(self, batch, batch_index):
        scores, truth = self.pairs(batch)
        self.log("errors", ((scores > 0) != truth).float().mean(), batch_size=len(truth))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.003)


def main(root):
    torch.manual_seed(0)
    data = AudioDataModule(
        root=root,
        train=Source("train", segments="train.rttm"),
        val=Source("dev", segments="dev.rttm"),
        windows=Windows(seconds=5),
        activity=Activity(rate=10, max_speakers=SPEAKERS),
        features=Fbank(),
        normalize="global",
        batching={"max_seconds": 40},
    )
    model = Diarizer(data.feature_size)
    trainer = Trainer(max_epochs=5, devices=1, logger=False, enable_checkpointing=False)
    before = trainer.validate(model, data, verbose=False)[0]["errors"]
    trainer.fit(model, data)
    print(f"The share of wrong frames went from {before:.4f} to {trainer.callback_metrics['errors']:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else write_toy_meetings(Path(folder)))
