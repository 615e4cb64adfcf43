"""Codec synthesis: Mimi's tokens are extracted once, and a small model learns them from text and a voice prompt.

    python examples/codec_synthesis.py [ROOT MANIFEST CODES]

MANIFEST has text and speakers, and CODES is the folder for its tokens. With none, the demo corpus is used.
"""

import sys
import tempfile
from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule, Trainer
from transformers import MimiModel

from speech_datamodule import (
    AudioDataModule,
    PredictionWriter,
    Source,
    Task,
    TaskDataModule,
    Waveform,
    concatenate,
    demo_corpus,
)

RATE, SAMPLES_IN_A_TOKEN, CODES = 24000, 1920, 2048
QUIET = {"devices": 1, "logger": False, "enable_checkpointing": False}


class Codec(LightningModule):
    def __init__(self):
        super().__init__()
        self.codec = MimiModel.from_pretrained("kyutai/mimi")

    def predict_step(self, batch, batch_index):
        codes = self.codec.encode(batch.inputs[:, None], num_quantizers=8).audio_codes.to(torch.int16)
        lengths = -(-batch.input_lengths // SAMPLES_IN_A_TOKEN)
        return {"codes": [one[:, :length].T for one, length in zip(codes, lengths, strict=True)]}


@dataclass(frozen=True)
class Speak(Task):
    """A row is its prompt's text and codes, and then its own. Only the first codebook is modelled here."""

    def tokens(self, row):
        return len(row.tokenizer.encode(row["text"])) + len(row.array("codes"))

    def load(self, row, draw):
        def sequence(one):
            return torch.cat([torch.tensor(one.tokenizer.encode(one["text"])) + CODES, one.array("codes")[:, 0]])

        tokens = torch.cat([sequence(row.partner("prompt")), sequence(row)])
        labels = tokens.clone()
        labels[: -len(row.array("codes"))] = -100
        return tokens[:-1], labels[1:]

    def collate(self, items):
        tokens, labels = zip(*items, strict=True)
        return *concatenate(tokens), concatenate(labels)[0]


class LanguageModel(LightningModule):
    def __init__(self, vocab_size, width=128):
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(CODES + vocab_size, width), torch.nn.Embedding(4096, width)
        self.layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, norm_first=True)
        self.output = torch.nn.Linear(width, CODES)

    def loss(self, batch):
        tokens, offsets, labels = batch
        places = torch.arange(len(tokens), device=self.device)
        starts = offsets[:-1].repeat_interleave(offsets.diff())
        is_hidden = (places[None] > places[:, None]) | (places[None] < starts[:, None])
        hidden = self.layer(self.tokens(tokens) + self.places(places - starts), is_hidden)
        return torch.nn.functional.cross_entropy(self.output(hidden), labels)

    def training_step(self, batch, batch_index):
        return self.loss(batch)

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.loss(batch), batch_size=len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def main(root, manifest, codes):
    torch.manual_seed(0)
    audio = AudioDataModule(
        root=root, predict=manifest, features=Waveform(sample_rate=RATE), batching={"max_seconds": 30}
    )
    Trainer(callbacks=[PredictionWriter(codes)], **QUIET).predict(Codec(), audio, return_predictions=False)

    data = TaskDataModule(
        Speak(),
        root=root,
        train=Source(manifest, join=codes, part=(0, 0.85)),
        val=Source(manifest, join=codes, part=(0.85, 1), name="held_out"),
        tokenizer={"model_type": "char"},
        partners={"prompt": {"same": "speaker", "max_seconds": 10}},
        batching={"packed": True, "max_tokens": 600},
    )
    model, trainer = LanguageModel(data.vocab_size), Trainer(max_steps=100, **QUIET)
    before = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data)
    after = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    print(f"The validation loss went from {before:.4f} to {after:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(*sys.argv[1:] or [demo_corpus(), "train_en", folder])
