"""Small chat models' tokenizers and conversations, made on the spot."""

import json

import soundfile
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from speech_datamodule import ChatDataModule
from tests.support.corpora import WORDS, noise

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
AUDIO = "<|AUDIO|>"


def chat_tokenizer(template=CHATML):
    """Its merges join a space to the next word, and two line breaks."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.post_processor = processors.ByteLevel(trim_offsets=True)
    trainer = trainers.BpeTrainer(vocab_size=340, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    inner.train_from_iterator([*WORDS, *(f" {word}" for word in WORDS), "\n\n", "\n\n"], trainer)
    inner.add_special_tokens(SPECIAL)
    inner.add_tokens(["<think>", "</think>", "<end>"])
    ends = {"bos_token": SPECIAL[0], "pad_token": SPECIAL[0], "eos_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **ends)


def said(*contents):
    """The user and the assistant, by turns."""
    return [{"role": ("user", "assistant")[place % 2], "content": content} for place, content in enumerate(contents)]


def clip(name, **span):
    return {"type": "audio", "audio": name, **span}


def text(words):
    return {"type": "text", "text": words}


def write_clip(root, name, samples):
    root.mkdir(exist_ok=True)
    soundfile.write(root / name, noise(samples, samples), 16000)
    return name


def write_rows(root, rows, name="train"):
    root.mkdir(exist_ok=True)
    lines = [json.dumps({"id": str(number), **row}) for number, row in enumerate(rows)]
    (root / f"{name}.jsonl").write_text("\n".join(lines) + "\n")


def chat_module(root, model, **options):
    defaults = {
        "train": "train.jsonl",
        "tokenizer": {"pretrained": str(model)},
        "audio_tokens": {"token": AUDIO, "per_second": 12.5},
        "loader": {"num_workers": 0},
    }
    return ChatDataModule(root=root, **defaults | options)


def tokens_by_id(batches):
    """Each row's input_ids and labels, without padding."""
    found = {}
    for batch in batches:
        if batch.offsets is None:
            is_token = batch.attention_mask.bool()
            fields = [batch.input_ids[is_token], batch.labels[is_token]]
        else:
            fields = [batch.input_ids[0, : batch.offsets[-1]], batch.labels[0, : batch.offsets[-1]]]
        ids, labels = ([row.tolist() for row in field.split(batch.lengths.tolist())] for field in fields)
        found |= dict(zip(batch.ids, zip(ids, labels, strict=True), strict=True))
    return found
