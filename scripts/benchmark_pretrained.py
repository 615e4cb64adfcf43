"""From WAV files to a pretrained model's inputs on one thread, against that model's own extractor.

python scripts/benchmark_pretrained.py [--manifest speech.tsv] [--clips 120] [--rounds 7]
"""

from timing import REFERENCE_DATA, drain, race, report, use_one_thread

use_one_thread()

import argparse
import logging
import tempfile
from pathlib import Path

import soundfile
import torch
from long_clips import make_long_clips
from torchaudio.compliance import kaldi
from transformers import WhisperFeatureExtractor

from speech_datamodule import Fbank, SpeechToTextDataModule, WhisperLogMel

UNIT = "s of audio per CPU second"


def our_batches(folder, **options):
    data = SpeechToTextDataModule(
        root=folder,
        train="wav",
        tokenizer={"pretrained": "openai/whisper-tiny"},
        prompt="<|en|><|transcribe|><|notimestamps|>",
        loader={"num_workers": 0},
        cache_dir=folder / "cache",
        **options,
    )
    loader = data.train_dataloader()
    return lambda: drain(loader)


def compare_whisper(folder, clips, seconds, bins, rounds):
    """Theirs is handed the samples, and is spared reading, tokens and the batch."""
    extractor = WhisperFeatureExtractor(feature_size=bins)
    fixed = {"pad_to_seconds": 30, "max_seconds": 480}
    contenders = {
        "ours": our_batches(folder, features=WhisperLogMel(num_mel_bins=bins), batching=fixed),
        "its own extractor": lambda: drain(extractor(clip, sampling_rate=16000) for clip in clips),
    }
    report(f"Whisper, {bins} bins, padded to 30 s", race(contenders, rounds), seconds, UNIT)


def compare_fbank(clips, seconds, rounds):
    fbank = Fbank()
    tensors = [torch.from_numpy(clip) for clip in clips]
    contenders = {
        "ours": lambda: drain(map(fbank, tensors)),
        "torchaudio": lambda: drain(kaldi.fbank(clip[None] * 32768, num_mel_bins=80) for clip in tensors),
    }
    report("Fbank alone", race(contenders, rounds), seconds, UNIT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, default=REFERENCE_DATA / "prompts" / "train_en.tsv")
    parser.add_argument("--clips", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    logging.getLogger("speech_datamodule").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows, seconds = make_long_clips(arguments.manifest, folder, arguments.clips, shortest=8, longest=8)
        clips = [soundfile.read(folder / row[1], dtype="float32")[0] for row in rows["wav"]]
        print(f"{len(clips)} clips of {seconds / len(clips):.1f} s")
        for bins in (80, 128):
            compare_whisper(folder, clips, seconds, bins, arguments.rounds)
        kinds = {name: our_batches(folder, features=name) for name in ("fbank", "lhotse", "nemo")}
        report("Other features, against fbank", race(kinds, arguments.rounds), seconds, UNIT, ours="fbank")
        compare_fbank(clips, seconds, arguments.rounds)


if __name__ == "__main__":
    main()
