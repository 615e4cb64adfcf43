"""A model whose outputs can be worked out from the audio alone, and which can be made to stop."""

import os
import signal
from pathlib import Path

import soundfile
import torch
from lightning.pytorch import LightningModule

from speech_datamodule import AudioDataModule, PredictionWriter
from tests.support.jobs import trainer


class Extractor(LightningModule):
    """It logs each batch's ids in `log`. `stop` is the rank, its batch, and a signal or None for an exception."""

    def __init__(self, log=None, stop=None, scale=1.0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(scale))
        self.log_file = log
        self.stop = stop

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        if self.stop and self.stop[:2] == (self.global_rank, batch_idx):
            if self.stop[2] is None:
                raise KeyError("the model failed")
            os.kill(os.getpid(), self.stop[2])
        waves = [wave[:length] for wave, length in zip(batch.inputs, batch.input_lengths, strict=True)]
        outputs = {
            "codes": [(wave[::500] * 32768 * self.weight).to(torch.int16).repeat(2, 1).T for wave in waves],
            "samples": batch.input_lengths,
            # It shows any change in what shares a batch.
            "padded": [batch.inputs.shape[1] * len(batch)] * len(batch),
        }
        if self.log_file:
            with open(self.log_file, "a") as file:
                file.write("".join(f"{name}\n" for name in batch.ids))
        return outputs


def codes_of(path):
    return [[sample] * 2 for sample in soundfile.read(path, dtype="int16")[0][::500].tolist()]


def audio_to_predict(root, predict="train", **options):
    defaults = {"batching": {"max_rows": 3}, "loader": {"num_workers": 0}, "features": "waveform", "normalize": None}
    return AudioDataModule(root=root, predict=predict, **defaults | options)


def extract(root, output, model=None, predict="train", limit=None, **options):
    runner = trainer(callbacks=[PredictionWriter(output)], limit_predict_batches=limit)
    runner.predict(model or Extractor(), audio_to_predict(root, predict, **options), return_predictions=False)
    return output


def logged(path):
    return Path(path).read_text().split() if Path(path).exists() else []


def extract_until_killed(root, output, log, stop):
    """A piece is written at every other batch, in place of every 40 s."""
    from speech_datamodule.loader.predictions import rank_writer

    if stop and stop[2] == signal.SIGKILL:
        rank_writer._PIECE_ROWS = 4
    extract(root, output, Extractor(log, stop))
