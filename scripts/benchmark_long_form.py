"""Measures windows of long recordings: how full they are, their speed and scale, and what Whisper learns from them."""

from timing import REFERENCE_DATA, drain, race, times_as_long, use_one_thread

use_one_thread()

import argparse
import csv
import json
import logging
import multiprocessing
import re
import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import soundfile
import torch

from speech_datamodule import AudioDataModule, Source, SpeechToTextDataModule

RATE = 16000
PLAIN = {"tokenizer": {"model_type": "char"}, "loader": {"num_workers": 0}}
WHISPER = "openai/whisper-tiny"


def prompts(*splits):
    """Yields the samples and the text of each real utterance."""
    for split in splits:
        with (REFERENCE_DATA / f"prompts/{split}.tsv").open(encoding="utf-8") as file:
            for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
                yield soundfile.read(REFERENCE_DATA / "prompts" / row["audio"], dtype="int16")[0], row["tgt_text"]


def write_talk(path, utterances, generator):
    """Joins them with pauses of 0.1 to 0.5 s, and returns a row for each."""
    rows, parts, place = [], [], 0
    for samples, text in utterances:
        pause = np.zeros(int(generator.uniform(0.1, 0.5) * RATE), np.int16)
        rows.append({"audio": path.name, "start": place / RATE, "duration": len(samples) / RATE, "text": text})
        parts += [samples, pause]
        place += len(samples) + len(pause)
    soundfile.write(path, np.concatenate(parts), RATE)
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def speed(folder, rounds):
    """The peer reads the very same windows, each from a file of its own."""
    generator = np.random.default_rng(0)
    speech = np.concatenate([samples for samples, _ in prompts("train_en")])
    text = " ".join(text for _, text in prompts("train_en"))
    for suffix in ("flac", "wav"):
        edges = np.cumsum(generator.integers(2 * RATE, 8 * RATE, 700))
        pieces = np.split(np.resize(speech, edges[-1]), edges[:-1])
        utterances = [(piece, text[10 * number :][: len(piece) // 1100]) for number, piece in enumerate(pieces)]
        rows = write_talk(folder / f"talk.{suffix}", utterances, generator)
        write_jsonl(folder / "talk.jsonl", rows)
        places = {"root": folder, "cache_dir": folder / "cache"}
        timed = {"features": "whisper", "tokenizer": {"pretrained": WHISPER}, "prompt": "<|en|><|transcribe|>"}
        timed |= {"batching": {"pad_to_seconds": 30}, "loader": {"num_workers": 0}}
        joined = SpeechToTextDataModule(train="talk", long_form={"seconds": 30}, **places, **PLAIN)
        windows = []
        for batch in joined.train_dataloader():
            for start, frames, words in zip(
                batch.start_seconds, batch.input_lengths.tolist(), batch.texts, strict=True
            ):
                name = f"window{len(windows)}.{suffix}"
                samples = soundfile.read(folder / f"talk.{suffix}", frames * 160, round(start * RATE), dtype="int16")[0]
                soundfile.write(folder / name, samples, RATE)
                windows.append({"audio": name, "duration": frames / 100, "text": words})
        write_jsonl(folder / "files.jsonl", windows)
        spoken = sum(row["duration"] for row in rows)
        padded = spoken / 30
        print(
            f"{suffix}: speech fills {padded / len(windows):.0%} of 30 s in windows, {padded / len(rows):.0%} in rows"
        )

        whole = [{"audio": f"talk.{suffix}", "segments": [segment_of(number, row) for number, row in enumerate(rows)]}]
        write_jsonl(folder / "whole.jsonl", whole)
        audio = places | {"loader": {"num_workers": 0}, "features": "fbank"}
        pairs = {
            "long_form, fbank": (joined, SpeechToTextDataModule(train="files", **places, **PLAIN)),
            "long_form, Whisper with timestamps and previous text": (
                SpeechToTextDataModule(
                    train="talk", long_form={"timestamps": 1, "previous_text": 0.5}, **places, **timed
                ),
                SpeechToTextDataModule(train="files", **places, **timed),
            ),
            "windows with activity, fbank": (
                AudioDataModule(train="whole", windows={"seconds": 27}, activity={"rate": 50}, **audio),
                AudioDataModule(train="files", **audio),
            ),
        }
        for title, modules in pairs.items():
            ours, files = (data.train_dataloader() for data in modules)
            seconds = race({"ours": lambda one=ours: drain(one), "files": lambda one=files: drain(one)}, rounds)
            print(f"  {title}: {times_as_long(seconds, 'files', 'ours'):.0%} of the speed of separate files")


def segment_of(number, row):
    return {"start": row["start"], "duration": row["duration"], "speaker": f"s{number % 3}"}


def write_large(folder, hours):
    """A TSV of spans, and a TSV of recordings with their RTTM. The recordings are links to one silent hour."""
    soundfile.write(folder / "hour.flac", np.zeros(3600 * RATE, np.int16), RATE)
    generator = np.random.default_rng(0)
    options = pyarrow.csv.WriteOptions(delimiter="\t", quoting_style="none", include_header=False)
    with (folder / "spans.tsv").open("wb") as spans, (folder / "all.rttm").open("wb") as rttm:
        spans.write(b"id\taudio\tstart\tduration\ttext\n")
        for first in range(0, hours, 1000):
            numbers = np.arange(first, min(first + 1000, hours))
            lengths = generator.uniform(2, 8, (len(numbers), 700))
            ends = (lengths + generator.uniform(0.1, 0.5, lengths.shape)).cumsum(axis=1)
            owners, places = np.nonzero(ends < 3599)
            times = [(ends - lengths)[owners, places].round(2), lengths[owners, places].round(2)]
            ids = numbers[owners] * 1000 + places
            names = pa.array([f"r{number}.flac" for number in numbers]).take(owners)
            pyarrow.csv.write_csv(
                pa.table([ids, names, *times, pa.repeat("a b", len(ids))], list("abcde")), spans, options
            )
            blank = pa.repeat("<NA>", len(ids))
            fields = [
                pa.repeat("SPEAKER", len(ids)),
                names,
                pa.repeat(1, len(ids)),
                *times,
                blank,
                blank,
                places % 4,
                blank,
            ]
            pyarrow.csv.write_csv(pa.table(fields, list("abcdefghi")), rttm, options)
    for number in range(hours):
        (folder / f"r{number}.flac").symlink_to("hour.flac")
    (folder / "recordings.tsv").write_text("audio\tduration\n" + "".join(f"r{n}.flac\t3600\n" for n in range(hours)))


def start(folder, kind):
    logging.disable(logging.WARNING)
    began = time.perf_counter()
    places = {"root": folder, "cache_dir": folder / "cache"}
    if kind == "activity":
        source = Source("recordings", segments="all.rttm")
        options = {"windows": {"seconds": 10}, "activity": {"rate": 50}, "loader": {"num_workers": 0}}
        data = AudioDataModule(train=source, **places, **options)
    else:
        data = SpeechToTextDataModule(train="spans", long_form={"seconds": kind}, **places, **PLAIN)
    next(iter(data.train_dataloader()))
    private = int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, private / 1e6


def scale(folder, hours):
    write_large(folder, hours)
    for title, kind in (("spans as rows", None), ("long_form", 30), ("windows with activity", "activity")):
        for when in ("first", "later"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, peak, private = pool.apply(start, (folder, kind))
            print(f"{title}, {when} start: {seconds:.1f} s, peak {peak:.1f} GB, then {private:.2f} GB private")


def whisper(folder, steps):
    from torchmetrics.functional.text import word_error_rate
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    torch.set_num_threads(2)
    generator = np.random.default_rng(0)
    utterances = [
        one for one in prompts("train_en", "dev_en", "test_en") if len(one[0]) < 15 * RATE and "[" not in one[1]
    ]
    utterances = [utterances[place] for place in generator.permutation(len(utterances))]
    held_out = int(np.searchsorted(np.cumsum([len(samples) / RATE + 0.3 for samples, _ in utterances]), 300))
    references = write_talk(folder / "test.flac", utterances[:held_out], generator)
    write_jsonl(folder / "train.jsonl", write_talk(folder / "train.flac", utterances[held_out:], generator))
    processor = WhisperProcessor.from_pretrained(WHISPER)
    samples = soundfile.read(folder / "test.flac")[0]
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", truncation=False, return_attention_mask=True)

    def plain(text):
        return " ".join(re.sub(r"[^\w']", " ", text.lower()).split())

    def tuned(long_form):
        torch.manual_seed(0)
        model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
        model.model.encoder.requires_grad_(False)
        optimizer = torch.optim.AdamW(model.model.decoder.parameters(), 1e-4)
        data = SpeechToTextDataModule(
            root=folder,
            train="train",
            long_form=long_form,
            features="whisper",
            tokenizer={"pretrained": WHISPER, "normalizer": [{"pattern": "^", "replacement": " "}]},
            prompt="<|en|><|transcribe|><|notimestamps|>",
            batching={"pad_to_seconds": 30, "max_rows": 2},
            loader={"num_workers": 0},
            cache_dir=folder / "cache",
        )
        loader = data.train_dataloader()
        for _, batch in zip(range(steps), (batch for _ in range(steps) for batch in loader), strict=False):
            scores = model(batch.inputs.mT, decoder_input_ids=batch.prev_output_tokens).logits
            places = torch.arange(batch.targets.shape[1])
            is_answer = (places >= batch.prompt_lengths[:, None]) & (places < batch.target_lengths[:, None])
            torch.nn.functional.cross_entropy(scores[is_answer], batch.targets[is_answer]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    starts = np.array([row["start"] for row in references])
    print(f"A recording of {len(samples) / RATE:.0f} s, with {len(references)} utterances that were not trained on")
    for title, make in (
        ("Not tuned", lambda: WhisperForConditionalGeneration.from_pretrained(WHISPER)),
        ("Tuned on short rows", lambda: tuned(None)),
        ("Tuned with long_form", lambda: tuned({"timestamps": 0.8, "previous_text": 0.5})),
    ):
        found = make().generate(**inputs, language="en", return_timestamps=True, return_segments=True)
        heard = plain(processor.batch_decode(found["sequences"], skip_special_tokens=True)[0])
        rate = word_error_rate(heard, plain(" ".join(row["text"] for row in references)))
        begins = np.array([float(segment["start"]) for segment in found["segments"][0]])
        timed = (abs(starts[:, None] - begins).min(axis=1) <= 0.5).mean()
        print(
            f"  {title}: word error rate {rate:.1%}; {timed:.0%} of the utterances have a start within 0.5 s",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "scale", "whisper"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--hours", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=100)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for measure, size in ((speed, given.rounds), (scale, given.hours), (whisper, given.steps)):
        if given.only in (None, measure.__name__):
            with tempfile.TemporaryDirectory() as folder:
                measure(Path(folder), size)


if __name__ == "__main__":
    main()
