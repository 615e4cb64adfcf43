"""Trains a speaker model on a folder tree with a folder of noise, and scores a trials list. There is no manifest.

    python examples/speaker_verification.py [FOLDER]

FOLDER is laid out like VoxCeleb: dev/ and test/ hold SPEAKER/VIDEO/CLIP.wav, noise/ holds any audio, and each line of
trials.txt is `1 PATH PATH` for one speaker or `0 PATH PATH` for two, with paths below test/. With none, a toy corpus is
made.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from toy_corpus import write_toy_speakers

from speech_datamodule import AudioBatch, AudioDataModule, Batching, Crop, Fbank, Noise, Normalize, PredictionWriter


class SpeakerModel(LightningModule):
    def __init__(self, feature_size, speakers):
        super().__init__()
        self.frames = torch.nn.Sequential(torch.nn.Conv1d(feature_size, 128, 3, padding="same"), torch.nn.ReLU())
        self.embedding, self.centres = torch.nn.Linear(128, 16), torch.nn.Parameter(torch.randn(speakers, 16))

    def forward(self, batch: AudioBatch):
        is_real = torch.arange(batch.inputs.shape[1], device=self.device) < batch.input_lengths[:, None]
        means = (self.frames(batch.inputs.mT) * is_real[:, None]).sum(2) / batch.input_lengths[:, None]
        return torch.nn.functional.normalize(self.embedding(means))

    def training_step(self, batch, batch_index):
        cosines = self(batch) @ torch.nn.functional.normalize(self.centres).T
        return torch.nn.functional.cross_entropy(10 * cosines, batch.labels)

    def predict_step(self, batch, batch_index):
        return {"embedding": self(batch)}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def equal_error_rate(scores, is_same):
    """The rate at the threshold where false rejections and false acceptances are closest."""
    is_same = is_same[np.argsort(scores)]
    rejected, accepted = is_same.cumsum() / is_same.sum(), 1 - (~is_same).cumsum() / (~is_same).sum()
    closest = np.abs(rejected - accepted).argmin()
    return (rejected[closest] + accepted[closest]) / 2


def score(trials: Path, embeddings: Path):
    # In a folder of audio, a row's id is its path below that folder, just as the trials name it.
    vectors = {row["id"]: np.array(row["embedding"]) for row in map(json.loads, embeddings.read_text().splitlines())}
    lines = [line.split() for line in trials.read_text().splitlines()]
    scores = np.array([vectors[one] @ vectors[other] for _, one, other in lines])
    return equal_error_rate(scores, np.array([answer == "1" for answer, _, _ in lines]))


def main(root: Path, embeddings: Path):
    torch.manual_seed(0)
    data = AudioDataModule(
        root=root,
        train="dev",  # the outermost folder is the speaker
        predict="test",
        features=Fbank(num_mel_bins=40),
        normalize=Normalize(mode="global"),
        augment=[Noise(manifest="noise", min_snr=5, max_snr=20, probability=0.6)],
        crop=Crop(seconds=1, short="repeat"),
        batching=Batching(max_rows=32),
        seed_model=True,
    )
    model, writer = SpeakerModel(data.feature_size, data.num_classes), PredictionWriter(embeddings)
    trainer = Trainer(max_epochs=10, devices=1, logger=False, enable_checkpointing=False, callbacks=[writer])
    trainer.predict(model, data, return_predictions=False)
    before = score(root / "trials.txt", embeddings)
    trainer.fit(model, data)
    trainer.predict(model, data, return_predictions=False)
    print(f"The equal error rate went from {before:.4f} to {score(root / 'trials.txt', embeddings):.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]) if sys.argv[1:] else write_toy_speakers(Path(folder)), Path(folder, "embeddings.jsonl"))
