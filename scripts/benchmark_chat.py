"""From conversations and their WAV files to Qwen2-Audio's inputs on one thread, against a loop over its processor.

python scripts/benchmark_chat.py [--manifest speech.tsv] [--clips 60] [--rounds 5]

The processor is transformers' own, with its default template, around SmolLM2's tokenizer. It makes no labels.
"""

from timing import REFERENCE_DATA, drain, race, report, use_one_thread

use_one_thread()

import argparse
import json
import logging
import os
import tempfile
from pathlib import Path

import soundfile
import torch
from long_clips import make_long_clips
from transformers import AutoTokenizer, Qwen2AudioProcessor, WhisperFeatureExtractor

from speech_datamodule import ChatDataModule, WhisperLogMel

os.environ["TOKENIZERS_PARALLELISM"] = "false"


def write_conversations(folder, rows):
    """Each has one clip and two answers."""
    conversations = []
    for _, audio, _, text in rows:
        clip = {"type": "audio", "audio": str(folder / audio)}
        contents = [[clip, {"type": "text", "text": "Write this down."}], text, "Say it again.", text]
        roles = ["user", "assistant"] * 2
        conversations.append([{"role": role, "content": one} for role, one in zip(roles, contents, strict=True)])
    (folder / "chat.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in conversations))
    return conversations


def their_batch(processor, conversations):
    texts = [processor.apply_chat_template(one, tokenize=False) for one in conversations]
    audio = [soundfile.read(one[0]["content"][0]["audio"], dtype="float32")[0] for one in conversations]
    return processor(text=texts, audio=audio, sampling_rate=16000, padding=True, return_tensors="pt")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, default=REFERENCE_DATA / "prompts" / "train_en.tsv")
    parser.add_argument("--clips", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", padding_side="right")
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    processor = Qwen2AudioProcessor(WhisperFeatureExtractor(feature_size=128), tokenizer)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processor.save_pretrained(folder / "model")
        rows, _ = make_long_clips(given.manifest, folder, given.clips)
        conversations = write_conversations(folder, rows["wav"])
        data = ChatDataModule(
            root=folder,
            train="chat.jsonl",
            tokenizer={"pretrained": folder / "model"},
            audio_tokens={"token": "<|AUDIO|>", "count": "qwen2_audio"},
            features=WhisperLogMel(num_mel_bins=128),
            batching={"pad_to_seconds": 30},
            loader={"num_workers": 0},
            cache_dir=folder / "cache",
        )
        batches = [[conversations[row] for row in rows] for rows in data.plan()]
        assert torch.equal(data.batch_at().input_ids, their_batch(processor, batches[0])["input_ids"])
        loader = data.train_dataloader()
        contenders = {
            "ours": lambda: drain(loader),
            "the processor": lambda: drain(their_batch(processor, batch) for batch in batches),
        }
        report("Conversations of one clip", race(contenders, given.rounds), len(conversations), "a CPU second")


if __name__ == "__main__":
    main()
