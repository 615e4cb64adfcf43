"""Spans of long recordings against files of their own, in each format, on one thread.

python scripts/benchmark_spans.py [--rounds 5]

The ffmpeg program writes the files.
"""

from timing import REFERENCE_DATA, drain, race, times_as_long, use_one_thread

use_one_thread()

import argparse
import json
import logging
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from long_clips import SAMPLE_RATE, make_long_clips

sys.path.insert(0, str(Path(__file__).parents[1]))

from speech_datamodule import SpeechToTextDataModule
from tests.support.encoding import shorten, sphere

CLIPS = 120
CODECS = {
    "16-bit.wav": "",
    "16-bit.flac": "",
    "piped.flac": "-f flac",
    "stereo.flac": "-ac 2",
    "48k.mp3": "-ar 48000 -b:a 64k",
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


def spans(folder, rows, rounds):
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
    for kind, options in CODECS.items():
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    logging.getLogger("speech_datamodule").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        rows, _ = make_long_clips(REFERENCE_DATA / "prompts/train_en.tsv", Path(temporary), CLIPS)
        spans(Path(temporary), rows, arguments.rounds)


if __name__ == "__main__":
    main()
