"""What the fine-tuning examples share: their command line, and scoring before and after training."""

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer
from torchmetrics.text import WordErrorRate

from speech_datamodule import compose_datamodule, demo_corpus

AS_IN_THE_DEMO = ["data.batching.max_seconds=25", "data.mixing.alpha=0.5"]
ENGLISH_DEMO = ["data.train=train_en", "data.val={path: dev, where: \"src_lang == 'en'\"}"]


def command_line(description, model):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("overrides", nargs="*", help="such as data.root=corpus data.train=train data.val=dev")
    parser.add_argument("--model", default=model, help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    return parser.parse_intermixed_args()


def make_data(given, settings, demo=ENGLISH_DEMO):
    """With no data.train on the command line, it uses the demo corpus."""
    has_corpus = any(override.startswith("data.train=") for override in given.overrides)
    corpus = [] if has_corpus else [f"data.root={demo_corpus()}", *AS_IN_THE_DEMO, *demo]
    return compose_datamodule(*corpus, f"data.tokenizer.pretrained={given.model}", *settings, *given.overrides)


class FineTuned(LightningModule):
    learning_rate = 2e-5

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], self.learning_rate)


class Recogniser(FineTuned):
    """A subclass has `training_step` and `transcribe`."""

    def __init__(self, model, tokenizer):
        super().__init__()
        self.model, self.tokenizer, self.errors = model, tokenizer, WordErrorRate()

    def validation_step(self, batch, batch_index):
        self.errors.update(list(map(plain, self.transcribe(batch))), list(map(plain, batch.texts)))
        self.log("word error rate", self.errors, batch_size=len(batch))


def plain(text):
    """Case and punctuation are not scored."""
    return "".join(letter if letter.isalnum() or letter == "'" else " " for letter in text.lower())


def is_answer(batch):
    """Which targets are neither prompt nor padding. The padding id may be the end token's, so lengths decide."""
    places = torch.arange(batch.targets.shape[1], device=batch.targets.device)
    return (places >= batch.prompt_lengths[:, None]) & (places < batch.target_lengths[:, None])


def finetune(model, data, steps):
    torch.manual_seed(0)
    quiet = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    trainer = Trainer(max_steps=steps, devices=1, gradient_clip_val=1.0, check_val_every_n_epoch=steps + 1, **quiet)
    ((name, before),) = trainer.validate(model, data, verbose=False)[0].items()
    trainer.fit(model.train(), data)
    after = trainer.validate(model, data, verbose=False)[0][name]
    print(f"The {name} went from {before:.4f} to {after:.4f} in {steps} steps.")
