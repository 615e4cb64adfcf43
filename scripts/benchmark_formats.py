"""Opus, MP3 and M4A, waveform augmentation, slow storage, and spans of long recordings, on one thread.

python scripts/benchmark_formats.py [--only codecs augmentation storage spans] [--clips 120] [--rounds 5]

The ffmpeg program writes the files.
"""

from timing import REFERENCE_DATA, drain, race, report, times_as_long, use_one_thread

use_one_thread()

import argparse
import json
import logging
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from unittest import mock

import av
import lhotse
import lhotse.dataset
import numpy as np
import soundfile
import soxr
import torch
from benchmark_speech_to_text import UNIT, lhotse_batches, our_module, plain_loop
from long_clips import SAMPLE_RATE, make_long_clips

sys.path.insert(0, str(Path(__file__).parents[1]))

from speech_datamodule import Fbank, Noise, Reverb, SpeechToTextDataModule, Speed
from tests.support.encoding import shorten, sphere

CODECS = {"opus": "-b:a 32k", "mp3": "-ar 48000 -b:a 64k", "m4a": "-b:a 64k"}
LONG_CODECS = {
    "16-bit.wav": "",
    "16-bit.flac": "",
    "piped.flac": "-f flac",
    "stereo.flac": "-ac 2",
    "48k.mp3": CODECS["mp3"],
    "piped.mp3": "-q:a 5 -f mp3",
    "16k.opus": "-b:a 32k -compression_level 0",
    "vorbis.ogg": "",
    "aac.m4a": "-b:a 64k -aac_coder fast",
    "opus.webm": "-b:a 32k -compression_level 0",
    "16k.wma": "-b:a 32k",
    "shorten.sph": None,
}


def convert(source, target, options):
    command = ["ffmpeg", "-v", "error", "-i", source, *options.split(), "-" if "-f " in options else target]
    if piped := subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout:
        target.write_bytes(piped)


def write_rows(path, rows):
    path.write_text("".join("\t".join(row) + "\n" for row in [["id", "audio", "n_frames", "tgt_text"], *rows]))


def decode(folder, name):
    if not name.endswith("m4a"):
        return soundfile.read(folder / name, dtype="float32")
    with av.open(folder / name) as file:
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)]), file.streams.audio[0].rate


def at_16k(folder, name):
    samples, rate = decode(folder, name)
    return samples if rate == SAMPLE_RATE else soxr.resample(samples, rate, SAMPLE_RATE)


def codecs(folder, rows, seconds, rounds):
    for suffix, options in CODECS.items():
        coded = [[name, f"{name}.{suffix}", frames, text] for name, _, frames, text in rows["wav"]]
        for source, target in zip(rows["wav"], coded, strict=True):
            convert(folder / source[1], folder / target[1], options)
        write_rows(folder / f"{suffix}.tsv", coded)
        # Lhotse's default for M4A needs a part of torchaudio that is gone. This one runs ffmpeg for each file.
        with lhotse.audio_backend("AudioreadBackend" if suffix == "m4a" else "default"):
            report(suffix, race(codec_contenders(folder, suffix, coded), rounds), seconds, UNIT)


def codec_contenders(folder, name, rows):
    module, fbank = our_module(folder, name), Fbank()
    loader, plan = module.train_dataloader(), list(module.plan())
    return {
        "ours": lambda: drain(loader),
        "plain loop": lambda: drain(plain_loop(folder, rows, plan, at_16k)),
        "Lhotse": lhotse_batches(folder, rows, plan),
        "decoding alone": lambda: drain(decode(folder, row[1]) for row in rows),
        "with soxr and fbank": lambda: drain(fbank(torch.from_numpy(at_16k(folder, row[1]))) for row in rows),
    }


def augmentation(folder, rows, seconds, rounds):
    rng, sounds = np.random.default_rng(0), {"noises": [], "rooms": []}
    for name, length, decay in (("noises", 60, 0), ("rooms", 0.5, -3)):
        (folder / name).mkdir()
        for n in range(10):
            envelope = 0.2 * 10 ** np.linspace(0, decay, int(length * SAMPLE_RATE))
            soundfile.write(
                path := folder / name / f"{n}.wav", rng.standard_normal(len(envelope)) * envelope, SAMPLE_RATE
            )
            sounds[name].append(lhotse.Recording.from_file(path))
    steps = [Speed(factors=(0.9, 1.1)), Reverb(manifest="rooms"), Noise(manifest="noises"), "specaugment"]
    theirs = [
        lhotse.dataset.PerturbSpeed([0.9, 1.1], p=1),
        lhotse.dataset.ReverbWithImpulseResponse(sounds["rooms"], p=1),
        lhotse.dataset.CutMix(
            lhotse.CutSet.from_cuts(one.to_cut() for one in sounds["noises"]), p=1, pad_to_longest=False
        ),
    ]
    for name in ("flac", "wav"):
        module = our_module(folder, name, augment=steps)
        augmented, plain = module.train_dataloader(), our_module(folder, name).train_dataloader()
        contenders = {
            "ours": lambda loader=augmented: drain(loader),
            "SpecAugment alone": lambda loader=plain: drain(loader),
            "Lhotse": lhotse_batches(folder, rows[name], list(module.plan()), theirs),
        }
        report(f"{name} with speed, reverb, noise and SpecAugment", race(contenders, rounds), seconds, UNIT)


def storage(folder, rows, _, rounds):
    """By the wall clock, with the default number of workers. They are forked, and so open files slowly too."""
    for place in ("near", "far"):
        (folder / place).mkdir()
        clips = [[f"{n}", f"{place}/{n}.flac", "598", row[3]] for n, row in enumerate(rows["wav"] * 8)]
        for clip, row in zip(clips, rows["wav"] * 8, strict=True):
            soundfile.write(folder / clip[1], soundfile.read(folder / row[1], 6 * SAMPLE_RATE)[0], SAMPLE_RATE)
        write_rows(folder / f"{place}.tsv", clips)

    def open_slowly(path, *others, open_now=os.open, **named):
        if "/far/" in str(path):
            time.sleep(0.005)
        return open_now(path, *others, **named)

    with mock.patch("os.open", open_slowly):
        far, near = (our_module(folder, place, workers=None).train_dataloader() for place in ("far", "near"))
        times = race({"ours": lambda: drain(far), "local": lambda: drain(near)}, rounds, time.perf_counter)
    report("6 s FLAC files with 5 ms added to each open", times, 6 * len(clips), "s of audio a second")


def spans(folder, rows, _, rounds):
    samples = np.resize(
        np.concatenate([soundfile.read(folder / row[1], dtype="int16")[0] for row in rows["wav"]]), 3600 * SAMPLE_RATE
    )
    starts = np.random.default_rng(0).integers(0, 3595_00, 16) / 100
    pieces = {"hour": samples} | {
        n: samples[round(start * SAMPLE_RATE) :][: 5 * SAMPLE_RATE] for n, start in enumerate(starts)
    }
    for name, piece in pieces.items():
        soundfile.write(folder / f"source-{name}.wav", piece, SAMPLE_RATE)

    def epoch(records):
        manifest = folder / f"{len(list(folder.glob('*.json')))}.json"
        manifest.write_text("".join(json.dumps(record | {"duration": 5, "text": "a"}) + "\n" for record in records))
        options = {"tokenizer": {"model_type": "char"}, "loader": {"num_workers": 0}, "cache_dir": folder / "cache"}
        loader = SpeechToTextDataModule(root=folder, train=manifest.name, **options).train_dataloader()
        return lambda: [drain(loader) for _ in range(3)]

    print("\n5 s spans of an hour, and of that hour in a tar: times as long as files of their own take")
    for kind, options in LONG_CODECS.items():
        for name, piece in pieces.items():
            if options is None:
                # The encoder is slow, so ten minutes stand for the hour.
                piece = piece[: 600 * SAMPLE_RATE]
                (folder / f"{name}-{kind}").write_bytes(sphere(piece, shorten(piece), "pcm,embedded-shorten-v2.00"))
            else:
                convert(folder / f"source-{name}.wav", folder / f"{name}-{kind}", options)
        with tarfile.open(folder / f"{kind}.tar", "w") as archive:
            archive.add(folder / f"hour-{kind}", "hour")
        with tarfile.open(folder / f"{kind}.tar") as archive:
            member = f"{kind}.tar:{(found := archive.getmember('hour')).offset_data}:{found.size}"
        offsets = (starts % 595 if options is None else starts).tolist()
        contenders = {
            "own": epoch({"audio_filepath": f"{n}-{kind}"} for n in range(len(starts))),
            "file": epoch({"audio_filepath": f"hour-{kind}", "offset": offset} for offset in offsets),
            "tar": epoch({"audio_filepath": member, "offset": offset} for offset in offsets),
        }
        times = race(contenders, rounds)
        print(f"  {kind:<14}", *(f"{times_as_long(times, name, 'own'):5.2f}" for name in ("file", "tar")), flush=True)


def main():
    parts = {part.__name__: part for part in (codecs, augmentation, storage, spans)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--clips", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    logging.getLogger("speech_datamodule").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        rows, seconds = make_long_clips(REFERENCE_DATA / "prompts/train_en.tsv", Path(temporary), arguments.clips)
        for name in arguments.only:
            parts[name](Path(temporary), rows, seconds, arguments.rounds)


if __name__ == "__main__":
    main()
