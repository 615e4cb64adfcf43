"""Self-training: Whisper labels audio that has no text, and a small CTC model learns from the lines that it is sure of.

    python examples/self_training.py [FOLDER LABELS]

FOLDER has English audio at any depth, and LABELS is the folder for Whisper's lines. With none, the demo corpus's
English audio is used without its text.
"""

import sys
import tempfile

import torch
from lightning.pytorch import LightningModule, Trainer
from transformers import WhisperForConditionalGeneration, WhisperTokenizer

from speech_datamodule import PredictionWriter, Source, SpeechToTextDataModule, demo_corpus, read_manifest

TEACHER = "openai/whisper-tiny"
QUIET = {"devices": 1, "logger": False, "enable_checkpointing": False}


class Teacher(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = WhisperForConditionalGeneration.from_pretrained(TEACHER)
        self.tokenizer = WhisperTokenizer.from_pretrained(TEACHER)

    def predict_step(self, batch, batch_index):
        """A line's score is the geometric mean of its tokens' probabilities."""
        options = {"language": "en", "max_new_tokens": 100, "return_dict_in_generate": True, "output_scores": True}
        found = self.model.generate(batch.inputs.mT, **options)
        tokens = found.sequences[:, -len(found.scores) :]
        chosen = torch.stack(found.scores, dim=1).log_softmax(dim=2).gather(2, tokens[..., None])[..., 0]
        scores = chosen.masked_fill(tokens == self.tokenizer.eos_token_id, torch.nan).nanmean(dim=1).exp()
        texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return {"text": [text.strip().lower() for text in texts], "score": scores}


class Student(LightningModule):
    def __init__(self, data):
        super().__init__()
        self.front = torch.nn.Conv1d(data.feature_size, 128, 7, stride=3, padding=3)
        self.middle = torch.nn.GRU(128, 64, batch_first=True, bidirectional=True)
        self.output = torch.nn.Linear(128, data.vocab_size)
        self.blank = data.tokenizer.blank_id

    def loss(self, batch):
        scores = self.output(self.middle(self.front(batch.inputs.mT).relu().mT)[0]).log_softmax(dim=2)
        lengths = (batch.input_lengths + 2) // 3, batch.target_lengths
        return torch.nn.functional.ctc_loss(
            scores.transpose(0, 1), batch.targets, *lengths, self.blank, zero_infinity=True
        )

    def training_step(self, batch, batch_index):
        return self.loss(batch)

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.loss(batch), batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main(audio, labels):
    torch.manual_seed(0)
    whisper = {"tokenizer": {"pretrained": TEACHER}, "features": "whisper", "normalize": None}
    unlabelled = SpeechToTextDataModule(predict=audio, batching={"pad_to_seconds": 30}, **whisper)
    Trainer(callbacks=[PredictionWriter(labels)], **QUIET).predict(Teacher(), unlabelled, return_predictions=False)

    is_sure = "score > 0.4 and 0 < len(text) / seconds < 25"
    data = SpeechToTextDataModule(
        train=Source(labels, where=is_sure, part=(0, 0.85), by="audio"),
        val=Source(labels, where=is_sure, part=(0.85, 1), by="audio", name="held_out"),
        tokenizer={"model_type": "char"},
        targets="ctc",
        batching={"max_seconds": 30},
    )
    print(
        f"Whisper is sure of {len(read_manifest(Source(labels, where=is_sure)))} of {len(read_manifest(labels))} lines."
    )
    model, trainer = Student(data), Trainer(max_steps=150, **QUIET)
    before = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data)
    after = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    print(f"The validation loss went from {before:.4f} to {after:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(*sys.argv[1:] or [read_manifest("train_en", root=demo_corpus()).select(["id", "audio"]), folder])
