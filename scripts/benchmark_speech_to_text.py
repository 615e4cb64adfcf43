"""From files to finished batches on one thread, against Lhotse, a plain loop and decoding alone.

python scripts/benchmark_speech_to_text.py [--manifest speech.tsv] [--clips 320] [--rounds 7]
"""

from timing import REFERENCE_DATA, drain, race, report, use_one_thread

use_one_thread()

import argparse
import io
import logging
import mmap
import tempfile
from pathlib import Path

import lhotse
import lhotse.dataset
import numpy as np
import soundfile
import torch
import torchaudio
from long_clips import FORMATS, make_long_clips

from speech_datamodule import Fbank, SpeechToTextDataModule

UNIT = "s of audio per CPU second"


def our_module(folder, name, workers=0, augment="specaugment"):
    return SpeechToTextDataModule(
        root=folder,
        train=name,
        augment=augment,
        tokenizer={"vocab_size": 300},
        loader={"num_workers": workers},
        cache_dir=folder / "cache",
    )


def decode(folder, place):
    if ":" not in place:
        return soundfile.read(folder / place, dtype="float32")[0]
    name, offset, size = place.split(":")
    with (folder / name).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return np.load(io.BytesIO(mapped[int(offset) : int(offset) + int(size)]))


def kaldi_fbank(samples):
    return torchaudio.compliance.kaldi.fbank(torch.from_numpy(samples)[None] * 32768, num_mel_bins=80).numpy()


def plain_loop(folder, rows, plan, decode=decode):
    """What fairseq does for each utterance. It is spared SpecAugment and tokens, which ours is not."""
    for batch in plan:
        utterances = []
        for row in batch:
            values = decode(folder, rows[row][1])
            values = kaldi_fbank(values) if values.ndim == 1 else values
            mean = values.mean(axis=0)
            variance = (values**2).sum(axis=0) / len(values) - mean**2
            utterances.append(torch.from_numpy((values - mean) / np.sqrt(np.maximum(variance, 1e-10))))
        yield torch.nn.utils.rnn.pad_sequence(utterances, batch_first=True)


def lhotse_batches(folder, rows, plan, cut_transforms=None):
    """Lhotse is handed our batches ready made, and is spared its sampler, normalisation and tokens."""
    cuts = []
    for name, place, _, text in rows:
        recording = lhotse.Recording.from_file(folder / place, recording_id=name)
        cut = (recording if recording.sampling_rate == 16000 else recording.resample(16000)).to_cut()
        cut.supervisions = [lhotse.SupervisionSegment(name, name, 0, cut.duration, text=text)]
        cuts.append(cut)
    masks = lhotse.dataset.SpecAugment(time_warp_factor=None, num_frame_masks=2, max_frames_mask_fraction=1.0, p=1.0)
    dataset = lhotse.dataset.K2SpeechRecognitionDataset(
        input_strategy=lhotse.dataset.OnTheFlyFeatures(lhotse.Fbank(lhotse.FbankConfig(num_mel_bins=80))),
        input_transforms=[masks],
        cut_transforms=cut_transforms,
    )
    batches = [lhotse.CutSet.from_cuts(cuts[row] for row in batch) for batch in plan]
    return lambda: drain(dataset[batch] for batch in batches)


def compare_loaders(folder, name, rows, seconds, rounds):
    module = our_module(folder, name)
    loader, plan = module.train_dataloader(), list(module.plan())
    contenders = {"ours": lambda: drain(loader), "plain loop": lambda: drain(plain_loop(folder, rows, plan))}
    if name != "zip":
        contenders["Lhotse"] = lhotse_batches(folder, rows, plan)
    contenders["decoding alone"] = lambda: drain(decode(folder, row[1]) for row in rows)
    report(name, race(contenders, rounds), seconds, UNIT)


def compare_fbank(folder, rows, seconds, rounds):
    clips, fbank = [decode(folder, row[1]) for row in rows], Fbank()
    contenders = {
        "ours": lambda: drain(fbank(torch.from_numpy(clip)) for clip in clips),
        "torchaudio": lambda: drain(map(kaldi_fbank, clips)),
    }
    report("fbank alone", race(contenders, rounds), seconds, UNIT)


def worker_memory(folder, epochs=30):
    loader, sizes = our_module(folder, "flac", workers=1).train_dataloader(), []
    for _ in range(epochs):
        drain(loader)
        status = Path(f"/proc/{loader._iterator._workers[0].pid}/status").read_text()
        sizes.append(int(status.split("RssAnon:")[1].split()[0]) / 1024)
    thirds = ", ".join(f"{max(part):.0f}" for part in np.array_split(sizes, 3))
    print(f"\nworker memory, the most in each third of {epochs} epochs: {thirds} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, default=REFERENCE_DATA / "prompts" / "train_en.tsv")
    parser.add_argument("--clips", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    logging.getLogger("speech_datamodule").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows, seconds = make_long_clips(arguments.manifest, folder, arguments.clips)
        for name in FORMATS:
            compare_loaders(folder, name, rows[name], seconds, arguments.rounds)
        compare_fbank(folder, rows["wav"], seconds, arguments.rounds)
        worker_memory(folder)


if __name__ == "__main__":
    main()
