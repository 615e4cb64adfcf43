"""Each contender's way from files to batches.

A loader takes a `Work`, and returns a function that yields an epoch as (rows, padded values, lengths). It returns None
for work that it cannot do. Each imports its library itself, since it runs in a process of its own.
"""

import dataclasses
import functools
import importlib.util
import io
import logging
import mmap
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch

from peers.corpora import SAMPLE_RATE, Corpus

BINS = 80
SPEEDS = (0.9, 1.1)


@dataclasses.dataclass(frozen=True)
class Work:
    corpus: Corpus
    features: bool
    augmented: bool
    batching: dict
    scratch: Path
    plan: list[list[int]] | None = None  # Our batches, which the peers are handed ready made.


def ours(work):
    """Unlike the peers, it plans its epochs and tokenizes. It also normalises and masks features."""
    from speech_datamodule import Noise, Reverb, SpeechToTextDataModule, Speed

    logging.getLogger("speech_datamodule").setLevel(logging.ERROR)
    steps = []
    if work.augmented:
        steps = [Speed(factors=SPEEDS), Reverb(manifest="rooms"), Noise(manifest="noises")]
    if work.features:
        options = {"augment": [*steps, "specaugment"]}
    else:
        options = {"augment": steps, "features": "waveform", "normalize": "none"}
    # A small corpus cannot fill 300 pieces.
    text = " ".join(work.corpus.texts)
    loader = SpeechToTextDataModule(
        root=work.corpus.folder,
        train=work.corpus.manifest,
        tokenizer={"vocab_size": min(300, len(set(text)) + 8 + len(set(text.split())) // 3)},
        batching=work.batching,
        loader={"num_workers": 0},
        cache_dir=tempfile.mkdtemp(dir=work.scratch),
        **options,
    ).train_dataloader()
    return lambda: ((batch.rows, batch.inputs, batch.input_lengths) for batch in loader)


def dali(work):
    from nvidia.dali import Pipeline, fn

    if work.corpus.format.suffix in ("mp3", "m4a"):
        return None
    # Not pipelined, so nothing is fetched ahead. The file reader takes only batches of one size, so we feed the bytes.
    serial = {"exec_async": False, "exec_pipelined": False, "exec_dynamic": False, "prefetch_queue_depth": 1}
    pipeline = Pipeline(batch_size=max(map(len, work.plan)), num_threads=1, device_id=None, **serial)
    with pipeline:
        files = fn.external_source(name="files", no_copy=True)
        values, _ = fn.decoders.audio(files, sample_rate=SAMPLE_RATE, downmix=True)
        if work.features:
            values = fn.spectrogram(values, nfft=512, window_length=400, window_step=160, layout="tf")
            values = fn.mel_filter_bank(values, nfilter=BINS, sample_rate=SAMPLE_RATE, mel_formula="htk")
            values = fn.to_decibels(values, reference=1.0, cutoff_db=-120)
        pipeline.set_outputs(fn.pad(values, axes=[0]), values.shape()[0])
    pipeline.build()

    def epoch():
        for rows in work.plan:
            contents = [np.fromfile(work.corpus.paths[row], np.uint8) for row in rows]
            pipeline.feed_input("files", contents)
            padded, lengths = pipeline.run()
            yield rows, torch.from_dlpack(padded.as_tensor()), torch.from_numpy(lengths.as_array())

    return epoch


def spdl(work):
    """The functions of spdl.io in a loop. Its pipeline would only add threads and queues on one core."""
    import spdl.io

    form = work.corpus.format
    # A filter graph costs time, so there is one only to resample. FFmpeg decodes all Opus at 48 kHz.
    filters = None
    if form.rate != SAMPLE_RATE or form.suffix == "opus":
        filters = spdl.io.get_audio_filter_desc(sample_rate=SAMPLE_RATE)

    def decode(path):
        if form.suffix == "wav":
            with open(path, "rb", buffering=0) as file:
                return np.asarray(spdl.io.load_wav(file.read()))[:, 0]
        return spdl.io.to_numpy(spdl.io.load_audio(path, filter_desc=filters)).reshape(-1)

    return lambda: batches(work, (decode(work.corpus.paths[row]) for rows in work.plan for row in rows))


def webdataset(work):
    """One tar holds the clips in the order of the batches, so there is nothing to shuffle or to sort."""
    import webdataset

    suffix = work.corpus.format.suffix
    if suffix == "m4a":
        return None
    shard = work.scratch / "shard.tar"
    with tarfile.open(shard, "w", format=tarfile.USTAR_FORMAT) as archive:
        for rows in work.plan:
            for row in rows:
                archive.add(work.corpus.paths[row], f"{row}.{suffix}")
    samples = webdataset.WebDataset(str(shard), shardshuffle=False)
    return lambda: batches(work, (with_soundfile(io.BytesIO(sample[suffix]), suffix) for sample in samples))


def datasets(work):
    """An `Audio` column of paths, which torchcodec decodes and resamples."""
    import datasets
    from torchcodec.decoders import WavDecoder

    is_wav = work.corpus.format.suffix == "wav"
    table = datasets.Dataset.from_dict({"audio": work.corpus.paths})
    table = table.cast_column("audio", datasets.Audio(sampling_rate=SAMPLE_RATE, decode=not is_wav))

    def clips():
        for rows in work.plan:
            for audio in table[rows]["audio"]:
                decoder = WavDecoder(audio["path"]) if is_wav else audio
                yield decoder.get_all_samples().data[0].numpy()

    return lambda: batches(work, clips())


def lhotse(work):
    """Its input strategies alone, without the sampler and the dataset's supervisions."""
    import lhotse
    import lhotse.dataset

    form = work.corpus.format
    # Its default is libsndfile, which cannot read M4A and is slower than torchcodec on Opus at 48 kHz.
    backend = "default"
    if form.suffix == "m4a" or (form.suffix == "opus" and form.rate != SAMPLE_RATE):
        if importlib.util.find_spec("torchcodec"):
            backend = "TorchcodecBackend"
        elif form.suffix == "m4a":
            return None
    lhotse.set_current_audio_backend(backend)

    def recordings(paths):
        return [lhotse.Recording.from_file(path) for path in paths]

    cuts = [one.resample(SAMPLE_RATE).to_cut() for one in recordings(work.corpus.paths)]
    cut_sets = [lhotse.CutSet.from_cuts(cuts[row] for row in rows) for rows in work.plan]
    transforms = []
    if work.augmented:
        rooms = recordings(sorted(work.corpus.folder.glob("rooms/*.wav")))
        noises = [one.to_cut() for one in recordings(sorted(work.corpus.folder.glob("noises/*.wav")))]
        transforms = [
            lhotse.dataset.PerturbSpeed(SPEEDS, p=1),
            lhotse.dataset.ReverbWithImpulseResponse(rooms, p=1),
            lhotse.dataset.CutMix(lhotse.CutSet.from_cuts(noises), p=1, pad_to_longest=False),
        ]
    if work.features:
        inputs = lhotse.dataset.OnTheFlyFeatures(lhotse.Fbank(lhotse.FbankConfig(num_mel_bins=BINS)))
    else:
        inputs = lhotse.dataset.AudioSamples()

    def epoch():
        for rows, cut_set in zip(work.plan, cut_sets, strict=True):
            for transform in transforms:
                cut_set = transform(cut_set)
            yield rows, *inputs(cut_set)

    return epoch


def plain_loop(work):
    """What fairseq does for each utterance: soundfile, torchaudio's Kaldi fbank, normalising and padding."""
    import torchaudio

    suffix = work.corpus.format.suffix

    def load(path):
        if suffix == "zip":
            return normalized(stored_features(path))
        samples = with_pyav(path) if suffix == "m4a" else with_soundfile(path, suffix)
        if not work.features:
            return samples
        scaled = torch.from_numpy(as_float(samples))[None] * 32768
        return normalized(torchaudio.compliance.kaldi.fbank(scaled, num_mel_bins=BINS).numpy())

    return lambda: ((rows, *pad([load(work.corpus.paths[row]) for row in rows])) for rows in work.plan)


def normalized(features):
    mean = features.mean(axis=0)
    variance = (features**2).sum(axis=0) / len(features) - mean**2
    return (features - mean) / np.sqrt(np.maximum(variance, 1e-10))


def stored_features(place):
    path, offset, size = place.rsplit(":", 2)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return np.load(io.BytesIO(mapped[int(offset) : int(offset) + int(size)]))


def with_soundfile(file, suffix):
    # NumPy turns 16-bit samples into floats faster than libsndfile does.
    samples, rate = soundfile.read(file, dtype="int16" if suffix in ("wav", "flac") else "float32")
    if rate != SAMPLE_RATE:
        return soxr.resample(samples, rate, SAMPLE_RATE)
    return samples


def with_pyav(path):
    import av

    with av.open(path) as file:
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])


def as_float(samples):
    if samples.dtype == np.int16:
        return samples * np.float32(1 / 32768)
    return samples


@functools.cache
def mel_spectrogram():
    import torchaudio

    return torchaudio.transforms.MelSpectrogram(SAMPLE_RATE, n_fft=512, win_length=400, hop_length=160, n_mels=BINS)


def log_mel(samples):
    """For the peers with no features of their own. It is faster than torchaudio's Kaldi fbank."""
    return mel_spectrogram()(torch.from_numpy(as_float(samples))).clamp_(min=1e-12).log_().T.numpy()


def batches(work, clips):
    if work.features:
        clips = map(log_mel, clips)
    for rows in work.plan:
        yield rows, *pad([next(clips) for _ in rows])


def pad(arrays):
    """Zeroes only the padding. 16-bit samples become floats in their place in the batch."""
    lengths = [len(array) for array in arrays]
    padded = np.empty((len(arrays), max(lengths), *arrays[0].shape[1:]), np.float32)
    for row, array, length in zip(padded, arrays, lengths, strict=True):
        row[:length] = array
        if array.dtype == np.int16:
            row[:length] *= np.float32(1 / 32768)
        row[length:] = 0
    return torch.from_numpy(padded), torch.tensor(lengths)
