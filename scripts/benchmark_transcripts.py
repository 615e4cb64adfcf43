"""Where the cuts fall in joined real speech, and whisper-tiny's word error rate on whole transcripts of it.

python scripts/benchmark_transcripts.py cuts [--search 5]
python scripts/benchmark_transcripts.py whisper [--minutes 10] [--timestamps]
"""

import argparse
import csv
import functools
import itertools
import json
import logging
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr
from lightning import LightningModule, Trainer
from timing import REFERENCE_DATA
from torchaudio.functional import edit_distance

from speech_datamodule import AudioDataModule, PredictionWriter

RATE = 16000
# A cut this near an utterance's edge takes nothing that can be heard.
EDGE_SECONDS = 0.02


def prompts(languages):
    """Returns each utterance's file and text. Those with brackets are tones and other sounds."""
    rows = []
    for language in languages:
        with open(REFERENCE_DATA / f"prompts/train_{language}.tsv", encoding="utf-8") as file:
            rows += csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    spoken = [row for row in rows if not re.search(r"[\[(<]", row["tgt_text"])]
    return [(REFERENCE_DATA / "prompts" / row["audio"], row["tgt_text"]) for row in spoken]


@functools.cache
def trimmed(path):
    """Without the silence at its ends, which is whatever is 40 dB under its peak."""
    samples, rate = soundfile.read(path, dtype="float32")
    samples = soxr.resample(samples, rate, RATE)
    loud = np.flatnonzero(abs(samples) > abs(samples).max() / 100)
    return samples[loud[0] : loud[-1] + 1]


def join(utterances, seconds, pauses, random):
    """Returns the samples, each utterance's start and end in seconds, and the text."""
    parts, spans, texts = [], [], []
    size = 0
    while size < seconds * RATE:
        path, text = utterances[random.integers(len(utterances))]
        speech = trimmed(path)
        parts += [speech, np.zeros(round(random.uniform(*pauses) * RATE), np.float32)]
        spans.append((size / RATE, (size + len(speech)) / RATE))
        texts.append(text)
        size += len(speech) + len(parts[-1])
    return np.concatenate(parts), np.array(spans), " ".join(texts)


def with_noise(samples, kind, decibels, random):
    noise = random.standard_normal(len(samples))
    if kind == "pink":
        spectrum = np.fft.rfft(noise, 1 << len(samples).bit_length())
        noise = np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + len(spectrum) / 400))[: len(samples)]
    if kind == "hum":
        noise = 0.1 * noise + np.sin(2 * np.pi * 50 * np.arange(len(samples)) / RATE) + 1
    scale = samples[samples != 0].std() / noise.std() / 10 ** (decibels / 20)
    return (samples + scale * noise) / 2


def data_for(path, **windows):
    options = {"features": "waveform", "normalize": None, "batching": {"max_rows": 8}, "loader": {"num_workers": 0}}
    return AudioDataModule(predict=path, windows={"seconds": 30, **windows}, cache_dir=path.parent / "cache", **options)


def cuts_of(path, search):
    """Returns the cuts, and the seconds that it took to find them."""
    began = time.perf_counter()
    loader = data_for(path, search_seconds=search).predict_dataloader()
    taken = time.perf_counter() - began
    return np.sort([start for batch in loader for start in batch.start_seconds]), taken


def count_inside(starts, clean, spans, search):
    """Of the cuts with a pause within reach, gives the shares inside an utterance and in its sound, and their number.

    An utterance has pauses of its own. Its sound is any 50 ms that is within 20 dB of its mean level.
    """
    inside = in_sound = reachable = 0
    for start, cut in itertools.pairwise(starts):
        shared = np.minimum(spans[1:, 0], start + 30) - np.maximum(spans[:-1, 1], start + 30 - search)
        if shared.max() <= 0:
            continue
        reachable += 1
        for first, last in spans[(spans[:, 0] + EDGE_SECONDS < cut) & (cut < spans[:, 1] - EDGE_SECONDS)]:
            inside += 1
            around = clean[round((cut - 0.025) * RATE) : round((cut + 0.025) * RATE)]
            in_sound += around.std() > clean[round(first * RATE) : round(last * RATE)].std() / 10
    return f"{inside / reachable:9.1%}{in_sound / reachable:7.1%} of {reachable:<4}"


def measure_cuts(folder, search, minutes):
    digits = [(path, "") for path in sorted((REFERENCE_DATA / "digits/audio").iterdir())]
    corpora = {"prompts": prompts(["en", "fr", "es", "it", "ru"]), "digits": digits}
    print("The shares of cuts inside an utterance, and in its sound")
    print(f"{'speech':<9}{'pauses, s':<12}{'noise':<17}{'fixed cuts':<24}{'quiet cuts':<23}start-up, s")
    for name, utterances in corpora.items():
        for pauses in [(0.3, 1.5), (0.1, 0.4)]:
            random = np.random.default_rng(0)
            clean, spans, _ = join(utterances, minutes * 60, pauses, random)
            for kind, decibels in [("none", 0), ("white", 20), ("pink", 5), ("hum", 0)]:
                path = folder / "joined.wav"
                soundfile.write(path, clean if kind == "none" else with_noise(clean, kind, decibels, random), RATE)
                cells = ""
                times = []
                for seconds in (0, search):
                    starts, taken = cuts_of(path, seconds)
                    cells += count_inside(starts, clean, spans, search)
                    times.append(f"{taken:.2f}")
                noise = kind if kind == "none" else f"{kind} {decibels} dB"
                print(
                    f"{name:<9}{f'{pauses[0]} to {pauses[1]}':<12}{noise:<13}{cells}   {', '.join(times)}", flush=True
                )


class Whisper(LightningModule):
    def __init__(self, has_timestamps):
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        super().__init__()
        self.model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        self.processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
        self.has_timestamps = has_timestamps

    def predict_step(self, batch, batch_idx):
        waves = [wave[:length].numpy() for wave, length in zip(batch.inputs, batch.input_lengths, strict=True)]
        inputs = self.processor(waves, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
        tokens = self.model.generate(**inputs, language="en", return_timestamps=self.has_timestamps, max_new_tokens=200)
        return self.processor.batch_decode(tokens, decode_with_timestamps=self.has_timestamps)


def measure_whisper(folder, search, minutes, has_timestamps):
    model = Whisper(has_timestamps)

    def words_of(text):
        # Digits one by one, since 1, 2 and 12 are the same speech.
        plain = re.sub(r"<\|.*?\|>", " ", text)
        return re.sub(r"\d", r" \g<0> ", model.processor.tokenizer.normalize(plain)).split()

    sentences = [(path, text) for path, text in prompts(["en"]) if len(text.split()) >= 4]
    samples, _, text = join(sentences, minutes * 60, (0.2, 0.8), np.random.default_rng(0))
    soundfile.write(folder / "joined.wav", samples, RATE)
    said = words_of(text)
    print(f"{len(said):,} words in {len(samples) / RATE / 60:.1f} minutes")
    choices = {
        "fixed cuts": {},
        "overlap of 2 s": {"overlap_seconds": 2},
        "overlap of 5 s": {"overlap_seconds": 5},
        "quiet cuts": {"search_seconds": search},
    }
    for name, windows in choices.items():
        writers = [PredictionWriter(folder / "whole.jsonl", whole=True), PredictionWriter(folder / "windows.jsonl")]
        trainer = Trainer(callbacks=writers, logger=False, enable_progress_bar=False, accelerator="cpu")
        trainer.predict(model, data_for(folder / "joined.wav", **windows), return_predictions=False)
        rates = []
        for file in ("whole.jsonl", "windows.jsonl"):
            lines = (folder / file).read_text(encoding="utf-8").splitlines()
            heard = words_of(" ".join(json.loads(line)["prediction"] for line in lines))
            rates.append(edit_distance(said, heard) / len(said))
        print(
            f"{name:<16}{rates[0]:6.1%} of words wrong; {rates[1]:.1%} with the windows' texts end to end", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cuts", "whisper"])
    parser.add_argument("--search", type=float, default=5)
    parser.add_argument("--minutes", type=float, help="of speech; 120 for cuts, and 10 for whisper")
    parser.add_argument("--timestamps", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "cuts":
            measure_cuts(Path(folder), arguments.search, arguments.minutes or 120)
        else:
            measure_whisper(Path(folder), arguments.search, arguments.minutes or 10, arguments.timestamps)


if __name__ == "__main__":
    main()
